"""The covariance, likelihoods and deviances of an unpenalized fit.

A multinomial model is identified by subtracting the first class's parameters from the others'.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from scipy.optimize import minimize_scalar
from scipy.special import entr

from fastlogit._linalg.cholesky import equilibrate_matrix
from fastlogit._objectives.data_term import DataTerm
from fastlogit._solvers.damping import TINY

MAX_COEFFICIENTS = 4096
SINGULAR_EIGENVALUE = 1e-13  # of the correlation matrix, relative to the largest
CONSTANT_VARIANCE = 1e-24  # relative to the column's second moment
MAX_NULL_SPACE_LOADING = 1e-12  # of an identified parameter, relative to its total loading


class Covariance(NamedTuple):
    """For each class but the first: the features, then the intercept if it is fitted."""

    matrix: np.ndarray  # NaN for an unidentified parameter
    rank: int


class Likelihoods(NamedTuple):
    log_likelihood: float
    null_log_likelihood: float
    deviance: float
    null_deviance: float


class _InverseHessian:
    """The pseudoinverse of the Hessian at the data term's parameters, in factored form.

    `whitening` maps a gradient over centered columns to coordinates in which the Hessian is the
    identity. `loadings` has a row for each fitted parameter, in those coordinates.
    """

    def __init__(self, data_term: DataTerm, fit_intercept: bool) -> None:
        n_features = data_term.size.n_columns
        n_logits = data_term.size.n_logits
        first_moments, second_moments = (
            moments.reshape(-1, n_logits) for moments in data_term.compute_hessian_moments()
        )
        self.centers = np.zeros(n_features)
        if fit_intercept:
            self.centers = first_moments[:-1].sum(axis=1) / max(first_moments[-1].sum(), TINY)
        mask = np.ones((n_logits, n_features + 1), bool)
        if n_logits > 1:
            mask[0, :-1] = False
            second_moments = second_moments[:, 1:]
        hessian = data_term.compute_hessian(np.arange(n_features), self.centers, mask, 1.0)
        if n_logits > 1:
            hessian = hessian[1:, 1:]
        contrast_count = second_moments.shape[1]
        is_fitted = np.tile(np.append(np.ones(n_features, bool), fit_intercept), contrast_count)
        self.fitted_block = np.ix_(is_fitted, is_fitted)
        hessian = hessian[self.fitted_block]

        is_constant = hessian.diagonal() <= CONSTANT_VARIANCE * second_moments.T.ravel()[is_fitted]
        hessian[is_constant] = 0
        hessian[:, is_constant] = 0
        scaled, scale = equilibrate_matrix(hessian)
        scaled[is_constant, is_constant] = 0
        values, vectors = np.linalg.eigh(scaled)
        is_regular = values > SINGULAR_EIGENVALUE * values[-1] * len(values) ** 0.5

        basis = scale[:, None] * vectors
        loadings = basis.copy()
        self.is_unidentified = is_constant.copy()
        if fit_intercept:  # undo the centering
            by_contrast = loadings.reshape(contrast_count, n_features + 1, -1)
            by_contrast[:, -1] -= self.centers @ by_contrast[:, :-1]
            is_unidentified = self.is_unidentified.reshape(contrast_count, -1)
            is_unidentified[:, -1] |= is_unidentified[:, :-1] @ (self.centers != 0)
        squared = loadings**2
        null_space_loadings = squared[:, ~is_regular].sum(axis=1)
        self.is_unidentified |= null_space_loadings > MAX_NULL_SPACE_LOADING * squared.sum(axis=1)
        self.whitening = basis[:, is_regular] / np.sqrt(values[is_regular])
        self.loadings = loadings[:, is_regular] / np.sqrt(values[is_regular])


def compute_covariance(
    data_term: DataTerm,
    parameters: np.ndarray,
    fit_intercept: bool,
    compute_score_covariance: Callable[[np.ndarray], np.ndarray] | None,
) -> Covariance:
    """H⁻¹, or the sandwich estimator H⁻¹·S·H⁻¹ given a function from column centers to S."""
    data_term.set_parameters(parameters)
    inverse = _InverseHessian(data_term, fit_intercept)
    loadings = inverse.loadings
    if compute_score_covariance is None:
        matrix = loadings @ loadings.T
    else:
        scores = compute_score_covariance(inverse.centers)[inverse.fitted_block]
        matrix = loadings @ (inverse.whitening.T @ scores @ inverse.whitening) @ loadings.T
        matrix = (matrix + matrix.T) / 2
        np.fill_diagonal(matrix, matrix.diagonal().clip(0))
    matrix[inverse.is_unidentified] = np.nan
    matrix[:, inverse.is_unidentified] = np.nan
    return Covariance(matrix, loadings.shape[1])


def compute_standard_errors(covariance: np.ndarray, n_logits: int) -> np.ndarray:
    """A row for each logit. Multinomial parameters are taken to sum to 0 over the classes."""
    if n_logits == 1:
        return np.sqrt(covariance.diagonal())[None]
    size = len(covariance) // (n_logits - 1)
    by_feature = covariance.reshape(n_logits - 1, size, n_logits - 1, size).diagonal(0, 1, 3)
    centering = (np.eye(n_logits) - 1 / n_logits)[:, 1:]
    return np.sqrt(np.einsum("ka,abj,kb->kj", centering, by_feature, centering).clip(0))


def _compute_null_loss(data_term: DataTerm, fit_intercept: bool, class_totals: np.ndarray) -> float:
    """With the offset, and with the best constant logits if the model can represent them."""
    n_logits = data_term.size.n_logits
    parameters = np.zeros((data_term.size.n_columns + 1) * n_logits)
    data_term.set_parameters(parameters)
    # An added intercept is unidentified if the columns span a constant, as a one-hot field does.
    has_constant = fit_intercept or _InverseHessian(data_term, True).is_unidentified[-1]
    if n_logits > 1:  # which allows no offset
        total = class_totals.sum()
        return total * (entr(class_totals / total).sum() if has_constant else math.log(n_logits))
    direction = np.zeros_like(parameters)
    direction[-1] = 1
    data_term.set_direction(direction)
    if not has_constant:
        return data_term.evaluate_step(0.0)[0]
    return minimize_scalar(lambda intercept: data_term.evaluate_step(intercept)[0]).fun


def compute_likelihoods(
    data_term: DataTerm, parameters: np.ndarray, fit_intercept: bool, class_totals: np.ndarray
) -> Likelihoods:
    data_term.set_parameters(parameters)
    loss, _ = data_term.compute_loss_and_gradient()
    saturated_loss = data_term.compute_saturated_loss() if data_term.size.n_logits == 1 else 0.0
    null_loss = float(_compute_null_loss(data_term, fit_intercept, class_totals))
    return Likelihoods(
        log_likelihood=-loss,
        null_log_likelihood=-null_loss,
        deviance=max(2 * (loss - saturated_loss), 0.0),
        null_deviance=max(2 * (null_loss - saturated_loss), 0.0),
    )
