"""From a row of any known shape to a conversation in OpenAI's form, or to plain text."""

import json
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from zeroloop.config import Settings
from zeroloop.dataset.image_placeholders import IMAGE_PARTS, PLACEHOLDER, listed_images, place_images
from zeroloop.dataset.readers.json_reader import embedded
from zeroloop.dataset.record import BadRow, Record, plain, shown, tidy

Message = dict[str, Any]

# The keys are those of dataset_info.json's `columns`. Of several names, the first that a row has is used.
COLUMNS = {
    "messages": ("messages", "conversations", "conversation"),
    "prompt": ("instruction", "prompt", "question", "problem", "query", "input"),
    "query": ("input", "context"),
    "response": ("output", "response", "completion", "answer", "solution"),
    "system": ("system", "system_prompt"),
    "history": ("history",),
    "tools": ("tools", "functions"),
    "text": ("text",),
}
NAMED_BY_SETTING = ("messages", "prompt", "query", "response", "system", "text")
ROLES = {
    "system": ("system", "developer"),
    "user": ("user", "human"),
    "assistant": ("assistant", "gpt", "model", "bot", "chatgpt"),
    "function": ("function_call", "tool_call"),
    "observation": ("tool", "observation", "function", "function_response", "ipython"),
}
MAY_FOLLOW = {
    "system": ("start", "system"),
    "user": ("start", "system", "assistant", "tool"),
    "assistant": ("system", "user", "tool"),
    "tool": ("assistant", "tool"),
}


@dataclass
class Conversation:
    """Each message has a `role`, its `content` as a string, and a `weight`, which is 0 for an untrained answer.

    One that has `images` has an <image> in its content for each.
    """

    messages: list[Message]
    tools: list[dict[str, Any]]
    note: Callable[[str], None]  # counts the row under a remark in the report
    record: Record = field(default_factory=lambda: Record({}))  # the row, which knows where its images lie


def named_columns(settings: Settings) -> dict[str, str]:
    return {part: plain(name) for part in NAMED_BY_SETTING if (name := getattr(settings, f"{part}_column"))}


def known_columns(settings: Settings) -> set[str]:
    return {*named_columns(settings).values(), *(name for names in COLUMNS.values() for name in names)}


def parse_example(record: Record, settings: Settings, answer: str | None = None) -> Conversation | str:
    """The row as a conversation, or as a string if it is plain text.

    `answer` names a column that holds the answer, such as `chosen`, in place of the usual one.
    """
    named = named_columns(settings) | dict(record.names)
    if answer:
        named["response"] = named.get(plain(answer), plain(answer))  # dataset_info.json may give it another name
    images = listed_images(record, named)
    content = read_content(record, named, bool(answer), images)
    if isinstance(content, str):
        if images:
            raise BadRow("the row has images, but only plain text. Give a question and an answer about them.")
    elif images or any("images" in message for message in content.messages):
        place_images(content.messages, images)
    return content


def read_content(record: Record, named: Mapping[str, str], one_of_many: bool, images: list[Any]) -> Conversation | str:
    """If the answer is `one_of_many`, as in a preference pair, it may hold its question too, and is never left out."""
    column = find_columns(record, named)
    value = {part: record[name] for part, name in column.items()}
    if "text" in named and not one_of_many:
        return as_text(value["text"], column["text"])
    declared = "prompt" in record.names and "chosen" not in named  # how dataset_info.json declares plain text
    if declared and not value.keys() & {"response", "messages"}:
        return as_text(value["prompt"], column["prompt"])
    if "messages" in value and "prompt" not in named:
        messages = read_messages(value["messages"], column["messages"], named)
        if "response" in named:
            messages = answered(messages, value["response"], column["response"], named)
    elif {"prompt", "response"} <= value.keys():
        messages = asked(value, column, named)
        if isinstance(value["prompt"], str) and not any(PLACEHOLDER in message["content"] for message in messages):
            # A table of images, questions and answers has no placeholders, and only one place for its images.
            messages[0]["content"] = PLACEHOLDER * len(images) + messages[0]["content"]
        messages = answered(messages, value["response"], column["response"], named)
    elif one_of_many:
        if not isinstance(value["response"], list):
            raise BadRow(f"{column['response']} has no question. Add a prompt column, or name it with prompt_column.")
        messages = read_messages(value["response"], column["response"], named)
    elif "text" in value:
        if unused := [column[part] for part in ("prompt", "response") if value.get(part, "") != ""]:
            record.note(f"are plain text, without their {unused[0]}; to train a pair, set prompt_ and response_column")
        return as_text(value["text"], column["text"])
    else:
        raise BadRow(
            f"the row's columns ({', '.join(list(record)[:20]) or 'none'}) fit no known shape. "
            "It needs messages, conversations, instruction and output, prompt and completion, question and answer, "
            "or text. Name other columns with prompt_column and response_column, messages_column or text_column."
        )
    system = as_text(value.get("system", ""), "system")
    if system.strip() and not (messages and messages[0]["role"] == "system"):
        messages.insert(0, {"role": "system", "content": system, "weight": 1.0})
    elif system.strip() and system.strip() != messages[0]["content"].strip():
        record.note(f"have two system messages; that in the {column['system']} column is left out")
    check_order(messages)
    if any(message["role"] == "user" and not message["content"].strip() for message in messages):
        record.note("have an empty question")
    if any(map(says_nothing, messages)):
        record.note("have an empty answer, which teaches the model to say nothing")
    return Conversation(messages, read_tools(value.get("tools")), record.note, record)


def says_nothing(message: Message) -> bool:
    trained = message["role"] == "assistant" and message["weight"]
    return bool(trained) and not message["content"].strip() and not message.keys() & {"tool_calls", "reasoning_content"}


def find_columns(record: Record, named: Mapping[str, str]) -> dict[str, str]:
    """Which column plays which part. One that was named must be there, unless its part is optional."""
    column = {part: name for part, name in named.items() if part in COLUMNS}
    for part, names in COLUMNS.items():
        if part in named:
            if part in ("query", "system", "history", "tools") and named[part] not in record:
                del column[part]
            continue
        present = [name for name in names if name in record and name not in column.values()]
        if filled := [name for name in present if record[name] not in ("", [])] or present[:1]:
            column[part] = filled[0]
            if unused := [name for name in filled[1:] if name != "input" and record[name] != record[filled[0]]]:
                record.note(f"have both {filled[0]} and {unused[0]}; {filled[0]} is used, unless {part}_column is set")
    return column


def as_text(value: Any, what: str) -> str:
    if isinstance(value, dict | list | bytes):
        raise BadRow(f"{what} must be text, but it is {shown(value)}. Save it as a string.")
    if isinstance(value, float) and value != value:
        return ""  # pandas writes an empty cell as NaN
    return json.dumps(value) if isinstance(value, bool) else str(value)


def asked(value: Mapping[str, Any], column: Mapping[str, str], named: Mapping[str, str]) -> list[Message]:
    """The messages before the answer, in a row that has a column for each part."""
    if isinstance(value["prompt"], list):  # only the completion of such a row is to be learnt
        return [message | {"weight": 0.0} for message in read_messages(value["prompt"], column["prompt"], named)]
    if column["prompt"] == "input" and value["prompt"] == "":
        raise BadRow("the row has no instruction, and its input is empty. Add the question.")
    history = embedded(value.get("history"), "history") or []
    if not isinstance(history, list) or not all(isinstance(pair, list) and len(pair) == 2 for pair in history):
        raise BadRow(f"history must be a list of [question, answer] pairs, but it is {shown(history)}.")
    parts = [as_text(value[part], column[part]) for part in ("prompt", "query") if part in value]
    earlier = [as_text("" if text is None else text, "history") for pair in history for text in pair]
    texts = [*earlier, "\n".join(filter(None, parts))]
    return [{"role": ("user", "assistant")[at % 2], "content": text, "weight": 1.0} for at, text in enumerate(texts)]


def answered(messages: list[Message], answer: Any, what: str, named: Mapping[str, str]) -> list[Message]:
    first = answer[0] if isinstance(answer, list) and answer else answer
    if not (isinstance(first, dict) and {"role", "from", named.get("role_tag")} & set(map(plain, first))):
        return [*messages, {"role": "assistant", "content": as_text(answer, what), "weight": 1.0}]
    rest = read_messages(answer if isinstance(answer, list) else [answer], what, named)
    return messages + rest if rest and rest[0]["role"] == "assistant" else rest  # else it repeats the prompt


def read_messages(written: Any, what: str, tags: Mapping[str, str]) -> list[Message]:
    items = embedded(written, what)
    if not isinstance(items, list):
        raise BadRow(f"{what} must be a list of messages, but it is {shown(written)}.")
    messages: list[Message] = []
    for number, item in enumerate(items, 1):
        message, last = read_message(item, f"message {number}", tags), messages[-1] if messages else {}
        if last.get("role") == "assistant" and "tool_calls" in message and not message["content"]:
            if message["weight"] < last["weight"] or "reasoning_content" in message:
                raise BadRow(
                    f"message {number} is a tool call with a weight or reasoning of its own, but it is part of the "
                    "turn before it. Move those to that turn."
                )
            last["tool_calls"] = last.get("tool_calls", []) + message["tool_calls"]  # ShareGPT splits one turn up
        elif message["role"] != "system" or message["content"] or "role" in item:
            messages.append(message)
    return messages


def read_message(item: Any, what: str, tags: Mapping[str, str]) -> Message:
    fields = tidy(item, what)

    def take(*names: str) -> Any:
        return next((fields[name] for name in names if name in fields), None)

    written, content = (
        take(tags.get("role_tag", "role"), "from"),
        take(tags.get("content_tag", "content"), "value", "text"),
    )
    by_tag = [role for role in ROLES if tags.get(f"{role}_tag") == plain(written)]
    role = next(iter(by_tag or [role for role, names in ROLES.items() if plain(written) in names]), None)
    if role is None:
        found = f"no role, only {', '.join(fields)}" if written is None else f"the unknown role {shown(written)}"
        raise BadRow(f"{what} has {found}. Use system, user, assistant or tool, or map it in dataset_info.json's tags.")
    calls, reasoning = take("tool_calls", "function_call"), take("reasoning_content", "thinking", "reasoning")
    images: list[Any] = []
    if role == "function":
        calls, content = content, ""
    elif role == "observation" and isinstance(content, dict | list) and not is_parts(content):
        content = json.dumps(content, ensure_ascii=False, default=str)
    elif isinstance(content, list):
        content, thought, called, images = read_parts(content, what)
        calls, reasoning = calls or called, reasoning or thought
    calls = embedded(calls, f"the tool call of {what}")
    if content is None and not calls:
        raise BadRow(f"{what} has no content, only {', '.join(fields)}. Add it, or remove the message.")
    message = {name: fields[name] for name in ("name", "tool_call_id") if fields.get(name)}
    message["role"] = {"function": "assistant", "observation": "tool"}.get(role, role)
    message["content"] = as_text("" if content is None else content, f"the content of {what}")
    message["weight"] = read_weight(take("weight", "loss_weight"), what)
    if calls:
        message["tool_calls"] = [read_call(call, what) for call in (calls if isinstance(calls, list) else [calls])]
    if images:
        message["images"] = images
    if reasoning:
        message["reasoning_content"] = as_text(reasoning, f"the reasoning of {what}")
    return message


def is_parts(content: Any) -> bool:
    kinds = ("text", *IMAGE_PARTS)
    return bool(content) and all(isinstance(part, dict) and part.get("type") in kinds for part in content)


def read_parts(parts: list[Any], what: str) -> tuple[str, str, list[Any], list[Any]]:
    """The text, reasoning, tool calls and images in a list of content parts. None is an image of the row's column."""
    text, reasoning, calls, images = "", "", [], dict[int, Any]()
    for part in parts:
        fields = {"text": part} if isinstance(part, str) else tidy(part, f"a part of {what}")
        kind = plain(fields.get("type", "image" if fields.keys() & IMAGE_PARTS else "text"))
        value = next((fields[name] for name in ("text", "value", "content", kind) if name in fields), None)
        if kind in IMAGE_PARTS:
            held = (fields[name] for name in ("image_url", "image", "url", "path", "value") if name in fields)
            images[text.count(PLACEHOLDER)] = next(held, None)
            text += PLACEHOLDER
        elif value is not None and kind in ("text", "input_text", "output_text"):
            text += as_text(value, f"a part of {what}")
        elif value is not None and kind in ("reasoning", "thinking"):
            reasoning += as_text(value, f"a part of {what}")
        elif value is not None and kind == "tool_call":
            calls.append(embedded(value, f"the tool call of {what}"))
        else:
            raise BadRow(f"{what} has the part {shown(part)}, and only text and images can be trained. Remove it.")
    return text, reasoning, calls, [images.get(at) for at in range(text.count(PLACEHOLDER))] if images else []


def read_weight(written: Any, what: str) -> float:
    try:
        weight = 1.0 if written in (None, "") else float(written)
    except (TypeError, ValueError, OverflowError):
        weight = -1.0
    if not 0 <= weight < math.inf:
        raise BadRow(f"the weight of {what} is {shown(written)}. Give 0 to leave it untrained, or 1.")
    return weight


def read_call(written: Any, what: str) -> dict[str, Any]:
    call = tidy(written, f"a tool call of {what}")
    function = tidy(call.get("function", call), f"a tool call of {what}")
    # OpenAI holds the arguments as a JSON string, which a template's `tojson` would encode a second time.
    arguments = embedded(function.get("arguments", function.get("parameters")), f"the arguments in {what}") or {}
    if not isinstance(function.get("name"), str) or not isinstance(arguments, dict):
        raise BadRow(f"a tool call of {what} is {shown(written)}. It needs a name, and an object of arguments.")
    identity = {"id": call["id"]} if "id" in call else {}
    return identity | {"type": "function", "function": {"name": function["name"], "arguments": arguments}}


def read_tools(written: Any) -> list[dict[str, Any]]:
    tools = embedded(written, "tools") or []
    tools = [embedded(tool, "a tool") for tool in (tools if isinstance(tools, list) else [tools])]
    if not all(isinstance(tool, dict) for tool in tools):
        raise BadRow(f"tools must be a list of function schemas, but it is {shown(written)}.")
    return [tool if "function" in tool else {"type": "function", "function": tool} for tool in tools]


def check_order(messages: list[Message]) -> None:
    roles = ["start", *(message["role"] for message in messages)]
    for number, message in enumerate(messages, 1):
        greeting = number == 1 and message["role"] == "assistant" and not message["weight"]
        if roles[number - 1] not in MAY_FOLLOW[message["role"]] and not greeting:
            place = "comes first" if number == 1 else f"follows one from the {roles[number - 1]}"
            raise BadRow(
                f"the conversation is out of order: message {number}, from the {message['role']}, {place}. "
                "After any system message, user and assistant take turns, and a tool answers the assistant."
            )
    if "assistant" not in roles:
        raise BadRow(f"the conversation has no answer to train, only: {', '.join(roles[1:]) or 'nothing'}. Add one.")
