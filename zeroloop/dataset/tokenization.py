"""Tokenizing a dataset: run data.py's `encode` over every row, and write the results in the order of the files."""

import itertools
import os
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import NamedTuple, TypeAlias, cast

import numpy as np
from tqdm import tqdm

from zeroloop.checkpointing.checksums import checksum
from zeroloop.config import Settings, UserError
from zeroloop.config.messages import record_notices
from zeroloop.dataset.chat.tokenizer import ChatTokenizer
from zeroloop.dataset.columns import known_columns
from zeroloop.dataset.record import BadRow, FileStamp, Json, Record, check_limits
from zeroloop.dataset.row_counts import RowCounts
from zeroloop.dataset.sources import Source
from zeroloop.dataset.store import Metadata, TokenSequence, storage_dtype, write_metadata
from zeroloop.dataset.store_writer import RowBuffer, StoreWriter
from zeroloop.dataset.workers import parallel_map, usable_cores

Row: TypeAlias = Sequence[TokenSequence]
# data.py's `encode`, which turns a record into one row's sequences, or into several rows.
EncodeFunction: TypeAlias = Callable[[Record, ChatTokenizer, Settings], Row | Sequence[Row]]

CHUNK_CHARACTERS = 2**17  # how much text a worker gets at a time
ROW_OVERHEAD_CHARACTERS = 100  # added to each row's size, so that a chunk of tiny rows is bounded too


class RawRow(NamedTuple):
    source_index: int
    location: str  # such as "line 3"
    values: Json  # or the BadRow that reading it gave


@dataclass
class ChunkResult:
    """A chunk's tokenized rows, and all else that a worker process must send back about them."""

    buffer: RowBuffer = field(default_factory=RowBuffer)
    row_counts: RowCounts = field(default_factory=RowCounts)
    rows_by_source: Counter[int] = field(default_factory=Counter)
    stop_ids: set[int] = field(default_factory=set)
    settings_read: dict[str, str] = field(default_factory=dict)
    image_stamps: dict[str, FileStamp] = field(default_factory=dict)


class RecordingSettings:
    """A stand-in for the settings that records which are read, and their values, in `settings_read`.

    A cache entry depends on exactly those. So a new learning rate reuses the tokens, and a setting that only an edited
    data.py reads still invalidates them.
    """

    def __init__(self, settings: Settings, settings_read: dict[str, str]) -> None:
        self._settings = settings
        self._settings_read = settings_read

    def __getattr__(self, name: str) -> object:
        value = getattr(self._settings, name)
        self._settings_read[name] = repr(value)
        setattr(self, name, value)  # later reads find the attribute, and skip this method
        return value


class TokenizationJob:
    """Tokenizes some sources. `tokenize_chunk` runs in forked worker processes, and the rest in the main process."""

    def __init__(
        self,
        sources: list[Source],
        encode: EncodeFunction,
        chat_tokenizer: ChatTokenizer,
        settings: Settings,
        released_rules: bool = False,
    ) -> None:
        self.released_rules = released_rules
        self.sources = sources
        self.encode = encode
        self.chat_tokenizer = chat_tokenizer
        self.num_workers = settings.preprocessing_num_workers or usable_cores()
        self.media_folders = [source.media_folders(settings) for source in sources]
        self.settings_read: dict[str, str] = {}
        self.settings = cast(Settings, RecordingSettings(settings, self.settings_read))

    def write_dataset(self, folder: Path) -> Metadata:
        """Tokenize every row into `folder`. Returns the metadata that is saved with the rows."""
        self.chat_tokenizer.stop_ids.clear()  # it may hold those of another dataset
        total = ChunkResult()
        is_local_rank0 = os.environ.get("LOCAL_RANK", "0") == "0"
        progress = tqdm(desc="Tokenizing", unit=" rows", delay=1, leave=False, disable=not is_local_rank0)
        results = parallel_map(self.tokenize_chunk, self.read_chunks(), self.num_workers)

        with StoreWriter(folder) as writer, closing(results), progress, record_notices() as notices:
            for result in results:
                writer.write(result.buffer)
                total.row_counts.merge(result.row_counts)
                total.rows_by_source += result.rows_by_source
                total.stop_ids |= result.stop_ids
                total.settings_read |= result.settings_read
                total.image_stamps |= result.image_stamps
                progress.update(result.row_counts.num_read)
            file_sizes = writer.file_sizes()
            if notices:  # printing one draws the bar even within its delay, and then closing it would not clear it
                progress.clear()

        metadata = Metadata(
            num_rows=total.rows_by_source.total(),
            num_tokens=file_sizes.get("column-input_ids", 0) // np.dtype(storage_dtype("input_ids")).itemsize,
            rows_by_source=[total.rows_by_source[index] for index in range(len(self.sources))],
            file_sizes=file_sizes,
            checksums={name: checksum(folder / name) for name in file_sizes},
            column_kinds=writer.column_kinds,
            row_counts=asdict(total.row_counts),
            stop_ids=sorted(total.stop_ids),
            notices=notices,
            source_labels=[source.label for source in self.sources],
            settings_read=total.settings_read,
            image_stamps=total.image_stamps,
            media_folders=self.media_folders if total.image_stamps else None,
        )
        if not metadata["num_rows"]:
            labels = metadata["source_labels"]
            lines = [f"No row of {', '.join(labels)} is left to use.", *total.row_counts.format_remarks(labels)]
            raise UserError("\n".join(lines))
        write_metadata(folder, metadata)
        return metadata

    def read_chunks(self) -> Iterator[list[RawRow]]:
        """Stream the rows of all sources, in chunks of about CHUNK_CHARACTERS."""
        chunk: list[RawRow] = []
        chunk_size = 0
        for row in self.read_rows():
            try:
                chunk_size += ROW_OVERHEAD_CHARACTERS + check_limits(row.values)
            except BadRow as error:
                row = row._replace(values=error)
            chunk.append(row)
            if chunk_size >= CHUNK_CHARACTERS:
                yield chunk
                chunk = []
                chunk_size = 0
        yield chunk

    def read_rows(self) -> Iterator[RawRow]:
        """Under `max_samples_per_dataset`, the rows after the first of each part are not even read."""
        source_indices = range(len(self.sources))
        for _, indices in itertools.groupby(source_indices, key=lambda index: self.sources[index].part_index):
            rows = itertools.chain.from_iterable(map(self.read_source, indices))
            yield from itertools.islice(rows, self.settings.max_samples_per_dataset)

    def read_source(self, source_index: int) -> Iterator[RawRow]:
        source = self.sources[source_index]
        is_empty = True
        for location, values in source.rows(known_columns(self.settings), self.released_rules):
            is_empty = False
            yield RawRow(source_index, location, values)
        if is_empty:
            raise UserError(f"{source.label} is empty: it holds no rows. Fill it, or leave it out.")

    def tokenize_chunk(self, chunk: list[RawRow]) -> ChunkResult:
        # These two are references, so they include what is added while the chunk is tokenized.
        result = ChunkResult(stop_ids=self.chat_tokenizer.stop_ids, settings_read=self.settings_read)
        for row in chunk:
            try:
                notes = self.tokenize_row(row, result)
                result.row_counts.add_row(notes, row.source_index, row.location)
            except BadRow as error:
                if not self.settings.skip_bad_rows:
                    raise UserError(
                        f"{self.full_location(row)}: {error} To skip such rows, set skip_bad_rows."
                    ) from None
                first_sentence = str(error).split(". ")[0].rstrip(".")
                example = f"{row.location} ({first_sentence})"
                result.row_counts.add_row(["dropped as malformed"], row.source_index, example)
            except OSError as error:
                # An edited `encode` failed to open a file. Left as an OSError, it would be blamed on the cache folder.
                problem = f"{error.filename}: {error.strerror}" if error.filename else f"a file: {error}"
                raise UserError(f"{self.full_location(row)}: data.py cannot use {problem}. Check its path.") from None
        return result

    def tokenize_row(self, row: RawRow, result: ChunkResult) -> list[str]:
        """Add one row's sequences to `result`. Returns the remarks under which the report counts the row."""
        if isinstance(row.values, BadRow):
            raise row.values
        record = Record(row.values, self.sources[row.source_index].column_map)
        record.released_rules = self.released_rules
        record.location = self.full_location(row)
        record.media_folders = self.media_folders[row.source_index]
        record.image_stamps = result.image_stamps  # shared, so that a row which then fails still leaves its stamps

        rows = as_rows(self.encode(record, self.chat_tokenizer, self.settings))
        if self.chat_tokenizer.processor:
            self.chat_tokenizer.processor.check_image_tokens(itertools.chain.from_iterable(rows))
        num_added = result.buffer.add_rows(rows)
        result.rows_by_source[row.source_index] += num_added
        result.row_counts.add_cut(record.num_tokens_cut, record.length_before_cut)

        if num_added:
            result.row_counts.num_kept += 1
            for name in record.unused_fields():
                result.row_counts.add_unused(name)
            if num_added < len(rows):
                record.note("have a piece with no trained token, which is left out")
        elif rows or not record.notes:  # otherwise `encode` has given its reason
            record.drop("no token is trained")
        return record.notes

    def full_location(self, row: RawRow) -> str:
        return f"{self.sources[row.source_index].label}, {row.location}"


def as_rows(encoded: Row | Sequence[Row]) -> Sequence[Row]:
    """A list of sequences is one row."""
    if encoded and isinstance(encoded[0], Mapping):
        return [cast(Row, encoded)]
    return cast("Sequence[Row]", encoded)
