"""Orthant-wise L-BFGS, preconditioned, on a working set, and extended to bounds.

Andrew and Gao, "Scalable training of L1-regularized log-linear models", 2007.
"""

import math
from collections import deque
from typing import NamedTuple

import numpy as np

from fastlogit._linalg.vectors import add_scaled, dot
from fastlogit._solvers.damping import MIN_DIAGONAL, TINY
from fastlogit._solvers.diagonal_model import DiagonalModel, HessianMoments
from fastlogit._solvers.iterate import Iterate
from fastlogit._solvers.lbfgs import GAP_BOUND_SLACK, STALE_DECREASE
from fastlogit._solvers.lbfgs_history import LBFGSHistory
from fastlogit._solvers.penalty import Strength

HISTORY_SIZE = 8
MIN_MOMENTS_AGE = 3  # iterations
MAX_MOMENTS_AGE = 20
INITIAL_DAMPING = 0.5
DAMPING_DECAY = 0.9  # in each iteration
CURVATURE_CONDITION = 0.7
MAX_PROJECTION_ROUNDS = 8
MAX_PROJECTION_BACKTRACKS = 30
KKT_TOLERANCE = 0.1  # relative to the L1 strength
UNPENALIZED_GAP_FRACTION = 0.01  # of the gap, for the coefficients with no L1 strength


class PastStep(NamedTuple):
    step: np.ndarray
    gradient_change: np.ndarray
    mean_logit_change: np.ndarray


class OWLQNSolver:
    """For an L1 penalty or bounds. Its methods are those of `LBFGSSolver`."""

    newton_delay = 10

    def __init__(self, iterate: Iterate) -> None:
        self._iterate = iterate
        self._damping = INITIAL_DAMPING
        self._past_steps: deque[PastStep] = deque(maxlen=HISTORY_SIZE)
        self.restart()
        moments = self._moments
        self._column_scales = np.minimum(
            moments.second / (np.abs(moments.first) + TINY), 2 * np.sqrt(moments.variances)
        )

    def restart(self) -> None:
        """Recompute the preconditioner. The past steps stay valid."""
        iterate = self._iterate
        self._moments = HessianMoments(iterate)
        self._moments_age = 0
        self._objective_at_restart = iterate.objective
        for step, _, mean_logit_change in self._past_steps:
            terms = self._moments.centers * iterate.drop_intercepts(step)
            coef_part = terms.reshape(-1, iterate.n_logits).sum(axis=0)
            mean_logit_change[:] = coef_part + step[-iterate.n_logits :]
        self._working_set = self._moments.find_working_set()

    def _compute_direction(self, model: DiagonalModel) -> np.ndarray:
        history = LBFGSHistory(HISTORY_SIZE)
        indices = np.append(self._working_set.indices, np.arange(-self._iterate.n_logits, 0))
        for past in self._past_steps:
            step = past.step[indices]
            model.set_mean_logit_change(step, past.mean_logit_change)
            history.add_pair(step, 1.0, past.gradient_change[indices])
        scale = 1.0
        if history.pairs:
            pair = history.pairs[-1]
            model_curvature = dot(pair.gradient_change, model.solve(pair.gradient_change))
            if model_curvature > 0:
                scale = pair.curvature / model_curvature
        return history.compute_direction(
            self._working_set.pseudo_gradient, lambda gradient: scale * model.solve(gradient)
        )

    def _clip_step(self, step: np.ndarray, coef: np.ndarray) -> np.ndarray:
        """Stop each coefficient at the end of its segment. Returns the indices of those stopped."""
        _, lower, upper = self._working_set.segments
        new_coef = coef + step[: coef.size]
        clipped = np.flatnonzero((new_coef < lower) | (new_coef > upper))
        step[clipped] = new_coef[clipped].clip(lower[clipped], upper[clipped]) - coef[clipped]
        return clipped

    def _project_direction(self, model: DiagonalModel, direction: np.ndarray) -> np.ndarray:
        """A descent step within the segments that changes the mean logits as `direction` does."""
        coef = self._iterate.parameters[self._working_set.indices]
        for _ in range(MAX_PROJECTION_BACKTRACKS):
            step = direction.copy()
            mean_logit_change = model.compute_mean_logit_change(direction)
            is_fixed = np.zeros(coef.size, bool)
            for _ in range(MAX_PROJECTION_ROUNDS):
                clipped = self._clip_step(step, coef)
                if not clipped.size:
                    break
                is_fixed[clipped] = True
                model.set_mean_logit_change(step, mean_logit_change, is_fixed)
            else:
                self._clip_step(step, coef)
            if dot(step, self._working_set.pseudo_gradient) < 0:
                break
            direction = direction / 2
        return step

    def take_step(self) -> float:
        iterate = self._iterate
        has_decreased = iterate.objective < (1 - STALE_DECREASE) * self._objective_at_restart
        if self._moments_age >= (MIN_MOMENTS_AGE if has_decreased else MAX_MOMENTS_AGE):
            self.restart()
        indices = self._working_set.indices
        # A column whose rows are all saturated has no curvature to limit the L1 term's step.
        l1 = iterate.penalty.restrict_to(indices).l1
        damping = self._damping * l1 + np.minimum(self._working_set.violations, l1)
        model = self._moments.create_diagonal_model(indices, damping * self._column_scales[indices])
        step = self._project_direction(model, self._compute_direction(model))
        previous_gradient = iterate.gradient
        result = iterate.search_and_step(indices, step, CURVATURE_CONDITION)
        if result.step_size:
            self._record_step(model, result.step_size * step, previous_gradient)
        else:
            self._past_steps.clear()
        if iterate.n_logits > 1:
            self._minimize_penalty_over_shifts()
        self._working_set = self._moments.find_working_set()
        self._moments_age += 1
        self._damping *= DAMPING_DECAY
        return result.predicted_decrease

    def _record_step(
        self, model: DiagonalModel, step: np.ndarray, previous_gradient: np.ndarray
    ) -> None:
        """Overwrites `previous_gradient`."""
        iterate = self._iterate
        full_step = np.zeros(iterate.parameters.size)
        full_step[self._working_set.indices] = iterate.drop_intercepts(step)
        full_step[-iterate.n_logits :] = step[-iterate.n_logits :]
        change = add_scaled(iterate.gradient, -1.0, previous_gradient, out=previous_gradient)
        self._past_steps.append(PastStep(full_step, change, model.compute_mean_logit_change(step)))

    def _minimize_penalty_over_shifts(self) -> None:
        """Shift all classes of a feature by their median, or by their mean with no L1 term.

        The loss is constant along such a shift, so quasi-Newton steps are slow to find it.
        """
        iterate = self._iterate
        penalty = iterate.penalty
        n_logits = iterate.n_logits
        coef = iterate.coef.reshape(-1, n_logits)
        gradient = iterate.drop_intercepts(iterate.gradient).reshape(-1, n_logits)
        if penalty.has_l1:
            features = np.flatnonzero(2 * np.count_nonzero(coef, axis=1) > n_logits)
            old = coef[features]
            ranked = np.sort(old, axis=1)
            shifts = np.clip(0, ranked[:, (n_logits - 1) // 2], ranked[:, n_logits // 2])[:, None]
        else:
            features = np.flatnonzero(coef.any(axis=1))
            old = coef[features]
            shifts = old.mean(axis=1, keepdims=True)
        penalty = penalty.restrict_to(features[:, None] * n_logits + np.arange(n_logits))
        if penalty.bounds:
            min_shifts = (old - penalty.bounds.upper).max(axis=1, keepdims=True)
            max_shifts = (old - penalty.bounds.lower).min(axis=1, keepdims=True)
            shifts = shifts.clip(min_shifts, max_shifts)
        new = old - shifts
        penalty.snap_to_bounds(new, old)
        decreases = penalty.l1 * (np.abs(old) - np.abs(new)) + penalty.l2 / 2 * (old**2 - new**2)
        is_better = decreases.sum(axis=1) > 0
        coef[features[is_better]] = new[is_better]
        gradient[features[is_better]] -= (penalty.l2 * shifts)[is_better]
        iterate.objective -= decreases[is_better].sum()

    def count_free_parameters(self) -> int:
        iterate = self._iterate
        if iterate.penalty.is_uniform:
            return int(np.count_nonzero(iterate.parameters))
        return int(np.count_nonzero(self._moments.find_free_nonempty())) + iterate.n_logits

    def compute_gap_bound(self) -> float:
        return math.inf

    def confirms_gap(self, gap: float) -> bool:
        indices = self._working_set.indices
        violations = self._working_set.violations
        penalty = self._iterate.penalty.restrict_to(indices)
        if _estimate_gap(violations, penalty.l2) <= GAP_BOUND_SLACK * gap:
            return True
        if not self._iterate.penalty.has_l1:
            return False
        has_l1 = np.broadcast_to(penalty.l1 > 0, violations.shape)
        if not np.all(violations <= KKT_TOLERANCE * penalty.l1, where=has_l1):
            return False
        unpenalized_gap = _estimate_gap(
            violations[~has_l1], self._moments.variances[indices[~has_l1]]
        )
        return unpenalized_gap <= UNPENALIZED_GAP_FRACTION * gap


def _estimate_gap(gradient: np.ndarray, curvatures: Strength) -> float:
    """The minimum's distance from a diagonal quadratic's current value."""
    return float((gradient**2 / np.maximum(curvatures, MIN_DIAGONAL)).sum()) / 2
