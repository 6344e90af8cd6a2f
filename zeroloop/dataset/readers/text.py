"""From a file's bytes to its text: gzip, the character encoding, and lines of bounded length."""

import codecs
import gzip
import re
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO, TextIO, cast

from zeroloop.config import UserError, notice
from zeroloop.dataset.record import MAX_ROW_CHARACTERS, BadRow, row_too_long

SUFFIXES = (".json", ".jsonl", ".ndjson", ".csv", ".tsv", ".txt", ".parquet", ".arrow")  # any may also end in .gz
SNIFF_SIZE = 4096  # how much of a file's start is read to detect its encoding and format
BLOCK_BYTES = 2**20
GZIP_MAGIC = b"\x1f\x8b"
# UTF-32 comes first, since its little-endian mark starts with UTF-16's.
BYTE_ORDER_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
    codecs.BOM_UTF8: "utf-8-sig",
}
NON_ASCII_WORD = re.compile(r"[^\0-\x7f]{4,}")


def open_binary(path: Path) -> BinaryIO:
    """Open a file, and decompress it if it is gzipped, whatever its name."""
    with path.open("rb") as file:
        is_gzipped = file.read(len(GZIP_MAGIC)) == GZIP_MAGIC
    if is_gzipped:
        return cast(BinaryIO, gzip.open(path))
    return path.open("rb")


def detect_encoding(path: Path) -> str:
    """The name of the file's encoding. Raises if the file is not text."""
    with open_binary(path) as file:
        start = file.read(SNIFF_SIZE)
        for mark, encoding in BYTE_ORDER_MARKS.items():
            if start.startswith(mark):
                return encoding
        if start.startswith(b"version https://git-lfs"):
            raise UserError(f"{path} is a Git LFS pointer, not the data. Run `git lfs pull` in its repository.")

        # In UTF-16 an ASCII character has one zero byte, so the zeros are nearly all at even or all at odd offsets.
        even_zeros = start[::2].count(0)
        odd_zeros = start[1::2].count(0)
        fewer_zeros, more_zeros = sorted([even_zeros, odd_zeros])
        if more_zeros > len(start) / 8 and fewer_zeros < more_zeros / 8:
            return "utf-16-be" if even_zeros > odd_zeros else "utf-16-le"
        if even_zeros + odd_zeros > len(start) / 100:
            raise UserError(f"{path} is not text. Export it as one of {', '.join(SUFFIXES)}, in UTF-8.")

        file.seek(0)
        return detect_utf8_or_cp1252(file, path)


def detect_utf8_or_cp1252(file: BinaryIO, path: Path) -> str:
    """UTF-8, unless most of the non-ASCII content is invalid in it. So a few corrupt bytes fail only their own rows."""
    valid_characters = 0  # those that are not ASCII
    invalid_bytes = 0
    characters_in_words = 0  # those in words that are all non-ASCII
    blocks = iter(lambda: file.read(BLOCK_BYTES), b"")
    # surrogateescape decodes each invalid byte to a lone surrogate, which errors="ignore" then drops.
    for text in codecs.iterdecode(blocks, "utf-8", errors="surrogateescape"):
        invalid = len(text) - len(text.encode(errors="ignore").decode())
        non_ascii = len(text) - len(text.encode("ascii", errors="ignore"))
        invalid_bytes += invalid
        valid_characters += non_ascii - invalid
        if invalid:
            characters_in_words += sum(len(word) for word in NON_ASCII_WORD.findall(text))

    if invalid_bytes <= valid_characters:
        return "utf-8"
    # Western text has an accented letter here and there. Whole words of them mean another script, such as Cyrillic.
    if characters_in_words > invalid_bytes / 2:
        raise UserError(f"{path} is neither UTF-8 nor Windows-1252, and its encoding is unknown. Save it as UTF-8.")
    notice(f"{path} is not UTF-8, so it is read as Windows-1252.")
    return "cp1252"


def read_lines(file: TextIO) -> Iterator[str]:
    """The file's lines, from its start. A line over the size limit is an error, and is never read whole."""
    file.seek(0)
    lines = iter(lambda: file.readline(MAX_ROW_CHARACTERS + 1), "")
    for line_number, line in enumerate(lines, 1):
        if len(line) > MAX_ROW_CHARACTERS:
            raise BadRow(f"line {line_number}: {row_too_long()}")
        # Concatenating files leaves byte-order marks and DOS end-of-file characters inside the result.
        yield line.lstrip("\ufeff").rstrip("\x1a")
