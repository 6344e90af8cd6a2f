"""The command line. Each tool is imported only when it is asked for, so that `doctor` runs on a broken install."""

import logging
import pkgutil
import sys
from collections.abc import Sequence

from zeroloop.config.messages import UserError, did_you_mean, exit_on_user_error, print_error

COMMANDS = {
    "train": ("project:train", "Train, as `python train.py` does."),
    "init": ("project:init", "Copy the loop, its launcher, configs and recipes into a folder, to edit."),
    "doctor": ("doctor:main", "Check this machine, or every node, and name the cure for what is wrong."),
    "plan": ("plan:main", "Estimate memory, traffic, time and cost under each ZeRO config."),
    "prefetch": ("prefetch:main", "Fetch a job's model and datasets, so that it trains offline."),
    "export": ("export:main", "Write a run or a checkpoint as safetensors, with LoRA merged if you like."),
    "generate": ("generate:main", "Answer one prompt, or chat."),
    "evaluate": ("evaluate:main", "Measure loss and answers on held-out rows, and compare them with a baseline."),
}


def main(arguments: Sequence[str] | None = None) -> None:
    command, *rest = (sys.argv[1:] if arguments is None else arguments) or ["--help"]
    if command in ("--help", "-h", "help"):
        print("usage: zeroloop COMMAND [--help]\n")
        print("\n".join(f"  {name:10}{summary}" for name, (_, summary) in COMMANDS.items()))
        return
    silence_the_choice_of_the_cpu()
    try:
        with exit_on_user_error():
            if command not in COMMANDS:
                raise UserError(
                    f"There is no command {command}.{did_you_mean(command, COMMANDS)} --help lists them all."
                )
            pkgutil.resolve_name(f"zeroloop.tools.{COMMANDS[command][0]}")(rest)
    except RuntimeError as error:
        if type(error).__name__ != "OutOfMemoryError":  # torch's, known by name so as not to import it
            raise
        print_error("The GPU is out of memory. Stop what else uses it, or lower --batch_size or --max_new_tokens.")
        raise SystemExit(2) from None
    except KeyboardInterrupt:
        raise SystemExit(130) from None


def silence_the_choice_of_the_cpu() -> None:
    """DeepSpeed announces it on standard output as it is imported, where it would end up among a model's answers."""
    logging.getLogger("DeepSpeed").addFilter(lambda line: "Setting accelerator to CPU" not in str(line.msg))
