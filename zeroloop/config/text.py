"""Small text files that people write by hand: recipes, DeepSpeed configs, hostfiles and templates."""

import codecs
from pathlib import Path

from zeroloop.config.messages import UserError, did_you_mean


def read_text(path: str | Path, what: str) -> str:
    """The file's text with Unix line ends, whichever editor saved it. `what` names it in an error."""
    path = Path(path)
    try:
        raw = path.read_bytes()
    except OSError as error:
        hint = did_you_mean(str(path), map(str, path.parent.glob(f"*{path.suffix}")))
        raise UserError(f"Cannot read the {what} {path}: {error.strerror}.{hint or ' Check the path.'}") from None
    wide = raw.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    for encoding in ["utf-16"] if wide else ["utf-8-sig", "cp1252"]:
        try:
            text = raw.decode(encoding)
        except UnicodeDecodeError:
            continue
        if "\0" not in text:
            return text.replace("\r\n", "\n").replace("\r", "\n")
    raise UserError(f"The {what} {path} is not text. Save it as UTF-8.")
