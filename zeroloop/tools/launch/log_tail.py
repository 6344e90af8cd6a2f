"""Prints a log as it grows, like `tail -f`. On a terminal, a progress bar stays beneath it."""

import os
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from tqdm import tqdm

from zeroloop.tools.launch.display import format_duration
from zeroloop.tools.launch.job import Job
from zeroloop.tools.launch.job_log import ERROR_START
from zeroloop.tools.launch.protocol import JobState

POLL_SECONDS = 0.1
BAR_FORMAT = "{l_bar}{bar}| {n}/{total}{postfix}"


def follow_log(log_file: Path, offset: int, is_running: Callable[[], bool], job: Job | None) -> None:
    """Print from the first whole line at or after byte `offset`, until the run ends. `job` feeds the progress bar."""
    bar = None
    with log_file.open("rb") as file:
        if offset > 0:
            file.seek(offset - 1)
            file.readline()
        while True:
            was_running = is_running()  # checked before reading, so that the last lines are not missed
            state: JobState = {}
            if job and was_running and sys.stderr.isatty():
                state = job.read_state()
            bar = update_progress_bar(bar, state)

            if text := file.read():
                show(text, job)
            if not was_running:
                return
            time.sleep(POLL_SECONDS)


def show(text: bytes, job: Job | None) -> None:
    """Print the bytes as they are. Only the error that ended the job, with which its log ends, goes to stderr."""
    error = b""
    if job and ERROR_START.encode() in text:
        state = job.read_state()
        if state.get("exit_status"):
            error = f"{ERROR_START}{state['message']}\n".encode(errors="surrogateescape")
    if not text.endswith(error):
        error = b""
    with tqdm.external_write_mode():
        write_or_drop(sys.stdout.fileno(), text.removesuffix(error))
        write_or_drop(sys.stderr.fileno(), error)


def write_or_drop(fd: int, text: bytes) -> None:
    """The output may go to a full disk. Exiting then would end the run too, in a container or a batch job."""
    with suppress(OSError):
        while text:
            text = text[os.write(fd, text) :]


def update_progress_bar(bar: tqdm | None, state: JobState) -> tqdm | None:
    """Open, advance or close the bar, which shows only between the first step and the last."""
    step = state.get("step")
    total_steps = state.get("total_steps")
    if not step or not total_steps or step >= total_steps:
        if bar is not None:
            bar.close()
        return None
    if bar is None:
        bar = tqdm(total=total_steps, bar_format=BAR_FORMAT, leave=False, dynamic_ncols=True)
    bar.n = step
    bar.set_postfix_str(f"{format_duration(state.get('seconds_left') or 0)} left")
    return bar
