"""The reference for cross entropy and KL divergence, on float64 rows of counts.

a and b are the counts p and q, scaled by powers of two so that their sums cannot overflow.
"""

import numpy as np


def _scale_rows(counts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Each row divided by a power of two near its maximum, and the exponent of that power."""
    exponent = np.frexp(counts.max(axis=1, keepdims=True))[1]
    return np.ldexp(counts, -exponent), exponent


def _sum_rows(rows: np.ndarray) -> np.ndarray:
    return rows.sum(axis=1, keepdims=True)


def _compute_log_ratio(x: np.ndarray, y: np.ndarray, exponent: np.ndarray) -> np.ndarray:
    """log(2**exponent · x / y), even if the ratio would overflow or underflow."""
    x_mantissa, x_exponent = np.frexp(x)
    y_mantissa, y_exponent = np.frexp(y)
    return np.log(x_mantissa / y_mantissa) + np.log(2) * (x_exponent - y_exponent + exponent)


def _average_terms(p: np.ndarray, q: np.ndarray, a: np.ndarray, terms: np.ndarray) -> np.ndarray:
    total = np.where(((p > 0) & (q == 0)).any(axis=1), np.inf, terms.sum(axis=1))
    return np.where(np.isnan(q).any(axis=1), np.nan, np.maximum(total, 0) / a.sum(axis=1))


def compute_cross_entropy(p: np.ndarray, q: np.ndarray) -> np.ndarray:
    a, _ = _scale_rows(p)
    b, q_exponent = _scale_rows(q)
    # The log-probability of a dominant class depends on the others, which Σb rounds away.
    is_dominant = b > 0.6 * _sum_rows(b)
    other_sum = _sum_rows(np.where(is_dominant, 0, b))
    negative_log_q = np.where(
        is_dominant, np.log1p(other_sum / b), _compute_log_ratio(_sum_rows(b), q, q_exponent)
    )
    return _average_terms(p, q, a, np.where(p == 0, 0, a * negative_log_q))


def _split_mantissa(x: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Veltkamp's splitting into two 26-bit parts, whose products are exact."""
    scaled = x * (2**27 + 1)
    high = scaled - (scaled - x)
    return high, x - high


def compute_divergence(p: np.ndarray, q: np.ndarray) -> np.ndarray:
    """With c = Σa / Σb and d = a - cb, sum a · log(a / cb) - d: no term is negative."""
    a, p_exponent = _scale_rows(p)
    b, q_exponent = _scale_rows(q)
    c = _sum_rows(a) / _sum_rows(b)
    c_high, c_low = _split_mantissa(c)
    b_high, b_low = _split_mantissa(b)
    d = a - c_high * b_high - c_high * b_low - c_low * b_high - c_low * b_low
    correction = _sum_rows(d) / _sum_rows(b) * b  # for the rounding of c
    d = np.where(abs(d - correction) < 2.0**-44 * abs(correction), 0, d - correction)
    s = d / (2 * a - d)  # log(a / cb) = 2 atanh(s) = 2s + 2s³/3 + 2s⁵/5 + ...
    series_terms = s * d + a * s**3 * np.polyval(2 / np.arange(37, 2, -2), s * s)
    q_mantissa, exponent = np.frexp(q)
    log_ratio = _compute_log_ratio(p, c * q_mantissa, q_exponent - p_exponent - exponent)
    direct_terms = np.where(p == 0, 0, a * log_ratio) - d
    return _average_terms(p, q, a, np.where(abs(s) < 1 / 3, series_terms, direct_terms))
