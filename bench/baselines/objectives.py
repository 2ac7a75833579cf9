"""The linear model's objective in the peers. A builder does all the set-up for its calls."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import scipy.sparse as sp
from scipy.special import expit

from bench.baselines.elementwise import (
    compile_with_jax,
    compute_jax_loss_and_grad,
    load_library,
)
from bench.workloads import Matrix


class PeerObjective(NamedTuple):
    loss_and_grad: Callable[[np.ndarray], tuple[Any, Any]]
    make_hessp: Callable[[np.ndarray], Callable[[np.ndarray], Any]]  # caches the Hessian at w


def _compute_row_hessians(X: Matrix, w: np.ndarray) -> np.ndarray:
    probabilities = expit(X @ w)
    return probabilities * (1 - probabilities) / len(probabilities)


def _build_from_products(
    X: Matrix,
    y: np.ndarray,
    matvec: Callable,
    rmatvec: Callable,
    logistic_loss_and_grad: Callable,
    to_array: Callable = np.asarray,
) -> PeerObjective:
    labels = to_array(y)

    def compute_loss_and_grad(w: np.ndarray) -> tuple[Any, Any]:
        loss, residuals = logistic_loss_and_grad(labels, matvec(to_array(w)))
        return loss, rmatvec(residuals)

    def make_hessp(w: np.ndarray) -> Callable[[np.ndarray], Any]:
        row_hessians = to_array(_compute_row_hessians(X, w))
        return lambda v: rmatvec(row_hessians * matvec(to_array(v)))

    return PeerObjective(compute_loss_and_grad, make_hessp)


def _build_numpy(X: Matrix, y: np.ndarray, threads: int) -> PeerObjective:
    def compute_loss_and_grad(y: np.ndarray, z: np.ndarray) -> tuple[float, np.ndarray]:
        e = np.exp(-np.abs(z))  # NumPy vectorizes exp and log1p, but not logaddexp
        loss = np.log1p(e).sum() + np.maximum(z, 0).sum() - y @ z
        return loss / len(z), (np.maximum(e, z > 0) / (1 + e) - y) / len(z)

    return _build_from_products(X, y, X.dot, X.T.dot, compute_loss_and_grad)


def _build_sklearn(X: Matrix, y: np.ndarray, threads: int) -> PeerObjective:
    from sklearn._loss import HalfBinomialLoss
    from sklearn.linear_model._linear_loss import LinearModelLoss
    from sklearn.utils._openmp_helpers import _openmp_effective_n_threads as get_thread_count

    loss = LinearModelLoss(HalfBinomialLoss(), fit_intercept=False)
    return PeerObjective(
        lambda w: loss.loss_gradient(w, X, y, n_threads=get_thread_count()),
        lambda w: loss.gradient_hessian_product(w, X, y, n_threads=get_thread_count())[1],
    )


def _build_tabmat(X: Matrix, y: np.ndarray, threads: int) -> PeerObjective:
    import tabmat

    matrix = tabmat.SparseMatrix(sp.csc_matrix(X)) if sp.issparse(X) else tabmat.DenseMatrix(X)
    # tabmat has only the products, so it uses scikit-learn's compiled, multithreaded loss.
    loss_and_grad = load_library("sklearn", threads).functions["logistic_loss_and_grad"]
    return _build_from_products(X, y, matrix.matvec, matrix.transpose_matvec, loss_and_grad)


def _build_torch(X: Matrix, y: np.ndarray, threads: int, peer: str = "torch") -> PeerObjective:
    import torch

    functions, to_tensor = load_library(peer, threads)

    def to_matrix(matrix: Any) -> Any:
        if not sp.issparse(matrix):
            return to_tensor(matrix)
        matrix = matrix.tocsr()  # for X.T, a stored transpose; MKL needs the int32 indices
        arrays = (matrix.indptr, matrix.indices, matrix.data)
        return torch.sparse_csr_tensor(*map(to_tensor, arrays), matrix.shape)

    # torch.compile cannot trace sparse tensors, so only the loss between the products is compiled.
    matvec = to_matrix(X).mv
    rmatvec = to_matrix(X.T).mv
    loss_and_grad = functions["logistic_loss_and_grad"]
    return _build_from_products(X, y, matvec, rmatvec, loss_and_grad, to_tensor)


def _build_jax(X: Matrix, y: np.ndarray, threads: int) -> PeerObjective:
    to_device = load_library("jax", threads).to_array
    matrix = to_device(X)
    labels = to_device(y)

    @compile_with_jax
    def compute_loss_and_grad(w: Any, matrix: Any, labels: Any) -> tuple[Any, Any]:
        loss, residuals = compute_jax_loss_and_grad(labels, matrix @ w)
        return loss, residuals @ matrix

    @compile_with_jax
    def compute_hessp(v: Any, matrix: Any, row_hessians: Any) -> Any:
        return (row_hessians * (matrix @ v)) @ matrix

    def make_hessp(w: np.ndarray) -> Callable[[np.ndarray], Any]:
        row_hessians = to_device(_compute_row_hessians(X, w))
        return lambda v: compute_hessp(v, matrix, row_hessians)

    return PeerObjective(lambda w: compute_loss_and_grad(w, matrix, labels), make_hessp)


OBJECTIVE_BUILDERS = {
    "numpy": _build_numpy,
    "sklearn": _build_sklearn,
    "tabmat": _build_tabmat,
    "torch": _build_torch,
    "torch_compile": partial(_build_torch, peer="torch_compile"),
    "jax": _build_jax,
}
