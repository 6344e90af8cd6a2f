"""Showing the work: what became of the rows, and which of their tokens are trained."""

import itertools
import json
import os
import re
import sys
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from zeroloop.config import Settings, UserError, print_rank0
from zeroloop.dataset.images import ImageRef
from zeroloop.dataset.store import IGNORE_INDEX, TokenizedDataset

SKIPPED = "dropped as malformed"
EXAMPLES = 3


@dataclass
class Tally:
    read: int = 0
    counts: dict[str, int] = field(default_factory=dict)
    places: dict[str, list[tuple[int, str]]] = field(default_factory=dict)  # the first few: source and line

    def count(self, remarks: Iterable[str], source: int, place: str) -> None:
        self.add(Tally(1, dict.fromkeys(remarks, 1), {remark: [(source, place)] for remark in remarks}))

    def add(self, other: "Tally") -> None:
        self.read += other.read
        for remark, count in other.counts.items():
            self.counts[remark] = self.counts.get(remark, 0) + count
            self.places[remark] = (self.places.get(remark, []) + other.places[remark])[:EXAMPLES]

    def lines(self, sources: Sequence[str]) -> list[str]:
        lines = []
        for remark, count in self.counts.items():
            places = [f"{sources[source]}, {at}" if len(sources) > 1 else at for source, at in self.places[remark]]
            lines.append(f"  {count:,} {remark} [{'; '.join(places)}{'; ...' if count > EXAMPLES else ''}]")
        return lines


def print_dataset_report(rows: TokenizedDataset, held_out: TokenizedDataset | None) -> None:
    """Print what was kept, cut and dropped, how long the rows are, and how much of them is trained."""
    lines = origin(rows)
    if held_out and held_out.facts is not rows.facts:
        lines += origin(held_out)
    lines.append(statistics("Training", rows))
    if held_out:
        lines.append(statistics("Held out", held_out))
        if seen := int(np.isin(held_out.entries["digest"], rows.entries["digest"]).sum()):
            lines.append(f"  {seen:,} of them also occur in training, which flatters eval_loss")
    if rows.has_images or (held_out and held_out.has_images):
        lines.append(f"Images are {rows.processor.resizing()}")
    print_rank0("\n".join(lines))


def origin(rows: TokenizedDataset) -> list[str]:
    sources, tally = rows.facts["sources"], Tally(**rows.facts["tally"])
    names = ", ".join(sources[:EXAMPLES]) + (f" and {len(sources) - EXAMPLES} more" if sources[EXAMPLES:] else "")
    kept = rows.facts["kept"]
    return [
        f"Read {tally.read:,} rows from {names}: {kept:,} kept, {tally.read - kept:,} dropped",
        *tally.lines(sources),
    ]


def statistics(title: str, rows: TokenizedDataset) -> str:
    median, most, nearly_all, longest = np.percentile(rows.lengths, [50, 90, 99, 100], method="inverted_cdf")
    return (
        f"{title}: {len(rows):,} rows, {rows.lengths.sum():,} tokens, {rows.num_targets.sum() / rows.lengths.sum():.0%} "
        f"trained. Length: median {median:,}, 90% {most:,}, 99% {nearly_all:,}, longest {longest:,}"
    )


def preview_rows(rows: TokenizedDataset, tokenizer: Any, settings: Settings) -> None:
    """Do what `preview` and `preview_file` ask, on the first rank alone."""
    show_rows(rows, settings.preview, tokenizer)
    if settings.preview_file and os.environ.get("RANK", "0") == "0":
        save_rows(rows, settings.preview_file)


def show_rows(rows: TokenizedDataset, count: int, tokenizer: Any) -> None:
    """Print the first rows, with the trained tokens between ⟦ and ⟧, and in green on a terminal."""
    opening, closing = ("\033[32m⟦", "⟧\033[0m") if sys.stdout.isatty() else ("⟦", "⟧")
    for index in range(min(count, len(rows))):
        print_rank0(f"\n--- Row {index + 1}: {rows.lengths[index]:,} tokens, {rows.num_targets[index]:,} trained")
        for sequence in rows[index]:
            trained = sequence["labels"] != IGNORE_INDEX
            trained[0] = False  # nothing predicts the first token
            pieces = []
            for marked, run in itertools.groupby(
                zip(trained, sequence["input_ids"].tolist(), strict=True), lambda pair: pair[0]
            ):
                text = tokenizer.decode([token for _, token in run], clean_up_tokenization_spaces=False)
                text = counted(text) if "images" in sequence else text
                pieces.append(opening + text + closing if marked else text)
            encoding = sys.stdout.encoding or "utf-8"
            print_rank0("".join(pieces).encode(encoding, "backslashreplace").decode(encoding))


def counted(text: str) -> str:
    """A run of hundreds of image tokens as one, with their count."""
    return re.sub(r"(<[^<>]+>)\1{3,}", lambda same: f"{same[1]}*{same[0].count(same[1])}", text)


def as_json(value: Any) -> Any:
    return value.name if isinstance(value, ImageRef) else value.tolist()


def save_rows(rows: TokenizedDataset, path: str) -> None:
    """Write each sequence as a JSON line of its columns."""
    try:
        os.makedirs(os.path.dirname(path) or ".", exist_ok=True)
        with open(path, "w") as file:
            for index in range(len(rows)):
                for sequence in rows[index]:
                    file.write(json.dumps(sequence, default=as_json) + "\n")
    except OSError as error:
        raise UserError(f"Cannot write preview_file {path}: {error.strerror}. Name another file.") from None
    print_rank0(f"Wrote {len(rows):,} rows to {path}")
