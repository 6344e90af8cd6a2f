"""A layer's frozen experts and their adapters, as one node of autograd's graph.

It computes what `routed_forward` in model/experts.py does, but for the down projection's bias.
Shapes are as in routed_matmul.py, and R is the adapters' rank.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from zeroloop.fast.block_matching import ExpertActivation
from zeroloop.fast.kernels.routed_glu import routed_glu, routed_glu_backward
from zeroloop.fast.kernels.routed_matmul import LoraTerm, routed_lora_grad, routed_matmul
from zeroloop.model.expert_routing import Routing, at_aligned_address
from zeroloop.model.experts import dense_matrices
from zeroloop.model.head import AutogradContext


class Projection(NamedTuple):
    """What takes no gradient in one of the experts' two projections."""

    weight: Tensor  # the parameter itself: a view of it would keep ZeRO-3's gathered copy alive
    is_transposed: bool
    bias: Tensor | None  # [E, out]
    lora_scaling: float

    def matrices(self, dtype: torch.dtype) -> Tensor:
        """[E, in, out]."""
        return at_aligned_address(dense_matrices(self.weight, self.is_transposed, dtype))


class FusedExperts(torch.autograd.Function):
    """From hidden [T, hidden] to [T, hidden]. Each A is [E, R, in] and each B is [E, R, out], or both are None."""

    @staticmethod
    def forward(
        ctx: AutogradContext,
        hidden: Tensor,
        top_k_weights: Tensor,
        up_a: Tensor | None,
        up_b: Tensor | None,
        down_a: Tensor | None,
        down_b: Tensor | None,
        up: Projection,
        down: Projection,
        activation: ExpertActivation,
        routing: Routing,
    ) -> Tensor:
        up_lora = lora_term(hidden, up_a, up_b, up.lora_scaling, routing, from_tokens=True)
        gate_up = routed_matmul(
            hidden, up.matrices(hidden.dtype), routing, from_tokens=True, lora=up_lora, bias=up.bias
        )
        # The down projection is linear, so the router's weights can scale its input.
        activated = routed_glu(gate_up, top_k_weights, routing, activation)
        down_lora = lora_term(activated, down_a, down_b, down.lora_scaling, routing)
        output = routed_matmul(activated, down.matrices(hidden.dtype), routing, to_tokens=True, lora=down_lora)

        lora_hiddens = [lora.hidden if lora else None for lora in (up_lora, down_lora)]
        ctx.save_for_backward(hidden, top_k_weights, gate_up, up_a, up_b, down_a, down_b, *lora_hiddens)
        ctx.constants = (up, down, activation, routing)
        return output

    @staticmethod
    def backward(ctx: AutogradContext, grad_output: Tensor) -> tuple[Tensor | None, ...]:
        hidden, top_k_weights, gate_up, up_a, up_b, down_a, down_b, up_hidden, down_hidden = ctx.saved_tensors
        up, down, activation, routing = ctx.constants
        grad_output = grad_output.contiguous()
        grad_up_a = grad_up_b = grad_down_a = grad_down_b = None

        # A projection's backward pass is the same matmul with the matrices transposed, and with A and B swapped.
        down_lora = lora_term(grad_output, down_b, down_a, down.lora_scaling, routing, from_tokens=True)
        grad_activated = routed_matmul(
            grad_output, down.matrices(hidden.dtype).mT, routing, from_tokens=True, lora=down_lora
        )
        grad_gate_up, grad_top_k_weights, activated = routed_glu_backward(
            grad_activated, gate_up, top_k_weights, routing, activation
        )
        torch.autograd.graph.increment_version(gate_up)  # it is overwritten, so a second backward pass must raise
        if down_lora:
            grad_down_a = routed_lora_grad(down_lora.hidden, activated, routing)
            grad_down_b = routed_lora_grad(down_hidden, grad_output, routing, from_tokens=True)
        del grad_activated, activated

        up_lora = lora_term(grad_gate_up, up_b, up_a, up.lora_scaling, routing)
        grad_hidden = routed_matmul(grad_gate_up, up.matrices(hidden.dtype).mT, routing, to_tokens=True, lora=up_lora)
        if up_lora:
            grad_up_a = routed_lora_grad(up_lora.hidden, hidden, routing, from_tokens=True)
            grad_up_b = routed_lora_grad(up_hidden, grad_gate_up, routing)
        return grad_hidden, grad_top_k_weights, grad_up_a, grad_up_b, grad_down_a, grad_down_b, None, None, None, None


def lora_term(
    x: Tensor, first: Tensor | None, second: Tensor | None, scaling: float, routing: Routing, from_tokens: bool = False
) -> LoraTerm | None:
    """scaling * x @ first.mT @ second, whose last matmul is left to `routed_matmul`."""
    if first is None or second is None:
        return None
    return LoraTerm(routed_matmul(x, first.mT, routing, from_tokens=from_tokens, scale=scaling), second)
