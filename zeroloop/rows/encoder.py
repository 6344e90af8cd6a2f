"""From a conversation to its text, and from that to tokens. What a user typed stays text."""

import json
import re
from bisect import bisect_left, bisect_right
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from zeroloop.config import Settings, UserError
from zeroloop.rows.masks import THOUGHT_END, Answer, find_answers
from zeroloop.rows.record import BadRow, shown
from zeroloop.rows.shapes import Conversation, Message
from zeroloop.rows.template import Template, install_template
from zeroloop.rows.turns import Turns, any_of


@dataclass
class Rendered:
    text: str
    answers: list[Answer]  # in characters
    disguised: str | None = None  # if markers were typed: the text with those in disguise


def disguise(marker: str) -> str:
    """A string as long as the marker, which nobody types and no template acts on: it starts with a cuneiform sign."""
    return chr(0x12000 + ord(marker[0]) % 0x300) + marker[1:]


def on_strings(change: Callable[[str], str], value: Any) -> Any:
    if isinstance(value, dict):
        return {change(key): on_strings(change, item) for key, item in value.items()}
    if isinstance(value, list):
        return [on_strings(change, item) for item in value]
    return change(value) if isinstance(value, str) else value


def without_reasoning(message: Message) -> Message:
    kept = {name: value for name, value in message.items() if name != "reasoning_content"}
    if message["role"] == "assistant" and THOUGHT_END in message["content"]:
        kept["content"] = message["content"].rpartition(THOUGHT_END)[2].lstrip()
    return kept


class Encoder:
    """A tokenizer and its chat template. Making one sets `tokenizer.chat_template` as the settings say."""

    def __init__(self, tokenizer: Any, settings: Settings) -> None:
        if not hasattr(tokenizer, "backend_tokenizer"):
            raise UserError(
                f"{type(tokenizer).__name__} cannot tell where its tokens stand in the text, which exact masks need. "
                "Use a copy of the model that has a tokenizer.json."
            )
        install_template(tokenizer, settings)
        tokenizer("a")  # a call resets the truncation and padding that tokenizer.json may ask for
        self.tokenizer, self.backend = tokenizer, tokenizer.backend_tokenizer
        self.template, self.drop_reasoning = Template(tokenizer, settings.template_date), settings.drop_reasoning
        self.added = {token.content: index for index, token in self.backend.get_added_tokens_decoder().items()}
        self.added_ids = set(self.added.values())
        self.stop_ids: set[int] = set()  # those that have ended an answer or a text so far

    @cached_property
    def identity(self) -> list[Any]:
        """All that decides the tokens."""
        sources = [
            self.tokenizer.chat_template,
            "strftime_now" in str(self.tokenizer.chat_template) and self.template.date,
        ]
        special = self.tokenizer.special_tokens_map, self.backend.encode_special_tokens
        return [self.backend.to_str(), special, sources, self.drop_reasoning]

    @cached_property
    def turns(self) -> Turns:
        self.template.wants_parts  # noqa: B018 (this refuses a template that cannot write a plain exchange)
        return Turns(self.template, self.added, self.tokenizer.eos_token)

    @cached_property
    def markers(self) -> set[str]:
        special = {token.content for token in self.backend.get_added_tokens_decoder().values() if token.special}
        return {marker for marker in special | self.turns.turn_markers if marker.strip()}

    @cached_property
    def typed(self) -> dict[bool, re.Pattern[str]]:
        """The markers that are mere text, in an answer and elsewhere.

        A model may be taught to write special tokens, for boxes or reasoning, but never those that make a turn.
        """
        ends = self.tokenizer.bos_token, self.tokenizer.eos_token, self.tokenizer.pad_token
        in_answers = self.markers & {*self.turns.turn_markers, *ends}
        return {True: re.compile(any_of(in_answers)), False: re.compile(any_of(self.markers))}

    def render(self, conversation: Conversation) -> Rendered:
        """The text of `apply_chat_template`, and where the assistant's turns stand in it."""
        turns, (messages, tools) = self.turns, self.template.fit(conversation)
        if self.drop_reasoning:
            messages = list(map(without_reasoning, messages))

        def hide(value: Any, answer: bool = False) -> Any:
            return on_strings(lambda text: self.typed[answer].sub(lambda found: disguise(found[0]), text), value)

        safe, safe_tools = [hide(message, message["role"] == "assistant") for message in messages], hide(tools)
        text, answers = find_answers(safe, safe_tools, self.template, turns, conversation.note)
        if safe == messages and safe_tools == tools:
            return Rendered(text, answers)
        conversation.note("have a special token typed in their text, which is tokenised as plain text")
        return Rendered(self.disguises.sub(lambda found: self.swaps[found[0]], text), answers, text)

    def tokenize(self, rendered: Rendered) -> tuple[np.ndarray, list[Answer]]:
        """The ids, and the answers counted in tokens. A token that is partly in an answer belongs to it."""
        check_characters(rendered.text)
        if rendered.disguised is None:
            encoding = self.backend.encode(rendered.text, add_special_tokens=False)
            ids = encoding.ids
        else:
            backend, true_ids = self.twin
            encoding = backend.encode(
                self.either.sub(lambda found: self.swaps[found[0]], rendered.disguised), add_special_tokens=False
            )
            if any(self.added[marker] in encoding.ids for marker in self.markers if self.added[marker] not in true_ids):
                raise BadRow("the tokenizer cannot write the special token in this row as plain text. Remove it.")
            ids = [true_ids.get(index, index) for index in encoding.ids]
        answers, positions, place = [], range(len(ids)), encoding.token_to_chars
        for answer in rendered.answers:
            start = bisect_right(positions, answer.start, key=lambda at: place(at)[1])
            end = bisect_left(positions, answer.end, key=lambda at: place(at)[0])
            if start < end and ids[start] in self.added_ids and place(start)[0] < answer.start:
                start += 1  # the prompt's last marker, which swallowed the white space after it
            self.stop_ids.update(self.added_ids.intersection(ids[max(start, end - 1) : end]))
            answers.append(Answer(start, end, answer.weight))
        return np.array(ids), answers

    def tokenize_text(self, text: str) -> np.ndarray:
        """Plain text with the tokenizer's own start token and an end token, each once. Markers in it are markers."""
        check_characters(text)
        ids, first, last = self.backend.encode(text).ids, self.tokenizer.bos_token_id, self.tokenizer.eos_token_id
        ids = ids[1:] if ids[:2] == [first, first] else ids
        if last is None:
            return np.array(ids)
        self.stop_ids.add(last)
        return np.array(ids[:-1] if ids[-2:] == [last, last] else ids if ids[-1:] == [last] else [*ids, last])

    @cached_property
    def swaps(self) -> dict[str, str]:
        return {marker: disguise(marker) for marker in self.markers} | {
            disguise(marker): marker for marker in self.markers
        }

    @cached_property
    def disguises(self) -> re.Pattern[str]:
        return re.compile(any_of(self.swaps.keys() - self.markers))

    @cached_property
    def either(self) -> re.Pattern[str]:
        return re.compile(any_of(self.swaps))

    @cached_property
    def twin(self) -> tuple[Any, dict[int, int]]:
        """A tokenizer that knows the markers only in disguise, and the true ids of its added tokens.

        It reads a row in one piece, so the words round a typed marker get the tokens that any other text would.
        """
        description = json.loads(self.backend.to_str())
        for token in description["added_tokens"]:
            token["content"] = self.swaps.get(token["content"], token["content"])
        twin = type(self.backend).from_str(json.dumps(description))
        return twin, {twin.token_to_id(self.swaps.get(token, token)): index for token, index in self.added.items()}


def check_characters(text: str) -> None:
    try:
        text.encode()
    except UnicodeEncodeError as error:
        near = shown(text[max(0, error.start - 20) : error.end + 10])
        raise BadRow(f"a character is damaged, or in another encoding, at the ? in {near}. Save it as UTF-8.") from None
