"""Files that survive a power cut, and their checksums. Nothing here imports torch."""

import itertools
import json
import os
import uuid
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

import xxhash

BLOCK = 64 * 2**20  # part of the checkpoint format: a file's checksum is that of its blocks' checksums
READ = 2**20  # small enough to be hashed while it is still in the processor's cache


def sync(path: Path) -> None:
    """Wait until a file's bytes, or a folder's names, are on the disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


@contextmanager
def replacing(path: Path, durable: bool = True) -> Iterator[IO[bytes]]:
    """Write a file so that a reader finds all of the old content or all of the new."""
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f".{path.name}.{uuid.uuid4().hex[:8]}.draft")
    try:
        with draft.open("wb") as file:
            yield file
        if durable:
            sync(draft)
        draft.replace(path)
        if durable:
            sync(path.parent)
    finally:
        draft.unlink(missing_ok=True)


def write_text(path: Path, text: str, durable: bool = True) -> None:
    with replacing(path, durable) as file:
        file.write(text.encode())


def read_json(path: Path) -> dict[str, Any] | None:
    """The object in a file, or None if the file is missing or damaged."""
    try:
        content = json.loads(path.read_bytes())
    except (OSError, ValueError):
        return None
    return content if isinstance(content, dict) else None


def unused(path: Path) -> Path:
    """The first of path-1, path-2 and so on that does not exist."""
    return next(other for count in itertools.count(1) if not (other := Path(f"{path}-{count}")).exists())


def digest(value: Any) -> str:
    """A checksum of bytes, or of anything that JSON can hold."""
    return xxhash.xxh3_128_hexdigest(value if isinstance(value, bytes) else json.dumps(value, sort_keys=True).encode())


def checksum(path: Path) -> str:
    def of_block(start: int) -> bytes:
        hasher, buffer = xxhash.xxh3_128(), memoryview(bytearray(READ))
        with path.open("rb") as file:
            file.seek(start)
            for _ in range(BLOCK // READ):
                hasher.update(buffer[: file.readinto(buffer)])
        return hasher.digest()

    with ThreadPoolExecutor(min(16, os.cpu_count() or 1)) as pool:
        return digest(b"".join(pool.map(of_block, range(0, path.stat().st_size, BLOCK))))


def sync_and_checksum(paths: Iterable[Path]) -> dict[Path, str]:
    """The files are hashed from memory while the disk is still writing them, which hides most of the cost."""
    paths = list(paths)
    with ThreadPoolExecutor() as pool:
        synced = pool.map(sync, paths)
        checksums = {path: checksum(path) for path in paths}
        list(synced)  # raises what a sync raised
    return checksums
