"""The routed experts' activation times the router's weight, in one pass. Shapes are as in routed_matmul.py."""

import triton
import triton.language as tl
from torch import Tensor

from zeroloop.fast.block_matching import ExpertActivation
from zeroloop.fast.kernels.glu import activation_and_derivative
from zeroloop.model.expert_routing import Routing

BLOCK_SIZE = 1024


def routed_glu(gate_up: Tensor, top_k_weights: Tensor, routing: Routing, activation: ExpertActivation) -> Tensor:
    """From [S, 2 * intermediate] and the router's weights [T, K] to [S, intermediate]."""
    output = gate_up.new_empty(len(gate_up), gate_up.shape[1] // 2)
    launch(gate_up, top_k_weights, output, None, routing, activation)
    return output


def routed_glu_backward(
    grad_output: Tensor, gate_up: Tensor, top_k_weights: Tensor, routing: Routing, activation: ExpertActivation
) -> tuple[Tensor, Tensor, Tensor]:
    """Returns the gradients of `gate_up` and `top_k_weights`, and the forward pass's output, which it recomputes.

    The first overwrites `gate_up`, and the last `grad_output`.
    """
    grad_top_k_weights = top_k_weights.new_empty(top_k_weights.shape)
    launch(gate_up, top_k_weights, grad_output, grad_top_k_weights, routing, activation)
    return gate_up, grad_top_k_weights, grad_output


def launch(
    gate_up: Tensor,
    top_k_weights: Tensor,
    output: Tensor,
    grad_top_k_weights: Tensor | None,
    routing: Routing,
    activation: ExpertActivation,
) -> None:
    num_assignments, width = output.shape
    routed_glu_kernel[(num_assignments,)](
        gate_up,
        top_k_weights,
        output,
        grad_top_k_weights,
        routing.order,
        WIDTH=width,
        GELU=activation.name == "gelu_pytorch_tanh",
        ALPHA=activation.alpha,
        LIMIT=activation.limit,
        BLOCK_N=BLOCK_SIZE,
    )


@triton.jit
def routed_glu_kernel(
    gate_up_ptr: tl.tensor,  # [S, 2 * WIDTH]
    weights_ptr: tl.tensor,  # [T * K]
    output_ptr: tl.tensor,  # [S, WIDTH]; the backward pass finds the output's gradient there
    grad_weights_ptr: tl.tensor | None,  # [T * K]; None in the forward pass
    order_ptr: tl.tensor,  # [S], each assignment's index in the weights
    WIDTH: tl.constexpr,
    GELU: tl.constexpr,
    ALPHA: tl.constexpr,
    LIMIT: tl.constexpr,  # None unless the activation is gpt-oss's
    BLOCK_N: tl.constexpr,
) -> None:
    """One program takes one assignment."""
    assignment = tl.program_id(0).to(tl.int64)
    weight_index = tl.load(order_ptr + assignment)
    weight = tl.load(weights_ptr + weight_index).to(tl.float32)
    row_ptr = gate_up_ptr + assignment * 2 * WIDTH
    grad_weight = tl.zeros((BLOCK_N,), tl.float32)
    for start_n in tl.static_range(0, WIDTH, BLOCK_N):
        offs_n = start_n + tl.arange(0, BLOCK_N)
        mask = offs_n < WIDTH
        if LIMIT is None:
            gate = tl.load(row_ptr + offs_n, mask=mask, other=0).to(tl.float32)
            up = tl.load(row_ptr + WIDTH + offs_n, mask=mask, other=0).to(tl.float32)
            act, act_derivative = activation_and_derivative(gate, GELU)
            up_derivative = 1.0
        else:
            offs_pairs = 2 * start_n + tl.arange(0, 2 * BLOCK_N)
            pairs = tl.load(row_ptr + offs_pairs, mask=offs_pairs < 2 * WIDTH, other=0).to(tl.float32)
            gate, up = tl.split(tl.reshape(pairs, (BLOCK_N, 2)))
            # Comparisons let a NaN through, as torch's clamp does.
            act, act_derivative = activation_and_derivative(ALPHA * tl.where(gate > LIMIT, LIMIT, gate), GELU)
            act *= 1 / ALPHA
            act_derivative = tl.where(gate > LIMIT, 0.0, act_derivative)
            up_derivative = tl.where(tl.abs(up) > LIMIT, 0.0, 1.0)
            up = tl.where(up > LIMIT, LIMIT, tl.where(up < -LIMIT, -LIMIT, up)) + 1

        output_ptrs = output_ptr + assignment * WIDTH + offs_n
        if grad_weights_ptr is not None:
            grad_output = tl.load(output_ptrs, mask=mask, other=0).to(tl.float32)
            tl.debug_barrier()  # all threads have read what the stores below overwrite
            grad_weight += grad_output * act * up
            grad_gate = weight * grad_output * up * act_derivative
            grad_up = weight * grad_output * act * up_derivative
            if LIMIT is None:
                tl.store(row_ptr + offs_n, grad_gate, mask=mask)
                tl.store(row_ptr + WIDTH + offs_n, grad_up, mask=mask)
            else:
                tl.store(row_ptr + offs_pairs, tl.interleave(grad_gate, grad_up), mask=offs_pairs < 2 * WIDTH)
        tl.store(output_ptrs, weight * act * up, mask=mask)
    if grad_weights_ptr is not None:
        tl.store(grad_weights_ptr + weight_index, tl.sum(grad_weight))
