"""Gathers rows into arrays of bounded size, which are reused so that their pages stay mapped."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple, Self

import numpy as np
import scipy.sparse as sp

from fastlogit._backends.contract import ABSENT
from fastlogit._io.chunks import CHUNK_BYTES, Chunk

BYTES_PER_ENTRY = 32  # including the copy that training or a shuffle makes
ROW_COST = 4  # a row takes about as much memory as this many entries


class RowSlice(NamedTuple):
    """Consecutive CSR rows. `indptr` need not start at 0, and `values` is ABSENT if all are 1."""

    indptr: np.ndarray
    indices: np.ndarray
    values: np.ndarray
    y: np.ndarray
    weight: np.ndarray = ABSENT
    offset: np.ndarray = ABSENT

    @classmethod
    def from_chunk(cls, chunk: Chunk, start: int = 0, stop: int | None = None) -> Self:
        rows = chunk.rows
        indptr = rows.X.indptr[start : None if stop is None else stop + 1]
        entries = slice(indptr[0], indptr[-1])
        return cls(
            indptr,
            rows.X.indices[entries],
            omit_if_all_ones(rows.X.data[entries]),
            np.asarray(rows.y)[start:stop],
            ABSENT if rows.weight is None else rows.weight[start:stop],
            ABSENT if rows.offset is None else rows.offset[start:stop],
        )


class BufferedRows(NamedTuple):
    """X is a view of the buffer. Labels are as parsed."""

    X: sp.csr_array
    y: np.ndarray
    weight: np.ndarray
    offset: np.ndarray


def choose_chunk_bytes(buffer_bytes: int) -> int:
    """So that a parsed chunk stays small relative to the buffer."""
    return min(CHUNK_BYTES, buffer_bytes // BYTES_PER_ENTRY)


def omit_if_all_ones(values: np.ndarray) -> np.ndarray:
    stored = values if values.strides[0] else values[:1]  # a broadcast repeats one value
    return ABSENT if (stored[:64] == 1).all() and (stored == 1).all() else values


class RowBuffer:
    def __init__(self, byte_count: int, width: int | None = None) -> None:
        """Without a `width`, each X is as wide as its own entries need."""
        self._fixed_width = width
        self._capacity = byte_count // BYTES_PER_ENTRY
        self._indices = np.empty(self._capacity, np.int32)
        self._values = np.empty(self._capacity)
        self._leading_one_count = 0  # these values need not be written again
        self._clear()

    def _clear(self) -> None:
        self._nnz = 0
        self._cost = 0  # in entries, with ROW_COST for each row
        self._width = self._fixed_width or 1
        # The indptr, labels, weights and offsets of each slice.
        self._row_arrays = [(np.zeros(1, np.int32), ABSENT, ABSENT, ABSENT)]

    def _append(self, rows: RowSlice) -> None:
        start = self._nnz
        stop = start + rows.indices.size
        if stop > self._indices.size:
            padding = stop + stop // 16 - start
            self._indices = np.pad(self._indices[:start], (0, padding))
            self._values = np.pad(self._values[:start], (0, padding))
            self._leading_one_count = 0
        self._indices[start:stop] = rows.indices
        if rows.values.size:
            self._values[start:stop] = rows.values
            self._leading_one_count = min(self._leading_one_count, start)
        else:
            self._values[max(start, self._leading_one_count) : stop] = 1
            if self._leading_one_count >= start:
                self._leading_one_count = max(self._leading_one_count, stop)
        indptr = rows.indptr[1:] - rows.indptr[0] + start
        self._row_arrays.append((indptr, rows.y, rows.weight, rows.offset))
        self._nnz = stop
        self._cost += rows.indices.size + ROW_COST * rows.y.size
        if self._fixed_width is None:
            self._width = max(self._width, int(rows.indices.max(initial=0)) + 1)

    def _flush(self) -> BufferedRows:
        indptr, y, weight, offset = map(np.concatenate, zip(*self._row_arrays, strict=True))
        X = sp.csr_array((y.size, self._width))  # its constructor would copy a small view
        X.data = self._values[: self._nnz]
        X.indices = self._indices[: self._nnz]
        X.indptr = indptr
        self._clear()
        return BufferedRows(X, y, weight, offset)

    def gather_slices(self, slices: Iterable[RowSlice]) -> BufferedRows:
        for rows in slices:
            self._append(rows)
        return self._flush()

    def fill_from_chunks(self, chunks: Iterable[Chunk]) -> Iterator[tuple[BufferedRows, bool]]:
        """Yield each full buffer, and whether it is the last.

        The boundaries depend only on the rows, not on their format, compression or sharding.
        """
        for chunk in chunks:
            row_count = chunk.rows.X.shape[0]
            cumulative_costs = chunk.rows.X.indptr + ROW_COST * np.arange(row_count + 1)
            start = 0
            while start < row_count:
                cost_limit = cumulative_costs[start] + self._capacity - self._cost
                min_stop = start if self._cost else start + 1  # one row may exceed the capacity
                stop = max(int(cumulative_costs.searchsorted(cost_limit, "right")) - 1, min_stop)
                self._append(RowSlice.from_chunk(chunk, start, stop))
                if stop < row_count:
                    yield self._flush(), False
                start = stop
        if self._cost:
            yield self._flush(), True
