"""From an image entry in a row to an ImageRef: find the file and read its header, without decoding any pixels."""

from __future__ import annotations

import base64
import os
import re
import stat
from pathlib import Path
from typing import TYPE_CHECKING
from urllib.parse import unquote, unquote_to_bytes

from zeroloop.config import require
from zeroloop.dataset.images import ImageRef, describe_error, image_digest, open_image
from zeroloop.dataset.record import BadRow, FileStamp, Json, Record, excerpt

if TYPE_CHECKING:
    from PIL.Image import Image as PILImage

EXIF_ORIENTATION_TAG = 0x0112
SIDEWAYS_ORIENTATIONS = (5, 6, 7, 8)  # those that swap width and height
URL_SCHEME = re.compile(r"[A-Za-z][\w+.-]+://")
MAX_PATH_SHOWN = 300  # characters, in an error message


def read_image_header(record: Record, entry: Json) -> ImageRef:
    """`entry` is a path, a data URL, bytes, or an object that holds one of those."""
    pillow = require("PIL.Image", "images", "A row with an image")
    path = ""
    try:
        source = path_or_bytes(entry)
        if isinstance(source, str):
            path = find_image_file(source, record)
            file_bytes = Path(path).read_bytes()
        else:
            file_bytes = source
        with open_image(file_bytes) as image:
            size = upright_size(image, file_bytes)
            # A phone's MPO photo also has a second frame, but that is only a preview.
            if image.format != "MPO" and getattr(image, "is_animated", False):
                record.note("have an image of several pages or frames, of which only the first is used")
    except BadRow:
        raise
    except pillow.DecompressionBombError:
        limit = 2 * pillow.MAX_IMAGE_PIXELS
        raise BadRow(f"the image {path or 'in it'} has more than the limit of {limit:,} pixels. Shrink it.") from None
    except Exception as error:  # each of Pillow's decoders raises its own kinds of error
        raise BadRow(
            f"the image {path or 'in it'} cannot be read: {describe_error(error)}. "
            "Save it again as JPEG, PNG, WebP or TIFF."
        ) from None

    content = "" if path else base64.b64encode(file_bytes).decode()
    return ImageRef(row=record.location, path=path, content=content, digest=image_digest(file_bytes), size=size)


def upright_size(image: PILImage, file_bytes: bytes) -> tuple[int, int]:
    """(width, height) after the rotation that the EXIF tag asks for."""
    from PIL import Image

    # PNG's own getexif decodes every pixel, in case an EXIF chunk follows them. The base class's does not.
    is_png_without_exif = image.format == "PNG" and b"eXIf" not in file_bytes
    exif = Image.Image.getexif(image) if is_png_without_exif else image.getexif()

    width, height = image.size
    is_sideways = exif.get(EXIF_ORIENTATION_TAG) in SIDEWAYS_ORIENTATIONS
    if is_sideways and image.format != "TIFF":  # Pillow has already swapped a TIFF's size
        return height, width
    return width, height


def path_or_bytes(entry: Json) -> str | bytes:
    """The path that an entry names, or the bytes of the image file that it embeds."""
    if isinstance(entry, dict):  # a Hugging Face Image feature, or OpenAI's image_url
        for key in ("bytes", "path", "url"):
            if entry.get(key):
                return path_or_bytes(entry[key])
    if isinstance(entry, bytes):
        return entry
    if not isinstance(entry, str) or not entry.strip():
        raise BadRow(f"an image is {excerpt(entry)}. Give a path or a data URL.")

    text = entry.strip()
    if text.startswith("data:"):
        media_type, _, payload = text.partition(",")
        if media_type.endswith(";base64"):
            return base64.b64decode(payload + "==")  # the padding may be missing, and extra padding is ignored
        return unquote_to_bytes(payload)
    if text.startswith("file://"):
        return unquote(text.removeprefix("file://"))
    if URL_SCHEME.match(text):
        raise BadRow(
            f"the image {excerpt(text)} is a URL, and nothing that data names is ever fetched. "
            "Download it, and give its path instead."
        )
    return text


def find_image_file(name: str, record: Record) -> str:
    """The first path at which the image exists, among the row's media folders."""
    spellings = [os.path.expanduser(name), name.replace("\\", "/")]  # the path may have been written on Windows
    candidates = [os.path.join(folder, spelling) for spelling in spellings for folder in record.media_folders]
    candidates = list(dict.fromkeys(candidates))  # without duplicates
    for path in candidates:
        stamp = file_stamp(path)
        record.image_stamps[path] = stamp  # a miss is recorded too: a file that appears there invalidates the cache
        if stamp:
            return path
    tried = " or ".join(path[:MAX_PATH_SHOWN] for path in candidates)
    raise BadRow(f"the image {excerpt(name)} is missing: there is no {tried}. Correct its path, or set media_dir.")


def file_stamp(path: str) -> FileStamp:
    """A cheap way to notice that a file has changed."""
    try:
        status = os.stat(path)
    except (OSError, ValueError):
        return None
    if not stat.S_ISREG(status.st_mode):
        return None
    return [status.st_size, status.st_mtime_ns]
