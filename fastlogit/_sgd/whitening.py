"""Running second moments of the frequent features, and the transform that decorrelates them.

The first `rank` features are the pivots of a partial Cholesky factorization. Each later feature is
regressed on the pivots, and its residual is scaled to unit variance.
"""

from typing import Any, NamedTuple, Self

import numpy as np
from scipy.linalg import lapack

CONSTANT_TOLERANCE = 1e-12  # a standard deviation, over the mean, that rounding can account for
JITTER = 1e-12  # the least that is added to the diagonal of a correlation matrix
MIN_VARIANCE = 1e-200  # its reciprocal, times a penalty, must not overflow
WINSORIZING_ROWS = 128
WINSORIZING_DEVIATIONS = 10.0  # in median absolute deviations


class Moments(NamedTuple):
    """Weighted by the rows' curvature. `mean` is 0 for a model with no intercept."""

    mean: np.ndarray
    variances: np.ndarray
    covariances: np.ndarray  # of each feature with each pivot
    sample_size: float  # effective


class Sample(NamedTuple):
    """Rows of the frequent features. The pivots are always dense."""

    pivots: np.ndarray
    others: Any  # an array or a CSR matrix

    def winsorize(self) -> Self:
        """Clip each dense column around its median, by the median of its non-zero deviations."""
        return type(self)(
            *(_winsorize(part) if isinstance(part, np.ndarray) else part for part in self)
        )

    def to_dense(self) -> np.ndarray:
        others = self.others if isinstance(self.others, np.ndarray) else self.others.toarray()
        return np.hstack((self.pivots, others))


def _winsorize(values: np.ndarray) -> np.ndarray:
    columns = np.sort(values[:WINSORIZING_ROWS].T.copy())
    row_count = columns.shape[1]
    median = columns[:, row_count // 2]
    deviations = np.sort(np.abs(columns - median[:, None]))
    middle = (np.count_nonzero(deviations == 0, axis=1) + row_count - 1) // 2
    limit = WINSORIZING_DEVIATIONS * deviations[np.arange(len(columns)), middle]
    limit[limit == 0] = np.inf
    return values.clip(median - limit, median + limit)


def _center_dense(
    values: np.ndarray, weight: np.ndarray, center: bool
) -> tuple[np.ndarray, np.ndarray]:
    """Returns the mean, and the deviations times the root of the weights."""
    mean = values[0] if center else np.zeros(values.shape[1])
    deviations = values - mean  # differences from one row are exact for a constant column
    if center:
        shift = weight @ deviations
        mean = mean + shift
        deviations -= shift
    deviations *= np.sqrt(weight)[:, None]
    return mean, deviations


def compute_moments(sample: Sample, weight: np.ndarray, center: bool) -> Moments:
    weight = weight / weight.sum()
    pivot_mean, pivots = _center_dense(sample.pivots, weight, center)
    others = sample.others
    if isinstance(others, np.ndarray):
        mean, deviations = _center_dense(others, weight, center)
        variances = np.einsum("ij,ij->j", deviations, deviations)
        covariances = deviations.T @ pivots
    else:
        count = others.shape[1]
        entry_weight = np.repeat(weight, np.diff(others.indptr))
        mean = np.bincount(others.indices, entry_weight * others.data, count) * center
        squares = entry_weight * (others.data - mean[others.indices]) ** 2
        zero_weight = 1 - np.bincount(others.indices, entry_weight, count)
        variances = (
            np.bincount(others.indices, squares, count)
            + zero_weight * (zero_weight > 1e-12) * mean**2
        )
        covariances = others.T @ (pivots * np.sqrt(weight)[:, None])  # the pivots are centered
    pivot_covariances = pivots.T @ pivots
    return Moments(
        np.concatenate((pivot_mean, mean)),
        np.concatenate((pivot_covariances.diagonal(), variances)),
        np.concatenate((pivot_covariances, covariances)),
        float(1 / (weight @ weight)),
    )


def merge_moments(old: Moments, new: Moments, max_old_size: float) -> Moments:
    """Pool two samples, counting the old one as at most `max_old_size` rows."""
    old_size = min(old.sample_size, max_old_size)
    fraction = new.sample_size / (old_size + new.sample_size)
    shift = new.mean - old.mean
    between = fraction * (1 - fraction) * shift
    rank = old.covariances.shape[1]
    covariances = (1 - fraction) * old.covariances + fraction * new.covariances
    return Moments(
        old.mean + fraction * shift,
        (1 - fraction) * old.variances + fraction * new.variances + between * shift,
        covariances + np.outer(between, shift[:rank]),
        old_size + new.sample_size,
    )


def add_moments(base: Moments, extra: Moments | None, factor: float = 1.0) -> Moments:
    """Add `factor` times the second moments of `extra`."""
    if extra is None:
        return base
    return base._replace(
        variances=base.variances + factor * extra.variances,
        covariances=base.covariances + factor * extra.covariances,
    )


def add_drift(moments: Moments, history_mean: np.ndarray) -> Moments:
    """A feature with a trend, such as a time, has varied more than a recent sample shows."""
    drift = moments.mean - history_mean
    rank = moments.covariances.shape[1]
    return add_moments(
        moments, Moments(drift, drift * drift, np.outer(drift, drift[:rank]), 0), 1 / 3
    )


def _regularize_variances(
    moments: Moments, mean_squares: np.ndarray, is_sparse: np.ndarray
) -> np.ndarray:
    """Raise the variances that a small sample, or rounding, cannot support."""
    mean, variances, covariances, sample_size = moments
    rank = max(1, covariances.shape[1])
    # The correlations of fewer rows than a few times the rank are nearly singular by chance.
    inflated = variances * (1 + 4 * np.exp(-1.5 * (sample_size / rank) ** 2))
    inflated += mean * mean * np.exp(-sample_size)
    # As many rows again may hold a value that this sample lacks.
    unobserved = np.maximum(mean_squares, mean * mean) / sample_size
    is_constant = variances <= (CONSTANT_TOLERANCE * mean) ** 2
    return (inflated + np.where(is_constant | is_sparse, unobserved, 0)).clip(MIN_VARIANCE)


class Whitening(NamedTuple):
    """The factor L of covariance + ridge·I, and its inverse. Both are stored by pivot column."""

    mean: np.ndarray
    factor: np.ndarray
    inverse: np.ndarray
    residual_std: np.ndarray  # the diagonal of L after the pivots
    penalty_diagonal: np.ndarray  # of the whitened Hessian of ‖coef‖²/2, from the intercept on
    ridge: float

    def whiten(self, gradient: np.ndarray) -> np.ndarray:
        """Both gradients have a row for the intercept, then one for each feature."""
        rank = self.factor.shape[1]
        centered = gradient[1:] - self.mean[:, None] * gradient[0]
        whitened = np.empty_like(gradient)
        whitened[0] = gradient[0]
        np.matmul(self.inverse, centered[:rank], out=whitened[1:])
        whitened[1 + rank :] += centered[rank:] / self.residual_std[:, None]
        return whitened

    def unwhiten(self, step: np.ndarray) -> np.ndarray:
        """The transpose of `whiten`: the change of the coefficients for a whitened step."""
        rank = self.factor.shape[1]
        change = np.empty_like(step)
        change[1 : 1 + rank] = self.inverse.T @ step[1:]
        change[1 + rank :] = step[1 + rank :] / self.residual_std[:, None]
        change[0] = step[0] - self.mean @ change[1:]
        return change


def _factorize(correlations: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The Cholesky factor and its inverse, after the least jitter that makes them exist."""
    if not correlations.size:
        return correlations, correlations
    for attempt in range(9):
        np.fill_diagonal(correlations, 1 + JITTER * 100.0**attempt)
        lower, status = lapack.dpotrf(correlations, lower=True)
        if not status:
            break
    return lower, lapack.dtrtri(lower, lower=True)[0]


def compute_whitening(
    moments: Moments, mean_squares: np.ndarray, is_sparse: np.ndarray, ridge: float
) -> Whitening:
    """`mean_squares` are those of each feature's non-zeros, over all rows."""
    rank = moments.covariances.shape[1]
    std = np.sqrt(_regularize_variances(moments, mean_squares, is_sparse) + ridge)
    correlations = moments.covariances / std[:, None] / std[:rank]
    lower, lower_inverse = _factorize(correlations[:rank])
    loadings = correlations[rank:] @ lower_inverse.T
    # Many features' chance correlations with a pivot would add up to a false direction.
    energy = np.einsum("jk,jk->k", loadings, loadings)
    chance = len(loadings) / moments.sample_size
    loadings *= 1 - chance / np.maximum(energy, chance or 1)
    # A regression on `rank` pivots explains rank / sample_size of any variance by chance.
    min_residual = min(1.0, rank / moments.sample_size) ** 2
    residual = np.sqrt((1 - np.einsum("jk,jk->j", loadings, loadings)).clip(min_residual))
    factor = np.concatenate((lower, loadings)) * std[:, None]
    inverse = np.concatenate((lower_inverse, -loadings @ lower_inverse / residual[:, None]))
    inverse = np.ascontiguousarray(inverse / std[:rank])
    residual_std = residual * std[rank:]
    penalty_diagonal = np.append(0.0, np.einsum("jk,jk->j", inverse, inverse))
    penalty_diagonal[1 + rank :] += residual_std**-2.0
    factor = np.ascontiguousarray(factor)
    return Whitening(moments.mean, factor, inverse, residual_std, penalty_diagonal, ridge)
