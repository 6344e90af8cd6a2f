"""Counting tokens, FLOPs and time. The log, status.json and the speed report all count through this file."""

import resource
import sys
import time
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import timedelta

import torch

from zeroloop.dataset.collation import Batch
from zeroloop.model.inspection import ModelShape, count_flops

SMOOTHING = 0.3  # the weight of the latest step in `seconds_per_step`


@dataclass
class Work:
    """What some steps took. Filler micro-batches do not count."""

    seconds: float = 0.0
    tokens: int = 0
    flops: float = 0.0  # that the model needs; recomputation does not count
    micro_batches: int = 0
    steps: int = 0


def over_all_ranks(works: Sequence[Work]) -> Work:
    """The ranks' work on the same steps, which took as long as the slowest rank."""
    return Work(
        seconds=max(work.seconds for work in works),
        tokens=sum(work.tokens for work in works),
        flops=sum(work.flops for work in works),
        micro_batches=sum(work.micro_batches for work in works),
        steps=works[0].steps,
    )


class ThroughputMeter:
    """This rank's work since the last log line. Time spent on evaluating and saving is left out."""

    def __init__(self, shape: ModelShape, peak_flops: float, elapsed_seconds: float = 0.0) -> None:
        self.shape = shape
        self.peak_flops = peak_flops  # FLOP/s of this device
        self.window = Work()
        self.last_step = Work()
        self.seconds_per_step = 0.0  # a moving average
        self.step_started = time.monotonic()
        self.run_started = self.step_started - elapsed_seconds

    @property
    def elapsed_seconds(self) -> float:
        """Since the run's first step, over all its starts."""
        return time.monotonic() - self.run_started

    def add_step(self, micro_batches: Sequence[Batch]) -> None:
        """Count a step. Call `end_step` when it is over, which may be after a host sync."""
        real = [batch for batch in micro_batches if not batch.filler]
        self.last_step = Work(
            tokens=sum(sum(batch.lengths) for batch in real),
            flops=sum(count_flops(self.shape, batch.lengths, len(batch.targets)) for batch in real),
            micro_batches=len(real),
            steps=1,
        )
        self.window.tokens += self.last_step.tokens
        self.window.flops += self.last_step.flops
        self.window.micro_batches += self.last_step.micro_batches
        self.window.steps += 1

    def end_step(self) -> None:
        now = time.monotonic()
        seconds = now - self.step_started
        self.step_started = now
        self.window.seconds += seconds
        if self.seconds_per_step:
            self.seconds_per_step += SMOOTHING * (seconds - self.seconds_per_step)
        else:
            self.seconds_per_step = seconds

    def skip_pause(self) -> None:
        """Leave the time since the last step out of the speed."""
        self.step_started = time.monotonic()

    def take_window(self) -> Work:
        window = self.window
        self.window = Work()
        return window


def peak_memory_bytes(device: torch.device) -> int:
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device)
    max_rss = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return max_rss if sys.platform == "darwin" else 1024 * max_rss  # Linux counts in KiB


def format_duration(seconds: float) -> str:
    return str(timedelta(seconds=round(seconds)))
