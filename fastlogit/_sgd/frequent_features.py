"""Stochastic Newton steps for the intercept and the frequent features.

These features are in most batches, so their correlations, means and outliers decide how fast
training converges. They step together, once a block, in whitened coordinates.
"""

import copy
import dataclasses
from typing import NamedTuple, Self

import numpy as np

from fastlogit._sgd import defaults
from fastlogit._sgd.block_loss import BlockLoss, Evaluation
from fastlogit._sgd.defaults import DENSE_FREQUENCY, ROWS_PER_FEATURE
from fastlogit._sgd.implicit_step import ImplicitStep, ProximalProblem, solve_proximal_problem
from fastlogit._sgd.passes import Penalty
from fastlogit._sgd.preconditioner import Preconditioner, StepContext
from fastlogit._sgd.proximal_l1 import apply_l1, remove_common_shift
from fastlogit._sgd.whitening import Whitening

NEWTON_GAIN = 2.0  # steps shrink as NEWTON_GAIN / time, which soon forgets early errors
RECENCY_POWER = 4.0  # of the time, in a row's weight in the mean curvature
METRIC_TOLERANCE = 0.125  # the change of the time or the penalty after which it is computed again
# Dense features need less damping than AdaGrad's once there are many rows for each.
MIN_DENSE_DAMPING = 0.25
MAX_GRADIENT_RATIO = 4.0  # over its expected square; a larger gradient takes an implicit step
# An implicit step shows that the moments are stale if it needs more iterations than this, or if
# its effect is on a smaller fraction of the rows.
MAX_EXPECTED_ITERATIONS = 4
MIN_AFFECTED_FRACTION = 0.02


class NewtonStep(NamedTuple):
    coef: np.ndarray
    descent: float  # minus the hypergradient
    variance: float


@dataclasses.dataclass
class FrequentFeatures:
    """Arrays are replaced and never modified, so `copy` is cheap.

    Coefficients, and the three arrays after `features`, have a first row for the intercept.
    """

    features: np.ndarray
    frequency: np.ndarray
    row_counts: np.ndarray  # trained on since the feature appeared
    l1_subgradient: np.ndarray  # the part of the L1 penalty that has been applied
    mean_curvature: np.ndarray  # of recent rows, for each logit
    mean_square_residual: np.ndarray
    preconditioner: Preconditioner
    l2_total: float = 0.0  # the L2 penalty that has been applied
    next_selection_time: float = 0.0

    @classmethod
    def create(cls, n_logits: int) -> Self:
        return cls(
            features=np.empty(0, np.int32),
            frequency=np.ones(1),
            row_counts=np.zeros(1),
            l1_subgradient=np.zeros((1, n_logits)),
            mean_curvature=np.zeros(n_logits),
            mean_square_residual=np.zeros(n_logits),
            preconditioner=Preconditioner(0),
        )

    def copy(self) -> Self:
        return dataclasses.replace(self, preconditioner=copy.copy(self.preconditioner))


class _Metric(NamedTuple):
    """Diagonal Hessians in whitened coordinates, with a column for each logit."""

    whitening: Whitening
    variances: np.ndarray  # of the features
    proximal: np.ndarray  # of all earlier rows and the penalty
    curvature: np.ndarray  # with a block's own
    block_curvature: np.ndarray  # of the intercept
    is_block_small: bool  # beside the earlier rows
    row_count: float  # when it was computed
    l2_total: float


class NewtonStepper:
    """Takes the steps of one pass, and updates `frequent`."""

    def __init__(
        self,
        frequent: FrequentFeatures,
        mean_squares: np.ndarray,
        row_length: float,
        fit_intercept: bool,
        epoch_count: float,
    ) -> None:
        """`epoch_count` is how often each row has been trained on, at the end of the pass."""
        # Over a whole epoch the noise of the steps cancels, so later ones can be larger.
        self._history_factor = epoch_count**-0.5
        self._frequent = frequent
        is_sparse = frequent.frequency[1:] < DENSE_FREQUENCY
        self._context = StepContext(
            defaults.compute_base_learning_rate(row_length),
            mean_squares,
            is_sparse,
            not is_sparse[frequent.preconditioner.rank :].all(),
            fit_intercept,
        )
        self._metric: _Metric | None = None

    def _compute_history(self, block_rows: int) -> np.ndarray:
        """For unit variance: AdaGrad's while evidence is short, and Newton's in the long run."""
        frequent = self._frequent
        frequency = frequent.frequency[:, None]
        row_counts = frequent.row_counts[:, None].copy()
        # A feature that is newer than the intercept makes the mean logit uncertain too.
        uncertainty = 1 / frequent.row_counts
        novelty = 2 * frequent.frequency @ (uncertainty - uncertainty[0])
        row_counts[0] = 1 / min(uncertainty[0] + novelty, uncertainty.max())
        row_counts = block_rows + (row_counts - block_rows) * self._history_factor
        adagrad = defaults.DAMPING + np.sqrt(frequency * row_counts * frequent.mean_square_residual)
        adagrad /= frequency * self._context.base_learning_rate
        scarcity = ROWS_PER_FEATURE * frequency.size / frequent.row_counts[0]
        adagrad[frequent.frequency >= DENSE_FREQUENCY] *= min(max(scarcity, MIN_DENSE_DAMPING), 1)
        return adagrad + (row_counts - block_rows) * frequent.mean_curvature / NEWTON_GAIN

    def _get_metric(self, loss: BlockLoss, evaluation: Evaluation, l2_total: float) -> _Metric:
        """The last one, while it is close enough."""
        frequent = self._frequent
        old = self._metric
        row_count = float(frequent.row_counts[0])
        block_rows = len(evaluation.logits)
        if (
            old is not None
            and old.whitening is frequent.preconditioner.whitening
            and block_rows < METRIC_TOLERANCE * frequent.row_counts.min()
            and row_count - old.row_count < METRIC_TOLERANCE * row_count
            and abs(l2_total - old.l2_total) <= METRIC_TOLERANCE * l2_total
        ):
            return old
        block_curvature = loss.compute_curvature(evaluation.residuals).sum(axis=0)
        new_rows = block_rows if old is None else row_count - old.row_count
        frequent.mean_curvature = _update_mean(
            frequent.mean_curvature, block_curvature / block_rows, new_rows / row_count
        )
        history = self._compute_history(block_rows)
        ridge = l2_total / float((history[0] + block_curvature).mean())
        whitening = frequent.preconditioner.get_whitening(self._context, ridge)
        penalty_diagonal = whitening.penalty_diagonal[:, None]
        variances = (1 - whitening.ridge * penalty_diagonal).clip(0)
        proximal = variances * history + l2_total * penalty_diagonal
        self._metric = _Metric(
            whitening,
            variances,
            proximal,
            proximal + variances * block_curvature,
            block_curvature,
            bool(block_curvature.sum() <= history[0].sum()),
            row_count,
            l2_total,
        )
        return self._metric

    def _whiten(self, gradient: np.ndarray) -> np.ndarray:
        assert self._metric is not None
        whitened = self._metric.whitening.whiten(gradient)
        if not self._context.fit_intercept:
            whitened[0] = 0
        return whitened

    def take_step(
        self,
        loss: BlockLoss,
        evaluation: Evaluation,
        gradient: np.ndarray,
        coef: np.ndarray,
        total: Penalty,
        time: float,
        has_hypergradient: bool,
    ) -> NewtonStep:
        """`gradient` is that of the block's loss at `coef`. `total` includes its penalty."""
        frequent = self._frequent
        preconditioner = frequent.preconditioner
        block_rows = len(evaluation.logits)
        frequent.row_counts = frequent.row_counts + block_rows
        noise = np.einsum("ik,ik->k", evaluation.residuals, evaluation.residuals)
        frequent.mean_square_residual = _update_mean(
            frequent.mean_square_residual, noise / block_rows, block_rows / frequent.row_counts[0]
        )
        is_first = preconditioner.moments is None
        if is_first:
            preconditioner.initialize_moments(loss, self._context)
        metric = self._get_metric(loss, evaluation, total.l2)
        noise = metric.variances * np.maximum(noise, metric.block_curvature)
        gradient = self._whiten(gradient)
        penalized = coef.copy()
        penalized[0] = 0
        l2_gradient = self._whiten(penalized)
        descent = variance = 0.0
        if has_hypergradient:
            penalty_gradient = total.l2 * l2_gradient
            if total.l1:
                penalty_gradient += self._whiten(total.l1 * np.sign(penalized))
            descent, variance = _estimate_descent(
                gradient, noise, penalty_gradient / metric.curvature
            )

        expected_square = noise.sum() + 4 * noise[0].max()
        is_expected = np.vdot(gradient, gradient) <= MAX_GRADIENT_RATIO * expected_square
        linear_term = (total.l2 - frequent.l2_total) * l2_gradient
        frequent.l2_total = total.l2
        gradient += linear_term
        importance = None
        if is_expected and metric.is_block_small and not is_first:
            step = -gradient / metric.curvature
        else:
            problem = ProximalProblem(
                loss,
                self._whiten,
                metric.whitening.unwhiten,
                linear_term,
                metric.proximal,
                metric.curvature,
            )
            noise_level = float((noise / metric.curvature).sum())
            result = solve_proximal_problem(problem, evaluation, gradient, noise_level)
            importance = self._learn_from_implicit_step(loss, evaluation, result)
            step = result.step
            evaluation = result.evaluation
        coef = coef + metric.whitening.unwhiten(step)
        if total.l1:
            coef, frequent.l1_subgradient = apply_l1(
                metric.whitening, metric.curvature, total.l1, coef, frequent.l1_subgradient
            )
            coef = remove_common_shift(coef, total.l1, total.l2)
        mean_curvature = float(frequent.mean_curvature.sum())
        preconditioner.update(loss, evaluation, importance, mean_curvature, time, self._context)
        return NewtonStep(coef, descent, variance)

    def _learn_from_implicit_step(
        self, loss: BlockLoss, before: Evaluation, result: ImplicitStep
    ) -> np.ndarray | None:
        """Returns each row's curvature along the step, if the step shows that moments are stale."""
        frequent = self._frequent
        after = result.evaluation
        changes = (after.residuals - before.residuals) * (after.logits - before.logits)
        importance = np.abs(changes).sum(axis=1)
        if _is_concentrated(importance):
            total_curvature = frequent.row_counts[0] * frequent.mean_curvature.sum()
            frequent.preconditioner.add_outliers(loss, after, importance, total_curvature)
        return importance if result.iteration_count > MAX_EXPECTED_ITERATIONS else None


def _update_mean(mean: np.ndarray, value: np.ndarray, new_fraction: float) -> np.ndarray:
    """Recent rows count most, as the curvature changes with the coefficients."""
    return value + (1 - new_fraction) ** RECENCY_POWER * (mean - value)


def _estimate_descent(
    gradient: np.ndarray, noise: np.ndarray, shrinkage: np.ndarray
) -> tuple[float, float]:
    """How fast the loss falls along `-shrinkage`, clipped against outliers, and its variance."""
    variance = float(np.vdot(noise * shrinkage, shrinkage))
    limit = MAX_GRADIENT_RATIO * variance**0.5
    return min(max(float(np.vdot(gradient, shrinkage)), -limit), limit), variance


def _is_concentrated(values: np.ndarray) -> bool:
    effective_count = values.sum() ** 2 / (values @ values)
    return bool(effective_count < max(MIN_AFFECTED_FRACTION * values.size, 1.5))
