"""The agent on each node. It starts the node's ranks, reports on them to the leader, and kills them at the end.

An agent serves one attempt. If it loses its connection to the leader, it kills its ranks, so none is left holding a
GPU. The leader runs this module as a child process, locally or over ssh. A follower runs NodeAgent in its own process.
"""

import os
import shutil
import signal
import socket
import subprocess
import sys
import time
import uuid
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import cast

from zeroloop.checkpointing.atomic import read_json, write_text
from zeroloop.config import UserError
from zeroloop.config.exit_states import REFUSED, RUNNING
from zeroloop.config.redaction import mask, secrets_in_environment, secrets_in_recipe
from zeroloop.config.terminal import printable
from zeroloop.tools.launch.arguments import recipe_text, without_start_over
from zeroloop.tools.launch.attempt_folder import is_full, make_attempt_folder
from zeroloop.tools.launch.connection import HEARTBEAT_SECONDS, READ_BYTES, ConnectionToLeader
from zeroloop.tools.launch.deepspeed_launcher import rank_exit_status
from zeroloop.tools.launch.gpus import visible_gpus
from zeroloop.tools.launch.outcome import Outcome
from zeroloop.tools.launch.processes import (
    ATTEMPT_VARIABLE,
    STATUS_VARIABLE,
    STOP_SIGNALS,
    find_job_processes,
    is_alive,
    signal_all,
)
from zeroloop.tools.launch.protocol import AgentMessage, LaunchPlan, LeaderMessage, NodeFacts, RunStatus, Work
from zeroloop.tools.launch.ranks import start_ranks

KILL_TIMEOUT_SECONDS = 120  # a process that is stuck in the GPU driver may never die
MAX_OUTPUT_BYTES = 2**22  # for one heartbeat, so that a flood of output cannot hold up the next

# Gets the agent's report and the leader's latest messages. Returns what to add to the report.
HeartbeatHook = Callable[[AgentMessage, list[LeaderMessage]], AgentMessage]


class NodeAgent:
    def __init__(self, connection: ConnectionToLeader, work: Work | None = None) -> None:
        """A follower passes its own `work`, so that it never takes a command or a variable from the network."""
        self.connection = connection
        self.work: Work = work or {}
        self.output = OutputPipe()
        self.processes: list[subprocess.Popen[bytes]] = []
        self.uses_deepspeed_launcher = False
        self.status_file: Path | None = None  # None until the ranks are started
        self.status: RunStatus = {}
        self.attempt_id = uuid.uuid4().hex
        self.secrets: list[str] = []  # those that the ranks were given
        self.stop_requested = False
        self.sigterm_sent = False

    @property
    def folder(self) -> Path:
        """The scope of this node's processes. Nodes may share a disk, or even a machine."""
        return Path(self.work["folder"], f"node-{self.work['node']}")

    @property
    def attempt(self) -> Path:
        """The scope of this attempt's processes."""
        return self.folder / self.attempt_id

    def serve(self, on_heartbeat: HeartbeatHook) -> Outcome | None:
        """Run one attempt. Returns the outcome that the leader announced, or None if the connection was lost."""
        outcome = None
        try:
            while outcome is None and not self.connection.lost:
                messages = self.connection.receive()
                for message in messages:
                    self.handle(message)
                    if "end" in message:
                        outcome = Outcome(*message["end"])
                report = self.poll_ranks()
                self.connection.send(report | on_heartbeat(report, messages))
                time.sleep(HEARTBEAT_SECONDS)
        finally:
            self.shut_down()
        return outcome

    def handle(self, message: LeaderMessage) -> None:
        if "work" in message:
            if not self.work:
                self.work = message["work"]
            os.environ.update(self.work.get("variables", {}))
            # Ranks that a killed supervisor left behind would hold the GPUs, the port and the run folder's lock.
            self.kill_processes(self.folder)
            self.connection.send({"facts": self.gather_facts()})
        if "plan" in message:
            try:
                self.start(message["plan"])
            except (UserError, OSError) as error:
                self.status = RunStatus(state=REFUSED, phase="ended", message=f"Cannot start the ranks: {error}")
        if message.get("stop"):
            self.stop_requested = True

    def gather_facts(self) -> NodeFacts:
        master_port = None
        if self.work["node"] == 0:
            with suppress(OSError), socket.create_server(("", self.work["port"])) as probe:
                master_port = probe.getsockname()[1]
        # SSH_CONNECTION is "client_address client_port server_address server_port".
        ssh_addresses = os.environ.get("SSH_CONNECTION", "").split()[::2]
        return NodeFacts(
            node=self.work["node"],
            nodes=self.work["nodes"],
            slots=self.work["slots"],
            host=socket.gethostname(),
            gpus=len(visible_gpus()),
            port=master_port,
            route=ssh_addresses,
        )

    def start(self, plan: LaunchPlan) -> None:
        attempt_folder = make_attempt_folder(Path(self.work["folder"]))
        self.status_file = attempt_folder / "status.json"
        arguments = self.work["arguments"]
        if self.work["recipe"] is not None:
            recipe_file = attempt_folder / "recipe.yaml"
            write_text(recipe_file, self.work["recipe"], durable=False)
            arguments = [str(recipe_file), *arguments]
        # The leader says which attempt this is. A follower that was started again would take it for the first.
        if not plan.get("first_attempt"):
            arguments = without_start_over(arguments)
        self.secrets = secrets_in_environment() + secrets_in_recipe(recipe_text(arguments))

        script = [str(Path(self.work["root"], "train.py")), *arguments]
        variables = {ATTEMPT_VARIABLE: str(self.attempt), STATUS_VARIABLE: str(self.status_file)}
        self.uses_deepspeed_launcher = plan["hostfile"]
        self.processes = start_ranks(script, plan, variables, self.output.write_fd)

    def read_status(self, status_file: Path) -> RunStatus:
        """The last one that could be read."""
        if status := read_json(status_file):
            status["message"] = printable(mask(status["message"], self.secrets))  # as the ranks print it
            self.status = cast(RunStatus, status)
        if self.status and is_full(status_file.parent):
            self.status["progress_time"] = time.time()  # the ranks cannot report, so their silence is no hang
        return self.status

    def poll_ranks(self) -> AgentMessage:
        """Report on the ranks, and pass a pending stop request on to them. Empty until they are started."""
        if not self.status_file:
            return {"status": self.status} if self.status else {}
        # Exit statuses are read first, so that a process that has exited is reported with its last status and output.
        exits = [process.poll() for process in self.processes]
        if self.uses_deepspeed_launcher:
            exits = [rank_exit_status(exit_status) for exit_status in exits]
        status = self.read_status(self.status_file)

        # In the starting phase, SIGTERM would kill a rank instead of making it save.
        can_save = status.get("phase") not in (None, "starting", "ended")
        if self.stop_requested and can_save and not self.sigterm_sent:
            ranks = {process for process in find_job_processes(self.attempt) if process.pid in status["pids"]}
            signal_all(ranks, signal.SIGTERM)
            self.sigterm_sent = True

        vanished = status.get("state") == RUNNING and not all(is_alive(pid) for pid in status["pids"])
        output = mask(self.output.read(include_partial_line=None not in exits), self.secrets)
        return {"exits": exits, "status": status, "vanished": vanished, "output": output}

    def kill_processes(self, scope: Path) -> None:
        """Send SIGKILL until every process in `scope` is gone, while keeping up the heartbeat."""
        deadline = time.monotonic() + KILL_TIMEOUT_SECONDS
        while time.monotonic() < deadline:
            survivors = find_job_processes(scope)
            if not survivors:
                return
            signal_all(survivors, signal.SIGKILL)
            self.connection.send({})
            time.sleep(HEARTBEAT_SECONDS)

    def shut_down(self) -> None:
        if self.status_file:
            self.kill_processes(self.attempt)
            self.connection.send(self.poll_ranks())  # the last of their output
            shutil.rmtree(self.status_file.parent, ignore_errors=True)
        for process in self.processes:
            process.poll()  # reaps it
        self.output.close()
        self.connection.close()


class OutputPipe:
    """The pipe that all of a node's ranks print to."""

    def __init__(self) -> None:
        self.read_fd, self.write_fd = os.pipe()
        os.set_blocking(self.read_fd, False)
        self.partial_line = b""

    def read(self, include_partial_line: bool) -> str:
        """The new output. A partial line is held back, since half a secret would not be masked."""
        pending = self.partial_line
        max_length = len(pending) + MAX_OUTPUT_BYTES
        with suppress(BlockingIOError):  # the pipe is empty
            while len(pending) < max_length:
                pending += os.read(self.read_fd, READ_BYTES)

        end = len(pending)
        if not include_partial_line and len(self.partial_line) < MAX_OUTPUT_BYTES:
            end = max(pending.rfind(b"\n"), pending.rfind(b"\r")) + 1  # a progress bar ends its lines with \r
        self.partial_line = pending[end:]
        return pending[:end].decode(errors="surrogateescape")  # bytes that are not UTF-8 reach the log as they are

    def close(self) -> None:
        os.close(self.read_fd)
        os.close(self.write_fd)


def main() -> None:
    """Serve a leader on standard input and output."""
    connection = ConnectionToLeader(sys.stdin.fileno(), sys.stdout.fileno(), close=lambda: None)
    agent = NodeAgent(connection)
    shutdown_notice: AgentMessage = {}

    def on_stop_signal(*_: object) -> None:
        # The node is shutting down. Stay alive and tell the leader, so that the run saves first.
        shutdown_notice["shutting_down"] = True

    for signum in STOP_SIGNALS:
        signal.signal(signum, on_stop_signal)
    signal.signal(signal.SIGHUP, lambda *_: None)  # if ssh hangs up, the ranks still have to be killed
    agent.serve(on_heartbeat=lambda *_: shutdown_notice)


if __name__ == "__main__":
    main()
