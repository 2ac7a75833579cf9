"""Batch sources for rows that do not fit in one buffer."""

from collections.abc import Callable, Iterable, Iterator

import numpy as np
import scipy.sparse as sp
from scipy.special import entr, rel_entr

from fastlogit._io.buffer import BufferedRows, RowBuffer
from fastlogit._io.spill import SpillFile
from fastlogit._matrices.compaction import compact_features
from fastlogit._matrices.dataset import Rows, compute_class_totals
from fastlogit._sgd.sources import Totals, apply_half_life

MAX_EXCESS_LOSS = 0.002  # as a fraction of the labels' entropy
# Sampling noise exceeds these two at most about once in 2,000 comparisons.
LABEL_NOISE_BOUND = 12  # times 1 / rows, for each free class fraction
MAX_SQUARED_Z_SCORE = 40
SAMPLE_ROW_COUNT = 4096


class OrderedRowsError(Exception):
    """The batches of a stream differ in distribution, so one pass in that order would be biased."""


class SpillSource:
    """Each batch of an epoch is a sample from all segments of a temporary file."""

    resident_rows: Rows | None = None

    def __init__(
        self,
        spill_file: SpillFile,
        buffer: RowBuffer,
        encode: Callable[[BufferedRows], Rows],
        create_random: Callable[[int], np.random.Generator | None] = lambda epoch: None,
        totals: Totals | None = None,
    ) -> None:
        """`create_random` returns the generator of an epoch, or None to keep the order."""
        self._spill_file = spill_file
        self._buffer = buffer
        self._encode = encode
        self._create_random = create_random
        self.totals = totals

    def _read_batches(self, random: np.random.Generator | None, start: int) -> Iterator[Rows]:
        for slices in self._spill_file.plan_batches(random)[start:]:
            yield self._encode(self._buffer.gather_slices(slices))

    def read_epoch(self, epoch: int, start: int) -> Iterator[Rows]:
        return self._read_batches(self._create_random(epoch), start)

    def read_all(self) -> Iterator[Rows]:
        return self._read_batches(None, 0)

    def read_sample(self) -> Rows:
        return next(self._read_batches(np.random.default_rng(0), 0))


class StreamSource:
    """One pass over batches as they are parsed."""

    resident_rows: Rows | None = None
    totals: Totals | None = None

    def __init__(
        self, batches: Iterable[Rows], n_classes: int, half_life: float | None, allow_drift: bool
    ) -> None:
        """Without `allow_drift`, a batch unlike the earlier ones raises OrderedRowsError."""
        self._batches = batches
        self._n_classes = n_classes
        self._half_life = half_life
        self._allow_drift = allow_drift

    def read_epoch(self, epoch: int, start: int) -> Iterator[Rows]:
        class_totals = np.zeros(self._n_classes)
        first_sample = None
        for index, rows in enumerate(self._batches):
            if not self._allow_drift:
                sample = rows.X[np.arange(0, rows.y.size, 1 + rows.y.size // SAMPLE_ROW_COUNT)]
                first_sample = sample if first_sample is None else first_sample
                totals = compute_class_totals(rows.y, rows.weight, self._n_classes)
                if not (
                    _has_same_class_fractions(rows, totals, class_totals)
                    and (index == 0 or _has_same_means(sample, first_sample))
                ):
                    raise OrderedRowsError
                class_totals += totals
            if index >= start:
                weight = apply_half_life(rows.weight, rows.y.size, self._half_life)
                yield rows._replace(weight=weight)

    def read_all(self) -> Iterator[Rows]:
        raise TypeError("a stream can be read only once")

    def read_sample(self) -> Rows:
        raise TypeError("a stream can be read only once")


def _has_same_class_fractions(rows: Rows, totals: np.ndarray, earlier_totals: np.ndarray) -> bool:
    """Whether the earlier class fractions predict these rows about as well as their own."""
    if not earlier_totals.any() or not totals.any():
        return bool(earlier_totals.any() or totals.all())
    weight = rows.weight
    effective_rows = totals.sum() ** 2 / np.square(weight).sum() if weight.size else rows.y.size
    earlier_fractions = earlier_totals / earlier_totals.sum()
    noise = LABEL_NOISE_BOUND * (totals.size - 1) / effective_rows
    limit = MAX_EXCESS_LOSS * entr(earlier_fractions).sum() + noise
    return bool(rel_entr(totals / totals.sum(), earlier_fractions).sum() <= limit)


def _has_same_means(first: sp.csr_array, second: sp.csr_array) -> bool:
    """A two-sample z-test of each feature."""
    first.resize(first.shape[0], second.shape[1])  # later batches may be wider
    X = compact_features(sp.vstack((first, second)))[0]
    columns = X.indices.astype(np.intp)
    values = X.data / np.abs(X.data).max(initial=1)  # so that squares cannot overflow
    first_count = first.shape[0]
    second_count = second.shape[0]
    row_count = first_count + second_count
    contrast = np.repeat([1 / first_count, -1 / second_count], [first.nnz, second.nnz])
    differences = np.bincount(columns, values * contrast)
    mean_squares = np.bincount(columns, values * values) / row_count
    variances = mean_squares * (1 + 1e-12) - (np.bincount(columns, values) / row_count) ** 2
    difference_variances = variances * (1 / first_count + 1 / second_count)
    return bool((differences**2 <= MAX_SQUARED_Z_SCORE * difference_variances).all())
