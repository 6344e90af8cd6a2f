"""Attention with sinks, as in gpt-oss: each head has one more logit in its softmax, which belongs to no value.

In the shapes, T is the number of tokens in the micro-batch.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from zeroloop.model.head import AutogradContext


class FlashAttentionWithSinks(torch.autograd.Function):
    """Torch's varlen FlashAttention on packed sequences, corrected for the sinks.

    A sink only enlarges the softmax's denominator, so it scales the output by sigmoid(lse - sink). Autograd cannot
    differentiate that, since torch's kernel ignores the gradient of its logsumexp. But the backward kernel rebuilds
    the softmax from the logsumexp that it is given, so the corrected output and logsumexp make its gradients exact.
    """

    @staticmethod
    def forward(
        ctx: AutogradContext,
        query: Tensor,  # [T, heads, head_dim]
        key: Tensor,  # [T, kv_heads, head_dim]
        value: Tensor,  # [T, kv_heads, head_dim]
        sinks: Tensor,  # [heads]
        cu_seqlens: Tensor,
        max_seqlen: int,
        window: int | None,
        scale: float,
    ) -> Tensor:
        # For the queries and for the keys; then no dropout, and is_causal.
        ctx.sequences = (cu_seqlens, cu_seqlens, max_seqlen, max_seqlen, 0.0, True)
        ctx.options = {"scale": scale, "window_size_left": window - 1 if window else -1, "window_size_right": 0}
        attn_out, lse, *dropout_state, _ = torch.ops.aten._flash_attention_forward(
            query, key, value, *ctx.sequences, False, **ctx.options
        )
        lse_with_sinks = torch.logaddexp(lse, sinks.float()[:, None])  # [heads, T]
        attn_out.mul_((lse - lse_with_sinks).exp().T[:, :, None])
        ctx.save_for_backward(query, key, value, sinks, attn_out, lse_with_sinks, *dropout_state)
        return attn_out

    @staticmethod
    def backward(ctx: AutogradContext, grad_attn_out: Tensor) -> tuple[Tensor | None, ...]:
        query, key, value, sinks, attn_out, lse, *dropout_state = ctx.saved_tensors
        grad_query, grad_key, grad_value = torch.ops.aten._flash_attention_backward(
            grad_attn_out.contiguous(), query, key, value, attn_out, lse, *ctx.sequences, *dropout_state, **ctx.options
        )
        grad_sinks = None
        if ctx.needs_input_grad[3]:
            delta = (grad_attn_out.float() * attn_out).sum(-1).T  # [heads, T]
            sink_probabilities = (sinks.float()[:, None] - lse).exp()
            grad_sinks = -(sink_probabilities * delta).sum(1).to(sinks.dtype)
        return grad_query, grad_key, grad_value, grad_sinks, None, None, None, None


def attend_one_sequence_with_sinks(
    query: Tensor, key: Tensor, value: Tensor, sinks: Tensor, window: int | None, scale: float, dropout: float
) -> Tensor:
    """The same in plain PyTorch, for one sequence. The inputs and the output are [length, heads, head_dim]."""
    length, heads, _ = query.shape
    key = key.repeat_interleave(heads // key.shape[1], dim=1)
    value = value.repeat_interleave(heads // value.shape[1], dim=1)
    visible = torch.ones(length, length, dtype=torch.bool, device=query.device).tril_()
    if window:
        visible.triu_(1 - window)

    scores = torch.einsum("qhd,khd->hqk", query * scale, key).masked_fill_(~visible, -torch.inf)
    sink_scores = sinks.to(scores.dtype)[:, None, None].expand(heads, length, 1)
    probabilities = torch.cat((scores, sink_scores), -1).softmax(-1)[..., :-1]
    return torch.einsum("hqk,khd->qhd", F.dropout(probabilities, dropout), value)
