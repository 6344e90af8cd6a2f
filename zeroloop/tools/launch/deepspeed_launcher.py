"""Runs DeepSpeed's per-node launcher, as `deepspeed --hostfile` does on each node, but with no shell in between."""

import base64
import json
import signal

from zeroloop.tools.launch.gpus import visible_gpus
from zeroloop.tools.launch.processes import STOP_SIGNALS
from zeroloop.tools.launch.protocol import LaunchPlan


def launcher_arguments(plan: LaunchPlan) -> list[str]:
    """The arguments for `python` that run the launcher. The script and its own arguments go after them."""
    node_rank = plan["node"]
    # world_info lists each node's devices. The launcher sets CUDA_VISIBLE_DEVICES to its own node's list, and only
    # counts the others.
    world_info: dict[int, list[int] | list[str]] = {}
    for other_node_rank, num_ranks in enumerate(plan["slots"]):
        world_info[other_node_rank] = list(range(num_ranks))
    gpus = visible_gpus()
    if gpus:
        world_info[node_rank] = gpus[: plan["slots"][node_rank]]
    encoded_world_info = base64.urlsafe_b64encode(json.dumps(world_info).encode()).decode()
    return [
        "-m",
        __name__,
        f"--node_rank={node_rank}",
        f"--master_addr={plan['address']}",
        f"--master_port={plan['port']}",
        "--log_level=critical",  # the supervisor reports a failed rank
        f"--world_info={encoded_world_info}",
    ]


def rank_exit_status(launcher_exit_status: int | None) -> int | None:
    """The launcher exits with its failed rank's status. For a signal that is -N, which reaches us as 256 - N."""
    if launcher_exit_status and launcher_exit_status > 256 - signal.NSIG:
        return launcher_exit_status - 256
    return launcher_exit_status


def launch_without_killing_on_sigterm() -> None:
    """DeepSpeed's launcher answers SIGTERM by killing each rank after 30 s, even in the middle of a save.

    Slurm and a system shutdown send SIGTERM to every process, so the launcher has to ignore it.
    """
    for signum in STOP_SIGNALS:
        signal.signal(signum, lambda *_: None)  # not SIG_IGN, which the ranks would inherit
    from deepspeed.launcher import launch

    signal.signal = lambda *_: None  # keeps launch.main from installing its own handlers
    launch.main()


if __name__ == "__main__":
    launch_without_killing_on_sigterm()
