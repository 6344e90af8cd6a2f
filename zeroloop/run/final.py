"""Whether a run's final/ is whole. final.json, beside it, lists what was written. Nothing here imports torch."""

import json
import struct
from pathlib import Path

from zeroloop.checkpointing.atomic import read_json, write_text
from zeroloop.checkpointing.checksums import checksum
from zeroloop.run.fingerprints import tensor_ranges

FINAL = "final"  # the trained model or adapter
FINAL_LISTING = "final.json"

CONFIGS = ("config.json", "adapter_config.json")
WEIGHT_SUFFIXES = (".safetensors", ".bin")


def write_listing(folder: Path, draft: Path, step: int) -> None:
    """Only the weights get a checksum. The model card, the configs and the template are the user's to edit."""
    files = [path for path in sorted(draft.iterdir()) if path.is_file() and path.suffix != ".md"]
    listing = {path.name: checksum(path) if path.suffix in WEIGHT_SUFFIXES else None for path in files}
    write_text(folder / FINAL_LISTING, json.dumps({"step": step, "files": listing}, indent=1) + "\n")


def last_step(folder: Path) -> int | None:
    """The step at which the run ended, if it left a listing."""
    return (read_json(folder / FINAL_LISTING) or {}).get("step")


def final_fault(folder: Path, quick: bool = False) -> str | None:
    """What is wrong with the final/ of the run in `folder`, or None if it is whole. `quick` skips the checksums."""
    final = folder / FINAL
    if not final.is_dir():
        return "it is missing"
    if not any(final.iterdir()):
        return "it is empty"
    expected = (read_json(folder / FINAL_LISTING) or {}).get("files") or dict.fromkeys(needed_files(final))
    for name, expected_checksum in expected.items():
        if fault := file_fault(final / name, None if quick else expected_checksum):
            return f"{name} {fault}"
    return None


def needed_files(final: Path) -> list[str]:
    """For a run without a listing: the files that `from_pretrained` would read."""
    names = {path.name for path in final.iterdir() if path.suffix in (".json", *WEIGHT_SUFFIXES)}
    if not names.intersection(CONFIGS):
        names.add(CONFIGS[0])
    for index in final.glob("*.index.json"):
        names.update((read_json(index) or {}).get("weight_map", {}).values())
    if not any(name.endswith(WEIGHT_SUFFIXES) for name in names):
        names.add("adapter_model.safetensors" if "adapter_config.json" in names else "model.safetensors")
    return sorted(names)


def file_fault(path: Path, expected_checksum: str | None) -> str | None:
    try:
        if not path.stat().st_size:
            return "is empty"
        if path.suffix == ".json":
            json.loads(path.read_bytes())
        if path.suffix == ".safetensors":
            tensor_ranges(path)  # it checks the header against the file's size
        if expected_checksum and checksum(path) != expected_checksum:
            return "fails its checksum"
    except FileNotFoundError:
        return "is missing"
    except OSError as error:
        return f"cannot be read ({error.strerror})"
    except (ValueError, KeyError, TypeError, struct.error):
        return "is damaged"
    return None
