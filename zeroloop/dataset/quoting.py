"""Making users' text safe to print: it must not command the terminal, nor give away a secret."""

import re
import sys

# All control characters but tab and newline, and those that reverse the direction of the text after them.
CONTROL_CHARACTER = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")
# A password, a signature or a key can be in any part of a URL.
URL = re.compile(r'(?<![\w+.-])([A-Za-z][\w+.-]*://)[^\s"]+')


def printable(text: str) -> str:
    """The text with Python's escape, such as \\x1b, for each control character and any that the terminal lacks."""
    text = CONTROL_CHARACTER.sub(lambda match: match[0].encode("unicode_escape").decode(), text)
    encoding = sys.stdout.encoding or "utf-8"
    return text.encode(encoding, "backslashreplace").decode(encoding)


def without_urls(text: str) -> str:
    """The text with each URL cut down to its scheme."""
    return URL.sub(r"\1***", text)
