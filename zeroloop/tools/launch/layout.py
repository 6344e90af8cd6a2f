"""Which nodes a job has, from its hostfile or from the variables."""

import os
from dataclasses import dataclass

from zeroloop.config import UserError
from zeroloop.config.hostfile import read_hostfile

HOW = "Without ssh, set MASTER_ADDR, MASTER_PORT, NNODES, NODE_RANK and NPROC_PER_NODE on each node."
NETWORK_CURE = "Start every node, and check MASTER_ADDR, MASTER_PORT, the firewall and Docker's --network host."
DEFAULT_PORT = 29500


@dataclass
class Layout:
    hosts: dict[str, int]  # a hostfile's; without one, each node is started by hand
    nodes: int
    node: int  # this one
    slots: int | None  # None: as the hostfile says, or else one for each GPU
    address: str | None
    port: int  # 0: any that is free

    @property
    def by_variables(self) -> bool:
        return self.nodes > 1 and not self.hosts


def read_layout(hostfile: str | None, num_gpus: int | None) -> Layout:
    address, port = os.environ.get("MASTER_ADDR"), whole("MASTER_PORT", 1, 65535) or 0
    if hostfile:
        hosts = read_hostfile(hostfile)
        return Layout(hosts, len(hosts), 0, num_gpus, address, port)
    nodes = whole("NNODES", 1)
    node = whole("NODE_RANK", 0, nodes - 1 if nodes else None)
    if node and not nodes:
        raise UserError(f"NODE_RANK is {node}, but NNODES is not set. {HOW}")
    if nodes and nodes > 1:
        if node is None or not address:
            raise UserError(f"NNODES is {nodes}, but {'NODE_RANK' if address else 'MASTER_ADDR'} is not set. {HOW}")
        port = port or DEFAULT_PORT
    slots = None if os.environ.get("NPROC_PER_NODE") in ("auto", "gpu") else whole("NPROC_PER_NODE", 1)  # as torchrun
    return Layout({}, nodes or 1, node or 0, num_gpus or slots, address, port)


def whole(name: str, least: int, most: int | None = None) -> int | None:
    if not (text := os.environ.get(name, "").strip()):
        return None
    if not text.isdecimal() or int(text) < least or (most is not None and int(text) > most):
        span = f"of at least {least}" if most is None else f"from {least} to {most}"
        raise UserError(f"{name} is {text!r}. It must be a whole number {span}.")
    return int(text)
