"""Linear layers as fused blocks. Those that read the same input, such as q_proj, k_proj and v_proj, share a matmul."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

import torch
import torch.nn.functional as F
from peft.tuners.lora import LoraLayer
from torch import Tensor, nn

from zeroloop.fast.blocks import BackwardFn, Context, InputFn
from zeroloop.fast.flat_parameters import GroupIndices, StackedWeight
from zeroloop.fast.lora import StackedLora, active_adapter

if TYPE_CHECKING:
    from bitsandbytes.nn import Params4bit


def base_layer(module: nn.Linear | LoraLayer) -> nn.Linear:
    return module.get_base_layer() if isinstance(module, LoraLayer) else module


class FusedLinear:
    """One or more linear layers of the same kind, with their outputs concatenated.

    output = x @ weight.T + bias + scaling * dropout(x) @ lora_a.T @ lora_b.T
    """

    def __init__(self, modules: Sequence[nn.Linear | LoraLayer], generator: torch.Generator) -> None:
        """`generator` draws the keys of the adapters' dropout."""
        bases = [base_layer(module) for module in modules]
        self.quantized_weights: list[Params4bit] = []
        self.packed_weights: list[StackedWeight] = []  # their bytes, which ZeRO-3 shards and gathers like any weight
        self.weight: StackedWeight | None = None  # [summed out_features, in_features]
        if hasattr(bases[0].weight, "quant_state"):
            self.quantized_weights = [base.weight for base in bases]
            self.packed_weights = [StackedWeight([base.weight]) for base in bases]
        else:
            self.weight = StackedWeight([base.weight for base in bases], grad_is_overwritten=True)
        self.bias = None if bases[0].bias is None else StackedWeight([base.bias for base in bases])
        adapters = [active_adapter(module) for module in modules if isinstance(module, LoraLayer)]
        self.lora = StackedLora(adapters, generator) if adapters else None

    def weights(self) -> list[StackedWeight]:
        weights = [weight for weight in (self.weight, self.bias, *self.packed_weights) if weight]
        if self.lora:
            weights += [self.lora.lora_a, self.lora.lora_b]
        return weights

    def forward(
        self, x: Tensor, context: Context, recompute_input: InputFn | None = None, needs_output: bool = True
    ) -> tuple[Tensor, BackwardFn]:
        """From [T, in_features] to [T, summed out_features].

        With `recompute_input`, selective recomputation need not save x. A caller that wants only the backward function
        passes needs_output=False, which skips the large matmul and returns an empty tensor.
        """
        get_input = context.save_or_recompute(x, recompute_input)
        lora = self.lora if context.lora_enabled else None
        if lora:
            lora_hidden = lora.a_forward(x, context)
            lora_b = lora.block_diagonal_b()

        if not needs_output:
            output = x.new_empty(0)
        elif lora:
            output = self.output_with_lora(x, lora_hidden, lora_b)
        else:
            output = self.base_output(x)

        def backward_fn(grad_output: Tensor) -> Tensor:
            self.accumulate_base_grads(grad_output, get_input, context)
            if not lora:
                return grad_output @ self.dense_weight(grad_output.dtype)
            grad = lora.b_backward(grad_output, lora_hidden, lora_b, context)
            grad = lora.a_backward(grad, get_input(), context)
            return grad.addmm_(grad_output, self.dense_weight(grad_output.dtype))

        return output, backward_fn

    def base_output(self, x: Tensor) -> Tensor:
        bias = self.bias.data if self.bias else None
        return F.linear(x, self.dense_weight(x.dtype), bias)

    def output_with_lora(self, x: Tensor, lora_hidden: Tensor, lora_b: Tensor) -> Tensor:
        bias = self.bias.data if self.bias else None
        # The small matmul writes the output and the large one adds to it. The large one is compute-bound, so the
        # addition costs it nothing.
        output = F.linear(lora_hidden, lora_b, bias)
        return output.addmm_(x, self.dense_weight(x.dtype).T)

    def accumulate_base_grads(self, grad_output: Tensor, get_input: InputFn, context: Context) -> None:
        grad_weight = self.weight.grad_buffer(context.flat_grads) if self.weight else None
        if grad_weight is not None:
            overwrites = context.is_first_tile and not context.adds_to_grads
            grad_weight.addmm_(grad_output.T, get_input(), beta=0 if overwrites else 1)
        grad_bias = self.bias.grad_buffer(context.flat_grads) if self.bias else None
        if grad_bias is not None:
            grad_bias += grad_output.sum(0)

    def dense_weight(self, dtype: torch.dtype) -> Tensor:
        """The stacked base weights. 4-bit ones are dequantized to `dtype` at each use, and that copy is never saved."""
        if self.weight:
            return self.weight.data
        from bitsandbytes.functional import dequantize_4bit

        pairs = zip(self.packed_weights, self.quantized_weights, strict=True)
        weights = [dequantize_4bit(packed.data, weight.quant_state).to(dtype) for packed, weight in pairs]
        return torch.cat(weights) if len(weights) > 1 else weights[0]


class SeparateLinears:
    """Linear layers that read the same input but cannot share a matmul, as when only some of them have adapters."""

    def __init__(self, modules: Sequence[nn.Linear | LoraLayer], generator: torch.Generator) -> None:
        self.linears = [FusedLinear([module], generator) for module in modules]

    def weights(self) -> list[StackedWeight]:
        return [weight for linear in self.linears for weight in linear.weights()]

    def forward(self, x: Tensor, context: Context, recompute_input: InputFn | None = None) -> tuple[Tensor, BackwardFn]:
        results = [linear.forward(x, context, recompute_input) for linear in self.linears]
        outputs, backward_fns = zip(*results, strict=True)
        out_features = [output.shape[1] for output in outputs]

        def backward_fn(grad_output: Tensor) -> Tensor:
            per_linear = zip(backward_fns, grad_output.split(out_features, 1), strict=True)
            grad_inputs = torch.stack([linear_backward(grad) for linear_backward, grad in per_linear])
            return grad_inputs.sum(0)

        return torch.cat(outputs, 1), backward_fn


def fuse_linears(
    modules: Sequence[nn.Linear | LoraLayer], group_indices: GroupIndices, generator: torch.Generator
) -> FusedLinear | SeparateLinears:
    """One block for linear layers that read the same input."""
    signatures = {stacking_signature(module, group_indices) for module in modules}
    if len(signatures) == 1:
        return FusedLinear(modules, generator)
    return SeparateLinears(modules, generator)


def stacking_signature(module: nn.Linear | LoraLayer, group_indices: GroupIndices) -> tuple[object, ...]:
    """What layers must have in common to be stacked. A stacked weight can be in only one optimizer group."""
    base = base_layer(module)
    signature = (type(base), group_indices.get(base.weight), base.bias is None, group_indices.get(base.bias))
    if not isinstance(module, LoraLayer):
        return signature
    adapter = active_adapter(module)
    lora_groups = (group_indices.get(adapter.lora_a), group_indices.get(adapter.lora_b))
    return signature, lora_groups, adapter.rank, adapter.scaling, adapter.dropout_p
