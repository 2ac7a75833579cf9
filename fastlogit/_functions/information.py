"""Entropy, cross entropy and KL divergence, and the logistic loss from probabilities."""

from __future__ import annotations

import functools
import math
import numbers
from typing import Any, Literal, Protocol, overload

import numpy as np
from numpy.lib.array_utils import normalize_axis_index
from numpy.typing import ArrayLike

from fastlogit._backends.contract import ABSENT, INVALID_PROBABILITY, Distributions
from fastlogit._config import get_active_config
from fastlogit._functions.logistic import REDUCTIONS, ScalarReduction
from fastlogit._threads import ROW_WORK
from fastlogit._validation import checks, frames
from fastlogit._validation.checks import FloatArray
from fastlogit._validation.scalars import check_choice, is_integer

_ZERO_OFFSET = np.zeros(1, np.int64)
_ABSENT_DISTRIBUTIONS = Distributions(ABSENT, _ZERO_OFFSET, 0)
# The kernels vectorize across distributions if these are short, or strided and numerous.
_MAX_SHORT_CLASS_COUNT = 64
_MIN_STRIDED_DISTRIBUTION_COUNT = 16


class ContinuousDistribution(Protocol):
    """A continuous distribution from `scipy.stats`."""

    def entropy(self) -> Any: ...


def _compute_log_base(base: Any) -> float:
    if base is None:
        return 1.0
    if isinstance(base, numbers.Real) and 1 < float(base) < math.inf:
        return math.log(base)
    raise ValueError(f"base must be None or a finite number above 1, got {base!r}")


def _locate_distributions(
    array: np.ndarray, dtype: np.dtype, shape: tuple[int, ...], axis: int
) -> Distributions:
    """Describe `array`, broadcast to `shape`, by offsets, so that neither step needs a copy."""
    flags = array.flags
    if not (flags.forc and flags.aligned and array.dtype == dtype):
        array = array.astype(dtype, order="C")
    view = array if array.shape == shape else np.broadcast_to(array, shape)
    strides = [byte_stride // dtype.itemsize for byte_stride in view.strides]
    offsets = [
        np.arange(0, size * stride, stride, dtype=np.int64) if stride else np.zeros(size, np.int64)
        for other_axis, (size, stride) in enumerate(zip(shape, strides, strict=True))
        if other_axis != axis
    ]
    starts = functools.reduce(np.add.outer, offsets).ravel() if offsets else _ZERO_OFFSET
    return Distributions(array.ravel("K"), starts, strides[axis])


def _check_counts(array: np.ndarray, name: str, shape: tuple[int, ...], axis: int) -> None:
    is_invalid = (array < 0) | (array == np.inf)
    if is_invalid.any():
        element = checks.format_first_match(array, is_invalid, name)
        raise ValueError(f"{name} must be finite and not negative, got {element}")
    is_zero = ~np.broadcast_to(array, shape).any(axis=axis, keepdims=True)
    if is_zero.any():
        index = [str(position) for position in np.unravel_index(is_zero.argmax(), is_zero.shape)]
        index[axis] = ":"
        subscript = ", ".join(index[len(shape) - array.ndim :])
        raise ValueError(f"{name}[{subscript}] is all zero, so it cannot be normalized")


def _check_class_counts(p: np.ndarray, q: np.ndarray, negative_axis: int) -> None:
    """Broadcasting along the axis would replace a distribution with the uniform one."""
    p_count, q_count = (
        array.shape[negative_axis] if array.ndim >= -negative_axis else 1 for array in (p, q)
    )
    if p_count != q_count:
        raise ValueError(
            f"p and q must have the same number of classes along axis {negative_axis}, "
            f"got {p_count} and {q_count} from shapes {p.shape} and {q.shape}"
        )


def _resolve_shape_and_axis(p: np.ndarray, q: np.ndarray, axis: int) -> tuple[tuple[int, ...], int]:
    """Return the broadcast shape and the non-negative class axis."""
    try:
        shape = p.shape if p.shape == q.shape else np.broadcast_shapes(p.shape, q.shape)
    except ValueError:
        raise ValueError(f"p and q do not broadcast: got shapes {p.shape} and {q.shape}") from None
    if not shape:
        raise ValueError(f"p must be an array of probabilities or counts, got {p.item()!r}")
    if not is_integer(axis):
        raise TypeError(f"axis must be an integer, got {axis!r}")  # NumPy's type for this error
    axis = normalize_axis_index(axis, len(shape))
    if p.shape != q.shape:
        _check_class_counts(p, q, axis - len(shape))
    if shape[axis] == 0:
        raise ValueError(f"p must have one or more classes along axis {axis}, got shape {shape}")
    return shape, axis


def _compute_measure(
    inputs: dict[str, Any], axis: int, base: float | None, is_divergence: bool
) -> float | FloatArray:
    """`inputs` holds "p" and, except for the entropy, "q"."""
    log_base = _compute_log_base(base)
    if any(hasattr(type(value), "entropy") for value in inputs.values()):
        from fastlogit._functions import continuous  # SciPy is slow to import

        return continuous.compute_measure(inputs, is_divergence) / log_base
    counts = {name: checks.as_real_array(value, name) for name, value in inputs.items()}
    p = counts["p"]
    q = counts.get("q", p)
    shape, axis = _resolve_shape_and_axis(p, q, axis)
    n_classes = shape[axis]
    out = np.empty(shape[:axis] + shape[axis + 1 :])
    dtype = np.promote_types(checks.get_result_dtype(p.dtype), checks.get_result_dtype(q.dtype))
    p_layout = _locate_distributions(p, dtype, shape, axis)
    q_layout = _ABSENT_DISTRIBUTIONS
    if "q" in counts:
        q_layout = _locate_distributions(q, dtype, shape, axis)
    vectorize_across = n_classes <= _MAX_SHORT_CLASS_COUNT or (
        p_layout.stride != 1 and out.size >= _MIN_STRIDED_DISTRIBUTION_COUNT
    )
    config = get_active_config()
    result = config.run_kernel(
        ROW_WORK * n_classes * out.size,
        config.kernels.compute_entropy,
        p_layout,
        q_layout,
        n_classes,
        vectorize_across,
        is_divergence,
        log_base,
        out,
    )
    if result.status:
        try:
            for name, array in counts.items():
                _check_counts(array.astype(dtype, copy=False), name, shape, axis)
        except ValueError as error:
            frames.add_column_names(error, **inputs)
            raise
    return out.astype(dtype, copy=False) if out.ndim else float(out)


def entropy(
    p: ArrayLike | ContinuousDistribution, *, axis: int = -1, base: float | None = None
) -> float | FloatArray:
    """Compute the entropy H(p) = -sum(p * log(p)).

    Parameters
    ----------
    p : array_like or continuous scipy.stats distribution
        Probabilities or counts, which are divided by their sum along `axis`. A continuous
        distribution gives the differential entropy.
    axis : int, default=-1
        The axis of the classes.
    base : float, optional
        The base of the logarithm: 2 gives bits. The default gives nats.

    Returns
    -------
    float or ndarray
        A float for one distribution, else an array without `axis`.

    Examples
    --------
    >>> import fastlogit as fl
    >>> fl.entropy([0.5, 0.5], base=2)
    1.0
    >>> fl.entropy([[1, 1, 1, 1], [2, 1, 1, 0]], base=2)
    array([2. , 1.5])
    """
    return _compute_measure({"p": p}, axis, base, is_divergence=False)


def cross_entropy(
    p: ArrayLike | ContinuousDistribution,
    q: ArrayLike | ContinuousDistribution,
    *,
    axis: int = -1,
    base: float | None = None,
) -> float | FloatArray:
    """Compute the cross entropy H(p, q) = -sum(p * log(q)), which is H(p) + KL(p || q).

    Parameters
    ----------
    p, q : array_like or continuous scipy.stats distributions
        The true and the predicted distribution, as in `entropy`. Arrays must have the same length
        along `axis`, and their other axes broadcast.
    axis : int, default=-1
        The axis of the classes.
    base : float, optional
        The base of the logarithm: 2 gives bits. The default gives nats.

    Returns
    -------
    float or ndarray
        A float for one pair, else an array without `axis`. It is inf if q is 0 where p is not.

    Examples
    --------
    >>> import fastlogit as fl
    >>> round(fl.cross_entropy([1, 1, 0], [1, 1, 2], base=2), 12)
    2.0
    """
    return _compute_measure({"p": p, "q": q}, axis, base, is_divergence=False)


def kl_divergence(
    p: ArrayLike | ContinuousDistribution,
    q: ArrayLike | ContinuousDistribution,
    *,
    axis: int = -1,
    base: float | None = None,
) -> float | FloatArray:
    """Compute the Kullback-Leibler divergence KL(p || q) = sum(p * log(p / q)).

    It is never negative, and keeps its relative accuracy for nearly equal arrays.

    Parameters
    ----------
    p, q : array_like or continuous scipy.stats distributions
        The true and the predicted distribution, as in `entropy`. Arrays must have the same length
        along `axis`, and their other axes broadcast.
    axis : int, default=-1
        The axis of the classes.
    base : float, optional
        The base of the logarithm: 2 gives bits. The default gives nats.

    Returns
    -------
    float or ndarray
        A float for one pair, else an array without `axis`. It is inf if q is 0 where p is not.

    Examples
    --------
    >>> import fastlogit as fl
    >>> round(fl.kl_divergence([1, 1, 0], [1, 1, 2], base=2), 12)
    1.0
    """
    return _compute_measure({"p": p, "q": q}, axis, base, is_divergence=True)


def _compute_binary_cross_entropy(
    y: np.ndarray, proba: np.ndarray, sample_weight: ArrayLike | None, reduction: str
) -> float | FloatArray:
    checks.check_shape(y, proba.shape, "y", "proba")
    check_choice(reduction, REDUCTIONS, "reduction")
    weight = ABSENT
    if sample_weight is not None:
        weight = checks.as_float_array(sample_weight, "sample_weight")
        checks.check_shape(weight, proba.shape, "sample_weight", "proba")
    loss = np.empty(proba.shape, proba.dtype) if reduction == "none" else ABSENT
    config = get_active_config()
    kernel = config.kernels.evaluate_probability_loss
    result = config.run_kernel(2 * ROW_WORK * proba.size, kernel, y, proba, weight, loss)
    if result.status & INVALID_PROBABILITY:
        element = checks.format_first_match(proba, (proba < 0) | (proba > 1), "proba")
        raise ValueError(f"proba must be in [0, 1], got {element}; logistic_loss takes logits")
    if checks.is_error_status(result.status):
        checks.raise_for_status(result.status, y, weight)
    if reduction == "mean":
        total_weight = result.weight_sum if weight.size else proba.size
        return result.loss * checks.compute_mean_scale(proba.size, total_weight)
    return result.loss if reduction == "sum" else checks.write_output(loss, None)


@overload
def binary_cross_entropy(
    y: ArrayLike,
    proba: ArrayLike,
    *,
    sample_weight: ArrayLike | None = ...,
    reduction: ScalarReduction = ...,
) -> float: ...
@overload
def binary_cross_entropy(
    y: ArrayLike,
    proba: ArrayLike,
    *,
    sample_weight: ArrayLike | None = ...,
    reduction: Literal["none"],
) -> FloatArray: ...
def binary_cross_entropy(
    y: ArrayLike,
    proba: ArrayLike,
    *,
    sample_weight: ArrayLike | None = None,
    reduction: str = "mean",
) -> float | FloatArray:
    """Compute the logistic loss from probabilities instead of logits.

    Probabilities are never clipped, so a wrong prediction of exactly 0 or 1 has infinite loss.

    Parameters
    ----------
    y : array_like
        Labels, with the shape of `proba`: {0, 1}, {-1, +1}, bools, or soft labels in [0, 1].
    proba : array_like
        Probabilities of the positive class, in [0, 1], such as `predict_proba(X)[:, 1]`.
    sample_weight : array_like, optional
        Finite, non-negative weights, with the shape of `proba`.
    reduction : {"mean", "sum", "none"}, default="mean"
        As in `logistic_loss`.

    Returns
    -------
    float or ndarray
        The loss. With reduction="none", an array with the shape and float dtype of `proba`.

    Examples
    --------
    >>> import fastlogit as fl
    >>> fl.binary_cross_entropy([1, 0, 1], [0.9, 0.0, 0.0], reduction="none")
    array([0.10536052, 0.        ,        inf])
    """
    try:
        return _compute_binary_cross_entropy(
            checks.as_kernel_labels(y),
            checks.as_float_array(proba, "proba"),
            sample_weight,
            reduction,
        )
    except ValueError as error:
        frames.add_column_names(error, y=y, proba=proba, sample_weight=sample_weight)
        raise
