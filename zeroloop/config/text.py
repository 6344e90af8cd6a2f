"""Reading the small text files that people write by hand: recipes, DeepSpeed configs, hostfiles and chat templates."""

import codecs
from pathlib import Path

from zeroloop.config.messages import UserError, did_you_mean


def read_text(path: str | Path, what: str) -> str:
    """The file's text with Unix line endings, whichever editor saved it. Errors call the file "the `what`"."""
    path = Path(path)
    try:
        content = path.read_bytes()
    except OSError as error:
        similar_files = [str(sibling) for sibling in path.parent.glob(f"*{path.suffix}")]
        fix = did_you_mean(str(path), similar_files) or " Check the path."
        raise UserError(f"Cannot read the {what} {path}: {error.strerror}.{fix}") from None

    # Windows programs may write UTF-16, UTF-8 with a byte order mark, or the code page 1252.
    is_utf16 = content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    encodings = ["utf-16"] if is_utf16 else ["utf-8-sig", "cp1252"]
    for encoding in encodings:
        try:
            text = content.decode(encoding)
        except UnicodeDecodeError:
            continue
        if "\0" not in text:  # binary files often decode without an error
            return text.replace("\r\n", "\n").replace("\r", "\n")
    raise UserError(f"The {what} {path} is not text. Save it as UTF-8.")
