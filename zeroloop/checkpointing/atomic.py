"""Atomic writes: after a crash or a power cut, a file or folder is either whole or absent. No torch is imported."""

import itertools
import json
import os
import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any


def fsync(path: Path) -> None:
    """Wait until a file's bytes, or a folder's entries, are on the disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def fsync_tree(folder: Path) -> None:
    for path in (*folder.rglob("*"), folder):
        fsync(path)


@contextmanager
def atomic_file(path: Path, durable: bool = True) -> Iterator[IO[bytes]]:
    """Open a file for writing. A reader sees all of the old content or all of the new."""
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f".{path.name}.{uuid.uuid4().hex[:8]}.draft")
    try:
        with draft.open("wb") as file:
            yield file
        if durable:
            fsync(draft)
        draft.replace(path)
        if durable:
            fsync(path.parent)
    finally:
        draft.unlink(missing_ok=True)


def write_text(path: Path, text: str, durable: bool = True) -> None:
    with atomic_file(path, durable) as file:
        file.write(text.encode())


def read_json(path: Path) -> dict[str, Any] | None:
    """The JSON object in a file, or None if the file is missing or damaged."""
    try:
        content = json.loads(path.read_bytes())
    except (OSError, ValueError):
        return None
    return content if isinstance(content, dict) else None


@contextmanager
def draft_folder(draft: Path) -> Iterator[Path]:
    """An empty folder to fill and then pass to `commit_folder`. If it is not committed, it is deleted."""
    shutil.rmtree(draft, ignore_errors=True)  # left by a process that was killed
    draft.mkdir(parents=True)
    try:
        yield draft
    finally:
        shutil.rmtree(draft, ignore_errors=True)


def commit_folder(draft: Path, target: Path) -> None:
    """Flush a finished folder to the disk, then publish it by one rename. `target` must be absent or empty."""
    fsync_tree(draft)
    draft.replace(target)
    fsync(target.parent)


def unused_path(path: Path) -> Path:
    """The first of path-1, path-2 and so on that does not exist."""
    candidates = (Path(f"{path}-{number}") for number in itertools.count(1))
    return next(candidate for candidate in candidates if not candidate.exists())
