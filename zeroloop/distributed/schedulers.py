"""`srun` and `mpirun` start one process for each rank, but name its place in variables of their own.

This translates them to RANK, LOCAL_RANK, WORLD_SIZE, MASTER_ADDR and MASTER_PORT, which torch and DeepSpeed read.
"""

import os
import re
import zlib
from collections.abc import Mapping

from zeroloop.distributed.network import LOOPBACK

Variables = dict[str, str]

# The names of the rank, the world size, the local rank and the node's number of ranks.
MPI_VARIABLES = (
    ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_RANK", "OMPI_COMM_WORLD_LOCAL_SIZE"),
    ("MV2_COMM_WORLD_RANK", "MV2_COMM_WORLD_SIZE", "MV2_COMM_WORLD_LOCAL_RANK", "MV2_COMM_WORLD_LOCAL_SIZE"),
    ("PMI_RANK", "PMI_SIZE", "MPI_LOCALRANKID", "MPI_LOCALNRANKS"),  # MPICH and Intel MPI
)
# These are the same for all ranks of a launch, and differ between launches. So two jobs on a node get different ports.
LAUNCH_IDS = ("SLURM_JOB_ID", "SLURM_STEP_ID", "SLURM_RESTART_COUNT", "PMIX_NAMESPACE")
PORTS = range(20000, 29000)  # below torch's default, and below those that Linux gives to outgoing connections


def adopt_scheduler_variables() -> None:
    """It does nothing under plain `python`, or if a launcher such as torchrun has set RANK, even inside `srun`."""
    if "RANK" in os.environ:
        return
    # MPI comes first, since inside a Slurm job `mpirun` starts its daemons with `srun`.
    place = mpi_place(os.environ) or slurm_place(os.environ)
    if not place:
        return
    os.environ.update(place, LOCAL_SIZE=place["LOCAL_WORLD_SIZE"])  # DeepSpeed's name for it

    launch_id = " ".join(os.environ.get(name, "") for name in LAUNCH_IDS)
    os.environ.setdefault("MASTER_PORT", str(PORTS[zlib.crc32(launch_id.encode()) % len(PORTS)]))
    node_list = os.environ.get("SLURM_JOB_NODELIST") if mpi_place(os.environ) else os.environ.get("SLURM_STEP_NODELIST")
    if place["LOCAL_WORLD_SIZE"] == place["WORLD_SIZE"]:
        os.environ.setdefault("MASTER_ADDR", LOOPBACK)
    elif node_list:
        os.environ.setdefault("MASTER_ADDR", first_host(node_list))


def mpi_place(environment: Mapping[str, str]) -> Variables:
    for names in MPI_VARIABLES:
        if all(name in environment for name in names):
            values = [environment[name] for name in names]
            return dict(zip(("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE"), values, strict=True))
    return {}


def slurm_place(environment: Mapping[str, str]) -> Variables:
    """Empty in a batch script itself, and in the shell of `srun --pty`, though both have SLURM_NTASKS."""
    if "SLURM_STEP_TASKS_PER_NODE" not in environment or "SLURM_PTY_PORT" in environment:
        return {}
    tasks_per_node = expand_counts(environment["SLURM_STEP_TASKS_PER_NODE"])
    node = int(environment["SLURM_NODEID"])
    local_rank = int(environment["SLURM_LOCALID"])
    return {
        # Not SLURM_PROCID: a node's ranks must be consecutive, and under --distribution=cyclic they are not.
        "RANK": str(sum(tasks_per_node[:node]) + local_rank),
        "WORLD_SIZE": str(sum(tasks_per_node)),
        "LOCAL_RANK": str(local_rank),
        "LOCAL_WORLD_SIZE": str(tasks_per_node[node]),
    }


def expand_counts(text: str) -> list[int]:
    """Slurm writes [8, 8, 4] as "8(x2),4"."""
    counts = []
    for count, repeats in re.findall(r"(\d+)(?:\(x(\d+)\))?", text):
        counts += [int(count)] * int(repeats or 1)
    return counts


def first_host(node_list: str) -> str:
    """The first of "gpu[07-09,12],big1" is gpu07."""
    return re.sub(r"\[(\d+)[^\]]*\]", r"\1", node_list).partition(",")[0]
