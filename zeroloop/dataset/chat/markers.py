"""Keeping a typed turn marker from forging a turn.

The marker wears a disguise of the same length while the template runs, so every position stays true. The row then goes
to a twin of the tokenizer that knows the markers only in disguise, with the template's own markers disguised instead.
"""

import json
import re
from collections.abc import Callable
from functools import cached_property
from typing import Any

from zeroloop.dataset.chat.turns import any_of
from zeroloop.dataset.record import BadRow


def disguise(marker: str) -> str:
    """Nobody types this, and no template acts on it or escapes it: it starts with a cuneiform sign."""
    return chr(0x12000 + ord(marker[0]) % 0x300) + marker[1:]


def on_strings(change: Callable[[str], str], value: Any) -> Any:
    if isinstance(value, dict):
        return {change(key): on_strings(change, item) for key, item in value.items()}
    if isinstance(value, list):
        return [on_strings(change, item) for item in value]
    return change(value) if isinstance(value, str) else value


class Markers:
    def __init__(self, tokenizer: Any, turn_markers: set[str]) -> None:
        self.backend, self.unknown = tokenizer.backend_tokenizer, tokenizer.unk_token_id
        self.added = self.backend.get_added_tokens_decoder()
        special = {token.content for token in self.added.values() if token.special}
        markers = {marker for marker in special | turn_markers if marker.strip()}
        disguises = {disguise(marker): marker for marker in markers}
        self.swaps = disguises | {marker: hidden for hidden, marker in disguises.items()}
        # A model may be taught to write special tokens, for boxes or reasoning, but never those that make a turn.
        in_answers = markers & {*turn_markers, tokenizer.bos_token, tokenizer.eos_token, tokenizer.pad_token}
        self.in_answers, self.anywhere, self.disguised, self.either = (
            re.compile(any_of(words)) for words in (in_answers, markers, disguises, self.swaps)
        )

    def swap(self, pattern: re.Pattern[str], text: str) -> str:
        return pattern.sub(lambda found: self.swaps[found[0]], text)

    def hide(self, value: Any, answer: bool = False) -> Any:
        return on_strings(lambda text: self.swap(self.in_answers if answer else self.anywhere, text), value)

    def reveal(self, text: str) -> str:
        return self.swap(self.disguised, text)

    def tokenize(self, text: str) -> tuple[Any, list[int]]:
        """The encoding and ids of a text, in which the markers that are disguised are plain text.

        It is read in one piece, so the words round a typed marker get the tokens that any other text would.
        """
        twin, true_ids = self.twin
        encoding = twin.encode(self.swap(self.either, text), add_special_tokens=False)
        for index in set(encoding.ids) - true_ids.keys() - {self.unknown}:
            if index in self.added:  # the vocabulary itself spells the marker
                raise BadRow(f"the tokenizer cannot write {self.added[index].content} as plain text. Remove it.")
        return encoding, [true_ids.get(index, index) for index in encoding.ids]

    @cached_property
    def twin(self) -> tuple[Any, dict[int, int]]:
        """The twin, and the true id of each of its added tokens."""
        description = json.loads(self.backend.to_str())
        for token in description["added_tokens"]:
            token["content"] = self.swaps.get(token["content"], token["content"])
        twin = type(self.backend).from_str(json.dumps(description))
        return twin, {twin.token_to_id(token["content"]): token["id"] for token in description["added_tokens"]}
