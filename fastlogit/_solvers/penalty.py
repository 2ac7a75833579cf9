"""The elastic-net penalty and the bounds: the part of the objective that needs no data.

Its nonsmooth part, the L1 term plus the bounds, is piecewise linear in each coefficient. The
breakpoints are the two bounds, and 0 where the L1 strength is positive.
"""

from typing import NamedTuple

import numpy as np

from fastlogit._linalg.vectors import add_scaled, dot

SNAP_TOLERANCE = 4 * np.finfo(np.float64).eps  # the rounding error of a step that ends on a bound

Strength = float | np.ndarray
"""One value for all coefficients, or one for each."""


class Bounds(NamedTuple):
    """One value for each coefficient, possibly infinite."""

    lower: np.ndarray
    upper: np.ndarray


class Segments(NamedTuple):
    """For each coefficient, an interval on which the nonsmooth part is linear.

    With no bounds, these make up an orthant.
    """

    l1_gradient: np.ndarray
    lower: np.ndarray
    upper: np.ndarray


def select_strength(strength: Strength, indices: np.ndarray | slice) -> Strength:
    return strength[indices] if isinstance(strength, np.ndarray) else strength


def compute_weighted_dot(strength: Strength, a: np.ndarray, b: np.ndarray) -> float:
    if isinstance(strength, np.ndarray):
        return dot(strength * a, b)
    return strength * dot(a, b) if strength else 0.0


def compute_weighted_sum(strength: Strength, values: np.ndarray) -> float:
    if isinstance(strength, np.ndarray):
        return dot(strength, values)
    return strength * values.sum()


def compute_l2_gap_bound(gradient: np.ndarray, l2: Strength) -> float:
    """The bound on the optimality gap that strong convexity gives. `l2` must be positive."""
    if isinstance(l2, np.ndarray):
        return dot(gradient / l2, gradient) / 2
    return dot(gradient, gradient) / (2 * l2)


def _is_any_positive(strength: Strength) -> bool:
    return bool(strength.any() if isinstance(strength, np.ndarray) else strength)


class Penalty:
    """Σ l1·|w| + l2·w²/2 over the coefficients w, which must lie within `bounds`."""

    def __init__(self, l1: Strength, l2: Strength, bounds: Bounds | None = None) -> None:
        self.l1 = l1
        self.l2 = l2
        self.bounds = bounds
        self.has_l1 = _is_any_positive(l1)
        self.has_l2 = _is_any_positive(l2)
        self.is_zero = not (self.has_l1 or self.has_l2)
        self.is_smooth = not self.has_l1 and bounds is None
        self.is_uniform = not isinstance(l1, np.ndarray) and bounds is None

    def restrict_to(self, indices: np.ndarray) -> "Penalty":
        """The penalty on some of the coefficients."""
        if self.is_uniform:
            return self
        bounds = self.bounds and Bounds(self.bounds.lower[indices], self.bounds.upper[indices])
        return Penalty(select_strength(self.l1, indices), select_strength(self.l2, indices), bounds)

    def find_unpenalized(self) -> bool | np.ndarray:
        return self.l1 + self.l2 == 0

    def compute_value(self, coef: np.ndarray) -> float:
        l1_term = compute_weighted_sum(self.l1, np.abs(coef)) if self.has_l1 else 0.0
        return l1_term + compute_weighted_dot(self.l2, coef, coef) / 2

    def add_l2_gradient(self, gradient: np.ndarray, coef: np.ndarray) -> None:
        if isinstance(self.l2, np.ndarray):
            gradient += self.l2 * coef
        elif self.l2:
            add_scaled(gradient, self.l2, coef, out=gradient)

    def find_free(self, coef: np.ndarray) -> np.ndarray:
        """The mask of the coefficients that are not at a breakpoint."""
        is_free = coef != 0
        if not (self.is_uniform and self.has_l1):
            is_free |= self.l1 == 0
        if self.bounds:
            is_free &= (self.bounds.lower < coef) & (coef < self.bounds.upper)
        return is_free

    def find_violations(self, coef: np.ndarray, gradient: np.ndarray) -> np.ndarray:
        """The mask of coefficients whose KKT condition fails. It holds only at breakpoints."""
        if not self.bounds:
            return np.abs(gradient) > self.l1
        right_derivative = gradient + np.where(coef < 0, -self.l1, self.l1)
        left_derivative = gradient + np.where(coef > 0, self.l1, -self.l1)
        can_increase = (coef < self.bounds.upper) & (right_derivative < 0)
        can_decrease = (coef > self.bounds.lower) & (left_derivative > 0)
        return can_increase | can_decrease

    def choose_segments(self, coef: np.ndarray, gradient: np.ndarray) -> Segments:
        """A coefficient at 0 gets the side on which the loss decreases."""
        l1_gradient = self.l1 * np.sign(np.where(coef != 0, coef, -gradient))
        lower = np.where(l1_gradient > 0, 0.0, -np.inf)
        upper = np.where(l1_gradient < 0, 0.0, np.inf)
        if self.bounds:
            np.maximum(lower, self.bounds.lower, out=lower)
            np.minimum(upper, self.bounds.upper, out=upper)
        return Segments(l1_gradient, lower, upper)

    def clip_to_bounds(self, coef: np.ndarray) -> None:
        if self.bounds:
            np.clip(coef, self.bounds.lower, self.bounds.upper, out=coef)

    def snap_to_bounds(self, coef: np.ndarray, previous_coef: np.ndarray) -> None:
        """Remove the rounding error of a step from `previous_coef` that ends on a bound."""
        if self.bounds:
            tolerance = SNAP_TOLERANCE * np.maximum(np.abs(coef), np.abs(previous_coef))
            np.copyto(coef, self.bounds.lower, where=coef - self.bounds.lower <= tolerance)
            np.copyto(coef, self.bounds.upper, where=self.bounds.upper - coef <= tolerance)

    def compute_max_step_size(self, coef: np.ndarray, direction: np.ndarray) -> float:
        """The largest multiple of `direction` that stays within the bounds."""
        if not self.bounds:
            return np.inf
        distances = np.where(direction > 0, self.bounds.upper, self.bounds.lower) - coef
        is_moving = direction != 0
        return float(np.min(distances[is_moving] / direction[is_moving], initial=np.inf))

    def project_to_recession_cone(self, direction: np.ndarray) -> None:
        """Zero the elements along which the penalty grows or a bound is eventually crossed."""
        direction *= self.find_unpenalized()
        if self.bounds:
            limits = np.where(direction > 0, self.bounds.upper, self.bounds.lower)
            direction *= np.isinf(limits)
