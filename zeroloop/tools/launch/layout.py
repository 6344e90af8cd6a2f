"""Which nodes a job has: from a hostfile, or from NNODES, NODE_RANK and the other variables that torchrun users set."""

import os
from dataclasses import dataclass

from zeroloop.config import UserError
from zeroloop.config.hostfile import read_hostfile

LAYOUT_VARIABLES = ("MASTER_ADDR", "MASTER_PORT", "NNODES", "NODE_RANK", "NPROC_PER_NODE")
DEFAULT_MASTER_PORT = 29500
MAX_PORT = 65535
LOOPBACK = "127.0.0.1"
VARIABLES_FIX = "Without ssh, set MASTER_ADDR, MASTER_PORT, NNODES, NODE_RANK and NPROC_PER_NODE on each node."
NETWORK_FIX = "Start every node, and check MASTER_ADDR, MASTER_PORT, the firewall and Docker's --network host."


@dataclass
class Layout:
    hosts: dict[str, int]  # the hostfile's names and slots; empty without a hostfile
    num_nodes: int
    node_rank: int  # this machine's; 0 with a hostfile
    nproc_per_node: int | None  # None means the hostfile's slots, or else one rank per GPU
    master_addr: str | None
    master_port: int  # 0 means any free port

    @property
    def has_followers(self) -> bool:
        """Whether the user starts launch.sh on each of several nodes, so that they connect to node 0 without ssh."""
        return self.num_nodes > 1 and not self.hosts


def read_layout(hostfile: str | None, num_gpus: int | None) -> Layout:
    master_addr = os.environ.get("MASTER_ADDR")
    master_port = read_int_variable("MASTER_PORT", minimum=1, maximum=MAX_PORT) or 0
    if hostfile:
        hosts = read_hostfile(hostfile)
        return Layout(
            hosts=hosts,
            num_nodes=len(hosts),
            node_rank=0,
            nproc_per_node=num_gpus,
            master_addr=master_addr,
            master_port=master_port,
        )

    num_nodes = read_int_variable("NNODES", minimum=1)
    node_rank = read_int_variable("NODE_RANK", minimum=0, maximum=num_nodes - 1 if num_nodes else None)
    if node_rank and not num_nodes:
        raise UserError(f"NODE_RANK is {node_rank}, but NNODES is not set. {VARIABLES_FIX}")
    if num_nodes and num_nodes > 1:
        if not master_addr:
            raise UserError(f"NNODES is {num_nodes}, but MASTER_ADDR is not set. {VARIABLES_FIX}")
        if node_rank is None:
            raise UserError(f"NNODES is {num_nodes}, but NODE_RANK is not set. {VARIABLES_FIX}")
        master_port = master_port or DEFAULT_MASTER_PORT

    nproc_per_node = None
    if os.environ.get("NPROC_PER_NODE") not in ("auto", "gpu"):  # torchrun's words for one rank per GPU
        nproc_per_node = read_int_variable("NPROC_PER_NODE", minimum=1)
    return Layout(
        hosts={},
        num_nodes=num_nodes or 1,
        node_rank=node_rank or 0,
        nproc_per_node=num_gpus or nproc_per_node,
        master_addr=master_addr,
        master_port=master_port,
    )


def read_int_variable(name: str, minimum: int, maximum: int | None = None) -> int | None:
    """Returns None if the variable is unset or blank."""
    text = os.environ.get(name, "").strip()
    if not text:
        return None
    if text.isdecimal():
        value = int(text)
        if value >= minimum and (maximum is None or value <= maximum):
            return value
    allowed = f"of at least {minimum}" if maximum is None else f"from {minimum} to {maximum}"
    raise UserError(f"{name} is {text!r}. It must be a whole number {allowed}.")
