"""Exact values of the elementwise functions, and errors in units in the last place (ULP)."""

from functools import cache
from types import SimpleNamespace
from typing import NamedTuple

import mpmath
import numpy as np

import fastlogit as fl

MAX_ULP_ERROR = 3  # as docs/math.md states
MPMATH = SimpleNamespace(
    exp=np.frompyfunc(mpmath.exp, 1, 1),
    log1p=np.frompyfunc(mpmath.log1p, 1, 1),
    widen=np.frompyfunc(lambda x: mpmath.mpf(float(x)), 1, 1),
)
LONG_DOUBLE = SimpleNamespace(exp=np.exp, log1p=np.log1p, widen=np.longdouble)


class Inputs(NamedTuple):
    z: np.ndarray
    p: np.ndarray
    hard_labels: np.ndarray
    soft_labels: np.ndarray


def make_inputs(dtype, size, seed=0):
    """Logits up to where results underflow, and probabilities concentrated at 0, 1/2 and 1."""
    rng = np.random.default_rng(seed)
    info = np.finfo(dtype)
    count = size // 8
    subnormal_limit = -np.log(float(info.tiny))
    underflow_limit = -np.log(float(info.smallest_subnormal))
    magnitudes = [
        rng.uniform(0, 2, 2 * count),
        rng.uniform(0, 8, count),
        rng.uniform(0, 40, count),
        rng.uniform(0, underflow_limit + 2, count),
        rng.uniform(subnormal_limit - 1, underflow_limit + 2, count),
        np.exp(-rng.uniform(0, 40, count)),
        # Both sides of the interval boundaries of exp's range reduction
        (rng.integers(0, 30, count) + 0.5) * np.log(2) + rng.normal(0, 1e-3, count),
    ]
    z = (np.concatenate(magnitudes) * rng.choice([-1, 1], 8 * count)).astype(dtype)
    distances = np.exp2(-rng.uniform(1, info.nmant, (2, count)))
    p = [
        rng.uniform(info.eps, 1 - info.eps, 4 * count),
        np.exp(-rng.uniform(0.1, underflow_limit, count)),
        np.exp(-rng.uniform(subnormal_limit - 1, underflow_limit, count)),
        1 - distances[0],
        0.5 + distances[1] * rng.choice([-0.5, 0.5], count),
    ]
    # Half of the soft labels are at the gradient's root.
    soft_labels = np.where(rng.random(z.size) < 0.5, rng.random(z.size), (1 + np.tanh(z / 2)) / 2)
    hard_labels = rng.integers(0, 2, z.size)
    return Inputs(z, *(x.astype(dtype) for x in (np.concatenate(p), hard_labels, soft_labels)))


def compute_results(inputs, library=fl):
    """Evaluate each function of `library`, which is fastlogit or an object with its functions."""
    z, p, hard_labels, soft_labels = inputs
    gradient, hessian = library.logistic_grad_and_hess(hard_labels, z)
    return {
        "softplus": library.softplus(z),
        "log_sigmoid": library.log_sigmoid(z),
        "sigmoid": library.sigmoid(z),
        "logit": library.logit(p),
        "loss": library.logistic_loss(hard_labels, z, reduction="none"),
        "gradient": gradient,
        "hessian": hessian,
        "loss, soft label": library.logistic_loss(soft_labels, z, reduction="none"),
        "gradient, soft label": library.logistic_grad_and_hess(soft_labels, z)[0],
    }


class ExactValues:
    """Extended-precision values as the nearest float64 and a remainder, for fast comparisons.

    Errors are in ULP of `magnitude`, in `dtype`.
    """

    def __init__(self, values, magnitude, dtype, arithmetic):
        info = np.finfo(dtype)
        magnitude = np.maximum(np.abs(magnitude.astype(np.float64)), float(info.tiny))
        self.ulp = np.ldexp(1.0, np.frexp(magnitude)[1] - 1 - info.nmant)
        self.nearest = values.astype(np.float64)
        remainder = (values - arithmetic.widen(self.nearest)) / arithmetic.widen(self.ulp)
        self.remainder = remainder.astype(np.float64)

    def compute_ulp_errors(self, result):
        return np.abs((result - self.nearest) / self.ulp - self.remainder)


@mpmath.workprec(120)
def compute_expected(inputs, arithmetic):
    """Evaluate the definitions directly, with the keys of `compute_results`."""
    z, p, hard_labels, t = map(arithmetic.widen, inputs)
    odds = arithmetic.exp(z)
    softplus = arithmetic.log1p(odds)
    softplus_of_negative = arithmetic.log1p(1 / odds)
    sigmoid = odds / (1 + odds)
    complement = 1 / (1 + odds)
    logit_magnitude = arithmetic.log1p(abs(2 * p - 1) / np.minimum(p, 1 - p))
    values = {
        "softplus": softplus,
        "log_sigmoid": -softplus_of_negative,
        "sigmoid": sigmoid,
        "logit": np.where(inputs.p < 0.5, -logit_magnitude, logit_magnitude),
        "loss": np.where(hard_labels == 1, softplus_of_negative, softplus),
        "gradient": np.where(hard_labels == 1, -complement, sigmoid),
        "hessian": sigmoid * complement,
        "loss, soft label": t * softplus_of_negative + (1 - t) * softplus,
        "gradient, soft label": (1 - t) * sigmoid - t * complement,
    }
    larger_term = np.where(inputs.z > 0, np.maximum(1 - t, complement), np.maximum(t, sigmoid))
    magnitudes = {**values, "gradient, soft label": larger_term}
    return {
        name: ExactValues(values[name], magnitudes[name], inputs.z.dtype, arithmetic)
        for name in values
    }


def compute_max_errors(results, expected):
    return {
        name: float(expected[name].compute_ulp_errors(result).max())
        for name, result in results.items()
    }


@cache
def make_mpmath_cases(dtype):
    """Return inputs and their exact results."""
    inputs = make_inputs(dtype, 4000)
    return inputs, compute_expected(inputs, MPMATH)
