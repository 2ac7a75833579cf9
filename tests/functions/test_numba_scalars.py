"""`fastlogit.numba`, called from Python and from a user's compiled code."""

import numba
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import fastlogit as fl
from fastlogit.numba import log_sigmoid, logistic_loss_and_grad, sigmoid, softplus

pytestmark = pytest.mark.slow  # each test compiles


def evaluate_all(y, z, out):
    for index in numba.prange(z.size):
        out[0, index] = sigmoid(z[index])
        out[1, index] = softplus(z[index])
        out[2, index] = log_sigmoid(z[index])
        out[3, index], out[4, index] = logistic_loss_and_grad(y[index], z[index])


@pytest.mark.parametrize(
    ("dtype", "options"), [(np.float32, {}), (np.float64, {"fastmath": True, "parallel": True})]
)
def test_results_are_bitwise_those_of_the_kernels(dtype, options):
    rng = np.random.default_rng(0)
    z = (rng.normal(size=2000) * rng.choice([0.01, 1, 30, 800], 2000)).astype(dtype)
    y = rng.choice([0, 1, 0.25], z.size)
    out = np.empty((5, z.size), dtype)
    numba.njit(**options)(evaluate_all)(y, z, out)
    with fl.config_context(backend="numba"):
        expected = [fl.sigmoid(z), fl.softplus(z), fl.log_sigmoid(z)]
        expected += fl.logistic_loss_and_grad(y, z, reduction="none")
    assert_array_equal(out, expected, strict=True)


@pytest.mark.parametrize(
    ("y", "z", "expected"),
    [
        (1.0, 40.0, (4.248354255291589e-18, -4.248354255291589e-18)),
        (-1.0, 800.0, (800, 1)),
        (1.0, np.inf, (0, 0)),
        (0.25, np.inf, (np.inf, 0.75)),
        (1.0, np.nan, (np.nan, np.nan)),
        (True, 0, (np.log(2), -0.5)),
        *((label, 1.0, (np.nan, np.nan)) for label in (2.0, -0.5, np.nan)),
    ],
)
def test_loss_of_special_values_and_invalid_labels(y, z, expected):
    assert_allclose(logistic_loss_and_grad(y, z), expected, rtol=1e-15)


def test_elementwise_functions_of_special_values():
    z = [-np.inf, np.inf, np.nan]
    assert_array_equal(list(map(sigmoid, z)), [0, 1, np.nan])
    assert_array_equal(list(map(softplus, z)), [0, np.inf, np.nan])
    assert_array_equal(list(map(log_sigmoid, z)), [-np.inf, 0, np.nan])


def test_array_argument_raises():
    with pytest.raises(numba.TypingError, match=r"takes real scalars, got array\(float64"):
        sigmoid(np.zeros(2))
