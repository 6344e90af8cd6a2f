"""CSV and TSV files as spreadsheets save them: with any common delimiter, and perhaps a title above the header."""

import csv
import itertools
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from typing import NamedTuple, TextIO

from zeroloop.dataset.readers.text import read_lines
from zeroloop.dataset.record import MAX_ROW_CHARACTERS, BadRow, dict_without_conflicts, normalize_name

DELIMITERS = ",\t;|"
NO_DELIMITER = "\x1f"  # a control character that text does not contain, so that each line is one cell
HEADER_SEARCH_LINES = 30
HEADER_SEARCH_CHARACTERS = 65536  # of each line


@dataclass
class TableFormat:
    lines_above_header: int = 0
    delimiter: str = ","
    space_after_delimiter: bool = False  # as in: a, b
    quotes_are_text: bool = False


class HeaderCandidate(NamedTuple):
    """One line, split by one delimiter."""

    line_index: int
    delimiter: str
    num_cells: int
    num_known_columns: int
    inside_quotes: bool  # the line is part of a quoted cell that spans several lines

    def score(self) -> tuple[bool, int, int, int]:
        """Prefer a line outside quotes, then more known column names, then an earlier line, then more cells."""
        if not self.num_known_columns:
            return False, 0, 0, self.num_cells
        return not self.inside_quotes, self.num_known_columns, -self.line_index, self.num_cells


def read_csv(file: TextIO, known_columns: Collection[str]) -> Iterator[tuple[int, dict[str, str] | BadRow]]:
    """Yield (line number, row). A malformed row is yielded as a BadRow, or raised if it ran into later rows."""
    csv.field_size_limit(max(csv.field_size_limit(), MAX_ROW_CHARACTERS))
    table = detect_format(file, known_columns)
    reader = csv.reader(
        lines_from(file, table.lines_above_header),
        delimiter=table.delimiter,
        skipinitialspace=table.space_after_delimiter,
        quoting=csv.QUOTE_NONE if table.quotes_are_text else csv.QUOTE_MINIMAL,
        strict=True,
    )
    header: list[str] = []
    while True:
        first_line = table.lines_above_header + reader.line_num + 1
        try:
            cells = next(reader, None)
        except csv.Error as error:
            problem = f"the row is cut short, or its quotes do not pair up ({error}). Double a quote inside a cell."
            last_line = table.lines_above_header + reader.line_num
            if last_line > first_line:  # an open quote swallowed later rows, so skipping would lose them uncounted
                raise BadRow(f"line {first_line}: {problem}") from None
            yield first_line, BadRow(problem)
            continue

        if cells is None:
            return
        if is_blank(cells) or cells == ["```"]:  # a table that was pasted from a chatbot ends in a code fence
            continue
        if not header:
            header = [normalize_name(cell) for cell in cells]
        elif not repeats_header(cells, header):
            yield first_line, make_row(header, cells, table.delimiter)


def lines_from(file: TextIO, start: int) -> Iterator[str]:
    return itertools.islice(read_lines(file), start, None)


def is_blank(cells: list[str]) -> bool:
    return not any(cell.strip() for cell in cells)


def repeats_header(cells: list[str], header: list[str]) -> bool:
    """Concatenated files repeat their header. With only one column, such a line could be real data, and is kept."""
    return len(header) > 1 and [normalize_name(cell) for cell in cells] == header


def make_row(header: list[str], cells: list[str], delimiter: str) -> dict[str, str] | BadRow:
    # Spreadsheets leave unnamed columns at the end, which a row need not have.
    num_columns = max((index + 1 for index, name in enumerate(header) if name), default=0)
    extra_cells = cells[len(header) :]
    if len(cells) < num_columns or not is_blank(extra_cells):
        return BadRow(
            f"the row has {len(cells)} cells, but the header has {num_columns} ({', '.join(header[:num_columns])}). "
            f"Complete a row that was cut short, and put quotes around a cell that contains {delimiter!r}."
        )
    try:
        return dict_without_conflicts((name, cell) for name, cell in zip(header, cells, strict=False) if name)
    except BadRow as error:
        return error


def detect_format(file: TextIO, known_columns: Collection[str]) -> TableFormat:
    """Find the header and the delimiter together: they are the pair that gives the most known column names."""
    top_lines = [line[:HEADER_SEARCH_CHARACTERS] for line in itertools.islice(read_lines(file), HEADER_SEARCH_LINES)]
    if not top_lines:
        return TableFormat()

    candidates = list(header_candidates(top_lines, known_columns))
    best = max(candidates, key=HeaderCandidate.score)
    if not best.num_known_columns:  # take the first line, so that the later error lists the names in it
        first_line_candidates = [candidate for candidate in candidates if candidate.line_index == 0]
        best = max(first_line_candidates, key=HeaderCandidate.score)

    header_line = top_lines[best.line_index]
    delimiter = best.delimiter
    if delimiter not in header_line:  # there is one column, so a comma in a row is text
        delimiter = NO_DELIMITER
    num_delimiters = header_line.count(delimiter)
    return TableFormat(
        lines_above_header=best.line_index,
        delimiter=delimiter,
        space_after_delimiter=num_delimiters > 0 and header_line.count(f"{delimiter} ") == num_delimiters,
        quotes_are_text=delimiter == "\t" and is_unquoted_tsv(file, best.line_index),
    )


def header_candidates(lines: list[str], known_columns: Collection[str]) -> Iterator[HeaderCandidate]:
    quotes_above = 0
    for line_index, line in enumerate(lines):
        inside_quotes = quotes_above % 2 == 1
        for delimiter in DELIMITERS:
            reader = csv.reader([line.replace("\0", "")], delimiter=delimiter, skipinitialspace=True)
            names = [normalize_name(cell) for cell in next(reader, [])]
            known_names = {name for name in names if name in known_columns}
            yield HeaderCandidate(line_index, delimiter, len(names), len(known_names), inside_quotes)
        quotes_above += line.count('"')


def is_unquoted_tsv(file: TextIO, lines_above_header: int) -> bool:
    """Whether quotes are plain text here: every line has as many tabs, and CSV's quoting rules fail or merge lines."""
    tab_counts = {line.count("\t") for line in lines_from(file, lines_above_header) if line.strip()}
    if len(tab_counts) > 1:
        return False
    reader = csv.reader(lines_from(file, lines_above_header), delimiter="\t", strict=True)
    try:
        return any(reader.line_num != row_number for row_number, _ in enumerate(reader, 1))
    except csv.Error:
        return True
