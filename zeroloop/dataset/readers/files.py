"""Reading a data file: choose the reader by the file's suffix and content, and yield each row with its location."""

import itertools
import re
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import TextIO

from zeroloop.config import UserError
from zeroloop.dataset.readers.arrow_reader import number_rows, read_arrow, read_parquet
from zeroloop.dataset.readers.csv_reader import read_csv
from zeroloop.dataset.readers.json_reader import read_json
from zeroloop.dataset.readers.text import COMPRESSED_SUFFIXES, SNIFF_SIZE, SUFFIXES, open_text, read_errors, read_lines
from zeroloop.dataset.readers.xlsx_reader import read_xlsx
from zeroloop.dataset.record import BadRow, Json, normalize_name

STARTS_LIKE_JSON = re.compile(r'(\[\s*)?\{\s*"')


def data_suffix(path: Path) -> str:
    """The suffix in lower case, ignoring a final .gz, .bz2, .xz or .zst."""
    name = Path(path.name.lower())
    if name.suffix in COMPRESSED_SUFFIXES:
        name = Path(name.stem)
    return name.suffix


def read_file(path: Path, known_columns: Collection[str], released_rules: bool = False) -> Iterator[tuple[str, Json]]:
    """Yield (location, row), such as ("line 3", {...}). A malformed row is yielded as a BadRow, so it can be skipped.

    `known_columns` are the names that a column may have. They tell a table's header from a title above it.
    `released_rules` is for a run that an earlier release began: see released.py.
    """
    try:
        if data_suffix(path) == ".parquet":
            yield from number_rows(read_parquet(path))
        elif data_suffix(path) == ".arrow":
            yield from number_rows(read_arrow(path))
        elif data_suffix(path) == ".xlsx":
            yield from read_xlsx(path, known_columns)
        else:
            with open_text(path, released_rules) as file:
                rows = read_text_file(file, path, known_columns, released_rules)
                located_rows = ((f"line {line_number}", row) for line_number, row in rows)
                yield from unwrap_rows(located_rows, known_columns)
    except BadRow as error:  # a reader raises it, instead of yielding it, if it cannot find the next row
        raise UserError(f"{path}, {error}") from None
    except read_errors() as error:
        raise UserError(f"Cannot read {path}: {error}. If it is damaged or cut short, copy it again.") from None


def read_text_file(
    file: TextIO, path: Path, known_columns: Collection[str], released_rules: bool
) -> Iterator[tuple[int, Json]]:
    """The rows of a JSON, CSV or plain text file, each with its line number."""
    start = file.read(SNIFF_SIZE).lstrip()
    file.seek(0)
    suffix = data_suffix(path)
    if suffix in (".csv", ".tsv"):
        return read_csv(file, known_columns, str(path), released_rules)
    if suffix == ".txt":
        if STARTS_LIKE_JSON.match(start):
            return read_json(file)
        if has_tsv_header(file, known_columns):  # a spreadsheet that is saved as "Unicode text"
            return read_csv(file, known_columns, str(path), released_rules)
        return read_plain_text(file)
    if suffix in SUFFIXES or start.startswith(("{", "[")):
        return read_json(file)
    raise UserError(f"The format of {path} is unknown. Save it as one of {', '.join(SUFFIXES)}.")


def has_tsv_header(file: TextIO, known_columns: Collection[str]) -> bool:
    cells = next(read_lines(file), "").split("\t")
    return sum(normalize_name(cell) in known_columns for cell in cells) > 1


def read_plain_text(file: TextIO) -> Iterator[tuple[int, Json]]:
    """A row for each line that is not blank."""
    for line_number, line in enumerate(read_lines(file), 1):
        if line.strip():
            yield line_number, {"text": line.rstrip()}


def unwrap_rows(rows: Iterator[tuple[str, Json]], known_columns: Collection[str]) -> Iterator[tuple[str, Json]]:
    """If the file is a single object like {"version": 2, "data": [...]}, the rows in its list. Otherwise `rows`."""
    first_rows = list(itertools.islice(rows, 2))
    if len(first_rows) == 1:
        _, wrapper = first_rows[0]
        if isinstance(wrapper, dict) and not any(normalize_name(name) in known_columns for name in wrapper):
            lists = [value for value in wrapper.values() if is_list_of_objects(value)]
            if len(lists) == 1:
                return ((f"row {number}", row) for number, row in enumerate(lists[0], 1))
    return itertools.chain(first_rows, rows)


def is_list_of_objects(value: Json) -> bool:
    return isinstance(value, list) and len(value) > 0 and isinstance(value[0], dict)
