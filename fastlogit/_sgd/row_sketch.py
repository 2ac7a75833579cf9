"""Estimates how many of a batch's rows a model has been trained on, from the smallest row hashes.

Loops over `partial_fit` often repeat rows. Those are no new evidence, and no test of the penalty.
Rows also recur by chance, but then their labels sometimes differ.
"""

from typing import Any, NamedTuple, Self

import numpy as np

from fastlogit._config import get_active_config
from fastlogit._jit.decorators import inline, parallel_kernel
from fastlogit._jit.intrinsics import Pointer, is_not_null, to_bits
from fastlogit._matrices import inputs
from fastlogit._sgd.batch import RowMatrix, to_row_matrix
from fastlogit._sgd.row_models import get_entries, get_value

SKETCH_SIZE = 512
MAX_COPIED_FRACTION = 0.15
AVERAGED_ROWS = 32  # sampled ones, over which the fraction of matches is averaged


@inline
def _mix_bits(bits: int) -> int:
    return (bits ^ (bits >> 31)) * 0x61C8864680B583EB


@parallel_kernel
def _hash_rows(start: int, stop: int, X: RowMatrix, hashes: Pointer) -> None:
    for row in range(start, stop):
        count, values, indices = get_entries(X, row)
        total = 0
        for k in range(count):
            value = get_value(values, k)
            column = indices[k] if is_not_null(indices) else k
            bits = _mix_bits(to_bits(value) + column * 0x2545F4914F6CDD1D)
            total += bits if value != 0 else 0
        hashes[row] = _mix_bits(_mix_bits(total))


def hash_rows(X: Any) -> np.ndarray:
    """The same for dense and sparse X."""
    if isinstance(X, np.ndarray):
        X = np.ascontiguousarray(inputs.as_kernel_array(X))
    else:
        X = inputs.as_kernel_csr(X)
        inputs.check_indptr(X)
    hashes = np.empty(X.shape[0], np.int64)
    get_active_config().run_kernel(X.size, _hash_rows, hashes.size, 256, to_row_matrix(X), hashes)
    return hashes


def has_copied_rows(hashes: np.ndarray, y: np.ndarray) -> bool:
    """Whether many rows of one batch repeat another, with labels that agree beyond chance."""
    sampled = np.flatnonzero(hashes >> 32 < -(2**31) + 2**32 * 4 * SKETCH_SIZE // max(1, y.size))
    _, first, groups = np.unique(hashes[sampled], return_index=True, return_inverse=True)
    copy_count = sampled.size - first.size
    if copy_count <= MAX_COPIED_FRACTION * sampled.size:
        return False
    labels = y[sampled]
    class_fractions = np.unique(labels, return_counts=True)[1] / labels.size
    chance_rate = 1 - class_fractions @ class_fractions
    return bool(np.count_nonzero(labels != labels[first][groups]) <= chance_rate * copy_count / 8)


class RowSketch(NamedTuple):
    hashes: np.ndarray  # the smallest distinct ones, ascending
    labels: np.ndarray  # of the first row with each
    match_fraction: float = 0.0  # of recent rows
    match_count: float = 0.0
    conflict_count: float = 0.0  # matches with another label

    @classmethod
    def create(cls) -> Self:
        return cls(np.empty(0, np.int64), np.empty(0))

    def add(self, hashes: np.ndarray, y: np.ndarray) -> Self:
        limit = self.hashes[-1] if self.hashes.size == SKETCH_SIZE else np.iinfo(np.int64).max
        if not self.hashes.size and hashes.size > 16 * SKETCH_SIZE:
            limit = np.partition(hashes, 16 * SKETCH_SIZE)[16 * SKETCH_SIZE]
        sampled = np.flatnonzero(hashes <= limit)
        if not sampled.size:
            return self
        hashes = hashes[sampled]
        y = y[sampled]
        is_match = np.isin(hashes, self.hashes)
        conflicts = y[is_match] != self.labels[self.hashes.searchsorted(hashes[is_match])]
        merged, first = np.unique(np.append(self.hashes, hashes), return_index=True)
        retained = (1 - 1 / AVERAGED_ROWS) ** sampled.size
        return type(self)(
            merged[:SKETCH_SIZE].copy(),
            np.append(self.labels, y)[first[:SKETCH_SIZE]],
            float(retained * self.match_fraction + (1 - retained) * is_match.mean()),
            self.match_count + conflicts.size,
            self.conflict_count + float(conflicts.sum()),
        )

    def estimate_repeated_fraction(self, conflict_rate: float) -> float:
        """`conflict_rate` is the chance that two independent rows with one X differ in label."""
        by_chance = (self.conflict_count + 1) / (conflict_rate * self.match_count + 1)
        return self.match_fraction * min(max(0.0, 1.1 - 2.5 * by_chance), 1.0)
