"""`Objective` on matrices large enough to select each layout."""

import pickle
from concurrent.futures import ThreadPoolExecutor
from functools import cache

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse
from scipy.special import expit, softmax
from support.linear_model import (
    assert_results_close,
    compute_reference_loss,
    measure_peak_memory,
)

import fastlogit as fl
from fastlogit._backends.contract import CsrStorage
from fastlogit._matrices.hybrid import HybridSparseMatrix


def make_matrix(lengths, n_columns, skew=1, values="float64", seed=0):
    """A `skew` of 1 draws columns uniformly, and a larger one favors a few."""
    rng = np.random.default_rng(seed)
    indptr = np.append(0, np.cumsum(lengths)).astype(np.int32)
    ranks = (n_columns * rng.random(indptr[-1]) ** skew).astype(np.int64)
    columns = (ranks * 7919 % n_columns).astype(np.int32)
    X = sparse.csr_array((np.ones(ranks.size), columns, indptr), (len(lengths), n_columns))
    X.sum_duplicates()
    X.data = {
        "ones": np.ones(X.nnz),
        "collisions": np.where(rng.random(X.nnz) < 1 / 5000, 2.0, 1.0),
        "counts": rng.integers(1, 5, X.nnz) * 1.0,
        "float32": rng.normal(size=X.nnz).astype(np.float32),
        "float64": rng.normal(size=X.nnz),
    }[values]
    return X


# Each matrix, and its expected layout.
MATRICES = {
    "small": (lambda: make_matrix(np.full(300, 9), 500), "csr"),
    "dense": (lambda: make_matrix(np.full(9000, 30), 40).toarray(), "dense"),
    "dense fortran": (lambda: make_matrix(np.full(9000, 30), 40).toarray("F"), "dense"),
    "nearly full": (lambda: make_matrix(np.full(4000, 80), 30), "dense"),
    "mostly zero": (lambda: make_matrix(np.full(5000, 20), 600).toarray(), "frequent"),
    "mostly zero fortran": (
        lambda: make_matrix(np.full(300, 9), 500, 1, "float32").toarray("F"),
        "csr",
    ),
    "few columns": (lambda: make_matrix(np.full(9000, 23), 300), "frequent"),
    "few columns, short rows": (
        lambda: make_matrix(np.full(50_000, 2), 300, 1, "ones"),
        "frequent",
    ),
    "uniform columns": (lambda: make_matrix(np.full(9000, 20), 50_000), "csr"),
    "uniform ones": (lambda: make_matrix(np.full(9000, 20), 50_000, 1, "ones"), "csr"),
    **{
        f"skewed {values}": (
            lambda v=values: make_matrix(np.full(9000, 30), 200_000, 12, v),
            "hybrid",
        )
        for values in ("ones", "collisions", "counts", "float32", "float64")
    },
    "wide": (lambda: make_matrix(np.full(9000, 20), 400_000), "tiles"),
    "wide ones": (lambda: make_matrix(np.full(9000, 20), 400_000, 1, "ones"), "tiles"),
    "wide counts": (lambda: make_matrix(np.full(9000, 20), 400_000, 1, "counts"), "tiles"),
    "few long rows": (lambda: make_matrix(np.full(40, 3000), 1_500_000), None),
    "huge rows": (
        lambda: make_matrix(np.r_[np.full(3, 40_000), np.full(9000, 5)], 300_000, 3),
        None,
    ),
    "empty rows": (lambda: make_matrix(40 * (np.arange(50_000) % 20 == 7), 200_000, 8), None),
}
SPARSE_CASES = ["small", "nearly full", "few columns", "uniform ones", "skewed ones", "wide"]


@cache
def make_case(name):
    X = MATRICES[name][0]()
    rng = np.random.default_rng(1)
    n_rows, n_columns = X.shape
    weight = rng.uniform(0, 2, n_rows) * (rng.random(n_rows) < 0.9)
    options = {"sample_weight": weight, "offset": rng.normal(size=n_rows), "l2": 1e-3}
    w = rng.normal(size=n_columns + 1) / 5
    return w, X, rng.random(n_rows), {**options, "fit_intercept": True}


def get_layout_name(objective):
    matrix = objective._loss_function.matrix
    if not isinstance(matrix, HybridSparseMatrix):
        return "csr" if isinstance(matrix.storage, CsrStorage) else "dense"
    return (
        ("hybrid" if matrix.rare.packed_indices.size else "frequent")
        if matrix.columns.size
        else "tiles"
    )


def evaluate_all_methods(objective, w):
    return *objective(w), objective.loss(w), objective.hessp(w, w), objective.hessian(w).diagonal()


def assert_matches_reference(objective, w, X, y, options):
    X = X.astype(np.float64)
    weight = options["sample_weight"]
    change = X @ w[:-1] + w[-1]
    z = change + options["offset"]
    h = weight / weight.sum() * expit(z) * expit(-z)
    l2 = options["l2"]
    loss, grad, loss_only, product, diagonal = evaluate_all_methods(objective, w)
    assert_results_close((loss, grad), compute_reference_loss(w, X, y, **options))
    assert loss_only == pytest.approx(loss, rel=1e-13)
    assert_allclose(product, np.append(X.T @ (h * change) + l2 * w[:-1], h @ change), 1e-10, 1e-14)
    assert_allclose(diagonal, np.append((X * X).T @ h + l2, h.sum()), rtol=1e-11)


@pytest.mark.parametrize("name", MATRICES)
def test_layout_matches_reference(name, backend):
    w, X, y, options = make_case(name)
    objective = fl.Objective(X, y, **options)
    assert_matches_reference(objective, w, X, y, options)
    if backend != "numpy" and MATRICES[name][1]:
        assert get_layout_name(objective) == MATRICES[name][1]
    if sparse.issparse(X):
        assert objective.nbytes <= X.data.nbytes + X.indices.nbytes + X.indptr.nbytes


@pytest.mark.parametrize("name", ["few columns", "uniform ones", "skewed counts", "wide ones"])
def test_float32_coefficients_with_default_options(name, backend):
    w, X, y, _ = make_case(name)
    w = w[1:].astype(np.float32)
    loss, grad = fl.Objective(X, y)(w)
    expected = compute_reference_loss(w.astype(np.float64), X, y)
    assert grad.dtype == np.float32
    assert loss == pytest.approx(expected[0], rel=1e-12)
    assert_allclose(grad, expected[1], rtol=1e-6, atol=1e-10)


@pytest.mark.parametrize("builder, loader", [("auto", "numpy"), ("numpy", "auto")])
@pytest.mark.parametrize("name", [*SPARSE_CASES, "skewed float32", "skewed float64"])
def test_pickle_loads_under_any_backend(name, builder, loader):
    w, X, y, options = make_case(name)
    with fl.config_context(backend=builder, threads=3):
        saved = pickle.dumps(fl.Objective(X, y, **options))
    with fl.config_context(backend=loader):
        assert_matches_reference(pickle.loads(saved), w, X, y, options)


def make_non_canonical(X, duplicate_count):
    """The same matrix with reversed rows, entries split in two, and stale format flags."""
    order = np.lexsort((-X.indices, np.repeat(np.arange(X.shape[0]), np.diff(X.indptr))))
    counts = np.where(np.arange(X.nnz) >= X.nnz - duplicate_count, 2, 1)
    non_canonical = sparse.csr_array(X.shape)
    non_canonical.data = (X.data[order] / counts).repeat(counts)
    non_canonical.indices = X.indices[order].repeat(counts)
    non_canonical.indptr = np.append(0, counts.cumsum())[X.indptr].astype(np.int32)
    non_canonical.has_sorted_indices = non_canonical.has_canonical_format = True
    return non_canonical


@pytest.mark.parametrize("duplicate_count", [0, 1, 10**6])
@pytest.mark.parametrize("name", [*SPARSE_CASES, "huge rows"])
def test_unsorted_rows_and_duplicates(name, duplicate_count):
    w, X, y, options = make_case(name)
    non_canonical = make_non_canonical(X, duplicate_count)
    arrays = [
        array.copy() for array in (non_canonical.data, non_canonical.indices, non_canonical.indptr)
    ]
    assert_matches_reference(fl.Objective(non_canonical, y, **options), w, X, y, options)
    for now, before in zip(
        (non_canonical.data, non_canonical.indices, non_canonical.indptr), arrays, strict=True
    ):
        assert_array_equal(now, before)


@pytest.mark.parametrize("name", SPARSE_CASES)
def test_entries_beyond_nnz_are_ignored(name):
    w, X, y, options = make_case(name)
    overallocated = X.copy()
    overallocated.data = np.append(X.data, np.nan)
    overallocated.indices = np.append(X.indices, np.int32(-5))
    assert_matches_reference(fl.Objective(overallocated, y, **options), w, X, y, options)


@pytest.mark.parametrize("name", SPARSE_CASES)
def test_sparse_x_is_copied(name):
    w, X, y, options = make_case(name)
    X_input = X.copy()
    objective = fl.Objective(X_input, y, **options)
    for array in X_input.data, X_input.indices, X_input.indptr:
        array[:] = 2**30
    assert_matches_reference(objective, w, X, y, options)


@pytest.mark.parametrize(
    "field, value",
    [("indices", -1), ("indices", 2**30), ("indptr", -(2**30)), ("indptr", 2**30), ("indptr", 0)],
)
@pytest.mark.parametrize("name", SPARSE_CASES)
def test_invalid_structure_raises(name, field, value):
    _, X, y, _ = make_case(name)
    for corrupt, n_classes in (X.copy(), None), (X.copy(), 3), (X.tocsc(), None):
        array = getattr(corrupt, field)
        array[array.size // 2] = value
        with pytest.raises(ValueError, match=f"X.{field}"):
            fl.Objective(corrupt, y > 0.5, n_classes=n_classes)


@pytest.mark.parametrize("name", ["dense", "few columns", "skewed float64", "wide"])
def test_results_are_bitwise_identical_across_thread_counts(name, fast_backend):
    w, X, y, options = make_case(name)
    results = []
    for threads in 1, 2, 5, 16:
        with fl.config_context(backend=fast_backend, threads=threads):
            results.append(evaluate_all_methods(fl.Objective(X, y, **options), w))
    for result in results[1:]:
        for value, first in zip(result, results[0], strict=True):
            assert_array_equal(value, first)


@pytest.mark.parametrize("name", ["dense", "uniform columns", "skewed float64"])
def test_concurrent_calls(name, fast_backend):
    w, X, y, options = make_case(name)
    objective = fl.Objective(X, y, **options)

    def evaluate_scaled(factor):
        with fl.config_context(backend=fast_backend, threads=2):
            return np.hstack(evaluate_all_methods(objective, factor * w))

    expected = [evaluate_scaled(factor) for factor in range(3)]
    with ThreadPoolExecutor(4) as pool:
        for number, result in enumerate(pool.map(evaluate_scaled, [0, 1, 2] * 4)):
            assert_array_equal(result, expected[number % 3])


@pytest.mark.parametrize("name", ["dense", "few columns", "skewed float32"])
def test_multiclass_gradient_and_hessian_diagonal(name, backend):
    _, X, _, _ = make_case(name)
    rng = np.random.default_rng(2)
    W = rng.normal(size=(X.shape[1], 5)) / 5
    y = rng.integers(0, 5, X.shape[0])
    X_input = make_non_canonical(X, 1) if sparse.issparse(X) else X
    objective = fl.Objective(X_input, y, reduction="sum", n_classes=5)
    X = X.astype(np.float64)
    P = softmax(X @ W, axis=1)
    assert_allclose(objective(W)[1], X.T @ (P - np.eye(5)[y]), atol=1e-9)
    assert_allclose(objective.hessian(W).diagonal(), ((X * X).T @ (P - P * P)).ravel(), atol=1e-9)


@pytest.mark.parametrize("duplicate_count", [None, 1])
@pytest.mark.parametrize(
    "name", ["few columns", "uniform columns", "skewed float32", "wide", "few long rows"]
)
def test_peak_memory_of_construction(name, duplicate_count):
    _, X, y, _ = make_case(name)
    X = make_non_canonical(X, duplicate_count) if duplicate_count else X
    size = X.data.nbytes + X.indices.nbytes + X.indptr.nbytes
    assert measure_peak_memory(lambda: fl.Objective(X, y)) <= 1.5 * size


@pytest.mark.parametrize("n_columns, skew", [(100_000, 1), (2_000_000, 1), (2_000_000, 12)])
def test_peak_memory_of_call_with_many_threads(n_columns, skew):
    X = make_matrix(np.full(50_000, 30), n_columns, skew)
    w = np.ones(n_columns)
    with fl.config_context(threads=32):
        objective = fl.Objective(X, np.arange(50_000) % 2)
        assert measure_peak_memory(lambda: objective(w)) <= 4 * w.nbytes
