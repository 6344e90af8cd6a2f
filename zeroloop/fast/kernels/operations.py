"""The fused layers' operations on a GPU. `TorchOps` documents what each computes.

Liger's kernels do RMSNorm's forward pass and SwiGLU. Each of the other kernels' files says why it is not Liger's.
"""

import torch
from liger_kernel.ops.rms_norm import rms_norm_forward
from liger_kernel.ops.swiglu import swiglu_fused_gate_up_backward, swiglu_fused_gate_up_forward
from torch import Tensor

from zeroloop.fast.dropout import DropoutMask
from zeroloop.fast.kernels import attention, lora
from zeroloop.fast.kernels.glu import geglu, geglu_backward
from zeroloop.fast.kernels.lora_glu import lora_glu, lora_glu_backward
from zeroloop.fast.kernels.rms_norm import rms_norm_backward
from zeroloop.fast.kernels.rope import apply_rope
from zeroloop.fast.operations import AttentionKernel, TorchOps

HOPPER = (9, 0)  # its compute capability


class TritonOps(TorchOps):
    rms_norm_backward = staticmethod(rms_norm_backward)
    apply_rope = staticmethod(apply_rope)
    lora_glu = staticmethod(lora_glu)
    lora_glu_backward = staticmethod(lora_glu_backward)

    def rms_norm(self, x: Tensor, weight: Tensor, eps: float, offset: float) -> tuple[Tensor, Tensor]:
        casting_mode = "gemma"  # Liger's name for computing everything in fp32
        output, _, rstd, *_ = rms_norm_forward(x, weight, eps, offset, casting_mode, None)
        return output, rstd

    def attention_kernel(self, query: Tensor) -> AttentionKernel | None:
        head_dim = query.shape[2]
        if torch.cuda.get_device_capability(query.device) == HOPPER and head_dim in attention.CONFIGS:
            return attention.PackedFlashAttention.apply
        return None

    def glu(self, gate_up: Tensor, activation: str) -> Tensor:
        if activation == "silu":
            return swiglu_fused_gate_up_forward(gate_up)[1]
        return geglu(gate_up)

    def glu_backward(self, grad_output: Tensor, gate_up: Tensor, activation: str) -> Tensor:
        if activation == "silu":
            return swiglu_fused_gate_up_backward(gate_up, grad_output, in_place=True)
        return geglu_backward(grad_output, gate_up)

    def lora_a_forward(self, x: Tensor, lora_a: Tensor, dropout: DropoutMask | None, scaling: float) -> Tensor:
        # Without dropout this is a plain matmul, which is left to cuBLAS.
        if dropout is None or len(lora_a) > lora.MAX_STACKED_RANK:
            return super().lora_a_forward(x, lora_a, dropout, scaling)
        return lora.lora_a_forward(x, lora_a, dropout, scaling)

    def lora_a_backward(
        self,
        grad_output: Tensor,
        x: Tensor,
        lora_a: Tensor,
        dropout: DropoutMask | None,
        scaling: float,
        grad_lora_a: Tensor | None,
    ) -> Tensor:
        if dropout is None or len(lora_a) > lora.MAX_STACKED_RANK:
            return super().lora_a_backward(grad_output, x, lora_a, dropout, scaling, grad_lora_a)
        return lora.lora_a_backward(grad_output, x, lora_a, dropout, scaling, grad_lora_a)
