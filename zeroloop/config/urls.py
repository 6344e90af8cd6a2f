"""URLs where data is named. Any part of one may hold a password, a signature or a key, so no message repeats it."""

import os
import re
from collections.abc import Sequence

from zeroloop.config.messages import UserError

URL = re.compile(r'(?<![\w+.-])([A-Za-z][\w+.-]+://)[^\s"]*')
# host.org/rows.jsonl?key=... and user:password@host/rows.jsonl
URL_WITHOUT_SCHEME = re.compile(r"[\w-]+\.[\w.:-]+/[^?]*\?[\w-]+=|[^/:\s]+:[^/@\s]+@[\w.-]+[:/]")
HUB_PATH = re.compile(r"hf://[\w./-]+")  # `datasets` resolves these, and they have no place for a secret
DATA_SETTINGS = ("dataset", "eval_dataset", "dataset_dir", "media_dir", "chat_template")
MODEL_SETTINGS = ("model_name_or_path", "adapter_name_or_path", "deepspeed")


def refuse_url(value: object, where: str) -> None:
    """`value` is a name, a tuple of names, or None."""
    names = value if isinstance(value, tuple) else (value,)
    if any(is_url(str(name)) for name in names):
        raise UserError(
            f"{where} names a URL, and nothing is fetched but from the Hugging Face Hub. Download the file and give "
            "its path. A dataset on the Hub is named org/name, with any token in HF_TOKEN."
        )


def refuse_urls_in_flags(arguments: Sequence[str]) -> None:
    """For launch.sh, which saves its arguments before train.py has read them."""
    name = ""
    for argument in arguments:
        value = argument
        if argument.startswith("--"):
            flag, _, value = argument.partition("=")
            name = flag.removeprefix("--").replace("-", "_")
        if name in (*DATA_SETTINGS, *MODEL_SETTINGS):
            refuse_url(value, name)


def is_url(name: str) -> bool:
    if HUB_PATH.fullmatch(name) or os.path.exists(name):
        return False
    return bool(URL.search(name) or URL_WITHOUT_SCHEME.match(name))


def without_urls(text: str) -> str:
    """The text with each URL cut down to its scheme."""
    return URL.sub(r"\1***", text)
