"""Detects separation: a direction that increases some rows' margins and decreases none.

Along it the loss has no minimum. Albert and Anderson, "On the existence of maximum likelihood
estimates in logistic regression models", 1984.
"""

import numpy as np

from fastlogit._solvers.damping import CONSTANT_VARIANCE
from fastlogit._solvers.diagonal_model import HessianMoments
from fastlogit._solvers.iterate import Iterate, Problem
from fastlogit._solvers.newton import CURVATURE_CONDITION

CANDIDATE_COLUMN_COUNT = 4
MARGIN_TOLERANCE = 1e-8  # a margin's decrease over the largest change, for an inexact direction
COLLINEAR_EIGENVALUE = 1e-9  # of the columns' correlation matrix
FLAT_CURVATURE = 1e-6  # relative to the same direction's curvature at w = 0
MIN_SUBSPACE_CURVATURE = 1e-12
SUBSPACE_TOLERANCE = 1e-14  # on the Newton decrement, relative to the objective
MAX_SUBSPACE_ITERATIONS = 50
MAX_SUBSPACE_SIZE = 2048  # parameters in an eigendecomposition


def _is_separating(iterate: Iterate, direction: np.ndarray, tolerance: float = 0.0) -> bool:
    """Tests the part of `direction` that neither the penalty nor the bounds oppose."""
    direction = direction.copy()
    iterate.penalty.project_to_recession_cone(iterate.drop_intercepts(direction))
    data_term = iterate.data_term
    data_term.set_direction(direction)
    max_change = data_term.compute_max_logit_change()
    return max_change > 0 and data_term.compute_max_margin_decrease() <= tolerance * max_change


def has_separating_parameters(iterate: Iterate) -> bool:
    """Whether the current parameters classify every row correctly."""
    return _is_separating(iterate, iterate.parameters)


def has_separating_column(iterate: Iterate) -> bool:
    """Whether a column occurs in only one class, or never in one.

    Once its rows are saturated, its gradient equals its first moment. Other gradients tend to 0.
    """
    gradient = iterate.drop_intercepts(iterate.gradient)
    log_ratios = np.abs(np.log(np.abs(gradient / HessianMoments(iterate).first)))
    log_ratios = np.where(iterate.penalty.find_unpenalized(), log_ratios, np.nan)
    for index in np.argsort(log_ratios)[:CANDIDATE_COLUMN_COUNT]:
        direction = np.zeros(iterate.parameters.size)
        direction[index] = -np.sign(gradient[index])
        if _is_separating(iterate, direction):
            return True
    return False


class FlatSubspace:
    """Directions of the unpenalized parameters along which the loss has lost its curvature.

    `basis` has a column for each, over centered columns, with a curvature of 1 at w = 0. It starts
    with all directions. Every method changes the data term's parameters.
    """

    def __init__(self, fitted: Iterate) -> None:
        n_logits = fitted.n_logits
        problem = Problem(fitted.data_term, 0.0, 0.0, fitted.fit_intercept)
        self._fitted = fitted
        self.iterate = Iterate(problem, np.zeros_like(fitted.parameters))
        moments = HessianMoments(self.iterate)
        self._centers = moments.compute_feature_centers()
        if not fitted.fit_intercept:
            self._centers[:] = 0
        hessian = self._compute_hessian()
        diagonal = hessian.diagonal()
        is_eligible = diagonal > CONSTANT_VARIANCE * np.append(moments.second, np.zeros(n_logits))
        is_eligible[:-n_logits] &= fitted.penalty.find_unpenalized()
        is_eligible[:-n_logits] &= fitted.penalty.find_free(fitted.coef)
        is_eligible[-n_logits:] &= fitted.fit_intercept
        scale = np.where(is_eligible, diagonal**-0.5, 0)
        values, vectors = np.linalg.eigh(hessian * scale * scale[:, None])
        is_regular = values > COLLINEAR_EIGENVALUE
        self.basis = scale[:, None] * vectors[:, is_regular] / np.sqrt(values[is_regular])

    def _compute_hessian(self) -> np.ndarray:
        """In the order of a parameter vector."""
        n_features = self._centers.size
        mask = np.ones((self.iterate.n_logits, n_features + 1), bool)
        data_term = self.iterate.data_term
        hessian = data_term.compute_hessian(np.arange(n_features), self._centers, mask, 1.0)
        return hessian.reshape(mask.shape * 2).transpose(1, 0, 3, 2).reshape(hessian.shape)

    def _decompose_hessian(self) -> tuple[np.ndarray, np.ndarray]:
        return np.linalg.eigh(self.basis.T @ self._compute_hessian() @ self.basis)

    def restrict_to_flat(self, parameters: np.ndarray) -> int:
        """Keep the directions that are flat at `parameters`, and return their number."""
        self.iterate.data_term.set_parameters(parameters)
        values, vectors = self._decompose_hessian()
        self.basis = self.basis @ vectors[:, values < FLAT_CURVATURE]
        return self.basis.shape[1]

    def search_separating_direction(self) -> bool:
        """Run Newton's method from 0 within the subspace, until its iterate separates."""
        iterate = self.iterate
        n_logits = iterate.n_logits
        iterate.parameters = np.zeros_like(iterate.parameters)
        iterate.recompute_logits()
        basis = self.basis.copy()  # over uncentered columns
        by_feature = self.basis[:-n_logits].reshape(self._centers.size, n_logits, -1)
        basis[-n_logits:] -= np.einsum("j,jkb->kb", self._centers, by_feature)
        indices = np.arange(iterate.coef.size)
        for _ in range(MAX_SUBSPACE_ITERATIONS):
            values, vectors = self._decompose_hessian()
            gradient = iterate.gradient @ basis @ vectors
            step = -basis @ (vectors @ (gradient / np.maximum(values, MIN_SUBSPACE_CURVATURE)))
            result = iterate.search_and_step(indices, step, CURVATURE_CONDITION)
            if _is_separating(self._fitted, iterate.parameters, MARGIN_TOLERANCE):
                return True
            if result.predicted_decrease <= SUBSPACE_TOLERANCE * iterate.objective:
                break
        return False


def has_separating_subspace(fitted: Iterate) -> bool:
    """For a fit whose objective has converged linearly, a sign that its coefficients diverge.

    A separating direction has no curvature left. A fit along such directions alone either
    classifies every row that they affect, or leaves fewer of them flat.
    """
    # If the test is too costly or inconclusive, report separation only with no penalty or bounds.
    is_unconstrained = fitted.penalty.is_zero and fitted.penalty.is_smooth
    if fitted.parameters.size > MAX_SUBSPACE_SIZE:
        return is_unconstrained
    subspace = FlatSubspace(fitted)
    parameters = fitted.parameters
    previous_dimension = np.inf
    while 0 < (dimension := subspace.restrict_to_flat(parameters)) < previous_dimension:
        if subspace.search_separating_direction():
            return True
        parameters = subspace.iterate.parameters
        previous_dimension = dimension
    return dimension > 0 and is_unconstrained
