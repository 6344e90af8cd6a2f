"""From what the nodes report to how an attempt has ended."""

import signal
from typing import Any, NamedTuple

from zeroloop.run.status import EXIT_STATUS, FINISHED, OUT_OF_MEMORY, REFUSED, RUNNING, STOPPED
from zeroloop.tools.launch import environment as variables

CRASHED, HUNG, FAILED = "crashed", "hung", "failed"  # the first two are tried again
STEPS_IN_A_HANG = 10
SLOW_PHASE = 12  # a download, a save, an evaluation or a first step may take this many times the limit of a step


class Ending(NamedTuple):
    state: str
    message: str = ""

    @property
    def is_final(self) -> bool:
        return self.state not in (CRASHED, HUNG)

    @property
    def exit_status(self) -> int:
        return EXIT_STATUS.get(self.state, 1)

    def without_saving(self) -> "Ending":
        return Ending(FAILED, f"{self.message} The run has stopped without saving.")


NOTHING_TO_SAVE = Ending(STOPPED, "Stopped before training began, so there was nothing to save.")


def hang_limit(status: dict[str, Any]) -> float:
    """How long a run may stand still in this status."""
    step = status.get("seconds_per_step") or 0
    limit = max(variables.seconds(variables.HANG), STEPS_IN_A_HANG * step)
    stepping = step and status["phase"] == "training" and status["step"] != status["total_steps"]
    return limit if stepping else SLOW_PHASE * limit


def judge(reports: dict[str, dict[str, Any]], has_worked: bool) -> Ending | None:
    """None while the run goes on. The status counts for more than exit statuses, which launchers lose."""
    statuses = [report["status"] for report in reports.values()]
    for status in statuses:
        if status.get("state") in (REFUSED, OUT_OF_MEMORY):
            return Ending(status["state"], status["message"])
    for state in (FINISHED, STOPPED):
        if all(status.get("state") == state for status in statuses):
            return Ending(state, statuses[0]["message"])
    if all(set(report["exits"]) == {0} for report in reports.values()) and not any(statuses):
        return Ending(FINISHED)  # --help or a preview, which are no run

    causes = []
    for name, report in reports.items():
        status, exits = report["status"], [each for each in report["exits"] if each]
        if report["lost"]:
            return Ending(CRASHED, f"The link to {name} was lost ({report['lost']}).")
        if exits and not status and not has_worked and exits[0] in (1, 2):  # such as a SyntaxError
            return Ending(FAILED if exits[0] == 1 else REFUSED, f"train.py did not start on {name}: see above.")
        stuck_in_dying = (status.get("state"), status.get("phase")) == (RUNNING, "ended")
        if exits or report.get("vanished") or stuck_in_dying:
            killed = next((-each for each in exits if each < 0), None)
            cause = f"was ended by signal {killed}" if killed else "died"
            cause += " (the kernel does that when memory runs out)" if killed == signal.SIGKILL else ""
            said = f": {status['message'].splitlines()[0].rstrip('.')}" if status.get("message") else ""
            causes.append(f"A rank on {name} {cause}{said}.")
    return Ending(CRASHED, " ".join(causes)) if causes else None
