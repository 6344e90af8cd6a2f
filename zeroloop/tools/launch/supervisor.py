"""What the first node's supervisor and the others' have in common. What they print is the job's log."""

import json
import os
import signal
import sys
import time
from abc import ABC, abstractmethod
from contextlib import suppress
from pathlib import Path
from typing import Any

from zeroloop.checkpointing.atomic import write_text
from zeroloop.config import UserError
from zeroloop.run import folder as runs
from zeroloop.run.status import FIGURES, REFUSED, RUNNING
from zeroloop.tools.launch.job import STATE, STOP, STOP_NOW, Job
from zeroloop.tools.launch.layout import read_layout
from zeroloop.tools.launch.outcome import NOTHING_TO_SAVE, Ending


class Supervisor(ABC):
    def __init__(self, job: Job) -> None:
        self.job, self.layout = job, read_layout(job.hostfile, job.num_gpus)
        self.state: dict[str, Any] = {name: job.state.get(name) for name in FIGURES}
        self.errors: set[str] = set()
        self.asked_to_stop = self.asked_to_stop_now = False
        for number in (signal.SIGTERM, signal.SIGINT):
            signal.signal(number, lambda *_: setattr(self, "asked_to_stop", True))
        self.publish(state=RUNNING, message="", phase="starting", nodes={}, restarts=0)

    @classmethod
    def main(cls) -> None:
        # A lock that is taken means that two resumes came at once, and the other was first.
        with suppress(UserError), runs.lock(Path(sys.argv[1])):
            if job := Job.load(Path(sys.argv[1])):
                supervisor = cls(job)
                try:
                    supervisor.conclude(supervisor.run())
                except UserError as error:
                    supervisor.conclude(Ending(REFUSED, str(error)))

    @abstractmethod
    def run(self) -> Ending:
        """Keep the run going until it finishes, is stopped, or cannot go on."""

    @property
    def stopping(self) -> bool:
        return self.asked_to_stop or (self.job.folder / STOP).exists()

    @property
    def stopping_now(self) -> bool:
        return self.asked_to_stop_now or (self.job.folder / STOP_NOW).exists()

    def log(self, text: str, prefix: str = "") -> None:
        for line in text.splitlines(keepends=True):
            if line in self.errors:  # every node tells of a mistake
                continue
            if line.startswith("error: "):
                self.errors.add(line)
            with suppress(OSError):  # a full disk must not end the supervisor
                os.write(1, (line if line in self.errors else prefix + line).encode(errors="replace"))

    def say(self, text: str) -> None:
        self.log(f"{text}\n", time.strftime("[%F %T] "))

    def publish(self, **changes: Any) -> None:
        if (state := self.state | changes) != self.state:
            self.state = state
            with suppress(OSError):
                write_text(self.job.folder / STATE, json.dumps(state) + "\n", durable=state["state"] != RUNNING)

    def conclude(self, ending: Ending) -> None:
        if ending == NOTHING_TO_SAVE:
            self.say(ending.message)
        elif ending.exit_status and f"error: {ending.message}".split("\n")[0] + "\n" not in self.errors:
            self.log(f"error: {ending.message}\n")
        nodes = dict.fromkeys(self.state["nodes"], "ended")
        self.publish(**ending._asdict(), exit_status=ending.exit_status, phase="ended", nodes=nodes, seconds_left=None)
