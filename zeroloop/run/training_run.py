"""An open run, as the loop sees it: its schedule and folder, and the bookkeeping that follows each step."""

import math
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict
from pathlib import Path
from typing import Any, TypedDict

from deepspeed import DeepSpeedEngine

from zeroloop.checkpointing.manifest import Manifest
from zeroloop.checkpointing.shards import Shards
from zeroloop.config import Settings, UserError, notice
from zeroloop.config.ds_config import DsConfig
from zeroloop.config.values import steps_between
from zeroloop.dataset.collation import Batch
from zeroloop.memory.device import memory_budget
from zeroloop.metrics import LOG
from zeroloop.metrics.fields import Scalar, check_metrics, eval_fields
from zeroloop.metrics.logger import MetricsLogger
from zeroloop.metrics.monitors import Monitors
from zeroloop.metrics.phases import PhaseTimer, Step
from zeroloop.metrics.reading import read_log
from zeroloop.metrics.speed_report import SpeedReport
from zeroloop.metrics.throughput import ThroughputMeter
from zeroloop.model.device import DTYPES, measure_flops
from zeroloop.model.log_prob_model import LogProbModel
from zeroloop.run import divergence, identity
from zeroloop.run.damaged_images import stop_before_damaged_image
from zeroloop.run.ds_scheduler import DsScheduler
from zeroloop.run.evaluations import EvalHistory
from zeroloop.run.final import FINAL, write_listing
from zeroloop.run.folder import RunRecord, keep_code, write_record
from zeroloop.run.hf_scheduler import HfScheduler
from zeroloop.run.latest import remember_as_latest
from zeroloop.run.lifecycle import Lifecycle
from zeroloop.run.record import values_to_save
from zeroloop.run.schedule import Schedule
from zeroloop.run.step_actions import StepActions, StepPolicy

LR_JUMP = 0.1  # going on from another run at a learning rate that differs by more than this share gets a notice


class BestEvaluation(TypedDict):
    step: int
    loss: float
    rows: str  # the fingerprint of the eval dataset


class TrainingRun:
    """`open_run` makes it. Every rank calls every method, in the same order."""

    def __init__(
        self,
        lifecycle: Lifecycle,
        settings: Settings,
        record: RunRecord,
        schedule: Schedule,
        scheduler: DsScheduler | HfScheduler | None,
        source: Path | None,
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
        self.scheduler = scheduler  # None for the schedules that train.py writes out
        self.step = 0  # the last one that is done
        self.start_step = 0  # those that were done before this start
        self.inherited_steps = 0  # those that another run did, from whose checkpoint this one went on
        self.inherited_lr: float | None = None  # of that run's last step, until this run has made one
        self.saved_step = 0  # of the newest checkpoint
        self.evaluations = EvalHistory(record["held_out"])
        self.best: BestEvaluation | None = None  # only under load_best_model_at_end
        self.state: dict[str, Any] = {}  # yours: rank 0's is saved in checkpoints, and restored on all ranks

    @property
    def finished(self) -> bool:
        return self.lifecycle.finished

    @property
    def stopped_early(self) -> bool:
        patience = self.settings.early_stopping_steps
        if not patience or self.step == self.schedule.total_steps:
            return False
        return self.evaluations.since_lowest >= patience

    def finish(self) -> None:
        self.lifecycle.finished = True
        self.lifecycle.status.update(seconds_left=0)
        if self.stopped_early:
            self.lifecycle.closing_message = (
                f"Stopped early at step {self.step} of {self.schedule.total_steps}, "
                f"since the last {self.evaluations.since_lowest} evaluations brought no lower eval_loss."
            )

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
        self.start_step = self.step
        self.saved_step = self.step if self.has_checkpoint(self.step) else 0
        progress = resumed["progress"] if resumed else {}
        if resumed and self.differences_from(resumed):  # its half-summed log line and its skips are another run's
            self.inherited_lr = self.dist.broadcast_object(progress.get("lr", self.last_logged_lr()))
            progress = {name: progress.get(name) for name in ("elapsed", "tokens_seen")} | {"inherited": self.step}
        self.inherited_steps = progress.get("inherited", 0)
        self.restore_evaluations(progress)
        self.write_record(ds_config, micro_batch_tokens=micro_batch_tokens)
        self.open_log(model, progress)
        self.policy.restart_save_clock()

        name = f"checkpoint-{self.step}"
        lifecycle.status.update(phase="training", last_checkpoint=name if (self.folder.path / name).is_dir() else None)
        if lifecycle.trial:  # it reports no step, which the supervisor would take for a run's progress
            lifecycle.trial.start(steps_left=self.schedule.total_steps - self.step)
        else:
            if self.dist.local_rank == 0:
                remember_as_latest(self.folder.path)
            lifecycle.status.update(step=self.step)
        return self.step

    def has_checkpoint(self, step: int) -> bool:
        return any(self.dist.all_gather_object((self.folder.path / f"checkpoint-{step}").is_dir()))

    def last_logged_lr(self) -> float | None:
        """For a checkpoint that does not hold its learning rate: the one that its run logged at that step."""
        lines = read_log(self.source.parent if self.source else self.folder.path)
        return next((line["lr"] for line in lines if line["current_steps"] == self.step and "lr" in line), None)

    def restore_evaluations(self, progress: dict[str, Any]) -> None:
        """Losses on other rows do not compare, and a run that went on in another folder has left its best behind."""
        history = progress.get("evaluations")
        if history and history["rows"] == self.record["held_out"]:
            self.evaluations = EvalHistory(**history)
        best = progress.get("best")
        is_wanted = best and self.settings.load_best_model_at_end and best["rows"] == self.record["held_out"]
        if best and is_wanted and self.has_checkpoint(best["step"]):
            self.best = best

    @property
    def evaluates_on_start(self) -> bool:
        """Under eval_on_start, and not again after a resume."""
        return self.settings.eval_on_start and not self.metrics.has_evaluation and not self.lifecycle.trial

    def write_record(self, ds_config: DsConfig | None = None, **resolved: int) -> None:
        """Write run.json, recipe.yaml and a copy of the root files."""
        values = values_to_save(self.settings)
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
            logging_steps=1 if is_trial else steps_between(self.settings.logging_steps, self.schedule.total_steps),
            show_bar=not is_trial,
            saved_state=progress,
        )

    # The loop

    def timed(self, steps: Iterable[Step], engine: DeepSpeedEngine) -> Iterator[Step]:
        """The same steps up to an early stop, with their phases marked for profilers. It prints the `time` line."""
        steps = self.until_early_stop(steps)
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

    def until_early_stop(self, steps: Iterable[Step]) -> Iterator[Step]:
        if self.stopped_early:  # the run was resumed from that very step
            return
        for step in steps:
            yield step
            if self.stopped_early:
                return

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
        self, step: int, loss: Scalar, engine: DeepSpeedEngine, micro_batches: Sequence[Batch], /, **metrics: Scalar
    ) -> None:
        """Count a step. The loss and each metric are summed over the ranks, and averaged over a log line's steps."""
        check_metrics(metrics)
        self.step = step
        logger = self.metrics
        logger.log_step(step, engine, micro_batches, {"loss": loss, **metrics})
        if self.inherited_lr is not None and logger.lr is not None:
            if not math.isclose(logger.lr, self.inherited_lr, rel_tol=LR_JUMP):
                notice(
                    f"The learning rate jumps from {self.inherited_lr:.2e} at step {step - 1} to {logger.lr:.2e}, "
                    "since it follows this run's schedule. The loss may rise for a while."
                )
            self.inherited_lr = None

        seconds_per_step = logger.throughput.seconds_per_step
        figures = {"loss": logger.loss, "tokens_per_second": logger.tokens_per_second}
        if not self.lifecycle.trial:
            figures |= {"step": step, "seconds_left": seconds_per_step * (self.schedule.total_steps - step)}
        self.lifecycle.status.update(phase="training", seconds_per_step=seconds_per_step, **figures)

    def log_evaluation(self, step: int, /, loss: Scalar, **metrics: Scalar) -> None:
        """The loss and each metric are summed over the ranks, as in `log`, and logged as eval_loss and eval_NAME."""
        eval_loss = self.metrics.log_evaluation(step, eval_fields(loss, metrics))["eval_loss"]
        if step > self.start_step:  # as in the Trainer, the evaluation on start is no candidate for the best
            self.evaluations.add(eval_loss)
            if self.settings.load_best_model_at_end and eval_loss < (self.best["loss"] if self.best else math.inf):
                self.best = BestEvaluation(step=step, loss=eval_loss, rows=self.record["held_out"])
            if self.stopped_early:
                self.metrics.end_early(step)
                self.lifecycle.status.update(loss=self.metrics.loss)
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

        skipped = self.metrics.skipped
        learnt_nothing = step == self.schedule.total_steps and skipped.total == step
        if learnt_nothing or skipped.consecutive_at_least(self.settings.max_skipped_steps):
            raise UserError(
                f"The gradients of {skipped.consecutive} steps in a row, up to step {step}, were not finite, "
                f"so nothing was learnt from them. {self.advice_on_divergence()}"
            )
        actions = self.policy.actions(step, lifecycle.stop_requested)
        if actions.evaluate:
            lifecycle.status.update(phase="evaluating")
        return actions

    def back_to_training(self) -> None:
        self.metrics.throughput.skip_pause()
        self.lifecycle.status.update(phase="training")

    # The result

    @property
    def final_step(self) -> int:
        """The step whose weights become final/."""
        return self.best["step"] if self.best else self.step

    def why_weights_are_unusable(self, shards: Shards) -> str | None:
        is_finite = shards.weights_are_finite(DTYPES[self.settings.precision])
        return None if is_finite else "some of its weights are not finite"

    def why_last_step_is_unusable(self) -> str | None:
        """By the skipped steps and the evaluations so far."""
        logger = self.metrics
        logger.reduce_pending()
        steps = self.step - self.inherited_steps
        fp16 = self.settings.precision == "fp16"
        if fault := divergence.why_skips_are_a_fault(logger.skipped, logger.non_finite_losses, steps, fp16):
            return fault
        return None if self.evaluations.last_was_finite else "its last eval_loss is not finite"

    def check_usable(self, shards: Shards) -> None:
        """Call it before writing final/, with the weights that would go there."""
        fault = self.why_last_step_is_unusable()
        if fault and self.final_step < self.step:
            notice(f"The run diverged after its best step, which final/ is taken from: {fault}.")
            fault = None
        if fault := self.why_weights_are_unusable(shards) or fault:
            raise UserError(f"The run has diverged, so there is no final/: {fault}. {self.advice_on_divergence()}")

    def advice_on_divergence(self) -> str:
        last_applied_step = self.step - self.metrics.skipped.consecutive
        origin = self.record["origin"]["path"] if self.record["origin"] else None
        advice = divergence.advice(self.folder.path, last_applied_step, origin, fp16=self.settings.precision == "fp16")
        return self.dist.broadcast_object(advice)

    # Checkpoints

    def should_save_last_step(self, shards: Shards) -> bool:
        """So that a finished run can be extended, unless saving is off or the checkpoint would crowd out final/."""
        if self.saved_step == self.step or self.settings.save_nothing or self.settings.save_strategy == "no":
            return False
        trained = sum(math.prod(shape) for shape in shards.shapes.values())
        bytes_each = 6 if self.settings.optimizer_precision == "bf16" else 12  # a master weight and Adam's two moments
        if self.folder.has_room_for(bytes_each * trained, bytes_on_each_disk=4 * trained):
            return True
        notice(f"{self.folder.path} has no room for both final/ and a checkpoint of the last step, so it gets final/.")
        return False

    @contextmanager
    def saving(self, name: str) -> Iterator[Path]:
        """A hidden folder to fill. It is renamed to `name` in output_dir once it is on every node's disk."""
        self.lifecycle.status.update(phase="saving")
        with self.folder.staged(name, log=self.folder.path / LOG) as draft:
            yield draft
            self.folder.on_writers(self.folder.retrying, self.metrics.flush)
            if name == FINAL:
                self.folder.on_writers(self.folder.retrying, write_listing, self.folder.path, draft, self.step)
        self.metrics.monitors.flush()
        self.policy.restart_save_clock()
        if name != FINAL:
            self.saved_step = self.step
            self.lifecycle.status.update(last_checkpoint=name)
        self.back_to_training()

    def manifest_fields(self, step: int, shards: Shards) -> dict[str, Any]:
        """What a checkpoint's manifest says about the run: which run it is, and where its log stands."""
        progress: dict[str, Any] = self.metrics.state_dict() | {"best": self.best or {}}
        progress |= {"evaluations": asdict(self.evaluations), "inherited": self.inherited_steps}
        is_last = step == self.schedule.total_steps or self.stopped_early
        return {
            "step": step,
            "saved_by": "step" if is_last or self.policy.is_scheduled_save(step) else "clock",
            "usable": not (self.why_weights_are_unusable(shards) or self.why_last_step_is_unusable()),
            "identity": self.record["identity"],
            "weights": self.record["weights"],
            "chat_template": self.record["chat_template"],
            "stop_ids": self.record["stop_ids"],
            "peft_lora_targets": self.settings.peft_lora_targets,
            "progress": self.dist.broadcast_object(progress),
        }

    def differences_from(self, manifest: Manifest) -> list[str]:
        """What sets the run that saved a checkpoint apart from this one."""
        return list(identity.run_differences(manifest, self.record, self.settings).values())

    def why_not_resume_from(self, manifest: Manifest) -> list[str]:
        """The same differences, except that the checkpoint named by `resume_from_checkpoint` may differ."""
        origin = self.record["origin"]
        if origin and origin["checksum"] == manifest["checksum"]:
            return []
        return self.differences_from(manifest)
