"""Opening a data file: decompression, and lines of bounded length."""

import importlib
import io
import lzma
import sys
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO, TextIO

from zeroloop.config import UserError
from zeroloop.config.text import detect_encoding, is_unicode, note_guess, read_sample
from zeroloop.dataset.readers.released import released_code_page
from zeroloop.dataset.record import MAX_ROW_CHARACTERS, BadRow, row_too_long

SUFFIXES = (".json", ".jsonl", ".ndjson", ".csv", ".tsv", ".txt", ".xlsx", ".parquet", ".arrow")
COMPRESSED_SUFFIXES = (".gz", ".bz2", ".xz", ".zst")  # one of these may follow any of the above
SNIFF_SIZE = 4096  # how much of a file's start is read to detect its format
BLOCK_BYTES = 2**20

# The module that opens a file, by the file's first bytes.
ZSTD = "compression.zstd" if sys.version_info >= (3, 14) else "backports.zstd"
DECOMPRESSORS = {
    b"\x1f\x8b": "gzip",
    b"BZh": "bz2",
    b"\xfd7zXZ\0": "lzma",
    b"\x28\xb5\x2f\xfd": ZSTD,
    b"\x50\x2a\x4d\x18": ZSTD,  # as pzstd writes it
}
LFS_POINTER = b"version https://git-lfs"


def open_binary(path: Path) -> BinaryIO:
    """Open a file, and decompress it if it is compressed, whatever its name."""
    with path.open("rb") as file:
        start = file.read(SNIFF_SIZE)
    if start.startswith(LFS_POINTER):
        raise UserError(f"{path} is a Git LFS pointer, not the data. Run `git lfs pull` in its repository.")
    for magic, module_name in DECOMPRESSORS.items():
        if start.startswith(magic):
            return importlib.import_module(module_name).open(path)
    return path.open("rb")


def read_errors() -> tuple[type[Exception], ...]:
    """What reading a damaged file may raise. The decompressors' exceptions have no common base."""
    errors = (OSError, EOFError, UnicodeError, zlib.error, lzma.LZMAError)
    zstd = sys.modules.get(ZSTD)  # it is imported only for a file that needs it
    return (*errors, zstd.ZstdError) if zstd else errors


def open_text(path: Path, released_rules: bool = False) -> TextIO:
    with open_binary(path) as file:
        sample = read_sample(file)
    encoding = detect_encoding(sample)
    if encoding is None:
        raise UserError(f"{path} is not text. Export or unpack it as one of {', '.join(SUFFIXES)}, with that suffix.")
    if released_rules and not is_unicode(encoding):
        encoding = released_code_page(sample)
    note_guess(sample, encoding, str(path), quote_text=True)
    # With surrogateescape, an invalid byte is reported later, with the row that holds it.
    return io.TextIOWrapper(open_binary(path), encoding, errors="surrogateescape")


def read_lines(file: TextIO) -> Iterator[str]:
    """The file's lines, from its start. A line over the size limit is an error, and is never read whole."""
    file.seek(0)
    lines = iter(lambda: file.readline(MAX_ROW_CHARACTERS + 1), "")
    for line_number, line in enumerate(lines, 1):
        if len(line) > MAX_ROW_CHARACTERS:
            raise BadRow(f"line {line_number}: {row_too_long()}")
        # Concatenating files leaves byte-order marks and DOS end-of-file characters inside the result.
        yield line.lstrip("\ufeff").rstrip("\x1a")
