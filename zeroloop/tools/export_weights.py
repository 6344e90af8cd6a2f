"""A whole model's tensors, made one module at a time: from a checkpoint's index, or by merging an adapter."""

import itertools
import json
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import torch
from peft.tuners.tuners_utils import BaseTunerLayer
from peft.utils import ModulesToSaveWrapper
from safetensors.torch import save_file
from torch import Tensor, nn
from transformers.core_model_loading import revert_weight_conversion
from transformers.pytorch_utils import Conv1D

from zeroloop.checkpointing.saved import SavedCheckpoint
from zeroloop.checkpointing.shard_index import ShardIndex
from zeroloop.config import UserError
from zeroloop.model.loading import four_bits

SHARD_BYTES = 2**30  # memory holds one shard
Tensors = Iterator[tuple[str, Tensor]]


def index_of(checkpoint: SavedCheckpoint, model: Any) -> ShardIndex:
    index, shapes = checkpoint.index, {name: list(each.shape) for name, each in model.named_parameters()}
    if odd := [name for name, shape in index.shapes.items() if shapes.get(name) != shape]:
        raise UserError(
            f"{checkpoint.path} trains {len(odd)} parameters that the base model lacks, such as {odd[0]} of shape "
            f"{index.shapes[odd[0]]}. Its model_setup.py changes the model, so let the run finish and use its final/."
        )
    return index


def buffers_of(checkpoint: SavedCheckpoint) -> dict[str, Tensor]:
    return checkpoint.client_state(torch.device("cpu"))["extras"]["buffers"]


def trained_tensors(model: Any, checkpoint: SavedCheckpoint | None) -> Tensors:
    """The model's own, with the checkpoint's in their place. Of tied names only the first is given."""
    index, buffers = (index_of(checkpoint, model), buffers_of(checkpoint)) if checkpoint else (None, {})
    seen = set()
    for name, tensor in model.state_dict(keep_vars=True).items():
        if id(tensor) not in seen:
            seen.add(id(tensor))
            yield name, index.read(name) if index and name in index.shapes else buffers.get(name, tensor)


def merged_tensors(wrapped: Any, rounded_from: torch.dtype | None) -> Tensors:
    """PEFT's own merge, on an fp32 copy of each module in turn. It leaves the base model without the wrapper.

    With `rounded_from`, the frozen weights pass through 4 bits first, since those are what the adapter corrects.
    """
    adapters = defaultdict(list)
    for layer in list(wrapped.modules()):
        if isinstance(layer, ModulesToSaveWrapper):  # `unload` would drop the trained copy
            layer.original_module = layer.modules_to_save[wrapped.active_adapter]
        if isinstance(layer, BaseTunerLayer):
            adapters[layer.get_base_layer()].append(layer)
    model = wrapped.unload()
    head, table = model.get_output_embeddings(), model.get_input_embeddings()
    for module in adapters.keys() & {head, table}:
        module.weight = nn.Parameter(module.weight.data)
    if head.weight is not table.weight:  # or else loading would put the embeddings in the place of the trained head
        model.config.tie_word_embeddings = model.config.get_text_config().tie_word_embeddings = False

    for prefix, group in itertools.groupby(trained_tensors(model, None), lambda pair: pair[0].rpartition(".")[0]):
        module = model.get_submodule(prefix)
        rounds = rounded_from and type(module) in (nn.Linear, Conv1D) and module is not head
        if module not in adapters and not rounds:
            yield from group
            continue
        originals = dict(module.named_parameters(recurse=False))
        for name, original in originals.items():
            setattr(module, name, nn.Parameter(original.to(torch.float32, copy=True), requires_grad=False))
        if rounds:
            matrix = module.weight.T if isinstance(module, Conv1D) else module.weight
            matrix.copy_(through_4_bits(matrix.to(rounded_from).contiguous()))
        for layer in adapters.get(module, ()):
            layer.merge()
        yield from ((name, getattr(module, name.rpartition(".")[2])) for name, _ in group)
        for name, original in originals.items():
            setattr(module, name, original)


def through_4_bits(matrix: Tensor) -> Tensor:
    how = four_bits(matrix.dtype)
    from bitsandbytes.functional import dequantize_4bit, quantize_4bit

    options = {"quant_type": how.bnb_4bit_quant_type, "compress_statistics": how.bnb_4bit_use_double_quant}
    return dequantize_4bit(*quantize_4bit(matrix, **options))


def write_shards(model: Any, tensors: Iterable[tuple[str, Tensor]], dtype: torch.dtype, target: Path) -> None:
    """The files of `save_pretrained`, which itself would need all the tensors at once."""
    kept = {*(getattr(model, "_keep_in_fp32_modules_strict", None) or ())}
    shard: dict[str, Tensor] = {}
    files: list[dict[str, int]] = []

    def flush() -> None:
        published = revert_weight_conversion(model, shard)  # the names and layout that other programs read
        copies = {name: tensor.contiguous() for name, tensor in published.items()}
        save_file(copies, target / str(len(files)), {"format": "pt"})
        files.append({name: tensor.nbytes for name, tensor in copies.items()})
        shard.clear()

    # A layer stays in one file, since the published layout may join several of its tensors.
    for _, layer in itertools.groupby(tensors, lambda pair: re.sub(r"(\.\d+)\..*", r"\1", pair[0])):
        if sum(tensor.nbytes for tensor in shard.values()) >= SHARD_BYTES:
            flush()
        for name, tensor in layer:
            casts = tensor.is_floating_point() and not any(part in name for part in kept)
            shard[name] = tensor.detach().to(dtype if casts else tensor.dtype)
    flush()

    names = [f"model-{number + 1:05}-of-{len(files):05}.safetensors" for number in range(len(files))]
    for number, name in enumerate(names if len(files) > 1 else ["model.safetensors"]):
        (target / str(number)).rename(target / name)
    if len(files) > 1:
        places = {tensor: name for name, sizes in zip(names, files, strict=True) for tensor in sizes}
        index = {"metadata": {"total_size": sum(sum(sizes.values()) for sizes in files)}, "weight_map": places}
        (target / "model.safetensors.index.json").write_text(json.dumps(index, indent=1) + "\n")
