"""The sliced, tiled and interleaved kernels, and the error bounds of their float32 path."""

import numpy as np
import pytest
import scipy.sparse as sp
from numpy.testing import assert_allclose, assert_array_equal
from scipy.special import expit

import fastlogit as fl
from fastlogit._config import get_active_config
from fastlogit._matrices.hybrid import HybridSparseMatrix
from fastlogit._matrices.layout import build_layout
from fastlogit._matrices.unpacking import unpack_matrix

UNIT_ROUNDOFF = 2.0**-24
GRADIENT_ROUNDINGS = 68  # as docs/math.md states


def make_matrix(n_rows, row_length, n_columns, unit_fraction, seed=0):
    """Column counts range from n_rows to 1, so the runs have every length. Values are integers."""
    rng = np.random.default_rng(seed)
    size = n_rows * row_length
    columns = (n_columns * rng.random(size) ** 10).astype(np.int32)
    indptr = np.arange(0, size + 1, row_length, dtype=np.int32)
    X = sp.csr_array((np.ones(size, np.float32), columns, indptr), (n_rows, n_columns))
    X.sum_duplicates()
    X.data = np.where(rng.random(X.nnz) < unit_fraction, 1, rng.integers(-3, 4, X.nnz))
    return X.astype(np.float32)


def build_hybrid(X):
    with fl.config_context(backend="auto"):
        matrix = build_layout(get_active_config(), X)
    assert isinstance(matrix, HybridSparseMatrix)
    return matrix


@pytest.mark.parametrize("n_columns", [300, 3000, 300_000])
@pytest.mark.parametrize("unit_fraction", [0, 0.5, 0.999, 1])
def test_integer_products_are_exact(kernels, n_columns, unit_fraction):
    X = make_matrix(9001, 16, n_columns, unit_fraction)
    matrix = build_hybrid(X)
    X = X.astype(np.float64)
    assert (unpack_matrix(matrix) != X).nnz == 0
    rng = np.random.default_rng(1)
    w = rng.integers(-9, 10, n_columns)
    r = rng.integers(-9, 10, X.shape[0]).astype(np.float64)
    logits = np.empty(X.shape[0])
    for dtype in np.float32, np.float64:
        matrix.matvec(w.astype(dtype), logits, 0.5, r)
        assert_array_equal(logits, X @ w + 0.5 + r)
    sums = np.empty(n_columns)
    for squared in False, True:
        matrix.rmatvec(r, sums, squared=squared)
        assert_array_equal(sums, (X * X if squared else X).T @ r)


@pytest.mark.parametrize("n_columns", [300, 300_000])
def test_nearly_binary_data_has_the_size_of_binary_data(n_columns):
    X = make_matrix(20_000, 30, n_columns, 1)
    y = np.arange(X.shape[0]) % 2
    with fl.config_context(backend="auto"):
        binary_size = fl.Objective(X, y).nbytes
        X.data[::5000] = 2
        assert fl.Objective(X, y).nbytes < 1.01 * binary_size


@pytest.mark.parametrize("n_rows", [6000, pytest.param(200_000, marks=pytest.mark.slow)])
def test_float32_error_bounds(kernels, n_rows):
    """Positive terms that are nearly equal make rounding errors accumulate instead of cancel."""
    rng = np.random.default_rng(n_rows)
    X = make_matrix(n_rows, 16, 300_000, 0.5)
    X.data = np.where(X.data == 1, 1, 0.1).astype(np.float32)
    w = (rng.uniform(1, 2, X.shape[1]) / 1000).astype(np.float32)
    with fl.config_context(backend="auto"):
        objective = fl.Objective(X, np.zeros(n_rows))
    loss, gradient = objective(w)
    assert gradient.dtype == np.float32

    X = X.astype(np.float64)
    z = X @ w.astype(np.float64)
    logit_bound = np.diff(X.indptr) * UNIT_ROUNDOFF * z
    expected = X.T @ expit(z) / n_rows
    bound = GRADIENT_ROUNDINGS * UNIT_ROUNDOFF * expected + X.T @ logit_bound / (4 * n_rows)
    assert np.all(abs(gradient - expected) <= bound)
    assert abs(loss - np.logaddexp(0, z).mean()) <= logit_bound.mean()


@pytest.mark.parametrize("weight_scale", [1e-60, 1e60])
def test_float32_mean_with_sample_weights_outside_the_float32_range(backend, weight_scale):
    rng = np.random.default_rng(2)
    X = make_matrix(6000, 16, 300_000, 0.5)
    y = rng.random(6000)
    weight = rng.random(6000)
    w = (rng.normal(size=X.shape[1] + 1) / 10).astype(np.float32)
    options = {"offset": rng.normal(size=6000), "l2": 1e-3, "fit_intercept": True}
    objective = fl.Objective(X, y, sample_weight=weight_scale * weight, **options)
    reference = fl.Objective(X, y, sample_weight=weight, **options)
    w64 = w.astype(np.float64)
    for result, expected in zip(
        (*objective(w), objective.hessp(w, w)),
        (*reference(w64), reference.hessp(w64, w64)),
        strict=True,
    ):
        assert_allclose(result, expected, rtol=1e-6, atol=1e-6 * np.max(np.abs(expected)))


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_interleaved_gradient(kernels, dtype):
    """X is wide enough, and has enough entries for each column, to select interleaving."""
    rng = np.random.default_rng(3)
    X = make_matrix(30_000, 27, 140_000, 0.5)
    y = rng.random(X.shape[0])
    w = (rng.normal(size=X.shape[1]) / 10).astype(dtype)
    w64 = w.astype(np.float64)
    expected = X.T @ (expit(X @ w64) - y) / y.size + 0.1 * w64
    _, gradient = fl.loss_and_grad(w, X, y, l2=0.1, out=w)
    assert_allclose(gradient, expected, rtol=np.finfo(dtype).eps, atol=1e-14)
