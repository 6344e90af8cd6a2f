"""Which of a row's images stands where. Each message gets `images`, one for each placeholder in its content."""

from collections.abc import Mapping
from typing import Any

from zeroloop.dataset.readers.json_reader import embedded
from zeroloop.dataset.record import BadRow, Record

PLACEHOLDER = "<image>"
IMAGE_PARTS = ("image", "image_url", "input_image")


def listed_images(record: Record, named: Mapping[str, str]) -> list[Any]:
    """What the row's image column holds, as written. Other media are refused, since the row needs them."""
    for name in ("video", "videos", "audio", "audios"):
        if record.get(name) or record.get(named.get(name, "")):
            raise BadRow(
                f"the row has {name}, and only text and images can be trained. "
                "Remove that column to train on the rest, or give a video's frames as images."
            )
    for name in (named.get("images", ""), "images", "image"):
        if name and (value := record.get(name)) and value == value:  # pandas writes an empty cell as NaN
            value = embedded(value, name) if isinstance(value, str) and value.startswith(('["', "[]")) else value
            return value if isinstance(value, list) else [value]
    return []


def mismatch(placeholders: int, images: int) -> BadRow:
    return BadRow(
        f"the row has {placeholders} {PLACEHOLDER} placeholder(s) for {images} image(s). "
        f"Write {PLACEHOLDER} in the questions once for each entry of `images`, where it belongs."
    )


def place_images(messages: list[dict[str, Any]], listed: list[Any]) -> None:
    """A content part may have brought its own image. Every other placeholder takes the next of `listed`."""
    asking = [message for message in messages if message["role"] != "assistant"]
    if any("images" in message for message in messages if message["role"] == "assistant"):
        raise BadRow("an answer holds an image, which a model cannot write. Move it to a question.")
    slots = [message.get("images") or [None] * message["content"].count(PLACEHOLDER) for message in asking]
    if (empty := sum(own.count(None) for own in slots)) != len(listed):
        raise mismatch(empty, len(listed))
    waiting = iter(listed)
    for message, own in zip(asking, slots, strict=True):
        if own:
            message["images"] = [next(waiting) if image is None else image for image in own]
