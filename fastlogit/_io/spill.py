"""An external shuffle: keeps parsed rows in a temporary file, and reads them in random order.

Each buffer is shuffled and written as a segment. A batch of an epoch then takes a slice of every
segment, so it is a uniform sample of all rows however the files were sorted.
"""

import contextlib
import tempfile
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import scipy.sparse as sp

from fastlogit._backends.contract import ABSENT
from fastlogit._io.buffer import BufferedRows, RowSlice, omit_if_all_ones
from fastlogit._io.errors import SpillFileError
from fastlogit._sgd.sources import compute_recency_weights

MAX_SLICES = 256  # of a segment, which keeps the reads long and their number linear


class _StoredArray(NamedTuple):
    position: int
    dtype: np.dtype
    size: int


class _Segment(NamedTuple):
    indptr: _StoredArray
    indices: _StoredArray
    values: _StoredArray
    y: _StoredArray
    weight: _StoredArray
    offset: _StoredArray


def shuffle_rows(rows: BufferedRows, random: np.random.Generator | None) -> RowSlice:
    """Without `random`, keep the order."""
    X = rows.X
    values = omit_if_all_ones(X.data)
    if random is None:
        return RowSlice(X.indptr, X.indices, values, rows.y, rows.weight, rows.offset)
    order = random.permutation(rows.y.size)
    if not values.size:  # bytes are faster to permute than floats
        X = sp.csr_array((np.ones(X.nnz, bool), X.indices, X.indptr), shape=X.shape)
    X = X[order]
    row_arrays = (array[order] if array.size else ABSENT for array in rows[1:])
    return RowSlice(X.indptr, X.indices, X.data if values.size else ABSENT, *row_arrays)


class SpillFile(contextlib.AbstractContextManager):
    """The file is unlinked, so it is removed with the process, however that ends."""

    def __init__(
        self, directory: str, half_life: float | None = None, max_slices: int = MAX_SLICES
    ) -> None:
        """With a `half_life`, a segment's weights are discounted for the rows that follow it."""
        self._directory = directory
        self._half_life = half_life
        self._max_slices = max_slices
        self._segments: list[_Segment] = []
        self._row_bounds = [0]
        with self._convert_errors():
            self._file = tempfile.TemporaryFile(dir=directory, buffering=0)  # noqa: SIM115

    def __exit__(self, *_: object) -> None:
        self._file.close()

    def __len__(self) -> int:
        return len(self._segments)

    @contextlib.contextmanager
    def _convert_errors(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise SpillFileError(error.errno, error.strerror, self._directory) from None

    def append(self, rows: RowSlice) -> None:
        """`rows.indptr` must start at 0. All appends must precede the first read."""
        self._segments.append(_Segment(*map(self._write_array, rows)))
        self._row_bounds.append(self._row_bounds[-1] + rows.y.size)

    def _write_array(self, array: np.ndarray) -> _StoredArray:
        stored = _StoredArray(self._file.tell(), array.dtype, array.size)
        unwritten = np.ascontiguousarray(array).view(np.uint8)
        with self._convert_errors():
            while unwritten.size:
                unwritten = unwritten[self._file.write(unwritten.data) :]
        return stored

    def _read_array(self, stored: _StoredArray, start: int, stop: int) -> np.ndarray:
        if not stored.size:
            return np.empty(0, stored.dtype)
        self._file.seek(stored.position + start * stored.dtype.itemsize)
        return np.fromfile(self._file, stored.dtype, stop - start)

    def _read_weights(self, segment_index: int, start: int, stop: int) -> np.ndarray:
        weight = self._read_array(self._segments[segment_index].weight, start, stop)
        if self._half_life is None:
            return weight
        age = np.array(self._row_bounds[-1] - self._row_bounds[segment_index + 1])
        return weight * compute_recency_weights(age, self._half_life)

    def read_slice(self, segment_index: int, index: int = 0, slice_count: int = 1) -> RowSlice:
        """One of `slice_count` equal slices of a segment."""
        segment = self._segments[segment_index]
        start = segment.y.size * index // slice_count
        stop = segment.y.size * (index + 1) // slice_count
        indptr = self._read_array(segment.indptr, start, stop + 1)
        entry_range = int(indptr[0]), int(indptr[-1])
        return RowSlice(
            indptr,
            self._read_array(segment.indices, *entry_range),
            self._read_array(segment.values, *entry_range),
            self._read_array(segment.y, start, stop),
            self._read_weights(segment_index, start, stop),
            self._read_array(segment.offset, start, stop),
        )

    def read_labels(self) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Yield each segment's labels and weights."""
        for index, segment in enumerate(self._segments):
            row_count = segment.y.size
            yield self._read_array(segment.y, 0, row_count), self._read_weights(index, 0, row_count)

    def plan_batches(self, random: np.random.Generator | None) -> list[Iterator[RowSlice]]:
        """The slices of each batch of an epoch, read on demand. Without `random`, in file order."""
        slice_count = min(len(self), self._max_slices) if random else 1
        # Each group of len(self) adjacent slices gives one to every batch.
        groups = np.arange(slice_count * len(self)).reshape(slice_count, -1)
        batches = (random.permuted(groups, axis=1) if random else groups).T
        return [
            (self.read_slice(*divmod(int(number), slice_count), slice_count) for number in batch)
            for batch in batches
        ]
