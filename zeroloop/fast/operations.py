"""A fused layer's operations other than its large matmuls, each with its backward pass, in plain PyTorch.

These run where Triton cannot, and they define what the kernels compute: kernels/operations.py overrides them.
"""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from zeroloop.fast.dropout import DropoutMask

ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "silu": F.silu,
    "gelu_pytorch_tanh": partial(F.gelu, approximate="tanh"),
}

# Takes query, key, value, cu_seqlens, the sliding window and the softmax scale.
AttentionKernel = Callable[[Tensor, Tensor, Tensor, Tensor, int | None, float], Tensor]


class GluAdapters(NamedTuple):
    """The LoRA matmuls next to an MLP's activation: B of gate_proj and up_proj before it, and A of down_proj after."""

    gate_up_lora_hidden: Tensor  # [T, 2 * r], the outputs of gate_proj's and up_proj's A matrices
    gate_up_lora_b: Tensor  # [2 * intermediate, r]
    down_lora_a: Tensor  # [r, intermediate]
    down_dropout: DropoutMask | None
    down_scaling: float


def rotate_half(x: Tensor, inverse: bool) -> Tensor:
    x1, x2 = x.chunk(2, -1)
    return torch.cat((x2, -x1) if inverse else (-x2, x1), -1)


class TorchOps:
    """A backward method returns the input's gradient, and may overwrite `grad_output` unless it says otherwise.

    It adds a weight's gradient to the buffer that it is given, which is None if the weight is frozen.
    """

    def rms_norm(self, x: Tensor, weight: Tensor, eps: float, offset: float) -> tuple[Tensor, Tensor]:
        """Returns x * rstd * (offset + weight), and rstd: each row's reciprocal root mean square, in fp32."""
        rstd = x.float().square().mean(-1, keepdim=True).add_(eps).rsqrt_()
        output = x * rstd * (offset + weight.float())
        return output.to(x.dtype), rstd

    def rms_norm_backward(
        self,
        grad_output: Tensor,
        x: Tensor,
        weight: Tensor,
        rstd: Tensor,
        offset: float,
        grad_weight: Tensor | None,
        grad_residual: Tensor | None,
    ) -> Tensor:
        """Returns x's gradient plus `grad_residual`. Overwrites neither that nor `grad_output`."""
        x_hat = x * rstd
        grad_x_hat = grad_output * (offset + weight.float())
        grad_input = rstd * (grad_x_hat - x_hat * (grad_x_hat * x_hat).mean(-1, keepdim=True))
        if grad_weight is not None:
            grad_weight += (grad_output * x_hat).flatten(0, -2).sum(0)
        if grad_residual is not None:
            grad_input += grad_residual
        return grad_input.to(x.dtype)

    def apply_rope(self, query: Tensor, key: Tensor, cos: Tensor, sin: Tensor, inverse: bool) -> tuple[Tensor, Tensor]:
        """Rotary position embedding of [T, heads, head_dim], possibly in place. The inverse is its backward pass."""
        query_rotated = query * cos[:, None] + rotate_half(query, inverse) * sin[:, None]
        key_rotated = key * cos[:, None] + rotate_half(key, inverse) * sin[:, None]
        return query_rotated, key_rotated

    def attention_kernel(self, query: Tensor) -> AttentionKernel | None:
        """A kernel that is faster than torch's on packed sequences, if there is one for this GPU and head size."""
        return None

    def glu(self, gate_up: Tensor, activation: str) -> Tensor:
        """SwiGLU or GeGLU: activation(gate) * up, from [T, 2 * intermediate] to [T, intermediate]."""
        gate, up = gate_up.chunk(2, -1)
        return ACTIVATIONS[activation](gate) * up

    def glu_backward(self, grad_output: Tensor, gate_up: Tensor, activation: str) -> Tensor:
        """May overwrite `gate_up` with its gradient."""
        with torch.enable_grad():
            gate_up = gate_up.detach().requires_grad_()
            output = TorchOps.glu(self, gate_up, activation)  # autograd could not differentiate a subclass's kernel
            return torch.autograd.grad(output, gate_up, grad_output)[0]

    def lora_a_forward(self, x: Tensor, lora_a: Tensor, dropout: DropoutMask | None, scaling: float) -> Tensor:
        """scaling * dropout(x) @ lora_a.T, from [T, in_features] to [T, adapters * r].

        `lora_a` stacks the A matrices of several adapters, and each adapter has its own dropout mask.
        """
        if dropout is None:
            return x.new_empty(len(x), len(lora_a)).addmm_(x, lora_a.T, beta=0, alpha=scaling)
        adapters = zip(dropout.keep_masks(), lora_a.chunk(len(dropout.feature_keys)), strict=True)
        return scaling * torch.cat([(x * keep) @ a.T for keep, a in adapters], 1)

    def lora_a_backward(
        self,
        grad_output: Tensor,
        x: Tensor,
        lora_a: Tensor,
        dropout: DropoutMask | None,
        scaling: float,
        grad_lora_a: Tensor | None,
    ) -> Tensor:
        """Does not overwrite `grad_output`."""
        if dropout is None:
            if grad_lora_a is not None:
                grad_lora_a.addmm_(grad_output.T, x, alpha=scaling)
            return torch.empty_like(x).addmm_(grad_output, lora_a, beta=0, alpha=scaling)

        grad_input = torch.zeros_like(x)
        rank = len(lora_a) // len(dropout.feature_keys)
        for index, keep in enumerate(dropout.keep_masks()):
            adapter = slice(index * rank, (index + 1) * rank)
            grad_input += scaling * (grad_output[:, adapter] @ lora_a[adapter]) * keep
            if grad_lora_a is not None:
                grad_lora_a[adapter].addmm_(grad_output[:, adapter].T, x * keep, alpha=scaling)
        return grad_input

    def lora_glu(self, gate_up: Tensor, activation: str, adapters: GluAdapters) -> tuple[Tensor, Tensor]:
        """`glu` with the LoRA matmuls on either side. `gate_up` is the output of the base weights alone.

        Returns the activation's output [T, intermediate], and that of down_proj's A matrix [T, r]. It may add the
        adapters' outputs to `gate_up` in place, so `lora_glu_backward` must be given that same tensor.
        """
        lora_hiddens = adapters.gate_up_lora_hidden.chunk(2, 1)
        lora_bs = adapters.gate_up_lora_b.chunk(2)
        for half, lora_hidden, lora_b in zip(gate_up.chunk(2, 1), lora_hiddens, lora_bs, strict=True):
            half.addmm_(lora_hidden, lora_b.T)
        output = self.glu(gate_up, activation)
        return output, self.lora_a_forward(output, adapters.down_lora_a, adapters.down_dropout, adapters.down_scaling)

    def lora_glu_backward(
        self,
        grad_output: Tensor,
        grad_down_lora_hidden: Tensor,
        gate_up: Tensor,
        activation: str,
        adapters: GluAdapters,
        grad_gate_up_lora_b: Tensor | None,
        grad_down_lora_a: Tensor | None,
    ) -> Tensor:
        """Takes the gradients of both outputs of `lora_glu`. May overwrite `gate_up` with its gradient."""
        grad_output += self.lora_a_backward(
            grad_down_lora_hidden,
            self.glu(gate_up, activation),
            adapters.down_lora_a,
            adapters.down_dropout,
            adapters.down_scaling,
            grad_down_lora_a,
        )
        grad_gate_up = self.glu_backward(grad_output, gate_up, activation)
        if grad_gate_up_lora_b is not None:
            grad_lora_bs = grad_gate_up_lora_b.chunk(2)
            grad_halves = grad_gate_up.chunk(2, 1)
            lora_hiddens = adapters.gate_up_lora_hidden.chunk(2, 1)
            for grad_lora_b, grad_half, lora_hidden in zip(grad_lora_bs, grad_halves, lora_hiddens, strict=True):
                grad_lora_b.addmm_(grad_half.T, lora_hidden)
        return grad_gate_up
