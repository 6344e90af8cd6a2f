"""What a run remembers of its evaluations, for early stopping and for judging its result. Checkpoints carry it."""

import math
from dataclasses import dataclass


@dataclass
class EvalHistory:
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
