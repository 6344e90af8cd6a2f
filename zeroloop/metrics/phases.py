"""The phases of a step: data, forward, backward, communication and optimizer.

They are always marked, for Nsight and torch.profiler. They are timed in one early step only, since timing them takes a
host sync at every change of phase. The engine's methods are wrapped for this, so that the loop needs no line for it.
"""

import time
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from functools import partial
from typing import Any, TypeVar

import torch
from deepspeed import DeepSpeedEngine

from zeroloop.distributed.context import DistContext
from zeroloop.ds_internals.instrumentation import wrap_collectives, wrap_engine
from zeroloop.metrics.speed_report import SpeedReport
from zeroloop.metrics.throughput import ThroughputMeter

Step = TypeVar("Step", bound=tuple[Any, ...])  # its first item is its number


class PhaseTimer:
    def __init__(
        self, dist: DistContext, throughput: ThroughputMeter, report: SpeedReport | None, profiling: bool
    ) -> None:
        self.dist = dist
        self.throughput = throughput
        self.report = report  # None once it is printed, or if none is wanted
        self.profiling = profiling
        self.on_gpu = dist.device.type == "cuda"
        self.seconds_by_phase: dict[str, float] | None = None  # only during the step whose phases are timed
        self.current_phase = "forward"
        self.phase_started = 0.0
        self.optimizer_ended = 0.0

    def over(self, steps: Iterable[Step], engine: DeepSpeedEngine) -> Iterator[Step]:
        """Yield the same steps. The first few are timed whole, the next by phase, and then the report is printed."""
        iterator = iter(steps)
        time_phases = False
        scopes = [partial(self.phase, name) for name in ("forward", "backward", "optimizer")]
        with wrap_engine(engine, *scopes):
            while True:
                seconds_by_phase: dict[str, float] = defaultdict(float)
                with self.timing_phases(seconds_by_phase) if time_phases else nullcontext():
                    step_started = time.perf_counter()
                    with self.phase("data"):
                        step = next(iterator, None)
                    if step is None:
                        return
                    with self.marked(f"step {step[0]}"):
                        yield step

                if self.report and time_phases:
                    self.report.print(step[0], seconds_by_phase)
                    self.report = None
                    time_phases = False
                elif self.report:
                    self.report.add_step(
                        replace(self.throughput.last_step, seconds=self.optimizer_ended - step_started)
                    )
                    time_phases = self.report.has_enough_steps(step[0])

    @contextmanager
    def marked(self, name: str) -> Iterator[None]:
        if self.on_gpu:
            torch.cuda.nvtx.range_push(name)
        try:
            with torch.profiler.record_function(name) if self.profiling else nullcontext():
                yield
        finally:
            if self.on_gpu:
                torch.cuda.nvtx.range_pop()

    @contextmanager
    def phase(self, name: str) -> Iterator[None]:
        outer_phase = self.current_phase
        self.switch_to(name)
        with self.marked(name):
            yield
        self.switch_to(outer_phase)
        if name == "optimizer":  # the timed part of the step ends here; logging, evaluating and saving follow
            if self.on_gpu and self.report:  # the host may be a step ahead of the GPU
                torch.cuda.synchronize()
            self.seconds_by_phase = None
            self.optimizer_ended = time.perf_counter()

    def switch_to(self, name: str) -> None:
        """Charge the time since the last switch to the phase that ends here."""
        if self.seconds_by_phase is not None:
            if self.on_gpu:
                torch.cuda.synchronize()
            now = time.perf_counter()
            self.seconds_by_phase[self.current_phase] += now - self.phase_started
            self.phase_started = now
        self.current_phase = name

    @contextmanager
    def timing_phases(self, seconds_by_phase: dict[str, float]) -> Iterator[None]:
        if self.on_gpu:
            torch.cuda.synchronize()
        self.seconds_by_phase = seconds_by_phase
        self.phase_started = time.perf_counter()
        with wrap_collectives(partial(self.phase, "communication")) if self.dist.world_size > 1 else nullcontext():
            yield
