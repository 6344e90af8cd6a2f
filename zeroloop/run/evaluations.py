"""What a run remembers of its evaluations, and the held-out rows of each of its datasets."""

import math
from dataclasses import dataclass
from pathlib import Path

from zeroloop.dataset.store import TokenizedDataset


@dataclass
class EvalHistory:
    """For early stopping, and for judging the result. Checkpoints carry it."""

    rows: str | None  # the fingerprint of the eval dataset
    lowest_loss: float | None = None
    since_lowest: int = 0  # the evaluations in a row that did not beat it
    last_was_finite: bool = True

    def add(self, loss: float) -> None:
        """As for the Trainer's EarlyStoppingCallback, an equal loss is no improvement."""
        self.last_was_finite = math.isfinite(loss)
        if self.last_was_finite and (self.lowest_loss is None or loss < self.lowest_loss):
            self.lowest_loss = loss
            self.since_lowest = 0
        else:
            self.since_lowest += 1


def datasets_by_name(held_out: TokenizedDataset) -> dict[str, TokenizedDataset]:
    """The rows of each name in `eval_dataset`, or under `val_size` in `dataset`. One without such rows is left out."""
    names = log_names([part.name for part in held_out.parts])
    return {name: rows for index, name in enumerate(names) if len(rows := held_out.select_part(index))}


def log_names(names: list[str]) -> list[str]:
    """A file is named without its folder and its suffixes, unless that would give two datasets one name."""
    short_names = [Path(name).name.partition(".")[0] if Path(name).is_file() else name for name in names]
    if len(set(short_names)) < len(set(names)) or not all(short_names):
        return names
    return short_names
