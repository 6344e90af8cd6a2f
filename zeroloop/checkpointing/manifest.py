"""manifest.json, which makes a folder a checkpoint. No torch is imported. docs/checkpoints.md describes the format."""

import json
import re
from pathlib import Path
from typing import Any

from zeroloop.checkpointing.atomic import read_json, write_text
from zeroloop.checkpointing.checksums import digest
from zeroloop.config import UserError

Manifest = dict[str, Any]

FORMAT = 1  # of a checkpoint's manifest, and of run.json
MANIFEST = "manifest.json"
PARTIAL = ".partial"  # the subfolder for what is being written or deleted, which no resume looks at


def checkpoint_steps(folder: Path) -> list[int]:
    """The steps of the checkpoint-N folders in a run folder, in ascending order."""
    matches = (re.fullmatch(r"checkpoint-([1-9]\d*)", path.name) for path in folder.glob("checkpoint-*/"))
    return sorted(int(match[1]) for match in matches if match)


def check_format(content: dict[str, Any], path: Path) -> None:
    if content["format"] > FORMAT:
        raise UserError(f"{path} has format {content['format']}, which a later zeroloop wrote. Upgrade zeroloop.")


def with_checksum(content: Manifest) -> Manifest:
    """The manifest as it will be read back from its file."""
    return json.loads(json.dumps(content | {"checksum": digest(content)}))


def write_manifest(checkpoint: Path, manifest: Manifest) -> None:
    write_text(checkpoint / MANIFEST, json.dumps(manifest, separators=(",", ":")) + "\n")


def read_manifest(checkpoint: Path) -> Manifest | None:
    """None if the manifest is missing or fails its own checksum."""
    manifest = read_json(checkpoint / MANIFEST) or {}
    content = {key: value for key, value in manifest.items() if key != "checksum"}
    if manifest.get("checksum") != digest(content):
        return None
    check_format(manifest, checkpoint / MANIFEST)
    return manifest
