"""What a model's own files hold that Transformers does not load, and so would not save again."""

import json
import re
import shutil
from collections.abc import Callable, Collection
from pathlib import Path

from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor
from transformers import PreTrainedModel
from transformers.utils import SAFE_WEIGHTS_INDEX_NAME, SAFE_WEIGHTS_NAME, cached_file

from zeroloop.config import Settings, notice
from zeroloop.model.loading import Tokenizer, text_tokenizer
from zeroloop.model.quantized_checkpoints import dequantize_fp8
from zeroloop.model.stop_tokens import TOKENIZER_CONFIG, edited_json

SENTENCEPIECE_MODEL = "tokenizer.model"
ONLY_SHARD = "model-00001-of-00001.safetensors"
UNLOADED_SHARD = "model-unloaded.safetensors"
OBSOLETE_BUFFER = re.compile(r"\.(attn|attention)\.(masked_)?bias$|inv_freq$|position_ids$")  # no program needs these


def model_file(name: str, file_name: str, revision: str | None) -> Path | None:
    """The file of a model in a folder or on the Hub, or None if it has none or the Hub is out of reach."""
    path = cached_file(
        name,
        file_name,
        revision=revision,
        _raise_exceptions_for_missing_entries=False,
        _raise_exceptions_for_connection_errors=False,
        _raise_exceptions_for_gated_repo=False,
    )
    return Path(path) if path else None


def base_model_file(settings: Settings, file_name: str) -> Path | None:
    """None too if the base model is unknown or gone, which a whole fine-tuned model survives."""
    try:
        return model_file(settings.model_name_or_path, file_name, settings.model_revision)
    except (OSError, ValueError):
        return None


def copy_sentencepiece_model(file: Path | None, tokenizer: Tokenizer, folder: Path) -> None:
    """llama.cpp's converter reads tokenizer.model for Llama 2, Mistral, Gemma and Phi-3."""
    if not file:
        return
    shutil.copyfile(file, folder / SENTENCEPIECE_MODEL)
    # With that file, the converter looks for the added tokens here, where Transformers 5 does not write them.
    added_tokens = text_tokenizer(tokenizer).added_tokens_decoder
    with edited_json(folder / TOKENIZER_CONFIG) as config:
        config["added_tokens_decoder"] = {str(index): token.__getstate__() for index, token in added_tokens.items()}


def copy_unloaded_weights(
    model: PreTrainedModel, name: str, revision: str | None, folder: Path, unexpected: Collection[str] = ()
) -> None:
    """Add to the saved model the weights of `name` that its class passes over, and those in `unexpected`.

    One example is the multi-token prediction head, `mtp.*`, which the config announces and vLLM uses.
    """
    patterns = model._keys_to_ignore_on_load_unexpected or ()
    if not patterns and not unexpected:
        return
    saved_files = file_of_each_weight(str(folder), None)
    own_keys = {*saved_files, *model.state_dict()}  # a tied head is the model's own, although it is not saved

    def is_unloaded(key: str) -> bool:
        is_passed_over = key in unexpected or any(re.search(pattern, key) for pattern in patterns)
        return is_passed_over and key not in own_keys and not OBSOLETE_BUFFER.search(key)

    try:
        tensors = read_weights(name, revision, is_unloaded)
    except (OSError, ValueError, SafetensorError):  # the trained weights must be saved all the same
        notice(f"{name} cannot be read again, so any weights of it that Transformers does not load are left out.")
        return
    if any(key.endswith("_scale_inv") for key in tensors):  # the saved config announces no quantization
        tensors = dequantize_fp8(tensors, model.config.dtype)
    if not tensors:
        return

    weight_map = {key: path.name for key, path in saved_files.items()}
    if (folder / SAFE_WEIGHTS_NAME).exists():  # a loader that finds this name reads no index
        (folder / SAFE_WEIGHTS_NAME).rename(folder / ONLY_SHARD)
        weight_map = dict.fromkeys(weight_map, ONLY_SHARD)
    weight_map |= dict.fromkeys(tensors, UNLOADED_SHARD)
    save_file(tensors, folder / UNLOADED_SHARD, {"format": "pt"})
    total_size = sum((folder / file_name).stat().st_size for file_name in set(weight_map.values()))
    index = {"metadata": {"total_size": total_size}, "weight_map": weight_map}
    (folder / SAFE_WEIGHTS_INDEX_NAME).write_text(json.dumps(index, indent=1) + "\n")


def read_weights(name: str, revision: str | None, is_wanted: Callable[[str], bool]) -> dict[str, Tensor]:
    tensors = {}
    for key, path in file_of_each_weight(name, revision).items():
        if is_wanted(key):
            with safe_open(path, framework="pt") as file:
                tensors[key] = file.get_tensor(key)
    return tensors


def file_of_each_weight(name: str, revision: str | None) -> dict[str, Path]:
    """It is empty for a model whose weights are pickled."""
    single_file = model_file(name, SAFE_WEIGHTS_NAME, revision)
    if single_file:
        with safe_open(single_file, framework="pt") as file:
            return dict.fromkeys(file.keys(), single_file)
    index_file = model_file(name, SAFE_WEIGHTS_INDEX_NAME, revision)
    if not index_file:
        return {}
    weight_map = json.loads(index_file.read_bytes())["weight_map"]
    return {key: index_file.parent / file_name for key, file_name in weight_map.items()}
