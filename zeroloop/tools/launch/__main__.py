"""launch.sh's start, resume, stop, status and logs."""

import argparse
import os
import signal
import subprocess
import sys
import time
from pathlib import Path
from typing import NoReturn

from zeroloop.checkpointing.atomic import read_json, write_text
from zeroloop.config import UserError, exit_on_user_error
from zeroloop.run import folder as runs
from zeroloop.run import status as run_status
from zeroloop.tools.launch import display as view
from zeroloop.tools.launch import environment as variables
from zeroloop.tools.launch.install import LAST_PYTHON
from zeroloop.tools.launch.job import LOG, STOP, STOP_NOW, Job, find, jobs_in
from zeroloop.tools.launch.layout import read_layout
from zeroloop.tools.launch.connection import TICK
from zeroloop.tools.launch.processes import marked

TAIL = 2**16  # bytes of a log's past that `logs` shows


class Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise UserError(f"{self.prog}: {message}. `bash launch.sh help` shows what it takes.")


def main(root: Path, command: str, words: list[str]) -> int:
    parser = Parser(f"launch.sh {command}", add_help=False, allow_abbrev=False)
    if command in ("start", "resume"):
        parser.add_argument("--detach", action="store_true")
        parser.add_argument("--num_gpus", "--num-gpus", type=int)
        for name in ("hostfile", "master_addr", "master_port"):
            parser.add_argument(*{f"--{name}", f"--{name.replace('_', '-')}"}, dest=name)
    if command == "start":
        return start(root, *parser.parse_known_args(words))
    if command == "stop":
        parser.add_argument("--now", action="store_true")
    parser.add_argument("folder", nargs="?")
    options = parser.parse_args(words)
    job, place = find(root, options.folder, command)
    if command == "resume":
        return resume(root, options, job, place)
    if command == "stop":
        return stop(job, place, options.now)
    if command == "status":
        print(view.describe(view.state_of(job, place), place))
    elif (log := job.folder / LOG if job else Path(place or "", runs.LOG)).exists():
        view.follow(log, log.stat().st_size - TAIL, lambda: is_running(job, None if job else place), job)
    return 0


def is_running(job: Job | None, place: Path | None) -> bool:
    return bool((job and job.running) or (place and runs.is_locked(place)))


def start(root: Path, options: argparse.Namespace, arguments: list[str]) -> int:
    if any(variables.hide_secrets(word) != word for word in arguments):
        raise UserError("An argument holds an access token, which `ps` and the log would show. Set HF_TOKEN instead.")
    for job in jobs_in(Path.cwd()):
        if job.running and job.arguments == arguments:
            raise UserError("This run is running already. See it with `bash launch.sh status` or `logs`, or `stop` it.")
    if not options.hostfile and not options.num_gpus and "NNODES" not in os.environ:
        options.hostfile = next((str(path) for path in (Path("hostfile"), root / "hostfile") if path.exists()), None)
    return launch(Job.new(root, arguments), options)


def resume(root: Path, options: argparse.Namespace, job: Job | None, place: Path | None) -> int:
    orphaned = job and not job.running and marked(job.folder)  # the next supervisor ends what the last one left
    if is_running(job, place) and not orphaned:
        print(f"The run is running already.\n{view.describe(view.state_of(job, place), place)}")
        return 0
    if place and (not job or job.kept_here):
        runs.check_holds_a_run(place)  # a moved folder, or a disk that is not mounted, is no reason to start anew
    if place and ((place / runs.FINAL).is_dir() or view.state_of(job, place)["state"] == run_status.FINISHED):
        print(f"This run is finished: its result is in {place / runs.FINAL}.")
        return 0
    if not job:
        job = Job.new(root, [])
        job.output_dir, job.kept_here = str(place), True
        started_in = (read_json(Path(job.output_dir, runs.RECORD)) or {}).get("working_folder", "")
        job.working_folder = started_in if os.path.isdir(started_in) else "."
    if not Path(job.root, "train.py").is_file():
        job.root = str(root)
    if options.num_gpus and not options.hostfile and "NNODES" not in os.environ:  # the other nodes are given up
        job.hostfile, job.variables = None, {k: v for k, v in job.variables.items() if k not in variables.LAYOUT}
    job.resumed = True
    os.environ.update(job.variables | os.environ)
    return launch(job, options)


def launch(job: Job, options: argparse.Namespace) -> int:
    if options.num_gpus is not None and options.num_gpus < 1:
        raise UserError(f"--num_gpus is {options.num_gpus}. It counts the ranks on a node, so it must be at least 1.")
    os.environ.update({name.upper(): v for name in ("master_addr", "master_port") if (v := getattr(options, name))})
    if options.hostfile is not None:
        job.hostfile, job.num_gpus = os.path.abspath(options.hostfile), None
    job.num_gpus = options.num_gpus or job.num_gpus
    os.chdir(job.base / job.working_folder)
    # What the supervisor would refuse is refused here, where even a detached start shows it.
    role = "follower" if read_layout(job.hostfile, job.num_gpus).node else "leader"
    variables.check()
    job.variables, job.started = variables.saved(), time.time()
    job.save()
    write_text(job.base / LAST_PYTHON, sys.executable)
    for name in (STOP, STOP_NOW):
        (job.folder / name).unlink(missing_ok=True)

    if not options.detach:
        stop_on_signals(job)
    with (job.folder / LOG).open("ab") as log:
        offset, command = log.tell(), [sys.executable, "-m", f"zeroloop.tools.launch.{role}", str(job.folder)]
        # In a session of its own, neither a closed terminal nor Ctrl-C reaches the supervisor or the ranks.
        supervisor = subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=log, stderr=log, start_new_session=True)
    if options.detach:
        while not (job.running and job.state.get("state") == run_status.RUNNING) and supervisor.poll() is None:
            time.sleep(TICK / 5)
        print("Started. See it with `bash launch.sh status` or `logs`, and end it with `stop`.")
        return 0
    view.follow(job.folder / LOG, offset, lambda: supervisor.poll() is None or job.running, job)
    if "exit_status" not in job.state:
        print("error: The supervisor was killed. To go on: bash launch.sh resume", file=sys.stderr)
    return job.state.get("exit_status", 1)


def stop_on_signals(job: Job) -> None:
    def ask(number: int, _: object) -> None:
        again = number == signal.SIGINT and (job.folder / STOP).exists()
        (job.folder / (STOP_NOW if again else STOP)).touch()
        if not again:
            os.write(2, b"\nSaving at the end of this step. Ctrl-C again ends the run at once, without saving.\n")

    signal.signal(signal.SIGINT, ask)
    signal.signal(signal.SIGTERM, ask)


def stop(job: Job | None, place: Path | None, now: bool) -> int:
    if not is_running(job, place):
        print("The run is not running.")
        return 0
    if job and job.running:
        requests = [job.folder / STOP, *([job.folder / STOP_NOW] if now else [])]
    elif now:
        raise UserError("--now can end only a run that launch.sh started. Leave it out, or end the ranks yourself.")
    else:
        requests = [Path(place or "", run_status.STOP)]
    for request in requests:
        request.touch()
    print("Ending the run." if now else "Saving at the end of this step. `stop --now` would not wait.", flush=True)
    while is_running(job, place):
        time.sleep(TICK)
    state = view.state_of(job, place)
    print(view.describe(state, place))
    return 0 if now else run_status.EXIT_STATUS.get(state["state"], 1)


if __name__ == "__main__":
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)  # as in `logs | head`
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # Ctrl-C on `logs` or `stop` ends only the looking
    with exit_on_user_error():
        try:
            sys.exit(main(Path(sys.argv[1]), sys.argv[2], sys.argv[3:]))
        except OSError as error:
            raise UserError(f"{error}. launch.sh must be able to write to runs/ in the working folder.") from None
