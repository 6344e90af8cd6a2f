"""Recognises tokens, keys and passwords, to keep them out of logs, job files and command lines."""

import os
import re

SECRET_NAME = re.compile(r"(^|_)(TOKEN|KEY|SECRET|PASSWORD|CREDENTIALS?)(_|$)", re.IGNORECASE)
SECRET_VALUE = re.compile(
    r"\bhf_[A-Za-z0-9]{30,}"  # a Hugging Face token
    r"|(?<=://)[^/\s:@]+:[^/\s@]+(?=@)"  # user:password in a URL
)
MIN_SECRET_LENGTH = 8  # a shorter value is a switch such as "1" or "true"
MASK = "***"


def is_secret(name: str, value: str) -> bool:
    """Whether an environment variable holds a secret, by its name or by its value."""
    return bool(SECRET_NAME.search(name) or SECRET_VALUE.search(value))


def redact(text: str) -> str:
    """Mask the values of this process's secret variables, and whatever else looks like a secret."""
    for name, value in os.environ.items():
        # A path, such as HF_TOKEN_PATH's, only says where the secret is kept.
        if SECRET_NAME.search(name) and len(value) >= MIN_SECRET_LENGTH and not os.path.exists(value):
            text = text.replace(value, MASK)
    return SECRET_VALUE.sub(MASK, text)
