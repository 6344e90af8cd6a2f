"""Reading DeepSpeed's hostfile."""

import re
from pathlib import Path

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
