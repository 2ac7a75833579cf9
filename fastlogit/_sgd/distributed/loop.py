"""The training loop, with its epochs run on shards."""

import numpy as np

from fastlogit._matrices.dataset import Rows
from fastlogit._sgd.distributed.derivatives import LossAccumulator
from fastlogit._sgd.distributed.sampling import (
    SurveyAccumulator,
    WeightAccumulator,
    draw_stratified_sample,
)
from fastlogit._sgd.distributed.shard import ShardedRows
from fastlogit._sgd.distributed.trainer import DistributedTrainer
from fastlogit._sgd.full_batch import MAX_ITERATIONS
from fastlogit._sgd.loop import (
    MAX_TRANSIENT_LOSS,
    Observer,
    Progress,
    TrainingLoop,
    Validation,
)
from fastlogit._sgd.prediction import Predictor, read_features
from fastlogit._sgd.sources import MemorySource, Totals
from fastlogit._sgd.stopping import StoppingRule
from fastlogit._sgd.training_state import Coefficients, TrainingState
from fastlogit._solvers import exact
from fastlogit._solvers.iterate import Problem


class ShardedValidation:
    """Computes the mean loss of held-out rows on their workers."""

    def __init__(self, shards: ShardedRows, model: str) -> None:
        self._shards = shards
        self._model = model
        self._total_weight = shards.accumulate(WeightAccumulator)  # which also validates the rows

    def __call__(self, predictor: Predictor) -> float:
        features, values = predictor.coefficients
        order = features.argsort(kind="stable")
        coefficients = Coefficients(features[order], values[np.append(0, order + 1)])
        loss = self._shards.accumulate(LossAccumulator, self._model, coefficients)
        return loss / self._total_weight


class _SampleSource(MemorySource):
    """What the client has of a distributed set: a sample, and the totals of all rows."""

    def __init__(self, sample: Rows, totals: Totals) -> None:
        super().__init__(sample, totals.class_weights.size)
        self.resident_rows = None
        self.totals = totals


class DistributedLoop(TrainingLoop):
    """The penalty search and the stopping rule are those of a fit in memory."""

    def __init__(
        self,
        state: TrainingState,
        shards: ShardedRows,
        stopping: StoppingRule,
        validation: Validation | None,
    ) -> None:
        self._shards = shards
        self._survey = shards.accumulate(SurveyAccumulator, max(2, state.n_logits))
        if not self._survey.totals.weighted_rows:
            raise ValueError("every row has weight 0")
        self._sample = draw_stratified_sample(shards, self._survey, state.seed, state.n_logits)
        # Of a linear model, only the intercept depends on the classes' sampling rates.
        needs_weights = state.model == "fm" or not state.options.fit_intercept
        rows = self._sample.get_weighted_rows() if needs_weights else self._sample.rows
        source = _SampleSource(rows, self._survey.totals)
        progress = Progress(replaces_rows=True, max_offset=np.abs(rows.offset).max(initial=0))
        super().__init__(state, source, stopping, progress, validation)
        self._distributed_trainer: DistributedTrainer | None = None

    def _train_pilot(self) -> TrainingState:
        """One pass over the sample, which finds the frequent features and their covariance."""
        state = self.state
        options = state.options._replace(half_life=None, shuffle=True)
        pilot = TrainingState.create(
            state.model, options, state.seed, state.n_features, state.width
        )
        source = MemorySource(self._sample.get_weighted_rows(), max(2, state.n_logits))
        TrainingLoop(pilot, source, StoppingRule(), Progress(replaces_rows=False)).run(Observer())
        return pilot

    def _create_trainer(self) -> DistributedTrainer:
        state = self.state
        pilot = self._train_pilot()
        start = state.get_coefficients()
        if not start.values.any():
            start = pilot.get_coefficients()
        self._start()
        state.mean_row_length = pilot.mean_row_length
        state.row_length = pilot.row_length
        state.overlap = pilot.overlap
        state.auto_learning_rate = pilot.auto_learning_rate
        state.frequent = pilot.frequent
        state.sketch = pilot.sketch
        state.summed_alpha = state.summed_alpha or pilot.summed_alpha
        self._search_penalties()
        return DistributedTrainer(state, self._shards, self._survey, self._sample, start)

    def _train_epoch(self, observer: Observer) -> None:
        progress = self.progress
        if self._distributed_trainer is None:
            self._distributed_trainer = self._create_trainer()
        else:
            self._distributed_trainer.reload()
        loss = self._distributed_trainer.train_epoch()
        self._require_plausible(loss, MAX_TRANSIENT_LOSS)
        progress.loss_rows = progress.row_count
        progress.loss_sum = loss * progress.row_count
        observer.report_rows(progress.row_count)

    def _compute_training_loss(self, predictor: Predictor) -> float:
        return self.progress.losses[-1]

    def _can_refine(self) -> bool:
        """The solver keeps each row's logits, and a factorization machine is not convex."""
        return not self._shards.is_streamed and self.state.model != "fm"

    def _solve_exactly(self, tol: float) -> Coefficients | None:
        state = self.state
        features = self._survey.features.survey.columns
        l1, l2, _ = (alpha * self._survey.totals.weight for alpha in state.get_penalty())
        data_term = self._shards.create_data_term(features)
        problem = Problem(data_term, l1, l2, state.options.fit_intercept)
        start = np.roll(read_features(state, features), -1, axis=0)  # with the intercept last
        solution = exact.minimize(problem, start.ravel(), tol, MAX_ITERATIONS)
        values = np.roll(solution.parameters.reshape(start.shape), 1, axis=0)
        return None if solution.is_separable else Coefficients(features.astype(np.int32), values)
