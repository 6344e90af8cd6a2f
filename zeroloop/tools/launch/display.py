"""What the user sees of a run: its status, and its log as it grows."""

import codecs
import sys
import time
from collections.abc import Callable
from datetime import timedelta
from pathlib import Path
from typing import Any

from tqdm import tqdm

from zeroloop.checkpointing.atomic import read_json
from zeroloop.run import folder as runs
from zeroloop.run.status import RUNNING, STATUS
from zeroloop.tools.launch.job import STATE, Job
from zeroloop.tools.launch.connection import TICK


def state_of(job: Job | None, place: Path | None) -> dict[str, Any]:
    """The supervisor's account, unless the run has since gone on without one."""
    state = job.state if job else {}
    alive = bool(job and job.running)
    if place and not alive and (status := read_json(place / STATUS)):
        supervised_until = (job.folder / STATE).stat().st_mtime if job and state else 0
        alive = runs.is_locked(place)
        if alive or (place / STATUS).stat().st_mtime > supervised_until + 2:
            state = status | {
                "nodes": {each["host"]: status["phase"] if alive else "ended" for each in status["nodes"]}
            }
    if not alive and state.get("state", RUNNING) == RUNNING:
        cure = "Nothing of it is running. To go on: bash launch.sh resume"
        state |= {"state": "interrupted", "message": cure, "seconds_left": None, "nodes": {}}
    return state


def describe(state: dict[str, Any], place: Path | None) -> str:
    def figure(name: str, form: str) -> str | None:
        return None if state.get(name) is None else form.format(state[name], **state)

    speed = figure("tokens_per_second", "{:,.0f} tokens/s"), figure("seconds_per_step", "{:.3g} s a step")
    left = state.get("seconds_left")
    lines = [
        ("run", place or state.get("output_dir")),
        ("state", figure("state", "{} ({phase})" if state.get("state") == RUNNING else "{}") or "starting"),
        ("step", figure("step", "{} of {total_steps}")),
        ("loss", figure("loss", "{:.4f}")),
        ("speed", ", ".join(filter(None, speed))),
        ("time left", None if left is None else str(timedelta(seconds=round(left)))),
        ("last checkpoint", state.get("last_checkpoint") or "none"),
        ("restarts", state.get("restarts")),
        *state.get("nodes", {}).items(),
        ("note", state.get("message")),
    ]
    return "\n".join(f"{name:<15}  {value}" for name, value in lines if value)


def follow(log: Path, start: int, running: Callable[[], bool], job: Job | None) -> None:
    """Print a log from a byte on, for as long as its run lasts. A terminal gets a progress bar beneath it."""
    decoder, bar = codecs.getincrementaldecoder("utf-8")("replace"), None
    with log.open("rb") as file:
        file.seek(max(0, start - 1))
        if start > 0:
            file.readline()  # to the start of a line
        while True:
            alive = running()  # asked first, so that the last lines are not missed
            state = job.state if job and alive and sys.stderr.isatty() else {}
            if state.get("step") and state["step"] < state["total_steps"]:
                form = "{l_bar}{bar}| {n}/{total}{postfix}"
                bar = bar or tqdm(total=state["total_steps"], bar_format=form, leave=False, dynamic_ncols=True)
                bar.n = state["step"]
                bar.set_postfix_str(f"{timedelta(seconds=round(state.get('seconds_left') or 0))} left")
            elif bar:
                bar = bar.close()
            for line in decoder.decode(file.read()).splitlines(keepends=True):
                stream = sys.stderr if line.startswith("error: ") else sys.stdout
                tqdm.write(line, file=stream, end="")
                stream.flush()
            if not alive:
                return
            time.sleep(TICK)
