"""The sigmoid and related functions, on arrays of any shape."""

from __future__ import annotations

from typing import Any, Protocol, TypeVar, overload

import numpy as np
from numpy.typing import ArrayLike

from fastlogit._backends import contract
from fastlogit._config import get_active_config
from fastlogit._threads import ROW_WORK, SERIAL, WORK_PER_THREAD
from fastlogit._validation import checks, frames
from fastlogit._validation.checks import FloatArray

_MAX_FAST_PATH_SIZE = WORK_PER_THREAD // ROW_WORK


class _PandasObject(Protocol):
    @property
    def iloc(self) -> Any: ...


PandasT = TypeVar("PandasT", bound=_PandasObject)


def _apply_function(function_id: int, value: Any, name: str, out: np.ndarray | None) -> Any:
    if out is None and type(value) is np.ndarray and value.dtype in checks.FLOAT_DTYPES:
        # On a small array, Python's calls would take longer than the kernel.
        if value.flags.carray and value.ndim > 0 and value.size < _MAX_FAST_PATH_SIZE:
            result = np.empty(value.shape, value.dtype)
            get_active_config().kernels.apply_elementwise(SERIAL, function_id, value, result)
            return result
        if value.flags.fnc:
            return _apply_function(function_id, value.T, name, None).T  # Fortran order, no copy
    x = checks.as_float_array(value, name)
    result = np.empty(x.shape, x.dtype) if out is None else checks.get_output_buffer(out, x, name)
    config = get_active_config()
    config.run_kernel(ROW_WORK * x.size, config.kernels.apply_elementwise, function_id, x, result)
    if out is None and x is not value and x.ndim:
        return frames.wrap_like_pandas(result, value)
    return checks.write_output(result, out)


@overload
def softplus(z: float | np.number, *, out: None = None) -> np.floating: ...
@overload
def softplus(z: PandasT, *, out: None = None) -> PandasT: ...
@overload
def softplus(z: ArrayLike, *, out: np.ndarray | None = None) -> FloatArray: ...
def softplus(
    z: ArrayLike | PandasT, *, out: np.ndarray | None = None
) -> FloatArray | np.floating | PandasT:
    """Compute log(1 + exp(z)), with full relative accuracy in both tails.

    Parameters
    ----------
    z : array_like
        Logits of any shape.
    out : ndarray, optional
        Receives the result, and must have its shape and dtype. It may be `z`.

    Returns
    -------
    ndarray, scalar, Series or DataFrame
        float32 if `z` is float32 or a narrower float, else float64. pandas input keeps its index.

    Examples
    --------
    >>> import fastlogit as fl
    >>> fl.softplus([-40.0, 0.0, 40.0])
    array([4.24835426e-18, 6.93147181e-01, 4.00000000e+01])
    """
    return _apply_function(contract.SOFTPLUS, z, "z", out)


@overload
def sigmoid(z: float | np.number, *, out: None = None) -> np.floating: ...
@overload
def sigmoid(z: PandasT, *, out: None = None) -> PandasT: ...
@overload
def sigmoid(z: ArrayLike, *, out: np.ndarray | None = None) -> FloatArray: ...
def sigmoid(
    z: ArrayLike | PandasT, *, out: np.ndarray | None = None
) -> FloatArray | np.floating | PandasT:
    """Compute 1 / (1 + exp(-z)), with full relative accuracy in both tails.

    Parameters
    ----------
    z : array_like
        Logits of any shape.
    out : ndarray, optional
        Receives the result, and must have its shape and dtype. It may be `z`.

    Returns
    -------
    ndarray, scalar, Series or DataFrame
        float32 if `z` is float32 or a narrower float, else float64. pandas input keeps its index.

    Examples
    --------
    >>> import fastlogit as fl
    >>> fl.sigmoid([-2.0, 0.0, 2.0])
    array([0.11920292, 0.5       , 0.88079708])
    """
    return _apply_function(contract.SIGMOID, z, "z", out)


@overload
def log_sigmoid(z: float | np.number, *, out: None = None) -> np.floating: ...
@overload
def log_sigmoid(z: PandasT, *, out: None = None) -> PandasT: ...
@overload
def log_sigmoid(z: ArrayLike, *, out: np.ndarray | None = None) -> FloatArray: ...
def log_sigmoid(
    z: ArrayLike | PandasT, *, out: np.ndarray | None = None
) -> FloatArray | np.floating | PandasT:
    """Compute log(sigmoid(z)), with full relative accuracy in both tails.

    Parameters
    ----------
    z : array_like
        Logits of any shape.
    out : ndarray, optional
        Receives the result, and must have its shape and dtype. It may be `z`.

    Returns
    -------
    ndarray, scalar, Series or DataFrame
        float32 if `z` is float32 or a narrower float, else float64. pandas input keeps its index.

    Examples
    --------
    >>> import fastlogit as fl
    >>> fl.log_sigmoid([-800.0, 45.0])
    array([-8.00000000e+02, -2.86251858e-20])
    """
    return _apply_function(contract.LOG_SIGMOID, z, "z", out)


@overload
def logit(p: float | np.number, *, out: None = None) -> np.floating: ...
@overload
def logit(p: PandasT, *, out: None = None) -> PandasT: ...
@overload
def logit(p: ArrayLike, *, out: np.ndarray | None = None) -> FloatArray: ...
def logit(
    p: ArrayLike | PandasT, *, out: np.ndarray | None = None
) -> FloatArray | np.floating | PandasT:
    """Compute log(p / (1 - p)), the inverse of `sigmoid`.

    Parameters
    ----------
    p : array_like
        Probabilities of any shape. 0 gives -inf, 1 gives inf, and a value outside [0, 1] gives NaN.
    out : ndarray, optional
        Receives the result, and must have its shape and dtype. It may be `p`.

    Returns
    -------
    ndarray, scalar, Series or DataFrame
        float32 if `p` is float32 or a narrower float, else float64. pandas input keeps its index.

    Examples
    --------
    >>> import fastlogit as fl
    >>> fl.logit([0.0, 0.5, 0.75])
    array([      -inf, 0.        , 1.09861229])
    """
    return _apply_function(contract.LOGIT, p, "p", out)
