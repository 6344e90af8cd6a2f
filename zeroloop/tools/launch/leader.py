"""The supervisor that decides for all nodes: when to start, whether the run has crashed or hung, and when to give up.

It runs on the machine where the user gave `start`. Without a hostfile, that is the node with NODE_RANK 0.
"""

import signal
import time
from typing import cast

from zeroloop.config import UserError
from zeroloop.config.exit_states import FINISHED, REFUSED, STOPPED
from zeroloop.run.status import PROGRESS_FIELDS
from zeroloop.tools.launch import timeouts
from zeroloop.tools.launch.arguments import starts_over
from zeroloop.tools.launch.cluster import Cluster
from zeroloop.tools.launch.connection import HEARTBEAT_SECONDS
from zeroloop.tools.launch.outcome import (
    CRASHED,
    FAILED,
    HUNG,
    STOPPED_BEFORE_TRAINING,
    NodeReport,
    Outcome,
    decide_outcome,
    hang_timeout,
)
from zeroloop.tools.launch.processes import find_job_processes, signal_all
from zeroloop.tools.launch.protocol import JobState
from zeroloop.tools.launch.rendezvous import plan_launch
from zeroloop.tools.launch.supervisor import Supervisor

MAX_ATTEMPTS_WITHOUT_PROGRESS = 5
EXIT_GRACE_SECONDS = 3  # for the other ranks to print their errors; they may be stuck in a collective and never exit
COPIED_STATUS_KEYS = (*PROGRESS_FIELDS, "phase", "output_dir")  # from node 0's status to state.json


class Leader(Supervisor):
    def run(self) -> Outcome:
        self.cluster = Cluster(self.job, self.layout)
        self.starts_over = starts_over(self.job.arguments)  # read now, since the recipe may be edited
        restarts = 0
        furthest_step = 0
        attempts_without_progress = 0
        hangs_without_progress = 0
        while True:
            self.update_state({"restarts": restarts, "phase": "starting"})
            furthest_step = max(furthest_step, self.state["step"] or 0)
            previous_checkpoint = self.state["last_checkpoint"]

            outcome = self.run_attempt(
                backoff_seconds=restart_backoff(attempts_without_progress) if restarts else 0,
                is_first=not self.job.resumed and restarts == 0,
                # Each hang doubles the timeout, so that a phase that is only slow gets through in the end.
                hang_timeout_factor=2**hangs_without_progress,
            )

            reached_new_step = (self.state["step"] or 0) > furthest_step
            if reached_new_step or self.state["last_checkpoint"] != previous_checkpoint:
                attempts_without_progress = 0
                hangs_without_progress = 0
            else:
                attempts_without_progress += 1
                if outcome.state == HUNG:
                    hangs_without_progress += 1

            if outcome.should_restart and self.should_stop():
                outcome = outcome.stopped_without_saving()
            elif outcome.should_restart and self.starts_over and not self.job.output_dir:
                outcome = Outcome(
                    FAILED,
                    f"{outcome.message} That was before --start_over is known to have moved the old run aside, and a "
                    "restart would continue that run. Give the same command again.",
                )
            elif outcome.should_restart and attempts_without_progress >= MAX_ATTEMPTS_WITHOUT_PROGRESS:
                outcome = Outcome(
                    FAILED,
                    f"{outcome.message} {attempts_without_progress} starts in a row got no further. "
                    "Fix the cause, which the log shows, and then: bash launch.sh resume",
                )
            self.end_attempt(outcome)
            if not outcome.should_restart:
                return outcome

            self.log.add_event(f"{outcome.message} Restarting from the last checkpoint.")
            self.update_state({"message": f"Last restart: {outcome.message}"})
            restarts += 1

    def run_attempt(self, backoff_seconds: float, is_first: bool, hang_timeout_factor: int) -> Outcome:
        try:
            if not self.wait_for_nodes(backoff_seconds, is_first):
                return STOPPED_BEFORE_TRAINING
            self.start_ranks(is_first)
            return self.monitor(hang_timeout_factor)
        except UserError as error:
            return Outcome(REFUSED, str(error))

    def heartbeat(self) -> None:
        """Sleep for one interval, read every agent's messages, and send each the job's state."""
        time.sleep(HEARTBEAT_SECONDS)
        agents = self.cluster.all_agents()
        for agent in self.cluster.pending_agents:
            agent.connection.receive()  # only to see whether it is alive: it is no part of the job yet
        for agent in self.cluster.agents.values():
            for message in agent.connection.receive():
                self.log.add_output(message.pop("output", ""), agent.log_prefix)
                agent.latest |= message
            if agent.latest.get("stop"):
                self.stop_received = True
            if agent.latest.get("stop_now"):
                self.stop_now_received = True

        stop = self.should_stop() or any("shutting_down" in agent.latest for agent in agents)
        for agent in agents:
            agent.connection.send({"state": self.state, "stop": stop})

    def wait_for_nodes(self, backoff_seconds: float, is_first: bool) -> bool:
        """Wait until every node is ready and the backoff is over. Returns False if the user stops the job first."""
        start_time = time.monotonic()
        last_logged = ""
        while True:
            missing = self.cluster.connect(is_first)
            seconds_waited = time.monotonic() - start_time
            if not missing and seconds_waited >= backoff_seconds:
                return True
            if self.should_stop():
                return False
            if missing and is_first:  # later, as after a power cut, a node may take any time to come back
                self.cluster.raise_if_unreachable(missing, seconds_waited)

            waiting_for = self.cluster.describe_missing(missing)
            if waiting_for and waiting_for != last_logged:
                self.log.add_event(f"Waiting for {waiting_for}.")
                last_logged = waiting_for
            node_states = {}
            for node_rank, name in enumerate(self.cluster.names):
                node_states[name] = "not reached" if node_rank in missing else "ready"
            self.update_state({"nodes": node_states})
            self.heartbeat()

    def start_ranks(self, is_first: bool) -> None:
        """Check the nodes' facts, and send each agent its plan."""
        names = self.cluster.names
        agents = [self.cluster.agents[node_rank] for node_rank in range(len(names))]
        facts = [agent.latest["facts"] for agent in agents]

        has_gpus = any(node["gpus"] for node in facts)
        if self.job.had_gpus and not has_gpus:
            raise UserError("This run had GPUs, and nvidia-smi shows none now. Fix that, or `start` it on the CPU.")
        self.job.had_gpus = has_gpus

        is_remote = [agent.is_remote for agent in agents]
        plans = plan_launch(self.layout, names, facts, is_remote, first_attempt=is_first)
        for agent, plan in zip(agents, plans, strict=True):
            agent.connection.send({"plan": plan})
        if len(names) > 1:
            counts = [f"{num_ranks} on {name}" for num_ranks, name in zip(plans[0]["slots"], names, strict=True)]
            self.log.add_event(f"Ranks: {', '.join(counts)}.")

    def monitor(self, hang_timeout_factor: int) -> Outcome:
        """Watch the ranks until the attempt has ended."""
        # A node's clock may be wrong after a power cut. So its progress_time is only compared with its own last
        # value, and durations are measured on this machine.
        last_progress_times: list[float | None] = []
        last_progress_at = time.monotonic()
        last_running_at = time.monotonic()
        while not self.should_stop_now():
            self.cluster.drop_other_clients()
            self.heartbeat()
            now = time.monotonic()
            reports = self.cluster.reports()
            self.record_progress(reports)

            progress_times = [report.status.get("progress_time") for report in reports]
            if progress_times != last_progress_times:
                last_progress_times = progress_times
                last_progress_at = now
            timeout = hang_timeout_factor * max(hang_timeout(report.status) for report in reports)
            if self.should_stop() and any(report.phase == "starting" for report in reports):
                return STOPPED_BEFORE_TRAINING

            outcome = decide_outcome(reports, has_started_before=bool(self.job.output_dir))
            if outcome is None:
                last_running_at = now
                if now > last_progress_at + timeout:
                    return Outcome(HUNG, f"The run has hung: no progress in {timeout:.0f} s of {self.state['phase']}.")
                continue

            # The attempt is over. Give the processes time to exit by themselves, and a finished run all that it needs.
            grace_seconds = timeout if outcome.state == FINISHED else EXIT_GRACE_SECONDS
            if all(report.is_done for report in reports) or now > last_running_at + grace_seconds:
                shutting_down = [report.name for report in reports if report.shutting_down]
                if shutting_down and outcome.state == STOPPED and not self.should_stop():
                    # The user did not ask for this stop, so the run restarts when the node is back.
                    return Outcome(CRASHED, f"{shutting_down[0]} is shutting down, so the run has saved.")
                return outcome
        return Outcome(FAILED, "Ended at once, without saving. To continue: bash launch.sh resume")

    def record_progress(self, reports: list[NodeReport]) -> None:
        """Copy node 0's step, loss and speed, and each node's phase, to state.json."""
        status = reports[0].status
        self.record_status(status)
        progress = {key: value for key, value in status.items() if key in COPIED_STATUS_KEYS and value is not None}
        changes = cast(JobState, progress)
        changes["nodes"] = {}
        for report in reports:
            phase = "lost" if report.lost_reason else report.phase
            changes["nodes"][report.name] = f"{phase} (on {report.host})"
        self.update_state(changes)

    def end_attempt(self, outcome: Outcome) -> None:
        """Have every agent kill its ranks. An agent that cannot hear this does so when its connection times out."""
        for agent in self.cluster.all_agents():
            agent.connection.send({"end": [outcome.state, outcome.message]})
        # An agent closes its connection once its last process is gone.
        while any(agent.is_ready for agent in self.cluster.all_agents()):
            self.heartbeat()
        self.end_attempt_in_log(outcome, [agent.latest.get("status", {}) for agent in self.cluster.all_agents()])
        self.cluster.disconnect()
        signal_all(find_job_processes(self.job.folder), signal.SIGKILL)  # in case this machine's agent was killed


def restart_backoff(attempts_without_progress: int) -> float:
    """The seconds to wait before a restart. They double from the second attempt in a row that made no progress."""
    return timeouts.RETRY.seconds() * 2 ** max(0, attempts_without_progress - 1)


if __name__ == "__main__":
    Leader.main()
