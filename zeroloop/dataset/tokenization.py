"""Tokenizing a dataset: run data.py's `encode` over every row, and write the results in the order of the files."""

import json
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import NamedTuple, TypeAlias, cast

from tqdm import tqdm

from zeroloop.config import Settings, UserError
from zeroloop.dataset.chat.tokenizer import ChatTokenizer
from zeroloop.dataset.columns import known_columns
from zeroloop.dataset.record import BadRow, FileStamp, Json, Record, check_limits
from zeroloop.dataset.row_counts import RowCounts
from zeroloop.dataset.sources import Source
from zeroloop.dataset.store import METADATA_FILE, Metadata, TokenSequence
from zeroloop.dataset.store_writer import RowBuffer, StoreWriter
from zeroloop.dataset.workers import parallel_map, usable_cores

# data.py's `encode`, which turns one row into its sequences.
EncodeFunction: TypeAlias = Callable[[Record, ChatTokenizer, Settings], Sequence[TokenSequence]]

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
        self, sources: list[Source], encode: EncodeFunction, chat_tokenizer: ChatTokenizer, settings: Settings
    ) -> None:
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

        with StoreWriter(folder) as writer, closing(results), progress:
            for result in results:
                writer.write(result.buffer)
                total.row_counts.merge(result.row_counts)
                total.stop_ids |= result.stop_ids
                total.settings_read |= result.settings_read
                total.image_stamps |= result.image_stamps
                progress.update(result.row_counts.num_read)
            metadata = Metadata(
                num_rows=writer.num_rows(),
                file_sizes=writer.file_sizes(),
                column_kinds=writer.column_kinds,
                row_counts=asdict(total.row_counts),
                stop_ids=sorted(total.stop_ids),
                settings_read=total.settings_read,
                image_stamps=total.image_stamps,
                media_folders=self.media_folders if total.image_stamps else None,
            )

        if not metadata["num_rows"]:
            labels = [source.label for source in self.sources]
            lines = [f"No row of {', '.join(labels)} is left to use.", *total.row_counts.format_remarks(labels)]
            raise UserError("\n".join(lines))
        (folder / METADATA_FILE).write_text(json.dumps(metadata))
        return metadata

    def read_chunks(self) -> Iterator[list[RawRow]]:
        """Stream the rows of all sources, in chunks of about CHUNK_CHARACTERS."""
        chunk: list[RawRow] = []
        chunk_size = 0
        for source_index, source in enumerate(self.sources):
            is_empty = True
            for location, values in source.rows(known_columns(self.settings)):
                is_empty = False
                try:
                    chunk_size += ROW_OVERHEAD_CHARACTERS + check_limits(values)
                except BadRow as error:
                    values = error
                chunk.append(RawRow(source_index, location, values))
                if chunk_size >= CHUNK_CHARACTERS:
                    yield chunk
                    chunk = []
                    chunk_size = 0
            if is_empty:
                raise UserError(f"{source.label} is empty: it holds no rows. Fill it, or leave it out.")
        yield chunk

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
        record.location = self.full_location(row)
        record.media_folders = self.media_folders[row.source_index]
        record.image_stamps = result.image_stamps  # shared, so that a row which then fails still leaves its stamps

        sequences = self.encode(record, self.chat_tokenizer, self.settings)
        if self.chat_tokenizer.processor:
            self.chat_tokenizer.processor.check_image_tokens(sequences)
        was_added = result.buffer.add_row(sequences)
        encode_gave_reason = not sequences and record.notes
        if not was_added and not encode_gave_reason:
            record.drop("no token is trained")
        return record.notes

    def full_location(self, row: RawRow) -> str:
        return f"{self.sources[row.source_index].label}, {row.location}"
