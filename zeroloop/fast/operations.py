"""The elementwise work of a layer and of the head, in plain torch. kernels.py has the same for a GPU."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "silu": F.silu,
    "gelu_pytorch_tanh": partial(F.gelu, approximate="tanh"),
}


class Mask(NamedTuple):
    """The dropout masks of several adapters, which are never stored.

    An adapter keeps x[t, k] where the int32 product of two odd random keys, rows[t] * columns[adapter, k], is large
    enough. That costs one instruction an element, and comes out the same when it is computed again.
    """

    rows: Tensor
    columns: Tensor
    dropout: float

    @property
    def threshold(self) -> int:
        return round(self.dropout * 2**32) - 2**31

    def kept(self) -> Iterator[Tensor]:
        return (self.rows[:, None] * keys >= self.threshold for keys in self.columns)


class Around(NamedTuple):
    """The halves of an MLP's three adapters that touch its middle."""

    lows: Tensor  # [tokens, 2 * rank], the first halves' outputs for the gate and for `up`
    ups: Tensor  # [2 * width, rank], their B matrices
    down: Tensor  # [rank, width], the A matrix of the adapter that follows
    mask: Mask | None  # and its dropout
    scale: float  # and scale


class Operations:
    """A method that takes a gradient may overwrite it, unless it says otherwise."""

    def norm(self, x: Tensor, weight: Tensor, eps: float, offset: float) -> tuple[Tensor, Tensor]:
        """RMS norm by `offset + weight`. Also returns each row's scale."""
        scale = x.float().square().mean(-1, keepdim=True).add_(eps).rsqrt_()
        return (x * scale * (offset + weight.float())).to(x.dtype), scale

    def norm_backward(
        self,
        dy: Tensor,
        x: Tensor,
        weight: Tensor,
        scale: Tensor,
        offset: float,
        total: Tensor | None,
        skip: Tensor | None,
    ) -> Tensor:
        """The gradient of x plus any `skip`. That of the weight is added to `total`. Keeps dy and `skip` intact."""
        unit, weighted = x * scale, dy * (offset + weight.float())
        dx = scale * (weighted - unit * (weighted * unit).mean(-1, keepdim=True))
        if total is not None:
            total += (dy * unit).flatten(0, -2).sum(0)
        return (dx if skip is None else dx.add_(skip)).to(x.dtype)

    def rotate(self, query: Tensor, key: Tensor, cos: Tensor, sin: Tensor, back: bool) -> tuple[Tensor, Tensor]:
        """Rotary positions on [tokens, heads, size], perhaps in place. A rotation's gradient is the rotation back."""

        def turn(x: Tensor) -> Tensor:
            first, second = x.chunk(2, -1)
            return x * cos[:, None] + torch.cat((second, -first) if back else (-second, first), -1) * sin[:, None]

        return turn(query), turn(key)

    def attention_kernel(self, query: Tensor) -> Callable[..., Tensor] | None:
        """One that beats torch's on sequences end to end, if there is any for these heads."""
        return None

    def gate(self, both: Tensor, activation: str) -> Tensor:
        """activation(gate) * up, from the two side by side."""
        gate, up = both.chunk(2, -1)
        return ACTIVATIONS[activation](gate) * up

    def gate_backward(self, dy: Tensor, both: Tensor, activation: str) -> Tensor:
        """May overwrite `both`."""
        with torch.enable_grad():
            both = both.detach().requires_grad_()
            return torch.autograd.grad(Operations.gate(self, both, activation), both, dy)[0]

    def down(self, x: Tensor, down: Tensor, mask: Mask | None, scale: float) -> Tensor:
        """scale * mask(x) @ down.T for several adapters, stacked in `down`, each with a mask of its own."""
        if not mask:
            return x.new_empty(len(x), len(down)).addmm_(x, down.T, beta=0, alpha=scale)
        parts = zip(mask.kept(), down.chunk(len(mask.columns)), strict=True)
        return scale * torch.cat([(x * kept) @ own.T for kept, own in parts], 1)

    def down_backward(
        self, dy: Tensor, x: Tensor, down: Tensor, mask: Mask | None, scale: float, total: Tensor | None
    ) -> Tensor:
        """The gradient of x. That of `down` is added to `total`. Leaves dy as it is."""
        if not mask:
            if total is not None:
                total.addmm_(dy.T, x, alpha=scale)
            return torch.empty_like(x).addmm_(dy, down, beta=0, alpha=scale)
        dx, rank = torch.zeros_like(x), len(down) // len(mask.columns)
        for number, kept in enumerate(mask.kept()):
            own = slice(number * rank, (number + 1) * rank)
            dx += scale * (dy[:, own] @ down[own]) * kept
            if total is not None:
                total[own].addmm_(dy[:, own].T, x * kept, alpha=scale)
        return dx

    def adapted_gate(self, both: Tensor, activation: str, around: Around) -> tuple[Tensor, Tensor]:
        """`gate` once the adapters are added to `both`, and `down` of that. Hand `both` on to the way back."""
        for half, low, up in zip(both.chunk(2, 1), around.lows.chunk(2, 1), around.ups.chunk(2), strict=True):
            half.addmm_(low, up.T)
        y = self.gate(both, activation)
        return y, self.down(y, around.down, around.mask, around.scale)

    def adapted_gate_backward(
        self, dy: Tensor, d_low: Tensor, both: Tensor, activation: str, around: Around, totals: Sequence[Tensor | None]
    ) -> Tensor:
        """The gradient of `both`, which it may overwrite. Those of `ups` and `down` are added to `totals`."""
        d_ups, d_down = totals
        dy += self.down_backward(d_low, self.gate(both, activation), around.down, around.mask, around.scale, d_down)
        d_both = self.gate_backward(dy, both, activation)
        if d_ups is not None:
            for total, half, low in zip(d_ups.chunk(2), d_both.chunk(2, 1), around.lows.chunk(2, 1), strict=True):
                total.addmm_(half.T, low)
        return d_both
