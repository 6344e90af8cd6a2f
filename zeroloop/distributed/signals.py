"""SIGTERM, SIGINT and SIGUSR1 as a request to stop. The last is how Slurm usually warns of a time limit."""

import os
import signal
import time
from types import FrameType

SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGUSR1)
REPEAT_SECONDS = 2  # the terminal and the launcher may both pass on one Ctrl-C, so only a later one is a second press


class StoppedBeforeTraining(BaseException):
    """A stop signal came while there was nothing to save."""


class StopSignal:
    """Before training, a signal raises StoppedBeforeTraining. After `defer`, it only sets `received`."""

    def __init__(self) -> None:
        self.received_at: float | None = None
        self.deferred = False
        self.pid = os.getpid()
        self.original_handlers = {number: signal.getsignal(number) for number in SIGNALS}

    @property
    def received(self) -> bool:
        return self.received_at is not None

    def install(self) -> None:
        for number in SIGNALS:
            signal.signal(number, self.handle)

    def uninstall(self) -> None:
        for number, handler in self.original_handlers.items():
            if signal.getsignal(number) == self.handle:
                signal.signal(number, handler)

    def defer(self) -> None:
        self.deferred = True

    def handle(self, number: int, frame: FrameType | None) -> None:
        if os.getpid() != self.pid:  # a forked worker, which its pool must be able to terminate
            signal.signal(number, signal.SIG_DFL)
            signal.raise_signal(number)
        if self.received_at is None:
            self.received_at = time.monotonic()
        elif number == signal.SIGINT and time.monotonic() > self.received_at + REPEAT_SECONDS:
            raise KeyboardInterrupt  # a second Ctrl-C ends the rank at once
        if not self.deferred:
            self.deferred = True
            raise StoppedBeforeTraining
