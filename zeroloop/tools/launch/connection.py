"""A connection between the leader and an agent: JSON lines over a socket or ssh. No call blocks."""

import json
import os
import socket
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Generic, TypeVar, cast

from zeroloop.tools.launch import timeouts
from zeroloop.tools.launch.protocol import AgentMessage, LeaderMessage

HEARTBEAT_SECONDS = 0.1  # both ends send this often, so silence means a broken network or a dead machine
LINE_PREFIX = b"zeroloop:"  # tells our messages from ssh's errors and from what a login script prints
READ_BYTES = 2**16
MAX_RECEIVE_BYTES = 2**23  # in one call
MAX_MESSAGE_BYTES = 2**26  # room for the most output that an agent sends at once, even if JSON escapes every byte

Sent = TypeVar("Sent")
Received = TypeVar("Received")


class Connection(Generic[Sent, Received]):
    def __init__(self, read_fd: int, write_fd: int, close: Callable[[], None]) -> None:
        os.set_blocking(read_fd, False)
        os.set_blocking(write_fd, False)
        self.read_fd = read_fd
        self.write_fd = write_fd
        self.close = close
        self.read_buffer = b""
        self.write_buffer = b""
        self.last_heard = time.monotonic()
        self.lost = False  # the other end has closed it, has been silent for too long, or sends endless bytes
        self.max_message_bytes = MAX_MESSAGE_BYTES
        self.bytes_received = 0
        self.has_sent_stray_line = False
        self.last_stray_line = ""  # the last line received, if it was not a message

    @classmethod
    def from_socket(cls, sock: socket.socket) -> "Connection[Sent, Received]":
        return cls(sock.fileno(), sock.fileno(), sock.close)

    @property
    def lost_reason(self) -> str:
        """A stray last line is often the reason, such as ssh's "Connection refused"."""
        return self.last_stray_line or "it does not answer"

    def send(self, message: Sent) -> None:
        """Queue a message, and write as much of the queue as fits."""
        self.write_buffer += LINE_PREFIX + json.dumps(message).encode() + b"\n"
        # If the pipe is full, the next call tries again. If it is closed, `receive` notices after reading what is left.
        with suppress(OSError):
            num_written = os.write(self.write_fd, self.write_buffer)
            self.write_buffer = self.write_buffer[num_written:]

    def receive(self) -> list[Received]:
        """Return the messages that have arrived, and update `lost`."""
        self.read_available()
        *lines, self.read_buffer = self.read_buffer.split(b"\n")
        messages = []
        for line in lines:
            message = parse_message(line)
            if message is None:
                self.has_sent_stray_line = True
                self.last_stray_line = line.decode(errors="replace").strip() or self.last_stray_line
            else:
                messages.append(cast(Received, message))
                self.last_stray_line = ""
                self.last_heard = time.monotonic()
        is_silent = time.monotonic() > self.last_heard + timeouts.SILENCE.seconds()
        if is_silent or len(self.read_buffer) >= self.max_message_bytes:
            self.lost = True
            self.read_buffer = b""
        return messages

    def read_available(self) -> None:
        """It reads a bounded amount, so that endless bytes cannot hold up the heartbeat."""
        received = bytearray()
        try:
            while not self.lost and len(received) < min(self.max_message_bytes, MAX_RECEIVE_BYTES):
                chunk = os.read(self.read_fd, READ_BYTES)
                received += chunk
                self.lost = not chunk  # end of file
        except BlockingIOError:  # nothing more to read
            pass
        except OSError:
            self.lost = True
        self.read_buffer += received
        self.bytes_received += len(received)


def parse_message(line: bytes) -> dict[str, object] | None:
    """None if the line is not one of our messages."""
    _, _, payload = line.partition(LINE_PREFIX)
    try:
        message = json.loads(payload)
    except (ValueError, RecursionError):
        return None
    return message if isinstance(message, dict) else None


ConnectionToAgent = Connection[LeaderMessage, AgentMessage]
ConnectionToLeader = Connection[AgentMessage, LeaderMessage]
