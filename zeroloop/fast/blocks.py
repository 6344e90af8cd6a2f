"""The pieces of a fused layer that hold weights: norms, and linear layers with their adapters.

Each is called with its input, and returns its output and a function that takes the output's gradient back to the
input's, adding the weights' gradients on the way.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch
import torch.nn.functional as F
from peft.tuners.lora import LoraLayer
from torch import Tensor

from zeroloop.fast.flat_parameters import Gradients, Joined
from zeroloop.fast.operations import Mask, Operations
from zeroloop.model.attention import Packing

Back = Callable[[Tensor], Tensor]


@dataclass
class Pass:
    """What the layers share during one micro-batch."""

    operations: Operations
    packing: Packing
    rotary: dict[str, tuple[Tensor, Tensor]]  # cos and sin, for each type of layer
    row_keys: Tensor | None  # decide the adapters' dropout; None turns it off
    adapters: bool
    selective_recompute: bool
    gradients: Gradients = field(default_factory=dict)
    first: bool = True  # to reach the matrices' gradients, which it overwrites where a later tile adds

    def tile(self, tokens: slice) -> "Pass":
        row_keys = None if self.row_keys is None else self.row_keys[tokens]
        return replace(self, row_keys=row_keys, selective_recompute=False, first=not tokens.start)

    def recall(self, x: Tensor, again: Callable[[], Tensor] | None) -> Callable[[], Tensor]:
        """Gives x on the way back. A lean pass drops it and calls `again`."""
        return again if again and self.selective_recompute else lambda: x


def random_keys(shape: Sequence[int], device: torch.device, generator: torch.Generator | None = None) -> Tensor:
    """Odd, so that products of two are evenly spread."""
    return torch.randint(-(2**31), 2**31, tuple(shape), dtype=torch.int32, device=device, generator=generator) | 1


class Norm:
    def __init__(self, module: Any, offset: float) -> None:
        self.weight, self.offset = Joined([module.weight]), offset
        self.eps = module.eps if hasattr(module, "eps") else module.variance_epsilon

    def pieces(self) -> Iterator[Joined]:
        yield self.weight

    def __call__(self, x: Tensor, now: Pass) -> tuple[Tensor, Callable[..., Tensor]]:
        """The way back also takes the gradient that skips the block, and adds it."""
        x, weight = x.contiguous(), self.weight.value
        y, scale = now.operations.norm(x, weight, self.eps, self.offset)

        def back(dy: Tensor, skip: Tensor | None = None) -> Tensor:
            total = self.weight.gradient(now.gradients)
            return now.operations.norm_backward(dy.contiguous(), x, weight, scale, self.offset, total, skip)

        return y, back


def base_of(module: Any) -> Any:
    return module.get_base_layer() if isinstance(module, LoraLayer) else module


def adapter_of(module: Any) -> tuple[Any, Any, float, float] | None:
    """A LoRA layer's two weights, scale and dropout."""
    if not isinstance(module, LoraLayer):
        return None
    (name,) = module.active_adapters
    dropout = getattr(module.lora_dropout[name], "p", 0.0)
    return module.lora_A[name].weight, module.lora_B[name].weight, module.scaling[name], dropout


class Projection:
    """Linear layers that read the same input and are alike, as one product: x @ W.T + scale * drop(x) @ A.T @ B.T."""

    def __init__(self, modules: Sequence[Any], generator: torch.Generator) -> None:
        bases = [base_of(module) for module in modules]
        self.widths = [base.out_features for base in bases]
        self.packed = [base.weight for base in bases if hasattr(base.weight, "quant_state")]
        self.weight = None if self.packed else Joined([base.weight for base in bases], overwritten=True)
        self.bias = None if bases[0].bias is None else Joined([base.bias for base in bases])
        self.down = self.up = None
        self.rank = 0
        if adapters := [adapter for module in modules if (adapter := adapter_of(module))]:
            downs, ups, (self.scale, *_), (self.dropout, *_) = zip(*adapters, strict=True)
            self.down, self.up, self.rank, device = Joined(downs), Joined(ups), len(downs[0]), downs[0].device
            keys = random_keys((len(modules), bases[0].in_features), generator.device, generator)
            self.column_keys = keys.to(device)
            owner = torch.arange(len(modules)).repeat_interleave(torch.tensor(self.widths))
            self.owners = F.one_hot(owner).unsqueeze(-1).to(device, downs[0].dtype)

    def pieces(self) -> Iterator[Joined]:
        return (piece for piece in (self.weight, self.bias, self.down, self.up) if piece)

    def matrix(self, x: Tensor) -> Tensor:
        if self.weight:
            return self.weight.value
        from bitsandbytes.functional import dequantize_4bit

        parts = [dequantize_4bit(each.data, each.quant_state).to(x.dtype) for each in self.packed]
        return torch.cat(parts) if len(parts) > 1 else parts[0]

    def __call__(
        self, x: Tensor, now: Pass, again: Callable[[], Tensor] | None = None, wanted: bool = True
    ) -> tuple[Tensor, Back]:
        """`again` must give x. If only the way back is `wanted`, the output is empty."""
        recall = now.recall(x, again)
        low = self.lower(x, now) if self.rank and now.adapters else None
        up = None if low is None else self.diagonal()
        y = self.output(x, low, up) if wanted else x.new_empty(0)

        def back(dy: Tensor) -> Tensor:
            if self.weight and (total := self.weight.gradient(now.gradients)) is not None:
                total.addmm_(dy.T, recall(), beta=0 if now.first else 1)
            if self.bias and (total := self.bias.gradient(now.gradients)) is not None:
                total += dy.sum(0)
            if low is None or up is None:
                return dy @ self.matrix(dy)
            return self.lower_back(self.lift_back(dy, low, up, now), recall(), now).addmm_(dy, self.matrix(dy))

        return y, back

    def output(self, x: Tensor, low: Tensor | None = None, up: Tensor | None = None) -> Tensor:
        bias = self.bias.value if self.bias else None
        if low is None or up is None:
            return F.linear(x, self.matrix(x), bias)
        # The thin product writes and the thick one adds, which hides the addition behind its arithmetic.
        return F.linear(low, up, bias).addmm_(x, self.matrix(x).T)

    def diagonal(self) -> Tensor:
        """The adapters' B matrices along the diagonal of one."""
        assert self.up
        return self.up.value if len(self.widths) == 1 else (self.up.value.unsqueeze(1) * self.owners).flatten(1)

    def first_half(self, now: Pass) -> tuple[Tensor, Mask | None, float]:
        """The adapters' A matrices, their dropout, and the scale that makes up for it."""
        assert self.down
        if not self.dropout or now.row_keys is None:
            return self.down.value, None, self.scale
        return self.down.value, Mask(now.row_keys, self.column_keys, self.dropout), self.scale / (1 - self.dropout)

    def lower(self, x: Tensor, now: Pass) -> Tensor:
        """The adapters' low-rank outputs, side by side."""
        return now.operations.down(x, *self.first_half(now))

    def lower_back(self, d_low: Tensor, x: Tensor, now: Pass) -> Tensor:
        assert self.down
        return now.operations.down_backward(d_low, x, *self.first_half(now), self.down.gradient(now.gradients))

    def lift_back(self, dy: Tensor, low: Tensor, up: Tensor, now: Pass) -> Tensor:
        """Back through the B matrices, to the gradient of `low`."""
        assert self.up
        if (totals := self.up.gradient(now.gradients)) is not None:
            parts = totals.split(self.widths), dy.split(self.widths, 1), low.chunk(len(self.widths), 1)
            for total, own_dy, own_low in zip(*parts, strict=True):
                total.addmm_(own_dy.T, own_low)
        return dy @ up


class SideBySide:
    """Linear layers that read the same input but cannot be joined, as when only some have adapters."""

    def __init__(self, modules: Sequence[Any], generator: torch.Generator) -> None:
        self.parts = [Projection([module], generator) for module in modules]

    def pieces(self) -> Iterator[Joined]:
        return (piece for part in self.parts for piece in part.pieces())

    def __call__(self, x: Tensor, now: Pass, again: Callable[[], Tensor] | None = None) -> tuple[Tensor, Back]:
        outputs, backs = zip(*(part(x, now, again) for part in self.parts), strict=True)
        widths = [output.shape[1] for output in outputs]

        def back(dy: Tensor) -> Tensor:
            return torch.stack([each(own) for each, own in zip(backs, dy.split(widths, 1), strict=True)]).sum(0)

        return torch.cat(outputs, 1), back


def project(modules: Sequence[Any], groups: dict[Tensor, int], generator: torch.Generator) -> Projection | SideBySide:
    """`groups` gives each trained parameter's place in the optimizer: only those that share one can be joined."""

    def kind(module: Any) -> tuple[Any, ...]:
        base, adapter = base_of(module), adapter_of(module)
        lora = adapter and (groups.get(adapter[0]), groups.get(adapter[1]), len(adapter[0]), *adapter[2:])
        return type(base), groups.get(base.weight), base.bias is None, groups.get(base.bias), lora

    return (Projection if len(set(map(kind, modules))) == 1 else SideBySide)(modules, generator)
