"""`zeroloop doctor`: checks this machine, or every node of a hostfile.

This process checks the host's memory and disks. It then starts ranks, which run the checks that need torch (checks.py).
It never imports torch itself, so that it can report a torch that crashes or hangs.
"""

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

import psutil

from zeroloop.config.redaction import is_secret
from zeroloop.config.units import GIB
from zeroloop.tools import checks
from zeroloop.tools.checks import report
from zeroloop.tools.flags import Parser
from zeroloop.tools.launch import ssh
from zeroloop.tools.launch.environment import forwarded_variables
from zeroloop.tools.launch.gpus import visible_gpus
from zeroloop.tools.launch.layout import DEFAULT_MASTER_PORT, LOOPBACK, NETWORK_FIX, Layout, read_layout
from zeroloop.tools.launch.ranks import LocalRanks

DESCRIPTION = (
    "Check this machine, or every node: packages, GPUs, memory and disk, and then time a matmul, attention, an "
    "all-reduce and a training step. Without a hostfile, set NNODES, NODE_RANK and MASTER_ADDR and run it on each node."
)
# "first_rank,world_size". It is set for each of a hostfile's nodes, since their numbers of ranks may differ.
RANKS_VARIABLE = "ZEROLOOP_DOCTOR_RANKS"
MIN_SHARED_MEMORY_BYTES = GIB
MIN_DISK_BYTES = 10 * GIB
FAILURE_GRACE_SECONDS = 10  # once a rank has failed, for the others to report what they saw
POLL_SECONDS = 0.05


def main(arguments: Sequence[str]) -> None:
    parser = Parser("doctor", DESCRIPTION)
    parser.add_argument("--hostfile", metavar="FILE", help="Check each of these nodes over ssh, and their network.")
    parser.add_number("--num_gpus", int, 1, None, "Ranks on each node. Default: one for each GPU.")
    parser.add_number("--timeout", int, 1, 300, "Seconds after which unfinished checks count as hung.")
    options = parser.parse_args(arguments)
    layout = read_layout(options.hostfile, options.num_gpus)
    os.environ.update(forwarded_variables())  # .deepspeed_env may choose the network that a run would use

    if layout.hosts:
        passed = check_all_nodes(layout, options.timeout)
    else:
        check_host()
        passed = check_ranks(layout, options.timeout)
    if not passed:
        print("Some checks failed. Fix the first, and run this again.")
        raise SystemExit(1)
    print("No check failed.")


def check_host() -> None:
    """The checks that need no torch. They can only warn."""
    report("Python", f"{platform.python_version()} on {platform.machine()}, {sys.executable}")
    memory = psutil.virtual_memory()
    report("host memory", f"{memory.available / GIB:.1f} of {memory.total / GIB:.1f} GiB free")
    if Path("/dev/shm").is_dir():
        free_bytes = shutil.disk_usage("/dev/shm").free
        fix = None
        if free_bytes < MIN_SHARED_MEMORY_BYTES:
            fix = "NCCL needs more between GPUs. Start Docker with --ipc=host, or --shm-size 8g."
        report("shared memory", f"{free_bytes / GIB:.1f} GiB free", fix, fatal=False)

    check_disk("disk", Path.cwd(), setting="output_dir")
    cache_home = os.environ.get("XDG_CACHE_HOME") or "~/.cache"
    hf_home = os.environ.get("HF_HOME") or Path(cache_home, "huggingface")
    check_disk("model cache", Path(hf_home), setting="HF_HOME")


def check_disk(name: str, folder: Path, setting: str) -> None:
    """Warn if `folder`, which need not exist yet, is not writable or is short of space. `setting` would move it."""
    folder = folder.expanduser().absolute()
    nearest_existing = next(path for path in (folder, *folder.parents) if os.path.exists(path))
    free_bytes = shutil.disk_usage(nearest_existing).free
    fix = None
    if not os.access(nearest_existing, os.W_OK):
        fix = f"This user cannot write there; Docker leaves root's files unless given --user. Or change {setting}."
    elif free_bytes < MIN_DISK_BYTES:
        fix = f"That is little for models and checkpoints. Make room, or put {setting} elsewhere."
    report(name, f"{free_bytes / GIB:.1f} GiB free in {folder}", fix, fatal=False)


def check_ranks(layout: Layout, timeout: int) -> bool:
    """Run checks.py on this node's ranks. Returns whether all passed."""
    num_gpus = len(visible_gpus())
    local_world_size = layout.nproc_per_node or num_gpus or 1
    if num_gpus and local_world_size > num_gpus:
        fix = "NCCL would stop with `Duplicate GPU detected`. Lower --num_gpus, NPROC_PER_NODE or the slots."
        return report("ranks", f"{local_world_size} ranks for {num_gpus} GPUs", fix)

    exit_statuses = run_ranks(place_local_ranks(layout, local_world_size), num_gpus, timeout)

    signals = [-exit_status for exit_status in exit_statuses if exit_status and exit_status < 0]
    if signals:
        fix = "Signal 9 means too little host memory; another, a torch or driver that is not built for this machine."
        return report("ranks", f"one was ended by signal {signals[0]}", fix)
    if any(exit_statuses):
        return False  # the rank has printed why
    if None in exit_statuses:
        fix = NETWORK_FIX if layout.num_nodes > 1 else "Raise --timeout; between GPUs, try NCCL_P2P_DISABLE=1."
        return report("ranks", f"the next check did not end within {timeout} s", fix)
    return True


def place_local_ranks(layout: Layout, local_world_size: int) -> LocalRanks:
    if RANKS_VARIABLE in os.environ:
        first_rank, world_size = map(int, os.environ[RANKS_VARIABLE].split(","))
    else:  # as with torchrun, every node has the same number of ranks
        first_rank = layout.node_rank * local_world_size
        world_size = layout.num_nodes * local_world_size
    return LocalRanks(
        first_rank=first_rank,
        local_world_size=local_world_size,
        world_size=world_size,
        master_addr=str(layout.master_addr) if layout.num_nodes > 1 else LOOPBACK,
        master_port=str(layout.master_port or find_free_port()),
    )


def find_free_port() -> int:
    with socket.create_server((LOOPBACK, 0)) as probe:
        return probe.getsockname()[1]


def run_ranks(local_ranks: LocalRanks, num_gpus: int, timeout: int) -> list[int | None]:
    """Returns each rank's exit status: None if it timed out, and -N if signal N killed it."""
    # The ranks get the environment of a training run. They are forked, since they run a function and not a script,
    # and so that they import from exactly this process's sys.path.
    fork = multiprocessing.get_context("fork")
    deadline = time.monotonic() + timeout
    processes = []
    for variables in local_ranks.rank_variables():
        process = fork.Process(target=checks.run, args=(variables, num_gpus), daemon=True)
        process.start()
        processes.append(process)

    while any(process.is_alive() for process in processes) and time.monotonic() < deadline:
        if any(process.exitcode for process in processes):  # the others would wait for that rank forever
            deadline = min(deadline, time.monotonic() + FAILURE_GRACE_SECONDS)
        time.sleep(POLL_SECONDS)
    exit_statuses = [process.exitcode for process in processes]
    for process in processes:
        process.kill()
    return exit_statuses


def check_all_nodes(layout: Layout, timeout: int) -> bool:
    """Run `zeroloop doctor` on all of a hostfile's nodes at once. Returns whether all passed."""
    # If a node cannot be reached, say so now. The others would wait for it until the timeout.
    probes = run_python_on_all_nodes(layout, ["-c", "import zeroloop"])
    unreachable = {host: probe for host, probe in probes.items() if probe.returncode != 0}
    for host, probe in unreachable.items():
        output = probe.stdout.strip() or "it does not answer"
        report(host, output.splitlines()[-1], ssh.unreachable_node_fix())
    if unreachable:
        return False

    results = run_python_on_all_nodes(layout, ["-m", "zeroloop", "doctor", f"--timeout={timeout}"])
    for host, result in results.items():
        print(f"{host}\n{textwrap.indent(result.stdout, '  ')}", flush=True)
    return all(result.returncode == 0 for result in results.values())


def run_python_on_all_nodes(layout: Layout, arguments: list[str]) -> dict[str, subprocess.CompletedProcess[str]]:
    """Run them in parallel, and return each host's exit status and output."""

    def run_on_node(node_rank: int, host: str) -> subprocess.CompletedProcess[str]:
        command = ssh.command_on_host(host, [sys.executable, *arguments], variables_for_node(layout, node_rank))
        return subprocess.run(
            shlex.join(command),
            shell=True,  # so that a missing ssh is reported like any other failure to reach the node
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            errors="replace",
        )

    with ThreadPoolExecutor(layout.num_nodes) as pool:
        futures = {host: pool.submit(run_on_node, node_rank, host) for node_rank, host in enumerate(layout.hosts)}
    return {host: future.result() for host, future in futures.items()}


def variables_for_node(layout: Layout, node_rank: int) -> dict[str, str]:
    """What a run would forward to the node, and what a user would set there to start it without a hostfile."""
    ranks_per_node = [layout.nproc_per_node or slots for slots in layout.hosts.values()]
    first_host = next(iter(layout.hosts)).rpartition("@")[2]  # a hostfile may say user@host
    # These go on ssh's command line, where `ps` would show a secret.
    variables = {name: value for name, value in forwarded_variables().items() if not is_secret(name, value)}
    return variables | {
        "NNODES": str(layout.num_nodes),
        "NODE_RANK": str(node_rank),
        "NPROC_PER_NODE": str(ranks_per_node[node_rank]),
        "MASTER_ADDR": layout.master_addr or first_host,
        "MASTER_PORT": str(layout.master_port or DEFAULT_MASTER_PORT),
        RANKS_VARIABLE: f"{sum(ranks_per_node[:node_rank])},{sum(ranks_per_node)}",
    }
