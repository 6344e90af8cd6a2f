"""Tables, whether CSV or a workbook's sheet: which line is the header, and which column each cell belongs to.

Every line that is not blank becomes a row, is refused, or is named in a notice.
"""

import re
from collections import defaultdict
from collections.abc import Collection

from zeroloop.config import notice
from zeroloop.dataset.columns import DEFAULT_COLUMNS
from zeroloop.dataset.record import BadRow, dict_without_conflicts, excerpt, normalize_name

DELIMITERS = ",\t;|"
HEADER_SEARCH_LINES = 30
MAX_NAME_CHARACTERS = 64  # a line with a longer cell is not suspected of being a header
MAX_LISTED_LINES = 10  # in one notice

# Columns that make no example by themselves, unlike `text` and `messages`.
PARTIAL_COLUMNS = {name for part in ("prompt", "query", "response", "system") for name in DEFAULT_COLUMNS[part]}


def is_blank(cells: list[str]) -> bool:
    return count_filled(cells) == 0


def count_filled(cells: list[str]) -> int:
    return sum(1 for cell in cells if cell.strip())


def known_names(cells: list[str], known_columns: Collection[str]) -> set[str]:
    return {name for name in map(normalize_name, cells) if name in known_columns}


def count_known(cells: list[str], known_columns: Collection[str]) -> int:
    return len(known_names(cells, known_columns))


def find_header(top_rows: list[list[str]], known_columns: Collection[str]) -> int | None:
    """The index of the first row that has a known column's name and is not a title. None if there is none."""
    candidates = [index for index, cells in enumerate(top_rows) if count_known(cells, known_columns)]
    if not candidates:
        return None
    header = candidates[0]
    for later in candidates[1:]:
        if is_title_above(top_rows, header, later, known_columns):
            header = later

    # Under a header of unknown names, a row may have a cell such as "text". The rows above it show what it is.
    width = count_filled(top_rows[header])
    has_other_cells = width > count_known(top_rows[header], known_columns)
    rows_above = top_rows[:header]
    if has_other_cells and len(rows_above) > 1 and all(count_filled(cells) == width for cells in rows_above):
        return None
    return header


def is_title_above(top_rows: list[list[str]], first: int, later: int, known_columns: Collection[str]) -> bool:
    """Whether the row `first` is a title that happens to have a column's name in it, and `later` is the header."""
    names = known_names(top_rows[first], known_columns)
    if len(names) > 1 or count_known(top_rows[later], known_columns) == 1:
        return False
    if names <= PARTIAL_COLUMNS:  # such as "System,Helpdesk"
        return True
    has_rows_of_its_own = count_filled(top_rows[first + 1]) == count_filled(top_rows[first]) > 1
    is_single_column = count_filled(top_rows[first]) == 1 and not all(map(is_blank, top_rows[first + 1 : later]))
    if has_rows_of_its_own or is_single_column:
        return False

    # A title is narrower than its table.
    width = count_filled(top_rows[later])
    is_narrow_above = all(count_filled(cells) < width for cells in top_rows[first:later])
    rows_below = [cells for cells in top_rows[later + 1 :] if not is_blank(cells)]
    num_wide_below = sum(len(cells) >= width for cells in rows_below)
    return is_narrow_above and num_wide_below > len(rows_below) / 2


class Table:
    """Turns cells into rows, from the header down. `unit` is what the file's numbers count: "line" or "row"."""

    def __init__(self, label: str, unit: str, known_columns: Collection[str]) -> None:
        self.label = label
        self.unit = unit
        self.known_columns = known_columns
        self.header: list[str] = []
        self.numbers_by_remark: dict[str, list[int]] = defaultdict(list)

    def pass_over_title(self, number: int) -> None:
        self.numbers_by_remark["passed over, as a title above the header"].append(number)

    def read_row(self, number: int, cells: list[str]) -> dict[str, str] | BadRow | None:
        """None for a header or a blank line. Raises if the columns of the rows that follow are in doubt."""
        if is_blank(cells):
            return None
        names = [normalize_name(cell) for cell in cells]
        if not self.header:
            self.header = names
            return None
        if self.repeats_header(names):
            self.header = names
            self.numbers_by_remark["read as a header, which names the columns of the rows below it"].append(number)
            return None
        self.check_is_no_other_header(number, names)
        return self.make_row(number, cells)

    def repeats_header(self, names: list[str]) -> bool:
        """Joined files repeat their header, in any order. With only one column, such a line could be real data."""
        return len(self.header) > 1 and sorted(filter(None, names)) == sorted(filter(None, self.header))

    def check_is_no_other_header(self, number: int, names: list[str]) -> None:
        """Files with different columns may have been joined. Read as a row, the second header would shift the rest."""
        if len(self.header) == 1:  # each line is one cell, whatever delimiters it holds
            names = [normalize_name(name) for name in re.split(f"[{DELIMITERS}]", names[0])]
        column_names = {name for name in names if name and (name in self.known_columns or name in self.header)}
        if not column_names:
            return
        used_columns = {index: name for index, name in enumerate(self.header) if name in self.known_columns}
        used_names = set(used_columns.values())
        used_cells = [name for index, name in enumerate(names) if index in used_columns]

        has_all_used_names = len(used_names) > 1 and used_names <= column_names
        has_names_in_used_cells = len(column_names) > 1 and bool(used_cells) and set(used_cells) <= column_names
        if len(self.header) > 1 and (has_all_used_names or has_names_in_used_cells):
            raise BadRow(
                f"{self.unit} {number}: {excerpt(names)} may be a row, or the header of a table with other columns. "
                "Give each table a file of its own. If it is a row, save the data as JSON Lines."
            )
        if all(len(name) <= MAX_NAME_CHARACTERS for name in names):
            self.numbers_by_remark["read as a row, though it holds a column's name as a header would"].append(number)

    def make_row(self, number: int, cells: list[str]) -> dict[str, str] | BadRow:
        # Spreadsheets leave unnamed columns at the end, which a row need not have.
        num_columns = max((index + 1 for index, name in enumerate(self.header) if name), default=0)
        extra_cells = cells[len(self.header) :]
        if len(cells) < num_columns or not is_blank(extra_cells):
            columns = ", ".join(self.header[:num_columns])
            return BadRow(
                f"the row has {len(cells)} cells, but the header has {num_columns} ({columns}). "
                "Complete a row that was cut short, and put quotes around a cell that contains the delimiter."
            )

        named_cells = []
        for index, (name, cell) in enumerate(zip(self.header, cells, strict=False)):
            if name:
                named_cells.append((name, cell))
            elif cell.strip():
                self.numbers_by_remark[f"column {index + 1} is passed over, since it has no name"].append(number)
        try:
            return dict_without_conflicts(named_cells)
        except BadRow as error:
            return error

    def report(self) -> None:
        """Call it however the reading ends: `max_samples_per_dataset` stops that early."""
        for remark, numbers in self.numbers_by_remark.items():
            unit = self.unit if len(numbers) == 1 else f"{self.unit}s"
            listed = ", ".join(map(str, numbers[:MAX_LISTED_LINES]))
            if len(numbers) > MAX_LISTED_LINES:
                listed += f" and {len(numbers) - MAX_LISTED_LINES:,} more"
            notice(f"{self.label}, {unit} {listed}: {remark}.")
