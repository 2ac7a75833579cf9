"""Validates a feature matrix, converts it for the kernels, and reports invalid contents."""

import copy
import math
from typing import Any, NamedTuple, NoReturn

import numpy as np

from fastlogit._backends.contract import INVALID_STRUCTURE
from fastlogit._exceptions import NonFiniteValueError
from fastlogit._validation.checks import (
    FLOAT32,
    FLOAT64,
    FLOAT_DTYPES,
    as_contiguous,
    as_real_array,
    format_first_match,
    get_result_dtype,
    is_sparse,
)
from fastlogit._validation.dtypes import is_real_dtype

MIN_HYPERSPARSE_COLUMNS = 1 << 15  # a pass over fewer costs less than setting up a hash table


class CsrArrays(NamedTuple):
    """A CSR matrix as an argument of a Numba kernel."""

    n_columns: int
    nnz: int
    values: np.ndarray
    indices: np.ndarray
    indptr: np.ndarray


def validate_features(X: Any, reads_all_rows: bool = True) -> Any:
    """Return a real 2-D array, or a CSR or CSC matrix whose arrays have consistent sizes.

    The kernels check the values of `indices` and `indptr` as they read them. Unless
    `reads_all_rows`, the time for a CSR matrix is constant.
    """
    is_array = type(X) is np.ndarray
    is_sparse_matrix = not is_array and is_sparse(X)
    # A bfloat16 array is kept, so that it can be converted in chunks.
    if not (is_sparse_matrix or (is_array and is_real_dtype(X.dtype))):
        X = as_real_array(X, "X")
    if X.ndim != 2:
        raise ValueError(f"X must have two dimensions, rows and columns, got shape {X.shape}")
    if not is_sparse_matrix:
        return X
    if X.dtype.kind not in "fiub":
        raise TypeError(f"X must hold real numbers, got {X.dtype} values")
    if X.format not in ("csr", "csc"):
        X = _convert_to_csr(X)
    _check_array_sizes(X, X.shape[0] if X.format == "csr" else X.shape[1])
    if reads_all_rows and (X.dtype not in FLOAT_DTYPES or not X.data.flags.carray):
        check_indptr(X)  # such a matrix may be sliced before a kernel has checked it
    return X


def is_hypersparse(X: Any) -> bool:
    """Whether X is a CSR matrix whose columns, not its entries, would dominate a dense pass."""
    return (
        X.shape[1] >= MIN_HYPERSPARSE_COLUMNS
        and not isinstance(X, np.ndarray)
        and X.format == "csr"
        and X.shape[1] > 2 * X.indices.size
    )


def _convert_to_csr(X: Any) -> Any:
    """SciPy's conversions do not check the structure, and crash if it is invalid."""
    if X.format == "coo":
        check_index_range(X.row, X.shape[0], "X.row")
        check_index_range(X.col, X.shape[1], "X.col")
    elif X.format == "bsr":
        _check_array_sizes(X, X.shape[0] // X.blocksize[0])
        check_indptr(X)
        check_index_range(X.indices, X.shape[1] // X.blocksize[1], "X.indices")
    return X.tocsr()


def _check_array_sizes(X: Any, major_size: int) -> None:
    for name, array in (("indices", X.indices), ("indptr", X.indptr)):
        if array.dtype.kind not in "iu" or array.ndim != 1:
            raise ValueError(
                f"X.{name} must be a vector of integers, got {array.dtype}{array.shape}"
            )
    if len(X.indptr) != major_size + 1:
        raise ValueError(f"X.indptr must have {major_size + 1} elements, got {len(X.indptr)}")
    if len(X.data) != len(X.indices) or X.data.ndim != (3 if X.format == "bsr" else 1):
        raise ValueError(f"X.data has shape {X.data.shape}, but X.indices has {X.indices.shape}")
    if X.indptr[0] != 0:
        raise ValueError(f"X.indptr must start at 0, got {X.indptr[0]}")
    if X.indptr[-1] > len(X.indices):
        raise ValueError(f"X.indptr ends at {X.indptr[-1]}, past X's {len(X.indices)} entries")


def check_indptr(X: Any) -> None:
    is_decreasing = X.indptr[1:] < X.indptr[:-1]
    if is_decreasing.any():
        index = is_decreasing.argmax() + 1
        raise ValueError(
            f"X.indptr must not decrease, got X.indptr[{index}] = {X.indptr[index]} "
            f"after {X.indptr[index - 1]}"
        )


def check_index_range(indices: np.ndarray, size: int, name: str) -> None:
    if indices.size and (indices.min() < 0 or indices.max() >= size):
        element = format_first_match(indices, (indices < 0) | (indices >= size), name)
        raise ValueError(f"{name} must be at least 0 and below {size}, got {element}")


def check_structure(X: Any) -> None:
    """Check `indptr` and `indices` of a CSR or CSC matrix."""
    check_indptr(X)
    minor_size = X.shape[1] if X.format == "csr" else X.shape[0]
    check_index_range(X.indices[: X.indptr[-1]], minor_size, "X.indices")


def raise_structure_error(X: Any) -> NoReturn:
    """Report the cause of a kernel's INVALID_STRUCTURE status."""
    check_structure(X)
    raise ValueError("X changed while it was being read")


def raise_non_finite_error(X: Any) -> NoReturn:
    """Report the entry that made a sum over X NaN or infinite."""
    if isinstance(X, np.ndarray):
        index = np.abs(X).argmax()  # NaN counts as the maximum
        value = X.flat[index]
        row, column = np.unravel_index(index, X.shape)
    else:
        entries = X.tocoo()
        index = np.abs(entries.data).argmax()
        value = entries.data[index]
        row = entries.row[index]
        column = entries.col[index]
    if np.isnan(value):
        description = "NaN"
    elif np.isinf(value):
        description = "infinity"
    else:
        description = "values too large to square"
    raise NonFiniteValueError(f"X contains {description}: X[{row}, {column}] = {value}")


def check_pass_result(X: Any, status: int, total: float) -> None:
    """Raise if a pass's `status`, or the `total` of its outputs, shows that X is invalid."""
    if status & INVALID_STRUCTURE:
        raise_structure_error(X)
    if not math.isfinite(total):
        values = X if isinstance(X, np.ndarray) else X.data
        if not np.isfinite(values).all():
            raise_non_finite_error(X)


def as_kernel_array(X: np.ndarray) -> np.ndarray:
    """Return X if the kernels can read it, else the smallest lossless copy that they can."""
    if X.dtype in FLOAT_DTYPES and X.flags.forc and X.flags.aligned:
        return X
    return X.astype(FLOAT32 if np.can_cast(X.dtype, FLOAT32) else FLOAT64, order="C")


def as_kernel_csr(X: Any) -> Any:
    """Return a CSR matrix of floats with contiguous arrays, shared with X where possible."""
    if X.format == "csc":
        check_structure(X)
        X = X.tocsr()
    has_int32_indices = X.indices.dtype == X.indptr.dtype == np.int32
    index_dtype = np.dtype(np.int32 if has_int32_indices else np.int64)
    converted = copy.copy(X)
    converted.data = as_contiguous(X.data, get_result_dtype(X.dtype))
    converted.indices = as_contiguous(X.indices, index_dtype)
    converted.indptr = as_contiguous(X.indptr, index_dtype)
    return converted


def get_csr_arrays(X: Any) -> CsrArrays:
    """X is a result of `as_kernel_csr`."""
    return CsrArrays(X.shape[1], X.nnz, X.data, X.indices, X.indptr)


def make_canonical_copy(X: Any) -> Any:
    """Copy a result of `as_kernel_csr`, with sorted indices and duplicates summed."""
    check_structure(X)
    X = X.copy()  # resets SciPy's format flags, which may be stale
    X.sum_duplicates()
    return X


def as_canonical_csr(X: Any) -> Any:
    """`as_kernel_csr` with duplicates summed, for functions that are not linear in the entries."""
    X = as_kernel_csr(X)
    check_structure(X)
    X = type(X)((X.data, X.indices, X.indptr), shape=X.shape)  # resets the format flags
    if not X.has_canonical_format:
        X = X.copy()
        X.sum_duplicates()
    return X
