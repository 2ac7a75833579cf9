"""Renumbers a sparse matrix's columns, so that cost follows its entries and not its width."""

from typing import Any

import numpy as np

from fastlogit._config import get_active_config
from fastlogit._jit.bits import count_ones, count_trailing_zeros
from fastlogit._jit.decorators import parallel_kernel, serial_kernel
from fastlogit._jit.intrinsics import Pointer
from fastlogit._matrices import inputs

MAX_BITS_PER_ENTRY = 512  # scanning a wider bitmap costs more than sorting the entries
NO_FEATURES = np.empty(0, np.int32)


@serial_kernel
def _set_bits(indices: Pointer, count: int, bitmap: Pointer) -> None:
    for k in range(count):
        bitmap[indices[k] >> 6] |= 1 << (indices[k] & 63)


@serial_kernel
def _list_bits(bitmap: Pointer, word_count: int, first_ranks: Pointer, features: Pointer) -> int:
    count = 0
    for index in range(word_count):
        first_ranks[index] = count
        word = bitmap[index]
        while word:
            features[count] = 64 * index + count_trailing_zeros(word)
            word &= word - 1
            count += 1
    return count


@parallel_kernel
def _rank_bits(
    start: int, stop: int, indices: Pointer, bitmap: Pointer, first_ranks: Pointer, out: Pointer
) -> None:
    for k in range(start, stop):
        lower_bits = bitmap[indices[k] >> 6] & ((1 << (indices[k] & 63)) - 1)
        out[k] = first_ranks[indices[k] >> 6] + count_ones(lower_bits)


def _rank_indices(
    indices: np.ndarray, required: np.ndarray, width: int
) -> tuple[np.ndarray, np.ndarray]:
    """The sorted distinct values of both arrays, and the position among them of each index."""
    if width > min(MAX_BITS_PER_ENTRY * indices.size, np.iinfo(np.int32).max):
        features, ranks = np.unique(np.append(indices, required), return_inverse=True)
        return features, ranks[: indices.size]
    indices = indices.astype(np.int32, copy=False)
    bitmap = np.zeros(width // 64 + 1, np.int64)
    for part in indices, required:
        _set_bits(part, part.size, bitmap)
    first_ranks = np.empty(bitmap.size, np.int32)
    features = np.empty(min(width, indices.size + required.size), np.int32)
    count = _list_bits(bitmap, bitmap.size, first_ranks, features)
    ranks = np.empty_like(indices)
    arguments = indices.size, 4096, indices, bitmap, first_ranks, ranks
    get_active_config().run_kernel(indices.size, _rank_bits, *arguments)
    return features[:count], ranks


def compact_features(X: Any, required: np.ndarray = NO_FEATURES) -> tuple[Any, np.ndarray]:
    """Return the new matrix and its columns' features, which are sorted and include `required`."""
    X = inputs.as_kernel_csr(X)
    inputs.check_structure(X)
    if not np.isfinite(X.data[: X.nnz]).all():  # later, the error would name the wrong column
        inputs.raise_non_finite_error(X)
    if not X.nnz + required.size:  # the kernels need at least one column
        required = np.zeros(1, np.int32)
    features, indices = _rank_indices(X.indices[: X.nnz], required, X.shape[1])
    compact = type(X)((X.shape[0], features.size))  # the constructor would validate the arrays
    compact.data = X.data[: X.nnz]
    compact.indices = indices.astype(X.indptr.dtype, copy=False)
    compact.indptr = X.indptr
    return compact, features.astype(np.int32 if X.shape[1] < 2**31 else np.int64, copy=False)
