"""What `launch.sh status` prints."""

import shlex
from datetime import timedelta
from pathlib import Path
from typing import cast

from zeroloop.checkpointing.atomic import read_json
from zeroloop.config.exit_states import FINISHED, RUNNING
from zeroloop.config.terminal import printable
from zeroloop.run import folder as run_folders
from zeroloop.run.final import FINAL, final_fault
from zeroloop.run.status import STATUS
from zeroloop.tools.launch.job_lookup import FoundRun
from zeroloop.tools.launch.protocol import JobState

MTIME_SLACK_SECONDS = 2  # a status.json that is no later than state.json by more than this is from the same attempt


def current_state(run: FoundRun) -> JobState:
    """The supervisor's state.json, or the run's own status.json if the run has since continued without a supervisor."""
    state: JobState = {}
    is_alive = False
    if run.job:
        state = run.job.read_state()
        is_alive = run.job.is_running()

    if run.folder and not is_alive:
        status_file = run.folder / STATUS
        status = read_json(status_file)
        if status:
            supervised_until = run.job.state_file.stat().st_mtime if run.job and state else 0
            is_alive = run_folders.is_locked(run.folder)
            if is_alive or status_file.stat().st_mtime > supervised_until + MTIME_SLACK_SECONDS:
                phase = status["phase"] if is_alive else "ended"
                node_phases = {node["host"]: phase for node in status["nodes"]}
                state = cast(JobState, status | {"nodes": node_phases})

    if not is_alive and state.get("state", RUNNING) == RUNNING:
        # Nothing wrote a final state, as after a power cut.
        state["state"] = "interrupted"
        state["message"] = "None of its processes is running. To continue: bash launch.sh resume"
        state["seconds_left"] = None
        state["nodes"] = {}
    if state.get("state") == FINISHED and run.folder and has_lost_its_result(run.folder):
        fault = final_fault(run.folder, quick=True)
        state["state"] = "unfinished"
        state["message"] = f"{run.folder / FINAL} is not whole: {fault}. To make it again: bash launch.sh resume"
    return state


def has_lost_its_result(run_folder: Path) -> bool:
    is_on_this_machine = (run_folder / run_folders.RECORD).exists()
    return is_on_this_machine and not run_folders.is_finished(run_folder, quick=True)


def format_status(state: JobState, run_folder: Path | None) -> str:
    """A table of two columns. What is not known is left out."""
    rows: list[tuple[str, object]] = [("run", run_folder or state.get("output_dir"))]
    if state.get("state") == RUNNING:
        rows.append(("state", f"{RUNNING} ({state['phase']})"))
    else:
        rows.append(("state", state.get("state") or "starting"))
    if state.get("step") is not None:
        rows.append(("step", f"{state['step']} of {state['total_steps']}"))
    if state.get("loss") is not None:
        rows.append(("loss", f"{state['loss']:.4f}"))
    rows.append(("speed", format_speed(state)))
    seconds_left = state.get("seconds_left")
    if seconds_left is not None:
        rows.append(("time left", format_duration(seconds_left)))
    rows.append(("last checkpoint", state.get("last_checkpoint") or "none"))
    rows.append(("restarts", state.get("restarts")))
    rows += state.get("nodes", {}).items()
    rows.append(("note", state.get("message")))
    if state.get("log_problem"):
        rows.append(("log", f"incomplete: {state['log_problem']}"))
    return printable("\n".join(f"{label:<15}  {value}" for label, value in rows if value))


def describe_later_start(run: FoundRun) -> str:
    """A line about a start that never became the latest run. Empty if there is none, or if it only previewed."""
    if run.later_start is None:
        return ""
    state = run.later_start.read_state()
    if state.get("state") == FINISHED:
        return ""
    command = shlex.join(["start", *run.later_start.arguments])
    if "exit_status" not in state:
        return f"A later `{command}` was interrupted before it trained. To try it again, give that command."
    return f"A later `{command}` ended before it trained ({state['state']}): {state['message']}"


def format_speed(state: JobState) -> str:
    parts = []
    if state.get("tokens_per_second") is not None:
        parts.append(f"{state['tokens_per_second']:,.0f} tokens/s")
    if state.get("seconds_per_step") is not None:
        parts.append(f"{state['seconds_per_step']:.3g} s a step")
    return ", ".join(parts)


def format_duration(seconds: float) -> str:
    return str(timedelta(seconds=round(seconds)))
