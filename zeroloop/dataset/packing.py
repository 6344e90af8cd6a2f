"""Which rank takes which rows, in which micro-batches. Every rank works out the same plan on its own."""

import bisect
import hashlib
import heapq
import time
from collections.abc import Generator, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import lru_cache
from typing import TypeVar

import numpy as np

T = TypeVar("T")

# The row length at which attention costs about as much as the rest of a model of a few billion parameters.
ATTENTION_PARITY = 32768


@lru_cache(maxsize=2)
def seeded_permutation(count: int, key: str) -> np.ndarray:
    """The numbers below `count` in an order that depends on `key` alone.

    NumPy's generators may change between releases, and a saved run must go on with the same rows. SHAKE cannot.
    """
    draws = np.frombuffer(hashlib.shake_128(key.encode()).digest(8 * count), "<u8")
    order = np.argsort(draws, kind="stable")
    order.flags.writeable = False  # callers share it
    return order


def cost(lengths: np.ndarray) -> np.ndarray:
    return lengths * (1 + lengths / ATTENTION_PARITY)


def assign_micro_batches(lengths: np.ndarray, rank: int, ranks: int, budget: int) -> list[list[int]]:
    """This rank's micro-batches, as positions in `lengths`. Every rank gets as many, so some may be empty.

    A micro-batch holds at most `budget` tokens, unless it is a single row.
    """
    sizes = lengths.tolist()
    hands = spread(np.argsort(-lengths, kind="stable").tolist(), cost(lengths).tolist(), ranks)
    packed = [pack(hand, sizes, budget) for hand in hands]
    count = max(map(len, packed))
    even = spread(hands[rank], sizes, count)
    if all(len(part) < 2 or sum(sizes[row] for row in part) <= budget for part in even):
        return even
    parts = packed[rank]
    while len(parts) < count and len(fullest := max(parts, key=len)) > 1:  # real rows are better than filler
        parts.remove(fullest)
        parts += spread(fullest, sizes, 2)
    return parts + [[] for _ in range(count - len(parts))]


def spread(rows: Sequence[int], weights: Sequence[float], count: int) -> list[list[int]]:
    """Give each row, heaviest first, to the lightest of `count` parts."""
    parts: list[list[int]] = [[] for _ in range(count)]
    loads = [(0.0, index) for index in range(count)]
    for row in rows:
        load, index = loads[0]
        parts[index].append(row)
        heapq.heapreplace(loads, (load + weights[row], index))
    return parts


def pack(rows: Sequence[int], sizes: Sequence[int], budget: int) -> list[list[int]]:
    """Put each row, longest first, into the fullest part with room for it."""
    parts: list[list[int]] = []
    rooms: list[tuple[int, int]] = []  # each part's free tokens and its number, in order
    for row in rows:
        at = bisect.bisect_left(rooms, (sizes[row], 0))
        room, index = rooms.pop(at) if at < len(rooms) else (budget, len(parts))
        if index == len(parts):
            parts.append([])
        parts[index].append(row)
        bisect.insort(rooms, (room - sizes[row], index))
    return parts


def prefetch(items: Iterable[T], depth: int = 2) -> Generator[T, None, None]:
    """`items`, made in a thread while the caller is busy. Its errors are raised here, and closing this ends it."""
    source, pool = iter(items), ThreadPoolExecutor(1, thread_name_prefix="rows")

    def take(pause: float = 0) -> list[T]:
        time.sleep(pause)
        for item in source:
            return [item]
        return []

    try:
        waiting = [pool.submit(take) for _ in range(depth)]
        while taken := waiting.pop(0).result():
            # The GPU idles until the caller has started on this item, so with another in hand, leave it the GIL.
            waiting.append(pool.submit(take, 0.005 if all(each.done() for each in waiting) else 0))
            yield taken[0]
    finally:
        pool.shutdown(cancel_futures=True)
