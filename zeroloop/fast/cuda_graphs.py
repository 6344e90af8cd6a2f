"""The layers' forward and backward passes as CUDA graphs, one set for each rounded size of micro-batch.

Only the layers are captured. The embeddings, the head and the loss run as ordinary Python at every step.
"""

import weakref
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from zeroloop.config.messages import notice
from zeroloop.fast.blocks import Back, Pass
from zeroloop.model.attention import Packing

Layers = Callable[[Tensor, Pass], tuple[Tensor, Back]]
Segment = tuple[Layers, Sequence[Tensor]]  # some layers, and the flat parameters that hold their trained weights
RARE = 32  # a shape is rare if fewer than one micro-batch in this many has had it


class Key(NamedTuple):
    """All that a replay sees of a micro-batch but its tensors."""

    size: int
    slots: int  # for sequences
    mode: tuple[bool, bool]  # adapters, dropout


def rounded(tokens: int) -> int:
    """Up to one of sixteen sizes for each doubling, which wastes 2% on average."""
    unit = max(64, 1 << max(0, tokens.bit_length() - 5))
    return -(-tokens // unit) * unit


class Graphs:
    """A set is one graph forward, and one back for each segment, whose gradients DeepSpeed takes before the next.

    All sets share their buffers and one pool of memory, since only one is ever between its two passes.
    """

    def __init__(self, segments: Sequence[Segment], most_tokens: int, longest: int) -> None:
        self.segments, self.most = segments, -(-most_tokens // 64) * 64
        self.longest = max(longest, self.most // 16, 64)  # the rounding forms a sequence too
        self.sets: dict[Key, list[torch.cuda.CUDAGraph]] = {}
        self.met: Counter[Key] = Counter()
        self.waiting: Callable[[], object] = lambda: None  # the way back that a caller still holds
        self.failed = False

    @torch.no_grad()
    def stand_ins(self, x: Tensor, now: Pass) -> list[Layers] | None:
        """What to call in place of each segment's layers, or None if this micro-batch must run without graphs."""
        tokens, sequences = len(x), len(now.packing.cu_seqlens) - 1
        if self.failed or self.waiting() or tokens > self.most or now.packing.max_seqlen > self.longest:
            return None
        if not self.sets:
            self.allocate(x, now)
        key = self.choose(tokens, sequences, (now.adapters, now.row_keys is not None))
        fixed = self.fill(x, now, key.size, key.slots)
        if key not in self.sets:
            try:
                self.sets[key] = self.capture(key.size, fixed)
            except torch.OutOfMemoryError:
                raise
            except RuntimeError as error:
                notice(f"The layers cannot be captured in a CUDA graph, and run without: {str(error).splitlines()[0]}")
                self.failed = True
                return None
        return [partial(self.replay, self.sets[key], key.size, number) for number in range(len(self.segments))]

    def choose(self, tokens: int, sequences: int, mode: tuple[bool, bool]) -> Key:
        """A capture takes as long as several steps, so a rare shape borrows the set of a slightly larger one."""
        # The largest goes first, so that the others fit into the blocks it leaves in the pool.
        size = min(rounded(tokens), self.most) if self.sets else self.most
        own = Key(size, 1 << (sequences - 1).bit_length(), mode)
        self.met[own] += 1
        if self.met[own] * RARE >= self.met.total():
            return own
        fitting = (key for key in self.sets if key.mode == mode and key.slots >= sequences)
        # The padding is one more sequence, so it may be no longer than the others.
        return min((key for key in fitting if 0 <= key.size - tokens <= self.longest), default=own)

    def replay(
        self, graphs: list[torch.cuda.CUDAGraph], size: int, number: int, x: Tensor, now: Pass
    ) -> tuple[Tensor, Back]:
        """Values pass between segments inside `self.result`. What autograd carries there is only a token."""
        tokens, first, last = len(x), number == 0, number == len(self.segments) - 1

        def back(dy: Tensor) -> Tensor:
            if last:
                self.result[:tokens] = dy
                self.result[tokens:size] = 0
            graphs[-1 - number].replay()
            # Copies, because autograd may adopt a gradient as `.grad`, where the next replay would overwrite it.
            now.gradients.update({flat: self.gradients[flat].clone() for flat in self.segments[number][1]})
            return self.result[:tokens].clone() if first else dy

        if first:
            graphs[0].replay()
            self.waiting = weakref.ref(back)
        return self.result[:tokens].clone() if last else x, back

    def allocate(self, x: Tensor, now: Pass) -> None:
        def room(like: Tensor) -> Tensor:
            return like.new_zeros(self.most, *like.shape[1:])

        self.input, self.result = room(x), room(x)  # `result` carries the output, its gradient, and the input's
        self.rotary = {kind: (room(cos), room(sin)) for kind, (cos, sin) in now.rotary.items()}
        self.row_keys = room(now.packing.cu_seqlens)
        self.cu_seqlens = now.packing.cu_seqlens.new_zeros(2 * self.most + 2)
        places = {flat: (place, len(flat)) for _, flats in self.segments for place, flat in enumerate(flats)}
        buffers = {place: x.new_empty(place[1]) for place in set(places.values())}  # segments take turns in them
        self.gradients = {flat: buffers[place] for flat, place in places.items()}
        self.pool, self.stream = torch.cuda.graph_pool_handle(), torch.cuda.Stream(x.device)

    def fill(self, x: Tensor, now: Pass, size: int, slots: int) -> Pass:
        """Copy the micro-batch into the fixed buffers. Zeros fill the rest, as one more sequence and empty ones."""
        tokens, edges = len(x), len(now.packing.cu_seqlens)
        self.input[:tokens] = x
        self.input[tokens:size] = 0
        for kind, (cos, sin) in self.rotary.items():
            cos[:tokens], sin[:tokens] = now.rotary[kind]
        if now.row_keys is not None:
            self.row_keys[:tokens] = now.row_keys
        self.cu_seqlens[:edges] = now.packing.cu_seqlens
        self.cu_seqlens[edges : slots + 2] = size
        return replace(
            now,
            packing=Packing(self.cu_seqlens[: slots + 2], size if size == self.most else min(size, self.longest), None),
            rotary={kind: (cos[:size], sin[:size]) for kind, (cos, sin) in self.rotary.items()},
            row_keys=None if now.row_keys is None else self.row_keys[:size],
            gradients=self.gradients,
        )

    def capture(self, size: int, fixed: Pass) -> list[torch.cuda.CUDAGraph]:
        backs: list[Back] = []

        def forward() -> None:
            x = self.input[:size]
            for layers, _ in self.segments:
                x, back = layers(x, fixed)
                backs.append(back)
            self.result[:size] = x

        def backward() -> None:
            self.result[:size] = backs.pop()(self.result[:size])

        works, graphs = [forward, *[backward] * len(self.segments)], []
        self.stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self.stream):
            if not self.sets:  # kernels are compiled and workspaces made at first use, which cannot be captured
                for work in works:
                    work()
                torch.cuda.synchronize()
                torch.cuda.empty_cache()
            for work in works:
                graphs.append(graph := torch.cuda.CUDAGraph())
                graph.capture_begin(self.pool, capture_error_mode="thread_local")  # NCCL's watchdog runs meanwhile
                try:
                    work()
                finally:
                    graph.capture_end()
        torch.cuda.current_stream().wait_stream(self.stream)
        return graphs
