"""Environment variables: the supervisor's own, those that follow a run, and those that are secret."""

import math
import os
import re
from pathlib import Path

from zeroloop.config import UserError
from zeroloop.config.text import read_text

HANG = "ZEROLOOP_HANG_SECONDS"  # the least time without a step that counts as a hang
SILENCE = "ZEROLOOP_SILENCE_SECONDS"  # without a word from a node, before it counts as lost
RETRY = "ZEROLOOP_RETRY_SECONDS"  # before the first restart; it doubles
WAIT = "ZEROLOOP_WAIT_SECONDS"  # for the other nodes' `start`
SECONDS = {HANG: 300.0, SILENCE: 60.0, RETRY: 5.0, WAIT: 600.0}
LAYOUT = ("MASTER_ADDR", "MASTER_PORT", "NNODES", "NODE_RANK", "NPROC_PER_NODE")
NEEDED = re.compile(
    r"(HF|HUGGING_?FACE|TRANSFORMERS|TOKENIZERS|NCCL|GLOO|UCX|(PY)?TORCH\w*?|CUDA|CUBLAS|TRITON|DS|OMP|MKL|WANDB)_\w+"
    r"|ZEROLOOP_(?!STATUS)\w+|PYTHON\w+|PATH|LD_LIBRARY_PATH|XDG_CACHE_HOME|(?i:(https?|all|no)_proxy)"
)
SECRET_NAME = re.compile(r"(^|_)(TOKEN|KEY|SECRET|PASSWORD|CREDENTIALS?)(_|$)", re.I)
SECRET_VALUE = re.compile(r"\bhf_[A-Za-z0-9]{30,}|(?<=://)[^/\s:@]+:[^/\s@]+(?=@)")  # the Hub's, or a password in a URL


def seconds(name: str) -> float:
    try:
        if 0 <= (value := float(os.environ.get(name) or SECONDS[name])) < math.inf:
            return value
    except ValueError:
        pass
    raise UserError(f"{name} is {os.environ[name]!r}. Give a number of seconds, or unset it.")


def needed() -> dict[str, str]:
    """What the ranks get on every node. As with DeepSpeed, `.deepspeed_env` adds to it."""
    found = {name: value for name, value in os.environ.items() if NEEDED.fullmatch(name)}
    name = os.environ.get("DS_ENV_FILE", ".deepspeed_env")
    for path in filter(Path.is_file, (Path(os.path.expanduser("~"), name), Path(name))):
        for number, line in enumerate(map(str.strip, read_text(path, "variable list").split("\n")), start=1):
            if match := re.fullmatch(r"""(?:export\s+)?(\w+)\s*=\s*(["']?)(.*)\2""", line):
                found[match[1]] = match[3]
            elif line and not line.startswith("#"):
                raise UserError(f"{path}, line {number}: this is not NAME=value. Write one variable a line.")
    return found


def check() -> None:
    needed()
    for name in SECONDS:
        seconds(name)


def saved() -> dict[str, str]:
    """What `resume` restores, since nothing is set at boot."""
    names = [name for name in os.environ if name in LAYOUT or NEEDED.fullmatch(name)]
    return {name: os.environ[name] for name in names if not is_secret(name, os.environ[name])}


def is_secret(name: str, value: str) -> bool:
    return bool(SECRET_NAME.search(name) or SECRET_VALUE.search(value))


def hide_secrets(text: str) -> str:
    for name, value in os.environ.items():
        # A short value is a switch, and a path only says where the secret is kept.
        if SECRET_NAME.search(name) and len(value) >= 8 and not os.path.exists(value):
            text = text.replace(value, "***")
    return SECRET_VALUE.sub("***", text)
