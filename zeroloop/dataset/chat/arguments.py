"""The keyword arguments that a chat template gets besides the messages and tools, from the run and from a row."""

import inspect
import json
import re
from collections.abc import Callable
from functools import cache
from typing import TypeAlias

from zeroloop.config import Settings, UserError
from zeroloop.dataset.messages import as_list, parse_switch
from zeroloop.dataset.readers.json_reader import parse_if_string
from zeroloop.dataset.record import BadRow, Json, Record, dict_without_conflicts, excerpt, is_empty_value

TemplateKwargs: TypeAlias = dict[str, Json]


def kwargs_of_run(settings: Settings) -> TemplateKwargs:
    try:
        return combine(settings.chat_template_kwargs, settings.enable_thinking, documents=None)
    except BadRow as error:
        raise UserError(f"In the settings, {error}") from None


def kwargs_of_row(record: Record, template_reads: Callable[[str], bool]) -> TemplateKwargs:
    """A column that the template has no use for is left unread, so that the report names it."""
    if record.released_rules:
        return {}
    enable_thinking = record.get("enable_thinking") if template_reads("enable_thinking") else None
    documents = record.get("documents") if template_reads("documents") else None
    return combine(record.get("chat_template_kwargs"), enable_thinking, documents)


def combine(template_kwargs: Json, enable_thinking: Json, documents: Json) -> TemplateKwargs:
    given = {} if is_empty_value(template_kwargs) else parse_if_string(template_kwargs, "chat_template_kwargs") or {}
    if not isinstance(given, dict):
        raise BadRow(f"chat_template_kwargs must be an object of names and values, but it is {excerpt(given)}.")

    # Parquet and Arrow give a row a null for each key that only other rows have.
    pairs = [(name, value) for name, value in given.items() if value is not None]
    for name, value in (("enable_thinking", enable_thinking), ("documents", documents)):
        if not is_empty_value(value):
            pairs.append((name, value))
    return dict_without_conflicts((name, parse_argument(name, value)) for name, value in pairs)


def parse_argument(name: str, value: Json) -> Json:
    if name in reserved_names():
        raise BadRow(f"chat_template_kwargs has {name}, which is an argument of apply_chat_template itself. Remove it.")
    if name == "enable_thinking":
        return parse_switch(value, name)  # to a template, the text "false" would be true
    if name == "documents":
        return parse_documents(value)
    return value


@cache
def reserved_names() -> set[str]:
    from transformers import PreTrainedTokenizerBase

    parameters = inspect.signature(PreTrainedTokenizerBase.apply_chat_template).parameters
    return {*parameters, "messages", "conversations"} - {"documents"}


def parse_documents(value: Json) -> list[dict[str, Json]]:
    """Transformers takes objects such as {"title": ..., "text": ...}. A bare string is a document's text."""
    if isinstance(value, str) and re.match(r'\s*(\[\s*[{"\]]|\{\s*")', value):  # JSON in a table's cell
        value = parse_if_string(value, "documents")
    documents = []
    for item in as_list(value):
        document = {"text": item} if isinstance(item, str) else item
        if not isinstance(document, dict):
            raise BadRow(f"a document is {excerpt(item)}. Give its text, or an object with a title and a text.")
        documents.append({name: field for name, field in document.items() if field is not None})
    return documents


def as_key(kwargs: TemplateKwargs) -> str:
    return json.dumps(kwargs, sort_keys=True, default=str)
