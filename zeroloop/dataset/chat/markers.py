"""Special tokens that are typed in a message must stay plain text, or a message could forge a turn.

A marker here is any special token, or any other added token with which the template delimits turns. In three steps:

1. Before rendering, each typed marker is escaped: its first character is replaced by a rare one. The length stays the
   same, so character positions in the rendered text stay valid.
2. After rendering, the two forms are swapped. The typed markers get their real spelling back, and the template's own
   markers become the escaped ones.
3. A copy of the tokenizer, which knows the markers only by their escaped spelling, encodes that text. So the template's
   markers become special tokens, and the typed ones are split up like any other text.
"""

from __future__ import annotations

import json
import re
from functools import cached_property
from typing import TYPE_CHECKING, NamedTuple

from zeroloop.dataset.chat.turns import any_of
from zeroloop.dataset.messages import Message, Tool
from zeroloop.dataset.record import BadRow, Json

if TYPE_CHECKING:
    from tokenizers import Encoding, Tokenizer
    from transformers import PreTrainedTokenizerBase

# Escapes are cuneiform signs: nobody types them, and no template acts on them or escapes them in its turn.
FIRST_ESCAPE_CODE_POINT = 0x12000
NUM_ESCAPE_CODE_POINTS = 0x300


class EscapedTokenizer(NamedTuple):
    """The copy of the tokenizer in step 3."""

    backend: Tokenizer
    original_ids: dict[int, int]  # for each of the copy's added tokens, its id in the real tokenizer


def escaped_spelling(marker: str) -> str:
    first_character = chr(FIRST_ESCAPE_CODE_POINT + ord(marker[0]) % NUM_ESCAPE_CODE_POINTS)
    return first_character + marker[1:]


class MarkerEscaper:
    def __init__(self, tokenizer: PreTrainedTokenizerBase, turn_markers: set[str], own_tokens: set[str]) -> None:
        """`own_tokens` are the run's `add_special_tokens`, which are there to be typed, unless they delimit turns."""
        self.backend = tokenizer.backend_tokenizer
        self.unk_token_id = tokenizer.unk_token_id
        self.added_tokens = self.backend.get_added_tokens_decoder()  # by id

        special_tokens = {token.content for token in self.added_tokens.values() if token.special}
        markers = {marker for marker in (special_tokens - own_tokens) | turn_markers if marker.strip()}
        # An answer may teach the model to write special tokens, as for boxes or reasoning, but none that delimit turns.
        delimiters = markers & {*turn_markers, tokenizer.bos_token, tokenizer.eos_token, tokenizer.pad_token}

        marker_by_escape = {escaped_spelling(marker): marker for marker in markers}
        escape_by_marker = {marker: escape for escape, marker in marker_by_escape.items()}
        self.other_spelling = marker_by_escape | escape_by_marker

        self.marker_pattern = re.compile(any_of(markers))
        self.delimiter_pattern = re.compile(any_of(delimiters))
        self.escaped_pattern = re.compile(any_of(marker_by_escape))
        self.either_pattern = re.compile(any_of(self.other_spelling))

    def escape_message(self, message: Message) -> Message:
        pattern = self.delimiter_pattern if message["role"] == "assistant" else self.marker_pattern
        return self.swap_in_json(pattern, message)

    def escape_tools(self, tools: list[Tool]) -> list[Tool]:
        return self.swap_in_json(self.marker_pattern, tools)

    def escape_kwargs(self, kwargs: dict[str, Json]) -> dict[str, Json]:
        return self.swap_in_json(self.marker_pattern, kwargs)

    def unescape(self, text: str) -> str:
        return self.swap(self.escaped_pattern, text)

    def swap(self, pattern: re.Pattern[str], text: str) -> str:
        """Give each match of `pattern` its other spelling: escape it if it is plain, and the reverse."""
        return pattern.sub(lambda match: self.other_spelling[match[0]], text)

    def swap_in_json(self, pattern: re.Pattern[str], value: Json) -> Json:
        """Apply `swap` to every string in `value`, keys included."""
        if isinstance(value, str):
            return self.swap(pattern, value)
        if isinstance(value, dict):
            return {self.swap(pattern, key): self.swap_in_json(pattern, item) for key, item in value.items()}
        if isinstance(value, list):
            return [self.swap_in_json(pattern, item) for item in value]
        return value

    def tokenize(self, escaped_text: str) -> tuple[Encoding, list[int]]:
        """Steps 2 and 3. Returns the encoding, for its character offsets, and the real token ids.

        The text is encoded in one piece, so the words around a typed marker get the same tokens as in any other text.
        """
        backend, original_ids = self.escaped_tokenizer
        encoding = backend.encode(self.swap(self.either_pattern, escaped_text), add_special_tokens=False)

        # Some vocabularies also have a marker as an ordinary piece, under the marker's own id.
        ordinary_ids = set(encoding.ids) - original_ids.keys() - {self.unk_token_id}
        for token_id in ordinary_ids:
            if token_id in self.added_tokens:
                marker = self.added_tokens[token_id].content
                raise BadRow(f"the tokenizer cannot write {marker} as plain text. Remove it.")
        return encoding, [original_ids.get(token_id, token_id) for token_id in encoding.ids]

    @cached_property
    def escaped_tokenizer(self) -> EscapedTokenizer:
        config = json.loads(self.backend.to_str())
        for token in config["added_tokens"]:
            token["content"] = self.other_spelling.get(token["content"], token["content"])
        backend = type(self.backend).from_str(json.dumps(config))
        original_ids = {backend.token_to_id(token["content"]): token["id"] for token in config["added_tokens"]}
        return EscapedTokenizer(backend, original_ids)
