"""ChatTokenizer: `render` turns a conversation into text, and `tokenize` turns that into token ids and answer spans.

The ids are those of `apply_chat_template`, except that a special token which is typed in a message stays plain text.
"""

from __future__ import annotations

import re
from bisect import bisect_left, bisect_right
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import TYPE_CHECKING, cast

import numpy as np

from zeroloop.config import Settings, UserError
from zeroloop.dataset.chat.arguments import TemplateKwargs, as_key, kwargs_of_row, kwargs_of_run
from zeroloop.dataset.chat.fallbacks import adapt_to_template
from zeroloop.dataset.chat.markers import MarkerEscaper
from zeroloop.dataset.chat.masks import THINK_END, Answer, find_answers
from zeroloop.dataset.chat.omissions import are_words_written, descriptions_in, is_written, texts_in
from zeroloop.dataset.chat.template import (
    FIRST_QUESTION,
    IMAGE_SENTINEL,
    USE_ANOTHER_TEMPLATE,
    ChatTemplate,
    install_template,
    make_message,
)
from zeroloop.dataset.chat.turns import TurnFormat
from zeroloop.dataset.formats import Conversation
from zeroloop.dataset.image_files import read_image_header
from zeroloop.dataset.image_placeholders import IMAGE_PLACEHOLDER, placeholder_mismatch
from zeroloop.dataset.image_processor import Processor
from zeroloop.dataset.images import ImageRef
from zeroloop.dataset.messages import Message, Tool
from zeroloop.dataset.record import WARNING, BadRow, Json, excerpt

if TYPE_CHECKING:
    from tokenizers import Encoding
    from transformers import PreTrainedTokenizerBase, ProcessorMixin

MAX_TURN_FORMATS = 64  # every row may have template arguments of its own


@dataclass
class Rendered:
    """A conversation as the chat template writes it."""

    text: str
    answers: list[Answer]  # as character spans
    escaped_text: str | None = None  # if special tokens were typed in the messages: `text` with those escaped
    images: list[ImageRef] = field(default_factory=list)


class ChatTokenizer:
    """Wraps a tokenizer, or a vision-language model's processor. This sets its `chat_template` as the settings say."""

    def __init__(self, tokenizer: PreTrainedTokenizerBase | ProcessorMixin, settings: Settings) -> None:
        takes_images = hasattr(tokenizer, "image_processor")
        self.processor = Processor(tokenizer) if takes_images else None
        self.tokenizer: PreTrainedTokenizerBase = tokenizer.tokenizer if takes_images else tokenizer
        if not hasattr(self.tokenizer, "backend_tokenizer"):
            raise UserError(
                f"{type(self.tokenizer).__name__} gives no character offsets for its tokens, which exact masks need. "
                "Use a copy of the model that has a tokenizer.json."
            )
        install_template(tokenizer, settings)
        self.template = ChatTemplate(self.tokenizer, settings.template_date, takes_images, kwargs_of_run(settings))
        self.template_date = settings.template_date
        self.drop_reasoning = settings.drop_reasoning
        self.default_system = settings.default_system
        self.turn_formats: dict[str, TurnFormat] = {}  # by a row's template arguments, which can change the prompt

        # Text is encoded by the Rust backend directly. One call through the wrapper first turns off any truncation
        # and padding that tokenizer.json has set on the backend.
        self.tokenizer("a")
        self.backend = self.tokenizer.backend_tokenizer
        added_tokens = self.backend.get_added_tokens_decoder()
        self.added_vocab: dict[str, int] = {token.content: token_id for token_id, token in added_tokens.items()}
        self.added_ids = set(self.added_vocab.values())
        self.vocabulary_size = len(self.tokenizer)
        self.own_tokens = set(settings.add_special_tokens)

        # These two grow as rows are tokenized.
        self.image_ids: set[int] = set()  # the special tokens that stand for an image, or surround one
        self.stop_ids: set[int] = set()  # the special tokens that have ended an answer or a text

    @cached_property
    def identity(self) -> dict[str, Json]:
        """This tokenizer's part of the cache key: everything in it that decides the tokens."""
        chat_template = self.tokenizer.chat_template
        identity = {
            "tokenizer": self.backend.to_str(),
            "special_tokens": self.tokenizer.special_tokens_map,
            "encode_special_tokens": self.backend.encode_special_tokens,
            "chat_template": chat_template,
            "drop_reasoning": self.drop_reasoning,
            "default_system": self.default_system,
            "template_kwargs": self.template.kwargs,
        }
        if "strftime_now" in str(chat_template):
            identity["date"] = self.template.date_macro
        if self.own_tokens:
            identity["own_tokens"] = sorted(self.own_tokens)
        if self.processor:
            identity["processor"] = self.processor.hf_processor.to_dict()
            identity["image_processor"] = self.processor.hf_processor.image_processor.to_dict()
        return identity

    # The template is probed only when a conversation needs it, so that plain text can be trained with any template.
    @cached_property
    def turn_format(self) -> TurnFormat:
        return TurnFormat(self.template, self.added_vocab, self.tokenizer.eos_token)

    @cached_property
    def escaper(self) -> MarkerEscaper:
        return MarkerEscaper(self.tokenizer, self.turn_format.turn_markers, self.own_tokens)

    def turn_format_for(self, row_kwargs: TemplateKwargs) -> TurnFormat:
        """The turn format, with its template, under a row's arguments. Those override the run's."""
        switches = {name: value for name, value in row_kwargs.items() if name != "documents"}
        if not switches:
            return self.turn_format
        key = as_key(switches)
        if key not in self.turn_formats:
            if len(self.turn_formats) == MAX_TURN_FORMATS:
                self.turn_formats.clear()
            kwargs = self.template.kwargs | switches
            template = ChatTemplate(self.tokenizer, self.template_date, self.template.takes_images, kwargs)
            try:
                self.turn_formats[key] = TurnFormat(template, self.added_vocab, self.tokenizer.eos_token)
            except UserError as error:
                raise BadRow(f"its template arguments, {excerpt(switches)}, cannot be used. {error}") from None
        return self.turn_formats[key]

    def render(self, conversation: Conversation) -> Rendered:
        """Apply the chat template, and find the assistant's answers in the text."""
        escaper = self.escaper  # first, so that an unusable template is reported before any fault of this row
        row_kwargs = kwargs_of_row(conversation.record, self.template.reads)
        escaped_kwargs = escaper.escape_kwargs(row_kwargs)
        turn_format = self.turn_format_for(escaped_kwargs)
        template = turn_format.template

        conversation, images = self.extract_images(self.with_default_system(conversation))
        messages, tools = adapt_to_template(conversation, template)
        if self.drop_reasoning:
            messages = [without_reasoning(message) for message in messages]
        if "documents" in escaped_kwargs:
            template = template.with_documents(escaped_kwargs["documents"])

        escaped_messages = [escaper.escape_message(message) for message in messages]
        escaped_tools = escaper.escape_tools(tools)
        allow_shortened_answer = self.drop_reasoning or conversation.record.released_rules
        text, answers = find_answers(
            escaped_messages, escaped_tools, template, turn_format, conversation.note, allow_shortened_answer
        )
        note_unwritten_inputs(escaped_messages, escaped_tools, template, text, conversation.note)
        for marker in sorted(turn_format.stop_tokens - self.added_vocab.keys()):
            conversation.note(
                f"{WARNING}end their answers with {marker}, which is no token of the tokenizer, so the trained model "
                "would never stop. Add it with add_special_tokens, or give another chat_template"
            )
        if images:
            text, answers = self.expand_image_tokens(text, answers, images)

        if (escaped_messages, escaped_tools, escaped_kwargs) == (messages, tools, row_kwargs):
            return Rendered(text, answers, images=images)
        conversation.note("have a special token typed in their text, which is tokenized as plain text")
        return Rendered(escaper.unescape(text), answers, escaped_text=text, images=images)

    def with_default_system(self, conversation: Conversation) -> Conversation:
        """As in LLaMA-Factory, `default_system` stands in for a system message that is missing or empty."""
        if not self.default_system:
            return conversation
        messages = conversation.messages
        if any(message["role"] == "system" and message["content"].strip() for message in messages):
            return conversation
        others = [message for message in messages if message["role"] != "system"]
        return replace(conversation, messages=[make_message("system", self.default_system, weight=1.0), *others])

    def tokenize(self, rendered: Rendered) -> tuple[np.ndarray, list[Answer]]:
        """Returns the token ids [T], and the answers as token spans."""
        check_valid_unicode(rendered.text)
        if rendered.escaped_text is None:
            encoding = self.backend.encode(rendered.text, add_special_tokens=False)
            input_ids = encoding.ids
        else:
            encoding, input_ids = self.escaper.tokenize(rendered.escaped_text)

        answers = [self.to_token_span(answer, encoding, input_ids) for answer in rendered.answers]
        for answer in answers:
            if answer.start < answer.end and input_ids[answer.end - 1] in self.added_ids:
                self.stop_ids.add(input_ids[answer.end - 1])
        return np.array(input_ids), answers

    def to_token_span(self, answer: Answer, encoding: Encoding, input_ids: list[int]) -> Answer:
        """Convert a character span to a token span. A token that is partly inside the answer belongs to it."""

        def characters_of(position: int) -> tuple[int, int]:
            return cast("tuple[int, int]", encoding.token_to_chars(position))  # it is None only past the last token

        positions = range(len(input_ids))
        start = bisect_right(positions, answer.start, key=lambda position: characters_of(position)[1])
        end = bisect_left(positions, answer.end, key=lambda position: characters_of(position)[0])
        # The exception is the prompt's last special token, if it has absorbed the answer's leading white space.
        if start < end and input_ids[start] in self.added_ids and characters_of(start)[0] < answer.start:
            start += 1
        return Answer(start, end, answer.weight)

    def tokenize_text(self, text: str) -> np.ndarray:
        """The ids [T] of plain text, with no chat template. Special tokens in the text stay special.

        They start with BOS if the tokenizer adds one, and end with EOS. Neither is doubled if the text has it already.
        """
        check_valid_unicode(text)
        input_ids = self.backend.encode(text).ids
        bos_id = self.tokenizer.bos_token_id
        eos_id = self.tokenizer.eos_token_id
        if input_ids[:2] == [bos_id, bos_id]:
            input_ids = input_ids[1:]
        if eos_id is not None:
            self.stop_ids.add(eos_id)
            if input_ids[-2:] == [eos_id, eos_id]:
                input_ids.pop()
            elif input_ids[-1:] != [eos_id]:
                input_ids.append(eos_id)
        return np.array(input_ids)

    def extract_images(self, conversation: Conversation) -> tuple[Conversation, list[ImageRef]]:
        """Returns the conversation with IMAGE_SENTINEL for each <image>, and its images in order.

        To a text-only model, <image> is ordinary text.
        """
        entries = [entry for message in conversation.messages for entry in message.get("images", ())]
        if not self.processor:
            if entries:
                raise BadRow("the row has images, and this model takes only text. Choose an image-text model.")
            return conversation, []

        messages = []
        for original in conversation.messages:
            message = {name: value for name, value in original.items() if name != "images"}
            if message["role"] != "assistant":
                message["content"] = message["content"].replace(IMAGE_PLACEHOLDER, IMAGE_SENTINEL)
            messages.append(message)
        num_placeholders = sum(message["content"].count(IMAGE_SENTINEL) for message in messages)
        if num_placeholders != len(entries):
            raise placeholder_mismatch(num_placeholders, len(entries))

        images = [read_image_header(conversation.record, entry) for entry in entries]
        return replace(conversation, messages=messages), images

    def expand_image_tokens(self, text: str, answers: list[Answer], images: list[ImageRef]) -> tuple[str, list[Answer]]:
        """Replace the template's one token for each image by the processor's many, and shift the answers to match.

        This also sets each image's `tokens` and `processor`.
        """
        assert self.processor
        image_token = self.processor.token
        image_offsets = [match.start() for match in re.finditer(re.escape(image_token), text)]
        if len(image_offsets) != len(images):
            raise BadRow(
                f"the chat template writes {image_token} {len(image_offsets)} time(s) for {len(images)} image(s). "
                f"Keep images to the user's messages, and that token out of the answers. Or: {USE_ANOTHER_TEMPLATE}"
            )

        expansions = [self.processor.expand(image) for image in images]
        self.image_ids |= self.image_delimiter_ids
        expanded_text, *texts_after_images = text.split(image_token)
        for image, expansion, text_after in zip(images, expansions, texts_after_images, strict=True):
            image.tokens = expansion.num_image_tokens
            image.processor = self.processor
            self.image_ids |= self.added_ids_in(expansion.text)
            expanded_text += expansion.text + text_after

        def shifted(offset: int) -> int:
            earlier_expansions = expansions[: bisect_left(image_offsets, offset)]
            return offset + sum(len(expansion.text) - len(image_token) for expansion in earlier_expansions)

        return expanded_text, [Answer(shifted(answer.start), shifted(answer.end), answer.weight) for answer in answers]

    @cached_property
    def image_delimiter_ids(self) -> set[int]:
        """The special tokens that the template writes for an image, such as <|vision_start|> and <|vision_end|>."""
        with_image = self.template.try_render([make_message("user", IMAGE_SENTINEL)])
        without_image = self.template.try_render([FIRST_QUESTION])
        return self.added_ids_in(with_image) - self.added_ids_in(without_image)

    def added_ids_in(self, text: str) -> set[int]:
        return {token_id for token, token_id in self.added_vocab.items() if token.strip() and token in text}


def note_unwritten_inputs(
    messages: list[Message], tools: list[Tool], template: ChatTemplate, text: str, note: Callable[[str], None]
) -> None:
    """Report what the template was given besides the messages' text, and has made no use of."""
    for name in template.kwargs:
        if not template.reads(name):
            note(f"have the template argument {excerpt(name)}, which the chat template does not read")
    for document in template.kwargs.get("documents", ()):
        if not all(is_written(value, text) for value in texts_in(document)):
            note("have a document that the chat template leaves out, in part or in full")
    # A schema's other strings, such as "object", are its syntax, which a template may write in its own way.
    if not all(are_words_written(description, text) for description in descriptions_in(tools)):
        note("have a description in their tools that the chat template leaves out, in part or in full")
    # A tool result's name only pairs it with its call.
    speakers = [str(message["name"]) for message in messages if "name" in message and message["role"] != "tool"]
    if any(speaker not in text for speaker in speakers):
        note("have a message key name, which the chat template leaves out")


def without_reasoning(message: Message) -> Message:
    stripped = {name: value for name, value in message.items() if name != "reasoning_content"}
    if message["role"] == "assistant" and THINK_END in message["content"]:
        _, _, after_reasoning = message["content"].rpartition(THINK_END)
        stripped["content"] = after_reasoning.lstrip()
    return stripped


def check_valid_unicode(text: str) -> None:
    """Raise on a lone surrogate, which is what an invalid byte in the file was read as."""
    try:
        text.encode()
    except UnicodeEncodeError as error:
        context = excerpt(text[max(0, error.start - 20) : error.end + 10])
        raise BadRow(
            f"a character is damaged, or in another encoding, at the ? in {context}. Save it as UTF-8."
        ) from None
