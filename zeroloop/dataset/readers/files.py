"""The rows of a file, however it was saved. Values stay as they were written."""

import codecs
import csv
import gzip
import io
import itertools
import re
import zlib
from collections.abc import Collection, Iterable, Iterator
from pathlib import Path
from typing import IO, Any, TextIO

from zeroloop.config import UserError, notice
from zeroloop.dataset.readers.json_reader import BLOCK, read_json
from zeroloop.dataset.record import MAX_ROW_CHARACTERS, BadRow, plain, too_large, unique

COLUMNAR = (".parquet", ".arrow")
SUFFIXES = (".json", ".jsonl", ".ndjson", ".csv", ".tsv", ".txt", *COLUMNAR)
MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
    codecs.BOM_UTF8: "utf-8-sig",
}


def suffix(path: Path) -> str:
    return Path(path.name.lower().removesuffix(".gz")).suffix


def read_file(path: Path, known: Collection[str]) -> Iterator[tuple[str, Any]]:
    """Each row, or its BadRow, with its place in the file. The `known` column names tell a header from a title."""
    try:
        if suffix(path) in COLUMNAR:
            yield from read_columnar(path)
            return
        with io.TextIOWrapper(open_bytes(path), encoding_of(path), errors="surrogateescape") as file:
            start = file.read(4096).lstrip()
            file.seek(0)
            if suffix(path) in (".csv", ".tsv"):
                rows = read_table(file, known)
            elif suffix(path) == ".txt":
                rows = read_json(file) if re.match(r'(\[\s*)?\{\s*"', start) else read_lines(file, known)
            elif suffix(path) in SUFFIXES or start.startswith(("{", "[")):
                rows = read_json(file)
            else:
                raise UserError(f"The format of {path} is unknown. Save it as one of {', '.join(SUFFIXES)}.")
            yield from unwrapped(((f"line {line}", row) for line, row in rows), known)
    except BadRow as error:
        raise UserError(f"{path}, {error}") from None
    except (OSError, EOFError, UnicodeError, zlib.error) as error:
        raise UserError(f"Cannot read {path}: {error}. If it is damaged or cut short, copy it again.") from None


def unwrapped(rows: Iterator[tuple[str, Any]], known: Collection[str]) -> Iterator[tuple[str, Any]]:
    """The rows, or those inside a file that is one object like {"version": 2, "data": [...]}."""
    first = list(itertools.islice(rows, 2))
    if len(first) == 1 and isinstance(whole := first[0][1], dict) and not any(plain(name) in known for name in whole):
        lists = [value for value in whole.values() if isinstance(value, list) and value and isinstance(value[0], dict)]
        if len(lists) == 1:
            return ((f"row {number}", row) for number, row in enumerate(lists[0], 1))
    return itertools.chain(first, rows)


def open_bytes(path: Path) -> Any:
    with path.open("rb") as file:
        zipped = file.read(2) == b"\x1f\x8b"
    return gzip.open(path) if zipped else path.open("rb")


def encoding_of(path: Path) -> str:
    with open_bytes(path) as file:
        start = file.read(4096)
        if marked := next((name for mark, name in MARKS.items() if start.startswith(mark)), None):
            return marked
        if start.startswith(b"version https://git-lfs"):
            raise UserError(f"{path} is a Git LFS pointer, not the data. Run `git lfs pull` beside it.")
        even, odd = start[::2].count(0), start[1::2].count(0)
        if max(even, odd) > len(start) / 8 and min(even, odd) < max(even, odd) / 8:
            return "utf-16-be" if even > odd else "utf-16-le"
        if even + odd > len(start) / 100:
            raise UserError(f"{path} is not text. Export it as one of {', '.join(SUFFIXES)}, in UTF-8.")
        file.seek(0)
        return narrow_encoding(file, path)


def narrow_encoding(file: IO[bytes], path: Path) -> str:
    """UTF-8, unless most of what is not ASCII fails to be. A few damaged bytes then spoil only their own rows."""
    valid = invalid = in_runs = 0
    for text in codecs.iterdecode(iter(lambda: file.read(BLOCK), b""), "utf-8", errors="surrogateescape"):
        undecoded = len(text) - len(text.encode(errors="ignore").decode())
        invalid += undecoded
        valid += len(text) - len(text.encode("ascii", errors="ignore")) - undecoded
        in_runs += sum(map(len, re.findall(r"[^\0-\x7f]{4,}", text))) if undecoded else 0
    if invalid <= valid:
        return "utf-8"
    if in_runs > invalid / 2:  # Western text has an accent here and there, not whole words of them
        raise UserError(f"{path} is neither UTF-8 nor Windows-1252, and its encoding cannot be told. Save it as UTF-8.")
    notice(f"{path} is not UTF-8, so it is read as Windows-1252.")
    return "cp1252"


def lines_of(file: TextIO) -> Iterator[str]:
    """The lines from the start, without ever holding one that is past the limit."""
    file.seek(0)
    for number, line in enumerate(iter(lambda: file.readline(MAX_ROW_CHARACTERS + 1), ""), 1):
        if len(line) > MAX_ROW_CHARACTERS:
            raise BadRow(f"line {number}: {too_large()}")
        yield line.lstrip("\ufeff").rstrip("\x1a")


def read_lines(file: TextIO, known: Collection[str]) -> Iterator[tuple[int, Any]]:
    # A spreadsheet's "Unicode text" is a table in a .txt file.
    if sum(plain(cell) in known for cell in next(lines_of(file), "").split("\t")) > 1:
        return read_table(file, known)
    return ((number, {"text": line.rstrip()}) for number, line in enumerate(lines_of(file), 1) if line.strip())


def read_table(file: TextIO, known: Collection[str]) -> Iterator[tuple[int, Any]]:
    csv.field_size_limit(max(csv.field_size_limit(), MAX_ROW_CHARACTERS))
    above, dialect = find_header(file, known)
    reader = csv.reader(itertools.islice(lines_of(file), above, None), strict=True, **dialect)
    header: list[str] = []
    while True:
        line = above + reader.line_num + 1
        try:
            cells = next(reader, None)
        except csv.Error as error:
            problem = f"the row is cut short, or its quotes do not pair up ({error}). Double a quote inside a cell."
            if above + reader.line_num > line:  # it swallowed other rows, which skipping it would lose uncounted
                raise BadRow(f"line {line}: {problem}") from None
            yield line, BadRow(problem)
            continue
        if cells is None:
            return
        if not any(map(str.strip, cells)) or cells == ["```"]:
            continue
        if not header:
            header = [plain(cell) for cell in cells]
        elif len(header) == 1 or list(map(plain, cells)) != header:  # joined files repeat their header
            yield line, table_row(header, cells, dialect["delimiter"])


def table_row(header: list[str], cells: list[str], delimiter: str) -> dict[str, str] | BadRow:
    named = max((index + 1 for index, name in enumerate(header) if name), default=0)
    if len(cells) < named or any(map(str.strip, cells[len(header) :])):
        return BadRow(
            f"the row has {len(cells)} cells, but the header has {named} ({', '.join(header[:named])}). "
            f"Complete a row that was cut short, and put quotes round a cell that holds {delimiter!r}."
        )
    try:
        return unique((name, cell) for name, cell in zip(header, cells, strict=False) if name)
    except BadRow as error:
        return error


def find_header(file: TextIO, known: Collection[str]) -> tuple[int, dict[str, Any]]:
    """How many lines stand above the header, and the `csv` dialect. The header has the most known names."""
    top = [line[:65536] for line in itertools.islice(lines_of(file), 30)]
    quotes_above = [0, *itertools.accumulate(line.count('"') for line in top)]  # odd inside a cell of several lines

    def merit(choice: tuple[int, str]) -> tuple[bool, int, int, int]:
        cells = next(csv.reader([top[choice[0]].replace("\0", "")], delimiter=choice[1], skipinitialspace=True), [])
        names = len({plain(cell) for cell in cells if plain(cell) in known})
        return names > 0 and quotes_above[choice[0]] % 2 == 0, names, -choice[0] if names else 0, len(cells)

    choices = [(index, delimiter) for index in range(len(top)) for delimiter in ",\t;|"]
    if not choices:
        return 0, {"delimiter": ","}
    above, delimiter = max(choices, key=merit)
    if not merit((above, delimiter))[1]:  # nothing is known, so the error should list the first line's names
        above, delimiter = max(choices[:4], key=merit)
    if delimiter not in top[above]:  # with one column, a comma is text
        delimiter = "\x1f"
    spaced = 0 < top[above].count(delimiter) == top[above].count(f"{delimiter} ")  # typed as: a, b
    dialect: dict[str, Any] = {"delimiter": delimiter, "skipinitialspace": spaced}
    if delimiter == "\t" and unquoted(file, above):
        dialect["quoting"] = csv.QUOTE_NONE
    return above, dialect


def unquoted(file: TextIO, above: int) -> bool:
    """Whether this is a TSV file in which quotes are text: each line is a row, and CSV's rules fail on it."""
    if len({line.count("\t") for line in itertools.islice(lines_of(file), above, None) if line.strip()}) > 1:
        return False
    reader = csv.reader(itertools.islice(lines_of(file), above, None), delimiter="\t", strict=True)
    try:
        return any(reader.line_num != number for number, _ in enumerate(reader, 1))
    except csv.Error:
        return True


def read_columnar(path: Path) -> Iterator[tuple[str, Any]]:
    import pyarrow
    import pyarrow.parquet

    try:
        with open_bytes(path) as file:
            random_access = file.read(6) == b"ARROW1"
            file.seek(0)
            if suffix(path) == ".parquet":
                batches = pyarrow.parquet.ParquetFile(file).iter_batches(256)
            elif random_access:
                reader = pyarrow.ipc.open_file(file)
                batches = map(reader.get_batch, range(reader.num_record_batches))
            else:
                batches = pyarrow.ipc.open_stream(file)
            slices = (batch.slice(start, 256) for batch in batches for start in range(0, len(batch), 256))
            yield from numbered(row for part in slices for row in part.to_pylist())
    except pyarrow.ArrowException as error:
        raise OSError(error) from None


def numbered(rows: Iterable[Any]) -> Iterator[tuple[str, Any]]:
    return ((f"row {number}", without_arrow_nulls(row)) for number, row in enumerate(rows, 1))


def without_arrow_nulls(value: Any) -> Any:
    """Arrow gives each object every key that any other has, as null. A tool call would be trained with them."""
    if isinstance(value, dict):
        return {key: without_arrow_nulls(item) for key, item in value.items() if item is not None}
    return [without_arrow_nulls(item) for item in value] if isinstance(value, list) else value
