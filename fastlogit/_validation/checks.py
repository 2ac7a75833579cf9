"""Converts user input into arrays for the kernels, and turns kernel statuses into errors."""

import math
import sys
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import ArrayLike, NDArray

from fastlogit._backends import contract
from fastlogit._validation import dtypes, frames

FloatArray: TypeAlias = NDArray[np.floating]

FLOAT32 = np.dtype(np.float32)
FLOAT64 = np.dtype(np.float64)
FLOAT_DTYPES = frozenset([FLOAT32, FLOAT64])
_LABEL_DTYPES = FLOAT_DTYPES | {np.dtype(np.int8), np.dtype(np.int32), np.dtype(np.int64)}


def is_sparse(X: object) -> bool:
    sparse = sys.modules.get("scipy.sparse")  # X cannot be sparse unless this is imported
    return sparse is not None and sparse.issparse(X)


def as_array(value: Any, name: str) -> np.ndarray:
    """Like `np.asarray`, but handles the containers that it rejects, misreads or boxes."""
    if is_sparse(value):
        raise TypeError(f"{name} must be a dense array, got a sparse {type(value).__name__}")
    if hasattr(value, "_mask") and isinstance(value, np.ma.MaskedArray) and value.mask.any():
        raise ValueError(
            f"{name} has masked entries; drop them, or fill them and give them weight 0"
        )
    torch = sys.modules.get("torch")
    if torch is not None and isinstance(value, torch.Tensor) and value.dtype == torch.bfloat16:
        value = value.float()  # PyTorch exports no bfloat16 to NumPy
    elif frames.is_pandas_frame(value):
        column_dtypes = set(value.dtypes)
        is_homogeneous = len(column_dtypes) == 1 and isinstance(next(iter(column_dtypes)), np.dtype)
        if not is_homogeneous and all(map(dtypes.is_real_dtype, column_dtypes)):
            return value.to_numpy(FLOAT64, na_value=np.nan)  # NumPy alone would box every entry
    try:
        return np.asarray(value)
    except ValueError as error:
        raise ValueError(f"{name} is not a rectangular array: {error}") from None


def as_real_array(value: Any, name: str) -> np.ndarray:
    """Return an array of bools, integers or floats, with no copy if `value` holds one."""
    array = value
    if type(value) is not np.ndarray:
        frames.check_real_columns(value, name)
        array = as_array(value, name)
    if array.dtype.kind in "fiub":
        return array
    if dtypes.is_extension_number(array.dtype):
        return array.astype(FLOAT32)
    if array.dtype.kind != "O":
        example = f" such as {array.flat[0].item()!r}" if array.size else ""
        raise TypeError(f"{name} must hold real numbers, got {array.dtype} values{example}")
    if (index := dtypes.find_non_real_item(array)) is not None:
        element = _format_element(array, index, name)
        error = TypeError(f"{name} must hold real numbers, got {element}")
        frames.add_column_name(error, name, frames.get_column_names(value))
        raise error
    return array.astype(FLOAT64)


def as_label_array(y: Any) -> np.ndarray:
    """Like `as_real_array`, but also accepts a categorical column of numbers."""
    if type(y) is not np.ndarray:
        frames.check_real_columns(y, "y", allow_categorical=True)
        y = as_array(y, "y")
    return as_real_array(y, "y")


def as_contiguous(array: np.ndarray, dtype: np.dtype) -> np.ndarray:
    """Return a C-contiguous, aligned array of `dtype`, with no copy if `array` is one."""
    flags = array.flags
    if flags.c_contiguous and flags.aligned and array.dtype == dtype:
        return array
    return array.astype(dtype, order="C")


def get_result_dtype(dtype: np.dtype) -> np.dtype:
    """Return float32 for floats of up to 32 bits, and float64 for all other input."""
    fits_float32 = (dtype.kind == "f" and dtype.itemsize <= 4) or dtypes.is_extension_number(dtype)
    return FLOAT32 if fits_float32 else FLOAT64


def as_float_array(value: ArrayLike, name: str) -> np.ndarray:
    """Return a C-contiguous float32 or float64 array."""
    if type(value) is np.ndarray and value.dtype in FLOAT_DTYPES and value.flags.carray:
        return value
    array = as_real_array(value, name)
    return as_contiguous(array, get_result_dtype(array.dtype))


def as_kernel_labels(value: ArrayLike) -> np.ndarray:
    """Return C-contiguous labels in a dtype that the kernels read. They check the values."""
    if type(value) is np.ndarray and value.dtype in _LABEL_DTYPES and value.flags.carray:
        return value
    y = as_label_array(value)
    if y.dtype in _LABEL_DTYPES:
        return as_contiguous(y, y.dtype)
    if y.dtype.kind == "b":
        return as_contiguous(y, y.dtype).view(np.int8)
    return as_contiguous(y, FLOAT32 if y.dtype.itemsize <= 2 else FLOAT64)


def as_per_row_array(value: ArrayLike | None, name: str, n_rows: int) -> np.ndarray:
    """Return a float64 vector with one element for each row of X, or ABSENT for None."""
    if value is None:
        return contract.ABSENT
    if (
        type(value) is np.ndarray
        and value.dtype is FLOAT64
        and value.shape == (n_rows,)
        and value.flags.carray
    ):
        return value
    array = as_real_array(value, name)
    check_shape(array, (n_rows,), name, "the rows of X")
    return as_contiguous(array, FLOAT64)


def check_shape(array: np.ndarray, shape: tuple[int, ...], name: str, reference_name: str) -> None:
    if array.shape != shape:
        raise ValueError(
            f"{name} must have shape {shape} to match {reference_name}, got {array.shape}"
        )


def check_output(out: Any, reference: np.ndarray, reference_name: str) -> None:
    """Check that `out` is a writable array with the shape and dtype of `reference`."""
    if not isinstance(out, np.ndarray):
        raise TypeError(f"out must be a NumPy array, got {type(out).__name__}")
    check_shape(out, reference.shape, "out", reference_name)
    if out.dtype != reference.dtype:
        raise TypeError(
            f"out must have dtype {reference.dtype} to match {reference_name}, got {out.dtype}"
        )
    if not out.flags.writeable:
        raise ValueError("out must be writable, got a read-only array")


def get_output_buffer(
    out: np.ndarray | None, reference: np.ndarray, reference_name: str, *inputs: np.ndarray
) -> np.ndarray:
    """Return `out` if a kernel can write to it directly, else a new array for `write_output`."""
    if out is not None:
        check_output(out, reference, reference_name)
        if out.flags.carray and all(
            array is out or not np.may_share_memory(array, out) for array in (reference, *inputs)
        ):
            return out
    return np.empty(reference.shape, reference.dtype)


def write_output(result: np.ndarray, out: np.ndarray | None) -> Any:
    """Return `out`, filled with `result`. With no `out`, return `result`, as a scalar if 0-d."""
    if out is None:
        return result if result.ndim else result[()]
    if result is not out:
        out[...] = result
    return out


def format_first_match(array: np.ndarray, mask: np.ndarray, name: str) -> str:
    """Return a string such as "y[3] = 2.0" for the first element where `mask` is True."""
    return _format_element(array, int(mask.argmax()), name)


def _format_element(array: np.ndarray, flat_index: int, name: str) -> str:
    index = np.unravel_index(flat_index, array.shape)
    subscript = f"[{', '.join(map(str, index))}]" if index else ""
    return f"{name}{subscript} = {array.item(flat_index)!r:.80}"


def is_error_status(status: int) -> bool:
    """The two lowest bits only record the label convention, unless both are set."""
    return status >= contract.MIXED_LABELS


def raise_for_status(status: int, y: np.ndarray, weight: np.ndarray) -> None:
    """Raise a ValueError that names the invalid label or weight, if `status` reports one."""
    if status & contract.INVALID_WEIGHT:
        is_invalid = ~(np.isfinite(weight) & (weight >= 0))
        element = format_first_match(weight, is_invalid, "sample_weight")
        raise ValueError(f"sample_weight must be finite and not negative, got {element}")
    if status & contract.INVALID_LABEL:
        element = format_first_match(y, ~((y == -1) | ((y >= 0) & (y <= 1))), "y")
        raise ValueError(f"y must hold labels in {{0, 1}}, {{-1, +1}} or [0, 1], got {element}")
    if status & contract.MIXED_LABELS == contract.MIXED_LABELS:
        minus_one = format_first_match(y, y == -1, "y")
        below_one = format_first_match(y, (y >= 0) & (y < 1), "y")
        raise ValueError(
            f"y mixes labels in {{-1, +1}} and in [0, 1]: got {minus_one} and {below_one}"
        )


def compute_mean_scale(n_rows: int, total_weight: float) -> float:
    """Return the factor that turns a weighted sum into the weighted mean."""
    if n_rows == 0:
        raise ValueError("y is empty, and the mean of no rows is undefined")
    if total_weight == 0:
        raise ValueError("sample_weight is all zero, so the weighted mean is undefined")
    if not 0 < 1 / total_weight < math.inf:
        raise ValueError(f"sample_weight sums to {total_weight}; rescale the weights")
    return 1 / total_weight
