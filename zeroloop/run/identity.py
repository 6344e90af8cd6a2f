"""What makes two starts the same run: its defining settings, with content in the place of paths."""

import importlib.metadata
import json
import platform
import struct
from contextlib import suppress
from dataclasses import fields
from pathlib import Path
from typing import IO, Any

from zeroloop.checkpointing.checksums import BLOCK_BYTES, checksum, digest
from zeroloop.config import Settings, UserError
from zeroloop.config.project import PACKAGE
from zeroloop.config.text import read_text

ROOT_FILES = ("train.py", "model_setup.py", "data.py", "checkpoint.py")
PACKAGES = ("zeroloop", "torch", "deepspeed", "transformers", "peft", "datasets", "tokenizers", "safetensors")
SEEN_IN_THE_TOKENS = ("dataset", "dataset_dir", "chat_template")
BY_CONTENT = {"model_name_or_path": "the model's config or weights", "dataset": "the training rows' tokens"}
BY_CONTENT |= {"adapter_name_or_path": "the adapter that it starts from"}
WEIGHTS = ("model.safetensors", "pytorch_model.bin")  # in the order in which Transformers looks for them
SAMPLE = 1024  # bytes read at each sampled place


def values_of(settings: Settings) -> dict[str, Any]:
    """The settings as they come back from a JSON file, so that saved and current ones compare equal."""
    return json.loads(json.dumps({each.name: getattr(settings, each.name) for each in fields(settings)}, default=str))


def identify(settings: Settings, tokens: str) -> dict[str, Any]:
    identity, values = {"model_name_or_path": model_fingerprint(settings), "dataset": tokens}, values_of(settings)
    for each in fields(settings):
        if each.metadata.get("defines_run") and each.name not in (*identity, *SEEN_IN_THE_TOKENS):
            value = values[each.name]
            identity[each.name] = path_fingerprint(value) if each.metadata.get("path") and value else value
    return identity | {"deepspeed": settings.defining_sections()}


def differences(saved: dict[str, Any], current: dict[str, Any], settings: Settings) -> dict[str, str]:
    """What differs, by setting. One that the saved run did not know yet counts as having had its default."""
    saved = values_of(type(settings)()) | saved
    return {
        name: BY_CONTENT.get(name) or f"{name} (was {saved.get(name)}, now {value})"
        for name, value in current.items()
        if saved.get(name) != value
    }


def root_files(root: Path) -> dict[str, bytes]:
    return {name: (root / name).read_bytes() for name in ROOT_FILES if (root / name).is_file()}


def own_template(settings: Settings) -> str | None:
    """For the checkpoints, which hold no tokenizer, and outlast the file."""
    return read_text(settings.chat_template, "chat template") if settings.chat_template else None


def package_versions() -> dict[str, str]:
    versions = {"python": ".".join(platform.python_version_tuple()[:2])}
    for name in PACKAGES:
        with suppress(importlib.metadata.PackageNotFoundError):  # zeroloop itself may run from a checkout
            versions[name] = importlib.metadata.version(name)
    return versions


def package_fingerprint() -> str:
    """Two checkouts of zeroloop can differ under one version number."""
    # A wheel keeps the root files in project/. They are compared by themselves, and a checkout has no such folder.
    sources = [path for path in sorted(PACKAGE.rglob("*.py")) if not path.is_relative_to(PACKAGE / "project")]
    return digest(b"".join(path.read_bytes() for path in sources))


def model_fingerprint(settings: Settings) -> str:
    """A digest of the config and of samples of every tensor. A model on the Hub is downloaded here."""
    name = settings.model_name_or_path
    try:
        found = model_file(name, "config.json")
        if found is None:
            raise UserError(f"{name} has no config.json, so it is not a model. Check model_name_or_path.")
        config = json.loads(found.read_bytes())
        weights: dict[str, Any] = {}
        for path in [] if settings.random_weights else weight_files(name):
            weights |= sample_tensors(path) if path.suffix == ".safetensors" else {path.name: sample_file(path)}
    except (OSError, ValueError, KeyError, struct.error) as error:
        raise UserError(
            f"Cannot read the model {name}: {str(error).splitlines()[0]} Check model_name_or_path, or fetch it again."
        ) from None
    notes = ("transformers_version", "_name_or_path")  # they change when a model is merely saved again
    return digest([{key: value for key, value in config.items() if key not in notes}, weights])


def model_file(model: str, name: str) -> Path | None:
    from transformers.utils import cached_file

    found = cached_file(model, name, _raise_exceptions_for_missing_entries=False)
    return Path(found) if found else None


def weight_files(model: str) -> list[Path]:
    from transformers.utils.hub import get_checkpoint_shard_files

    for name in WEIGHTS:
        if whole := model_file(model, name):
            return [whole]
        if index := model_file(model, f"{name}.index.json"):
            return [Path(shard) for shard in get_checkpoint_shard_files(model, str(index))[0]]
    raise UserError(
        f"{model} has a config but no weights ({' or '.join(WEIGHTS)}). "
        "Fetch them, or set random_weights to measure speed without them."
    )


def sample_tensors(path: Path) -> dict[str, Any]:
    """By tensor, so that the way a model is cut into files does not count."""
    size = path.stat().st_size
    with path.open("rb") as file:
        start = 8 + struct.unpack("<Q", file.read(8))[0]
        header = json.loads(file.read(start - 8)) if start <= size else {}
        spans = {name: entry["data_offsets"] for name, entry in header.items() if name != "__metadata__"}
        if start + max((end for _, end in spans.values()), default=0) > size:
            raise ValueError(f"{path} is cut short, or is not a safetensors file.")
        return {
            name: [header[name]["dtype"], header[name]["shape"], sample(file, start + begin, end - begin, places=4)]
            for name, (begin, end) in spans.items()
        }


def sample_file(path: Path) -> str:
    with path.open("rb") as file:
        return sample(file, 0, path.stat().st_size, places=4096)


def sample(file: IO[bytes], start: int, size: int, places: int) -> str:
    parts = [str(size).encode()]
    for offset in range(0, size, max(SAMPLE, size // places)):
        file.seek(start + offset)
        parts.append(file.read(min(SAMPLE, size - offset)))
    return digest(b"".join(parts))


def path_fingerprint(names: str | list[str]) -> str:
    """The content of any other defining path. A name that is no file or folder, as on the Hub, counts as itself."""
    parts = []
    for path in map(Path, [names] if isinstance(names, str) else names):
        found = [each for each in (path, *sorted(path.rglob("*"))) if each.is_file()]
        content = [sample_file(each) if each.stat().st_size > BLOCK_BYTES else checksum(each) for each in found]
        parts.append(content or [str(path)])
    return digest(parts)
