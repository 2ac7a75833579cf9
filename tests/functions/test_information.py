from functools import cache

import mpmath
import numpy as np
import pandas as pd
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from scipy import stats

import fastlogit as fl

INF = np.inf
NAN = np.nan
EPS = np.finfo(float).eps


def compute_measures(p, q, **options):
    pair = fl.cross_entropy(p, q, **options), fl.kl_divergence(p, q, **options)
    return fl.entropy(p, **options), *pair


@mpmath.workprec(2400)
def compute_exact_measures(p, q):
    p, q = ([mpmath.mpf(float(x)) for x in counts] for counts in (p, q))
    p_sum = sum(p)
    q_sum = sum(q)
    pairs = [(a / p_sum, b / q_sum) for a, b in zip(p, q, strict=True) if a]
    entropy, cross = (-sum(pair[0] * mpmath.log(pair[side]) for pair in pairs) for side in (0, 1))
    return float(entropy), float(cross), float(cross - entropy)


@cache
def make_difficult_cases(n_classes, dtype):
    """Pairs that are unrelated, nearly equal, nearly proportional, peaked, or of extreme size."""
    rng = np.random.default_rng(n_classes)
    info = np.finfo(dtype)
    exponent_range = -np.log(float(info.tiny))
    pairs = []
    for distance in np.geomspace(info.eps, 1, 8):
        p = rng.random(n_classes) * (np.arange(n_classes) != 2)
        near = p * np.exp(distance * rng.normal(size=n_classes))
        pairs += [(p, near), (p * 1e5, near / 7), (p, rng.random(n_classes) ** 4)]
    for smallest in (5, 40, exponent_range / 2):
        p, q = np.exp(-smallest - rng.uniform(0, 3, (2, n_classes)))
        p[-1] = 1
        q[-1] = 1
        pairs += [(p, q), (3 * p, 7 * q), (p, q[::-1])]
    p, q = rng.uniform(0.5, 1, (2, n_classes)).astype(dtype)
    wide = np.r_[info.smallest_subnormal, q[1:] * info.max]
    pairs += [(p, np.r_[np.nextafter(p[0], 2), p[1:]]), (p * info.max, q * info.max), (p, wide)]
    pairs += [(p * info.tiny / 999, q), (p * info.max, q * info.tiny / 999)]
    P, Q = (np.array(side).astype(dtype) for side in zip(*pairs, strict=True))
    return P, Q, np.transpose([compute_exact_measures(p, q) for p, q in zip(P, Q, strict=True)])


@pytest.mark.parametrize("n_classes", [2, 5, 70])
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.slow
def test_full_relative_accuracy(kernels, dtype, n_classes):
    P, Q, expected = make_difficult_cases(n_classes, dtype)
    one_by_one = np.transpose([compute_measures(p, q) for p, q in zip(P, Q, strict=True)])
    assert_allclose(one_by_one, expected, rtol=10 * EPS)
    assert_array_equal(compute_measures(P, Q), one_by_one.astype(dtype), strict=True)


def test_accuracy_on_long_nearly_equal_distributions(kernels):
    p = np.array([0.1, 0.2, 0.7])
    q = np.array([0.1, 0.2 + 1e-15, 0.7]) / 3
    entropy, cross, divergence = compute_exact_measures(p, q)
    expected = entropy + np.log(50_000), cross + np.log(50_000), divergence
    assert_allclose(
        compute_measures(np.tile(p, 50_000), np.tile(q, 50_000)), expected, rtol=30 * EPS
    )


@pytest.mark.parametrize("n_classes", [3, 100])
def test_known_values(kernels, n_classes):
    def compute_padded(p, q, **options):
        return compute_measures(
            np.pad(p, (0, n_classes - len(p))), np.pad(q, (0, n_classes - len(q))), **options
        )

    assert compute_padded([0.5, 0.5], [1, 1], base=2) == (1, 1, 0)
    assert compute_padded([1, 1], [1, 1, 2], base=2) == pytest.approx((1, 2, 1), rel=2 * EPS)
    assert not np.signbit(compute_padded([1, 0], [1, 0])).any() and not any(
        compute_padded([1, 0], [1, 0])
    )
    assert compute_padded([1, 1], [1, 0])[1:] == (INF, INF)
    assert compute_padded([1e300, 5e-324], [1, 0])[1:] == (INF, INF)
    assert compute_padded([1, 2, 4], [3, 6, 12])[2] == 0
    assert type(fl.entropy(np.ones(n_classes, np.float32))) is float
    for p, q in [([NAN, 1], [1, 1]), ([NAN, 1], [0, 1]), ([NAN, 0], [1, 0])]:
        assert np.isnan(compute_padded(p, q)).all()
        assert np.isnan(compute_padded(q, p)[1:]).all()
    assert np.isnan(compute_padded([1, 1, 0], [1, 0, NAN])[1:]).all()


counts = st.one_of(st.just(0.0), st.floats(1e-300, 1e300), st.floats(0.5, 2))


@settings(
    max_examples=60,
    derandomize=True,
    deadline=None,
    suppress_health_check=[HealthCheck.function_scoped_fixture, HealthCheck.too_slow],
)
@given(st.lists(st.tuples(counts, counts), max_size=8), st.integers(1, 20))
def test_cross_entropy_is_entropy_plus_divergence(kernels, pairs, repeats):
    p, q = np.tile(np.transpose([*pairs, (1, 1)]), repeats)
    entropy, cross, divergence = compute_measures(p, q)
    assert 0 <= entropy <= np.log(p.size) * (1 + 20 * EPS)
    assert divergence >= 0 and fl.kl_divergence(p, p) == 0
    assert_allclose(cross, entropy + divergence, rtol=30 * EPS, atol=1e-310)


@pytest.mark.parametrize(
    "p_shape, q_shape, axis",
    [
        ((30_000, 3), (30_000, 3), -1),
        ((300, 130), (130,), 1),
        ((300, 130), (300, 1), 0),
        ((300, 4), (300, 4), 0),
        ((5, 1, 7), (6, 7), -1),
        ((3, 70, 9), (3, 70, 9), 1),
        ((2, 40_000), (1, 40_000), -1),
        ((4, 1), (), -1),
        ((4, 1), (4, 6), 0),
    ],
)
def test_any_axis_order_and_broadcast_match_scipy(kernels, p_shape, q_shape, axis):
    rng = np.random.default_rng(0)
    p = rng.random(p_shape)
    q = rng.random(q_shape)
    expected = stats.entropy(*np.broadcast_arrays(p, q), axis=axis, base=10)
    for layout in (p, np.asfortranarray(p), p.repeat(2, axis=0)[::2], p.astype(">f8")):
        result = fl.kl_divergence(layout, q, axis=axis, base=10)
        assert_allclose(result, expected, rtol=1e-11, atol=1e-15, strict=True)
        assert_allclose(fl.entropy(layout, axis=axis), stats.entropy(p, axis=axis), rtol=1e-13)
    with fl.config_context(threads=1):
        assert_array_equal(fl.kl_divergence(layout, q, axis=axis, base=10), result)


@pytest.mark.parametrize(
    "p_shape, q_shape, axis",
    [((3, 1), (3,), -1), ((4, 1), (4, 6), 1), ((4, 6), (), -1), ((4, 6), (6,), 0), ((3,), (1,), 0)],
)
@pytest.mark.parametrize("measure", [fl.cross_entropy, fl.kl_divergence])
def test_class_axis_is_not_broadcast(measure, p_shape, q_shape, axis):
    for shapes in ((p_shape, q_shape), (q_shape, p_shape)):
        with pytest.raises(ValueError, match="same number of classes along axis"):
            measure(*map(np.ones, shapes), axis=axis)


def test_input_formats(backend):
    table = pd.DataFrame({"entropy": [1, 3], "support": [1, 1]})
    assert_array_equal(fl.entropy(table), fl.entropy([[0.5, 0.5], [0.75, 0.25]]))
    assert fl.entropy([True, False, True], base=2) == 1
    assert fl.entropy(np.frombuffer(np.ones(4).tobytes()), base=2) == 2
    assert fl.entropy(np.full(2, 2**63 - 1), base=2) == 1
    assert fl.kl_divergence(np.ones((2, 2), np.float32), [1, 2]).dtype == np.float64
    assert fl.entropy(np.empty((0, 3))).shape == fl.entropy(np.empty((3, 0)), axis=0).shape == (0,)


@pytest.mark.parametrize(
    "p, q, message",
    [
        ([2, -1], [1, 1], r"p\[1\] = -1"),
        ([1, 1], [[1, 1], [-5e-324, 1]], r"q\[1, 0\] = -5e-324"),
        ([NAN, -1], [1, 1], r"p\[1\] = -1"),
        ([1, INF], [1, 1], r"p\[1\] = inf"),
        ([NAN, 1], [1, INF], r"q\[1\] = inf"),
        (np.r_[np.ones(99_999), -1], np.ones(100_000), r"p\[99999\] = -1"),
        ([[1, 1], [0, 0]], [1, 1], r"p\[1, :\] is all zero"),
        ([[1, 1], [1, 1]], [0, 0], r"q\[:\] is all zero"),
        (np.full(2, np.longdouble(1e-300) ** 2), [1, 1], r"p\[:\] is all zero"),
        ([1, 1], [1, 1, 1], r"shapes \(2,\) and \(3,\)"),
        ([], [], "one or more classes"),
        (0.5, 0.5, "an array of probabilities"),
    ],
)
def test_invalid_counts_are_named(kernels, p, q, message):
    for function in (fl.cross_entropy, fl.kl_divergence):
        with pytest.raises(ValueError, match=message):
            function(p, q)


def test_invalid_options_are_named():
    for base in (1, 0, -2, INF, NAN, "2"):
        with pytest.raises(ValueError, match="base must be"):
            fl.entropy([1, 1], base=base)
    with pytest.raises(ValueError, match="axis 1 is out of bounds"):
        fl.entropy([1, 1], axis=1)
    with pytest.raises(TypeError, match="axis must be an integer"):
        fl.entropy([1, 1], axis=None)
    with pytest.raises(TypeError, match="q must hold real numbers"):
        fl.kl_divergence([1, 1], None)
