"""What the user sees of a tokenized dataset: the report before every run, and the preview of its loss masks."""

from __future__ import annotations

import itertools
import json
import os
import re
import sys
from typing import TYPE_CHECKING

import numpy as np

from zeroloop.config import Settings, UserError, print_rank0
from zeroloop.config.terminal import printable
from zeroloop.dataset.images import ImageRef
from zeroloop.dataset.record import Json
from zeroloop.dataset.row_counts import RowCounts
from zeroloop.dataset.store import IGNORE_INDEX, TokenizedDataset, TokenSequence

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase, ProcessorMixin

MAX_SOURCES_LISTED = 3
GREEN = "\033[32m"
RESET_COLOUR = "\033[0m"
REPEATED_TOKEN = re.compile(r"(<[^<>]+>)\1{3,}")


def print_dataset_report(train_dataset: TokenizedDataset, eval_dataset: TokenizedDataset | None) -> None:
    """Print how many rows were kept, truncated and dropped, how long they are, and what share of tokens is trained."""
    lines = describe_sources(train_dataset)
    # An eval set that val_size split off the training set shares its metadata, and has no sources of its own.
    is_split_off = eval_dataset and eval_dataset.metadata is train_dataset.metadata
    if eval_dataset and not is_split_off:
        lines += describe_sources(eval_dataset)

    lines.append(describe_lengths("Training", train_dataset))
    not_held_out = np.array(train_dataset.stored_part_sizes)
    if eval_dataset and is_split_off:
        not_held_out -= eval_dataset.part_sizes()
    lines += describe_parts(train_dataset, not_held_out.tolist())
    if eval_dataset:
        lines.append(describe_lengths("Held out", eval_dataset))
        available = eval_dataset.part_sizes() if is_split_off else eval_dataset.stored_part_sizes
        lines += describe_parts(eval_dataset, available)
        num_leaked = int(np.isin(eval_dataset.entries["digest"], train_dataset.entries["digest"]).sum())
        if num_leaked:
            lines.append(f"  {num_leaked:,} of them also occur in training, which flatters eval_loss")

    has_images = train_dataset.has_images or (eval_dataset and eval_dataset.has_images)
    if has_images and train_dataset.processor:
        lines.append(f"Images are {train_dataset.processor.describe_resizing()}")
    print_rank0(printable("\n".join(lines)))


def describe_sources(dataset: TokenizedDataset) -> list[str]:
    labels = dataset.source_labels
    sources = ", ".join(labels[:MAX_SOURCES_LISTED])
    if len(labels) > MAX_SOURCES_LISTED:
        sources += f" and {len(labels) - MAX_SOURCES_LISTED} more"

    row_counts = RowCounts(**dataset.metadata["row_counts"])
    num_kept = row_counts.num_kept
    num_dropped = row_counts.num_read - num_kept
    summary = f"Read {row_counts.num_read:,} rows from {sources}: {num_kept:,} kept, {num_dropped:,} dropped"
    if dataset.metadata["num_rows"] != num_kept:
        summary += f". They make {dataset.metadata['num_rows']:,} rows"
    lines = [summary, *row_counts.format_remarks(labels)]

    if num_lost := row_counts.num_tokens_cut:
        num_tokens = num_lost + dataset.metadata["num_tokens"]
        lines.append(
            f"  cutoff_len loses {percentage(num_lost / num_tokens)} of the tokens ({num_lost:,} of {num_tokens:,}). "
            f"Raise it to {row_counts.longest_cut:,} to keep all; stage: pt splits plain text into rows instead"
        )
    return lines


def describe_parts(dataset: TokenizedDataset, available_rows: list[int]) -> list[str]:
    """Each named dataset's share of the rows and tokens, and how many of its `available_rows` make that share."""
    if len(dataset.parts) == 1 and not dataset.parts[0].num_samples:
        return []
    lines = []
    for index, part in enumerate(dataset.parts):
        is_own = dataset.part_indices == index
        shares = [
            f"{count:,} {unit} ({percentage(count / total)})"
            for unit, count, total in (
                ("rows", is_own.sum(), len(dataset)),
                ("tokens", dataset.lengths[is_own].sum(), dataset.lengths.sum()),
                ("trained", dataset.num_targets[is_own].sum(), dataset.num_targets.sum()),
            )
        ]
        line = f"  {part.name}: {', '.join(shares)}"
        num_distinct = len(np.unique(dataset.first_sequence[is_own]))
        if num_distinct < is_own.sum():
            line += f", by repeating {num_distinct:,} rows"
        if num_distinct < available_rows[index]:
            line += f"; {available_rows[index] - num_distinct:,} more rows are never used"
        lines.append(line)
    return lines


def percentage(fraction: float) -> str:
    return "under 1%" if 0 < fraction < 0.01 else f"{fraction:.0%}"


def describe_lengths(title: str, dataset: TokenizedDataset) -> str:
    num_tokens = dataset.lengths.sum()
    target_fraction = dataset.num_targets.sum() / num_tokens
    median, p90, p99, longest = np.percentile(dataset.lengths, [50, 90, 99, 100], method="inverted_cdf")
    return (
        f"{title}: {len(dataset):,} rows, {num_tokens:,} tokens, {target_fraction:.0%} trained. "
        f"Length: median {median:,}, 90% {p90:,}, 99% {p99:,}, longest {longest:,}"
    )


def preview_rows(
    dataset: TokenizedDataset, tokenizer: PreTrainedTokenizerBase | ProcessorMixin, settings: Settings
) -> None:
    """On rank 0, print the first `preview` rows, and write every row to `preview_file` if that is set."""
    for index in range(min(settings.preview, len(dataset))):
        print_rank0(f"\n--- Row {index + 1}: {dataset.lengths[index]:,} tokens, {dataset.num_targets[index]:,} trained")
        for sequence in dataset[index]:
            print_rank0(highlight_targets(sequence, tokenizer))
    if settings.preview_file and os.environ.get("RANK", "0") == "0":
        write_preview_file(dataset, settings.preview_file)


def highlight_targets(sequence: TokenSequence, tokenizer: PreTrainedTokenizerBase | ProcessorMixin) -> str:
    """The decoded sequence, with its trained tokens between ⟦ and ⟧, and in green on a terminal."""
    is_target = sequence["labels"] != IGNORE_INDEX  # [T]
    is_target[0] = False  # nothing comes before the first token to predict it
    tokens = zip(is_target, sequence["input_ids"].tolist(), strict=True)

    pieces = []
    for is_trained, group in itertools.groupby(tokens, key=lambda token: token[0]):
        token_ids = [token_id for _, token_id in group]
        text = tokenizer.decode(token_ids, clean_up_tokenization_spaces=False)
        text = printable(text)
        if "images" in sequence:
            text = collapse_image_tokens(text)
        if is_trained:
            text = printable("⟦") + text + printable("⟧")
            if sys.stdout.isatty():
                text = GREEN + text + RESET_COLOUR
        pieces.append(text)
    return "".join(pieces)


def collapse_image_tokens(text: str) -> str:
    """Shorten each run of image tokens to one token and its count, such as <|image_pad|>*729."""

    def shorten(match: re.Match[str]) -> str:
        token = match[1]
        return f"{token}*{match[0].count(token)}"

    return REPEATED_TOKEN.sub(shorten, text)


def json_default(value: np.ndarray | ImageRef) -> Json:
    """The `default` that `json.dumps` needs for a sequence: an array becomes a list, an image a path or a data URL."""
    if isinstance(value, ImageRef):
        return value.path or f"data:;base64,{value.content}"
    return value.tolist()


def write_preview_file(dataset: TokenizedDataset, path: str) -> None:
    """Write each sequence as a line of JSON, which token_rows.py reads back as a row."""
    try:
        os.makedirs(os.path.dirname(path) or ".", exist_ok=True)
        with open(path, "w") as file:
            for index in range(len(dataset)):
                for sequence in dataset[index]:
                    file.write(json.dumps(sequence, default=json_default) + "\n")
    except OSError as error:
        raise UserError(f"Cannot write preview_file {path}: {error.strerror}. Name another file.") from None
    print_rank0(f"Wrote {len(dataset):,} rows to {path}")
