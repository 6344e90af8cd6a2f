"""Causal attention over packed sequences, in which no token attends to a token of another sequence.

The fused layers call `attend` directly. Transformers' own layers reach it through `use_packed_attention`.
In the shapes, T is the number of tokens in the micro-batch, and S the number of sequences.
"""

import math
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface, PreTrainedConfig
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import causal_mask_function, eager_mask, sdpa_mask

from zeroloop.model.attention_sinks import FlashAttentionWithSinks, attend_one_sequence_with_sinks
from zeroloop.model.tiled_attention import MaskFn, TiledAttention, TiledMask

ATTN_IMPLEMENTATION = "zeroloop"  # the name under which Transformers knows this attention

# From this mean sequence length on, one SDPA call for each sequence is faster than the varlen kernel, because SDPA
# can choose cuDNN's kernel on Hopper. That holds for heads up to LONG_MAX_HEAD_DIM.
LONG_SEQUENCE_TOKENS = 4096
LONG_MAX_HEAD_DIM = 128
CUDNN_LENGTH_MULTIPLE = 256  # cuDNN builds a plan for each new length, so sequences are padded to a multiple of this

MAX_FLASH_HEAD_DIM = 256
# On other GPUs, FlashAttention's backward pass lacks the shared memory for some head dimensions above 192.
LARGE_SHARED_MEMORY_GPUS = ((8, 0), (9, 0), (10, 0))  # compute capabilities: A100, H100, B200

# Arguments of Transformers' attention functions that `attend` does not implement.
UNSUPPORTED_ARGUMENTS = ("softcap", "position_bias")

# (query, key, value, cu_seqlens, window, scale) -> attn_out
VarlenKernel = Callable[[Tensor, Tensor, Tensor, Tensor, int | None, float], Tensor]


@dataclass
class Packing:
    """Where each sequence of a packed micro-batch starts and ends."""

    cu_seqlens: Tensor  # [S + 1], int32, on the device
    max_seqlen: int
    lengths: list[int] | None  # [S], on the host. None inside a CUDA graph, which is replayed for other lengths.
    unsupported: set[str] = field(default_factory=set)  # which UNSUPPORTED_ARGUMENTS the model passed, for the probe
    # The probe's sequences are short, so it shortens every sliding window by this many tokens.
    window_reduction: int = 0
    # Given the query, returns a kernel for Transformers' own layers to use, if there is one. The fast paths set it.
    choose_kernel: Callable[[Tensor], VarlenKernel | None] | None = None
    # The model's own layers get the mask that the model describes, and not a causal one. See `Vision.looks_ahead`.
    uses_model_mask: bool = False
    # The results of `chunks`, which every layer asks for, by chunk size.
    chunk_tables: dict[int, Tensor] = field(default_factory=dict, init=False)

    def position_ids(self, num_tokens: int) -> Tensor:
        """Each token's index in its sequence: [T]."""
        return self.chunks(num_tokens, chunk_size=1)[:, 1]

    def chunks(self, num_tokens: int, chunk_size: int) -> Tensor:
        """Cut each sequence into chunks, and return each chunk's sequence and its index there: [chunks, 2].

        Without `lengths`, it has as many chunks as any packing could need. The spare ones lie past the last sequence.
        """
        if chunk_size not in self.chunk_tables:
            num_sequences = len(self.cu_seqlens) - 1
            if self.lengths is None:
                num_chunks = (num_tokens + num_sequences * (chunk_size - 1)) // chunk_size
            else:
                num_chunks = sum(math.ceil(length / chunk_size) for length in self.lengths)
            counts = (self.cu_seqlens.diff() + chunk_size - 1) // chunk_size  # [S]
            starts = counts.cumsum(0) - counts
            chunks = torch.arange(num_chunks, device=starts.device)
            sequences = torch.searchsorted(starts, chunks, right=True) - 1
            self.chunk_tables[chunk_size] = torch.stack((sequences, chunks - starts[sequences]), 1).int()
        return self.chunk_tables[chunk_size]

    def effective_window(self, window: int | None) -> int | None:
        """None if the window masks nothing."""
        if not window:
            return None
        window = max(1, window - self.window_reduction)
        return window if window < self.max_seqlen else None


def has_varlen(device: torch.device, dtype: torch.dtype, head_size: int, dropout: float = 0.0) -> bool:
    """Whether torch's built-in FlashAttention kernel for variable-length (varlen) sequences can be used."""
    if device.type != "cuda" or dtype == torch.float32 or head_size % 8 != 0:
        return False
    if not torch.backends.cuda.is_flash_attention_available():
        return False
    capability = torch.cuda.get_device_capability(device)
    if capability < (8, 0) or head_size > MAX_FLASH_HEAD_DIM:
        return False
    if capability in LARGE_SHARED_MEMORY_GPUS or head_size <= 192:
        return True
    return head_size > 224 and not dropout  # the kernel for these heads has a variant with smaller tiles


def attend(
    query: Tensor,  # [T, heads, head_dim]
    key: Tensor,  # [T, kv_heads, head_dim]
    value: Tensor,  # [T, kv_heads, head_dim]
    packing: Packing,
    window: int | None,
    scale: float,
    dropout: float = 0.0,
    kernel: VarlenKernel | None = None,
) -> Tensor:
    """Causal attention within each sequence. Returns [T, heads, head_dim].

    With a sliding `window`, a token attends to that many tokens, itself included. If `kernel` is given, it replaces
    torch's varlen kernel.
    """
    head_dim = query.shape[-1]
    lengths = packing.lengths
    window = packing.effective_window(window)

    if head_dim > MAX_FLASH_HEAD_DIM and lengths is not None and not dropout:
        return TiledAttention.apply(query, key, value, TiledMask(lengths, packing.cu_seqlens, window), scale)

    can_use_flash = has_varlen(query.device, query.dtype, head_dim, dropout) and value.shape[-1] == head_dim
    sequences_are_long = lengths is not None and len(query) >= LONG_SEQUENCE_TOKENS * len(lengths)
    sdpa_is_faster = sequences_are_long and not window and head_dim <= LONG_MAX_HEAD_DIM
    if lengths is None or (can_use_flash and not sdpa_is_faster):
        if kernel:
            return kernel(query, key, value, packing.cu_seqlens, window, scale)
        return flash_varlen_attention(query, key, value, packing, window, scale, dropout)

    sequences = zip(query.split(lengths), key.split(lengths), value.split(lengths), strict=True)
    attn_outs = [attend_one_sequence(q, k, v, window, scale, dropout, can_use_flash) for q, k, v in sequences]
    return attn_outs[0] if len(attn_outs) == 1 else torch.cat(attn_outs)


def attend_with_sinks(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    sinks: Tensor,  # [heads]
    packing: Packing,
    window: int | None,
    scale: float,
    dropout: float = 0.0,
) -> Tensor:
    """As `attend`, with one more logit in each head's softmax."""
    window = packing.effective_window(window)
    if has_varlen(query.device, query.dtype, query.shape[-1]) and not dropout:
        return FlashAttentionWithSinks.apply(
            query, key, value, sinks, packing.cu_seqlens, packing.max_seqlen, window, scale
        )
    lengths = packing.lengths
    sequences = zip(query.split(lengths), key.split(lengths), value.split(lengths), strict=True)
    return torch.cat([attend_one_sequence_with_sinks(q, k, v, sinks, window, scale, dropout) for q, k, v in sequences])


def flash_varlen_attention(
    query: Tensor, key: Tensor, value: Tensor, packing: Packing, window: int | None, scale: float, dropout: float
) -> Tensor:
    """All sequences in one call of the operator behind torch.nn.attention.varlen.

    That public wrapper has no dropout, no sliding window in torch 2.10, and no grouped-query attention before 2.13.
    """
    outputs = torch.ops.aten._flash_attention_forward(
        query,
        key,
        value,
        packing.cu_seqlens,  # of the queries
        packing.cu_seqlens,  # of the keys
        packing.max_seqlen,  # of the queries
        packing.max_seqlen,  # of the keys
        dropout,
        True,  # is_causal
        False,  # return_debug_mask
        scale=scale,
        window_size_left=window - 1 if window else -1,  # -1 means no limit
        window_size_right=0,
    )
    return outputs[0]  # the others are the logsumexp and the dropout state, for the backward pass


def attend_one_sequence(
    query: Tensor, key: Tensor, value: Tensor, window: int | None, scale: float, dropout: float, can_use_flash: bool
) -> Tensor:
    """SDPA on one sequence. The inputs and the output are [length, heads, head_dim], as in `attend`."""
    length = len(query)
    if can_use_flash and length % CUDNN_LENGTH_MULTIPLE:
        # Attention is causal, so padding at the end cannot affect the real tokens.
        padding = (0, 0, 0, 0, 0, -length % CUDNN_LENGTH_MULTIPLE)
        query = F.pad(query, padding)
        key = F.pad(key, padding)
        value = F.pad(value, padding)

    mask = None
    if window and window < length:
        mask = torch.ones(length, length, dtype=torch.bool, device=query.device)
        mask.tril_().triu_(1 - window)  # a band: each token, and the window - 1 tokens before it

    if query.is_cuda and not can_use_flash:
        # SDPA's only other fused kernel, the memory-efficient one, does not support grouped-query attention.
        key = key.repeat_interleave(query.shape[1] // key.shape[1], dim=1)
        value = value.repeat_interleave(query.shape[1] // value.shape[1], dim=1)

    query = query.unsqueeze(0).transpose(1, 2)  # [1, heads, length, head_dim]
    key = key.unsqueeze(0).transpose(1, 2)
    value = value.unsqueeze(0).transpose(1, 2)
    attn_out = F.scaled_dot_product_attention(
        query,
        key,
        value,
        attn_mask=mask,
        dropout_p=dropout,
        is_causal=mask is None,
        scale=scale,
        enable_gqa=key.shape[1] < query.shape[1],
    )
    return attn_out.transpose(1, 2).squeeze(0)[:length]


# Transformers' layers reach `attend` through the two functions that `use_packed_attention` registers. A model calls
# `make_mask` once for each kind of layer (full or sliding), and passes each layer's mask on to `attention_forward`.
# Our mask is not a tensor but a `PackedMask`, which carries the window. So exactly those layers get a sliding window
# that have one in the model's own forward pass. Outside a `packed` block, as in `generate`, both are plain SDPA,
# or the model's eager attention if it has sinks, which SDPA lacks.

_current_packing: ContextVar[Packing | None] = ContextVar("packing", default=None)


@dataclass
class PackedMask:
    packing: Packing
    window: int | None
    mask_fn: MaskFn | None = None  # if the mask is more than causal with a window

    def __getitem__(self, index: tuple[slice, ...]) -> "PackedMask":
        """Gemma 4 slices its masks down to the positions whose logits are wanted, which in training are all."""
        if any(part not in (slice(None), slice(0, None)) for part in index):
            raise TypeError("it takes a part of the attention mask")
        return self


def use_packed_attention(text_config: PreTrainedConfig) -> None:
    """Switch the language model that has this config to the attention in this file."""
    if text_config._attn_implementation == "eager":
        name, own_attention, own_mask = f"{ATTN_IMPLEMENTATION}_eager", own_eager_attention, eager_mask
    else:
        name, own_attention, own_mask = ATTN_IMPLEMENTATION, sdpa_attention_forward, sdpa_mask
    AttentionInterface.register(name, partial(attention_forward, own_attention))
    AttentionMaskInterface.register(name, partial(make_mask, own_mask))
    text_config._attn_implementation = name


def own_eager_attention(module: nn.Module, *args: Any, **kwargs: Any) -> tuple[Tensor, None]:
    return sys.modules[type(module).__module__].eager_attention_forward(module, *args, **kwargs)


def current_packing() -> Packing | None:
    """None outside a `packed` block."""
    return _current_packing.get()


@contextmanager
def packed(packing: Packing) -> Iterator[None]:
    """In this block, the model's forward pass treats its [1, T] input as these packed sequences."""
    reset_token = _current_packing.set(packing)
    try:
        yield
    finally:
        _current_packing.reset(reset_token)


def make_mask(own_mask: Callable[..., Tensor | None], *args: Any, **kwargs: Any) -> PackedMask | Tensor | None:
    packing = _current_packing.get()
    if packing is None:
        return own_mask(*args, **kwargs)
    mask_function = kwargs["mask_function"]
    if packing.uses_model_mask and mask_function is not causal_mask_function:
        return PackedMask(packing, window=None, mask_fn=partial(mask_function, 0, 0))  # of batch 0 and head 0
    return PackedMask(packing, window=kwargs.get("local_size"))


def attention_forward(
    own_attention: Callable[..., tuple[Tensor, None]],
    module: nn.Module,
    query: Tensor,  # [1, heads, T, head_dim] when packed
    key: Tensor,  # [1, kv_heads, T, head_dim]
    value: Tensor,  # [1, kv_heads, T, head_dim]
    attention_mask: PackedMask | Tensor | None,
    **kwargs: Any,
) -> tuple[Tensor, None]:
    """Returns the output, [1, T, heads, head_dim], and None in place of the attention weights."""
    if not isinstance(attention_mask, PackedMask):
        return own_attention(module, query, key, value, attention_mask, **kwargs)

    packing = attention_mask.packing
    # This records and does not raise: an exception in the middle of a forward pass would leave ZeRO-3's hooks in an
    # inconsistent state.
    for name in UNSUPPORTED_ARGUMENTS:
        if kwargs.get(name) is not None:
            packing.unsupported.add(name)

    query = query.squeeze(0).transpose(0, 1)  # [T, heads, head_dim]
    key = key.squeeze(0).transpose(0, 1)
    # As a view of the fused projections' output, the value would keep all of that until the backward pass.
    value = value.squeeze(0).transpose(0, 1).contiguous()
    scale = kwargs.get("scaling") or query.shape[-1] ** -0.5
    window = attention_mask.window
    dropout = kwargs.get("dropout", 0.0)
    if attention_mask.mask_fn and packing.lengths:  # the probe has ruled out dropout
        mask = TiledMask(packing.lengths, packing.cu_seqlens, mask_fn=attention_mask.mask_fn)
        return TiledAttention.apply(query, key, value, mask, scale).unsqueeze(0), None

    sinks = kwargs.get("s_aux")
    if sinks is not None:
        return attend_with_sinks(query, key, value, sinks, packing, window, scale, dropout).unsqueeze(0), None

    kernel = packing.choose_kernel(query) if packing.choose_kernel and not dropout else None
    if kernel:
        query = query.contiguous()
        key = key.contiguous()
    attn_out = attend(query, key, value, packing, window, scale, dropout, kernel)
    return attn_out.unsqueeze(0), None
