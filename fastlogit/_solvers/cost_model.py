"""Estimates which part of the Hessian is worth computing.

Work is measured in sparse entries that a pass reads, and cost in L-BFGS iterations.
"""

import math
from typing import NamedTuple

import numpy as np

from fastlogit._linalg.cholesky import equilibrate_matrix
from fastlogit._objectives.data_term import DataTerm, ProblemSize
from fastlogit._solvers.damping import TINY

BLAS_SPEED = 40  # multiply-adds for each unit of work
QR_SPEED = 10
PYTHON_OVERHEAD = 100_000  # work, for one logit in one iteration

MAX_HESSIAN_SIZE = 4096
MAX_QR_SIZE = 1024
MAX_PARTIAL_BLOCK_SIZE = 1024  # of a first block that does not have all columns
MAX_ENLARGED_BLOCK_SIZE = 2048

MAX_QR_COST = 1000
MAX_DENSE_FULL_BLOCK_COST = 200
MAX_SPARSE_FULL_BLOCK_COST = 10
MAX_PARTIAL_BLOCK_COST = 4

SAMPLE_ROWS_PER_COLUMN = 40  # for the estimate of a block
MIN_SAMPLE_ROWS = 2000
PROBE_COLUMN_COUNT = 128  # in the test for collinearity
LARGE_COLUMN_COUNT = 16
MIN_DIAGONAL_EIGENVALUE = 0.03  # of a correlation matrix for which its diagonal is enough


class SizeLimits(NamedTuple):
    """On the coefficients of a Newton step, whose memory is quadratic in their number."""

    hessian: int = MAX_HESSIAN_SIZE
    qr: int = MAX_QR_SIZE


DEFAULT_SIZE_LIMITS = SizeLimits()


class HessianPlan(NamedTuple):
    size: int  # the columns of a block, or the coefficients of a Newton step
    row_fraction: float  # in the sample that the Hessian is estimated from
    cost: float


class BlockChoice(NamedTuple):
    plan: HessianPlan
    columns: np.ndarray


def _estimate_iteration_work(size: ProblemSize) -> float:
    pass_work = size.nnz * (0.5 if size.is_dense else 1) * (1 + (size.n_logits - 1) / 4)
    return pass_work + size.n_logits * (10 * size.n_rows + 8 * size.n_columns + PYTHON_OVERHEAD)


def _estimate_row_work(size: ProblemSize, order: float) -> float:
    """For one row's contribution to a Gram matrix of that order."""
    if size.is_dense:
        return order * order / 2 / BLAS_SPEED + 4 * order
    row_nnz = size.nnz / size.n_rows
    return min(order, row_nnz) ** 2 / 2 + 4 * row_nnz


def _estimate_cholesky_work(order: float) -> float:
    return order**3 / 2 / BLAS_SPEED + 8 * order * order


def _choose_sample_size(size: ProblemSize, order: float) -> float:
    return min(size.n_rows, SAMPLE_ROWS_PER_COLUMN * order + MIN_SAMPLE_ROWS)


def _count_class_pairs(size: ProblemSize) -> int:
    return max(1, math.comb(size.n_logits, 2))


def _plan_block(size: ProblemSize, column_count: int, use_all_rows: bool = False) -> HessianPlan:
    iteration_work = _estimate_iteration_work(size)
    order = column_count + 1
    row_work = _estimate_row_work(size, order)
    is_expensive = size.n_logits * size.n_rows * row_work > iteration_work
    is_sampled = is_expensive and not use_all_rows
    row_count = _choose_sample_size(size, order) if is_sampled else size.n_rows
    cost = 0.5 if iteration_work < 2 * PYTHON_OVERHEAD else 1.0  # of the moments
    if column_count:
        block_work = row_count * row_work + _estimate_cholesky_work(order)
        cost += size.n_logits * block_work / iteration_work
    return HessianPlan(column_count, row_count / size.n_rows, cost)


def plan_newton_step(size: ProblemSize, coef_count: int, use_all_rows: bool) -> HessianPlan:
    iteration_work = _estimate_iteration_work(size)
    pair_count = _count_class_pairs(size)
    order = min(size.n_columns, coef_count, 2 * coef_count / size.n_logits) + 1
    row_work = _estimate_row_work(size, order)
    is_expensive = pair_count * size.n_rows * row_work > 3 * iteration_work
    is_sampled = is_expensive and not use_all_rows
    row_count = _choose_sample_size(size, order) if is_sampled else size.n_rows
    pair_work = row_count * row_work + 4 * size.n_rows + 8 * order * order + PYTHON_OVERHEAD / 2
    work = pair_count * pair_work + 2 * _estimate_cholesky_work(coef_count)
    return HessianPlan(coef_count, row_count / size.n_rows, 2 + work / iteration_work)


def is_qr_affordable(size: ProblemSize, coef_count: int) -> bool:
    """Whether Newton's method can use a QR factorization of all rows, which it treats as dense."""
    order = min(size.n_columns, coef_count) + 1
    multiply_adds = _count_class_pairs(size) * order * (size.n_rows * order + coef_count**2)
    multiply_adds += 10 * coef_count**3
    max_work = MAX_QR_COST * _estimate_iteration_work(size)
    return multiply_adds / QR_SPEED <= max_work


def _find_frequent_columns(
    first_moments: np.ndarray, second_moments: np.ndarray, count: int
) -> np.ndarray:
    """In descending order. The moments are those of one logit, and end with the intercept's."""
    if not count:
        return np.arange(0)
    first = first_moments[:-1]
    second = second_moments[:-1]
    # The curvature of the rows that have the column, if its values are similar; at any scale.
    frequencies = first * first / (second + TINY)
    # That underrates a column of both signs, which matters most if its values are large.
    large = np.argpartition(second, -min(LARGE_COLUMN_COUNT, second.size))[-LARGE_COLUMN_COUNT:]
    large_frequencies = np.minimum(second[large], first_moments[-1])
    frequencies[large] = np.maximum(frequencies[large], large_frequencies)
    candidates = np.flatnonzero(frequencies >= np.partition(frequencies, -count)[-count])
    return candidates[np.argsort(-frequencies[candidates], kind="stable")[:count]]


def _are_collinear(data_term: DataTerm, columns: np.ndarray, first_moments: np.ndarray) -> bool:
    centers = first_moments[columns, None] / max(first_moments[-1], TINY)
    row_fraction = min(1, MIN_SAMPLE_ROWS / data_term.size.n_rows)
    block = data_term.compute_hessian_blocks(columns, centers, row_fraction)[0]
    smallest_eigenvalue = np.linalg.eigvalsh(equilibrate_matrix(block).matrix)[0]
    return not smallest_eigenvalue > MIN_DIAGONAL_EIGENVALUE


def choose_block(
    data_term: DataTerm, first_moments: np.ndarray, second_moments: np.ndarray
) -> BlockChoice:
    """The preconditioner's dense block, given `DataTerm.compute_hessian_moments`."""
    size = data_term.size
    full_plan = _plan_block(size, size.n_columns)
    max_cost = MAX_DENSE_FULL_BLOCK_COST if size.is_dense else MAX_SPARSE_FULL_BLOCK_COST
    if size.n_columns**2 * size.n_logits <= MAX_HESSIAN_SIZE**2 and full_plan.cost < max_cost:
        return BlockChoice(full_plan, np.arange(size.n_columns))
    count = min(size.n_columns - 1, MAX_PARTIAL_BLOCK_SIZE)
    while count > PROBE_COLUMN_COUNT and _plan_block(size, count).cost > MAX_PARTIAL_BLOCK_COST:
        count = count * 3 // 4
    first_moments = first_moments[:: size.n_logits]
    columns = _find_frequent_columns(first_moments, second_moments[:: size.n_logits], count)
    # A block repays its cost only where columns are nearly collinear, as one-hot fields are.
    if not _are_collinear(data_term, columns[:PROBE_COLUMN_COUNT], first_moments):
        columns = columns[:0]
    return BlockChoice(_plan_block(size, columns.size), columns)


def plan_largest_block(size: ProblemSize, max_cost: float) -> HessianPlan:
    """From all rows, and small enough that solving with it does not dominate an iteration."""
    max_solve_size = math.isqrt(int(4 * _estimate_iteration_work(size) / size.n_logits))
    count = min(size.n_columns, MAX_ENLARGED_BLOCK_SIZE, max_solve_size)
    while count and _plan_block(size, count, use_all_rows=True).cost > max_cost:
        count = count * 7 // 8
    return _plan_block(size, count, use_all_rows=True)
