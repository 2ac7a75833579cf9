"""`Objective`: the loss of a linear model on data that is validated and laid out once."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import scipy.sparse as sp
from numpy.typing import ArrayLike
from scipy.sparse.linalg import LinearOperator

from fastlogit import _migrations
from fastlogit._linalg.vectors import has_equal_values
from fastlogit._objectives.binary import BinaryLoss
from fastlogit._objectives.local import Loss, export_rows, make_local_loss
from fastlogit._objectives.multinomial import MultinomialLoss
from fastlogit._validation.checks import is_sparse
from fastlogit._validation.dask_input import is_dask
from fastlogit._validation.scalars import check_integer


def _concatenate_blocks(blocks: list[Any]) -> Any:
    if len(blocks) == 1:
        return blocks[0]
    if any(map(is_sparse, blocks)):
        return sp.vstack(list(map(sp.csr_array, blocks)), format="csr")
    arrays = [block for block in blocks if block is not None]  # an empty block has no weights
    return np.concatenate(arrays) if arrays else None


class Hessian(LinearOperator):
    """The Hessian of an `Objective` at one point, as a symmetric `LinearOperator`.

    `Objective.hessian` creates it. Later changes to that `w` do not affect it.
    """

    def __init__(self, loss_function: Loss, w: np.ndarray) -> None:
        super().__init__(w.dtype, (w.size, w.size))
        self._loss_function = loss_function
        self._curvature = loss_function.compute_curvature(loss_function.compute_logits(w))

    def _multiply(self, v: ArrayLike) -> np.ndarray:
        """Unlike `matvec`, this keeps the shape of a multiclass `v`."""
        v = self._loss_function.validate_parameters(v, "v")
        return self._loss_function.multiply_hessian(self._curvature, v)

    def _matvec(self, v: np.ndarray) -> np.ndarray:
        return self._multiply(v.ravel())

    def _adjoint(self) -> Hessian:
        return self

    _transpose = _adjoint

    def diagonal(self) -> np.ndarray:
        """Compute the diagonal.

        Returns
        -------
        ndarray of shape (n_parameters,)
        """
        diagonal = self._loss_function.compute_hessian_diagonal(self._curvature)
        return diagonal.astype(self.dtype, copy=False)


class _CachedHessian(NamedTuple):
    w: np.ndarray
    hessian: Hessian


class Objective:
    """`loss_and_grad` for many calls on the same data, which is validated and laid out once.

    The object keeps a snapshot of `y`, `sample_weight`, `offset` and a sparse `X`. It may read a
    dense `X` in place, so create a new Objective after changing one. It is thread-safe and can be
    pickled.

    Parameters
    ----------
    X : {array-like, sparse matrix, Dask array or DataFrame} of shape (n_samples, n_features)
        Features. The blocks of a Dask collection stay on their workers.
    y : array-like of shape (n_samples,) or (n_samples, n_classes)
        Labels in {0, 1}, {-1, +1} or [0, 1], or bools. With `n_classes`, class indices or rows of
        probabilities.
    sample_weight : array-like of shape (n_samples,), optional
        Finite, non-negative weight of each row.
    offset : array-like of shape (n_samples,), or (n_samples, n_classes) with `n_classes`, optional
        Constant added to each logit.
    l2 : float, default=0.0
        Strength of the penalty ``l2 / 2 * ||w||**2``.
    fit_intercept : bool, default=False
        Whether ``w[-1]`` is the intercept, which is not penalized.
    reduction : {"mean", "sum"}, default="mean"
        "mean" divides the weighted sum of the losses by the sum of the weights.
    n_classes : int, optional
        Selects the softmax loss. `w` then has shape (n_features, n_classes), with one more row for
        intercepts, or is that array flattened.

    Attributes
    ----------
    n_parameters : int
        The number of elements of `w`.
    nbytes : int
        The size of `X` in its internal layout.

    Examples
    --------
    >>> import numpy as np
    >>> from scipy.optimize import minimize
    >>> import fastlogit as fl
    >>> objective = fl.Objective([[1.0], [1.0], [1.0], [1.0]], [1, 1, 1, 0])
    >>> result = minimize(objective, [0.0], jac=True, hessp=objective.hessp, method="Newton-CG")
    >>> np.round(fl.sigmoid(result.x), 3).tolist()
    [0.75]
    """

    __module__ = "fastlogit"  # the path that pickles store

    def __init__(
        self,
        X: Any,
        y: ArrayLike,
        *,
        sample_weight: ArrayLike | None = None,
        offset: ArrayLike | None = None,
        l2: float = 0.0,
        fit_intercept: bool = False,
        reduction: str = "mean",
        n_classes: int | None = None,
    ) -> None:
        make_loss: Callable[..., Loss] = make_local_loss
        if is_dask(X):
            from fastlogit._dask.objective import DaskLoss

            make_loss = DaskLoss
        if n_classes is not None:
            n_classes = check_integer(n_classes, "n_classes", 2)
        self._loss_function = make_loss(
            X, y, sample_weight, offset, l2, fit_intercept, reduction, n_classes
        )
        self._settings = {
            "l2": float(l2),
            "fit_intercept": bool(fit_intercept),
            "reduction": reduction,
            "n_classes": n_classes,
        }
        self._cached_hessian: _CachedHessian | None = None

    @property
    def n_parameters(self) -> int:
        """The number of elements of `w`."""
        return self._loss_function.n_parameters

    @property
    def nbytes(self) -> int:
        """The size of `X` in its internal layout."""
        loss_function: Any = self._loss_function
        return getattr(loss_function, "matrix", loss_function).nbytes

    def __call__(self, w: ArrayLike, *, out: np.ndarray | None = None) -> tuple[float, np.ndarray]:
        """Compute the loss and its gradient.

        Parameters
        ----------
        w : array-like with `n_parameters` elements
            Coefficients, followed by the intercepts if `fit_intercept` is set.
        out : ndarray, optional
            Array of the shape and dtype of `w` that receives the gradient. It may be `w`.

        Returns
        -------
        loss : float
        grad : ndarray
            The gradient, in the shape and dtype of `w`.
        """
        return self._loss_function.compute_loss_and_gradient(w, out)

    def loss(self, w: ArrayLike) -> float:
        """Compute the loss without its gradient.

        Parameters
        ----------
        w : array-like with `n_parameters` elements

        Returns
        -------
        float
        """
        return self._loss_function.compute_loss(self._loss_function.validate_parameters(w))

    def hessian(self, w: ArrayLike) -> Hessian:
        """Create the Hessian at `w` as an operator. Later changes to `w` do not affect it.

        Parameters
        ----------
        w : array-like with `n_parameters` elements

        Returns
        -------
        scipy.sparse.linalg.LinearOperator of shape (n_parameters, n_parameters)
            It is symmetric, and also has a ``diagonal()`` method.
        """
        return Hessian(self._loss_function, self._loss_function.validate_parameters(w))

    def hessp(self, w: ArrayLike, v: ArrayLike) -> np.ndarray:
        """Multiply the Hessian at `w` by `v`.

        Parameters
        ----------
        w : array-like with `n_parameters` elements
            If its values equal those of the previous call, one pass over `X` is saved.
        v : array-like with `n_parameters` elements

        Returns
        -------
        ndarray
            The product, in the shape and dtype of `v`.
        """
        w = self._loss_function.validate_parameters(w)
        cached = self._cached_hessian
        if cached is None or not has_equal_values(cached.w.ravel(), w.ravel()):
            cached = _CachedHessian(w.copy(), self.hessian(w))
            self._cached_hessian = cached
        return cached.hessian._multiply(v)

    def __getstate__(self) -> dict[str, Any]:
        """The layout is private and depends on the backend, so unpickling builds it again."""
        loss_function: Any = self._loss_function
        is_local = isinstance(loss_function, BinaryLoss | MultinomialLoss)
        private = "_loss_function", "_settings", "_cached_hessian"
        return {
            _migrations.PICKLE_VERSION_KEY: _migrations.FORMAT_VERSION,
            "blocks": [export_rows(loss_function)] if is_local else loss_function.export_blocks(),
            "settings": self._settings,
            "attributes": {key: value for key, value in vars(self).items() if key not in private},
        }

    def __setstate__(self, state: dict[str, Any]) -> None:
        state = _migrations.upgrade_objective_pickle(state)
        blocks = state["blocks"]
        rows = {name: _concatenate_blocks([block[name] for block in blocks]) for name in blocks[0]}
        Objective.__init__(self, **rows, **state["settings"])
        vars(self).update(state["attributes"])
