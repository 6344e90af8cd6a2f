"""Causal FlashAttention-2 for packed sequences, with grouped-query heads and a sliding window, tuned for Hopper.

Torch's variable-length FlashAttention is written for Ampere, and its tiles are larger than most short sequences.
cuDNN's needs a new plan for each length. Here a program takes a tile of the micro-batch's tokens, whichever sequences
they belong to, and a mask keeps the sequences apart.

That mask comes from each token's `lookback`: how many earlier tokens it attends to, given the start of its sequence
and the window. Query m attends to key n if 0 <= m - n <= lookback[m].

The other names are the paper's: p is the softmax of the scores, o the output, and do, dp, ds, dq, dk and dv are
gradients. Scores are multiplied by log2(e) so that the kernels can use exp2, and so `lse` is a base-2 logsumexp.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.autograd.function import FunctionCtx

NO_WINDOW = 2**30  # longer than any sequence, and still safe to add to a position in int32
MAX_HEAD_DIM_FOR_JOINT_DKDV = 128  # above this, the registers cannot hold the accumulators of both dK and dV


class Config(NamedTuple):
    block_m: int  # queries in a tile
    block_n: int  # keys in a tile
    num_warps: int
    num_stages: int


class KernelConfigs(NamedTuple):
    forward: Config
    dq: Config
    dkdv: Config


CONFIGS = {  # by head_dim
    64: KernelConfigs(forward=Config(64, 64, 4, 3), dq=Config(64, 64, 4, 3), dkdv=Config(128, 64, 4, 2)),
    128: KernelConfigs(forward=Config(64, 64, 4, 3), dq=Config(64, 64, 4, 2), dkdv=Config(32, 64, 4, 2)),
    256: KernelConfigs(forward=Config(128, 32, 8, 3), dq=Config(128, 32, 8, 3), dkdv=Config(32, 128, 8, 3)),
}


class AttentionCtx(FunctionCtx):
    """For type checking: what `PackedFlashAttention` keeps on its ctx."""

    saved_tensors: tuple[Tensor, ...]
    window: int
    softmax_scale: float


class PackedFlashAttention(torch.autograd.Function):
    """The query is [T, heads, head_dim], and the key and the value are [T, kv_heads, head_dim].

    They may have any stride between tokens, but each token's heads must be contiguous.
    """

    @staticmethod
    def forward(
        ctx: AttentionCtx,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        cu_seqlens: Tensor,
        window: int | None,
        softmax_scale: float,
    ) -> Tensor:
        num_tokens, num_heads, head_dim = query.shape
        attn_out = query.new_empty(query.shape)
        lookback = cu_seqlens.new_empty(num_tokens)
        lse = query.new_empty((num_heads, num_tokens), dtype=torch.float32)
        ctx.save_for_backward(query, key, value, cu_seqlens, attn_out, lse, lookback)
        ctx.window = window or NO_WINDOW
        ctx.softmax_scale = softmax_scale

        config = CONFIGS[head_dim].forward
        grid = (num_heads * triton.cdiv(num_tokens, config.block_m),)
        attention_forward_kernel[grid](
            query,
            key,
            value,
            query.stride(0),
            key.stride(0),
            value.stride(0),
            num_tokens,
            cu_seqlens,
            len(cu_seqlens),
            ctx.window,
            softmax_scale,
            attn_out,
            lse,
            lookback,
            **launch_options(query, key, config),
        )
        return attn_out

    @staticmethod
    def backward(ctx: AttentionCtx, grad_attn_out: Tensor) -> tuple[Tensor | None, ...]:
        query, key, value, cu_seqlens, attn_out, lse, lookback = ctx.saved_tensors
        num_tokens, num_heads, head_dim = query.shape
        grad_attn_out = grad_attn_out.contiguous()
        grad_query = torch.empty_like(attn_out)
        grad_kv = attn_out.new_empty(2, num_tokens, num_heads, head_dim)  # dK and dV, for each *query* head
        delta = torch.empty_like(lse)
        configs = CONFIGS[head_dim]
        # Both kernels' arguments begin with these.
        shared_arguments = (
            query,
            key,
            value,
            query.stride(0),
            key.stride(0),
            value.stride(0),
            num_tokens,
            cu_seqlens,
            len(cu_seqlens),
            ctx.window,
            ctx.softmax_scale,
            grad_attn_out,
            lse,
            lookback,
            delta,
        )

        grid = (num_heads * triton.cdiv(num_tokens, configs.dq.block_m),)
        attention_dq_kernel[grid](*shared_arguments, attn_out, grad_query, **launch_options(query, key, configs.dq))

        grid = (num_heads * triton.cdiv(num_tokens, configs.dkdv.block_n),)
        options = launch_options(query, key, configs.dkdv)
        if head_dim <= MAX_HEAD_DIM_FOR_JOINT_DKDV:
            attention_dkdv_kernel[grid](*shared_arguments, grad_kv[0], grad_kv[1], **options)
        else:
            attention_dkdv_kernel[grid](*shared_arguments, grad_kv[0], None, **options)
            attention_dkdv_kernel[grid](*shared_arguments, None, grad_kv[1], **options)

        # Sum over the query heads that share a key and value head.
        num_kv_heads = key.shape[1]
        grad_key, grad_value = grad_kv.unflatten(2, (num_kv_heads, -1)).sum(3)
        return grad_query, grad_key, grad_value, None, None, None


def launch_options(query: Tensor, key: Tensor, config: Config) -> dict[str, int]:
    """The compile-time arguments, which are the same for all three kernels."""
    _, num_heads, head_dim = query.shape
    return {
        "HEADS": num_heads,
        "GROUP_SIZE": num_heads // key.shape[1],
        "HEAD_DIM": head_dim,
        "BLOCK_M": config.block_m,
        "BLOCK_N": config.block_n,
        "num_warps": config.num_warps,
        "num_stages": config.num_stages,
    }


@triton.jit(do_not_specialize=["num_tokens", "cu_seqlens_len", "window"])
def attention_forward_kernel(
    q_ptr: tl.tensor,  # [T, HEADS, HEAD_DIM]
    k_ptr: tl.tensor,  # [T, HEADS / GROUP_SIZE, HEAD_DIM]
    v_ptr: tl.tensor,  # [T, HEADS / GROUP_SIZE, HEAD_DIM]
    q_stride: int,  # from one token to the next
    k_stride: int,
    v_stride: int,
    num_tokens: int,
    cu_seqlens_ptr: tl.tensor,  # [cu_seqlens_len]
    cu_seqlens_len: int,
    window: int,  # the most tokens that a query attends to, itself included
    softmax_scale: float,
    o_ptr: tl.tensor,  # [T, HEADS, HEAD_DIM], written
    lse_ptr: tl.tensor,  # [HEADS, T], written
    lookback_ptr: tl.tensor,  # [T], written
    HEADS: tl.constexpr,
    GROUP_SIZE: tl.constexpr,  # query heads for each key and value head
    HEAD_DIM: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
) -> None:
    """One program computes the output of BLOCK_M queries for one head, by an online softmax over tiles of keys.

    It also stores `lse` and `lookback`, which the backward kernels read.
    """
    LOG2_E: tl.constexpr = 1.4426950409
    BLOCK_BOUNDARIES: tl.constexpr = 32
    head = tl.program_id(0) % HEADS
    # The last queries of a long sequence have the most keys, so the tiles are scheduled from last to first.
    start_m = (tl.num_programs(0) - 1 - tl.program_id(0)) // HEADS * BLOCK_M
    offs_m = start_m + tl.arange(0, BLOCK_M)
    q = load_tile(q_ptr, q_stride, start_m, num_tokens, head, BLOCK_M, HEAD_DIM)

    # A query's first key is at the start of its window or of its sequence, whichever is later.
    first_key = offs_m - window + 1
    for start in range(0, cu_seqlens_len, BLOCK_BOUNDARIES):
        boundaries = load_boundaries(cu_seqlens_ptr, start, cu_seqlens_len, BLOCK_BOUNDARIES)
        first_key = tl.maximum(first_key, tl.max(tl.where(boundaries <= offs_m[:, None], boundaries, 0), 1))

    running_max = tl.full((BLOCK_M,), -1e30, tl.float32)  # not -inf, or a row with only masked keys would give NaN
    running_sum = tl.zeros((BLOCK_M,), tl.float32)
    acc = tl.zeros((BLOCK_M, HEAD_DIM), tl.float32)
    for start_n in range(tl.min(first_key), start_m + BLOCK_M, BLOCK_N):
        k = load_tile(k_ptr, k_stride, start_n, num_tokens, head // GROUP_SIZE, BLOCK_N, HEAD_DIM)
        scores = tl.dot(q, tl.trans(k)) * (softmax_scale * LOG2_E)  # [M, N]
        distance = offs_m[:, None] - start_n - tl.arange(0, BLOCK_N)
        scores = tl.where(is_visible(distance, (offs_m - first_key)[:, None]), scores, float("-inf"))

        new_max = tl.maximum(running_max, tl.max(scores, 1))
        p = tl.exp2(scores - new_max[:, None])
        rescale = tl.exp2(running_max - new_max)
        running_max = new_max
        running_sum = running_sum * rescale + tl.sum(p, 1)
        v = load_tile(v_ptr, v_stride, start_n, num_tokens, head // GROUP_SIZE, BLOCK_N, HEAD_DIM)
        acc = tl.dot(p.to(v.dtype), v, acc * rescale[:, None])

    store_tile(o_ptr, acc * (1 / running_sum)[:, None], offs_m, num_tokens, head, HEADS)
    tl.store(lse_ptr + head * num_tokens + offs_m, running_max + tl.log2(running_sum), mask=offs_m < num_tokens)
    tl.store(lookback_ptr + offs_m, offs_m - first_key, mask=(offs_m < num_tokens) & (head == 0))


@triton.jit(do_not_specialize=["num_tokens", "cu_seqlens_len", "window"])
def attention_dq_kernel(
    q_ptr: tl.tensor,  # the first eleven arguments are those of the forward kernel
    k_ptr: tl.tensor,
    v_ptr: tl.tensor,
    q_stride: int,
    k_stride: int,
    v_stride: int,
    num_tokens: int,
    cu_seqlens_ptr: tl.tensor,
    cu_seqlens_len: int,
    window: int,
    softmax_scale: float,
    do_ptr: tl.tensor,  # [T, HEADS, HEAD_DIM]
    lse_ptr: tl.tensor,  # [HEADS, T]
    lookback_ptr: tl.tensor,  # [T]
    delta_ptr: tl.tensor,  # [HEADS, T], written
    o_ptr: tl.tensor,  # [T, HEADS, HEAD_DIM]
    dq_ptr: tl.tensor,  # [T, HEADS, HEAD_DIM], written
    HEADS: tl.constexpr,
    GROUP_SIZE: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
) -> None:
    """One program computes dQ of BLOCK_M queries for one head, looping over tiles of keys.

    It also stores delta = rowsum(dO * O), which the dK/dV kernel reads.
    """
    LOG2_E: tl.constexpr = 1.4426950409
    head = tl.program_id(0) % HEADS
    start_m = (tl.num_programs(0) - 1 - tl.program_id(0)) // HEADS * BLOCK_M
    offs_m = start_m + tl.arange(0, BLOCK_M)
    q = load_tile(q_ptr, q_stride, start_m, num_tokens, head, BLOCK_M, HEAD_DIM)
    do = load_tile(do_ptr, HEADS * HEAD_DIM, start_m, num_tokens, head, BLOCK_M, HEAD_DIM)
    lookback = tl.load(lookback_ptr + offs_m, mask=offs_m < num_tokens, other=0)
    do_fp32 = do.to(tl.float32)
    o = load_tile(o_ptr, HEADS * HEAD_DIM, start_m, num_tokens, head, BLOCK_M, HEAD_DIM)
    delta = tl.sum(do_fp32 * o, 1)
    lse = tl.load(lse_ptr + head * num_tokens + offs_m, mask=offs_m < num_tokens, other=0)
    tl.store(delta_ptr + head * num_tokens + offs_m, delta, mask=offs_m < num_tokens)

    dq = tl.zeros((BLOCK_M, HEAD_DIM), tl.float32)
    first_key = start_m - tl.load(lookback_ptr + start_m)  # no later query in the tile looks further back
    for start_n in range(first_key, start_m + BLOCK_M, BLOCK_N):
        k = load_tile(k_ptr, k_stride, start_n, num_tokens, head // GROUP_SIZE, BLOCK_N, HEAD_DIM)
        v = load_tile(v_ptr, v_stride, start_n, num_tokens, head // GROUP_SIZE, BLOCK_N, HEAD_DIM)
        scores = tl.dot(q, tl.trans(k)) * (softmax_scale * LOG2_E)  # [M, N]
        p = tl.exp2(scores - lse[:, None])
        distance = offs_m[:, None] - start_n - tl.arange(0, BLOCK_N)
        p = tl.where(is_visible(distance, lookback[:, None]), p, 0)
        dp = tl.dot(do, tl.trans(v))
        ds = p * (dp - delta[:, None])
        dq = tl.dot(ds.to(k.dtype), k, dq)
    store_tile(dq_ptr, dq * softmax_scale, offs_m, num_tokens, head, HEADS)


@triton.jit(do_not_specialize=["num_tokens", "cu_seqlens_len", "window"])
def attention_dkdv_kernel(
    q_ptr: tl.tensor,  # the first eleven arguments are those of the forward kernel
    k_ptr: tl.tensor,
    v_ptr: tl.tensor,
    q_stride: int,
    k_stride: int,
    v_stride: int,
    num_tokens: int,
    cu_seqlens_ptr: tl.tensor,
    cu_seqlens_len: int,
    window: int,
    softmax_scale: float,
    do_ptr: tl.tensor,  # [T, HEADS, HEAD_DIM]
    lse_ptr: tl.tensor,  # [HEADS, T]
    lookback_ptr: tl.tensor,  # [T]
    delta_ptr: tl.tensor,  # [HEADS, T]
    dk_ptr: tl.tensor,  # [T, HEADS, HEAD_DIM], written; or None
    dv_ptr: tl.tensor,  # [T, HEADS, HEAD_DIM], written; or None
    HEADS: tl.constexpr,
    GROUP_SIZE: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
) -> None:
    """One program computes one query head's share of dK and dV for BLOCK_N keys, looping over tiles of queries.

    If `dk_ptr` or `dv_ptr` is None, the compiler removes the work for that gradient.
    """
    LOG2_E: tl.constexpr = 1.4426950409
    BLOCK_BOUNDARIES: tl.constexpr = 32
    head = tl.program_id(0) % HEADS
    start_n = tl.program_id(0) // HEADS * BLOCK_N
    offs_n = start_n + tl.arange(0, BLOCK_N)
    # The queries that attend to these keys end with the last key's window, or with its sequence if that ends sooner.
    end_m = tl.minimum(num_tokens, start_n + BLOCK_N - 1 + window)
    k = load_tile(k_ptr, k_stride, start_n, num_tokens, head // GROUP_SIZE, BLOCK_N, HEAD_DIM)
    v = load_tile(v_ptr, v_stride, start_n, num_tokens, head // GROUP_SIZE, BLOCK_N, HEAD_DIM)
    for start in range(0, cu_seqlens_len, BLOCK_BOUNDARIES):
        boundaries = load_boundaries(cu_seqlens_ptr, start, cu_seqlens_len, BLOCK_BOUNDARIES)
        end_m = tl.min(tl.where(boundaries >= start_n + BLOCK_N, tl.minimum(boundaries, end_m), end_m))

    dk = tl.zeros((BLOCK_N, HEAD_DIM), tl.float32)
    dv = tl.zeros((BLOCK_N, HEAD_DIM), tl.float32)
    for start_m in range(start_n, end_m, BLOCK_M):
        q = load_tile(q_ptr, q_stride, start_m, num_tokens, head, BLOCK_M, HEAD_DIM)
        do = load_tile(do_ptr, HEADS * HEAD_DIM, start_m, num_tokens, head, BLOCK_M, HEAD_DIM)
        offs_m = start_m + tl.arange(0, BLOCK_M)
        lse = tl.load(lse_ptr + head * num_tokens + offs_m, mask=offs_m < num_tokens, other=0)
        delta = tl.load(delta_ptr + head * num_tokens + offs_m, mask=offs_m < num_tokens, other=0)

        # Names that end in _t are transposed: [N, M].
        scores_t = tl.dot(k, tl.trans(q)) * (softmax_scale * LOG2_E)
        p_t = tl.exp2(scores_t - lse)
        distance_t = offs_m - offs_n[:, None]
        lookback = tl.load(lookback_ptr + offs_m, mask=offs_m < num_tokens, other=0)
        p_t = tl.where(is_visible(distance_t, lookback), p_t, 0)
        dv = tl.dot(p_t.to(do.dtype), do, dv)
        dp_t = tl.dot(v, tl.trans(do))
        ds_t = p_t * (dp_t - delta)
        dk = tl.dot(ds_t.to(q.dtype), q, dk)

    if dk_ptr is not None:
        store_tile(dk_ptr, dk * softmax_scale, offs_n, num_tokens, head, HEADS)
    if dv_ptr is not None:
        store_tile(dv_ptr, dv, offs_n, num_tokens, head, HEADS)


@triton.jit
def load_tile(
    x_ptr: tl.tensor,
    token_stride: int,
    start: int,
    num_tokens: int,
    head: int,
    BLOCK: tl.constexpr,
    HEAD_DIM: tl.constexpr,
) -> tl.tensor:
    """One head of BLOCK tokens from `start` on, with zeros past the last token: [BLOCK, HEAD_DIM]."""
    rows = tl.arange(0, BLOCK)[:, None]
    tile_ptr = x_ptr + tl.cast(start, tl.int64) * token_stride  # only this scalar needs 64 bits
    offs = rows * token_stride + head * HEAD_DIM + tl.arange(0, HEAD_DIM)
    return tl.load(tile_ptr + offs, mask=start + rows < num_tokens, other=0)


@triton.jit
def store_tile(
    x_ptr: tl.tensor, tile: tl.tensor, tokens: tl.tensor, num_tokens: int, head: int, HEADS: tl.constexpr
) -> None:
    """Store `tile` as one head of these tokens, in a contiguous [T, HEADS, HEAD_DIM]."""
    HEAD_DIM: tl.constexpr = tile.shape[1]
    x_ptrs = x_ptr + (tokens[:, None].to(tl.int64) * HEADS + head) * HEAD_DIM + tl.arange(0, HEAD_DIM)
    tl.store(x_ptrs, tile, mask=tokens[:, None] < num_tokens)


@triton.jit
def load_boundaries(cu_seqlens_ptr: tl.tensor, start: int, cu_seqlens_len: int, BLOCK: tl.constexpr) -> tl.tensor:
    """BLOCK entries of cu_seqlens from `start` on, with zeros past its end."""
    offs = tl.arange(0, BLOCK)
    return tl.load(cu_seqlens_ptr + start + offs, mask=start + offs < cu_seqlens_len, other=0)


@triton.jit
def is_visible(distance: tl.tensor, lookback: tl.tensor) -> tl.tensor:
    """Whether 0 <= distance <= lookback. One comparison does both, since a negative number is huge when unsigned."""
    return distance.to(tl.uint32) <= lookback.to(tl.uint32)
