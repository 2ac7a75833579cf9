"""The information measures of scipy.stats distributions, against closed forms."""

import warnings
from concurrent.futures import ThreadPoolExecutor
from math import inf, log, pi, sqrt

import mpmath
import numpy as np
import pytest
from scipy import stats
from scipy.special import betaln, digamma, gammaln

import fastlogit as fl


@mpmath.workprec(200)
def make_normal_case(p_loc, p_scale, q_loc, q_scale):
    ratio = mpmath.mpf(p_scale) / q_scale
    shift = (mpmath.mpf(p_loc) - q_loc) / q_scale
    return (
        stats.norm(p_loc, p_scale),
        stats.norm(q_loc, q_scale),
        (ratio**2 + shift**2 - 1) / 2 - mpmath.log(ratio),
    )


def make_gamma_case(a, b):
    return stats.gamma(a), stats.gamma(a=b), (a - b) * digamma(a) - gammaln(a) + gammaln(b)


def make_beta_case(a, b, c, d):
    terms = (a - c) * digamma(a) + (b - d) * digamma(b) + (c + d - a - b) * digamma(a + b)
    return stats.beta(a, b), stats.beta(c, d), betaln(c, d) - betaln(a, b) + terms


def make_cauchy_case(p_loc, p_scale, q_loc, q_scale):
    return (
        stats.cauchy(p_loc, p_scale),
        stats.cauchy(q_loc, q_scale),
        log(((p_scale + q_scale) ** 2 + (p_loc - q_loc) ** 2) / (4 * p_scale * q_scale)),
    )


def make_histogram(*counts):
    return stats.rv_histogram((counts, np.arange(len(counts) + 1)), density=False)


class UnderflowingLaplace(stats.rv_continuous):
    """A Laplace distribution whose logpdf is the logarithm of its pdf."""

    def _pdf(self, x):
        return np.exp(-abs(x)) / 2

    def _ppf(self, q):
        return stats.laplace.ppf(q)


CASES = {
    "normal": make_normal_case(0, 1, 1, 2),
    "far apart": make_normal_case(0, 1, 1e6, 1),
    "narrow in wide": make_normal_case(5, 1e-9, 0, 1e3),
    "wide in narrow": make_normal_case(0, 1e3, 5, 1e-9),
    "narrow and far from 0": make_normal_case(1e6, 1e-8, 1e6 + 1e-8, 2e-8),
    "nearly equal": make_normal_case(0, 1, 1e-6, 1),
    "equal": make_normal_case(3, 2, 3, 2),
    "gamma": make_gamma_case(3, 7),
    "a pole at 0": make_gamma_case(0.01, 2),
    "beta": make_beta_case(2, 5, 3, 1),
    "poles at both ends": make_beta_case(0.2, 0.3, 2, 2),
    "heavy tails": make_cauchy_case(0, 1, 100, 1e-3),
    "a kink": (stats.laplace(), stats.laplace(1.3), np.exp(-1.3) + 0.3),
    "far apart kinks": (stats.laplace(), stats.laplace(1000), 999),
    "exponential": (stats.expon(), stats.expon(scale=4), log(4) - 0.75),
    "q underflows far out": (
        stats.norm(),
        UnderflowingLaplace()(0, 0.01),
        100 * sqrt(2 / pi) + log(0.02) - log(2 * pi * np.e) / 2,
    ),
    "nested supports": (stats.uniform(0.1, 0.2), stats.uniform(0, 0.3), log(1.5)),
    "histograms": (make_histogram(1, 0, 3), make_histogram(2, 1, 1), log(0.5) / 4 + 0.75 * log(3)),
    "outside the support": (stats.norm(), stats.uniform(-100, 200), inf),
    "a gap": (stats.uniform(0, 3), make_histogram(1, 0, 1), inf),
    "infinite variance": (stats.cauchy(), stats.norm(), inf),
    "barely infinite variance": (stats.t(2), stats.norm(), inf),
}


@pytest.mark.parametrize("case", CASES)
def test_divergence_matches_the_closed_form(case):
    p, q, expected = CASES[case]
    assert fl.kl_divergence(p, q) == pytest.approx(float(expected), rel=1e-7, abs=1e-25)


def test_histograms_of_many_bins():
    p, q = np.random.default_rng(0).integers(1, 100, (2, 30))
    p[5:7] = 0
    q[5] = 0
    # The same edges but for rounding.
    p_histogram = make_histogram(*p)(0.3, 0.1)
    q_histogram = stats.rv_histogram((q, np.linspace(0.3, 3.3, 31)), density=False)
    expected = stats.entropy(p, q)
    assert fl.kl_divergence(p_histogram, q_histogram) == pytest.approx(expected, rel=1e-9)
    narrow_gap = stats.rv_histogram(([1, 0, 1], [0, 0.7, 0.7001, 3]), density=True)
    assert fl.kl_divergence(stats.uniform(0, 3), narrow_gap) == inf


def test_concurrent_calls_restore_the_warning_filters():
    before = list(warnings.filters)
    with ThreadPoolExecutor(2) as pool:  # the call that starts first also ends first
        list(pool.map(fl.kl_divergence, [stats.uniform(), stats.norm()], [stats.cauchy()] * 2))
    assert warnings.filters == before


def test_entropy_cross_entropy_and_base():
    assert fl.entropy(stats.uniform(0, 0.25), base=2) == pytest.approx(-2)
    cross = fl.cross_entropy(stats.expon(scale=2), stats.expon(scale=5), base=2)
    assert cross == pytest.approx((log(5) + 2 / 5) / log(2), rel=1e-9)


@pytest.mark.skipif(not hasattr(stats, "Binomial"), reason="SciPy lacks the newer distributions")
def test_newer_distribution_classes():
    expected = float(make_normal_case(0, 1, 1, 2)[2])
    for q in (stats.Normal(mu=1, sigma=2), stats.norm(1, 2)):
        assert fl.kl_divergence(stats.Normal(), q) == pytest.approx(expected, rel=1e-9)
    with pytest.raises(TypeError, match="pass the values of its pmf"):
        fl.entropy(stats.Binomial(n=3, p=0.5))


def test_underflowing_density_is_not_treated_as_zero():
    with pytest.raises(ValueError, match="underflows"):
        fl.kl_divergence(stats.norm(1000), UnderflowingLaplace())


@pytest.mark.parametrize(
    "q, error, message",
    [
        ([0.5, 0.5], TypeError, "q is a list"),
        (stats.poisson(3), TypeError, "pmf"),
        (stats.gamma, TypeError, "parameters given"),
        (stats.multivariate_normal([0, 0]), TypeError, "multivariate_normal"),
        (stats.norm(0, -1), ValueError, "one valid number"),
        (stats.norm([0, 1]), ValueError, "one valid number"),
    ],
)
def test_invalid_distribution_is_named(q, error, message):
    with pytest.raises(error, match=message):
        fl.kl_divergence(stats.norm(), q)
