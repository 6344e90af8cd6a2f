"""Conversation -> chat template -> tokens and labels; and the rows of step N.

See what it makes of your data with `python train.py recipe.yaml --preview 3`.

To change what is trained, edit `encode`. Any per-token array that it adds to a sequence reaches the loss as
`batch.columns[name]`, and the sequences of one row always share a micro-batch. Editing this file renews the cache.
"""

import math
import sys
from bisect import bisect_left
from collections.abc import Iterator
from contextlib import closing
from dataclasses import replace
from typing import Any

import numpy as np

from zeroloop.compute import Batch
from zeroloop.config import Settings, UserError
from zeroloop.rows import (
    UNTRAINED,
    Conversation,
    Encoder,
    Record,
    Rows,
    ahead,
    deal,
    prepare,
    preview_rows,
    recognise,
    report,
    shuffled,
    stopping_at_damage,
)
from zeroloop.run import Run

Sequence = dict[str, Any]  # input_ids, labels (unshifted) and your own columns, all equally long; and any `images`


def load(settings: Settings, tokenizer: Any) -> tuple[Rows, Rows | None]:
    """The training rows and the held-out ones. This also gives the tokenizer the chat template that is used."""
    encoder = Encoder(tokenizer, settings)
    rows, held_out = split(prepare(encode, encoder, settings), settings)
    if settings.eval_dataset:
        held_out = prepare(encode, encoder, settings, held_out=True)
    if held_out:
        held_out.check_images()  # now, since an evaluation comes before its step is saved
    report(rows, held_out)
    return rows, held_out


def encode(record: Record, encoder: Encoder, settings: Settings) -> list[Sequence]:
    """The sequences of one row of the source, whose columns are in `record`. It runs once, in worker processes."""
    content = recognise(record, settings)
    if is_empty(content):
        return record.drop("the text or answer is empty")
    if isinstance(content, str):
        input_ids = encoder.tokenize_text(content)
        sequence: Sequence = {"input_ids": input_ids, "labels": input_ids.copy()}
    else:
        sequence = label(content, encoder, settings)

    if len(sequence["input_ids"]) > cutoff(settings):
        if settings.mask_history and isinstance(content, Conversation):
            sequence = label(latest_turns(content, encoder, settings), encoder, settings)
        sequence = {name: values[: cutoff(settings)] for name, values in sequence.items()}
        if encoder.processor and "images" in sequence:
            sequence["images"] = encoder.processor.within(sequence)  # refuses a cut through one
        if (sequence["labels"][1:] == UNTRAINED).all():
            return record.drop(f"no trained token is within cutoff_len {settings.cutoff_len}; raise it to keep them")
        record.note(f"cut to cutoff_len {settings.cutoff_len}")
    return [sequence]


def label(conversation: Conversation, encoder: Encoder, settings: Settings) -> Sequence:
    """Train each answer, from after the generation prompt through its end-of-turn token."""
    rendered = encoder.render(conversation)  # the chat template's text, and where the answers stand in it
    input_ids, answers = encoder.tokenize(rendered)
    # Masks go by position, never by id: the end-of-turn token is often the padding token too.
    trained = np.full(len(input_ids), settings.train_on_prompt)
    for answer in answers[-1:] if settings.mask_history else answers:
        trained[answer.start : answer.end] = answer.weight > 0
        if answer.weight not in (0, 1):
            conversation.note("have a weight other than 0 or 1, which counts as 1")
    sequence: Sequence = {"input_ids": input_ids, "labels": np.where(trained, input_ids, UNTRAINED)}
    if rendered.images:
        sequence["images"] = rendered.images
        sequence["labels"][np.isin(input_ids, list(encoder.image_ids))] = UNTRAINED  # even with train_on_prompt
    return sequence


def rows_of_step(step: int, row_count: int, batch_size: int, seed: int) -> np.ndarray:
    """The rows that make a step, counted from 1. An epoch's last step is short: no row is dropped or repeated."""
    epoch, place = divmod(step - 1, math.ceil(row_count / batch_size))
    return shuffled(row_count, f"epoch {epoch} seed {seed}")[place * batch_size : (place + 1) * batch_size]


def steps(rows: Rows, run: Run, after: int) -> Iterator[tuple[int, list[Batch], int]]:
    """Each step after `after`: its number, this rank's micro-batches, and its `loss_count`."""

    def build(step: int) -> tuple[int, list[Batch], int]:
        chosen = rows_of_step(step, len(rows), run.settings.global_batch_size, run.settings.seed)
        return step, list(micro_batches(rows, chosen, run)), loss_count(rows, chosen)

    # A thread builds the next steps while this one trains. If it meets a damaged image, the run saves and stops.
    with closing(ahead(map(build, range(after + 1, run.total_steps + 1)))) as built:
        for step, batches, count in stopping_at_damage(built, run) if rows.has_images else built:
            yield step, [batch.to(run.device) for batch in batches], count


def evaluation(rows: Rows, run: Run) -> tuple[Iterator[Batch], int]:
    """This rank's share of the held-out rows, and the `loss_count` of them all."""
    chosen = np.arange(len(rows))
    return (batch.to(run.device) for batch in ahead(micro_batches(rows, chosen, run))), loss_count(rows, chosen)


def loss_count(rows: Rows, chosen: np.ndarray) -> int:
    """What the chosen rows' summed loss is divided by: their trained tokens, on all ranks together."""
    return int(rows.trained[chosen].sum())


def micro_batches(rows: Rows, chosen: np.ndarray, run: Run) -> Iterator[Batch]:
    """This rank's share of the chosen rows. ZeRO's collectives need equally many passes on every rank."""
    lengths = rows.lengths[chosen]
    room = np.full_like(lengths, lengths.max()) if run.padded else lengths  # padding can make any row the longest
    for part in deal(room, run.rank, run.ranks, run.settings.micro_batch_tokens):
        if part:
            yield Batch.of([sequence for index in chosen[part] for sequence in rows[index]])
        else:
            yield Batch.of(rows[chosen[lengths.argmin()]], filler=True)


def preview(settings: Settings, tokenizer: Any) -> None:
    """Show or write the training rows, as `--preview N` and `--preview_file F` ask."""
    rows, _ = load(settings, tokenizer)
    preview_rows(rows, tokenizer, settings)


def split(rows: Rows, settings: Settings) -> tuple[Rows, Rows | None]:
    """Draw `max_samples` rows by the seed, and hold `val_size` of those out."""
    if not settings.max_samples and not settings.val_size:
        return rows, None
    drawn = shuffled(len(rows), f"sample seed {settings.seed}")[: settings.max_samples]
    share = round(settings.val_size * len(drawn), 6)  # 0.07 * 100 is a hair above 7
    held = int(settings.val_size) if settings.val_size >= 1 else math.ceil(share)
    if held >= len(drawn):
        raise UserError(f"val_size holds out {held} of {len(drawn)} rows, which leaves none to train on. Lower it.")
    return rows.select(drawn[held:]), rows.select(drawn[:held]) if held else None


def latest_turns(conversation: Conversation, encoder: Encoder, settings: Settings) -> Conversation:
    """Forget as few early exchanges as let the last answer, the only one that `mask_history` trains, fit."""
    messages = conversation.messages
    last = max(index for index, message in enumerate(messages) if message["role"] == "assistant")
    system = [message for message in messages if message["role"] == "system"]
    starts = [index for index in range(last) if messages[index]["role"] == "user"] or [len(system)]

    def since(start: int) -> Conversation:
        return replace(conversation, messages=system + messages[start : last + 1])

    def fits(start: int) -> bool:
        return len(label(since(start), encoder, settings)["input_ids"]) <= cutoff(settings)

    return since(starts[bisect_left(starts, True, hi=len(starts) - 1, key=fits)])


def is_empty(content: Conversation | str) -> bool:
    if isinstance(content, str):
        return not content.strip()
    answers = [message for message in content.messages if message["role"] == "assistant"]
    return not any(answer["content"].strip() or "tool_calls" in answer for answer in answers)


def cutoff(settings: Settings) -> int:
    return settings.cutoff_len or sys.maxsize
