"""Writes a job's log: the ranks' output as they printed it, and the supervisor's own lines.

A failing disk never raises. What cannot be written waits in memory until there is room again.
"""

import os
import re
import time
from collections import deque
from dataclasses import dataclass

ERROR_START = "error: "
HOLD_SECONDS = 5
MAX_UNWRITTEN_BYTES = 2**24
LINE = re.compile(r"[^\r\n]*(?:\r\n|\r|\n)|[^\r\n]+")  # str.splitlines would also break at form feeds and the like


@dataclass
class Output:
    text: str
    prefix: str  # names its node
    due: float  # when to write it


class JobLog:
    """Each node prints the error that ends a run, and the log should have it once, at the end.

    Only the outcome tells that error from a line of the user's data that begins alike. So from such a line on, the
    output is held back for a moment, in order, and `end_attempt` takes out what the outcome repeats.
    """

    def __init__(self, fd: int) -> None:
        self.fd = fd
        self.held: deque[Output] = deque()
        self.unwritten = b""
        self.problem = ""  # why the log is behind, or has a gap
        self.has_gap = False

    def add_output(self, text: str, prefix: str = "") -> None:
        """Call it at every heartbeat, even with no text."""
        now = time.monotonic()
        before, error_start, after = f"\n{text}".partition(f"\n{ERROR_START}")
        if error_start:
            self.held.append(Output(f"{before}\n"[1:], prefix, due=now))
            self.held.append(Output(ERROR_START + after, prefix, due=now + HOLD_SECONDS))
        elif text:
            self.held.append(Output(text, prefix, due=now))
        while self.held and self.held[0].due <= now:
            output = self.held.popleft()
            self.write(with_prefix(output.text, output.prefix))
        self.flush()

    def end_attempt(self, errors: list[str]) -> None:
        """Write all that is held, but for the ranks' copies of the `errors`."""
        # A node that meets an error alone prints it bare, and the others say "On node 1 (host): " before it.
        copies = errors + [re.sub(r"^On node \d+ \(\S*\): ", "", error) for error in errors]
        for output in self.held:
            text = output.text
            for copy in copies:
                text = f"\n{text}".replace(f"\n{ERROR_START}{copy}\n", "\n")[1:]
            self.write(with_prefix(text, output.prefix))
        self.held.clear()

    def add_event(self, text: str) -> None:
        """A message of the supervisor's own, with a timestamp."""
        self.add_output(f"{text}\n", prefix=time.strftime("[%F %T] "))

    def write(self, text: str) -> None:
        self.unwritten += text.encode(errors="surrogateescape")
        self.flush()

    def flush(self) -> None:
        try:
            while self.unwritten:
                self.unwritten = self.unwritten[os.write(self.fd, self.unwritten) :]
        except OSError as error:
            self.problem = error.strerror or str(error)
            if len(self.unwritten) > MAX_UNWRITTEN_BYTES:
                self.unwritten = self.unwritten[-MAX_UNWRITTEN_BYTES // 2 :]
                self.has_gap = True
        else:
            if not self.has_gap:
                self.problem = ""


def with_prefix(text: str, prefix: str) -> str:
    if not prefix:
        return text
    return "".join(prefix + line for line in LINE.findall(text))
