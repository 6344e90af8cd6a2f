"""A job: one `launch.sh start`, with all its restarts and resumes. Its files are in runs/.launch/<time>-<id>/:

    job.json         how it was started (the fields of Job)
    state.json       how it is going (JobState)
    log              the output of the ranks and the supervisor
    stop, stop-now   created to ask the supervisor to stop
    .lock            held while the supervisor runs

They cannot be in the run folder. Its name is known only once train.py has read the settings, and it may be on another
machine.
"""

import json
import os
import socket
import time
import uuid
from contextlib import suppress
from dataclasses import asdict, dataclass, field, fields
from pathlib import Path
from typing import cast

from zeroloop.checkpointing.atomic import read_json, write_text
from zeroloop.run import folder as run_folders
from zeroloop.run.latest import recorded_working_folder, relative_to_project
from zeroloop.tools.launch.protocol import JobState, RunStatus, Work
from zeroloop.tools.launch.relocation import relocate, relocate_recipe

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
    trained: bool = False  # whether the run got as far as training
    launched_from: str | None = None  # where `launch_dir` was when the job was saved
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
        if not saved.keys() >= {"root", "arguments"}:
            return None
        job = cls(folder, **{key: value for key, value in saved.items() if key in known_keys})
        job.follow_project()
        return job

    def save(self) -> None:
        self.launched_from = str(self.launch_dir)
        content = asdict(self)
        del content["folder"]
        write_job_file(self.folder / JOB_FILE, json.dumps(content, indent=1) + "\n")

    def follow_project(self) -> None:
        """If the project was copied or moved, point the absolute paths at its own files."""
        old_dir = Path(self.launched_from) if self.launched_from else None
        if old_dir is None and self.run_folder and self.working_folder == ".":  # a job of release 0.1.0
            old_dir = recorded_working_folder(self.run_folder)
        if old_dir is None or old_dir == self.launch_dir:
            return

        # train.py may also lie above the folder of the start.
        root = os.path.normpath(self.launch_dir / os.path.relpath(self.root, old_dir))
        if os.path.isfile(os.path.join(root, "train.py")):
            self.root = root
        self.working_folder = relocate(self.working_folder, old_dir, self.launch_dir)
        if self.hostfile:
            self.hostfile = relocate(self.hostfile, old_dir, self.launch_dir)
        self.variables = {name: relocate(value, old_dir, self.launch_dir) for name, value in self.variables.items()}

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

    @property
    def has_trained(self) -> bool:
        return self.trained or self.read_state().get("step") is not None  # release 0.1.0 saved only the step

    def is_running(self) -> bool:
        """Whether its supervisor is alive."""
        return run_folders.is_locked(self.folder)

    def read_state(self) -> JobState:
        return cast(JobState, read_json(self.state_file) or {})

    def record_status(self, status: RunStatus) -> None:
        """Note the run's two milestones. It reports total_steps once it has its folder, and a step once it trains."""
        if not status.get("total_steps"):
            return
        has_news = False
        if not self.output_dir:
            output_dir = Path(cast(str, status["output_dir"]))
            self.kept_here = os.path.isdir(output_dir)
            self.output_dir = str(relative_to_project(output_dir, self.launch_dir))
            has_news = True

        if status.get("step") is not None and not self.trained:
            self.trained = True
            has_news = True
        if has_news:
            with suppress(OSError):
                self.save()

    def work(self) -> Work:
        """What every node runs. Once the run has trained, that is what it saved, so the user may edit the recipe."""
        arguments = self.arguments
        recipe = None
        if self.output_dir:
            # Before that, the folder may still hold the settings of an earlier start.
            if self.has_trained or not arguments:
                recipe = self.saved_recipe()  # sent as text, since another node may have lost its copy
            if recipe is not None:
                arguments = []
            arguments = [*arguments, f"--output_dir={self.launch_dir / self.output_dir}"]
        return Work(root=self.root, folder=str(self.folder), arguments=arguments, recipe=recipe)

    def saved_recipe(self) -> str | None:
        assert self.run_folder is not None
        recipe = run_folders.saved_recipe(self.run_folder)
        started_from = recorded_working_folder(self.run_folder)
        working_folder = self.launch_dir / self.working_folder
        if recipe is None or started_from is None or started_from == working_folder:
            return recipe
        return relocate_recipe(recipe, started_from, working_folder)


def write_job_file(path: Path, text: str, durable: bool = True) -> None:
    """Atomically if there is room. On a full disk, the file can still be rewritten within the block that it has."""
    try:
        write_text(path, text, durable)
    except OSError:
        with path.open("r+b") as file:
            file.write(text.encode())
            file.truncate()
