"""Scalar functions for your own `@numba.njit` code, from the source that the kernels use.

They are inlined and call no math library, so loops over them vectorize. A float32 logit gives
float32 results, and any other real number gives float64.
"""

from __future__ import annotations

import math
from typing import Any

from numba import TypingError, njit, types
from numba.extending import intrinsic

from fastlogit._jit import scalar_math
from fastlogit._jit.intrinsics import cast_like, define_intrinsic

__all__ = ["log_sigmoid", "logistic_loss_and_grad", "sigmoid", "softplus"]

# A callee would otherwise inherit the caller's fastmath, which breaks exp's range reduction.
_jit_scalar = njit(forceinline=True, fastmath=False, error_model="numpy")


@intrinsic
def _as_float(typing_context: Any, value: Any) -> Any:
    if not isinstance(value, types.Float | types.Integer | types.Boolean):
        raise TypingError(
            f"fastlogit.numba takes real scalars, got {value}; for arrays, loop over the "
            "elements or call the fastlogit function of the same name"
        )
    float_type = types.float32 if value == types.float32 else types.float64
    return define_intrinsic(float_type(float_type), lambda builder, converted: converted)


@_jit_scalar
def sigmoid(z: float) -> float:
    """Compute 1 / (1 + exp(-z)), with full relative accuracy in both tails.

    Parameters
    ----------
    z : float
        A logit.

    Returns
    -------
    float

    Examples
    --------
    >>> from fastlogit.numba import sigmoid
    >>> sigmoid(0.0)
    0.5
    """
    logit = _as_float(z)
    return scalar_math.compute_sigmoid(logit, scalar_math.exp_negative(abs(logit)))


@_jit_scalar
def softplus(z: float) -> float:
    """Compute log(1 + exp(z)), with full relative accuracy in both tails.

    Parameters
    ----------
    z : float
        A logit.

    Returns
    -------
    float

    Examples
    --------
    >>> from fastlogit.numba import softplus
    >>> softplus(800.0)
    800.0
    """
    logit = _as_float(z)
    return scalar_math.compute_softplus(logit, scalar_math.exp_negative(abs(logit)))


@_jit_scalar
def log_sigmoid(z: float) -> float:
    """Compute log(sigmoid(z)), with full relative accuracy in both tails.

    Parameters
    ----------
    z : float
        A logit.

    Returns
    -------
    float

    Examples
    --------
    >>> from fastlogit.numba import log_sigmoid
    >>> log_sigmoid(-800.0)
    -800.0
    """
    return -softplus(-_as_float(z))


@_jit_scalar
def logistic_loss_and_grad(y: float, z: float) -> tuple[float, float]:
    """Compute the logistic loss of one prediction and its derivative with respect to the logit.

    Parameters
    ----------
    y : float, int or bool
        The label: -1 or a number in [0, 1]. Any other value gives NaN for both results, since an
        exception would prevent vectorization and can be lost inside `prange`.
    z : float
        The logit.

    Returns
    -------
    loss : float
    grad : float
        sigmoid(z) - y for y in [0, 1], computed without cancellation in the tails.

    Examples
    --------
    >>> from fastlogit.numba import logistic_loss_and_grad
    >>> logistic_loss_and_grad(1, -800.0)
    (800.0, -1.0)
    """
    label = _as_float(y)
    logit = _as_float(z)
    is_valid = (label == -1) | ((label >= 0) & (label <= 1))
    logit = logit if is_valid else cast_like(logit, math.nan)
    decay = scalar_math.exp_negative(abs(logit))
    error_probability = scalar_math.compute_error_probability(label, logit)
    return (
        scalar_math.compute_logistic_loss(logit, decay, error_probability),
        scalar_math.compute_logistic_gradient(logit, decay, error_probability),
    )
