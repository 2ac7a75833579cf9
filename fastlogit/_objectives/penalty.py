"""The L2 penalty, and the reduction of a summed loss to a penalized mean or sum."""

from typing import NamedTuple

import numpy as np

from fastlogit._functions.linear_loss import compute_reduction_scale
from fastlogit._linalg.vectors import add_scaled, dot


class L2Penalty(NamedTuple):
    """strength/2 · ‖coef‖², where coef is the first `coefficient_count` elements of the flat w.

    The remaining elements are intercepts, which are not penalized.
    """

    strength: float
    coefficient_count: int

    def compute_value(self, w: np.ndarray) -> float:
        if not self.strength:
            return 0.0
        coef = w.ravel()[: self.coefficient_count]
        return self.strength / 2 * dot(coef, coef)

    def add_gradient(self, gradient: np.ndarray, w: np.ndarray) -> None:
        """Add strength · coef to the contiguous float64 vector `gradient`."""
        if self.strength:
            coef = w.ravel()[: self.coefficient_count].astype(np.float64, copy=False)
            coef_gradient = gradient[: self.coefficient_count]
            add_scaled(coef_gradient, self.strength, coef, out=coef_gradient)

    def add_hessian_diagonal(self, diagonal: np.ndarray) -> None:
        diagonal[: self.coefficient_count] += self.strength


class PenalizedReduction:
    """Converts sums over rows to the objective scale · sum + penalty, and to its derivatives."""

    def __init__(
        self, reduction: str, n_rows: int, total_weight: float, penalty: L2Penalty
    ) -> None:
        self._scale = compute_reduction_scale(reduction, n_rows, total_weight)
        self._penalty = penalty

    def _scale_in_place(self, sums: np.ndarray) -> np.ndarray:
        sums = sums.ravel()
        if self._scale != 1:
            sums *= self._scale
        return sums

    def reduce_loss(self, summed_loss: float, w: np.ndarray) -> float:
        return self._scale * summed_loss + self._penalty.compute_value(w)

    def reduce_gradient(self, sums: np.ndarray, w: np.ndarray) -> np.ndarray:
        """Return scale · sums + l2 · w in the shape and dtype of w. `sums` is overwritten.

        With the vector of a Hessian product as w, the result is the penalized product.
        """
        gradient = self._scale_in_place(sums)
        self._penalty.add_gradient(gradient, w)
        return gradient.astype(w.dtype, copy=False).reshape(w.shape)

    def reduce_hessian_diagonal(self, sums: np.ndarray) -> np.ndarray:
        """`sums` is overwritten."""
        diagonal = self._scale_in_place(sums)
        self._penalty.add_hessian_diagonal(diagonal)
        return diagonal
