"""The client's side of an epoch: it sends the coefficients out, and merges the workers' steps."""

import dataclasses
import math
from types import SimpleNamespace
from typing import Any

import numpy as np

from fastlogit._linalg import blas
from fastlogit._sgd import feature_statistics, history, optimizers
from fastlogit._sgd.batch import Survey
from fastlogit._sgd.batch_trainer import VANISHED_FACTOR, _draw_factors
from fastlogit._sgd.defaults import MAX_SGD_BATCH_SIZE, MIN_BLOCK_ROWS, compute_initial_factor_range
from fastlogit._sgd.distributed.derivatives import GradientAccumulator, LossAndGradient
from fastlogit._sgd.distributed.local_steps import LocalProblem, LocalSteps
from fastlogit._sgd.distributed.sampling import DataSurvey, StratifiedSample
from fastlogit._sgd.distributed.shard import Shard, ShardedRows, unite_features
from fastlogit._sgd.distributed.step_search import ElementPenalty, ObjectiveModel
from fastlogit._sgd.feature_table import SCALE, FeatureTable
from fastlogit._sgd.optimizers import UPDATE_COUNT
from fastlogit._sgd.passes import Penalty
from fastlogit._sgd.row_sketch import RowSketch
from fastlogit._sgd.training_state import Coefficients, TrainingState

MAX_BACKTRACKING_ROUNDS = 3
BACKTRACKING_FACTOR = 0.25
ROUNDING_TOLERANCE = 1e-12
# Local steps follow this fraction of the gradient, and their result is scaled back. The frequent
# features' steps then stay explicit, which they must, as implicit ones omit the control variates.
GRADIENT_SCALE = 1 / 64
MIN_HISTORY_BLOCKS = 4  # a block that outweighs the history would also take an implicit step


class DistributedTrainer:
    """Holds the coefficients during training. The state gets them after each epoch."""

    def __init__(
        self,
        state: TrainingState,
        shards: ShardedRows,
        survey: DataSurvey,
        sample: StratifiedSample,
        start: Coefficients,
    ) -> None:
        """`state` has its penalties, row counts and frequent features."""
        self._state = state
        self._shards = shards
        self._row_count = survey.totals.weighted_rows
        self._total_weight = survey.totals.weight
        is_nonzero = start.values[1:].any(axis=1)
        start_features = start.features[is_nonzero]
        self._prepare_table(survey.features.survey, start_features)
        self._sample = Shard(sample.get_weighted_rows(), 0)
        self._frequent_slots = np.append(
            0, self._features.searchsorted(state.frequent.features) + 1
        )
        self._penalty = self._create_penalty()
        self._committed = np.empty(0)
        values = np.zeros((state.table.size, state.width))
        values[0] = start.values[0]
        values[self._features.searchsorted(start_features) + 1] = start.values[1:][is_nonzero]
        if state.model == "fm":
            self._initialize_factors(values[1:, 1:])
        self._restart(values)

    def _prepare_table(self, survey: Survey, start_features: np.ndarray) -> None:
        """Give the table a slot for each feature in use, in ascending order."""
        state = self._state
        self._features = unite_features(survey.columns, start_features, state.frequent.features)
        table = state.table = state.get_table().select(self._features)
        state.is_table_shared = False
        table.states[...] = 0
        history.discount_features(state, table)
        columns = self._features.searchsorted(survey.columns)
        survey = survey._replace(columns=columns)
        batch: Any = SimpleNamespace(survey=survey, unsurveyed_mean_square=None)
        feature_statistics.add_survey(state, table, batch, is_first_visit=True)
        self._counts, self._squares = np.zeros((2, table.size, 1))
        self._counts[0] = self._squares[0] = self._row_count
        self._counts[columns + 1, 0] = survey.counts
        self._squares[columns + 1, 0] = survey.square_sums + survey.max_squares

    def _get_scales(self) -> np.ndarray:
        scales = self._state.table.statistics[SCALE, 1:, None]
        return np.where(scales == 0, 1, scales)

    def _create_penalty(self) -> ElementPenalty:
        state = self._state
        l1, l2, factor_l2 = (alpha * self._total_weight for alpha in state.get_penalty())
        l1_by_element, l2_by_element = np.zeros((2, state.table.size, state.width))
        l1_by_element[1:, : state.n_logits] = l1
        l2_by_element[1:, : state.n_logits] = l2
        l2_by_element[1:, state.n_logits :] = factor_l2 / self._get_scales() ** 2
        return ElementPenalty(l1_by_element if l1 else None, l2_by_element)

    def _initialize_factors(self, factors: np.ndarray) -> None:
        """Draw those that are far below their initial size, as they would take long to grow."""
        state = self._state
        size = compute_initial_factor_range(state.row_length, state.width - 1) * state.factor_scale
        sizes = size * self._get_scales()
        is_drawn = (np.abs(factors) <= VANISHED_FACTOR * sizes).all(axis=1)
        is_drawn &= self._counts[1:, 0] > 0
        draws = _draw_factors(state.seed, self._features[is_drawn], state.width - 1)
        factors[is_drawn] = sizes[is_drawn] * draws

    def _restart(self, values: np.ndarray) -> None:
        self._values = values
        self._previous_step = np.zeros_like(values)
        self._evaluation: LossAndGradient | None = None

    def reload(self) -> None:
        """Follow changes that were made to the state's coefficients since the last epoch."""
        values = self._read_state()
        if not np.array_equal(values, self._committed):
            self._restart(values)

    def _read_state(self) -> np.ndarray:
        """A callback may have added features that no row uses."""
        return self._state.read(self._state.get_table())[: len(self._values)]

    def _evaluate(self, values: np.ndarray) -> LossAndGradient:
        coefficients = Coefficients(self._features, values)
        evaluation = self._shards.accumulate(GradientAccumulator, self._state.model, coefficients)
        if not self._state.options.fit_intercept:
            evaluation.gradient[0] = 0
        return evaluation

    def _create_local_state(self, mean_curvature: np.ndarray) -> TrainingState:
        """Its penalty only damps the steps, since the control variates hold its gradient."""
        state = self._state
        task_rows = self._row_count / self._shards.task_count
        block_rows = max(MIN_BLOCK_ROWS, min(state.options.batch_size or 0, task_rows))
        history_rows = max(task_rows, MIN_HISTORY_BLOCKS * block_rows)
        _, l2, factor_l2 = state.get_penalty()
        frequent = dataclasses.replace(
            state.frequent.copy(),
            row_counts=np.full(state.frequent.row_counts.size, history_rows),
            mean_curvature=mean_curvature,
            mean_square_residual=mean_curvature,
            l2_total=l2 * task_rows,
        )
        frequent.preconditioner.next_sample_time = math.inf
        return dataclasses.replace(
            state,
            options=state.options._replace(alpha=0.0, factor_alpha=0.0, half_life=None),
            table=FeatureTable(np.empty(0, np.int32), *state.table.states.shape[1:]),
            frequent=frequent,
            sketch=RowSketch.create(),
            discount_time=0.0,
            step_count=0.0,
            row_count=task_rows,
            processed_rows=history_rows,
            total_penalty=Penalty(0.0, l2 * task_rows, factor_l2 * task_rows),
        )

    def _merge_local_steps(self, objective: ObjectiveModel) -> np.ndarray:
        """Return the change of the coefficients, from one round of local steps."""
        state = self._state
        mean_weight = self._total_weight / self._row_count  # local steps have a mean weight of 1
        unit_curvature = self._unit_curvature = objective.compute_unit_curvature()
        state.frequent.mean_curvature = unit_curvature[: state.n_logits]
        problem = LocalProblem(
            self._create_local_state(state.frequent.mean_curvature),
            Coefficients(self._features, self._values),
            objective.gradient * (GRADIENT_SCALE / mean_weight / self._counts.clip(1)),
            unit_curvature,
        )
        change = self._shards.accumulate(LocalSteps, problem) / GRADIENT_SCALE
        curvature = self._squares * unit_curvature + self._penalty.l2 / mean_weight
        curvature[curvature == 0] = np.inf
        # No worker steps a feature that only earlier fits used, so that only its penalty remains.
        is_unused = self._counts[:, 0] == 0
        change[is_unused] = -objective.gradient[is_unused] / mean_weight
        if state.options.is_preconditioned:
            curvature[self._frequent_slots, : state.n_logits] = self._row_count
        return change / curvature

    def _list_directions(self, change: np.ndarray, gradient: np.ndarray) -> np.ndarray:
        """The parts of `change` that need lengths of their own, and two corrections."""
        state = self._state
        n_logits = state.n_logits
        directions = np.zeros((5 if state.model == "fm" else 4, *change.shape))
        previous, intercept, frequent, other, *factors = directions
        previous[...] = self._previous_step
        intercept[0, :n_logits] = gradient[0, :n_logits] / state.frequent.mean_curvature
        intercept /= -self._total_weight
        frequent[self._frequent_slots, :n_logits] = change[self._frequent_slots, :n_logits]
        other[:, :n_logits] = change[:, :n_logits]
        other[self._frequent_slots] = 0
        if factors:
            factors[0][1:, 1:] = change[1:, 1:]
        return directions

    def train_epoch(self) -> float:
        """Returns the mean loss after the epoch, NaN after an overflow."""
        state = self._state
        start = self._evaluation or self._evaluate(self._values)
        slots = self._sample.find_slots(self._features)
        with blas.limit_to_one_thread():
            objective = ObjectiveModel(
                state.model, self._sample, slots, self._penalty, self._values, start.gradient
            )
        change = self._merge_local_steps(objective)
        if not np.isfinite(change).all():
            return math.nan
        with blas.limit_to_one_thread():
            step = objective.search_step(self._list_directions(change, objective.gradient))
        limit = (start.loss + self._penalty.compute_value(self._values)) * (1 + ROUNDING_TOLERANCE)
        self._evaluation = start
        self._previous_step = np.zeros_like(step)
        for _ in range(MAX_BACKTRACKING_ROUNDS):  # the sample may lack rows that the step harms
            values = objective.apply_step(step)
            end = self._evaluate(values)
            if end.loss + self._penalty.compute_value(values) <= limit:
                self._previous_step = values - self._values
                self._values = values
                self._evaluation = end
                break
            step = step * BACKTRACKING_FACTOR
        state.pass_count += 1
        self._commit()
        return self._evaluation.loss / self._total_weight

    def _seed_history(self) -> None:
        """Give the optimizer the state of one epoch, from which `partial_fit` can continue."""
        state = self._state
        table = state.get_table()
        state.processed_rows = state.row_count
        state.time += state.row_count
        state.step_count = state.row_count / MAX_SGD_BATCH_SIZE
        state.last_penalty = state.get_penalty()
        state.summed_alpha = state.get_alpha() * state.row_count
        state.total_penalty = Penalty(*(state.row_count * alpha for alpha in state.last_penalty))
        state.frequent.row_counts = np.full(state.frequent.row_counts.size, state.row_count)
        state.frequent.l2_total = state.total_penalty.l2
        table.states[..., UPDATE_COUNT] = self._counts
        second_moments = self._counts * self._unit_curvature
        second_moments[:, state.n_logits :] *= state.factor_scale**2
        optimizers.set_second_moments(state.get_optimizer_config(), table.states, second_moments)

    def _commit(self) -> None:
        state = self._state
        if not self._committed.size:
            self._seed_history()
        frequent_coef = self._values[self._frequent_slots, : state.n_logits]
        state.frequent.l1_subgradient = state.total_penalty.l1 * np.sign(frequent_coef)
        state.frequent.l1_subgradient[0] = 0
        slots = np.arange(len(self._values))[:, None]
        state.assign(state.get_table(), slots, np.arange(state.width), self._values)
        self._committed = self._read_state()
