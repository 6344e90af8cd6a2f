"""Rotary position embedding, in place on strided queries and keys.

Liger's kernel needs them copied out of the fused qkv tensor first, which takes longer than the rotation.
"""

import triton
import triton.language as tl
from torch import Tensor


def apply_rope(query: Tensor, key: Tensor, cos: Tensor, sin: Tensor, inverse: bool) -> tuple[Tensor, Tensor]:
    # The kernel needs each head to be contiguous. Some attention kernels return gradients in which it is not.
    if query.stride(2) != 1:
        query = query.contiguous()
    if key.stride(2) != 1:
        key = key.contiguous()
    num_tokens, q_heads, head_dim = query.shape
    k_heads = key.shape[1]
    rope_kernel[(num_tokens,)](
        query,
        key,
        cos.contiguous(),
        sin.contiguous(),
        query.stride(0),
        query.stride(1),
        key.stride(0),
        key.stride(1),
        INVERSE=inverse,
        Q_HEADS=q_heads,
        K_HEADS=k_heads,
        HALF_DIM=head_dim // 2,
        BLOCK_Q_HEADS=triton.next_power_of_2(q_heads),
        BLOCK_K_HEADS=triton.next_power_of_2(k_heads),
        BLOCK_D=triton.next_power_of_2(head_dim // 2),
    )
    return query, key


@triton.jit
def rope_kernel(
    q_ptr: tl.tensor,  # [T, Q_HEADS, 2 * HALF_DIM], overwritten
    k_ptr: tl.tensor,  # [T, K_HEADS, 2 * HALF_DIM], overwritten
    cos_ptr: tl.tensor,  # [T, 2 * HALF_DIM], whose two halves are equal
    sin_ptr: tl.tensor,  # likewise
    q_token_stride: int,
    q_head_stride: int,
    k_token_stride: int,
    k_head_stride: int,
    INVERSE: tl.constexpr,
    Q_HEADS: tl.constexpr,
    K_HEADS: tl.constexpr,
    HALF_DIM: tl.constexpr,
    BLOCK_Q_HEADS: tl.constexpr,
    BLOCK_K_HEADS: tl.constexpr,
    BLOCK_D: tl.constexpr,
) -> None:
    """One program rotates all query and key heads of one token."""
    token = tl.program_id(0).to(tl.int64)
    offs_d = tl.arange(0, BLOCK_D)
    cos = tl.load(cos_ptr + token * 2 * HALF_DIM + offs_d, mask=offs_d < HALF_DIM).to(tl.float32)
    sin = tl.load(sin_ptr + token * 2 * HALF_DIM + offs_d, mask=offs_d < HALF_DIM).to(tl.float32)
    sin *= -1 if INVERSE else 1
    rotate_heads(q_ptr + token * q_token_stride, q_head_stride, cos, sin, Q_HEADS, HALF_DIM, BLOCK_Q_HEADS, BLOCK_D)
    rotate_heads(k_ptr + token * k_token_stride, k_head_stride, cos, sin, K_HEADS, HALF_DIM, BLOCK_K_HEADS, BLOCK_D)


@triton.jit
def rotate_heads(
    x_ptr: tl.tensor,  # [HEADS, 2 * HALF_DIM], overwritten
    head_stride: int,
    cos: tl.tensor,  # [BLOCK_D]
    sin: tl.tensor,  # [BLOCK_D]
    HEADS: tl.constexpr,
    HALF_DIM: tl.constexpr,
    BLOCK_HEADS: tl.constexpr,
    BLOCK_D: tl.constexpr,
) -> None:
    """Rotate each pair of elements (d, d + HALF_DIM) in each head."""
    offs_h = tl.arange(0, BLOCK_HEADS)[:, None]
    offs_d = tl.arange(0, BLOCK_D)
    x_ptrs = x_ptr + offs_h.to(tl.int64) * head_stride + offs_d
    mask = (offs_h < HEADS) & (offs_d < HALF_DIM)
    x1 = tl.load(x_ptrs, mask=mask)
    x2 = tl.load(x_ptrs + HALF_DIM, mask=mask)
    # In a small tile several threads hold the same element. All must have read it before one of them overwrites it.
    tl.debug_barrier()
    tl.store(x_ptrs, x1 * cos - x2 * sin, mask=mask)
    tl.store(x_ptrs + HALF_DIM, x2 * cos + x1 * sin, mask=mask)
