"""Recognises tokens, keys and passwords, to keep them out of messages, logs, job files and command lines.

Only real secrets are masked. In this field, a name such as EOS_TOKEN or TEXT_KEY often holds ordinary text.
"""

import os
import re
from collections.abc import Collection, Iterable
from itertools import pairwise

MASK = "***"
MIN_SECRET_LENGTH = 8  # a shorter value is a switch such as "1" or "true"

# Names of environment variables, recipe keys and flags, in upper case and with underscores.
MAYBE_SECRET_NAME = re.compile(r"(^|_)(TOKEN|(API)?KEY|SECRET|PASSWORD|PASSWD|CREDENTIALS?)(_|$)")
SURELY_SECRET_NAME = re.compile(
    r"(^|_)((HF|HUB|API|AUTH|ACCESS|SESSION)_TOKEN|(API|ACCESS|SECRET|PRIVATE)_?KEY|SECRET|PASSWORD|PASSWD)$"
)
VOCABULARY_NAME = re.compile(r"(^|_)(BOS|EOS|EOT|PAD|UNK|SEP|CLS|MASK|START|END|STOP|IMAGE|SPECIAL)_TOKEN")
# A stretch that nobody would type as a word: letters mixed with digits, or very many letters.
RANDOM_STRETCH = re.compile(r"(?=[a-z]*\d)(?=\d*[a-z])[a-z\d]{8,}|[a-z]{20,}", re.IGNORECASE)

HUB_TOKEN = re.compile(r"(?<![A-Za-z0-9])hf_[A-Za-z0-9]{30,}")
URL_CREDENTIALS = re.compile(r"""(?<=://)(?:[^/\s:@"',]*:[^/\s"]+|[\w-]{20,})(?=@)""")  # user:password, or a token
URL_PARAMETER = re.compile(
    r"[?&](?P<name>[\w-]{0,30}?(?:token|key|secret|password|sig|signature|credential))=(?P<value>[\w%.~+/=:-]{8,})",
    re.IGNORECASE,
)
RECIPE_ENTRY = re.compile(r"""(?<![\w-])(?P<name>[\w-]+)["']?[ \t]*[:=](?=[ \t]*["'\[]?(?P<value>[^\s"',\]}]+))""")


def is_secret(name: str, value: str) -> bool:
    """Whether an environment variable may hold a secret, and so must not be saved."""
    return bool(MAYBE_SECRET_NAME.search(name.upper())) or mask(value, secrets_in_urls(value)) != value


def names_a_secret(name: str, value: str) -> bool:
    """Whether the value of this variable, recipe key or flag is a real secret."""
    name = name.upper().replace("-", "_")
    if len(value) < MIN_SECRET_LENGTH or not MAYBE_SECRET_NAME.search(name):
        return False
    if os.path.exists(value):  # a path, such as HF_TOKEN_PATH's, only says where the secret is kept
        return False
    if SURELY_SECRET_NAME.search(name):
        return True
    return not VOCABULARY_NAME.search(name) and bool(RANDOM_STRETCH.search(value))


def is_secret_parameter(match: re.Match[str]) -> bool:
    """For a match of URL_PARAMETER."""
    return names_a_secret(match["name"], match["value"]) or bool(RANDOM_STRETCH.search(match["value"]))


def secrets_in_urls(text: str) -> list[str]:
    parameters = [match["value"] for match in URL_PARAMETER.finditer(text) if is_secret_parameter(match)]
    return parameters + URL_CREDENTIALS.findall(text)


def secrets_in_environment() -> list[str]:
    secrets = []
    for name, value in os.environ.items():
        secrets += [value] if names_a_secret(name, value) else secrets_in_urls(value)
    return secrets


def secrets_in_recipe(text: str) -> list[str]:
    """The recipe need not be valid YAML."""
    entries = RECIPE_ENTRY.finditer(text)
    secrets = [entry["value"] for entry in entries if names_a_secret(entry["name"], entry["value"])]
    return secrets + secrets_in_urls(text)


def secrets_in_flags(arguments: list[str]) -> list[str]:
    """The values of flags such as --hub_token."""
    secrets = []
    for argument, next_argument in pairwise([*arguments, ""]):
        name, equals, inline_value = argument.partition("=")
        value = inline_value if equals else next_argument
        takes_value = equals or (name.startswith("--") and not value.startswith("--"))
        if takes_value and names_a_secret(name, value):
            secrets.append(value)
    return secrets


def mask(text: str, secrets: Collection[str]) -> str:
    """Mask the `secrets`, and any Hugging Face token. It suits output with the user's data, whose URLs must stay."""
    for secret in sorted(secrets, key=len, reverse=True):  # one may contain another
        if len(secret) >= MIN_SECRET_LENGTH:
            text = text.replace(secret, MASK)
        else:  # short credentials could be any word, but for their place in a URL
            text = text.replace(f"://{secret}@", f"://{MASK}@")
    return HUB_TOKEN.sub(MASK, text)


def redact(message: str, secrets: Iterable[str] = ()) -> str:
    """For an error message. It also masks the secrets in this process's environment, and those in any URL."""
    return mask(message, [*secrets, *secrets_in_environment(), *secrets_in_urls(message)])
