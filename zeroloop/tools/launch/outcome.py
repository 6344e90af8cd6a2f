"""Decides from the nodes' reports whether an attempt has ended, and how."""

import signal
from dataclasses import dataclass

from zeroloop.config.exit_states import EXIT_STATUS, FINISHED, OUT_OF_MEMORY, REFUSED, RUNNING, STOPPED
from zeroloop.distributed.lost_rank import LOST_RANK
from zeroloop.tools.launch import timeouts
from zeroloop.tools.launch.protocol import RunStatus

# The supervisor's own states, besides those that a run reports.
CRASHED = "crashed"  # will be restarted
HUNG = "hung"  # will be restarted
FAILED = "failed"  # will not

HANG_STEPS = 10  # no progress for this many steps' time is a hang
SLOW_PHASE_FACTOR = 12  # loading, a save, an evaluation or the first step gets this many times a step's timeout
DOWNLOAD_FACTOR = 72  # the same for ranks that have met, and wait for the slowest node's model and data

# What train.py's exit status means if it exits before writing any status: an exception such as a SyntaxError, or a
# user's mistake.
STARTUP_FAILURES = {1: FAILED, 2: REFUSED}


@dataclass(frozen=True)
class Outcome:
    """How an attempt ended."""

    state: str
    message: str = ""

    @property
    def should_restart(self) -> bool:
        return self.state in (CRASHED, HUNG)

    @property
    def exit_status(self) -> int:
        return EXIT_STATUS.get(self.state, 1)

    def stopped_without_saving(self) -> "Outcome":
        """What a crash or a hang becomes if the user has asked to stop, so that there will be no restart."""
        return Outcome(FAILED, f"{self.message} The run has stopped without saving.")


STOPPED_BEFORE_TRAINING = Outcome(STOPPED, "Stopped before training began, so there was nothing to save.")


@dataclass
class NodeReport:
    """The latest that the leader knows about one node. See AgentMessage for the fields that come from there."""

    name: str
    host: str
    status: RunStatus
    exit_statuses: list[int | None]
    rank_vanished: bool
    shutting_down: bool
    lost_reason: str | None  # None while the node is connected

    @property
    def phase(self) -> str:
        return self.status.get("phase", "starting")

    @property
    def is_done(self) -> bool:
        """Whether no more output will come from it."""
        return bool(self.lost_reason) or None not in self.exit_statuses

    @property
    def nonzero_exit_statuses(self) -> list[int]:
        return [exit_status for exit_status in self.exit_statuses if exit_status]

    @property
    def signals(self) -> list[int]:
        """Those that have killed its processes."""
        return [-exit_status for exit_status in self.nonzero_exit_statuses if exit_status < 0]

    @property
    def error(self) -> str:
        """The first line of what its ranks ended on. Empty if they only noticed that another rank had died."""
        message = self.status.get("message", "")
        return "" if message == LOST_RANK else message.partition("\n")[0].rstrip(".")


def hang_timeout(status: RunStatus) -> float:
    """For how many seconds a run with this status may make no progress."""
    seconds_per_step = status.get("seconds_per_step") or 0
    timeout = max(timeouts.HANG.seconds(), HANG_STEPS * seconds_per_step)
    in_ordinary_step = seconds_per_step and status["phase"] == "training" and status["step"] != status["total_steps"]
    if in_ordinary_step:
        return timeout
    ranks_have_met = bool(status.get("nodes"))
    if ranks_have_met and status["phase"] == "starting":
        return DOWNLOAD_FACTOR * timeout
    return SLOW_PHASE_FACTOR * timeout


def decide_outcome(reports: list[NodeReport], has_started_before: bool) -> Outcome | None:
    """Returns None while the run goes on. `has_started_before` says that train.py is known to load.

    The run's own status is trusted over exit statuses, which launchers do not always pass on.
    """
    statuses = [report.status for report in reports]
    for status in statuses:
        if status.get("state") in (REFUSED, OUT_OF_MEMORY):
            return Outcome(status["state"], status["message"])
    for state in (FINISHED, STOPPED):
        if all(status.get("state") == state for status in statuses):
            return Outcome(state, statuses[0]["message"])
    all_exited_cleanly = all(set(report.exit_statuses) == {0} for report in reports)
    if all_exited_cleanly and not any(statuses):
        return Outcome(FINISHED)  # --help or a preview, which write no status

    crashed = []
    for report in reports:
        if report.lost_reason:
            return Outcome(CRASHED, f"The link to {report.name} was lost ({report.lost_reason}).")
        failures = report.nonzero_exit_statuses
        never_started = not report.status and not has_started_before
        if never_started and failures and failures[0] in STARTUP_FAILURES:
            return Outcome(STARTUP_FAILURES[failures[0]], f"train.py did not start on {report.name}: see above.")
        # A rank writes this pair when it dies of an exception. Its process may then hang instead of exiting.
        raised_exception = report.status.get("state") == RUNNING and report.phase == "ended"
        if failures or report.rank_vanished or raised_exception:
            crashed.append(report)
    if crashed:
        return Outcome(CRASHED, describe_crashes(crashed))
    return None


def describe_crashes(reports: list[NodeReport]) -> str:
    """One rank's failure ends the ranks on every node. This names only the cause, if a report has it."""
    reports = [report for report in reports if report.signals or report.error] or reports
    errors = {report.error for report in reports}
    if len(reports) > 1 and len(errors) == 1 and reports[0].error:
        return f"A rank died: {reports[0].error}."  # the ranks have shared the first error, which says whose it was
    return " ".join(describe_crash(report) for report in reports)


def describe_crash(report: NodeReport) -> str:
    cause = "died"
    if signal.SIGKILL in report.signals:
        cause = f"was ended by signal {signal.SIGKILL:d} (the kernel does that when memory runs out)"
    elif report.signals:
        cause = f"was ended by signal {report.signals[0]}"
    if report.error:
        cause += f": {report.error}"
    return f"A rank on {report.name} {cause}."
