"""A diagonal approximation of the Hessian, for methods that work on a subset of coefficients."""

from typing import NamedTuple

import numpy as np

from fastlogit._linalg.vectors import dot
from fastlogit._solvers.damping import MIN_DIAGONAL, TINY, VARIANCE_RESOLUTION
from fastlogit._solvers.iterate import Iterate
from fastlogit._solvers.penalty import Segments


class DiagonalModel:
    """A diagonal for centered columns, plus a rank-one term for each logit's mean over the rows.

    Vectors hold the coefficients at `indices`, then the intercepts.
    """

    def __init__(
        self,
        indices: np.ndarray,
        centers: np.ndarray,
        diagonal: np.ndarray,
        total_curvatures: np.ndarray,
        fit_intercept: bool,
    ) -> None:
        self._coef_count = indices.size
        self._n_logits = total_curvatures.size
        self._logit_indices = indices % self._n_logits if self._n_logits > 1 else slice(None)
        self._centers = centers
        self._total_curvatures = total_curvatures
        self._fit_intercept = fit_intercept
        self._inverse_diagonal = 1 / np.maximum(diagonal, MIN_DIAGONAL)
        self._scaled_centers = centers * self._inverse_diagonal

    def _dot_by_logit(self, coef_vector: np.ndarray, vector: np.ndarray) -> np.ndarray:
        if isinstance(self._logit_indices, slice):
            return np.array([dot(coef_vector, vector)])
        products = coef_vector * vector[: self._coef_count]
        return np.bincount(self._logit_indices, products, self._n_logits)

    def _compute_capacitance(self, scaled_centers: np.ndarray) -> np.ndarray:
        """The denominator of the Sherman-Morrison formula, for each logit."""
        return 1 / self._total_curvatures + self._dot_by_logit(scaled_centers, self._centers)

    def compute_mean_logit_gradient(self, gradient: np.ndarray) -> np.ndarray:
        """The part of the gradient that a change of the mean logits removes."""
        if self._fit_intercept:
            return gradient[self._coef_count :]
        capacitance = self._compute_capacitance(self._scaled_centers)
        return self._dot_by_logit(self._scaled_centers, gradient) / capacitance

    def compute_mean_logit_change(self, step: np.ndarray) -> np.ndarray:
        return self._dot_by_logit(self._centers, step) + step[self._coef_count :]

    def set_mean_logit_change(
        self, step: np.ndarray, change: np.ndarray, is_fixed: np.ndarray | None = None
    ) -> None:
        """Correct `step` in place, by the least amount in this model's norm."""
        residual = change - self.compute_mean_logit_change(step)
        if self._fit_intercept:
            step[self._coef_count :] += residual
            return
        scaled_centers = self._scaled_centers
        if is_fixed is not None:
            scaled_centers = scaled_centers * ~is_fixed
        multipliers = residual / self._compute_capacitance(scaled_centers)
        step[: self._coef_count] += scaled_centers * multipliers[self._logit_indices]

    def solve(self, gradient: np.ndarray) -> np.ndarray:
        mean_gradient = self.compute_mean_logit_gradient(gradient)
        step = np.zeros(gradient.size)
        step[: self._coef_count] = (
            gradient[: self._coef_count] * self._inverse_diagonal
            - self._scaled_centers * mean_gradient[self._logit_indices]
        )
        self.set_mean_logit_change(step, mean_gradient / self._total_curvatures)
        return step


class WorkingSet(NamedTuple):
    """The coefficients that are free, or that violate their KKT condition at a breakpoint."""

    indices: np.ndarray
    segments: Segments
    pseudo_gradient: np.ndarray  # with the L1 term's gradient on the segments; then the intercepts
    violations: np.ndarray  # its magnitude for centered columns


class HessianMoments:
    """The curvature-weighted moments of the columns at an iterate.

    `total_curvatures` has an element for each logit, and the other vectors for each coefficient.
    """

    def __init__(self, iterate: Iterate) -> None:
        first, second = iterate.data_term.compute_hessian_moments()
        self.iterate = iterate
        self.total_curvatures = np.maximum(first[-iterate.n_logits :], TINY)
        self.first = iterate.drop_intercepts(first)
        self.second = iterate.drop_intercepts(second)
        self.centers = (self.first.reshape(-1, iterate.n_logits) / self.total_curvatures).ravel()
        self.variances = np.maximum(
            self.second - self.centers * self.first, VARIANCE_RESOLUTION * self.second
        )

    def compute_feature_centers(self) -> np.ndarray:
        """One center for each feature, shared by all logits."""
        by_feature = self.first.reshape(-1, self.iterate.n_logits)
        return by_feature.sum(axis=1) / self.total_curvatures.sum()

    def create_diagonal_model(
        self, indices: np.ndarray, damping: np.ndarray | float = 0.0
    ) -> DiagonalModel:
        iterate = self.iterate
        diagonal = self.variances[indices] + iterate.penalty.restrict_to(indices).l2 + damping
        return DiagonalModel(
            indices, self.centers[indices], diagonal, self.total_curvatures, iterate.fit_intercept
        )

    def find_free_nonempty(self) -> np.ndarray:
        """The mask of free coefficients, without those of empty columns that are already 0."""
        coef = self.iterate.coef
        return self.iterate.penalty.find_free(coef) & ((coef != 0) | (self.second > 0))

    def find_working_set(self) -> WorkingSet:
        iterate = self.iterate
        penalty = iterate.penalty
        coef = iterate.coef
        gradient = iterate.drop_intercepts(iterate.gradient)
        is_free = penalty.find_free(coef)
        if iterate.fit_intercept:
            intercept_gradient = iterate.intercept_gradient
            mean_gradient = intercept_gradient
        else:
            intercept_gradient = np.zeros(iterate.n_logits)
            free = np.flatnonzero(is_free)
            free_gradient = gradient[free] + penalty.restrict_to(free).l1 * np.sign(coef[free])
            model = self.create_diagonal_model(free)
            mean_gradient = model.compute_mean_logit_gradient(free_gradient)
        centered = gradient - (self.centers.reshape(-1, iterate.n_logits) * mean_gradient).ravel()
        indices = np.flatnonzero(is_free | penalty.find_violations(coef, centered))
        centered = centered[indices]
        segments = penalty.restrict_to(indices).choose_segments(coef[indices], centered)
        pseudo_gradient = np.append(gradient[indices] + segments.l1_gradient, intercept_gradient)
        violations = np.abs(centered + segments.l1_gradient)
        return WorkingSet(indices, segments, pseudo_gradient, violations)
