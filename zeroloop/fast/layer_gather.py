"""Gathering one layer's weights at a time under ZeRO-3, while the layer before it computes.

There are two slots, each as large as a layer. Even layers use one and odd layers the other, so a layer's weights always
appear at the same address, as CUDA graphs need. Gathering a layer overwrites the one that was in its slot.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor

from zeroloop.distributed.context import DistContext
from zeroloop.ds_internals.stage3 import all_gather, local_shard
from zeroloop.fast.flat_parameters import StackedWeight
from zeroloop.fast.shard_layout import ShardLayout

Buffers = dict[torch.dtype, Tensor]  # a layer has weights of two dtypes if some are in 4 bits


class Slot:
    def __init__(self, buffers: Buffers, device: torch.device) -> None:
        self.buffers = buffers
        self.layer_index: int | None = None  # the layer that is in it, or on its way
        self.filled = torch.get_device_module(device).Event()
        self.last_used = torch.get_device_module(device).Event()


class AllGather:
    """One collective that fills `whole` from all ranks' shards. `by_rank` is scratch space, unused on a single rank."""

    def __init__(self, layout: ShardLayout, whole: Tensor, by_rank: Tensor | None, rank: int) -> None:
        self.by_rank = by_rank
        self.shards = [local_shard(placement.parameter) for placement in layout.placements]
        self.shard_destinations = layout.shard_views(whole if by_rank is None else by_rank, rank)
        if by_rank is not None:
            self.own_part = by_rank.view(layout.world_size, -1)[rank]
            self.by_rank_views, self.whole_views = layout.matching_views(by_rank, whole)

    def run(self) -> None:
        # If parameters are offloaded, this is the copy from the host.
        torch._foreach_copy_(self.shard_destinations, self.shards, non_blocking=True)
        if self.by_rank is not None:
            all_gather(self.by_rank, self.own_part)
            torch._foreach_copy_(self.whole_views, self.by_rank_views)


class LayerGatherer:
    """All ranks must use the same layers in the same order."""

    def __init__(self, layers: Sequence[Sequence[StackedWeight]], dist: DistContext) -> None:
        """`layers` has each layer's weights. Their `data` become views of the layer's slot."""
        self.device_module = torch.get_device_module(dist.device)  # a CPU's streams and events do nothing
        self.stream = self.device_module.Stream()
        self.before_gather: Callable[[], None] | None = None  # set during the probe
        layouts = [layouts_by_dtype(weights, dist.world_size) for weights in layers]
        self.slots = [Slot(buffers_for(layouts, dist.device), dist.device) for _ in range(2)]
        scratch = buffers_for(layouts, dist.device) if dist.world_size > 1 else None

        self.all_gathers: list[list[AllGather]] = [[] for _ in layers]
        for index, layer_layouts in enumerate(layouts):
            for dtype, layout in layer_layouts.items():
                whole = self.slot_of(index).buffers[dtype][: layout.size]
                by_rank = scratch[dtype][: layout.size] if scratch else None
                self.all_gathers[index].append(AllGather(layout, whole, by_rank, dist.rank))
                for weight, offset in layout.whole_offsets.items():
                    weight.data = whole.narrow(0, offset, weight.shape.numel()).view(weight.shape)

    def slot_of(self, index: int) -> Slot:
        return self.slots[index % len(self.slots)]

    def forget_gathered(self) -> None:
        """Call it whenever the shards may have changed."""
        self.stream.wait_stream(self.device_module.current_stream())
        for slot in self.slots:
            slot.layer_index = None

    @contextmanager
    def gathered(self, index: int, next_index: int) -> Iterator[None]:
        """The layer's weights are whole inside this block. Afterwards the next layer, if there is one, is prefetched.

        The host has only queued the layer's kernels by then, so the prefetch runs on the GPU at the same time as they.
        """
        self.acquire(index)
        yield
        self.release(index)
        self.prefetch(next_index)

    def acquire(self, index: int) -> None:
        """Kernels that are queued from now on find the layer in its slot."""
        self.start_gather(index)
        self.slot_of(index).filled.wait()

    def release(self, index: int) -> None:
        """The slot may be overwritten once the kernels that are queued so far have run."""
        self.slot_of(index).last_used.record()

    def prefetch(self, index: int) -> None:
        if 0 <= index < len(self.all_gathers):
            self.start_gather(index)

    def start_gather(self, index: int) -> None:
        slot = self.slot_of(index)
        if slot.layer_index == index:
            return
        if self.before_gather:
            self.before_gather()
        with self.device_module.stream(self.stream):
            slot.last_used.wait()
            for collective in self.all_gathers[index]:
                collective.run()
            slot.filled.record()
        slot.layer_index = index


def layouts_by_dtype(weights: Sequence[StackedWeight], world_size: int) -> dict[torch.dtype, ShardLayout]:
    by_dtype = defaultdict(list)
    for weight in weights:
        by_dtype[weight.data.dtype].append(weight)
    return {dtype: ShardLayout(members, world_size) for dtype, members in by_dtype.items()}


def buffers_for(layouts: Sequence[dict[torch.dtype, ShardLayout]], device: torch.device) -> Buffers:
    """Room for any one of the layers."""
    sizes: dict[torch.dtype, int] = defaultdict(int)
    for layer_layouts in layouts:
        for dtype, layout in layer_layouts.items():
            sizes[dtype] = max(sizes[dtype], layout.size)
    return {dtype: torch.zeros(size, dtype=dtype, device=device) for dtype, size in sizes.items()}
