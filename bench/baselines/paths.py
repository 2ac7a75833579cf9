"""The peers' L1 paths. Each takes X in column-major form, and returns coefs and intercepts."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import scipy.sparse as sp

MAX_GAP = 1e-6


class Path(NamedTuple):
    coefs: np.ndarray
    intercepts: np.ndarray


class PathPeer(NamedTuple):
    compute: Callable[[Any, np.ndarray, np.ndarray, float, int], Path]
    tolerances: tuple[float, ...]  # the first that reaches MAX_GAP is timed


def to_column_major(X: Any) -> Any:
    if not sp.issparse(X):
        return np.asfortranarray(X)
    X = sp.csc_matrix(X)
    X.indices = X.indices.astype(np.int32)
    X.indptr = X.indptr.astype(np.int32)
    return X


def compute_objectives(X: Any, y: np.ndarray, Cs: np.ndarray, path: Any) -> np.ndarray:
    logits = X @ path.coefs.T + path.intercepts
    losses = np.logaddexp(0, logits) - y[:, None] * logits
    return losses.sum(axis=0) + np.abs(path.coefs).sum(axis=1) / Cs


def _compute_adelie(X: Any, y: np.ndarray, alphas: np.ndarray, tol: float, threads: int) -> Path:
    import adelie

    wrap = adelie.matrix.sparse if sp.issparse(X) else adelie.matrix.dense
    state = adelie.grpnet(
        wrap(X, n_threads=threads),
        adelie.glm.binomial(y),
        lmda_path=alphas,
        tol=tol,
        early_exit=False,
        progress_bar=False,
        n_threads=threads,
    )
    return Path(state.betas.toarray(), state.intercepts)


def _compute_skglm(X: Any, y: np.ndarray, alphas: np.ndarray, tol: float, threads: int) -> Path:
    from skglm import SparseLogisticRegression

    model = SparseLogisticRegression(max_iter=1000, warm_start=True)
    coefs = []
    intercepts = []
    for alpha in alphas:
        model.set_params(alpha=alpha, tol=tol * alpha).fit(X, y)
        coefs.append(model.coef_.ravel().copy())
        intercepts.append(np.ravel(model.intercept_)[0])
    return Path(np.array(coefs), np.array(intercepts))


def _compute_glum(X: Any, y: np.ndarray, alphas: np.ndarray, tol: float, threads: int) -> Path:
    from glum import GeneralizedLinearRegressor

    model = GeneralizedLinearRegressor(
        family="binomial", l1_ratio=1, alpha=list(alphas), alpha_search=True, gradient_tol=tol
    ).fit(X, y)
    return Path(model.coef_path_, model.intercept_path_)


PATH_PEERS = {
    "adelie": PathPeer(
        _compute_adelie, (1e-2, 1e-3, 1e-4, 1e-5, 1e-6, 1e-7, 1e-8, 1e-9, 1e-10, 1e-12)
    ),
    "skglm": PathPeer(_compute_skglm, (1e-2, 3e-3, 1e-3, 1e-4, 1e-5)),
    "glum": PathPeer(_compute_glum, (1e-2, 1e-3, 1e-4, 1e-5, 1e-6)),
}
