"""Finds and signals a job's processes.

They are recognised by ZEROLOOP_ATTEMPT in their environment, never by name. A rank keeps that variable when its parents
die, and no other job has the same value. So orphans are found, and other jobs are safe.
"""

import signal
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

import psutil

ATTEMPT_VARIABLE = "ZEROLOOP_ATTEMPT"  # <job folder>/node-<node rank>/<attempt>, which is only a name
STATUS_VARIABLE = "ZEROLOOP_STATUS"  # the file that the ranks report to; release 0.1.0 put it in the job's folder

# They ask a run to save and exit. Slurm sends them to every process of a job, so each of ours has to survive them.
STOP_SIGNALS = (signal.SIGTERM, signal.SIGUSR1)


def find_job_processes(scope: Path) -> list[psutil.Process]:
    """The live ranks on this machine, and their descendants.

    `scope` is a job's folder, one node's folder in it, or one attempt in that.
    """
    found = []
    for process in psutil.process_iter():
        with suppress(psutil.Error):  # it has exited, or belongs to another user
            variables = process.environ()
            attempt = variables.get(ATTEMPT_VARIABLE) or variables.get(STATUS_VARIABLE, "")
            if Path(attempt).is_relative_to(scope):
                found += [process, *process.children(recursive=True)]
    return [process for process in found if is_alive(process.pid)]


def is_alive(pid: int) -> bool:
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.Error:
        return False


def signal_all(processes: Iterable[psutil.Process], signum: int) -> None:
    for process in processes:
        with suppress(psutil.Error):
            process.send_signal(signum)
