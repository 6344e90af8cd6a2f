"""A run's identity, which decides whether a command resumes an existing run or describes a different one.

The identity holds the settings that define the run. A path enters it as a fingerprint of its content, so a model or a
dataset can be moved or renamed. It is saved in run.json and in each checkpoint, so its keys must never change.
"""

import importlib.metadata
import json
import platform
import struct
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import fields
from pathlib import Path
from typing import Any

from zeroloop.checkpointing.checksums import digest
from zeroloop.config import Settings, UserError
from zeroloop.config.chatml import CHATML, is_chatml
from zeroloop.config.project import PACKAGE
from zeroloop.config.text import read_text
from zeroloop.config.values import SettingValues
from zeroloop.run.fingerprints import TensorFingerprint, path_fingerprint, sampled_file_fingerprint, tensor_fingerprints

Identity = SettingValues  # by the setting's name: its value, or for a path its fingerprint

ROOT_FILES = ("train.py", "model_setup.py", "data.py", "checkpoint.py")
PACKAGES = ("zeroloop", "torch", "deepspeed", "transformers", "peft", "datasets", "tokenizers", "safetensors")

# The settings that are in every identity.
FIRST_KEYS = (
    *("model_name_or_path", "finetuning_type", "lora_rank", "lora_alpha", "lora_dropout", "lora_target"),
    *("additional_target", "adapter_name_or_path", "quantization_bit", "random_weights"),
    *("freeze_vision_tower", "freeze_multi_modal_projector", "image_max_pixels", "image_min_pixels"),
    *("dataset_config", "dataset_split", "val_size", "max_samples", "cutoff_len", "template_date"),
    *("messages_column", "prompt_column", "query_column", "response_column", "system_column", "text_column"),
    *("train_on_prompt", "mask_history", "drop_reasoning", "global_batch_size", "num_train_epochs", "max_steps"),
    *("learning_rate", "lr_scheduler_type", "warmup_ratio", "warmup_steps", "weight_decay", "max_grad_norm"),
    *("adam_beta1", "adam_beta2", "adam_epsilon", "seed"),
)
# These settings matter only through the tokens that they lead to, so the tokenized dataset's fingerprint covers them.
SEEN_IN_THE_TOKENS = ("dataset", "dataset_dir", "chat_template")
# What a message calls the keys whose values are fingerprints, which would mean nothing to the user.
BY_CONTENT = {
    "model_name_or_path": "the model's config or weights",
    "dataset": "the training rows' tokens",
    "adapter_name_or_path": "the adapter that it starts from",
}

WEIGHTS = ("model.safetensors", "pytorch_model.bin")  # in the order in which Transformers looks for them
VOLATILE_CONFIG_KEYS = ("transformers_version", "_name_or_path")  # they change when a model is merely saved again


def values_of(settings: Settings) -> SettingValues:
    """All settings after a round trip through JSON, so that they compare equal to those read from a file."""
    values = {field.name: getattr(settings, field.name) for field in fields(settings)}
    return json.loads(json.dumps(values, default=str))


def defaults_of_later_settings() -> SettingValues:
    """These enter an identity only with another value, so that adding a setting changes no recipe's identity."""
    defaults = values_of(Settings())
    defining = [field.name for field in fields(Settings) if field.metadata["defines_run"]]
    return {name: defaults[name] for name in defining if name not in (*FIRST_KEYS, *SEEN_IN_THE_TOKENS)}


def identify(settings: Settings, dataset_fingerprint: str) -> Identity:
    identity: Identity = {"model_name_or_path": model_fingerprint(settings), "dataset": dataset_fingerprint}
    values = values_of(settings)
    later_defaults = defaults_of_later_settings()
    for field in fields(settings):
        is_covered = field.name in identity or field.name in SEEN_IN_THE_TOKENS
        if is_covered or not field.metadata.get("defines_run"):
            continue
        value = values[field.name]
        if field.name in later_defaults and value == later_defaults[field.name]:
            continue
        if value and field.metadata.get("path"):
            value = path_fingerprint(value)
        identity[field.name] = value
    identity["deepspeed"] = settings.defining_sections()
    return identity


def differences(saved: Identity, current: Identity, settings: Settings) -> dict[str, str]:
    """For each key that differs, a description for the user."""
    # A setting that did not exist yet when the run was saved counts as having had its default.
    defaults = values_of(type(settings)())
    saved = defaults | saved
    descriptions = {}
    for name, value in (defaults_of_later_settings() | current).items():
        if saved.get(name) != value:
            descriptions[name] = BY_CONTENT.get(name) or f"{name} (was {saved.get(name)}, now {value})"
    return descriptions


def run_differences(saved: Mapping[str, Any], record: Mapping[str, Any], settings: Settings) -> dict[str, str]:
    """The same for a run's record or a manifest, which may also hold checksums of what the identity only samples."""
    descriptions = differences(saved["identity"], record["identity"], settings)
    for name, checksum in saved.get("weights", {}).items():
        if record["weights"].get(name, checksum) != checksum:
            descriptions.setdefault(name, BY_CONTENT.get(name) or f"the content of {name}")
    return descriptions


# What else run.json records, and nodes compare


def root_files(root: Path) -> dict[str, bytes]:
    """The content of those root files that exist in `root`, by name."""
    return {name: (root / name).read_bytes() for name in ROOT_FILES if (root / name).is_file()}


def own_template(settings: Settings) -> str | None:
    """The text of the user's chat template. The run saves it, since its checkpoints may outlive the file."""
    if is_chatml(settings.chat_template):
        return CHATML
    return read_text(settings.chat_template, "chat template") if settings.chat_template else None


def package_versions() -> dict[str, str]:
    major, minor, _ = platform.python_version_tuple()
    versions = {"python": f"{major}.{minor}"}
    for name in PACKAGES:
        with suppress(importlib.metadata.PackageNotFoundError):  # zeroloop itself may run from a checkout
            versions[name] = importlib.metadata.version(name)
    return versions


def package_fingerprint() -> str:
    """A digest of zeroloop's source, since two checkouts can differ under one version number."""
    # A wheel keeps the root files in project/, which a checkout does not have. Root files are compared separately.
    sources = [path for path in sorted(PACKAGE.rglob("*.py")) if not path.is_relative_to(PACKAGE / "project")]
    return digest(b"".join(path.read_bytes() for path in sources))


# The model's fingerprint


def model_fingerprint(settings: Settings) -> str:
    """A digest of the model's config and of samples of every tensor. A model on the Hub is downloaded here."""
    model = settings.model_name_or_path
    try:
        config_file = find_model_file(model, "config.json", settings.model_revision)
        if config_file is None:
            raise UserError(f"{model} has no config.json, so it is not a model. Check model_name_or_path.")
        config = json.loads(config_file.read_bytes())
        weights = {} if settings.random_weights else weight_fingerprints(model, settings.model_revision)
    except (OSError, ValueError, KeyError, struct.error) as error:
        reason = str(error).splitlines()[0]
        raise UserError(
            f"Cannot read the model {model}: {reason} Check model_name_or_path, or download it again."
        ) from None
    stable_config = {key: value for key, value in config.items() if key not in VOLATILE_CONFIG_KEYS}
    return digest([stable_config, weights])


def weight_fingerprints(model: str, revision: str | None = None) -> dict[str, TensorFingerprint | str]:
    """By tensor for safetensors files. A pickled file has no such index, so it is sampled as a whole."""
    fingerprints: dict[str, TensorFingerprint | str] = {}
    for path in weight_files(model, revision):
        if path.suffix == ".safetensors":
            fingerprints.update(tensor_fingerprints(path))
        else:
            fingerprints[path.name] = sampled_file_fingerprint(path)
    return fingerprints


def weight_files(model: str, revision: str | None = None) -> list[Path]:
    from transformers.utils.hub import get_checkpoint_shard_files  # here, so that this module imports without it

    for name in WEIGHTS:
        single_file = find_model_file(model, name, revision)
        if single_file:
            return [single_file]
        index_file = find_model_file(model, f"{name}.index.json", revision)
        if index_file:
            shards, _ = get_checkpoint_shard_files(model, str(index_file), revision=revision)
            return [Path(shard) for shard in shards]
    raise UserError(
        f"{model} has a config but no weights ({' or '.join(WEIGHTS)}). "
        "Download them, or set random_weights to measure speed without them."
    )


def find_model_file(model: str, name: str, revision: str | None = None) -> Path | None:
    """The file in the model's folder or in the Hub's cache, or None if the model has no such file."""
    from transformers.utils import cached_file

    path = cached_file(model, name, revision=revision, _raise_exceptions_for_missing_entries=False)
    return Path(path) if path else None
