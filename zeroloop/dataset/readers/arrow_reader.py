"""Parquet and Arrow files. pyarrow is slow to import, so it is imported only when such a file is read."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING

from zeroloop.dataset.readers.text import open_binary
from zeroloop.dataset.record import Json

if TYPE_CHECKING:
    from pyarrow import RecordBatch

BATCH_ROWS = 256  # rows that are converted to Python objects at a time
ARROW_FILE_MAGIC = b"ARROW1"  # Arrow's random-access format starts with this, and its streaming format does not


def read_parquet(path: Path) -> Iterator[Json]:
    import pyarrow.parquet

    try:
        with open_binary(path) as file:
            yield from rows_in_batches(pyarrow.parquet.ParquetFile(file).iter_batches(BATCH_ROWS))
    except pyarrow.ArrowException as error:
        raise OSError(error) from None


def read_arrow(path: Path) -> Iterator[Json]:
    import pyarrow

    try:
        with open_binary(path) as file:
            is_random_access = file.read(len(ARROW_FILE_MAGIC)) == ARROW_FILE_MAGIC
            file.seek(0)
            if is_random_access:
                reader = pyarrow.ipc.open_file(file)
                batches = (reader.get_batch(index) for index in range(reader.num_record_batches))
            else:
                batches = pyarrow.ipc.open_stream(file)
            yield from rows_in_batches(batches)
    except pyarrow.ArrowException as error:
        raise OSError(error) from None


def rows_in_batches(batches: Iterable[RecordBatch]) -> Iterator[Json]:
    for batch in batches:
        for start in range(0, len(batch), BATCH_ROWS):
            yield from batch.slice(start, BATCH_ROWS).to_pylist()


def number_rows(rows: Iterable[Json]) -> Iterator[tuple[str, Json]]:
    """Yield (location, row) for rows that come from Arrow, which have no line numbers."""
    for number, row in enumerate(rows, 1):
        yield f"row {number}", without_null_fields(row)


def without_null_fields(value: Json) -> Json:
    """Arrow gives every object in a column the same keys, and fills the missing ones with null.

    Those must go, or a tool call would be trained with the arguments of all the other calls.
    """
    if isinstance(value, dict):
        return {key: without_null_fields(item) for key, item in value.items() if item is not None}
    if isinstance(value, list):
        return [without_null_fields(item) for item in value]
    return value
