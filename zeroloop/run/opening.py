"""Opening a run: taking output_dir, and finding out whether this start is a new run or continues one."""

import os

from zeroloop.checkpointing.atomic import read_json
from zeroloop.config import Settings, notice, print_rank0
from zeroloop.dataset.store import TokenizedDataset
from zeroloop.memory.device import measure_memory
from zeroloop.metrics.monitors import check_monitor_packages
from zeroloop.model.hub_upload import check_upload_settings
from zeroloop.run import resume_policy
from zeroloop.run.ds_config_check import check_ds_config
from zeroloop.run.folder import FINAL, RECORD, move_aside, remember_as_latest
from zeroloop.run.lifecycle import Lifecycle
from zeroloop.run.record import check_nodes_agree, new_record
from zeroloop.run.schedule import check_batch_settings, make_schedule, requested_batch_size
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
    if lifecycle.trial:
        folder.path = lifecycle.trial.choose_scratch_folder(folder.path)

    if not any(dist.all_gather_object(os.path.exists(folder.path / RECORD))):
        check_batch_settings(settings, dist.world_size)
    batch_size = requested_batch_size(settings, dist.world_size)
    record = new_record(lifecycle.invocation, settings, batch_size, train_dataset, eval_dataset, dist)
    check_nodes_agree(record, settings, dist)

    lifecycle.take_folder()
    existing = resume_policy.inspect_folder(folder)
    source = resume_policy.find_source(settings, record, existing, folder)
    decision = resume_policy.decide(settings, record, existing, source, folder.path)
    record["identity"]["global_batch_size"] = decision.global_batch_size
    tokens_per_epoch = int(train_dataset.lengths.sum())
    schedule = make_schedule(settings, decision.global_batch_size, len(train_dataset), tokens_per_epoch)
    if source:
        resume_policy.check_source(source, record, settings, schedule.total_steps)
    if schedule.global_batch_size != batch_size:
        notice(
            f"This run keeps its global batch of {schedule.global_batch_size} rows; the flags now imply {batch_size}."
        )
    if decision.replaces:
        move_results_aside(lifecycle, source)

    # The memory decides the micro-batch size, and so the rounding. A resume on the same hardware must be exact.
    hardware, free_bytes = zip(*dist.all_gather_object(measure_memory(dist)), strict=True)
    record["hardware"] = list(hardware)
    record["memory"] = min(free_bytes)
    same_hardware = decision.continues and existing.record.get("hardware") == record["hardware"]
    if same_hardware and record["memory"] >= SAME_MEMORY * existing.record["memory"]:
        record["memory"] = existing.record["memory"]

    record["total_steps"] = schedule.total_steps
    record["origin"] = existing.record.get("origin") if decision.continues else None
    if source:
        record["origin"] = {"path": settings.resume_from_checkpoint, "checksum": source.manifest["checksum"]}

    lifecycle.finished = decision.continues and existing.finished
    run = TrainingRun(lifecycle, settings, record, schedule, source.path if source else None)
    if not decision.continues:
        run.write_record()
    elif existing.finished:
        print_rank0(f"This run is finished: its result is in {folder.path / FINAL}.")
    else:
        resume_policy.report_changes(record, existing)
        if resume_policy.edited_root_files(record, existing) or existing.record.get("given") != record["given"]:
            # A changed command may still be refused before it has loaded the checkpoint, and must then leave no trace.
            lifecycle.status_to_restore = read_json(folder.path / STATUS)
    publish_status(lifecycle, schedule.total_steps)
    return run


def move_results_aside(lifecycle: Lifecycle, source: resume_policy.Source | None) -> None:
    folder = lifecycle.folder
    if source and source.in_output_dir:
        aside = folder.on_writers(move_aside, folder.path, source.manifest["step"])
        notice(f"What {folder.path} held after that checkpoint is now in {aside}.")
    else:
        aside = folder.on_writers(move_aside, folder.path)
        notice(f"What {folder.path} held is now in {aside}.")


def publish_status(lifecycle: Lifecycle, total_steps: int) -> None:
    """From here on, the run has a status.json in its folder, and is the latest run."""
    folder = lifecycle.folder
    status = lifecycle.status
    lifecycle.owns_folder = True
    status.update(phase="loading")
    if lifecycle.trial:  # without total_steps, the supervisor does not take it for a run
        return
    if lifecycle.finished:
        last_status = read_json(folder.path / STATUS) or {}
        status.update(**{name: last_status.get(name) for name in PROGRESS_FIELDS})
        status.update(step=total_steps)
    status.update(total_steps=total_steps)
    if folder.is_writer:
        status.paths.append(folder.path / STATUS)
        status.write()
    if lifecycle.dist.local_rank == 0:
        remember_as_latest(folder.path)
