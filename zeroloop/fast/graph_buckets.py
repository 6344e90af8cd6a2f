"""What the CUDA graphs of fused layers and of fused blocks share: the buckets of sizes, and the capture.

A graph has fixed shapes and fixed addresses. So each micro-batch is copied into static buffers and padded to the size
of a bucket, and a bucket's graphs are captured when it is first used.
"""

import math
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import NamedTuple

import torch
from torch import Tensor

from zeroloop.config.messages import notice
from zeroloop.model.attention import Packing

TOKEN_MULTIPLE = 64  # every bucket's size is a multiple of this
SIZES_PER_DOUBLING = 16  # with this many bucket sizes between two powers of two, padding wastes 2% on average
RARE_ONE_IN = 32  # a bucket is rare if fewer than one micro-batch in this many has fallen into it
NO_MORE_GRAPHS = "so the layers run without CUDA graphs from here on."


class Mode(NamedTuple):
    """The switches that change which kernels the layers launch."""

    lora_enabled: bool
    dropout_enabled: bool


class Bucket(NamedTuple):
    """Micro-batches in the same bucket replay the same graphs."""

    num_tokens: int  # with padding
    max_sequences: int
    mode: Mode


class BucketGraphs(NamedTuple):
    """One graph for each segment and pass. Between them, ZeRO-3 gathers weights and DeepSpeed takes gradients."""

    forward: list[torch.cuda.CUDAGraph]
    backward: list[torch.cuda.CUDAGraph]


def round_up(value: int, multiple: int) -> int:
    return math.ceil(value / multiple) * multiple


def bucket_size(num_tokens: int) -> int:
    power_of_two_below = (1 << num_tokens.bit_length()) // 2
    return round_up(num_tokens, max(TOKEN_MULTIPLE, power_of_two_below // SIZES_PER_DOUBLING))


class StaticPacking:
    """The sequences' boundaries, at a fixed address."""

    def __init__(self, max_tokens: int, max_seqlen: int, device: torch.device) -> None:
        self.max_seqlen = max_seqlen
        # Every token may be a sequence of its own, and rounding up to a power of two at most doubles their number.
        self.cu_seqlens = torch.zeros(2 * max_tokens + 2, dtype=torch.int32, device=device)

    def fill(self, cu_seqlens: Tensor, num_tokens: int, bucket: Bucket) -> None:
        """The padding forms further sequences of up to `max_seqlen` tokens. Any after those are empty.

        One long sequence would be slow: torch's FlashAttention sizes its grid as if each were as long as the longest.
        """
        self.cu_seqlens[: len(cu_seqlens)] = cu_seqlens
        self.cu_seqlens[len(cu_seqlens) : bucket.max_sequences + 2] = bucket.num_tokens
        inner_boundaries = range(num_tokens + self.max_seqlen, bucket.num_tokens, self.max_seqlen)
        for index, boundary in enumerate(inner_boundaries, start=len(cu_seqlens)):
            self.cu_seqlens[index].fill_(boundary)

    def of(self, bucket: Bucket) -> Packing:
        return Packing(self.cu_seqlens[: bucket.max_sequences + 2], min(bucket.num_tokens, self.max_seqlen), None)


class GraphPool:
    """Captures graphs that share their memory."""

    def __init__(self, device: torch.device) -> None:
        self.handle = torch.cuda.graph_pool_handle()
        self.stream = torch.cuda.Stream(device)

    @contextmanager
    def capture_stream(self) -> Iterator[None]:
        """Call the other two methods inside it."""
        self.stream.wait_stream(torch.cuda.current_stream())
        try:
            with torch.cuda.stream(self.stream):
                yield
        finally:
            torch.cuda.current_stream().wait_stream(self.stream)

    def warm_up(self, launch_kernels: Callable[[], None]) -> None:
        """A first call compiles kernels and allocates workspaces, which a capture does not allow."""
        launch_kernels()
        torch.cuda.synchronize()
        torch.cuda.empty_cache()

    def capture(self, launch_kernels: Callable[[], None]) -> torch.cuda.CUDAGraph:
        graph = torch.cuda.CUDAGraph()
        # In the default mode, a CUDA call from another thread would fail the capture, and NCCL's watchdog makes some.
        graph.capture_begin(self.handle, capture_error_mode="thread_local")
        try:
            launch_kernels()
        finally:
            graph.capture_end()
        return graph


class BucketedGraphs:
    """The graphs of every bucket.

    All buckets share the static buffers and one memory pool. That is safe because only one micro-batch at a time may
    be between its forward and backward replays.
    """

    def __init__(self, max_tokens: int, max_seqlen: int) -> None:
        self.max_tokens = round_up(max_tokens, TOKEN_MULTIPLE)
        # The padding is a sequence too, and can be as long as the widest gap between two bucket sizes.
        self.max_seqlen = max(max_seqlen, self.max_tokens // SIZES_PER_DOUBLING, TOKEN_MULTIPLE)
        self.graphs: dict[Bucket, BucketGraphs] = {}
        self.bucket_counts: Counter[Bucket] = Counter()
        # A weak reference to the last replay's backward function. While that is alive, the buffers are in use.
        self.pending_backward: Callable[[], object] = lambda: None
        self.capture_failed = False

    def can_take(self, num_tokens: int, packing: Packing) -> bool:
        fits = num_tokens <= self.max_tokens and packing.max_seqlen <= self.max_seqlen
        return fits and not self.capture_failed and not self.pending_backward()

    def choose_bucket(self, num_tokens: int, num_sequences: int, mode: Mode) -> Bucket:
        """A capture takes as long as several steps, so a rare bucket borrows the graphs of a slightly larger one."""
        # The largest size is captured first, so that later captures fit into the blocks that it leaves in the pool.
        size = min(bucket_size(num_tokens), self.max_tokens) if self.graphs else self.max_tokens
        # Every bucket has room for one sequence of padding. Only the first micro-batch can need more.
        extra_padding_sequences = max(0, size - num_tokens - 1) // self.max_seqlen
        max_sequences = 1 << (num_sequences + extra_padding_sequences - 1).bit_length()  # the next power of two
        own_bucket = Bucket(size, max_sequences, mode)
        self.bucket_counts[own_bucket] += 1
        if self.bucket_counts[own_bucket] * RARE_ONE_IN >= self.bucket_counts.total():
            return own_bucket

        def can_borrow(bucket: Bucket) -> bool:
            padding = bucket.num_tokens - num_tokens  # it forms one sequence, so max_seqlen limits it
            return bucket.mode == mode and bucket.max_sequences >= num_sequences and 0 <= padding <= self.max_seqlen

        return min(filter(can_borrow, self.graphs), default=own_bucket)

    def capture_if_new(self, bucket: Bucket, capture: Callable[[], BucketGraphs]) -> bool:
        """Returns whether the bucket has its graphs."""
        if bucket not in self.graphs:
            try:
                self.graphs[bucket] = capture()
            except torch.OutOfMemoryError:
                raise
            except RuntimeError as error:
                notice(f"A CUDA graph cannot be captured ({str(error).splitlines()[0]}), {NO_MORE_GRAPHS}")
                self.capture_failed = True
        return not self.capture_failed
