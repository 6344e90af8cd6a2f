"""runs/latest: the one record of which run was the latest to begin training in a project. No torch is imported.

A project is the working folder. The file holds the run's output_dir, relative to the project if it lies there, so it
stays true when the project is copied or moved. It is no symlink, since some file systems have none.
"""

import os
from contextlib import suppress
from pathlib import Path

from zeroloop.checkpointing.atomic import read_json, write_text
from zeroloop.config import notice

LATEST = Path("runs", "latest")


def latest(project: Path = Path()) -> Path | None:
    """The folder of the project's latest run."""
    try:
        name = os.fsdecode((project / LATEST).read_bytes()).rstrip("\r\n")
    except OSError:
        return None
    if not name or "\0" in name:
        return None
    if os.path.isabs(name):
        return own_copy(Path(name), project) or Path(name)
    return project / name


def own_copy(folder: Path, project: Path) -> Path | None:
    """Release 0.1.0 also wrote absolute paths into the project. In a copied or moved one, they mean its own folder."""
    if recorded_working_folder(folder) == project.resolve():
        return None
    for original_project in folder.parents:
        copy = project / folder.relative_to(original_project)
        if recorded_working_folder(copy) == original_project:
            return copy
    return None


def recorded_working_folder(folder: Path) -> Path | None:
    """Where the run in `folder` was last started from. The project may have moved since."""
    working_folder = (read_json(folder / "run.json") or {}).get("working_folder")
    return Path(working_folder) if isinstance(working_folder, str) else None


def through_latest(path: Path) -> Path:
    """Resolve a path such as runs/latest/final, as if runs/latest were a symlink."""
    if not path.is_relative_to(LATEST):
        return path
    latest_folder = latest()
    return latest_folder / path.relative_to(LATEST) if latest_folder else path


def remember_as_latest(folder: Path, project: Path = Path()) -> None:
    """Call it when a real run begins to train: not for a preview or a dry run, nor while it may still be refused."""
    file = project / LATEST
    name = relative_to_project(folder, project)
    with suppress(OSError, ValueError):
        if file.read_text() == f"{name}\n":  # so that a restart needs no room on the disk
            return
    try:
        write_text(file, f"{name}\n")
    except OSError as error:
        with suppress(OSError):
            file.unlink()  # it would name another run
        notice(f"Cannot write {LATEST} ({error.strerror}), so give this run's folder to `resume` and the tools.")


def relative_to_project(path: Path, project: Path) -> Path:
    """An absolute path stays so only if it lies outside the project."""
    project = project.resolve()
    path = project / path
    for spelling in (path, path.resolve()):  # the second is for a project that was reached through a symlink
        if spelling.is_relative_to(project):
            return spelling.relative_to(project)
    return path
