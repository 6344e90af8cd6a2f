"""Flat parameters under ZeRO-3.

The optimizer holds one for each layer and group. A rank's shard of it consists of that rank's shards of the layer's own
parameters, so the flat parameter and its gradient are ordered by rank (shard_layout.py).
"""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from zeroloop.ds_internals import stage3
from zeroloop.fast.flat_parameters import StackedWeight
from zeroloop.fast.shard_layout import ShardLayout


class ShardedFlats:
    def __init__(self, world_size: int) -> None:
        self.world_size = world_size
        self.layouts: dict[nn.Parameter, ShardLayout] = {}  # of each flat parameter

    def make(self, weights: Sequence[StackedWeight]) -> nn.Parameter:
        layout = ShardLayout(weights, self.world_size)
        members = [(placement.parameter, placement.shard_offset) for placement in layout.placements]
        flat = stage3.flat_parameter_of(members, layout.size)
        self.layouts[flat] = layout
        for weight, offset in layout.whole_offsets.items():
            weight.flat = flat
            weight.offset = offset  # where the backward pass writes its gradient
        return flat

    def refresh_views(self) -> None:
        """`deepspeed.initialize` moves the flat parameters' shards into a buffer of its own."""
        for flat in self.layouts:
            stage3.share_shard_with_members(flat)

    def restore_shapes(self) -> None:
        """Nothing reads the flat parameters, but autograd wants them to have their gradients' shapes."""
        if not self.layouts:
            return
        zero = next(iter(self.layouts)).new_zeros(())
        for flat, layout in self.layouts.items():
            flat.data = zero.expand(layout.size)

    def ordered_by_rank(self, flat: nn.Parameter, gradient: Tensor) -> Tensor:
        if self.world_size == 1:
            return gradient
        by_rank = torch.zeros_like(gradient)  # the padding counts towards the gradient's norm
        torch._foreach_copy_(*self.layouts[flat].matching_views(by_rank, gradient))
        return by_rank
