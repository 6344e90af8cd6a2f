"""The chat template, and what it can express. That is found by trying it, never from the model's name."""

import datetime
import json
import re
from collections.abc import Sequence
from functools import cached_property
from typing import Any

from zeroloop.config import Settings, UserError, notice
from zeroloop.config.text import read_text
from zeroloop.dataset.formats import Conversation, Message
from zeroloop.dataset.record import BadRow

BUILT_IN = (
    "{% for message in messages %}{{ message.role | capitalize }}: {{ message.content }}"
    "{% if message.role == 'assistant' %}{{ eos_token }}{% endif %}{{ '\\n\\n' }}{% endfor %}"
    "{% if add_generation_prompt %}Assistant:{% endif %}"
)
IMAGE = "\ufdd0"  # stands for an image in a message's content; Unicode keeps it out of texts
OTHER_TEMPLATE = "Give another template with chat_template."


def said(role: str, content: str, **more: Any) -> Message:
    return {"role": role, "content": content, **more}


# The pieces of the trial conversations. No template writes their words on its own.
SYSTEM, FIRST, SECOND = said("system", "zqsystem"), said("user", "zqfirst"), said("user", "zqsecond")
EARLIER, LAST = said("assistant", "zqearlier"), said("assistant", "zqlast")
FUNCTION = {"name": "zqcall", "arguments": {"key": "zqvalue"}}
CALL = said("assistant", "", tool_calls=[{"id": "call12345", "type": "function", "function": FUNCTION}])
RESULT = said("tool", "zqresult", tool_call_id="call12345", name="zqcall")
PARAMETERS = {"type": "object", "properties": {"key": {"type": "string", "description": "A key."}}, "required": ["key"]}
TOOLS = [{"type": "function", "function": {"name": "zqcall", "description": "zqtool", "parameters": PARAMETERS}}]


def install_template(tokenizer: Any, settings: Settings) -> None:
    """Put the template on the tokenizer or processor, which carries it into final/."""
    if hasattr(tokenizer, "image_processor"):
        inner = tokenizer.tokenizer
        inner.chat_template = tokenizer.chat_template or inner.chat_template  # the tokenizer's may know no images
        install_template(inner, settings)
        tokenizer.chat_template = inner.chat_template
    elif settings.chat_template:
        tokenizer.chat_template = read_text(settings.chat_template, "chat template")
    elif not tokenizer.chat_template:
        opens = tokenizer.bos_token_id in tokenizer("a")["input_ids"][:1]
        tokenizer.chat_template = ("{{ bos_token }}" if opens else "") + BUILT_IN
        notice("The model has no chat template, so it gets a plain one (User: ... Assistant: ...), saved in final/.")


def fixed_date(day: str) -> str:
    """A macro that hides Transformers' `strftime_now`, so that a resume tomorrow sees the same tokens."""
    date = datetime.datetime.fromisoformat(day)
    codes = [f"%{code}" for code in (*"aAbBcCdDeFGHIjmMpRSTuUVwWxXyYzZf", "-d", "-m", "-H", "-I")]
    replaced = "".join(f" | replace('{code}', '{date.strftime(code)}')" for code in codes)
    return "{% macro strftime_now(format) %}{{ format" + replaced + " }}{% endmacro %}\n"


def dumps(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False, default=str)


def with_images(content: str) -> list[dict[str, str]]:
    pieces = filter(None, re.split(f"({IMAGE})", content))
    return [{"type": "image"} if piece == IMAGE else {"type": "text", "text": piece} for piece in pieces]


class Template:
    def __init__(self, tokenizer: Any, day: str, images: bool = False) -> None:
        self.tokenizer, self.date, self.images = tokenizer, fixed_date(day), images

    def source(self, tools: Sequence[Any] = ()) -> str:
        try:
            source: str = self.tokenizer.get_chat_template(tools=tools or None)
        except ValueError as error:
            raise UserError(f"The model has several chat templates and no default. {OTHER_TEMPLATE}") from error
        return self.date + source if "strftime_now" in source else source

    def apply(self, messages: Sequence[Message], tools: Sequence[Any], prompt: bool, parts: bool, text: bool) -> str:
        """`apply_chat_template`, with the content as a list of `parts` and the arguments as `text` if so asked."""
        given = []
        for message in messages:
            message = {name: value for name, value in message.items() if name != "weight"}
            if self.images and IMAGE in message["content"]:
                message["content"] = with_images(message["content"])
            elif parts:
                message["content"] = [{"type": "text", "text": message["content"]}]
            if "reasoning_content" in message:  # templates read it under either name
                message["thinking"] = message["reasoning_content"]
            if text and "tool_calls" in message:
                message["tool_calls"] = [
                    call | {"function": call["function"] | {"arguments": dumps(call["function"]["arguments"])}}
                    for call in message["tool_calls"]
                ]
            given.append(message)
        source = self.source(tools)
        try:
            return self.tokenizer.apply_chat_template(
                given, tools=tools or None, chat_template=source, add_generation_prompt=prompt, tokenize=False
            )
        except Exception as error:  # a template is a program, and can fail in any way
            raise BadRow(f"the chat template fails on it: {str(error).rstrip('.')}. {OTHER_TEMPLATE}") from None

    def render(self, messages: Sequence[Message], tools: Sequence[Any] = (), prompt: bool = False) -> str:
        text = any("tool_calls" in message for message in messages) and self.calls == "text"
        return self.apply(messages, tools, prompt, self.wants_parts, text)

    def attempt(self, messages: Sequence[Message], tools: Sequence[Any] = (), prompt: bool = False) -> str:
        try:
            return self.render(messages, tools, prompt)
        except BadRow:
            return ""

    @cached_property
    def wants_parts(self) -> bool:
        """Whether content must be a list, as in many templates for images."""
        problems = []
        for parts in (False, True):
            try:
                rendered = self.apply([FIRST, LAST], (), False, parts, False)
            except BadRow as error:
                problems.append(str(error))
                continue
            if FIRST["content"] in rendered and LAST["content"] in rendered:
                return parts
            problems.append(f"the chat template leaves out some of it. {OTHER_TEMPLATE}")
        raise UserError(f"A plain question and answer cannot be trained, since {problems[0]}")

    @cached_property
    def calls(self) -> str | None:
        """Whether the template takes a call's arguments as an "object" or as JSON "text", if it writes calls."""
        for form in ("object", "text"):
            try:
                rendered = self.apply([FIRST, CALL, RESULT, LAST], TOOLS, False, self.wants_parts, form == "text")
            except BadRow:
                continue
            if "zqvalue" in rendered and "zqresult" in rendered and repr(FUNCTION["arguments"]) not in rendered:
                return form
        return None

    @cached_property
    def writes(self) -> dict[str, bool]:
        return {
            "system": "zqsystem" in self.attempt([SYSTEM, FIRST, LAST]),
            "tools": "zqtool" in self.attempt([FIRST, LAST], TOOLS),
            "results": bool(self.calls) or "zqresult" in self.attempt([FIRST, EARLIER, RESULT, LAST]),
        }

    def fit(self, conversation: Conversation) -> tuple[list[Message], list[Any]]:
        """The messages and tools, with whatever the template has no place for written into the text."""
        messages, tools = [dict(message) for message in conversation.messages], conversation.tools

        def moved(what: str, where: str) -> None:
            conversation.note(f"have {what}, which the chat template leaves out; written {where} instead")

        if tools and not self.writes["tools"]:
            moved("tools", "into the system message")
            listed = said("system", "\n".join(["You can call these tools:", *map(dumps, tools)]))
            at = int(messages[0]["role"] == "system")
            messages[: at + 1], tools = [join(messages[0], listed) if at else listed, messages[at]], []
        fitted: list[Message] = []
        for message in messages:
            role = message["role"]
            if "tool_calls" in message and not self.calls:
                moved("tool calls", "into the answer as <tool_call>JSON</tool_call>")
                calls = [f"<tool_call>\n{dumps(call['function'])}\n</tool_call>" for call in message.pop("tool_calls")]
                message["content"] = "\n".join(filter(None, [message["content"], *calls]))
            elif role == "tool" and not self.writes["results"]:
                moved("tool results", "as user messages")
                message = said("user", f"<tool_response>\n{message['content']}\n</tool_response>")
            elif role == "system" and not self.writes["system"]:
                moved("a system message", "at the start of the first user message")
                message = said("user", message["content"])
            if fitted and fitted[-1]["role"] == message["role"] == "user":
                message = join(fitted.pop(), message)
            fitted.append(message)
        return fitted, tools


def join(first: Message, second: Message) -> Message:
    return first | {"content": f"{first['content']}\n\n{second['content']}"}
