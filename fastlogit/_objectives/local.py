"""The interface between `Objective` and a loss, and the construction of an in-process loss."""

from typing import Any, Protocol

import numpy as np
from numpy.typing import ArrayLike

from fastlogit._matrices.unpacking import unpack_matrix
from fastlogit._objectives.binary import BinaryLoss
from fastlogit._objectives.multinomial import MultinomialLoss
from fastlogit._validation.checks import as_label_array
from fastlogit._validation.frames import add_column_names


class Loss(Protocol):
    """A penalized loss. Its logits and curvatures are opaque to the caller."""

    n_parameters: int

    def validate_parameters(self, w: ArrayLike, name: str = "w") -> np.ndarray: ...
    def compute_loss(self, w: np.ndarray) -> float: ...
    def compute_loss_and_gradient(
        self, w: ArrayLike, out: np.ndarray | None = None
    ) -> tuple[float, np.ndarray]: ...
    def compute_logits(self, w: np.ndarray) -> Any: ...
    def compute_curvature(self, logits: Any, /) -> Any: ...
    def multiply_hessian(self, curvature: Any, v: np.ndarray, /) -> np.ndarray: ...
    def compute_hessian_diagonal(self, curvature: Any, /) -> np.ndarray: ...


def make_local_loss(
    X: Any,
    y: ArrayLike,
    sample_weight: ArrayLike | None,
    offset: ArrayLike | None,
    l2: float,
    fit_intercept: bool,
    reduction: str,
    n_classes: int | None,
) -> BinaryLoss | MultinomialLoss:
    arguments = X, as_label_array(y), sample_weight, offset, l2, fit_intercept, reduction
    try:
        if n_classes is None:
            return BinaryLoss(*arguments)
        return MultinomialLoss(*arguments, int(n_classes))
    except ValueError as error:
        add_column_names(error, y=y)
        raise


def export_rows(loss: BinaryLoss | MultinomialLoss) -> dict[str, Any]:
    """Return the per-row arguments of `Objective`, as NumPy and SciPy arrays."""
    return {
        "X": unpack_matrix(loss.matrix),
        "y": loss.y,
        "sample_weight": loss.weight if loss.weight.size else None,
        "offset": loss.offset if loss.offset.size else None,
    }
