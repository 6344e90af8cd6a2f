"""One node's side of one attempt, which lasts as long as its link.

The supervisor sends `work` and gets `facts`, then sends `plan` and gets reports, perhaps sends `stop`, and sends `end`.
"""

import os
import signal
import socket
import subprocess
import sys
import time
import uuid
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from zeroloop.checkpointing.atomic import read_json, write_text
from zeroloop.run.status import RUNNING
from zeroloop.tools.launch.gpus import visible_gpus
from zeroloop.tools.launch.connection import TICK, Link
from zeroloop.tools.launch.processes import is_alive, marked, signal_all, start_ranks
from zeroloop.tools.launch.environment import hide_secrets

UNKILLABLE_SECONDS = 120  # a process can be stuck in the GPU's driver for good


class Node:
    def __init__(self, link: Link, work: dict[str, Any] | None = None) -> None:
        """A node that was started by hand brings its own work, and takes no command or variable from the network."""
        self.link, self.work = link, work or {}
        self.processes: list[subprocess.Popen[bytes]] = []
        self.status_file: Path | None = None
        self.stop = self.signalled = False
        self.output, self.ranks_output = os.pipe()
        self.unfinished_line = b""
        os.set_blocking(self.output, False)

    def serve(self, each_tick: Callable[[dict[str, Any], list[dict[str, Any]]], dict[str, Any]]) -> list[str]:
        """Return how the attempt ended, or nothing if the link was lost. `each_tick` may add to a report."""
        ending: list[str] = []
        try:
            while not ending and not self.link.lost:
                orders = self.link.receive()
                for order in orders:
                    self.obey(order)
                    ending = order.get("end", ending)
                report = self.report()
                self.link.send(**report, **each_tick(report, orders))
                time.sleep(TICK)
        finally:
            if self.status_file:
                self.kill(self.status_file)
                self.link.send(**self.report())
                self.status_file.unlink(missing_ok=True)
            for process in self.processes:
                process.poll()
            os.close(self.output)
            os.close(self.ranks_output)
            self.link.hang_up()
        return ending

    def obey(self, order: dict[str, Any]) -> None:
        if "work" in order:
            self.work = self.work or order["work"]
            os.environ.update(self.work.get("variables", {}))
            self.link.send(facts=self.facts())
        if "plan" in order:
            self.start(order["plan"])
        self.stop = self.stop or order.get("stop", False)

    def facts(self) -> dict[str, Any]:
        # What a killed supervisor left behind would hold the GPUs, the port and the run's folder.
        self.kill(self.folder)
        port = None
        if self.work["node"] == 0:
            with suppress(OSError), socket.create_server(("", self.work["port"])) as probe:
                port = probe.getsockname()[1]
        route = os.environ.get("SSH_CONNECTION", "").split()[::2]  # the addresses of the caller, and of this node
        told = {name: self.work[name] for name in ("node", "nodes", "slots")}
        return told | {"host": socket.gethostname(), "gpus": len(visible_gpus()), "port": port, "route": route}

    @property
    def folder(self) -> Path:
        return Path(self.work["folder"], f"node-{self.work['node']}")

    def start(self, plan: dict[str, Any]) -> None:
        self.status_file = self.folder / f"{uuid.uuid4().hex}.json"
        script = [str(Path(self.work["root"], "train.py")), *self.work["arguments"]]
        if self.work["recipe"] is not None:
            write_text(self.folder / "recipe.yaml", self.work["recipe"], durable=False)
            script.insert(1, str(self.folder / "recipe.yaml"))
        self.processes = start_ranks(script, plan, self.status_file, self.ranks_output)

    def report(self) -> dict[str, Any]:
        if not self.status_file:
            return {}
        # In this order, so that a process that has ended is never seen without its last status and its last words.
        exits = [process.poll() for process in self.processes]
        status = read_json(self.status_file) or {}
        if status:
            status["message"] = hide_secrets(status["message"])
        if self.stop and not self.signalled and status.get("phase") not in (None, "starting", "ended"):
            signal_all({each for each in marked(self.status_file) if each.pid in status["pids"]}, signal.SIGTERM)
            self.signalled = True
        vanished = status.get("state") == RUNNING and not all(map(is_alive, status["pids"]))
        return {"exits": exits, "status": status, "vanished": vanished, "output": self.read_lines(None not in exits)}

    def read_lines(self, all_of_it: bool) -> str:
        """Whole lines only, so that no secret slips through in two halves."""
        text = self.unfinished_line
        with suppress(BlockingIOError):
            while len(text) < len(self.unfinished_line) + 2**22:
                text += os.read(self.output, 2**16)
        cut = len(text) if all_of_it else max(text.rfind(b"\n"), text.rfind(b"\r")) + 1
        self.unfinished_line = text[cut:]
        return hide_secrets(text[:cut].decode(errors="replace")) if cut else ""

    def kill(self, status: Path) -> None:
        deadline = time.monotonic() + UNKILLABLE_SECONDS
        while (left := marked(status)) and time.monotonic() < deadline:
            signal_all(left, signal.SIGKILL)
            self.link.send()
            time.sleep(TICK)


def main() -> None:
    """Serve a supervisor on standard input and output."""
    notice: dict[str, Any] = {}
    node = Node(Link(sys.stdin.fileno(), sys.stdout.fileno(), lambda: None))
    signal.signal(signal.SIGTERM, lambda *_: notice.update(shutting_down=True))
    signal.signal(signal.SIGHUP, lambda *_: None)
    node.serve(lambda *_: notice)


if __name__ == "__main__":
    main()
