"""Scalar math with no library calls, so that loops over it vectorize. csrc/ has the C version.

Each function keeps the precision of its argument. `decay` always stands for exp(-|z|), which a
caller computes once with `exp_negative` and shares between the loss and its derivatives.
Errors are measured, in units in the last place (ULP), for both precisions. The logit, the sigmoid,
the softplus, the loss and its derivatives are within 3 ULP for any argument; see docs/math.md.
"""

import math

from fastlogit._jit.decorators import inline
from fastlogit._jit.intrinsics import (
    cast_like,
    evaluate_polynomial,
    from_bits,
    muladd,
    select_by_precision,
    to_bits,
)
from fastlogit._jit.polynomials import ATANH_FLOAT32, ATANH_FLOAT64, EXP_FLOAT32, EXP_FLOAT64

# ln 2 = high + low. The high part has so few bits that its product with any exponent is exact.
_LN2_HIGH_32 = float.fromhex("0x1.62e4p-1")
_LN2_LOW_32 = float.fromhex("0x1.7f7d1cp-20")
_LN2_HIGH_64 = float.fromhex("0x1.62e42ffp-1")
_LN2_LOW_64 = float.fromhex("-0x1.718432a1b0e26p-35")
_LOG2_E = 1.4426950408889634


@inline
def exp_negative(x: float) -> float:
    """Return exp(-x). Range: x in [0, inf], or NaN. Error: below 1.2 ULP."""
    underflow_limit = select_by_precision(x, 105, 746)
    x = underflow_limit if x > underflow_limit else x  # NaN propagates
    # Adding `shift` rounds to an integer k and leaves the exponent field of 2^(k+64) in the low
    # bits. The extra 64 keeps that power normal when the result is subnormal.
    shift = select_by_precision(x, 1.5 * 2**23 + 127 + 64, 1.5 * 2**52 + 1023 + 64)
    shifted = muladd(x, -_LOG2_E, shift)
    exponent = shifted - shift
    reduced = muladd(exponent, select_by_precision(x, -_LN2_HIGH_32, -_LN2_HIGH_64), -x)
    reduced = muladd(exponent, select_by_precision(x, -_LN2_LOW_32, -_LN2_LOW_64), reduced)
    power = from_bits(x, to_bits(shifted) << int(select_by_precision(x, 23, 52)))
    square = reduced * reduced
    series = evaluate_polynomial(reduced, EXP_FLOAT32, EXP_FLOAT64)
    exp_reduced = cast_like(x, 1) + muladd(square, series, reduced)
    return exp_reduced * power * cast_like(x, 2.0**-64)


@inline
def log1p_small(x: float) -> float:
    """Return log(1 + x), as 2 atanh(ratio) with an exact leading term x.

    Range: x in [-1/2, 1]. Error: below 1.5 ULP.
    """
    ratio = x / (cast_like(x, 2) + x)
    square = ratio * ratio
    series = evaluate_polynomial(square, ATANH_FLOAT32, ATANH_FLOAT64)
    return muladd(ratio, muladd(square, series, -x), x)


@inline
def split_exponent(x: float) -> tuple[float, float]:
    """Write a positive normal x as 2^exponent (1 + fraction), with 1 + fraction in [3/4, 3/2)."""
    mantissa_width = int(select_by_precision(x, 23, 52))
    lower_bound_bits = to_bits(cast_like(x, 0.75))
    bits = cast_like(lower_bound_bits, to_bits(x) - lower_bound_bits)
    shift = select_by_precision(x, 1.5 * 2**23, 1.5 * 2**52)  # its ULP is 1
    exponent = from_bits(x, to_bits(shift) + (bits >> mantissa_width)) - shift
    mantissa = from_bits(x, (bits & ((1 << mantissa_width) - 1)) + lower_bound_bits)
    return exponent, mantissa - cast_like(x, 1)


@inline
def log_from_exponent(exponent: float, fraction: float) -> float:
    """Return log(2^exponent (1 + fraction)) for `split_exponent`'s results, within 1.5 ULP."""
    ln2_low = select_by_precision(exponent, _LN2_LOW_32, _LN2_LOW_64)
    ln2_high = select_by_precision(exponent, _LN2_HIGH_32, _LN2_HIGH_64)
    return muladd(exponent, ln2_high, muladd(exponent, ln2_low, log1p_small(fraction)))


@inline
def logit(p: float) -> float:
    zero = cast_like(p, 0)
    one = cast_like(p, 1)
    tail = p if p < cast_like(p, 0.5) else one - p
    is_central = tail > cast_like(p, 1 / 3)  # `odds` is then the odds minus 1, formed exactly
    is_tiny = tail < cast_like(p, 2.0**-100)  # the odds may overflow, so they are scaled
    numerator = one - (tail + tail if is_central else tail)
    odds = numerator / (tail * cast_like(p, 2.0**64) if is_tiny else tail)
    exponent, fraction = split_exponent(odds)
    exponent = exponent + cast_like(p, 64) if is_tiny else exponent
    log_odds = log_from_exponent(zero if is_central else exponent, odds if is_central else fraction)
    if not tail > zero:
        log_odds = cast_like(p, math.inf) if tail == zero else cast_like(p, math.nan)
    return -log_odds if p < cast_like(p, 0.5) else log_odds


@inline
def compute_sigmoid(z: float, decay: float) -> float:
    one = cast_like(z, 1)
    return (one if z > cast_like(z, 0) else decay) / (one + decay)


@inline
def compute_softplus(z: float, decay: float) -> float:
    zero = cast_like(z, 0)
    return (z if z > zero else zero) + log1p_small(decay)


@inline
def multiply_or_zero(factor: float, value: float) -> float:
    """Return factor * value, which is 0 for a zero factor even if `value` is infinite or NaN."""
    return cast_like(value, 0) if factor == cast_like(factor, 0) else factor * value


@inline
def compute_error_probability(label: float, z: float) -> float:
    """Return the probability that `label` assigns to the class that `z` does not predict."""
    target = label if label > cast_like(label, 0) else cast_like(label, 0)
    return cast_like(z, cast_like(z, 1) - target) if z > cast_like(z, 0) else cast_like(z, target)


@inline
def compute_logistic_loss(z: float, decay: float, error_probability: float) -> float:
    return log1p_small(decay) + multiply_or_zero(error_probability, abs(z))


@inline
def compute_logistic_gradient(z: float, decay: float, error_probability: float) -> float:
    excess = error_probability - decay / (cast_like(decay, 1) + decay)
    return excess if z > cast_like(z, 0) else -excess


@inline
def compute_logistic_hessian(decay: float) -> float:
    return decay / muladd(decay, cast_like(decay, 2) + decay, 1)
