"""Conversation -> chat template -> tokens and labels; and which rows make step N.

See what it makes of your data with `python train.py recipe.yaml --preview 3`.

A row is one sequence, or several that share a micro-batch, such as a preference pair. A TokenSequence is a dict of
equally long arrays: `input_ids`, unshifted `labels`, and any columns of your own, which reach the loss as
`batch.columns[name]`. To change what is trained, edit `encode` or `tokenize_and_mask`. `encode` returns one row, or a
list of rows. Editing this file invalidates the token cache.
"""

import math
import sys
from bisect import bisect_left
from collections.abc import Iterator
from contextlib import closing
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from zeroloop.config import Settings
from zeroloop.dataset.cache import tokenize_dataset
from zeroloop.dataset.chat.tokenizer import ChatTokenizer
from zeroloop.dataset.collation import Batch, collate
from zeroloop.dataset.formats import Conversation, parse_example
from zeroloop.dataset.packing import assign_micro_batches
from zeroloop.dataset.prefetch import prefetch
from zeroloop.dataset.record import Record
from zeroloop.dataset.report import print_dataset_report
from zeroloop.dataset.sampling import split
from zeroloop.dataset.shuffle import seeded_permutation
from zeroloop.dataset.store import IGNORE_INDEX, TokenizedDataset, TokenSequence
from zeroloop.dataset.token_rows import read_tokens
from zeroloop.distributed.context import DistContext
from zeroloop.memory.planning import MicroBatchPlan
from zeroloop.model.loading import Tokenizer
from zeroloop.run.training_run import TrainingRun

Row = list[TokenSequence]


class Step(NamedTuple):
    number: int  # from 1
    micro_batches: list[Batch]  # this rank's
    global_target_tokens: int  # what the summed loss is divided by


# From files to tokens


def load(settings: Settings, tokenizer: Tokenizer) -> tuple[TokenizedDataset, TokenizedDataset | None]:
    """The train and eval datasets, from the token cache or through `encode`. It sets the tokenizer's chat template."""
    chat_tokenizer = ChatTokenizer(tokenizer, settings)
    # `split` draws max_samples rows, holds out val_size of them, and mixes the rest in the proportions asked for.
    train_dataset, eval_dataset = split(tokenize_dataset(encode, chat_tokenizer, settings), settings)
    if settings.eval_dataset:
        eval_dataset = tokenize_dataset(encode, chat_tokenizer, settings, is_eval=True)
    if eval_dataset:
        eval_dataset.check_images()  # now, since an evaluation runs before its step is saved
    print_dataset_report(train_dataset, eval_dataset)
    return train_dataset, eval_dataset


def encode(record: Record, chat_tokenizer: ChatTokenizer, settings: Settings) -> Row | list[Row]:
    """The sequences of one row of the source, whose columns are in `record`. It runs once, in worker processes."""
    # The row's own input_ids and labels, or else a Conversation, or plain text.
    example = read_tokens(record, chat_tokenizer, settings) or parse_example(record, settings)
    if is_empty(example):
        return record.drop("the text or answer is empty")
    if isinstance(example, str):
        input_ids = chat_tokenizer.tokenize_text(example)
        sequence: TokenSequence = {"input_ids": input_ids, "labels": input_ids.copy()}
    elif isinstance(example, Conversation):
        sequence = tokenize_and_mask(example, chat_tokenizer, settings)
    else:
        sequence = example

    full_length = len(sequence["input_ids"])
    if full_length > max_length(settings):
        if settings.stage == "pt" and not isinstance(example, Conversation) and "images" not in sequence:
            return split_document(sequence, max_length(settings), chat_tokenizer.tokenizer.bos_token_id)
        if settings.mask_history and isinstance(example, Conversation):
            sequence = tokenize_and_mask(drop_early_turns(example, chat_tokenizer, settings), chat_tokenizer, settings)
        sequence = {name: values[: max_length(settings)] for name, values in sequence.items()}
        if chat_tokenizer.processor and "images" in sequence:
            sequence["images"] = chat_tokenizer.processor.within(sequence)  # refuses a cut through an image
        if (sequence["labels"][1:] == IGNORE_INDEX).all():
            record.count_cut(full_length, kept_length=0)
            return record.drop(f"no trained token is within cutoff_len {settings.cutoff_len}; raise it to keep them")
        record.count_cut(full_length, kept_length=len(sequence["input_ids"]))
        record.note(f"cut to cutoff_len {settings.cutoff_len}")
    return [sequence]


def tokenize_and_mask(conversation: Conversation, chat_tokenizer: ChatTokenizer, settings: Settings) -> TokenSequence:
    """Each answer is a target, from after the generation prompt through its end-of-turn token."""
    rendered = chat_tokenizer.render(conversation)  # the chat template's text, and where the answers are in it
    input_ids, answers = chat_tokenizer.tokenize(rendered)
    # The mask goes by position and never by token id, since the end-of-turn token is often the padding token too.
    is_target = np.full(len(input_ids), settings.train_on_prompt)
    if settings.mask_history:
        answers = answers[-1:]
    for answer in answers:
        is_target[answer.start : answer.end] = answer.weight > 0
        if answer.weight not in (0, 1):
            conversation.note("have a weight other than 0 or 1, which counts as 1")

    sequence: TokenSequence = {"input_ids": input_ids, "labels": np.where(is_target, input_ids, IGNORE_INDEX)}
    if rendered.images:
        sequence["images"] = rendered.images
        is_image_token = np.isin(input_ids, list(chat_tokenizer.image_ids))
        sequence["labels"][is_image_token] = IGNORE_INDEX  # even with train_on_prompt
    return sequence


def split_document(sequence: TokenSequence, length: int, bos_id: int | None) -> list[Row]:
    """Rows of at most `length` tokens, in which every target of the document is a target exactly once.

    A row's first token cannot be a target. So each row starts with BOS if the document does, and otherwise with the
    last token of the row before.
    """
    num_tokens = len(sequence["input_ids"])
    starts_with_bos = sequence["input_ids"][0] == bos_id
    rows = []
    for start in range(1, num_tokens, length - 1):
        first = 0 if starts_with_bos else start - 1
        positions = np.r_[first, start : min(start + length - 1, num_tokens)]
        rows.append([{name: values[positions] for name, values in sequence.items()}])
    return rows


def drop_early_turns(conversation: Conversation, chat_tokenizer: ChatTokenizer, settings: Settings) -> Conversation:
    """`mask_history` trains only the last answer, so drop as few early turns as let that answer fit in cutoff_len."""
    messages = conversation.messages
    last_answer = max(index for index, message in enumerate(messages) if message["role"] == "assistant")
    system_messages = [message for message in messages if message["role"] == "system"]
    turn_starts = [index for index in range(last_answer) if messages[index]["role"] == "user"]
    turn_starts = turn_starts or [len(system_messages)]

    def starting_at(start: int) -> Conversation:
        return replace(conversation, messages=system_messages + messages[start : last_answer + 1])

    def fits(start: int) -> bool:
        return len(tokenize_and_mask(starting_at(start), chat_tokenizer, settings)["input_ids"]) <= max_length(settings)

    first_that_fits = bisect_left(turn_starts, True, hi=len(turn_starts) - 1, key=fits)  # or else the last turn
    return starting_at(turn_starts[first_that_fits])


def is_empty(example: Conversation | str | TokenSequence) -> bool:
    if isinstance(example, dict):
        return len(example["input_ids"]) == 0
    if isinstance(example, str):
        return not example.strip()
    answers = [message for message in example.messages if message["role"] == "assistant"]
    return not any(answer["content"].strip() or "tool_calls" in answer for answer in answers)


def max_length(settings: Settings) -> int:
    return settings.cutoff_len or sys.maxsize


# From tokens to micro-batches


def rows_of_step(step: int, row_count: int, batch_size: int, seed: int) -> np.ndarray:
    """The rows of a step, counted from 1. They depend on nothing else, so a resume needs only the step's number.

    An epoch's last step is short: no row is dropped or repeated.
    """
    steps_per_epoch = math.ceil(row_count / batch_size)
    epoch, step_in_epoch = divmod(step - 1, steps_per_epoch)
    order = seeded_permutation(row_count, f"epoch {epoch} seed {seed}")
    return order[step_in_epoch * batch_size : (step_in_epoch + 1) * batch_size]


def steps(dataset: TokenizedDataset, run: TrainingRun, plan: MicroBatchPlan, start_step: int) -> Iterator[Step]:
    """The steps after `start_step`, with this rank's micro-batches on its device."""

    def build(number: int) -> Step:
        rows = rows_of_step(number, len(dataset), run.schedule.global_batch_size, run.settings.seed)
        return Step(number, list(micro_batches(dataset, rows, run.dist, plan)), loss_divisor(dataset, rows))

    numbers = range(start_step + 1, run.schedule.total_steps + 1)
    with closing(prefetch(map(build, numbers))) as prefetched:  # a thread builds the next steps while this one trains
        built = run.stop_before_damaged_image(prefetched) if dataset.has_images else prefetched
        for step in built:
            yield step._replace(micro_batches=[batch.to(run.dist.device) for batch in step.micro_batches])


def eval_batches(dataset: TokenizedDataset, dist: DistContext, plan: MicroBatchPlan) -> tuple[Iterator[Batch], int]:
    """This rank's micro-batches of the eval dataset, and the `loss_divisor` of all its rows."""
    rows = np.arange(len(dataset))
    on_device = (batch.to(dist.device) for batch in prefetch(micro_batches(dataset, rows, dist, plan)))
    return on_device, loss_divisor(dataset, rows)


def loss_divisor(dataset: TokenizedDataset, rows: np.ndarray) -> int:
    """The rows' target tokens, on all ranks together. Every rank knows all the rows, so this needs no collective."""
    return int(dataset.num_targets[rows].sum())


def micro_batches(
    dataset: TokenizedDataset, rows: np.ndarray, dist: DistContext, plan: MicroBatchPlan
) -> Iterator[Batch]:
    """This rank's share of the rows, packed into micro-batches of at most `plan.max_tokens` tokens."""
    lengths = dataset.lengths[rows]
    shortest_row = rows[lengths.argmin()]
    if plan.padded:
        lengths = np.full_like(lengths, lengths.max())  # padding can make any row as long as the longest
    for indices in assign_micro_batches(lengths, dist.rank, dist.world_size, plan.max_tokens):
        if indices:
            yield collate([sequence for row in rows[indices] for sequence in dataset[row]])
        else:  # ZeRO's collectives need equally many passes on every rank, so this one runs a row at weight 0
            yield collate(dataset[shortest_row], filler=True)


def heaviest_step(dataset: TokenizedDataset, run: TrainingRun) -> int:
    """The step of the first epoch that has the longest row, and among those the most tokens."""
    schedule = run.schedule

    def weight(step: int) -> tuple[int, int]:
        lengths = dataset.lengths[rows_of_step(step, len(dataset), schedule.global_batch_size, run.settings.seed)]
        return lengths.max(), lengths.sum()

    return max(range(1, min(schedule.total_steps, schedule.steps_per_epoch) + 1), key=weight)
