"""Preconditioned L-BFGS with an exact line search. With few features it is Newton's method."""

import math

import numpy as np

from fastlogit._linalg.vectors import add_scaled, dot
from fastlogit._solvers.iterate import Iterate, LineObjective
from fastlogit._solvers.lbfgs_history import LBFGSHistory
from fastlogit._solvers.line_search import search_step_size
from fastlogit._solvers.penalty import compute_l2_gap_bound
from fastlogit._solvers.preconditioner import Preconditioner

STALE_DECREASE = 0.2  # the relative decrease of the objective that outdates a preconditioner
MAX_AGE_FACTOR = 50  # a preconditioner's lifetime without such a decrease, over its cost
MIN_ENLARGEMENT_ITERATIONS = 128  # from here on, each power of 2 enlarges the preconditioner
ENLARGEMENT_BUDGET = 1 / 4  # of the iterations so far
MIN_INITIAL_STEP_SIZE = 0.1
# The factors by which two estimates may exceed an optimality gap and still confirm it.
GAP_BOUND_SLACK = 3
SAMPLED_GAP_SLACK = 10


class LBFGSSolver:
    """For a smooth objective."""

    newton_delay = 30  # iterations before Newton's method is considered

    def __init__(self, iterate: Iterate) -> None:
        self._iterate = iterate
        self._step_size = 1.0
        self._iteration_count = 0
        self._is_strongly_convex = bool(np.all(iterate.penalty.l2 > 0))
        # The block's columns are chosen at w = 0, where all rows have the same curvature.
        is_warm_start = iterate.coef.any()
        if is_warm_start:
            iterate.data_term.set_parameters(np.zeros_like(iterate.parameters))
        self._preconditioner = Preconditioner(
            iterate.data_term, iterate.penalty, iterate.fit_intercept
        )
        if is_warm_start:
            iterate.data_term.set_parameters(iterate.parameters)
            self._preconditioner.rebuild()
        self._reset_history()

    def _reset_history(self) -> None:
        self._history = LBFGSHistory()
        self._preconditioner_age = 0
        self._objective_at_restart = self._iterate.objective

    def restart(self) -> None:
        self._preconditioner.rebuild()
        self._reset_history()

    def _is_preconditioner_stale(self) -> bool:
        """A restart discards the history, so it is rare unless the preconditioner is exact."""
        has_decreased = self._iterate.objective < (1 - STALE_DECREASE) * self._objective_at_restart
        age_factor = 1 if has_decreased or self._preconditioner.is_exact else MAX_AGE_FACTOR
        return self._preconditioner_age >= age_factor * self._preconditioner.plan.cost - 0.5

    def take_step(self) -> float:
        """Returns the predicted decrease."""
        iterate = self._iterate
        self._iteration_count += 1
        count = self._iteration_count
        if count >= MIN_ENLARGEMENT_ITERATIONS and count.bit_count() == 1:
            self._preconditioner.enlarge_block(ENLARGEMENT_BUDGET * count)
            self._reset_history()
        elif self._is_preconditioner_stale():
            self.restart()
        self._preconditioner_age += 1
        direction = self._history.compute_direction(iterate.gradient, self._preconditioner.solve)
        derivative = dot(direction, iterate.gradient)
        if not -math.inf < derivative < 0:
            self._history = LBFGSHistory()
            return 0.0
        previous_gradient = iterate.gradient
        step_size = iterate.apply_step(direction, self._search_step_size(direction, derivative))
        if step_size:
            change = add_scaled(iterate.gradient, -1.0, previous_gradient, out=previous_gradient)
            self._history.add_pair(direction, step_size, change)
        return -derivative * step_size / 2

    def _search_step_size(self, direction: np.ndarray, derivative: float) -> float:
        iterate = self._iterate
        iterate.data_term.set_direction(direction)
        coef_direction = iterate.drop_intercepts(direction)
        line = LineObjective(iterate, iterate.penalty, iterate.coef, coef_direction)
        initial_step_size = min(max(self._step_size, MIN_INITIAL_STEP_SIZE), 1.0)
        self._step_size = search_step_size(line.evaluate, derivative, initial_step_size)
        return self._step_size

    def count_free_parameters(self) -> int:
        """The size of the Hessian that Newton's method would need."""
        return self._preconditioner.nonempty_parameter_count

    def compute_gap_bound(self) -> float:
        """An upper bound on the optimality gap, from strong convexity in the coefficients."""
        iterate = self._iterate
        if not self._is_strongly_convex:
            return math.inf
        if not iterate.fit_intercept:
            gradient = iterate.drop_intercepts(iterate.gradient)
            return compute_l2_gap_bound(gradient, iterate.penalty.l2)
        return self._preconditioner.compute_gap_bound(iterate.gradient, iterate.loss)

    def confirms_gap(self, gap: float) -> bool:
        """Whether the gradient agrees with `gap`. Ill-conditioning also makes decreases small."""
        if not self._is_strongly_convex:
            return False
        if self.compute_gap_bound() <= GAP_BOUND_SLACK * gap:
            return True
        preconditioner = self._preconditioner
        return (
            preconditioner.has_full_rank_block()
            and preconditioner.estimate_gap(self._iterate.gradient) <= SAMPLED_GAP_SLACK * gap
        )
