from functools import cache

import mpmath
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.metrics import log_loss
from support import exact

import fastlogit as fl

INF = np.inf
NAN = np.nan


@cache
@mpmath.workprec(120)
def make_difficult_cases(dtype):
    inputs = exact.make_inputs(dtype, 1000)
    y = np.r_[inputs.hard_labels, inputs.soft_labels]
    p = np.r_[inputs.p, inputs.p]
    exact_y = exact.MPMATH.widen(y)
    exact_p = exact.MPMATH.widen(p)
    log_p = np.frompyfunc(mpmath.log, 1, 1)(exact_p)
    loss = -exact_y * log_p - (1 - exact_y) * exact.MPMATH.log1p(-exact_p)
    return y, p, exact.ExactValues(loss, loss, dtype, exact.MPMATH)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_error_is_within_the_ulp_bound(kernels, dtype):
    y, p, expected = make_difficult_cases(dtype)
    loss = fl.binary_cross_entropy(y, p, reduction="none")
    assert loss.dtype == dtype
    assert expected.compute_ulp_errors(loss).max() <= exact.MAX_ULP_ERROR


def test_known_values(kernels):
    assert fl.binary_cross_entropy([1], [0.9]) == pytest.approx(0.10536051565782628, rel=3e-16)
    assert fl.binary_cross_entropy(np.float32([1, 0]), np.float32([1, 0])) == 0
    y = [1, 0, 1, 0, 0.5, 0, 1, 0]
    p = [1, 0, 0, 1, 1, 1e-300, NAN, NAN]
    loss = fl.binary_cross_entropy(y, p, reduction="none")
    assert_array_equal(loss, [0, 0, INF, INF, INF, 1e-300, NAN, NAN])
    assert not np.signbit(loss[:2]).any()
    assert fl.binary_cross_entropy(y, p, sample_weight=[1, 1, 0, 0, 0, 0, 0, 0]) == 0
    assert fl.binary_cross_entropy([], [], reduction="sum") == 0


def test_labels_weights_and_reductions_match_scikit_learn(kernels):
    rng = np.random.default_rng(0)
    y = rng.integers(0, 2, 30_001)
    p = rng.random(30_001)
    weight = rng.random(30_001)
    for weights in (None, weight):
        for reduction in ("mean", "sum"):
            expected = log_loss(y, p, sample_weight=weights, normalize=reduction == "mean")
            for labels in (y, 2 * y - 1, y == 1):
                loss = fl.binary_cross_entropy(
                    labels, p, sample_weight=weights, reduction=reduction
                )
                assert loss == pytest.approx(expected, rel=1e-13)
    y, p, weight = (array[:6].reshape(2, 3).T for array in (y, p, weight.astype(np.float32)))
    options = {"sample_weight": weight, "reduction": "none"}
    from_logits = fl.logistic_loss(y, fl.logit(p), **options)
    assert_allclose(fl.binary_cross_entropy(y, p, **options), from_logits, rtol=1e-14)


@pytest.mark.parametrize(
    "y, p, options, message",
    [
        ([0, 1], [0.5, 1.5], {}, r"proba\[1\] = 1.5"),
        ([0, 1], [-1e-300, 1], {}, r"proba\[0\] = -1e-300"),
        ([0, 2], [0.5, 0.5], {}, r"y\[1\] = 2"),
        ([0, -1], [0.5, 0.5], {}, "mixes labels"),
        ([0, 1], [[0.5, 0.5]] * 2, {}, r"shape \(2, 2\) to match proba"),
        ([0, 1], [0.5, 0.5], {"sample_weight": [1, NAN]}, r"sample_weight\[1\] = nan"),
        ([0, 1], [0.5, 0.5], {"sample_weight": [0, 0]}, "all zero"),
        ([0, 1], [0.5, 0.5], {"reduction": None}, "reduction"),
        ([], [], {}, "no rows"),
    ],
)
def test_invalid_input_is_named(kernels, y, p, options, message):
    with pytest.raises(ValueError, match=message):
        fl.binary_cross_entropy(y, p, **options)
