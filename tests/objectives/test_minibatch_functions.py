"""`rows` and `sparse_output` of `loss_and_grad`, `matvec` and `rmatvec`."""

import re
import runpy
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse
from support.linear_model import (
    INPUT_FORMATS,
    assert_results_close,
    compute_reference_loss,
    make_problem,
    make_strided,
    measure_peak_memory,
)

import fastlogit as fl

PER_ROW_OPTIONS = ("sample_weight", "offset")
# The column counts select the dense accumulator and the hash tables.
NARROW = 300
WIDE = 200_000


def make_sparse_problem(n_rows, n_columns, mean_length=12, seed=0):
    """Rows are unsorted, some are empty, and frequent columns give them duplicate entries."""
    rng = np.random.default_rng(seed)
    lengths = rng.integers(0, 2 * mean_length + 1, n_rows)
    indptr = np.append(0, lengths.cumsum()).astype(np.int32)
    indices = (n_columns * rng.random(indptr[-1]) ** 6).astype(np.int32)
    X = sparse.csr_array((rng.normal(size=indices.size), indices, indptr), (n_rows, n_columns))
    options = {
        "sample_weight": rng.uniform(0.1, 2, n_rows),
        "offset": rng.normal(size=n_rows),
        "fit_intercept": True,
    }
    return rng.normal(size=n_columns + 1) / 4, X, rng.random(n_rows), options


def compute_batch_reference(w, X, y, rows, **options):
    selected = {name: options[name][rows] for name in PER_ROW_OPTIONS if name in options}
    return compute_reference_loss(w, X[rows], y[rows], **options | selected)


def densify(vector):
    assert type(vector) is sparse.coo_array
    assert np.unique(vector.coords[0]).size == vector.nnz
    return vector.toarray()


def assert_batch_matches_reference(w, X_input, X, y, rows, options):
    selected = slice(None) if rows is None else rows
    result = fl.loss_and_grad(w, X_input, y, rows=rows, **options)
    assert_results_close(result, compute_batch_reference(w, X, y, selected, **options))
    options = options | {"l2": 0}
    loss, grad = fl.loss_and_grad(w, X_input, y, rows=rows, sparse_output=True, **options)
    expected = compute_batch_reference(w, X, y, selected, **options)
    assert_results_close((loss, densify(grad)), expected)

    coef = w[: X.shape[1]]
    r = np.cos(y[selected])
    assert_allclose(fl.matvec(X_input, coef, rows=rows), X[selected] @ coef, atol=1e-12)
    expected_product = X[selected].T @ r
    assert_allclose(fl.rmatvec(X_input, r, rows=rows), expected_product, atol=1e-11)
    product = densify(fl.rmatvec(X_input, r, rows=rows, sparse_output=True))
    assert_allclose(product, expected_product, atol=1e-11)


@pytest.mark.parametrize("n_columns", [NARROW, WIDE])
@pytest.mark.parametrize("batch_size", [1, 50, 9000, None])
def test_sparse_batch_matches_reference(backend, n_columns, batch_size):
    w, X, y, options = make_sparse_problem(3000, n_columns)
    rows = batch_size and np.random.default_rng(1).integers(0, 3000, batch_size)  # with repeats
    assert_batch_matches_reference(w, X, X, y, rows, options | {"l2": 0.1})


@pytest.mark.parametrize("batch_size", [1, 5000])
def test_dense_batch_matches_reference(backend, batch_size):
    w, X, y, options = make_problem(700, 37)
    rows = np.random.default_rng(1).integers(0, 700, batch_size)
    assert_batch_matches_reference(w, X, X, y, rows, options)


# Numba would compile the same source again for other contiguous dtypes.
@pytest.mark.parametrize(
    "input_format",
    [
        *("Fortran", "some columns", "reversed", "int8", "frame"),
        *("CSR matrix", "CSR strided", "CSR overallocated", "CSC", "COO"),
    ],
)
def test_input_formats(input_format):
    for shape in (40, 9), (40, 1100), (40, 0):
        w, X, y, options = make_problem(*shape)
        for rows in None, [7, 3, 39, 7, 0], slice(5, 30, 2):
            assert_batch_matches_reference(w, INPUT_FORMATS[input_format](X), X, y, rows, options)


def test_random_rows_and_options():
    w, X, y, all_options = make_sparse_problem(60, 2000)
    all_options["l2"] = 0.3

    @settings(max_examples=60, derandomize=True, deadline=None, database=None)
    @given(
        st.slices(60) | st.lists(st.integers(0, 59)),
        st.sets(st.sampled_from(sorted(all_options))),
        st.booleans(),
    )
    def check_example(rows, names, is_dense):
        options = {name: all_options[name] for name in names} | {"reduction": "sum"}
        parameters = w if "fit_intercept" in names else w[:-1]
        X_input = X.toarray() if is_dense else X
        assert_batch_matches_reference(parameters, X_input, X, y, rows, options)

    check_example()


def test_containers_of_rows_and_labels():
    w, X, y, _ = make_sparse_problem(20, 2000)
    y = y > 0.5
    indices = np.array([2, 4, 6])
    expected = compute_batch_reference(w[1:], X, y, indices)
    for rows in range(2, 8, 2), (2, 4, 6), pd.Series(indices), indices.astype(np.uint8):
        for labels in y, pd.Series(np.where(y, 1, -1), index=range(20, 0, -1)), make_strided(y):
            assert_results_close(fl.loss_and_grad(w[1:], X, labels, rows=rows), expected)


def test_float32_results_are_rounded_once():
    w, X, y, options = make_sparse_problem(500, WIDE)
    w = w.astype(np.float32)
    X = X.astype(np.float32)
    rows = np.arange(500)[::-1]
    expected = compute_batch_reference(w.astype(float), X.astype(float), y, rows, **options)
    loss, grad = fl.loss_and_grad(w, X, y, rows=rows, sparse_output=True, **options)
    assert loss == pytest.approx(expected[0], rel=1e-12)
    assert_allclose(densify(grad), expected[1], rtol=1e-7)
    dense_grad = fl.loss_and_grad(w, X, y, rows=rows, **options)[1]
    logits = fl.matvec(X, w[:-1], rows=rows)
    for result in grad, dense_grad, logits, fl.rmatvec(X, logits, rows=rows):
        assert result.dtype == np.float32


def test_sparse_gradients_are_independent_scipy_arrays():
    w, X, y, _ = make_sparse_problem(20, WIDE)
    first, second = (
        fl.loss_and_grad(w[1:], X, y, rows=rows, reduction="sum", sparse_output=True)[1]
        for rows in (slice(10), slice(10, 20))
    )
    expected = compute_reference_loss(w[1:], X, y, reduction="sum")[1]
    assert_allclose((first + second).toarray(), expected, atol=1e-14)
    first.sum_duplicates()
    assert (np.diff(first.coords[0]) > 0).all()


@pytest.mark.parametrize("l2", [0.0, 0.5])
def test_out_is_overwritten_and_may_be_w(l2):
    w, X, y, options = make_sparse_problem(50, WIDE)
    rows = [4, 9, 30]
    expected = compute_batch_reference(w, X, y, rows, l2=l2, **options)
    for out in np.full(w.size, np.nan), make_strided(w), w:
        result = fl.loss_and_grad(w, X, y, rows=rows, l2=l2, out=out, **options)
        assert result[1] is out
        assert_results_close(result, expected)


@pytest.mark.parametrize("n_columns", [NARROW, WIDE])
def test_results_are_bitwise_identical_across_thread_counts(n_columns):
    w, X, y, options = make_sparse_problem(3000, n_columns)
    rows = np.arange(15_000) * 7 % 3000
    results = []
    for threads in 1, 2, 5:
        with fl.config_context(threads=threads):
            loss, grad = fl.loss_and_grad(w, X, y, rows=rows, sparse_output=True, **options)
            dense_grad = fl.loss_and_grad(w, X, y, rows=rows, **options)[1]
        results.append(np.hstack([loss, grad.coords[0], grad.data, dense_grad]))
    assert_array_equal(results[1], results[0])
    assert_array_equal(results[2], results[0])


@pytest.mark.parametrize("stride", [1, 2**10, 2**17])
def test_distinct_columns_with_a_regular_stride(stride):
    indices = (np.arange(16_000) * stride).astype(np.int32)
    indptr = np.array([0, 0, indices.size], np.int32)
    X = sparse.csr_array((np.arange(16_000.0), indices, indptr), (2, 2**31 - 1))
    product = fl.rmatvec(X, [1.0, 2.0, 3.0], rows=[1, 0, 1], sparse_output=True)
    order = product.coords[0].argsort()
    assert_array_equal(product.coords[0][order], indices)
    assert_array_equal(product.data[order], 4 * X.data)


def test_memory_does_not_depend_on_the_shape_of_x():
    n_rows = 2**18
    n_columns = 2**22
    indices = np.arange(n_rows, dtype=np.int32) * 16
    indptr = np.arange(n_rows + 1, dtype=np.int32)
    X = sparse.csr_array((np.ones(n_rows), indices, indptr), (n_rows, n_columns))
    X.data = make_strided(X.data)  # a full pass would validate all of indptr for such data
    y = np.ones(n_rows, bool)
    w = np.zeros(n_columns)
    out = np.empty_like(w)
    rows = np.arange(100) * 1000
    sliced = X[rows]
    for function in (
        lambda: fl.loss_and_grad(w, X, y, sample_weight=y, rows=rows, sparse_output=True),
        lambda: fl.loss_and_grad(w, X, y, rows=rows, l2=1.0, out=out),
        lambda: fl.loss_and_grad(w, sliced, y[rows], out=out),
        lambda: fl.rmatvec(X, fl.matvec(X, w, rows=rows), rows=rows, sparse_output=True),
    ):
        assert measure_peak_memory(function) < 50_000


@pytest.mark.parametrize("make_input", [np.asarray, sparse.csr_array])
@pytest.mark.parametrize(
    "rows, error, message",
    [
        ([0, 3], ValueError, r"below 3, got rows\[1\] = 3"),
        ([-1], ValueError, r"at least 0 .* rows\[0\] = -1"),
        (np.array([2**63], np.uint64), ValueError, rf"rows\[0\] = {2**63}"),
        ([0.0], TypeError, "rows must hold integers, got float64"),
        ([True, False, True], TypeError, "np.flatnonzero"),
        (1, ValueError, r"rows must be a slice or a vector of indices, got shape \(\)"),
        ([[0]], ValueError, r"got shape \(1, 1\)"),
        (slice(0, 2, 0), ValueError, "rows is not a valid slice"),
        (slice(0.5), TypeError, "rows is not a valid slice"),
    ],
)
def test_invalid_rows_raise(make_input, rows, error, message):
    X = make_input(np.ones((3, 2)))
    with pytest.raises(error, match=message):
        fl.loss_and_grad(np.ones(2), X, [0, 1, 1], rows=rows)
    with pytest.raises(error, match=message):
        fl.matvec(X, np.ones(2), rows=rows)
    with pytest.raises(error, match=message):
        fl.rmatvec(X, np.ones(1), rows=rows)


@pytest.mark.parametrize("make_input", [np.asarray, sparse.csr_array])
@pytest.mark.parametrize(
    "changes, message",
    [
        ({"y": [9, 1, 0, 2]}, r"y\[3\] = 2"),
        ({"y": [-1, -1, 1, 0]}, r"y\[1\] = -1.0 and y\[3\] = 0"),
        ({"y": [0, 1]}, r"y must have shape \(4,\)"),
        ({"sample_weight": [-5, 1, 1, -2]}, r"sample_weight\[3\] = -2"),
        ({"sample_weight": [1, 0, 1, 0]}, "all zero"),
        ({"offset": [0, 1]}, r"offset must have shape \(4,\)"),
        ({"w": np.ones(3)}, r"w must have shape \(2,\)"),
        ({"rows": []}, "rows is empty"),
        ({"sparse_output": True}, "requires out=None"),
        ({"sparse_output": True, "out": None, "l2": 0.5}, "requires l2=0.*l2=0.5"),
        ({"sparse_output": "yes"}, "sparse_output must be"),
    ],
)
def test_invalid_arguments_raise_and_leave_out_intact(make_input, changes, message):
    out = np.full(2, 7.0)
    arguments = {"w": np.ones(2), "y": [0, 1, 1, 0], "rows": [3, 1], "out": out} | changes
    with pytest.raises(ValueError, match=message):
        fl.loss_and_grad(X=make_input(np.ones((4, 2))), **arguments)
    assert out.tolist() == [7, 7]


def test_products_reject_wrong_shapes():
    with pytest.raises(ValueError, match=r"w must have shape \(2,\)"):
        fl.matvec(np.ones((3, 2)), np.ones(3))
    with pytest.raises(ValueError, match=r"r must have shape \(1,\) to match the selected rows"):
        fl.rmatvec(np.ones((3, 2)), np.ones(3), rows=[0])


@pytest.mark.parametrize("n_columns", [NARROW, WIDE])
@pytest.mark.parametrize(
    "field, value", [("indices", -1), ("indices", 2**30), ("indptr", -5), ("indptr", 2**30)]
)
def test_only_selected_rows_are_validated(n_columns, field, value):
    w, X, y, _ = make_sparse_problem(30, n_columns)
    w = w[1:]
    expected = compute_batch_reference(w, X, y, [3, 1])
    row = 10 + np.diff(X.indptr)[10:].argmax()
    getattr(X, field)[X.indptr[row] if field == "indices" else row] = value
    assert_results_close(fl.loss_and_grad(w, X, y, rows=[3, 1]), expected)
    for rows, r in ([3, row], np.ones(2)), (None, y):
        with pytest.raises(ValueError, match=f"X.{field}"):
            fl.loss_and_grad(w, X, y, rows=rows)
        with pytest.raises(ValueError, match=f"X.{field}"):
            fl.matvec(X, w, rows=rows)
        with pytest.raises(ValueError, match=f"X.{field}"):
            fl.rmatvec(X, r, rows=rows)


def test_rmatvec_rejects_an_invalid_csc_matrix():
    X = sparse.csc_array(np.ones((3, 2)))
    X.indices[4] = 3
    with pytest.raises(ValueError, match=r"X.indices\[4\] = 3"):
        fl.rmatvec(X, np.ones(3))


@pytest.mark.parametrize("n_columns", [2, WIDE])
def test_extreme_logits(backend, n_columns):
    X = sparse.csr_array(np.diag([1.0, np.nan]))
    X.resize((2, n_columns))
    w = np.full(n_columns, -800.0)
    loss, grad = fl.loss_and_grad(w, X, [1, 1], rows=[0], sparse_output=True)
    assert (loss, grad.data.tolist()) == (800, [-1])
    loss, grad = fl.loss_and_grad(w, X, [1, 1], rows=[1], sparse_output=True)
    assert np.isnan([loss, *grad.data]).tolist() == [True, True]


def test_adagrad_example_beats_the_click_rate(monkeypatch, capsys):
    script = str(Path(__file__).parents[2] / "examples" / "minibatch_adagrad.py")
    monkeypatch.setattr(sys, "argv", [script, "--rows", "20000"])
    runpy.run_path(script, run_name="__main__")
    baseline_loss, model_loss = map(float, re.findall(r": (.*)", capsys.readouterr().out))
    assert model_loss < 0.95 * baseline_loss


@pytest.mark.slow
@pytest.mark.parametrize("rows", [None, [7, 7, 0, 19]])
def test_boolean_csr_matrix_matches_float_matrix(rows):
    rng = np.random.default_rng(0)
    X = sparse.csr_array(rng.random((20, 40_000)) < 1e-3)
    y = rng.random(20) < 0.5
    w = rng.normal(size=X.shape[1])
    result = fl.loss_and_grad(w, X, y, rows=rows)
    expected = fl.loss_and_grad(w, X.astype(np.float64), y, rows=rows)
    assert_allclose(result[0], expected[0], rtol=1e-12)
    assert_allclose(result[1], expected[1], atol=1e-14)
