"""Finds and signals a job's processes.

They are recognised by ZEROLOOP_STATUS in their environment, never by name. A rank keeps that variable when its parents
die, and no other job has the same value. So orphans are found, and other jobs are safe.
"""

from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

import psutil

STATUS_VARIABLE = "ZEROLOOP_STATUS"  # its value is <job folder>/node-<node rank>/<attempt>.json


def find_job_processes(scope: Path) -> list[psutil.Process]:
    """The live ranks on this machine, and their descendants.

    `scope` is a job's folder, one node's folder in it, or one attempt's status file.
    """
    found = []
    for process in psutil.process_iter():
        with suppress(psutil.Error):  # it has exited, or belongs to another user
            status_file = Path(process.environ().get(STATUS_VARIABLE, ""))
            if status_file.is_relative_to(scope):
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
