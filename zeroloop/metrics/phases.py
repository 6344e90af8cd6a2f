"""The phases of a step, marked for Nsight and torch.profiler, and timed in one early step.

The engine's methods are wrapped, so that the loop needs no line for this. Only the first steps wait for the device.
"""

import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from typing import TYPE_CHECKING, Any

import deepspeed.comm.comm
import torch

from zeroloop.metrics import speed_report as pace

if TYPE_CHECKING:
    from zeroloop.run.training_run import Run

PHASE_OF_METHOD = {"forward": "forward", "backward": "backward", "step": "optimizer"}
COLLECTIVES = (
    *("all_reduce", "all_reduce_coalesced", "reduce", "reduce_scatter", "reduce_scatter_tensor", "broadcast"),
    *("all_gather", "all_gather_into_tensor", "all_gather_coalesced"),
)
FIRST_STEPS, FIRST_SECONDS = 9, 60.0  # the speed is judged after whichever comes first, and two steps at least


class Phases:
    def __init__(self, run: "Run", engine: Any) -> None:
        self.run, self.engine, self.on_gpu = run, engine, run.device.type == "cuda"
        self.spent: dict[str, float] | None = None  # seconds by phase, during the one step that is taken apart
        self.current, self.since, self.updated_at = "forward", 0.0, 0.0
        self.first: list[pace.Step] | None = None if run.trial else []  # None once the speed is judged

    def over(self, steps: Iterable[Any]) -> Iterator[Any]:
        run, iterator = self.run, iter(steps)
        take_apart = False
        with self.wrapped(self.engine, PHASE_OF_METHOD):
            while True:
                with ExitStack() as stack:
                    spent = stack.enter_context(self.timing()) if take_apart else None
                    start = time.perf_counter()
                    with self.phase("data"):
                        item = next(iterator, None)
                    if item is None:
                        return
                    with self.marked(f"step {item[0]}"):
                        yield item
                if spent and self.first:
                    pace.report(run, self.engine, self.first, spent)
                    self.first, take_apart = None, False
                elif (first := self.first) is not None:
                    first.append(pace.measure(run, self.engine, item[1], self.updated_at - start))
                    enough = len(first) >= FIRST_STEPS or sum(each.seconds for each in first) > FIRST_SECONDS
                    take_apart = len(first) > 1 and (enough or item[0] == run.total_steps - 1)

    @contextmanager
    def marked(self, name: str) -> Iterator[None]:
        if self.on_gpu:
            torch.cuda.nvtx.range_push(name)
        try:
            with torch.profiler.record_function(name) if self.run.settings.profile else nullcontext():
                yield
        finally:
            if self.on_gpu:
                torch.cuda.nvtx.range_pop()

    @contextmanager
    def phase(self, name: str) -> Iterator[None]:
        outer = self.switch(name)
        with self.marked(name):
            yield
        self.switch(outer)
        if name == "optimizer":  # what follows is logging, evaluation and saving
            if self.on_gpu and self.first is not None:  # the host may be a step ahead
                torch.cuda.synchronize()
            self.spent, self.updated_at = None, time.perf_counter()

    def switch(self, name: str) -> str:
        """Charge the time since the last switch to the phase that ends here, and return that one."""
        if self.spent is not None:
            if self.on_gpu:
                torch.cuda.synchronize()
            now = time.perf_counter()
            self.spent[self.current] += now - self.since
            self.since = now
        ended, self.current = self.current, name
        return ended

    @contextmanager
    def wrapped(self, owner: Any, phases: dict[str, str]) -> Iterator[None]:
        def wrap(method: Callable[..., Any], name: str) -> Callable[..., Any]:
            def call(*arguments: Any, **options: Any) -> Any:
                with self.phase(name):
                    result = method(*arguments, **options)
                    if name == "communication" and hasattr(result, "wait"):
                        result.wait()
                return result

            return call

        originals = {method: getattr(owner, method) for method in phases if hasattr(owner, method)}
        vars(owner).update({method: wrap(original, phases[method]) for method, original in originals.items()})
        try:
            yield
        finally:
            vars(owner).update(originals)

    @contextmanager
    def timing(self) -> Iterator[dict[str, float]]:
        """Collectives block meanwhile, since those that overlap the arithmetic could not be timed apart from it."""
        if self.on_gpu:
            torch.cuda.synchronize()
        self.spent, self.since = defaultdict(float), time.perf_counter()
        collectives = dict.fromkeys(COLLECTIVES if self.run.ranks > 1 else (), "communication")
        with self.wrapped(deepspeed.comm.comm.cdb, collectives):
            yield self.spent
