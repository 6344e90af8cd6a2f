"""The elementwise work of a layer and of the head, in plain torch. kernels.py has the same for a GPU."""

from collections.abc import Callable
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "silu": F.silu,
    "gelu_pytorch_tanh": partial(F.gelu, approximate="tanh"),
}


def drop_below(probability: float) -> int:
    """The int32 under which lies this share of all of them."""
    return round(probability * 2**32) - 2**31


class Operations:
    """A method that takes a gradient may overwrite it, unless it says otherwise."""

    def norm(self, x: Tensor, weight: Tensor, eps: float, offset: float) -> tuple[Tensor, Tensor]:
        """RMS norm by `offset + weight`. Also returns each row's scale."""
        scale = x.float().square().mean(-1, keepdim=True).add_(eps).rsqrt_()
        return (x * scale * (offset + weight.float())).to(x.dtype), scale

    def norm_backward(
        self, dy: Tensor, x: Tensor, weight: Tensor, scale: Tensor, offset: float, trained: bool
    ) -> tuple[Tensor, Tensor | None]:
        """The gradients of x and, if trained, of the weight. Leaves dy as it is."""
        unit, weighted = x * scale, dy * (offset + weight.float())
        dx = scale * (weighted - unit * (weighted * unit).mean(-1, keepdim=True))
        return dx.to(x.dtype), (dy * unit).flatten(0, -2).sum(0).to(x.dtype) if trained else None

    def rotate(self, query: Tensor, key: Tensor, cos: Tensor, sin: Tensor, back: bool) -> tuple[Tensor, Tensor]:
        """Rotary positions on [tokens, heads, size]. A rotation's gradient is the rotation back."""

        def turn(x: Tensor) -> Tensor:
            first, second = x.chunk(2, -1)
            return x * cos[:, None] + torch.cat((second, -first) if back else (-second, first), -1) * sin[:, None]

        return turn(query), turn(key)

    def gate(self, both: Tensor, activation: str) -> Tensor:
        """activation(gate) * up, from the two side by side."""
        gate, up = both.chunk(2, -1)
        return ACTIVATIONS[activation](gate) * up

    def gate_backward(self, dy: Tensor, both: Tensor, activation: str) -> Tensor:
        """May overwrite `both`."""
        with torch.enable_grad():
            both = both.detach().requires_grad_()
            return torch.autograd.grad(Operations.gate(self, both, activation), both, dy)[0]

    # An adapter's dropout mask is never stored. It keeps x[t, k] where the int32 product of two odd random keys,
    # rows[t] * columns[adapter, k], is large enough: one instruction an element, and the same when computed again.

    def down(self, x: Tensor, down: Tensor, rows: Tensor, columns: Tensor, dropout: float, scale: float) -> Tensor:
        """scale * mask(x) @ down.T for several adapters, stacked in `down`, each with a mask of its own."""
        parts = zip(columns, down.chunk(len(columns)), strict=True)
        return scale * torch.cat([(x * (rows[:, None] * keys >= drop_below(dropout))) @ a.T for keys, a in parts], 1)

    def down_backward(
        self, dy: Tensor, x: Tensor, down: Tensor, rows: Tensor, columns: Tensor, dropout: float, scale: float
    ) -> tuple[Tensor, Tensor]:
        """The gradients of x and of `down`."""
        dx, d_down, count = torch.zeros_like(x), [], len(columns)
        for keys, a, part in zip(columns, down.chunk(count), (scale * dy).chunk(count, 1), strict=True):
            kept = rows[:, None] * keys >= drop_below(dropout)
            dx += (part @ a) * kept
            d_down.append(part.T @ (x * kept))
        return dx, torch.cat(d_down)

    def score(self, logits: Tensor, targets: Tensor, scale: float, cap: float | None, slopes: bool) -> Tensor:
        """Each target's log-probability. With `slopes`, the logits are overwritten by its derivative."""
        values = logits.float() * scale
        if cap:
            values = cap * torch.tanh(values / cap)
        log_probs = values.log_softmax(-1)
        result = log_probs.gather(1, targets[:, None]).squeeze(1)
        if slopes:
            slope = log_probs.exp_().neg_().scatter_add_(1, targets[:, None], torch.ones_like(result)[:, None])
            logits.copy_(slope.mul_(scale * (1 - (values / cap).square()) if cap else scale))
        return result
