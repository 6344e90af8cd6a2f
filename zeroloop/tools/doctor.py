"""Check this machine, or every node: packages, GPUs, memory and disk, and then real work, timed."""

import multiprocessing
import os
import platform
import shlex
import shutil
import socket
import subprocess
import sys
import textwrap
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import psutil

from zeroloop.memory.estimate import GIB
from zeroloop.tools import checks
from zeroloop.tools.checks import report
from zeroloop.tools.flags import Parser
from zeroloop.tools.launch import environment as variables
from zeroloop.tools.launch.cluster import is_this_machine, over_ssh
from zeroloop.tools.launch.gpus import visible_gpus
from zeroloop.tools.launch.layout import DEFAULT_PORT, NETWORK_CURE, Layout, read_layout

RANKS = "ZEROLOOP_DOCTOR_RANKS"  # "first,total", for a hostfile's nodes, whose slots may differ


def main(arguments: Sequence[str]) -> None:
    parser = Parser("doctor", f"{__doc__} With NNODES and its fellows set, start it on each node.")
    parser.add_argument("--hostfile", metavar="FILE", help="Check each of these nodes over ssh, and their network.")
    parser.add_number("--num_gpus", int, 1, None, "Ranks on each node. Default: one for each GPU.")
    parser.add_number("--timeout", int, 1, 300, "Seconds after which work that has not ended counts as hanging.")
    options = parser.parse_args(arguments)
    layout = read_layout(options.hostfile, options.num_gpus)
    os.environ.update(variables.needed())  # .deepspeed_env may choose the network that a run would use
    if not layout.hosts:
        check_host()
    sound = (check_nodes if layout.hosts else run_ranks)(layout, options.timeout)
    print("No check failed." if sound else "Some checks failed. Mend the first, and run this again.")
    if not sound:
        raise SystemExit(1)


def check_host() -> None:
    report("Python", f"{platform.python_version()} on {platform.machine()}, {sys.executable}")
    host = psutil.virtual_memory()
    report("host memory", f"{host.available / GIB:.1f} of {host.total / GIB:.1f} GiB free")
    if Path("/dev/shm").is_dir():
        free = shutil.disk_usage("/dev/shm").free
        cure = "NCCL needs more between GPUs. Start Docker with --ipc=host, or --shm-size 8g."
        report("shared memory", f"{free / GIB:.1f} GiB free", cure if free < GIB else None, fatal=False)
    cache = Path(os.environ.get("HF_HOME") or Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "huggingface"))
    check_disk("disk", Path.cwd(), "output_dir")
    check_disk("model cache", cache, "HF_HOME")


def check_disk(name: str, place: Path, setting: str) -> None:
    place = place.expanduser().absolute()
    existing = next(each for each in (place, *place.parents) if os.path.exists(each))
    free, cure = shutil.disk_usage(existing).free, None
    if not os.access(existing, os.W_OK):
        cure = f"This user cannot write there; Docker leaves root's files unless given --user. Or change {setting}."
    elif free < 10 * GIB:
        cure = f"That is little for models and checkpoints. Make room, or put {setting} elsewhere."
    report(name, f"{free / GIB:.1f} GiB free in {place}", cure, fatal=False)


def run_ranks(layout: Layout, timeout: int) -> bool:
    """Torch runs in other processes only, so that its crash or hang is a finding too."""
    gpus = len(visible_gpus())
    slots = layout.slots or gpus or 1
    if gpus and slots > gpus:
        cure = "NCCL would stop with `Duplicate GPU detected`. Lower --num_gpus, NPROC_PER_NODE or the slots."
        return report("ranks", f"{slots} ranks for {gpus} GPUs", cure)
    first, total = map(int, os.environ.get(RANKS, f"{layout.node * slots},{layout.nodes * slots}").split(","))
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = layout.port or free.getsockname()[1]
    address = layout.address if layout.nodes > 1 else "127.0.0.1"
    shared = {"MASTER_ADDR": address, "MASTER_PORT": port, "WORLD_SIZE": total}
    fork, deadline = multiprocessing.get_context("fork"), time.monotonic() + timeout
    ranks = [
        fork.Process(target=checks.run, args=(shared | {"RANK": first + local, "LOCAL_RANK": local}, gpus), daemon=True)
        for local in range(slots)
    ]
    for rank in ranks:
        rank.start()
    while any(rank.is_alive() for rank in ranks) and time.monotonic() < deadline:
        if any(rank.exitcode for rank in ranks):  # the others would wait for it, but may be about to say why
            deadline = min(deadline, time.monotonic() + 10)
        time.sleep(0.05)
    statuses = [rank.exitcode for rank in ranks]
    for rank in ranks:
        rank.kill()
    if crashes := [-status for status in statuses if status and status < 0]:
        cure = "Signal 9 means too little host memory; another, a torch or driver that is not built for this machine."
        return report("ranks", f"one was ended by signal {crashes[0]}", cure)
    if None in statuses and not any(statuses):
        cure = NETWORK_CURE if layout.nodes > 1 else "Raise --timeout; between GPUs, try NCCL_P2P_DISABLE=1."
        return report("ranks", f"the next check did not end within {timeout} s", cure)
    return not any(statuses)


def check_nodes(layout: Layout, timeout: int) -> bool:
    """Run this command on all nodes at once, as if the rendezvous variables had been set on each."""
    names, slots = list(layout.hosts), [layout.slots or count for count in layout.hosts.values()]
    shared = {name: value for name, value in variables.needed().items() if not variables.is_secret(name, value)}
    shared |= {"NNODES": str(len(names)), "MASTER_PORT": str(layout.port or DEFAULT_PORT)}
    shared["MASTER_ADDR"] = layout.address or names[0].rpartition("@")[2]

    def visit(node: int, *arguments: str) -> subprocess.CompletedProcess[str]:
        own = {"NODE_RANK": node, "NPROC_PER_NODE": slots[node], RANKS: f"{sum(slots[:node])},{sum(slots)}"}
        command = ["env", *(f"{name}={value}" for name, value in (shared | own).items()), sys.executable, *arguments]
        line = shlex.join(command if is_this_machine(names[node]) else over_ssh(names[node], command))
        pipes: Any = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
        return subprocess.run(line, shell=True, text=True, errors="replace", **pipes)  # the shell reports a missing ssh

    with ThreadPoolExecutor(len(names)) as pool:
        reached = list(pool.map(lambda node: visit(node, "-c", "import zeroloop"), range(len(names))))
        cure = f"A node needs ssh without a password, the folder {os.getcwd()}, and zeroloop in {sys.executable}."
        for name, done in zip(names, reached, strict=True):
            if done.returncode:
                report(name, (done.stdout.strip() or "it does not answer").splitlines()[-1], cure)
        if any(done.returncode for done in reached):
            return False
        visits = pool.map(
            lambda node: visit(node, "-m", "zeroloop", "doctor", f"--timeout={timeout}"), range(len(names))
        )
        sound = True
        for name, done in zip(names, visits, strict=True):
            print(f"{name}\n{textwrap.indent(done.stdout, '  ')}", flush=True)
            sound &= not done.returncode
    return sound
