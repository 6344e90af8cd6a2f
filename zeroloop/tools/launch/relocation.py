"""Follows a project that was copied or moved, so that `resume` uses its own code and data, and not the original's."""

import os
from pathlib import Path

from zeroloop.checkpointing.atomic import read_json
from zeroloop.config import UserError
from zeroloop.config.recipe import dump_recipe, parse_recipe
from zeroloop.run.latest import LATEST, recorded_working_folder
from zeroloop.run.status import STATUS


def relocate(value: str, old_project: Path, new_project: Path) -> str:
    """If `value` is an absolute path into the old project, and the new one has that file too, the path of that."""
    path = Path(value)
    if not path.is_absolute() or not path.is_relative_to(old_project):
        return value
    moved = new_project / path.relative_to(old_project)
    is_glob = "*" in value
    return str(moved) if is_glob or os.path.exists(moved) else value


def relocate_recipe(recipe: str, old_project: Path, new_project: Path) -> str:
    """The text of a run's saved settings, with each path relocated."""

    def relocate_value(value: object) -> object:
        if isinstance(value, list):
            return [relocate_value(item) for item in value]
        return relocate(value, old_project, new_project) if isinstance(value, str) else value

    try:
        values = parse_recipe(recipe, old_project)
    except UserError:
        return recipe  # train.py will say what is wrong with it
    relocated = {name: relocate_value(value) for name, value in values.items()}
    return recipe if relocated == values else dump_recipe(relocated)


def project_of(run_folder: Path) -> Path | None:
    """The working folder that a run belongs to: the one it was started from, or the copy of it in which it lies."""
    started_from = recorded_working_folder(run_folder)
    if started_from is None:
        return None
    old_run_folder = Path((read_json(run_folder / STATUS) or {}).get("output_dir") or "")
    if old_run_folder.is_relative_to(started_from):
        place_in_project = old_run_folder.relative_to(started_from)
        for project in run_folder.parents:
            # A run that was copied alone has no runs/latest around it, and still needs the original's data.
            if project / place_in_project == run_folder and os.path.exists(project / LATEST):
                return project
    return started_from if os.path.isdir(started_from) else None
