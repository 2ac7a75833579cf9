"""The rounds before training: a survey of all rows, and a sample for the client."""

from typing import NamedTuple

import numpy as np
import scipy.sparse as sp

from fastlogit._matrices.dataset import Rows
from fastlogit._objectives import fill_values
from fastlogit._sgd import defaults
from fastlogit._sgd.batch import Survey
from fastlogit._sgd.distributed.shard import FeatureSurvey, Shard, ShardedRows
from fastlogit._sgd.penalty_search import MAX_SAMPLE_ENTRIES
from fastlogit._sgd.sources import Totals
from fastlogit._sgd.training_state import SEARCH_STREAM

MIN_SAMPLE_ROWS = 1000


class DataSurvey(NamedTuple):
    totals: Totals
    class_counts: np.ndarray  # of the rows that have weight
    features: FeatureSurvey


def _get_classes(rows: Rows) -> np.ndarray:
    """A soft label counts as the nearer class."""
    return np.rint(rows.y).astype(np.intp)


class SurveyAccumulator:
    def __init__(self, n_classes: int) -> None:
        self._n_classes = n_classes
        self._totals = Totals(0, 0, 0.0, np.zeros(n_classes))
        self._class_counts = np.zeros(n_classes)
        self._features: FeatureSurvey | None = None

    def add(self, shard: Shard) -> None:
        rows = shard.original_rows
        survey = shard.survey
        if survey.max_squares.max(initial=0) > fill_values.MAX_DYNAMIC_RANGE**2:
            squares = np.zeros(rows.X.shape[1])
            squares[shard.features] = survey.max_squares
            fill_values.check_fill_values(rows.X, rows.weight, squares)
        self._totals = self._totals.add(Totals.from_labels(rows.y, rows.weight, self._n_classes))
        has_weight = rows.weight > 0 if rows.weight.size else None
        self._class_counts += np.bincount(_get_classes(rows), has_weight, self._n_classes)
        features = FeatureSurvey(survey._replace(columns=shard.features))
        self._features = features if self._features is None else self._features + features

    def get_result(self) -> DataSurvey:
        empty = FeatureSurvey(Survey(np.empty(0, np.int32), *np.empty((3, 0))))
        return DataSurvey(self._totals, self._class_counts, self._features or empty)


class WeightAccumulator:
    def __init__(self) -> None:
        self._total_weight = 0.0

    def add(self, shard: Shard) -> None:
        self._total_weight += shard.rows.compute_total_weight()

    def get_result(self) -> float:
        return self._total_weight


class SampleAccumulator:
    """Draws each row that has weight with the rate of its class."""

    def __init__(self, seed: int, class_rates: np.ndarray) -> None:
        self._seed = seed
        self._class_rates = class_rates
        self._parts: list[tuple[int, Rows]] = []

    def add(self, shard: Shard) -> None:
        rows = shard.original_rows
        keys = np.random.default_rng([self._seed, SEARCH_STREAM, shard.index]).random(rows.y.size)
        is_drawn = keys < self._class_rates[_get_classes(rows)]
        if rows.weight.size:
            is_drawn &= rows.weight > 0
        self._parts.append((shard.index, rows.select(np.flatnonzero(is_drawn))))

    def get_result(self) -> list[tuple[int, Rows]]:
        return self._parts


def _compute_class_rates(class_counts: np.ndarray, size: float) -> np.ndarray:
    """Classes get equal parts of the sample, as far as they have the rows."""
    quota = size
    for rank, count in enumerate(np.sort(class_counts)):
        quota = size / (class_counts.size - rank)
        if count > quota:
            break
        size -= count
    return np.minimum(quota / class_counts.clip(1), 1)


class StratifiedSample(NamedTuple):
    rows: Rows  # with their own weights, so a rare class is overrepresented
    expansion: np.ndarray  # the number of rows that each stands for

    def get_weighted_rows(self) -> Rows:
        """Sums over these rows estimate those over all rows."""
        weight = self.rows.weight
        return self.rows._replace(weight=weight * self.expansion if weight.size else self.expansion)


def draw_stratified_sample(
    shards: ShardedRows, survey: DataSurvey, seed: int, n_logits: int
) -> StratifiedSample:
    row_length = survey.features.survey.counts.sum() / survey.totals.weighted_rows
    size = min(MAX_SAMPLE_ENTRIES / (row_length + 4), defaults.MAX_LOGITS / n_logits)
    rates = _compute_class_rates(survey.class_counts, max(size, MIN_SAMPLE_ROWS))
    indexed_parts = shards.accumulate(SampleAccumulator, seed, rates)
    parts = [rows for _, rows in sorted(indexed_parts, key=lambda part: part[0])]
    matrices, *vectors = zip(*parts, strict=True)
    if all(isinstance(X, np.ndarray) for X in matrices):
        X = np.concatenate(matrices)
    else:
        X = sp.vstack(list(map(sp.csr_array, matrices)), format="csr")
    rows = Rows(X, *map(np.concatenate, vectors))
    return StratifiedSample(rows, 1 / rates[_get_classes(rows)])
