"""What the leader and the followers have in common: the job's lock, its log, its state.json and stop requests.

A supervisor's standard output is the job's log. No failure to write a file ends a supervisor, since its run would too.
"""

import json
import os
import signal
import sys
from abc import ABC, abstractmethod
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import cast

from zeroloop.config import UserError
from zeroloop.config.exit_states import OUT_OF_MEMORY, REFUSED, RUNNING
from zeroloop.distributed.lost_rank import LOST_RANK
from zeroloop.run import folder as run_folders
from zeroloop.run.latest import remember_as_latest
from zeroloop.run.status import PROGRESS_FIELDS
from zeroloop.tools.launch.job import Job, write_job_file
from zeroloop.tools.launch.job_log import ERROR_START, JobLog
from zeroloop.tools.launch.layout import read_layout
from zeroloop.tools.launch.outcome import STOPPED_BEFORE_TRAINING, Outcome
from zeroloop.tools.launch.processes import STOP_SIGNALS
from zeroloop.tools.launch.protocol import JobState, RunStatus

OUTRUN_EXIT_STATUS = 75  # two resumes came at once, and the other's supervisor has the job


class Supervisor(ABC):
    def __init__(self, job: Job) -> None:
        self.job = job
        self.layout = read_layout(job.hostfile, job.num_gpus)
        self.log = JobLog(sys.stdout.fileno())
        self.has_seen_training = False

        # Stop requests that came as a signal or from another node. The others are files in the job's folder.
        self.stop_received = False
        self.stop_now_received = False
        for signum in (*STOP_SIGNALS, signal.SIGINT):
            signal.signal(signum, self.on_stop_signal)

        # After a resume, `status` shows the last known step and loss until the ranks report new ones.
        previous_state = job.read_state()
        self.state = cast(JobState, {key: previous_state.get(key) for key in PROGRESS_FIELDS})
        self.state_is_saved = False
        self.update_state({"state": RUNNING, "message": "", "phase": "starting", "nodes": {}, "restarts": 0})

    @classmethod
    def main(cls) -> None:
        """Supervise the job whose folder is the first argument, and exit with the job's exit status."""
        job_folder = Path(sys.argv[1])
        try:
            lock = run_folders.lock(job_folder)
        except UserError:
            raise SystemExit(OUTRUN_EXIT_STATUS) from None
        with lock:
            job = Job.load(job_folder)
            if job is None:
                raise SystemExit(1)
            supervisor = cls(job)
            try:
                outcome = supervisor.run()
            except UserError as error:
                outcome = Outcome(REFUSED, str(error))
            supervisor.finish(outcome)
        raise SystemExit(outcome.exit_status)

    @abstractmethod
    def run(self) -> Outcome:
        """Keep the run going until it finishes, is stopped, or cannot continue."""

    def on_stop_signal(self, *_: object) -> None:
        self.stop_received = True

    def should_stop(self) -> bool:
        """Whether the run should save at the end of its step, and exit."""
        return self.stop_received or os.path.exists(self.job.stop_file)

    def should_stop_now(self) -> bool:
        """Whether the ranks should be killed without saving."""
        return self.stop_now_received or os.path.exists(self.job.stop_now_file)

    def record_status(self, status: RunStatus) -> None:
        self.job.record_status(status)
        is_training = status.get("step") is not None and status.get("phase") in ("training", "evaluating", "saving")
        if is_training and not self.has_seen_training and self.job.output_dir:
            self.has_seen_training = True
            remember_as_latest(Path(self.job.output_dir), self.job.launch_dir)  # no rank may be on this machine

    def update_state(self, changes: JobState) -> None:
        """Rewrite state.json if anything has changed. Only the final state is worth an fsync."""
        new_state = self.state | changes
        new_state["log_problem"] = self.log.problem
        if new_state == self.state and self.state_is_saved:
            return
        self.state = new_state
        self.state_is_saved = False
        with suppress(OSError):
            write_job_file(self.job.state_file, json.dumps(new_state) + "\n", durable=new_state["state"] != RUNNING)
            self.state_is_saved = True

    def end_attempt_in_log(self, outcome: Outcome, statuses: Iterable[RunStatus] = ()) -> None:
        """The supervisor is about to log the outcome, so leave out the ranks' errors that it repeats."""
        errors = [LOST_RANK]
        if outcome.state in (REFUSED, OUT_OF_MEMORY):
            errors.append(outcome.message)
        elif outcome.exit_status != 0:
            messages = [status["message"] for status in statuses if status.get("message")]
            errors += [message for message in messages if message.rstrip(".") in outcome.message]
        self.log.end_attempt(errors)

    def finish(self, outcome: Outcome) -> None:
        """Write the final state, and then log why the job ended. `follow_log` knows that error by the state."""
        self.end_attempt_in_log(outcome)
        final_state = JobState(
            state=outcome.state,
            message=outcome.message,
            exit_status=outcome.exit_status,
            phase="ended",
            nodes=dict.fromkeys(self.state["nodes"], "ended"),
            seconds_left=None,
        )
        self.update_state(final_state)
        if outcome == STOPPED_BEFORE_TRAINING:
            self.log.add_event(outcome.message)
        elif outcome.exit_status != 0:
            self.log.write(f"{ERROR_START}{outcome.message}\n")
        self.update_state({})  # in case that line did not fit
