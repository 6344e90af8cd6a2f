"""Fingerprints of files by their content. Large files are sampled, since hashing a whole model would take minutes.

These are saved in every run's identity, so their results must never change.
"""

import json
import struct
from pathlib import Path
from typing import IO

from zeroloop.checkpointing.checksums import BLOCK_BYTES, checksum, digest

TensorFingerprint = tuple[str, list[int], str]  # the dtype, the shape, and a digest of samples of the data

SAMPLE_BYTES = 1024
SAMPLES_PER_TENSOR = 4
SAMPLES_PER_FILE = 4096
HEADER_SIZE_BYTES = 8  # a safetensors file starts with the size of its JSON header, as a little-endian uint64


def tensor_fingerprints(path: Path) -> dict[str, TensorFingerprint]:
    """One for each tensor in a safetensors file, so that it does not matter how a model is split into files."""
    file_size = path.stat().st_size
    with path.open("rb") as file:
        (header_size,) = struct.unpack("<Q", file.read(HEADER_SIZE_BYTES))
        data_start = HEADER_SIZE_BYTES + header_size
        header = json.loads(file.read(header_size)) if data_start <= file_size else {}
        offsets = {name: entry["data_offsets"] for name, entry in header.items() if name != "__metadata__"}
        data_size = max((end for _, end in offsets.values()), default=0)
        if data_start + data_size > file_size:
            raise ValueError(f"{path} is cut short, or is not a safetensors file.")

        fingerprints = {}
        for name, (begin, end) in offsets.items():
            samples = digest_of_samples(file, data_start + begin, end - begin, SAMPLES_PER_TENSOR)
            fingerprints[name] = (header[name]["dtype"], header[name]["shape"], samples)
    return fingerprints


def sampled_file_fingerprint(path: Path) -> str:
    with path.open("rb") as file:
        return digest_of_samples(file, 0, path.stat().st_size, SAMPLES_PER_FILE)


def digest_of_samples(file: IO[bytes], start: int, size: int, samples: int) -> str:
    """A digest of `size`, and of about `samples` evenly spaced pieces of the `size` bytes from `start`."""
    pieces = [str(size).encode()]
    stride = max(SAMPLE_BYTES, size // samples)
    for offset in range(0, size, stride):
        file.seek(start + offset)
        pieces.append(file.read(min(SAMPLE_BYTES, size - offset)))
    return digest(b"".join(pieces))


def path_fingerprint(names: str | list[str]) -> str:
    """A digest of these files and folders. For a name that has no files, such as one on the Hub, the name counts."""
    if isinstance(names, str):
        names = [names]
    contents = []
    for name in names:
        path = Path(name)
        files = [file for file in (path, *sorted(path.rglob("*"))) if file.is_file()]
        contents.append([file_fingerprint(file) for file in files] or [str(path)])
    return digest(contents)


def file_fingerprint(path: Path) -> str:
    is_large = path.stat().st_size > BLOCK_BYTES
    return sampled_file_fingerprint(path) if is_large else checksum(path)
