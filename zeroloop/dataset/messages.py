"""Parsing chat messages, tool calls and tool schemas from OpenAI's or ShareGPT's spelling into OpenAI's format.

Several functions take a `description`, such as "message 2", which names the value in an error.
"""

import json
import math
from dataclasses import dataclass, field
from typing import TypeAlias

from zeroloop.config.values import BOOLEANS
from zeroloop.dataset.image_placeholders import IMAGE_PLACEHOLDER
from zeroloop.dataset.readers.json_reader import parse_if_string
from zeroloop.dataset.record import (
    BadRow,
    ColumnMap,
    Fields,
    Json,
    Record,
    excerpt,
    is_empty_value,
    is_nan,
    normalize_name,
)

# A message is a plain dict, since that is what chat templates take. It always has:
#   role               "system", "user", "assistant" or "tool"
#   content            a string, with an <image> for each image
#   weight             a float; 0 means that this answer is not trained
# It may also have tool_calls, reasoning_content, images, name and tool_call_id.
Message: TypeAlias = dict[str, Json]
# {"type": "function", "function": {"name": ..., "arguments": {...}}}, and perhaps an "id".
ToolCall: TypeAlias = dict[str, Json]
# {"type": "function", "function": a JSON schema}
Tool: TypeAlias = dict[str, Json]

IMAGE_PART_TYPES = ("image", "image_url", "input_image")

# How trainers mark an answer as trained or not. Any other key on a message is named in the dataset report.
RELEASED_WEIGHT_KEYS = ("weight", "loss_weight")
WEIGHT_KEYS = (*RELEASED_WEIGHT_KEYS, "loss_scale")
# For each switch, the value that leaves the answer untrained.
UNTRAINED_WHEN = {
    "loss": False,
    "train": False,
    "training": False,
    "trainable": False,
    "loss_mask": False,
    "step_loss_mask": False,
    "masked": True,
}

# The spellings of each role. The keys are ShareGPT's roles, as dataset_info.json's tags name them (`user_tag`).
ROLE_SPELLINGS = {
    "system": ("system", "developer"),
    "user": ("user", "human"),
    "assistant": ("assistant", "gpt", "model", "bot", "chatgpt"),
    "function": ("function_call", "tool_call"),
    "observation": ("tool", "observation", "function", "function_response", "ipython"),
}
OPENAI_ROLES = {"function": "assistant", "observation": "tool"}  # where they differ from ShareGPT's
ALLOWED_PREVIOUS_ROLES = {
    "system": ("start", "system"),
    "user": ("start", "system", "assistant", "tool"),
    "assistant": ("system", "user", "tool"),
    "tool": ("assistant", "tool"),
}


@dataclass
class ContentParts:
    """A message's list of content parts, gathered by type."""

    text: str = ""
    reasoning: str = ""
    tool_calls: list[Json] = field(default_factory=list)
    images: list[Json] = field(default_factory=list)  # one per <image>; None takes the next of the row's image column
    sources: list[Fields] = field(default_factory=list)  # of each part


def as_text(value: Json, description: str) -> str:
    """A string, number or boolean as the text that it was written as."""
    if isinstance(value, dict | list | bytes):
        raise BadRow(f"{description} must be text, but it is {excerpt(value)}. Save it as a string.")
    if is_nan(value):
        return ""
    if isinstance(value, bool):
        return json.dumps(value)
    return str(value)


def as_list(value: Json) -> list[Json]:
    return value if isinstance(value, list) else [value]


def first_present(fields: dict[str, Json], *names: str) -> Json:
    """The value of the first of `names` that `fields` has, or None."""
    for name in names:
        if name in fields:
            return fields[name]
    return None


def parse_messages(value: Json, description: str, record: Record) -> list[Message]:
    items = parse_if_string(value, description)
    if not isinstance(items, list):
        raise BadRow(f"{description} must be a list of messages, but it is {excerpt(value)}.")

    messages: list[Message] = []
    for number, item in enumerate(items, 1):
        message = parse_message(item, f"message {number}", record)
        only_calls_tools = "tool_calls" in message and not message["content"]
        # In ShareGPT an empty system message means that there is none. In OpenAI's format it is kept.
        is_absent_system = message["role"] == "system" and not message["content"] and "role" not in item
        if only_calls_tools and messages and messages[-1]["role"] == "assistant":
            merge_tool_calls(messages[-1], message, number)
        elif not is_absent_system:
            messages.append(message)
    return messages


def merge_tool_calls(turn: Message, call_message: Message, number: int) -> None:
    """ShareGPT writes an assistant turn's text and its tool calls as separate messages. Add the calls to `turn`."""
    if call_message["weight"] < turn["weight"] or "reasoning_content" in call_message:
        raise BadRow(
            f"message {number} is a tool call with a weight or reasoning of its own, but it is part of the "
            "turn before it. Move those to that turn."
        )
    turn["tool_calls"] = turn.get("tool_calls", []) + call_message["tool_calls"]


def parse_message(item: Json, description: str, record: Record) -> Message:
    column_map = record.column_map
    fields = record.fields_of(item, description, "message key")
    role = parse_role(fields, description, column_map)
    content = first_present(fields, column_map.get("content_tag", "content"), "value", "text")
    tool_calls = first_present(fields, "tool_calls", "function_call")
    reasoning = first_present(fields, "reasoning_content", "thinking", "reasoning")
    images: list[Json] = []
    part_fields: list[Fields] = []

    if role == "function":  # ShareGPT's tool call, whose content is the call
        tool_calls = content
        content = ""
    elif role == "observation" and isinstance(content, dict | list) and not is_list_of_parts(content):
        content = json.dumps(content, ensure_ascii=False, default=str)  # a tool's structured result
    elif isinstance(content, list):
        parts = parse_content_parts(content, description, record)
        if (tool_calls and parts.tool_calls) or (reasoning and parts.reasoning):
            record.note("have reasoning or tool calls both as a key and as a part of a message; the part is not used")
        content = parts.text
        tool_calls = tool_calls or parts.tool_calls
        reasoning = reasoning or parts.reasoning
        images = parts.images
        part_fields = parts.sources

    tool_calls = parse_if_string(tool_calls, f"the tool call of {description}")
    if content is None:
        if not tool_calls:
            raise BadRow(f"{description} has no content, only {', '.join(fields)}. Add it, or remove the message.")
        content = ""

    message = {name: fields[name] for name in ("name", "tool_call_id") if fields.get(name)}
    message["role"] = OPENAI_ROLES.get(role, role)
    message["content"] = as_text(content, f"the content of {description}")
    message["weight"] = read_weight(fields, description, record.released_rules)
    if message["role"] == "assistant" and message["weight"] and not record.released_rules:
        message["weight"] = message["weight"] if are_parts_trained(fields, part_fields, description) else 0.0
    is_marked = fields.keys() & {*WEIGHT_KEYS, *UNTRAINED_WHEN} & fields.names_read
    if is_marked and message["weight"] and message["role"] != "assistant":
        record.note("mark a message other than an answer as trained, which only train_on_prompt can do")
    if tool_calls:
        message["tool_calls"] = [parse_tool_call(call, description, record) for call in as_list(tool_calls)]
    if images:
        message["images"] = images
    if reasoning:
        message["reasoning_content"] = as_text(reasoning, f"the reasoning of {description}")
    return message


def parse_role(fields: dict[str, Json], description: str, column_map: ColumnMap) -> str:
    """The message's role, as a key of ROLE_SPELLINGS. The tags of dataset_info.json override the usual spellings."""
    value = first_present(fields, column_map.get("role_tag", "role"), "from")
    spelling = normalize_name(value)
    for role in ROLE_SPELLINGS:
        if column_map.get(f"{role}_tag") == spelling:
            return role
    for role, spellings in ROLE_SPELLINGS.items():
        if spelling in spellings:
            return role

    problem = f"no role, only {', '.join(fields)}" if value is None else f"the unknown role {excerpt(value)}"
    raise BadRow(
        f"{description} has {problem}. Use system, user, assistant or tool, or map it in dataset_info.json's tags."
    )


def is_list_of_parts(content: Json) -> bool:
    part_types = ("text", *IMAGE_PART_TYPES)
    return bool(content) and all(isinstance(part, dict) and part.get("type") in part_types for part in content)


def parse_content_parts(items: list[Json], description: str, record: Record) -> ContentParts:
    parts = ContentParts()
    part_description = f"a part of {description}"
    images_by_placeholder: dict[int, Json] = {}  # a text part may hold placeholders too, so they are counted
    for item in items:
        fields = record.fields_of({"text": item} if isinstance(item, str) else item, part_description, "part key")
        parts.sources.append(fields)
        default_type = "image" if fields.keys() & IMAGE_PART_TYPES else "text"
        part_type = normalize_name(fields.get("type", default_type))
        if part_type in IMAGE_PART_TYPES:
            image = first_present(fields, "image_url", "image", "url", "path", "value")
            images_by_placeholder[parts.text.count(IMAGE_PLACEHOLDER)] = image
            parts.text += IMAGE_PLACEHOLDER
            continue

        value = first_present(fields, "text", "value", "content", part_type)
        if value is not None and part_type in ("text", "input_text", "output_text"):
            parts.text += as_text(value, part_description)
        elif value is not None and part_type in ("reasoning", "thinking"):
            parts.reasoning += as_text(value, part_description)
        elif value is not None and part_type == "tool_call":
            parts.tool_calls.append(parse_if_string(value, f"the tool call of {description}"))
        else:
            raise BadRow(
                f"{description} has the part {excerpt(item)}, and only text and images can be trained. Remove it."
            )

    if images_by_placeholder:
        num_placeholders = parts.text.count(IMAGE_PLACEHOLDER)
        parts.images = [images_by_placeholder.get(index) for index in range(num_placeholders)]
    return parts


def read_weight(fields: Fields, description: str, released_rules: bool) -> float:
    """The message's weight. It is 0 if any of its keys says that it is not trained."""
    if released_rules:
        return parse_weight(first_present(fields, *RELEASED_WEIGHT_KEYS), description)

    weights = [parse_weight(fields[key], description) for key in WEIGHT_KEYS if key in fields]
    for key, untrained in UNTRAINED_WHEN.items():
        if not is_empty_value(fields.get(key)) and parse_switch(fields[key], f"{key} of {description}") == untrained:
            weights.append(0.0)
    if 0 in weights:
        return 0.0
    return weights[0] if weights else 1.0


def are_parts_trained(fields: Fields, part_fields: list[Fields], description: str) -> bool:
    """Axolotl marks an answer's content parts, or its spans under `train_detail`. An answer is trained whole or not."""
    part_description = f"a part of {description}"
    spans = [Fields(span, part_description, "span key") for span in as_list(fields.get("train_detail") or [])]
    is_trained = [read_weight(part, part_description, released_rules=False) > 0 for part in (*part_fields, *spans)]
    if all(is_trained):
        return True
    if any(is_trained) or spans:  # spans need not cover the text
        raise BadRow(
            f"only a part of {description} is marked as untrained, and an answer is trained whole or not at all. "
            "Mark the whole message, or give the row as input_ids and labels."
        )
    return False


def parse_switch(value: Json, description: str) -> bool:
    """True or false, as JSON, a number or a table's cell may spell them."""
    if value in (0, 1):
        return bool(value)
    if normalize_name(value) not in BOOLEANS:
        raise BadRow(f"{description} is {excerpt(value)}. Give true or false.")
    return BOOLEANS[normalize_name(value)]


def parse_weight(value: Json, description: str) -> float:
    if value in (None, ""):
        return 1.0
    try:
        weight = float(value)
    except (TypeError, ValueError, OverflowError):
        weight = math.nan
    if not math.isfinite(weight) or weight < 0:
        raise BadRow(f"the weight of {description} is {excerpt(value)}. Give 0 to leave it untrained, or 1.")
    return weight


def parse_tool_call(value: Json, description: str, record: Record) -> ToolCall:
    call_description = f"a tool call of {description}"
    fields = record.fields_of(value, call_description, "tool call key")
    function = fields
    if "function" in fields:
        function = record.fields_of(fields["function"], call_description, "tool call key")
    # OpenAI stores the arguments as a JSON string, which a template's `tojson` would encode a second time.
    arguments = first_present(function, "arguments", "parameters")
    arguments = parse_if_string(arguments, f"the arguments in {description}") or {}
    if not isinstance(function.get("name"), str) or not isinstance(arguments, dict):
        raise BadRow(f"{call_description} is {excerpt(value)}. It needs a name, and an object of arguments.")

    call: ToolCall = {}
    if "id" in fields:
        call["id"] = fields["id"]
    call["type"] = "function"
    fields.names_read.add("type")  # it has no other value
    call["function"] = {"name": function["name"], "arguments": arguments}
    return call


def parse_tools(value: Json) -> list[Tool]:
    """The schemas of the tools that the model may call. A bare function schema gets OpenAI's wrapper."""
    items = as_list(parse_if_string(value, "tools") or [])
    schemas = [parse_if_string(item, "a tool") for item in items]
    if not all(isinstance(schema, dict) for schema in schemas):
        raise BadRow(f"tools must be a list of function schemas, but it is {excerpt(value)}.")
    return [schema if "function" in schema else {"type": "function", "function": schema} for schema in schemas]


def check_turn_order(messages: list[Message]) -> None:
    """Raise unless the roles take turns as chat templates expect, and there is an answer."""
    previous_role = "start"
    for number, message in enumerate(messages, 1):
        role = message["role"]
        is_untrained_greeting = number == 1 and role == "assistant" and not message["weight"]
        if previous_role not in ALLOWED_PREVIOUS_ROLES[role] and not is_untrained_greeting:
            position = "comes first" if number == 1 else f"follows one from the {previous_role}"
            raise BadRow(
                f"the conversation is out of order: message {number}, from the {role}, {position}. "
                "After any system message, user and assistant take turns, and a tool answers the assistant."
            )
        previous_role = role

    roles = [message["role"] for message in messages]
    if "assistant" not in roles:
        raise BadRow(f"the conversation has no answer to train, only: {', '.join(roles) or 'nothing'}. Add one.")
