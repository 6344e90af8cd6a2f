"""The environment variables that follow a run: to the other nodes, and from `start` to `resume`."""

import os
import re
from pathlib import Path

from zeroloop.config import UserError
from zeroloop.config.redaction import is_secret
from zeroloop.config.text import read_text
from zeroloop.tools.launch.layout import LAYOUT_VARIABLES

FORWARDED_NAME = re.compile(
    r"(HF|HUGGING_?FACE|TRANSFORMERS|TOKENIZERS|NCCL|GLOO|UCX|(PY)?TORCH\w*?|CUDA|CUBLAS|TRITON|DS|OMP|MKL|WANDB)_\w+"
    r"|ZEROLOOP_(?!STATUS|ATTEMPT)\w+"  # each node sets its own of those two
    r"|PYTHON\w+|PATH|LD_LIBRARY_PATH|XDG_CACHE_HOME"
    r"|(?i:(https?|all|no)_proxy)"
)
ENV_FILE_LINE = re.compile(
    r"""(?:export\s+)?(?P<name>\w+)\s*=\s*(?P<quote>["']?)(?P<value>.*?)(?P=quote)"""
    r"(?:\s+#.*)?"  # a comment, as in a shell
)


def forwarded_variables() -> dict[str, str]:
    """The variables that the ranks get on every node. As with DeepSpeed's launcher, .deepspeed_env adds to them."""
    variables = {name: value for name, value in os.environ.items() if FORWARDED_NAME.fullmatch(name)}
    file_name = os.environ.get("DS_ENV_FILE", ".deepspeed_env")
    for path in (Path(os.path.expanduser("~"), file_name), Path(file_name)):
        if path.is_file():
            variables |= read_env_file(path)
    return variables


def read_env_file(path: Path) -> dict[str, str]:
    variables = {}
    for line_number, raw_line in enumerate(read_text(path, "variable list").split("\n"), start=1):
        line = raw_line.strip()
        if not line or line.startswith("#"):
            continue
        match = ENV_FILE_LINE.fullmatch(line)
        if not match:
            raise UserError(f"{path}, line {line_number}: this is not NAME=value. Write one variable per line.")
        variables[match["name"]] = match["value"]
    return variables


def variables_to_save() -> dict[str, str]:
    """The variables that job.json keeps for `resume`, which may run at boot with nothing set. No secret is saved."""
    variables = {}
    for name, value in os.environ.items():
        follows_the_run = name in LAYOUT_VARIABLES or FORWARDED_NAME.fullmatch(name)
        if follows_the_run and not is_secret(name, value):
            variables[name] = value
    return variables
