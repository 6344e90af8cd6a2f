"""Opening a run: taking output_dir, and finding out whether this start is a new run or continues one."""

import os

from zeroloop.checkpointing.atomic import read_json
from zeroloop.config import Settings, UserError, notice, print_rank0
from zeroloop.dataset.store import TokenizedDataset
from zeroloop.memory.device import measure_all_ranks
from zeroloop.metrics.monitors import check_monitor_packages
from zeroloop.model.hub_upload import check_upload_settings
from zeroloop.run import final, resume_policy
from zeroloop.run.ds_config_check import check_ds_config
from zeroloop.run.ds_scheduler import DsScheduler
from zeroloop.run.folder import RECORD, RunRecord, move_aside
from zeroloop.run.hf_scheduler import TRANSFORMERS_SCHEDULES, HfScheduler
from zeroloop.run.lifecycle import Lifecycle
from zeroloop.run.record import check_nodes_agree, new_record
from zeroloop.run.refusals import Refusal, launcher_command
from zeroloop.run.schedule import check_batch_settings, make_schedule, requested_batch_size
from zeroloop.run.start_over import move_everything_aside, should_start_over
from zeroloop.run.status import PROGRESS_FIELDS, STATUS
from zeroloop.run.training_run import TrainingRun

SAME_MEMORY = 0.97  # with at least this share of the memory that it had, a resumed run plans as it did before


def check_before_loading(settings: Settings, rank: int) -> None:
    """Find the user errors that would otherwise show only after the model has loaded."""
    if settings.deepspeed:
        check_ds_config(settings.deepspeed)
    if rank == 0:
        check_monitor_packages(settings)
        check_upload_settings(settings)


def open_run(
    lifecycle: Lifecycle, settings: Settings, train_dataset: TokenizedDataset, eval_dataset: TokenizedDataset | None
) -> TrainingRun:
    """Lock output_dir, apply the resume policy to what it holds, and settle the global batch and the step count."""
    dist = lifecycle.dist
    folder = lifecycle.folder
    invocation = lifecycle.invocation
    if lifecycle.trial:
        folder.path = lifecycle.trial.choose_scratch_folder(folder.path)

    starts_over = dist.broadcast_object(should_start_over(settings, dist))
    if starts_over or not any(dist.all_gather_object(os.path.exists(folder.path / RECORD))):
        check_batch_settings(settings, dist.world_size)
    batch_size = requested_batch_size(settings, dist.world_size)
    record = new_record(invocation, settings, batch_size, train_dataset, eval_dataset, dist)
    check_nodes_agree(record, settings, dist)

    lifecycle.take_folder()
    if starts_over and (aside := folder.on_writers(move_everything_aside, folder.path, settings, invocation.root)):
        notice(f"What {folder.path} held is now in {aside}.")
    existing = resume_policy.inspect_folder(folder)
    source = resume_policy.find_source(settings, record, existing, folder)
    decision = resume_policy.decide(settings, record, existing, source)
    record["identity"]["global_batch_size"] = decision.global_batch_size
    tokens_per_epoch = int(train_dataset.lengths.sum())
    schedule = make_schedule(settings, decision.global_batch_size, len(train_dataset), tokens_per_epoch)
    if decision.refused_for:
        raise UserError(refusal(lifecycle, record, existing, decision.refused_for, schedule.total_steps))
    if source:
        resume_policy.check_source(source, record, settings, schedule.total_steps)
    if schedule.global_batch_size != batch_size:
        notice(
            f"This run keeps its global batch of {schedule.global_batch_size} rows; the flags now imply {batch_size}."
        )
    lifecycle.finished = decision.continues and existing.finished
    scheduler = None if lifecycle.finished else make_scheduler(settings, schedule.total_steps)
    if decision.replaces:
        move_results_aside(lifecycle, source)

    # The memory decides the micro-batch size, and so the rounding. A resume on the same hardware must be exact.
    record["hardware"], record["memory"] = measure_all_ranks(dist)
    same_hardware = decision.continues and existing.record.get("hardware") == record["hardware"]
    if same_hardware and record["memory"] >= SAME_MEMORY * existing.record["memory"]:
        record["memory"] = existing.record["memory"]

    record["total_steps"] = schedule.total_steps
    record["origin"] = existing.record.get("origin") if decision.continues else None
    if source:
        record["origin"] = {"path": settings.resume_from_checkpoint, "checksum": source.manifest["checksum"]}

    run = TrainingRun(lifecycle, settings, record, schedule, scheduler, source.path if source else None)
    if existing.final_fault and not decision.replaces:
        notice(f"The run is not finished, since {folder.path / final.FINAL} is not whole: {existing.final_fault}.")
    if decision.continues:
        report_existing_run(lifecycle, record, existing)
    elif decision.replaces or not any(dist.all_gather_object(os.path.exists(folder.path / RECORD))):
        # A run that was killed before its first checkpoint keeps its settings until this one begins to train.
        run.write_record()
    publish_status(lifecycle, schedule.total_steps)
    return run


def make_scheduler(settings: Settings, total_steps: int) -> DsScheduler | HfScheduler | None:
    """None for the schedules that `set_learning_rate` in train.py writes out."""
    if "scheduler" in settings.sections:
        if settings.lr_scheduler_kwargs:
            raise UserError(f"Both lr_scheduler_kwargs and {settings.deepspeed} set the schedule. Keep one of them.")
        return DsScheduler(settings, total_steps)
    if settings.lr_scheduler_type in TRANSFORMERS_SCHEDULES or settings.lr_scheduler_kwargs:
        return HfScheduler(settings, total_steps)
    return None


def refusal(
    lifecycle: Lifecycle, record: RunRecord, existing: resume_policy.ExistingRun, changes: dict[str, str], steps: int
) -> str:
    path = lifecycle.folder.path
    step = resume_policy.step_to_go_on_from(existing, changes, steps)
    checkpoint = path / f"checkpoint-{step}" if step else None
    launcher = launcher_command(lifecycle.invocation.root, lifecycle.dist.world_size)
    return Refusal(path, existing.record, record, existing.finished, changes, checkpoint, launcher).message()


def report_existing_run(lifecycle: Lifecycle, record: RunRecord, existing: resume_policy.ExistingRun) -> None:
    path = lifecycle.folder.path
    changes = ", ".join(resume_policy.other_changes(record, existing))
    if existing.finished:
        print_rank0(f"This run is finished: its result is in {path / final.FINAL}.")
        if changes:
            notice(f"This start has {changes}. To train again with that, add --start_over.")
        return
    if changes:
        notice(f"The run continues with {changes}.")
    if resume_policy.edited_root_files(record, existing) or existing.record.get("given") != record["given"]:
        # A changed command may still be refused before it has loaded the checkpoint, and must then leave no trace.
        lifecycle.status_to_restore = read_json(path / STATUS)


def move_results_aside(lifecycle: Lifecycle, source: resume_policy.Source | None) -> None:
    folder = lifecycle.folder
    if source and source.in_output_dir:
        aside = folder.on_writers(move_aside, folder.path, source.manifest["step"])
        notice(f"What {folder.path} held after that checkpoint is now in {aside}.")
    else:
        aside = folder.on_writers(move_aside, folder.path)
        notice(f"What {folder.path} held is now in {aside}.")


def publish_status(lifecycle: Lifecycle, total_steps: int) -> None:
    """From here on, the run has a status.json in its folder."""
    folder = lifecycle.folder
    status = lifecycle.status
    lifecycle.owns_folder = True
    status.update(phase="loading")
    if lifecycle.trial:  # without total_steps, the supervisor does not take it for a run
        return
    if lifecycle.finished:
        last_status = read_json(folder.path / STATUS) or {}
        status.update(**{name: last_status.get(name) for name in PROGRESS_FIELDS})
        status.update(step=final.last_step(folder.path) or total_steps)
    status.update(total_steps=total_steps)
    if folder.is_writer:
        status.paths.append(folder.path / STATUS)
        status.write()
