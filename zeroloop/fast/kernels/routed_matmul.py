"""Grouped matmuls for routed experts, which read the tokens where they lie and add LoRA's term and the bias.

Torch's grouped matmul needs a copy of each token for each of its experts, and each sum is another pass over its result.
Those passes take longer than the matmul.

Shapes: T tokens, each routed to K of the E experts, make S = T x K assignments, which are sorted by expert.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from zeroloop.model.expert_routing import Routing

MIN_DOT_SIZE = 16  # of each of a tile's sides
MAX_RANK_TILE = 64


class Tiles(NamedTuple):
    block_m: int
    block_n: int
    block_k: int
    num_warps: int
    num_stages: int


HOPPER_TILES = Tiles(128, 256, 64, num_warps=8, num_stages=3)
OTHER_TILES = Tiles(128, 128, 32, num_warps=4, num_stages=4)  # these fit the 99 KiB of shared memory in consumer cards
NARROW_TILES = Tiles(64, MAX_RANK_TILE, 128, num_warps=4, num_stages=3)  # for an output as narrow as LoRA's rank
WEIGHT_GRAD_TILES = Tiles(128, 64, MAX_RANK_TILE, num_warps=4, num_stages=5)


class LoraTerm(NamedTuple):
    hidden: Tensor  # [S, R]
    matrices: Tensor  # [E, R, out]


def routed_matmul(
    x: Tensor,
    matrices: Tensor,
    routing: Routing,
    *,
    from_tokens: bool = False,
    to_tokens: bool = False,
    lora: LoraTerm | None = None,
    bias: Tensor | None = None,
    scale: float = 1.0,
) -> Tensor:
    """scale * (x @ matrices + lora.hidden @ lora.matrices) + bias, where each row takes its own expert's matrices.

    `matrices` is [E, in, out] and `bias` is [E, out]. x is [S, in], or with `from_tokens` [T, in].
    The result is [S, out], or with `to_tokens` the sum over each token's experts, [T, out].
    """
    num_experts, in_features, out_features = matrices.shape
    num_assignments = len(routing.order)
    output = x.new_empty(num_assignments, out_features)
    tiles = tiles_for(out_features, x.device)
    # Only the GPU knows the experts' sizes. Each expert has at most one tile that is not full.
    max_row_tiles = num_assignments // tiles.block_m + num_experts
    grid = (max_row_tiles * triton.cdiv(out_features, tiles.block_n),)
    routed_matmul_kernel[grid](
        x,
        matrices,
        lora.hidden if lora else None,
        lora.matrices if lora else None,
        bias,
        output,
        routing.sorted_tokens if from_tokens else None,
        routing.order if to_tokens else None,
        routing.ends,
        scale,
        num_experts,
        in_features,
        out_features,
        lora.hidden.shape[1] if lora else 0,
        *matrices.stride(),
        BLOCK_E=triton.next_power_of_2(num_experts),
        BLOCK_M=tiles.block_m,
        BLOCK_N=tiles.block_n,
        BLOCK_K=tiles.block_k,
        BLOCK_R=rank_tile(lora.hidden.shape[1] if lora else 0, tiles.block_k),
        num_warps=tiles.num_warps,
        num_stages=tiles.num_stages,
    )
    return output.unflatten(0, (-1, routing.top_k)).sum(1) if to_tokens else output


def routed_lora_grad(lora_hidden: Tensor, x: Tensor, routing: Routing, *, from_tokens: bool = False) -> Tensor:
    """lora_hidden.T @ x over each expert's rows: [E, R, features], from [S, R] and x as in `routed_matmul`."""
    num_experts = len(routing.ends)
    rank = lora_hidden.shape[1]
    features = x.shape[1]
    output = x.new_empty(num_experts, rank, features)
    tiles = WEIGHT_GRAD_TILES
    block_r = rank_tile(rank, tiles.block_k)
    grid = (triton.cdiv(features, tiles.block_n), triton.cdiv(rank, block_r), num_experts)
    routed_lora_grad_kernel[grid](
        lora_hidden,
        x,
        output,
        routing.sorted_tokens if from_tokens else None,
        routing.ends,
        rank,
        features,
        BLOCK_M=tiles.block_m,
        BLOCK_N=tiles.block_n,
        BLOCK_R=block_r,
        num_warps=tiles.num_warps,
        num_stages=tiles.num_stages,
    )
    return output


def tiles_for(out_features: int, device: torch.device) -> Tiles:
    if out_features <= NARROW_TILES.block_n:
        return NARROW_TILES._replace(block_n=rank_tile(out_features, NARROW_TILES.block_n))
    is_hopper = device.type == "cuda" and torch.cuda.get_device_capability(device) == (9, 0)
    return HOPPER_TILES if is_hopper else OTHER_TILES


def rank_tile(rank: int, limit: int) -> int:
    return min(limit, max(MIN_DOT_SIZE, triton.next_power_of_2(rank)))


@triton.jit
def routed_matmul_kernel(
    x_ptr: tl.tensor,  # [S or T, IN]
    matrices_ptr: tl.tensor,  # [EXPERTS, IN, OUT], with the strides below
    lora_hidden_ptr: tl.tensor | None,  # [S, RANK]
    lora_matrices_ptr: tl.tensor | None,  # [EXPERTS, RANK, OUT]
    bias_ptr: tl.tensor | None,  # [EXPERTS, OUT]
    output_ptr: tl.tensor,  # [S, OUT]
    x_rows_ptr: tl.tensor | None,  # [S], the row of x that each assignment reads
    output_rows_ptr: tl.tensor | None,  # [S], the row of the output that each assignment writes
    ends_ptr: tl.tensor,  # [EXPERTS], where each expert's assignments end
    scale: float,
    EXPERTS: tl.constexpr,
    IN: tl.constexpr,
    OUT: tl.constexpr,
    RANK: tl.constexpr,
    STRIDE_EXPERT: tl.constexpr,
    STRIDE_IN: tl.constexpr,
    STRIDE_OUT: tl.constexpr,
    BLOCK_E: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    BLOCK_R: tl.constexpr,
) -> None:
    """One program computes BLOCK_N features for BLOCK_M assignments of one expert."""
    column_tiles: tl.constexpr = (OUT + BLOCK_N - 1) // BLOCK_N
    expert, start_m, end_m = find_row_tile(ends_ptr, tl.program_id(0) // column_tiles, EXPERTS, BLOCK_E, BLOCK_M)
    if expert >= EXPERTS:
        return
    offs_m = start_m + tl.arange(0, BLOCK_M)
    offs_n = tl.program_id(0) % column_tiles * BLOCK_N + tl.arange(0, BLOCK_N)
    assignments = tl.minimum(offs_m, end_m - 1).to(tl.int64)  # repeating the last row spares the loads a mask
    x_rows = assignments if x_rows_ptr is None else tl.load(x_rows_ptr + assignments)

    acc = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
    matrix_ptr = matrices_ptr + expert * STRIDE_EXPERT
    acc = add_product(acc, x_ptr + x_rows * IN, matrix_ptr, offs_n, IN, OUT, STRIDE_IN, STRIDE_OUT, BLOCK_K)
    if lora_hidden_ptr is not None:
        lora_row_ptrs = lora_hidden_ptr + assignments * RANK
        lora_matrix_ptr = lora_matrices_ptr + expert * RANK * OUT
        acc = add_product(acc, lora_row_ptrs, lora_matrix_ptr, offs_n, RANK, OUT, OUT, 1, BLOCK_R)
    acc *= scale
    if bias_ptr is not None:
        acc += tl.load(bias_ptr + expert * OUT + offs_n, mask=offs_n < OUT)[None, :]

    output_rows = assignments if output_rows_ptr is None else tl.load(output_rows_ptr + assignments)
    output_ptrs = output_ptr + output_rows[:, None] * OUT + offs_n
    tl.store(output_ptrs, acc, mask=(offs_m < end_m)[:, None] & (offs_n < OUT))


@triton.jit
def find_row_tile(
    ends_ptr: tl.tensor, tile: tl.tensor, EXPERTS: tl.constexpr, BLOCK_E: tl.constexpr, BLOCK_M: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """The tile's expert, its first assignment and that expert's end. Past the last tile, the expert is BLOCK_E."""
    offs_e = tl.arange(0, BLOCK_E)
    ends = tl.load(ends_ptr + offs_e, mask=offs_e < EXPERTS, other=0)
    starts = tl.load(ends_ptr + offs_e - 1, mask=(offs_e > 0) & (offs_e < EXPERTS), other=0)
    tile_counts = tl.cdiv(ends - starts, BLOCK_M)
    tile_ends = tl.cumsum(tile_counts, 0)
    expert = tl.sum((tile_ends <= tile).to(tl.int32))
    tile_starts = starts + (tile - (tile_ends - tile_counts)) * BLOCK_M
    is_its_expert = offs_e == expert
    return (
        expert.to(tl.int64),
        tl.sum(tl.where(is_its_expert, tile_starts, 0)),
        tl.sum(tl.where(is_its_expert, ends, 0)),
    )


@triton.jit
def add_product(
    acc: tl.tensor,  # [BLOCK_M, BLOCK_N]
    row_ptrs: tl.tensor,  # [BLOCK_M], each the start of a row of IN elements
    matrix_ptr: tl.tensor,  # [IN, OUT]
    offs_n: tl.tensor,
    IN: tl.constexpr,
    OUT: tl.constexpr,
    STRIDE_IN: tl.constexpr,
    STRIDE_OUT: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> tl.tensor:
    offs_k = tl.arange(0, BLOCK_K)
    x_ptrs = row_ptrs[:, None] + offs_k
    matrix_ptrs = matrix_ptr + offs_k[:, None] * STRIDE_IN + offs_n * STRIDE_OUT
    for start_k in range(0, IN, BLOCK_K):
        if IN % BLOCK_K == 0:
            x = tl.load(x_ptrs)
            matrix = tl.load(matrix_ptrs, mask=(offs_n < OUT)[None, :], other=0)
        else:
            mask_k = start_k + offs_k < IN
            x = tl.load(x_ptrs, mask=mask_k[None, :], other=0)
            matrix = tl.load(matrix_ptrs, mask=mask_k[:, None] & (offs_n < OUT), other=0)
        acc = tl.dot(x, matrix, acc)
        x_ptrs += BLOCK_K
        matrix_ptrs += BLOCK_K * STRIDE_IN
    return acc


@triton.jit
def routed_lora_grad_kernel(
    lora_hidden_ptr: tl.tensor,  # [S, RANK]
    x_ptr: tl.tensor,  # [S or T, WIDTH]
    output_ptr: tl.tensor,  # [experts, RANK, WIDTH]
    x_rows_ptr: tl.tensor | None,  # [S], the row of x that each assignment reads
    ends_ptr: tl.tensor,  # [experts], where each expert's assignments end
    RANK: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_R: tl.constexpr,
) -> None:
    """One program sums a tile of BLOCK_R x BLOCK_N over all assignments of one expert. Without any, it writes zeros."""
    offs_n = tl.program_id(0) * BLOCK_N + tl.arange(0, BLOCK_N)
    offs_r = tl.program_id(1) * BLOCK_R + tl.arange(0, BLOCK_R)
    expert = tl.program_id(2).to(tl.int64)
    start = tl.load(ends_ptr + expert - 1, mask=expert > 0, other=0)
    end = tl.load(ends_ptr + expert)

    acc = tl.zeros((BLOCK_N, BLOCK_R), tl.float32)  # transposed, since the matrix units want many rows
    for start_m in range(start, end, BLOCK_M):
        offs_m = (start_m + tl.arange(0, BLOCK_M)).to(tl.int64)
        mask_m = offs_m < end
        x_rows = offs_m if x_rows_ptr is None else tl.load(x_rows_ptr + offs_m, mask=mask_m, other=0)
        x = tl.load(x_ptr + x_rows[:, None] * WIDTH + offs_n, mask=mask_m[:, None] & (offs_n < WIDTH), other=0)
        lora_hidden_ptrs = lora_hidden_ptr + offs_m[:, None] * RANK + offs_r
        lora_hidden = tl.load(lora_hidden_ptrs, mask=mask_m[:, None] & (offs_r < RANK), other=0)
        acc = tl.dot(tl.trans(x), lora_hidden, acc)
    output_ptrs = output_ptr + (expert * RANK + offs_r) * WIDTH + offs_n[:, None]
    tl.store(output_ptrs, acc, mask=(offs_n < WIDTH)[:, None] & (offs_r < RANK))
