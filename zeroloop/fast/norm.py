"""RMSNorm as a fused block."""

from typing import TYPE_CHECKING, Protocol

from torch import Tensor

from zeroloop.fast.blocks import Context
from zeroloop.fast.flat_parameters import StackedWeight

if TYPE_CHECKING:
    from transformers.models.llama.modeling_llama import LlamaRMSNorm


class NormBackwardFn(Protocol):
    """A norm's backward function can also add the residual connection's gradient, which saves a pass over memory."""

    def __call__(self, grad_output: Tensor, grad_residual: Tensor | None = None) -> Tensor: ...


class RMSNorm:
    def __init__(self, module: "LlamaRMSNorm", offset: float) -> None:
        """The normalised input is multiplied by `offset + weight`."""
        self.weight = StackedWeight([module.weight])
        self.offset = offset
        self.eps = module.eps if hasattr(module, "eps") else module.variance_epsilon

    def weights(self) -> list[StackedWeight]:
        return [self.weight]

    def forward(self, x: Tensor, context: Context) -> tuple[Tensor, NormBackwardFn]:
        """x is [T, hidden], or [T, heads, head_dim] for the norms of queries and keys."""
        x = x.contiguous()
        weight = self.weight.data
        output, rstd = context.ops.rms_norm(x, weight, self.eps, self.offset)

        def backward_fn(grad_output: Tensor, grad_residual: Tensor | None = None) -> Tensor:
            grad_weight = self.weight.grad_buffer(context.flat_grads)
            return context.ops.rms_norm_backward(
                grad_output.contiguous(), x, weight, rstd, self.offset, grad_weight, grad_residual
            )

        return output, backward_fn


class NoNorm:
    """The identity, in place of a norm that this architecture does not have."""

    def weights(self) -> list[StackedWeight]:
        return []

    def forward(self, x: Tensor, context: Context) -> tuple[Tensor, NormBackwardFn]:
        return x, self.backward

    @staticmethod
    def backward(grad_output: Tensor, grad_residual: Tensor | None = None) -> Tensor:
        return grad_output if grad_residual is None else grad_output + grad_residual


Norm = RMSNorm | NoNorm


def fuse_norm(module: "LlamaRMSNorm | None", offset: float) -> Norm:
    return NoNorm() if module is None else RMSNorm(module, offset)
