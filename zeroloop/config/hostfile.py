"""Reading DeepSpeed's hostfile, which has a line such as `node-1 slots=8` for each node."""

import re
from pathlib import Path

from zeroloop.config.messages import UserError
from zeroloop.config.text import read_text

# A host may not begin with a dash, which ssh would take for an option. MPI's max_slots is accepted and ignored.
HOST_LINE = re.compile(r"(?P<host>\w[\w.@:-]*)\s+slots\s*=\s*(?P<slots>\d+)(?:\s+max.slots=\d+)?", re.IGNORECASE)
FORMAT_HINT = "Write one line for each node, such as `node-1 slots=8`, as in hostfile.example."


def read_hostfile(path: str | Path) -> dict[str, int]:
    """Each node's host name and its number of ranks, in the file's order."""
    slots_by_host: dict[str, int] = {}
    for line_number, full_line in enumerate(read_text(path, "hostfile").split("\n"), start=1):
        line = full_line.partition("#")[0].strip()
        if not line:
            continue
        where = f"The hostfile {path}, line {line_number}"
        match = HOST_LINE.fullmatch(line)
        if not match:
            raise UserError(f"{where}: {line!r} is not a node. {FORMAT_HINT}")

        host = match["host"]
        slots = int(match["slots"])
        if host in slots_by_host:
            raise UserError(f"{where}: {host} stands twice. Keep one line, with all its GPUs as slots.")
        if slots == 0:
            raise UserError(f"{where}: {host} has no slots. Give its number of GPUs, or put # before the line.")
        slots_by_host[host] = slots

    if not slots_by_host:
        raise UserError(f"The hostfile {path} names no node. {FORMAT_HINT}")
    return slots_by_host
