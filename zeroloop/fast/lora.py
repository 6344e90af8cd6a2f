"""The LoRA adapters of linear layers that read the same input, stacked so that they share their two matmuls.

lora_hidden = scaling * dropout(x) @ lora_a.T     [T, adapters * r]
output      = lora_hidden @ block_diag(lora_b).T  [T, the layers' summed out_features]
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from peft.tuners.lora import LoraLayer
from torch import Tensor, nn

from zeroloop.ds_internals.parameters import full_shape
from zeroloop.fast.blocks import Context
from zeroloop.fast.dropout import DropoutMask, random_keys
from zeroloop.fast.flat_parameters import StackedWeight


class Adapter(NamedTuple):
    lora_a: nn.Parameter  # [r, in_features]
    lora_b: nn.Parameter  # [out_features, r]
    scaling: float
    dropout_p: float

    @property
    def rank(self) -> int:
        return full_shape(self.lora_a)[0]


def active_adapter(module: LoraLayer) -> Adapter:
    (name,) = module.active_adapters
    dropout_p = getattr(module.lora_dropout[name], "p", 0.0)  # without dropout, PEFT puts an nn.Identity there
    return Adapter(module.lora_A[name].weight, module.lora_B[name].weight, module.scaling[name], dropout_p)


class StackedLora:
    """Adapters with the same rank, scaling and dropout. The caller does the B matmul, to fuse it with the base's."""

    def __init__(self, adapters: Sequence[Adapter], generator: torch.Generator) -> None:
        first = adapters[0]
        self.rank = first.rank
        self.scaling = first.scaling
        self.dropout_p = first.dropout_p
        self.out_features = [full_shape(adapter.lora_b)[0] for adapter in adapters]
        self.lora_a = StackedWeight([adapter.lora_a for adapter in adapters])  # [adapters * r, in_features]
        self.lora_b = StackedWeight([adapter.lora_b for adapter in adapters])  # [summed out_features, r]

        device = first.lora_a.device
        in_features = self.lora_a.shape[1]
        self.feature_keys = random_keys((len(adapters), in_features), generator.device, generator).to(device)
        # 1 where a row of lora_b belongs to an adapter: [summed out_features, adapters, 1].
        adapter_of_row = torch.arange(len(adapters)).repeat_interleave(torch.tensor(self.out_features))
        self.block_mask = F.one_hot(adapter_of_row).unsqueeze(-1).to(device, first.lora_a.dtype)

    def dropout_and_scaling(self, context: Context) -> tuple[DropoutMask | None, float]:
        """The mask, and LoRA's scaling times the 1 / (1 - p) that makes up for the dropped elements."""
        if not self.dropout_p or context.token_keys is None:
            return None, self.scaling
        dropout = DropoutMask(context.token_keys, self.feature_keys, self.dropout_p)
        return dropout, self.scaling / (1 - self.dropout_p)

    def a_forward(self, x: Tensor, context: Context) -> Tensor:
        """Returns lora_hidden."""
        dropout, scaling = self.dropout_and_scaling(context)
        return context.ops.lora_a_forward(x, self.lora_a.data, dropout, scaling)

    def a_backward(self, grad_lora_hidden: Tensor, x: Tensor, context: Context) -> Tensor:
        """Accumulates lora_a's gradient, and returns the adapters' share of x's gradient."""
        dropout, scaling = self.dropout_and_scaling(context)
        grad_lora_a = self.lora_a.grad_buffer(context.flat_grads)
        return context.ops.lora_a_backward(grad_lora_hidden, x, self.lora_a.data, dropout, scaling, grad_lora_a)

    def block_diagonal_b(self) -> Tensor:
        """The B matrices along the diagonal of one matrix: [summed out_features, adapters * r]."""
        if len(self.out_features) == 1:
            return self.lora_b.data
        return (self.lora_b.data.unsqueeze(1) * self.block_mask).flatten(1)

    def b_backward(self, grad_output: Tensor, lora_hidden: Tensor, lora_b: Tensor, context: Context) -> Tensor:
        """Accumulates the B matrices' gradients, and returns lora_hidden's. `lora_b` is the block-diagonal matrix."""
        grad_lora_b = self.lora_b.grad_buffer(context.flat_grads)
        if grad_lora_b is not None:
            grad_bs = grad_lora_b.split(self.out_features)
            grad_outputs = grad_output.split(self.out_features, 1)
            hiddens = lora_hidden.chunk(len(self.out_features), 1)
            for grad_b, grad_adapter_output, hidden in zip(grad_bs, grad_outputs, hiddens, strict=True):
                grad_b.addmm_(grad_adapter_output.T, hidden)
        return grad_output @ lora_b
