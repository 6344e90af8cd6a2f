"""The two orders in which sharded weights can lie in a flat tensor, and the copies between them.

For two weights a and b on two ranks:

    by rank   a0 b0 | a1 b1   what an all-gather returns, and what a reduce-scatter takes
    whole     a0 a1 | b0 b1   what a matmul reads, and what the backward pass writes

Both have the same size, and on a single rank they are the same.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor, nn

from zeroloop.ds_internals.parameters import full_shape
from zeroloop.ds_internals.stage3 import local_shard
from zeroloop.fast.flat_parameters import ALIGNMENT, StackedWeight


class Placement(NamedTuple):
    """Where one parameter lies, in elements."""

    parameter: nn.Parameter
    shard_offset: int  # within each rank's part of the order by rank
    shard_size: int  # with ZeRO-3's padding
    whole_offset: int
    whole_size: int


class ShardLayout:
    def __init__(self, weights: Sequence[StackedWeight], world_size: int) -> None:
        self.world_size = world_size
        self.placements: list[Placement] = []
        self.whole_offsets: dict[StackedWeight, int] = {}
        shard_offset = 0
        for weight in weights:
            whole_offset = world_size * shard_offset
            self.whole_offsets[weight] = whole_offset
            for parameter in weight.parameters:
                shard_size = len(local_shard(parameter))
                whole_size = full_shape(parameter).numel()
                self.placements.append(Placement(parameter, shard_offset, shard_size, whole_offset, whole_size))
                shard_offset += shard_size
                whole_offset += whole_size
            shard_offset = math.ceil(shard_offset / ALIGNMENT) * ALIGNMENT
        self.size = world_size * shard_offset

    def shard_views(self, by_rank: Tensor, rank: int) -> list[Tensor]:
        """Where that rank's shard of each parameter lies."""
        part = by_rank.view(self.world_size, -1)[rank]
        return [part.narrow(0, placement.shard_offset, placement.shard_size) for placement in self.placements]

    def matching_views(self, by_rank: Tensor, whole: Tensor) -> tuple[list[Tensor], list[Tensor]]:
        """Views of each tensor, such that copying one list to the other changes the order. They leave out padding."""
        by_rank = by_rank.view(self.world_size, -1)
        by_rank_views = []
        whole_views = []
        for _, shard_offset, shard_size, whole_offset, whole_size in self.placements:
            shards = by_rank.narrow(1, shard_offset, shard_size)  # [world_size, shard_size]
            elements = whole.narrow(0, whole_offset, whole_size)
            full_shards, remainder = divmod(whole_size, shard_size)
            by_rank_views.append(shards[:full_shards])
            whole_views.append(elements[: whole_size - remainder].view(full_shards, shard_size))
            if remainder:
                by_rank_views.append(shards[full_shards, :remainder])
                whole_views.append(elements[-remainder:])
        return by_rank_views, whole_views
