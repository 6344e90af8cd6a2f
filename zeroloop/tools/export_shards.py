"""Writing the weight files of `save_pretrained` from a stream of tensors. That method needs them all at once."""

import itertools
import json
import re
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

import torch
from safetensors.torch import save_file
from torch import Tensor
from transformers import PreTrainedModel
from transformers.core_model_loading import revert_weight_conversion

SHARD_BYTES = 2**30  # one shard is in memory at a time
SAFETENSORS_METADATA = {"format": "pt"}


@dataclass(frozen=True)
class ShardFile:
    path: Path
    tensor_bytes: dict[str, int]


def write_shards(
    model: PreTrainedModel, tensors: Iterable[tuple[str, Tensor]], dtype: torch.dtype, folder: Path
) -> None:
    """Write model.safetensors, or several shards and their index."""
    keep_in_fp32 = getattr(model, "_keep_in_fp32_modules_strict", None) or ()
    files: list[ShardFile] = []  # numbered for now, since a shard's name includes their count
    shard: dict[str, Tensor] = {}

    # A layer stays in one file, since the format on disk may fuse several of its tensors.
    for _, layer_tensors in itertools.groupby(tensors, key=lambda item: layer_name(item[0])):
        if sum(tensor.nbytes for tensor in shard.values()) >= SHARD_BYTES:
            files.append(write_shard(model, shard, folder / str(len(files))))
            shard.clear()
        for name, tensor in layer_tensors:
            keeps_dtype = not tensor.is_floating_point() or any(part in name for part in keep_in_fp32)
            shard[name] = tensor.detach() if keeps_dtype else tensor.detach().to(dtype)
    files.append(write_shard(model, shard, folder / str(len(files))))

    if len(files) == 1:
        files[0].path.rename(folder / "model.safetensors")
    else:
        name_and_index_shards(files, folder)


def layer_name(tensor_name: str) -> str:
    """model.layers.3 for model.layers.3.mlp.up_proj.weight. A tensor outside the layers keeps its whole name."""
    return re.sub(r"(\.\d+)\..*", r"\1", tensor_name)


def write_shard(model: PreTrainedModel, shard: dict[str, Tensor], path: Path) -> ShardFile:
    # Transformers renames and repacks some weights as it loads them. Other programs expect the original format.
    on_disk = {name: tensor.contiguous() for name, tensor in revert_weight_conversion(model, shard).items()}
    save_file(on_disk, path, SAFETENSORS_METADATA)
    return ShardFile(path, {name: tensor.nbytes for name, tensor in on_disk.items()})


def name_and_index_shards(files: list[ShardFile], folder: Path) -> None:
    weight_map = {}
    total_size = 0
    for number, file in enumerate(files, start=1):
        file_name = f"model-{number:05}-of-{len(files):05}.safetensors"
        file.path.rename(folder / file_name)
        weight_map.update(dict.fromkeys(file.tensor_bytes, file_name))
        total_size += sum(file.tensor_bytes.values())
    index = {"metadata": {"total_size": total_size}, "weight_map": weight_map}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index, indent=1) + "\n")
