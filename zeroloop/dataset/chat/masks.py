"""Where the answers stand in a rendered conversation.

Comparing ever longer prefixes fails on templates that rewrite earlier turns, and searching for an answer's text finds
its copies. So the conversation is rendered a second time with a tag at the end of each piece of text, and removing the
tags must give back the true rendering. An answer runs from the generation prompt that follows the previous message's
tag, through the first end-of-turn token after its own last tag. A tag that is missing shows what the template dropped.
"""

import re
from collections import defaultdict
from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import Any, NamedTuple

from zeroloop.dataset.chat.template import Template
from zeroloop.dataset.chat.turns import Turns
from zeroloop.dataset.formats import Message
from zeroloop.dataset.record import BadRow

TAG = re.compile(r"zqx(\d+)(text|thought|call\d+)xqz")
THOUGHT_END = "</think>"


class Answer(NamedTuple):
    """An assistant's turn, from after the generation prompt through the end-of-turn token."""

    start: int
    end: int
    weight: float


def tag(index: int, kind: str) -> str:
    return f"zqx{index}{kind}xqz"


def with_tag(text: str, index: int, kind: str) -> str:
    body = text.rstrip()  # inside the white space, which the template may trim
    return body + tag(index, kind) + text[len(body) :]


def tagged(message: Message, index: int) -> tuple[Message, list[str]]:
    """The message with its tags, and their kinds."""
    message, kinds = dict(message), []

    def add(text: str, kind: str) -> str:
        kinds.append(kind)
        return with_tag(text, index, kind)

    thought, end, answer = "", "", message["content"]
    if message["role"] == "assistant" and THOUGHT_END in answer:
        thought, end, answer = answer.rpartition(THOUGHT_END)
        thought = add(thought, "thought") if thought.replace("<think>", "").strip() else thought
    if "reasoning_content" in message and message["reasoning_content"].strip():
        message["reasoning_content"] = add(message["reasoning_content"], "thought")
    if answer.strip() or not (kinds or "tool_calls" in message):
        answer = add(answer, "text")
    message["content"] = thought + end + answer
    if "tool_calls" in message:
        message["tool_calls"] = [
            call | {"function": call["function"] | {"name": add(call["function"]["name"], f"call{number}")}}
            for number, call in enumerate(message["tool_calls"])
        ]
    return message, kinds


def untagged(text: str) -> tuple[str, dict[int, dict[str, int]]]:
    """The text without tags, and where each message's tags first stood in it, by kind."""
    places: dict[int, dict[str, int]] = defaultdict(dict)
    removed = 0
    for found in TAG.finditer(text):
        places[int(found[1])].setdefault(found[2], found.start() - removed)
        removed += len(found[0])
    return TAG.sub("", text), places


def inexact(problem: str) -> BadRow:
    return BadRow(f"it cannot be masked exactly, since the chat template {problem}. Change the row or chat_template.")


def find_answers(
    messages: list[Message], tools: Sequence[Any], template: Template, turns: Turns, note: Callable[[str], None]
) -> tuple[str, list[Answer]]:
    """The rendered conversation, and its answers in characters."""
    text = template.render(messages, tools)
    marked, kinds = zip(*map(tagged, messages, range(len(messages))), strict=True)
    again, places = untagged(template.render(marked, tools))
    if again != text:
        raise inexact("writes it differently when a message's last word changes")
    for index, message in enumerate(messages):
        for kind in kinds[index]:
            if kind not in places[index] and (kind != "text" or message["content"].strip()):
                report_loss(kind, index, messages, note)
    answers, asked = [], 0
    for index, message in enumerate(messages):
        asked = index if message["role"] == "user" else asked
        if message["role"] != "assistant" or index == 0:
            continue
        if "text" not in places[index - 1] or not places[index]:
            raise inexact(f"leaves out message {index + bool(places[index - 1])}")
        prompt = prompt_after(marked, index, asked, tools, template)
        length = turns.shared(prompt, text, places[index - 1]["text"])
        start, last = places[index - 1]["text"] + length, max(places[index].values())
        if not turns.optional.endswith(prompt[length:]) or start > min(places[index].values()):
            raise inexact(f"does not put its generation prompt before message {index + 1}")
        stop = turns.stop.search(text, last)
        end = stop.end() if stop else len(text)
        if not stop and not (turns.open_ended and index == len(messages) - 1):
            raise inexact(f"writes no end-of-turn token after message {index + 1}")
        if not stop:
            note(
                "end without an end-of-turn token, since the chat template writes none after the last answer; "
                "to train it, give a chat_template that does"
            )
        answers.append(Answer(start, end, message["weight"]))
    check_apart(answers, messages, places)
    return text, answers


def prompt_after(marked: Sequence[Message], index: int, asked: int, tools: Sequence[Any], template: Template) -> str:
    """What a model would be shown, between the previous message's text and its own turn.

    Only the messages that can matter are rendered, so that a long conversation costs no more per turn than a short one.
    """
    first = index - 1
    while marked[first]["role"] == "tool":
        first -= 1
    needed = {asked, *range(first, index), *([0] if marked[0]["role"] == "system" else [])}
    prompted = template.render([marked[at] for at in sorted(needed)], tools, prompt=True)
    _, found, prompt = prompted.partition(tag(index - 1, "text"))
    if not found:
        raise inexact(f"leaves out message {index} when it prompts for an answer")
    return TAG.sub("", prompt)


def report_loss(kind: str, index: int, messages: list[Message], note: Callable[[str], None]) -> None:
    if kind != "thought":
        what = "the text" if kind == "text" else "a tool call"
        raise inexact(f"leaves out {what} of message {index + 1} (from the {messages[index]['role']})")
    if index == len(messages) - 1:
        raise BadRow(
            "the chat template leaves out the answer's reasoning. To train it, give a chat_template that keeps it; "
            "to train without it, set drop_reasoning."
        )
    note("lose the reasoning of earlier turns, as the chat template intends; to train it, end a row with each answer")


def check_apart(answers: list[Answer], messages: list[Message], places: dict[int, dict[str, int]]) -> None:
    """No answer may overlap another, or take in what someone else said."""
    others = [
        at for index, message in enumerate(messages) if message["role"] != "assistant" for at in places[index].values()
    ]
    spans = sorted([*((answer.start, answer.end) for answer in answers), *((at, at) for at in others)])
    if any(end > start for (_, end), (start, _) in pairwise(spans)):
        raise inexact("puts another message inside an answer")
