"""Prepared rows on disk: one flat file per column, and an index with an entry per row."""

import hashlib
import json
import os
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from copy import copy
from dataclasses import dataclass, field
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np

from zeroloop.config import UserError
from zeroloop.dataset.images import DECODERS, dump_pictures, load_pictures
from zeroloop.dataset.record import BadRow

IGNORE_INDEX = -100
ENTRY = np.dtype(
    [(name, "<i4") for name in ("sequences", "length", "trained", "longest", "largest_id")] + [("digest", "S16")]
)
READ_AS = {"b": np.bool_, "i": np.int64, "f": np.float32}  # in the order in which one kind can hold another


def stored_as(column: str) -> str:
    """A column of the user's may be whole in one row and fractional in the next; a double holds both."""
    return "<i4" if column in ("input_ids", "labels") else "<f8"


@dataclass
class Block:
    """Some rows, ready to be appended to each file."""

    files: dict[str, bytearray] = field(default_factory=dict)
    kinds: dict[str, str] = field(default_factory=dict)

    def add(self, row: Sequence[Mapping[str, Any]]) -> bool:
        """Append a row, unless none of its tokens is trained."""
        sequences = [checked(sequence) for sequence in row]
        trained = sum(np.count_nonzero(sequence["labels"][1:] != IGNORE_INDEX) for sequence in sequences)
        if not trained:
            return False
        # Saved runs are recognised by this digest, so what enters it must never change.
        digest, lengths = hashlib.sha256(), [len(sequence["input_ids"]) for sequence in sequences]
        for sequence, length, given in zip(sequences, lengths, row, strict=True):
            self.widen({name: values.dtype.kind.replace("u", "i") for name, values in sequence.items()})
            for name in sorted(sequence):
                raw = sequence[name].astype(stored_as(name)).tobytes()
                digest.update(f"{name} {length}\n".encode() + raw)
                self.append(f"column-{name}", raw)
            pictures = given.get("images", ())
            digest.update("".join(picture.digest for picture in pictures).encode())
            self.append("images", listed := dump_pictures(pictures))
            self.append("image-bytes", len(listed).to_bytes(8, "little"))
        largest = max(max(sequence["input_ids"].max(), sequence["labels"].max()) for sequence in sequences)
        entry = len(sequences), sum(lengths), trained, max(lengths), largest, digest.digest()[:16]
        self.append("index", np.array([entry], ENTRY).tobytes())
        self.append("lengths", np.array(lengths, "<i4").tobytes())
        return True

    def append(self, name: str, raw: bytes) -> None:
        self.files.setdefault(name, bytearray()).extend(raw)

    def widen(self, kinds: dict[str, str]) -> None:
        if kinds and kinds != self.kinds:
            if self.kinds and kinds.keys() != self.kinds.keys():
                raise UserError(
                    f"data.py gave one sequence {sorted(self.kinds)} and another {sorted(kinds)}. Give all the same."
                )
            self.kinds = {
                name: max(kind, self.kinds.get(name, "b"), key=list(READ_AS).index) for name, kind in kinds.items()
            }


def checked(sequence: Mapping[str, Any]) -> dict[str, np.ndarray]:
    arrays = {name: np.asarray(values) for name, values in sequence.items() if name != "images"}
    shapes = {values.shape for values in arrays.values()}
    numeric = all(values.dtype.kind in "biuf" and name.isidentifier() for name, values in arrays.items())
    aligned = len(shapes) == 1 and all(len(shape) == 1 and shape[0] for shape in shapes)
    if not ({"input_ids", "labels"} <= arrays.keys() and numeric and aligned):
        found = ", ".join(f"{name}: {values.dtype}{list(values.shape)}" for name, values in arrays.items())
        raise BadRow(
            f"data.py made a sequence of {found}. It needs input_ids and labels, and a number per token in each column."
        )
    for name, ids in (
        ("input_ids", arrays["input_ids"]),
        ("labels", arrays["labels"][arrays["labels"] != IGNORE_INDEX]),
    ):
        if len(odd := ids[(ids < 0) | (ids % 1 != 0)]):
            raise BadRow(
                f"data.py made a sequence whose {name} holds {odd[0]}, which is no token. "
                f"Mark an untrained token with {IGNORE_INDEX} in labels, and keep other numbers in a column of their own."
            )
    return arrays


class Writer(ExitStack):
    def __init__(self, folder: Path) -> None:
        super().__init__()
        self.folder, self.columns, self.files = folder, Block(), dict[str, Any]()

    def write(self, block: Block) -> None:
        self.columns.widen(block.kinds)
        for name, raw in block.files.items():
            if name not in self.files:
                self.files[name] = self.enter_context((self.folder / name).open("wb"))
            self.files[name].write(raw)

    def finish(self, facts: dict[str, Any]) -> dict[str, Any]:
        sizes = {name: file.tell() for name, file in self.files.items()}
        for file in self.files.values():
            file.flush()
            os.fsync(file.fileno())
        facts = facts | {"sizes": sizes, "kinds": self.columns.kinds, "kept": sizes["index"] // ENTRY.itemsize}
        (self.folder / "facts.json").write_text(json.dumps(facts))
        return facts


def read_facts(folder: Path) -> dict[str, Any] | None:
    """What is known of a folder's rows, if the folder is whole."""
    try:
        facts: dict[str, Any] = json.loads((folder / "facts.json").read_text())
        return facts if all((folder / name).stat().st_size == size for name, size in facts["sizes"].items()) else None
    except (OSError, ValueError):
        return None


class TokenizedDataset:
    """Prepared rows, mapped from the cache. `rows[i]` is a list of sequences, each a dict of per-token arrays.

    A sequence with images also lists them under `images`. They are decoded only when a batch is made of it.
    """

    def __init__(self, folder: Path, facts: dict[str, Any], processor: Any = None) -> None:
        self.facts, self.stop_ids, self.processor = facts, set(facts["stop_ids"]), processor
        self.has_images = facts["sizes"]["images"] > 0
        if self.has_images:
            self.pictures = np.memmap(folder / "images", np.uint8, "r")
            self.picture_bounds = np.concatenate([[0], np.cumsum(np.fromfile(folder / "image-bytes", "<i8"))])
        # Plain views, since slicing a memmap is several times slower.
        self.columns = {
            name: np.asarray(np.memmap(folder / f"column-{name}", stored_as(name), "r")) for name in facts["kinds"]
        }
        self.bounds = np.concatenate([[0], np.cumsum(np.fromfile(folder / "lengths", "<i4"), dtype=np.int64)])
        entries = np.fromfile(folder / "index", ENTRY)
        self.choose(entries, np.cumsum(entries["sequences"], dtype=np.int64) - entries["sequences"])

    def choose(self, entries: np.ndarray, first_sequence: np.ndarray) -> None:
        self.entries, self.first_sequence = entries, first_sequence
        self.lengths = entries["length"].astype(np.int64)  # tokens in each row
        self.num_targets = entries["trained"].astype(np.int64)  # of those, the ones that are predicted and trained
        self.longest = int(entries["longest"].max(initial=0))  # the longest single sequence
        self.largest_id = int(entries["largest_id"].max(initial=0))
        self.fingerprint = hashlib.sha256(entries["digest"].tobytes()).hexdigest()  # of the content, in order

    def select(self, indices: np.ndarray) -> "TokenizedDataset":
        """These rows alone, in the order of the files."""
        chosen, indices = copy(self), np.sort(indices)
        chosen.choose(self.entries[indices], self.first_sequence[indices])
        return chosen

    def __len__(self) -> int:
        return len(self.entries)

    def __getitem__(self, index: int) -> list[dict[str, Any]]:
        first, kinds = self.first_sequence[index], self.facts["kinds"]
        bounds = self.bounds[first : first + self.entries["sequences"][index] + 1].tolist()
        sequences: list[dict[str, Any]] = [
            {name: values[start:end].astype(READ_AS[kinds[name]]) for name, values in self.columns.items()}
            for start, end in pairwise(bounds)
        ]
        for number, sequence in enumerate(sequences, first) if self.has_images else ():
            if listed := self.pictures[slice(*self.picture_bounds[number : number + 2])].tobytes():
                sequence["images"] = load_pictures(listed, self.processor)
        return sequences

    def check_images(self) -> None:
        """Decode every image now, so that a damaged one is known."""

        def check(index: int) -> None:
            for sequence in self[index]:
                for picture in sequence.get("images", ()):
                    picture.decode()

        with ThreadPoolExecutor(DECODERS) as pool:
            list(pool.map(check, range(len(self)) if self.has_images else ()))
