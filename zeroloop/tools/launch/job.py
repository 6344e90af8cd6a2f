"""A job: one `launch.sh start`, with all its restarts and resumes. Its files are in runs/.launch/<time>-<id>/:

    job.json         how it was started (the fields of Job)
    state.json       how it is going (JobState)
    log              the output of the ranks and the supervisor
    stop, stop-now   created to ask the supervisor to stop
    .lock            held while the supervisor runs
    node-<rank>/     an agent's files

They cannot be in the run folder. Its name is known only once train.py has read the settings, and it may be on another
machine.
"""

import json
import socket
import time
import uuid
from contextlib import suppress
from dataclasses import asdict, dataclass, field, fields
from pathlib import Path
from typing import cast

from zeroloop.checkpointing.atomic import read_json, write_text
from zeroloop.run import folder as run_folders
from zeroloop.tools.launch.protocol import JobState, RunStatus, Work

JOBS_DIR = Path("runs", ".launch")
JOB_FILE = "job.json"


@dataclass
class Job:
    """All fields but `folder` are the keys of job.json, so their names are a file format."""

    folder: Path
    root: str  # the folder of train.py
    arguments: list[str]  # for train.py
    # These two are relative to `launch_dir` where possible, so that the project can be moved.
    working_folder: str = "."
    output_dir: str | None = None  # None until the run has opened its folder
    kept_here: bool = False  # whether output_dir was on this machine
    variables: dict[str, str] = field(default_factory=dict)  # the environment variables that `resume` restores
    hostfile: str | None = None
    num_gpus: int | None = None
    had_gpus: bool = False  # if so, it never restarts on the CPU
    resumed: bool = False
    host: str = field(default_factory=socket.gethostname)
    started: float = 0.0  # Unix time of the latest `start` or `resume`

    @classmethod
    def new(cls, root: Path, arguments: list[str]) -> "Job":
        name = time.strftime("%Y%m%d-%H%M%S-") + uuid.uuid4().hex[:6]
        return cls(folder=Path.cwd() / JOBS_DIR / name, root=str(root), arguments=arguments)

    @classmethod
    def load(cls, folder: Path) -> "Job | None":
        """Returns None if job.json is missing or damaged. Unknown keys are ignored."""
        saved = read_json(folder / JOB_FILE)
        if not saved:
            return None
        known_keys = {job_field.name for job_field in fields(cls)}
        return cls(folder, **{key: value for key, value in saved.items() if key in known_keys})

    def save(self) -> None:
        content = asdict(self)
        del content["folder"]
        write_text(self.folder / JOB_FILE, json.dumps(content, indent=1) + "\n")

    @property
    def state_file(self) -> Path:
        return self.folder / "state.json"

    @property
    def log_file(self) -> Path:
        return self.folder / "log"

    @property
    def stop_file(self) -> Path:
        return self.folder / "stop"

    @property
    def stop_now_file(self) -> Path:
        return self.folder / "stop-now"

    @property
    def launch_dir(self) -> Path:
        """The folder that holds runs/.launch/, which is where the user gave `start`."""
        return self.folder.parents[len(JOBS_DIR.parts)]

    @property
    def run_folder(self) -> Path | None:
        """output_dir as an absolute path."""
        if not self.output_dir:
            return None
        return (self.launch_dir / self.output_dir).resolve()

    def is_running(self) -> bool:
        """Whether its supervisor is alive."""
        return run_folders.is_locked(self.folder)

    def read_state(self) -> JobState:
        return cast(JobState, read_json(self.state_file) or {})

    def record_output_dir(self, status: RunStatus) -> None:
        """Save the run's output_dir, once. A run that reports total_steps has opened that folder."""
        if self.output_dir or not status.get("total_steps"):
            return
        output_dir = Path(cast(str, status["output_dir"]))
        self.kept_here = output_dir.is_dir()
        if output_dir.is_relative_to(self.launch_dir):
            output_dir = output_dir.relative_to(self.launch_dir)
        self.output_dir = str(output_dir)
        with suppress(OSError):  # the run itself reports a full disk
            self.save()

    def work(self) -> Work:
        """What every node runs. A restart uses the settings that the run saved, so the user may edit the recipe."""
        arguments = self.arguments
        recipe = None
        if self.run_folder:
            saved_recipe = self.run_folder / run_folders.RECIPE
            if saved_recipe.is_file():
                arguments = []
                recipe = saved_recipe.read_text()  # sent as text, since another node may have lost its copy
            arguments = [*arguments, f"--output_dir={self.run_folder}"]
        return Work(root=self.root, folder=str(self.folder), arguments=arguments, recipe=recipe)
