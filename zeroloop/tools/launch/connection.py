"""JSON lines between the supervisor and a node, over a pipe, ssh or a socket. Nothing here ever blocks."""

import json
import os
import time
from collections.abc import Callable
from typing import Any

from zeroloop.tools.launch.environment import SILENCE, seconds

TICK = 0.1  # both ends speak this often, so silence means a cut link or a dead machine
MARK = b"zeroloop:"  # sets our lines apart from ssh's errors and a login script's greetings


class Link:
    def __init__(self, source: int, sink: int, hang_up: Callable[[], Any]) -> None:
        self.source, self.sink, self.hang_up = source, sink, hang_up
        os.set_blocking(source, False)
        os.set_blocking(sink, False)
        self.incoming = self.outgoing = b""
        self.heard, self.lost = time.monotonic(), False
        self.noise = ""  # the last line, if it was not ours: often the reason why the link is lost

    @property
    def why(self) -> str:
        return self.noise or "it does not answer"

    def send(self, **message: Any) -> None:
        self.outgoing += MARK + json.dumps(message).encode() + b"\n"
        try:
            self.outgoing = self.outgoing[os.write(self.sink, self.outgoing) :]
        except OSError:
            return  # full for now; or closed, which `receive` finds once it has read the last words

    def receive(self) -> list[dict[str, Any]]:
        try:
            while chunk := os.read(self.source, 2**16):
                self.incoming, self.heard = self.incoming + chunk, time.monotonic()
            self.lost = True
        except BlockingIOError:
            self.lost = self.lost or time.monotonic() > self.heard + seconds(SILENCE)
        except OSError:
            self.lost = True
        *lines, self.incoming = self.incoming.split(b"\n")
        messages = []
        for line in lines:
            try:
                messages.append(json.loads(line.partition(MARK)[2]))
                self.noise = ""
            except ValueError:
                self.noise = line.decode(errors="replace").strip() or self.noise
        return messages
