"""The fused decoder under ZeRO-3.

DeepSpeed still shards every parameter, reduces the gradients and updates. What changes is the size of the pieces, since
its hooks cost more time for each parameter than a short micro-batch's matmuls do:

- A layer's weights are gathered by one collective (layer_gather.py), and not module by module.
- The optimizer holds one flat parameter for each layer and group (sharded_flats.py).
"""

from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from zeroloop.distributed.context import DistContext
from zeroloop.ds_internals import stage3
from zeroloop.fast.block_autograd import BlockGroup
from zeroloop.fast.blocks import BackwardFn, Context, ForwardFn
from zeroloop.fast.decoder import FusedDecoder, Segment
from zeroloop.fast.flat_parameters import FlatViews, StackedWeight
from zeroloop.fast.operations import TorchOps
from zeroloop.fast.sharded_layers import ShardedLayers
from zeroloop.model.attention import Packing


class ShardedDecoder(FusedDecoder):
    def __init__(
        self, decoder: PreTrainedModel, optimizer: torch.optim.Optimizer, ops: TorchOps, dist: DistContext
    ) -> None:
        stage3.shard_remaining(decoder.layers.parameters())
        super().__init__(decoder, optimizer, ops)
        # The model's own layers run only in the probe. They use the same slots, so it needs no memory for weights.
        self.own_layers = ShardedLayers(decoder.layers, [BlockGroup(layer.weights()) for layer in self.layers], dist)
        self.gatherer = self.own_layers.gatherer
        self.flats = self.own_layers.flats

    # Set-up

    def segment_ranges(self) -> list[range]:
        return [range(index, index + 1) for index in range(len(self.layers))]

    def make_flat_parameter(self, weights: Sequence[StackedWeight]) -> nn.Parameter:
        return self.flats.make(weights)

    def flat_views(self) -> FlatViews:
        """None: the parameters are no views of the flat ones. Their shards are, which `ZeroState` knows."""
        return {}

    def refresh_views(self) -> None:
        self.flats.refresh_views()

    # The passes

    def __call__(self, embeddings: Tensor, position_ids: Tensor, packing: Packing, positions: Tensor) -> Tensor:
        self.gatherer.forget_gathered()
        self.flats.restore_shapes()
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
                context.flat_grads[flat] = self.flats.ordered_by_rank(flat, context.flat_grads[flat])
            return grad_input

        return output, backward_fn
