"""An open run, as the loop sees it: its schedule and folder, and the bookkeeping that follows each step."""

import math
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TypedDict

from deepspeed import DeepSpeedEngine

from zeroloop.checkpointing.manifest import Manifest
from zeroloop.config import Settings
from zeroloop.config.ds_config import DsConfig
from zeroloop.dataset.collation import Batch
from zeroloop.memory.device import memory_budget
from zeroloop.metrics import LOG
from zeroloop.metrics.logger import MetricsLogger, Scalar
from zeroloop.metrics.monitors import Monitors
from zeroloop.metrics.phases import PhaseTimer, Step
from zeroloop.metrics.speed_report import SpeedReport
from zeroloop.metrics.throughput import ThroughputMeter
from zeroloop.model.device import measure_flops
from zeroloop.model.log_prob_model import LogProbModel
from zeroloop.run import identity
from zeroloop.run.damaged_images import stop_before_damaged_image
from zeroloop.run.ds_scheduler import DsScheduler
from zeroloop.run.folder import FINAL, RunRecord, keep_code, write_record
from zeroloop.run.lifecycle import Lifecycle
from zeroloop.run.schedule import Schedule
from zeroloop.run.step_actions import StepActions, StepPolicy, check_skipped_steps


class BestEvaluation(TypedDict):
    step: int
    loss: float
    rows: str  # the fingerprint of the eval dataset


class TrainingRun:
    """`open_run` makes it. Every rank calls every method, in the same order."""

    def __init__(
        self, lifecycle: Lifecycle, settings: Settings, record: RunRecord, schedule: Schedule, source: Path | None
    ) -> None:
        self.lifecycle = lifecycle
        self.dist = lifecycle.dist
        self.folder = lifecycle.folder
        self.settings = settings
        self.record = record
        self.schedule = schedule
        self.source = source  # resume_from_checkpoint, unless the run has gone on from it already
        self.memory_budget = memory_budget(record["memory"], settings)  # bytes that one rank may use
        self.policy = StepPolicy(settings, schedule, record["held_out"] is not None, self.dist)
        self.ds_scheduler: DsScheduler | None = None
        if "scheduler" in settings.sections and not self.finished:
            self.ds_scheduler = DsScheduler(settings, schedule.total_steps)
        self.step = 0  # the last one that is done
        self.best: BestEvaluation | None = None  # only under load_best_model_at_end
        self.state: dict[str, Any] = {}  # yours: rank 0's is saved in checkpoints, and restored on all ranks

    @property
    def finished(self) -> bool:
        return self.lifecycle.finished

    def finish(self) -> None:
        self.lifecycle.finished = True

    @property
    def metrics(self) -> MetricsLogger:
        if self.lifecycle.metrics is None:
            raise RuntimeError("The log is not open yet. Call run.start before the first step.")
        return self.lifecycle.metrics

    # Starting

    def start(self, model: LogProbModel, ds_config: DsConfig, micro_batch_tokens: int, resumed: Manifest | None) -> int:
        """Write run.json and open the log, where the `resumed` checkpoint left off. Returns the steps already done."""
        lifecycle = self.lifecycle
        lifecycle.stop_signal.defer()  # from here on, a stop waits for the end of a step and saves it
        lifecycle.status_to_restore = None
        self.step = resumed["step"] if resumed else 0
        progress = resumed["progress"] if resumed else {}
        if resumed and self.differences_from(resumed):  # its half-summed log line and its skips are another run's
            progress = {"elapsed": progress["elapsed"]}
        self.restore_best(progress.get("best"))
        self.write_record(ds_config, micro_batch_tokens=micro_batch_tokens)
        self.open_log(model, progress)
        self.policy.restart_save_clock()

        name = f"checkpoint-{self.step}"
        lifecycle.status.update(phase="training", last_checkpoint=name if (self.folder.path / name).is_dir() else None)
        if lifecycle.trial:  # it reports no step, which the supervisor would take for a run's progress
            lifecycle.trial.start(steps_left=self.schedule.total_steps - self.step)
        else:
            lifecycle.status.update(step=self.step)
        return self.step

    def restore_best(self, best: BestEvaluation | None) -> None:
        if not best or not self.settings.load_best_model_at_end:
            return
        # Losses on other rows do not compare, and a run that went on in another folder has left its best behind.
        exists = any(self.dist.all_gather_object((self.folder.path / f"checkpoint-{best['step']}").is_dir()))
        if exists and best["rows"] == self.record["held_out"]:
            self.best = best

    def write_record(self, ds_config: DsConfig | None = None, **resolved: int) -> None:
        """Write run.json, recipe.yaml and a copy of the root files."""
        values = identity.values_of(self.settings)
        self.record["settings"] = values | {"global_batch_size": self.schedule.global_batch_size} | resolved
        self.record["ds_config"] = ds_config or {}
        self.folder.on_writers(keep_code, self.folder.path, self.lifecycle.invocation.root_files, self.step > 0)
        self.folder.on_writers(write_record, self.folder.path, self.record)

    def open_log(self, model: LogProbModel, progress: dict[str, Any]) -> None:
        is_trial = self.lifecycle.trial is not None
        peak_flops = measure_flops(self.dist.device, model.base.dtype)
        monitors = Monitors(self.folder.path, progress.get("wandb_id"))

        def open_monitors() -> None:
            if self.dist.rank == 0 and not is_trial:
                monitors.open(self.settings, self.step, self.record["settings"])

        self.dist.raise_on_all_ranks(open_monitors)
        self.lifecycle.metrics = MetricsLogger(
            self.folder,
            ThroughputMeter(model.shape, peak_flops, progress.get("elapsed", 0.0)),
            monitors,
            start_step=self.step,
            total_steps=self.schedule.total_steps,
            steps_per_epoch=self.schedule.steps_per_epoch,
            logging_steps=1 if is_trial else self.settings.logging_steps,
            show_bar=not is_trial,
            saved_state=progress,
        )

    # The loop

    def timed(self, steps: Iterable[Step], engine: DeepSpeedEngine) -> Iterator[Step]:
        """The same steps, with their phases marked for profilers. After the first few, it prints the `time` line."""
        if self.settings.reference_mode and not self.settings.profile:  # timing wraps the engine's methods
            return iter(steps)
        model: LogProbModel = engine.module
        report = SpeedReport(
            self.dist,
            self.settings,
            self.record["ds_config"],
            self.schedule.total_steps,
            self.schedule.total_tokens,
            self.metrics.throughput.peak_flops,
            sees_images=model.sees_images,
            all_fast_paths=not (model.why_not.fused_layers or model.why_not.kernels),
        )
        wanted_report = None if self.lifecycle.trial else report
        return PhaseTimer(self.dist, self.metrics.throughput, wanted_report, self.settings.profile).over(steps, engine)

    def stop_before_damaged_image(self, steps: Iterator[Step]) -> Iterator[Step]:
        """The same steps. If the next has an image that cannot be decoded, this one is saved and the run ends."""

        def request_save() -> None:
            self.policy.save_requested = True

        def advice() -> str:
            if self.settings.save_nothing or self.lifecycle.trial:
                return ""
            return (
                f" Step {self.step} is saved. Unless that copy is the very file that the run began with, the data has "
                f"changed, so add --resume_from_checkpoint {self.folder.path / f'checkpoint-{self.step}'}"
            )

        return stop_before_damaged_image(steps, self.dist, request_save, advice)

    def log(
        self, step: int, loss: Scalar, engine: DeepSpeedEngine, micro_batches: Sequence[Batch], **metrics: Scalar
    ) -> None:
        """Count a step. The loss and each metric are summed over the ranks, and averaged over a log line's steps."""
        self.step = step
        logger = self.metrics
        logger.log_step(step, engine, micro_batches, {"loss": loss, **metrics})

        seconds_per_step = logger.throughput.seconds_per_step
        figures = {"loss": logger.loss, "tokens_per_second": logger.tokens_per_second}
        if not self.lifecycle.trial:
            figures |= {"step": step, "seconds_left": seconds_per_step * (self.schedule.total_steps - step)}
        self.lifecycle.status.update(phase="training", seconds_per_step=seconds_per_step, **figures)

    def log_evaluation(self, step: int, eval_loss: float) -> None:
        self.metrics.log_evaluation(step, eval_loss)
        if self.settings.load_best_model_at_end and eval_loss < (self.best["loss"] if self.best else math.inf):
            self.best = BestEvaluation(step=step, loss=eval_loss, rows=self.record["held_out"])
        self.back_to_training()

    def step_actions(self, step: int) -> StepActions:
        """Whether to evaluate, save or stop after this step. All ranks get the same answer."""
        lifecycle = self.lifecycle
        if lifecycle.trial:
            self.source = None  # what a dry run loads next is its own checkpoint
            stop_requested = lifecycle.stop_signal.received
            actions = lifecycle.trial.actions(step, stop_requested, self.metrics.skipped, self.settings.precision)
            lifecycle.finished = bool(lifecycle.trial.verdict)
            return actions

        check_skipped_steps(self.metrics.skipped, step, self.schedule.total_steps, self.settings.max_skipped_steps)
        actions = self.policy.actions(step, lifecycle.stop_requested)
        if actions.evaluate:
            lifecycle.status.update(phase="evaluating")
        return actions

    def back_to_training(self) -> None:
        self.metrics.throughput.skip_pause()
        self.lifecycle.status.update(phase="training")

    # Checkpoints

    @contextmanager
    def saving(self, name: str) -> Iterator[Path]:
        """A hidden folder to fill. It is renamed to `name` in output_dir once it is on every node's disk."""
        self.lifecycle.status.update(phase="saving")
        with self.folder.staged(name, log=self.folder.path / LOG) as draft:
            yield draft
        self.metrics.monitors.flush()
        self.policy.restart_save_clock()
        if name != FINAL:
            self.lifecycle.status.update(last_checkpoint=name)
        self.back_to_training()

    def manifest_fields(self, step: int) -> dict[str, Any]:
        """What a checkpoint's manifest says about the run: which run it is, and where its log stands."""
        progress: dict[str, Any] = self.metrics.state_dict() | {"best": self.best or {}}
        return {
            "step": step,
            "saved_by": "step" if self.policy.is_scheduled_save(step) else "clock",
            "identity": self.record["identity"],
            "chat_template": self.record["chat_template"],
            "stop_ids": self.record["stop_ids"],
            "progress": self.dist.broadcast_object(progress),
        }

    def differences_from(self, manifest: Manifest) -> list[str]:
        """What sets the run that saved a checkpoint apart from this one."""
        return list(identity.differences(manifest["identity"], self.record["identity"], self.settings).values())

    def why_not_resume_from(self, manifest: Manifest) -> list[str]:
        """The same differences, except that the checkpoint named by `resume_from_checkpoint` may differ."""
        origin = self.record["origin"]
        if origin and origin["checksum"] == manifest["checksum"]:
            return []
        return self.differences_from(manifest)
