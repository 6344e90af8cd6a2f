"""From a conversation to its text, and from that to tokens. What a user typed stays text."""

from bisect import bisect_left, bisect_right
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from zeroloop.config import Settings, UserError
from zeroloop.rows.markers import Markers
from zeroloop.rows.masks import THOUGHT_END, Answer, find_answers
from zeroloop.rows.record import BadRow, shown
from zeroloop.rows.shapes import Conversation, Message
from zeroloop.rows.template import Template, install_template
from zeroloop.rows.turns import Turns


@dataclass
class Rendered:
    text: str
    answers: list[Answer]  # in characters
    disguised: str | None = None  # if markers were typed: the text with those in disguise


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
        template, tokenizer = self.tokenizer.chat_template, self.backend.to_str()
        date = self.template.date if "strftime_now" in str(template) else None
        special = self.tokenizer.special_tokens_map, self.backend.encode_special_tokens
        return [tokenizer, special, template, date, self.drop_reasoning]

    @cached_property
    def turns(self) -> Turns:
        return Turns(self.template, self.added, self.tokenizer.eos_token)

    @cached_property
    def markers(self) -> Markers:
        return Markers(self.tokenizer, self.turns.turn_markers)

    def render(self, conversation: Conversation) -> Rendered:
        """The text of `apply_chat_template`, and where the assistant's turns stand in it."""
        markers = self.markers
        messages, tools = self.template.fit(conversation)
        if self.drop_reasoning:
            messages = list(map(without_reasoning, messages))
        safe = [markers.hide(message, answer=message["role"] == "assistant") for message in messages]
        safe_tools = markers.hide(tools)
        text, answers = find_answers(safe, safe_tools, self.template, self.turns, conversation.note)
        if safe == messages and safe_tools == tools:
            return Rendered(text, answers)
        conversation.note("have a special token typed in their text, which is tokenised as plain text")
        return Rendered(markers.reveal(text), answers, text)

    def tokenize(self, rendered: Rendered) -> tuple[np.ndarray, list[Answer]]:
        """The ids, and the answers counted in tokens. A token that is partly in an answer belongs to it."""
        check_characters(rendered.text)
        if rendered.disguised is None:
            encoding = self.backend.encode(rendered.text, add_special_tokens=False)
            ids = encoding.ids
        else:
            encoding, ids = self.markers.tokenize(rendered.disguised)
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
        ends = ids[-2:].count(last) if ids[-1:] == [last] else 0
        return np.array([*ids[: len(ids) - ends], last])


def check_characters(text: str) -> None:
    try:
        text.encode()
    except UnicodeEncodeError as error:
        near = shown(text[max(0, error.start - 20) : error.end + 10])
        raise BadRow(f"a character is damaged, or in another encoding, at the ? in {near}. Save it as UTF-8.") from None
