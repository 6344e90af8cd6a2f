"""The second stage of a split reduction: summing the partial results that several programs wrote.

Atomic adds would need no second stage, but their order varies, so two runs would not round alike.
"""

import triton
import triton.language as tl
from torch import Tensor

NUM_SMS = 132  # streaming multiprocessors in an H100 or H200; the first stages size their grids by it
SMALL_OUTPUT = 2**16  # below this many elements, narrower tiles are needed to keep the GPU busy


def sum_partials(partials: Tensor, out: Tensor, accumulate: bool) -> None:
    """Sum `partials` [splits, out.numel()] over the splits, and add that to `out` or else overwrite `out` with it."""
    size = out.numel()
    # The tile must not depend on the number of tokens, or a new bucket would compile a kernel during its graph's
    # capture. An accumulated output is a weight's gradient, whose size is fixed.
    if accumulate and size < SMALL_OUTPUT:
        block_s, block_n = 32, 128
    else:
        block_s, block_n = 8, 512
    grid = (triton.cdiv(size, block_n),)
    sum_partials_kernel[grid](partials, out, len(partials), size, accumulate, BLOCK_S=block_s, BLOCK_N=block_n)


@triton.jit(do_not_specialize=["num_splits"])
def sum_partials_kernel(
    partials_ptr: tl.tensor,  # [num_splits, size] in fp32
    out_ptr: tl.tensor,  # [size]
    num_splits: int,
    size: int,
    ACCUMULATE: tl.constexpr,
    BLOCK_S: tl.constexpr,
    BLOCK_N: tl.constexpr,
) -> None:
    """One program sums BLOCK_N columns over all splits."""
    offs_n = tl.program_id(0) * BLOCK_N + tl.arange(0, BLOCK_N)
    acc = tl.zeros((BLOCK_S, BLOCK_N), tl.float32)
    for start_s in range(0, num_splits, BLOCK_S):
        offs_s = (start_s + tl.arange(0, BLOCK_S)[:, None]).to(tl.int64)
        partial_ptrs = partials_ptr + offs_s * size + offs_n
        acc += tl.load(partial_ptrs, mask=(offs_s < num_splits) & (offs_n < size), other=0)
    result = tl.sum(acc, 0)
    out_ptrs = out_ptr + offs_n
    if ACCUMULATE:
        result += tl.load(out_ptrs, mask=offs_n < size)
    tl.store(out_ptrs, result, mask=offs_n < size)
