"""Running `encode` over every row on all cores, in the order of the files and in bounded memory."""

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
from contextlib import closing
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from tqdm import tqdm

from zeroloop.config import Settings, UserError
from zeroloop.dataset.chat.tokenizer import ChatTokenizer
from zeroloop.dataset.formats import known_columns
from zeroloop.dataset.record import BadRow, Record, check_limits
from zeroloop.dataset.report import SKIPPED, Tally
from zeroloop.dataset.sources import Source
from zeroloop.dataset.store import Block, Writer

Encode = Callable[[Record, ChatTokenizer, Any], list[dict[str, Any]]]
Chunk = list[tuple[int, str, Any]]  # each row's source, place and values

CHUNK_CHARACTERS = 2**17
CHUNKS_IN_PROCESS = 4  # fewer are done before workers could start


class Watched:
    """The settings, noting which are read. The cache depends on those alone, whichever an edited data.py uses."""

    def __init__(self, settings: Settings) -> None:
        self._settings, self._read = settings, dict[str, str]()

    def __getattr__(self, name: str) -> Any:
        value = getattr(self._settings, name)
        self._read[name] = repr(value)
        setattr(self, name, value)
        return value


@dataclass
class Result:
    block: Block = field(default_factory=Block)
    tally: Tally = field(default_factory=Tally)
    stop_ids: set[int] = field(default_factory=set)
    settings: dict[str, str] = field(default_factory=dict)
    files: dict[str, list[int] | None] = field(default_factory=dict)


class Job:
    def __init__(self, sources: list[Source], encode: Encode, encoder: ChatTokenizer, settings: Settings) -> None:
        self.sources, self.encode, self.encoder = sources, encode, encoder
        self.workers = settings.preprocessing_num_workers or usable_cores()
        self.folders = [source.folders(settings) for source in sources]
        self.settings: Any = Watched(settings)
        encoder.stop_ids.clear()

    def chunks(self) -> Iterator[Chunk]:
        chunk: Chunk = []
        size = 0
        for number, source in enumerate(self.sources):
            place = None
            for place, values in source.rows(known_columns(self.settings)):
                try:
                    size += 100 + check_limits(values)
                except BadRow as error:
                    values = error
                chunk.append((number, place, values))
                if size >= CHUNK_CHARACTERS:
                    yield chunk
                    chunk, size = [], 0
            if place is None:
                raise UserError(f"{source.label} is empty: it holds no rows. Fill it, or leave it out.")
        yield chunk

    def run(self, chunk: Chunk) -> Result:
        result = Result(stop_ids=self.encoder.stop_ids, settings=self.settings._read)
        for number, place, values in chunk:
            source = self.sources[number]
            try:
                if isinstance(values, BadRow):
                    raise values
                record = Record(values, source.names)
                record.place, record.folders = f"{source.label}, {place}", self.folders[number]
                record.files = result.files
                row = self.encode(record, self.encoder, self.settings)
                if self.encoder.processor:
                    self.encoder.processor.check(row)
                if not result.block.add(row) and (row or not record.notes):
                    record.drop("no token is trained")
                result.tally.count(record.notes, number, place)
            except BadRow as error:
                if not self.settings.skip_bad_rows:
                    raise UserError(f"{source.label}, {place}: {error} To skip such rows, set skip_bad_rows.") from None
                result.tally.count([SKIPPED], number, f"{place} ({str(error).split('. ')[0].rstrip('.')})")
            except OSError as error:  # of a file that an edit reads, which must not pass for the cache's
                what = f"{error.filename}: {error.strerror}" if error.filename else f"a file: {error}"
                raise UserError(f"{source.label}, {place}: data.py cannot use {what}. Check its path.") from None
        return result


def usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def write_rows(job: Job, folder: Path) -> dict[str, Any]:
    """Prepare the job's rows into `folder`, and return the facts that are saved with them."""
    total = Result()
    quiet = os.environ.get("LOCAL_RANK", "0") != "0"
    bar = tqdm(desc="Preparing", unit=" rows", delay=1, leave=False, disable=quiet)
    with Writer(folder) as writer, closing(results(job)) as done, bar:
        for result in done:
            writer.write(result.block)
            total.tally.add(result.tally)
            total.stop_ids |= result.stop_ids
            total.settings |= result.settings
            total.files |= result.files
            bar.update(result.tally.read)
        if not writer.files:
            labels = [source.label for source in job.sources]
            raise UserError("\n".join([f"No row of {', '.join(labels)} is left to use.", *total.tally.lines(labels)]))
        facts = {"tally": vars(total.tally), "stop_ids": sorted(total.stop_ids), "settings": total.settings}
        return writer.finish(facts | {"files": total.files, "folders": job.folders if total.files else None})


def results(job: Job) -> Generator[Result, None, None]:
    chunks = job.chunks()
    # The first chunks also warm up what the workers inherit, such as the compiled template.
    alone = job.workers == 1 or multiprocessing.current_process().daemon
    yield from map(job.run, itertools.islice(chunks, None if alone else CHUNKS_IN_PROCESS))
    # Forked, since an edited `encode` need not be importable, and a new process would spend seconds on imports.
    pool = ProcessPoolExecutor(job.workers, multiprocessing.get_context("fork"), start_worker, (job, os.getpid()))
    waiting: deque[Future[Result]] = deque()
    try:
        for chunk in chunks:
            waiting.append(pool.submit(run_in_worker, chunk))
            if len(waiting) > 3 * job.workers:
                yield waiting.popleft().result()
        yield from (future.result() for future in waiting)
    except BrokenProcessPool:
        raise UserError(
            "A tokenising process was killed, perhaps for memory. Lower preprocessing_num_workers."
        ) from None
    finally:
        pool.shutdown(cancel_futures=True)


worker_job: Job


def start_worker(job: Job, parent: int) -> None:
    global worker_job
    worker_job = job
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent answers Ctrl-C, and ends the workers
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    if torch := sys.modules.get("torch"):  # an image processor uses it, and its pool of threads does not survive a fork
        torch.set_num_threads(1)

    def end_with_parent() -> None:
        while os.getppid() == parent:
            time.sleep(0.5)
        os._exit(1)

    threading.Thread(target=end_with_parent, daemon=True).start()


def run_in_worker(chunk: Chunk) -> Result:
    return worker_job.run(chunk)
