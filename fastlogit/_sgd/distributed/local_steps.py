"""A worker's pass over its shards, with control variates that keep it from drifting.

Each row's gradient at the epoch's first coefficients is replaced by its share of the objective's
gradient there. So a shard of one class, or of one day, moves towards the minimum over all rows.
"""

import dataclasses
from typing import NamedTuple

import numpy as np
from scipy.special import expit

from fastlogit._backends.contract import ABSENT
from fastlogit._jit.decorators import serial_kernel
from fastlogit._jit.intrinsics import Pointer, is_not_null, prefetch
from fastlogit._matrices.dataset import Rows
from fastlogit._sgd import optimizers
from fastlogit._sgd.batch_trainer import BatchTrainer
from fastlogit._sgd.defaults import ADAPTIVE_OPTIMIZERS
from fastlogit._sgd.distributed import derivatives
from fastlogit._sgd.distributed.shard import Shard
from fastlogit._sgd.feature_table import SCALE
from fastlogit._sgd.optimizers import (
    ADAM,
    ADAM_BETA2,
    ADAM_COUNT,
    FTRL,
    PROXIMAL_CURVATURE,
    SECOND_MOMENT,
    SGD,
)
from fastlogit._sgd.passes import Penalty
from fastlogit._sgd.row_loops import BatchRange
from fastlogit._sgd.row_models import ShuffledRows, get_entries, get_value, read_row
from fastlogit._sgd.steps import Clock
from fastlogit._sgd.training_state import Coefficients, TrainingState

PREFETCH_DISTANCE = 2  # in rows


class LocalProblem(NamedTuple):
    """What every task gets at the start of an epoch."""

    state: TrainingState  # with an empty table, and the row counts of one task
    coefficients: Coefficients
    gradient_shares: np.ndarray  # the objective's gradient, over each feature's non-zero count
    unit_curvature: np.ndarray  # of a non-zero of 1, for each of a feature's parameters


class ControlVariates(NamedTuple):
    gradient_shares: np.ndarray  # for each slot
    residuals: np.ndarray  # of each row at the first coefficients, with no weight; may be ABSENT


@serial_kernel
def _add_control_variates(
    rows: ShuffledRows,
    start: int,
    stop: int,
    width: int,
    variates: ControlVariates,
    gradient: Pointer,
) -> None:
    """For each non-zero of the rows, add its slot's share and subtract its own first gradient."""
    shares, residuals = variates
    for position in range(start, stop):
        (count, values, indices), target = read_row(rows, position)
        if width == 1:
            gradient[0] += shares[0]
            upcoming = get_entries(rows.X, rows.order[min(position + PREFETCH_DISTANCE, stop - 1)])
            for k in range(upcoming.size if is_not_null(indices) else 0):
                prefetch(shares, upcoming.indices[k] + 1)
                prefetch(gradient, upcoming.indices[k] + 1)
            for k in range(count):
                slot = 1 + (indices[k] if is_not_null(indices) else k)
                gradient[slot] += shares[slot] if get_value(values, k) != 0 else 0.0
            continue
        first_residual = rows.order[position] * width
        for k in range(-1, count):  # from the intercept on
            slot = 1 + (indices[k] if is_not_null(indices) and k >= 0 else k)
            value = get_value(values, k) if k >= 0 else 1.0
            for output in range(width if value != 0 else 0):
                term = shares[slot * width + output]
                if is_not_null(residuals):
                    term -= target.weight * value * residuals[first_residual + output]
                gradient[slot * width + output] += term


class _CorrectedTrainer(BatchTrainer):
    """Arrays have a row for the intercept, then one for each column of the rows."""

    def __init__(self, state: TrainingState, rows: Rows) -> None:
        super().__init__(state, rows, is_first_visit=False, replaces_rows=True)
        columns = self._batch.get_features(np.arange(self._table.size - 1))
        self._positions = np.append(0, columns + 1)  # of each slot, in those arrays

    def _plan_blocks(self, batch_size: int) -> None:
        super()._plan_blocks(batch_size)
        self._batch_size = batch_size
        if self._state.model == "softmax":
            # Its control variates cancel large gradients, so each batch must be a block.
            options = self._state.options
            if options.batch_size is None and options.optimizer in ADAPTIVE_OPTIMIZERS:
                super()._plan_blocks(int(np.diff(self._bounds).max()))
            n_batches = int(self._batch_bounds[-1])
            self._batch_bounds = np.arange(n_batches + 1)
            self._bounds = self._batch_bounds * self.row_count // n_batches
            self._stepper._uses_blas = False  # that product would overwrite them

    def _needs_calibration(self) -> bool:
        return False

    def _write_frequent_coef(self) -> None:
        pass  # `train_from` reads them directly

    def _train_block(
        self, rows: ShuffledRows, batches: BatchRange, clock: Clock, growth: Penalty
    ) -> float:
        gradient = self._stepper._space.gradients
        width = self._state.width
        _add_control_variates(rows, batches.start, batches.stop, width, self._variates, gradient)
        return super()._train_block(rows, batches, clock, growth)

    def train_from(
        self, values: np.ndarray, history: np.ndarray, variates: ControlVariates
    ) -> np.ndarray:
        """Update `values` by one pass, with the step sizes that follow a curvature of `history`.

        Returns the proximal curvature of each parameter: the reciprocal of its step size.
        """
        state = self._state
        table = self._table
        positions = self._positions
        config = state.get_optimizer_config()
        scales = np.where(table.statistics[SCALE] == 0, 1, table.statistics[SCALE])[:, None]
        is_linear = np.arange(state.width) < state.n_logits
        square_scales = np.square(scales * np.where(is_linear, 1, state.factor_scale))
        second_moments = history.take(positions, axis=0) * square_scales
        optimizers.set_second_moments(config, table.states, second_moments)
        if config.kind == ADAM:  # from moments of 0, it would magnify the small corrected gradients
            batch_moments = second_moments * (self._batch_size / state.processed_rows)
            batch_moments = batch_moments.clip(state.frequent.mean_curvature.mean())
            table.states[..., SECOND_MOMENT] = batch_moments / self._batch_size**2
            table.states[..., ADAM_COUNT] = 1 / (1 - ADAM_BETA2)
        start = values.take(positions, axis=0)
        state.assign(table, np.arange(table.size)[:, None], np.arange(state.width), start)
        self._is_blank = False
        self._frequent_coef = start[self._frequent_slots, : state.n_logits]
        shares = variates.gradient_shares.take(positions, axis=0).astype(self._stepper.dtype)
        self._variates = variates._replace(gradient_shares=shares)
        loss = self.train_pass(is_new_data=False, adapts_alpha=False, report_rows=int)
        end = state.read(table)
        if state.options.is_preconditioned:
            end[self._frequent_slots, : state.n_logits] = self._frequent_coef
        values[positions] = end if np.isfinite(loss) else np.nan

        if config.kind == FTRL:
            curvature = (
                table.states[..., PROXIMAL_CURVATURE] + config.damping / config.learning_rate
            )
        else:
            root = 1.0 if config.kind == SGD else np.sqrt(table.states[..., SECOND_MOMENT])
            batch_size = self._batch_size if config.kind in (SGD, ADAM) else 1
            curvature = batch_size * (root + config.damping) / config.learning_rate
        curvature = curvature / square_scales
        if config.kind == FTRL or config.is_implicit:
            curvature[1:, : state.n_logits] += state.total_penalty.l2
            curvature[1:, state.n_logits :] += state.total_penalty.factor_l2 / scales[1:] ** 2
        proximal = np.zeros_like(values)
        proximal[positions] = curvature
        return proximal


def _append_empty_columns(rows: Rows, count: int) -> Rows:
    if not count:
        return rows
    X = rows.X
    shape = X.shape[0], X.shape[1] + count
    if isinstance(X, np.ndarray):
        return rows._replace(X=np.pad(X, ((0, 0), (0, count))))
    return rows._replace(X=type(X)((X.data, X.indices, X.indptr), shape=shape))


class LocalSteps:
    """Trains on a task's shards in turn. The result is the change, times its weight in the merge.

    The weight of a frequent feature is the task's row count, since those features move together.
    That of any other is its curvature in the task's rows plus its proximal curvature.
    """

    def __init__(self, problem: LocalProblem) -> None:
        self._problem = problem
        self._values = problem.coefficients.values.copy()
        self._curvature = np.zeros(self._values.shape)
        self._proximal = np.zeros(self._values.shape)
        self._row_count = 0
        features = problem.coefficients.features
        self._frequent_slots = features.searchsorted(problem.state.frequent.features) + 1

    def _cancel_first_gradients(self, rows: Rows, slots: np.ndarray) -> tuple[Rows, np.ndarray]:
        """Return the rows to train on, and the residuals that remain to be subtracted."""
        problem = self._problem
        first_values = problem.coefficients.values.take(slots, axis=0)
        logits = derivatives.compute_logit_columns(problem.state.model, rows, first_values)
        if logits.shape[1] == 1:  # with these soft labels, each row's own gradient is 0
            return rows._replace(y=expit(logits[:, 0])), ABSENT
        return rows, derivatives.evaluate_logits(rows._replace(weight=ABSENT), logits).residuals

    def add(self, shard: Shard) -> None:
        problem = self._problem
        slots = shard.find_training_slots(problem.coefficients.features)
        rows, residuals = self._cancel_first_gradients(shard.rows, slots)
        squares = np.append(shard.row_count, shard.survey.square_sums + shard.survey.max_squares)

        # Each frequent feature needs a column, even if this shard lacks it.
        positions = np.zeros(len(self._values), np.int32)
        positions[slots] = np.arange(slots.size)
        absent = self._frequent_slots[positions[self._frequent_slots] == 0]
        positions[absent] = slots.size + np.arange(absent.size)
        slots = np.append(slots, absent)
        rows = _append_empty_columns(rows, absent.size)
        variates = ControlVariates(problem.gradient_shares.take(slots, axis=0), residuals)
        curvature = np.pad(squares, (0, absent.size))[:, None] * problem.unit_curvature

        state = problem.state.snapshot(copy_table=True)
        state.seed += shard.index
        state.n_features = rows.X.shape[1]
        frequent_columns = positions[self._frequent_slots] - 1
        state.frequent = dataclasses.replace(state.frequent, features=frequent_columns)
        values = self._values.take(slots, axis=0)
        history = curvature * (state.processed_rows / shard.row_count)
        trainer = _CorrectedTrainer(state, rows)
        self._proximal[slots] = trainer.train_from(values, history, variates)
        self._values[slots] = values
        self._curvature[slots] += curvature
        self._row_count += shard.row_count

    def get_result(self) -> np.ndarray:
        state = self._problem.state
        weight = self._curvature + self._proximal
        if state.options.is_preconditioned:
            weight[np.append(0, self._frequent_slots), : state.n_logits] = self._row_count
        return (self._values - self._problem.coefficients.values) * weight
