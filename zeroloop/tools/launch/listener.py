"""The leader's port, MASTER_PORT, to which the followers connect.

Anything else may connect too, such as a port scanner or a health check. Until a client has introduced itself with a
node's facts, nothing that it sends counts, and it is dropped as soon as it behaves unlike a follower.
"""

import socket
import time
from contextlib import suppress
from dataclasses import dataclass, field

from zeroloop.tools.launch import timeouts
from zeroloop.tools.launch.connection import MAX_MESSAGE_BYTES, ConnectionToAgent
from zeroloop.tools.launch.layout import LOOPBACK, Layout
from zeroloop.tools.launch.protocol import NodeFacts, are_valid_facts
from zeroloop.tools.launch.rendezvous import port_in_use_error

MAX_STRANGERS = 64  # beyond one for each node; the oldest makes room
MAX_ACCEPTS = 32  # in one heartbeat
MAX_INTRODUCTION_BYTES = 2**16


@dataclass
class Stranger:
    connection: ConnectionToAgent
    connected_at: float = field(default_factory=time.monotonic)

    @property
    def is_no_follower(self) -> bool:
        connection = self.connection
        is_overdue = time.monotonic() > self.connected_at + timeouts.SILENCE.seconds()
        sent_too_much = connection.bytes_received > MAX_INTRODUCTION_BYTES
        return connection.lost or connection.has_sent_stray_line or sent_too_much or is_overdue


class Listener:
    def __init__(self, layout: Layout) -> None:
        bind_address = LOOPBACK if layout.master_addr == LOOPBACK else ""  # "" is every interface
        try:
            self.socket = socket.create_server((bind_address, layout.master_port))
        except OSError:
            raise port_in_use_error(layout.master_port, socket.gethostname()) from None
        self.socket.setblocking(False)
        self.max_strangers = layout.num_nodes + MAX_STRANGERS
        self.strangers: list[Stranger] = []

    def new_followers(self) -> list[tuple[ConnectionToAgent, NodeFacts]]:
        """The clients that have introduced themselves since the last call. It does not wait."""
        for sock in self.accept():
            connection = ConnectionToAgent.from_socket(sock)
            connection.max_message_bytes = MAX_INTRODUCTION_BYTES
            connection.send({"work": {}})  # a follower has its own work, so this only asks for its facts
            self.strangers.append(Stranger(connection))

        followers = []
        still_strangers = []
        for stranger in self.strangers:
            connection = stranger.connection
            facts = next((message["facts"] for message in connection.receive() if "facts" in message), None)
            if stranger.is_no_follower or (facts is not None and not are_valid_facts(facts)):
                connection.close()
            elif facts is None:
                connection.send({})  # a follower may need a while to kill old ranks, and expects heartbeats
                still_strangers.append(stranger)
            else:
                connection.max_message_bytes = MAX_MESSAGE_BYTES
                followers.append((connection, facts))

        while len(still_strangers) > self.max_strangers:
            still_strangers.pop(0).connection.close()
        self.strangers = still_strangers
        return followers

    def drop_all(self) -> None:
        """While the ranks run, every node is here already. A follower that is dropped tries again."""
        for stranger in self.strangers:
            stranger.connection.close()
        self.strangers = []
        for sock in self.accept():
            sock.close()

    def accept(self) -> list[socket.socket]:
        sockets: list[socket.socket] = []
        with suppress(OSError):  # nobody else is connecting
            while len(sockets) < MAX_ACCEPTS:
                sockets.append(self.socket.accept()[0])
        return sockets
