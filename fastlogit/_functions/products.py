"""The matrix-vector products of a mini-batch, for models and losses other than `loss_and_grad`."""

from __future__ import annotations

from typing import Any, Literal, overload

import numpy as np
from numpy.typing import ArrayLike
from scipy.sparse import coo_array

from fastlogit._backends.contract import INVALID_STRUCTURE
from fastlogit._matrices import inputs, row_selection
from fastlogit._matrices.base import Matrix
from fastlogit._matrices.row_selection import CsrRowSubset, find_nonzeros, make_coo_array
from fastlogit._validation import checks
from fastlogit._validation.dask_input import is_dask
from fastlogit._validation.scalars import check_bool


def _select_batch(X: Any, rows: ArrayLike | slice | None) -> tuple[Any, Matrix | CsrRowSubset]:
    """Return the validated X, and its selected rows."""
    if is_dask(X):
        raise TypeError("X must be in memory, got a Dask collection; use X @ w or X.compute()")
    X = inputs.validate_features(X, reads_all_rows=False)
    return X, row_selection.select_rows(X, row_selection.validate_rows(rows, X.shape[0]))


def matvec(X: Any, w: ArrayLike, *, rows: ArrayLike | slice | None = None) -> np.ndarray:
    """Compute ``X[rows] @ w`` in parallel, at a cost proportional to the entries of those rows.

    Parameters
    ----------
    X : {array-like, sparse matrix} of shape (n_samples, n_features)
        With `rows`, pass a CSR matrix or an array: other sparse formats are converted on every
        call.
    w : array-like of shape (n_features,)
        Coefficients.
    rows : slice or array-like of int, optional
        Indices from 0 to ``n_samples - 1``, in any order and with any repeats. The default is all
        rows.

    Returns
    -------
    ndarray of shape (n_selected_rows,)
        The product, in the dtype of `w`.

    See Also
    --------
    rmatvec : The product with the transpose.

    Examples
    --------
    >>> import fastlogit as fl
    >>> fl.matvec([[1, 0], [0, 2], [3, 3]], [10.0, 1.0], rows=[2, 0]).tolist()
    [33.0, 10.0]
    """
    X, batch = _select_batch(X, rows)
    w = checks.as_float_array(w, "w")
    checks.check_shape(w, (batch.shape[1],), "w", "the columns of X")
    if isinstance(batch, CsrRowSubset):
        product = batch.matvec(w)
    else:
        product = np.zeros(batch.shape[0])
        if w.size and batch.matvec(w, product).status & INVALID_STRUCTURE:
            inputs.raise_structure_error(X)
    return product.astype(w.dtype, copy=False)


@overload
def rmatvec(
    X: Any,
    r: ArrayLike,
    *,
    rows: ArrayLike | slice | None = None,
    sparse_output: Literal[False] = False,
) -> np.ndarray: ...
@overload
def rmatvec(
    X: Any, r: ArrayLike, *, rows: ArrayLike | slice | None = None, sparse_output: bool
) -> coo_array: ...
def rmatvec(
    X: Any, r: ArrayLike, *, rows: ArrayLike | slice | None = None, sparse_output: bool = False
) -> np.ndarray | coo_array:
    """Compute ``X[rows].T @ r`` in parallel, at a cost proportional to the entries of those rows.

    If `r` is the gradient of a loss with respect to ``matvec(X, w, rows=rows)``, the result is its
    gradient with respect to `w`.

    Parameters
    ----------
    X : {array-like, sparse matrix} of shape (n_samples, n_features)
        With `rows`, pass a CSR matrix or an array: other sparse formats are converted on every
        call.
    r : array-like of shape (n_selected_rows,)
        One value for each selected row.
    rows : slice or array-like of int, optional
        Indices from 0 to ``n_samples - 1``, in any order and with any repeats. The default is all
        rows.
    sparse_output : bool, default=False
        Whether to return a sparse array, which makes the cost independent of `n_features`.

    Returns
    -------
    {ndarray, scipy.sparse.coo_array} of shape (n_features,)
        The product, in the dtype of `r`. A sparse one has distinct, unsorted indices in
        ``coords[0]``, and may hold explicit zeros.

    See Also
    --------
    matvec : The product with `X`.

    Examples
    --------
    >>> import fastlogit as fl
    >>> fl.rmatvec([[1, 0], [0, 2], [3, 3]], [1.0, 10.0], rows=[2, 0]).tolist()
    [13.0, 3.0]
    """
    check_bool(sparse_output, "sparse_output")
    X, batch = _select_batch(X, rows)
    n_rows, n_columns = batch.shape
    r = checks.as_float_array(r, "r")
    checks.check_shape(r, (n_rows,), "r", "the rows of X" if rows is None else "the selected rows")
    vector = checks.as_contiguous(r, checks.FLOAT64)
    if sparse_output and isinstance(batch, CsrRowSubset):
        return make_coo_array(batch.compute_sparse_rmatvec(vector), n_columns, r.dtype)
    product = np.zeros(n_columns, r.dtype)
    if isinstance(batch, CsrRowSubset):
        batch.write_rmatvec(vector, product, is_zeroed=True)
    elif n_rows and n_columns and batch.rmatvec(vector, product).status & INVALID_STRUCTURE:
        inputs.raise_structure_error(X)
    return make_coo_array(find_nonzeros(product), n_columns, r.dtype) if sparse_output else product
