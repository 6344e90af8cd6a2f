"""From bytes to text, for every file that a user brings: datasets, recipes, DeepSpeed configs, hostfiles, templates."""

import codecs
import io
import re
from pathlib import Path
from typing import BinaryIO

from zeroloop.config.messages import UserError, did_you_mean, notice

MAX_TEXT_BYTES = 2**24  # of a file that is read whole
SAMPLE_BYTES = 2**14  # chardet scores no more than this
PIECE_BYTES = 256
AROUND_NON_ASCII = re.compile(r".{0,20}[^\0-\x7f].{0,20}")
FENCED = re.compile(r"(?P<above>\s*)```\w* *(?P<content>\n.*\n)```", re.DOTALL)


def read_text(path: str | Path, what: str, max_bytes: int = MAX_TEXT_BYTES) -> str:
    """A small file's text with Unix line endings, whichever editor saved it. Errors call the file "the `what`"."""
    path = Path(path)
    try:
        with path.open("rb") as file:
            content = file.read(max_bytes + 1)
    except OSError as error:
        similar_files = [str(sibling) for sibling in path.parent.glob(f"*{path.suffix}")]
        fix = did_you_mean(str(path), similar_files) or " Check the path."
        raise UserError(f"Cannot read the {what} {path}: {error.strerror}.{fix}") from None
    if len(content) > max_bytes:
        raise UserError(f"The {what} {path} is larger than the limit of {max_bytes:,} bytes. Is it the right file?")

    sample = read_sample(io.BytesIO(content))
    encoding = detect_encoding(sample)
    if encoding is None:
        raise UserError(f"The {what} {path} is not text. Save it as UTF-8.")
    note_guess(sample, encoding, f"The {what} {path}", quote_text=False)  # it may hold a secret
    try:
        return io.TextIOWrapper(io.BytesIO(content), encoding).read()
    except UnicodeError:
        raise UserError(f"The {what} {path} has a damaged character. Save it as UTF-8.") from None


def detect_encoding(sample: bytes) -> str | None:
    """The name of the codec, as chardet finds it. None if the bytes are not text."""
    import chardet  # here, so that `launch.sh status` and `stop` work without it

    return chardet.detect(sample, encoding_era=chardet.EncodingEra.MODERN_WEB, prefer_superset=True)["encoding"]


def note_guess(sample: bytes, encoding: str, label: str, quote_text: bool) -> None:
    """Anything but Unicode is a guess. With `quote_text`, the notice shows a few words as they were read."""
    if not is_unicode(encoding) and (words := AROUND_NON_ASCII.search(sample.decode(encoding, errors="replace"))):
        example = f", as in {words[0].strip()!r}" if quote_text else ""
        notice(f"{label} is not valid UTF-8, so it is read as {encoding}{example}. If that is wrong, save it as UTF-8.")


def is_unicode(encoding: str) -> bool:
    return codecs.lookup(encoding).name.startswith("utf")


def read_sample(file: BinaryIO) -> bytes:
    """The first pieces of the file that are not plain ASCII, which reads alike in all the encodings in question.

    The file's start would not do: the first accented letter of a dataset may come after a gigabyte.
    """
    sample = b""
    previous_is_plain = True
    while len(sample) < SAMPLE_BYTES and (piece := file.read(PIECE_BYTES)):
        is_plain = piece.isascii() and b"\0" not in piece
        if not is_plain or not previous_is_plain:  # a character may end in the piece after its own
            sample += piece
        previous_is_plain = is_plain
    return sample


def without_code_fence(text: str) -> str:
    """A config that was pasted from a chat or a README may stand in a Markdown fence. Its lines keep their numbers."""
    match = FENCED.fullmatch(text.rstrip())
    return match["above"] + match["content"] if match else text
