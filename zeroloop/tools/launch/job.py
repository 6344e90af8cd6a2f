"""What one `start` leaves under runs/.launch/, and how the other commands find it.

The run's own folder will not do: its name is known only once train.py has read the settings, and it may lie on
another machine. A job's folder holds job.json, state.json, the log, and the lock of its supervisor.
"""

import json
import os
import socket
import time
import uuid
from contextlib import suppress
from dataclasses import asdict, dataclass, field, fields
from pathlib import Path
from typing import Any

from zeroloop.checkpointing.atomic import read_json, write_text
from zeroloop.config import UserError
from zeroloop.config.exit_states import FINISHED, REFUSED
from zeroloop.run import folder as runs

HOME = Path("runs", ".launch")
JOB, STATE, LOG, STOP, STOP_NOW = "job.json", "state.json", "log", "stop", "stop-now"


@dataclass
class Job:
    folder: Path
    root: str  # where train.py lies
    arguments: list[str]
    working_folder: str = "."  # this and output_dir start from `base`, so that the project can be moved
    output_dir: str | None = None  # known once the run has taken its folder
    kept_here: bool = False  # whether that folder lay on this machine
    variables: dict[str, str] = field(default_factory=dict)
    hostfile: str | None = None
    num_gpus: int | None = None
    had_gpus: bool = False
    resumed: bool = False
    host: str = field(default_factory=socket.gethostname)
    started: float = 0.0

    @classmethod
    def new(cls, root: Path, arguments: list[str]) -> "Job":
        name = time.strftime("%Y%m%d-%H%M%S-") + uuid.uuid4().hex[:6]
        return cls(Path.cwd() / HOME / name, str(root), arguments)

    @classmethod
    def load(cls, folder: Path) -> "Job | None":
        saved = read_json(folder / JOB)
        known = {each.name for each in fields(cls)}
        return cls(folder, **{key: saved[key] for key in saved.keys() & known}) if saved else None

    def save(self) -> None:
        content = {key: value for key, value in asdict(self).items() if key != "folder"}
        write_text(self.folder / JOB, json.dumps(content, indent=1) + "\n")

    @property
    def base(self) -> Path:
        return self.folder.parents[len(HOME.parts)]

    @property
    def run_folder(self) -> Path | None:
        return (self.base / self.output_dir).resolve() if self.output_dir else None

    @property
    def running(self) -> bool:
        return runs.is_locked(self.folder)

    @property
    def state(self) -> dict[str, Any]:
        return read_json(self.folder / STATE) or {}

    def learn_folder(self, status: dict[str, Any]) -> None:
        if not self.output_dir and status.get("total_steps"):
            place = Path(status["output_dir"])
            self.output_dir = str(place.relative_to(self.base) if place.is_relative_to(self.base) else place)
            self.kept_here = place.is_dir()
            with suppress(OSError):  # a full disk is for the run to report
                self.save()

    def work(self) -> dict[str, Any]:
        """What a node is to run. Once the run has saved its settings, an edit to the recipe no longer reaches it."""
        arguments, recipe = self.arguments, None
        if place := self.run_folder:
            if (place / runs.RECIPE).is_file():
                arguments, recipe = [], (place / runs.RECIPE).read_text()  # as text: another node may have lost its own
            arguments = [*arguments, f"--output_dir={place}"]
        return {"root": self.root, "folder": str(self.folder), "arguments": arguments, "recipe": recipe}


def jobs_in(*bases: Path) -> list[Job]:
    """Newest first. Nodes that share a disk each have jobs of their own in it."""
    found = {path.resolve(): Job.load(path) for base in bases for path in (base.resolve() / HOME).glob("*/")}
    jobs = sorted(filter(None, found.values()), key=lambda job: -job.started)
    ranked = [job for job in jobs if "NODE_RANK" in job.variables]
    mine = [job for job in ranked if job.host == socket.gethostname()] or ranked
    if "NODE_RANK" in os.environ:
        mine = [job for job in ranked if job.variables["NODE_RANK"] == os.environ["NODE_RANK"]]
    return [job for job in jobs if job in mine or job not in ranked]


def find(root: Path, named: str | None, command: str) -> tuple[Job | None, Path | None]:
    """The job and the run folder that a command means. A run that was started without launch.sh has no job."""
    if named:
        return find_named(root, runs.through_latest(Path(named)).resolve())
    base = Path.cwd() if HOME.is_dir() or runs.latest() else root
    jobs = jobs_in(base)
    if command == "stop":
        jobs.sort(key=lambda job: not job.running)
    # A typo or a preview must not take the place of a month's run, though `status` shows why a start was refused.
    passed_over = {"resume": (REFUSED, FINISHED), "status": (FINISHED,)}.get(command, ())
    jobs = [job for job in jobs if job.output_dir or job.state.get("state") not in passed_over]
    bare = place.resolve() if (place := runs.latest()) else None
    is_newer = bare and (not jobs or (runs.LATEST.stat().st_mtime > jobs[0].started and not jobs[0].running))
    if is_newer and all(job.run_folder != bare for job in jobs):
        return None, bare
    if not jobs:
        raise UserError(f"No run was started from {Path.cwd()}. Name a run's folder, or: bash launch.sh start")
    return jobs[0], jobs[0].run_folder


def find_named(root: Path, place: Path) -> tuple[Job | None, Path]:
    started_in = Path((read_json(place / runs.RECORD) or {}).get("working_folder", "."))
    jobs = sorted(jobs_in(Path.cwd(), root, started_in), key=lambda job: not job.running)
    for job in jobs:
        heading_for = job.state.get("output_dir") if job.running else None
        if job.run_folder == place or (heading_for and Path(heading_for).resolve() == place):
            return job, place
    runs.check_holds_a_run(place)
    return None, place
