"""Minimizes a quadratic with a dense Hessian, an L1 penalty and bounds.

Coordinate descent selects the face, on which every coordinate is either fixed or free with a
known sign. A Cholesky factorization then minimizes over that face, whatever its conditioning.
"""

from typing import NamedTuple

import numpy as np

from fastlogit._jit.decorators import serial_kernel
from fastlogit._jit.intrinsics import Pointer, muladd, offset_pointer
from fastlogit._linalg.cholesky import CholeskyFactor
from fastlogit._paths.coordinate_descent import minimize_coordinate

MAX_ROUNDS = 50
MAX_SWEEPS = 50  # in one round
ACCURACY = 1e-9  # a round's decrease, relative to the total


class Quadratic(NamedTuple):
    """gradient·s + s·hessian·s / 2 + Σ l1·|origin + s|, where origin + s is within the bounds."""

    origin: np.ndarray
    gradient: np.ndarray
    hessian: np.ndarray  # with a positive diagonal
    l1: np.ndarray
    lower: np.ndarray
    upper: np.ndarray

    def compute_decrease(self, parameters: np.ndarray) -> float:
        step = parameters - self.origin
        penalty_change = self.l1 @ (np.abs(parameters) - np.abs(self.origin))
        return -float(step @ (self.gradient + 0.5 * (self.hessian @ step)) + penalty_change)


@serial_kernel
def _select_face(size: int, quadratic: Quadratic, parameters: Pointer, gradient: Pointer) -> float:
    """Sweep until the face stays the same. Updates both vectors, and returns the decrease."""
    decrease = 0.0
    for _ in range(MAX_SWEEPS):
        has_face_changed = False
        for index in range(size):
            row = offset_pointer(quadratic.hessian, index * size)
            value = parameters[index]
            l1 = quadratic.l1[index]
            lower = quadratic.lower[index]
            upper = quadratic.upper[index]
            updated = minimize_coordinate(value, gradient[index], row[index], l1, lower, upper)
            if updated == value:
                continue
            step = updated - value
            decrease -= step * (gradient[index] + 0.5 * row[index] * step)
            decrease -= l1 * (abs(updated) - abs(value))
            is_interior = lower < min(value, updated) and max(value, updated) < upper
            has_face_changed |= not is_interior or (l1 > 0 and value * updated <= 0)
            parameters[index] = updated
            for other in range(size):
                gradient[other] = muladd(step, row[other], gradient[other])
        if not has_face_changed:
            break
    return decrease


def _minimize_on_face(quadratic: Quadratic, parameters: np.ndarray, gradient: np.ndarray) -> None:
    """Take Newton steps, each up to the first kink or bound, until one is complete."""
    has_kink = quadratic.l1 > 0
    lower = np.where(has_kink & (parameters >= 0), np.maximum(quadratic.lower, 0), quadratic.lower)
    upper = np.where(has_kink & (parameters <= 0), np.minimum(quadratic.upper, 0), quadratic.upper)
    while (free := np.flatnonzero((lower < parameters) & (parameters < upper))).size:
        values = parameters[free]
        rows = quadratic.hessian.take(free, axis=0)
        slopes = gradient[free] + np.copysign(quadratic.l1[free], values)
        step = CholeskyFactor(rows.take(free, axis=1)).solve(-slopes)
        limits = np.where(step > 0, upper[free], lower[free])
        lengths = np.abs(limits - values) / np.abs(step)
        blocking = lengths.argmin()
        is_blocked = lengths[blocking] < 1
        if is_blocked:
            step *= lengths[blocking]
        parameters[free] = np.minimum(np.maximum(values + step, lower[free]), upper[free])
        gradient += step @ rows
        if not is_blocked:
            return
        parameters[free[blocking]] = limits[blocking]


def minimize_quadratic(quadratic: Quadratic) -> np.ndarray:
    """The minimizer. Its zeros, and its elements at a bound, are exact."""
    parameters = quadratic.origin.copy()
    gradient = quadratic.gradient.copy()
    _select_face(parameters.size, quadratic, parameters, gradient)
    for _ in range(MAX_ROUNDS):
        _minimize_on_face(quadratic, parameters, gradient)
        # The sweeps that check optimality are discarded if they gain nothing: they would leave
        # rounding errors in place of zeros.
        trial = parameters.copy()
        decrease = _select_face(parameters.size, quadratic, trial, gradient)
        if not decrease > ACCURACY * abs(quadratic.compute_decrease(parameters)):
            break
        parameters = trial
    return parameters
