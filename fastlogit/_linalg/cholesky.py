"""The Cholesky factorization of a small positive semidefinite matrix with badly scaled rows."""

import math
from typing import NamedTuple

import numpy as np
from scipy.linalg import blas, lapack

from fastlogit._backends.contract import ABSENT
from fastlogit._jit.decorators import serial_kernel, subroutine
from fastlogit._jit.intrinsics import Pointer, offset_pointer

MIN_RIDGE = 1e-12  # added to the unit diagonal of the equilibrated matrix
RIDGE_GROWTH = 100.0  # after a failed factorization
MAX_ATTEMPTS = 9
NEARLY_SINGULAR_PIVOT = 1e3 * MIN_RIDGE


class EquilibratedMatrix(NamedTuple):
    """diag(scale)·A·diag(scale), with a unit diagonal. `scale` is 0 for a zero row of A."""

    matrix: np.ndarray
    scale: np.ndarray


def equilibrate_matrix(matrix: np.ndarray) -> EquilibratedMatrix:
    diagonal = matrix.diagonal()
    scale = 1 / np.sqrt(np.where(diagonal > 0, diagonal, np.inf))
    scaled = matrix * scale
    scaled *= scale[:, None]
    np.fill_diagonal(scaled, 1)
    return EquilibratedMatrix(scaled, scale)


@subroutine
def apply_givens_update(
    size: int, upper: Pointer, start: int, row: Pointer, rhs: Pointer, row_rhs: float
) -> None:
    """Rotate `row[start:]` into the triangular factor `upper`, and `row_rhs` into `rhs`.

    Rows of the factor with 0 on the diagonal have been deleted, and are skipped.
    """
    for j in range(start, size):
        factor_row = offset_pointer(upper, j * size)
        if factor_row[j] != 0 and row[j] != 0:
            norm = math.hypot(factor_row[j], row[j])
            cosine = factor_row[j] / norm
            sine = row[j] / norm
            for k in range(j, size):
                rotated = cosine * factor_row[k] + sine * row[k]
                row[k] = cosine * row[k] - sine * factor_row[k]
                factor_row[k] = rotated
            rotated = cosine * rhs[j] + sine * row_rhs
            row_rhs = cosine * row_rhs - sine * rhs[j]
            rhs[j] = rotated


@serial_kernel
def _update_with_rows(
    row_count: int, size: int, upper: Pointer, rows: Pointer, unused_rhs: Pointer
) -> None:
    for index in range(row_count):
        apply_givens_update(size, upper, 0, offset_pointer(rows, index * size), unused_rhs, 0.0)


class CholeskyFactor:
    """The factor of matrix + rowsᵀ·rows, after equilibration by `scale`.

    The rows enter by Givens rotations, since they may be so large that the sum would round
    `matrix` away. A singular matrix gets the smallest ridge with which the factorization succeeds.
    """

    def __init__(self, matrix: np.ndarray, rows: np.ndarray = ABSENT) -> None:
        scaled, self.scale = equilibrate_matrix(matrix)
        for attempt in range(MAX_ATTEMPTS):
            np.fill_diagonal(scaled, 1 + MIN_RIDGE * RIDGE_GROWTH**attempt)
            self.lower, status = lapack.dpotrf(scaled.T, lower=True, clean=False)
            if status == 0:
                break
        if rows.size:
            size = len(matrix)
            scaled_rows = np.ascontiguousarray(rows * self.scale)
            _update_with_rows(len(rows), size, self.lower.T, scaled_rows, np.zeros(size))

    def is_nearly_singular(self) -> bool:
        """If so, the ridge may exceed the smallest eigenvalue."""
        return bool(self.lower.diagonal().min() ** 2 < NEARLY_SINGULAR_PIVOT)

    def solve_lower(self, rhs: np.ndarray) -> np.ndarray:
        """Forward substitution, the first half of `solve`."""
        return blas.dtrsv(self.lower, self.scale * rhs, lower=True)

    def solve_upper(self, rhs: np.ndarray) -> np.ndarray:
        """Back substitution, the second half of `solve`."""
        return self.scale * blas.dtrsv(self.lower, rhs, lower=True, trans=True)

    def solve(self, rhs: np.ndarray) -> np.ndarray:
        return self.solve_upper(self.solve_lower(rhs))
