"""`loss_and_grad` on every input format of X."""

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse
from support.linear_model import (
    INPUT_FORMATS,
    ZERO_COPY_FORMATS,
    assert_results_close,
    compute_reference_loss,
    make_problem,
    make_unsorted_with_duplicates,
    measure_peak_memory,
)

import fastlogit as fl


def assert_format_matches_reference(input_format):
    for shape in [(1, 1), (7, 3), (530, 37), (9, 1100), (4100, 17), (5, 0)]:
        w, X, y, options = make_problem(*shape)
        result = fl.loss_and_grad(w, INPUT_FORMATS[input_format](X), y, **options)
        assert_results_close(result, compute_reference_loss(w, X, y, **options))


@pytest.mark.parametrize("input_format", ZERO_COPY_FORMATS)
def test_zero_copy_formats(kernels, input_format):
    assert_format_matches_reference(input_format)


@pytest.mark.parametrize("input_format", sorted(INPUT_FORMATS.keys() - ZERO_COPY_FORMATS.keys()))
def test_converted_formats(input_format):
    """Conversion precedes the backend, and Numba would compile for each combination of dtypes."""
    assert_format_matches_reference(input_format)


@pytest.mark.parametrize("input_format", ["C", "Fortran", "CSR", "CSC", "int8", "CSR int8"])
def test_random_shapes_and_options(kernels, input_format):
    @settings(max_examples=10, derandomize=True, deadline=None, database=None)
    @given(
        st.integers(1, 600),
        st.integers(0, 40),
        st.sets(st.sampled_from(["sample_weight", "offset", "l2", "fit_intercept"])),
        st.sampled_from(["mean", "sum"]),
    )
    def check(n_rows, n_columns, names, reduction):
        w, X, y, options = make_problem(n_rows, n_columns)
        options = {"reduction": reduction, **{name: options[name] for name in names}}
        w = w if "fit_intercept" in names else w[:-1]
        result = fl.loss_and_grad(w, INPUT_FORMATS[input_format](X), y, **options)
        assert_results_close(result, compute_reference_loss(w, X, y, **options))

    check()


@pytest.mark.parametrize("input_format", ["C", "Fortran", "CSR", "CSC", "int8"])
def test_sum_over_zero_rows_equals_penalty(backend, input_format):
    w, X, y, options = make_problem(0, 3)
    result = fl.loss_and_grad(w, INPUT_FORMATS[input_format](X), y, **options, reduction="sum")
    assert_results_close(result, compute_reference_loss(w, X, y, **options, reduction="sum"))


def test_matrix_with_zero_nnz(kernels):
    w, X, y, options = make_problem(9, 4)
    result = fl.loss_and_grad(w, sparse.csr_array(X.shape), y, **options)
    assert_results_close(result, compute_reference_loss(w, 0 * X, y, **options))


def test_wide_sparse_matrix(kernels):
    rng = np.random.default_rng(0)
    n_rows = 10_000
    n_columns = 110_000
    nnz = 250_000
    indptr = np.append(np.sort(rng.integers(0, nnz, n_rows)), nnz)
    indptr[0] = 0
    entries = rng.normal(size=nnz), rng.integers(0, n_columns, nnz)
    X = sparse.csr_array((*entries, indptr), shape=(n_rows, n_columns))
    w = rng.normal(size=n_columns) / 5
    y = rng.random(n_rows)
    assert_results_close(fl.loss_and_grad(w, X, y, l2=0.1), compute_reference_loss(w, X, y, l2=0.1))


@pytest.fixture(scope="module")
def large_problem():
    return make_problem(12_000, 100)


@pytest.fixture(scope="module")
def two_chunk_problem():
    return make_problem(2100, 1000)


@pytest.mark.parametrize("input_format", ["int8", "CSR int8", "CSC int8"])
def test_conversion_in_several_chunks(two_chunk_problem, input_format):
    w, X, y, options = two_chunk_problem
    assert_results_close(
        fl.loss_and_grad(w, INPUT_FORMATS[input_format](X), y, **options),
        compute_reference_loss(w, X, y, **options),
    )


@pytest.mark.parametrize("input_format", ZERO_COPY_FORMATS)
def test_x_is_not_copied(fast_backend, large_problem, input_format):
    w, dense, y, options = large_problem
    X = INPUT_FORMATS[input_format](dense)
    with fl.config_context(backend=fast_backend):
        peak = measure_peak_memory(lambda: fl.loss_and_grad(w, X, y, **options))
    assert peak < np.count_nonzero(dense)  # less than one byte for each entry


def test_gradient_matches_finite_differences(kernels):
    w, X, y, options = make_problem(50, 6)
    differences = [
        fl.loss_and_grad(w + step, X, y, **options)[0]
        - fl.loss_and_grad(w - step, X, y, **options)[0]
        for step in 1e-5 * np.eye(7)
    ]
    assert_allclose(
        fl.loss_and_grad(w, X, y, **options)[1], np.divide(differences, 2e-5), atol=1e-9
    )


@pytest.mark.parametrize("input_format", ["C", "CSR", "CSC"])
def test_integer_weights_equal_repeated_rows(kernels, input_format):
    w, X, y, options = make_problem(60, 5)
    counts = np.arange(60) % 3
    offset = np.where(counts, options["offset"], np.nan)
    weighted = fl.loss_and_grad(
        w[:-1], INPUT_FORMATS[input_format](X), y, sample_weight=counts, offset=offset
    )
    X, y, offset = (array.repeat(counts, axis=0) for array in (X, y, offset))
    assert_results_close(weighted, compute_reference_loss(w[:-1], X, y, offset=offset))


def test_sum_reduction_is_additive_over_shards(backend):
    w, X, y, _ = make_problem(60, 5)
    first, second, whole = (
        fl.loss_and_grad(w[:-1], X[rows], y[rows], reduction="sum")
        for rows in (slice(25), slice(25, None), slice(None))
    )
    assert_results_close((first[0] + second[0], first[1] + second[1]), whole)


def test_label_conventions(backend):
    w, X, y, _ = make_problem(60, 5)
    is_positive = y < 0.5
    for labels in (
        is_positive,
        is_positive.astype(int).tolist(),
        pd.Series(np.where(is_positive, 1, -1)),
    ):
        assert_results_close(
            fl.loss_and_grad(list(w[:-1]), X, labels),
            compute_reference_loss(w[:-1], X, is_positive),
        )


@pytest.mark.parametrize("input_format", ["C float32", "CSR", "CSC", "int8"])
def test_float32_gradient_is_rounded_once(kernels, input_format):
    w, X, y, options = make_problem(4100, 45)
    w = w.astype(np.float32)
    loss, grad = fl.loss_and_grad(w, INPUT_FORMATS[input_format](X), y, **options)
    expected = compute_reference_loss(w.astype(np.float64), X, y, **options)
    assert (type(loss), grad.dtype) == (float, np.float32)
    assert loss == pytest.approx(expected[0], rel=1e-12)
    assert_allclose(grad, expected[1], rtol=6e-8)


@pytest.mark.parametrize("input_format", ["C", "CSR", "CSC", "int8"])
def test_out_may_alias_any_vector(kernels, input_format):
    w, X, y, options = make_problem(301, 300)
    expected = compute_reference_loss(w, X, y, **options)
    for name in ("w", "y", "offset", "sample_weight"):
        for make_view in (lambda a: a, lambda a: a[::-1]):
            arguments = {"w": w, "X": INPUT_FORMATS[input_format](X), "y": y, **options}
            arguments[name] = arguments[name].copy()
            out = make_view(arguments[name])
            result = fl.loss_and_grad(**arguments, out=out)
            assert result[1] is out
            assert_results_close(result, expected)


def test_inputs_are_not_modified_or_cached(kernels):
    w, dense, y, options = make_problem(40, 9)
    X = make_unsorted_with_duplicates(dense)
    inputs = (w, X.data, X.indices, X.indptr, y, options["sample_weight"], options["offset"])
    before = [array.copy() for array in inputs]
    first = fl.loss_and_grad(w, X, y, **options)
    for array, copy in zip(inputs, before, strict=True):
        assert_array_equal(array, copy)
    w *= 2
    assert_results_close(
        fl.loss_and_grad(w, X, y, **options), compute_reference_loss(w, dense, y, **options)
    )
    assert_results_close(first, compute_reference_loss(w / 2, dense, y, **options))


@pytest.mark.parametrize("input_format", ["C", "Fortran", "CSR", "CSC"])
def test_nan_in_x_propagates(kernels, input_format):
    w, X, y, _ = make_problem(20, 5)
    X[7, 2] = np.nan
    loss, grad = fl.loss_and_grad(w[:-1], INPUT_FORMATS[input_format](X), y)
    assert np.isnan(loss)
    assert np.isnan(grad[2])


@pytest.mark.parametrize("dtype", [np.float64, np.float32])
@pytest.mark.parametrize("options", [{}, {"l2": 0.3, "fit_intercept": True, "reduction": "sum"}])
def test_small_arrays_match_the_general_path(backend, dtype, options):
    w, X, y, _ = make_problem(50, 6)
    w = (w if options else w[1:]).astype(dtype)
    for labels in y, y > 0.5, y[::-1]:
        loss, grad = fl.loss_and_grad(w, X, labels, **options)
        expected_loss, expected_grad = fl.loss_and_grad(w, X, list(labels), **options)
        assert loss == expected_loss
        assert_array_equal(grad, expected_grad, strict=True)
    y[7] = 2
    with pytest.raises(ValueError, match=r"y\[7\] = 2"):
        fl.loss_and_grad(w, X, y, **options)
