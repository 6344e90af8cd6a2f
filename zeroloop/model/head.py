"""From hidden states to the targets' log-probabilities, a chunk at a time, so that the full logits never exist."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

CHUNK_LOGITS = 2**29  # the head holds at most this many logits at a time

ScoreKernel = Callable[[Tensor, Tensor, float, float | None, bool], Tensor]  # does what `score_in_torch` does


def score_in_torch(logits: Tensor, targets: Tensor, scale: float, cap: float | None, slopes: bool) -> Tensor:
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


class Head(nn.Module):
    """A module of its own, because ZeRO-3 gathers a weight for the module whose forward reads it."""

    def __init__(self, linear: Any, text_config: Any) -> None:
        super().__init__()
        self.linear = [linear]  # in a list, so that it is not registered a second time
        self.chunk_logits = CHUNK_LOGITS
        self.kernel: ScoreKernel | None = None  # `fast.fuse_layers` may set one
        # A guess from the config, which probe.py holds against the model's own forward.
        self.cap: float | None = getattr(text_config, "final_logit_softcapping", None)
        self.scale = (getattr(text_config, "logit_scale", None) or 1.0) / getattr(text_config, "logits_scaling", 1.0)

    def forward(self, hidden: Tensor, targets: Tensor) -> Tensor:
        (linear,) = self.linear
        return ChunkedHead.apply(hidden, linear.weight, linear.bias, targets, self, torch.is_grad_enabled())

    def score(
        self, hidden: Tensor, weight: Tensor, bias: Tensor | None, targets: Tensor, slopes: bool
    ) -> tuple[Tensor, Tensor]:
        logits = F.linear(hidden, weight, bias)
        return (self.kernel or score_in_torch)(logits, targets, self.scale, self.cap, slopes), logits


class ChunkedHead(torch.autograd.Function):
    """A token's log-probability depends on its own hidden state alone. So the forward pass, which has the logits at
    hand, also finds that gradient's direction, and the backward pass only scales it, whatever the loss was."""

    @staticmethod
    def forward(
        ctx: Any, hidden: Tensor, weight: Tensor, bias: Tensor | None, targets: Tensor, head: Head, training: bool
    ) -> Tensor:
        # Plain torch makes several fp32 copies of a chunk, where the kernel works in place.
        size = max(1, head.chunk_logits // len(weight) // (1 if head.kernel else 8))
        chunks = [slice(start, start + size) for start in range(0, len(hidden), size)]
        log_probs, directions = hidden.new_empty(len(hidden), dtype=torch.float32), torch.empty_like(hidden)
        for chunk in chunks:
            slopes = None  # freed before the next is made
            log_probs[chunk], slopes = head.score(hidden[chunk], weight, bias, targets[chunk], training)
            if training:
                torch.mm(slopes, weight, out=directions[chunk])
        ctx.save_for_backward(hidden, weight, bias, targets, directions)
        ctx.head, ctx.chunks = head, chunks
        ctx.last_slopes = slopes if chunks and any(ctx.needs_input_grad[1:3]) else None
        return log_probs

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        hidden, weight, bias, targets, directions = ctx.saved_tensors
        upstream, d_weight, d_bias = upstream[:, None], None, None
        if any(ctx.needs_input_grad[1:3]):
            for chunk in reversed(ctx.chunks):
                slopes, ctx.last_slopes = ctx.last_slopes, None
                if slopes is None:
                    _, slopes = ctx.head.score(hidden[chunk], weight, bias, targets[chunk], True)
                scaled = (hidden[chunk] * upstream[chunk]).to(hidden.dtype)
                d_weight = slopes.T @ scaled if d_weight is None else d_weight.addmm_(slopes.T, scaled)
                if bias is not None:
                    part = (upstream[chunk].T.to(slopes.dtype) @ slopes).squeeze(0)
                    d_bias = part if d_bias is None else d_bias + part
        return (directions * upstream).to(hidden.dtype), d_weight, d_bias, None, None, None
