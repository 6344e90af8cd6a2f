"""Messages to the user: printing once for all ranks, and errors that name their cause and their fix."""

import difflib
import errno
import importlib
import os
import re
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from types import ModuleType

from tqdm import tqdm

from zeroloop.config.redaction import redact
from zeroloop.config.terminal import printable

MIN_SIMILARITY = 0.8  # of a suggestion. At this ratio, a word of five letters may have two of them swapped.
MAX_QUOTED_CHARACTERS = 200
HF_TOKEN = re.compile(r"hf_[A-Za-z0-9]{30,}")
SECRET = re.compile(
    rf"{HF_TOKEN.pattern}"
    r"|(?<=://)[^/\s]+(?=@)"  # user:password in a URL
    r"|(?:(?<=token)|(?<=_key)|(?<=secret)|(?<=password))\W.*",  # whatever follows such a key's name
    re.IGNORECASE,
)

notice_recordings: list[list[str]] = []  # one for each `record_notices` block that is open


class UserError(Exception):
    """A mistake in a setting, file or row. The message names the cause and the fix."""


def print_rank0(text: str) -> None:
    """Print on global rank 0 only, above any progress bar."""
    if os.environ.get("RANK", "0") != "0":
        return
    try:
        tqdm.write(text)
        sys.stdout.flush()
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT):  # output to a full disk must not cost the steps in memory
            raise


def notice(text: str) -> None:
    """Report something that the user did not ask for, or may not expect."""
    for recording in notice_recordings:
        recording.append(text)
    print_rank0(f"note: {printable(text)}")


@contextmanager
def record_notices() -> Iterator[list[str]]:
    """A list that gets each notice of the block, on any rank, so that a cached result can repeat them."""
    notice_recordings.append([])
    try:
        yield notice_recordings[-1]
    finally:
        notice_recordings.pop()


def did_you_mean(word: str, known: Iterable[str]) -> str:
    """A sentence to append to an error, with a leading space, that suggests the closest known word. It may be empty."""
    # Paths are compared by their last part. The folders that they share would make any two look alike.
    others = [candidate for candidate in known if candidate != word]
    by_name = {os.path.basename(candidate).lower(): candidate for candidate in reversed(others)}
    matches = difflib.get_close_matches(os.path.basename(word).lower(), by_name, n=1, cutoff=MIN_SIMILARITY)
    return f" Did you mean {by_name[matches[0]]}?" if matches else ""


def without_secrets(value: str) -> str:
    """A value to quote in an error. With one space too many or too few, YAML joins a token's line to another's."""
    masked = SECRET.sub("***", value[: 2 * MAX_QUOTED_CHARACTERS])
    return masked if len(masked) <= MAX_QUOTED_CHARACTERS else masked[:MAX_QUOTED_CHARACTERS] + "..."


def require(module: str, extra: str, purpose: str) -> ModuleType:
    """Import an optional dependency. If it is missing, say what it is needed for and which extra installs it."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise UserError(
            f'{purpose} needs {module} ({error}). In zeroloop\'s checkout, run: pip install ".[{extra}]"'
        ) from None


def print_error(text: str) -> None:
    """Print to stderr, on whichever rank calls it."""
    tqdm.write(f"error: {printable(redact(text))}", file=sys.stderr)
    sys.stderr.flush()


def print_error_on_local_rank0(text: str) -> None:
    """Print once on each node, since each node's output may go to a different terminal or log."""
    if os.environ.get("LOCAL_RANK", "0") == "0":
        print_error(text)


@contextmanager
def exit_on_user_error(report: Callable[[str], None] = print_error_on_local_rank0) -> Iterator[None]:
    """On a UserError, report its message and exit with status 2, without a traceback."""
    try:
        yield
    except UserError as error:
        report(str(error))
        raise SystemExit(2) from None
