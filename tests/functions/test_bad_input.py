"""Each error names the argument and the value, and leaves the inputs unchanged."""

import re

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse

import fastlogit as fl


def compute_dense_loss(y, z, **options):
    return fl.loss_and_grad([1.0], np.reshape(z, (-1, 1)), y, **options)


def compute_csc_loss(y, z, **options):
    return fl.loss_and_grad([1.0], sparse.csc_array(np.reshape(z, (-1, 1))), y, **options)


REDUCED_LOSSES = [fl.logistic_loss, fl.logistic_loss_and_grad, compute_dense_loss, compute_csc_loss]
LOSSES = [*REDUCED_LOSSES, fl.logistic_grad_and_hess]
PARALLEL_SIZE = 50_003  # enough rows for two threads


def raises_with_message(text, error_class=ValueError):
    """Like `pytest.raises` with a literal message, in which "..." matches anything."""
    return pytest.raises(error_class, match=".*".join(map(re.escape, text.split("..."))))


def make_ones_except(index, value, dtype=np.float64, size=PARALLEL_SIZE):
    array = np.ones(size, dtype)
    array[index] = value
    return array


@pytest.mark.parametrize(
    ("dtype", "values"),
    [
        (np.float64, [2, -0.5, -2, 1 + 2**-52, -5e-324, np.nan, np.inf, -np.inf]),
        (np.float32, [2, -0.5, np.nan]),
        (np.int8, [2, -2, -128]),
        (np.int32, [2, 256, -(2**31)]),
        (np.int64, [2, 2**32, 2**32 + 1]),
        (np.uint8, [255]),
    ],
)
def test_invalid_label_is_named(kernels, dtype, values):
    for value, index in zip(values, [PARALLEL_SIZE - 1, 0, 25_000] * 3, strict=False):
        y = make_ones_except(index, value, dtype)
        for loss in LOSSES:
            with raises_with_message(f"y must hold labels...y[{index}] = {value!r}"):
                loss(y, np.zeros(PARALLEL_SIZE))


@pytest.mark.parametrize("other", [0, 0.5])
def test_mixed_conventions_are_found_across_threads(kernels, other):
    y = make_ones_except([1, PARALLEL_SIZE - 1], [-1, other])
    for loss in LOSSES:
        with raises_with_message(f"y mixes...y[1] = -1.0 and y[{PARALLEL_SIZE - 1}] = {other}"):
            loss(y, np.zeros(PARALLEL_SIZE))


def test_invalid_label_raises_even_at_weight_zero(backend):
    for loss in LOSSES:
        with raises_with_message("y[1] = 3.0"):
            loss([1.0, 3.0], [0.0, 0.0], sample_weight=[1, 0])


def test_two_dimensional_index_is_named(backend):
    with raises_with_message("y[1, 0] = 7.0"):
        fl.logistic_loss([[0.0, 1.0], [7.0, 1.0]], np.zeros((2, 2)))


@pytest.mark.parametrize("value", [-1.0, -5e-324, np.nan, np.inf])
def test_invalid_weight_is_named(kernels, value):
    weight = make_ones_except(-1, value)
    for loss in LOSSES:
        with raises_with_message(
            f"sample_weight must be finite...sample_weight[{PARALLEL_SIZE - 1}] = {value}"
        ):
            loss(np.ones(PARALLEL_SIZE), np.zeros(PARALLEL_SIZE), sample_weight=weight)


@pytest.mark.parametrize("loss", REDUCED_LOSSES)
def test_undefined_mean_raises(backend, loss):
    y = np.ones(2)
    z = np.ones(2)
    with raises_with_message("sample_weight is all zero"):
        loss(y, z, sample_weight=[0, 0])
    with raises_with_message("sample_weight sums to inf"):
        loss(y, z, sample_weight=[1e308, 1e308])
    with raises_with_message("y is empty"):
        loss([], [])
    total = loss(y, z, sample_weight=[0, 0], reduction="sum")
    assert (total if loss is fl.logistic_loss else total[0]) == 0


@pytest.mark.parametrize("loss", REDUCED_LOSSES)
@pytest.mark.parametrize("reduction", ["avg", None, ["mean"], np.array(["mean"])])
def test_unknown_reduction(loss, reduction):
    with raises_with_message(f"reduction must be one of...got {reduction!r}"):
        loss([1.0], [0.0], reduction=reduction)


VALID_ARGUMENTS = {"w": np.ones(2), "X": np.ones((3, 2)), "y": np.ones(3)}


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"w": np.ones(3)}, "w must have shape (2,)...got (3,)"),
        ({"w": np.ones((2, 1))}, "w must have shape (2,)...got (2, 1)"),
        ({"fit_intercept": True}, "w must have shape (3,)...intercept, got (2,)"),
        ({"X": np.ones(3)}, "X must have two dimensions...(3,)"),
        ({"X": sparse.coo_array(np.ones(3))}, "X must have two dimensions...(3,)"),
        ({"X": [[1, 2], [3]]}, "X is not a rectangular array"),
        ({"y": np.ones((3, 1))}, "y must have shape (3,)...got (3, 1)"),
        ({"sample_weight": 2.0}, "sample_weight must have shape (3,)...got ()"),
        ({"sample_weight": []}, "sample_weight must have shape (3,)...got (0,)"),
        ({"offset": np.ones(4)}, "offset must have shape (3,)...got (4,)"),
        ({"out": np.ones(3)}, "out must have shape (2,)...got (3,)"),
        ({"l2": -1}, "l2 must be...got -1"),
        ({"l2": np.nan}, "l2 must be...got nan"),
        ({"l2": "1"}, "l2 must be...got '1'"),
        ({"reduction": "none"}, "reduction must be...got 'none'"),
        ({"y": np.ma.masked_equal([1, 0, 1], 0)}, "y has masked entries"),
    ],
)
def test_invalid_linear_model_argument_is_named(changes, message):
    with raises_with_message(message):
        fl.loss_and_grad(**{**VALID_ARGUMENTS, **changes})


@pytest.mark.parametrize("loss", [*LOSSES[:2], LOSSES[-1]])
def test_labels_and_weights_are_not_broadcast(loss):
    with raises_with_message("y must have shape (3,) to match z, got (3, 1)"):
        loss(np.ones((3, 1)), np.ones(3))
    with raises_with_message("sample_weight must have shape (3,) to match z, got (1,)"):
        loss(np.ones(3), np.ones(3), sample_weight=[1])


@pytest.mark.parametrize(
    ("value", "expected_text"),
    [
        (np.array([1j, 0]), "1j"),
        (["1", "0"], "'1'"),
        ([b"1", b"0"], "b'1'"),
        ([1, None], "None"),
        (np.array([1, 2j], object), "2j"),
        (pd.Series(["yes", "no"]), "'yes'"),
        (np.array([1, 2], "datetime64[D]"), "datetime64"),
        ({"a": 1}, "{'a': 1}"),
    ],
)
def test_non_real_value_is_named(value, expected_text):
    valid = np.ones(2)
    calls = [
        ("z", lambda: fl.softplus(value)),
        ("p", lambda: fl.logit(value)),
        ("y", lambda: fl.logistic_loss(value, valid)),
        ("z", lambda: fl.logistic_loss(valid, value)),
        ("sample_weight", lambda: fl.logistic_loss(valid, valid, sample_weight=value)),
        ("w", lambda: fl.loss_and_grad(value, np.eye(2), valid)),
        ("X", lambda: fl.loss_and_grad(valid, value, valid)),
        ("offset", lambda: fl.loss_and_grad(valid, np.eye(2), valid, offset=value)),
    ]
    for name, call in calls:
        with raises_with_message(f"{name} must hold real numbers...{expected_text}", TypeError):
            call()


def test_unsupported_sparse_input_raises():
    with raises_with_message("X must hold real numbers, got complex128", TypeError):
        fl.loss_and_grad([1], sparse.csr_array([[1j]]), [1])
    with raises_with_message("z must be a dense array, got a sparse csr_array", TypeError):
        fl.sigmoid(sparse.csr_array([[1]]))


def test_invalid_out_raises():
    z = np.zeros(3)
    out = np.zeros(4)
    for call in (fl.sigmoid, lambda z, out: fl.logistic_loss_and_grad(z, z, out=out)):
        with raises_with_message("out must be a NumPy array, got list", TypeError):
            call(z, out=[0, 0, 0])
        with raises_with_message("out must have shape (3,) to match z, got (4,)"):
            call(z, out=out)
        with raises_with_message("out must have dtype float64 to match z, got float32", TypeError):
            call(z, out=np.zeros(3, np.float32))
        with raises_with_message("out must be writable"):
            call(z, out=np.broadcast_to(0.0, 3))
    with raises_with_message("out must be a pair of arrays", TypeError):
        fl.logistic_grad_and_hess(z, z, out=out)
    with raises_with_message("out must be two separate arrays"):
        fl.logistic_grad_and_hess(z, z, out=(out[:3], out[1:]))


def test_input_passed_as_out_is_unchanged_after_an_error(backend):
    y = make_ones_except(-1, 2)
    z = np.ones(PARALLEL_SIZE)
    w = np.ones(2)
    calls = [
        lambda: fl.logistic_loss_and_grad(y, z, out=z),
        lambda: fl.logistic_loss_and_grad(y, z, out=y),
        lambda: fl.logistic_loss_and_grad(y, z, out=z[:]),
        lambda: fl.logistic_grad_and_hess(y, z, out=(y, z)),
        lambda: fl.loss_and_grad(w, z[:, None], y, fit_intercept=True, out=w),
        lambda: fl.loss_and_grad(w, sparse.csc_array(z[:, None]), y, fit_intercept=True, out=w),
    ]
    for call in calls:
        with raises_with_message(f"y[{PARALLEL_SIZE - 1}] = 2.0"):
            call()
        assert_array_equal(y, make_ones_except(-1, 2))
        assert (z == 1).all() and (w == 1).all()


def make_full_matrix(matrix_class, index_dtype=np.int32, dtype=np.float64, size=330):
    X = matrix_class(np.ones((size, size), dtype))
    X.indices = X.indices.astype(index_dtype)
    X.indptr = X.indptr.astype(index_dtype)
    return X


def compute_linear_loss(X):
    return fl.loss_and_grad(np.full(X.shape[1], 0.01), X, np.ones(X.shape[0]))


@pytest.mark.parametrize("matrix_class", [sparse.csr_array, sparse.csc_matrix])
@pytest.mark.parametrize(
    ("index_dtype", "dtype"), [(np.int32, np.float64), (np.int64, np.float64), (np.int32, np.int8)]
)
def test_corrupt_indices_and_indptr_are_named(kernels, matrix_class, index_dtype, dtype):
    X = make_full_matrix(matrix_class, index_dtype, dtype)
    limits = np.iinfo(index_dtype)
    last = X.nnz - 1
    corruptions = [
        (
            X.indices,
            index,
            value,
            f"X.indices must be...below 330, got X.indices[{index}] = {value}",
        )
        for index, value in [(0, 330), (last, -1), (777, limits.max), (60_000, limits.min)]
    ]
    if index_dtype is np.int64:
        corruptions.append((X.indices, 5, 2**32, "X.indices[5] = 4294967296"))
    corruptions += [
        (X.indptr, 0, 1, "X.indptr must start at 0, got 1"),
        (X.indptr, 0, -1, "X.indptr must start at 0, got -1"),
        (X.indptr, 7, 0, "X.indptr must not decrease, got X.indptr[7] = 0"),
        (X.indptr, 165, limits.min, f"X.indptr[165] = {limits.min}"),
        (X.indptr, 165, limits.max, f"X.indptr must not decrease...after {limits.max}"),
        (X.indptr, 330, -1, "X.indptr[330] = -1"),
        (X.indptr, 330, last + 2, f"X.indptr ends at {last + 2}"),
    ]
    for array, index, value, message in corruptions:
        original = array[index]
        array[index] = value
        with raises_with_message(message):
            compute_linear_loss(X)
        array[index] = original


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("indptr", lambda a: a[:-1], "X.indptr must have 5 elements, got 4"),
        ("data", lambda a: a[:-1], "X.data has shape (15,), but X.indices has (16,)"),
        ("indices", lambda a: a[:-1], "X.data has shape (16,), but X.indices has (15,)"),
        ("data", lambda a: a[:, None], "X.data has shape (16, 1)"),
        ("indices", lambda a: a * 1.0, "X.indices must be a vector of integers, got float64"),
    ],
)
def test_inconsistent_sparse_arrays_raise(name, change, message):
    X = make_full_matrix(sparse.csr_array, size=4)
    setattr(X, name, change(getattr(X, name)))
    with raises_with_message(message):
        compute_linear_loss(X)


def test_other_sparse_formats_are_checked_before_scipy_converts_them():
    coo = sparse.coo_array(np.eye(4))
    coo.row[2] = 10**9
    bsr = sparse.bsr_array(np.eye(4), blocksize=(2, 2))
    bsr.indices[1] = 10**9
    with raises_with_message("X.row[2] = 1000000000"):
        compute_linear_loss(coo)
    with raises_with_message("X.indices[1] = 1000000000"):
        compute_linear_loss(bsr)


@pytest.mark.parametrize("index_dtype", [np.int32, np.int64])
def test_random_corruption_raises_or_gives_the_correct_result(kernels, index_dtype):
    limits = np.iinfo(index_dtype)
    values = st.integers(-2, 30) | st.integers(-2, 400) | st.integers(limits.min, limits.max)
    corruption = st.tuples(st.sampled_from(["indices", "indptr"]), st.integers(0, 399), values)

    @settings(max_examples=40, derandomize=True, deadline=None, database=None)
    @given(st.sampled_from([sparse.csr_array, sparse.csc_array]), st.lists(corruption, max_size=3))
    def check_matrix(matrix_class, corruptions):
        X = make_full_matrix(matrix_class, index_dtype, size=20)
        for name, index, value in corruptions:
            np.put(getattr(X, name), index, value, mode="wrap")
        indptr = X.indptr.tolist()
        is_ordered = indptr == sorted(indptr) and indptr[0] == 0 and indptr[-1] <= 400
        if is_ordered and set(X.indices[: indptr[-1]]) <= set(range(20)):
            assert_allclose(
                compute_linear_loss(X)[1], compute_linear_loss(X.toarray())[1], rtol=1e-13
            )
        else:
            with raises_with_message("X.ind"):
                compute_linear_loss(X)

    check_matrix()
