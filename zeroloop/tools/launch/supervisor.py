"""What the leader and the followers have in common: the job's lock, its log, its state.json and stop requests.

A supervisor's standard output is the job's log.
"""

import json
import os
import signal
import sys
import time
from abc import ABC, abstractmethod
from contextlib import suppress
from pathlib import Path
from typing import cast

from zeroloop.checkpointing.atomic import write_text
from zeroloop.config import UserError
from zeroloop.config.exit_states import REFUSED, RUNNING
from zeroloop.run import folder as run_folders
from zeroloop.run.status import PROGRESS_FIELDS
from zeroloop.tools.launch.job import Job
from zeroloop.tools.launch.layout import read_layout
from zeroloop.tools.launch.outcome import STOPPED_BEFORE_TRAINING, Outcome
from zeroloop.tools.launch.protocol import JobState


class Supervisor(ABC):
    def __init__(self, job: Job) -> None:
        self.job = job
        self.layout = read_layout(job.hostfile, job.num_gpus)
        self.logged_errors: set[str] = set()

        # Stop requests that came as a signal or from another node. The others are files in the job's folder.
        self.stop_received = False
        self.stop_now_received = False
        signal.signal(signal.SIGTERM, self.on_stop_signal)
        signal.signal(signal.SIGINT, self.on_stop_signal)

        # After a resume, `status` shows the last known step and loss until the ranks report new ones.
        previous_state = job.read_state()
        self.state = cast(JobState, {key: previous_state.get(key) for key in PROGRESS_FIELDS})
        self.update_state({"state": RUNNING, "message": "", "phase": "starting", "nodes": {}, "restarts": 0})

    @classmethod
    def main(cls) -> None:
        """Supervise the job whose folder is the first argument."""
        job_folder = Path(sys.argv[1])
        # `lock` raises a UserError if two resumes came at once and the other was first. This one then just exits.
        with suppress(UserError), run_folders.lock(job_folder):
            job = Job.load(job_folder)
            if job is None:
                return
            supervisor = cls(job)
            try:
                outcome = supervisor.run()
            except UserError as error:
                outcome = Outcome(REFUSED, str(error))
            supervisor.finish(outcome)

    @abstractmethod
    def run(self) -> Outcome:
        """Keep the run going until it finishes, is stopped, or cannot continue."""

    def on_stop_signal(self, *_: object) -> None:
        self.stop_received = True

    def should_stop(self) -> bool:
        """Whether the run should save at the end of its step, and exit."""
        return self.stop_received or self.job.stop_file.exists()

    def should_stop_now(self) -> bool:
        """Whether the ranks should be killed without saving."""
        return self.stop_now_received or self.job.stop_now_file.exists()

    def log(self, text: str, prefix: str = "") -> None:
        """Append lines to the log. Every node reports a user's mistake, so an error line is logged once, unprefixed."""
        for line in text.splitlines(keepends=True):
            if line in self.logged_errors:
                continue
            if line.startswith("error: "):
                self.logged_errors.add(line)
            else:
                line = prefix + line
            with suppress(OSError):  # a full disk must not kill the supervisor
                os.write(sys.stdout.fileno(), line.encode(errors="replace"))

    def log_event(self, text: str) -> None:
        """Log a message of the supervisor's own, with a timestamp."""
        self.log(f"{text}\n", prefix=time.strftime("[%F %T] "))

    def update_state(self, changes: JobState) -> None:
        """Rewrite state.json if anything has changed. Only the final state is worth an fsync."""
        new_state = self.state | changes
        if new_state == self.state:
            return
        self.state = new_state
        with suppress(OSError):
            write_text(self.job.state_file, json.dumps(new_state) + "\n", durable=new_state["state"] != RUNNING)

    def finish(self, outcome: Outcome) -> None:
        """Log why the job ended, unless a rank already has, and write the final state."""
        if outcome == STOPPED_BEFORE_TRAINING:
            self.log_event(outcome.message)
        elif outcome.exit_status != 0:
            error = f"error: {outcome.message}\n"
            first_line = error.partition("\n")[0] + "\n"
            if first_line not in self.logged_errors:
                self.log(error)
        final_state = JobState(
            state=outcome.state,
            message=outcome.message,
            exit_status=outcome.exit_status,
            phase="ended",
            nodes=dict.fromkeys(self.state["nodes"], "ended"),
            seconds_left=None,
        )
        self.update_state(final_state)
