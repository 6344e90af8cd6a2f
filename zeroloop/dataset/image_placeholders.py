"""Matching a row's images to the <image> placeholders in its messages."""

from zeroloop.dataset.readers.json_reader import parse_if_string
from zeroloop.dataset.record import BadRow, ColumnMap, Json, Record, is_nan

IMAGE_PLACEHOLDER = "<image>"
UNSUPPORTED_MEDIA_COLUMNS = ("video", "videos", "audio", "audios")


def read_image_column(record: Record, column_map: ColumnMap) -> list[Json]:
    """The entries of the row's image column, as written. Video and audio are refused, not silently left out."""
    for name in UNSUPPORTED_MEDIA_COLUMNS:
        if record.get(name) or record.get(column_map.get(name, "")):
            raise BadRow(
                f"the row has {name}, and only text and images can be trained. "
                "Remove that column to train on the rest, or give a video's frames as images."
            )

    for name in (column_map.get("images", ""), "images", "image"):
        value = record.get(name) if name else None
        if not value or is_nan(value):
            continue
        if isinstance(value, str) and value.startswith(('["', "[]")):  # a list in a CSV cell
            value = parse_if_string(value, name)
        return value if isinstance(value, list) else [value]
    return []


def attach_images(messages: list[dict[str, Json]], column_images: list[Json]) -> None:
    """Set each message's `images`, with one for each placeholder in its content.

    A placeholder that came from a content part may have its image already. The others take `column_images` in order.
    """
    if any("images" in message for message in messages if message["role"] == "assistant"):
        raise BadRow("an answer holds an image, which a model cannot write. Move it to a question.")

    prompt_messages = [message for message in messages if message["role"] != "assistant"]
    slots_by_message = [image_slots(message) for message in prompt_messages]
    num_empty_slots = sum(slots.count(None) for slots in slots_by_message)
    if num_empty_slots != len(column_images):
        raise placeholder_mismatch(num_empty_slots, len(column_images))

    remaining_images = iter(column_images)
    for message, slots in zip(prompt_messages, slots_by_message, strict=True):
        if slots:
            message["images"] = [next(remaining_images) if image is None else image for image in slots]


def image_slots(message: dict[str, Json]) -> list[Json]:
    """For each placeholder in the message, its image, or None if it has none yet."""
    return message.get("images") or [None] * message["content"].count(IMAGE_PLACEHOLDER)


def placeholder_mismatch(num_placeholders: int, num_images: int) -> BadRow:
    return BadRow(
        f"the row has {num_placeholders} {IMAGE_PLACEHOLDER} placeholder(s) for {num_images} image(s). "
        f"Write {IMAGE_PLACEHOLDER} in the questions once for each entry of `images`, where it belongs."
    )
