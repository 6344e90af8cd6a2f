"""Checksums of files and of JSON values. They are part of the checkpoint format, so they must never change."""

import json
import os
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import xxhash

from zeroloop.checkpointing.atomic import fsync

BLOCK_BYTES = 64 * 2**20  # a file's checksum is the digest of its blocks' digests, so that threads can share the work
READ_BYTES = 2**20  # small enough to be hashed while it is still in the CPU's cache


def digest(value: object) -> str:
    """A checksum of bytes, or of anything that JSON can hold."""
    if isinstance(value, bytes):
        return xxhash.xxh3_128_hexdigest(value)
    return xxhash.xxh3_128_hexdigest(json.dumps(value, sort_keys=True).encode())


def checksum(path: Path) -> str:
    block_starts = range(0, path.stat().st_size, BLOCK_BYTES)
    with ThreadPoolExecutor(min(16, os.cpu_count() or 1)) as pool:
        return digest(b"".join(pool.map(lambda start: range_digest(path, start, BLOCK_BYTES), block_starts)))


def range_digest(path: Path, start: int, size: int) -> bytes:
    """Of `size` bytes from `start`, or of as many as the file has."""
    hasher = xxhash.xxh3_128()
    buffer = memoryview(bytearray(READ_BYTES))
    with path.open("rb") as file:
        file.seek(start)
        for offset in range(0, size, READ_BYTES):
            bytes_read = file.readinto(buffer[: size - offset])
            hasher.update(buffer[:bytes_read])
    return hasher.digest()


def sync_and_checksum(paths: Sequence[Path]) -> dict[Path, str]:
    """Hash the files from the page cache while the disk is still writing them, which hides most of the cost."""
    with ThreadPoolExecutor() as pool:
        synced = pool.map(fsync, paths)
        checksums = {path: checksum(path) for path in paths}
        list(synced)  # raises what an fsync raised
    return checksums
