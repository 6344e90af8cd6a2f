"""The fused decoder: runs the fused layers, and connects their hand-written backward passes to autograd."""

from collections import Counter
from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import torch
from peft.tuners.lora import LoraLayer
from torch import Tensor, nn
from torch.autograd.function import FunctionCtx
from transformers import PreTrainedModel

from zeroloop.fast.blocks import BackwardFn, Context, ForwardFn, RopeTables
from zeroloop.fast.cuda_graphs import GraphRunner
from zeroloop.fast.dropout import random_keys
from zeroloop.fast.flat_parameters import (
    FlatGrads,
    FlatViews,
    StackedWeight,
    flat_views,
    flatten_weights,
    move_into_flat_parameter,
    optimizer_group_indices,
)
from zeroloop.fast.layer import FusedLayer
from zeroloop.fast.lora import active_adapter
from zeroloop.fast.mrope import merge_mrope_axes
from zeroloop.fast.operations import TorchOps
from zeroloop.memory.estimate import SEGMENT_ELEMENTS
from zeroloop.model.activation_offload import OffloadStack
from zeroloop.model.attention import Packing
from zeroloop.model.log_prob_model import DecoderReplacement
from zeroloop.model.recomputation import MemoryPlan


class Segment(NamedTuple):
    """Consecutive layers that autograd sees as one node, so DeepSpeed receives their gradients together."""

    layer_indices: range
    flat_parameters: list[nn.Parameter]  # their trained weights: one flat parameter for each optimizer group


class FusedDecoder(DecoderReplacement):
    def __init__(self, decoder: PreTrainedModel, optimizer: torch.optim.Optimizer, ops: TorchOps) -> None:
        self.decoder = decoder
        self.ops = ops
        group_indices = optimizer_group_indices(optimizer)
        self.layers = [
            FusedLayer(layer, decoder.config, index, group_indices) for index, layer in enumerate(decoder.layers)
        ]
        self.weights = [weight for layer in self.layers for weight in layer.weights()]
        self.lora_layers = [module for module in decoder.layers.modules() if isinstance(module, LoraLayer)]
        self.has_dropout = any(active_adapter(module).dropout_p for module in self.lora_layers)
        self.fuses_mlp_adapters = all(layer.mlp_block.mlp.fuses_adapters for layer in self.layers)

        # `flatten` sets these two.
        self.segments = [Segment(layer_indices, []) for layer_indices in self.segment_ranges()]
        self.overwritten_elements: Counter[Tensor] = Counter()  # of each flat gradient; they need no zeroing
        # `apply_plan` sets these two.
        self.plan = MemoryPlan(0)
        self.graph_runner: GraphRunner | None = None
        # Whether this backward pass may bypass autograd, and add to a `.grad` that exists. `speed_up_step` sets it.
        self.may_add_to_grad: Callable[[], bool] = lambda: False

    def flatten(self, optimizer: torch.optim.Optimizer) -> FlatViews:
        """Replace the layers' trained parameters in `optimizer` by flat ones."""
        self.segments = []
        for layer_indices in self.segment_ranges():
            weights = [weight for index in layer_indices for weight in self.layers[index].weights()]
            self.segments.append(Segment(layer_indices, flatten_weights(weights, optimizer, self.make_flat_parameter)))
        for weight in self.weights:
            if weight.flat is not None and weight.grad_is_overwritten:
                self.overwritten_elements[weight.flat] += weight.data.numel()
        return self.flat_views()

    def segment_ranges(self) -> list[range]:
        """All of a segment's gradients are in memory at once, so a large model gets one segment for each layer."""
        num_layers = len(self.layers)
        parameters = self.decoder.layers.parameters()
        if sum(parameter.numel() for parameter in parameters if parameter.requires_grad) <= SEGMENT_ELEMENTS:
            return [range(num_layers)]
        return [range(index, index + 1) for index in range(num_layers)]

    def make_flat_parameter(self, weights: Sequence[StackedWeight]) -> nn.Parameter:
        return move_into_flat_parameter(weights)

    def flat_parameters(self) -> list[nn.Parameter]:
        return [flat for segment in self.segments for flat in segment.flat_parameters]

    def flat_views(self) -> FlatViews:
        return flat_views(self.flat_parameters(), self.weights)

    def refresh_views(self) -> None:
        for weight in self.weights:
            weight.refresh_views()

    def turn_off_kernels(self) -> None:
        self.ops = TorchOps()

    def apply_plan(self, plan: MemoryPlan) -> None:
        self.plan = plan
        self.graph_runner = None
        if plan.cuda_graph_max_seqlen:
            self.graph_runner = GraphRunner(
                forward_fns=[partial(self.forward_segment, segment, None) for segment in self.segments],
                flat_parameters=[segment.flat_parameters for segment in self.segments],
                max_tokens=plan.tokens,
                max_seqlen=plan.cuda_graph_max_seqlen,
            )

    def __call__(self, embeddings: Tensor, position_ids: Tensor, packing: Packing, positions: Tensor) -> Tensor:
        """From embeddings [T, hidden] to the final hidden states at `positions`: [N, hidden]."""
        context = self.make_context(embeddings, position_ids, packing)
        hidden = embeddings
        if not torch.is_grad_enabled():
            return self.decoder.norm(self.forward_without_saving(hidden, context)[positions])

        offload = OffloadStack(hidden.device) if self.plan.offload_inputs else None
        forward_fns = self.graph_runner.replay_fns(hidden, context) if self.graph_runner else None
        if forward_fns is None:
            forward_fns = [partial(self.forward_segment, segment, offload) for segment in self.segments]
        for forward_fn, segment in zip(forward_fns, self.segments, strict=True):
            hidden = self.apply_segment(segment, forward_fn, hidden, context)
        return self.decoder.norm(hidden.index_select(0, positions))

    def make_context(self, embeddings: Tensor, position_ids: Tensor, packing: Packing) -> Context:
        uses_dropout = self.has_dropout and self.decoder.training
        return Context(
            ops=self.ops,
            packing=packing,
            rope_tables=self.rope_tables(embeddings, position_ids),
            token_keys=random_keys([len(embeddings)], embeddings.device) if uses_dropout else None,
            lora_enabled=bool(self.lora_layers) and not self.lora_layers[0].disable_adapters,
            selective_recompute=self.plan.selective_recompute,
        )

    def forward_without_saving(self, hidden: Tensor, context: Context) -> Tensor:
        for layer in self.layers:
            hidden = layer.forward_without_saving(hidden, context)
        return hidden

    def apply_segment(self, segment: Segment, forward_fn: ForwardFn, x: Tensor, context: Context) -> Tensor:
        return SegmentFunction.apply(forward_fn, context, x, *segment.flat_parameters)

    def rope_tables(self, embeddings: Tensor, position_ids: Tensor) -> RopeTables:
        rotary_emb = self.decoder.rotary_emb
        layer_types = {layer.attention_block.layer_type for layer in self.layers}
        if isinstance(rotary_emb.rope_type, dict):  # Gemma's sliding-window layers have their own RoPE frequencies
            tables = {layer_type: rotary_emb(embeddings, position_ids, layer_type) for layer_type in layer_types}
        else:
            cos, sin = rotary_emb(embeddings, position_ids)
            if cos.ndim == 4:
                sections = rotary_emb.config.rope_parameters["mrope_section"]
                cos, sin = merge_mrope_axes(cos, sections), merge_mrope_axes(sin, sections)
            tables = dict.fromkeys(layer_types, (cos, sin))
        return {layer_type: (cos[0], sin[0]) for layer_type, (cos, sin) in tables.items()}  # without the batch axis

    def forward_segment(
        self, segment: Segment, offload: OffloadStack | None, x: Tensor, context: Context
    ) -> tuple[Tensor, BackwardFn]:
        backward_fns = []
        for index in segment.layer_indices:
            layer = self.layers[index]
            # The first layers are the checkpointed ones: the backward pass reaches them last, when most memory is free.
            if index < self.plan.recomputed_layers:
                get_input = offload.push(x) if offload else x.detach
                x, layer_backward = layer.forward_checkpointed(x, context, get_input)
            else:
                x, layer_backward = layer.forward(x, context)
            backward_fns.append(layer_backward)

        def backward_fn(grad: Tensor) -> Tensor:
            self.prepare_grad_buffers(segment, context)
            while backward_fns:  # popping frees each layer's saved activations as soon as it is done
                grad = backward_fns.pop()(grad)
            return grad

        return x, backward_fn

    def prepare_grad_buffers(self, segment: Segment, context: Context) -> None:
        flat_grads = context.flat_grads
        # After a step's first micro-batch, the matmuls can add to `.grad`, which saves autograd a pass over it.
        earlier_grads: FlatGrads = {flat: flat.grad for flat in segment.flat_parameters if flat.grad is not None}
        has_all_grads = len(earlier_grads) == len(segment.flat_parameters)
        context.adds_to_grads = has_all_grads and not self.graph_runner and self.may_add_to_grad()
        if context.adds_to_grads:
            flat_grads.update(earlier_grads)
            return
        for flat in segment.flat_parameters:
            if flat not in flat_grads:  # CUDA graphs bring their own static buffers
                flat_grads[flat] = torch.empty_like(flat)
            if self.overwritten_elements[flat] < len(flat):
                flat_grads[flat].zero_()


class SegmentCtx(FunctionCtx):
    """For type checking: what `SegmentFunction` keeps on its ctx."""

    backward_fn: BackwardFn | None
    flat_grads: FlatGrads
    flat_parameters: tuple[Tensor, ...]


class SegmentFunction(torch.autograd.Function):
    """A segment as one node of autograd's graph, whose inputs are the hidden states and the flat parameters."""

    @staticmethod
    def forward(
        ctx: SegmentCtx, forward_fn: ForwardFn, context: Context, x: Tensor, *flat_parameters: Tensor
    ) -> Tensor:
        output, ctx.backward_fn = forward_fn(x.detach(), context)
        ctx.flat_grads = context.flat_grads
        ctx.flat_parameters = flat_parameters
        return output

    @staticmethod
    def backward(ctx: SegmentCtx, grad_output: Tensor) -> tuple[Tensor | None, ...]:
        backward_fn = ctx.backward_fn
        if backward_fn is None:
            raise RuntimeError("Fused layers allow one backward pass for each forward pass. Set fast_paths to false.")
        ctx.backward_fn = None
        grad_input = backward_fn(grad_output.contiguous())
        # Popping leaves autograd with the only reference to each gradient, so it can use it as `.grad` without a copy.
        grads = [ctx.flat_grads.pop(flat) for flat in ctx.flat_parameters]
        # Where the layers have added to `.grad` themselves, autograd must not add it again.
        new_grads = [None if grad is flat.grad else grad for flat, grad in zip(ctx.flat_parameters, grads, strict=True)]
        return None, None, grad_input, *new_grads
