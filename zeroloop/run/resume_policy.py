"""Taking a run folder: the rules for starting again where a run already lies."""

import math
import os
import shutil
import uuid
from dataclasses import fields
from pathlib import Path
from typing import TYPE_CHECKING, Any

from zeroloop.checkpointing.atomic import read_json
from zeroloop.checkpointing.checksums import digest
from zeroloop.config import UserError, notice, print_rank0
from zeroloop.config.ds_config import read_ds_config
from zeroloop.run import folder, identity
from zeroloop.run.status import STATUS, STOP

if TYPE_CHECKING:
    from zeroloop.run.training_run import Run

DEFAULT_BATCH = 16
BATCH = ("global_batch_size", "per_device_train_batch_size", "gradient_accumulation_steps")
SAME_MODEL = ("model_name_or_path", "finetuning_type", "lora_rank", "lora_target", "additional_target")
MAY_DIFFER_BY_NODE = ("output_dir", "resume_from_checkpoint", "preprocessing_num_workers", "token_cache_dir")
ONCE_ONLY = ("output_dir", "overwrite_output_dir")  # they say where a run goes, and are no part of it


def open_folder(run: "Run", rows: Any, held_out: Any) -> None:
    settings = run.settings
    settings.global_batch_size = asked_batch(run)
    current = run.on_each_node(identity.identify, settings, rows.fingerprint)
    record = run.record = {
        "format": folder.FORMAT,
        "identity": current,
        "chat_template": run.first(run.together(identity.own_template, settings)),
        "held_out": held_out.fingerprint if held_out else None,
        "root_files": {name: digest(content) for name, content in run.code.items()},
        "packages": identity.package_versions(),
        "given": {name: run.asked[name] for name in sorted(settings.given) if name not in ONCE_ONLY},
        "asked": run.asked,
        "working_folder": os.getcwd(),
        "hardware": run.hardware,
    }
    compare_nodes(run)
    take(run)
    saved, steps, finished = survey(run)
    source = find_source(run, saved)
    goes_back = bool(source) and run.first(Path(run.source or "").resolve().parent == run.folder.resolve())

    # The global batch is never recomputed, unless other flags ask a finished run for another.
    earlier = source or saved
    reworded = finished and not source and any(saved.get("asked", run.asked)[key] != run.asked[key] for key in BATCH)
    asked = settings.global_batch_size
    if earlier and run.asked["global_batch_size"] is None and not reworded:
        current["global_batch_size"] = earlier["identity"]["global_batch_size"]

    changes = list(identity.differences(saved["identity"], current, settings).values()) if saved else []
    edited = [name for name, now in record["root_files"].items() if saved.get("root_files", {}).get(name, now) != now]
    changes += [f"{name} was edited" for name in edited if finished]
    changes += ["the checkpoint that it starts from"] if source else []
    changes += [] if saved else [f"it has no readable {folder.RECORD}"]
    replaces = bool(steps or finished) and bool(changes)
    if replaces and not goes_back:
        if not (finished and settings.overwrite_output_dir):
            raise UserError(refusal(run.folder, finished, changes))
        if not source:
            current["global_batch_size"] = asked

    settings.global_batch_size = current["global_batch_size"]
    run.steps_per_epoch = math.ceil(len(rows) / current["global_batch_size"])
    # Rounded first: 1.1 epochs of 10 steps are 11 steps, though the product of the floats is a little more.
    run.total_steps = settings.max_steps or max(1, math.ceil(round(settings.num_train_epochs * run.steps_per_epoch, 6)))
    if source:
        check_source(run, source)
    if settings.global_batch_size != asked:
        notice(f"This run keeps its global batch of {settings.global_batch_size} rows; the flags now imply {asked}.")
    if replaces:
        aside = run.in_folder(folder.move_aside, run.folder, source["step"] if goes_back else 0)
        notice(f"What {run.folder} held {'after that checkpoint ' if goes_back else ''}is now in {aside}.")

    continues = bool(saved) and not replaces
    run.finished = continues and finished
    if run.finished:
        print_rank0(f"This run is finished: its result is in {run.folder / folder.FINAL}.")
        return
    if continues:
        report_changes(run, saved, edited)
        if saved.get("hardware") == run.hardware and run.memory >= 0.97 * saved["memory"]:
            run.memory = saved["memory"]
    origin = {"path": settings.resume_from_checkpoint, "checksum": source["checksum"]} if source else None
    record |= {"origin": origin or (saved.get("origin") if continues else None), "memory": run.memory}
    record["total_steps"] = run.total_steps
    if not continues:
        run.write_record()
    elif edited or saved.get("given") != record["given"]:
        # Until it has loaded the checkpoint, another command may yet be refused, and must leave no trace on the run.
        run.earlier_status = read_json(run.folder / STATUS)


def asked_batch(run: "Run") -> int:
    typed, per_device, accumulation = (run.asked[name] for name in BATCH)
    implied = (per_device or 1) * (accumulation or 1) * run.ranks if per_device or accumulation else None
    # As in DeepSpeed, a factor that is left out takes whatever value makes up the global batch.
    clash = typed and implied and (typed != implied if per_device and accumulation else typed % implied)
    if clash and not any(run.gather(os.path.exists(run.folder / folder.RECORD))):
        sources = {name: run.settings.stated_by.get(name) for name in BATCH if run.asked[name]}
        if any(sources.values()) and not all(sources.values()):
            total, *factors = (f"{source or name} ({run.asked[name]})" for name, source in sources.items())
            raise UserError(
                f"{total} does not agree with {' x '.join(factors)} x ranks ({run.ranks}). "
                'Drop the setting, or write "auto" in the config.'
            )
        notice(f"A step takes global_batch_size, {typed} rows, not per-device size x accumulation x ranks, {implied}.")
    return typed or implied or DEFAULT_BATCH


def layout_in(section: Any) -> Any:
    """A DeepSpeed config without its paths, which each node may have of its own."""
    if not isinstance(section, dict):
        return section
    return {key: layout_in(value) for key, value in section.items() if not key.endswith("_path")}


def compare_nodes(run: "Run") -> None:
    skipped = {each.name for each in fields(run.settings) if each.metadata.get("path")} | {*MAY_DIFFER_BY_NODE}
    facts = {name: value for name, value in run.asked.items() if name not in skipped}
    facts |= {identity.BY_CONTENT.get(name, name): value for name, value in run.record["identity"].items()}
    facts |= {"resume_from_checkpoint": bool(run.settings.resume_from_checkpoint)}
    facts |= {"the DeepSpeed config": run.settings.deepspeed and layout_in(read_ds_config(run.settings.deepspeed))}
    facts |= {"the held-out rows' tokens": run.record["held_out"], "zeroloop's code": identity.package_fingerprint()}
    facts |= run.record["root_files"] | {f"the version of {name}": v for name, v in run.record["packages"].items()}
    first, *others = run.gather(facts)
    for rank, other in enumerate(others, start=1):
        if differing := sorted(name for name in first | other if first.get(name) != other.get(name)):
            raise UserError(
                f"{run.peers.name(rank)} differs from {run.peers.name(0)} in {', '.join(differing)}. "
                "Give every node the same files, packages and settings."
            )


def take(run: "Run") -> None:
    """Find out which nodes share the folder, and lock it once on each disk."""
    peers, stamp = run.peers, run.first(uuid.uuid4().hex)
    marks = {node: run.folder / f".node-{node}-{stamp}" for node in peers.nodes()}

    def mark() -> None:
        run.folder.mkdir(parents=True, exist_ok=True)
        marks[peers.node].touch()

    try:
        run.together(run.writing()(mark))
        run.keepers = run.gather(min(node for node, path in marks.items() if path.exists()))
    finally:
        if run.rank == peers.node and os.path.exists(marks[peers.node]):
            marks[peers.node].unlink()

    def lock() -> None:
        run.lock = folder.lock(run.folder)
        (run.folder / STOP).unlink(missing_ok=True)

    run.in_folder(lock)


def survey(run: "Run") -> tuple[dict[str, Any], list[int], bool]:
    """The record of the run that lies in the folder on any node, its checkpoints' steps, and whether it finished."""
    mine = folder.results(run.folder)
    names = {name for held in run.gather(mine) for name in held}

    def tidy() -> None:
        # What one node has committed was complete on all, so a rename that a crash cut off can be made now.
        for name in names.difference(mine):
            if (run.folder / folder.PARTIAL / name).is_dir():
                folder.commit(run.folder, name)
        shutil.rmtree(run.folder / folder.PARTIAL, ignore_errors=True)
        for draft in run.folder.glob(".*.draft"):
            draft.unlink(missing_ok=True)

    run.in_folder(tidy)
    records = run.gather(run.together(folder.read_record, run.folder) if names else None)
    holders = run.gather(bool(mine))
    saved = next((record for record, holds in zip(records, holders, strict=True) if record and holds), {})
    return saved, sorted(int(name.split("-")[1]) for name in names - {folder.FINAL}), folder.FINAL in names


def find_source(run: "Run", saved: dict[str, Any]) -> dict[str, Any]:
    """The manifest of resume_from_checkpoint, unless this run has gone on from it already, as before a restart."""
    named = run.settings.resume_from_checkpoint
    if not named or named.lower() in ("true", "false"):  # the Trainer's spelling of what happens here anyway
        return {}
    path, origin = Path(named).expanduser(), saved.get("origin") or {}
    manifest = next(filter(None, run.gather(run.together(folder.read_manifest, path))), None)
    if origin and run.first(origin["checksum"] == manifest["checksum"] if manifest else origin["path"] == named):
        changes = identity.differences(saved["identity"], run.record["identity"], run.settings)
        if changes.keys() <= (set() if run.asked["global_batch_size"] else {"global_batch_size"}):
            return {}
    if not manifest:
        steps = folder.checkpoint_steps(path)
        cure = f"Did you mean {path / f'checkpoint-{steps[-1]}'}?" if steps else "Name a run's checkpoint-N folder."
        raise UserError(f"resume_from_checkpoint is {path}, which has no sound {folder.MANIFEST}. {cure}")
    run.source = path
    return manifest


def check_source(run: "Run", source: dict[str, Any]) -> None:
    changes = identity.differences(source["identity"], run.record["identity"], run.settings)
    if unfit := [changes[name] for name in SAME_MODEL if name in changes]:
        raise UserError(f"{run.source} was trained with another model: {'; '.join(unfit)}. Give the same again.")
    if source["step"] > run.total_steps:
        raise UserError(
            f"{run.source} is at step {source['step']}, and this run ends at step {run.total_steps}. "
            "Steps count on from the checkpoint, so raise max_steps or num_train_epochs."
        )


def refusal(place: Path, finished: bool, changes: list[str]) -> str:
    cure = (
        "add --overwrite_output_dir to move it aside"
        if finished
        else "give its settings again to continue it, or name one of its checkpoints as resume_from_checkpoint"
    )
    return (
        f"{place} holds a different, {'finished' if finished else 'unfinished'} run. "
        f"What differs: {'; '.join(changes)}. Choose another --output_dir, or {cure}."
    )


def report_changes(run: "Run", saved: dict[str, Any], edited: list[str]) -> None:
    quiet = {*run.record["identity"], *identity.SEEN_IN_THE_TOKENS, *ONCE_ONLY, "resume_from_checkpoint"}
    quiet.remove("deepspeed")  # only two of its sections define the run
    changes = [f"an edited {name}" for name in edited]
    for part in ("asked", "packages"):
        before, now = saved.get(part, {}), run.record[part]
        changed = [name for name in now if name not in quiet and before.get(name, now[name]) != now[name]]
        changes += [f"{name} {now[name]} (was {before[name]})" for name in changed]
    if changes:
        notice(f"The run continues with {', '.join(changes)}.")
