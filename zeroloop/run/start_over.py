"""--start_over: emptying output_dir into a subfolder, so that the run begins at step 1 and nothing is deleted."""

import os
import re
from dataclasses import fields
from pathlib import Path

from zeroloop.checkpointing.atomic import fsync, unused_path
from zeroloop.config import Settings, UserError, notice
from zeroloop.distributed.context import DistContext
from zeroloop.run.final import FINAL, FINAL_LISTING
from zeroloop.run.folder import RECORD, RUN_FILES

RESULT = re.compile(rf"{FINAL}|checkpoint-\d+")
STAYS = re.compile(r"\..*|previous-\d+")  # the lock, the supervisor's files, and what was moved aside before
RESTART_COUNTS = ("TORCHELASTIC_RESTART_COUNT", "SLURM_RESTART_COUNT")


def should_start_over(settings: Settings, dist: DistContext) -> bool:
    """torchrun and Slurm restart a job with its whole command line, which must not throw its progress away."""
    is_restart_here = any(os.environ.get(name, "0") != "0" for name in RESTART_COUNTS)
    (is_restart,) = dist.any_rank(is_restart_here)  # a torchrun agent counts only its own node's failures
    if settings.start_over and is_restart:
        notice("This is a restart of the job, so --start_over does not apply again.")
    return settings.start_over and not is_restart


def move_everything_aside(folder: Path, settings: Settings, root: Path) -> Path | None:
    """Returns the new previous-N/, or None if there was nothing to move. What this run reads stays where it is."""
    entries = [entry for entry in folder.iterdir() if not STAYS.fullmatch(entry.name)]
    if any(path.is_relative_to(folder.resolve()) for path in (root, Path.cwd())):  # the project itself lies there
        entries = [entry for entry in entries if entry.name in (*RUN_FILES, FINAL_LISTING) or is_result(entry)]

    for setting, path in paths_in_use(settings):
        holders = [entry for entry in entries if holds(entry, path)]
        if any(is_result(entry) for entry in holders):
            raise UserError(
                f"--start_over would move {path}, which is this run's {setting}. Choose another output_dir."
            )
        entries = [entry for entry in entries if entry not in holders]
    if not entries:
        return None

    previous = unused_path(folder / "previous")
    previous.mkdir()
    # The record moves last, so that a crash half-way leaves no results without it.
    for entry in sorted(entries, key=lambda entry: (entry.name == RECORD, entry.name == FINAL)):
        entry.rename(previous / entry.name)
    fsync(previous)
    fsync(folder)
    return previous


def is_result(entry: Path) -> bool:
    return bool(RESULT.fullmatch(entry.name))


def holds(entry: Path, path: Path) -> bool:
    """Whether `path`, which may be a glob, is the entry or lies in it."""
    parent = entry.parent.resolve()
    entry = parent / entry.name
    spellings = (Path(os.path.abspath(path)), path.resolve())
    return any(entry.match(str(place)) or entry == place for each in spellings for place in (each, *each.parents))


def paths_in_use(settings: Settings) -> list[tuple[str, Path]]:
    """The paths that the run reads, each with the setting that names it."""
    paths = []
    for field in fields(settings):
        value = getattr(settings, field.name)
        if value and (field.metadata.get("path") or field.name == "token_cache_dir"):
            names = [value] if isinstance(value, str) else value
            paths += [(field.name, Path(name).expanduser()) for name in names]
    return paths
