"""Parses the arguments of launch.sh's start, resume, stop, status and logs.

launch.sh runs: python -m zeroloop.tools.launch ROOT COMMAND [ARGUMENT ...], where ROOT is the folder of train.py.
"""

import argparse
import signal
import sys
from pathlib import Path
from typing import NoReturn

from zeroloop.config import UserError, exit_on_user_error
from zeroloop.config.messages import print_error
from zeroloop.config.redaction import redact, secrets_in_flags
from zeroloop.tools.launch import commands
from zeroloop.tools.launch.job_lookup import find_run


class Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise UserError(f"{self.prog}: {message}. `bash launch.sh help` shows what it takes.")


def main(root: Path, command: str, arguments: list[str]) -> int:
    """Run one command, and return its exit status."""
    parser = build_parser(command)
    if command == "start":
        options, train_arguments = parser.parse_known_args(arguments)
        return commands.start(root, train_arguments, launch_options(options))

    options = parser.parse_args(arguments)
    run = find_run(root, options.folder, command)
    if command == "resume":
        return commands.resume(root, run, launch_options(options))
    if command == "stop":
        return commands.stop(run, now=options.now)
    if command == "status":
        return commands.status(run)
    return commands.logs(run)


def build_parser(command: str) -> Parser:
    # `start` passes unknown flags, --help included, on to train.py. None may be taken for an abbreviation of ours.
    parser = Parser(f"launch.sh {command}", add_help=False, allow_abbrev=False)
    if command in ("start", "resume"):
        parser.add_argument("--detach", action="store_true")
        parser.add_argument("--num_gpus", "--num-gpus", type=int)
        parser.add_argument("--hostfile")
        parser.add_argument("--master_addr", "--master-addr")
        parser.add_argument("--master_port", "--master-port")
    if command == "stop":
        parser.add_argument("--now", action="store_true")
    if command != "start":
        parser.add_argument("folder", nargs="?")
    return parser


def launch_options(options: argparse.Namespace) -> commands.LaunchOptions:
    return commands.LaunchOptions(
        detach=options.detach,
        num_gpus=options.num_gpus,
        hostfile=options.hostfile,
        master_addr=options.master_addr,
        master_port=options.master_port,
    )


def print_error_without_secrets(message: str) -> None:
    """An error may quote an argument."""
    print_error(redact(message, secrets_in_flags(sys.argv)))


if __name__ == "__main__":
    # Exit without a traceback on `logs | head`, and on Ctrl-C during `logs` or `stop`. Neither affects the run.
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    with exit_on_user_error(report=print_error_without_secrets):
        try:
            sys.exit(main(root=Path(sys.argv[1]), command=sys.argv[2], arguments=sys.argv[3:]))
        except OSError as error:
            raise UserError(f"{error}. launch.sh must be able to write to runs/ in the working folder.") from None
