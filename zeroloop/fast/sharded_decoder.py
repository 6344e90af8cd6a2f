"""The fused decoder under ZeRO-3.

DeepSpeed still shards every parameter, reduces the gradients and updates. What changes is the size of the pieces, since
its hooks cost more time for each parameter than a short micro-batch's matmuls do:

- A layer's weights are gathered by one collective (layer_gather.py), and not module by module.
- The optimizer holds one flat parameter for each layer and group. A rank's shard of it consists of that rank's shards
  of the layer's own parameters, so the flat parameter and its gradient are ordered by rank (shard_layout.py).
"""

from collections.abc import Sequence
from functools import partial

import numpy as np
import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from zeroloop.dataset.collation import collate
from zeroloop.distributed.context import DistContext
from zeroloop.ds_internals import stage3
from zeroloop.fast.blocks import BackwardFn, Context, ForwardFn
from zeroloop.fast.decoder import FusedDecoder, Segment
from zeroloop.fast.flat_parameters import FlatViews, StackedWeight
from zeroloop.fast.layer_gather import LayerGatherer
from zeroloop.fast.operations import TorchOps
from zeroloop.fast.shard_layout import ShardLayout
from zeroloop.model.attention import Packing
from zeroloop.model.probe import describe
from zeroloop.model.vision import Vision

PROBE_TOKENS = 32


class ShardedDecoder(FusedDecoder):
    def __init__(
        self, decoder: PreTrainedModel, optimizer: torch.optim.Optimizer, ops: TorchOps, dist: DistContext
    ) -> None:
        stage3.shard_remaining(decoder.layers.parameters())
        super().__init__(decoder, optimizer, ops)
        self.world_size = dist.world_size
        self.gatherer = LayerGatherer([layer.weights() for layer in self.layers], dist)
        self.layouts: dict[nn.Parameter, ShardLayout] = {}  # of each flat parameter

    # Set-up

    def segment_ranges(self) -> list[range]:
        return [range(index, index + 1) for index in range(len(self.layers))]

    def make_flat_parameter(self, weights: Sequence[StackedWeight]) -> nn.Parameter:
        layout = ShardLayout(weights, self.world_size)
        members = [(placement.parameter, placement.shard_offset) for placement in layout.placements]
        flat = stage3.flat_parameter_of(members, layout.size)
        self.layouts[flat] = layout
        for weight, offset in layout.whole_offsets.items():
            weight.flat = flat
            weight.offset = offset  # where the backward pass writes its gradient
        return flat

    def flat_views(self) -> FlatViews:
        """None: the parameters are no views of the flat ones. Their shards are, which `ZeroState` knows."""
        return {}

    def refresh_views(self) -> None:
        for flat in self.layouts:
            stage3.share_shard_with_members(flat)

    @torch.no_grad()
    def why_backward_fails(self, vision: Vision | None) -> str | None:
        """Run one layer's backward pass. The probe cannot, since the model's own would keep every weight gathered."""
        x = self.weights[0].data.new_ones(PROBE_TOKENS, self.decoder.config.hidden_size)
        input_ids = np.arange(PROBE_TOKENS)
        batch = collate([{"input_ids": input_ids, "labels": input_ids}]).to(x.device)
        position_ids = vision.positions(batch) if vision else batch.position_ids[None]
        context = self.make_context(x, position_ids, Packing(batch.cu_seqlens, PROBE_TOKENS, batch.lengths))
        with self.gatherer.gathered(0, next_index=-1):
            try:
                output, backward_fn = self.layers[0].forward(x, context)
                backward_fn(output)
            except Exception as error:
                return f"they fail to run here ({describe(error)})"
        return None

    # The passes

    def __call__(self, embeddings: Tensor, position_ids: Tensor, packing: Packing, positions: Tensor) -> Tensor:
        self.gatherer.forget_gathered()
        # Nothing reads the flat parameters, but autograd wants them to have their gradients' shapes.
        zero = embeddings.new_zeros(())
        for flat, layout in self.layouts.items():
            flat.data = zero.expand(layout.size)
        return super().__call__(embeddings, position_ids, packing, positions)

    def forward_without_saving(self, hidden: Tensor, context: Context) -> Tensor:
        for index, layer in enumerate(self.layers):
            with self.gatherer.gathered(index, next_index=index + 1):
                hidden = layer.forward_without_saving(hidden, context)
        return hidden

    def apply_segment(self, segment: Segment, forward_fn: ForwardFn, x: Tensor, context: Context) -> Tensor:
        return super().apply_segment(segment, partial(self.forward_gathered, segment, forward_fn), x, context)

    def forward_gathered(
        self, segment: Segment, forward_fn: ForwardFn, x: Tensor, context: Context
    ) -> tuple[Tensor, BackwardFn]:
        """`forward_fn` may replay a CUDA graph, so the collectives stay outside it."""
        (index,) = segment.layer_indices
        with self.gatherer.gathered(index, next_index=index + 1):
            output, layer_backward = forward_fn(x, context)

        def backward_fn(grad_output: Tensor) -> Tensor:
            with self.gatherer.gathered(index, next_index=index - 1):
                grad_input = layer_backward(grad_output)
            for flat in segment.flat_parameters:
                context.flat_grads[flat] = self.ordered_by_rank(flat, context.flat_grads[flat])
            return grad_input

        return output, backward_fn

    def ordered_by_rank(self, flat: nn.Parameter, gradient: Tensor) -> Tensor:
        if self.world_size == 1:
            return gradient
        by_rank = torch.zeros_like(gradient)  # the padding counts towards the gradient's norm
        torch._foreach_copy_(*self.layouts[flat].matching_views(by_rank, gradient))
        return by_rank
