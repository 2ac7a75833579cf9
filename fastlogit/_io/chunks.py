"""What a reader yields: consecutive rows of one file, with their location in it."""

from collections.abc import Generator, Iterator
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import scipy.sparse as sp

CHUNK_BYTES = 2**23


class ParsedRows(NamedTuple):
    """A field is None unless it was requested."""

    X: sp.csr_array
    y: np.ndarray | None
    weight: np.ndarray | None = None
    qid: np.ndarray | None = None
    lines: np.ndarray | None = None  # each row's 1-based number in its file
    offset: np.ndarray | None = None
    ids: Any = None  # a table of the columns that are copied to the output


class Chunk(NamedTuple):
    rows: ParsedRows
    source: str  # the file's name, as error messages give it
    bytes_read: int  # of all files, before decompression
    total_bytes: int | None  # None if a file is a stream
    max_dropped_column: int = 0  # of the entries that `drop_extra_columns` ignored; 0 if none
    location_unit: str = "line"  # what `rows.lines` counts

    def format_location(self, row: Any) -> str:
        assert self.rows.lines is not None
        return f"{self.source}, {self.location_unit} {self.rows.lines[row]}"

    def split(self, max_row_count: int) -> Iterator["Chunk"]:
        row_count = self.rows.X.shape[0]
        if row_count <= max_row_count:
            yield self
            return
        for start in range(0, row_count, max_row_count):
            selection = slice(start, start + max_row_count)
            fields: Any = (None if field is None else field[selection] for field in self.rows)
            yield self._replace(rows=ParsedRows(*fields))


Chunks: TypeAlias = Generator[Chunk, None, None]
