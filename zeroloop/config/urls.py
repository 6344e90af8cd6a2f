"""Refusing a URL where data is named. It may hold a password or a key, so no message repeats it."""

import re

from zeroloop.config.messages import UserError

URL_START = re.compile(r"(?<![\w+.-])[A-Za-z][\w+.-]+://")
HUB_PATH = re.compile(r"hf://[\w./-]+")  # `datasets` resolves these, and they have no place for a secret


def refuse_url(value: object, where: str) -> None:
    """`value` is a name, a tuple of names, or None."""
    names = map(str, value if isinstance(value, tuple) else (value,))
    if any(URL_START.search(name) and not HUB_PATH.fullmatch(name) for name in names):
        raise UserError(
            f"{where} names a URL, and data is fetched only from the Hugging Face Hub. Download the file and give its "
            "path, or give a Hub dataset as org/name, with any token in HF_TOKEN."
        )
