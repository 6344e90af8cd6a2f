"""Causal attention over sequences end to end, for Hopper.

Torch's variable-length FlashAttention is written for Ampere, and its tiles are larger than most short rows. cuDNN's
needs a plan for each length. Here a program takes a tile of the micro-batch's tokens, whichever sequences they are in.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

# By the size of a head, for the three kernels: a program's own tokens, those that it visits at a time, warps, stages.
TILES = {
    64: ((64, 64, 4, 3), (64, 64, 4, 3), (64, 128, 4, 2)),
    128: ((64, 64, 4, 3), (64, 64, 4, 2), (64, 32, 4, 2)),
    256: ((128, 32, 8, 3), (128, 32, 8, 3), (128, 32, 8, 3)),
}


class TiledAttention(torch.autograd.Function):
    """The tensors are [tokens, heads, size], with each head's elements side by side."""

    @staticmethod
    def forward(
        ctx: Any, query: Tensor, key: Tensor, value: Tensor, cu_seqlens: Tensor, window: int | None, scale: float
    ) -> Tensor:
        (tokens, heads, _), ctx.numbers = query.shape, (window or 2**30, scale)
        mixed, reach = query.new_empty(query.shape), cu_seqlens.new_empty(tokens)
        totals = query.new_empty((heads, tokens), dtype=torch.float32)
        ctx.save_for_backward(query, key, value, cu_seqlens, mixed, totals, reach)
        launch(0, query, key, value, cu_seqlens, *ctx.numbers, mixed, totals, reach)
        return mixed

    @staticmethod
    def backward(ctx: Any, d_mixed: Tensor) -> tuple[Tensor | None, ...]:
        query, key, value, cu_seqlens, mixed, totals, reach = ctx.saved_tensors
        shared = query, key, value, cu_seqlens, *ctx.numbers, d_mixed.contiguous(), totals, reach
        dq, d_pair, means = torch.empty_like(mixed), mixed.new_empty(2, *mixed.shape), torch.empty_like(totals)
        launch(1, *shared, means, mixed, dq)
        if query.shape[2] > 128:  # the registers cannot hold both sums
            launch(2, *shared, means, d_pair[0], None)
            launch(2, *shared, means, None, d_pair[1])
        else:
            launch(2, *shared, means, *d_pair)
        return dq, *d_pair.unflatten(2, (key.shape[1], -1)).sum(3), None, None, None  # over the heads of a group


def launch(number: int, query: Tensor, key: Tensor, value: Tensor, cu_seqlens: Tensor, *rest: Any) -> None:
    (tokens, heads, size), kernel = query.shape, (attend_kernel, queries_back_kernel, keys_back_kernel)[number]
    own, visited, warps, stages = TILES[size][number]
    kernel[heads * triton.cdiv(tokens, own),](
        *(query, key, value, query.stride(0), key.stride(0), value.stride(0), tokens, cu_seqlens, len(cu_seqlens)),
        *(*rest, heads, heads // key.shape[1], size, own, visited),
        num_warps=warps,
        num_stages=stages,
    )


# fmt: off
@triton.jit
def tile(x: tl.tensor, stride: int, start: int, tokens: int, head: int, T: tl.constexpr, D: tl.constexpr) -> tl.tensor:
    """One head of T tokens."""
    t, corner = tl.arange(0, T)[:, None], x + tl.cast(start, tl.int64) * stride
    return tl.load(corner + (t * stride + head * D + tl.arange(0, D)), start + t < tokens, 0)


@triton.jit
def put(x: tl.tensor, values: tl.tensor, t: tl.tensor, tokens: int, head: int, HEADS: tl.constexpr) -> None:
    D: tl.constexpr = values.shape[1]
    tl.store(x + (t[:, None].to(tl.int64) * HEADS + head) * D + tl.arange(0, D), values, t[:, None] < tokens)


@triton.jit
def sees(distance: tl.tensor, reach: tl.tensor) -> tl.tensor:
    """Whether 0 <= distance <= reach, in one comparison."""
    return distance.to(tl.uint32) <= reach.to(tl.uint32)


@triton.jit(do_not_specialize=["tokens", "edges", "window"])
def attend_kernel(
    query: tl.tensor, key: tl.tensor, value: tl.tensor, query_row: int, key_row: int, value_row: int, tokens: int,
    cu_seqlens: tl.tensor, edges: int, window: int, scale: float, mixed: tl.tensor, totals: tl.tensor,
    reaches: tl.tensor, HEADS: tl.constexpr, GROUP: tl.constexpr, D: tl.constexpr, T: tl.constexpr, N: tl.constexpr,
) -> None:
    """Also keeps how far back each token sees, and the base-2 logarithm of its softmax's denominator."""
    head, start = tl.program_id(0) % HEADS, (tl.num_programs(0) - 1 - tl.program_id(0)) // HEADS * T  # long work first
    t, q = start + tl.arange(0, T), tile(query, query_row, start, tokens, head, T, D)
    first = t - window + 1
    for part in range(0, edges, 32):
        edge = tl.load(cu_seqlens + part + tl.arange(0, 32), part + tl.arange(0, 32) < edges, 0)
        first = tl.maximum(first, tl.max(tl.where(edge <= t[:, None], edge, 0), 1))
    top, total, result = tl.full((T,), -1e30, tl.float32), tl.zeros((T,), tl.float32), tl.zeros((T, D), tl.float32)
    for at in range(tl.min(first), start + T, N):
        scores = tl.dot(q, tl.trans(tile(key, key_row, at, tokens, head // GROUP, N, D))) * (scale * 1.4426950409)
        scores = tl.where(sees(t[:, None] - at - tl.arange(0, N), (t - first)[:, None]), scores, float("-inf"))
        higher = tl.maximum(top, tl.max(scores, 1))
        shares, shrink, top = tl.exp2(scores - higher[:, None]), tl.exp2(top - higher), higher
        total, v = total * shrink + tl.sum(shares, 1), tile(value, value_row, at, tokens, head // GROUP, N, D)
        result = tl.dot(shares.to(v.dtype), v, result * shrink[:, None])
    put(mixed, result * (1 / total)[:, None], t, tokens, head, HEADS)
    tl.store(totals + head * tokens + t, top + tl.log2(total), t < tokens)
    tl.store(reaches + t, t - first, (t < tokens) & (head == 0))


@triton.jit(do_not_specialize=["tokens", "edges", "window"])
def queries_back_kernel(
    query: tl.tensor, key: tl.tensor, value: tl.tensor, query_row: int, key_row: int, value_row: int, tokens: int,
    cu_seqlens: tl.tensor, edges: int, window: int, scale: float, d_mixed: tl.tensor, totals: tl.tensor,
    reaches: tl.tensor, means: tl.tensor, mixed: tl.tensor, d_query: tl.tensor,
    HEADS: tl.constexpr, GROUP: tl.constexpr, D: tl.constexpr, T: tl.constexpr, N: tl.constexpr,
) -> None:
    """Also keeps the mean slope of each token's shares, for the keys' way back."""
    head, start = tl.program_id(0) % HEADS, (tl.num_programs(0) - 1 - tl.program_id(0)) // HEADS * T
    t, q = start + tl.arange(0, T), tile(query, query_row, start, tokens, head, T, D)
    dy, reach = tile(d_mixed, HEADS * D, start, tokens, head, T, D), tl.load(reaches + t, t < tokens, 0)
    mean = tl.sum(dy.to(tl.float32) * tile(mixed, HEADS * D, start, tokens, head, T, D), 1)
    total, dq = tl.load(totals + head * tokens + t, t < tokens, 0), tl.zeros((T, D), tl.float32)
    tl.store(means + head * tokens + t, mean, t < tokens)
    for at in range(start - tl.load(reaches + start), start + T, N):
        k = tile(key, key_row, at, tokens, head // GROUP, N, D)
        v = tile(value, value_row, at, tokens, head // GROUP, N, D)
        shares = tl.exp2(tl.dot(q, tl.trans(k)) * (scale * 1.4426950409) - total[:, None])
        shares = tl.where(sees(t[:, None] - at - tl.arange(0, N), reach[:, None]), shares, 0)
        dq = tl.dot((shares * (tl.dot(dy, tl.trans(v)) - mean[:, None])).to(k.dtype), k, dq)
    put(d_query, dq * scale, t, tokens, head, HEADS)


@triton.jit(do_not_specialize=["tokens", "edges", "window"])
def keys_back_kernel(
    query: tl.tensor, key: tl.tensor, value: tl.tensor, query_row: int, key_row: int, value_row: int, tokens: int,
    cu_seqlens: tl.tensor, edges: int, window: int, scale: float, d_mixed: tl.tensor, totals: tl.tensor,
    reaches: tl.tensor, means: tl.tensor, d_key: tl.tensor, d_value: tl.tensor,
    HEADS: tl.constexpr, GROUP: tl.constexpr, D: tl.constexpr, T: tl.constexpr, N: tl.constexpr,
) -> None:
    """What one head of the queries gives to T keys and values. A sum that is not stored is compiled away."""
    head, start = tl.program_id(0) % HEADS, tl.program_id(0) // HEADS * T
    t, end = start + tl.arange(0, T), tl.minimum(tokens, start + T - 1 + window)
    k = tile(key, key_row, start, tokens, head // GROUP, T, D)
    v = tile(value, value_row, start, tokens, head // GROUP, T, D)
    for part in range(0, edges, 32):
        edge = tl.load(cu_seqlens + part + tl.arange(0, 32), part + tl.arange(0, 32) < edges, 0)
        end = tl.min(tl.where(edge >= start + T, tl.minimum(edge, end), end))
    dk, dv = tl.zeros((T, D), tl.float32), tl.zeros((T, D), tl.float32)
    for at in range(start, end, N):
        q, dy = tile(query, query_row, at, tokens, head, N, D), tile(d_mixed, HEADS * D, at, tokens, head, N, D)
        n = at + tl.arange(0, N)
        total = tl.load(totals + head * tokens + n, n < tokens, 0)
        mean = tl.load(means + head * tokens + n, n < tokens, 0)
        shares = tl.exp2(tl.dot(k, tl.trans(q)) * (scale * 1.4426950409) - total)
        shares = tl.where(sees(n - t[:, None], tl.load(reaches + n, n < tokens, 0)), shares, 0)
        dv = tl.dot(shares.to(dy.dtype), dy, dv)
        dk = tl.dot((shares * (tl.dot(v, tl.trans(dy)) - mean)).to(q.dtype), q, dk)
    if d_key is not None:
        put(d_key, dk * scale, t, tokens, head, HEADS)
    if d_value is not None:
        put(d_value, dv, t, tokens, head, HEADS)
# fmt: on
