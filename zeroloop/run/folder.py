"""The files in a run's folder (`output_dir`), and the lock on it. Nothing here imports torch."""

import errno
import json
import os
import shutil
from contextlib import suppress
from pathlib import Path
from typing import IO, Any

from zeroloop.checkpointing.atomic import atomic_file, fsync, read_json, unused_path, write_text
from zeroloop.checkpointing.manifest import check_format, checkpoint_steps, read_manifest
from zeroloop.config import UserError, notice
from zeroloop.config.exit_states import FINISHED
from zeroloop.config.recipe import compose_recipe, dump_recipe, read_recipe_text
from zeroloop.metrics import LOG, PLOT, TENSORBOARD
from zeroloop.run.final import FINAL, FINAL_LISTING, final_fault
from zeroloop.run.latest import LATEST, latest, remember_as_latest, through_latest  # noqa: F401  (released names)
from zeroloop.run.status import STATUS

RunRecord = dict[str, Any]  # the content of run.json

RECORD = "run.json"
RECIPE = "recipe.yaml"  # the settings that the user gave
CODE = "code"  # a copy of the root files
LOCK = ".lock"
RUN_FILES = (RECORD, RECIPE, LOG, STATUS, CODE, PLOT, TENSORBOARD)  # what a run writes besides its results

HELD_BY_ANOTHER_PROCESS = (errno.EACCES, errno.EAGAIN)  # POSIX allows lockf to report either


# The lock


def lock(folder: Path) -> IO[str]:
    """Lock the folder until the returned file is closed.

    It is a POSIX lock, so it is released when this process dies, and child processes do not inherit it.
    """
    file = (folder / LOCK).open("a")
    try:
        os.lockf(file.fileno(), os.F_TLOCK, 0)
    except OSError as error:
        if error.errno in HELD_BY_ANOTHER_PROCESS:
            file.close()
            raise UserError(
                f"Another run is using {folder}. Stop it (bash launch.sh stop {folder}), or choose another output_dir."
            ) from None
        notice(f"{folder} cannot be locked ({error.strerror}), so take care to start only one run in it.")
    return file


def is_locked(folder: Path) -> bool:
    """Whether a run in another process has locked the folder. This only tests the lock, and never takes it."""
    try:
        with (folder / LOCK).open() as file:
            os.lockf(file.fileno(), os.F_TEST, 0)
    except OSError as error:
        return error.errno in HELD_BY_ANOTHER_PROCESS
    return False


# The folder's content


def check_holds_a_run(folder: Path) -> None:
    if "given" not in (read_json(folder / RECORD) or {}) and saved_recipe(folder) is None:
        raise UserError(f"{folder} holds no run: it has no {RECIPE}. Name the output_dir of one.")


def is_finished(folder: Path, quick: bool = False) -> bool:
    """Whether the run has a whole final/, or has ended under save_nothing. `quick` skips the checksums."""
    saves_nothing = (read_json(folder / RECORD) or {}).get("settings", {}).get("save_nothing")
    if saves_nothing and (read_json(folder / STATUS) or {}).get("state") == FINISHED:
        return True
    return final_fault(folder, quick) is None


def saved_recipe(folder: Path) -> str | None:
    """The text of recipe.yaml, which the user may have edited. If that is lost or damaged, run.json stands in."""
    given = (read_json(folder / RECORD) or {}).get("given")
    original = None if given is None else dump_recipe(given)
    try:
        text = read_recipe_text(folder / RECIPE)
        names = [key.value for key, _ in compose_recipe(text, folder / RECIPE).value]
    except UserError:
        return original
    if original and original.startswith(text) and text != original.removesuffix("\n"):
        lacks_the_model = "model_name_or_path:" in original and "model_name_or_path" not in names
        if lacks_the_model or not text.endswith("\n"):  # it was cut short, and not edited
            return original
    return text


def restore_recipe(path: Path) -> None:
    """If `path` is the recipe.yaml of a run, and is lost or damaged, write it again from run.json."""
    if path.name != RECIPE or not (path.parent / RECORD).is_file():
        return
    text = saved_recipe(path.parent)
    if text is None:
        return
    with suppress(UserError):
        if read_recipe_text(path) == text:
            return
    message = f"{path} was missing or damaged, and is restored from {RECORD}."
    with suppress(OSError):  # reading the recipe will report it
        if path.exists() and path.stat().st_size:
            kept = shutil.copy(path, unused_path(path.with_name(f"replaced-{RECIPE}")))
            message += f" Any edit of yours is undone, and kept in {kept}."
        write_text(path, text)
        notice(message)


def results(folder: Path) -> list[str]:
    """The names of the run's checkpoints, oldest first, followed by "final" unless that is absent or empty."""
    names = [f"checkpoint-{step}" for step in checkpoint_steps(folder)]
    if any((folder / FINAL).glob("*")):
        names.append(FINAL)
    return names


def read_record(folder: Path) -> RunRecord | None:
    """run.json. If it is missing or damaged, a record with only the identity, from the newest intact manifest."""
    record = read_json(folder / RECORD)
    if record and "format" in record and "identity" in record:
        check_format(record, folder / RECORD)
        return record
    for step in reversed(checkpoint_steps(folder)):
        manifest = read_manifest(folder / f"checkpoint-{step}")
        if manifest:
            return {"identity": manifest["identity"], "weights": manifest.get("weights", {})}
    return None


def write_record(folder: Path, record: RunRecord) -> None:
    """Write run.json, and the settings that the user gave as recipe.yaml."""
    write_text(folder / RECIPE, dump_recipe(record["given"]))
    write_text(folder / RECORD, json.dumps(record, indent=1, default=str) + "\n")


def keep_code(folder: Path, code: dict[str, bytes], keep_earlier: bool) -> None:
    """Write the root files to code/. With `keep_earlier`, an earlier copy that differs is first renamed to code-N/."""
    code_folder = folder / CODE
    earlier_code = {path.name: path.read_bytes() for path in code_folder.glob("*.py")}
    if keep_earlier and earlier_code and earlier_code != code:
        code_folder.rename(unused_path(code_folder))
    for name, content in code.items():
        with atomic_file(code_folder / name) as file:
            file.write(content)


def move_aside(folder: Path, after: int = 0) -> Path:
    """Move final/ and the checkpoints after step `after` to a new previous-N/, with a copy of the logs and settings.

    That is a subfolder, because `folder` itself may be a mount point, which cannot be renamed.
    """
    previous = unused_path(folder / "previous")
    previous.mkdir()
    for name in RUN_FILES:
        if not (folder / name).exists():
            continue
        if name in (CODE, TENSORBOARD):
            shutil.copytree(folder / name, previous / name)
        else:
            shutil.copy(folder / name, previous / name)

    # final/ moves last, so that a crash half-way cannot leave what looks like an unfinished run.
    later_checkpoints = [f"checkpoint-{step}" for step in checkpoint_steps(folder) if step > after]
    for name in (*later_checkpoints, FINAL_LISTING, FINAL):
        if (folder / name).exists():
            (folder / name).rename(previous / name)
    fsync(previous)
    fsync(folder)
    return previous
