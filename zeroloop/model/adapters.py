"""Reading a saved LoRA adapter, and checking that it fits the model.

PEFT alone would at most warn of a weight that is missing or unexpected, and the model would then answer like its base.
It would also look on the Hub for a file that the folder lacks.
"""

import textwrap
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import deepspeed
import torch
from peft import PeftConfig, PeftModel, get_peft_model_state_dict, load_peft_weights, set_peft_model_state_dict
from safetensors import SafetensorError, safe_open
from torch import Tensor
from transformers import PreTrainedConfig, PreTrainedModel

from zeroloop.config import UserError
from zeroloop.config.adapter_modules import ADAPTER_WEIGHTS, LAGUNA_MODULE_NAME, LAGUNA_SAVED_NAME
from zeroloop.config.adapter_tokens import trained_token_ids
from zeroloop.model.experts_4bit import unpacked_for_peft
from zeroloop.model.peft_setup import expose_head_bias
from zeroloop.model.reshaping import reshape_to_fit

ADAPTER_CONFIG = "adapter_config.json"
PICKLED_ADAPTER_WEIGHTS = "adapter_model.bin"  # PEFT's older format, which it still reads
TOKEN_ROWS = "trainable_tokens_delta"  # how PEFT's name for the trained rows of added tokens ends
MAX_REASON_CHARACTERS = 200  # PEFT's errors list every key


def is_adapter_folder(folder: str | Path) -> bool:
    return Path(folder, ADAPTER_CONFIG).is_file()


def read_adapter_config(folder: str) -> PeftConfig:
    with explain_damage(folder, ADAPTER_CONFIG):
        return PeftConfig.from_pretrained(folder)


def read_adapter_weights(folder: str) -> dict[str, Tensor]:
    check_weights_file(folder)
    with explain_damage(folder, ADAPTER_WEIGHTS):
        return load_peft_weights(folder, "cpu", local_files_only=True)


def check_weights_file(folder: str) -> None:
    """Refuse a missing or truncated weights file. This reads only its header, so it can precede any slow work."""
    file = Path(folder, ADAPTER_WEIGHTS)
    if not file.exists() and Path(folder, PICKLED_ADAPTER_WEIGHTS).exists():
        return  # a pickle has no header, so damage shows only when it is loaded
    with explain_damage(folder, ADAPTER_WEIGHTS), safe_open(file, framework="pt"):
        pass


@contextmanager
def explain_damage(folder: str, file_name: str) -> Iterator[None]:
    try:
        yield
    except (OSError, ValueError, TypeError, KeyError, RuntimeError, SafetensorError):
        raise UserError(f"The adapter in {folder} is damaged: it has no readable {file_name}. Copy it again.") from None


def saved_name(name: str, config: PreTrainedConfig) -> str:
    """The name that an adapter's weight must have in its file, for PEFT to find its module.

    PEFT puts LoRA's names through Transformers' renamings for checkpoints. Laguna's is a regex that matches the
    module's own name too, and spoils it.
    """
    if config.model_type == "laguna" and ".lora_" in name:
        return name.replace(LAGUNA_MODULE_NAME, LAGUNA_SAVED_NAME)
    return name


def with_saved_names(weights: dict[str, Tensor], config: PreTrainedConfig) -> dict[str, Tensor]:
    return {saved_name(name, config): tensor for name, tensor in weights.items()}


def load_adapter_weights(model: PeftModel, folder: str) -> None:
    """For training: fill the model's new adapters from saved ones, under ZeRO-3 too.

    The settings made these adapters, so the file must hold exactly their names and shapes.
    """
    saved = with_saved_names(read_adapter_weights(folder), model.config)
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    with deepspeed.zero.GatheredParameters(trained, modifier_rank=0):
        expected = with_saved_names(get_peft_model_state_dict(model, save_embedding_layers=False), model.config)
        # An adapter may be given new tokens, whose rows then keep their initial values.
        saved = {name: rows for name, rows in expected.items() if name.endswith(TOKEN_ROWS)} | saved
        saved_shapes = {name: tensor.shape for name, tensor in saved.items()}
        expected_shapes = {name: tensor.shape for name, tensor in expected.items()}
        differing = sorted(name for name in saved | expected if saved_shapes.get(name) != expected_shapes.get(name))
        if differing:
            raise UserError(
                f"The adapter in {folder} does not fit this model: {len(differing)} weights differ, such as "
                f"{differing[0]}. "
                "Name the base model that it was trained on, and the same lora_ and freeze_ settings and tokens."
            )
        set_peft_model_state_dict(model, saved)


def attach_adapter(
    base_model: PreTrainedModel, folder: str, device: str | None = None, min_vocabulary_size: int = 0
) -> PeftModel:
    """For inference and merging: wrap the base model as the adapter's own config says, and load the weights.

    An adapter from another trainer may hold old key names or a copy of the embeddings, which PEFT knows how to load.
    So here PEFT compares the keys, and its warning becomes an error.
    """
    shapes = {name: tensor.shape for name, tensor in read_adapter_weights(folder).items()}
    token_ids = trained_token_ids(getattr(read_adapter_config(folder), "trainable_token_indices", None))
    reshape_to_fit(base_model, shapes, max(min_vocabulary_size, max(token_ids, default=0) + 1))
    try:
        with warnings.catch_warnings(), unpacked_for_peft(base_model):
            warnings.filterwarnings("error", ".*Found (missing|unexpected) adapter keys")
            model = PeftModel.from_pretrained(base_model, folder, torch_device=device)
    except torch.OutOfMemoryError:  # a RuntimeError, but no fault of the adapter
        raise
    except (UserWarning, RuntimeError, ValueError, OSError, SafetensorError) as error:
        reason = textwrap.shorten(str(error), MAX_REASON_CHARACTERS, placeholder="...").rstrip(".")
        raise UserError(
            f"The adapter in {folder} is damaged, or does not fit its base model: {reason}. "
            "Copy it again, or name the model that it was trained from with --model_name_or_path."
        ) from None
    expose_head_bias(model)
    return model
