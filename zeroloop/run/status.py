"""status.json, in which a run reports to its supervisor, and how to stop a run. Nothing here imports torch.

The file is in the run's folder. It is replaced atomically, at most once a second and once more at the end. Each node
writes its own, and of nodes that share the folder, only the first does. A start that is refused does not overwrite the
status of a run that is alive in the folder. If the environment variable ZEROLOOP_STATUS names a file, each node's
local rank 0 also writes the same JSON there, from the very start and including refusals.

    state           running, stopped, finished, refused (exit status 2) or out of memory (exit status 3).
                    A crash leaves it at running, so "running" with no process alive means "start it again".
    message         why the run ended, or the exception that it crashed on
    phase           starting, loading, training, evaluating, saving or ended
    progress_time   the Unix time of the last step or change of phase, which stands still if the run hangs
    output_dir      an absolute path; null until the settings are read
    step, total_steps, loss, tokens_per_second, seconds_per_step, seconds_left, last_checkpoint (a folder's name)
                    null until they are known
    host, pids      this node's name, and the process IDs of its ranks
    nodes           the host and pids of every node

To stop a run, send SIGTERM or SIGINT to any rank, or create a file named `stop` in the run's folder on any node. All
ranks then save a checkpoint after the current step, and exit with status 0. Before the first step there is nothing to
save, so a signal ends them at once. A run deletes the `stop` file when it locks the folder and when it ends. So to stop
a run that is still in the starting phase, signal it, or create the file again.

`folder.is_locked` tells whether a run is alive, and `folder.latest` which run was started last.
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
from zeroloop.config.redaction import redact

StatusFields = dict[str, Any]  # the content of status.json

STATUS = "status.json"
STOP = "stop"
# The fields that report the training's progress.
PROGRESS_FIELDS = (
    "step",
    "total_steps",
    "loss",
    "tokens_per_second",
    "seconds_per_step",
    "seconds_left",
    "last_checkpoint",
)
WRITE_INTERVAL_SECONDS = 1


class Status:
    """The training loop only updates a dict. A background thread writes it, so a slow disk never delays a step."""

    def __init__(self, first_on_node: bool, output_dir: str | None = None) -> None:
        # The files to write. The run adds its own status.json once it has locked its folder.
        self.paths: list[Path] = []
        supervisor_file = os.environ.get("ZEROLOOP_STATUS")
        if supervisor_file and first_on_node:
            self.paths.append(Path(supervisor_file).absolute())

        self.fields: StatusFields = {
            "state": RUNNING,
            "message": "",
            "phase": "starting",
            "progress_time": time.time(),
            "output_dir": output_dir,
            **dict.fromkeys(PROGRESS_FIELDS),
            "host": socket.gethostname(),
            "pids": [os.getpid()],
            "nodes": [],
        }
        self.last_written: dict[Path, StatusFields] = {}
        self.write_lock = threading.Lock()
        self.ended = threading.Event()

        self.write()
        threading.Thread(target=self.write_periodically, daemon=True).start()

    def update(self, **fields: object) -> None:
        """Set these fields, and record that the run has made progress."""
        # This builds a new dict, so the writer thread never sees a half-done update, and can tell a change by identity.
        self.fields = self.fields | fields | {"progress_time": time.time()}

    def end(self, state: str, message: str) -> None:
        """Stop the writer thread, and flush the final status to the disk."""
        self.ended.set()
        self.update(state=state, message=redact(message), phase="ended")
        self.write(durable=True)

    def write_periodically(self) -> None:
        while not self.ended.wait(WRITE_INTERVAL_SECONDS):
            self.write()

    def write(self, durable: bool = False) -> None:
        """Write each file that is out of date. With `durable`, also fsync it."""
        with self.write_lock:
            fields = self.fields
            for path in self.paths:
                if self.last_written.get(path) is fields:
                    continue
                with suppress(OSError):  # a full disk is reported by the log or the checkpoint that runs into it
                    write_text(path, json.dumps(fields, indent=1) + "\n", durable)
                    self.last_written[path] = fields
