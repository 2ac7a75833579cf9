"""Problems, input formats and an independent reference for the linear model's loss."""

import tracemalloc

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import sparse

from support.datasets import make_read_only


def make_problem(n_rows, n_columns, seed=0):
    """X holds small integers, which every dtype stores exactly; one row in eight is empty."""
    rng = np.random.default_rng(seed)
    X = rng.integers(-3, 4, (n_rows, n_columns)) * (rng.random((n_rows, n_columns)) < 0.6)
    X[3::8] = 0
    options = {
        "sample_weight": rng.uniform(0.1, 2, n_rows),
        "offset": rng.normal(size=n_rows),
        "l2": 0.3,
        "fit_intercept": True,
    }
    w = rng.normal(size=n_columns + 1) / np.sqrt(n_columns + 1)
    return w, X.astype(np.float64), rng.random(n_rows), options


def compute_reference_loss(
    w, X, y, sample_weight=None, offset=0, l2=0, fit_intercept=False, reduction="mean"
):
    weight = np.ones(len(y)) if sample_weight is None else sample_weight
    weight = weight / weight.sum() if reduction == "mean" else weight
    coefficients = w[:-1] if fit_intercept else w
    intercept = w[-1] if fit_intercept else 0
    z = X @ coefficients + intercept + offset
    residuals = weight * (1 / (1 + np.exp(-z)) - y)
    loss = weight @ (np.logaddexp(0, z) - y * z) + l2 / 2 * coefficients @ coefficients
    grad = X.T @ residuals + l2 * coefficients
    return loss, np.append(grad, residuals.sum()) if fit_intercept else grad


def assert_results_close(result, expected):
    assert result[0] == pytest.approx(expected[0], rel=1e-12)
    assert_allclose(result[1], expected[1], rtol=1e-11, atol=1e-13)


def replace_sparse_arrays(X, sparse_class=sparse.csr_array, **changes):
    """SciPy's constructor would normalize the arrays."""
    X = sparse_class(X)
    for name, change in changes.items():
        setattr(X, name, change(getattr(X, name)))
    return X


def as_int64(array):
    return array.astype(np.int64)


def make_strided(array):
    return array.repeat(2, axis=-1)[..., ::2]


def make_unsorted_with_duplicates(X):
    halves = sparse.csr_array(np.hstack([X, X])[:, ::-1] / 2)
    columns = (2 * X.shape[1] - 1 - halves.indices) % max(X.shape[1], 1)
    return sparse.csr_array((halves.data, columns, halves.indptr), shape=X.shape)


ZERO_COPY_FORMATS = {
    "C": np.ascontiguousarray,
    "Fortran": np.asfortranarray,
    "C float32": lambda X: X.astype(np.float32),
    "Fortran float32": lambda X: X.astype(np.float32, order="F"),
    "some columns": lambda X: np.pad(X, [(0, 0), (1, 2)], constant_values=np.nan)[:, 1:-2],
    "some rows, Fortran": lambda X: np.pad(X.T, [(0, 0), (2, 1)], constant_values=np.nan).T[2:-1],
    "every other row": lambda X: X.astype(np.float32).repeat(2, axis=0)[::2],
    "read-only": make_read_only,
    "frame": pd.DataFrame,
    "CSR": sparse.csr_array,
    "CSR matrix": sparse.csr_matrix,
    "CSR float32": lambda X: sparse.csr_array(X, dtype=np.float32),
    "CSR int64 indices": lambda X: replace_sparse_arrays(X, indices=as_int64, indptr=as_int64),
    "CSR unsorted with duplicates": make_unsorted_with_duplicates,
    "CSC": sparse.csc_array,
    "CSC int64 indices": lambda X: replace_sparse_arrays(
        X, sparse.csc_array, indices=as_int64, indptr=as_int64
    ),
}
INPUT_FORMATS = {
    **ZERO_COPY_FORMATS,
    "strided": make_strided,
    "reversed": lambda X: X[::-1].copy()[::-1],
    "int8": lambda X: X.astype(np.int8),
    "swapped bytes": lambda X: X.astype(X.dtype.newbyteorder()),
    "mixed frame": lambda X: pd.DataFrame(X).astype({0: "Int64"} if X.shape[1] else {}),
    "CSR int8": lambda X: sparse.csr_array(X, dtype=np.int8),
    "CSR strided": lambda X: replace_sparse_arrays(
        X, data=make_strided, indices=make_strided, indptr=make_strided
    ),
    "CSR unsigned indices": lambda X: replace_sparse_arrays(
        X, indices=lambda a: a.astype(np.uint16)
    ),
    "CSR overallocated": lambda X: replace_sparse_arrays(
        X, data=lambda a: np.append(a, 7), indices=lambda a: np.append(a, np.int32(-5))
    ),
    "CSC int8": lambda X: sparse.csc_array(X, dtype=np.int8),
    "COO": sparse.coo_array,
    "BSR": sparse.bsr_array,
}


def measure_peak_memory(function):
    function()  # compiles the kernels
    tracemalloc.start()
    try:
        function()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
