"""The covariance of the scores, which is the middle factor of a sandwich estimator."""

from typing import Any

import numpy as np
from scipy import sparse
from scipy.special import expit, softmax

from fastlogit._matrices.dataset import Rows
from fastlogit._matrices.logits import compute_linear_logits

MAX_BATCH_ELEMENTS = 1 << 22


def _compute_residuals(rows: Rows, parameters: np.ndarray) -> np.ndarray:
    """Each row's unweighted gradient with respect to the logits of all classes but the first."""
    by_logit = parameters.reshape(rows.X.shape[1] + 1, -1).T
    logits = compute_linear_logits(rows.X, by_logit[:, :-1], by_logit[:, -1], rows.offset)
    if logits.ndim == 1:
        return (expit(logits) - rows.y)[:, None]
    residuals = softmax(logits, axis=1)
    residuals[np.arange(len(logits)), rows.y.astype(np.intp)] -= 1
    return residuals[:, 1:]


def _sum_scores_by_cluster(
    X: Any, residuals: np.ndarray, centers: np.ndarray, clusters: np.ndarray
) -> np.ndarray:
    """A row for each run of equal `clusters`: Σ residuals ⊗ (x - centers, 1)."""
    row_count = len(clusters)
    indptr = np.append(np.flatnonzero(np.diff(clusters, prepend=-1)), row_count)
    parts = []
    for logit_residuals in residuals.T:
        summation = sparse.csr_array((logit_residuals, np.arange(row_count), indptr))
        sums = summation @ X
        totals = summation.sum(axis=1)[:, None]
        parts += [(sums.toarray() if sparse.issparse(sums) else sums) - totals * centers, totals]
    return np.hstack(parts)


def compute_score_covariance(
    rows: Rows,
    parameters: np.ndarray,
    row_factors: np.ndarray,
    clusters: np.ndarray,
    centers: np.ndarray,
) -> np.ndarray:
    """Σ s·sᵀ over `clusters`, which are numbered from 0.

    s sums the gradients of a cluster's rows, times their `row_factors`. For each class but the
    first, it has the centered features and then the intercept.
    """
    X = rows.X if isinstance(rows.X, np.ndarray) else rows.X.tocsr()
    residuals = _compute_residuals(rows, parameters) * row_factors[:, None]
    size = residuals.shape[1] * (centers.size + 1)
    covariance = np.zeros((size, size))
    order = np.argsort(clusters, kind="stable")
    batch_size = max(1, MAX_BATCH_ELEMENTS // size)
    partial_score = np.zeros(size)  # of a cluster that continues in the next batch
    for start in range(0, order.size, batch_size):
        stop = start + batch_size
        batch = order[start:stop]
        scores = _sum_scores_by_cluster(X[batch], residuals[batch], centers, clusters[batch])
        scores[0] += partial_score
        partial_score = np.zeros(size)
        if stop < order.size and clusters[order[stop]] == clusters[batch[-1]]:
            partial_score = scores[-1]
            scores = scores[:-1]
        covariance += scores.T @ scores
    return covariance
