"""The information measures of continuous distributions from scipy.stats.

KL(p || q) is the expectation under p of the log ratio, log p - log q. It is integrated over the
quantiles of p, which finds the mass of p however narrow or distant it is. On each side of the
median the variable is the depth, -log(tail mass), in which heavy tails and poles are smooth.
"""

import math
import warnings
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from scipy import integrate, stats

from fastlogit._threads import ForkSafeLock

_RELATIVE_TOLERANCE = 1e-6  # on the estimated error of a result
_ROUNDING_ERROR = 1e-14  # of a difference of log densities
_MIN_NORMAL_LOG_DENSITY = -500  # below this, a density may be about to underflow
_MEDIAN_DEPTH = math.log(2)
_PROBE_DEPTHS = np.geomspace(0.7, 690, 80)
_FIXED_BREAKPOINTS = (2, 6, 20, 60, 200)
# Overlapping `catch_warnings` blocks would leave the host's warnings disabled.
_warning_filters = ForkSafeLock()


class _Tail(NamedTuple):
    """The probability mass beyond x on one side, and its inverse."""

    mass: Callable
    quantile: Callable


class _Tails(NamedTuple):
    lower: _Tail
    upper: _Tail


class _Estimate(NamedTuple):
    value: float
    error: float


_UNDEFINED = _Estimate(math.nan, math.nan)


def _is_frozen(distribution: Any) -> bool:
    """Return True for an `rv_continuous` with parameters, False for SciPy's newer classes."""
    return isinstance(getattr(distribution, "dist", None), stats.rv_continuous)


def _get_parameters(frozen: Any) -> dict[str, Any]:
    names = [*(frozen.dist.shapes or "").replace(",", " ").split(), "loc", "scale"]
    return {"loc": 0.0, **dict(zip(names, frozen.args, strict=False)), **frozen.kwds}


def _check_distribution(value: Any, name: str) -> Any:
    if isinstance(value, stats.rv_continuous) and not value.numargs:
        value = value()
    # SciPy's newer classes all have both a pdf and a pmf.
    is_discrete = any("Discrete" in base.__name__ for base in type(value).__mro__)
    if is_discrete or not (_is_frozen(value) or hasattr(value, "iccdf")):
        raise TypeError(
            "p and q must be arrays, or else both continuous scipy.stats distributions with "
            f"their parameters given; {name} is a {type(value).__name__}. For a discrete "
            "distribution, pass the values of its pmf."
        )
    support = np.array(value.support())
    if support.shape != (2,) or np.isnan(support).any():
        raise ValueError(f"{name} must have one valid number for each of its parameters")
    if isinstance(getattr(value, "dist", None), type(stats.laplace)):
        return stats.laplace_asymmetric(1, **_get_parameters(value))  # its logpdf cannot underflow
    return value


def _get_tails(distribution: Any) -> _Tails:
    if _is_frozen(distribution):
        return _Tails(
            _Tail(distribution.cdf, distribution.ppf), _Tail(distribution.sf, distribution.isf)
        )
    return _Tails(
        _Tail(distribution.cdf, distribution.icdf), _Tail(distribution.ccdf, distribution.iccdf)
    )


def _center_on_p(p: Any, q: Any) -> tuple[Any, Any]:
    """Shift both so that p is located at 0, where floats are dense enough for any scale."""
    if not (_is_frozen(p) and _is_frozen(q)):
        return p, q
    p_parameters = _get_parameters(p)
    q_parameters = _get_parameters(q)
    q_parameters["loc"] = q_parameters["loc"] - p_parameters["loc"]
    p_parameters["loc"] = 0.0
    return p.dist(**p_parameters), q.dist(**q_parameters)


def _get_bin_edges(distribution: Any) -> np.ndarray:
    """Quadrature would have to search for each edge of a histogram, and could miss an empty bin."""
    if not isinstance(getattr(distribution, "dist", None), stats.rv_histogram):
        return np.empty(0)
    parameters = _get_parameters(distribution)
    return parameters["loc"] + parameters.get("scale", 1) * distribution.dist._hbins


def _is_support_covered(p: Any, q: Any) -> bool:
    p_low, p_high = p.support()
    q_low, q_high = q.support()
    bounds = [abs(bound) for bound in (p_low, p_high) if math.isfinite(bound)]
    rounding = 4 * np.spacing(max(bounds, default=0.0))  # a bound is loc + scale, as in 0.1 + 0.2
    return bool(q_low <= p_low + rounding and q_high >= p_high - rounding)


def _is_density_exactly_zero(q: Any, x: float) -> bool:
    """Bisect to where the density becomes 0. One that merely underflows is tiny just before."""
    inside = float(_get_tails(q).lower.quantile(0.4))
    outside = x
    while (middle := inside / 2 + outside / 2) not in (inside, outside):
        if q.logpdf(middle) == -math.inf:
            outside = middle
        else:
            inside = middle
    return bool(q.logpdf(inside) > _MIN_NORMAL_LOG_DENSITY)


class _DivergenceIntegral:
    def __init__(self, p: Any, q: Any) -> None:
        self._p = p
        self._q = q
        self._q_low, self._q_high = q.support()

    def _compute_log_ratio(self, x: Any) -> Any:
        """Raise OverflowError if q has no mass at x, which makes the divergence infinite."""
        log_p = np.asarray(self._p.logpdf(x))
        log_q = np.asarray(self._q.logpdf(x))
        is_zero = (log_q == -math.inf) & np.isfinite(log_p)
        is_zero &= (self._q_low < x) & (x < self._q_high)
        if is_zero.any() and _is_density_exactly_zero(self._q, float(np.asarray(x)[is_zero][0])):
            raise OverflowError
        return log_p - log_q

    def _probe_tail(self, tail: _Tail) -> tuple[np.ndarray, np.ndarray]:
        """Return the depths up to where SciPy's functions lose accuracy, and their log ratios."""
        x = tail.quantile(np.exp(-_PROBE_DEPTHS))
        round_trip_error = abs(tail.mass(x) * np.exp(_PROBE_DEPTHS) - 1)
        log_ratios = self._compute_log_ratio(x[np.logical_and.accumulate(round_trip_error < 1e-7)])
        count = int(np.logical_and.accumulate(np.isfinite(log_ratios)).sum())
        return _PROBE_DEPTHS[:count], log_ratios[:count]

    def _find_breakpoints(self, tail: _Tail, max_depth: float) -> np.ndarray:
        q_median = _get_tails(self._q).lower.quantile(0.5)  # a density is often not smooth there
        nonsmooth_points = np.r_[q_median, _get_bin_edges(self._p), _get_bin_edges(self._q)]
        depths = np.sort(np.r_[-np.log(tail.mass(nonsmooth_points)), _FIXED_BREAKPOINTS])
        depths = depths[(depths > _MEDIAN_DEPTH) & (depths < max_depth)]
        return depths[np.diff(depths, prepend=_MEDIAN_DEPTH) > 1e-9]  # drops rounded duplicates

    def _integrate_tail(self, p_tail: _Tail, q_tail: _Tail, is_compensated: bool) -> _Estimate:
        """If `is_compensated`, add q - p to the integrand, which prevents cancellation."""
        depths, log_ratios = self._probe_tail(p_tail)
        if len(depths) < 3:
            return _UNDEFINED
        max_depth = depths[-1]
        remaining_mass = math.exp(-max_depth)
        # Extrapolate the log ratio linearly in the depth, which is exact for two power laws.
        slopes = np.diff(log_ratios[-3:]) / np.diff(depths[-3:])
        remainder = remaining_mass * (log_ratios[-1] + slopes[1])
        remainder_error = remaining_mass * abs(slopes[1] - slopes[0])
        last_values = log_ratios[-3:] * np.exp(-depths[-3:])
        if last_values[0] > 0 and np.all(last_values[1:] > (1 - 1e-6) * last_values[:-1]):
            # The integrand does not decay.
            if max_depth > 100 or last_values[-1] > 1e100:
                return _Estimate(math.inf, 0.0)
            remainder_error = max(remainder_error, max_depth * last_values[-1])

        def compute_integrand(depth: float) -> float:
            mass = math.exp(-depth)
            log_ratio = self._compute_log_ratio(p_tail.quantile(mass))
            if not is_compensated:
                return mass * log_ratio
            if log_ratio < -1:
                return mass * log_ratio + np.exp(-depth - log_ratio) - mass
            return mass * (log_ratio + np.expm1(-log_ratio))

        breakpoints = self._find_breakpoints(p_tail, max_depth)
        max_subdivisions = 25 if is_compensated else 400  # rounding noise would exhaust any limit
        integral, error, *_ = integrate.quad(
            compute_integrand,
            _MEDIAN_DEPTH,
            max_depth,
            points=breakpoints if breakpoints.size else None,
            epsabs=1e-26 if is_compensated else _ROUNDING_ERROR,
            epsrel=1e-10,
            limit=breakpoints.size + max_subdivisions,
            full_output=True,
        )
        if not math.isfinite(integral):
            return _UNDEFINED
        if is_compensated:
            remainder += q_tail.mass(p_tail.quantile(remaining_mass)) - remaining_mass
        return _Estimate(integral + remainder, error + remainder_error)

    def _integrate_both_tails(self, is_compensated: bool) -> _Estimate:
        lower, upper = (
            self._integrate_tail(p_tail, q_tail, is_compensated)
            for p_tail, q_tail in zip(_get_tails(self._p), _get_tails(self._q), strict=True)
        )
        if math.inf in (lower.value, upper.value):
            return _Estimate(math.inf, 0.0)
        return _Estimate(lower.value + upper.value, lower.error + upper.error)

    def evaluate(self) -> float:
        try:
            estimate = self._integrate_both_tails(is_compensated=False)
        except OverflowError:
            return math.inf
        if estimate.error > 1e-9 * estimate.value and estimate.value < 1e-3:
            refined = self._integrate_both_tails(is_compensated=True)
            is_consistent = abs(refined.value - estimate.value) <= estimate.error + _ROUNDING_ERROR
            if is_consistent and refined.error <= estimate.error:
                estimate = refined
        if not estimate.error <= _RELATIVE_TOLERANCE * abs(estimate.value) + 10 * _ROUNDING_ERROR:
            raise ValueError(
                "the integral over p and q does not converge to 6 digits: where p has mass, a "
                "logpdf underflows, is not smooth enough, or is too narrow for floating point"
            )
        return max(float(estimate.value), 0.0)


def compute_measure(inputs: dict[str, Any], is_divergence: bool) -> float:
    """Return, in nats, the entropy of "p" or, with "q", the cross entropy or the divergence."""
    distributions = {name: _check_distribution(value, name) for name, value in inputs.items()}
    p = distributions["p"]
    entropy = 0.0 if is_divergence else float(p.entropy())
    if "q" not in distributions:
        return entropy
    q = distributions["q"]
    # The tails are probed until SciPy's functions fail.
    with np.errstate(all="ignore"), _warning_filters.lock, warnings.catch_warnings(action="ignore"):
        if not _is_support_covered(p, q):
            return entropy + math.inf
        return entropy + _DivergenceIntegral(*_center_on_p(p, q)).evaluate()
