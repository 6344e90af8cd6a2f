"""From a row in any known format (OpenAI, ShareGPT, Alpaca, prompt and completion) to a conversation or plain text."""

from collections.abc import Callable
from dataclasses import dataclass, field

from zeroloop.config import Settings
from zeroloop.dataset.columns import columns_from_settings, find_columns
from zeroloop.dataset.image_placeholders import IMAGE_PLACEHOLDER, attach_images, read_image_column
from zeroloop.dataset.messages import Message, Tool, as_text, check_turn_order, parse_messages, parse_tools
from zeroloop.dataset.readers.json_reader import parse_if_string
from zeroloop.dataset.record import BadRow, ColumnMap, Json, Record, excerpt, normalize_name

MAX_COLUMNS_LISTED = 20  # in an error message


@dataclass
class Conversation:
    """A chat example in OpenAI's format. `Message` lists the keys of a message."""

    messages: list[Message]
    tools: list[Tool]
    note: Callable[[str], None]  # counts the row under a remark in the dataset report
    record: Record = field(default_factory=lambda: Record({}))  # the source row, which image paths are relative to


class RowParts:
    """A row's values by the part that they play, such as "prompt" or "response", whatever their columns are called."""

    def __init__(self, record: Record, column_map: ColumnMap) -> None:
        self.column_map = column_map
        self.columns = find_columns(record, column_map)
        self.record = record
        for name in self.columns.values():
            record.peek(name)  # raises if the row lacks a column that the user has named

    def __contains__(self, part: str) -> bool:
        return part in self.columns

    def value(self, part: str, default: Json = None) -> Json:
        return self.record[self.columns[part]] if part in self else default

    def text(self, part: str) -> str:
        return as_text(self.value(part), self.columns[part])

    def messages(self, part: str) -> list[Message]:
        return parse_messages(self.value(part), self.columns[part], self.record)


def parse_example(record: Record, settings: Settings, answer: str | None = None) -> Conversation | str:
    """The row as a conversation, or as a string if it is plain text.

    `answer` names a column to take the answer from in place of the usual one, such as `chosen` in a preference pair.
    """
    column_map = columns_from_settings(settings) | dict(record.column_map)
    if answer:
        answer_column = normalize_name(answer)
        column_map["response"] = column_map.get(answer_column, answer_column)  # dataset_info.json may rename it

    images = read_image_column(record, column_map)
    parts = RowParts(record, column_map)
    is_pretraining = settings.stage == "pt" and not answer
    names_a_conversation = column_map.keys() & {"messages", "response"}
    example: Conversation | str
    if is_pretraining and "text" in parts and not names_a_conversation and "prompt" not in column_map:
        example = parts.text("text")
    else:
        example = parse_content(record, parts, len(images), is_preference=bool(answer))
    if is_pretraining and isinstance(example, Conversation):
        record.note("are conversations, which stage pt trains as sft does; text_column names a column of plain text")
    if settings.train_on_prompt and isinstance(example, Conversation) and "messages" in parts:
        note_untrained_prompts(record, example.messages)

    if isinstance(example, str):
        if images:
            raise BadRow("the row has images, but only plain text. Give a question and an answer about them.")
    elif images or any("images" in message for message in example.messages):
        attach_images(example.messages, images)
    return example


def parse_content(record: Record, parts: RowParts, num_images: int, is_preference: bool) -> Conversation | str:
    """Detect the row's format and parse it. A preference answer is never ignored in favour of a text column."""
    column_map = parts.column_map

    # Plain text, because a setting or dataset_info.json says so. The latter says it by a prompt with no response.
    if "text" in column_map and not is_preference:
        return parts.text("text")
    has_answer = "response" in parts or "messages" in parts or "chosen" in column_map
    if "prompt" in record.column_map and not has_answer:
        return parts.text("prompt")

    if "messages" in parts and "prompt" not in column_map:  # OpenAI or ShareGPT
        messages = parts.messages("messages")
        if "response" in column_map:
            messages = with_response(messages, parts)
    elif "prompt" in parts and "response" in parts:  # Alpaca, Dolly, or prompt and completion
        messages = with_response(parse_prompt(parts, num_images), parts)
    elif is_preference:  # there is no prompt, so the answer must be a whole conversation
        if not isinstance(parts.value("response"), list):
            column = parts.columns["response"]
            raise BadRow(f"{column} has no question. Add a prompt column, or name it with prompt_column.")
        messages = parts.messages("response")
    elif "text" in parts:
        note_ignored_columns(record, parts)
        return parts.text("text")
    else:
        columns = ", ".join(list(record)[:MAX_COLUMNS_LISTED]) or "none"
        raise BadRow(
            f"the row's columns ({columns}) fit no known format. "
            "It needs messages, conversations, instruction and output, prompt and completion, question and answer, "
            "text, or input_ids. Name other columns with prompt_column and response_column, messages_column or "
            "text_column."
        )

    messages = with_system_message(messages, parts, record)
    check_turn_order(messages)
    note_empty_messages(record, messages)
    return Conversation(messages, parse_tools(parts.value("tools")), record.note, record)


def text_message(role: str, content: str) -> Message:
    return {"role": role, "content": content, "weight": 1.0}


def parse_prompt(parts: RowParts, num_images: int) -> list[Message]:
    """The messages before the response: any history, and then the question."""
    prompt = parts.value("prompt")
    if isinstance(prompt, list):  # a prompt that is a conversation; only the completion is trained
        return [message | {"weight": 0.0} for message in parts.messages("prompt")]
    if parts.columns["prompt"] == "input" and prompt == "":
        raise BadRow("the row has no instruction, and its input is empty. Add the question.")

    history = parse_if_string(parts.value("history"), "history") or []
    if not isinstance(history, list) or not all(isinstance(pair, list) and len(pair) == 2 for pair in history):
        raise BadRow(f"history must be a list of [question, answer] pairs, but it is {excerpt(history)}.")
    question_texts = [parts.text(part) for part in ("prompt", "query") if part in parts]

    messages = []
    for pair in history:
        for role, value in zip(("user", "assistant"), pair, strict=True):
            content = "" if value is None else as_text(value, "history")
            messages.append(text_message(role, content))
    messages.append(text_message("user", "\n".join(text for text in question_texts if text)))

    # A table of images, questions and answers has no placeholders. Its images go before the first question.
    has_placeholders = any(IMAGE_PLACEHOLDER in message["content"] for message in messages)
    if isinstance(prompt, str) and not has_placeholders:
        messages[0]["content"] = IMAGE_PLACEHOLDER * num_images + messages[0]["content"]
    return messages


def with_response(prompt_messages: list[Message], parts: RowParts) -> list[Message]:
    """The prompt followed by the response, which may be text, one message, or a list of messages."""
    response = parts.value("response")
    items = response if isinstance(response, list) else [response]
    if not items or not is_message(items[0], parts.column_map):
        return [*prompt_messages, text_message("assistant", parts.text("response"))]

    response_messages = parse_messages(items, parts.columns["response"], parts.record)
    if response_messages and response_messages[0]["role"] == "assistant":
        return prompt_messages + response_messages

    # Otherwise the response should repeat the prompt, and is the whole conversation.
    contents = {message["content"].strip() for message in response_messages}
    if any(message["content"].strip() not in contents for message in prompt_messages):
        parts.record.note(
            f"have a whole conversation in {parts.columns['response']}, so their other prompt is not used"
        )
    return response_messages


def is_message(value: Json, column_map: ColumnMap) -> bool:
    role_keys = ("role", "from", column_map.get("role_tag"))
    return isinstance(value, dict) and any(normalize_name(key) in role_keys for key in value)


def with_system_message(messages: list[Message], parts: RowParts, record: Record) -> list[Message]:
    """Put the system column's text first, unless the messages already start with a system message."""
    system = as_text(parts.value("system", ""), "system")
    if not system.strip():
        return messages
    if not messages or messages[0]["role"] != "system":
        return [text_message("system", system), *messages]
    if system.strip() != messages[0]["content"].strip():
        record.note(f"have two system messages; the one in the {parts.columns['system']} column is ignored")
    return messages


def note_ignored_columns(record: Record, parts: RowParts) -> None:
    """Report a row that is trained as plain text, although it also has half of a prompt and response pair."""
    ignored = [parts.columns[part] for part in ("prompt", "response") if parts.value(part, "") != ""]
    if ignored:
        record.note(f"are plain text, without their {ignored[0]}; to train a pair, set prompt_ and response_column")


def note_untrained_prompts(record: Record, messages: list[Message]) -> None:
    if any(message["role"] != "assistant" and not message["weight"] for message in messages):
        record.warn("mark a message other than an answer as untrained, and train_on_prompt trains it all the same")


def note_empty_messages(record: Record, messages: list[Message]) -> None:
    if any(message["role"] == "user" and not message["content"].strip() for message in messages):
        record.note("have an empty question")
    if any(is_empty_trained_answer(message) for message in messages):
        record.note("have an empty answer, which teaches the model to say nothing")


def is_empty_trained_answer(message: Message) -> bool:
    if message["role"] != "assistant" or not message["weight"]:
        return False
    return not (message["content"].strip() or "tool_calls" in message or "reasoning_content" in message)
