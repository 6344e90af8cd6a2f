"""List the runs under a folder, with their state, their losses and the settings in which they differ."""

import json
import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from zeroloop.checkpointing.atomic import read_json
from zeroloop.config import Settings, UserError
from zeroloop.config.exit_states import FINISHED, RUNNING
from zeroloop.metrics.reading import LogLine, read_log
from zeroloop.run import final, identity
from zeroloop.run import folder as run_folders
from zeroloop.run.refusals import as_flag_value
from zeroloop.run.status import STATUS
from zeroloop.tools.flags import Parser

UNKNOWN = "-"
NOT_COMPARED = ("output_dir", "overwrite_output_dir")
# Two runs may name the same file or model, and have read different content from it.
CONTENT_COLUMNS = {"dataset": "tokens", "model_name_or_path": "weights"}
DIGEST_SHOWN = 8


@dataclass(frozen=True)
class ListedRun:
    folder: Path
    record: dict[str, Any]  # empty if run.json is damaged
    status: dict[str, Any]
    log: list[LogLine]

    @classmethod
    def read(cls, folder: Path) -> "ListedRun":
        return cls(
            folder, read_json(folder / run_folders.RECORD) or {}, read_json(folder / STATUS) or {}, read_log(folder)
        )

    def state(self) -> str:
        if run_folders.is_locked(self.folder):
            return RUNNING
        if run_folders.is_finished(self.folder, quick=True):
            return FINISHED
        state = self.status.get("state", RUNNING)
        # Its status was not written at the end, as after a kill; or its final/ has been damaged or taken away since.
        return {RUNNING: "interrupted", FINISHED: "no final/"}.get(state, state)

    def progress(self) -> str:
        last_logged = self.log[-1]["current_steps"] if self.log else 0
        step = final.last_step(self.folder) or max(self.status.get("step") or 0, last_logged)
        return f"{step}/{self.record.get('total_steps', '?')}"

    def losses(self) -> list[str]:
        """The last training loss, the last eval loss and the lowest. The log has null for one that is not finite."""
        training, evaluation = ([line[name] for line in self.log if name in line] for name in ("loss", "eval_loss"))
        lowest = sorted(loss for loss in evaluation if loss is not None)[:1]
        return [format_loss(losses) for losses in (training[-1:], evaluation[-1:], lowest)]

    def settings(self) -> dict[str, Any]:
        """As they were asked for, since `auto` depends on the hardware. One that the record lacks has its default."""
        values = identity.values_of(Settings()) | self.record.get("asked", {})
        run_identity = self.record.get("identity", {})
        values["global_batch_size"] = run_identity.get("global_batch_size")
        return {name: value for name, value in values.items() if name not in NOT_COMPARED}


def main(arguments: Sequence[str]) -> None:
    parser = Parser("runs", __doc__)
    parser.add_argument("folders", nargs="*", default=["runs"], metavar="FOLDER", help="Where to look. Default: runs.")
    options = parser.parse_args(arguments)

    run_paths: dict[Path, Path] = {}
    for name in options.folders:
        folder = run_folders.through_latest(Path(name).expanduser())
        if not folder.is_dir():
            raise UserError(f"There is no folder {folder}. Name the one that holds your runs' output_dirs.")
        for path in find_runs(folder):
            run_paths.setdefault(path.resolve(), path)
    if not run_paths:
        print(f"There is no run under {', '.join(options.folders)}.")
        return

    runs = [ListedRun.read(path) for path in run_paths.values()]
    differing = differing_columns(runs)
    rows = [["run", "state", "step", "loss", "eval_loss", "lowest", *differing]]
    for index, run in enumerate(runs):
        cells = [column[index] for column in differing.values()]
        rows.append([str(run.folder), run.state(), run.progress(), *run.losses(), *cells])
    print(format_table(rows))


def find_runs(top: Path) -> Iterator[Path]:
    """Links are followed, since a run often lies on another disk. What was moved to previous-N/ is a run too."""
    visited = set()
    for folder, subfolders, files in os.walk(top, followlinks=True):
        if os.path.realpath(folder) in visited:
            subfolders.clear()
            continue
        visited.add(os.path.realpath(folder))
        subfolders[:] = sorted(name for name in subfolders if not name.startswith("."))
        if run_folders.RECORD in files and (run_folders.RECIPE in files or STATUS in files):
            yield Path(folder)


def differing_columns(runs: Sequence[ListedRun]) -> dict[str, list[str]]:
    """By heading, a cell for each run: the settings that differ, and then differences that no setting shows."""
    known = [run for run in runs if "asked" in run.record and "identity" in run.record]
    settings = {run.folder: run.settings() for run in known}
    cells: dict[str, dict[Path, str]] = {}
    for name in dict.fromkeys(name for values in settings.values() for name in values):
        cells[name] = {folder: as_flag_value(values.get(name)) for folder, values in settings.items()}
    for setting, heading in CONTENT_COLUMNS.items():
        contents = {run.folder: str(run.record["identity"][setting])[:DIGEST_SHOWN] for run in known}
        pairs = {(cells[setting][folder], content) for folder, content in contents.items()}
        if len(pairs) > len({name for name, _ in pairs}):
            cells[heading] = contents
    for file in identity.ROOT_FILES:
        cells[file] = {run.folder: run.record.get("root_files", {}).get(file, "")[:DIGEST_SHOWN] for run in known}
    return {
        heading: [column.get(run.folder, UNKNOWN) for run in runs]
        for heading, column in cells.items()
        if differs(column)
    }


def differs(column: dict[Path, str]) -> bool:
    return len(set(column.values())) > 1


def format_loss(losses: list[float | None]) -> str:
    """`losses` has one entry or none."""
    if not losses:
        return UNKNOWN
    return "nan" if losses[0] is None else f"{losses[0]:.4f}"


def format_table(rows: list[list[str]]) -> str:
    """A line break or a terminal escape in a name is shown, and not obeyed."""
    rows = [[cell if cell.isprintable() else json.dumps(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = ["  ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True)).rstrip() for row in rows]
    return "\n".join(lines)
