"""The chat template: rendering it, and finding out what it supports.

Nothing is guessed from the model's name. The template is probed: it renders short test conversations, and the output is
searched for their words.
"""

from __future__ import annotations

import copy
import datetime
import json
import re
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Literal

from zeroloop.config import Settings, UserError, notice
from zeroloop.config.chatml import CHATML_TEMPLATE, is_chatml
from zeroloop.config.text import read_text
from zeroloop.dataset.messages import Message, Tool, ToolCall
from zeroloop.dataset.record import BadRow, Json

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase, ProcessorMixin

DEFAULT_TEMPLATE = (
    "{% for message in messages %}{{ message.role | capitalize }}: {{ message.content }}"
    "{% if message.role == 'assistant' %}{{ eos_token }}{% endif %}{{ '\\n\\n' }}{% endfor %}"
    "{% if add_generation_prompt %}Assistant:{% endif %}"
)
IMAGE_SENTINEL = "\ufdd0"  # marks an image in a message's content; it is a Unicode noncharacter, so no text has it
USE_ANOTHER_TEMPLATE = "Give another template with chat_template."
STRFTIME_CODES = (*"aAbBcCdDeFGHIjmMpRSTuUVwWxXyYzZf", "-d", "-m", "-H", "-I")


def make_message(role: str, content: str, **fields: Json) -> Message:
    """Make a message."""
    return {"role": role, "content": content, **fields}


# The messages of the probe conversations. Their words start with "zq", so that no template writes them by itself.
SYSTEM = make_message("system", "zqsystem")
FIRST_QUESTION = make_message("user", "zqfirst")
FIRST_ANSWER = make_message("assistant", "zqearlier")
SECOND_QUESTION = make_message("user", "zqsecond")
LAST_ANSWER = make_message("assistant", "zqlast")  # the last answer
CALL_ARGUMENTS = {"key": "zqvalue"}
TOOL_CALL = make_message(
    "assistant",
    "",
    tool_calls=[{"id": "call12345", "type": "function", "function": {"name": "zqcall", "arguments": CALL_ARGUMENTS}}],
)
TOOL_RESULT = make_message("tool", "zqresult", tool_call_id="call12345", name="zqcall")
TOOL_PARAMETERS = {
    "type": "object",
    "properties": {"key": {"type": "string", "description": "A key."}},
    "required": ["key"],
}
TOOLS = [{"type": "function", "function": {"name": "zqcall", "description": "zqtool", "parameters": TOOL_PARAMETERS}}]


def install_template(tokenizer: PreTrainedTokenizerBase | ProcessorMixin, settings: Settings) -> None:
    """Set the `chat_template` that training uses on the tokenizer or processor, which then saves it in final/."""
    if hasattr(tokenizer, "image_processor"):
        processor = tokenizer
        # The processor's template is preferred, since its tokenizer's may not handle images.
        processor.tokenizer.chat_template = processor.chat_template or processor.tokenizer.chat_template
        install_template(processor.tokenizer, settings)
        processor.chat_template = processor.tokenizer.chat_template
    elif is_chatml(settings.chat_template):
        tokenizer.chat_template = bos_prefix(tokenizer) + CHATML_TEMPLATE
    elif settings.chat_template:
        tokenizer.chat_template = read_text(settings.chat_template, "chat template")
    elif not tokenizer.chat_template:
        tokenizer.chat_template = bos_prefix(tokenizer) + DEFAULT_TEMPLATE
        notice("The model has no chat template, so it gets a plain one (User: ... Assistant: ...), saved in final/.")


def bos_prefix(tokenizer: PreTrainedTokenizerBase) -> str:
    """A built-in template starts with BOS if the model's plain text does."""
    adds_bos = tokenizer.bos_token_id in tokenizer("a")["input_ids"][:1]
    return "{{ bos_token }}" if adds_bos else ""


class ChatTemplate:
    """A tokenizer's chat template, which is given each message in the form that it expects."""

    def __init__(
        self,
        tokenizer: PreTrainedTokenizerBase,
        date: str,
        takes_images: bool = False,
        kwargs: Mapping[str, Json] | None = None,
    ) -> None:
        self.tokenizer = tokenizer
        self.kwargs = dict(kwargs or {})  # such as enable_thinking
        self.date_macro = fixed_date_macro(date)
        self.takes_images = takes_images

    def with_documents(self, documents: Json) -> ChatTemplate:
        """A copy that also gets a row's documents. It keeps what the probes have found out."""
        template = copy.copy(self)
        template.kwargs = self.kwargs | {"documents": documents}
        return template

    def reads(self, variable: str) -> bool:
        return variable in self.words

    @cached_property
    def words(self) -> set[str]:
        """The words in the template's source, which include the name of each variable that it reads."""
        source = self.tokenizer.chat_template
        sources = source.values() if isinstance(source, dict) else [source]
        return set(re.findall(r"\w+", " ".join(sources)))

    def render(
        self, messages: Sequence[Message], tools: Sequence[Tool] = (), add_generation_prompt: bool = False
    ) -> str:
        """The conversation as text. Raises BadRow if the template fails on it."""
        has_tool_calls = any("tool_calls" in message for message in messages)
        return self.apply(
            messages,
            tools,
            add_generation_prompt=add_generation_prompt,
            arguments_as_json=has_tool_calls and self.tool_call_format == "json",
            content_as_parts=self.needs_content_parts,
        )

    def try_render(
        self, messages: Sequence[Message], tools: Sequence[Tool] = (), add_generation_prompt: bool = False
    ) -> str:
        """Like `render`, but returns "" if the template fails."""
        try:
            return self.render(messages, tools, add_generation_prompt)
        except BadRow:
            return ""

    def apply(
        self,
        messages: Sequence[Message],
        tools: Sequence[Tool] = (),
        *,
        add_generation_prompt: bool = False,
        content_as_parts: bool = False,
        arguments_as_json: bool = False,
    ) -> str:
        """Call `apply_chat_template`, with the messages in the given form."""
        converted = [self.convert_message(message, content_as_parts, arguments_as_json) for message in messages]
        source = self.jinja_source(tools)
        try:
            return self.tokenizer.apply_chat_template(
                converted,
                tools=tools or None,
                chat_template=source,
                add_generation_prompt=add_generation_prompt,
                tokenize=False,
                **self.kwargs,
            )
        except Exception as error:  # a template is a program, and can fail in any way
            raise BadRow(f"the chat template fails on it: {str(error).rstrip('.')}. {USE_ANOTHER_TEMPLATE}") from None

    def convert_message(self, message: Message, content_as_parts: bool, arguments_as_json: bool) -> Message:
        converted = {name: value for name, value in message.items() if name != "weight"}
        if self.takes_images and IMAGE_SENTINEL in message["content"]:
            converted["content"] = text_and_image_parts(message["content"])
        elif content_as_parts:
            converted["content"] = [{"type": "text", "text": message["content"]}]
        if "reasoning_content" in message:
            converted["thinking"] = message["reasoning_content"]  # some templates read it under this name
        if arguments_as_json and "tool_calls" in message:
            converted["tool_calls"] = [with_json_arguments(call) for call in message["tool_calls"]]
        return converted

    def jinja_source(self, tools: Sequence[Tool] = ()) -> str:
        try:
            source: str = self.tokenizer.get_chat_template(tools=tools or None)  # a model may have one for tool use
        except ValueError as error:
            raise UserError(f"The model has several chat templates and no default. {USE_ANOTHER_TEMPLATE}") from error
        if "strftime_now" in source:
            return self.date_macro + source
        return source

    @cached_property
    def needs_content_parts(self) -> bool:
        """Whether a message's content must be a list of parts, as in many templates of vision-language models."""
        problems = []
        for content_as_parts in (False, True):
            try:
                text = self.apply([FIRST_QUESTION, LAST_ANSWER], content_as_parts=content_as_parts)
            except BadRow as error:
                problems.append(str(error))
                continue
            if "zqfirst" in text and "zqlast" in text:
                return content_as_parts
            problems.append(f"the chat template leaves out some of it. {USE_ANOTHER_TEMPLATE}")
        raise UserError(f"A plain question and answer cannot be trained, since {problems[0]}")

    @cached_property
    def tool_call_format(self) -> Literal["dict", "json"] | None:
        """Whether the template takes a call's arguments as a dict or as a JSON string. None if it writes no calls."""
        for call_format in ("dict", "json"):
            try:
                text = self.apply(
                    [FIRST_QUESTION, TOOL_CALL, TOOL_RESULT, LAST_ANSWER],
                    TOOLS,
                    content_as_parts=self.needs_content_parts,
                    arguments_as_json=call_format == "json",
                )
            except BadRow:
                continue
            # A template that expects a string prints a dict as Python's repr, which is not JSON.
            if "zqvalue" in text and "zqresult" in text and repr(CALL_ARGUMENTS) not in text:
                return call_format
        return None

    @cached_property
    def supports_system_message(self) -> bool:
        return "zqsystem" in self.try_render([SYSTEM, FIRST_QUESTION, LAST_ANSWER])

    @cached_property
    def supports_tools(self) -> bool:
        return "zqtool" in self.try_render([FIRST_QUESTION, LAST_ANSWER], TOOLS)

    @cached_property
    def supports_tool_results(self) -> bool:
        if self.tool_call_format:
            return True
        return "zqresult" in self.try_render([FIRST_QUESTION, FIRST_ANSWER, TOOL_RESULT, LAST_ANSWER])


def fixed_date_macro(iso_date: str) -> str:
    """A Jinja macro that replaces Transformers' `strftime_now`, so that a resume tomorrow gets the same tokens."""
    date = datetime.datetime.fromisoformat(iso_date)
    filters = ""
    for code in STRFTIME_CODES:
        directive = f"%{code}"
        filters += f" | replace('{directive}', '{date.strftime(directive)}')"
    return "{% macro strftime_now(format) %}{{ format" + filters + " }}{% endmacro %}\n"


def to_json(value: Json) -> str:
    return json.dumps(value, ensure_ascii=False, default=str)


def with_json_arguments(call: ToolCall) -> ToolCall:
    function = call["function"] | {"arguments": to_json(call["function"]["arguments"])}
    return call | {"function": function}


def text_and_image_parts(content: str) -> list[dict[str, str]]:
    parts = []
    for piece in re.split(f"({IMAGE_SENTINEL})", content):
        if piece == IMAGE_SENTINEL:
            parts.append({"type": "image"})
        elif piece:
            parts.append({"type": "text", "text": piece})
    return parts
