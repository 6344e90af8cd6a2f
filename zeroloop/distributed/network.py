"""Choosing the network interface on which gloo listens."""

import os
import socket

import psutil

LOOPBACK = "127.0.0.1"


def address_towards(host: str) -> str | None:
    """This machine's address on its route to `host`. Connecting a UDP socket sends nothing."""
    try:
        with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as probe:
            probe.connect((host, 9))
            return probe.getsockname()[0]
    except OSError:
        return None


def bind_gloo_to(address: str | None) -> None:
    """Gloo would listen where the hostname resolves. On Debian and in containers, no other node can reach that."""
    for interface, entries in psutil.net_if_addrs().items():
        if any(entry.address == address for entry in entries):
            os.environ.setdefault("GLOO_SOCKET_IFNAME", interface)
