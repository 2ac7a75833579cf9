"""The exact solver's stopping rules and their tolerances.

Decreases and tolerances are relative to the current objective, as the `tol` parameter is.
"""

import enum
import math

import numpy as np

from fastlogit._solvers import separation
from fastlogit._solvers.iterate import Iterate
from fastlogit._solvers.lbfgs import LBFGSSolver
from fastlogit._solvers.newton import NewtonSolver
from fastlogit._solvers.owlqn import OWLQNSolver

ROUNDING_LEVEL = 1e-15  # a smaller change of the objective is rounding error
MIN_DECREMENT = 1e-17  # a Newton decrement comes from the gradient, so it resolves less than that
FULL_PRECISION_DECREMENT = 1e-14  # below this, the coefficients are accurate to rounding level
MAX_LOGIT_DRIFT = 10 * FULL_PRECISION_DECREMENT  # its effect on the objective, if `tol` is smaller
VANISHED_OBJECTIVE = 1e-10  # relative to the initial objective, where separation is proved
UNDERFLOWING_OBJECTIVE = 1e-100  # the same, where it is not
STAGNATION_WINDOW = 8  # Newton steps
STAGNATION_DECREASE = 1e-12  # over that window
PROGRESS_WINDOW_DIVISOR = 5  # progress is measured over the last fifth of the iterations
MAX_LOCAL_CHANGE = 0.25  # of a logit; over a larger change, a row's curvature is not constant

# Multiples of `tol`.
SMOOTH_DECREASE_FACTOR = 1 / 2
L1_DECREASE_FACTOR = 1 / 5  # L1 fits have longer plateaus
SLOW_PROGRESS_FACTOR = 1e-2  # Newton's method takes over if it is affordable
RESTART_FACTOR = 1e-7  # L-BFGS restarts with a new preconditioner
RESTART_DECREASE_FACTOR = 1e-3
DECREMENT_FACTOR = 1e-2
STAGNANT_DECREMENT_FACTOR = 1e-1


class StoppingRule(enum.Enum):
    GAP_BOUND = "strong convexity bounds the distance to the minimum by tol"
    SMALL_DECREASE = "the recent decrease is below tol, and the gradient agrees with it"
    NO_DECREASE_AFTER_RESTART = "a new preconditioner gave a decrease far below tol"
    NEWTON_DECREMENT = "the Newton decrement is far below tol"
    STAGNATION = "Newton steps no longer decrease the objective, and the decrement is below tol"
    VANISHED_OBJECTIVE = "the loss has no minimum, and is negligible beside its initial value"
    ROUNDING_ERROR = "rounding errors exceed tol"
    MAX_ITER = "max_iter iterations were not enough"

    @property
    def is_converged(self) -> bool:
        return self not in (StoppingRule.ROUNDING_ERROR, StoppingRule.MAX_ITER)


class ConvergenceMonitor:
    """Applies the stopping rules to one fit, and records whether its classes are separable."""

    def __init__(self, iterate: Iterate, tol: float) -> None:
        self._iterate = iterate
        self._tol = tol
        self.may_diverge = bool(np.any(iterate.penalty.find_unpenalized()))
        self.is_separable = False
        self._initial_objective = iterate.objective
        self._objective_at_restart = math.inf
        self.reset_history()

    def reset_history(self) -> None:
        self._objectives = [self._iterate.objective]
        self._predicted_decrease = math.inf

    def record_step(self, predicted_decrease: float) -> None:
        self._objectives.append(self._iterate.objective)
        self._predicted_decrease = predicted_decrease

    def _is_within(self, decrease: float, tolerance: float, floor: float = ROUNDING_LEVEL) -> bool:
        return decrease <= max(tolerance, floor) * self._iterate.objective

    def is_progress_below(self, factor: float) -> bool:
        """Compares factor·tol with the recent decrease, over a window that outlasts plateaus."""
        min_steps = 1 if self._iterate.penalty.is_smooth else 2
        window = min_steps + (len(self._objectives) - 1) // PROGRESS_WINDOW_DIVISOR
        recent = self._objectives[-1 - window :]
        decrease = max(max(recent) - min(recent), self._predicted_decrease)
        return self._is_within(decrease, factor * self._tol)

    def has_small_decrease(self) -> bool:
        is_smooth = self._iterate.penalty.is_smooth
        return self.is_progress_below(SMOOTH_DECREASE_FACTOR if is_smooth else L1_DECREASE_FACTOR)

    def detect_separating_column(self) -> None:
        if self.may_diverge and not self.is_separable:
            self.is_separable = separation.has_separating_column(self._iterate)

    def _has_vanished(self) -> bool:
        objective = self._iterate.objective
        if not (self.may_diverge and objective <= VANISHED_OBJECTIVE * self._initial_objective):
            return False
        self.is_separable = self.is_separable or separation.has_separating_parameters(self._iterate)
        return self.is_separable or objective <= UNDERFLOWING_OBJECTIVE * self._initial_objective

    def check_gap_bounds(self, solver: LBFGSSolver | OWLQNSolver) -> StoppingRule | None:
        """The rules that prove convergence."""
        if self._has_vanished():
            return StoppingRule.VANISHED_OBJECTIVE
        if self._is_within(solver.compute_gap_bound(), self._tol):
            return StoppingRule.GAP_BOUND
        return None

    def check_decrease(self, solver: LBFGSSolver | OWLQNSolver) -> StoppingRule | None:
        if self.has_small_decrease() and solver.confirms_gap(self._tol * self._iterate.objective):
            return StoppingRule.SMALL_DECREASE
        return None

    def check_restart(self) -> StoppingRule | None:
        """To be called before each restart. Recomputes the logits."""
        decrease = self._objective_at_restart - self._iterate.objective
        has_drift = self.has_logit_drift()
        self._objective_at_restart = self._iterate.objective
        if not self._is_within(decrease, RESTART_DECREASE_FACTOR * self._tol):
            return None
        return StoppingRule.ROUNDING_ERROR if has_drift else StoppingRule.NO_DECREASE_AFTER_RESTART

    def _choose_decrement_tolerance(self, solver: NewtonSolver) -> float:
        # A small decrement proves little while some rows' curvature is transient, as outliers' is.
        is_local = self._iterate.data_term.compute_max_logit_change() < MAX_LOCAL_CHANGE
        if not is_local and self._is_within(self._predicted_decrease, self._tol):
            self.detect_separating_column()
        if self.is_separable:
            return FULL_PRECISION_DECREMENT
        if not is_local:
            return 0.0
        if solver.use_all_rows or solver.may_underestimate_gap:
            return min(DECREMENT_FACTOR * self._tol, FULL_PRECISION_DECREMENT)
        return DECREMENT_FACTOR * self._tol

    def _has_stagnated(self) -> bool:
        if len(self._objectives) <= STAGNATION_WINDOW:
            return False
        decrease = self._objectives[-1 - STAGNATION_WINDOW] - self._objectives[-1]
        return self._is_within(decrease, STAGNATION_DECREASE)

    def check_newton(self, solver: NewtonSolver) -> StoppingRule | None:
        decrement = self._predicted_decrease
        if self._has_vanished():
            return StoppingRule.VANISHED_OBJECTIVE
        tolerance = self._choose_decrement_tolerance(solver)
        if solver.needs_qr:
            return None
        if self._is_within(decrement, tolerance, MIN_DECREMENT):
            return StoppingRule.NEWTON_DECREMENT
        if not self._has_stagnated():
            return None
        if self._is_within(
            decrement, STAGNANT_DECREMENT_FACTOR * self._tol, FULL_PRECISION_DECREMENT
        ):
            return StoppingRule.STAGNATION
        return StoppingRule.ROUNDING_ERROR

    def has_logit_drift(self) -> bool:
        """Recomputes the logits, in which large coefficients that cancel leave rounding errors."""
        cached_objective = self._iterate.objective
        self._iterate.recompute_logits()
        drift = abs(self._iterate.objective - cached_objective)
        return not self._is_within(drift, self._tol, MAX_LOGIT_DRIFT)
