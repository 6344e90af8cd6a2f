"""Reaching every node, and what is checked before any rank starts. The ranks compare code, packages and data."""

import os
import shlex
import signal
import socket
import subprocess
import sys
import time
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import psutil

from zeroloop.config import UserError
from zeroloop.tools.launch import environment as variables
from zeroloop.tools.launch.job import Job
from zeroloop.tools.launch.layout import NETWORK_CURE, Layout
from zeroloop.tools.launch.connection import Link

NODE = [sys.executable, "-m", "zeroloop.tools.launch.node"]
SSH = ["ssh", "-T", "-o", "BatchMode=yes", "-o", "ConnectTimeout=15"]


@dataclass
class Peer:
    """A node, as the supervisor knows it."""

    link: Link
    remote: bool
    news: dict[str, Any] = field(default_factory=dict)  # the latest of each thing that it has sent
    since: float = field(default_factory=time.monotonic)
    prefix: str = ""  # of its lines in the log


class Cluster:
    def __init__(self, job: Job, layout: Layout) -> None:
        self.job, self.layout = job, layout
        self.names = list(layout.hosts) or [f"node {node}" for node in range(layout.nodes)]
        self.peers: dict[int, Peer] = {}
        self.callers: list[Peer] = []  # they have connected, and not yet said which node they are
        self.failures: dict[int, str] = {}
        self.listener = listen(layout) if layout.by_variables else None

    def reach(self) -> list[int]:
        """Go on reaching the nodes, without waiting. Returns those that are missing."""
        for node in range(1 if self.listener else self.layout.nodes):
            peer = self.peers.get(node)
            if peer and peer.link.lost:
                self.failures[node] = peer.link.why
            if not peer or (peer.link.lost and time.monotonic() > peer.since + variables.seconds(variables.RETRY)):
                self.admit(node, self.spawn(node))
        if self.listener:
            self.answer_callers(self.listener)
        return [node for node in range(self.layout.nodes) if not self.is_ready(node)]

    def is_ready(self, node: int) -> bool:
        return node in self.peers and "facts" in self.peers[node].news and not self.peers[node].link.lost

    def admit(self, node: int, peer: Peer) -> None:
        if old := self.peers.get(node):
            old.link.hang_up()
        self.peers[node], peer.prefix = peer, f"[{self.names[node]}] " if node else ""

    def spawn(self, node: int) -> Peer:
        name, command, layout = self.names[node], NODE, self.layout
        if remote := bool(layout.hosts) and not is_this_machine(name):
            command = over_ssh(name, ["env", f"PYTHONPATH={os.environ.get('PYTHONPATH', '')}", *NODE])
        ours, theirs = socket.socketpair()
        try:
            end = theirs.fileno()
            process = subprocess.Popen(command, stdin=end, stdout=end, stderr=end, preexec_fn=outlive_sigterm)
        except FileNotFoundError:
            raise UserError(f"Reaching {name} needs ssh. Install it, or start each node with NNODES set.") from None
        theirs.close()

        def hang_up() -> None:
            ours.close()
            process.kill()
            process.wait()

        # Variables travel inside the link, where `ps` shows nobody a token.
        told = {"node": node, "nodes": layout.nodes, "slots": layout.slots or layout.hosts.get(name)}
        told |= {"port": 0 if layout.by_variables else layout.port}
        link = Link(ours.fileno(), ours.fileno(), hang_up)
        link.send(work=self.job.work() | told | {"variables": variables.needed()})
        return Peer(link, remote)

    def answer_callers(self, listener: socket.socket) -> None:
        with suppress(OSError):  # nobody is calling
            connection, _ = listener.accept()
            self.callers.append(Peer(Link(connection.fileno(), connection.fileno(), connection.close), remote=True))
            self.callers[-1].link.send(work={})
        for caller in list(self.callers):
            if caller.link.lost:
                caller.link.hang_up()
                self.callers.remove(caller)
            elif (facts := caller.news.get("facts")) and self.is_expected(caller, facts):
                self.admit(facts["node"], caller)
                self.callers.remove(caller)

    def is_expected(self, caller: Peer, facts: dict[str, Any]) -> bool:
        if facts["nodes"] != self.layout.nodes:
            raise UserError(f"NNODES is {facts['nodes']} on {facts['host']}, but {self.layout.nodes} on node 0.")
        if not self.is_ready(facts["node"]):
            return True
        # A node that is back from a power cut finds its old link still open, but that one says nothing more.
        if (twin := self.peers[facts["node"]]).link.heard > caller.since + 1:
            hosts = f"{twin.news['facts']['host']} and {facts['host']}"
            raise UserError(f"Both {hosts} have NODE_RANK {facts['node']}. Give each node its own.")
        return False

    def everyone(self) -> list[Peer]:
        return [*(self.peers[node] for node in sorted(self.peers)), *self.callers]

    def reports(self) -> dict[str, dict[str, Any]]:
        return {
            name: {"status": {}, "exits": [None], "lost": peer.link.lost and peer.link.why, **peer.news}
            for name, peer in zip(self.names, self.everyone(), strict=False)
        }

    def why_missing(self, missing: list[int]) -> str:
        """Nothing, if they are only being called."""
        reasons = [f"{self.names[node]} ({self.failures[node]})" for node in missing if node in self.failures]
        if self.listener and (others := [self.names[node] for node in missing if node]):
            reasons.append(f"{', '.join(others)} to call {self.layout.address}:{self.layout.port}")
        return "; ".join(reasons)

    def refuse_if_hopeless(self, missing: list[int], waited: float) -> None:
        if self.failures:
            raise UserError(
                f"Cannot start on {self.why_missing(list(self.failures))}. A node needs ssh without a password, "
                f"the folder {os.getcwd()}, and the packages in {sys.executable}."
            )
        if self.listener and any(missing) and waited > variables.seconds(variables.WAIT):
            raise UserError(f"Gave up waiting for {self.why_missing(missing)}. {NETWORK_CURE}")

    def plan(self) -> dict[str, Any]:
        facts = [self.peers[node].news["facts"] for node in range(self.layout.nodes)]
        slots = [each["slots"] or each["gpus"] or 1 for each in facts]
        has_gpus = any(each["gpus"] for each in facts)
        if self.job.had_gpus and not has_gpus:
            raise UserError("This run had GPUs, and nvidia-smi shows none now. Mend that, or `start` it on the CPU.")
        self.job.had_gpus = has_gpus
        for name, each, ranks in zip(self.names, facts, slots, strict=True):
            if has_gpus and ranks > each["gpus"]:
                raise UserError(
                    f"There are more ranks ({ranks}) than GPUs ({each['gpus']}) on {name} ({each['host']}). Lower "
                    "--num_gpus, NPROC_PER_NODE or the hostfile's slots, or check nvidia-smi and CUDA_VISIBLE_DEVICES."
                )
        if facts[0]["port"] is None:
            raise busy(self.layout.port, facts[0]["host"])
        plan = {"slots": slots, "port": str(facts[0]["port"]), "hostfile": bool(self.layout.hosts)}
        return plan | {
            "address": "127.0.0.1" if self.layout.nodes == 1 else self.layout.address or self.first_address()
        }

    def first_address(self) -> str:
        """The first node's address on the network that the hostfile names, where `hostname -I` would give any."""
        routes: list[list[str]] = [each.news["facts"]["route"] if each.remote else [] for each in self.everyone()]
        # ssh has told each node the caller's address and its own. The caller is this machine, often the first node.
        addresses = [*routes[0][1:], *(route[0] for route in routes[1:] if route)]
        return next((each for each in addresses if not each.startswith(("127.", "::1"))), "127.0.0.1")

    def hang_up(self) -> None:
        for peer in self.everyone():
            peer.link.hang_up()
        self.peers, self.callers, self.failures = {}, [], {}


def over_ssh(host: str, command: list[str]) -> list[str]:
    """The command that runs one on another node, in a folder of the same name as the working one."""
    options = shlex.split(os.environ.get("PDSH_SSH_ARGS_APPEND", ""))  # as `deepspeed --hostfile` takes them
    return [*SSH, *options, host, f"cd {shlex.quote(os.getcwd())} && exec {shlex.join(command)}"]


def outlive_sigterm() -> None:
    """When every process is signalled, as by Slurm, the links must last until the run has saved."""
    signal.signal(signal.SIGTERM, signal.SIG_IGN)


def is_this_machine(name: str) -> bool:
    own = (each.address for addresses in psutil.net_if_addrs().values() for each in addresses)
    return name in ("localhost", socket.gethostname(), *own)


def listen(layout: Layout) -> socket.socket:
    """The supervisors meet on MASTER_PORT. The ranks get a new port each time, so none joins an earlier attempt."""
    try:
        listener = socket.create_server(("127.0.0.1" if layout.address == "127.0.0.1" else "", layout.port))
    except OSError:
        raise busy(layout.port, socket.gethostname()) from None
    listener.setblocking(False)
    return listener


def busy(port: int, host: str) -> UserError:
    return UserError(f"Port {port} on {host} is in use, or not allowed. Choose another MASTER_PORT or --master_port.")
