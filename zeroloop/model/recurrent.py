"""Sequence packing for recurrent blocks: gated delta nets, Mamba mixers and short convolutions.

Transformers' code for them knows no boundaries, and would carry one sequence's state into the next. So inside a
`packed` block they take each sequence alone, while the rest of the layer runs on all of them at once.
"""

import inspect
import sys
from collections.abc import Callable
from functools import partial
from types import ModuleType
from typing import Any

import torch
from torch import Tensor, nn

from zeroloop.ds_internals.stage3 import gather_whole
from zeroloop.model.attention import current_packing

TORCH_SCAN = "torch_chunk_gated_delta_rule"  # its name in Transformers' modeling files
TORCH_DECODING_STEP = "torch_recurrent_gated_delta_rule"  # the same for one token, in generation
PADDING_MASK = "create_recurrent_attention_mask"


def convolution_of(module: nn.Module) -> nn.Conv1d | None:
    """The short causal convolution that every recurrent block starts with. None if this is no such block."""
    convolutions = [child for child in module.children() if isinstance(child, nn.Conv1d)]
    return convolutions[0] if len(convolutions) == 1 and hasattr(module, "out_proj") else None


def recurrent_blocks(decoder: nn.Module) -> list[nn.Module]:
    return [module for module in decoder.modules() if convolution_of(module)]


def run_each_sequence_alone(decoder: nn.Module, sharded: bool) -> None:
    """Patch the decoder's recurrent blocks. `sharded` means under ZeRO-3."""
    blocks = recurrent_blocks(decoder)
    for block in blocks:
        block.forward = EachSequenceAlone(block.forward)
        block.register_forward_pre_hook(pass_input_by_position, with_kwargs=True)
        skip_padding_mask(sys.modules[type(block).__module__])
    if sharded and blocks:
        # Ranks have different numbers of sequences, and ZeRO-3 hangs unless all gather the same modules in the same
        # order. So it gathers a block whole, once.
        gather_whole(decoder, {type(block) for block in blocks})


def skip_padding_mask(modeling_file: ModuleType) -> None:
    """Transformers waits for the GPU in every forward pass, to see if the rows are padded. Packed ones never are."""
    own_function = getattr(modeling_file, PADDING_MASK, None)
    if own_function is not None and not isinstance(own_function, partial):
        setattr(modeling_file, PADDING_MASK, partial(padding_mask_unless_packed, own_function))


def padding_mask_unless_packed(own_function: Callable[..., Tensor | None], *args: Any, **kwargs: Any) -> Tensor | None:
    return None if current_packing() else own_function(*args, **kwargs)


class EachSequenceAlone:
    """A recurrent block's `forward`, from [1, T, hidden] to [1, T, hidden]."""

    def __init__(self, own_forward: Callable[..., Tensor]) -> None:
        self.own_forward = own_forward

    def __call__(self, hidden_states: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        packing = current_packing()
        if packing is None or packing.lengths is None:
            return self.own_forward(hidden_states, *args, **kwargs)
        if "attention_mask" in kwargs:  # it marks padding, of which there is none
            kwargs["attention_mask"] = None
        forward = partial(self.own_forward, **kwargs)
        return torch.cat([forward(sequence, *args) for sequence in hidden_states.split(packing.lengths, 1)], 1)


def pass_input_by_position(
    module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """ZeRO-3 sees only positional inputs, and needs one to notice when a block's backward pass is over."""
    if args or "hidden_states" not in kwargs:
        return args, kwargs
    others = {name: value for name, value in kwargs.items() if name != "hidden_states"}
    return (kwargs["hidden_states"],), others


def keep_transformers_off_fla(decoder: nn.Module) -> None:
    """Make the model's own delta nets use Transformers' PyTorch scan, whether or not fla-core is installed.

    Transformers switches to fla whenever it can import it. That autotunes for minutes, and before Transformers 5.27 it
    fails on a CPU. The fast path calls fla itself, and needs an independent result to be compared with.
    """
    for block in recurrent_blocks(decoder):
        modeling_file = sys.modules[type(block).__module__]
        for name in (TORCH_SCAN, TORCH_DECODING_STEP):
            if hasattr(modeling_file, name):
                setattr(modeling_file, name, inspect.unwrap(getattr(modeling_file, name)))
