"""The released `zeroloop.rows`, which is now `zeroloop.dataset`."""

from collections.abc import Iterator
from typing import Any, TypeVar

import numpy as np

from zeroloop.config import Settings
from zeroloop.dataset.cache import tokenize_dataset
from zeroloop.dataset.chat.tokenizer import ChatTokenizer as Encoder
from zeroloop.dataset.formats import Conversation
from zeroloop.dataset.formats import parse_example as recognise
from zeroloop.dataset.packing import assign_micro_batches as deal
from zeroloop.dataset.packing import prefetch as ahead
from zeroloop.dataset.packing import seeded_permutation as shuffled
from zeroloop.dataset.record import BadRow, Record
from zeroloop.dataset.report import preview_rows
from zeroloop.dataset.report import print_dataset_report as report
from zeroloop.dataset.store import IGNORE_INDEX as UNTRAINED
from zeroloop.dataset.store import TokenizedDataset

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


class Rows(TokenizedDataset):
    @property
    def trained(self) -> np.ndarray:
        return self.num_targets


def prepare(encode: Any, encoder: Encoder, settings: Settings, held_out: bool = False) -> Rows:
    dataset: Any = tokenize_dataset(encode, encoder, settings, held_out)
    dataset.__class__ = Rows
    return dataset


def stopping_at_damage(steps: Iterator[T], run: Any) -> Iterator[T]:
    return run.stopping_at_damage(steps)
