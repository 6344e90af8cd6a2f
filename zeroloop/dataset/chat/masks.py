"""Finding the assistant's answers in a rendered conversation, which gives the loss mask.

The two usual methods are unreliable. Rendering ever longer prefixes fails on templates that rewrite earlier turns, and
searching for an answer's text also finds copies of it. So the conversation is rendered a second time, with a unique tag
at the end of each piece of text:

    <|im_start|>user\\nHi[tag 0]<|im_end|>\\n<|im_start|>assistant\\nHello[tag 1]<|im_end|>\\n

Removing the tags must give the real rendering back. An answer then starts after the generation prompt that follows the
previous message's tag, and ends with the first end-of-turn token after its own last tag. A missing tag shows that the
template has dropped that piece of text, and what lies between a tag and the one before shows if it has dropped a part.
"""

import re
from collections import defaultdict
from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import NamedTuple, TypeAlias

from zeroloop.dataset.chat.omissions import are_words_written, is_written, texts_in
from zeroloop.dataset.chat.template import ChatTemplate
from zeroloop.dataset.chat.turns import TurnFormat
from zeroloop.dataset.messages import Message, Tool
from zeroloop.dataset.record import WARNING, BadRow

# A tag holds its message's index, and its kind: "text", "thought" for reasoning, or "call0", "call1" for tool calls.
TAG = re.compile(r"zqx(?P<index>\d+)(?P<kind>text|thought|call\d+)xqz")
THINK_START = "<think>"
THINK_END = "</think>"

# positions[message index][kind] is where that tag was, as a character offset in the text without tags.
TagPositions: TypeAlias = dict[int, dict[str, int]]


class Piece(NamedTuple):
    """A piece of a message that has a tag at its end."""

    kind: str
    text: str


class Answer(NamedTuple):
    """The span of an assistant's turn: from after the generation prompt through the end-of-turn token."""

    start: int
    end: int  # exclusive
    weight: float


def find_answers(
    messages: list[Message],
    tools: Sequence[Tool],
    template: ChatTemplate,
    turn_format: TurnFormat,
    note: Callable[[str], None],
    allow_shortened_answer: bool = False,
) -> tuple[str, list[Answer]]:
    """Returns the rendered conversation, and its answers as character spans. `note` adds a remark to the report."""
    text = template.render(messages, tools)

    tagged_messages = []
    pieces_by_message = []
    for index, message in enumerate(messages):
        tagged_message, pieces = add_tags(message, index)
        tagged_messages.append(tagged_message)
        pieces_by_message.append(pieces)
    tagged_text = template.render(tagged_messages, tools)
    untagged_text, positions = remove_tags(tagged_text)
    if untagged_text != text:
        raise unmaskable_row("writes it differently when a message's last word changes")
    check_nothing_dropped(messages, pieces_by_message, positions, note)
    check_nothing_shortened(messages, pieces_by_message, tagged_text, note, allow_shortened_answer)

    answers = []
    question_index = 0  # of the latest user message
    for index, message in enumerate(messages):
        if message["role"] == "user":
            question_index = index
        if message["role"] != "assistant" or index == 0:  # an opening greeting has no prompt, and is never trained
            continue
        if "text" not in positions[index - 1] or not positions[index]:
            missing_index = index if positions[index - 1] else index - 1
            raise unmaskable_row(f"leaves out message {missing_index + 1}")

        prompt = generation_prompt_before(index, question_index, tagged_messages, tools, template)
        start = find_answer_start(text, prompt, index, positions, turn_format)
        if index == len(messages) - 1:
            warn_of_untrained_prompt_end(prompt[start - positions[index - 1]["text"] :], note)
        end_of_turn = turn_format.end_of_turn.search(text, max(positions[index].values()))
        if end_of_turn:
            end = end_of_turn.end()
        elif turn_format.last_turn_is_open and index == len(messages) - 1:
            end = len(text)
            note(
                "end without an end-of-turn token, since the chat template writes none after the last answer; "
                "to train it, give a chat_template that does"
            )
        else:
            raise unmaskable_row(f"writes no end-of-turn token after message {index + 1}")
        answers.append(Answer(start, end, message["weight"]))

        arguments = [call["function"]["arguments"] for call in message.get("tool_calls", ())]
        if not all(are_words_written(value, text[start:end]) for value in texts_in(arguments)):
            note(f"{WARNING}have a tool call whose arguments the chat template leaves out, in part or in full")

    check_no_overlap(answers, messages, positions)
    return text, answers


def make_tag(index: int, kind: str) -> str:
    return f"zqx{index}{kind}xqz"


def add_tags(message: Message, index: int) -> tuple[Message, list[Piece]]:
    """A copy of the message with a tag after its reasoning, its text and each call's name; and those pieces."""
    tagged = dict(message)
    pieces = []

    def with_tag(text: str, kind: str) -> str:
        pieces.append(Piece(kind, text))
        stripped = text.rstrip()  # the tag goes before trailing white space, so the template can still trim that
        return stripped + make_tag(index, kind) + text[len(stripped) :]

    # Reasoning is either in the content, before </think>, or in a field of its own.
    inline_reasoning = ""
    text = message["content"]
    if message["role"] == "assistant" and THINK_END in text:
        reasoning, _, text = text.rpartition(THINK_END)
        if reasoning.replace(THINK_START, "").strip():
            reasoning = with_tag(reasoning, "thought")
        inline_reasoning = reasoning + THINK_END
    if message.get("reasoning_content", "").strip():
        tagged["reasoning_content"] = with_tag(message["reasoning_content"], "thought")

    # Blank text is tagged only if the message would otherwise have no tag at all.
    has_other_tags = bool(pieces) or "tool_calls" in message
    if text.strip() or not has_other_tags:
        text = with_tag(text, "text")
    tagged["content"] = inline_reasoning + text

    if "tool_calls" in message:
        tagged["tool_calls"] = []
        for call_index, call in enumerate(message["tool_calls"]):
            function = call["function"] | {"name": with_tag(call["function"]["name"], f"call{call_index}")}
            tagged["tool_calls"].append(call | {"function": function})
    return tagged, pieces


def remove_tags(tagged_text: str) -> tuple[str, TagPositions]:
    """The text without its tags, and where they were. If the template repeats a tag, the first counts."""
    positions: TagPositions = defaultdict(dict)
    num_removed = 0
    for tag in TAG.finditer(tagged_text):
        positions[int(tag["index"])].setdefault(tag["kind"], tag.start() - num_removed)
        num_removed += len(tag[0])
    return TAG.sub("", tagged_text), positions


def check_nothing_dropped(
    messages: list[Message], pieces_by_message: list[list[Piece]], positions: TagPositions, note: Callable[[str], None]
) -> None:
    """Raise if the template has dropped a piece of a message. It may drop blank text, and earlier turns' reasoning."""
    for index, message in enumerate(messages):
        for kind, _ in pieces_by_message[index]:
            is_blank_text = kind == "text" and not message["content"].strip()
            if kind in positions[index] or is_blank_text:
                continue
            if kind != "thought":
                piece = "the text" if kind == "text" else "a tool call"
                raise unmaskable_row(f"leaves out {piece} of message {index + 1} (from the {message['role']})")
            if index == len(messages) - 1:
                raise BadRow(
                    "the chat template leaves out the answer's reasoning. To train it, give a chat_template that "
                    "keeps it; to train without it, set drop_reasoning."
                )
            note(
                "lose the reasoning of earlier turns, as the chat template intends; "
                "to train it, end a row with each answer"
            )


def check_nothing_shortened(
    messages: list[Message],
    pieces_by_message: list[list[Piece]],
    tagged_text: str,
    note: Callable[[str], None],
    allow_shortened_answer: bool,
) -> None:
    """Raise if the template has dropped words from within the last answer. Report any other text that it drops."""
    written = defaultdict(list)  # by tag: the text between it and the tag before, each time that it occurs
    previous_end = 0
    for tag in TAG.finditer(tagged_text):
        written[tag[0]].append(tagged_text[previous_end : tag.start()])
        previous_end = tag.end()

    for index, message in enumerate(messages):
        for kind, text in pieces_by_message[index]:
            outputs = written[make_tag(index, kind)]  # if there are none, check_nothing_dropped has dealt with it
            if not outputs or any(is_written(text, output) for output in outputs):
                continue
            is_last_answer = message["role"] == "assistant" and index == len(messages) - 1
            loses_words = not any(are_words_written(text, output) for output in outputs)
            if is_last_answer and loses_words and not allow_shortened_answer:
                raise BadRow(
                    "the chat template leaves out a part of the answer, such as its reasoning. To train it, move it "
                    "to reasoning_content, or give a chat_template that keeps it; to train without it, set "
                    "drop_reasoning."
                )
            note(f"lose a part of a message from the {message['role']}, which the chat template leaves out")


def warn_of_untrained_prompt_end(missing_end: str, note: Callable[[str], None]) -> None:
    """`missing_end` is the end of the generation prompt that the last answer does not follow."""
    if missing_end.strip():
        note(
            f"{WARNING}lack the {missing_end!r} in which the chat template ends the prompt when the model is served. "
            "Start their answers with it, or change the prompt with enable_thinking or chat_template"
        )


def generation_prompt_before(
    index: int, question_index: int, tagged_messages: Sequence[Message], tools: Sequence[Tool], template: ChatTemplate
) -> str:
    """What the template writes at inference time between the previous message's text and answer `index`.

    Only the messages that can affect it are rendered: the system message, the latest question, and the previous message
    or, after tool results, all since their call. So a conversation's cost stays linear in its number of turns.
    """
    first_index = index - 1
    while tagged_messages[first_index]["role"] == "tool":
        first_index -= 1
    needed_indices = {question_index, *range(first_index, index)}
    if tagged_messages[0]["role"] == "system":
        needed_indices.add(0)

    context = [tagged_messages[needed] for needed in sorted(needed_indices)]
    rendered = template.render(context, tools, add_generation_prompt=True)
    _, previous_tag, prompt = rendered.partition(make_tag(index - 1, "text"))
    if not previous_tag:
        raise unmaskable_row(f"leaves out message {index} when it prompts for an answer")
    return TAG.sub("", prompt)


def find_answer_start(text: str, prompt: str, index: int, positions: TagPositions, turn_format: TurnFormat) -> int:
    """Where answer `index` starts in `text`: after as much of its generation prompt as the template has written."""
    previous_end = positions[index - 1]["text"]
    num_matched = turn_format.common_prefix_length(prompt, text, previous_end)
    start = previous_end + num_matched

    only_optional_end_is_missing = turn_format.optional_prompt_end.endswith(prompt[num_matched:])
    first_own_tag = min(positions[index].values())
    if not only_optional_end_is_missing or start > first_own_tag:
        raise unmaskable_row(f"does not put its generation prompt before message {index + 1}")
    return start


def check_no_overlap(answers: list[Answer], messages: list[Message], positions: TagPositions) -> None:
    """Raise if an answer's span overlaps another's, or contains text of another role."""
    spans = [(answer.start, answer.end) for answer in answers]
    for index, message in enumerate(messages):
        if message["role"] != "assistant":
            spans += [(position, position) for position in positions[index].values()]
    for (_, previous_end), (next_start, _) in pairwise(sorted(spans)):
        if previous_end > next_start:
            raise unmaskable_row("puts another message inside an answer")


def unmaskable_row(problem: str) -> BadRow:
    return BadRow(f"it cannot be masked exactly, since the chat template {problem}. Change the row or chat_template.")
