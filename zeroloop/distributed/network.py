"""Choosing the network interface on which gloo and NCCL listen."""

import os
import socket
from contextlib import suppress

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
    if interface := interface_with(address):
        os.environ.setdefault("GLOO_SOCKET_IFNAME", interface)


def bind_nccl_to(address: str | None) -> None:
    """NCCL would take the first interface that it finds, which may be a VPN's or a bridge. RDMA is not affected."""
    interface = interface_with(address)
    if interface and not is_set_in_nccl_config("NCCL_SOCKET_IFNAME"):
        os.environ.setdefault("NCCL_SOCKET_IFNAME", f"={interface}")  # without "=", eth1 would also mean eth10


def interface_with(address: str | None) -> str | None:
    for interface, entries in psutil.net_if_addrs().items():
        if any(entry.address == address for entry in entries):
            return interface
    return None


def is_set_in_nccl_config(name: str) -> bool:
    """A variable in the environment would override what a cluster's administrator has put there."""
    for file in (os.environ.get("NCCL_CONF_FILE", "~/.nccl.conf"), "/etc/nccl.conf"):
        with suppress(OSError), open(os.path.expanduser(file), errors="replace") as lines:
            if any(line.startswith(f"{name}=") for line in lines):
                return True
    return False
