"""The logits of a fitted linear model."""

from typing import Any

import numpy as np

from fastlogit._config import get_active_config
from fastlogit._matrices import inputs, matrix_products, native
from fastlogit._validation.checks import FLOAT64, as_contiguous, as_float_array


def compute_linear_logits(
    X: Any, coef: np.ndarray, intercept: np.ndarray, offset: np.ndarray
) -> np.ndarray:
    """`coef` has one row for each logit. X is read in place."""
    n_rows, n_columns = X.shape
    if coef.shape[1] != n_columns:
        raise ValueError(f"X has {n_columns} features, but coef_ has {coef.shape[1]}")
    if len(coef) == 1:
        logits = np.empty(n_rows)
        vector = as_float_array(coef[0], "coef_")
        sums = native.wrap_matrix(X).matvec(vector, logits, intercept.item(), offset)
        inputs.check_pass_result(X, sums.status, sums.residual_sum)
        return logits
    logits = np.empty((n_rows, len(coef)))
    matrix = native.NativeMatrix(native.make_kernel_view(X))
    W = as_contiguous(coef.T, FLOAT64)
    status = matrix_products.matmul(get_active_config(), matrix, W, logits)
    logits += intercept
    with np.errstate(invalid="ignore", over="ignore"):
        total = logits.sum()
    inputs.check_pass_result(X, status, total)
    return logits
