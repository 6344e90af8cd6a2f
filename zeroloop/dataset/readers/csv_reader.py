"""CSV and TSV files as spreadsheets save them: with any common delimiter, and perhaps a title above the header."""

import csv
import itertools
import re
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from typing import TextIO

from zeroloop.dataset.readers.released import ReleasedTable, released_header
from zeroloop.dataset.readers.table import DELIMITERS, HEADER_SEARCH_LINES, Table, count_known, find_header, is_blank
from zeroloop.dataset.readers.text import read_lines
from zeroloop.dataset.record import MAX_ROW_CHARACTERS, BadRow

NO_DELIMITER = "\x1f"  # a control character that text does not contain, so that each line is one cell
HEADER_SEARCH_CHARACTERS = 65536  # of each line
CODE_FENCE = "```"  # a table that was pasted from a chatbot stands between two of these
NO_TITLE = re.compile(r'[\s,;|"]*|"?sep=.*\s*|```\w*\s*')  # empty cells, Excel's hint of the delimiter, or a code fence


@dataclass
class TableFormat:
    lines_above_header: int = 0
    delimiter: str = ","
    space_after_delimiter: bool = False  # as in: a, b
    quotes_are_text: bool = False


def read_csv(
    file: TextIO, known_columns: Collection[str], label: str, released_rules: bool = False
) -> Iterator[tuple[int, dict[str, str] | BadRow]]:
    """Yield (line number, row). A malformed row is yielded as a BadRow, or raised if it affects later rows."""
    csv.field_size_limit(max(csv.field_size_limit(), MAX_ROW_CHARACTERS))
    table_format = detect_format(file, known_columns, released_rules)
    table_class = ReleasedTable if released_rules else Table
    table = table_class(label, "line", known_columns)

    is_fenced = False
    for line_number, line in enumerate(itertools.islice(read_lines(file), table_format.lines_above_header), 1):
        is_fenced = is_fenced or line.startswith(CODE_FENCE)
        if not NO_TITLE.fullmatch(line):
            table.pass_over_title(line_number)

    try:
        for line_number, cells in read_cells(file, table_format):
            if cells == [CODE_FENCE] and (is_fenced or len(table.header) > 1 or released_rules):
                continue
            row = cells if isinstance(cells, BadRow) else table.read_row(line_number, cells)
            if row is not None:
                yield line_number, row
    finally:
        table.report()


def read_cells(file: TextIO, table_format: TableFormat) -> Iterator[tuple[int, list[str] | BadRow]]:
    """Yield (line number, cells) for the header and each row below it."""
    reader = csv.reader(
        lines_from(file, table_format.lines_above_header),
        delimiter=table_format.delimiter,
        skipinitialspace=table_format.space_after_delimiter,
        quoting=csv.QUOTE_NONE if table_format.quotes_are_text else csv.QUOTE_MINIMAL,
        strict=True,
    )
    while True:
        first_line = table_format.lines_above_header + reader.line_num + 1
        try:
            cells = next(reader, None)
        except csv.Error as error:
            problem = f"the row is cut short, or its quotes do not pair up ({error}). Double a quote inside a cell."
            last_line = table_format.lines_above_header + reader.line_num
            if last_line > first_line:  # an open quote swallowed later rows, so skipping would lose them uncounted
                raise BadRow(f"line {first_line}: {problem}") from None
            yield first_line, BadRow(problem)
            continue
        if cells is None:
            return
        yield first_line, cells


def lines_from(file: TextIO, start: int) -> Iterator[str]:
    return itertools.islice(read_lines(file), start, None)


def detect_format(file: TextIO, known_columns: Collection[str], released_rules: bool) -> TableFormat:
    """Find the header, and take the delimiter from it."""
    top_lines = [line[:HEADER_SEARCH_CHARACTERS] for line in itertools.islice(read_lines(file), HEADER_SEARCH_LINES)]
    if not top_lines:
        return TableFormat()

    delimiters = [likeliest_delimiter(line, known_columns) for line in top_lines]
    top_rows = [split(line, delimiter) for line, delimiter in zip(top_lines, delimiters, strict=True)]
    find = released_header if released_rules else find_header
    header_index = find(without_continued_cells(top_rows, top_lines), known_columns)
    if header_index is None:  # a stray quote in a title makes the lines below it look like part of a cell
        header_index = find(top_rows, known_columns)
    if header_index is None:  # take the first line, so that the later error lists the names in it
        header_index = next((index for index, cells in enumerate(top_rows) if not is_blank(cells)), 0)

    header_line = top_lines[header_index]
    delimiter = delimiters[header_index]
    if delimiter not in header_line:  # there is one column, so a comma in a row is text
        delimiter = NO_DELIMITER
    num_delimiters = header_line.count(delimiter)
    return TableFormat(
        lines_above_header=header_index,
        delimiter=delimiter,
        space_after_delimiter=num_delimiters > 0 and header_line.count(f"{delimiter} ") == num_delimiters,
        quotes_are_text=delimiter == "\t" and is_unquoted_tsv(file, header_index),
    )


def likeliest_delimiter(line: str, known_columns: Collection[str]) -> str:
    """The one that gives the most known column names, and among those the most cells."""

    def score(delimiter: str) -> tuple[int, int]:
        cells = split(line, delimiter)
        return count_known(cells, known_columns), len(cells)

    return max(DELIMITERS, key=score)


def split(line: str, delimiter: str) -> list[str]:
    return next(csv.reader([line.replace("\0", "")], delimiter=delimiter, skipinitialspace=True), [])


def without_continued_cells(rows: list[list[str]], lines: list[str]) -> list[list[str]]:
    """Blank out the lines that begin inside a quoted cell. They are no rows of their own."""
    kept = []
    quotes_above = 0
    for cells, line in zip(rows, lines, strict=True):
        inside_quotes = quotes_above % 2 == 1
        kept.append([] if inside_quotes else cells)
        quotes_above += line.count('"')
    return kept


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
