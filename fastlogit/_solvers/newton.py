"""Newton's method with a dense Hessian, which no scale or correlation of the columns can slow.

With an L1 penalty or bounds it is a proximal Newton method on a working set: Lee, Sun and Saunders,
"Proximal Newton-type methods for minimizing composite functions", 2014.
"""

from collections import deque

import numpy as np

from fastlogit._solvers.cost_model import SizeLimits, is_qr_affordable, plan_newton_step
from fastlogit._solvers.damping import TINY
from fastlogit._solvers.dense_model import DenseModel, GramModel, QRModel
from fastlogit._solvers.diagonal_model import HessianMoments
from fastlogit._solvers.iterate import Iterate

MIN_WORKING_SET_GROWTH = 200  # coefficients in one step; a smaller problem needs no working set
CURVATURE_CONDITION = 0.2
EXTRAPOLATION_CURVATURE_CONDITION = 0.05
MAX_EXTRAPOLATION = 1e4  # in lengths of the last two steps
MIN_ZIGZAG_ITERATIONS = 8

# Ratios of one step's decrease to the next step's.
ZIGZAG_RATIO = 2  # below this, an extended step is a sign of zigzagging
SAMPLE_GROWTH_RATIO = 8  # below this, the Hessian's sample is too small
LINEAR_RATIO = 100  # below this, convergence is linear, as it is toward infinite coefficients
QUADRATIC_RATIO = 1e4  # above this, convergence is quadratic, as it is near a finite minimum
# The relative decreases at which those two are reliable.
MIN_LINEAR_DECREASE = 1e-15
MAX_LINEAR_DECREASE = 1e-8
MIN_QUADRATIC_DECREASE = 1e-12

# A ridge's cost, over the predicted decrease.
NOTICEABLE_RIDGE_COST = 1e-6  # the ridge may hide a direction with a large decrease
DOMINANT_RIDGE_COST = 1e-2  # the ridge, not the data, limits the step
RIDGE_COST_NOISE = 1e-20  # over the objective; exactly collinear columns account for this much


class NewtonSolver:
    """Starts with a `GramModel`, and switches to a `QRModel` once the ridge limits its steps."""

    def __init__(self, iterate: Iterate, use_all_rows: bool, limits: SizeLimits) -> None:
        """Unless `use_all_rows`, a large Hessian comes from a sample, which grows on demand."""
        self.use_all_rows = use_all_rows
        self.is_converging_linearly = False
        self.is_zigzagging = False
        self.may_underestimate_gap = False
        self.needs_qr = False  # for the next step
        self.uses_qr = False
        self._iterate = iterate
        self._limits = limits
        self._sample_growth = 1
        self._row_fraction = 1.0
        self._relative_decrease = np.inf
        self._step_size = 1.0
        self._iteration_count = 0
        self._past_parameters: deque[np.ndarray] = deque(maxlen=2)
        is_warm_start = iterate.coef.any()
        if is_warm_start:
            iterate.data_term.set_parameters(np.zeros_like(iterate.parameters))
        self._initial_variances = HessianMoments(iterate).variances
        if is_warm_start:
            iterate.recompute_logits()

    def _select_coefficients(self, moments: HessianMoments) -> np.ndarray:
        """The mask of the free coefficients, and of the violators that predict most decrease."""
        iterate = self._iterate
        if iterate.penalty.is_smooth or iterate.coef.size <= MIN_WORKING_SET_GROWTH:
            return (iterate.coef != 0) | (moments.second > 0)
        is_selected = moments.find_free_nonempty()
        indices, _, _, violations = moments.find_working_set()
        curvatures = moments.variances[indices] + iterate.penalty.restrict_to(indices).l2
        decreases = violations**2 / curvatures * ~is_selected[indices]
        growth = max(MIN_WORKING_SET_GROWTH, is_selected.sum() // 4)
        is_selected[indices[np.argsort(-decreases)[:growth]]] = True
        return is_selected

    def _extrapolate(self) -> None:
        """Search along the sum of the last two steps, as in the method of parallel tangents.

        Nearly collinear columns, such as a total and its parts in float32, leave a direction whose
        curvature the ridge hides. Newton's steps alone would zigzag along it thousands of times.
        This serves problems that are too large for a `QRModel`.
        """
        iterate = self._iterate
        if len(self._past_parameters) == 2:
            coef = iterate.coef
            indices = np.flatnonzero((coef != 0) & iterate.penalty.find_free(coef))
            change = iterate.parameters - self._past_parameters[0]
            step = np.append(change[indices], change[-iterate.n_logits :])
            penalty = iterate.penalty.restrict_to(indices)
            step *= min(1.0, penalty.compute_max_step_size(coef[indices], change[indices]))
            iterate.search_and_step(
                indices, step, EXTRAPOLATION_CURVATURE_CONDITION, MAX_EXTRAPOLATION
            )
        self._past_parameters.append(iterate.parameters.copy())

    def _build_model(self, moments: HessianMoments, is_selected: np.ndarray) -> DenseModel:
        if self.uses_qr:
            self._row_fraction = 1.0
            return QRModel(moments, is_selected, self._initial_variances)
        coef_count = int(is_selected.sum())
        use_all_rows = self.use_all_rows or coef_count > self._limits.hessian
        plan = plan_newton_step(self._iterate.data_term.size, coef_count, use_all_rows)
        self._row_fraction = min(1.0, plan.row_fraction * self._sample_growth)
        return GramModel(moments, is_selected, self._initial_variances, self._row_fraction)

    def take_step(self) -> float:
        """Returns the predicted decrease, which is the Newton decrement."""
        if self.is_zigzagging and not (self.uses_qr or self.needs_qr):
            self._extrapolate()
        iterate = self._iterate
        moments = HessianMoments(iterate)
        is_selected = self._select_coefficients(moments).reshape(-1, iterate.n_logits)
        coef_count = int(is_selected.sum())
        size = iterate.data_term.size
        can_use_qr = coef_count <= self._limits.qr and is_qr_affordable(size, coef_count)
        self.uses_qr = can_use_qr and (self.uses_qr or self.needs_qr)
        model = self._build_model(moments, is_selected)
        step = model.compute_step()
        step_size, decrease = iterate.search_and_step(model.indices, step, CURVATURE_CONDITION)
        self._record_step(step_size, decrease / max(iterate.objective, TINY))

        ridge_cost = model.compute_ridge_cost(step)
        is_ridge_noticeable = ridge_cost > NOTICEABLE_RIDGE_COST * decrease
        self.may_underestimate_gap = self.is_zigzagging or is_ridge_noticeable
        max_cost = max(DOMINANT_RIDGE_COST * decrease, RIDGE_COST_NOISE * iterate.objective)
        is_limited_by_ridge = self.is_zigzagging or ridge_cost > max_cost
        self.needs_qr = is_limited_by_ridge and can_use_qr and not self.uses_qr
        return decrease

    def _record_step(self, step_size: float, decrease: float) -> None:
        """Classify the rate of convergence. `decrease` is relative to the objective."""
        previous = self._relative_decrease
        if self._row_fraction < 1 and (step_size < 1 or decrease > previous / SAMPLE_GROWTH_RATIO):
            self._sample_growth *= 2
        min_quadratic = max(QUADRATIC_RATIO * decrease, MIN_QUADRATIC_DECREASE)
        if self._step_size == 1 and previous > min_quadratic:
            self.is_converging_linearly = False
        elif max(previous / LINEAR_RATIO, MIN_LINEAR_DECREASE) < decrease < MAX_LINEAR_DECREASE:
            self.is_converging_linearly = True
        self._iteration_count += 1
        if self._iteration_count >= MIN_ZIGZAG_ITERATIONS and step_size > 1:
            self.is_zigzagging |= decrease > previous / ZIGZAG_RATIO
        self._step_size = step_size
        self._relative_decrease = decrease
