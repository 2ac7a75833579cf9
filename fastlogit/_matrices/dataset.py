"""A training set, as estimators pass it to solvers."""

from typing import Any, NamedTuple, Self

import numpy as np


class Rows(NamedTuple):
    """X is a result of `inputs.validate_features`; the other fields are validated and float64.

    y is the soft label of the positive class, or the class index if there are more than two
    classes. `weight` and `offset` may be ABSENT.
    """

    X: Any
    y: np.ndarray
    weight: np.ndarray
    offset: np.ndarray

    def select(self, rows: np.ndarray | slice) -> Self:
        return type(self)(
            self.X[rows], *(field[rows] if field.size else field for field in self[1:])
        )

    def compute_total_weight(self) -> float:
        return float(self.weight.sum()) if self.weight.size else float(self.y.size)


def get_logit_count(n_classes: int) -> int:
    """Return the number of logits of a row: a binary model has one."""
    return n_classes if n_classes > 2 else 1


def compute_class_totals(y: np.ndarray, weight: np.ndarray, n_classes: int) -> np.ndarray:
    """Return the total weight of each class, for `y` and `weight` as in `Rows`."""
    if n_classes > 2:
        totals = np.bincount(y.astype(np.intp), weight if weight.size else None, n_classes)
        return totals.astype(np.float64)
    if not weight.size:
        return np.array([y.size - y.sum(), y.sum()])
    return np.array([(weight * (1 - y)).sum(), (weight * y).sum()])
