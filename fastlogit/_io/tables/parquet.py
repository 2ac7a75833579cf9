"""Reads a Parquet file a batch at a time."""

import functools
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet

from fastlogit._io.tables.batches import Batch, PendingBatch
from fastlogit._tables.schema import check_columns

_BYTES_PER_CELL = 4  # at least: a cell becomes an int32 index, however well it is encoded
_READ_BUFFER_BYTES = 2**16  # for each column; without it PyArrow reads whole row groups
_MAX_DICTIONARY_BYTES = 2**17  # each batch gets a copy of the dictionary


def _find_dictionary_columns(metadata: Any) -> list[str]:
    """Those of text with few distinct values, which are fastest to read undecoded."""
    if not metadata.num_row_groups:
        return []
    row_group = metadata.row_group(0)
    return [
        chunk.path_in_schema
        for chunk in map(row_group.column, range(row_group.num_columns))
        if chunk.physical_type == "BYTE_ARRAY"
        and chunk.has_dictionary_page
        and chunk.data_page_offset - chunk.dictionary_page_offset < _MAX_DICTIONARY_BYTES
        and chunk.total_uncompressed_size < 3 * chunk.num_values + _MAX_DICTIONARY_BYTES
    ]


def _estimate_row_bytes(metadata: Any, names: list[str]) -> float:
    row_bytes = float(_BYTES_PER_CELL * len(names))
    if metadata.num_row_groups and (row_group := metadata.row_group(0)).num_rows:
        chunks = map(row_group.column, range(row_group.num_columns))
        selected = set(names)
        size = sum(c.total_uncompressed_size for c in chunks if c.path_in_schema in selected)
        row_bytes = max(row_bytes, size / row_group.num_rows)
    return row_bytes


def read_parquet(
    file: Any,
    stored_size: int,
    required: Sequence[str],
    reads_all_columns: bool,
    chunk_bytes: int,
    use_threads: bool,
    source: str,
) -> Iterator[PendingBatch]:
    """`file` is a path or a seekable file."""
    try:
        with pyarrow.parquet.ParquetFile(file) as parquet_file:
            metadata = parquet_file.metadata
            names = parquet_file.schema_arrow.names
        check_columns(names, required, source)
        if not reads_all_columns:
            names = list(dict.fromkeys(required))
        with pyarrow.parquet.ParquetFile(
            file,
            metadata=metadata,
            read_dictionary=[name for name in _find_dictionary_columns(metadata) if name in names],
            buffer_size=_READ_BUFFER_BYTES,
            pre_buffer=False,
            page_checksum_verification=True,
        ) as parquet_file:
            batch_rows = max(1, int(chunk_bytes / _estimate_row_bytes(metadata, names)))
            start = 0
            for rows in parquet_file.iter_batches(batch_rows, None, names, use_threads):
                stop = start + rows.num_rows
                table = pa.Table.from_batches([rows])
                parse = functools.partial(Batch, table, np.arange(start, stop) + 1, source, "row")
                yield PendingBatch(parse, stored_size * stop // max(1, metadata.num_rows))
                start = stop
    except (pa.ArrowException, OSError) as error:
        raise ValueError(f"{source} cannot be read as Parquet: {error}") from None
