"""Sequence packing: which of a step's rows go to which rank, and into which micro-batch.

The assignment is deterministic, so every rank computes it on its own, with no communication.
"""

import bisect
import heapq
from collections.abc import Sequence

import numpy as np

# The row length at which attention costs about as much as the rest of a model of a few billion parameters.
ATTENTION_PARITY_LENGTH = 32768


def cost(lengths: np.ndarray) -> np.ndarray:
    """Each row's relative compute time: linear in its length for the matmuls, and quadratic for attention."""
    return lengths * (1 + lengths / ATTENTION_PARITY_LENGTH)


def assign_micro_batches(lengths: np.ndarray, rank: int, world_size: int, max_tokens: int) -> list[list[int]]:
    """This rank's micro-batches, each a list of indices into `lengths`, which holds every row's number of tokens.

    A micro-batch has at most `max_tokens` tokens, unless it is a single row. ZeRO's collectives need the same number
    of micro-batches on every rank, so some may be empty.
    """
    row_lengths = lengths.tolist()
    longest_first = np.argsort(-lengths, kind="stable").tolist()
    rows_by_rank = balance(longest_first, cost(lengths).tolist(), world_size)
    packed_by_rank = [pack_best_fit(rows, row_lengths, max_tokens) for rows in rows_by_rank]
    num_micro_batches = max(len(packed) for packed in packed_by_rank)

    def fits(rows: list[int]) -> bool:
        return len(rows) <= 1 or sum(row_lengths[row] for row in rows) <= max_tokens

    # Micro-batches of about equal size are the first choice, but they may not fit.
    balanced = balance(rows_by_rank[rank], row_lengths, num_micro_batches)
    if all(fits(rows) for rows in balanced):
        return balanced

    # Otherwise use the tight packing. If it has too few micro-batches, split some, since an empty one is wasted work.
    micro_batches = packed_by_rank[rank]
    while len(micro_batches) < num_micro_batches:
        most_rows = max(micro_batches, key=len)
        if len(most_rows) <= 1:
            break
        micro_batches.remove(most_rows)
        micro_batches += balance(most_rows, row_lengths, 2)
    num_empty = num_micro_batches - len(micro_batches)
    return micro_batches + [[] for _ in range(num_empty)]


def balance(rows: Sequence[int], weights: Sequence[float], num_bins: int) -> list[list[int]]:
    """Greedy load balancing: each row goes to the bin with the least weight so far. Pass the heaviest rows first."""
    bins: list[list[int]] = [[] for _ in range(num_bins)]
    loads = [(0.0, bin_index) for bin_index in range(num_bins)]  # a min-heap
    for row in rows:
        load, bin_index = loads[0]
        bins[bin_index].append(row)
        heapq.heapreplace(loads, (load + weights[row], bin_index))
    return bins


def pack_best_fit(rows: Sequence[int], lengths: Sequence[int], max_tokens: int) -> list[list[int]]:
    """Best-fit bin packing: each row goes to the fullest bin that has room for it. Pass the longest rows first."""
    bins: list[list[int]] = []
    free_space: list[tuple[int, int]] = []  # (free tokens, bin index) for each bin, kept sorted
    for row in rows:
        best_fit = bisect.bisect_left(free_space, (lengths[row], 0))
        if best_fit < len(free_space):
            free_tokens, bin_index = free_space.pop(best_fit)
        else:
            free_tokens = max_tokens
            bin_index = len(bins)
            bins.append([])
        bins[bin_index].append(row)
        bisect.insort(free_space, (free_tokens - lengths[row], bin_index))
    return bins
