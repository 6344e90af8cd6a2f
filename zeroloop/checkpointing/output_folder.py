"""The run's output_dir, which may be one shared folder or a folder on each node's own disk."""

import os
import shutil
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TypeVar

from zeroloop.checkpointing import write_errors
from zeroloop.checkpointing.atomic import commit_folder, fsync, fsync_tree, unused_path
from zeroloop.checkpointing.manifest import PARTIAL, checkpoint_steps
from zeroloop.config import UserError
from zeroloop.distributed.context import DistContext

T = TypeVar("T")


class OutputFolder:
    """Each disk has one writer rank, which makes the changes that must happen once. Every rank calls every method."""

    def __init__(self, path: Path, dist: DistContext) -> None:
        self.path = path
        self.dist = dist
        self.writer_ranks: list[int] = []  # for each rank, the writer on its disk
        self.stop_requested: Callable[[], bool] = lambda: False  # it ends a wait for space

    @property
    def is_writer(self) -> bool:
        return self.writer_ranks[self.dist.rank] == self.dist.rank

    def create(self) -> None:
        """Make the folder, and find out which nodes share it: each leaves a marker file and looks for the others'."""
        dist = self.dist
        nonce = dist.broadcast_object(uuid.uuid4().hex)
        markers = {node: self.path / f".node-{node}-{nonce}" for node in dist.nodes}

        def leave_marker() -> None:
            with self.explain_write_errors():
                self.path.mkdir(parents=True, exist_ok=True)
                markers[dist.node].touch()

        try:
            dist.raise_on_all_ranks(leave_marker)
            visible_nodes = [node for node, marker in markers.items() if marker.exists()]
            self.writer_ranks = dist.all_gather_object(min(visible_nodes))
        finally:
            if dist.local_rank == 0 and os.path.exists(markers[dist.node]):
                markers[dist.node].unlink()

    def on_writers(self, function: Callable[..., T], *args: object) -> T | None:
        """Call `function` once for each disk. The other ranks wait, and get None."""

        def call() -> T | None:
            with self.explain_write_errors():
                return function(*args) if self.is_writer else None

        return self.dist.raise_on_all_ranks(call)

    @contextmanager
    def explain_write_errors(self) -> Iterator[None]:
        """Turn a failed write into a UserError. It is not a collective."""
        try:
            yield
        except Exception as error:
            if not write_errors.is_write_error(error):
                raise
            reason = write_errors.describe(write_errors.error_number(error, self.path))
            steps = checkpoint_steps(self.path) if os.path.isdir(self.path) else []
            if steps:
                loss = f"Its checkpoints are intact, and any steps after checkpoint-{steps[-1]} are lost."
            else:
                loss = "It holds no checkpoint, so any steps so far are lost."
            raise UserError(
                f"Cannot write to {self.path}: {reason}. {loss} "
                "Free some space, or move the folder to where it can be written, and start again."
            ) from None

    def retrying(self, write: Callable[..., T], *args: object) -> T:
        """Call `write`, and if the disk is full, wait a while for space. It is not a collective."""
        return write_errors.retry_write(lambda: write(*args), self.path, self.stop_requested)

    def fill(self, draft: Path, write: Callable[..., None], *args: object) -> None:
        """Call `write(draft, *args)` once for each disk. On a full disk, wait for space and try again."""

        def write_afresh() -> None:
            for path in draft.iterdir():  # what a failed try has left
                if path.is_dir():
                    shutil.rmtree(path)
                else:
                    path.unlink()
            write(draft, *args)

        self.on_writers(self.retrying, write_afresh)

    def has_room_for(self, shared_bytes: int, bytes_on_each_disk: int) -> bool:
        """Whether every disk can take its part of `shared_bytes`, and `bytes_on_each_disk` besides."""
        needed = shared_bytes // len(set(self.writer_ranks)) + bytes_on_each_disk
        return min(self.dist.all_gather_object(shutil.disk_usage(self.path).free)) >= needed

    @contextmanager
    def staged(self, name: str, log: Path) -> Iterator[Path]:
        """A hidden folder for all ranks to fill. It is renamed to `name` only when it is on every node's disk.

        The `log` reaches the disk first, since a resume does not write the lines of saved steps again.
        """
        draft = self.path / PARTIAL / name

        def flush() -> None:
            fsync_tree(draft)
            for path in (draft.parent, log, self.path):
                fsync(path)

        self.on_writers(self.retrying, lambda: draft.mkdir(parents=True))
        try:
            with self.explain_write_errors():
                yield draft
            self.dist.barrier()
            self.on_writers(flush)
        except UserError:
            shutil.rmtree(draft, ignore_errors=True)  # on a full disk, this makes room for status.json
            raise
        self.on_writers(commit, self.path, name)
        self.on_writers(shutil.rmtree, draft.parent)


def commit(folder: Path, name: str) -> None:
    """Publish a finished draft under its name. Whatever had that name is kept under another."""
    target = folder / name
    if target.exists():
        target.rename(unused_path(folder / f"replaced-{name}"))
    commit_folder(folder / PARTIAL / name, target)
