"""Checksums of all that a run reads: every byte of the base model's weights, its data files and its code.

The identity only samples large files, and its definition is fixed. These checksums are saved beside it. A large file is
read once, and its checksum is kept in the cache for as long as the file is not touched.
"""

import json
import os
import sys
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import fields
from pathlib import Path
from typing import Any

from zeroloop.checkpointing.atomic import read_json, write_text
from zeroloop.checkpointing.checksums import checksum, digest, range_digest
from zeroloop.config import Settings, UserError
from zeroloop.config.project import PACKAGE
from zeroloop.dataset.cache import cache_root
from zeroloop.run import identity
from zeroloop.run.fingerprints import files_at, tensor_ranges

CACHED_FROM_BYTES = 2**16  # a smaller file is as quickly read as its entry in the cache
THREADS = 16
MODEL_SIDE_FILES = ("*.py", "*processor_config.json")


def weight_checksums(settings: Settings) -> dict[str, str]:
    """For each path setting that the identity only samples, such as the model and the adapter that it starts from."""
    checksums = {}
    try:
        if not settings.random_weights:
            checksums["model_name_or_path"] = model_checksum(settings)
        for field in fields(settings):
            value = getattr(settings, field.name)
            is_covered = field.name in ("model_name_or_path", *identity.SEEN_IN_THE_TOKENS)
            if value and field.metadata.get("path") and field.metadata.get("defines_run") and not is_covered:
                files = [file for name in ([value] if isinstance(value, str) else value) for file in files_at(name)]
                checksums[field.name] = digest([cached(checksum, file, settings) for file in files])
    except OSError as error:
        raise UserError(f"Cannot read {error.filename}: {error.strerror}. Restore it, or download it again.") from None
    return checksums


def model_checksum(settings: Settings) -> str:
    """By tensor for safetensors files, so that it does not matter how a model is split into files."""
    checksums = {}
    for path in identity.weight_files(settings.model_name_or_path, settings.model_revision):
        if path.suffix == ".safetensors":
            checksums.update(cached(tensor_checksums, path, settings))
        else:
            checksums[path.name] = cached(checksum, path, settings)
    return digest(checksums)


def tensor_checksums(path: Path) -> dict[str, str]:
    ranges = tensor_ranges(path)
    with ThreadPoolExecutor(THREADS) as pool:
        digests = pool.map(lambda tensor: range_digest(path, tensor.start, tensor.size).hex(), ranges.values())
        return dict(zip(ranges, digests, strict=True))


def cached(function: Callable[[Path], Any], path: Path, settings: Settings) -> Any:
    """`function(path)`, which JSON can hold. The change time is in the key, since no copying tool can preserve it."""
    stat = path.stat()
    if stat.st_size < CACHED_FROM_BYTES:
        return function(path)
    key = digest([function.__name__, str(path.resolve()), stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns])
    entry_file = cache_root(settings).parent / "checksums" / f"{key}.json"
    entry = read_json(entry_file) or {}
    if entry.get("checksum") == digest(entry.get("result")):
        return entry["result"]
    result = function(path)
    with suppress(OSError):  # without the entry, the next start is only slower
        write_text(entry_file, json.dumps({"result": result, "checksum": digest(result)}), durable=False)
    return result


def data_checksums(source_labels: Iterable[str], settings: Settings) -> dict[str, str]:
    """Of the sources that are files, so that a message can name the one that has changed."""
    names = [*source_labels, settings.chat_template or ""]
    return {name: cached(checksum, Path(name), settings) for name in names if os.path.isfile(name)}


def code_checksums(root: Path, settings: Settings) -> dict[str, str]:
    """Of the other files that shape a run without being part of its identity, so that a resume can report an edit.

    They are the package, the user's own modules, the DeepSpeed configs, and a local model's code and image settings.
    """
    files = {}
    for path in sorted(PACKAGE.rglob("*.py")):
        name = path.relative_to(PACKAGE)
        if name.parts[0] not in ("tools", "project"):  # a wheel keeps the root files in project/
            files[f"zeroloop/{name}"] = path
    for module_name, module in list(sys.modules.items()):
        # A virtual environment may lie in `root` too, but its modules are not where their names lead from there.
        relative = module_name.replace(".", "/")
        file = str(getattr(module, "__dict__", {}).get("__file__"))
        for own_name in (f"{relative}.py", f"{relative}/__init__.py"):
            if file == f"{root}/{own_name}" and own_name not in identity.ROOT_FILES:
                files.setdefault(own_name, Path(file))
    if settings.deepspeed:
        files[settings.deepspeed] = Path(settings.deepspeed)
    else:  # the run chooses among them by the memory that it finds
        files |= {f"ds_configs/{path.name}": path for path in sorted(root.glob("ds_configs/*.json"))}
    if os.path.isdir(settings.model_name_or_path):
        for pattern in MODEL_SIDE_FILES:
            paths = sorted(Path(settings.model_name_or_path).glob(pattern))
            files |= {f"{path.name} in the model's folder": path for path in paths}
    return {name: digest(path.read_bytes())[:12] for name, path in files.items() if path.is_file()}
