"""Prefetching: a background thread builds the next batches while the current one trains."""

import time
from collections import deque
from collections.abc import Generator, Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

T = TypeVar("T")

HEAD_START_SECONDS = 0.005  # how long the thread leaves the GIL to the training loop


def prefetch(items: Iterable[T], depth: int = 2) -> Generator[T, None, None]:
    """Yield `items`, which a thread computes up to `depth` ahead.

    An exception in the thread is raised here, in place of the item that caused it. Closing the generator ends the
    thread.
    """
    iterator = iter(items)
    pool = ThreadPoolExecutor(max_workers=1, thread_name_prefix="rows")

    def fetch_next(delay: float = 0) -> list[T]:
        """Returns [the next item], or [] when there are no more."""
        time.sleep(delay)
        try:
            return [next(iterator)]
        except StopIteration:
            return []

    try:
        pending = deque(pool.submit(fetch_next) for _ in range(depth))
        while fetched := pending.popleft().result():
            # The GPU is idle until the caller launches this item's kernels, and the caller needs the GIL for that.
            # So if the following items are ready, the thread waits a moment before it starts on another.
            is_ahead = all(future.done() for future in pending)
            pending.append(pool.submit(fetch_next, HEAD_START_SECONDS if is_ahead else 0))
            yield fetched[0]
    finally:
        pool.shutdown(cancel_futures=True)
