"""Converts a laid-out matrix back to a NumPy array or a CSR array."""

from typing import Any

import numpy as np
import scipy.sparse as sp

from fastlogit._backends.contract import CsrStorage, DenseStorage
from fastlogit._backends.numpy_formats import decode_slices, decode_tiles
from fastlogit._matrices.hybrid import HybridSparseMatrix
from fastlogit._matrices.native import NativeMatrix


def _unpack_csr(storage: CsrStorage) -> sp.csr_array:
    nnz = int(storage.indptr[-1])
    values = storage.values[:nnz] if storage.values.size else np.ones(nnz)
    arrays = values, storage.indices[:nnz], storage.indptr
    return sp.csr_array(arrays, shape=(storage.n_rows, storage.n_columns))


def _unpack_hybrid(matrix: HybridSparseMatrix) -> sp.csr_array:
    frequent = decode_slices(matrix.frequent)
    rare = decode_tiles(matrix.rare)
    index_dtype = sp.get_index_dtype(maxval=max(matrix.shape))
    values = np.concatenate([frequent.data, rare.data], dtype=matrix.dtype)
    rows = np.concatenate([frequent.row, rare.row], dtype=index_dtype)
    columns = np.concatenate([matrix.columns[frequent.col], rare.col], dtype=index_dtype)
    return sp.csr_array((values, (rows, columns)), shape=matrix.shape)


def unpack_matrix(matrix: NativeMatrix | HybridSparseMatrix) -> Any:
    """The result may share memory with `matrix`."""
    if isinstance(matrix, HybridSparseMatrix):
        return _unpack_hybrid(matrix)
    if isinstance(matrix.storage, DenseStorage):
        return matrix.as_array()
    return _unpack_csr(matrix.storage)
