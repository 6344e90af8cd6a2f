"""The second half of a fused layer: x + post_norm(mlp(pre_norm(x)))."""

from typing import TYPE_CHECKING

import torch
from torch import Tensor

from zeroloop.fast.blocks import BackwardFn, Context, InputFn
from zeroloop.fast.flat_parameters import GroupIndices, StackedWeight
from zeroloop.fast.linear import FusedLinear, fuse_linears
from zeroloop.fast.norm import Norm, RMSNorm
from zeroloop.fast.operations import GluAdapters
from zeroloop.memory.estimate import GATE_RANK

if TYPE_CHECKING:
    from transformers.models.llama.modeling_llama import LlamaMLP


class GatedMlp:
    """down_proj(activation(gate_proj(x)) * up_proj(x)), from [T, hidden] to [T, hidden]."""

    def __init__(
        self, module: "LlamaMLP", activation: str, group_indices: GroupIndices, generator: torch.Generator
    ) -> None:
        self.activation = activation
        self.gate_up_proj = fuse_linears([module.gate_proj, module.up_proj], group_indices, generator)
        self.down_proj = FusedLinear([module.down_proj], generator)
        self.fuses_adapters = self.can_fuse_adapters(module)

    def can_fuse_adapters(self, module: "LlamaMLP") -> bool:
        """Whether the base weights are frozen, and all three layers have adapters of the same small rank."""
        if any(parameter.requires_grad for name, parameter in module.named_parameters() if "lora_" not in name):
            return False
        if not (isinstance(self.gate_up_proj, FusedLinear) and self.gate_up_proj.lora and self.down_proj.lora):
            return False
        return self.gate_up_proj.lora.rank == self.down_proj.lora.rank <= GATE_RANK

    def weights(self) -> list[StackedWeight]:
        return self.gate_up_proj.weights() + self.down_proj.weights()

    def forward(
        self, x: Tensor, context: Context, recompute_input: InputFn, needs_output: bool
    ) -> tuple[Tensor, BackwardFn]:
        """The arguments are those of `FusedLinear.forward`."""
        if self.fuses_adapters and context.lora_enabled:
            return self.forward_with_fused_adapters(x, context, recompute_input, needs_output)

        gate_up, gate_up_proj_backward = self.gate_up_proj.forward(x, context, recompute_input)  # [T, 2 * intermediate]

        def compute_glu() -> Tensor:
            return context.ops.glu(gate_up, self.activation)  # [T, intermediate]

        output, down_proj_backward = self.down_proj.forward(compute_glu(), context, compute_glu, needs_output)

        def backward_fn(grad_output: Tensor) -> Tensor:
            grad = down_proj_backward(grad_output)
            grad = context.ops.glu_backward(grad, gate_up, self.activation)
            return gate_up_proj_backward(grad)

        return output, backward_fn

    def forward_with_fused_adapters(
        self, x: Tensor, context: Context, recompute_input: InputFn, needs_output: bool
    ) -> tuple[Tensor, BackwardFn]:
        """The same result, with the LoRA matmuls that touch the intermediate tensors done inside the activation.

        Those tensors are the layer's widest, so each pass over them is expensive. The backward pass recomputes the
        activation's output, which is therefore not saved.
        """
        gate_up_proj = self.gate_up_proj
        down_proj = self.down_proj
        assert isinstance(gate_up_proj, FusedLinear) and gate_up_proj.lora and down_proj.lora
        gate_up_lora = gate_up_proj.lora
        down_lora = down_proj.lora

        get_input = context.save_or_recompute(x, recompute_input)
        down_dropout, down_scaling = down_lora.dropout_and_scaling(context)
        adapters = GluAdapters(
            gate_up_lora_hidden=gate_up_lora.a_forward(x, context),
            gate_up_lora_b=gate_up_lora.lora_b.data,
            down_lora_a=down_lora.lora_a.data,
            down_dropout=down_dropout,
            down_scaling=down_scaling,
        )
        gate_up = gate_up_proj.base_output(x)  # [T, 2 * intermediate]
        glu_out, down_lora_hidden = context.ops.lora_glu(gate_up, self.activation, adapters)
        down_lora_b = down_lora.block_diagonal_b()
        output = down_proj.output_with_lora(glu_out, down_lora_hidden, down_lora_b) if needs_output else x.new_empty(0)

        def backward_fn(grad_output: Tensor) -> Tensor:
            dtype = grad_output.dtype
            grad_down_lora_hidden = down_lora.b_backward(grad_output, down_lora_hidden, down_lora_b, context)
            grad_glu_out = grad_output @ down_proj.dense_weight(dtype)
            grad_gate_up = context.ops.lora_glu_backward(
                grad_glu_out,
                grad_down_lora_hidden,
                gate_up,
                self.activation,
                adapters,
                gate_up_lora.lora_b.grad_buffer(context.flat_grads),
                down_lora.lora_a.grad_buffer(context.flat_grads),
            )
            del grad_glu_out

            grad = grad_gate_up @ gate_up_lora.block_diagonal_b()  # [T, 2 * r]
            grad = gate_up_lora.a_backward(grad, get_input(), context)  # [T, hidden]
            return grad.addmm_(grad_gate_up, gate_up_proj.dense_weight(dtype))

        return output, backward_fn


class MlpBlock:
    """The MLP with its norms and its residual connection."""

    def __init__(self, mlp: GatedMlp, pre_norm: Norm, post_norm: Norm) -> None:
        self.pre_norm = pre_norm
        self.mlp = mlp
        self.post_norm = post_norm

    def weights(self) -> list[StackedWeight]:
        return self.pre_norm.weights() + self.mlp.weights() + self.post_norm.weights()

    def forward(
        self, x: Tensor, context: Context, needs_output: bool = True, out: Tensor | None = None
    ) -> tuple[Tensor, BackwardFn]:
        """From [T, hidden] to [T, hidden]. The result is written to `out` if that is given, and it may be x itself.

        With needs_output=False, only the backward function is valid.
        """

        def recompute_normed() -> Tensor:
            return self.pre_norm.forward(x, context)[0]

        needs_mlp_output = needs_output or isinstance(self.post_norm, RMSNorm)  # a norm's backward pass reads its input
        normed, pre_norm_backward = self.pre_norm.forward(x, context)
        output, mlp_backward = self.mlp.forward(normed, context, recompute_normed, needs_mlp_output)
        output, post_norm_backward = self.post_norm.forward(output, context)
        if needs_output:
            output = torch.add(output, x, out=output if out is None else out)

        def backward_fn(grad_output: Tensor) -> Tensor:
            grad = post_norm_backward(grad_output)
            grad = mlp_backward(grad)
            return pre_norm_backward(grad, grad_residual=grad_output)

        return output, backward_fn

    def recompute_and_backward(self, x: Tensor, grad_output: Tensor, context: Context) -> Tensor:
        """Returns x's gradient. The activations exist only during this call."""
        backward_fn = self.forward(x, context, needs_output=False)[1]
        return backward_fn(grad_output)
