"""An image that a row names: finding it, reading its header, and later decoding it as a viewer would show it."""

import base64
import hashlib
import io
import json
import os
import re
import stat
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any
from urllib.parse import unquote, unquote_to_bytes

import numpy as np

from zeroloop.config import UserError, require
from zeroloop.dataset.record import BadRow, Record, shown

DECODERS = 8  # threads; Pillow releases the interpreter while it decodes
ORIENTATION, SIDEWAYS = 0x0112, (5, 6, 7, 8)  # EXIF's tag, and its values that swap width and height
FORMATS = ("JPEG", "PNG", "WEBP", "TIFF", "BMP", "GIF", "PPM", "JPEG2000", "AVIF")  # EPS would run Ghostscript


class DamagedImage(UserError):
    """An image whose header was good when the rows were prepared, and whose pixels cannot be had now."""


@dataclass
class ImageRef:
    row: str  # the file and line that name it
    path: str  # empty if the row holds the image itself
    content: str  # in that case the encoded file, in base64
    digest: str
    size: Sequence[int]  # width and height, when upright
    tokens: int = 0  # that the model fills with it
    processor: Any = field(default=None, repr=False, compare=False)  # what makes tensors of it

    @property
    def name(self) -> str:
        return self.path or f"the image in {self.row}"

    def decode(self) -> Any:
        """Upright, in 8-bit RGB, and on white where it is transparent."""
        from PIL import ImageOps

        try:
            raw = Path(self.path).read_bytes() if self.path else base64.b64decode(self.content)
            with opened(raw) as image:
                upright = as_rgb(ImageOps.exif_transpose(image))
            if digest_of(raw) != self.digest or upright.size != tuple(self.size):
                raise ValueError("it is not what it was when the rows were prepared")
        except Exception as error:  # each of Pillow's decoders fails in ways of its own
            raise DamagedImage(
                f"{self.row}: the image {self.path or 'in this row'} is damaged ({reason(error)}). "
                "Put a good copy in its place, and start again."
            ) from None
        return upright


def dump_pictures(pictures: Sequence[ImageRef]) -> bytes:
    return json.dumps([vars(each) | {"processor": None} for each in pictures]).encode() if pictures else b""


def load_pictures(raw: bytes, processor: Any) -> list[ImageRef]:
    return [ImageRef(**each | {"processor": processor}) for each in json.loads(raw)]


def digest_of(raw: bytes) -> str:
    return hashlib.sha256(raw).hexdigest()[:32]


def stamp(path: str) -> list[int] | None:
    """What changes when a file does, or None if there is no such file."""
    try:
        found = os.stat(path)
    except (OSError, ValueError):
        return None
    return [found.st_size, found.st_mtime_ns] if stat.S_ISREG(found.st_mode) else None


def reason(error: Exception) -> str:
    if type(error).__name__ == "UnidentifiedImageError":  # its message is the address of a buffer
        return "its format is unknown"
    return (getattr(error, "strerror", None) or str(error) or type(error).__name__).rstrip(".")


@contextmanager
def opened(raw: bytes) -> Iterator[Any]:
    from PIL import Image

    Image.init()
    warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning)  # at twice that size it is an error
    with Image.open(io.BytesIO(raw), formats=[name for name in FORMATS if name in Image.ID]) as image:
        yield image


def as_rgb(image: Any) -> Any:
    from PIL import Image

    if image.mode.startswith("I"):  # `convert` would clip 16 bits to 255, and leave a white page
        image = Image.fromarray((np.asarray(image).clip(0, 65535) >> 8).astype(np.uint8))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert("RGB")


def read_header(record: Record, written: Any) -> ImageRef:
    """`written` is a path, a data URL, bytes, or an object that holds one of those."""
    pillow = require("PIL.Image", "images", "A row with an image")
    path = ""
    try:
        source = source_of(written)
        if isinstance(source, str):
            path = locate(source, record)
        raw = source if isinstance(source, bytes) else Path(path).read_bytes()
        with opened(raw) as image:
            # A PNG's own getexif decodes every pixel, in case the tags come after them.
            early = image.format == "PNG" and b"eXIf" not in raw
            tags = pillow.Image.getexif(image) if early else image.getexif()
            turned = tags.get(ORIENTATION) in SIDEWAYS and image.format != "TIFF"  # whose size Pillow has turned
            size = image.size[::-1] if turned else image.size
            if image.format != "MPO" and getattr(image, "is_animated", False):  # a phone's second frame is a preview
                record.note("have an image of several pages or frames, of which only the first is used")
    except BadRow:
        raise
    except pillow.DecompressionBombError:
        limit = 2 * pillow.MAX_IMAGE_PIXELS
        raise BadRow(f"the image {path or 'in it'} has more than the limit of {limit:,} pixels. Shrink it.") from None
    except Exception as error:
        raise BadRow(
            f"the image {path or 'in it'} cannot be read: {reason(error)}. Save it again as JPEG, PNG, WebP or TIFF."
        ) from None
    return ImageRef(record.place, path, "" if path else base64.b64encode(raw).decode(), digest_of(raw), size)


def source_of(written: Any) -> str | bytes:
    """A path, or the encoded file itself."""
    if isinstance(written, dict) and (held := [written[key] for key in ("bytes", "path", "url") if written.get(key)]):
        return source_of(held[0])
    if isinstance(written, bytes):
        return written
    if not isinstance(written, str) or not written.strip():
        raise BadRow(f"an image is {shown(written)}. Give a path or a data URL.")
    name = written.strip()
    if name.startswith("data:"):
        kind, _, body = name.partition(",")
        return base64.b64decode(body + "==") if kind.endswith(";base64") else unquote_to_bytes(body)
    if name.startswith("file://"):
        return unquote(name.removeprefix("file://"))
    if re.match(r"[A-Za-z][\w+.-]+://", name):
        raise BadRow(
            f"the image {shown(name)} is a URL, and nothing that data names is ever fetched. "
            "Download it, and give its path instead."
        )
    return name


def locate(name: str, record: Record) -> str:
    spellings = dict.fromkeys([os.path.expanduser(name), name.replace("\\", "/")])  # as saved on Windows
    tried = dict.fromkeys(os.path.join(folder, each) for each in spellings for folder in record.folders)
    for path in tried:
        record.files[path] = stamp(path)  # a miss too, since a file that appears there changes the rows
        if record.files[path]:
            return path
    where = " or ".join(path[:300] for path in tried)
    raise BadRow(f"the image {shown(name)} is missing: there is no {where}. Correct its path, or set media_dir.")
