"""Running statistics of each feature: its scale, and whether it is frequent."""

import dataclasses
import math
from typing import NamedTuple

import numpy as np

from fastlogit._backends.contract import ABSENT
from fastlogit._config import get_active_config
from fastlogit._jit.decorators import inline, parallel_kernel
from fastlogit._jit.intrinsics import Pointer, is_not_null
from fastlogit._sgd.batch import Batch, Survey
from fastlogit._sgd.defaults import DENSE_FREQUENCY
from fastlogit._sgd.feature_table import (
    COUNT,
    FIRST_TIME,
    MAX_SQUARE,
    SCALE,
    SQUARE_SUM,
    FeatureTable,
)
from fastlogit._sgd.optimizers import RAW, UPDATE_COUNT
from fastlogit._sgd.preconditioner import Preconditioner
from fastlogit._sgd.training_state import TrainingState
from fastlogit._threads import KernelResult

OUTLIER_RATIO = 1000.0  # of the largest square over the mean of the others
MIN_OUTLIER_COUNT = 8  # fewer non-zeros cannot show which one is unusual
RESCALE_RATIO = 4.0  # smaller changes of a scale are ignored
MAX_PLAUSIBLE_THETA = 10.0
MIN_MEAN_SQUARE = 1e-200

MIN_FREQUENCY = 0.01
MIN_FREQUENT_COUNT = 8
MAX_SPARSE_FREQUENT = 512
MAX_SELECTION_INTERVAL = 1024  # rows
# Up to the first count of frequent features, or the second of dense ones, all are pivots.
MAX_FULL_RANK = 128
MAX_DENSE_RANK = 512
MIN_RANK = 16
WIDE_RANK = 64


# The bits of a feature's flags.
IS_OUTLIER = 1
IS_RESCALED = 2
IS_FIRST_SCALE = 4
HAS_SCALE = 8  # other than 1


@inline
def _compute_scale(mean_square: float) -> float:
    """Binary and nearly binary features keep a scale of 1, which the kernels need not read."""
    return 1.0 if 0.99 < mean_square < 4.01 else 1 / math.sqrt(mean_square)


class _Statistics(NamedTuple):
    scales: np.ndarray
    counts: np.ndarray
    square_sums: np.ndarray
    max_squares: np.ndarray
    first_times: np.ndarray


@parallel_kernel
def _merge_survey(
    start: int,
    stop: int,
    survey: Survey,
    statistics: _Statistics,
    states: Pointer,
    state_stride: int,
    time: float,
    is_first_visit: bool,
    is_preconditioned: bool,
    mean_squares: Pointer,
    flags: Pointer,
) -> KernelResult:
    """The status has all flags. A changed scale is only stored if the feature has no state yet."""
    scales, counts, square_sums, max_squares, first_times = statistics
    all_flags = 0
    for k in range(start, stop):
        slot = survey.columns[k] + 1
        if counts[slot] == 0 and time:  # a warm `fit` resets the counts, but not the states
            is_new = not is_not_null(states) or not states[slot * state_stride + UPDATE_COUNT]
            first_times[slot] = time if is_new else first_times[slot]
        if is_first_visit or counts[slot] == 0:
            counts[slot] += survey.counts[k]
            square_sums[slot] += survey.square_sums[k] + min(
                max_squares[slot], survey.max_squares[k]
            )
            max_squares[slot] = max(max_squares[slot], survey.max_squares[k])
        min_outlier = max(OUTLIER_RATIO / max(counts[slot] - 1, 1), 2.0) * square_sums[slot]
        if counts[slot] >= MIN_OUTLIER_COUNT and max_squares[slot] > min_outlier:
            flag = IS_OUTLIER
            mean_square = square_sums[slot] / (counts[slot] - 1)
        else:
            flag = 0
            mean_square = (square_sums[slot] + max_squares[slot]) / max(counts[slot], 1e-100)
        mean_squares[k] = max(mean_square, MIN_MEAN_SQUARE)
        scale = _compute_scale(mean_squares[k]) if is_preconditioned else 1.0
        old = scales[slot]
        if survey.counts[k] > 0 and (scale > RESCALE_RATIO * old or old > RESCALE_RATIO * scale):
            flag |= 0 if old else IS_FIRST_SCALE
            for field in range(state_stride if is_not_null(states) and (old or scale != 1) else 0):
                flag |= IS_RESCALED if states[slot * state_stride + field] else 0
            scales[slot] = old if flag & IS_RESCALED else scale
            flag |= 0 if scale == 1 else HAS_SCALE
        flags[k] = flag
        all_flags |= flag
    return KernelResult(0.0, 0.0, 0.0, all_flags)


class StatisticsUpdate(NamedTuple):
    """For the columns of a survey."""

    mean_squares: np.ndarray  # of the non-zeros, without an outlier
    flags: np.ndarray
    has_outliers: bool


def add_survey(
    state: TrainingState, table: FeatureTable, batch: Batch, is_first_visit: bool
) -> StatisticsUpdate:
    """`table` has a slot for each column. Repeated rows add only unknown features."""
    survey = batch.survey
    size = survey.columns.size
    statistics = _Statistics(
        *(table.statistics[row] for row in (SCALE, COUNT, SQUARE_SUM, MAX_SQUARE, FIRST_TIME))
    )
    mean_squares = np.empty(size)
    flags = np.empty(size, np.uint8)
    has_states = state.table.size > 1
    states = table.states.ravel() if has_states else ABSENT
    inputs = survey, statistics, states, table.states[0].size, state.time, is_first_visit
    arguments = *inputs, state.options.is_preconditioned, mean_squares, flags
    result = get_active_config().run_kernel(16 * size, _merge_survey, size, 4096, *arguments)
    all_flags = result.status
    if all_flags & (HAS_SCALE | IS_RESCALED):
        table.known_has_scales = True
    if all_flags & IS_RESCALED:
        rescaled = np.flatnonzero(flags & IS_RESCALED)
        _rescale(state, table, survey.columns[rescaled] + 1, mean_squares[rescaled] ** -0.5)
    if batch.unsurveyed_mean_square and state.options.is_preconditioned:
        scale = _compute_scale.py_func(batch.unsurveyed_mean_square)  # type: ignore[attr-defined]
        if scale != 1:
            table.known_has_scales = True
            is_unknown = table.statistics[SCALE] == 0
            is_unknown[0] = False
            if has_states:
                is_unknown &= ~table.states[..., RAW].any(axis=1)
            np.copyto(table.statistics[SCALE], scale, where=is_unknown)
    return StatisticsUpdate(mean_squares, flags, bool(all_flags & IS_OUTLIER))


def _rescale(state: TrainingState, table: FeatureTable, slots: np.ndarray, new: np.ndarray) -> None:
    """Coefficients are kept, unless values that have grown would make their logits implausible."""
    values = state.read(table, slots)
    old = table.statistics[SCALE, slots, None]
    max_theta = np.divide(abs(values), old, out=np.full_like(values, np.inf), where=old > 0)
    max_theta[:, : state.n_logits] = max_theta[:, : state.n_logits].clip(MAX_PLAUSIBLE_THETA)
    # An assigned coefficient rests on more rows than the scale does.
    max_theta[table.states[slots, 0, UPDATE_COUNT] > table.statistics[COUNT, slots]] = np.inf
    limit = max_theta * new[:, None]
    table.statistics[SCALE, slots] = new
    state.assign(table, slots[:, None], np.arange(state.width), values.clip(-limit, limit))


def downweight_outliers(batch: Batch, table: FeatureTable, update: StatisticsUpdate) -> np.ndarray:
    """Row weights that give a row with an outlier the influence of a typical row.

    One such gradient could undo all earlier steps, and freeze an adaptive step size.
    """
    X = batch.rows.X
    survey = batch.survey
    flagged = np.flatnonzero(update.flags & IS_OUTLIER)
    squares = table.statistics[MAX_SQUARE, survey.columns[flagged] + 1]
    is_in_batch = survey.max_squares[flagged] > squares * (1 - 1e-6)
    flagged = flagged[is_in_batch]
    if not flagged.size:
        return batch.rows.weight
    columns = survey.columns[flagged]
    limits = np.sqrt(squares[is_in_batch]) * (1 - 1e-6)
    if isinstance(X, np.ndarray):
        rows, found = np.nonzero(np.abs(X[:, columns]) >= limits)
    else:
        entries = np.flatnonzero(np.abs(X.data[: X.nnz]) >= limits.min())
        found = columns.searchsorted(X.indices[entries]).clip(max=columns.size - 1)
        is_outlier = (columns[found] == X.indices[entries]) & (
            abs(X.data[entries]) >= limits[found]
        )
        rows = X.indptr.searchsorted(entries[is_outlier], "right") - 1
        found = found[is_outlier]
    factors = np.ones(X.shape[0])
    np.minimum.at(factors, rows, update.mean_squares[flagged[found]] / limits[found] ** 2)
    return factors.clip(1e-200) * (batch.rows.weight if batch.rows.weight.size else 1)


def _choose_rank(frequency: np.ndarray) -> int:
    if frequency.size <= MAX_FULL_RANK:
        return frequency.size
    dense_count = int(np.count_nonzero(frequency >= DENSE_FREQUENCY))
    return max(dense_count, MIN_RANK) if dense_count <= MAX_DENSE_RANK else WIDE_RANK


def select_frequent_features(state: TrainingState, batch: Batch) -> None:
    """Update `state.frequent` for a new batch."""
    survey = batch.survey
    row_count = batch.row_count
    old = state.frequent
    if state.time + row_count < old.next_selection_time:
        return
    old.next_selection_time = state.time + min(state.time / 4, MAX_SELECTION_INTERVAL)
    is_candidate = survey.counts >= MIN_FREQUENCY / 2 * row_count
    candidates = batch.get_features(survey.columns[is_candidate])
    features = np.union1d(old.features, candidates)
    new_counts = np.zeros(features.size)
    new_counts[features.searchsorted(candidates)] = survey.counts[is_candidate]
    table = state.get_table()
    slots = table.find(features)
    old_counts, first_times = table.statistics[:, slots][[COUNT, FIRST_TIME]]
    old_rows = np.minimum(state.time - first_times, state.row_count) * (old_counts > 0)
    counts = old_counts + new_counts
    frequency = np.minimum(counts / (old_rows + row_count), 1)

    is_member = np.isin(features, old.features)
    is_selected = np.where(
        is_member,
        (frequency >= MIN_FREQUENCY / 2) | (counts == 0),
        (frequency >= MIN_FREQUENCY)
        & (counts >= MIN_FREQUENT_COUNT * (1 - frequency.clip(0, 0.5))),
    )
    # Ties keep the order of the features.
    order = np.argsort(-frequency, kind="stable")
    order = order[is_selected[order]]
    order = order[: max(MAX_SPARSE_FREQUENT, np.count_nonzero(frequency[order] >= DENSE_FREQUENCY))]
    if order.size == old.features.size and is_member[order].all():
        return

    # A new member inherits the part of the intercept's history in which it was present.
    frequency = frequency.clip(MIN_FREQUENCY / 2)
    update_counts = table.states[slots, 0, UPDATE_COUNT] * (slots > 0)
    evidence = np.maximum(old_counts, update_counts)  # assigned coefficients have no counts
    history = np.minimum(
        evidence / frequency / max(1.0, min(old.row_counts[0], state.row_count)), 1
    )
    # Later pivots are regressed on earlier ones, so the newest must come first to move freely.
    rank = _choose_rank(frequency[order])
    order[:rank] = order[np.argsort(history[order[:rank]] > 0.5, kind="stable")]
    frequency = frequency[order]
    history = history[order]
    old_order = old.features.argsort()
    kept = np.flatnonzero(is_member[order])
    source = 1 + old_order[old.features.searchsorted(features[order[kept]], sorter=old_order)]

    def rearrange(by_feature: np.ndarray, new_members: np.ndarray) -> np.ndarray:
        new_members[kept] = by_feature[source]
        return np.concatenate((by_feature[:1], new_members))

    coef = np.zeros((order.size, state.n_logits))
    present = np.flatnonzero(slots[order])
    coef[present] = state.read(table, slots[order[present]])[:, : state.n_logits]
    state.frequent = dataclasses.replace(
        old,
        features=features[order].astype(np.int32),
        frequency=np.append(1.0, frequency),
        row_counts=rearrange(old.row_counts, history * old.row_counts[0]),
        l1_subgradient=rearrange(old.l1_subgradient, state.total_penalty.l1 * np.sign(coef)),
        preconditioner=Preconditioner(rank),
    )
