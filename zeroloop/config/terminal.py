"""Making users' text safe to print: a terminal must show it, and not obey it."""

import re
import sys

# All control characters but tab and newline, and those that reverse the direction of the text after them.
CONTROL_CHARACTER = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")


def printable(text: str) -> str:
    """The text with Python's escape, such as \\x1b, for each control character and any that the terminal lacks."""
    text = CONTROL_CHARACTER.sub(lambda match: match[0].encode("unicode_escape").decode(), text)
    encoding = sys.stdout.encoding or "utf-8"
    return text.encode(encoding, "backslashreplace").decode(encoding)
