"""Finds the run that resume, stop, status or logs means: the one in the folder named, or else the latest."""

import os
import socket
from dataclasses import dataclass
from pathlib import Path

from zeroloop.checkpointing.atomic import read_json
from zeroloop.config import UserError
from zeroloop.config.exit_states import FINISHED, REFUSED
from zeroloop.run import folder as run_folders
from zeroloop.tools.launch.job import JOBS_DIR, Job

# Each command skips the jobs that ended in these states without opening a run folder. A typo (refused) or a preview
# (finished) must not hide the real run before it. `status` does show why a start was refused.
SKIPPED_STATES = {"resume": (REFUSED, FINISHED), "status": (FINISHED,)}


@dataclass
class FoundRun:
    """At least one of the two fields is set."""

    job: Job | None  # None if the run was started without launch.sh
    folder: Path | None  # its output_dir; None if train.py has not got that far

    def is_running(self) -> bool:
        """Whether its supervisor or its ranks are alive."""
        if self.job and self.job.is_running():
            return True
        return self.folder is not None and run_folders.is_locked(self.folder)


def find_run(root: Path, named_folder: str | None, command: str) -> FoundRun:
    if named_folder:
        return find_run_in_folder(root, run_folders.through_latest(Path(named_folder)).resolve())
    return find_latest_run(root, command)


def find_run_in_folder(root: Path, run_folder: Path) -> FoundRun:
    record = read_json(run_folder / run_folders.RECORD) or {}
    working_folder = Path(record.get("working_folder", "."))
    for job in running_first(list_jobs(Path.cwd(), root, working_folder)):
        if job.run_folder == run_folder or is_about_to_open(job, run_folder):
            return FoundRun(job, run_folder)
    run_folders.check_holds_a_run(run_folder)
    return FoundRun(None, run_folder)


def is_about_to_open(job: Job, run_folder: Path) -> bool:
    """While a run is still loading, its output_dir is in state.json but not yet in job.json."""
    if not job.is_running():
        return False
    output_dir = job.read_state().get("output_dir")
    if not output_dir:
        return False
    return Path(output_dir).resolve() == run_folder


def find_latest_run(root: Path, command: str) -> FoundRun:
    latest_folder = run_folders.latest()  # train.py records it, however it was started
    has_runs_here = JOBS_DIR.is_dir() or latest_folder is not None
    jobs = list_jobs(Path.cwd() if has_runs_here else root)
    if command == "stop":
        jobs = running_first(jobs)
    skipped_states = SKIPPED_STATES.get(command, ())
    jobs = [job for job in jobs if job.output_dir or job.read_state().get("state") not in skipped_states]

    if latest_folder and is_newer_run_without_job(latest_folder.resolve(), jobs):
        return FoundRun(None, latest_folder.resolve())
    if not jobs:
        raise UserError(f"No run was started from {Path.cwd()}. Name a run's folder, or: bash launch.sh start")
    return FoundRun(jobs[0], jobs[0].run_folder)


def is_newer_run_without_job(latest_folder: Path, jobs: list[Job]) -> bool:
    """Whether runs/latest names a run that was started without launch.sh, and that comes before `jobs[0]`."""
    if not jobs:
        return True
    if jobs[0].is_running() or any(job.run_folder == latest_folder for job in jobs):
        return False
    return run_folders.LATEST.stat().st_mtime > jobs[0].started


def list_jobs(*launch_dirs: Path) -> list[Job]:
    """This node's jobs that were started from any of the folders, newest first."""
    jobs_by_folder = {}
    for launch_dir in launch_dirs:
        for job_folder in (launch_dir.resolve() / JOBS_DIR).glob("*/"):
            job = Job.load(job_folder)
            if job:
                jobs_by_folder[job_folder.resolve()] = job
    jobs = sorted(jobs_by_folder.values(), key=lambda job: job.started, reverse=True)
    return without_other_nodes_jobs(jobs)


def without_other_nodes_jobs(jobs: list[Job]) -> list[Job]:
    """Nodes that are started with NODE_RANK each have a job, and on a shared disk they see each other's."""
    per_node_jobs = [job for job in jobs if "NODE_RANK" in job.variables]
    if "NODE_RANK" in os.environ:
        own_jobs = [job for job in per_node_jobs if job.variables["NODE_RANK"] == os.environ["NODE_RANK"]]
    else:
        # If none has this host's name, as in a new container, any may be ours.
        own_jobs = [job for job in per_node_jobs if job.host == socket.gethostname()] or per_node_jobs
    return [job for job in jobs if job in own_jobs or job not in per_node_jobs]


def running_first(jobs: list[Job]) -> list[Job]:
    return sorted(jobs, key=lambda job: not job.is_running())
