"""Trains on one batch of rows, for any number of passes."""

import itertools
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from fastlogit import _threads
from fastlogit._linalg import blas
from fastlogit._matrices.dataset import Rows, compute_class_totals
from fastlogit._objectives import fill_values
from fastlogit._sgd import calibration, defaults, feature_statistics, history
from fastlogit._sgd.batch import Batch, Survey
from fastlogit._sgd.block_loss import BlockLoss, FrequentColumns
from fastlogit._sgd.feature_statistics import IS_FIRST_SCALE
from fastlogit._sgd.feature_table import COUNT, SCALE, FeatureTable
from fastlogit._sgd.frequent_features import NewtonStepper
from fastlogit._sgd.optimizers import FTRL, RAW
from fastlogit._sgd.passes import Penalty, read_all
from fastlogit._sgd.permutation import draw_permutation
from fastlogit._sgd.prediction import compute_logits
from fastlogit._sgd.row_loops import BatchRange
from fastlogit._sgd.row_models import ShuffledRows
from fastlogit._sgd.steps import BlockShape, BlockStepper, Clock, add_growth
from fastlogit._sgd.training_state import FACTOR_STREAM, ROW_STREAM, TrainingState

HYPERGRADIENT_GAIN = 2.0
MAX_LOG_PENALTY_STEP = 0.3
MIN_PRIOR_ROWS = 32
MIN_FLOAT32_SLOTS = 1 << 15
MIN_FLOAT32_SQUARE = 1e-20
MAX_FLOAT32_SQUARE = 1e4
MAX_FLOAT32_DENSE_SQUARE = 16.0  # a dense feature's mean may be far larger than its deviation
VANISHED_FACTOR = 0.02  # of the range of the initial draw


def _draw_factors(seed: int, features: np.ndarray, n_factors: int) -> np.ndarray:
    """Uniform on (-1/2, 1/2), by SplitMix64, so that a feature's draw depends on no other's."""
    key = np.random.SeedSequence([seed, FACTOR_STREAM]).generate_state(1, np.uint64)
    bits: Any = features.astype(np.uint64)[:, None] * n_factors + np.arange(
        n_factors, dtype=np.uint64
    )
    bits = bits * 0x9E3779B97F4A7C15 + key
    for shift, multiplier in (30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB):
        bits = (bits ^ bits >> shift) * multiplier
    return (bits >> 11) * 2.0**-53 - 0.5


def _reject_fill_values(rows: Rows, batch: Batch) -> None:
    survey = batch.survey
    if survey.max_squares.max(initial=0) > fill_values.MAX_DYNAMIC_RANGE**2:
        squares = np.zeros(rows.X.shape[1])
        squares[batch.get_features(survey.columns)] = survey.max_squares
        fill_values.check_fill_values(rows.X, rows.weight, squares)


class BatchTrainer:
    """Trains a table with a slot for each column of the batch, and leaves it in `state.pending`."""

    def __init__(
        self, state: TrainingState, rows: Rows, is_first_visit: bool, replaces_rows: bool
    ) -> None:
        """`state.row_count` includes these rows. At least one has weight."""
        self._state = state
        rows = self._normalize_weights(rows)
        batch = self._batch = Batch(rows, state.width, state.model == "fm", state.frequent.features)
        self.row_count = batch.row_count
        _reject_fill_values(rows, batch)
        batch_size = self._resolve_auto_settings(batch.survey, is_first_visit)
        history.restore_history(state, rows, replaces_rows)
        if state.options.is_preconditioned and is_first_visit:
            feature_statistics.select_frequent_features(state, batch)
        self._find_frequent_slots()
        # Whether every coefficient but the frequent ones is known to be 0.
        self._is_blank = (
            state.get_table().size == 1 and state.model != "fm" and state.options.is_preconditioned
        )
        revives_factors = is_first_visit and state.options.is_preconditioned and not replaces_rows
        self._prepare_table(is_first_visit, revives_factors)
        self._plan_blocks(batch_size)
        if not state.time:
            self._initialize_intercept(rows)

    def _normalize_weights(self, rows: Rows) -> Rows:
        state = self._state
        if not 0 < state.weighted_rows / state.total_weight < math.inf:
            raise ValueError(f"sample_weight sums to {state.total_weight}; rescale the weights")
        if state.total_weight == state.weighted_rows:
            return rows
        weight = rows.weight if rows.weight.size else np.ones(rows.y.size)
        return rows._replace(weight=weight * (state.weighted_rows / state.total_weight))

    def _resolve_auto_settings(self, survey: Survey, is_first_visit: bool) -> int:
        """Returns the batch size."""
        state = self._state
        options = state.options
        frequency = survey.counts / self.row_count
        row_length = max(1.0, float(frequency.sum()))
        batch_size = options.batch_size or defaults.compute_batch_size(
            options.optimizer, state.row_count, frequency, state.n_logits
        )
        batch_size = min(batch_size, self.row_count)
        overlap = defaults.compute_overlap(frequency, self.row_count)
        if is_first_visit:
            fraction = self.row_count / (state.processed_rows + self.row_count)
            state.mean_row_length += fraction * (row_length - state.mean_row_length)
        is_stale = not 0.5 * state.row_length < state.mean_row_length < 2 * state.row_length
        # A stream may start with a few atypical rows.
        is_early = is_first_visit and 0 < state.time < MIN_PRIOR_ROWS
        if options.alpha is None and (is_early or not state.summed_alpha):
            mean_squares = (survey.square_sums + survey.max_squares) / survey.counts.clip(1e-100)
            state.summed_alpha = defaults.compute_initial_penalty(frequency, mean_squares)
        # FTRL's coefficients depend on its rate, so assigned ones must be moved to the new rate.
        assigned = state.get_coefficients() if is_stale else None
        if is_stale:
            state.row_length = state.mean_row_length
        overlap *= state.row_length / row_length  # or short rows would count for more
        if is_stale or is_early:
            state.overlap = overlap
        state.auto_learning_rate = defaults.compute_learning_rate(
            options.optimizer, options.momentum, state.row_length, overlap, batch_size
        )
        if assigned is not None and assigned.values.any():
            state.table = state.table.copy()
            state.set_coefficients(assigned)
        return batch_size

    def _find_frequent_slots(self) -> None:
        options = self._state.options
        columns = self._batch.find_columns(self._state.frequent.features)
        self._frequent_slots = np.append(0, columns + 1)
        if not options.is_preconditioned and options.fit_intercept:  # the optimizer then updates it
            self._frequent_slots = self._frequent_slots[:0]
        numbers = np.zeros(self._batch.matrix.n_columns + 1, np.int32)
        numbers[columns + 1] = np.arange(1, columns.size + 1)
        self._frequent_columns = FrequentColumns(columns, numbers)

    def _select_table(self) -> FeatureTable:
        state = self._state
        if self._batch.features is None:
            return state.get_table().expand(state.n_features, copy=state.is_table_shared)
        return state.get_table().select(self._batch.features)

    def _prepare_table(self, is_first_visit: bool, revives_factors: bool) -> None:
        state = self._state
        batch = self._batch
        table = self._table = self._select_table()
        self._frequent_coef = self._read_frequent_coef()
        history.discount_features(state, table)
        update = feature_statistics.add_survey(state, table, batch, is_first_visit)
        if state.model == "fm":
            is_new = update.flags & IS_FIRST_SCALE > 0
            is_revived = batch.survey.counts > 0 if revives_factors else is_new
            self._initialize_factors(batch.survey.columns[is_new | is_revived] + 1)
        weight = batch.rows.weight
        if state.options.is_preconditioned and update.has_outliers:
            weight = feature_statistics.downweight_outliers(batch, table, update)
        order = np.flatnonzero(weight) if self.row_count < weight.size else np.empty(0, np.int64)
        rows = batch.rows
        self._rows = ShuffledRows(batch.matrix, rows.y, weight, rows.offset, order, self.row_count)
        surveyed = batch.survey.columns.searchsorted(self._frequent_columns.columns)
        self._frequent_mean_squares = update.mean_squares[surveyed]

    def _plan_blocks(self, batch_size: int) -> None:
        """Batches are as near to equal as possible. Small ones are grouped into blocks."""
        state = self._state
        n_batches = -(-self.row_count // batch_size)
        is_large = defaults.is_large_batch(batch_size, state.row_length, state.n_logits)
        per_block = 1
        if not is_large:
            per_block = defaults.compute_batches_per_block(
                batch_size, state.row_count, state.row_length, state.n_logits
            )
        self._batch_bounds = _threads.partition_evenly(n_batches, -(-n_batches // per_block))
        self._bounds = self._batch_bounds * self.row_count // n_batches
        self._run_length = defaults.compute_run_length(batch_size)
        shape = BlockShape(
            slot_count=self._table.size,
            width=state.width,
            n_logits=state.n_logits,
            batch_size=batch_size,
            block_rows=int(np.diff(self._bounds).max()),
            has_large_batches=is_large
            or (
                per_block == 1
                and defaults.is_large_batch(batch_size, state.row_length, state.width)
            ),
            allows_float32=self._allows_float32(),
        )
        self._stepper = BlockStepper(state.model, self._rows, shape, self._frequent_slots)

    def _allows_float32(self) -> bool:
        """For coefficients and gradients that outgrow the cache, if no large terms can cancel."""
        state = self._state
        survey = self._batch.survey
        if state.model != "linear" or not state.options.is_preconditioned:
            return False
        if self._table.size < MIN_FLOAT32_SLOTS or not self._batch.matrix.indptr.size:
            return False
        squares = survey.max_squares[survey.counts > 0]
        dense_squares = survey.max_squares[
            survey.counts > defaults.DENSE_FREQUENCY * self.row_count
        ]
        return bool(
            squares.min(initial=1) >= MIN_FLOAT32_SQUARE
            and squares.max(initial=0) <= MAX_FLOAT32_SQUARE
            and dense_squares.max(initial=0) <= MAX_FLOAT32_DENSE_SQUARE
        )

    def _read_frequent_coef(self) -> np.ndarray:
        state = self._state
        return state.read(self._table, self._frequent_slots)[:, : state.n_logits]

    def _initialize_factors(self, slots: np.ndarray) -> None:
        """Factors at 0 would stay there, also those that a strong penalty has taken to it."""
        state = self._state
        states = self._table.states
        config = state.get_optimizer_config()
        size = defaults.compute_initial_factor_range(state.row_length, state.width - 1)
        if config.kind == FTRL:
            size *= config.damping / config.learning_rate
        slots = slots[np.abs(states[slots, 1:, RAW]).max(axis=1) <= VANISHED_FACTOR * size]
        features = self._table.features[slots]
        states[slots, 1:, RAW] = size * _draw_factors(state.seed, features, state.width - 1)

    def _initialize_intercept(self, rows: Rows) -> None:
        """From 0, a rare class would push every coefficient down before the intercept arrived."""
        state = self._state
        options = state.options
        if not (options.is_preconditioned and options.fit_intercept) or self._frequent_coef.any():
            return
        log_totals = np.log(compute_class_totals(rows.y, rows.weight, max(2, state.n_logits)) + 0.5)
        if state.n_logits > 1:
            self._frequent_coef[0] = log_totals - log_totals.mean()
            return
        weight = rows.weight if rows.weight.size else None
        mean_offset = np.average(rows.offset, weights=weight) if rows.offset.size else 0.0
        self._frequent_coef[0] = log_totals[1] - log_totals[0] - mean_offset

    def commit(self) -> None:
        self._write_frequent_coef()
        self._state.pending = self._table

    def reload(self) -> None:
        """Follow changes that were made to `state.table` since the last pass."""
        if self._state.get_table() is not self._table:
            self._table = self._select_table()
        self._frequent_coef = self._read_frequent_coef()

    def _start_pass(self) -> Penalty:
        """Returns how much each row adds to the total penalty."""
        state = self._state
        options = state.options
        growth = state.last_penalty = state.get_penalty()
        total = state.total_penalty
        if options.factor_alpha is None:
            factor_rows = max(0.0, state.processed_rows - state.assumed_rows)
            total = total._replace(factor_l2=growth.factor_l2 * factor_rows)
        if options.alpha is None:  # the prior counts once for each time that the rows do
            before = max(state.row_count, state.processed_rows)
            after = max(state.row_count, state.processed_rows + self.row_count)
            total = total._replace(l1=growth.l1 * before, l2=growth.l2 * before)
            repeated = (after - before) / self.row_count
            growth = growth._replace(l1=growth.l1 * repeated, l2=growth.l2 * repeated)
        else:
            state.summed_alpha = options.alpha * state.row_count
        state.total_penalty = total
        return growth

    def _shuffle_rows(self) -> ShuffledRows:
        state = self._state
        if state.options.shuffle:
            random = state.get_random(ROW_STREAM, state.pass_count)
            order = draw_permutation(random, self.row_count, self._run_length)
        else:
            order = np.arange(self.row_count)
        weighted_rows = self._rows.order
        return self._rows._replace(order=weighted_rows[order] if weighted_rows.size else order)

    def train_pass(
        self, is_new_data: bool, adapts_alpha: bool, report_rows: Callable[[int], object]
    ) -> float:
        """Returns the mean loss of the rows just before their steps, NaN after an overflow."""
        state = self._state
        options = state.options
        growth = self._start_pass()
        if is_new_data:
            state.frequent.preconditioner.request_sample(state.time, self.row_count)
        # FTRL's coefficients all change with the total penalty. The published rule computes them
        # for each batch. It is far cheaper to hold the penalty at its mean over the pass.
        is_ftrl = options.optimizer == "ftrl"
        fixed_total = None
        if is_ftrl and options.is_preconditioned:
            fixed_total = add_growth(state.total_penalty, growth, self.row_count / 2)
        rows = self._shuffle_rows()
        parameters = state.get_parameters(self._table)._replace(
            scales=self._table.statistics[SCALE, : self._table.size * self._table.has_scales()],
            frequent_numbers=self._frequent_columns.numbers,
        )
        total = fixed_total or state.total_penalty
        if self._is_blank:
            coef = np.zeros((self._table.size, state.width), self._stepper.dtype)
        else:
            coef = read_all(parameters, self._table.size, total, False, self._stepper.dtype)
        self._is_blank = False
        self._stepper.start_pass(parameters, rows, coef)
        self._newton = NewtonStepper(
            state.frequent,
            self._frequent_mean_squares,
            state.row_length,
            options.fit_intercept,
            max(1.0, (state.processed_rows + self.row_count) / state.row_count),
        )
        adapts_alpha = adapts_alpha and is_ftrl
        refreshes_coef = is_ftrl and not fixed_total and (adapts_alpha or any(growth))
        table_growth = Penalty(0.0, 0.0, 0.0) if fixed_total else growth
        loss = 0.0
        with blas.limit_to_one_thread(), np.errstate(all="ignore"):  # an overflow shows in the loss
            ranges = itertools.pairwise(self._bounds.tolist())
            for (start, stop), n_batches in zip(
                ranges, np.diff(self._batch_bounds).tolist(), strict=True
            ):
                total = fixed_total or state.total_penalty
                if adapts_alpha:
                    total = state.total_penalty._replace(factor_l2=total.factor_l2)
                clock = Clock(state.time, total, state.get_penalty(), adapts_alpha)
                batches = BatchRange(
                    start, stop, n_batches, state.step_count, table_growth, refreshes_coef
                )
                loss += self._train_block(rows, batches, clock, growth)
                report_rows(stop - start)
                if not math.isfinite(loss):
                    return math.nan
            self.commit()
            if self._needs_calibration():
                self._calibrate(rows)
        state.pass_count += 1
        return loss / self.row_count if np.isfinite(self._frequent_coef).all() else math.nan

    def _needs_calibration(self) -> bool:
        state = self._state
        options = state.options
        if not (options.is_preconditioned and options.fit_intercept and options.shuffle):
            return False
        min_rows = max(calibration.MIN_BATCH_FRACTION * state.row_count, defaults.MIN_BLOCK_ROWS)
        is_noisy = state.row_count * state.frequent.mean_curvature.min() < calibration.MAX_CURVATURE
        has_few_steps = self._bounds.size <= defaults.MIN_BLOCKS_PER_EPOCH
        return self.row_count >= min_rows and (is_noisy or has_few_steps)

    def _calibrate(self, shuffled: ShuffledRows) -> None:
        state = self._state
        rows = self._batch.rows._replace(weight=shuffled.weight)
        totals = compute_class_totals(rows.y, rows.weight, max(2, state.n_logits))
        if self.row_count > (max_rows := defaults.MAX_LOGITS // state.n_logits):
            rows = rows.select(np.sort(shuffled.order[:max_rows]))
        logits = compute_logits(state.model, rows.X, state.read(self._table), rows.offset)
        self._frequent_coef[0] += calibration.compute_intercept_shift(
            logits.reshape(rows.y.size, -1),
            rows.weight if rows.weight.size else np.ones(rows.y.size),
            totals,
            max(0.0, state.row_count - self.row_count) * state.frequent.mean_curvature,
        )
        self.commit()

    def _train_block(
        self, rows: ShuffledRows, batches: BatchRange, clock: Clock, growth: Penalty
    ) -> float:
        state = self._state
        row_count = batches.stop - batches.start
        evaluation, gradient, descent, variance = self._stepper.train(
            batches, clock, self._frequent_coef
        )
        state.step_count += batches.n_batches
        state.time += row_count
        state.processed_rows += row_count
        state.total_penalty = add_growth(state.total_penalty, growth, row_count)
        if state.options.is_preconditioned and math.isfinite(evaluation.loss):
            self._frequent_coef, frequent_descent, frequent_variance = self._newton.take_step(
                BlockLoss(rows, batches.start, batches.stop, self._frequent_columns),
                evaluation,
                gradient,
                self._frequent_coef,
                state.total_penalty,
                state.time,
                clock.has_hypergradient,
            )
            descent += frequent_descent
            variance += frequent_variance
        if clock.has_hypergradient:
            self._adapt_alpha(descent, variance, row_count)
        return evaluation.loss

    def _adapt_alpha(self, descent: float, variance: float, row_count: int) -> None:
        """An online Newton step on log(alpha), for the loss of rows not yet trained on."""
        state = self._state
        retained = (1 - row_count / state.processed_rows) ** (HYPERGRADIENT_GAIN - 1)
        state.hypergradient_variance = retained * state.hypergradient_variance + variance
        step = descent / (state.hypergradient_variance + 1)
        factor = math.exp(min(max(step, -MAX_LOG_PENALTY_STEP), MAX_LOG_PENALTY_STEP))
        state.summed_alpha *= factor
        l1, l2, factor_l2 = state.total_penalty
        state.total_penalty = Penalty(l1 * factor, l2 * factor, factor_l2)

    def _write_frequent_coef(self) -> None:
        state = self._state
        if state.options.is_preconditioned:
            slots = self._frequent_slots
            history.seed_accumulators(
                state, self._table, slots, self._table.statistics[COUNT, slots]
            )
            outputs = np.arange(state.n_logits)
            state.assign(self._table, slots[:, None], outputs, self._frequent_coef)
