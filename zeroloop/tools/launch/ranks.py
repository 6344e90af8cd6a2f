"""One node's ranks: their environment, which `zeroloop doctor` gives its ranks too, and their processes."""

import os
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

from zeroloop.distributed.cores import compute_cores
from zeroloop.distributed.lost_rank import CPP_DEBUG_VARIABLES
from zeroloop.tools.launch.deepspeed_launcher import launcher_arguments
from zeroloop.tools.launch.protocol import LaunchPlan


@dataclass(frozen=True)
class LocalRanks:
    """Where one node's ranks stand in the job. Nodes may have different numbers of ranks."""

    first_rank: int  # the global rank of local rank 0
    local_world_size: int
    world_size: int
    master_addr: str
    master_port: str

    def node_variables(self) -> dict[str, str]:
        """What to add to the environment of all the node's ranks."""
        # Programs installed beside this Python, such as ninja, must be found even if its venv is not activated.
        path = os.pathsep.join([str(Path(sys.executable).parent), os.environ.get("PATH", os.defpath)])
        variables = {"MASTER_ADDR": self.master_addr, "MASTER_PORT": self.master_port, "PATH": path}
        if "OMP_NUM_THREADS" not in os.environ:
            # By default each rank would start a thread for every core of the machine.
            variables["OMP_NUM_THREADS"] = str(max(1, compute_cores() // self.local_world_size))
        if not os.environ.keys() & CPP_DEBUG_VARIABLES:
            # When a rank is killed, the others would warn with pages of C++ frames.
            variables["TORCH_CPP_LOG_LEVEL"] = "ERROR"
        return variables

    def rank_variables(self) -> list[dict[str, str]]:
        """What to add to each rank's environment, by local rank."""
        shared = self.node_variables() | {
            "WORLD_SIZE": str(self.world_size),
            "LOCAL_WORLD_SIZE": str(self.local_world_size),  # torchrun's name
            "LOCAL_SIZE": str(self.local_world_size),  # DeepSpeed's name
        }
        return [
            shared | {"RANK": str(self.first_rank + local_rank), "LOCAL_RANK": str(local_rank)}
            for local_rank in range(self.local_world_size)
        ]


def start_ranks(
    script: list[str], plan: LaunchPlan, attempt_variables: dict[str, str], output_fd: int
) -> list[subprocess.Popen[bytes]]:
    """Start `python *script` once for each of this node's ranks, with stdout and stderr going to `output_fd`.

    Returns the child processes: the ranks, or with a hostfile the one DeepSpeed launcher that is their parent.
    """
    node_rank = plan["node"]
    local_ranks = LocalRanks(
        first_rank=sum(plan["slots"][:node_rank]),
        local_world_size=plan["slots"][node_rank],
        world_size=sum(plan["slots"]),
        master_addr=plan["address"],
        master_port=plan["port"],
    )

    def start_python(arguments: list[str], variables: dict[str, str]) -> subprocess.Popen[bytes]:
        return subprocess.Popen(
            [sys.executable, "-u", *arguments],
            env=os.environ | variables | attempt_variables,
            stdin=subprocess.DEVNULL,
            stdout=output_fd,
            stderr=output_fd,
        )

    if plan["hostfile"]:
        # The ranks get what `deepspeed --hostfile` would give them: CUDA_VISIBLE_DEVICES, CROSS_RANK and --local_rank.
        return [start_python([*launcher_arguments(plan), *script], local_ranks.node_variables())]
    return [start_python(script, variables) for variables in local_ranks.rank_variables()]
