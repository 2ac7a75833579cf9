"""The logistic loss of a linear model."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, Literal, overload

import numpy as np
from numpy.typing import ArrayLike

from fastlogit._functions.linear_loss import LinearLoss
from fastlogit._functions.small_dense import try_loss_and_grad
from fastlogit._matrices import inputs, native
from fastlogit._validation.dask_input import is_dask

if TYPE_CHECKING:
    from scipy.sparse import coo_array


@overload
def loss_and_grad(
    w: ArrayLike,
    X: Any,
    y: ArrayLike,
    *,
    sample_weight: ArrayLike | None = None,
    offset: ArrayLike | None = None,
    l2: float = 0.0,
    fit_intercept: bool = False,
    reduction: str = "mean",
    out: np.ndarray | None = None,
    rows: ArrayLike | slice | None = None,
    sparse_output: Literal[False] = False,
) -> tuple[float, np.ndarray]: ...
@overload
def loss_and_grad(
    w: ArrayLike,
    X: Any,
    y: ArrayLike,
    *,
    sample_weight: ArrayLike | None = None,
    offset: ArrayLike | None = None,
    l2: float = 0.0,
    fit_intercept: bool = False,
    reduction: str = "mean",
    out: np.ndarray | None = None,
    rows: ArrayLike | slice | None = None,
    sparse_output: bool,
) -> tuple[float, coo_array]: ...
def loss_and_grad(
    w: ArrayLike,
    X: Any,
    y: ArrayLike,
    *,
    sample_weight: ArrayLike | None = None,
    offset: ArrayLike | None = None,
    l2: float = 0.0,
    fit_intercept: bool = False,
    reduction: str = "mean",
    out: np.ndarray | None = None,
    rows: ArrayLike | slice | None = None,
    sparse_output: bool = False,
) -> tuple[float, np.ndarray | coo_array]:
    """Compute the logistic loss of a linear model, and its gradient with respect to `w`.

    The loss is that of the logits ``X @ w + offset``, plus ``l2 / 2 * ||w||**2``. For many calls
    on all rows of the same data, `Objective` is faster.

    Parameters
    ----------
    w : array-like of shape (n_features,), or (n_features + 1,) with `fit_intercept`
        Coefficients.
    X : {array-like, sparse matrix} of shape (n_samples, n_features)
        Features. Float arrays, their slices such as ``data[:, 1:]``, CSR and CSC are read in place.
    y : array-like of shape (n_samples,)
        Labels in {0, 1}, {-1, +1} or [0, 1], or bools.
    sample_weight : array-like of shape (n_samples,), optional
        Finite, non-negative weight of each row.
    offset : array-like of shape (n_samples,), optional
        Constant added to each row's logit.
    l2 : float, default=0.0
        Strength of the L2 penalty. When adding up shards, pass it to only one.
    fit_intercept : bool, default=False
        Whether ``w[-1]`` is an intercept, which is not penalized.
    reduction : {"mean", "sum"}, default="mean"
        "mean" divides the weighted sum of the losses by the sum of the weights.
    out : ndarray, optional
        Array of the shape and dtype of `w` that receives the gradient. It may be `w`.
    rows : slice or array-like of int, optional
        The mini-batch: indices from 0 to ``n_samples - 1``, in any order. A repeated row counts
        that many times. `y`, `sample_weight` and `offset` keep the length of `X` and are indexed
        alike. Only these rows are read and validated if `X` is a CSR matrix or an array; other
        sparse formats are converted on every call.
    sparse_output : bool, default=False
        Whether to return the gradient as a sparse array, which makes the cost independent of
        `n_features`. Requires ``l2=0`` and ``out=None``.

    Returns
    -------
    loss : float
    grad : ndarray or scipy.sparse.coo_array
        The gradient, in the shape and dtype of `w`. A sparse one has distinct, unsorted indices in
        ``grad.coords[0]``, and may hold explicit zeros.

    See Also
    --------
    matvec, rmatvec : The two products alone, for any other loss or model.

    Examples
    --------
    >>> import fastlogit as fl
    >>> loss, grad = fl.loss_and_grad([0.0, 0.0], [[1.0, 0.0], [0.0, 2.0]], [1, 0])
    >>> round(loss, 4), grad.tolist()
    (0.6931, [-0.25, 0.5])

    One SGD step on a mini-batch of a wide matrix:

    >>> import numpy as np
    >>> from scipy.sparse import csr_array
    >>> X = csr_array(([1.0, 1.0, 1.0], [7, 999_999, 7], [0, 2, 3]), shape=(2, 1_000_000))
    >>> w = np.zeros(1_000_000)
    >>> loss, grad = fl.loss_and_grad(w, X, [1, 0], rows=[0], sparse_output=True)
    >>> w[grad.coords[0]] -= 0.1 * grad.data
    >>> w[[7, 8, 999_999]].tolist()
    [0.05, 0.0, 0.05]
    """
    has_defaults = sample_weight is offset is out is rows is None and sparse_output is False
    if has_defaults and (result := try_loss_and_grad(w, X, y, l2, fit_intercept, reduction)):
        return result
    if is_dask(X):
        raise TypeError(
            "loss_and_grad would gather a Dask X into this process. Use Objective, which leaves "
            "the blocks on their workers, or call X.compute() if X fits in memory"
        )
    X = inputs.validate_features(X, reads_all_rows=rows is None)
    if rows is not None or sparse_output is not False or inputs.is_hypersparse(X):
        from fastlogit._functions import minibatch  # imports Numba, which is slow

        options = l2, fit_intercept, reduction, out, rows, sparse_output
        return minibatch.compute_loss_and_grad(w, X, y, sample_weight, offset, *options)
    problem = LinearLoss(X.shape, y, sample_weight, offset, l2, fit_intercept, reduction)
    loss, gradient, status = problem.evaluate_with_status(native.wrap_matrix(X), w, out)
    problem.check_status(status, X)
    return loss, gradient
