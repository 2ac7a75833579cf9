"""Changes to the weight of what a model has learned, beside the rows that it sees next."""

import numpy as np
import scipy.sparse as sp
from scipy.special import expit, softmax

from fastlogit._matrices import inputs
from fastlogit._matrices.compaction import compact_features
from fastlogit._matrices.dataset import Rows
from fastlogit._sgd import defaults, optimizers
from fastlogit._sgd.feature_table import (
    COUNT,
    DISCOUNT_TIME,
    MAX_SQUARE,
    SCALE,
    SQUARE_SUM,
    FeatureTable,
)
from fastlogit._sgd.frequent_features import NEWTON_GAIN, FrequentFeatures
from fastlogit._sgd.optimizers import RAW, SECOND_MOMENT, UPDATE_COUNT
from fastlogit._sgd.options import Options
from fastlogit._sgd.passes import Penalty
from fastlogit._sgd.prediction import Predictor, read_features
from fastlogit._sgd.training_state import Coefficients, TrainingState

MAX_HISTORY_RATIO = 100.0  # the rows that assigned coefficients count for, over the rows tested
MIN_TESTED_ROWS = 500
PRIOR_ROWS = 4
MIN_COMPARED_ROWS = 20
MIN_INFORMATIVE_LOGIT = 0.15  # the root mean square of what assigned coefficients add to the logits
EDIT_ROWS_PER_PARAMETER = 30.0  # for an edit that costs a loss of 1
CHANCE_GRADIENT_RATIO = 3.0  # correlated features can reach it on good coefficients
MAX_TESTED_ENTRIES = 1 << 22


def _scale_totals(state: TrainingState, factor: float) -> None:
    state.processed_rows *= factor
    state.step_count *= factor
    state.total_penalty = Penalty(*(total * factor for total in state.total_penalty))
    frequent = state.frequent
    frequent.row_counts = frequent.row_counts * factor
    frequent.l1_subgradient = frequent.l1_subgradient * factor
    frequent.l2_total *= factor


def discount_state(state: TrainingState, row_count: float) -> None:
    """Apply `half_life` for that many new rows. Features follow when they are next trained on."""
    if state.options.half_life is None:
        return
    # Steps forget NEWTON_GAIN times as fast as their history shrinks.
    half_lives = min(row_count / state.options.half_life / NEWTON_GAIN, 50)
    factor = 0.5**half_lives
    state.discount_time += half_lives
    _scale_totals(state, factor)
    state.row_count *= factor
    state.assumed_rows *= factor
    state.weighted_rows *= factor
    state.total_weight *= factor
    state.hypergradient_variance *= factor


def discount_features(state: TrainingState, table: FeatureTable) -> None:
    if state.discount_time:
        factor = 0.5 ** (state.discount_time - table.statistics[DISCOUNT_TIME]).clip(0, 50)
        optimizers.discount_history(state.get_optimizer_config(), table.states, factor[:, None])
        table.statistics[[COUNT, SQUARE_SUM, MAX_SQUARE]] *= factor
        table.statistics[DISCOUNT_TIME] = state.discount_time


def limit_history(state: TrainingState, penalty: Penalty) -> None:
    """Count all earlier epochs as one, trained under `penalty`. The coefficients are kept."""
    coefficients = state.get_coefficients()
    state.table = state.table.copy()
    factor = min(1.0, state.row_count / state.processed_rows)
    _scale_totals(state, factor)
    state.total_penalty = Penalty(*(state.processed_rows * alpha for alpha in penalty))
    frequent = state.frequent
    frequent.l2_total = state.total_penalty.l2
    frequent.l1_subgradient = frequent.l1_subgradient.clip(
        -state.total_penalty.l1, state.total_penalty.l1
    )
    state.table.states[..., UPDATE_COUNT] *= factor
    second = factor * state.table.states[..., SECOND_MOMENT]
    optimizers.set_second_moments(state.get_optimizer_config(), state.table.states, second)
    state.set_coefficients(coefficients)


def continue_stream(state: TrainingState, new_fraction: float) -> None:
    """Before a batch that adds to the rows of earlier calls."""
    options = state.options
    has_new_rows = new_fraction > 0.5
    # More rows may show interactions that a search on fewer could not.
    restarts_factors = has_new_rows and state.factor_alpha_multiplier > 1
    if restarts_factors:
        state.factor_alpha_multiplier = 1.0
    if not options.is_preconditioned and options.alpha is not None:
        return  # a numeric rate follows the published rule exactly
    penalty = state.get_penalty()
    has_new_alpha = options.alpha is not None and penalty[:2] != state.last_penalty[:2]
    # Earlier epochs would make new rows count for less.
    has_epochs = state.processed_rows > 1.5 * state.row_count
    if has_new_alpha or restarts_factors or (has_new_rows and has_epochs):
        limit_history(state, penalty)
    if restarts_factors and options.is_preconditioned and options.factor_alpha is None:
        state.table.states[:, 1:, RAW] = 0  # they hold noise alone, and are drawn again


def apply_edits(state: TrainingState, edits: Coefficients) -> None:
    """The more an edit changes the logits, the less the frequent features' history supports it."""
    frequent = state.frequent
    before = read_features(state, frequent.features)[:, : state.n_logits]
    state.set_coefficients(edits)
    if (moments := frequent.preconditioner.moments) is None:
        return
    change = read_features(state, frequent.features)[:, : state.n_logits] - before
    mean_squares = (change[0] + moments.mean @ change[1:]) ** 2 + moments.variances @ change[
        1:
    ] ** 2
    excess_loss = float(frequent.mean_curvature @ mean_squares) / 2
    supported_rows = EDIT_ROWS_PER_PARAMETER * change.size / max(min(excess_loss, 1.0), 1e-30)
    frequent.row_counts = frequent.row_counts * min(1.0, supported_rows / frequent.row_counts[0])


def change_options(state: TrainingState, options: Options) -> None:
    """If the optimizer cannot continue under `options`, restart it from the coefficients."""
    old = state.options
    if options.get_state_signature() == old.get_state_signature():
        state.options = options
        return
    coefficients = state.get_coefficients()
    statistics = state.table.statistics[:, : state.table.size]
    update_counts = state.table.states[: state.table.size, 0, UPDATE_COUNT] * (
        statistics[COUNT] == 0
    )
    state.options = options
    state_size = optimizers.get_state_size(options)
    state.table = FeatureTable(coefficients.features, state.width, state_size)
    state.table.statistics[...] = statistics
    # A survey of a sample misses rare features, but their updates show them.
    state.table.statistics[COUNT] += update_counts
    state.table.statistics[SQUARE_SUM] += (
        update_counts / np.where(statistics[SCALE], statistics[SCALE], 1) ** 2
    )
    if options.is_preconditioned != old.is_preconditioned:
        state.table.statistics[SCALE] = 0
    state.frequent = FrequentFeatures.create(state.n_logits)
    state.step_count = 0.0
    state.auto_learning_rate = defaults.compute_learning_rate(
        options.optimizer, options.momentum, state.row_length, state.overlap, 1
    )
    if not options.fit_intercept:
        coefficients.values[0] = 0
    state.set_coefficients(coefficients)


def seed_accumulators(
    state: TrainingState, table: FeatureTable, slots: np.ndarray, counts: np.ndarray
) -> None:
    """Give linear parameters the step sizes of that many non-zeros. `assign` must follow."""
    counts = counts[:, None]
    mean_curvature = state.frequent.mean_curvature
    states = table.states[slots]
    linear = states[:, : state.n_logits]
    np.maximum(linear[..., UPDATE_COUNT], counts, out=linear[..., UPDATE_COUNT])
    second = np.maximum(linear[..., SECOND_MOMENT], counts * mean_curvature)
    optimizers.set_second_moments(state.get_optimizer_config(), linear, second)
    table.states[slots] = states


def _estimate_history_ratio(X: sp.csr_array, residuals: np.ndarray) -> float:
    """A score test: how many times these rows the coefficients were probably fitted on.

    Coefficients from n times the rows inflate each squared gradient by a factor of 1 + 1 / n.
    """
    row_count = len(residuals)
    residuals = residuals - residuals.mean(axis=0)
    squares = X.power(2).sum(axis=0)
    variances = (squares - X.sum(axis=0) ** 2 / row_count) / row_count
    tested = np.flatnonzero(variances > 1e-12 * squares / row_count)
    noise = np.einsum("ik,ik", residuals, residuals)
    if not (tested.size and noise):
        return MAX_HISTORY_RATIO
    ratios = np.square((X.T @ residuals)[tested]).sum(axis=1) / variances[tested] / noise
    excess = (
        ratios.mean() - CHANCE_GRADIENT_RATIO - 2 * max(ratios.std(), 2**0.5) / tested.size**0.5
    )
    return 1 / max(excess, 1 / MAX_HISTORY_RATIO)


def _is_informative(effects: np.ndarray, residuals: np.ndarray, labels: np.ndarray) -> bool:
    """Not if the coefficients' `effects` on the logits are tiny, or do worse than a constant."""
    if np.mean(effects**2) < MIN_INFORMATIVE_LOGIT**2:
        return False
    excess = (residuals**2 - (labels - labels.mean(axis=0)) ** 2).sum(axis=1)
    return len(excess) < MIN_COMPARED_ROWS or excess.mean() < 2 * excess.std() / len(excess) ** 0.5


def restore_history(state: TrainingState, rows: Rows, replaces_rows: bool) -> None:
    """For coefficients that this optimizer did not learn, so that its first steps keep them."""
    if not state.options.is_preconditioned or state.frequent.row_counts[0]:
        return
    coefficients = state.get_coefficients()
    if not coefficients.values[1:].any():
        return
    row_count = rows.y.size
    X = rows.X if isinstance(rows.X, np.ndarray) else inputs.as_kernel_csr(rows.X)
    work = max(X.size, row_count * state.n_logits)
    sample = rows._replace(X=X).select(np.arange(0, row_count, 1 + work // MAX_TESTED_ENTRIES))
    logits = Predictor(state).compute_logits(sample.X, sample.offset).reshape(sample.y.size, -1)
    is_binary = state.n_logits == 1
    probabilities = expit(logits) if is_binary else softmax(logits, axis=1)
    labels = (
        sample.y[:, None] if is_binary else 1.0 * (sample.y[:, None] == np.arange(state.n_logits))
    )
    residuals = probabilities - labels
    # A few rows say little, and too low a curvature would make the first steps too large.
    curvature_sums = (probabilities * (1 - probabilities)).sum(axis=0) + PRIOR_ROWS / 4
    mean_curvature = curvature_sums / (len(residuals) + PRIOR_ROWS)
    table = state.table = state.table.copy()
    counts = table.statistics[COUNT, : table.size]
    if not (state.processed_rows or replaces_rows):
        X, features = compact_features(sp.csr_array(sample.X, dtype=np.float64))
        history_rows = _estimate_history_ratio(X, residuals) * max(len(residuals), MIN_TESTED_ROWS)
        if not _is_informative(
            logits - coefficients.values[0, : state.n_logits], residuals, labels
        ):
            return
        counts = np.ones(table.size)
        counts[table.find(features)] += np.bincount(X.indices, minlength=features.size)
        counts *= history_rows / (len(residuals) + 1)
        state.row_count += history_rows
        state.time = state.processed_rows = state.assumed_rows = history_rows
        state.total_penalty = Penalty(
            *(history_rows * alpha for alpha in state.get_penalty())
        )._replace(factor_l2=0.0)
    state.step_count = state.processed_rows / defaults.MAX_SGD_BATCH_SIZE
    state.frequent.row_counts = np.full(state.frequent.row_counts.size, state.processed_rows)
    state.frequent.mean_curvature = state.frequent.mean_square_residual = mean_curvature
    state.frequent.l2_total = state.total_penalty.l2
    seed_accumulators(state, table, np.arange(table.size), counts)
    state.set_coefficients(coefficients)
