"""One block of a distributed training set, and the protocol through which a loop reaches it."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Protocol, Self

import numpy as np

from fastlogit._matrices import inputs
from fastlogit._matrices.dataset import Rows
from fastlogit._objectives.data_term import DataTerm
from fastlogit._sgd.batch import Batch, Survey
from fastlogit._sgd.full_batch import compact_rows


@dataclass
class FeatureSurvey:
    """A `Survey` whose columns are features, in ascending order. Surveys combine with `+`."""

    survey: Survey

    def __add__(self, other: Self) -> Self:
        features = unite_features(self.survey.columns, other.survey.columns)
        counts, square_sums, max_squares = np.zeros((3, features.size))
        for part in self.survey, other.survey:
            positions = features.searchsorted(part.columns)
            old_max = max_squares[positions]
            counts[positions] += part.counts
            square_sums[positions] += part.square_sums + np.minimum(old_max, part.max_squares)
            max_squares[positions] = np.maximum(old_max, part.max_squares)
        return type(self)(Survey(features, counts, square_sums, max_squares))


def unite_features(*feature_arrays: np.ndarray) -> np.ndarray:
    """Sorted and distinct. Merging sorted runs is far faster than `np.union1d`."""
    features = np.sort(np.concatenate(feature_arrays, dtype=np.int32), kind="stable")
    return features[np.diff(features, prepend=-1) > 0]


class Shard:
    """`rows` has a column for each of `features`, which are those that the block uses."""

    def __init__(self, rows: Rows, index: int) -> None:
        self.index = index
        self.row_count = int(np.count_nonzero(rows.weight)) if rows.weight.size else rows.y.size
        if isinstance(rows.X, np.ndarray):
            X = np.ascontiguousarray(inputs.as_kernel_array(rows.X))
            if not np.isfinite(X).all():
                inputs.raise_non_finite_error(X)
        else:
            X = inputs.as_canonical_csr(rows.X)
        self.original_rows = rows._replace(X=X)
        self.rows, self.features = compact_rows(self.original_rows)
        self._slots = np.empty(0, np.intp)
        self._model_size: int | None = None  # of the features that `_slots` is for

    @functools.cached_property
    def survey(self) -> Survey:
        """Exact, and with every column of `rows`."""
        columns = np.arange(self.features.size)
        return Batch(self.rows, 0, has_factors=True, required=columns).survey

    def find_slots(self, model_features: np.ndarray) -> np.ndarray:
        """The row of a coefficient array for the intercept and each column, or -1 if it has none.

        `model_features` is sorted. Between calls it can only gain features.
        """
        if self._model_size != model_features.size:
            self._model_size = model_features.size
            positions = model_features.searchsorted(self.features)
            is_present = np.append(model_features, -1)[positions] == self.features
            self._slots = np.append(0, np.where(is_present, positions + 1, -1))
        return self._slots

    def find_training_slots(self, model_features: np.ndarray) -> np.ndarray:
        slots = self.find_slots(model_features)
        if slots.min() < 0:
            raise ValueError(
                f"the block changed during the fit: it now uses column "
                f"{self.features[slots.argmin() - 1]}. X must give the same rows each time"
            )
        return slots


class ShardAccumulator(Protocol):
    """One task's part of a round. It gets the task's shards in order, one at a time."""

    def add(self, shard: Shard) -> None: ...

    def get_result(self) -> Any:
        """Arrays must be new and float64. Tuples are summed by field, anything else with `+`."""


class ShardedRows(Protocol):
    """Rows have their final weights."""

    task_count: int
    """Of a round: the number of accumulators, which run in parallel."""
    is_streamed: bool
    """Whether each round reads the shards again."""

    def accumulate(self, create: Callable[..., ShardAccumulator], *args: Any) -> Any:
        """Run one round, and return the sum of the results of each task's `create(*args)`."""

    def create_data_term(self, features: np.ndarray) -> DataTerm:
        """For the exact solver, with a column for each of `features`, which are sorted."""
