"""JSON rows, read as a stream, whether they stand one a line, indented, or in an array of any size."""

import json
import re
from collections.abc import Iterator
from typing import Any, TextIO

from zeroloop.dataset.record import MAX_ROW_CHARACTERS, BadRow, check_limits, shown, too_deep, too_large, unique

BLOCK = 2**20
# Between rows: commas, comments, a chatbot's code fence, and the marks that joining files leaves.
GAP = re.compile(r"(?:[\s,\ufeff\x1a]+|(?://|#)[^\n]*\n|```\w*)*")
# A list that is one conversation, not a list of rows. `datasets` writes a message's content before its role.
CONTENT = r'"(?:content|value)"\s*:\s*"[^"\\]*(?:\\.[^"\\]*)*"\s*,\s*'
MESSAGES = re.compile(rf'\[\s*\{{\s*(?:{CONTENT})?"(?:role|from)"\s*:\s*"(?:system|user|human)"')


class Decimal(float):
    """A number that remembers how it was written, so that an answer of 1.50 is not trained as 1.5."""

    def __init__(self, written: str) -> None:
        self.written = written

    def __str__(self) -> str:
        return self.written


DECODER = json.JSONDecoder(object_pairs_hook=unique, parse_float=Decimal)


def embedded(value: Any, what: str) -> Any:
    """A list or object, which a table or a ShareGPT file holds as JSON in a string."""
    if not isinstance(value, str):
        return value
    try:
        parsed = DECODER.decode(value) if value.strip() else None
    except RecursionError:
        raise too_deep() from None
    except ValueError as error:
        raise BadRow(f"{what} must be JSON, but {shown(value)} is not ({error}).") from None
    check_limits(parsed)
    return parsed


class Stream:
    """A window on the file, and the line on which the next character stands."""

    def __init__(self, file: TextIO) -> None:
        self.file, self.text, self.at, self.line = file, "", 0, 1
        self.indent: str | None = ""  # what precedes the next character on its line, if that is blank

    def refill(self) -> bool:
        more = self.file.read(max(BLOCK, len(self.text) - self.at))
        if more:
            self.text, self.at = self.text[self.at :] + more, 0
        return bool(more)

    def move(self, to: int) -> None:
        passed = self.text[self.at : to]
        _, newline, last = passed.rpartition("\n")
        before = "" if newline else self.indent
        self.indent = None if before is None or last.strip() else before + last
        self.at, self.line = to, self.line + passed.count("\n")

    def match(self, pattern: re.Pattern[str]) -> re.Match[str] | None:
        return pattern.match(self.text, self.at)

    def peek(self) -> str:
        """The next character that is not part of a gap, or nothing at the end of the file."""
        while True:
            gap = self.match(GAP)
            self.move(gap.end() if gap else self.at)
            if len(self.text) - self.at >= BLOCK // 2 or not self.refill():
                return self.text[self.at : self.at + 1]

    def value(self) -> Any:
        while True:
            try:
                value, end = DECODER.raw_decode(self.text, self.at)
            except RecursionError:
                raise too_deep() from None
            except json.JSONDecodeError as error:
                if error.msg.startswith("Unterminated") or error.pos > len(self.text) - 16:  # the window's end
                    if len(self.text) - self.at > MAX_ROW_CHARACTERS:
                        raise too_large() from None
                    if self.refill():
                        continue
                line = self.line + self.text.count("\n", self.at, error.pos)
                near = self.text[max(self.at, error.pos - 30) : error.pos + 10]
                raise BadRow(
                    f"the row is cut short or is not valid JSON ({error.msg.removesuffix(' at')} on line {line}, "
                    f"near {shown(near)}). Mend it."
                ) from None
            except ValueError as error:  # an integer of thousands of digits
                raise BadRow(f"the row cannot be read ({error}).") from None
            self.move(end)
            return value

    def skip_row(self) -> bool:
        """Move to the next line that is indented like this broken row. False if rows do not start their lines."""
        if self.indent is None:
            return False
        start = re.compile(rf"\n{re.escape(self.indent)}(?=[^\s\]}}])")
        while not (found := start.search(self.text, self.at)):
            self.move(max(self.at, len(self.text) - 1024))
            if not self.refill():
                self.move(len(self.text))
                return True
        self.move(found.end())
        return True


def read_json(file: TextIO) -> Iterator[tuple[int, Any]]:
    """Each row with its first line. A broken row comes as its BadRow; one past which nothing can be read is raised."""
    stream, in_array = Stream(file), False
    while character := stream.peek():
        if character == ("]" if in_array else "[") and not stream.match(MESSAGES):
            in_array = not in_array
            stream.move(stream.at + 1)
            continue
        line = stream.line
        try:
            value = stream.value()
        except BadRow as error:
            if not stream.skip_row():
                raise BadRow(f"line {line}: {error}") from None
            value = error
            in_array = in_array and bool(stream.peek())  # a cut is reported once
        yield line, value
    if in_array:
        yield stream.line, BadRow("the file ends before its array does, so it was cut short. Save it again.")
