"""Causal attention over sequences that lie end to end, none of which may see another."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import sdpa_mask

IMPLEMENTATION = "zeroloop"
LONG = 4096  # from here on SDPA's own choice of kernel, cuDNN's on Hopper, beats the variable-length one
LONG_ROUNDING = 256  # cuDNN builds a plan for each new length, so lengths are rounded up


@dataclass
class Packing:
    """Where the sequences lie."""

    cu_seqlens: Tensor
    max_seqlen: int
    lengths: list[int] | None  # unknown inside a CUDA graph
    unsupported: set[str] = field(default_factory=set)  # what the model asked of attention and did not get


def has_varlen(device: torch.device, dtype: torch.dtype, head_size: int) -> bool:
    """Whether torch's own FlashAttention kernel applies."""
    return (
        device.type == "cuda"
        and dtype != torch.float32
        and head_size % 8 == 0
        and torch.backends.cuda.is_flash_attention_available()
        # Heads above 192 need more shared memory than the smaller chips have.
        and torch.cuda.get_device_capability(device) >= (8, 0)
        and head_size <= (256 if torch.cuda.get_device_capability(device) in ((8, 0), (9, 0), (10, 0)) else 192)
    )


def attend(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    packing: Packing,
    window: int | None,
    scale: float,
    dropout: float = 0.0,
    kernel: Callable[..., Tensor] | None = None,
) -> Tensor:
    """All three are [tokens, heads, size]. A token sees `window` tokens, itself included.

    A `kernel` takes the place of torch's variable-length one.
    """
    size, lengths = query.shape[-1], packing.lengths
    window = window if window and window < packing.max_seqlen else None
    varlen = has_varlen(query.device, query.dtype, size) and value.shape[-1] == size
    few_and_long = lengths is not None and len(query) >= LONG * len(lengths) and not window and size <= 128
    if lengths is None or (varlen and not few_and_long):
        if kernel:
            return kernel(query, key, value, packing.cu_seqlens, window, scale)
        # The operator behind torch.nn.attention.varlen, whose wrapper lacks windows in torch 2.10,
        # grouped heads before 2.13, and dropout.
        edges, longest = packing.cu_seqlens, packing.max_seqlen
        return torch.ops.aten._flash_attention_forward(
            *(query, key, value, edges, edges, longest, longest, dropout, True, False),
            scale=scale,
            window_size_left=window - 1 if window else -1,
            window_size_right=0,
        )[0]
    pieces = zip(query.split(lengths), key.split(lengths), value.split(lengths), strict=True)
    mixed = [attend_alone(*piece, window, scale, dropout, varlen) for piece in pieces]
    return mixed[0] if len(mixed) == 1 else torch.cat(mixed)


def attend_alone(
    query: Tensor, key: Tensor, value: Tensor, window: int | None, scale: float, dropout: float, rounded: bool
) -> Tensor:
    length, mask = len(query), None
    if rounded and length % LONG_ROUNDING:  # no earlier token can see padding at the end
        query, key, value = (F.pad(each, (0, 0, 0, 0, 0, -length % LONG_ROUNDING)) for each in (query, key, value))
    if window and window < length:
        mask = torch.ones(length, length, dtype=torch.bool, device=query.device).tril_().triu_(1 - window)
    if query.is_cuda and not rounded:  # the one fused kernel left takes no grouped heads
        key, value = (each.repeat_interleave(query.shape[1] // each.shape[1], dim=1) for each in (key, value))
    query, key, value = (each.unsqueeze(0).transpose(1, 2) for each in (query, key, value))
    mixed = F.scaled_dot_product_attention(
        query, key, value, mask, dropout, is_causal=mask is None, scale=scale, enable_gqa=key.shape[1] < query.shape[1]
    )
    return mixed.transpose(1, 2).squeeze(0)[:length]


# Transformers' layers reach `attend` through the two functions below. The model asks for a mask of each kind, and
# hands each layer the right one. Ours is a description instead of a tensor, so a sliding window is honoured
# wherever the model's own forward has one. Outside `packed`, as in `generate`, both are plain SDPA.

_packing: ContextVar[Packing | None] = ContextVar("packing", default=None)


@dataclass
class PackedMask:
    packing: Packing
    window: int | None


@contextmanager
def packed(packing: Packing) -> Iterator[None]:
    token = _packing.set(packing)
    try:
        yield
    finally:
        _packing.reset(token)


def make_mask(*arguments: Any, **options: Any) -> PackedMask | Tensor | None:
    packing = _packing.get()
    return PackedMask(packing, options.get("local_size")) if packing else sdpa_mask(*arguments, **options)


def attention_forward(
    module: nn.Module, query: Tensor, key: Tensor, value: Tensor, attention_mask: Any, **options: Any
) -> tuple[Tensor, None]:
    if not isinstance(attention_mask, PackedMask):
        return sdpa_attention_forward(module, query, key, value, attention_mask, **options)
    packing = attention_mask.packing
    # Noted and not raised: an exception in the middle of a forward pass would leave ZeRO-3's hooks astray.
    packing.unsupported |= {name for name in ("softcap", "s_aux", "position_bias") if options.get(name) is not None}
    query, key, value = (each.squeeze(0).transpose(0, 1) for each in (query, key, value))
    scale = options.get("scaling") or query.shape[-1] ** -0.5
    mixed = attend(query, key, value, packing, attention_mask.window, scale, options.get("dropout", 0.0))
    return mixed.unsqueeze(0), None


def use_packed_attention(text_config: Any) -> None:
    AttentionInterface.register(IMPLEMENTATION, attention_forward)
    AttentionMaskInterface.register(IMPLEMENTATION, make_mask)
    text_config._attn_implementation = IMPLEMENTATION
