"""`save_pretrained`, with workarounds for what it gets wrong in a distributed run."""

import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from peft import PeftModel
from safetensors.torch import load_file, save_file
from torch import Tensor
from transformers import GenerationConfig, PreTrainedConfig, PreTrainedModel

from zeroloop.config.adapter_modules import ADAPTER_WEIGHTS, weight_names
from zeroloop.model.adapters import saved_name, with_saved_names
from zeroloop.model.loading import HFModel


def save_pretrained(model: HFModel, weights: dict[str, Tensor], folder: Path) -> None:
    """Write the adapter or the whole model from gathered `weights`, on whichever rank calls this."""
    if isinstance(model, PeftModel):
        # By default, PEFT would ask the Hub whether to save the frozen embeddings too.
        model.save_pretrained(folder, state_dict=weights, save_embedding_layers=False)
        rename_adapter_weights(model.config, folder)
        config_file = folder / "adapter_config.json"
    else:
        forget_unused_renamings(model)
        save_on_any_rank(model)
        with unvalidated_generation_config(model, folder):
            model.save_pretrained(folder, state_dict=weights)
        config_file = folder / "config.json"
    fix_safetensors_modes(folder, like=config_file)


def rename_adapter_weights(config: PreTrainedConfig, folder: Path) -> None:
    """It comes after saving, since PEFT picks the weights to save by their names in the model."""
    if all(saved_name(name, config) == name for name in weight_names(folder)):
        return
    file = folder / ADAPTER_WEIGHTS
    weights = with_saved_names(load_file(file), config)
    file.unlink()  # the tensors are mapped from it, so it must not be overwritten in place
    save_file(weights, file, metadata={"format": "pt"})


@contextmanager
def unvalidated_generation_config(model: PreTrainedModel, folder: Path) -> Iterator[None]:
    """Many published models set `temperature` without `do_sample`. Up to 5.20, Transformers refuses to save that."""
    generation_config = model.generation_config
    model.generation_config = GenerationConfig()
    try:
        yield
    finally:
        model.generation_config = generation_config
    generation_config.to_json_file(folder / "generation_config.json")


def fix_safetensors_modes(folder: Path, like: Path) -> None:
    """safetensors makes its files readable by their owner alone. Give them the permissions of an ordinary file."""
    for file in folder.glob("*.safetensors"):
        shutil.copymode(like, file)


def save_on_any_rank(model: PreTrainedModel) -> None:
    """Transformers silently writes nothing on ranks other than 0, which would leave other nodes' disks without."""
    model.should_save_on_this_rank = lambda *_: True


def forget_unused_renamings(model: PreTrainedModel) -> None:
    """Transformers' ZeRO-3 loader keeps even the renamings that matched no weight, and saving reverts them all.

    Qwen2.5-VL would then be saved under names like model.model.layers, which no loader knows.
    """
    if getattr(model, "_weight_conversions", None):
        model._weight_conversions = [conversion for conversion in model._weight_conversions if conversion.was_used()]
