"""Behaviour of Transformers' models that would break training, and what is done about each."""

from typing import TYPE_CHECKING

import deepspeed
from transformers import PreTrainedModel

if TYPE_CHECKING:
    from transformers.models.llama.modeling_llama import LlamaRotaryEmbedding


def turn_off_hub_kernels(model: PreTrainedModel) -> None:
    """Transformers 5.27 gives modules kernels from the Hub by default, and does so anew at every `train` and `eval`.

    Each time it discards any `forward` that was set on such a module, as packing and the fused blocks do.
    """
    if model.use_kernels:
        model.use_kernels = False


def forget_longest_sequence(rotary: "LlamaRotaryEmbedding") -> None:
    """Dynamic RoPE keeps the frequencies of the longest sequence so far, so a row's loss would depend on the others."""
    rotary.max_seq_len_cached = rotary.original_max_seq_len
    rotary.inv_freq = rotary.original_inv_freq.to(rotary.inv_freq.device)


def assumes_left_padding(model: PreTrainedModel) -> bool:
    """The indexer of sparse attention may take any masked tokens to come first, as Kolibri's does."""
    return any(type(module).__name__.endswith("Indexer") for module in model.modules())


def gather_altup_with_its_layer(decoder: PreTrainedModel) -> None:
    """Gemma 3n's layers read the weights of their `altup` without calling it, so ZeRO-3 would not gather those."""
    for layer in decoder.modules():
        if hasattr(layer, "altup"):
            for parameter in layer.altup.parameters():
                deepspeed.zero.register_external_parameter(layer, parameter)
