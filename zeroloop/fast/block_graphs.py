"""Replaying a model's own layers, with the fused blocks in them, as two CUDA graphs: one for each pass.

The first graph runs from the token ids to the final hidden states. The second is autograd's backward pass through it.
Python does not run in a replay, so graph_trial.py first checks that the model needs none.
"""

import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from zeroloop.fast.block_autograd import BlockGroup
from zeroloop.fast.block_modules import BlockPass
from zeroloop.fast.graph_buckets import Bucket, BucketedGraphs, BucketGraphs, GraphPool, Mode, StaticPacking
from zeroloop.model.attention import Packing
from zeroloop.model.head import AutogradContext
from zeroloop.model.log_prob_model import LayersFn

TRAINING = Mode(lora_enabled=True, dropout_enabled=True)  # every other mode runs without graphs


@dataclass
class OwnLayers:
    """What a graph holds."""

    decoder: PreTrainedModel
    run: LayersFn
    activate_blocks: Callable[[Packing], AbstractContextManager[BlockPass]]
    groups: Sequence[BlockGroup]

    @property
    def flat_parameters(self) -> list[nn.Parameter]:
        return [flat for group in self.groups for flat in group.flat_parameters]

    @property
    def other_parameters(self) -> list[nn.Parameter]:
        """Those that are trained through autograd and not by a block, such as the experts' adapters."""
        weights = [weight for group in self.groups for weight in group.weights if weight.flat is not None]
        in_flat_ones = {parameter for weight in weights for parameter in weight.parameters}
        trained = [parameter for parameter in self.decoder.parameters() if parameter.requires_grad]
        return [parameter for parameter in trained if parameter not in in_flat_ones]


class StaticPasses:
    """The two passes of the layers, between tensors at fixed addresses. DeepSpeed sees neither of them."""

    def __init__(self, layers: OwnLayers, position_ids: Tensor, max_tokens: int, max_seqlen: int) -> None:
        """`position_ids` is any micro-batch's: [1, T], or with M-RoPE [3, 1, T]."""
        self.layers = layers
        self.input_ids = position_ids.new_zeros(1, max_tokens, dtype=torch.long)
        self.position_ids = position_ids.new_zeros(*position_ids.shape[:-1], max_tokens)
        self.packing = StaticPacking(max_tokens, max_seqlen, position_ids.device)
        trained = [*layers.flat_parameters, *layers.other_parameters]
        self.grads: dict[Tensor, Tensor] = {parameter: torch.zeros_like(parameter) for parameter in trained}
        # This holds the final hidden states, and then their gradient. The first pass makes it: [max_tokens, hidden].
        self.hidden = torch.empty(0)
        self.output: Tensor | None = None  # with autograd's graph, between the passes

    def fill(self, input_ids: Tensor, position_ids: Tensor, packing: Packing, bucket: Bucket) -> None:
        """The padding keeps earlier micro-batches' tokens. Its gradient is zero, so they change nothing."""
        num_tokens = input_ids.shape[1]
        self.input_ids[:, :num_tokens] = input_ids
        self.position_ids[..., :num_tokens] = position_ids
        self.packing.fill(packing.cu_seqlens, num_tokens, bucket)

    def forward(self, num_tokens: int, packing: Packing) -> None:
        with torch.enable_grad(), self.stand_in_parameters(), self.layers.activate_blocks(packing) as block_pass:
            block_pass.context.flat_grads.update(self.grads)
            link = torch.empty(0, device=self.input_ids.device, requires_grad=True)  # in place of `CollectGrads`
            block_pass.links.update(dict.fromkeys(self.layers.groups, link))
            self.output = self.layers.run(self.input_ids[:, :num_tokens], self.position_ids[..., :num_tokens], packing)
        if not len(self.hidden):
            self.hidden = self.output.new_zeros(self.input_ids.shape[1], self.output.shape[1])
        self.hidden[:num_tokens] = self.output.detach()

    def backward(self) -> None:
        output = self.output
        self.output = None
        assert output is not None
        torch._foreach_zero_(list(self.grads.values()))
        output.backward(self.hidden[: len(output)])

    @contextmanager
    def stand_in_parameters(self) -> Iterator[None]:
        """Swap the trained parameters for new ones on the same memory, whose gradients are the static buffers.

        The real ones have DeepSpeed's hooks, and autograd ties them to a stream that is not being captured.
        """
        stand_ins = {parameter: nn.Parameter(parameter.data) for parameter in self.layers.other_parameters}
        for parameter, stand_in in stand_ins.items():
            stand_in.grad = self.grads[parameter]
        places = [
            (module, name, parameter)
            for module in self.layers.decoder.modules()
            for name, parameter in module.named_parameters(recurse=False)
            if parameter in stand_ins
        ]
        for module, name, parameter in places:
            setattr(module, name, stand_ins[parameter])
        try:
            yield
        finally:
            for module, name, parameter in places:
                setattr(module, name, parameter)


class BlockGraphRunner(BucketedGraphs):
    # These are made for the first micro-batch.
    passes: StaticPasses
    pool: GraphPool

    def __init__(self, layers: OwnLayers, max_tokens: int, max_seqlen: int) -> None:
        super().__init__(max_tokens, max_seqlen)
        self.layers = layers

    def __call__(self, input_ids: Tensor, position_ids: Tensor, packing: Packing) -> Tensor | None:
        """As `OwnLayers.run`. Returns None if the micro-batch must run eagerly."""
        graphs = self.load(input_ids, position_ids, packing)
        if graphs is None:
            return None
        return Replay.apply(self, graphs, input_ids.shape[1], *self.passes.grads)

    @torch.no_grad()
    def load(self, input_ids: Tensor, position_ids: Tensor, packing: Packing) -> BucketGraphs | None:
        num_tokens = input_ids.shape[1]
        if not self.can_take(num_tokens, packing):
            return None
        if not self.graphs:
            self.passes = StaticPasses(self.layers, position_ids, self.max_tokens, self.max_seqlen)
            self.pool = GraphPool(input_ids.device)
        bucket = self.choose_bucket(num_tokens, len(packing.cu_seqlens) - 1, TRAINING)
        self.passes.fill(input_ids, position_ids, packing, bucket)
        return self.graphs[bucket] if self.capture_if_new(bucket, partial(self.capture, bucket)) else None

    def capture(self, bucket: Bucket) -> BucketGraphs:
        passes = self.passes

        def forward() -> None:
            # Kernels cache what they derive from a packing. The graph must derive it too, so each call gets a new one.
            passes.forward(bucket.num_tokens, passes.packing.of(bucket))

        def both_passes() -> None:
            forward()
            passes.backward()

        with self.pool.capture_stream():
            if not self.graphs:
                self.pool.warm_up(both_passes)
            else:  # more sequences need a little more memory, and a capture cannot take it from the allocator's cache
                torch.cuda.empty_cache()
            return BucketGraphs([self.pool.capture(forward)], [self.pool.capture(passes.backward)])


class Replay(torch.autograd.Function):
    """Both graphs as one node of autograd's graph, whose inputs are the trained parameters."""

    @staticmethod
    def forward(
        ctx: AutogradContext, runner: BlockGraphRunner, graphs: BucketGraphs, num_tokens: int, *trained: Tensor
    ) -> Tensor:
        passes = runner.passes

        def backward_fn(grad_output: Tensor) -> list[Tensor]:
            passes.hidden[:num_tokens] = grad_output
            passes.hidden[num_tokens:] = 0
            graphs.backward[0].replay()
            # Copies, because autograd may keep these tensors as `.grad`, and the next replay would overwrite them.
            return [grad.clone() for grad in passes.grads.values()]

        graphs.forward[0].replay()
        ctx.backward_fn = backward_fn
        runner.pending_backward = weakref.ref(backward_fn)
        return passes.hidden[:num_tokens].clone()

    @staticmethod
    def backward(ctx: AutogradContext, grad_output: Tensor) -> tuple[Tensor | None, ...]:
        backward_fn = ctx.backward_fn
        if backward_fn is None:
            raise RuntimeError("Fused blocks allow one backward pass for each forward pass. Set fast_paths to false.")
        ctx.backward_fn = None
        return None, None, None, *backward_fn(grad_output)
