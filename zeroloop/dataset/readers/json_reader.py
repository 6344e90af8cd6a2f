"""JSON files, read as a stream: one row a line, indented rows, or an array of any size."""

import json
import re
from collections.abc import Iterator
from typing import TextIO

from zeroloop.dataset.record import (
    MAX_ROW_CHARACTERS,
    BadRow,
    Json,
    check_limits,
    dict_without_conflicts,
    excerpt,
    row_too_deep,
    row_too_long,
)

BLOCK_CHARACTERS = 2**20  # read from the file at a time
BUFFER_END_MARGIN = 16  # a syntax error this close to the buffer's end may only mean that the row goes on beyond it
SEARCH_OVERLAP = 1024  # characters that a search keeps when it refills the buffer, in case a match spans the boundary

# What may come between rows: white space, commas, the marks left by concatenating files, comments and code fences.
SEPARATOR = re.compile(r"(?:[\s,\ufeff\x1a]+|(?://|#)[^\n]*\n|```\w*)*")
# The start of an array that is one conversation, not a list of rows. `datasets` writes the content before the role.
CONTENT_FIELD = r'"(?:content|value)"\s*:\s*"[^"\\]*(?:\\.[^"\\]*)*"\s*,\s*'
MESSAGE_LIST = re.compile(rf'\[\s*\{{\s*(?:{CONTENT_FIELD})?"(?:role|from)"\s*:\s*"(?:system|user|human)"')


class VerbatimFloat(float):
    """A float that prints as it was written, so that an answer of 1.50 is not trained as 1.5."""

    def __init__(self, text: str) -> None:
        self.text = text

    def __str__(self) -> str:
        return self.text


DECODER = json.JSONDecoder(object_pairs_hook=dict_without_conflicts, parse_float=VerbatimFloat)


def read_json(file: TextIO) -> Iterator[tuple[int, Json]]:
    """Yield (line number, row). A malformed row is yielded as a BadRow, or raised if the next row cannot be found."""
    stream = JsonStream(file)
    in_array = False
    while character := stream.peek():
        outer_bracket = "]" if in_array else "["
        if character == outer_bracket and not stream.match(MESSAGE_LIST):
            in_array = not in_array
            stream.advance_to(stream.position + 1)
            continue

        line_number = stream.line_number
        try:
            row = stream.read_value()
        except BadRow as error:
            if not stream.skip_to_next_row():
                raise BadRow(f"line {line_number}: {error}") from None
            row = error
            if in_array and not stream.peek():
                in_array = False  # the file ends inside this row, so the missing bracket is not a second error
        yield line_number, row

    if in_array:
        yield stream.line_number, BadRow("the file ends before its array does, so it was cut short. Save it again.")


def parse_if_string(value: Json, description: str) -> Json:
    """Decode a list or object that is stored as a JSON string, as in CSV cells and ShareGPT files."""
    if not isinstance(value, str):
        return value
    if not value.strip():
        return None
    try:
        parsed = DECODER.decode(value)
    except RecursionError:
        raise row_too_deep() from None
    except ValueError as error:
        raise BadRow(f"{description} must be JSON, but {excerpt(value)} is not ({error}).") from None
    check_limits(parsed)
    return parsed


class JsonStream:
    """A cursor in a buffered file, which keeps track of its line number and indentation."""

    def __init__(self, file: TextIO) -> None:
        self.file = file
        self.buffer = ""
        self.position = 0  # of the cursor, in the buffer
        self.line_number = 1
        self.indent: str | None = ""  # the white space before the cursor on its line; None if there is other text

    def refill(self) -> bool:
        """Drop what has been consumed, and read more. Returns False at the end of the file."""
        unread = len(self.buffer) - self.position
        block = self.file.read(max(BLOCK_CHARACTERS, unread))  # doubling keeps the time for a long row linear
        if not block:
            return False
        self.buffer = self.buffer[self.position :] + block
        self.position = 0
        return True

    def advance_to(self, position: int) -> None:
        consumed = self.buffer[self.position : position]
        _, newline, last_line = consumed.rpartition("\n")
        if last_line.strip():
            self.indent = None
        elif newline:
            self.indent = last_line
        elif self.indent is not None:
            self.indent += last_line
        self.line_number += consumed.count("\n")
        self.position = position

    def match(self, pattern: re.Pattern[str]) -> re.Match[str] | None:
        return pattern.match(self.buffer, self.position)

    def peek(self) -> str:
        """Skip any separators, and return the next character. Returns "" at the end of the file."""
        while True:
            if separator := self.match(SEPARATOR):
                self.advance_to(separator.end())
            unread = len(self.buffer) - self.position
            if unread >= BLOCK_CHARACTERS // 2 or not self.refill():
                return self.buffer[self.position : self.position + 1]

    def read_value(self) -> Json:
        """Decode the value at the cursor, and move past it."""
        while True:
            try:
                value, end = DECODER.raw_decode(self.buffer, self.position)
            except RecursionError:
                raise row_too_deep() from None
            except json.JSONDecodeError as error:
                near_buffer_end = error.pos > len(self.buffer) - BUFFER_END_MARGIN
                if near_buffer_end or error.msg.startswith("Unterminated"):
                    if len(self.buffer) - self.position > MAX_ROW_CHARACTERS:
                        raise row_too_long() from None
                    if self.refill():
                        continue
                raise self.syntax_error(error) from None
            except ValueError as error:  # Python refuses an integer of thousands of digits
                raise BadRow(f"the row cannot be read ({error}).") from None
            self.advance_to(end)
            return value

    def syntax_error(self, error: json.JSONDecodeError) -> BadRow:
        problem = error.msg.removesuffix(" at")
        line_number = self.line_number + self.buffer.count("\n", self.position, error.pos)
        context = self.buffer[max(self.position, error.pos - 30) : error.pos + 10]
        return BadRow(
            f"the row is cut short or is not valid JSON ({problem} on line {line_number}, "
            f"near {excerpt(context)}). Fix it."
        )

    def skip_to_next_row(self) -> bool:
        """After a malformed row, move to the next line with the same indentation, or to the end of the file.

        Returns False if the malformed row does not start its line, since the next row then cannot be found.
        """
        if self.indent is None:
            return False
        row_start = re.compile(rf"\n{re.escape(self.indent)}(?=[^\s\]}}])")
        while True:
            if match := row_start.search(self.buffer, self.position):
                self.advance_to(match.end())
                return True
            self.advance_to(max(self.position, len(self.buffer) - SEARCH_OVERLAP))
            if not self.refill():
                self.advance_to(len(self.buffer))
                return True
