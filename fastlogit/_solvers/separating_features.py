"""Names the features by which the classes of an unpenalized fit are separated."""

import bisect

import numpy as np

from fastlogit._solvers import exact
from fastlogit._solvers.convergence import StoppingRule
from fastlogit._solvers.diagonal_model import HessianMoments
from fastlogit._solvers.iterate import Iterate, Problem
from fastlogit._solvers.penalty import Bounds
from fastlogit._solvers.separation import FlatSubspace

MIN_LOADING = 1e-3  # of a standardized feature on flat directions of unit length
REFIT_TOL = 1e-6
REFIT_MAX_ITER = 200


def _compute_feature_norms(vectors: np.ndarray, variances: np.ndarray) -> np.ndarray:
    """For parameter vectors in columns: each standardized feature's effect on the log-odds."""
    n_features, n_logits = variances.shape
    by_feature = vectors[:-n_logits].reshape(n_features, n_logits, vectors.shape[1])
    if n_logits > 1:
        by_feature = by_feature - by_feature.mean(axis=1, keepdims=True)
    return np.sqrt((by_feature**2).sum(axis=(1, 2)) * variances.mean(axis=1))


def _separate_completely(problem: Problem, features: np.ndarray) -> bool:
    size = problem.data_term.size
    limits = np.zeros((size.n_columns, size.n_logits))
    limits[features] = np.inf
    restricted = problem._replace(bounds=Bounds(-limits.ravel(), limits.ravel()))
    start = np.zeros(limits.size + size.n_logits)
    solution = exact.minimize(restricted, start, REFIT_TOL, REFIT_MAX_ITER)
    return solution.stopping_rule is StoppingRule.VANISHED_OBJECTIVE


def _find_separating_prefix(problem: Problem, ranking: np.ndarray) -> np.ndarray:
    """Exponential search, since fits on few features are cheap. All of `ranking` separates."""
    count = 1
    while count < ranking.size and not _separate_completely(problem, ranking[:count]):
        count *= 2
    count = bisect.bisect_left(
        range(ranking.size),
        True,
        lo=count // 2 + 1,
        hi=min(count, ranking.size),
        key=lambda length: _separate_completely(problem, ranking[:length]),
    )
    return ranking[:count]


def find_separating_features(problem: Problem, solution: exact.Solution) -> np.ndarray:
    """The ascending indices of the features whose coefficients have no finite estimate.

    Under complete separation that holds for all features. The result is then as many of the most
    influential ones as are needed to separate the classes.
    """
    n_logits = problem.data_term.size.n_logits
    parameters = solution.parameters
    if not parameters[:-n_logits].any():
        return np.arange(0)
    with np.errstate(all="ignore"):
        origin = Iterate(problem, np.zeros_like(parameters))
        variances = HessianMoments(origin).variances.reshape(-1, n_logits)
        if solution.stopping_rule is StoppingRule.VANISHED_OBJECTIVE:
            ranking = np.argsort(-_compute_feature_norms(parameters[:, None], variances))
            return np.sort(_find_separating_prefix(problem, ranking))
        subspace = FlatSubspace(origin)
        subspace.restrict_to_flat(parameters)
        return np.flatnonzero(_compute_feature_norms(subspace.basis, variances) > MIN_LOADING)
