"""The delta net's depthwise convolution over four tokens, with its SiLU, on packed sequences.

fla's takes five times as long in the backward pass: it runs the forward pass again, and computes the weight's gradient
even if that is frozen. It also returns one tensor, from which the query, the key and the value must be copied.

A program walks along its tokens, and keeps the last three inputs in registers: x1 is the nearest, and x3 the farthest.
"""

from collections.abc import Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor

from zeroloop.fast.kernels.glu import activation_and_derivative
from zeroloop.model.head import AutogradContext

BLOCK_TOKENS = 32
BLOCK_CHANNELS = 512


class CausalConv(torch.autograd.Function):
    """From x [T, channels] to one contiguous tensor for each of `widths`, which split the channels.

    `weight` is [channels, 4], and `position_ids` [T] count from 0 in each sequence.
    x may have any stride between tokens.
    """

    @staticmethod
    def forward(
        ctx: AutogradContext, x: Tensor, weight: Tensor, position_ids: Tensor, widths: Sequence[int]
    ) -> tuple[Tensor, ...]:
        outputs = []
        for x_part, weight_part in zip(x.split(widths, 1), weight.split(widths), strict=True):
            output = x.new_empty(x_part.shape)
            launch(x_part, weight_part, position_ids, output)
            outputs.append(output)
        ctx.save_for_backward(x, weight, position_ids)
        ctx.widths = widths
        return tuple(outputs)

    @staticmethod
    def backward(ctx: AutogradContext, *grad_outputs: Tensor) -> tuple[Tensor | None, ...]:
        x, weight, position_ids = ctx.saved_tensors
        widths = ctx.widths
        grad_x = x.new_empty(x.shape)
        grad_weights = []
        parts = zip(x.split(widths, 1), weight.split(widths), grad_outputs, grad_x.split(widths, 1), strict=True)
        for x_part, weight_part, grad_output, grad_x_part in parts:
            partials = None
            if ctx.needs_input_grad[1]:
                partials = x.new_empty(triton.cdiv(len(x), BLOCK_TOKENS), *weight_part.mT.shape, dtype=torch.float32)
            launch(x_part, weight_part, position_ids, grad_x_part, grad_output.contiguous(), partials)
            if partials is not None:
                grad_weights.append(partials.sum(0).mT)
        grad_weight = torch.cat(grad_weights).to(weight.dtype) if grad_weights else None
        return grad_x, grad_weight, None, None


def launch(
    x: Tensor,
    weight: Tensor,
    position_ids: Tensor,
    result: Tensor,
    grad_output: Tensor | None = None,
    grad_weight_partials: Tensor | None = None,
) -> None:
    num_tokens, width = x.shape
    grid = (triton.cdiv(num_tokens, BLOCK_TOKENS), triton.cdiv(width, BLOCK_CHANNELS))
    causal_conv_kernel[grid](
        x,
        weight.contiguous(),
        position_ids,
        result,
        grad_output,
        grad_weight_partials,
        num_tokens,
        POSITION_STRIDE=position_ids.stride(0),
        X_STRIDE=x.stride(0),
        RESULT_STRIDE=result.stride(0),
        WIDTH=width,
        BLOCK_M=BLOCK_TOKENS,
        BLOCK_N=BLOCK_CHANNELS,
    )


@triton.jit(do_not_specialize=["num_tokens"])
def causal_conv_kernel(
    x_ptr: tl.tensor,  # [T, WIDTH]
    weight_ptr: tl.tensor,  # [WIDTH, 4]; the last column multiplies the token itself
    position_ids_ptr: tl.tensor,  # [T]
    result_ptr: tl.tensor,  # [T, WIDTH]: the output, or in the backward pass x's gradient
    grad_output_ptr: tl.tensor | None,  # [T, WIDTH]; None in the forward pass
    partials_ptr: tl.tensor | None,  # [token blocks, 4, WIDTH], the weight's gradient; None if that is frozen
    num_tokens: int,
    POSITION_STRIDE: tl.constexpr,
    X_STRIDE: tl.constexpr,
    RESULT_STRIDE: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
) -> None:
    """One program takes BLOCK_N channels of BLOCK_M tokens."""
    start = tl.program_id(0).to(tl.int64) * BLOCK_M
    offs_n = tl.program_id(1) * BLOCK_N + tl.arange(0, BLOCK_N)
    mask_n = offs_n < WIDTH
    w0 = load_fp32(weight_ptr + 4 * offs_n + 3, mask_n)
    w1 = load_fp32(weight_ptr + 4 * offs_n + 2, mask_n)
    w2 = load_fp32(weight_ptr + 4 * offs_n + 1, mask_n)
    w3 = load_fp32(weight_ptr + 4 * offs_n, mask_n)
    first_position = tl.load(position_ids_ptr + start * POSITION_STRIDE)
    x1 = load_fp32(x_ptr + (start - 1) * X_STRIDE + offs_n, mask_n & (first_position >= 1))
    x2 = load_fp32(x_ptr + (start - 2) * X_STRIDE + offs_n, mask_n & (first_position >= 2))
    x3 = load_fp32(x_ptr + (start - 3) * X_STRIDE + offs_n, mask_n & (first_position >= 3))

    zeros = tl.zeros((BLOCK_N,), tl.float32)
    grad_x1, grad_x2, grad_x3 = zeros, zeros, zeros
    grad_w0, grad_w1, grad_w2, grad_w3 = zeros, zeros, zeros, zeros
    # A token's gradient is complete only three tokens later.
    steps: tl.constexpr = BLOCK_M if grad_output_ptr is None else BLOCK_M + 3
    for step in tl.range(0, steps, num_stages=4):
        token = start + step
        mask = mask_n & (token < num_tokens)
        position = tl.load(position_ids_ptr + token * POSITION_STRIDE, mask=token < num_tokens, other=0)
        x0 = load_fp32(x_ptr + token * X_STRIDE + offs_n, mask)
        x1 = tl.where(position >= 1, x1, 0.0)
        x2 = tl.where(position >= 2, x2, 0.0)
        x3 = tl.where(position >= 3, x3, 0.0)
        output, derivative = activation_and_derivative(w0 * x0 + w1 * x1 + w2 * x2 + w3 * x3, GELU=False)
        if grad_output_ptr is None:
            tl.store(result_ptr + token * RESULT_STRIDE + offs_n, output, mask=mask)
        else:
            grad = derivative * load_fp32(grad_output_ptr + token * WIDTH + offs_n, mask)
            complete = grad_x3 + tl.where(position >= 3, w3 * grad, 0.0)
            complete_mask = mask_n & (step >= 3) & (token - 3 < num_tokens)
            tl.store(result_ptr + (token - 3) * RESULT_STRIDE + offs_n, complete, mask=complete_mask)
            grad_x3 = grad_x2 + tl.where(position >= 2, w2 * grad, 0.0)
            grad_x2 = grad_x1 + tl.where(position >= 1, w1 * grad, 0.0)
            grad_x1 = w0 * grad
            if partials_ptr is not None:
                own_grad = tl.where(step < BLOCK_M, grad, 0.0)  # the next program counts the last three tokens
                grad_w0 += own_grad * x0
                grad_w1 += own_grad * x1
                grad_w2 += own_grad * x2
                grad_w3 += own_grad * x3
        x3 = x2
        x2 = x1
        x1 = x0

    if partials_ptr is not None:
        partial_ptrs = partials_ptr + tl.program_id(0).to(tl.int64) * 4 * WIDTH + offs_n
        tl.store(partial_ptrs, grad_w3, mask=mask_n)
        tl.store(partial_ptrs + WIDTH, grad_w2, mask=mask_n)
        tl.store(partial_ptrs + 2 * WIDTH, grad_w1, mask=mask_n)
        tl.store(partial_ptrs + 3 * WIDTH, grad_w0, mask=mask_n)


@triton.jit
def load_fp32(ptrs: tl.tensor, mask: tl.tensor) -> tl.tensor:
    return tl.load(ptrs, mask=mask, other=0).to(tl.float32)
