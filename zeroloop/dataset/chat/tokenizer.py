"""From a conversation to its text, and from that to tokens. What a user typed stays text."""

import re
from bisect import bisect_left, bisect_right
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np

from zeroloop.config import Settings, UserError
from zeroloop.dataset.chat.markers import Markers
from zeroloop.dataset.chat.masks import THOUGHT_END, Answer, find_answers
from zeroloop.dataset.chat.template import FIRST, IMAGE, OTHER_TEMPLATE, Template, install_template, said
from zeroloop.dataset.chat.turns import Turns
from zeroloop.dataset.formats import Conversation, Message
from zeroloop.dataset.image_placeholders import PLACEHOLDER, mismatch
from zeroloop.dataset.image_processor import Processor
from zeroloop.dataset.images import ImageRef, read_header
from zeroloop.dataset.record import BadRow, shown


@dataclass
class Rendered:
    text: str
    answers: list[Answer]  # in characters
    disguised: str | None = None  # if markers were typed: the text with those in disguise
    images: list[ImageRef] = field(default_factory=list)


def without_reasoning(message: Message) -> Message:
    kept = {name: value for name, value in message.items() if name != "reasoning_content"}
    if message["role"] == "assistant" and THOUGHT_END in message["content"]:
        kept["content"] = message["content"].rpartition(THOUGHT_END)[2].lstrip()
    return kept


class ChatTokenizer:
    """A tokenizer or processor, and its chat template. Making one sets its `chat_template` as the settings say."""

    def __init__(self, tokenizer: Any, settings: Settings) -> None:
        given = tokenizer
        self.processor = Processor(given) if hasattr(given, "image_processor") else None
        tokenizer = given.tokenizer if self.processor else given
        if not hasattr(tokenizer, "backend_tokenizer"):
            raise UserError(
                f"{type(tokenizer).__name__} cannot tell where its tokens stand in the text, which exact masks need. "
                "Use a copy of the model that has a tokenizer.json."
            )
        install_template(given, settings)
        tokenizer("a")  # a call resets the truncation and padding that tokenizer.json may ask for
        self.tokenizer, self.backend = tokenizer, tokenizer.backend_tokenizer
        self.template = Template(tokenizer, settings.template_date, images=bool(self.processor))
        self.drop_reasoning = settings.drop_reasoning
        self.added = {token.content: index for index, token in self.backend.get_added_tokens_decoder().items()}
        self.added_ids = set(self.added.values())
        self.image_ids: set[int] = set()  # the markers that have stood for an image so far, or round one
        self.stop_ids: set[int] = set()  # those that have ended an answer or a text so far

    @cached_property
    def identity(self) -> list[Any]:
        """All that decides the tokens."""
        template, tokenizer = self.tokenizer.chat_template, self.backend.to_str()
        date = self.template.date if "strftime_now" in str(template) else None
        special = self.tokenizer.special_tokens_map, self.backend.encode_special_tokens
        images = self.processor and [self.processor.own.to_dict(), self.processor.own.image_processor.to_dict()]
        return [tokenizer, special, template, date, self.drop_reasoning, images]

    @cached_property
    def turns(self) -> Turns:
        return Turns(self.template, self.added, self.tokenizer.eos_token)

    @cached_property
    def markers(self) -> Markers:
        return Markers(self.tokenizer, self.turns.turn_markers)

    def render(self, conversation: Conversation) -> Rendered:
        """The text of `apply_chat_template`, and where the assistant's turns stand in it."""
        markers = self.markers
        conversation, pictures = self.take_images(conversation)
        messages, tools = self.template.fit(conversation)
        if self.drop_reasoning:
            messages = list(map(without_reasoning, messages))
        safe = [markers.hide(message, answer=message["role"] == "assistant") for message in messages]
        safe_tools = markers.hide(tools)
        text, answers = find_answers(safe, safe_tools, self.template, self.turns, conversation.note)
        if pictures:
            text, answers = self.make_room(text, answers, pictures)
        if safe == messages and safe_tools == tools:
            return Rendered(text, answers, None, pictures)
        conversation.note("have a special token typed in their text, which is tokenised as plain text")
        return Rendered(markers.reveal(text), answers, text, pictures)

    def take_images(self, conversation: Conversation) -> tuple[Conversation, list[ImageRef]]:
        """The conversation with IMAGE for each placeholder, and the images. To a text model, <image> is text."""
        written = [image for message in conversation.messages for image in message.get("images", ())]
        if not self.processor:
            if written:
                raise BadRow("the row has images, and this model takes only text. Choose an image-text model.")
            return conversation, []
        messages = [{name: value for name, value in each.items() if name != "images"} for each in conversation.messages]
        for message in messages:
            if message["role"] != "assistant":
                message["content"] = message["content"].replace(PLACEHOLDER, IMAGE)
        if (count := sum(message["content"].count(IMAGE) for message in messages)) != len(written):
            raise mismatch(count, len(written))
        return replace(conversation, messages=messages), [read_header(conversation.record, each) for each in written]

    def make_room(self, text: str, answers: list[Answer], pictures: list[ImageRef]) -> tuple[str, list[Answer]]:
        """Replace the template's one token for each image by all that the processor writes for it."""
        assert self.processor
        token = self.processor.token
        places = [found.start() for found in re.finditer(re.escape(token), text)]
        if len(places) != len(pictures):
            raise BadRow(
                f"the chat template writes {token} {len(places)} time(s) for {len(pictures)} image(s). "
                f"Keep images to the user's messages, and that token out of the answers. Or: {OTHER_TEMPLATE}"
            )
        texts = list(map(self.processor.text_of, pictures))
        self.image_ids |= self.frame_ids.union(*map(self.marker_ids, texts))

        def moved(at: int) -> int:
            return at + sum(len(each) - len(token) for each in texts[: bisect_left(places, at)])

        whole = "".join(piece + each for piece, each in zip(text.split(token), [*texts, ""], strict=True))
        return whole, [Answer(moved(answer.start), moved(answer.end), answer.weight) for answer in answers]

    def marker_ids(self, text: str) -> set[int]:
        return {index for token, index in self.added.items() if token.strip() and token in text}

    @cached_property
    def frame_ids(self) -> set[int]:
        """The markers that the template puts round an image."""
        with_one, without = (self.template.attempt([message]) for message in (said("user", IMAGE), FIRST))
        return self.marker_ids(with_one) - self.marker_ids(without)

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
