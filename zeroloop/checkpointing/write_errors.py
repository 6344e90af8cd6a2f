"""Recognising a failed write, and trying it again while what was to be saved is still in memory."""

import errno
import os
import re
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import TypeVar

from tqdm import tqdm

T = TypeVar("T")

# torch.save and safetensors wrap the OSError of a failed write in errors of their own, which only these texts identify.
WRITE_ERROR_TEXTS = ("PytorchStreamWriter", "unexpected pos", "iostream error", "(os error", "cannot be opened")
DISK_FULL = (errno.ENOSPC, errno.EDQUOT)
PROBE_BYTES = 2**20

FULL_DISK_WAIT_SECONDS = 600.0  # the other ranks wait in a collective, which times out after 30 minutes
OTHER_ERROR_WAIT_SECONDS = 10.0  # a network disk may only have stumbled
FIRST_PAUSE_SECONDS = 1.0
LONGEST_PAUSE_SECONDS = 30.0
POLL_SECONDS = 0.2


def is_write_error(error: Exception) -> bool:
    return isinstance(error, OSError) or any(text in str(error) for text in WRITE_ERROR_TEXTS)


def error_number(error: Exception, folder: Path) -> int | None:
    """The errno behind a failed write in `folder`. torch.save hides it, so a small write is tried there instead."""
    if isinstance(error, OSError):
        return error.errno
    if match := re.search(r"\(os error (\d+)\)", str(error)):
        return int(match[1])
    try:
        with tempfile.TemporaryFile(dir=folder) as probe:
            probe.write(os.urandom(PROBE_BYTES))  # a file system may compress zeros away
    except OSError as probe_error:
        return probe_error.errno
    return None


def describe(number: int | None) -> str:
    return os.strerror(number) if number else "the write failed"


def retry_write(write: Callable[[], T], folder: Path, stop_requested: Callable[[], bool]) -> T:
    """Call `write` until it succeeds. Its error is raised when the wait is over, or if a stop arrives during the wait.

    It is not a collective. `write` must replace what an earlier call of it left.
    """
    first_failure: float | None = None
    was_stopping = stop_requested()  # this may be the very save that a stop asked for
    pause = FIRST_PAUSE_SECONDS
    while True:
        try:
            return write()
        except Exception as error:
            if not is_write_error(error):
                raise
            number = error_number(error, folder)
            limit = FULL_DISK_WAIT_SECONDS if number in DISK_FULL else OTHER_ERROR_WAIT_SECONDS
            if first_failure is None:
                first_failure = time.monotonic()
                announce_wait(folder, number, limit)
            seconds_left = first_failure + limit - time.monotonic()
            if seconds_left <= 0 or (stop_requested() and not was_stopping):
                raise
        next_try = time.monotonic() + min(pause, seconds_left)
        while time.monotonic() < next_try and stop_requested() == was_stopping:
            time.sleep(POLL_SECONDS)
        pause = min(2 * pause, LONGEST_PAUSE_SECONDS)


def announce_wait(folder: Path, number: int | None, seconds: float) -> None:
    """On the rank that failed, which may be on any node."""
    text = f"note: A save in {folder} failed: {describe(number)}. It is tried again for {seconds:.0f} s."
    if number in DISK_FULL:
        text += " Free some space there, and the run goes on with no step lost."
    with suppress(OSError):  # the output may go to a file on the same disk
        tqdm.write(text)
        sys.stdout.flush()
