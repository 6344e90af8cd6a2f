"""Giving a base model the shape that it had in training, where model_setup.py resized its vocabulary or added a head.

The shape is read from the names and shapes of the trained weights, so none of the run's code is needed.
"""

import re
from collections.abc import Mapping, Sequence

import torch
from torch import nn
from transformers import PreTrainedModel

from zeroloop.config import notice
from zeroloop.model import vocabulary

Shapes = Mapping[str, Sequence[int]]  # by a weight's name in a checkpoint, or in an adapter's file

# What PEFT adds to a name in a model that it has wrapped, apart from the name of a LoRA matrix.
PEFT_NAME_PARTS = re.compile(r"^base_model\.model\.|\.modules_to_save|\.original_module|\.base_layer|\.default(?=\.|$)")
LORA_WEIGHT = re.compile(r"(.+)\.lora_\w+(\.weight)?")


class UnsavedLinear(nn.Linear):
    """Stands in for a layer of an extra head that had only an adapter, and whose frozen weight was never saved."""


def reshape_to_fit(model: PreTrainedModel, trained_shapes: Shapes, min_vocabulary_size: int = 0) -> None:
    """`min_vocabulary_size` counts where no trained weight has the vocabulary's size."""
    shapes = {PEFT_NAME_PARTS.sub("", name): shape for name, shape in trained_shapes.items()}
    size = trained_vocabulary_size(model, shapes) or max(vocabulary.vocabulary_size(model), min_vocabulary_size)
    vocabulary.resize_embeddings(model, size)

    heads = {name: extra_head_of(model, name) for name in shapes}
    for name, head in heads.items():
        if head:
            add_placeholder(model, name, shapes)
    head_names = sorted({head for head in heads.values() if head})
    if head_names:
        notice(
            f"Training added {', '.join(head_names)} to the model. "
            f"The trained weights are kept, but {type(model).__name__} does not use them."
        )


def trained_vocabulary_size(model: PreTrainedModel, shapes: Shapes) -> int | None:
    embeddings, head = vocabulary.embedding_layer_names(model)
    vocabulary_axes = {
        f"{embeddings}.weight": 0,
        f"{embeddings}.lora_embedding_A": 1,
        f"{head}.weight": 0,
        f"{head}.lora_B.weight": 0,
    }
    return next((shapes[name][axis] for name, axis in vocabulary_axes.items() if name in shapes), None)


def extra_head_of(model: PreTrainedModel, weight_name: str) -> str | None:
    """The module or parameter that holds this weight, if it is one that training put beside the model's own.

    Something that was added inside a layer changes the logits, so it is no extra head, and loading refuses it.
    """
    parent: nn.Module = model
    path = weight_name.split(".")
    for depth, part in enumerate(path):
        if not hasattr(parent, part):
            return ".".join(path[: depth + 1]) if isinstance(parent, PreTrainedModel) else None
        parent = getattr(parent, part)
    return None


def add_placeholder(model: PreTrainedModel, weight_name: str, shapes: Shapes) -> None:
    """Add a parameter for the weight to be loaded into, or a linear layer for PEFT to put a LoRA matrix on."""
    lora_weight = LORA_WEIGHT.fullmatch(weight_name)
    member: nn.Module | nn.Parameter
    if lora_weight:
        name = lora_weight[1]
        _, in_features = shapes[f"{name}.lora_A.weight"]
        out_features, _ = shapes[f"{name}.lora_B.weight"]
        member = UnsavedLinear(in_features, out_features, bias=False, device=model.device, dtype=model.dtype)
    else:
        name = weight_name
        member = nn.Parameter(torch.zeros(list(shapes[name]), device=model.device, dtype=model.dtype))

    *parent_path, leaf = name.split(".")
    parent: nn.Module = model
    for part in parent_path:
        if not hasattr(parent, part):
            parent.add_module(part, nn.Module())
        parent = getattr(parent, part)
    setattr(parent, leaf, member)
