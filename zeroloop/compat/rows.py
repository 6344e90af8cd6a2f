"""The names that release 0.1.0 exported as `zeroloop.rows`, with their released parameter names."""

from __future__ import annotations

from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar, cast

import numpy as np

from zeroloop.compat.aliases import alias
from zeroloop.config import Settings, UserError
from zeroloop.dataset import report as dataset_report
from zeroloop.dataset.cache import tokenize_dataset
from zeroloop.dataset.chat.masks import Answer
from zeroloop.dataset.chat.tokenizer import ChatTokenizer
from zeroloop.dataset.formats import Conversation
from zeroloop.dataset.formats import parse_example as recognise
from zeroloop.dataset.images import ImageRef
from zeroloop.dataset.packing import assign_micro_batches
from zeroloop.dataset.prefetch import prefetch as ahead
from zeroloop.dataset.record import BadRow, Record
from zeroloop.dataset.row_counts import RowCounts
from zeroloop.dataset.sampling import asks_for_mix
from zeroloop.dataset.shuffle import seeded_permutation as shuffled
from zeroloop.dataset.store import IGNORE_INDEX as UNTRAINED
from zeroloop.dataset.store import Metadata, Part, TokenizedDataset
from zeroloop.dataset.tokenization import EncodeFunction

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase, ProcessorMixin

__all__ = [
    "UNTRAINED",
    "BadRow",
    "Conversation",
    "Encoder",
    "Record",
    "Rows",
    "ahead",
    "deal",
    "prepare",
    "preview_rows",
    "recognise",
    "report",
    "shuffled",
    "stopping_at_damage",
]

T = TypeVar("T")

# The readers make each record, not the user's code, so a subclass could not carry these.
RENAMED_IN_RECORD = {"names": "column_map", "place": "location", "folders": "media_folders", "files": "image_stamps"}
for released_name, current_name in RENAMED_IN_RECORD.items():
    setattr(Record, released_name, alias(current_name))

RENAMED_FACTS = {
    "sizes": "file_sizes",
    "kinds": "column_kinds",
    "kept": "num_rows",
    "stop_ids": "stop_ids",
    "settings": "settings_read",
    "files": "image_stamps",
    "folders": "media_folders",
    "sources": "source_labels",
}

# A field's title is a second name for it, so the package finds its own names in a released array too.
RELEASED_ENTRY = np.dtype(
    [
        (("num_sequences", "sequences"), "<i4"),
        (("num_tokens", "length"), "<i4"),
        (("num_targets", "trained"), "<i4"),
        (("longest_sequence", "longest"), "<i4"),
        ("largest_id", "<i4"),
        ("digest", "S16"),
    ]
)


def metadata_from_facts(facts: dict[str, Any]) -> Metadata:
    """What a TokenizedDataset and its report read. Only the cache reads the other keys."""
    metadata = {current: facts.get(released) for released, current in RENAMED_FACTS.items()}
    tally = facts["tally"]
    metadata["row_counts"] = vars(RowCounts(tally["read"], facts["kept"], tally["counts"], tally["places"]))
    return cast(Metadata, metadata)


class Encoder(ChatTokenizer):
    added = alias("added_vocab")
    turns = alias("turn_format")
    markers = alias("escaper")
    frame_ids = alias("image_delimiter_ids")
    take_images = ChatTokenizer.extract_images
    marker_ids = ChatTokenizer.added_ids_in

    def make_room(self, text: str, answers: list[Answer], pictures: list[ImageRef]) -> tuple[str, list[Answer]]:
        return self.expand_image_tokens(text, answers, pictures)


class Rows(TokenizedDataset):
    bounds = alias("token_offsets")
    pictures = alias("image_refs")
    picture_bounds = alias("image_offsets")

    def __init__(self, folder: Path, facts: dict[str, Any], processor: Any = None) -> None:
        metadata = metadata_from_facts(facts)
        labels = metadata["source_labels"] or [str(folder)]
        # The facts do not say how many rows each source gave. With one part, only the sum matters.
        metadata["rows_by_source"] = [facts["kept"]] + [0] * (len(labels) - 1)
        super().__init__(folder, metadata, [Part(labels[0], labels)], processor)

    def set_rows(self, entries: np.ndarray, first_sequence: np.ndarray, part_indices: np.ndarray) -> None:
        super().set_rows(entries.view(RELEASED_ENTRY), first_sequence, part_indices)

    @property
    def facts(self) -> dict[str, Any]:
        metadata: dict[str, Any] = dict(self.metadata)
        counts = metadata["row_counts"]
        facts = {released: metadata[current] for released, current in RENAMED_FACTS.items()}
        facts["tally"] = {"read": counts["num_read"], "counts": counts["counts"], "places": counts["examples"]}
        facts["sources"] = self.source_labels
        return facts

    def choose(self, entries: np.ndarray, first_sequence: np.ndarray) -> None:
        positions = np.searchsorted(self.first_sequence, first_sequence)
        self.set_rows(entries, first_sequence, self.part_indices[positions])

    @property
    def trained(self) -> np.ndarray:
        return self.num_targets

    def select(self, indices: np.ndarray) -> Rows:
        return cast(Rows, super().select(indices))  # it copies self, class included


def prepare(encode: EncodeFunction, encoder: Encoder, settings: Settings, held_out: bool = False) -> Rows:
    dataset = tokenize_dataset(encode, encoder, settings, is_eval=held_out)
    if not held_out and (settings.stage == "pt" or asks_for_mix(dataset, settings)):
        raise UserError(
            "This data.py is that of zeroloop 0.1.0, which neither splits documents (stage pt) nor mixes datasets "
            "(interleave_probs, mix_strategy, num_samples). Take the root files of a new `zeroloop init`."
        )
    dataset.__class__ = Rows
    dataset.entries = dataset.entries.view(RELEASED_ENTRY)
    return cast(Rows, dataset)


def deal(lengths: np.ndarray, rank: int, ranks: int, budget: int) -> list[list[int]]:
    return assign_micro_batches(lengths, rank, world_size=ranks, max_tokens=budget)


def report(rows: TokenizedDataset, held_out: TokenizedDataset | None) -> None:
    dataset_report.print_dataset_report(train_dataset=rows, eval_dataset=held_out)


def preview_rows(
    rows: TokenizedDataset, tokenizer: PreTrainedTokenizerBase | ProcessorMixin, settings: Settings
) -> None:
    dataset_report.preview_rows(rows, tokenizer, settings)


def stopping_at_damage(steps: Iterator[T], run: Any) -> Iterator[T]:
    return run.stopping_at_damage(steps)
