"""Finding text that a chat template was given and did not write.

No list of markers is involved: a text was written if all of it occurs in the output, in order. The template may add to
it, as JSON's escapes do, and may change its white space.
"""

import re
from collections.abc import Iterator

from zeroloop.dataset.chat.template import IMAGE_SENTINEL
from zeroloop.dataset.chat.turns import LOOKS_LIKE_MARKER
from zeroloop.dataset.record import Json

WORD = re.compile(r"\w+")
WORD_OR_SIGN = re.compile(r"\w+|\S")
MARKER = re.compile(LOOKS_LIKE_MARKER)
# These only give a text its structure, and a template writes that in its own way.
STRUCTURE = re.compile(f"</?think>|{IMAGE_SENTINEL}")


def is_written(text: str, output: str) -> bool:
    return text.strip() in output or occur_in_order(WORD_OR_SIGN.findall(STRUCTURE.sub(" ", text)), output)


def are_words_written(text: str, output: str) -> bool:
    """Like `is_written`, except that markers and punctuation may be missing."""
    return text.strip() in output or occur_in_order(WORD.findall(MARKER.sub(" ", text)), output)


def occur_in_order(pieces: list[str], output: str) -> bool:
    position = 0
    for piece in pieces:
        start = output.find(piece, position)
        if start < 0:
            return False
        position = start + len(piece)
    return True


def texts_in(value: Json) -> Iterator[str]:
    """Every string in a JSON value, without the keys."""
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from texts_in(item)


def descriptions_in(schema: Json) -> Iterator[str]:
    """The descriptions in a JSON schema, at any depth."""
    if isinstance(schema, list):
        for item in schema:
            yield from descriptions_in(item)
    elif isinstance(schema, dict):
        if isinstance(schema.get("description"), str):
            yield schema["description"]
        yield from descriptions_in(list(schema.values()))
