"""RMSNorm's backward pass, in one pass over memory.

Torch takes a second pass for the weight's gradient, and a third to add the residual's. Liger's backward kernel is
several times slower than torch's.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from zeroloop.fast.kernels.reduction import NUM_SMS, sum_partials

TILE_ELEMENTS = 4096  # a tile holds as many whole rows as fit in this, and at least one
ELEMENTS_PER_WARP = 1024
MAX_WARPS = 16


def rms_norm_backward(
    grad_output: Tensor,
    x: Tensor,
    weight: Tensor,
    rstd: Tensor,
    offset: float,
    grad_weight: Tensor | None,
    grad_residual: Tensor | None,
) -> Tensor:
    num_rows = rstd.numel()
    width = len(weight)
    block_n = triton.next_power_of_2(width)
    block_m = max(1, TILE_ELEMENTS // block_n)
    num_programs = triton.cdiv(num_rows, block_m)
    grad_input = torch.empty_like(x)
    grad_weight_partials = None
    if grad_weight is not None:
        num_programs = min(num_programs, 2 * NUM_SMS)  # each writes a row of partial sums, so there should be few
        grad_weight_partials = x.new_empty((num_programs, width), dtype=torch.float32)

    rms_norm_backward_kernel[(num_programs,)](
        grad_output,
        x,
        weight,
        rstd,
        grad_residual,
        grad_input,
        grad_weight_partials,
        num_rows,
        offset,
        WIDTH=width,
        BLOCK_M=block_m,
        BLOCK_N=block_n,
        num_warps=min(MAX_WARPS, block_m * block_n // ELEMENTS_PER_WARP),
    )
    if grad_weight is not None and grad_weight_partials is not None:
        sum_partials(grad_weight_partials, grad_weight, accumulate=True)
    return grad_input


@triton.jit(do_not_specialize=["num_rows"])
def rms_norm_backward_kernel(
    grad_output_ptr: tl.tensor,  # [num_rows, WIDTH]
    x_ptr: tl.tensor,  # [num_rows, WIDTH]
    weight_ptr: tl.tensor,  # [WIDTH]
    rstd_ptr: tl.tensor,  # [num_rows]
    grad_residual_ptr: tl.tensor,  # [num_rows, WIDTH], or None
    grad_input_ptr: tl.tensor,  # [num_rows, WIDTH], written
    grad_weight_partials_ptr: tl.tensor,  # [programs, WIDTH], written; None if the weight is frozen
    num_rows: int,
    offset: float,
    WIDTH: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
) -> None:
    """One program computes grad_input for its share of the tiles of rows, and their part of the weight's gradient."""
    offs_n = tl.arange(0, BLOCK_N)
    grad_weight = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
    weight = offset + tl.load(weight_ptr + offs_n, mask=offs_n < WIDTH, other=0).to(tl.float32)

    for start_m in range(tl.program_id(0) * BLOCK_M, num_rows, tl.num_programs(0) * BLOCK_M):
        offs_m = (start_m + tl.arange(0, BLOCK_M)[:, None]).to(tl.int64)
        offs = offs_m * WIDTH + offs_n
        mask = (offs_m < num_rows) & (offs_n < WIDTH)
        rstd = tl.load(rstd_ptr + offs_m, mask=offs_m < num_rows, other=0)
        x_hat = tl.load(x_ptr + offs, mask=mask, other=0).to(tl.float32) * rstd
        grad_output = tl.load(grad_output_ptr + offs, mask=mask, other=0).to(tl.float32)
        grad_residual = 0.0 if grad_residual_ptr is None else tl.load(grad_residual_ptr + offs, mask=mask)

        grad_weight += grad_output * x_hat
        grad_x_hat = grad_output * weight
        grad_input_ptrs = grad_input_ptr + offs
        projection = tl.sum(grad_x_hat * x_hat, 1)[:, None] / WIDTH
        tl.store(grad_input_ptrs, rstd * (grad_x_hat - x_hat * projection) + grad_residual, mask=mask)

    if grad_weight_partials_ptr is not None:
        partial_ptrs = grad_weight_partials_ptr + tl.program_id(0) * WIDTH + offs_n
        tl.store(partial_ptrs, tl.sum(grad_weight, 0), mask=offs_n < WIDTH)
