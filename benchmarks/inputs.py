"""Writing the files that a workload reads: its model folder, its random weights and its rows."""

import json
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from pages import PAGE_TOKENS, write_page, write_processor
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerBase
from workloads import LONG_CHAT_TARGET_TOKENS, Workload

Row = dict[str, Any]  # one line of a JSONL dataset

LONG_CHAT_ROWS = 8
LONG_CHAT_STRIDE = 1000  # tokens between the starts of two rows in the source text
PLAIN_TEXT_STEPS = 4  # in an epoch. The rows are a whole number of steps, so that none is short.
PLAIN_TEXT_SURPLUS = 1.1  # decoded tokens may merge when tokenized again, and every row must still reach cutoff_len


def write_model(workload: Workload, tokenizer_folder: Path, model_folder: Path) -> None:
    """The config and the tokenizer, without weights."""
    model_folder.mkdir(parents=True, exist_ok=True)
    config = {"dtype": "bfloat16"} | workload.model_config
    if workload.has_images:
        config |= write_processor(tokenizer_folder, model_folder)
    else:
        for file in tokenizer_folder.iterdir():
            if file.name.startswith(("tokenizer", "chat_template")):
                shutil.copyfile(file, model_folder / file.name)
    (model_folder / "config.json").write_text(json.dumps(config))


def write_weights(model_folder: Path) -> None:
    """Random weights for the folder's config, the same at every call."""
    torch.manual_seed(0)
    with torch.device("cuda" if torch.cuda.is_available() else "cpu"):
        model = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(model_folder))
    model.save_pretrained(model_folder)


def write_long_rows(workload: Workload, alpaca_file: Path, tokenizer: PreTrainedTokenizerBase, path: Path) -> None:
    """Rows made of the Alpaca answers. Each is a little longer than cutoff_len, so that it is cut to exactly that."""
    answers = [row["output"] for row in json.loads(alpaca_file.read_text())]
    token_ids = tokenizer("\n".join(answers)).input_ids
    if workload.rows == "plain_text":
        rows = plain_text_rows(workload, token_ids, tokenizer)
    else:
        rows = long_chat_rows(workload, token_ids, tokenizer, image_folder=path.parent)
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))


def plain_text_rows(workload: Workload, token_ids: list[int], tokenizer: PreTrainedTokenizerBase) -> Iterator[Row]:
    """Spans at even distances through the text. They overlap if it is short."""
    row_count = PLAIN_TEXT_STEPS * workload.global_batch_size
    length = round(PLAIN_TEXT_SURPLUS * workload.cutoff_len)
    stride = (len(token_ids) - length) // row_count
    for index in range(row_count):
        start = index * stride
        yield {"text": tokenizer.decode(token_ids[start : start + length])}


def long_chat_rows(
    workload: Workload, token_ids: list[int], tokenizer: PreTrainedTokenizerBase, image_folder: Path
) -> Iterator[Row]:
    """One question and one answer each. In an image workload, the question starts with a page."""
    text_tokens = workload.cutoff_len - PAGE_TOKENS if workload.has_images else workload.cutoff_len
    for index in range(LONG_CHAT_ROWS):
        start = index * LONG_CHAT_STRIDE
        end = start + text_tokens
        question = tokenizer.decode(token_ids[start : end - LONG_CHAT_TARGET_TOKENS])
        answer = tokenizer.decode(token_ids[end : end + 2 * LONG_CHAT_TARGET_TOKENS])  # cutoff_len cuts half of it off
        image_column = {}
        if workload.has_images:
            page = image_folder / f"page-{start}.jpg"
            write_page(page, seed=start)
            question = "<image>" + question
            image_column = {"image": page.name}
        messages = [
            {"role": "system", "content": "Go on."},
            {"role": "user", "content": question or "Go on."},
            {"role": "assistant", "content": answer or "Go on."},
        ]
        yield {"messages": messages, **image_column}
