"""Runs a command on one of a hostfile's nodes. The supervisor and `zeroloop doctor` both reach nodes this way."""

import os
import shlex
import socket
import sys

import psutil

# No terminal and no password prompt: a node that wants a password fails at once instead of hanging.
SSH = ["ssh", "-T", "-o", "BatchMode=yes", "-o", "ConnectTimeout=15"]


def command_on_host(host: str, command: list[str], variables: dict[str, str]) -> list[str]:
    """Wrap `command` so that it runs on `host`, in the working folder's path, over ssh unless the host is this machine.

    `variables` become part of the command line, which `ps` shows, so they must hold no secret.
    """
    assignments = [f"{name}={value}" for name, value in variables.items()]
    command = ["env", *assignments, *command]
    if is_this_machine(host):
        return command
    user_options = shlex.split(os.environ.get("PDSH_SSH_ARGS_APPEND", ""))  # `deepspeed --hostfile` reads it too
    shell_line = f"cd {shlex.quote(os.getcwd())} && exec {shlex.join(command)}"
    return [*SSH, *user_options, host, shell_line]


def is_this_machine(host: str) -> bool:
    own_names = {"localhost", socket.gethostname()}
    for interface_addresses in psutil.net_if_addrs().values():
        own_names.update(entry.address for entry in interface_addresses)
    return host in own_names


def unreachable_node_fix() -> str:
    return f"A node needs ssh without a password, the folder {os.getcwd()}, and the packages in {sys.executable}."
