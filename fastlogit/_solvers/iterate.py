"""What all methods share: the problem, the current iterate, and steps from it."""

import math
from typing import NamedTuple

import numpy as np

from fastlogit._linalg.vectors import add_scaled, dot
from fastlogit._objectives.data_term import DataTerm
from fastlogit._solvers.line_search import ROUNDING_TOLERANCE, search_step_size
from fastlogit._solvers.penalty import Bounds, Penalty, compute_weighted_dot, compute_weighted_sum

MAX_BACKTRACKS = 4
DEFAULT_EXPANSION_LIMIT = 16  # far beyond this step size, a search would follow rounding errors
# A unit step must decrease the objective by its predicted decrease over this divisor.
UNIT_STEP_DECREASE_DIVISOR = 100


class Problem(NamedTuple):
    """The summed loss + Σ factor·(l1·|w| + l2·w²/2) over the coefficients w, within `bounds`.

    `penalty_factors` has one element for each feature. Intercepts have no penalty and no bounds.
    """

    data_term: DataTerm
    l1: float
    l2: float
    fit_intercept: bool
    penalty_factors: np.ndarray | None = None
    bounds: Bounds | None = None

    def create_penalty(self) -> Penalty:
        if self.penalty_factors is None:
            return Penalty(self.l1, self.l2, self.bounds)
        factors = np.repeat(self.penalty_factors, self.data_term.size.n_logits)
        return Penalty(self.l1 * factors, self.l2 * factors, self.bounds)


class StepResult(NamedTuple):
    step_size: float
    predicted_decrease: float  # from the gradient, so it resolves less than the objective does


class Iterate:
    """Parameters, with their `loss`, `objective` and `gradient`.

    `gradient` omits the L1 term, and includes the intercepts even if those are fixed at 0.
    """

    def __init__(self, problem: Problem, parameters: np.ndarray) -> None:
        self.data_term = problem.data_term
        self.penalty = problem.create_penalty()
        self.fit_intercept = problem.fit_intercept
        self.n_logits = self.data_term.size.n_logits
        self.parameters = parameters
        self._previous_parameters = np.empty_like(parameters)
        self.recompute_logits()

    @property
    def coef(self) -> np.ndarray:
        return self.parameters[: -self.n_logits]

    @property
    def intercept_gradient(self) -> np.ndarray:
        return self.gradient[-self.n_logits :]

    def drop_intercepts(self, vector: np.ndarray) -> np.ndarray:
        return vector[: -self.n_logits]

    def recompute_logits(self) -> None:
        """Steps update the cached logits, which accumulate rounding errors. This clears those."""
        self.data_term.set_parameters(self.parameters)
        self._evaluate_objective()

    def _evaluate_objective(self) -> None:
        self.loss, self.gradient = self.data_term.compute_loss_and_gradient()
        self.penalty.add_l2_gradient(self.drop_intercepts(self.gradient), self.coef)
        self.objective = self.loss + self.penalty.compute_value(self.coef)

    def _compute_directional_derivative(self, direction: np.ndarray) -> float:
        coef_direction = self.drop_intercepts(direction)
        l1_derivative = compute_weighted_dot(self.penalty.l1, np.sign(self.coef), coef_direction)
        return dot(self.gradient, direction) + l1_derivative

    def apply_step(self, direction: np.ndarray, step_size: float) -> float:
        """Move along the data term's current direction, and return the step size that was taken.

        A line search does not evaluate its last correction, which may misclassify a saturated row.
        So the step size is halved until the objective does not increase.
        """
        if not step_size:
            return 0.0
        max_objective = self.objective * (1 + ROUNDING_TOLERANCE)
        start = self.parameters
        self.parameters = self._previous_parameters
        self._previous_parameters = start
        applied_step_size = 0.0
        for _ in range(MAX_BACKTRACKS):
            add_scaled(start, step_size, direction, out=self.parameters)
            self.penalty.snap_to_bounds(self.coef, self.drop_intercepts(start))
            self.data_term.apply_step(step_size - applied_step_size)
            self._evaluate_objective()
            # Large logits make the objective noisy. By convexity, a negative derivative at the
            # end of the step also proves a decrease.
            if (
                self.objective <= max_objective
                or self._compute_directional_derivative(direction) < 0
            ):
                return step_size
            applied_step_size = step_size
            step_size /= 2
        self.parameters[:] = start
        self.data_term.apply_step(-applied_step_size)
        self._evaluate_objective()
        if not self.objective <= max_objective:  # overflow or cancellation corrupted the logits
            self.recompute_logits()
        return 0.0

    def search_and_step(
        self,
        indices: np.ndarray,
        step: np.ndarray,
        curvature_condition: float,
        expansion_limit: float = DEFAULT_EXPANSION_LIMIT,
    ) -> StepResult:
        """Move along `step`, which holds the coefficients at `indices`, then the intercepts.

        The unit step must be within the bounds. It is preferred, since it ends exactly on
        breakpoints, and is extended only if `curvature_condition` of the derivative remains.
        """
        coef_step = self.drop_intercepts(step)
        intercept_step = step[-self.n_logits :]
        direction = np.zeros(self.parameters.size)
        direction[indices] = coef_step
        direction[-self.n_logits :] = intercept_step
        self.data_term.set_direction(direction)
        penalty = self.penalty.restrict_to(indices)
        coef = self.parameters[indices]
        line = LineObjective(self, penalty, coef, coef_step)

        derivative = dot(self.gradient[indices], coef_step)
        derivative += self.intercept_gradient @ intercept_step
        decrease = -derivative - line.compute_l1_increase(1.0)
        if not 0 < decrease < math.inf:
            return StepResult(0.0, abs(decrease) if math.isfinite(decrease) else math.inf)
        max_step_size = max(1.0, penalty.compute_max_step_size(coef, coef_step))
        step_size = 1.0
        increase, derivative, _ = line.evaluate(step_size)
        if derivative > decrease / 2 or not increase <= -decrease / UNIT_STEP_DECREASE_DIVISOR:
            step_size = search_step_size(line.evaluate, -decrease, 0.5, expansion_limit)
        elif (
            max_step_size > 1
            and derivative + line.compute_derivative_jump() < -curvature_condition * decrease
        ):
            step_size = search_step_size(line.evaluate, -decrease, 2.0, expansion_limit)
        step_size = self.apply_step(direction, min(step_size, max_step_size))
        return StepResult(step_size, float(decrease) * max(step_size, 1) / 2)


class LineObjective:
    """The objective along the data term's current direction, as the line search needs it."""

    def __init__(
        self, iterate: Iterate, penalty: Penalty, coef: np.ndarray, coef_direction: np.ndarray
    ) -> None:
        """The last three arguments may omit coefficients that do not change."""
        self._data_term = iterate.data_term
        self._penalty = penalty
        self._coef = coef
        self._direction = coef_direction
        self._l2_derivative = compute_weighted_dot(penalty.l2, coef, coef_direction)
        self._l2_curvature = compute_weighted_dot(penalty.l2, coef_direction, coef_direction)
        self._reference_loss = iterate.loss + ROUNDING_TOLERANCE * iterate.objective

    def compute_l1_increase(self, step_size: float) -> float:
        if not self._penalty.has_l1:
            return 0.0
        coef = self._coef
        new_coef = coef + step_size * self._direction
        # The first form has no cancellation.
        increases = np.where(
            coef * new_coef > 0,
            np.sign(coef) * step_size * self._direction,
            np.abs(new_coef) - np.abs(coef),
        )
        return compute_weighted_sum(self._penalty.l1, increases)

    def compute_derivative_jump(self) -> float:
        """At the unit step, from the coefficients that reach 0 there."""
        if not self._penalty.has_l1:
            return 0.0
        indices = np.flatnonzero(self._direction == -self._coef)
        l1 = self._penalty.restrict_to(indices).l1
        return 2 * compute_weighted_sum(l1, np.abs(self._direction[indices]))

    def evaluate(self, step_size: float) -> tuple[float, float, float]:
        """The increase and two derivatives. At a breakpoint, those are the left derivatives."""
        loss, derivative, curvature = self._data_term.evaluate_step(step_size)
        if self._penalty.has_l1:
            new_coef = self._coef + step_size * self._direction
            signs = np.sign(np.where(new_coef != 0, new_coef, -self._direction))
            derivative += compute_weighted_dot(self._penalty.l1, signs, self._direction)
        l2_increase = step_size * (self._l2_derivative + step_size * self._l2_curvature / 2)
        return (
            loss - self._reference_loss + self.compute_l1_increase(step_size) + l2_increase,
            derivative + self._l2_derivative + step_size * self._l2_curvature,
            curvature + self._l2_curvature,
        )
