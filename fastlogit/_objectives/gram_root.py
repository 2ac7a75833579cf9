"""Square roots R of the Gram matrices in `gram`, with Rᵀ·R = Σ curvature·u·uᵀ, computed by QR.

Forming a Gram matrix squares the condition number, so it loses a direction whose singular value is
below 1e-8 of the largest. A QR factorization of the weighted rows keeps it, at a higher cost.
"""

from collections.abc import Iterable
from typing import Any

import numpy as np
from scipy.linalg import lapack

from fastlogit._objectives.gram import BATCH_ENTRIES, ClassPair

PANEL_WIDTH = 16  # LAPACK's block size


def append_rows(root: np.ndarray, rows: np.ndarray) -> np.ndarray:
    """The upper triangular root of rootᵀ·root + rowsᵀ·rows. Both arguments may be overwritten."""
    panel_width = min(PANEL_WIDTH, len(root))
    return lapack.dtpqrt(0, panel_width, root, rows, overwrite_a=True, overwrite_b=True)[0]


class GramRoot:
    """An upper triangular root. The sum of two is the root of the sum of their Gram matrices."""

    def __init__(self, matrix: np.ndarray) -> None:
        self.matrix = matrix

    def __add__(self, other: "GramRoot") -> "GramRoot":
        return GramRoot(append_rows(self.matrix.copy("F"), other.matrix.copy("F")))


def compute_root(
    X: Any, columns: np.ndarray, centers: np.ndarray, curvature: np.ndarray
) -> GramRoot:
    """The root of `gram.compute_gram` over all rows."""
    size = columns.size + 1
    root = np.zeros((size, size), order="F")
    weighted_rows = np.flatnonzero(curvature > 0)
    batch_size = max(size, BATCH_ENTRIES // size)
    for start in range(0, weighted_rows.size, batch_size):
        rows = weighted_rows[start : start + batch_size]
        batch = np.ones((rows.size, size), order="F")
        if isinstance(X, np.ndarray):
            batch[:, :-1] = X[np.ix_(rows, columns)]
        else:
            batch[:, :-1] = X[rows][:, columns].astype(np.float64).toarray()
        batch[:, :-1] -= centers
        batch *= np.sqrt(curvature[rows, None])
        root = append_rows(root, batch)
    return GramRoot(root)


def compute_coupled_root(
    X: Any,
    columns: np.ndarray,
    centers: np.ndarray,
    class_masks: np.ndarray,
    pairs: Iterable[ClassPair],
) -> GramRoot:
    """The root of `gram.compute_coupled_gram` over all rows."""
    bounds = np.append(0, class_masks.sum(axis=1).cumsum())
    root = np.zeros((bounds[-1], bounds[-1]), order="F")
    for first, second, curvature in pairs:
        union = class_masks[first] | class_masks[second]
        pair_root = compute_root(X, columns[union[:-1]], centers[union[:-1]], curvature).matrix
        rows = np.zeros((len(pair_root), len(root)), order="F")
        rows[:, bounds[first] : bounds[first + 1]] = pair_root[:, class_masks[first, union]]
        rows[:, bounds[second] : bounds[second + 1]] = -pair_root[:, class_masks[second, union]]
        root = append_rows(root, rows)
    return GramRoot(root)
