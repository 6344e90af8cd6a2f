"""Replaying the fused layers' forward and backward passes as CUDA graphs, which removes their launch overhead.

A graph has fixed shapes and fixed addresses. So each micro-batch is copied into static buffers and padded to the size
of a bucket, and a bucket's graphs are captured when it is first used.

Only the layers are captured. The embeddings, the head and the loss run as ordinary Python at every step.
"""

import math
import weakref
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from zeroloop.config.messages import notice
from zeroloop.fast.blocks import BackwardFn, Context, ForwardFn
from zeroloop.fast.flat_parameters import FlatGrads
from zeroloop.model.attention import Packing

TOKEN_MULTIPLE = 64  # every bucket's size is a multiple of this
SIZES_PER_DOUBLING = 16  # with this many bucket sizes between two powers of two, padding wastes 2% on average
RARE_ONE_IN = 32  # a bucket is rare if fewer than one micro-batch in this many has fallen into it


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


class StaticBuffers:
    """The tensors that the graphs read and write. They fit the largest bucket, and smaller ones use their start."""

    def __init__(
        self, x: Tensor, context: Context, flat_parameters: Sequence[Sequence[Tensor]], max_tokens: int
    ) -> None:
        def per_token_buffer(like: Tensor) -> Tensor:
            return like.new_zeros(max_tokens, *like.shape[1:])

        self.input = per_token_buffer(x)  # [max_tokens, hidden]
        # This holds the layers' output, and then the gradient as it passes back from segment to segment.
        self.hidden = per_token_buffer(x)  # [max_tokens, hidden]
        self.rope_tables = {
            layer_type: (per_token_buffer(cos), per_token_buffer(sin))
            for layer_type, (cos, sin) in context.rope_tables.items()
        }
        self.token_keys = torch.zeros(max_tokens, dtype=torch.int32, device=x.device)
        # Every token may be a sequence of its own, and rounding up to a power of two at most doubles their number.
        self.cu_seqlens = context.packing.cu_seqlens.new_zeros(2 * max_tokens + 2)

        # A segment's gradients are copied out before the next segment runs, so segments can share their buffers.
        self.flat_grads: FlatGrads = {}
        shared_buffers: dict[tuple[int, int], Tensor] = {}
        for segment_parameters in flat_parameters:
            for position, flat in enumerate(segment_parameters):
                key = (position, len(flat))
                if key not in shared_buffers:
                    shared_buffers[key] = x.new_empty(len(flat))
                self.flat_grads[flat] = shared_buffers[key]

    def fill(self, x: Tensor, context: Context, bucket: Bucket) -> None:
        """Copy a micro-batch in. Its padding is zeros and forms one more sequence. Any further sequences are empty."""
        num_tokens = len(x)
        self.input[:num_tokens] = x
        self.input[num_tokens : bucket.num_tokens] = 0
        for layer_type, (static_cos, static_sin) in self.rope_tables.items():
            cos, sin = context.rope_tables[layer_type]
            static_cos[:num_tokens] = cos
            static_sin[:num_tokens] = sin
        if context.token_keys is not None:
            self.token_keys[:num_tokens] = context.token_keys
        cu_seqlens = context.packing.cu_seqlens
        self.cu_seqlens[: len(cu_seqlens)] = cu_seqlens
        self.cu_seqlens[len(cu_seqlens) : bucket.max_sequences + 2] = bucket.num_tokens

    def static_context(self, context: Context, bucket: Bucket, max_seqlen: int) -> Context:
        """The context to capture with: its tensors are views of these buffers."""
        size = bucket.num_tokens
        return replace(
            context,
            packing=Packing(self.cu_seqlens[: bucket.max_sequences + 2], max_seqlen, None),
            rope_tables={layer_type: (cos[:size], sin[:size]) for layer_type, (cos, sin) in self.rope_tables.items()},
            token_keys=None if context.token_keys is None else self.token_keys[:size],
            flat_grads=self.flat_grads,
        )


class GraphRunner:
    """Captures and replays the graphs of every bucket.

    All buckets share the static buffers and one memory pool. That is safe because only one micro-batch at a time may
    be between its forward and backward replays.
    """

    # These are made for the first micro-batch.
    buffers: StaticBuffers
    memory_pool: "torch.cuda._POOL_HANDLE"
    capture_stream: torch.cuda.Stream

    def __init__(
        self,
        forward_fns: Sequence[ForwardFn],
        flat_parameters: Sequence[Sequence[Tensor]],
        max_tokens: int,
        max_seqlen: int,
    ) -> None:
        """`forward_fns` and `flat_parameters` have one entry for each of the decoder's segments."""
        self.forward_fns = forward_fns
        self.flat_parameters = flat_parameters
        self.max_tokens = round_up(max_tokens, TOKEN_MULTIPLE)
        # The padding is a sequence too, and can be as long as the widest gap between two bucket sizes.
        self.max_seqlen = max(max_seqlen, self.max_tokens // SIZES_PER_DOUBLING, TOKEN_MULTIPLE)
        self.graphs: dict[Bucket, BucketGraphs] = {}
        self.bucket_counts: Counter[Bucket] = Counter()
        # A weak reference to the last replay's backward function. While that is alive, the buffers are in use.
        self.pending_backward: Callable[[], BackwardFn | None] = lambda: None
        self.capture_failed = False

    @torch.no_grad()
    def replay_fns(self, x: Tensor, context: Context) -> list[ForwardFn] | None:
        """Load the micro-batch, and return what to call for each segment. Returns None if it must run eagerly."""
        fits = len(x) <= self.max_tokens and context.packing.max_seqlen <= self.max_seqlen
        if self.capture_failed or self.pending_backward() or not fits:
            return None
        if not self.graphs:
            self.buffers = StaticBuffers(x, context, self.flat_parameters, self.max_tokens)
            self.memory_pool = torch.cuda.graph_pool_handle()
            self.capture_stream = torch.cuda.Stream(x.device)

        num_sequences = len(context.packing.cu_seqlens) - 1
        mode = Mode(context.lora_enabled, dropout_enabled=context.token_keys is not None)
        bucket = self.choose_bucket(len(x), num_sequences, mode)
        self.buffers.fill(x, context, bucket)
        if bucket not in self.graphs:
            try:
                self.graphs[bucket] = self.capture(bucket, context)
            except torch.OutOfMemoryError:
                raise
            except RuntimeError as error:
                notice(f"The layers cannot be captured in a CUDA graph, and run without: {str(error).splitlines()[0]}")
                self.capture_failed = True
                return None
        return [partial(self.replay, bucket, index) for index in range(len(self.forward_fns))]

    def choose_bucket(self, num_tokens: int, num_sequences: int, mode: Mode) -> Bucket:
        """A capture takes as long as several steps, so a rare bucket borrows the graphs of a slightly larger one."""
        # The largest size is captured first, so that later captures fit into the blocks that it leaves in the pool.
        size = min(bucket_size(num_tokens), self.max_tokens) if self.graphs else self.max_tokens
        max_sequences = 1 << (num_sequences - 1).bit_length()  # the next power of two
        own_bucket = Bucket(size, max_sequences, mode)
        self.bucket_counts[own_bucket] += 1
        if self.bucket_counts[own_bucket] * RARE_ONE_IN >= self.bucket_counts.total():
            return own_bucket

        def can_borrow(bucket: Bucket) -> bool:
            padding = bucket.num_tokens - num_tokens  # it forms one sequence, so max_seqlen limits it
            return bucket.mode == mode and bucket.max_sequences >= num_sequences and 0 <= padding <= self.max_seqlen

        return min(filter(can_borrow, self.graphs), default=own_bucket)

    def replay(self, bucket: Bucket, segment_index: int, x: Tensor, context: Context) -> tuple[Tensor, BackwardFn]:
        """Takes the place of one segment's forward function.

        Only the last segment returns a real output. Between segments, values travel at addresses that the graphs know,
        and the tensors that autograd passes along are only placeholders.
        """
        graphs = self.graphs[bucket]
        buffers = self.buffers
        num_tokens = len(x)
        is_first = segment_index == 0
        is_last = segment_index == len(self.forward_fns) - 1

        def backward_fn(grad_output: Tensor) -> Tensor:
            if is_last:
                buffers.hidden[:num_tokens] = grad_output
                buffers.hidden[num_tokens : bucket.num_tokens] = 0
            graphs.backward[segment_index].replay()
            for flat in self.flat_parameters[segment_index]:
                # A copy, because autograd may keep this tensor as `.grad`, and the next replay would overwrite it.
                context.flat_grads[flat] = buffers.flat_grads[flat].clone()
            return buffers.hidden[:num_tokens].clone() if is_first else grad_output

        graphs.forward[segment_index].replay()
        if is_last:  # earlier segments may have nothing to train, and autograd then drops their backward functions
            self.pending_backward = weakref.ref(backward_fn)
        output = buffers.hidden[:num_tokens].clone() if is_last else x
        return output, backward_fn

    def capture(self, bucket: Bucket, context: Context) -> BucketGraphs:
        size = bucket.num_tokens
        # The largest bucket is also used for the first micro-batch, whose padding can have any length.
        max_seqlen = size if size == self.max_tokens else min(size, self.max_seqlen)
        buffers = self.buffers
        static_context = buffers.static_context(context, bucket, max_seqlen)
        backward_fns: list[BackwardFn] = []
        next_input: list[Tensor] = []  # holds one segment's output until the next has read it

        def forward_one_segment() -> None:
            index = len(backward_fns)
            x = next_input.pop() if index else buffers.input[:size]
            x, backward_fn = self.forward_fns[index](x, static_context)
            backward_fns.append(backward_fn)
            if len(backward_fns) < len(self.forward_fns):
                next_input.append(x)
            else:
                buffers.hidden[:size] = x

        def backward_one_segment() -> None:
            buffers.hidden[:size] = backward_fns.pop()(buffers.hidden[:size])

        self.capture_stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self.capture_stream):
            if not self.graphs:
                # Warm up: a first call compiles kernels and allocates workspaces, which a capture does not allow.
                for _ in self.forward_fns:
                    forward_one_segment()
                while backward_fns:
                    backward_one_segment()
                torch.cuda.synchronize()
                torch.cuda.empty_cache()
            forward_graphs = [self.capture_graph(forward_one_segment) for _ in self.forward_fns]
            backward_graphs = [self.capture_graph(backward_one_segment) for _ in self.forward_fns]
        torch.cuda.current_stream().wait_stream(self.capture_stream)
        backward_graphs.reverse()  # the last segment's was captured first
        return BucketGraphs(forward_graphs, backward_graphs)

    def capture_graph(self, launch_kernels: Callable[[], None]) -> torch.cuda.CUDAGraph:
        graph = torch.cuda.CUDAGraph()
        # In the default mode, a CUDA call from another thread would fail the capture, and NCCL's watchdog makes some.
        graph.capture_begin(self.memory_pool, capture_error_mode="thread_local")
        try:
            launch_kernels()
        finally:
            graph.capture_end()
        return graph
