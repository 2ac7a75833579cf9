import math
import runpy
from pathlib import Path

import mpmath
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from support import exact

import fastlogit as fl

INF = math.inf
NAN = math.nan
LN2 = math.log(2)
parametrize_dtype = pytest.mark.parametrize("dtype", [np.float32, np.float64])


@parametrize_dtype
def test_errors_against_mpmath(kernels, dtype):
    inputs, expected = exact.make_mpmath_cases(dtype)
    results = exact.compute_results(inputs)
    assert {result.dtype for result in results.values()} == {np.dtype(dtype)}
    errors = exact.compute_max_errors(results, expected)
    assert all(error <= exact.MAX_ULP_ERROR for error in errors.values()), errors


@parametrize_dtype
def test_inputs_reach_subnormal_results_and_zero(dtype):
    sigmoid = exact.make_mpmath_cases(dtype)[1]["sigmoid"].nearest.astype(dtype)
    assert np.count_nonzero((sigmoid > 0) & (sigmoid < np.finfo(dtype).tiny)) > 100
    assert (sigmoid == 0).any()


@parametrize_dtype
def test_extreme_inputs(kernels, dtype):
    info = np.finfo(dtype)
    largest = info.max
    smallest = info.smallest_subnormal
    z = np.array(
        [-INF, -largest, -800, -smallest, -0.0, 0, smallest, 800, largest, INF, NAN], dtype
    )
    softplus = np.array([0, 0, 0, LN2, LN2, LN2, LN2, 800, largest, INF, NAN], dtype)
    assert_allclose(fl.softplus(z), softplus, rtol=info.eps)
    assert_allclose(fl.log_sigmoid(-z), -softplus, rtol=info.eps)
    assert_array_equal(fl.sigmoid(z), [0, 0, 0, 0.5, 0.5, 0.5, 0.5, 1, 1, 1, NAN])
    p = np.array(
        [0, -0.0, 0.5, 1, -smallest, 1 + info.eps, -largest, largest, -INF, INF, NAN], dtype
    )
    assert_array_equal(fl.logit(p), [-INF, -INF, 0, INF] + [NAN] * 7)
    assert_allclose(fl.logit(np.array([smallest])), math.log(smallest), rtol=2 * info.eps)


@parametrize_dtype
@pytest.mark.parametrize(
    ("y", "z", "loss", "grad", "hess"),
    [
        (1, INF, 0, 0, 0),
        (0, -INF, 0, 0, 0),
        (-1, -INF, 0, 0, 0),
        (1, -INF, INF, -1, 0),
        (0.25, INF, INF, 0.75, 0),
        (1, 0, LN2, -0.5, 0.25),
        (1, -800, 800, -1, 0),
        (1, NAN, NAN, NAN, NAN),
        (0, NAN, NAN, NAN, NAN),
        (0.5, -NAN, NAN, NAN, NAN),
    ],
)
def test_known_rows_from_every_entry_point(kernels, dtype, y, z, loss, grad, hess):
    n = 19  # fills a vector and leaves a scalar tail
    y = np.full(n, y, dtype)
    z = np.full(n, z, dtype)
    linear_loss, linear_grad = fl.loss_and_grad([1.0], np.zeros((n, 1)), y, offset=z)
    intercept_grad = fl.loss_and_grad([0.0], np.zeros((n, 0)), y, offset=z, fit_intercept=True)[1]
    mean, mean_grad = fl.logistic_loss_and_grad(y, z)
    row_loss, row_grad = fl.logistic_loss_and_grad(y, z, reduction="none")
    booster_grad, booster_hess = fl.logistic_grad_and_hess(y, z)
    tolerance = 4 * np.finfo(dtype).eps
    for result in (fl.logistic_loss(y, z), mean, row_loss, linear_loss):
        assert_allclose(result, loss, rtol=tolerance)
    for result in (n * mean_grad, row_grad, booster_grad, intercept_grad):
        assert_allclose(result, grad, rtol=tolerance)
    assert_allclose(booster_hess, hess, rtol=tolerance)
    assert_array_equal(linear_grad, 0 * grad)


def test_values_where_direct_formulas_cancel(kernels):
    def approx(value):
        return pytest.approx(value, rel=4e-16, abs=0)

    assert fl.softplus(25.0) == approx(25.000000000013888)
    assert fl.log_sigmoid(45.0) == approx(-2.8625185805493936e-20)
    assert fl.logit(0.5 + 2**-30) == approx(2**-28)
    assert fl.logistic_loss([1.0], fl.logit([0.9])) == approx(0.10536051565782628)
    loss, grad = fl.logistic_loss_and_grad([1.0], [40.0])
    assert (loss, grad[0]) == (approx(4.248354255291589e-18), approx(-4.248354255291589e-18))
    assert fl.logistic_loss(np.float32([1, 0]), fl.logit(np.float32([1, 0]))) == 0


@parametrize_dtype
def test_result_is_independent_of_array_index(kernels, dtype):
    inputs = exact.make_inputs(dtype, 600)
    expected = exact.compute_results(inputs)
    for window in (slice(1, 2), slice(3, 20), slice(255, 513)):
        results = exact.compute_results(exact.Inputs(*(array[window] for array in inputs)))
        for name, result in results.items():
            assert_array_equal(result, expected[name][window], name)


def test_logistic_loss_equals_log_likelihood_and_cross_entropy(kernels):
    rng = np.random.default_rng(0)
    z = rng.normal(0, 3, 500)
    labels = rng.integers(0, 2, 500) * 1.0
    t = rng.uniform(0.01, 0.99, 500)
    signs = 2 * labels - 1
    p = 1 / (1 + np.exp(-z))
    q = 1 / (1 + np.exp(z))
    loss = fl.logistic_loss(signs, z, reduction="none")
    assert_array_equal(loss, fl.logistic_loss(labels, z, reduction="none"))
    assert_allclose(loss, fl.softplus(-signs * z), rtol=1e-15)
    likelihood = labels * fl.log_sigmoid(z) + (1 - labels) * fl.log_sigmoid(-z)
    assert_allclose(loss, -likelihood, rtol=1e-15)
    entropy = -t * np.log(t) - (1 - t) * np.log(1 - t)
    divergence = t * np.log(t / p) + (1 - t) * np.log((1 - t) / q)
    assert_allclose(fl.logistic_loss(t, z, reduction="none"), entropy + divergence, rtol=1e-13)


def test_derivatives_match_finite_differences(kernels):
    rng = np.random.default_rng(1)
    z = rng.normal(0, 3, 300)
    y = rng.random(300)
    weight = rng.uniform(0, 2, 300)
    h = 1e-5
    (above, grad_above), (below, grad_below) = (
        fl.logistic_loss_and_grad(y, z + step, sample_weight=weight, reduction="none")
        for step in (h, -h)
    )
    grad, hess = fl.logistic_grad_and_hess(y, z, sample_weight=weight)
    assert_allclose(grad, (above - below) / (2 * h), atol=1e-9)
    assert_allclose(hess, (grad_above - grad_below) / (2 * h), atol=1e-9)


@pytest.mark.parametrize("kernels", ["c-portable", "c-avx2", "c-avx512", "numba"], indirect=True)
def test_float32_mean_of_many_rows(kernels):
    rng = np.random.default_rng(2)
    y = rng.random(10_000) < 0.3
    z = rng.normal(0, 2, 10_000).astype(np.float32)
    expected = math.fsum(np.logaddexp(0, np.where(y, -z, z).astype(np.float64))) / z.size
    repetitions = 2000  # for more than 2**24 rows, which float32 cannot count
    mean = fl.logistic_loss(np.tile(y, repetitions), np.tile(z, repetitions))
    assert mean == pytest.approx(expected, rel=2**-24)


def test_float32_sums_accumulate_in_float64(kernels):
    """A float32 sum would drop each small term after the first large one."""
    z = np.zeros(100_001, np.float32)
    z[0] = 2.0**30
    total = fl.logistic_loss(np.zeros_like(z), z, reduction="sum")
    assert total - 2**30 == pytest.approx(100_000 * LN2, rel=2e-7)


@mpmath.workdps(15)  # restores the precision, which the script raises
def test_generated_polynomials_are_up_to_date():
    script = runpy.run_path(str(Path(__file__).parents[2] / "tools" / "fit_polynomials.py"))
    for path, text in script["generate_sources"]().items():
        assert path.read_text() == text
