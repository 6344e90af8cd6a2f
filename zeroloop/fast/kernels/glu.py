"""GeGLU on the fused gate_up tensor. Liger's needs gate and up copied apart, which takes longer than the kernel."""

import triton
import triton.language as tl
from torch import Tensor

BLOCK_SIZE = 1024


def geglu(gate_up: Tensor) -> Tensor:
    num_tokens = len(gate_up)
    width = gate_up.shape[1] // 2
    output = gate_up.new_empty(num_tokens, width)
    grid = (num_tokens, triton.cdiv(width, BLOCK_SIZE))
    geglu_kernel[grid](gate_up, output, WIDTH=width, BACKWARD=False, BLOCK_N=BLOCK_SIZE)
    return output


def geglu_backward(grad_output: Tensor, gate_up: Tensor) -> Tensor:
    """Overwrites `gate_up` with its gradient, and returns it."""
    num_tokens, width = grad_output.shape
    grid = (num_tokens, triton.cdiv(width, BLOCK_SIZE))
    geglu_kernel[grid](gate_up, grad_output, WIDTH=width, BACKWARD=True, BLOCK_N=BLOCK_SIZE)
    return gate_up


@triton.jit
def geglu_kernel(
    gate_up_ptr: tl.tensor,  # [T, 2 * WIDTH]; the backward pass overwrites it with its gradient
    output_ptr: tl.tensor,  # [T, WIDTH]; the forward pass writes the output, and the backward pass reads its gradient
    WIDTH: tl.constexpr,
    BACKWARD: tl.constexpr,
    BLOCK_N: tl.constexpr,
) -> None:
    """One program computes gelu(gate) * up, or its gradients, for BLOCK_N features of one token."""
    token = tl.program_id(0).to(tl.int64)
    offs_n = tl.program_id(1) * BLOCK_N + tl.arange(0, BLOCK_N)
    gate_ptrs = gate_up_ptr + token * 2 * WIDTH + offs_n
    output_ptrs = output_ptr + token * WIDTH + offs_n
    mask = offs_n < WIDTH

    gate = tl.load(gate_ptrs, mask=mask).to(tl.float32)
    act, act_derivative = activation_and_derivative(gate, GELU=True)
    up = tl.load(gate_ptrs + WIDTH, mask=mask).to(tl.float32)
    if BACKWARD:
        grad_output = tl.load(output_ptrs, mask=mask).to(tl.float32)
        tl.store(gate_ptrs, grad_output * up * act_derivative, mask=mask)
        tl.store(gate_ptrs + WIDTH, grad_output * act, mask=mask)
    else:
        tl.store(output_ptrs, act * up, mask=mask)


@triton.jit
def activation_and_derivative(x: tl.tensor, GELU: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """SiLU, or GELU's tanh approximation. Both are x * sigmoid(z), because (1 + tanh(u)) / 2 = sigmoid(2 * u)."""
    LOG2_E: tl.constexpr = 1.4426950409
    GELU_SCALE: tl.constexpr = 1.5957691216  # 2 * sqrt(2 / pi)
    GELU_CUBIC: tl.constexpr = 0.044715
    z = x
    dz_dx = 1.0
    if GELU:
        z = GELU_SCALE * x * (1 + GELU_CUBIC * x * x)
        dz_dx = GELU_SCALE * (1 + 3 * GELU_CUBIC * x * x)
    sqrt_sigmoid = tl.rsqrt(1 + tl.exp2(z * -LOG2_E))  # tl.sigmoid takes twice as many instructions
    sigmoid = sqrt_sigmoid * sqrt_sigmoid
    return x * sigmoid, sigmoid + x * sigmoid * (1 - sigmoid) * dz_dx
