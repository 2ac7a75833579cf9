"""Newton's quadratic model in some coefficients and the intercepts, with the classes coupled."""

import abc

import numpy as np
from scipy.linalg import solve_triangular, svd

from fastlogit._linalg.cholesky import MIN_RIDGE, CholeskyFactor
from fastlogit._objectives.gram_root import append_rows
from fastlogit._solvers.damping import (
    MIN_CURVATURE,
    MIN_DIAGONAL,
    TINY,
    VARIANCE_RESOLUTION,
    compute_diagonal_damping,
)
from fastlogit._solvers.diagonal_model import HessianMoments
from fastlogit._solvers.lasso import solve_subproblem

MIN_CURVATURE_RATIO = 1e-32  # of a coefficient's curvature to its value at w = 0
L1_DAMPING = 1e-8  # relative to l1² / objective
GRAM_DAMPING = 1e-13  # relative to the diagonal; covers the Schur complement's rounding error
# Of `QRModel`, whose columns are scaled to a curvature of 1.
QR_DAMPING = 1e-28
NULL_SINGULAR_VALUE = 1e-13  # a smaller one is rounding error, from exactly collinear columns
NULL_SPACE_DAMPING = 1e-18
GRADIENT_NOISE = 2e-16  # a gradient's rounding error, over the square root of the loss


class DenseModel(abc.ABC):
    """The Hessian of the coefficients at `indices` is matrix + rootᵀ·root + couplingᵀ·coupling.

    Eliminating the intercepts removes the last term. With large column means it would round the
    others away, so the terms are never added.
    """

    _matrix: np.ndarray
    _root: np.ndarray
    _coupling: np.ndarray
    _intercept_factor: CholeskyFactor
    _ridge: np.ndarray

    def __init__(
        self, moments: HessianMoments, is_selected: np.ndarray, initial_variances: np.ndarray
    ) -> None:
        """`is_selected` has shape (n_features, n_logits). `initial_variances` are from w = 0."""
        iterate = moments.iterate
        self._iterate = iterate
        self._features = np.flatnonzero(is_selected.any(axis=1))
        self._centers = moments.compute_feature_centers()[self._features]
        # The Hessian's variables: for each logit its selected coefficients, then its intercept.
        self._mask = np.vstack((is_selected[self._features], np.ones(iterate.n_logits, bool))).T
        logits, positions = np.nonzero(self._mask)
        self._is_coef = positions < self._features.size
        self._positions = positions[self._is_coef]
        self.indices = self._features[self._positions] * iterate.n_logits + logits[self._is_coef]
        self._penalty = iterate.penalty.restrict_to(self.indices)
        # A column whose rows are all saturated has no curvature, but its step must stay bounded.
        l1 = self._penalty.l1
        l1_damping = L1_DAMPING * l1 * (l1 / max(iterate.objective, TINY))
        self._min_damping = (
            MIN_CURVATURE_RATIO * initial_variances[self.indices] + l1_damping + MIN_DIAGONAL
        )

    def _choose_reference_class(self, intercept_curvatures: np.ndarray) -> np.ndarray:
        """Only the differences between classes matter, so one intercept stays fixed.

        Returns the Jacobian of the other classes' mean logits with respect to the coefficients.
        """
        n_logits = self._iterate.n_logits
        logits = self.indices % n_logits
        reference = intercept_curvatures.argmax() if n_logits > 1 else -1
        self._free_intercepts = np.flatnonzero(np.arange(n_logits) != reference)
        signs = np.subtract(
            logits == self._free_intercepts[:, None], logits == reference, dtype=float
        )
        return self._centers[self._positions] * signs

    @abc.abstractmethod
    def _compute_gradient(self, intercept_part: np.ndarray | float) -> np.ndarray:
        """The gradient at `indices` less `intercept_part`, without harmful rounding errors."""

    def compute_step(self) -> np.ndarray:
        """For the coefficients at `indices`, then the intercepts."""
        iterate = self._iterate
        coef_count = self.indices.size
        step = np.zeros(coef_count + iterate.n_logits)
        factor = self._intercept_factor
        intercept_rhs = factor.solve_lower(iterate.intercept_gradient[self._free_intercepts])
        if iterate.fit_intercept:
            gradient = self._compute_gradient(intercept_rhs @ self._coupling)
            rows = self._root
        else:
            gradient = self._compute_gradient(0.0)
            rows = np.vstack((self._root, self._coupling))
        if coef_count:
            coef = iterate.parameters[self.indices]
            step[:coef_count] = solve_subproblem(self._matrix, rows, gradient, self._penalty, coef)
        if iterate.fit_intercept:
            intercept_rhs = intercept_rhs + self._coupling @ step[:coef_count]
            step[coef_count + self._free_intercepts] = -factor.solve_upper(intercept_rhs)
        return step

    def compute_ridge_cost(self, step: np.ndarray) -> float:
        """The part of a step's curvature that comes from damping, not from the objective."""
        return float(self._ridge @ step[: self.indices.size] ** 2)


class GramModel(DenseModel):
    """From the Hessian itself. Its ridge hides curvature below 1e-12 of the diagonal."""

    def __init__(
        self,
        moments: HessianMoments,
        is_selected: np.ndarray,
        initial_variances: np.ndarray,
        row_fraction: float,
    ) -> None:
        super().__init__(moments, is_selected, initial_variances)
        iterate = self._iterate
        indices = self.indices
        is_coef = self._is_coef
        self._class_curvatures = moments.second.reshape(is_selected.shape) + TINY
        hessian = iterate.data_term.compute_hessian(
            self._features, self._centers, self._mask, row_fraction
        )
        matrix = hessian[np.ix_(is_coef, is_coef)]
        cross_block = hessian[np.ix_(~is_coef, is_coef)]
        intercept_block = hessian[np.ix_(~is_coef, ~is_coef)]
        del hessian
        second_moments = moments.second[indices]
        damping = matrix.diagonal() + np.minimum(initial_variances[indices], second_moments)
        damping = GRAM_DAMPING * damping + self._min_damping

        # Replace `matrix` by the Schur complement of the intercepts.
        jacobian = self._choose_reference_class(intercept_block.diagonal())
        free = self._free_intercepts
        factor = CholeskyFactor(intercept_block[np.ix_(free, free)] + TINY * np.eye(free.size))
        lower = np.tril(factor.lower)
        scale = factor.scale[:, None]
        eliminated = solve_triangular(
            lower, scale * cross_block[free], lower=True, check_finite=False
        )
        matrix -= eliminated.T @ eliminated
        self._intercept_factor = factor
        self._coupling = eliminated + lower.T @ (jacobian / scale)
        self._root = self._coupling[:0]

        full_variances = np.zeros(indices.size)
        if row_fraction < 1:
            full_variances = moments.variances[indices] - VARIANCE_RESOLUTION * second_moments
        features = None if iterate.fit_intercept else indices // iterate.n_logits
        damping += compute_diagonal_damping(
            matrix.diagonal(), second_moments, full_variances, features
        )
        matrix.flat[:: len(matrix) + 1] += damping + self._penalty.l2
        self._matrix = matrix
        self._ridge = MIN_RIDGE * matrix.diagonal() + MIN_CURVATURE * second_moments

    def _compute_gradient(self, intercept_part: np.ndarray | float) -> np.ndarray:
        """The loss's gradient sums to 0 over classes. A rounding error there would cause drift."""
        iterate = self._iterate
        gradient = iterate.drop_intercepts(iterate.gradient).reshape(-1, iterate.n_logits)
        if iterate.n_logits > 1:
            l2_gradient = (iterate.penalty.l2 * iterate.coef).reshape(gradient.shape)
            errors = (gradient - l2_gradient).sum(axis=1, keepdims=True)
            # In proportion to curvature, since a class with none would turn it into a huge step.
            curvatures = self._class_curvatures
            gradient = gradient - errors * (curvatures / curvatures.sum(axis=1, keepdims=True))
        return gradient.ravel()[self.indices] - intercept_part


class QRModel(DenseModel):
    """From a QR factorization of the weighted rows, which resolves curvature down to 1e-26."""

    def __init__(
        self, moments: HessianMoments, is_selected: np.ndarray, initial_variances: np.ndarray
    ) -> None:
        super().__init__(moments, is_selected, initial_variances)
        iterate = self._iterate
        data_term = iterate.data_term
        root = data_term.compute_hessian_root(self._features, self._centers, self._mask).matrix
        curvatures = (root**2).sum(axis=0)
        intercept_indices = np.flatnonzero(~self._is_coef)
        jacobian = self._choose_reference_class(curvatures[intercept_indices])

        # With the intercepts first, the trailing block is the root of their Schur complement.
        n_intercepts = self._free_intercepts.size
        order = np.append(intercept_indices[self._free_intercepts], np.flatnonzero(self._is_coef))
        damping = QR_DAMPING * curvatures[order] + MIN_DIAGONAL
        damping[n_intercepts:] = 0
        root = append_rows(np.diag(np.sqrt(damping)), root[:, order])
        root *= np.where(root.diagonal() < 0, -1, 1)[:, None]
        leading_block = root[:n_intercepts, :n_intercepts]
        self._intercept_factor = CholeskyFactor(TINY * np.eye(n_intercepts), leading_block)
        self._coupling = root[:n_intercepts, n_intercepts:] + leading_block @ jacobian
        root = root[n_intercepts:, n_intercepts:]

        # Rounding errors are proportional to the columns both before and after centering.
        squared_norms = moments.second[self.indices] + curvatures[self._is_coef] + self._min_damping
        self._norms = np.sqrt(squared_norms)
        full_root = root if iterate.fit_intercept else np.vstack((root, self._coupling))
        _, singular_values, self._singular_vectors = svd(
            full_root / self._norms, full_matrices=False, check_finite=False
        )
        self._is_null = singular_values < NULL_SINGULAR_VALUE
        null_space = self._singular_vectors[self._is_null] * self._norms
        self._root = np.vstack((root, np.sqrt(NULL_SPACE_DAMPING) * null_space))
        self._ridge = QR_DAMPING * squared_norms
        self._matrix = np.diag(self._ridge + self._min_damping + self._penalty.l2)

    def _compute_gradient(self, intercept_part: np.ndarray | float) -> np.ndarray:
        """Drops the loss's derivative along each singular vector where it is only rounding error.

        Divided by a tiny curvature, it would lead to huge coefficients that cancel.
        """
        iterate = self._iterate
        gradient = iterate.gradient[self.indices] - intercept_part
        loss_gradient = gradient - self._penalty.l2 * iterate.parameters[self.indices]
        components = self._singular_vectors @ (loss_gradient / self._norms)
        is_noise = self._is_null | (np.abs(components) < GRADIENT_NOISE * np.sqrt(iterate.loss))
        return gradient - (components * is_noise) @ self._singular_vectors * self._norms
