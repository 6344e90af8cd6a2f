"""Whether a model's rows can lie end to end. It is asked of the model itself, not looked up in a list."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from zeroloop.dataset.collation import Batch, collate
from zeroloop.model.attention import Packing
from zeroloop.model.head import Head

Decode = Callable[[Batch, Packing], Tensor]  # the hidden states at the trained positions
LENGTH = 16


def hooked(module: nn.Module) -> bool:
    """Whether someone has added to what a call of the module does."""
    hooks = module._forward_hooks, module._forward_pre_hooks, module._backward_hooks, module._backward_pre_hooks
    return any(hooks) or "forward" in vars(module)


def unpackable_structure(model: Any) -> str | None:
    """What rules packing out before anything is run."""
    config, head = model.config.get_text_config(), model.get_output_embeddings()
    kinds = set(getattr(config, "layer_types", None) or ()) - {"full_attention", "sliding_attention"}
    if kinds or any(isinstance(module, nn.Conv1d) for module in model.modules()):
        return "some of its layers are not plain attention, and would mix the rows"
    if config._attn_implementation != "sdpa" or not model._supports_attention_backend:
        return "its attention cannot be replaced"
    if getattr(head, "modules_to_save", None):  # PEFT's trained copy of the head
        (head,) = head.modules_to_save.values()
    return None if type(head) is nn.Linear and not hooked(head) else "its head is not a plain linear layer"


def distance(result: Tensor, expected: Tensor) -> float:
    return ((result.float() - expected.float()).norm() / expected.float().norm()).item()


def differs(result: Tensor, expected: Tensor, tolerance: float) -> bool:
    return not distance(result, expected) <= tolerance  # so that NaN differs


def nudge(values: Tensor) -> Tensor:
    """Move floating-point values by about one step of bf16."""
    return values * (1 + 2**-7) if values.is_floating_point() else values


@torch.no_grad()
def mismatch(model: Any, head: Head, decode: Decode, device: torch.device, vision: Any = None) -> str | None:
    """How `decode` and `head` differ from the model's own forward pass on a row alone, if they do.

    With `vision`, that row has an image.
    """
    vocabulary = model.config.get_text_config().vocab_size
    row, first, other = np.random.default_rng(0).integers(vocabulary // 4, vocabulary // 2, (3, LENGTH))
    inputs = {"input_ids": torch.from_numpy(row)[None].to(device)}
    if vision:
        if "token_type_ids" in vision.sample:
            return "the tokens of an image see one another in both directions"
        inputs, row = vision.on_device(vision.sample), vision.sample["input_ids"][0].numpy()
        first, other = (np.where(each == vision.token_id, 0, each) for each in (first, other))
    seen: list[Tensor] = []

    def stand_in(_: nn.Module, inputs: tuple[Tensor], logits: Tensor) -> Tensor:
        # A ramp shows any scale or cap that the model applies afterwards, however small its real logits are.
        seen.extend((inputs[0], torch.linspace(-64, 64, logits.shape[-1], device=device).to(logits.dtype)))
        return seen[-1].expand_as(logits).clone()

    kernels = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]  # cuDNN is slow to start
    with model.get_output_embeddings().register_forward_hook(stand_in), sdpa_kernel(kernels):
        logits = model(**inputs, use_cache=False).logits[0, 0]
        # Once the first roundings differ, all do. That noise grows with depth, to a tenth and more in 16 bits.
        with model.get_input_embeddings().register_forward_hook(lambda module, given, output: nudge(output)):
            model(**{name: nudge(each) for name, each in inputs.items()}, use_cache=False)
    exact = logits.dtype == torch.float32 and model.dtype == torch.float32
    expected = seen[1].float() * head.scale if seen else logits
    if not seen or differs(head.cap * torch.tanh(expected / head.cap) if head.cap else expected, logits, 0.01):
        return "it changes its logits in a way of its own"

    results = []
    for before in (first, other):
        sequences = [{"input_ids": before, "labels": np.full(LENGTH, -100)}, {"input_ids": row, "labels": row}]
        batch = replace(collate(sequences), images=vision.sample_pixels if vision else {}).to(device)
        packing = Packing(batch.cu_seqlens, max(batch.lengths), batch.lengths)
        results.append(decode(batch, packing))
        if packing.unsupported:
            return f"its attention needs {' and '.join(sorted(packing.unsupported))}"
    # Another neighbour changes no shape, so it shows a leak far below the rounding that the second check allows.
    if differs(results[0], results[1], 1e-5 if exact else 0.02):
        return "one row would see another"
    rounding = 1e-3 if exact else max(0.1, 2 * distance(seen[2], seen[0]))
    if differs(results[0], seen[0].reshape(len(row), -1)[:-1], rounding):
        return "its layers give another result on rows end to end"
    return None
