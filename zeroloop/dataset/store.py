"""A tokenized dataset on disk, and reading it through memory maps. `store_writer.py` writes it.

A row is one sequence, or several that stay together, such as a preference pair. The dataset is a folder of flat files:

    column-NAME     one value per token, for all sequences in order: input_ids, labels and any of your own columns
    lengths         one int32 per sequence: its number of tokens
    index           one INDEX_ENTRY per row
    images          each sequence's image references, as JSON
    image-bytes     one int64 per sequence: how many bytes of `images` are its own
    metadata.json   see Metadata; it has a checksum of each file, and one of itself
"""

import copy
import hashlib
import json
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias, TypedDict, cast

import numpy as np

from zeroloop.checkpointing.atomic import read_json
from zeroloop.checkpointing.checksums import checksum, digest
from zeroloop.dataset.image_processor import Processor
from zeroloop.dataset.images import DECODE_THREADS, deserialize_images
from zeroloop.dataset.record import FileStamp, Json

IGNORE_INDEX = -100  # the label of a token that is not trained, as in PyTorch and Transformers

# `input_ids` [T], unshifted `labels` [T], any other per-token arrays [T], and perhaps `images`, a list of ImageRef.
TokenSequence: TypeAlias = dict[str, Any]

METADATA_FILE = "metadata.json"
INDEX_ENTRY = np.dtype(
    [
        ("num_sequences", "<i4"),
        ("num_tokens", "<i4"),
        ("num_targets", "<i4"),
        ("longest_sequence", "<i4"),
        ("largest_id", "<i4"),
        ("digest", "S16"),  # of the row's content
    ]
)
# The dtype in which a column is returned, by NumPy's letter for its kind. Each kind can hold those before it.
DTYPE_BY_KIND = {"b": np.bool_, "i": np.int64, "f": np.float32}


class Metadata(TypedDict):
    num_rows: int
    num_tokens: int
    rows_by_source: list[int]
    file_sizes: dict[str, int]  # in bytes
    checksums: dict[str, str]  # by file
    column_kinds: dict[str, str]  # keys of DTYPE_BY_KIND
    row_counts: dict[str, Json]  # the fields of a RowCounts, for the dataset report
    stop_ids: list[int]  # the tokens that end an answer
    notices: list[str]  # what the readers said about the files, which each later start repeats
    source_labels: list[str]  # the names that the files had then
    # What the tokens depend on besides the cache key. A cache entry is valid while these are unchanged.
    settings_read: dict[str, str]  # the repr of each setting that was read
    image_stamps: dict[str, FileStamp]
    media_folders: list[list[str]] | None  # of each source; None if no image file was looked up


class Part(NamedTuple):
    """One name in `dataset` or `eval_dataset`. It may stand for several sources, such as the files in a folder."""

    name: str
    source_labels: list[str]
    num_samples: int | None = None  # from dataset_info.json


def storage_dtype(column: str) -> str:
    """A user's column may be an integer in one row and a fraction in the next, so it is stored as float64."""
    return "<i4" if column in ("input_ids", "labels") else "<f8"


def write_metadata(folder: Path, metadata: Metadata) -> None:
    (folder / METADATA_FILE).write_text(json.dumps({**metadata, "checksum": digest(metadata)}))


def read_metadata(folder: Path) -> Metadata | None:
    """Returns None if the file is missing, or fails its own checksum."""
    content = read_json(folder / METADATA_FILE) or {}
    saved_checksum = content.pop("checksum", None)
    return cast(Metadata, content) if saved_checksum == digest(content) else None


def has_intact_files(folder: Path, metadata: Metadata) -> bool:
    """This reads every byte, but with a hash that is several times faster than the one of the data files."""
    try:
        return all(checksum(folder / name) == saved for name, saved in metadata["checksums"].items())
    except OSError:
        return False


def offsets_from_sizes(sizes: np.ndarray) -> np.ndarray:
    """[N] sizes -> [N + 1] offsets, so that item i spans offsets[i] to offsets[i + 1]."""
    return np.concatenate([[0], np.cumsum(sizes, dtype=np.int64)])


class TokenizedDataset:
    """Tokenized rows, memory-mapped from the cache. `dataset[i]` is row i's list of sequences.

    A sequence with images lists references to them under `images`. They are decoded when it is collated.
    """

    def __init__(
        self,
        folder: Path,
        metadata: Metadata,
        parts: Sequence[Part],
        processor: Processor | None = None,
        released_rules: bool = False,
    ) -> None:
        self.metadata = metadata
        self.parts = parts
        self.source_labels = [label for part in parts for label in part.source_labels]
        self.released_rules = released_rules  # see released_rules.py
        self.processor = processor
        self.stop_ids = set(metadata["stop_ids"])

        self.columns: dict[str, np.ndarray] = {}  # each [total tokens]
        for name in metadata["column_kinds"]:
            mapped = np.memmap(folder / f"column-{name}", storage_dtype(name), "r")
            self.columns[name] = np.asarray(mapped)  # a plain view, since slicing a memmap is several times slower
        self.token_offsets = offsets_from_sizes(np.fromfile(folder / "lengths", "<i4"))  # [total sequences + 1]

        self.has_images = metadata["file_sizes"]["images"] > 0
        if self.has_images:
            self.image_refs = np.memmap(folder / "images", np.uint8, "r")
            self.image_offsets = offsets_from_sizes(np.fromfile(folder / "image-bytes", "<i8"))

        entries = np.fromfile(folder / "index", INDEX_ENTRY)
        part_of_source = [index for index, part in enumerate(parts) for _ in part.source_labels]
        part_indices = np.repeat(np.array(part_of_source, np.int32), metadata["rows_by_source"])
        self.set_rows(entries, offsets_from_sizes(entries["num_sequences"])[:-1], part_indices)
        self.stored_part_sizes = self.part_sizes()  # `select` leaves these as they are

    def set_rows(self, entries: np.ndarray, first_sequence: np.ndarray, part_indices: np.ndarray) -> None:
        """Set which of the stored rows this dataset holds, and everything that follows from that."""
        self.entries = entries  # [rows] of INDEX_ENTRY
        self.first_sequence = first_sequence  # [rows], each row's first sequence in the files
        self.part_indices = part_indices  # [rows], into `parts`
        self.lengths = entries["num_tokens"].astype(np.int64)  # [rows]
        self.num_targets = entries["num_targets"].astype(np.int64)  # [rows], the tokens that count in the loss
        self.longest = int(entries["longest_sequence"].max(initial=0))  # the length of the longest single sequence
        self.largest_id = int(entries["largest_id"].max(initial=0))
        # A hash of the rows' content and order. A resumed run is matched by it, so its definition must never change.
        self.fingerprint = hashlib.sha256(entries["digest"].tobytes()).hexdigest()

    def select(self, indices: np.ndarray) -> "TokenizedDataset":
        """A view of these rows only, which may repeat. They keep the order that they have in this dataset."""
        indices = np.sort(indices)
        subset = copy.copy(self)
        subset.set_rows(self.entries[indices], self.first_sequence[indices], self.part_indices[indices])
        return subset

    def part_sizes(self) -> list[int]:
        """How many of its rows come from each of `parts`."""
        return np.bincount(self.part_indices, minlength=len(self.parts)).tolist()

    def select_part(self, index: int) -> "TokenizedDataset":
        return self.select(np.flatnonzero(self.part_indices == index))

    def __len__(self) -> int:
        return len(self.entries)

    def __getitem__(self, index: int) -> list[TokenSequence]:
        first = int(self.first_sequence[index])
        num_sequences = int(self.entries["num_sequences"][index])
        return [self.read_sequence(sequence_index) for sequence_index in range(first, first + num_sequences)]

    def read_sequence(self, sequence_index: int) -> TokenSequence:
        start, end = self.token_offsets[sequence_index : sequence_index + 2].tolist()
        sequence: TokenSequence = {}
        for name, kind in self.metadata["column_kinds"].items():
            sequence[name] = self.columns[name][start:end].astype(DTYPE_BY_KIND[kind])

        if self.has_images:
            start, end = self.image_offsets[sequence_index : sequence_index + 2].tolist()
            if end > start:
                sequence["images"] = deserialize_images(self.image_refs[start:end].tobytes(), self.processor)
        return sequence

    def check_images(self) -> None:
        """Decode every image once, so that a damaged one raises DamagedImage before training starts."""
        if not self.has_images:
            return

        def decode_row(index: int) -> None:
            for sequence in self[index]:
                for image in sequence.get("images", ()):
                    image.decode()

        with ThreadPoolExecutor(DECODE_THREADS) as pool:
            list(pool.map(decode_row, range(len(self))))  # reading the results raises any thread's error
