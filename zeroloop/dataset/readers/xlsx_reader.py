"""Excel workbooks. Each sheet is a table, and a notice says which sheets are read and which are passed over."""

from __future__ import annotations

import datetime
import itertools
import warnings
import zipfile
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, BinaryIO

from zeroloop.config import UserError, notice
from zeroloop.dataset.readers.table import HEADER_SEARCH_LINES, Table, find_header, is_blank
from zeroloop.dataset.readers.text import open_binary
from zeroloop.dataset.record import BadRow, Json

if TYPE_CHECKING:
    from openpyxl.cell.read_only import ReadOnlyCell
    from openpyxl.worksheet._read_only import ReadOnlyWorksheet

MAX_UNPACKED_BYTES = 2**30  # openpyxl holds all of a workbook's strings in memory
PLAIN_NUMBER_FORMATS = ("General", "0", "@")


def read_xlsx(path: Path, known_columns: Collection[str]) -> Iterator[tuple[str, Json]]:
    """Yield (location, row), with every cell as text."""
    with open_binary(path) as file:
        try:
            sheets = open_sheets(file, path)
            for sheet in choose_sheets(sheets, path, known_columns):
                table = Table(f"{path}, sheet {sheet.name!r}", "row", known_columns)
                try:
                    yield from read_sheet(sheet, table)
                finally:
                    table.report()
        except UserError:
            raise
        except Exception as error:  # openpyxl passes on the errors of zipfile, the XML parser and its own checks
            raise OSError(f"it is not an Excel workbook, or it has a password ({error})") from None


class Sheet:
    """One sheet, opened twice: openpyxl gives either the cells' values or their formulas."""

    def __init__(self, values: ReadOnlyWorksheet, formulas: ReadOnlyWorksheet) -> None:
        self.name: str = values.title
        self.is_hidden: bool = values.sheet_state != "visible"
        self.values = values
        self.formulas = formulas
        values.reset_dimensions()  # some programs state too small a size, and openpyxl would stop there
        formulas.reset_dimensions()

    def top_rows(self) -> list[list[str]]:
        rows = itertools.islice(self.values.iter_rows(), HEADER_SEARCH_LINES)
        return [[cell_text(cell) for cell in cells] for cells in rows]


def open_sheets(file: BinaryIO, path: Path) -> list[Sheet]:
    import openpyxl  # slow to import, and few datasets need it

    unpacked_bytes = sum(member.file_size for member in zipfile.ZipFile(file).infolist())
    if unpacked_bytes > MAX_UNPACKED_BYTES:
        raise UserError(f"{path} unpacks to more than the limit of {MAX_UNPACKED_BYTES:,} bytes. Save it as CSV.")
    warnings.filterwarnings("ignore", module="openpyxl")  # about styles and features that it would not save again
    values = openpyxl.load_workbook(file, read_only=True, data_only=True)
    formulas = openpyxl.load_workbook(file, read_only=True)
    return [Sheet(*pair) for pair in zip(values.worksheets, formulas.worksheets, strict=True)]


def choose_sheets(sheets: list[Sheet], path: Path, known_columns: Collection[str]) -> list[Sheet]:
    """The visible sheets with a known column. If none has one, all visible sheets: data.py may know their columns."""
    visible = [sheet for sheet in sheets if not sheet.is_hidden]
    chosen = [sheet for sheet in visible if find_header(sheet.top_rows(), known_columns) is not None] or visible
    if len(sheets) > 1:
        outcomes = []
        for sheet in sheets:
            if sheet in chosen:
                outcomes.append(f"{sheet.name!r} is read")
            elif sheet.is_hidden:
                outcomes.append(f"{sheet.name!r} is passed over (hidden)")
            else:
                outcomes.append(f"{sheet.name!r} is passed over (no known column)")
        notice(f"{path} has several sheets: {', '.join(outcomes)}.")
    return chosen


def read_sheet(sheet: Sheet, table: Table) -> Iterator[tuple[str, Json]]:
    sheet_label = f"sheet {sheet.name!r}"
    header_index = find_header(sheet.top_rows(), table.known_columns) or 0
    has_noted_format = False

    rows = zip(sheet.values.iter_rows(), sheet.formulas.iter_rows(), strict=True)
    for number, (cells, formula_cells) in enumerate(rows, 1):
        texts = [cell_text(cell) for cell in cells]
        if number <= header_index:
            if not is_blank(texts):
                table.pass_over_title(number)
            continue

        # A sheet stores no empty cell at a row's end, and a note beside the table is in a column without a name.
        if table.header:
            texts += [""] * (len(table.header) - len(texts))
            table.header += [""] * (len(texts) - len(table.header))
        try:
            row = table.read_row(number, texts)
        except BadRow as error:
            raise BadRow(f"{sheet_label}, {error}") from None

        for name, cell, formula_cell in zip(table.header, cells, formula_cells, strict=False):
            if name not in table.known_columns:
                continue
            row = cell_error(cell, formula_cell) or row
            if not has_noted_format and has_display_format(cell):
                has_noted_format = True
                notice(
                    f"{table.label}: numbers and dates are read without their display format, so {cell.coordinate} "
                    f"is {cell_text(cell)}. To train on what Excel shows, save the sheet as CSV."
                )
        if row is not None:
            yield f"{sheet_label}, row {number}", row


def cell_text(cell: ReadOnlyCell) -> str:
    from openpyxl.utils.escape import unescape

    value = cell.value
    if value is None:
        return ""
    if isinstance(value, str):
        return unescape(value).replace("\r\n", "\n")  # a workbook stores a carriage return as _x000D_
    if isinstance(value, bool):
        return "TRUE" if value else "FALSE"
    if isinstance(value, float):
        return f"{value:.15g}"  # Excel's precision, at which 0.1 + 0.2 is 0.3
    if isinstance(value, datetime.datetime) and value.time() == datetime.time():
        return value.date().isoformat()
    return str(value)


def has_display_format(cell: ReadOnlyCell) -> bool:
    is_number_or_date = cell.value is not None and not isinstance(cell.value, str | bool)
    return is_number_or_date and cell.number_format not in PLAIN_NUMBER_FORMATS


def cell_error(cell: ReadOnlyCell, formula_cell: ReadOnlyCell) -> BadRow | None:
    if cell.data_type == "e":
        return BadRow(f"the cell {cell.coordinate} holds the error {cell.value}. Correct it.")
    if formula_cell.data_type == "f" and cell.value is None and cell.data_type == "n":  # an empty result is a "str"
        return BadRow(
            f"the cell {formula_cell.coordinate} holds a formula that was never computed. "
            "Open the workbook in a spreadsheet program and save it, or store the cell as text."
        )
    return None
