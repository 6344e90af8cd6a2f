"""Writing the files of a tokenized dataset, whose layout `store.py` describes.

Worker processes validate and serialize rows into a RowBuffer. The main process appends the buffers to the files.
"""

import hashlib
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from pathlib import Path
from typing import BinaryIO

import numpy as np

from zeroloop.config import UserError
from zeroloop.dataset.images import serialize_images
from zeroloop.dataset.record import BadRow
from zeroloop.dataset.store import DTYPE_BY_KIND, IGNORE_INDEX, INDEX_ENTRY, TokenSequence, storage_dtype


@dataclass
class RowBuffer:
    """Some serialized rows: the bytes to append to each file."""

    files: dict[str, bytearray] = field(default_factory=dict)
    column_kinds: dict[str, str] = field(default_factory=dict)

    def add_rows(self, rows: Sequence[Sequence[TokenSequence]]) -> int:
        """Serialize one record's rows, and return how many were added. If one is malformed, none is."""
        arrays_by_row = [[validate_sequence(sequence) for sequence in row] for row in rows]
        return sum(map(self.add_row, rows, arrays_by_row))

    def add_row(self, sequences: Sequence[TokenSequence], arrays_by_sequence: list[dict[str, np.ndarray]]) -> bool:
        """Returns False, and adds nothing, if none of the row's tokens is trained."""
        num_targets = sum(np.count_nonzero(arrays["labels"][1:] != IGNORE_INDEX) for arrays in arrays_by_sequence)
        if not num_targets:
            return False

        # A resumed run is matched by its rows' digests, so the bytes that enter this hash must never change.
        sha256 = hashlib.sha256()
        lengths = []
        largest_id = 0
        for sequence, arrays in zip(sequences, arrays_by_sequence, strict=True):
            length = len(arrays["input_ids"])
            lengths.append(length)
            largest_id = max(largest_id, arrays["input_ids"].max(), arrays["labels"].max())
            kinds = {name: column_kind(values) for name, values in arrays.items()}
            self.column_kinds = merge_column_kinds(self.column_kinds, kinds)

            for name in sorted(arrays):
                column_bytes = arrays[name].astype(storage_dtype(name)).tobytes()
                sha256.update(f"{name} {length}\n".encode() + column_bytes)
                self.append(f"column-{name}", column_bytes)

            images = sequence.get("images", ())
            sha256.update("".join(image.digest for image in images).encode())
            image_refs = serialize_images(images)
            self.append("images", image_refs)
            self.append("image-bytes", len(image_refs).to_bytes(8, "little"))

        digest = sha256.digest()[: INDEX_ENTRY["digest"].itemsize]
        entry = (len(sequences), sum(lengths), num_targets, max(lengths), largest_id, digest)
        self.append("index", np.array([entry], INDEX_ENTRY).tobytes())
        self.append("lengths", np.array(lengths, "<i4").tobytes())
        return True

    def append(self, file_name: str, content: bytes) -> None:
        self.files.setdefault(file_name, bytearray()).extend(content)


class StoreWriter(ExitStack):
    """Appends RowBuffers to a folder's files. As a context manager, it closes them."""

    def __init__(self, folder: Path) -> None:
        super().__init__()
        self.folder = folder
        self.files: dict[str, BinaryIO] = {}
        self.column_kinds: dict[str, str] = {}

    def write(self, buffer: RowBuffer) -> None:
        self.column_kinds = merge_column_kinds(self.column_kinds, buffer.column_kinds)
        for name, content in buffer.files.items():
            if name not in self.files:
                self.files[name] = self.enter_context((self.folder / name).open("wb"))
            self.files[name].write(content)

    def file_sizes(self) -> dict[str, int]:
        return {name: file.tell() for name, file in self.files.items()}


def column_kind(values: np.ndarray) -> str:
    """NumPy's letter for the kind of the values, with unsigned integers counted as integers."""
    return "i" if values.dtype.kind == "u" else values.dtype.kind


def merge_column_kinds(earlier: dict[str, str], new: dict[str, str]) -> dict[str, str]:
    """For each column, the kind that can hold both its earlier and its new values. The columns must be the same."""
    if not new or new == earlier:
        return earlier
    if not earlier:
        return new
    if new.keys() != earlier.keys():
        raise UserError(f"data.py gave one sequence {sorted(earlier)} and another {sorted(new)}. Give all the same.")
    narrowest_first = list(DTYPE_BY_KIND)
    return {name: max(kind, earlier[name], key=narrowest_first.index) for name, kind in new.items()}


def validate_sequence(sequence: TokenSequence) -> dict[str, np.ndarray]:
    """The sequence's per-token columns as arrays. An edited `encode` may return anything, so they are checked."""
    arrays = {name: np.asarray(values) for name, values in sequence.items() if name != "images"}
    if not has_valid_columns(arrays):
        columns = ", ".join(f"{name}: {values.dtype}{list(values.shape)}" for name, values in arrays.items())
        raise BadRow(
            f"data.py made a sequence of {columns}. "
            "It needs input_ids and labels, and a number per token in each column."
        )
    labels = arrays["labels"]
    check_token_ids("input_ids", arrays["input_ids"])
    check_token_ids("labels", labels[labels != IGNORE_INDEX])
    return arrays


def has_valid_columns(arrays: Mapping[str, np.ndarray]) -> bool:
    if "input_ids" not in arrays or "labels" not in arrays:
        return False
    shape = arrays["input_ids"].shape
    if len(shape) != 1 or shape[0] == 0:
        return False
    for name, values in arrays.items():
        is_numeric = column_kind(values) in DTYPE_BY_KIND
        is_safe_name = name.isidentifier()  # it becomes part of a file name
        if values.shape != shape or not is_numeric or not is_safe_name:
            return False
    return True


def check_token_ids(column: str, token_ids: np.ndarray) -> None:
    invalid = token_ids[(token_ids < 0) | (token_ids % 1 != 0)]
    if len(invalid):
        raise BadRow(
            f"data.py made a sequence whose {column} holds {invalid[0]}, which is no token id. "
            f"Mark an untrained token with {IGNORE_INDEX} in labels, and keep other numbers in a column of their own."
        )
