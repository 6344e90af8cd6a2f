"""One row of a source, as it was written, and where it stands."""

import json
import os
from collections.abc import Iterable, Mapping
from typing import Any

from zeroloop.config import UserError

MAX_ROW_CHARACTERS = 2**24  # about four million tokens
MAX_NESTING = 100


class BadRow(UserError):
    """A malformed row. Its file and line are added to the message, and `skip_bad_rows` skips it."""


def too_large() -> BadRow:
    return BadRow(f"the row is longer than the limit of {MAX_ROW_CHARACTERS:,} characters. Split it.")


def too_deep() -> BadRow:
    return BadRow(f"the row is nested deeper than the limit of {MAX_NESTING} levels. Flatten it.")


class Record(dict[str, Any]):
    """A row's columns, by their names in lower case, which may be asked for in any. A null is left out."""

    def __init__(self, values: Any, names: Mapping[str, str] | None = None) -> None:
        super().__init__(tidy({"messages": values} if isinstance(values, list) else values, "a row"))
        self.names = names or {}  # dataset_info.json's `columns` and `tags`
        self.notes: list[str] = []
        self.place, self.folders = "a row", [os.curdir]  # its file and line, and where its relative paths start
        self.files: dict[str, list[int] | None] = {}  # the images that were looked for, on which the cache depends

    def __missing__(self, name: str) -> Any:
        if name not in self:
            raise BadRow(f"the row has no {name}, only {', '.join(self) or 'nulls'}. Add it, or name another column.")
        return self[plain(name)]

    def __contains__(self, name: object) -> bool:
        return super().__contains__(plain(name))

    def get(self, name: str, default: Any = None) -> Any:
        return super().get(plain(name), default)

    def note(self, remark: str) -> None:
        """Count this row under `remark` in the report."""
        if remark not in self.notes:
            self.notes.append(remark)

    def drop(self, reason: str) -> list[Any]:
        """No sequences, so that `return record.drop(reason)` leaves the row out and counts it."""
        self.notes = [f"dropped, since {reason}"]
        return []


def plain(name: Any) -> str:
    """A key or role without the case, spaces and byte-order marks that editors leave in it."""
    return str(name).replace("\ufeff", "").strip().lower()


def tidy(values: Any, what: str) -> dict[str, Any]:
    if not isinstance(values, dict):
        raise BadRow(f"{what} must be an object with named fields, but this one is {shown(values)}.")
    return unique((plain(name), value) for name, value in values.items() if value is not None)


def unique(pairs: Iterable[tuple[str, Any]]) -> dict[str, Any]:
    found: dict[str, Any] = {}
    for name, value in pairs:
        if found.setdefault(name, value) is not value and found[name] != value:
            raise BadRow(f"{name!r} stands twice, as {shown(found[name])} and as {shown(value)}. Keep one.")
    return found


def shown(value: Any) -> str:
    text = json.dumps(value, ensure_ascii=False, default=str).encode(errors="replace").decode()
    return text if len(text) <= 60 else text[:57] + "..."


def check_limits(value: Any) -> int:
    """The characters in a row's strings, and the bytes of the images that it holds."""
    level, size, held = [value], 0, 0
    for _ in range(MAX_NESTING + 1):
        size += sum(len(item) for item in level if isinstance(item, str))
        held += sum(len(item) for item in level if isinstance(item, bytes))
        if size > MAX_ROW_CHARACTERS:
            raise too_large()
        nested = [item.values() if isinstance(item, dict) else item for item in level if isinstance(item, dict | list)]
        if not nested:
            return size + held
        level = [item for items in nested for item in items]
    raise too_deep()
