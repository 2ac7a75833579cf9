"""A shortcut of `loss_and_grad` for small arrays, where Python overhead exceeds kernel time.

It makes the kernel calls of the general path without constructing its objects, and reports no
errors: for anything unusual or invalid it returns None, and the general path runs.
"""

import math
from typing import Any

import numpy as np

from fastlogit._backends.contract import ABSENT, DenseStorage, LinearPass
from fastlogit._config import get_active_config
from fastlogit._matrices.native import get_single_partition
from fastlogit._threads import ROW_WORK, SERIAL, WORK_PER_THREAD
from fastlogit._validation.checks import FLOAT64, FLOAT_DTYPES, is_error_status

_new_tuple: Any = tuple.__new__  # skips the Python-level constructor of a NamedTuple


def try_loss_and_grad(
    w: Any, X: Any, y: Any, l2: Any, fit_intercept: Any, reduction: Any
) -> tuple[float, np.ndarray] | None:
    if not (type(w) is type(X) is type(y) is np.ndarray and X.ndim == 2):
        return None
    n_rows, n_columns = X.shape
    if not (
        0 < X.size // 2 < 2 * WORK_PER_THREAD - ROW_WORK * n_rows
        and X.dtype in FLOAT_DTYPES
        and X.flags.carray
        and w.dtype in FLOAT_DTYPES
        and w.flags.carray
        and w.shape == (n_columns + 1 if fit_intercept else n_columns,)
        and y.shape == (n_rows,)
        and y.dtype.kind in "fiub"
        and type(l2) is float
        and 0 <= l2 < math.inf
        and type(reduction) is str
        and reduction in ("mean", "sum")
    ):
        return None
    if y.dtype is not FLOAT64 or not y.flags.carray:
        y = y.astype(FLOAT64)
    coef = w[:-1] if fit_intercept else w
    float64_coef = coef if w.dtype is FLOAT64 else coef.astype(FLOAT64)
    intercept = float(w[-1]) if fit_intercept else 0.0
    kernels = get_active_config().kernels
    partials = np.empty(n_columns)
    sums = kernels.evaluate_linear_loss(
        SERIAL,
        _new_tuple(DenseStorage, (n_rows, n_columns, X.ravel(), False, 0)),
        get_single_partition(n_rows),
        _new_tuple(LinearPass, (float64_coef, intercept, ABSENT, y, ABSENT, ABSENT, ABSENT, False)),
        partials,
    )
    if is_error_status(sums.status):
        return None
    scale = 1 / n_rows if reduction == "mean" else 1.0
    gradient = np.empty(w.size, w.dtype)
    coef_gradient = gradient
    if fit_intercept:
        gradient[-1] = scale * sums.residual_sum
        coef_gradient = gradient[:-1]
    squared_norm = kernels.reduce_gradients(SERIAL, partials, scale, l2, coef, coef_gradient)
    return scale * sums.loss + 0.5 * l2 * squared_norm, gradient
