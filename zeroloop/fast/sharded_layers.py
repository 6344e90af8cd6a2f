"""A model's own layers under ZeRO-3, gathered a layer at a time as the fused layers are.

While a layer runs, in either pass, all its parameters are views of one of the two slots of layer_gather.py. A layer
always gets the same slot. So a view that autograd or a block saves in the forward pass holds no memory of its own, and
shows the same weight again in the backward pass.

Two marks in autograd's graph bound a layer's backward pass: a hook on its output gathers it, and `LayerInput` releases
it. Autograd runs the newest node that is ready, so all the layer's nodes run between the two. That includes those whose
results leave the layer by another way, such as a router's logits, or keys that later layers share.

No collective runs inside a layer. Ranks may therefore use different experts, or call a module unequally often.
"""

from collections import Counter
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from zeroloop.distributed.context import DistContext
from zeroloop.ds_internals import stage3
from zeroloop.fast.block_autograd import BlockGroup
from zeroloop.fast.block_modules import ReplacedForward, current_pass
from zeroloop.fast.flat_parameters import FlatGrads, StackedWeight, flatten_weights, refuse_stray_gradient
from zeroloop.fast.layer_gather import LayerGatherer
from zeroloop.fast.sharded_flats import ShardedFlats
from zeroloop.model.head import AutogradContext
from zeroloop.model.log_prob_model import LogProbModel


def why_layers_cannot_be_gathered(model: nn.Module, layers: Sequence[nn.Module]) -> str | None:
    if not any(list(module) == list(layers) for module in model.modules() if isinstance(module, nn.ModuleList)):
        return "on ZeRO-3 they need the layers in one list"
    uses = Counter(parameter for _, parameter in model.named_parameters(remove_duplicate=False))
    for layer in layers:
        own_uses = Counter(parameter for _, parameter in layer.named_parameters(remove_duplicate=False))
        if any(uses[parameter] > count for parameter, count in own_uses.items()):
            return "on ZeRO-3 a layer must share no weight with the rest of the model"
    all_layers = nn.ModuleList(layers)
    if len({parameter.dtype for parameter in all_layers.parameters() if parameter.requires_grad}) > 1:
        return "on ZeRO-3 the layers' trained weights must have one dtype"
    return stage3.why_shards_cannot_be_read(all_layers)


class ShardedLayers:
    def __init__(self, layers: Sequence[nn.Module], groups: Sequence[BlockGroup], dist: DistContext) -> None:
        """`groups` has the weights of each layer's blocks. The layer's other parameters join them."""
        self.modules = nn.ModuleList(layers)
        self.groups = groups
        for layer, group in zip(layers, groups, strict=True):
            in_blocks = {parameter for weight in group.weights for parameter in weight.parameters}
            others = [parameter for parameter in layer.parameters() if parameter not in in_blocks]
            group.weights += [StackedWeight([parameter]) for parameter in others]
        self.gatherer = LayerGatherer([group.weights for group in groups], dist)
        self.flats = ShardedFlats(dist.world_size)
        self.forwards: list[LayerForward] = []
        # For each layer, its parameters and where each lies in the layer's slot.
        self.views = [
            {parameter: view for weight in group.weights for parameter, view in weight.split(weight.data).items()}
            for group in groups
        ]
        self.current: int | None = None  # the layer whose parameters are whole

    # Set-up

    def install(self) -> None:
        self.forwards = [LayerForward(layer, index, self) for index, layer in enumerate(self.modules)]
        for forward in self.forwards:
            forward.install()

    def remove(self) -> None:
        self.release()
        while self.forwards:  # they refer to this object, and would keep its slots allocated
            self.forwards.pop().remove()

    def probe(self, model: LogProbModel, with_images: bool = True) -> str | None:
        """`probe_current_path` with its backward pass, for a sharded model that has no engine yet."""
        if reason := model.dist.first_not_none(self.why_gather_differs()):
            return reason
        self.install()
        self.gatherer.before_gather = model.check_other_ranks_are_probing
        try:
            with stage3.gathered_on_use(model, model.check_other_ranks_are_probing, apart_from=self.modules):
                return model.probe_current_path(with_images, backward=True)
        finally:
            self.gatherer.before_gather = None
            self.remove()

    def why_gather_differs(self) -> str | None:
        """Both sides of the probe read the slots, so it would miss a mistake in filling them."""
        self.gatherer.forget_gathered()
        with self.gatherer.gathered(0, next_index=-1):
            matches = [stage3.equals_gathered(view, parameter) for parameter, view in self.views[0].items()]
        return None if all(matches) else "they gather other weights than DeepSpeed does"

    def flatten(self, optimizer: torch.optim.Optimizer) -> list[nn.Parameter]:
        """Replace all the layers' trained parameters in `optimizer` by flat ones, and return those."""
        for index, group in enumerate(self.groups):
            on_gradient = partial(self.refuse_gradient_outside_layer, index)
            group.flat_parameters = flatten_weights(group.weights, optimizer, self.flats.make, on_gradient)
        return list(self.flats.layouts)

    def refuse_gradient_outside_layer(self, index: int, grad: Tensor) -> None:
        if index != self.current:
            refuse_stray_gradient(grad)

    def take_over_from_engine(self) -> None:
        """Call it after `deepspeed.initialize`."""
        self.flats.refresh_views()
        stage3.remove_gather_hooks(self.modules)

    # The passes

    def start_forward_pass(self) -> None:
        self.release()
        self.gatherer.forget_gathered()
        self.flats.restore_shapes()

    def gather(self, index: int, next_index: int) -> None:
        self.release()
        self.gatherer.acquire(index)
        self.current = index
        for parameter, view in self.views[index].items():
            stage3.set_gathered(parameter, view)
        # The prefetch is queued before the layer's kernels, since the layer's own code may wait for the GPU.
        self.gatherer.prefetch(next_index)

    def release(self) -> None:
        if self.current is None:
            return
        for parameter in self.views[self.current]:
            stage3.set_released(parameter)
        self.gatherer.release(self.current)
        self.current = None

    def finish_backward(self, index: int, flat_grads: FlatGrads) -> list[Tensor]:
        """Release the layer, and return its flat parameters' gradients as ZeRO-3 reduces them."""
        group = self.groups[index]
        for flat in group.flat_parameters:
            if flat not in flat_grads:
                flat_grads[flat] = torch.zeros_like(flat)
        for weight in group.weights:
            move_grads_to_buffer(weight, flat_grads)
        self.release()
        return [self.flats.ordered_by_rank(flat, flat_grads.pop(flat)) for flat in group.flat_parameters]


def move_grads_to_buffer(weight: StackedWeight, flat_grads: FlatGrads) -> None:
    """Blocks write to the buffer themselves, but the layer's other modules leave their gradients in `.grad`."""
    if all(parameter.grad is None for parameter in weight.parameters):
        return
    buffer = weight.grad_buffer(flat_grads)
    destinations = {} if buffer is None else weight.split(buffer)  # none if the optimizer does not hold the weight
    for parameter in weight.parameters:
        if parameter.grad is not None and parameter in destinations:
            destinations[parameter].add_(parameter.grad)
        parameter.grad = None


class LayerForward(ReplacedForward):
    """A layer's `forward`, with its weights gathered. Unlike a block, it also runs outside `engine(batch)`."""

    def __init__(self, module: nn.Module, index: int, layers: ShardedLayers) -> None:
        super().__init__(module)
        self.index = index
        self.layers = layers

    def __call__(self, hidden: Tensor, /, *args: Any, **kwargs: Any) -> Any:
        # Earlier releases of Transformers recompute the layer's whole call. The backward pass has gathered it by then.
        if in_backward_pass():
            return self.own_forward(self.mark_input(hidden), *args, **kwargs)

        if self.index == 0:
            self.layers.start_forward_pass()
        self.layers.gather(self.index, next_index=self.index + 1)
        try:
            output = self.own_forward(self.mark_input(hidden), *args, **kwargs)
        finally:
            self.layers.release()
        hidden = output if isinstance(output, Tensor) else output[0]
        if hidden.requires_grad:
            hidden.register_hook(self.start_backward)
        return output

    def mark_input(self, hidden: Tensor) -> Tensor:
        if not torch.is_grad_enabled():
            return hidden
        group = self.layers.groups[self.index]
        block_pass = current_pass.get()
        flat_grads = block_pass.context.flat_grads if block_pass else {}
        finish_backward = partial(self.layers.finish_backward, self.index, flat_grads)
        hidden, link = LayerInput.apply(hidden, finish_backward, *group.flat_parameters)
        if block_pass:
            block_pass.links[group] = link
        return hidden

    def start_backward(self, grad_output: Tensor) -> None:
        self.layers.gather(self.index, next_index=self.index - 1)


def in_backward_pass() -> bool:
    return torch._C._current_graph_task_id() != -1  # torch has no public name for it


class LayerInput(torch.autograd.Function):
    """The identity on a layer's input. It takes the place of `CollectGrads`, and also returns that node's link."""

    @staticmethod
    def forward(
        ctx: AutogradContext, hidden: Tensor, finish_backward: Callable[[], list[Tensor]], *flat_parameters: Tensor
    ) -> tuple[Tensor, Tensor]:
        ctx.finish_backward = finish_backward
        ctx.set_materialize_grads(False)
        return hidden.detach(), hidden.new_empty(0)

    @staticmethod
    def backward(ctx: AutogradContext, grad_hidden: Tensor | None, grad_link: None) -> tuple[Tensor | None, ...]:
        return grad_hidden, None, *ctx.finish_backward()
