"""What a run tells its supervisor, and how it is asked to stop. Nothing here imports torch.

`status.json` in the run folder is replaced atomically, at most once a second and once more at the end. Each node
writes its own; of nodes that share the folder, the first does. A start that is refused leaves the status of a run
that lives in the folder as it was. If the variable ZEROLOOP_STATUS names a file, each node's first rank writes the
same JSON there from the very start, refusals included.

    state             running, stopped, finished, refused (exit status 2) or out of memory (exit status 3).
                      A crash leaves it at running, so "running" with no process alive means "start it again".
    message           why it ended, or the exception that it crashed on
    phase             starting, loading, training, evaluating, saving or ended
    progress_time     Unix time of the last step or change of phase. It stands still in a hang.
    output_dir        absolute; null until the settings are read
    step, total_steps, loss, tokens_per_second, seconds_per_step, seconds_left, last_checkpoint (a folder's name)
                      null until known
    host, pids        this node's name, and its ranks' processes
    nodes             the same for every node

To stop a run, send SIGTERM or SIGINT to any rank, or make a file named `stop` in the run folder on any node. All
ranks then save at the next step boundary and exit with status 0. Before the first step a signal ends them at once,
as there is nothing to save. A run removes the file when it takes the folder and when it ends, so a supervisor that
wants to stop a run in the starting phase must signal it, or make the file again. `folder.is_locked` tells whether a
run is alive, and `folder.latest` which was started last.
"""

import json
import os
import socket
import threading
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

from zeroloop.checkpointing.atomic import write_text
from zeroloop.config.exit_states import RUNNING

STATUS, STOP = "status.json", "stop"
FIGURES = ("step", "total_steps", "loss", "tokens_per_second", "seconds_per_step", "seconds_left", "last_checkpoint")


class Status:
    """The loop only updates a dict. A thread writes it, so a slow disk never holds up a step."""

    def __init__(self, first_on_node: bool, output_dir: str | None = None) -> None:
        named = os.environ.get("ZEROLOOP_STATUS")
        self.paths = [Path(named).absolute()] if named and first_on_node else []
        self.fields: dict[str, Any] = {
            "state": RUNNING,
            "message": "",
            "phase": "starting",
            "progress_time": time.time(),
            "output_dir": output_dir,
            **dict.fromkeys(FIGURES),
            "host": socket.gethostname(),
            "pids": [os.getpid()],
            "nodes": [],
        }
        self.written: dict[Path, dict[str, Any]] = {}
        self.writing, self.ended = threading.Lock(), threading.Event()
        self.write()
        threading.Thread(target=self.keep_writing, daemon=True).start()

    def update(self, **fields: Any) -> None:
        self.fields = self.fields | fields | {"progress_time": time.time()}

    def end(self, state: str, message: str) -> None:
        self.ended.set()
        self.update(state=state, message=message, phase="ended")
        self.write(durable=True)

    def keep_writing(self) -> None:
        while not self.ended.wait(1):
            self.write()

    def write(self, durable: bool = False) -> None:
        with self.writing:
            fields = self.fields
            for path in self.paths:
                if self.written.get(path) is not fields:
                    with suppress(OSError):  # a full disk is reported by the log or the save that meets it
                        write_text(path, json.dumps(fields, indent=1) + "\n", durable)
                        self.written[path] = fields
