"""What the path solvers share: the penalty's structure, the loss of given logits, and results."""

from collections.abc import Callable, Sequence
from typing import NamedTuple, Self

import numpy as np

from fastlogit._backends.contract import ABSENT
from fastlogit._config import get_active_config
from fastlogit._functions.logistic import evaluate_logistic
from fastlogit._matrices.matrix_products import apply_softmax_in_place
from fastlogit._paths.coordinate_descent import MIN_COMPLEMENT

# Relative to the objective.
ROUNDING_TOLERANCE = 1e-13  # an increase that the line search accepts
MIN_DECREASE = 1e-17  # a smaller predicted decrease ends a fit, whatever `tol` is
VANISHED_OBJECTIVE = 1e-10  # relative to the null model's; ends an unpenalized, separable fit

SUFFICIENT_DECREASE = 0.01  # the fraction of the predicted decrease that a step must achieve
MAX_BACKTRACKS = 40
MIN_CURVATURE = 1e-8  # of a row, relative to its residual; bounds the step for a saturated row


class Strength(NamedTuple):
    """The penalty beside the summed loss is Σ factor · (l1·|w| + l2·w²/2)."""

    l1: float
    l2: float

    @classmethod
    def from_inverse(cls, C: float, l1_ratio: float) -> Self:
        return cls(float(l1_ratio / C), float((1 - l1_ratio) / C))


class FeaturePenalty(NamedTuple):
    """Arrays of shape (n_features, n_logits), which may be broadcast views."""

    factors: np.ndarray
    lower: np.ndarray
    upper: np.ndarray
    is_uniform: bool  # every factor is 1, and no bound is finite

    @classmethod
    def create(
        cls,
        shape: tuple[int, int],
        factors: np.ndarray | None = None,
        bounds: Sequence[np.ndarray] | None = None,
    ) -> Self:
        """From a factor for each feature, and a lower and an upper bound for each coefficient."""
        lower, upper = bounds or (-np.inf, np.inf)
        return cls(
            np.broadcast_to(1.0 if factors is None else factors[:, None], shape),
            np.broadcast_to(lower, shape),
            np.broadcast_to(upper, shape),
            factors is None and bounds is None,
        )

    def select(self, features: np.ndarray) -> Self:
        rows = slice(features.size) if self.is_uniform else features  # a slice makes no copy
        return type(self)(self.factors[rows], self.lower[rows], self.upper[rows], self.is_uniform)

    def clip(self, coef: np.ndarray) -> np.ndarray:
        return coef if self.is_uniform else np.clip(coef, self.lower, self.upper)

    def find_required_features(self) -> np.ndarray:
        """Those that no penalty makes 0: a factor is 0, or the bounds exclude 0."""
        if self.is_uniform:
            return np.arange(0)
        return np.flatnonzero(((self.factors == 0) | (self.lower > 0) | (self.upper < 0)).any(1))

    def compute_entry_thresholds(self, gradient: np.ndarray) -> np.ndarray:
        """The `l1` below which each coefficient leaves the allowed value nearest to 0.

        It is 0 for an unpenalized coefficient. `gradient` is that of the loss.
        """
        if self.is_uniform:
            return np.abs(gradient)
        can_move = np.where(
            gradient < 0, self.upper > self.lower.clip(0), self.lower < self.upper.clip(max=0)
        )
        thresholds = np.zeros(gradient.shape)
        np.divide(np.abs(gradient), self.factors, thresholds, where=can_move & (self.factors > 0))
        return thresholds


class SolverOptions(NamedTuple):
    fit_intercept: bool
    tol: float
    max_iter: int


class Solution(NamedTuple):
    parameters: np.ndarray  # a row for each of `features`, and then the intercepts
    n_iter: int
    is_converged: bool
    features: np.ndarray | slice = slice(-1)  # the coefficients of the others are 0


class LossState(NamedTuple):
    """The arrays have shape (n_logits, n_rows), and the derivatives include the row weights."""

    logits: np.ndarray
    loss: float
    residuals: np.ndarray
    curvature: np.ndarray
    probabilities: np.ndarray  # empty for two classes
    residual_sums: np.ndarray  # (n_logits,)
    curvature_sums: np.ndarray  # (n_logits,), positive


class RowLoss:
    """The summed loss as a function of the logits."""

    def __init__(self, y: np.ndarray, weight: np.ndarray, n_logits: int) -> None:
        self.y = y if n_logits == 1 else y.astype(np.int64)
        self.weight = weight if weight.size or n_logits == 1 else np.ones(y.size)

    def evaluate(self, logits: np.ndarray) -> LossState:
        if len(logits) == 1:
            residuals = np.empty(logits.shape)
            curvature = np.empty(logits.shape)
            loss = evaluate_logistic(
                self.y, logits[0], self.weight, 1.0, True, ABSENT, residuals[0], curvature[0]
            ).loss
            probabilities = curvature[:0]
        else:
            config = get_active_config()
            residuals = logits.T.copy()
            probabilities = residuals.copy()
            loss = apply_softmax_in_place(config, self.y, residuals, self.weight)
            apply_softmax_in_place(config, ABSENT, probabilities, ABSENT)
            residuals = residuals.T.copy()
            probabilities = probabilities.T.copy()
            curvature = self.weight * probabilities * np.maximum(1 - probabilities, MIN_COMPLEMENT)
        np.maximum(curvature, MIN_CURVATURE * np.abs(residuals), out=curvature)
        sums = curvature.sum(axis=1)
        # The floor stops the intercept of a class with no weight.
        sums += 1e-19 * max(sums) + 1e-300
        return LossState(
            logits, loss, residuals, curvature, probabilities, residuals.sum(axis=1), sums
        )


def compute_penalty(coef: np.ndarray, l1: np.ndarray, l2: np.ndarray) -> float:
    """For vectors with one element for each coefficient."""
    return float(l1 @ np.abs(coef) + 0.5 * ((l2 * coef) @ coef))


def search_step_size(
    compute_objective: Callable[[float], float], objective: float, predicted_decrease: float
) -> float:
    """Backtrack from 1 until the decrease is sufficient. Returns 0 if it never is."""
    step_size = 1.0
    for _ in range(MAX_BACKTRACKS):
        required = SUFFICIENT_DECREASE * step_size * predicted_decrease
        if compute_objective(step_size) <= objective * (1 + ROUNDING_TOLERANCE) - required:
            return step_size
        step_size /= 2
    return 0.0
