"""The rules for starting where a run already lies: continue it, move it aside, or refuse and leave it untouched."""

import shutil
from dataclasses import dataclass
from pathlib import Path

from zeroloop.checkpointing import output_folder
from zeroloop.checkpointing.manifest import MANIFEST, PARTIAL, Manifest, checkpoint_steps, read_manifest
from zeroloop.checkpointing.output_folder import OutputFolder
from zeroloop.config import Settings, UserError
from zeroloop.distributed.context import DistContext
from zeroloop.run import identity
from zeroloop.run.final import FINAL, final_fault
from zeroloop.run.folder import RECORD, RunRecord, read_record, results
from zeroloop.run.record import NOT_SAVED
from zeroloop.run.schedule import BATCH_SETTINGS

SAME_MODEL = (
    "model_name_or_path",
    "finetuning_type",
    "lora_rank",
    "lora_target",
    "additional_target",
    "use_dora",
    "add_special_tokens",
)
MOST_FILES_NAMED = 5


@dataclass(frozen=True)
class ExistingRun:
    """What output_dir holds, on any node."""

    record: RunRecord  # empty if there are no results, or if the record is lost
    has_results: bool  # a checkpoint, or final/
    finished: bool  # final/ is whole
    final_fault: str | None  # what is wrong with a final/ that is there
    checkpoint_steps: list[int]


@dataclass(frozen=True)
class Source:
    """The checkpoint that `resume_from_checkpoint` names."""

    path: Path
    manifest: Manifest
    in_output_dir: bool  # so the run goes back to one of its own checkpoints


@dataclass(frozen=True)
class Decision:
    global_batch_size: int
    continues: bool  # the existing run
    replaces: bool  # its results are moved aside
    refused_for: dict[str, str]  # what differs, if the existing run may neither be continued nor moved aside


def inspect_folder(folder: OutputFolder) -> ExistingRun:
    """It also clears up after a crash in the middle of a save."""
    dist = folder.dist
    own_results = results(folder.path)
    results_by_rank = dist.all_gather_object(own_results)
    all_results = set().union(*results_by_rank)

    def clear_up() -> None:
        # A folder that one node has committed was complete on all, so a rename that a crash cut off can be made now.
        for name in all_results.difference(own_results):
            if (folder.path / PARTIAL / name).is_dir():
                output_folder.commit(folder.path, name)
        shutil.rmtree(folder.path / PARTIAL, ignore_errors=True)
        for draft in folder.path.glob(".*.draft"):
            draft.unlink(missing_ok=True)

    folder.on_writers(clear_up)
    own_record = dist.raise_on_all_ranks(read_record, folder.path) if all_results else None
    record = dist.first_not_none(own_record if own_results else None)
    checks_final = folder.is_writer and (folder.path / FINAL).is_dir()
    fault = dist.first_not_none(final_fault(folder.path) if checks_final else None)
    steps = sorted(int(name.removeprefix("checkpoint-")) for name in all_results - {FINAL})
    return ExistingRun(record or {}, bool(all_results), FINAL in all_results and not fault, fault, steps)


def find_source(settings: Settings, record: RunRecord, existing: ExistingRun, folder: OutputFolder) -> Source | None:
    """None if no checkpoint is named, or if the run has already gone on from it, as before a restart."""
    named = settings.resume_from_checkpoint
    if not named or named.lower() in ("true", "false"):  # the Trainer's way to ask for what happens here anyway
        return None
    dist = folder.dist
    path = Path(named).expanduser()
    manifest = dist.first_not_none(dist.raise_on_all_ranks(read_manifest, path))

    if started_from(existing, named, manifest, dist):
        changes = identity.run_differences(existing.record, record, settings)
        if record["asked"]["global_batch_size"] is None:
            changes.pop("global_batch_size", None)  # the run keeps its own
        if not changes:
            return None
    if not manifest:
        steps = checkpoint_steps(path)
        fix = f"Did you mean {path / f'checkpoint-{steps[-1]}'}?" if steps else "Name a run's checkpoint-N folder."
        raise UserError(f"resume_from_checkpoint is {path}, which has no valid {MANIFEST}. {fix}")
    return Source(path, manifest, dist.broadcast_object(path.resolve().parent == folder.path.resolve()))


def started_from(existing: ExistingRun, named: str, manifest: Manifest | None, dist: DistContext) -> bool:
    """By the checkpoint's checksum, or by its path if it has been deleted since."""
    origin = existing.record.get("origin")
    if not origin:
        return False
    if manifest:
        return origin["checksum"] == manifest["checksum"]
    return dist.broadcast_object(origin["path"] == named)  # nodes may name it differently


def decide(settings: Settings, record: RunRecord, existing: ExistingRun, source: Source | None) -> Decision:
    requested_batch_size = record["identity"]["global_batch_size"]
    batch_size = inherited_batch_size(record, existing, source) or requested_batch_size

    changes = {}
    if existing.record:
        current = record | {"identity": record["identity"] | {"global_batch_size": batch_size}}
        changes = identity.run_differences(existing.record, current, settings)
    else:
        changes[RECORD] = f"it has no readable {RECORD}"
    if held_out_rows_differ(record, existing) and (settings.load_best_model_at_end or settings.early_stopping_steps):
        changes["held_out"] = "the held-out rows, whose loss decides which step becomes final/"
    if existing.finished:  # an unfinished run may continue with edited code
        changes |= {name: f"{name} was edited" for name in edited_root_files(record, existing)}
    if source:
        changes["resume_from_checkpoint"] = "the checkpoint that it starts from"

    replaces = existing.has_results and bool(changes)
    if replaces and not (source and source.in_output_dir):
        if not (existing.finished and settings.overwrite_output_dir):
            return Decision(batch_size, continues=False, replaces=False, refused_for=changes)
        if not source:
            batch_size = requested_batch_size
    return Decision(batch_size, continues=bool(existing.record) and not replaces, replaces=replaces, refused_for={})


def held_out_rows_differ(record: RunRecord, existing: ExistingRun) -> bool:
    before = existing.record.get("held_out")
    return bool(before and record["held_out"]) and before != record["held_out"]


def inherited_batch_size(record: RunRecord, existing: ExistingRun, source: Source | None) -> int | None:
    """A run keeps its global batch on any world size. Only `global_batch_size` itself can ask for another."""
    asked = record["asked"]
    if asked["global_batch_size"] is not None:
        return None
    if source:
        return source.manifest["identity"]["global_batch_size"]
    if not existing.record:
        return None
    asked_before = existing.record.get("asked") or asked
    if existing.finished and any(asked_before[name] != asked[name] for name in BATCH_SETTINGS):
        return None  # with other batch flags, the command means a new run
    return existing.record["identity"]["global_batch_size"]


def edited_root_files(record: RunRecord, existing: ExistingRun) -> list[str]:
    before = existing.record.get("root_files", {})
    return [name for name, checksum in record["root_files"].items() if before.get(name, checksum) != checksum]


def step_to_go_on_from(existing: ExistingRun, changes: dict[str, str], total_steps: int) -> int | None:
    """For a start that is refused: the step of the newest checkpoint, if that start could train on from it."""
    if not existing.checkpoint_steps or changes.keys() & {*SAME_MODEL, RECORD, "resume_from_checkpoint"}:
        return None
    step = existing.checkpoint_steps[-1]
    has_steps_left = step < total_steps or (step == total_steps and not existing.finished)
    return step if has_steps_left else None


def check_source(source: Source, record: RunRecord, settings: Settings, total_steps: int) -> None:
    changes = identity.run_differences(source.manifest, record, settings)
    model_changes = [changes[name] for name in SAME_MODEL if name in changes]
    if model_changes:
        raise UserError(
            f"{source.path} was trained with another model: {'; '.join(model_changes)}. Give the same again."
        )
    if source.manifest["step"] > total_steps:
        raise UserError(
            f"{source.path} is at step {source.manifest['step']}, and this run ends at step {total_steps}. "
            "Steps count on from the checkpoint, so raise max_steps or num_train_epochs."
        )


def other_changes(record: RunRecord, existing: ExistingRun) -> list[str]:
    """What differs from the run's last start without making it another run."""
    unreported = {*record["identity"], *identity.SEEN_IN_THE_TOKENS, *NOT_SAVED, "resume_from_checkpoint"}
    unreported.remove("deepspeed")  # only two of its sections are part of the identity
    changes = [f"an edited {name}" for name in edited_root_files(record, existing)]
    code_before = existing.record.get("other_code", {})
    edited = [name for name, checksum in record["other_code"].items() if code_before.get(name, checksum) != checksum]
    changes += [f"an edited {name}" for name in edited[:MOST_FILES_NAMED]]
    if len(edited) > MOST_FILES_NAMED:
        changes.append(f"{len(edited) - MOST_FILES_NAMED} more edited files")
    if held_out_rows_differ(record, existing):
        files = ", ".join(record["data_files"]["eval_dataset"])
        changes.append(f"other held-out rows{f' in {files}' if files else ''} (earlier eval losses do not compare)")
    gpus_before = gpus_in(existing.record)
    if gpus_before and not gpus_in(record) and not existing.finished:
        changes.append(f"no GPU (it trained on {gpus_before[0]})")
    for section in ("asked", "packages"):
        before = existing.record.get(section, {})
        for name, value in record[section].items():
            if name not in unreported and before.get(name, value) != value:
                changes.append(f"{name} {value} (was {before[name]})")
    return changes


def gpus_in(record: RunRecord) -> list[str]:
    return [name for name in record.get("hardware", []) if not name.startswith("CPU")]
