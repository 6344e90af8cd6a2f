"""launch.sh's start, resume, stop, status and logs. Each returns its exit status.

`start` and `resume` spawn a supervisor in the background. The commands talk to it only through the job's folder: they
read its log and state.json, and create a file to ask it to stop.
"""

import os
import signal
import subprocess
import sys
import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from types import FrameType
from typing import cast

from zeroloop.checkpointing.atomic import write_text
from zeroloop.config import UserError
from zeroloop.config.exit_states import EXIT_STATUS, FINISHED
from zeroloop.config.redaction import redact, secrets_in_flags
from zeroloop.config.urls import refuse_urls_in_flags
from zeroloop.run import folder as run_folders
from zeroloop.run import status as run_status
from zeroloop.run.latest import relative_to_project
from zeroloop.tools.launch import environment, timeouts
from zeroloop.tools.launch.display import current_state, describe_later_start, format_status
from zeroloop.tools.launch.install import LAST_PYTHON_FILE
from zeroloop.tools.launch.job import Job
from zeroloop.tools.launch.job_lookup import FoundRun, list_jobs
from zeroloop.tools.launch.layout import LAYOUT_VARIABLES, read_layout
from zeroloop.tools.launch.log_tail import follow_log
from zeroloop.tools.launch.processes import STOP_SIGNALS, find_job_processes
from zeroloop.tools.launch.relocation import project_of
from zeroloop.tools.launch.supervisor import OUTRUN_EXIT_STATUS

LOG_TAIL_BYTES = 2**16  # how much of the existing log `logs` shows
STARTUP_POLL_SECONDS = 0.02
STOP_POLL_SECONDS = 0.1


@dataclass
class LaunchOptions:
    """The flags of `start` and `resume` that belong to launch.sh, not to train.py."""

    detach: bool
    num_gpus: int | None
    hostfile: str | None
    master_addr: str | None
    master_port: str | None

    def names_nodes(self) -> bool:
        """Whether the user has said which nodes to use, by either of the two ways."""
        return bool(self.hostfile) or "NNODES" in os.environ


def start(root: Path, train_arguments: list[str], options: LaunchOptions) -> int:
    if secrets_in_flags(train_arguments) or any(redact(argument) != argument for argument in train_arguments):
        raise UserError("An argument holds an access token, which `ps` and the log would show. Set HF_TOKEN instead.")
    refuse_urls_in_flags(train_arguments)
    for job in list_jobs(Path.cwd()):
        if job.is_running() and job.arguments == train_arguments:
            raise UserError("This run is running already. See it with `bash launch.sh status` or `logs`, or `stop` it.")
    if not options.names_nodes() and not options.num_gpus:
        options.hostfile = find_default_hostfile(root)
    return launch(Job.new(root, train_arguments), options)


def find_default_hostfile(root: Path) -> str | None:
    for path in (Path("hostfile"), root / "hostfile"):
        if path.exists():
            return str(path)
    return None


def resume(root: Path, run: FoundRun, options: LaunchOptions) -> int:
    job = run.job
    # Ranks that outlived their supervisor still lock the run folder. The new supervisor will kill them.
    has_orphans = job and not job.is_running() and find_job_processes(job.folder)
    if run.is_running() and not has_orphans:
        print("The run is running already.")
        return status(run)

    if later_start := describe_later_start(run):
        print(f"note: {later_start}", flush=True)

    if run.folder:
        if job is None or job.kept_here:
            # If the folder was moved, or its disk is not mounted, train.py would silently begin again at step 0.
            run_folders.check_holds_a_run(run.folder)
        if is_finished(run, run.folder):
            print(f"This run is finished: its result is in {run.folder / run_folders.FINAL}.")
            return 0

    if options.hostfile:
        options.hostfile = os.path.abspath(options.hostfile)
    if job is None:
        job = adopt_run(root, cast(Path, run.folder))
    if not Path(job.root, "train.py").is_file():  # the project was moved
        job.root = str(root)
    if options.num_gpus and not options.names_nodes():
        # --num_gpus alone means "continue on this node only".
        job.hostfile = None
        job.variables = {name: value for name, value in job.variables.items() if name not in LAYOUT_VARIABLES}
    job.resumed = True
    for name, value in job.variables.items():
        os.environ.setdefault(name, value)
    return launch(job, options)


def is_finished(run: FoundRun, folder: Path) -> bool:
    if run.job and not run.job.kept_here:  # the folder is on another machine
        return current_state(run)["state"] == FINISHED
    return run_folders.is_finished(folder)


def adopt_run(root: Path, run_folder: Path) -> Job:
    """Make a job for a run that was started without launch.sh. The job is kept in the run's own project."""
    if project := project_of(run_folder):
        os.chdir(project)
    job = Job.new(root, arguments=[])
    job.output_dir = str(relative_to_project(run_folder, job.launch_dir))
    job.kept_here = True
    return job


def launch(job: Job, options: LaunchOptions) -> int:
    """Save the job and spawn its supervisor. Unless detached, show the log until the run ends."""
    apply_options(job, options)
    os.chdir(job.launch_dir / job.working_folder)

    # The supervisor reads these too. Checking them here shows a mistake even with --detach.
    layout = read_layout(job.hostfile, job.num_gpus)
    environment.forwarded_variables()
    timeouts.check_all()

    job.variables = environment.variables_to_save()
    job.started = time.time()
    job.save()
    with suppress(OSError):
        write_text(job.launch_dir / LAST_PYTHON_FILE, sys.executable)
    job.stop_file.unlink(missing_ok=True)
    job.stop_now_file.unlink(missing_ok=True)

    supervisors: list[subprocess.Popen[bytes]] = []
    if not options.detach:
        request_stop_on_signals(job, supervisors)
    role = "leader" if layout.node_rank == 0 else "follower"
    with job.log_file.open("ab") as log:
        log_offset = log.tell()
        supervisor = subprocess.Popen(
            [sys.executable, "-m", f"zeroloop.tools.launch.{role}", str(job.folder)],
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
            start_new_session=True,  # so that neither a closed terminal nor Ctrl-C reaches it or the ranks
        )
    supervisors.append(supervisor)

    if options.detach:
        wait_until_started(job, supervisor)
        print("Started. See it with `bash launch.sh status` or `logs`, and end it with `stop`.")
        return 0
    # If two resumes race, our supervisor may exit at once while the other one runs the job.
    follow_log(job.log_file, log_offset, lambda: supervisor.poll() is None or job.is_running(), job)
    return report_end(job, supervisor.wait())


def report_end(job: Job, supervisor_status: int) -> int:
    """Say what the log could not, and return the job's exit status."""
    state = job.read_state()
    if state.get("log_problem"):
        print(f"note: {job.log_file} is incomplete: {state['log_problem']}.", file=sys.stderr)
        print(format_status(state, job.run_folder))
    if supervisor_status == OUTRUN_EXIT_STATUS and "exit_status" in state:
        return state["exit_status"]
    # The supervisor's own exit status holds even if it could not write state.json. Only 1 may also be its crash.
    if supervisor_status in EXIT_STATUS.values() or (supervisor_status == 1 and "exit_status" in state):
        return supervisor_status
    print("error: The supervisor was killed. To continue: bash launch.sh resume", file=sys.stderr)
    return 1


def apply_options(job: Job, options: LaunchOptions) -> None:
    """Let the flags override the environment, and what the job has saved."""
    if options.num_gpus is not None and options.num_gpus < 1:
        raise UserError(f"--num_gpus is {options.num_gpus}. It counts the ranks on a node, so it must be at least 1.")
    if options.master_addr:
        os.environ["MASTER_ADDR"] = options.master_addr
    if options.master_port:
        os.environ["MASTER_PORT"] = options.master_port
    if options.hostfile is not None:
        job.hostfile = os.path.abspath(options.hostfile)
        job.num_gpus = None  # the new hostfile's slots replace a saved --num_gpus
    if options.num_gpus:
        job.num_gpus = options.num_gpus


def wait_until_started(job: Job, supervisor: subprocess.Popen[bytes]) -> None:
    """Wait until `status` and `stop` would find the job running, or until its supervisor has exited."""
    while supervisor.poll() is None:
        if job.is_running() and job.read_state().get("state") == run_status.RUNNING:
            return
        time.sleep(STARTUP_POLL_SECONDS)


def request_stop_on_signals(job: Job, supervisors: list[subprocess.Popen[bytes]]) -> None:
    """Make Ctrl-C, SIGTERM and SIGUSR1 act like `stop`, and a second Ctrl-C like `stop --now`.

    `supervisors` gets the supervisor's process once that is spawned.
    """
    is_stopping = False

    def request_stop(signum: int, _frame: FrameType | None) -> None:
        nonlocal is_stopping
        now = signum == signal.SIGINT and (is_stopping or os.path.exists(job.stop_file))
        is_stopping = True
        try:
            (job.stop_now_file if now else job.stop_file).touch()
        except OSError:  # the job's disk takes no more files
            for supervisor in supervisors:
                supervisor.send_signal(signal.SIGKILL if now else signal.SIGTERM)
        if not now:
            # print() is not reentrant, so a signal handler writes straight to stderr's descriptor.
            os.write(2, b"\nSaving at the end of this step. Ctrl-C again ends the run at once, without saving.\n")

    for signum in (*STOP_SIGNALS, signal.SIGINT):
        signal.signal(signum, request_stop)


def stop(run: FoundRun, now: bool) -> int:
    if not run.is_running():
        print("The run is not running.")
        return 0

    if run.job and run.job.is_running():
        request_stop_from_supervisor(run.job, now)
    elif now:
        raise UserError("--now can end only a run that launch.sh started. Leave it out, or kill the ranks yourself.")
    elif run.folder:
        # There is no supervisor, but the ranks themselves watch for this file.
        (run.folder / run_status.STOP).touch()
    print("Ending the run." if now else "Saving at the end of this step. `stop --now` would not wait.", flush=True)

    while run.is_running():
        time.sleep(STOP_POLL_SECONDS)
    state = current_state(run)
    print(format_status(state, run.folder))
    if now:
        return 0
    return EXIT_STATUS.get(state["state"], 1)


def request_stop_from_supervisor(job: Job, now: bool) -> None:
    try:
        job.stop_file.touch()
        if now:
            job.stop_now_file.touch()
    except OSError:
        if now or job.run_folder is None:
            raise
        (job.run_folder / run_status.STOP).touch()  # the job's disk takes no more files, but the ranks watch this one


def status(run: FoundRun) -> int:
    print(format_status(current_state(run), run.folder))
    if later_start := describe_later_start(run):
        print(f"\n{later_start}")
    return 0


def logs(run: FoundRun) -> int:
    if run.job:
        log_file = run.job.log_file
        is_running = run.job.is_running
    else:
        # Without a supervisor nobody saved the ranks' output, so show the run's own log of metrics.
        log_file = Path(run.folder or "", run_folders.LOG)
        is_running = run.is_running
    if log_file.exists():
        follow_log(log_file, log_file.stat().st_size - LOG_TAIL_BYTES, is_running, run.job)
    return 0
