"""What a run folder holds, and its lock. Nothing here imports torch."""

import errno
import json
import os
import shutil
from contextlib import suppress
from pathlib import Path
from typing import IO, Any

import yaml

from zeroloop.checkpointing.atomic import atomic_file, fsync, read_json, unused_path, write_text
from zeroloop.checkpointing.manifest import check_format, checkpoint_steps, read_manifest
from zeroloop.config import UserError, notice
from zeroloop.metrics import LOG, PLOT, TENSORBOARD
from zeroloop.run.status import STATUS

RunRecord = dict[str, Any]  # the content of run.json

RECORD = "run.json"
RECIPE = "recipe.yaml"
CODE = "code"
FINAL = "final"
LOCK = ".lock"
LATEST = Path("runs", "latest")


def lock(folder: Path) -> IO[str]:
    """Hold the folder until the returned file is closed. A POSIX lock dies with its process, and no child keeps it."""
    file = (folder / LOCK).open("a")
    try:
        os.lockf(file.fileno(), os.F_TLOCK, 0)
    except OSError as error:
        if error.errno in (errno.EACCES, errno.EAGAIN):
            file.close()
            raise UserError(
                f"Another run is using {folder}. Stop it (bash launch.sh stop {folder}), or choose another output_dir."
            ) from None
        notice(f"{folder} cannot be locked ({error.strerror}), so take care to start only one run in it.")
    return file


def is_locked(folder: Path) -> bool:
    """Whether a run in another process holds the folder. Asking never takes the lock."""
    try:
        with (folder / LOCK).open() as file:
            os.lockf(file.fileno(), os.F_TEST, 0)
    except OSError as error:
        return error.errno in (errno.EACCES, errno.EAGAIN)
    return False


def latest() -> Path | None:
    """The folder of the run that was last started from the working folder."""
    return Path(LATEST.read_text().removesuffix("\n")) if LATEST.is_file() else None


def through_latest(path: Path) -> Path:
    """runs/latest is a file, since some disks have no links, but a user may name it as if it were one."""
    return place / path.relative_to(LATEST) if path.is_relative_to(LATEST) and (place := latest()) else path


def remember_as_latest(folder: Path) -> None:
    with suppress(OSError):  # the working folder may be read-only
        write_text(LATEST, f"{folder}\n")


def check_holds_a_run(folder: Path) -> None:
    if not (folder / RECIPE).is_file():
        raise UserError(f"{folder} holds no run: it has no {RECIPE}. Name the output_dir of one.")


def results(folder: Path) -> list[str]:
    """The names of its checkpoints, oldest first, and then of final/."""
    return [f"checkpoint-{step}" for step in checkpoint_steps(folder)] + [FINAL] * (folder / FINAL).is_dir()


def read_record(folder: Path) -> dict[str, Any] | None:
    """run.json. If that is lost, the newest manifest still says which run this is."""
    record = read_json(folder / RECORD)
    if record and record.keys() >= {"format", "identity"}:
        check_format(record, folder / RECORD)
        return record
    manifests = (read_manifest(folder / f"checkpoint-{step}") for step in reversed(checkpoint_steps(folder)))
    return next(({"identity": manifest["identity"]} for manifest in manifests if manifest), None)


def write_record(folder: Path, record: dict[str, Any]) -> None:
    write_text(folder / RECIPE, yaml.safe_dump(record["given"], allow_unicode=True))
    write_text(folder / RECORD, json.dumps(record, indent=1, default=str) + "\n")


def keep_code(folder: Path, code: dict[str, bytes], keep_earlier: bool) -> None:
    copies = {path.name: path.read_bytes() for path in (folder / CODE).glob("*.py")}
    if keep_earlier and copies and copies != code:
        (folder / CODE).rename(unused_path(folder / CODE))
    for name, content in code.items():
        with atomic_file(folder / CODE / name) as file:
            file.write(content)


def move_aside(folder: Path, after: int = 0) -> Path:
    """Move the run, or what it did after a step, to a folder inside its own, which may be a mount point."""
    aside = unused_path(folder / "previous")
    aside.mkdir()
    for name in (RECORD, RECIPE, LOG, STATUS, CODE, PLOT, TENSORBOARD):
        if (folder / name).exists():
            (shutil.copytree if name in (CODE, TENSORBOARD) else shutil.copy)(folder / name, aside / name)
    # final/ goes last: a crash half-way must not leave what looks like an unfinished run.
    for name in [*(f"checkpoint-{step}" for step in checkpoint_steps(folder) if step > after), FINAL]:
        if (folder / name).exists():
            (folder / name).rename(aside / name)
    fsync(aside)
    fsync(folder)
    return aside
