"""A node's ranks: starting them, and finding all that they leave behind without going by any name."""

import base64
import json
import os
import signal
import subprocess
import sys
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

import psutil

from zeroloop.tools.launch.gpus import visible_gpus


def start_ranks(script: list[str], plan: dict[str, Any], status: Path, output: int) -> list[subprocess.Popen[bytes]]:
    node, slots = plan["node"], plan["slots"]
    shared = os.environ | {"ZEROLOOP_STATUS": str(status), "MASTER_ADDR": plan["address"], "MASTER_PORT": plan["port"]}
    shared["PATH"] = os.pathsep.join([str(Path(sys.executable).parent), os.environ.get("PATH", os.defpath)])
    if slots[node] > 1:
        shared.setdefault("OMP_NUM_THREADS", str(max(1, (psutil.cpu_count(logical=False) or 1) // slots[node])))

    def start(command: list[str], **variables: int) -> subprocess.Popen[bytes]:
        own = shared | {name: str(value) for name, value in variables.items()}
        python = [sys.executable, "-u", *command]
        return subprocess.Popen(python, env=own, stdin=subprocess.DEVNULL, stdout=output, stderr=output)

    if not plan["hostfile"]:
        sizes = {"WORLD_SIZE": sum(slots), "LOCAL_SIZE": slots[node], "LOCAL_WORLD_SIZE": slots[node]}
        return [start(script, RANK=sum(slots[:node]) + each, LOCAL_RANK=each, **sizes) for each in range(slots[node])]

    # This is what `deepspeed --hostfile` runs on each node, but no shell stands between it and the arguments.
    world: dict[int, list[Any]] = {index: list(range(count)) for index, count in enumerate(slots)}
    world[node] = visible_gpus()[: slots[node]] or world[node]
    options = {"node_rank": node, "master_addr": plan["address"], "master_port": plan["port"], "log_level": "error"}
    options["world_info"] = base64.urlsafe_b64encode(json.dumps(world).encode()).decode()
    return [start(["-m", __name__, *(f"--{name}={value}" for name, value in options.items()), *script])]


def launch_without_killing_on_sigterm() -> None:
    """DeepSpeed's launcher answers SIGTERM by killing each rank after 30 s, even in the middle of its save.

    Slurm and a shutdown signal every process, so it must not listen.
    """
    signal.signal(signal.SIGTERM, lambda *_: None)  # not SIG_IGN, which the ranks would inherit
    from deepspeed.launcher import launch

    signal.signal = lambda *_: None
    launch.main()


def marked(status: Path) -> list[psutil.Process]:
    """The live processes whose ZEROLOOP_STATUS is this file or lies in this folder, and their descendants.

    The variable stays with a rank whose parents have died, and no other job has it.
    """
    found = []
    for process in psutil.process_iter():
        with suppress(psutil.Error):
            if Path(process.environ().get("ZEROLOOP_STATUS", "")).is_relative_to(status):
                found += [process, *process.children(recursive=True)]
    return [process for process in found if is_alive(process.pid)]


def is_alive(pid: int) -> bool:
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.Error:
        return False


def signal_all(processes: Iterable[psutil.Process], number: int) -> None:
    for process in processes:
        with suppress(psutil.Error):
            process.send_signal(number)


if __name__ == "__main__":
    launch_without_killing_on_sigterm()
