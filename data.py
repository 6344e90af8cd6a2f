"""Conversation -> chat template -> tokens and labels; and the rows of step N."""

import json
import math
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path
from typing import Any

import numpy as np

from zeroloop.compute import Batch
from zeroloop.config import Settings, UserError, say
from zeroloop.rows import Rows, ahead, deal, shuffled


def load(settings: Settings, tokenizer: Any) -> tuple[Rows, Rows | None]:
    rows, held_out = read(settings.dataset, settings, tokenizer), read(settings.eval_dataset, settings, tokenizer)
    order = shuffled(len(rows), f"sample {settings.seed}")[: settings.max_samples]
    held = int(settings.val_size) if settings.val_size >= 1 else math.ceil(settings.val_size * len(order))
    held_out = held_out or [rows[index] for index in sorted(order[:held])]
    stop_ids = {tokenizer.eos_token_id}
    training = Rows([rows[index] for index in sorted(order[held:])], stop_ids)
    return training, Rows(held_out, stop_ids) if held_out else None


def read(names: tuple[str, ...], settings: Settings, tokenizer: Any) -> list[Any]:
    rows = []
    for name in names:
        if not Path(name).is_file():
            raise UserError(f"There is no file {name}. Check the path.")
        text = Path(name).read_text()
        for record in json.loads(text) if text.startswith("[") else map(json.loads, text.splitlines()):
            messages = record.get("messages") or [
                {"role": "user", "content": "\n".join(filter(None, [record["instruction"], record.get("input")]))},
                {"role": "assistant", "content": record["output"]},
            ]
            ids = np.array(tokenizer.apply_chat_template(messages)["input_ids"])
            labels = np.full_like(ids, -100)
            for index, message in enumerate(messages):
                if message["role"] == "assistant":
                    prompt = tokenizer.apply_chat_template(messages[:index], add_generation_prompt=True)
                    start = len(prompt["input_ids"])
                    end = start + ids[start:].tolist().index(tokenizer.eos_token_id) + 1
                    labels[start:end] = ids[start:end]
            if (labels[1 : settings.cutoff_len] != -100).any():
                rows.append([{"input_ids": ids[: settings.cutoff_len], "labels": labels[: settings.cutoff_len]}])
    return rows


def preview(settings: Settings, tokenizer: Any) -> None:
    rows, _ = load(settings, tokenizer)
    for index in range(min(settings.preview, len(rows))):
        say(tokenizer.decode(rows[index][0]["input_ids"]))


def rows_of_step(step: int, row_count: int, batch_size: int, seed: int) -> np.ndarray:
    """The rows that make a step, counted from 1. An epoch's last step is short: no row is dropped or repeated."""
    epoch, place = divmod(step - 1, math.ceil(row_count / batch_size))
    return shuffled(row_count, f"epoch {epoch} seed {seed}")[place * batch_size : (place + 1) * batch_size]


def steps(rows: Rows, run: Any, after: int) -> Iterator[tuple[int, list[Batch], int]]:
    """Each step after `after`: its number, this rank's micro-batches, and its trained tokens on all ranks."""

    def build(step: int) -> tuple[int, list[Batch], int]:
        chosen = rows_of_step(step, len(rows), run.settings.global_batch_size, run.settings.seed)
        return step, list(micro_batches(rows, chosen, run)), int(rows.trained[chosen].sum())

    with closing(ahead(map(build, range(after + 1, run.total_steps + 1)))) as built:
        for step, batches, count in built:
            yield step, [batch.to(run.device) for batch in batches], count


def evaluation(rows: Rows, run: Any) -> tuple[Iterator[Batch], int]:
    """This rank's share of the held-out rows, and their trained tokens on all ranks."""
    batches = ahead(micro_batches(rows, np.arange(len(rows)), run))
    return (batch.to(run.device) for batch in batches), int(rows.trained.sum())


def micro_batches(rows: Rows, chosen: np.ndarray, run: Any) -> Iterator[Batch]:
    """This rank's share of the chosen rows. ZeRO's collectives need equally many passes on every rank."""
    lengths = rows.lengths[chosen]
    for part in deal(lengths, run.rank, run.ranks, run.settings.micro_batch_tokens):
        if part:
            yield Batch.of([sequence for index in chosen[part] for sequence in rows[index]])
        else:
            yield Batch.of(rows[chosen[lengths.argmin()]], filler=True)
