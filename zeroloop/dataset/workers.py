"""The worker processes that tokenize: a parallel `map` that keeps its order and needs bounded memory."""

import itertools
import multiprocessing
import os
import signal
import sys
import threading
import time
from collections import deque
from collections.abc import Callable, Generator, Iterator
from concurrent.futures import Future, ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from typing import Any, TypeVar

from zeroloop.config import UserError
from zeroloop.distributed.cores import usable_cores as usable_cores

Chunk = TypeVar("Chunk")
Result = TypeVar("Result")

CHUNKS_BEFORE_FORKING = 4  # a dataset this small is done before workers could start
PENDING_CHUNKS_PER_WORKER = 3
PARENT_CHECK_SECONDS = 0.5

worker_function: Callable[[Any], Any]  # in a worker process, the function that is being mapped


def parallel_map(
    function: Callable[[Chunk], Result], chunks: Iterator[Chunk], num_workers: int
) -> Generator[Result, None, None]:
    """Yield `function(chunk)` for each chunk, in order. Closing the generator ends the workers."""
    if num_workers == 1 or multiprocessing.current_process().daemon:  # a daemon process may not have children
        yield from map(function, chunks)
        return

    # The first chunks run in this process. That also fills caches which the workers inherit, such as Jinja's.
    yield from map(function, itertools.islice(chunks, CHUNKS_BEFORE_FORKING))

    # Workers are forked, since an edited `encode` may not be picklable, and spawning would spend seconds on imports.
    pool = ProcessPoolExecutor(
        num_workers,
        mp_context=multiprocessing.get_context("fork"),
        initializer=init_worker,
        initargs=(function, os.getpid()),
    )
    pending: deque[Future[Result]] = deque()
    try:
        for chunk in chunks:
            pending.append(pool.submit(run_in_worker, chunk))
            if len(pending) > PENDING_CHUNKS_PER_WORKER * num_workers:
                yield pending.popleft().result()
        for future in pending:
            yield future.result()
    except BrokenProcessPool:
        raise UserError(
            "A tokenizing process was killed, perhaps because memory ran out. Lower preprocessing_num_workers."
        ) from None
    finally:
        pool.shutdown(cancel_futures=True)


def init_worker(function: Callable[[Any], Any], parent_pid: int) -> None:
    global worker_function
    worker_function = function

    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent handles Ctrl-C, and ends the workers
    signal.signal(signal.SIGTERM, signal.SIG_DFL)  # in place of any handler that was inherited from the parent
    if torch := sys.modules.get("torch"):
        torch.set_num_threads(1)  # image processors use torch, whose thread pool does not survive a fork
    threading.Thread(target=exit_with_parent, args=(parent_pid,), daemon=True).start()


def exit_with_parent(parent_pid: int) -> None:
    """A parent that is killed cannot end its workers, so each worker watches for that itself."""
    while os.getppid() == parent_pid:
        time.sleep(PARENT_CHECK_SECONDS)
    os._exit(1)


def run_in_worker(chunk: object) -> Any:
    return worker_function(chunk)
