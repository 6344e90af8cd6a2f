"""Replaying the fused layers' forward and backward passes as CUDA graphs, which removes their launch overhead.

Only the layers are captured. The embeddings, the head and the loss run as ordinary Python at every step.
graph_buckets.py says how micro-batches of many sizes share graphs.
"""

import weakref
from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from zeroloop.fast.blocks import BackwardFn, Context, ForwardFn
from zeroloop.fast.flat_parameters import FlatGrads
from zeroloop.fast.graph_buckets import Bucket, BucketedGraphs, BucketGraphs, GraphPool, Mode, StaticPacking


class StaticBuffers:
    """The tensors that the graphs read and write. They fit the largest bucket, and smaller ones use their start."""

    def __init__(
        self, x: Tensor, context: Context, flat_parameters: Sequence[Sequence[Tensor]], max_tokens: int, max_seqlen: int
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
        self.packing = StaticPacking(max_tokens, max_seqlen, x.device)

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
        """Copy a micro-batch in. Its padding is zeros."""
        num_tokens = len(x)
        self.input[:num_tokens] = x
        self.input[num_tokens : bucket.num_tokens] = 0
        for layer_type, (static_cos, static_sin) in self.rope_tables.items():
            cos, sin = context.rope_tables[layer_type]
            static_cos[:num_tokens] = cos
            static_sin[:num_tokens] = sin
        if context.token_keys is not None:
            self.token_keys[:num_tokens] = context.token_keys
        self.packing.fill(context.packing.cu_seqlens, num_tokens, bucket)

    def static_context(self, context: Context, bucket: Bucket) -> Context:
        """The context to capture with: its tensors are views of these buffers."""
        size = bucket.num_tokens
        return replace(
            context,
            packing=self.packing.of(bucket),
            rope_tables={layer_type: (cos[:size], sin[:size]) for layer_type, (cos, sin) in self.rope_tables.items()},
            token_keys=None if context.token_keys is None else self.token_keys[:size],
            flat_grads=self.flat_grads,
        )


class GraphRunner(BucketedGraphs):
    # These are made for the first micro-batch.
    buffers: StaticBuffers
    pool: GraphPool

    def __init__(
        self,
        forward_fns: Sequence[ForwardFn],
        flat_parameters: Sequence[Sequence[Tensor]],
        max_tokens: int,
        max_seqlen: int,
    ) -> None:
        """`forward_fns` and `flat_parameters` have one entry for each of the decoder's segments."""
        super().__init__(max_tokens, max_seqlen)
        self.forward_fns = forward_fns
        self.flat_parameters = flat_parameters

    @torch.no_grad()
    def replay_fns(self, x: Tensor, context: Context) -> list[ForwardFn] | None:
        """Load the micro-batch, and return what to call for each segment. Returns None if it must run eagerly."""
        if not self.can_take(len(x), context.packing):
            return None
        if not self.graphs:
            self.buffers = StaticBuffers(x, context, self.flat_parameters, self.max_tokens, self.max_seqlen)
            self.pool = GraphPool(x.device)

        num_sequences = len(context.packing.cu_seqlens) - 1
        mode = Mode(context.lora_enabled, dropout_enabled=context.token_keys is not None)
        bucket = self.choose_bucket(len(x), num_sequences, mode)
        self.buffers.fill(x, context, bucket)
        if not self.capture_if_new(bucket, partial(self.capture, bucket, context)):
            return None
        return [partial(self.replay, bucket, index) for index in range(len(self.forward_fns))]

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
        buffers = self.buffers
        static_context = buffers.static_context(context, bucket)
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

        def both_passes() -> None:
            for _ in self.forward_fns:
                forward_one_segment()
            while backward_fns:
                backward_one_segment()

        with self.pool.capture_stream():
            if not self.graphs:
                self.pool.warm_up(both_passes)
            forward_graphs = [self.pool.capture(forward_one_segment) for _ in self.forward_fns]
            backward_graphs = [self.pool.capture(backward_one_segment) for _ in self.forward_fns]
        backward_graphs.reverse()  # the last segment's was captured first
        return BucketGraphs(forward_graphs, backward_graphs)
