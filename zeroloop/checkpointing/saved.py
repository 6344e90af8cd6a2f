"""One checkpoint-N folder on this node's disk."""

import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import Any

import torch

from zeroloop.checkpointing import checksums
from zeroloop.checkpointing.atomic import unused_path
from zeroloop.checkpointing.manifest import PARTIAL, Manifest, checkpoint_steps, read_manifest
from zeroloop.checkpointing.output_folder import OutputFolder
from zeroloop.checkpointing.shard_index import ShardIndex

MISSING = "is missing"
MAX_GPUS_PER_NODE = 64


class SavedCheckpoint:
    def __init__(self, path: Path) -> None:
        self.path = path

    @cached_property
    def manifest(self) -> Manifest:
        """Empty if it is missing or damaged."""
        return read_manifest(self.path) or {}

    @property
    def index(self) -> ShardIndex:
        return ShardIndex(self.path, self.manifest)

    def file_fault(self, name: str) -> str | None:
        """What is wrong with one of the files that the manifest lists, or None if it is intact."""
        path = self.path / name
        expected = self.manifest["files"][name]
        try:
            size = path.stat().st_size
            if size != expected["bytes"]:
                return f"has {size} bytes instead of {expected['bytes']}"
            if checksums.checksum(path) != expected["checksum"]:
                return "fails its checksum"
        except FileNotFoundError:
            return MISSING
        except OSError as error:
            return f"cannot be read ({error.strerror})"
        return None

    @contextmanager
    def verified_files(self) -> Iterator[Path]:
        """A temporary folder of links to the manifest's files, for `load_checkpoint` to read instead of this one.

        DeepSpeed demands every rank's file on every node, though it reads only its own. It also takes the folder's
        path for a glob pattern, and would unpickle a stray file that matches.
        """
        with tempfile.TemporaryDirectory() as temporary:
            links = Path(temporary, "checkpoint")
            links.mkdir()
            for name in self.manifest["files"]:
                if (self.path / name).exists():
                    (links / name).symlink_to((self.path / name).absolute())
                else:
                    (links / name).touch()
            yield links

    def client_state(self, device: torch.device) -> dict[str, Any]:
        """What rank 0 passed to `save_checkpoint`. A tensor that was on a GPU comes back on `device`."""
        map_location = {f"cuda:{index}": str(device) for index in range(MAX_GPUS_PER_NODE)}
        return torch.load(self.path / self.manifest["client_state"], map_location, weights_only=False)

    def set_aside(self) -> None:
        """Keep a damaged checkpoint for inspection, under a name that resuming and pruning ignore."""
        if self.path.exists():
            self.path.rename(unused_path(self.path.with_name(f"passed-over-{self.path.name}")))

    def delete(self) -> None:
        """It is hidden first, so that a crash half-way leaves nothing that looks like a damaged checkpoint."""
        hidden = self.path.parent / PARTIAL
        hidden.mkdir(exist_ok=True)
        self.path.rename(hidden / f"old-{self.path.name}")
        shutil.rmtree(hidden)


def local_checkpoints(folder: Path) -> list[SavedCheckpoint]:
    """Those on this node's disk, oldest first."""
    return [SavedCheckpoint(folder / f"checkpoint-{step}") for step in checkpoint_steps(folder)]


def checkpoints_on_any_node(folder: OutputFolder) -> list[SavedCheckpoint]:
    """Oldest first. Every rank calls this, and gets the same list."""
    steps_by_rank = folder.dist.all_gather_object(checkpoint_steps(folder.path))
    steps = sorted(set().union(*steps_by_rank))
    return [SavedCheckpoint(folder.path / f"checkpoint-{step}") for step in steps]
