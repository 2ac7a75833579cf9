"""`loss_and_grad` on selected rows, at a cost proportional to their entries."""

from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from fastlogit._functions.linear_loss import LinearLoss
from fastlogit._functions.logistic import check_labels, compute_total_weight, evaluate_logistic
from fastlogit._matrices import row_selection
from fastlogit._matrices.row_selection import CsrRowSubset
from fastlogit._matrices.sparse_accumulation import SparseVector
from fastlogit._validation import checks
from fastlogit._validation.scalars import check_bool


def _select_elements(
    values: ArrayLike | None, name: str, n_rows: int, rows: np.ndarray | slice
) -> np.ndarray | None:
    if values is None:
        return None
    array = checks.as_real_array(values, name)
    checks.check_shape(array, (n_rows,), name, "the rows of X")
    return array[rows]


def _check_at_original_indices(
    y: Any, weight: np.ndarray | None, n_rows: int, rows: np.ndarray | slice
) -> None:
    """Raise for an invalid label or weight of the batch, with its index in the caller's array."""
    expanded = np.ones(n_rows)  # 1 is a valid weight, and a valid label in every encoding
    try:
        if weight is not None:
            expanded[rows] = weight
            compute_total_weight(expanded, n_rows)
        expanded[rows] = y
        check_labels(expanded)
    except ValueError as error:
        raise error from None


def _compute_residuals(
    problem: LinearLoss, subset: CsrRowSubset, w: np.ndarray
) -> tuple[float, np.ndarray]:
    """Return the summed loss, and the gradient of the reduced loss with respect to the logits."""
    coef, intercept = problem.split_parameters(w)
    logits = subset.matvec(coef, intercept, problem.offset)
    result = evaluate_logistic(problem.y, logits, problem.weight, problem.scale, True, grad=logits)
    return result.loss, logits


def _compute_sparse_result(
    problem: LinearLoss, subset: CsrRowSubset, w: np.ndarray
) -> tuple[float, SparseVector]:
    summed_loss, residuals = _compute_residuals(problem, subset, w)
    gradient = subset.compute_sparse_rmatvec(residuals)
    if problem.fit_intercept:
        gradient = SparseVector(
            np.concatenate((gradient.indices, (problem.n_columns,))),
            np.concatenate((gradient.values, (np.add.reduce(residuals),))),
        )
    return problem.compute_objective(summed_loss, 0.0), gradient


def _compute_dense_result(
    problem: LinearLoss, subset: CsrRowSubset, w: np.ndarray, out: np.ndarray | None
) -> tuple[float, np.ndarray]:
    # The pages of np.zeros are not touched unless an index falls in them.
    is_zeroed = out is None and not problem.l2 and not subset.prefers_dense_accumulator()
    gradient = np.zeros(w.size, w.dtype) if is_zeroed else checks.get_output_buffer(out, w, "w")
    summed_loss, residuals = _compute_residuals(problem, subset, w)
    columns = slice(problem.n_columns)
    squared_norm = subset.write_rmatvec(
        residuals, gradient[columns], is_zeroed, problem.l2, w[columns]
    )
    if problem.fit_intercept:
        gradient[-1] = np.add.reduce(residuals)
    return problem.compute_objective(summed_loss, squared_norm), checks.write_output(gradient, out)


def _evaluate_batch(
    problem: LinearLoss, X: Any, batch: Any, w: ArrayLike, out: Any, sparse_output: bool
) -> tuple[float, Any]:
    w = problem.validate_parameters(w)
    if sparse_output and problem.l2:
        raise ValueError(
            f"sparse_output=True requires l2=0, as the penalty's gradient is dense, got "
            f"l2={problem.l2}; add l2 * w[grad.coords[0]] in the update instead"
        )
    if not isinstance(batch, CsrRowSubset):
        loss, gradient, status = problem.evaluate_with_status(batch, w, out)
        problem.check_status(status, X)
        if not sparse_output:
            return loss, gradient
        entries = row_selection.find_nonzeros(gradient)
    elif sparse_output:
        loss, entries = _compute_sparse_result(problem, batch, w)
    else:
        return _compute_dense_result(problem, batch, w, out)
    return loss, row_selection.make_coo_array(entries, w.size, w.dtype)


def compute_loss_and_grad(
    w: ArrayLike,
    X: Any,
    y: ArrayLike,
    sample_weight: ArrayLike | None,
    offset: ArrayLike | None,
    l2: float,
    fit_intercept: bool,
    reduction: str,
    out: np.ndarray | None,
    rows: Any,
    sparse_output: bool,
) -> tuple[float, Any]:
    """X is a result of `inputs.validate_features`; the rest is as for `loss_and_grad`."""
    if check_bool(sparse_output, "sparse_output") and out is not None:
        raise ValueError("sparse_output=True requires out=None, as it returns a new sparse array")
    n_rows = X.shape[0]
    rows = row_selection.validate_rows(rows, n_rows)
    labels: Any = _select_elements(checks.as_label_array(y), "y", n_rows, rows)
    weight = _select_elements(sample_weight, "sample_weight", n_rows, rows)
    offset = _select_elements(offset, "offset", n_rows, rows)
    if n_rows and not labels.size and reduction == "mean":
        raise ValueError("rows is empty, and the mean of no rows is undefined")
    batch = row_selection.select_rows(X, rows)
    try:
        problem = LinearLoss(batch.shape, labels, weight, offset, l2, fit_intercept, reduction)
        return _evaluate_batch(problem, X, batch, w, out, sparse_output)
    except ValueError:
        _check_at_original_indices(labels, weight, n_rows, rows)
        raise
