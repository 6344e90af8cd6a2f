"""LoRA's A matmul with its dropout inside, so that neither the mask nor dropout(x) is ever written to memory.

No library has this. The tiles are tuned on an H200, and fit the 99 KiB of shared memory that smaller GPUs have.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from zeroloop.fast.dropout import DropoutMask
from zeroloop.fast.kernels.reduction import NUM_SMS, sum_partials

MAX_STACKED_RANK = 128  # the most that adapters * r may be for the accumulators to fit in registers
MIN_DOT_SIZE = 16  # tl.dot needs each side to be at least this long

FORWARD_BLOCK_M = 16
FORWARD_A_TILE_ELEMENTS = 4096
# The backward pass splits the tokens among several programs, to fill the GPU.
MIN_TOKENS_PER_SPLIT = 64
MAX_SPLITS = 32


def rank_block(rank: int) -> int:
    return max(MIN_DOT_SIZE, triton.next_power_of_2(rank))


def lora_a_forward(x: Tensor, lora_a: Tensor, dropout: DropoutMask, scaling: float) -> Tensor:
    num_tokens, in_features = x.shape
    num_adapters = len(dropout.feature_keys)
    rank = len(lora_a) // num_adapters
    block_r = rank_block(rank)
    output = x.new_empty(num_tokens, len(lora_a))
    grid = (triton.cdiv(num_tokens, FORWARD_BLOCK_M), num_adapters)
    lora_a_forward_kernel[grid](
        x,
        lora_a,
        output,
        dropout.token_keys,
        dropout.feature_keys,
        dropout.threshold,
        num_tokens,
        scaling,
        IN_FEATURES=in_features,
        ADAPTERS=num_adapters,
        RANK=rank,
        BLOCK_M=FORWARD_BLOCK_M,
        BLOCK_N=FORWARD_A_TILE_ELEMENTS // block_r,
        BLOCK_R=block_r,
        num_warps=1 if num_adapters > 1 and rank <= MIN_DOT_SIZE else 4,
    )
    return output


def lora_a_backward(
    grad_output: Tensor, x: Tensor, lora_a: Tensor, dropout: DropoutMask, scaling: float, grad_lora_a: Tensor | None
) -> Tensor:
    num_tokens, in_features = x.shape
    num_adapters = len(dropout.feature_keys)
    if num_adapters == 1:
        block_m, block_n = 16, 128
        max_programs = 8 * NUM_SMS
    else:
        block_m, block_n = 64, 64
        max_programs = 2 * NUM_SMS
    feature_blocks = triton.cdiv(in_features, block_n)
    num_splits = min(triton.cdiv(num_tokens, MIN_TOKENS_PER_SPLIT), max_programs // feature_blocks, MAX_SPLITS)
    num_splits = max(1, num_splits)

    grad_input = torch.empty_like(x)
    grad_a_partials = x.new_empty((num_splits, lora_a.numel()), dtype=torch.float32)
    lora_a_backward_kernel[(feature_blocks, num_splits)](
        grad_output,
        x,
        lora_a,
        grad_input,
        grad_a_partials,
        dropout.token_keys,
        dropout.feature_keys,
        dropout.threshold,
        num_tokens,
        scaling,
        IN_FEATURES=in_features,
        ADAPTERS=num_adapters,
        RANK=len(lora_a) // num_adapters,
        BLOCK_M=block_m,
        BLOCK_N=block_n,
        BLOCK_R=rank_block(len(lora_a)),
    )
    if grad_lora_a is not None:
        sum_partials(grad_a_partials, grad_lora_a, accumulate=True)
    return grad_input


@triton.jit(do_not_specialize=["threshold", "num_tokens"])
def lora_a_forward_kernel(
    x_ptr: tl.tensor,  # [T, IN_FEATURES]
    lora_a_ptr: tl.tensor,  # [ADAPTERS * RANK, IN_FEATURES]
    output_ptr: tl.tensor,  # [T, ADAPTERS * RANK], written
    token_keys_ptr: tl.tensor,  # [T]
    feature_keys_ptr: tl.tensor,  # [ADAPTERS, IN_FEATURES]
    threshold: int,
    num_tokens: int,
    scaling: float,
    IN_FEATURES: tl.constexpr,
    ADAPTERS: tl.constexpr,
    RANK: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_R: tl.constexpr,  # at least RANK
) -> None:
    """One program computes scaling * dropout(x) @ A.T for BLOCK_M tokens and one adapter."""
    offs_m = tl.program_id(0).to(tl.int64) * BLOCK_M + tl.arange(0, BLOCK_M)
    adapter = tl.program_id(1)
    offs_r = tl.arange(0, BLOCK_R)
    token_key_ptrs = token_keys_ptr + offs_m
    token_keys = tl.load(token_key_ptrs, mask=offs_m < num_tokens)

    acc = tl.zeros((BLOCK_M, BLOCK_R), tl.float32)
    for start_n in range(0, IN_FEATURES, BLOCK_N):
        offs_n = start_n + tl.arange(0, BLOCK_N)
        x_ptrs = x_ptr + offs_m[:, None] * IN_FEATURES + offs_n
        x = tl.load(x_ptrs, mask=(offs_m[:, None] < num_tokens) & (offs_n < IN_FEATURES), other=0)  # [M, N]
        a_ptrs = lora_a_ptr + (adapter * RANK + offs_r) * IN_FEATURES + offs_n[:, None]
        a_t = tl.load(a_ptrs, mask=(offs_r < RANK) & (offs_n[:, None] < IN_FEATURES), other=0)  # [N, R]
        keep = keep_mask(token_keys, feature_keys_ptr, threshold, adapter, offs_n, IN_FEATURES)
        acc = tl.dot(tl.where(keep, x, 0), a_t, acc)

    output_ptrs = output_ptr + offs_m[:, None] * (ADAPTERS * RANK) + adapter * RANK + offs_r
    tl.store(output_ptrs, acc * scaling, mask=(offs_m[:, None] < num_tokens) & (offs_r < RANK))


@triton.jit(do_not_specialize=["threshold", "num_tokens"])
def lora_a_backward_kernel(
    grad_output_ptr: tl.tensor,  # [T, ADAPTERS * RANK]
    x_ptr: tl.tensor,  # [T, IN_FEATURES]
    lora_a_ptr: tl.tensor,  # [ADAPTERS * RANK, IN_FEATURES]
    grad_input_ptr: tl.tensor,  # [T, IN_FEATURES], written
    grad_a_partials_ptr: tl.tensor,  # [splits, ADAPTERS * RANK, IN_FEATURES], written
    token_keys_ptr: tl.tensor,  # [T]
    feature_keys_ptr: tl.tensor,  # [ADAPTERS, IN_FEATURES]
    threshold: int,
    num_tokens: int,
    scaling: float,
    IN_FEATURES: tl.constexpr,
    ADAPTERS: tl.constexpr,
    RANK: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_R: tl.constexpr,  # at least ADAPTERS * RANK
) -> None:
    """One program takes BLOCK_N features and one split of the tokens, for all adapters.

    It writes that part of x's gradient, and its split's partial sum of the gradient of A.
    """
    offs_n = tl.program_id(0) * BLOCK_N + tl.arange(0, BLOCK_N)
    split = tl.program_id(1)
    offs_r = tl.arange(0, BLOCK_R)
    a_mask = (offs_r[:, None] < ADAPTERS * RANK) & (offs_n < IN_FEATURES)
    a = tl.load(lora_a_ptr + offs_r[:, None] * IN_FEATURES + offs_n, mask=a_mask, other=0)  # [R, N]

    grad_a_t = tl.zeros((BLOCK_N, BLOCK_R), tl.float32)
    for start_m in range(split * BLOCK_M, num_tokens, tl.num_programs(1) * BLOCK_M):
        offs_m = (start_m + tl.arange(0, BLOCK_M)).to(tl.int64)
        x_mask = (offs_m[:, None] < num_tokens) & (offs_n < IN_FEATURES)
        x = tl.load(x_ptr + offs_m[:, None] * IN_FEATURES + offs_n, mask=x_mask, other=0)  # [M, N]
        token_key_ptrs = token_keys_ptr + offs_m
        token_keys = tl.load(token_key_ptrs, mask=offs_m < num_tokens)
        grad_output_ptrs = grad_output_ptr + offs_m[:, None] * (ADAPTERS * RANK) + offs_r
        grad_output_mask = (offs_m[:, None] < num_tokens) & (offs_r < ADAPTERS * RANK)
        grad_output = tl.load(grad_output_ptrs, mask=grad_output_mask, other=0)  # [M, R]

        grad_input = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
        for adapter in tl.static_range(ADAPTERS):
            # Each adapter has its own dropout mask, so the other adapters' columns are zeroed for its matmuls.
            grad_adapter = grad_output if ADAPTERS == 1 else tl.where(offs_r // RANK == adapter, grad_output, 0)
            keep = keep_mask(token_keys, feature_keys_ptr, threshold, adapter, offs_n, IN_FEATURES)
            grad_input += tl.where(keep, tl.dot(grad_adapter, a), 0)
            grad_a_t = tl.dot(tl.trans(tl.where(keep, x, 0)), grad_adapter, grad_a_t)
        tl.store(grad_input_ptr + offs_m[:, None] * IN_FEATURES + offs_n, grad_input * scaling, mask=x_mask)

    partial_ptrs = grad_a_partials_ptr + (split * ADAPTERS * RANK + offs_r[:, None]) * IN_FEATURES + offs_n
    tl.store(partial_ptrs, tl.trans(grad_a_t) * scaling, mask=a_mask)


@triton.jit
def keep_mask(
    token_keys: tl.tensor,  # [BLOCK_M]
    feature_keys_ptr: tl.tensor,  # [adapters, IN_FEATURES]
    threshold: int,
    adapter: int,
    offs_n: tl.tensor,  # [BLOCK_N]
    IN_FEATURES: tl.constexpr,
) -> tl.tensor:
    """Which elements of a tile this adapter's dropout keeps, as `DropoutMask` defines it: [BLOCK_M, BLOCK_N]."""
    token_keys = token_keys[:, None]
    feature_key_ptrs = feature_keys_ptr + adapter * IN_FEATURES + offs_n
    feature_keys = tl.load(feature_key_ptrs, mask=offs_n < IN_FEATURES)
    return token_keys * feature_keys >= threshold
