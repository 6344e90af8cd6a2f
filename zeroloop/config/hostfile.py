"""DeepSpeed's hostfile, and the mistakes in it that its launcher lets through."""

import base64
import json
import os
import re
from contextlib import suppress
from pathlib import Path

import psutil

from zeroloop.config.messages import UserError
from zeroloop.config.text import read_text

FORM = "Write one line for each node, such as `node-1 slots=8`, as in hostfile.example."


def read_hostfile(path: str | Path) -> dict[str, int]:
    """Each node's name and its number of ranks, in the file's order."""
    nodes: dict[str, int] = {}
    for number, written in enumerate(read_text(path, "hostfile").split("\n"), start=1):
        if not (line := written.partition("#")[0].strip()):
            continue
        where = f"The hostfile {path}, line {number}"
        # A name may not begin with a dash, which ssh would take for an option.
        if not (match := re.fullmatch(r"(\w[\w.@:-]*)\s+slots\s*=\s*(\d+)(?:\s+max.slots=\d+)?", line, re.I)):
            raise UserError(f"{where}: {line!r} is not a node. {FORM}")
        if match[1] in nodes:
            raise UserError(f"{where}: {match[1]} stands twice. Keep one line, with all its GPUs as slots.")
        if not int(match[2]):
            raise UserError(f"{where}: {match[1]} has no slots. Give its number of GPUs, or put # before the line.")
        nodes[match[1]] = int(match[2])
    if not nodes:
        raise UserError(f"The hostfile {path} names no node. {FORM}")
    return nodes


def check_launcher() -> None:
    """Given a hostfile that is not there, `deepspeed` only warns, and trains on one node.

    A rank's environment does not show it, but the command line of the launcher, two parents up, does.
    """
    if "CROSS_SIZE" not in os.environ:  # only DeepSpeed's launcher sets it
        return
    with suppress(psutil.Error):
        parents = psutil.Process().parents()
        if parents:
            mend_local_rank(parents[0].cmdline())
        if parents[1:] and (named := hostfile_in(parents[1].cmdline())) is not None:
            read_hostfile(named)


def mend_local_rank(command: list[str]) -> None:
    """DeepSpeed's launcher takes the rank modulo the node's slots, which is out of order if the nodes' slots differ."""
    for word in command:
        if word.startswith("--world_info="):
            nodes = list(json.loads(base64.urlsafe_b64decode(word.partition("=")[2])).values())
            earlier = sum(map(len, nodes[: int(os.environ["CROSS_RANK"])]))
            os.environ["LOCAL_RANK"] = str(int(os.environ["RANK"]) - earlier)


def hostfile_in(command: list[str]) -> str | None:
    """The hostfile in the command line of DeepSpeed's launcher, whose parser also takes abbreviations."""
    if not any(Path(word).name in ("deepspeed", "ds", "deepspeed.launcher.runner") for word in command[:4]):
        return None
    named = None
    for word, following in zip(command, [*command[1:], ""], strict=True):
        option, equals, value = word.partition("=")
        if option == "-H" or (option.startswith("--ho") and "--hostfile".startswith(option)):
            named = value if equals else following
        elif word.startswith("-H"):
            named = word[2:]
        elif word.endswith(".py"):  # what follows belongs to the script
            break
    return named
