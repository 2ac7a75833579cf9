"""The multiclass loss, from logits."""

from __future__ import annotations

from typing import Any, Literal, NoReturn, overload

import numpy as np
from numpy.typing import ArrayLike

from fastlogit._backends.contract import ABSENT, ROW_SUM_TOLERANCE
from fastlogit._config import get_active_config
from fastlogit._functions.logistic import REDUCTIONS, ScalarReduction, compute_total_weight
from fastlogit._threads import ROW_WORK
from fastlogit._validation import checks, frames
from fastlogit._validation.checks import FloatArray
from fastlogit._validation.scalars import check_choice

_INT64 = np.dtype(np.int64)


def _raise_for_labels(y: np.ndarray, Z: np.ndarray) -> NoReturn:
    if y.shape != Z.shape:
        n_classes = Z.shape[-1]
        element = checks.format_first_match(y, ~np.isin(y, np.arange(n_classes)), "y")
        raise ValueError(f"y must hold class indices from 0 to {n_classes - 1}, got {element}")
    is_invalid = ~((y >= 0) & (y <= 1 + ROW_SUM_TOLERANCE))
    if is_invalid.any():
        element = checks.format_first_match(y, is_invalid, "y")
        raise ValueError(f"y has the shape of Z, so it must hold probabilities, got {element}")
    row_sums = y.sum(axis=-1, dtype=np.float64)
    errors = abs(row_sums - 1)
    is_invalid = errors >= min(errors.max(), ROW_SUM_TOLERANCE)
    element = checks.format_first_match(row_sums, is_invalid, "y")
    raise ValueError(f"each row of probabilities in y must sum to 1, got the sum of {element}")


def _convert_labels(y: np.ndarray, Z: np.ndarray) -> np.ndarray:
    """Return rows of probabilities in the dtype of Z, or int64 class indices."""
    if y.shape == Z.shape:
        return checks.as_contiguous(y, Z.dtype).reshape(-1, Z.shape[-1])
    if y.shape != Z.shape[:-1]:
        raise ValueError(
            f"y must have shape {Z.shape[:-1]} for class indices or {Z.shape} for probabilities "
            f"to match Z, got {y.shape}"
        )
    if y.dtype.kind == "f" and not np.all((y == np.floor(y)) & (abs(y) < np.float64(2**63))):
        _raise_for_labels(y, Z)
    return checks.as_contiguous(y, _INT64).ravel()


def _evaluate_softmax(
    y: np.ndarray, Z: np.ndarray, sample_weight: ArrayLike | None, reduction: str
) -> tuple[Any, np.ndarray]:
    check_choice(reduction, REDUCTIONS, "reduction")
    if not Z.ndim or not Z.shape[-1]:
        raise ValueError(f"Z must have one or more classes on its last axis, got shape {Z.shape}")
    labels = _convert_labels(y, Z)
    logits = Z.reshape(-1, Z.shape[-1])
    weight = ABSENT
    if sample_weight is not None:
        weight = checks.as_real_array(sample_weight, "sample_weight")
        weight = checks.as_contiguous(weight, checks.FLOAT64)
        checks.check_shape(weight, Z.shape[:-1], "sample_weight", "the rows of Z")
    total_weight = compute_total_weight(weight, len(logits))
    scale = checks.compute_mean_scale(len(logits), total_weight) if reduction == "mean" else 1.0
    loss = np.empty(Z.shape[:-1], Z.dtype) if reduction == "none" else ABSENT
    grad = np.empty(Z.shape, Z.dtype)
    config = get_active_config()
    kernel = config.kernels.evaluate_softmax_loss
    result = config.run_kernel(
        ROW_WORK * Z.size, kernel, labels, logits, weight, scale, loss, grad, ABSENT
    )
    if result.status:
        _raise_for_labels(y, Z)
    if reduction == "none":
        return checks.write_output(loss, None), grad
    return scale * result.loss, grad


@overload
def softmax_loss_and_grad(
    y: ArrayLike,
    Z: ArrayLike,
    *,
    sample_weight: ArrayLike | None = ...,
    reduction: ScalarReduction = ...,
) -> tuple[float, FloatArray]: ...
@overload
def softmax_loss_and_grad(
    y: ArrayLike, Z: ArrayLike, *, sample_weight: ArrayLike | None = ..., reduction: Literal["none"]
) -> tuple[FloatArray, FloatArray]: ...
def softmax_loss_and_grad(
    y: ArrayLike, Z: ArrayLike, *, sample_weight: ArrayLike | None = None, reduction: str = "mean"
) -> tuple[float | FloatArray, FloatArray]:
    """Compute the cross entropy of softmax(Z) and its gradient with respect to the logits.

    Parameters
    ----------
    y : array_like of shape (...) or (..., n_classes)
        A class index, from 0, for each row of `Z`. Or rows of probabilities, one-hot or soft, that
        each sum to 1 within 0.001.
    Z : array_like of shape (..., n_classes)
        Logits. The leading axes count as rows. A logit of -inf masks its class.
    sample_weight : array_like of shape (...), optional
        A finite, non-negative weight for each row.
    reduction : {"mean", "sum", "none"}, default="mean"
        As in `logistic_loss`.

    Returns
    -------
    loss : float or ndarray
        With reduction="none", the weighted loss of each row.
    grad : ndarray
        The gradient of `loss`, with the shape and float dtype of `Z`.

    Examples
    --------
    >>> import fastlogit as fl
    >>> loss, grad = fl.softmax_loss_and_grad([0], [[2.0, float("-inf"), 2.0]])
    >>> round(loss, 4), grad
    (0.6931, array([[-0.5,  0. ,  0.5]]))
    """
    try:
        labels = checks.as_label_array(y)
        return _evaluate_softmax(labels, checks.as_float_array(Z, "Z"), sample_weight, reduction)
    except ValueError as error:
        frames.add_column_names(error, y=y, sample_weight=sample_weight)
        raise
