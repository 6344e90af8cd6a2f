"""The `zeroloop` command. A subcommand is imported only when it runs, so that `doctor` works on a broken install."""

import logging
import pkgutil
import signal
import sys
from collections.abc import Sequence
from typing import NamedTuple

from zeroloop.config.messages import UserError, did_you_mean, exit_on_user_error, print_error


class Command(NamedTuple):
    entry_point: str  # module:function, under zeroloop.tools
    summary: str


COMMANDS = {
    "train": Command("project:train", "Train, as `python train.py` does."),
    "init": Command("project:init", "Copy the training loop, its launcher, configs and recipes to a folder, to edit."),
    "doctor": Command("doctor:main", "Check this machine, or every node, and say how to fix what is wrong."),
    "plan": Command("plan:main", "Estimate memory, communication, time and cost under each ZeRO config."),
    "prefetch": Command("prefetch:main", "Download a job's model and datasets, so that it trains offline."),
    "runs": Command("runs:main", "List the runs under a folder: their state, losses and differing settings."),
    "export": Command("export:main", "Write a run or a checkpoint as safetensors, optionally with LoRA merged."),
    "generate": Command("generate:main", "Answer one prompt, or chat."),
    "evaluate": Command("evaluate:main", "Measure loss and answers on an eval dataset, and compare with a baseline."),
}


def main(arguments: Sequence[str] | None = None) -> None:
    if arguments is None:
        arguments = sys.argv[1:]
    if not arguments or arguments[0] in ("--help", "-h", "help"):
        print_help()
        return

    silence_deepspeed_cpu_warning()
    try:
        with exit_on_user_error():
            run_command(arguments[0], list(arguments[1:]))
    except RuntimeError as error:
        if type(error).__name__ != "OutOfMemoryError":  # matched by name, so as not to import torch
            raise
        print_error("The GPU is out of memory. Stop what else uses it, or lower --batch_size or --max_new_tokens.")
        raise SystemExit(2) from None
    except KeyboardInterrupt:
        raise SystemExit(128 + signal.SIGINT) from None  # as a shell reports Ctrl-C


def print_help() -> None:
    print("usage: zeroloop COMMAND [--help]\n")
    for name, command in COMMANDS.items():
        print(f"  {name:10}{command.summary}")


def run_command(name: str, arguments: Sequence[str]) -> None:
    if name not in COMMANDS:
        raise UserError(f"There is no command {name}.{did_you_mean(name, COMMANDS)} --help lists them all.")
    entry_point = pkgutil.resolve_name(f"zeroloop.tools.{COMMANDS[name].entry_point}")
    entry_point(arguments)


def silence_deepspeed_cpu_warning() -> None:
    """Without a GPU, importing DeepSpeed logs a line to stdout, where it would end up among the model's answers."""
    logging.getLogger("DeepSpeed").addFilter(lambda record: "Setting accelerator to CPU" not in str(record.msg))
