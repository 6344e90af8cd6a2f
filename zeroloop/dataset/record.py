"""A raw row of a dataset (`Record`), the error for a malformed one (`BadRow`), and the limits on a row's size.

Whatever is in a row is used, or named in the dataset report. No list of known keys decides that: a row and the objects
in it remember which of their fields were read, and `Record.unused_fields` gives the rest.
"""

import json
import os
import re
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, TypeAlias

from zeroloop.config import UserError
from zeroloop.config.urls import without_urls

# A value from a data file, of unknown shape: anything that JSON can hold, or bytes from a Parquet or Arrow file.
Json: TypeAlias = Any
# The `columns` and `tags` of LLaMA-Factory's dataset_info.json, such as {"prompt": "frage", "role_tag": "who"}.
ColumnMap: TypeAlias = Mapping[str, str]
# A file's [size, modification time], or None if there is no such file.
FileStamp: TypeAlias = list[int] | None

MAX_ROW_CHARACTERS = 2**24  # about four million tokens
MAX_NESTING = 100
BYTES_PER_LIST_ITEM = 8
MAX_EXCERPT_CHARACTERS = 60
PLAIN_NAME = re.compile(r"[\w.-]{1,60}")  # the report quotes any other
WARNING = "note: "  # starts a remark that the report prints as a notice


class BadRow(UserError):
    """A malformed row. The pipeline adds its file and line to the message, or skips it if `skip_bad_rows` is set."""


class Fields(dict[str, Json]):
    """A JSON object that remembers which of its fields were read. `kind` is what the report calls one of them."""

    def __init__(self, value: Json, description: str, kind: str) -> None:
        super().__init__(normalize_fields(value, description))
        self.kind = kind
        self.names_read: set[str] = set()

    def __getitem__(self, name: str) -> Json:
        self.names_read.add(name)
        return super().__getitem__(name)

    def get(self, name: str, default: Json = None) -> Json:
        self.names_read.add(name)
        return super().get(name, default)

    def items(self) -> Any:
        self.names_read.update(self)
        return super().items()

    def __iter__(self) -> Iterator[str]:
        """With this defined, a copy such as `{**record}` goes through `__getitem__`, and so counts as reading."""
        return super().__iter__()

    def peek(self, name: str) -> Json:
        """A field's value, to decide whether to use it. This does not count as reading it."""
        return super().__getitem__(name)

    def unread(self) -> list[str]:
        names = [name for name in self if name not in self.names_read and not is_empty_value(self.peek(name))]
        return [f"{self.kind} {name if PLAIN_NAME.fullmatch(name) else excerpt(name)}" for name in names]


class Record(Fields):
    """One row's columns. Column names are case-insensitive, and a column that holds null counts as absent.

    `values` is the row as it was read; a bare list is taken as its `messages`. `names` is its source's column map.
    """

    def __init__(self, values: Json, names: ColumnMap | None = None) -> None:
        if isinstance(values, list):
            values = {"messages": values}
        super().__init__(values, "a row", "column")
        self.column_map = names or {}
        self.notes: list[str] = []  # the remarks under which the dataset report counts this row
        self.location = "a row"  # its file and line, for error messages
        self.media_folders = [os.curdir]  # where a relative image path is looked up, in order
        self.image_stamps: dict[str, FileStamp] = {}  # every image path that was tried; the cache depends on them
        self.released_rules = False  # see released_rules.py
        self.nested: list[Fields] = []  # its messages, their parts and their tool calls
        self.num_tokens_cut = 0
        self.length_before_cut = 0

    def __missing__(self, name: str) -> Json:
        if name not in self:
            columns = ", ".join(self) or "nulls"
            raise BadRow(f"the row has no {name}, only {columns}. Add it, or name another column.")
        return self[normalize_name(name)]

    def __contains__(self, name: object) -> bool:
        return super().__contains__(normalize_name(name))

    def get(self, name: str, default: Json = None) -> Json:
        return super().get(normalize_name(name), default)

    def note(self, remark: str) -> None:
        """Count this row under `remark` in the dataset report."""
        if remark not in self.notes:
            self.notes.append(remark)

    def warn(self, remark: str) -> None:
        """Like `note`, for what is likely to spoil the trained model. The report prints it as a notice."""
        self.note(WARNING + remark)

    def count_cut(self, full_length: int, kept_length: int) -> None:
        """For the share of tokens that the report says are lost to `cutoff_len`."""
        self.num_tokens_cut += full_length - kept_length
        self.length_before_cut = max(self.length_before_cut, full_length)

    def fields_of(self, value: Json, description: str, kind: str) -> Fields:
        """An object within this row, such as a message. Its unread fields are reported with the row's."""
        fields = Fields(value, description, kind)
        self.nested.append(fields)
        return fields

    def unused_fields(self) -> list[str]:
        """Each field that holds something and was never read, such as "column id" or "message key score"."""
        return list(dict.fromkeys(name for fields in (self, *self.nested) for name in fields.unread()))

    def drop(self, reason: str) -> list[Any]:
        """Use as `return record.drop(reason)` in `encode`: the row gives no sequences, and the report says why."""
        self.notes = [f"dropped, since {reason}"]
        return []


def normalize_name(name: object) -> str:
    """A key or role in lower case, without the spaces and byte-order marks that editors leave in it."""
    return str(name).replace("\ufeff", "").strip().lower()


def normalize_fields(value: Json, description: str) -> dict[str, Json]:
    """A JSON object with its keys normalized and its nulls removed. `description` names it in an error."""
    if not isinstance(value, dict):
        raise BadRow(f"{description} must be an object with named fields, but this one is {excerpt(value)}.")
    return dict_without_conflicts((normalize_name(name), item) for name, item in value.items() if item is not None)


def dict_without_conflicts(pairs: Iterable[tuple[str, Json]]) -> dict[str, Json]:
    """Like `dict(pairs)`, except that a key with two different values is an error."""
    fields: dict[str, Json] = {}
    for name, value in pairs:
        first_value = fields.setdefault(name, value)
        if first_value is not value and first_value != value:  # `is` comes first, since NaN != NaN
            raise BadRow(f"{name!r} appears twice, as {excerpt(first_value)} and as {excerpt(value)}. Keep one.")
    return fields


def is_nan(value: Json) -> bool:
    """pandas writes an empty cell as NaN."""
    return isinstance(value, float) and value != value


def is_empty_value(value: Json) -> bool:
    return value is None or is_nan(value) or (isinstance(value, str | list | dict) and not value)


def excerpt(value: Json) -> str:
    """The start of a value as JSON, for an error message. A character that cannot be printed becomes `?`."""
    text = json.dumps(value, ensure_ascii=False, default=str)
    text = without_urls(text.encode(errors="replace").decode())
    if len(text) <= MAX_EXCERPT_CHARACTERS:
        return text
    return text[: MAX_EXCERPT_CHARACTERS - 3] + "..."


def row_too_long() -> BadRow:
    return BadRow(f"the row is longer than the limit of {MAX_ROW_CHARACTERS:,} characters. Split it.")


def row_too_deep() -> BadRow:
    return BadRow(f"the row is nested deeper than the limit of {MAX_NESTING} levels. Flatten it.")


def check_limits(row: Json) -> int:
    """Raise if a row is too long or too deeply nested. Returns about its size, with its images and its token ids."""
    num_characters = 0
    num_bytes = 0
    level = [row]  # the walk is breadth first, so that deep nesting cannot overflow the stack
    for _ in range(MAX_NESTING + 1):
        containers: list[Iterable[Json]] = []
        for item in level:
            if isinstance(item, str):
                num_characters += len(item)
            elif isinstance(item, bytes):
                num_bytes += len(item)
            elif isinstance(item, dict):
                containers.append(item.values())
            elif isinstance(item, list):
                num_bytes += BYTES_PER_LIST_ITEM * len(item)
                containers.append(item)
        if num_characters > MAX_ROW_CHARACTERS:
            raise row_too_long()
        if not containers:
            return num_characters + num_bytes
        level = [item for container in containers for item in container]
    raise row_too_deep()
