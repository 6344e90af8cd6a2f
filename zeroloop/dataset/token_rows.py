"""Rows that are tokenized already: `input_ids`, with optional `labels`, as `--preview_file` writes them."""

import numpy as np

from zeroloop.config import Settings
from zeroloop.dataset.chat.tokenizer import ChatTokenizer
from zeroloop.dataset.columns import columns_from_settings, find_columns
from zeroloop.dataset.image_files import read_image_header
from zeroloop.dataset.image_placeholders import read_image_column
from zeroloop.dataset.images import ImageRef
from zeroloop.dataset.readers.json_reader import parse_if_string
from zeroloop.dataset.record import BadRow, Record, excerpt, is_nan
from zeroloop.dataset.store import IGNORE_INDEX, TokenSequence

TARGET_MASKS = ("completion_mask", "assistant_masks")  # TRL's, which are 1 where a token is trained
TEXT_PARTS = {"messages", "prompt", "response", "text"}
ID_LIMIT = 2**31  # ids are stored as int32


def read_tokens(record: Record, chat_tokenizer: ChatTokenizer, settings: Settings) -> TokenSequence | None:
    """The row's own tokens. None if it has none, or if it has its text too: the ids may be another tokenizer's."""
    if not has_value(record, "input_ids") or record.released_rules:
        return None
    if has_text(record, settings):
        record.warn("have both text and input_ids, and the text is used. To train the ids, remove the text")
        return None

    input_ids = read_numbers(record, "input_ids")
    labels = read_numbers(record, "labels", len(input_ids)) if has_value(record, "labels") else input_ids.copy()
    for name in TARGET_MASKS:
        if has_value(record, name):
            labels[read_numbers(record, name, len(input_ids)) == 0] = IGNORE_INDEX
    if has_value(record, "attention_mask"):  # sequences are packed, so padding would be attended to
        is_real = read_numbers(record, "attention_mask", len(input_ids)) != 0
        input_ids = input_ids[is_real]
        labels = labels[is_real]

    if input_ids.max(initial=0) >= chat_tokenizer.vocabulary_size:
        record.warn(f"have ids beyond this tokenizer's {chat_tokenizer.vocabulary_size:,}, so another one made them")
    is_target = labels != IGNORE_INDEX
    if (labels != input_ids)[is_target].any():
        record.warn("have labels that differ from their input_ids; give them unshifted, since the loop shifts them")
    if is_target.any() and int(labels[is_target][-1]) in chat_tokenizer.added_ids:
        chat_tokenizer.stop_ids.add(int(labels[is_target][-1]))

    sequence: TokenSequence = {"input_ids": input_ids, "labels": labels}
    if images := read_images(record, chat_tokenizer):
        sequence["images"] = images
    return sequence


def has_value(record: Record, name: str) -> bool:
    """A table has an empty cell where JSON would leave the key out."""
    return name in record and record.peek(name) != "" and not is_nan(record.peek(name))


def has_text(record: Record, settings: Settings) -> bool:
    """Whether the row is an example without its tokens, or a setting or dataset_info.json says that it should be."""
    column_map = columns_from_settings(settings) | dict(record.column_map)
    if TEXT_PARTS & column_map.keys():
        return True
    parts = {part for part, name in find_columns(record, column_map).items() if has_value(record, name)}
    return bool(parts & {"messages", "text"}) or parts >= {"prompt", "response"}


def read_numbers(record: Record, name: str, length: int | None = None) -> np.ndarray:
    """A column with a whole number for each token, as an array [T]."""
    values = parse_if_string(record[name], name)
    if not isinstance(values, list):
        raise BadRow(f"{name} must be a list with a number for each token, but it is {excerpt(values)}.")
    if length is not None and len(values) != length:
        raise BadRow(f"the row has {len(values)} {name} for {length} input_ids. Give one for each token.")

    for value in values:
        is_id = isinstance(value, int | float) and 0 <= value < ID_LIMIT and value == int(value)
        if not is_id and (name, value) != ("labels", IGNORE_INDEX):
            raise BadRow(
                f"{name} holds {excerpt(value)}. Give a flat list of whole numbers from 0, "
                f"with {IGNORE_INDEX} in labels for an untrained token."
            )
    return np.array(values, np.int64)


def read_images(record: Record, chat_tokenizer: ChatTokenizer) -> list[ImageRef]:
    """The images whose tokens `input_ids` holds."""
    images = []
    for entry in read_image_column(record, record.column_map):
        if not chat_tokenizer.processor:
            raise BadRow("the row has images, and this model takes only text. Choose an image-text model.")
        image = read_image_header(record, entry)
        image.tokens = chat_tokenizer.processor.expand(image).num_image_tokens
        image.processor = chat_tokenizer.processor
        images.append(image)
    return images
