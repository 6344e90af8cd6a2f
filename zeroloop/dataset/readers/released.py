"""How release 0.1.0 read files, where that gave other rows. Only a run that it began is read so, to keep its tokens."""

from collections.abc import Collection
from pathlib import Path

from zeroloop.dataset.readers.table import Table, count_known

RELEASED_SUFFIXES = (".json", ".jsonl", ".ndjson", ".csv", ".tsv", ".txt", ".parquet", ".arrow")


def was_listed(file: Path, folder: Path) -> bool:
    """It knew no workbooks and no compression but gzip, and did not enter linked subfolders."""
    suffix = Path(file.name.lower().removesuffix(".gz")).suffix
    subfolders = [folder / parent for parent in file.relative_to(folder).parents if parent.name]
    return suffix in RELEASED_SUFFIXES and not any(subfolder.is_symlink() for subfolder in subfolders)


def released_code_page(sample: bytes) -> str:
    """For a file that is not Unicode: UTF-8 all the same if most of its characters are valid, or else Windows-1252."""
    text = sample.decode(errors="replace")
    num_invalid = text.count("\ufffd")
    num_valid = sum(not character.isascii() for character in text) - num_invalid
    return "utf-8" if num_invalid <= num_valid else "cp1252"


def released_header(top_rows: list[list[str]], known_columns: Collection[str]) -> int | None:
    """The header was the line with the most known names, however many rows stood above it."""
    counts = [count_known(cells, known_columns) for cells in top_rows]
    return counts.index(max(counts)) if any(counts) else None


class ReleasedTable(Table):
    """A later header was known only if it was the first one's exact copy. Any other was a row."""

    def repeats_header(self, names: list[str]) -> bool:
        return len(self.header) > 1 and names == self.header

    def check_is_no_other_header(self, number: int, names: list[str]) -> None:
        pass
