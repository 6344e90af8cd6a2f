"""Which rows are held out, and which make an epoch: `max_samples`, `val_size`, `num_samples` and `interleave_probs`.

A mix is drawn once, by the seed, and every epoch shuffles those same rows. So the rows of a step depend on nothing but
the seed and its number, and a run can be extended. Rows are held out before any row is repeated.
"""

import math

import numpy as np

from zeroloop.config import Settings, UserError, notice
from zeroloop.dataset.shuffle import seeded_permutation
from zeroloop.dataset.store import TokenizedDataset

MAX_REPEATED_ROWS = 10**8  # every rank keeps about 100 bytes for each row of an epoch


def split(dataset: TokenizedDataset, settings: Settings) -> tuple[TokenizedDataset, TokenizedDataset | None]:
    """The rows of an epoch, and those that `val_size` holds out. A resumed run needs these never to change."""
    is_mixed = asks_for_mix(dataset, settings)
    if not settings.max_samples and not settings.val_size and not is_mixed:
        return dataset, None

    dataset = with_num_samples_at_most(dataset, settings.seed)
    shuffled_rows = seeded_permutation(len(dataset), f"sample seed {settings.seed}")
    drawn_rows = shuffled_rows[: settings.max_samples]
    eval_count = count_held_out(len(drawn_rows), settings.val_size)
    eval_dataset = dataset.select(drawn_rows[:eval_count]) if eval_count else None
    # A mix draws from all the rows, and is scaled to max_samples afterwards, so that a small dataset keeps its share.
    train_dataset = dataset.select((shuffled_rows if is_mixed else drawn_rows)[eval_count:])

    names_a_file_twice = len(set(dataset.source_labels)) < len(dataset.source_labels)
    if eval_dataset and (is_mixed or (names_a_file_twice and not dataset.released_rules)):
        train_dataset = without_copies(train_dataset, eval_dataset)
    if is_mixed:
        counts = rows_per_epoch(train_dataset, eval_dataset, settings)
        train_dataset = resample(train_dataset, counts, f"mix seed {settings.seed}")
    return train_dataset, eval_dataset


def note_max_samples(dataset: TokenizedDataset, settings: Settings, is_eval: bool) -> None:
    """Say so wherever LLaMA-Factory's setting of this name would choose other rows."""
    if not settings.max_samples or len(dataset) <= settings.max_samples:
        return
    if is_eval:
        meaning = "does not shorten eval_dataset"
    else:
        meaning = f"draws {settings.max_samples:,} rows at random from all of the training data"
    notice(
        f"max_samples {meaning}. LLaMA-Factory takes the first {settings.max_samples:,} rows of each dataset; "
        "for that, set max_samples_per_dataset instead."
    )


def asks_for_mix(dataset: TokenizedDataset, settings: Settings) -> bool:
    return is_interleaved(settings) or any(part.num_samples for part in dataset.parts)


def is_interleaved(settings: Settings) -> bool:
    """`interleave_once` takes every row once. Since an epoch is shuffled anyway, that is the same as `concat`."""
    if settings.mix_strategy is None:
        return bool(settings.interleave_probs)
    return settings.mix_strategy in ("interleave_under", "interleave_over")


def count_held_out(row_count: int, val_size: float) -> int:
    # A fraction's product is rounded first, since 0.07 * 100 > 7.
    eval_count = int(val_size) if val_size >= 1 else math.ceil(round(val_size * row_count, 6))
    if eval_count >= row_count:
        raise UserError(
            f"val_size holds out {eval_count} of {row_count} rows, which leaves none to train on. Lower it."
        )
    return eval_count


def with_num_samples_at_most(dataset: TokenizedDataset, seed: int) -> TokenizedDataset:
    """Draw `num_samples` rows from each part that has more. Nothing is repeated."""
    sizes = dataset.part_sizes()
    counts = [min(size, part.num_samples or size) for part, size in zip(dataset.parts, sizes, strict=True)]
    return dataset if counts == sizes else resample(dataset, counts, f"num_samples seed {seed}")


def without_copies(train_dataset: TokenizedDataset, eval_dataset: TokenizedDataset) -> TokenizedDataset:
    """The parts of a mix may overlap, so a held-out row is removed by its tokens, wherever else it occurs."""
    is_copy = np.isin(train_dataset.entries["digest"], eval_dataset.entries["digest"])
    if is_copy.all():
        raise UserError("Every row is a copy of one that val_size holds out, which leaves none to train on. Lower it.")
    return train_dataset.select(np.flatnonzero(~is_copy))


def rows_per_epoch(
    train_dataset: TokenizedDataset, eval_dataset: TokenizedDataset | None, settings: Settings
) -> list[int]:
    """How many rows each part gives to an epoch."""
    parts = train_dataset.parts
    available = train_dataset.part_sizes()
    held_out = eval_dataset.part_sizes() if eval_dataset else [0] * len(parts)
    counts = []
    for part, size, num_held_out in zip(parts, available, held_out, strict=True):
        counts.append(part.num_samples - num_held_out if part.num_samples else size)

    weights = [float(count) for count in counts]
    total = float(sum(counts))
    if is_interleaved(settings):
        weights = list(settings.interleave_probs) or [1.0] * len(parts)
        # For each part, the size of the mix in which that part's rows occur once each.
        totals = [count * sum(weights) / weight for count, weight in zip(counts, weights, strict=True) if weight]
        total = min(totals) if settings.mix_strategy == "interleave_under" else max(totals)

    for part, size, weight in zip(parts, available, weights, strict=True):
        if weight and not size:
            raise UserError(
                f"{part.name} has no row left for its share of the mix: all were dropped or held out. "
                "Lower val_size, or leave that dataset out."
            )
    if settings.max_samples:
        total = min(total, settings.max_samples - sum(held_out))
    if total > len(train_dataset) + MAX_REPEATED_ROWS:
        raise UserError(
            f"The mix would repeat more than the limit of {MAX_REPEATED_ROWS:,} rows in an epoch. "
            "Lower num_samples, set max_samples, or set mix_strategy to interleave_under."
        )
    if round(total) < 1:
        raise UserError("val_size holds out all that num_samples draws, which leaves no row to train on. Lower it.")
    return apportion(round(total), weights)


def apportion(total: int, weights: list[float]) -> list[int]:
    """Whole numbers that add up to `total`, in the proportions of `weights`: the largest remainder method."""
    exact = total * np.array(weights) / sum(weights)
    counts = np.floor(exact).astype(np.int64)
    largest_remainder_first = np.argsort(counts - exact, kind="stable")
    counts[largest_remainder_first[: total - counts.sum()]] += 1
    return counts.tolist()


def resample(dataset: TokenizedDataset, counts: list[int], key: str) -> TokenizedDataset:
    """`counts[i]` rows of part i. No row is taken again until all of its part have been taken as often."""
    chosen = []
    for index, count in enumerate(counts):
        rows = np.flatnonzero(dataset.part_indices == index)
        shuffled_rows = rows[seeded_permutation(len(rows), f"part {index} {key}")]
        chosen.append(np.resize(shuffled_rows, count))  # which repeats them cyclically
    return dataset.select(np.concatenate(chosen))
