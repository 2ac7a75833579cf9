"""The logistic loss and its derivatives, from logits."""

from __future__ import annotations

from typing import Literal, TypeAlias, overload

import numpy as np
from numpy.typing import ArrayLike

from fastlogit._backends.contract import ABSENT, LossResult
from fastlogit._config import get_active_config
from fastlogit._threads import ROW_WORK
from fastlogit._validation import checks, frames
from fastlogit._validation.checks import FloatArray
from fastlogit._validation.scalars import check_choice

REDUCTIONS = ("mean", "sum", "none")
ScalarReduction: TypeAlias = Literal["mean", "sum"]


def evaluate_logistic(
    y: np.ndarray,
    z: np.ndarray,
    weight: np.ndarray,
    scale: float = 1.0,
    compute_sum: bool = False,
    loss: np.ndarray = ABSENT,
    grad: np.ndarray = ABSENT,
    hess: np.ndarray = ABSENT,
) -> LossResult:
    """Run the backend's `evaluate_logistic_loss`, and raise for an invalid label or weight."""
    config = get_active_config()
    work = ROW_WORK * y.size or weight.size
    kernel = config.kernels.evaluate_logistic_loss
    result = config.run_kernel(work, kernel, y, z, weight, scale, compute_sum, loss, grad, hess)
    if checks.is_error_status(result.status):
        checks.raise_for_status(result.status, y, weight)
    return result


def compute_total_weight(weight: np.ndarray, n_rows: int) -> float:
    """Check and sum the weights, which are all 1 if ABSENT."""
    return evaluate_logistic(ABSENT, ABSENT, weight).weight_sum if weight.size else n_rows


def check_labels(y: np.ndarray) -> None:
    evaluate_logistic(y, y if y.dtype.kind == "f" else np.zeros(y.shape), ABSENT)


def _convert_inputs(
    y: ArrayLike, z: ArrayLike, sample_weight: ArrayLike | None
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    labels = checks.as_kernel_labels(y)
    z = checks.as_float_array(z, "z")
    weight = ABSENT
    if labels.shape != z.shape:
        checks.check_shape(labels, z.shape, "y", "z")
    if sample_weight is not None:
        weight = checks.as_float_array(sample_weight, "sample_weight")
        checks.check_shape(weight, z.shape, "sample_weight", "z")
    if z.ndim == 2 and (frames.get_column_names(y) or frames.get_column_names(sample_weight)):
        try:
            evaluate_logistic(labels, z, weight)  # checks values while the column names are known
        except ValueError as error:
            frames.add_column_names(error, y=y, sample_weight=sample_weight)
            raise
    return labels, z, weight


def _prepare_output(
    out: np.ndarray | None, y: np.ndarray, z: np.ndarray, weight: np.ndarray
) -> np.ndarray:
    if out is None:
        return np.empty(z.shape, z.dtype)
    buffer = checks.get_output_buffer(out, z, "z", y, weight)
    if buffer is y or buffer is z or buffer is weight:
        evaluate_logistic(y, z, weight)  # raises before an input is overwritten
    return buffer


@overload
def logistic_loss(
    y: ArrayLike,
    z: ArrayLike,
    *,
    sample_weight: ArrayLike | None = ...,
    reduction: ScalarReduction = ...,
) -> float: ...
@overload
def logistic_loss(
    y: ArrayLike, z: ArrayLike, *, sample_weight: ArrayLike | None = ..., reduction: Literal["none"]
) -> FloatArray: ...
def logistic_loss(
    y: ArrayLike, z: ArrayLike, *, sample_weight: ArrayLike | None = None, reduction: str = "mean"
) -> float | FloatArray:
    """Compute the logistic loss (binary cross entropy) from logits.

    Parameters
    ----------
    y : array_like
        Labels, with the shape of `z`: {0, 1}, {-1, +1}, bools, or soft labels in [0, 1].
    z : array_like
        Logits of any shape. Each element is one prediction.
    sample_weight : array_like, optional
        Finite, non-negative weights, with the shape of `z`. Weight 0 removes a loss, even an
        infinite one.
    reduction : {"mean", "sum", "none"}, default="mean"
        "mean" divides the weighted sum by the sum of the weights. "none" returns each weighted
        loss.

    Returns
    -------
    float or ndarray
        The loss. With reduction="none", an array with the shape and float dtype of `z`.

    Examples
    --------
    >>> import fastlogit as fl
    >>> round(fl.logistic_loss([1, 0], [2.0, -1.0]), 4)
    0.2201
    >>> fl.logistic_loss([1, 0], [2.0, -1.0], reduction="none")
    array([0.12692801, 0.31326169])
    """
    y, z, weight = _convert_inputs(y, z, sample_weight)
    check_choice(reduction, REDUCTIONS, "reduction")
    if reduction == "none":
        loss = np.empty(z.shape, z.dtype)
        evaluate_logistic(y, z, weight, loss=loss)
        return checks.write_output(loss, None)
    result = evaluate_logistic(y, z, weight, compute_sum=True)
    if reduction == "sum":
        return result.loss
    return result.loss * checks.compute_mean_scale(
        z.size, result.weight_sum if weight.size else z.size
    )


@overload
def logistic_loss_and_grad(
    y: ArrayLike,
    z: ArrayLike,
    *,
    sample_weight: ArrayLike | None = ...,
    reduction: ScalarReduction = ...,
    out: np.ndarray | None = ...,
) -> tuple[float, FloatArray]: ...
@overload
def logistic_loss_and_grad(
    y: ArrayLike,
    z: ArrayLike,
    *,
    sample_weight: ArrayLike | None = ...,
    reduction: Literal["none"],
    out: np.ndarray | None = ...,
) -> tuple[FloatArray, FloatArray]: ...
def logistic_loss_and_grad(
    y: ArrayLike,
    z: ArrayLike,
    *,
    sample_weight: ArrayLike | None = None,
    reduction: str = "mean",
    out: np.ndarray | None = None,
) -> tuple[float | FloatArray, FloatArray]:
    """Compute the logistic loss and its gradient with respect to the logits, in one pass.

    Parameters
    ----------
    y : array_like
        Labels, with the shape of `z`: {0, 1}, {-1, +1}, bools, or soft labels in [0, 1].
    z : array_like
        Logits of any shape.
    sample_weight : array_like, optional
        Finite, non-negative weights, with the shape of `z`.
    reduction : {"mean", "sum", "none"}, default="mean"
        As in `logistic_loss`.
    out : ndarray, optional
        Receives the gradient, and must have its shape and dtype. It may be one of the inputs.

    Returns
    -------
    loss : float or ndarray
        As from `logistic_loss`.
    grad : ndarray
        The gradient of `loss`, with the shape and float dtype of `z`. It includes the weights and
        the divisor of the mean.

    Examples
    --------
    >>> import fastlogit as fl
    >>> loss, grad = fl.logistic_loss_and_grad([1, 0], [0.0, 0.0])
    >>> round(loss, 4), grad
    (0.6931, array([-0.25,  0.25]))
    """
    y, z, weight = _convert_inputs(y, z, sample_weight)
    check_choice(reduction, REDUCTIONS, "reduction")
    grad = _prepare_output(out, y, z, weight)
    if reduction == "none":
        loss = np.empty(z.shape, z.dtype)
        evaluate_logistic(y, z, weight, loss=loss, grad=grad)
        return checks.write_output(loss, None), checks.write_output(grad, out)
    scale = 1.0
    if reduction == "mean":
        scale = checks.compute_mean_scale(z.size, compute_total_weight(weight, z.size))
    result = evaluate_logistic(y, z, weight, scale, compute_sum=True, grad=grad)
    return scale * result.loss, checks.write_output(grad, out)


def logistic_grad_and_hess(
    y: ArrayLike,
    z: ArrayLike,
    *,
    sample_weight: ArrayLike | None = None,
    out: tuple[np.ndarray, np.ndarray] | None = None,
) -> tuple[FloatArray, FloatArray]:
    """Compute the first and second derivative of each weighted loss, for gradient boosting.

    Parameters
    ----------
    y : array_like
        Labels, with the shape of `z`: {0, 1}, {-1, +1}, bools, or soft labels in [0, 1].
    z : array_like
        Logits of any shape.
    sample_weight : array_like, optional
        Finite, non-negative weights, with the shape of `z`.
    out : tuple of two ndarrays, optional
        Receives `grad` and `hess`. The two must not share memory with each other.

    Returns
    -------
    grad : ndarray
        weight * (sigmoid(z) - y) for y in [0, 1], with the shape and float dtype of `z`.
    hess : ndarray
        weight * sigmoid(z) * sigmoid(-z), the diagonal of the Hessian.

    Examples
    --------
    >>> import fastlogit as fl
    >>> fl.logistic_grad_and_hess([1, 0], [0.0, 0.0], sample_weight=[1, 2])
    (array([-0.5,  1. ]), array([0.25, 0.5 ]))
    """
    y, z, weight = _convert_inputs(y, z, sample_weight)
    if out is None and z.ndim:
        grad = np.empty(z.shape, z.dtype)
        hess = np.empty(z.shape, z.dtype)
        evaluate_logistic(y, z, weight, grad=grad, hess=hess)
        return grad, hess
    if out is not None and (not isinstance(out, tuple | list) or len(out) != 2):
        raise TypeError(f"out must be a pair of arrays, got {out!r:.80}")
    grad_out, hess_out = out or (None, None)
    if out and np.shares_memory(*out):
        raise ValueError("out must be two separate arrays, got a pair that shares memory")
    grad = _prepare_output(grad_out, y, z, weight)
    hess = _prepare_output(hess_out, y, z, weight)
    evaluate_logistic(y, z, weight, grad=grad, hess=hess)
    return checks.write_output(grad, grad_out), checks.write_output(hess, hess_out)
