"""Finds the run that resume, stop, status or logs means: the one in the folder named, or else the latest.

runs/latest alone says which run is the latest. The jobs only add how it was started, and what is starting right now.
"""

import os
import socket
from dataclasses import dataclass
from pathlib import Path

from zeroloop.config import UserError
from zeroloop.config.exit_states import FINISHED, REFUSED
from zeroloop.run import folder as run_folders
from zeroloop.run.latest import LATEST, latest, through_latest
from zeroloop.tools.launch.arguments import starts_over, trains_no_run
from zeroloop.tools.launch.job import JOBS_DIR, Job
from zeroloop.tools.launch.relocation import project_of


@dataclass
class FoundRun:
    """At least one of the first two fields is set."""

    job: Job | None  # None if the run was started without launch.sh
    folder: Path | None  # its output_dir; None if train.py has not got that far
    later_start: Job | None = None  # one that came after the latest run, and ended before it trained

    def is_running(self) -> bool:
        """Whether its supervisor or its ranks are alive."""
        if self.job and self.job.is_running():
            return True
        return self.folder is not None and run_folders.is_locked(self.folder)


def find_run(root: Path, named_folder: str | None, command: str) -> FoundRun:
    if not named_folder:
        return find_default_run(root, command)
    run_folder = through_latest(Path(named_folder)).resolve()
    job = job_of(run_folder, list_jobs(Path.cwd(), root, project_of(run_folder) or root))
    if job is None:
        run_folders.check_holds_a_run(run_folder)
    return FoundRun(job, run_folder)


def job_of(run_folder: Path, jobs: list[Job]) -> Job | None:
    """The one that is running there, or else the newest that trained there, or else the newest that tried to."""
    candidates = [job for job in jobs if job.run_folder == run_folder or is_about_to_open(job, run_folder)]
    return max(candidates, key=lambda job: (job.is_running(), job.has_trained), default=None)


def is_about_to_open(job: Job, run_folder: Path) -> bool:
    """While a run is still loading, its output_dir is in state.json but not yet in job.json."""
    if not job.is_running():
        return False
    output_dir = job.read_state().get("output_dir")
    if not output_dir:
        return False
    return Path(output_dir).resolve() == run_folder


def find_default_run(root: Path, command: str) -> FoundRun:
    project = Path.cwd() if JOBS_DIR.is_dir() or LATEST.exists() else root
    jobs = list_jobs(project)
    # A preview or a dry run can be followed and stopped, but is never the run to show or to resume.
    if command in ("status", "resume"):
        jobs = [job for job in jobs if job.has_trained or not trains_no_run(job.arguments)]

    # A start that is still loading is about to become the latest run.
    if jobs and jobs[0].is_running() and not jobs[0].has_trained:
        return FoundRun(jobs[0], jobs[0].run_folder)
    run = find_latest_run(project, jobs)
    if command == "stop" and not (run and run.is_running()):
        for job in jobs:
            if job.is_running():
                return FoundRun(job, job.run_folder)

    if run is None:  # nothing has trained yet
        if command == "resume":
            jobs = [job for job in jobs if can_be_started_again(job)]
        if not jobs:
            raise UserError(f"No run was started from {Path.cwd()}. Name a run's folder, or: bash launch.sh start")
        return FoundRun(jobs[0], jobs[0].run_folder)

    if jobs and is_later_start(jobs[0], run, project):
        if command == "logs" and not run.is_running():
            return FoundRun(jobs[0], jobs[0].run_folder)
        run.later_start = jobs[0]
    return run


def find_latest_run(project: Path, jobs: list[Job]) -> FoundRun | None:
    latest_folder = latest(project)
    if latest_folder:
        run_folder = latest_folder.resolve()
        job = job_of(run_folder, jobs)
        # Nodes that share the project may each have an output_dir of their own, and the file names only one.
        is_another_nodes = job is None and job_of(run_folder, list_all_jobs(project)) is not None
        if not is_another_nodes:
            return FoundRun(job, run_folder)
    # The file is lost, or release 0.1.0 started the run from a login node, where it wrote none.
    return next((FoundRun(job, job.run_folder) for job in jobs if job.has_trained), None)


def is_later_start(job: Job, run: FoundRun, project: Path) -> bool:
    if job.has_trained or job == run.job:
        return False
    if run.job:
        return job.started > run.job.started
    return job.started > (project / LATEST).stat().st_mtime


def can_be_started_again(job: Job) -> bool:
    """For a job that never trained, as when the power failed while it was loading."""
    if job.read_state().get("state") in (REFUSED, FINISHED):
        return False
    # Without its flag it would continue the very run that it was to replace.
    return bool(job.output_dir) or not starts_over(job.arguments)


def list_jobs(*launch_dirs: Path) -> list[Job]:
    """This node's jobs that were started from any of the folders, newest first."""
    return without_other_nodes_jobs(list_all_jobs(*launch_dirs))


def list_all_jobs(*launch_dirs: Path) -> list[Job]:
    jobs_by_folder = {}
    for launch_dir in launch_dirs:
        for job_folder in (launch_dir.resolve() / JOBS_DIR).glob("*/"):
            job = Job.load(job_folder)
            if job:
                jobs_by_folder[job_folder.resolve()] = job
    return sorted(jobs_by_folder.values(), key=lambda job: job.started, reverse=True)


def without_other_nodes_jobs(jobs: list[Job]) -> list[Job]:
    """Nodes that are started with NODE_RANK each have a job, and on a shared disk they see each other's."""
    per_node_jobs = [job for job in jobs if "NODE_RANK" in job.variables]
    if "NODE_RANK" in os.environ:
        own_jobs = [job for job in per_node_jobs if job.variables["NODE_RANK"] == os.environ["NODE_RANK"]]
    else:
        # If none has this host's name, as in a new container, any may be ours.
        own_jobs = [job for job in per_node_jobs if job.host == socket.gethostname()] or per_node_jobs
    return [job for job in jobs if job in own_jobs or job not in per_node_jobs]
