"""The MLP's activation, fused with the LoRA matmuls on either side of it, in one pass over the intermediate tensors.

    gate             = base_gate + gate_lora_hidden @ gate_b.T
    up               = base_up + up_lora_hidden @ up_b.T
    output           = activation(gate) * up
    down_lora_hidden = scaling * dropout(output) @ down_a.T

`gate` and `up` exist only in registers, and the backward kernel computes them again. No library has this. The tiles are
tuned on an H200, and fit the 99 KiB of shared memory that smaller GPUs have.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from zeroloop.fast.dropout import DropoutMask
from zeroloop.fast.kernels.glu import activation_and_derivative
from zeroloop.fast.kernels.lora import rank_block
from zeroloop.fast.kernels.reduction import sum_partials
from zeroloop.fast.operations import GluAdapters

FORWARD_BLOCK_M = 64
FORWARD_BLOCK_N = 64
FORWARD_SPLITS = 7  # of the features

BACKWARD_BLOCK_M = 32
BACKWARD_BLOCK_N = 64
BACKWARD_SPLITS = 5  # of the tokens


def dropout_arguments(dropout: DropoutMask | None) -> tuple[Tensor | None, Tensor | None, int]:
    """With None for the keys, the kernels are compiled without dropout."""
    if dropout is None:
        return None, None, 0
    return dropout.token_keys, dropout.feature_keys, dropout.threshold


def lora_glu(gate_up: Tensor, activation: str, adapters: GluAdapters) -> tuple[Tensor, Tensor]:
    num_tokens = len(gate_up)
    rank, width = adapters.down_lora_a.shape
    token_keys, feature_keys, threshold = dropout_arguments(adapters.down_dropout)
    output = gate_up.new_empty(num_tokens, width)
    down_lora_hidden = gate_up.new_empty(num_tokens, rank)
    partials = gate_up.new_empty((FORWARD_SPLITS, num_tokens * rank), dtype=torch.float32)
    grid = (FORWARD_SPLITS, triton.cdiv(num_tokens, FORWARD_BLOCK_M))
    lora_glu_forward_kernel[grid](
        gate_up,
        adapters.gate_up_lora_hidden,
        adapters.gate_up_lora_b,
        adapters.down_lora_a,
        output,
        partials,
        token_keys,
        feature_keys,
        threshold,
        num_tokens,
        adapters.down_scaling,
        WIDTH=width,
        RANK=rank,
        GELU=activation != "silu",
        BLOCK_M=FORWARD_BLOCK_M,
        BLOCK_N=FORWARD_BLOCK_N,
        BLOCK_R=rank_block(rank),
    )
    sum_partials(partials, down_lora_hidden, accumulate=False)
    return output, down_lora_hidden


def lora_glu_backward(
    grad_output: Tensor,
    grad_down_lora_hidden: Tensor,
    gate_up: Tensor,
    activation: str,
    adapters: GluAdapters,
    grad_gate_up_lora_b: Tensor | None,
    grad_down_lora_a: Tensor | None,
) -> Tensor:
    """Overwrites `gate_up` with its gradient, and returns it."""
    rank, width = adapters.down_lora_a.shape
    token_keys, feature_keys, threshold = dropout_arguments(adapters.down_dropout)
    grad_b_partials = gate_up.new_empty((BACKWARD_SPLITS, 2 * width * rank), dtype=torch.float32)
    grad_a_partials = gate_up.new_empty((BACKWARD_SPLITS, rank * width), dtype=torch.float32)
    grid = (triton.cdiv(width, BACKWARD_BLOCK_N), BACKWARD_SPLITS)
    lora_glu_backward_kernel[grid](
        grad_output,
        grad_down_lora_hidden,
        gate_up,
        adapters.gate_up_lora_hidden,
        adapters.gate_up_lora_b,
        adapters.down_lora_a,
        grad_b_partials,
        grad_a_partials,
        token_keys,
        feature_keys,
        threshold,
        len(gate_up),
        adapters.down_scaling,
        WIDTH=width,
        RANK=rank,
        GELU=activation != "silu",
        BLOCK_M=BACKWARD_BLOCK_M,
        BLOCK_N=BACKWARD_BLOCK_N,
        BLOCK_R=rank_block(rank),
    )
    if grad_gate_up_lora_b is not None:
        sum_partials(grad_b_partials, grad_gate_up_lora_b, accumulate=True)
    if grad_down_lora_a is not None:
        sum_partials(grad_a_partials, grad_down_lora_a, accumulate=True)
    return gate_up


@triton.jit(do_not_specialize=["threshold", "num_tokens"])
def lora_glu_forward_kernel(
    gate_up_ptr: tl.tensor,  # [T, 2 * WIDTH], from the base weights
    lora_hidden_ptr: tl.tensor,  # [T, 2 * RANK], of gate_proj and up_proj
    lora_b_ptr: tl.tensor,  # [2 * WIDTH, RANK], of gate_proj and up_proj
    down_a_ptr: tl.tensor,  # [RANK, WIDTH]
    output_ptr: tl.tensor,  # [T, WIDTH], written
    down_hidden_partials_ptr: tl.tensor,  # [splits, T, RANK], written
    token_keys_ptr: tl.tensor,  # [T], or None
    feature_keys_ptr: tl.tensor,  # [WIDTH], or None
    threshold: int,
    num_tokens: int,
    scaling: float,
    WIDTH: tl.constexpr,
    RANK: tl.constexpr,
    GELU: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_R: tl.constexpr,
) -> None:
    """One program takes BLOCK_M tokens and one split of the features.

    It writes that part of the output, and its split's partial sum of down_lora_hidden.
    """
    split = tl.program_id(0)
    offs_r = tl.arange(0, BLOCK_R)
    offs_m = tl.program_id(1).to(tl.int64) * BLOCK_M + tl.arange(0, BLOCK_M)[:, None]
    hidden_mask = (offs_m < num_tokens) & (offs_r < RANK)
    hidden_ptrs = lora_hidden_ptr + offs_m * 2 * RANK + offs_r
    gate_hidden = tl.load(hidden_ptrs, mask=hidden_mask, other=0)  # [M, R]
    up_hidden = tl.load(hidden_ptrs + RANK, mask=hidden_mask, other=0)
    if token_keys_ptr is not None:
        token_keys = tl.load(token_keys_ptr + offs_m, mask=offs_m < num_tokens)

    down_hidden = tl.zeros((BLOCK_M, BLOCK_R), tl.float32)
    for start_n in tl.range(split * BLOCK_N, WIDTH, tl.num_programs(0) * BLOCK_N, num_stages=3):
        offs_n = start_n + tl.arange(0, BLOCK_N)
        mask = (offs_m < num_tokens) & (offs_n < WIDTH)
        weight_mask = (offs_r[:, None] < RANK) & (offs_n < WIDTH)
        gate_ptrs = gate_up_ptr + offs_m * 2 * WIDTH + offs_n
        b_ptrs = lora_b_ptr + offs_n * RANK + offs_r[:, None]

        gate_b_t = tl.load(b_ptrs, mask=weight_mask, other=0)  # [R, N]
        base_gate = tl.load(gate_ptrs, mask=mask, other=0).to(tl.float32)  # [M, N]
        gate = tl.dot(gate_hidden, gate_b_t, base_gate)
        up_b_t = tl.load(b_ptrs + WIDTH * RANK, mask=weight_mask, other=0)
        base_up = tl.load(gate_ptrs + WIDTH, mask=mask, other=0).to(tl.float32)
        up = tl.dot(up_hidden, up_b_t, base_up)

        act, _ = activation_and_derivative(gate, GELU)
        output = (act * up).to(output_ptr.dtype.element_ty)
        tl.store(output_ptr + offs_m * WIDTH + offs_n, output, mask=mask)

        if token_keys_ptr is not None:
            feature_keys = tl.load(feature_keys_ptr + offs_n, mask=offs_n < WIDTH)
            output = tl.where(token_keys * feature_keys >= threshold, output, 0)
        down_a = tl.load(down_a_ptr + offs_r[:, None] * WIDTH + offs_n, mask=weight_mask, other=0)  # [R, N]
        down_hidden = tl.dot(output, tl.trans(down_a), down_hidden)

    partial_ptrs = down_hidden_partials_ptr + (split * num_tokens + offs_m) * RANK + offs_r
    tl.store(partial_ptrs, down_hidden * scaling, mask=hidden_mask)


@triton.jit(do_not_specialize=["threshold", "num_tokens"])
def lora_glu_backward_kernel(
    grad_output_ptr: tl.tensor,  # [T, WIDTH], from down_proj's base weight
    grad_down_hidden_ptr: tl.tensor,  # [T, RANK]
    gate_up_ptr: tl.tensor,  # [T, 2 * WIDTH], overwritten by its gradient
    lora_hidden_ptr: tl.tensor,  # [T, 2 * RANK], of gate_proj and up_proj
    lora_b_ptr: tl.tensor,  # [2 * WIDTH, RANK], of gate_proj and up_proj
    down_a_ptr: tl.tensor,  # [RANK, WIDTH]
    grad_b_partials_ptr: tl.tensor,  # [splits, 2 * WIDTH, RANK], written
    grad_a_partials_ptr: tl.tensor,  # [splits, RANK, WIDTH], written
    token_keys_ptr: tl.tensor,  # [T], or None
    feature_keys_ptr: tl.tensor,  # [WIDTH], or None
    threshold: int,
    num_tokens: int,
    scaling: float,
    WIDTH: tl.constexpr,
    RANK: tl.constexpr,
    GELU: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_R: tl.constexpr,
) -> None:
    """One program takes BLOCK_N features and one split of the tokens.

    It writes that part of gate_up's gradient, and its split's partial sums of the gradients of gate_b, up_b and down_a.
    """
    offs_n = tl.program_id(0) * BLOCK_N + tl.arange(0, BLOCK_N)
    split = tl.program_id(1)
    offs_r = tl.arange(0, BLOCK_R)
    mask_n = (offs_n < WIDTH) | (WIDTH % BLOCK_N == 0)  # the compiler drops this mask if the tiles fit exactly
    weight_mask = mask_n[:, None] & (offs_r < RANK)
    offs_b = offs_n[:, None] * RANK + offs_r
    gate_b = tl.load(lora_b_ptr + offs_b, mask=weight_mask, other=0)  # [N, R]
    up_b = tl.load(lora_b_ptr + WIDTH * RANK + offs_b, mask=weight_mask, other=0)
    down_a_ptrs = down_a_ptr + offs_r[:, None] * WIDTH + offs_n
    down_a = tl.load(down_a_ptrs, mask=mask_n & (offs_r[:, None] < RANK), other=0)  # [R, N]
    if token_keys_ptr is not None:
        feature_keys = tl.load(feature_keys_ptr + offs_n, mask=mask_n)

    grad_gate_b = tl.zeros((BLOCK_N, BLOCK_R), tl.float32)
    grad_up_b = tl.zeros((BLOCK_N, BLOCK_R), tl.float32)
    grad_down_a_t = tl.zeros((BLOCK_N, BLOCK_R), tl.float32)
    for start_m in tl.range(split * BLOCK_M, num_tokens, tl.num_programs(1) * BLOCK_M, num_stages=3):
        offs_m = start_m + tl.arange(0, BLOCK_M)[:, None]
        mask = mask_n & (offs_m < num_tokens)
        hidden_mask = (offs_m < num_tokens) & (offs_r < RANK)
        offs_hidden = offs_m * 2 * RANK + offs_r
        gate_hidden = tl.load(lora_hidden_ptr + offs_hidden, mask=hidden_mask, other=0)  # [M, R]
        up_hidden = tl.load(lora_hidden_ptr + offs_hidden + RANK, mask=hidden_mask, other=0)
        grad_down_hidden = tl.load(grad_down_hidden_ptr + offs_m * RANK + offs_r, mask=hidden_mask, other=0)

        # Recompute the forward pass.
        row_starts = offs_m.to(tl.int64) * WIDTH
        gate_ptrs = gate_up_ptr + 2 * row_starts + offs_n
        gate = tl.dot(gate_hidden, tl.trans(gate_b), tl.load(gate_ptrs, mask=mask, other=0).to(tl.float32))  # [M, N]
        up = tl.dot(up_hidden, tl.trans(up_b), tl.load(gate_ptrs + WIDTH, mask=mask, other=0).to(tl.float32))
        act, act_derivative = activation_and_derivative(gate, GELU)
        output = act * up

        # The output's gradient has two parts: one through down_proj's adapter, and one through its base weight.
        grad_from_lora = tl.dot(grad_down_hidden, down_a)
        if token_keys_ptr is not None:
            token_keys = tl.load(token_keys_ptr + offs_m, mask=offs_m < num_tokens)
            keep = token_keys * feature_keys >= threshold
            output = tl.where(keep, output, 0)
            grad_from_lora = tl.where(keep, grad_from_lora, 0)
        grad_output = grad_from_lora * scaling + tl.load(grad_output_ptr + row_starts + offs_n, mask=mask, other=0)

        grad_gate = (grad_output * up * act_derivative).to(down_a.dtype)
        grad_up = (grad_output * act).to(down_a.dtype)
        tl.store(gate_ptrs, grad_gate, mask=mask)
        tl.store(gate_ptrs + WIDTH, grad_up, mask=mask)

        grad_down_a_t = tl.dot(tl.trans(output.to(down_a.dtype)), grad_down_hidden, grad_down_a_t)
        grad_gate_b = tl.dot(tl.trans(grad_gate), gate_hidden, grad_gate_b)
        grad_up_b = tl.dot(tl.trans(grad_up), up_hidden, grad_up_b)

    tl.store(grad_b_partials_ptr + 2 * split * WIDTH * RANK + offs_b, grad_gate_b, mask=weight_mask)
    tl.store(grad_b_partials_ptr + (2 * split + 1) * WIDTH * RANK + offs_b, grad_up_b, mask=weight_mask)
    grad_a_ptrs = grad_a_partials_ptr + (split * RANK + offs_r) * WIDTH + offs_n[:, None]
    tl.store(grad_a_ptrs, grad_down_a_t * scaling, mask=weight_mask)
