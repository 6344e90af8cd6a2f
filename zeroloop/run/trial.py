"""--dry_run and --profile: a few real steps in a scratch folder, so that no run is touched."""

import os
import shutil
import uuid
from pathlib import Path
from typing import TYPE_CHECKING, Any

from zeroloop.config import UserError, notice
from zeroloop.metrics import profiler as profiling
from zeroloop.metrics.logger import peak_memory
from zeroloop.run import folder

if TYPE_CHECKING:
    from zeroloop.run.training_run import Run


class Trial:
    def __init__(self, run: "Run") -> None:
        self.run, self.steps, self.verdict = run, 0, ""
        self.scratch: Path | None = None
        self.profiler: Any = None

    def scratch_folder(self) -> Path:
        """On the disk where the run would lie, since its room and its rights are part of what is tried."""
        wanted = self.run.folder.absolute()
        place = next(path for path in (wanted, *wanted.parents) if os.path.exists(path))
        self.scratch = place / f".trial-{self.run.first(uuid.uuid4().hex[:8])}"
        return self.scratch

    def begin(self) -> None:
        self.run.status.update(step=None)  # a supervisor would take it for a run's progress
        if self.run.settings.profile and not os.environ.get("ZEROLOOP_NSYS"):  # as `launch.sh nsys` sets it
            self.profiler = self.run.together(profiling.start_profiler, self.run)

    def after_step(self, signalled: bool) -> tuple[bool, bool]:
        """Whether to save, and whether to stop."""
        run, settings = self.run, self.run.settings
        self.steps += 1
        run.source = None  # what a dry run loads next is its own checkpoint
        if self.profiler:
            self.profiler.step()
        if signalled:
            return False, True
        if self.steps < (2 if settings.dry_run else profiling.STEPS):
            return settings.dry_run and not settings.save_nothing, False
        traces = f"The traces are in {settings.profile_dir}." if self.profiler else "The profiled steps are done."
        self.verdict = self.judge() if settings.dry_run else traces
        run.finished = True
        return False, True

    def judge(self) -> str:
        run = self.run
        if run.skipped and run.settings.precision != "fp16":
            raise UserError(f"The gradient of step {run.step} is not finite. Check the weights, or try precision fp32.")
        if run.skipped:
            notice("fp16 overflowed, as it does until its loss scale settles, so the optimizer may need more memory.")
        memory = max(run.gather(peak_memory(run.device)))
        tried = f"step {run.step}, the heaviest, at a peak of {memory / 2**30:.1f} GiB"
        if manifest := folder.read_manifest(run.folder / f"checkpoint-{run.step}"):
            size = sum(entry["bytes"] for entry in manifest["files"].values())
            tried += f", and a save and a load of {size / 2**20:,.1f} MiB"
        run.gather(None)  # no rank tidies while another still reads
        return f"The dry run passed: {tried}. Nothing was kept."

    def tidy(self) -> None:
        if self.scratch:
            shutil.rmtree(self.scratch, ignore_errors=True)
