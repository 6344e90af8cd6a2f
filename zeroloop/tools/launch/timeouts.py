"""The supervisor's timeouts, each of which an environment variable can set."""

import math
import os
from contextlib import suppress
from dataclasses import dataclass

from zeroloop.config import UserError


@dataclass(frozen=True)
class Timeout:
    variable: str
    default_seconds: float

    def seconds(self) -> float:
        """Read at each use, since a remote agent gets its variables only after it has started."""
        text = os.environ.get(self.variable)
        if not text:
            return self.default_seconds
        with suppress(ValueError):
            value = float(text)
            if 0 <= value < math.inf:
                return value
        raise UserError(f"{self.variable} is {text!r}. Give a number of seconds, or unset it.")


HANG = Timeout("ZEROLOOP_HANG_SECONDS", 300.0)  # the shortest time without a step that counts as a hang
SILENCE = Timeout("ZEROLOOP_SILENCE_SECONDS", 60.0)  # without a heartbeat, before a node counts as lost
RETRY = Timeout("ZEROLOOP_RETRY_SECONDS", 5.0)  # before the first restart, and between tries to reach a node
WAIT = Timeout("ZEROLOOP_WAIT_SECONDS", 7200.0)  # for the other nodes' `start`, which a download may hold up


def check_all() -> None:
    """Raise a UserError if one of the variables is not a number of seconds."""
    for timeout in (HANG, SILENCE, RETRY, WAIT):
        timeout.seconds()
