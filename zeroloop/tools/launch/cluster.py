"""The leader's connections to the agents, one on each node.

With a hostfile, the leader spawns every agent, over ssh where needed. Without one, it spawns only node 0's, and the
other nodes' followers connect to MASTER_ADDR:MASTER_PORT.
"""

import os
import signal
import socket
import subprocess
import sys
import time
from dataclasses import dataclass, field

from zeroloop.config import UserError
from zeroloop.config.exit_states import REFUSED
from zeroloop.tools.launch import ssh, timeouts
from zeroloop.tools.launch.connection import ConnectionToAgent
from zeroloop.tools.launch.environment import forwarded_variables
from zeroloop.tools.launch.job import Job
from zeroloop.tools.launch.layout import NETWORK_FIX, Layout
from zeroloop.tools.launch.listener import Listener
from zeroloop.tools.launch.outcome import NodeReport
from zeroloop.tools.launch.processes import STOP_SIGNALS
from zeroloop.tools.launch.protocol import AgentMessage, NodeFacts

AGENT_COMMAND = [sys.executable, "-m", "zeroloop.tools.launch.node"]
DUPLICATE_GRACE_SECONDS = 1  # two agents with one node rank that both send for this long are two machines


@dataclass
class AgentHandle:
    """The leader's end of one agent."""

    connection: ConnectionToAgent
    is_remote: bool
    latest: AgentMessage = field(default_factory=lambda: AgentMessage())  # the last value that it sent for each key
    connected_at: float = field(default_factory=time.monotonic)
    log_prefix: str = ""

    @property
    def is_ready(self) -> bool:
        """Whether it has sent its facts, and is still connected."""
        return "facts" in self.latest and not self.connection.lost


class Cluster:
    def __init__(self, job: Job, layout: Layout) -> None:
        self.job = job
        self.layout = layout
        self.names = list(layout.hosts) or [f"node {node_rank}" for node_rank in range(layout.num_nodes)]
        self.agents: dict[int, AgentHandle] = {}  # by node rank
        self.pending_agents: list[AgentHandle] = []  # followers whose node rank is not free yet
        self.spawn_errors: dict[int, str] = {}  # by node rank
        self.listener = Listener(layout) if layout.has_followers else None

    def all_agents(self) -> list[AgentHandle]:
        """In the order of node ranks, and then the pending ones."""
        return [self.agents[node_rank] for node_rank in sorted(self.agents)] + self.pending_agents

    def is_ready(self, node_rank: int) -> bool:
        return node_rank in self.agents and self.agents[node_rank].is_ready

    def connect(self, is_first_start: bool) -> list[int]:
        """Take the next step in connecting to every node, without waiting. Returns the node ranks still missing."""
        if self.listener:
            self.keep_agent_spawned(0)
            self.accept_followers(self.listener, is_first_start)
        else:
            for node_rank in range(self.layout.num_nodes):
                self.keep_agent_spawned(node_rank)
        return [node_rank for node_rank in range(self.layout.num_nodes) if not self.is_ready(node_rank)]

    def keep_agent_spawned(self, node_rank: int) -> None:
        """Spawn a node's agent if there is none, or if the last one was lost and it is time to retry."""
        agent = self.agents.get(node_rank)
        if agent:
            if not agent.connection.lost:
                return
            self.spawn_errors[node_rank] = agent.connection.lost_reason
            if time.monotonic() <= agent.connected_at + timeouts.RETRY.seconds():
                return
        self.register(node_rank, self.spawn_agent(node_rank))

    def register(self, node_rank: int, agent: AgentHandle) -> None:
        if node_rank in self.agents:
            self.agents[node_rank].connection.close()
        self.agents[node_rank] = agent
        if node_rank != 0:
            agent.log_prefix = f"[{self.names[node_rank]}] "

    def spawn_agent(self, node_rank: int) -> AgentHandle:
        name = self.names[node_rank]
        is_remote = bool(self.layout.hosts) and not ssh.is_this_machine(name)
        command = AGENT_COMMAND
        if is_remote:
            command = ssh.command_on_host(name, AGENT_COMMAND, {"PYTHONPATH": os.environ.get("PYTHONPATH", "")})
        try:
            connection = connect_to_subprocess(command)
        except FileNotFoundError:
            raise UserError(f"Reaching {name} needs ssh. Install it, or start each node with NNODES set.") from None

        work = self.job.work()
        work["node"] = node_rank
        work["nodes"] = self.layout.num_nodes
        work["slots"] = self.layout.nproc_per_node or self.layout.hosts.get(name)
        # Followers occupy MASTER_PORT. Their ranks get a new port for each attempt, so none can join an earlier one.
        work["port"] = 0 if self.layout.has_followers else self.layout.master_port
        work["variables"] = forwarded_variables()  # sent through the connection, where `ps` cannot show a token
        connection.send({"work": work})
        return AgentHandle(connection, is_remote)

    def accept_followers(self, listener: Listener, is_first_start: bool) -> None:
        for connection, facts in listener.new_followers():
            self.pending_agents.append(AgentHandle(connection, is_remote=True, latest={"facts": facts}))

        for agent in list(self.pending_agents):
            facts = agent.latest["facts"]
            try:
                can_register = not agent.connection.lost and self.can_register(agent, facts)
            except UserError as error:
                if is_first_start:
                    raise
                # The job's own nodes agreed before, so this one belongs to another job. It must not end this one.
                agent.connection.send({"end": [REFUSED, str(error)]})
                agent.connection.lost = True
                can_register = False
            if can_register:
                self.register(facts["node"], agent)
                self.pending_agents.remove(agent)
            elif agent.connection.lost:
                agent.connection.close()
                self.pending_agents.remove(agent)

    def drop_other_clients(self) -> None:
        """Call it while the ranks run."""
        for agent in self.pending_agents:
            agent.connection.close()
        self.pending_agents = []
        if self.listener:
            self.listener.drop_all()

    def can_register(self, follower: AgentHandle, facts: NodeFacts) -> bool:
        """Whether the follower's node rank is free. Raises if its NNODES or NODE_RANK is wrong."""
        if facts["nodes"] != self.layout.num_nodes:
            raise UserError(f"NNODES is {facts['nodes']} on {facts['host']}, but {self.layout.num_nodes} on node 0.")
        node_rank = facts["node"]
        if not self.is_ready(node_rank):
            return True
        # After a power cut, a node's old connection is still open here, but silent: wait for it to time out.
        # If it goes on sending, it comes from another machine.
        existing = self.agents[node_rank]
        if existing.connection.last_heard > follower.connected_at + DUPLICATE_GRACE_SECONDS:
            hosts = f"{existing.latest['facts']['host']} and {facts['host']}"
            raise UserError(f"Both {hosts} have NODE_RANK {node_rank}. Give each node its own.")
        return False

    def describe_missing(self, missing: list[int]) -> str:
        """The missing nodes and why they are missing. Empty if their agents are merely still starting."""
        reasons = []
        for node_rank in missing:
            if node_rank in self.spawn_errors:
                reasons.append(f"{self.names[node_rank]} ({self.spawn_errors[node_rank]})")
        followers = self.missing_followers(missing)
        if followers:
            reasons.append(f"{', '.join(followers)} to connect to {self.layout.master_addr}:{self.layout.master_port}")
        return "; ".join(reasons)

    def missing_followers(self, missing: list[int]) -> list[str]:
        if not self.layout.has_followers:
            return []
        return [self.names[node_rank] for node_rank in missing if node_rank != 0]

    def raise_if_unreachable(self, missing: list[int], seconds_waited: float) -> None:
        """Give up at once on an agent that could not be spawned, and on a follower after a timeout."""
        if self.spawn_errors:
            failed = self.describe_missing(list(self.spawn_errors))
            raise UserError(f"Cannot start on {failed}. {ssh.unreachable_node_fix()}")
        if self.missing_followers(missing) and seconds_waited > timeouts.WAIT.seconds():
            raise UserError(f"Gave up waiting for {self.describe_missing(missing)}. {NETWORK_FIX}")

    def reports(self) -> list[NodeReport]:
        """By node rank. Call it only after every node has connected."""
        reports = []
        for node_rank, name in enumerate(self.names):
            agent = self.agents[node_rank]
            still_running: list[int | None] = [None]  # assumed until its first report
            report = NodeReport(
                name=name,
                host=agent.latest["facts"]["host"],
                status=agent.latest.get("status", {}),
                exit_statuses=agent.latest.get("exits", still_running),
                rank_vanished=agent.latest.get("vanished", False),
                shutting_down="shutting_down" in agent.latest,
                lost_reason=agent.connection.lost_reason if agent.connection.lost else None,
            )
            reports.append(report)
        return reports

    def disconnect(self) -> None:
        """Close every connection. The listener stays open for the next attempt."""
        for agent in self.all_agents():
            agent.connection.close()
        self.agents = {}
        self.pending_agents = []
        self.spawn_errors = {}


def connect_to_subprocess(command: list[str]) -> ConnectionToAgent:
    """Start a command with its stdin, stdout and stderr as the connection. Closing the connection kills it."""
    leader_end, agent_end = socket.socketpair()
    with agent_end:
        fd = agent_end.fileno()
        process = subprocess.Popen(command, stdin=fd, stdout=fd, stderr=fd, preexec_fn=ignore_stop_signals)

    def close() -> None:
        leader_end.close()
        process.kill()
        process.wait()

    return ConnectionToAgent(leader_end.fileno(), leader_end.fileno(), close)


def ignore_stop_signals() -> None:
    """Slurm signals every process, ssh included, but the connections must last until the run has saved."""
    for signum in STOP_SIGNALS:
        signal.signal(signum, signal.SIG_IGN)
