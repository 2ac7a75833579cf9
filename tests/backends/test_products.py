"""The kernels that multiply a CSR matrix by a matrix of several columns."""

import numpy as np
import pytest
import scipy.sparse as sp
from numpy.testing import assert_array_equal

from fastlogit._backends.contract import ABSENT, INVALID_STRUCTURE, CsrStorage
from fastlogit._config import get_active_config

GUARD_SIZE = 16
SENTINEL = 0.5


def make_matrix(n_columns=300, index_dtype=np.int32, value_dtype=np.float64):
    """Unsorted rows with duplicates: empty, short, and longer than a chunk.

    Small integer values make every product exact.
    """
    rng = np.random.default_rng(0)
    lengths = np.r_[0, 0, rng.integers(0, 12, 400), 2500, 0, 1024, [0] * 300, 1024, 1, 0]
    indptr = np.r_[0, lengths.cumsum()].astype(np.int64 if index_dtype == np.int64 else np.int32)
    indices = rng.integers(0, n_columns, indptr[-1])
    indices[[0, -1]] = n_columns - 1
    values = rng.integers(-4, 5, indptr[-1]).astype(value_dtype) if value_dtype else ABSENT
    return CsrStorage(len(lengths), n_columns, values, indices.astype(index_dtype), indptr)


def run_with_guards(kernel, output_size, *args):
    """Run a kernel on a non-zero output, and check that it writes nothing outside it."""
    memory = np.full(output_size + 2 * GUARD_SIZE, SENTINEL)
    output = memory[GUARD_SIZE:-GUARD_SIZE]
    status = get_active_config().run_kernel(10**6, kernel, *args, output).status
    assert (memory[:GUARD_SIZE] == SENTINEL).all() and (memory[-GUARD_SIZE:] == SENTINEL).all()
    return output, status


def check_products(X, width):
    config = get_active_config()
    rng = np.random.default_rng(width)
    W = rng.integers(-9, 9, (X.n_columns, width)).astype(float)
    R = rng.integers(-9, 9, (X.n_rows, width)).astype(float)
    bounds = np.array([0, 150, 150, 403, X.n_rows])

    def make_reference(power):
        values = X.values**power if X.values.size else np.ones(X.indices.size)
        arrays = values, X.indices.astype(int), X.indptr
        return sp.csr_array(arrays, shape=(X.n_rows, X.n_columns))

    out, status = run_with_guards(config.kernels.csr_matmul, R.size, X, bounds, W, width)
    assert status == 0
    assert_array_equal(out.reshape(R.shape), make_reference(1) @ W)
    for squared in (False, True):
        arguments = X, bounds, R, width, squared
        partials, status = run_with_guards(config.kernels.csr_rmatmul, 4 * W.size, *arguments)
        assert status == 0
        total = np.empty(W.size)
        config.run_kernel(1, config.kernels.reduce_gradients, partials, 1.0, 0.0, total, total)
        assert_array_equal(total.reshape(W.shape), make_reference(2 if squared else 1).T @ R)


def test_every_panel_width(kernels):
    X = make_matrix()
    for width in [*range(1, 68), 100, 131]:
        check_products(X, width)


@pytest.mark.parametrize(
    "index_dtype, value_dtype", [(np.int32, np.float64), (np.int64, np.float32), (np.int32, None)]
)
def test_dtypes_with_prefetching(kernels, index_dtype, value_dtype):
    for width in (3, 20):
        check_products(make_matrix(40_000, index_dtype, value_dtype), width)


def test_no_entries(kernels):
    X = make_matrix()
    check_products(X._replace(values=ABSENT, indices=X.indices[:0], indptr=0 * X.indptr), 5)


@pytest.mark.parametrize(
    "field, position, value",
    [
        ("indices", 5000, 300),
        ("indices", 0, -1),
        ("indices", -1, 2**31 - 1),
        ("indptr", 0, -1),
        ("indptr", 200, 3),
        ("indptr", -1, 10**6),
    ],
)
def test_invalid_structure_is_reported(kernels, field, position, value):
    backend = get_active_config().kernels
    X = make_matrix()
    getattr(X, field)[position] = value
    W = np.ones((X.n_columns, 3))
    R = np.ones((X.n_rows, 3))
    bounds = np.array([0, X.n_rows])
    _, status = run_with_guards(backend.csr_matmul, R.size, X, bounds, W, 3)
    assert status == INVALID_STRUCTURE
    _, status = run_with_guards(backend.csr_rmatmul, W.size, X, bounds, R, 3, False)
    assert status == INVALID_STRUCTURE
