"""The token that ends an answer, and the files in which other programs look for it.

generation_config.json   `eos_token_id`, a list      Transformers and vLLM
tokenizer_config.json    `eos_token`, just one       llama.cpp's converter, and so Ollama; vLLM too
config.json              `eos_token_id`              any of them, if the other files say nothing
"""

import copy
import json
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from transformers import GenerationConfig

from zeroloop.config import Settings, UserError
from zeroloop.dataset.chat.template import FIRST_QUESTION, LAST_ANSWER, TOOL_CALL, TOOLS
from zeroloop.dataset.chat.tokenizer import ChatTokenizer
from zeroloop.dataset.formats import Conversation
from zeroloop.dataset.record import BadRow
from zeroloop.model.loading import Tokenizer, text_tokenizer

GENERATION_CONFIG = "generation_config.json"
TOKENIZER_CONFIG = "tokenizer_config.json"


def end_of_turn_ids(tokenizer: Tokenizer, settings: Settings, trained_ids: Collection[int] | None) -> list[int]:
    """The trained tokens at which generation must stop. The one that ends an answer of text comes first.

    `trained_ids` are all that ended an answer or a text in the training data, or None if a run did not record them.
    Not each of those stops generation: gpt-oss closes earlier answers with the token that also closes its reasoning.
    So the tokenizer's template is asked how it ends a last answer, and a last tool call.
    """
    chat_tokenizer = ChatTokenizer(tokenizer, settings.with_values(chat_template=None))  # its file may be gone by now
    candidates = []
    for answer, tools in ((LAST_ANSWER, []), (TOOL_CALL, TOOLS)):
        messages = [message | {"weight": 1} for message in (FIRST_QUESTION, answer)]
        with suppress(UserError, BadRow):  # plain text trains with any template, even one that cannot be masked
            input_ids, answers = chat_tokenizer.tokenize(
                chat_tokenizer.render(Conversation(messages, tools, lambda _: None))
            )
            candidates.append(int(input_ids[answers[-1].end - 1]))
    candidates.append(chat_tokenizer.tokenizer.eos_token_id)  # it ends plain text
    allowed = chat_tokenizer.added_ids if trained_ids is None else trained_ids
    return [token_id for token_id in dict.fromkeys(candidates) if token_id in allowed]


def as_list(eos_token_id: int | list[int] | None) -> list[int]:
    if eos_token_id is None:
        return []
    return eos_token_id if isinstance(eos_token_id, list) else [eos_token_id]


def stop_also_at(generation_config: GenerationConfig, stop_ids: list[int]) -> None:
    eos_ids = as_list(generation_config.eos_token_id)
    if not set(stop_ids) <= set(eos_ids):
        generation_config.eos_token_id = list(dict.fromkeys([*stop_ids, *eos_ids]))


def write_stop_tokens(
    folder: Path, generation_config: GenerationConfig, tokenizer: Tokenizer, stop_ids: list[int]
) -> None:
    """`folder` holds the saved tokenizer, and config.json unless it is an adapter's."""
    generation_config = copy.deepcopy(generation_config)
    stop_also_at(generation_config, stop_ids)
    # Unlike `save_pretrained`, this does not refuse a base model's `temperature` that comes without `do_sample`.
    generation_config.to_json_file(folder / GENERATION_CONFIG)
    if not stop_ids:
        return

    if (folder / "config.json").exists():
        with edited_json(folder / "config.json") as config:
            for section in (config, config.get("text_config") or {}):
                if "eos_token_id" in section and stop_ids[0] not in as_list(section["eos_token_id"]):
                    section["eos_token_id"] = stop_ids[0]

    tokenizer = text_tokenizer(tokenizer)
    if stop_ids[0] != tokenizer.eos_token_id:
        with edited_json(folder / TOKENIZER_CONFIG) as tokenizer_config:
            tokenizer_config["eos_token"] = tokenizer.convert_ids_to_tokens(stop_ids[0])
        pin_eos_in_templates(folder, tokenizer.eos_token or "")


def pin_eos_in_templates(folder: Path, trained_eos_token: str) -> None:
    """A template that writes `eos_token` must go on writing the token that it wrote in training."""
    for file in folder.rglob("*.jinja"):
        template = file.read_text(encoding="utf-8")
        if "eos_token" in template:
            literal = json.dumps(trained_eos_token, ensure_ascii=False)
            file.write_text(f"{{% set eos_token = {literal} %}}\n{template}", encoding="utf-8")


@contextmanager
def edited_json(file: Path) -> Iterator[dict[str, Any]]:
    content = json.loads(file.read_text(encoding="utf-8"))
    yield content
    file.write_text(json.dumps(content, indent=2, ensure_ascii=False) + "\n", encoding="utf-8")
