"""A reference to an image, and decoding it.

The token cache stores references, not pixels. An image is decoded when a batch that holds it is collated. Pillow is an
optional dependency, so it is imported only where it is used.
"""

from __future__ import annotations

import base64
import hashlib
import io
import json
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol

import numpy as np

from zeroloop.config import UserError
from zeroloop.config.terminal import printable

if TYPE_CHECKING:
    from PIL.Image import Image as PILImage
    from torch import Tensor

DECODE_THREADS = 8  # Pillow releases the GIL while it decodes
# Only these decoders may run on a user's file. Pillow's full list has EPS, which would run Ghostscript.
ALLOWED_FORMATS = ("JPEG", "PNG", "WEBP", "TIFF", "BMP", "GIF", "PPM", "JPEG2000", "AVIF")


class DamagedImage(UserError):
    """An image whose header was valid when the dataset was tokenized, but whose pixels cannot be decoded."""


class ImageProcessing(Protocol):
    """What the holder of an ImageRef can ask of the model's processor. `image_processor.Processor` implements it."""

    def pixels(self, images: Sequence[ImageRef], input_ids: Tensor | None = None) -> dict[str, Tensor]: ...

    def within(self, sequence: Mapping[str, Any]) -> list[ImageRef]: ...


@dataclass
class ImageRef:
    row: str  # the file and line of the row that has this image
    path: str  # empty if the image is embedded in the row
    content: str  # an embedded image's file, in base64
    digest: str  # of the file's bytes
    size: Sequence[int]  # (width, height), after EXIF rotation
    tokens: int = 0  # how many image tokens it takes in the sequence
    # None only while the reference is being made, or is serialized.
    processor: ImageProcessing = field(default=None, repr=False, compare=False)  # type: ignore[assignment]

    @property
    def name(self) -> str:
        return self.path or f"the image in {self.row}"

    def decode(self) -> PILImage:
        """The image as a viewer shows it: rotated by its EXIF tag, in 8-bit RGB, and white where it is transparent."""
        from PIL import ImageOps

        try:
            file_bytes = Path(self.path).read_bytes() if self.path else base64.b64decode(self.content)
            with open_image(file_bytes) as image:
                rgb_image = to_rgb(ImageOps.exif_transpose(image))
            if image_digest(file_bytes) != self.digest or rgb_image.size != tuple(self.size):
                raise ValueError("it is not what it was when the rows were prepared")
        except Exception as error:  # each of Pillow's decoders raises its own kinds of error
            problem = f"{self.row}: the image {self.path or 'in this row'} is damaged ({describe_error(error)})"
            raise DamagedImage(f"{printable(problem)}. Put a good copy in its place, and start again.") from None
        return rgb_image


def serialize_images(images: Sequence[ImageRef]) -> bytes:
    """The references as JSON, without their processor. No images take no bytes."""
    if not images:
        return b""
    return json.dumps([vars(image) | {"processor": None} for image in images]).encode()


def deserialize_images(serialized: bytes, processor: ImageProcessing | None) -> list[ImageRef]:
    return [ImageRef(**fields | {"processor": processor}) for fields in json.loads(serialized)]


def image_digest(file_bytes: bytes) -> str:
    """This enters the row digests, so it must never change."""
    return hashlib.sha256(file_bytes).hexdigest()[:32]


@contextmanager
def open_image(file_bytes: bytes) -> Iterator[PILImage]:
    """Open an image lazily: only its header is read until its pixels are used."""
    from PIL import Image

    Image.init()  # registers the decoders, which fills Image.ID
    # Pillow warns of a very large image, and raises at twice that size. The error is enough.
    warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning)
    formats = [name for name in ALLOWED_FORMATS if name in Image.ID]
    with Image.open(io.BytesIO(file_bytes), formats=formats) as image:
        yield image


def to_rgb(image: PILImage) -> PILImage:
    from PIL import Image

    if image.mode.startswith("I"):  # 16-bit greyscale, which `convert` would clip at 255 to a white image
        high_bytes = np.asarray(image).clip(0, 2**16 - 1) >> 8
        image = Image.fromarray(high_bytes.astype(np.uint8))
    if image.has_transparency_data:
        background = Image.new("RGBA", image.size, "white")
        image = Image.alpha_composite(background, image.convert("RGBA"))
    return image.convert("RGB")


def describe_error(error: Exception) -> str:
    """Why an image could not be read, in a few words."""
    if type(error).__name__ == "UnidentifiedImageError":  # its own message only gives the address of a buffer
        return "its format is unknown"
    description = getattr(error, "strerror", None) or str(error) or type(error).__name__
    return description.rstrip(".")
