"""Fingerprints of files by their content. Large files are sampled, since hashing a whole model would take minutes.

These are saved in every run's identity, so their results must never change.
"""

import json
import struct
from pathlib import Path
from typing import IO, NamedTuple

from zeroloop.checkpointing.checksums import BLOCK_BYTES, checksum, digest

TensorFingerprint = tuple[str, list[int], str]  # the dtype, the shape, and a digest of samples of the data

SAMPLE_BYTES = 1024
SAMPLES_PER_TENSOR = 4
SAMPLES_PER_FILE = 4096
HEADER_SIZE_BYTES = 8  # a safetensors file starts with the size of its JSON header, as a little-endian uint64


class TensorRange(NamedTuple):
    dtype: str
    shape: list[int]
    start: int  # in the file
    size: int  # in bytes


def tensor_ranges(path: Path) -> dict[str, TensorRange]:
    """Where each tensor lies in a safetensors file. Raises ValueError if the file does not hold them all."""
    file_size = path.stat().st_size
    with path.open("rb") as file:
        (header_size,) = struct.unpack("<Q", file.read(HEADER_SIZE_BYTES))
        data_start = HEADER_SIZE_BYTES + header_size
        header = json.loads(file.read(header_size)) if data_start <= file_size else {}
    ranges = {}
    for name, entry in header.items():
        if name != "__metadata__":
            begin, end = entry["data_offsets"]
            ranges[name] = TensorRange(entry["dtype"], entry["shape"], data_start + begin, end - begin)
    if max((tensor.start + tensor.size for tensor in ranges.values()), default=data_start) > file_size:
        raise ValueError(f"{path} is cut short, or is not a safetensors file.")
    return ranges


def tensor_fingerprints(path: Path) -> dict[str, TensorFingerprint]:
    """One for each tensor in a safetensors file, so that it does not matter how a model is split into files."""
    with path.open("rb") as file:
        return {
            name: (dtype, shape, digest_of_samples(file, start, size, SAMPLES_PER_TENSOR))
            for name, (dtype, shape, start, size) in tensor_ranges(path).items()
        }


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
        contents.append([file_fingerprint(file) for file in files_at(name)] or [str(Path(name))])
    return digest(contents)


def files_at(name: str) -> list[Path]:
    """The file of that name, or those in the folder of that name."""
    path = Path(name)
    return [file for file in (path, *sorted(path.rglob("*"))) if file.is_file()]


def file_fingerprint(path: Path) -> str:
    is_large = path.stat().st_size > BLOCK_BYTES
    return sampled_file_fingerprint(path) if is_large else checksum(path)
