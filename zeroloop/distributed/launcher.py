"""Two faults of DeepSpeed's launcher. A rank's environment shows neither, but its parents' command lines do."""

import base64
import json
import os
from contextlib import suppress
from pathlib import Path

import psutil

from zeroloop.config.hostfile import read_hostfile

LAUNCHER_NAMES = ("deepspeed", "ds", "deepspeed.launcher.runner")


def launcher_command(generations_up: int) -> list[str]:
    """The command line of this rank's parent (1) or grandparent (2). Empty unless `deepspeed` started the rank."""
    if "CROSS_SIZE" in os.environ:  # only DeepSpeed's launcher sets it
        with suppress(psutil.Error, IndexError):
            return psutil.Process().parents()[generations_up - 1].cmdline()
    return []


def fix_local_rank() -> None:
    """DeepSpeed sets LOCAL_RANK to the rank modulo the node's slots, which is out of order if nodes differ in slots."""
    for argument in launcher_command(1):
        if argument.startswith("--world_info="):
            world_info = json.loads(base64.urlsafe_b64decode(argument.partition("=")[2]))
            earlier_nodes = list(world_info.values())[: int(os.environ["CROSS_RANK"])]
            earlier_ranks = sum(len(slots) for slots in earlier_nodes)
            os.environ["LOCAL_RANK"] = str(int(os.environ["RANK"]) - earlier_ranks)


def check_hostfile() -> None:
    """Given a hostfile that does not exist, `deepspeed` only warns, and trains on one node. This raises UserError."""
    hostfile = hostfile_in(launcher_command(2))
    if hostfile is not None:
        read_hostfile(hostfile)


def hostfile_in(command: list[str]) -> str | None:
    """The hostfile named in a command line of `deepspeed`, whose parser also accepts abbreviated options."""
    if not any(Path(argument).name in LAUNCHER_NAMES for argument in command[:4]):
        return None
    hostfile = None
    for argument, next_argument in zip(command, [*command[1:], ""], strict=True):
        option, equals, value = argument.partition("=")
        if option == "-H" or (option.startswith("--ho") and "--hostfile".startswith(option)):
            hostfile = value if equals else next_argument
        elif argument.startswith("-H"):
            hostfile = argument[2:]
        elif argument.endswith(".py"):  # the remaining arguments belong to the script
            break
    return hostfile
