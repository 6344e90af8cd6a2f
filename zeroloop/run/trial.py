"""--dry_run and --profile: a few real steps in a scratch folder, so that no run is touched."""

import os
import shutil
import uuid
from pathlib import Path

import torch

from zeroloop.checkpointing.manifest import read_manifest
from zeroloop.config import Settings, UserError, notice
from zeroloop.distributed.context import DistContext
from zeroloop.metrics.profiler import PROFILED_STEPS, start_profiler
from zeroloop.metrics.skipped_steps import SkippedSteps
from zeroloop.metrics.throughput import peak_memory_bytes
from zeroloop.run.step_actions import StepActions

DRY_RUN_STEPS = 2  # one before the save and the load, and one after


class Trial:
    def __init__(self, settings: Settings, dist: DistContext) -> None:
        self.settings = settings
        self.dist = dist
        self.steps_done = 0
        self.verdict = ""  # the closing message, once the trial is complete
        self.scratch_folder: Path | None = None
        self.profiler: torch.profiler.profile | None = None

    def choose_scratch_folder(self, output_dir: Path) -> Path:
        """On the disk of output_dir, since its free space and its permissions are part of what is tried."""
        output_dir = output_dir.absolute()
        parent = next(path for path in (output_dir, *output_dir.parents) if os.path.exists(path))
        self.scratch_folder = parent / f".trial-{self.dist.broadcast_object(uuid.uuid4().hex[:8])}"
        return self.scratch_folder

    def delete_scratch_folder(self) -> None:
        if self.scratch_folder:
            shutil.rmtree(self.scratch_folder, ignore_errors=True)

    def start(self, steps_left: int) -> None:
        under_nsys = os.environ.get("ZEROLOOP_NSYS")  # `launch.sh nsys` sets it; only one profiler can watch the GPU
        if self.settings.profile and not under_nsys:
            profile_dir = self.settings.profile_dir
            self.profiler = self.dist.raise_on_all_ranks(start_profiler, profile_dir, steps_left, self.dist)

    def actions(self, step: int, stop_requested: bool, skipped: SkippedSteps, precision: str) -> StepActions:
        settings = self.settings
        (stop,) = self.dist.any_rank(stop_requested)
        self.steps_done += 1
        if self.profiler:
            self.profiler.step()
        if stop:
            return StepActions(evaluate=False, save=False, stop=True)
        if self.steps_done < (DRY_RUN_STEPS if settings.dry_run else PROFILED_STEPS):
            return StepActions(evaluate=False, save=settings.dry_run and not settings.save_nothing, stop=False)

        if settings.dry_run:
            self.verdict = self.judge_dry_run(step, skipped, precision)
        elif self.profiler:
            self.verdict = f"The traces are in {settings.profile_dir}."
        else:
            self.verdict = "The profiled steps are done."
        return StepActions(evaluate=False, save=False, stop=True)

    def judge_dry_run(self, step: int, skipped: SkippedSteps, precision: str) -> str:
        if skipped.total and precision != "fp16":
            raise UserError(f"The gradient of step {step} is not finite. Check the weights, or try precision fp32.")
        if skipped.total:
            notice("fp16 overflowed, as it does until its loss scale settles, so the optimizer may need more memory.")

        peak_bytes = max(self.dist.all_gather_object(peak_memory_bytes(self.dist.device)))
        tried = f"step {step}, the heaviest, at a peak of {peak_bytes / 2**30:.1f} GiB"
        assert self.scratch_folder is not None
        if manifest := read_manifest(self.scratch_folder / f"checkpoint-{step}"):
            checkpoint_bytes = sum(entry["bytes"] for entry in manifest["files"].values())
            tried += f", and a save and a load of {checkpoint_bytes / 2**20:,.1f} MiB"
        self.dist.barrier()  # no rank deletes the folder while another still reads it
        return f"The dry run passed: {tried}. Nothing was kept."
