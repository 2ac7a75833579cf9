"""Dense Hessian blocks: the Gram matrix Σ curvature·u·uᵀ for u = (X[row, columns] - centers, 1)."""

import math
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np

from fastlogit import _threads
from fastlogit._config import get_active_config
from fastlogit._jit.decorators import parallel_kernel, serial_kernel
from fastlogit._jit.intrinsics import Pointer, load_value_or_one, muladd, offset_pointer, prefetch
from fastlogit._linalg import blas
from fastlogit._matrices import inputs
from fastlogit._matrices.inputs import CsrArrays

BATCH_ENTRIES = 1 << 18  # of the matrix in one BLAS call
MAX_PRODUCTS_PER_CALL = 1 << 28  # Python handles KeyboardInterrupt between kernel calls


class ClassPair(NamedTuple):
    """Two classes, and each row's curvature along the difference of their logits."""

    first: int
    second: int
    curvature: np.ndarray


class _RowSample(NamedTuple):
    rows: np.ndarray
    weights: np.ndarray  # the curvature that each sampled row represents


class _DenseElements(NamedTuple):
    """The elements of u that are explicit in every row of a sparse X; the intercept is the last."""

    size: int
    positions: np.ndarray  # in u
    initial_values: np.ndarray
    index_of_position: np.ndarray  # the inverse of `positions`, with -1 for other elements


class _RowWorkspace(NamedTuple):
    """Space for the non-zeros of one u in each partition."""

    capacity: int
    positions: np.ndarray
    values: np.ndarray


@serial_kernel
def _sample_systematically(
    n_rows: int, curvature: Pointer, interval: float, sample: _RowSample
) -> int:
    """Take each row whose curvature reaches `interval`, and sample the others. Return the count.

    One row is drawn from each `interval` of the other rows' cumulative curvature.
    """
    count = 0
    draw_count = 0
    cumulative = 0.0
    threshold = 0.5 * interval
    for row in range(n_rows):
        weight = curvature[row]
        if weight < interval:
            cumulative += weight
            weight = 0.0
            while cumulative > threshold:
                draw_count += 1
                weight += interval
                # The jitter avoids aliasing with a periodic pattern in the rows.
                threshold = interval * (draw_count + (0.5 + draw_count * 0.6180339887) % 1)
        if weight > 0:
            sample.rows[count] = row
            sample.weights[count] = weight
            count += 1
    return count


def _sample_rows(curvature: np.ndarray, fraction: float) -> _RowSample:
    """Sample in proportion to `curvature`. A `fraction` of 1 takes all rows with curvature."""
    n_rows = curvature.size
    sample = _RowSample(np.empty(n_rows, np.int64), np.empty(n_rows))
    interval = 0.0 if fraction >= 1 or not n_rows else float(curvature.sum()) / (fraction * n_rows)
    count = _sample_systematically(n_rows, curvature, interval, sample)
    return _RowSample(sample.rows[:count], sample.weights[:count])


@serial_kernel
def _gather_weighted_rows(
    X: Pointer,
    row_stride: int,
    column_stride: int,
    columns: Pointer,
    centers: Pointer,
    sample: _RowSample,
    n_rows: int,
    size: int,
    out: Pointer,
) -> None:
    """Fill `out`, of shape (n_rows, size), with sqrt(weight) · u."""
    for index in range(n_rows):
        row = offset_pointer(X, sample.rows[index] * row_stride)
        factor = math.sqrt(sample.weights[index])
        for k in range(0, size, 8):
            prefetch(X, sample.rows[min(index + 4, n_rows - 1)] * row_stride + k)
        for k in range(size - 1):
            out[index * size + k] = factor * (row[columns[k] * column_stride] - centers[k])
        out[index * size + size - 1] = factor


@parallel_kernel
def _accumulate_outer_products(
    partition: int,
    next_partition: int,
    X: CsrArrays,
    column_slots: Pointer,
    size: int,
    bounds: Pointer,
    sample: _RowSample,
    dense: _DenseElements,
    workspace: _RowWorkspace,
    partials: Pointer,
) -> None:
    """Add each pair of a row's entries once and half of each square, so gram = sum + sumᵀ.

    `column_slots` holds 1 + a column's position in u, or 0 for a column that u omits.
    """
    partial = offset_pointer(partials, partition * size * size)
    positions = offset_pointer(workspace.positions, partition * workspace.capacity)
    values = offset_pointer(workspace.values, partition * workspace.capacity)
    stop = bounds[next_partition]
    for index in range(bounds[partition], stop):
        upcoming_row = sample.rows[min(index + 2, stop - 1)]
        upcoming_start = X.indptr[upcoming_row]
        for k in range(upcoming_start, min(X.indptr[upcoming_row + 1], upcoming_start + 128), 8):
            prefetch(X.indices, k)
            prefetch(X.values, k)
        for i in range(dense.size):
            positions[i] = dense.positions[i]
            values[i] = dense.initial_values[i]
        count = dense.size
        row = sample.rows[index]
        for k in range(X.indptr[row], X.indptr[row + 1]):
            slot = column_slots[X.indices[k]]
            positions[count] = slot - 1
            values[count] = load_value_or_one(X.values, k)
            count += 1 if slot else 0
        if dense.size > 1:
            unmerged_count = count
            count = dense.size
            for i in range(dense.size, unmerged_count):
                dense_index = dense.index_of_position[positions[i]]
                if dense_index >= 0:
                    values[dense_index] += values[i]
                else:
                    positions[count] = positions[i]
                    values[count] = values[i]
                    count += 1
        for i in range(count):
            partial_row = offset_pointer(partial, positions[i] * size)
            factor = sample.weights[index] * values[i]
            partial_row[positions[i]] += 0.5 * factor * values[i]
            for j in range(i + 1, count):
                partial_row[positions[j]] = muladd(factor, values[j], partial_row[positions[j]])


def _find_low_variance_columns(
    X: Any, column_slots: np.ndarray, centers: np.ndarray, row: int
) -> np.ndarray:
    """Return a mask of the columns whose value in `row` is within 1% of their center."""
    entries = slice(X.indptr[row], X.indptr[row + 1])
    values = np.bincount(column_slots[X.indices[entries]], X.data[entries], centers.size + 1)[1:]
    return np.abs(values - centers) < 0.01 * np.abs(centers)


def _compute_sparse_gram(
    X: Any, columns: np.ndarray, centers: np.ndarray, sample: _RowSample
) -> np.ndarray:
    config = get_active_config()
    size = columns.size + 1
    column_slots = np.zeros(X.shape[1], np.uint16)
    column_slots[columns] = np.arange(1, size)

    # Centering after the products keeps the rows sparse, but cancels for low-variance columns.
    max_weight_row = sample.rows[sample.weights.argmax()]
    is_dense = np.append(_find_low_variance_columns(X, column_slots, centers, max_weight_row), True)
    positions = np.flatnonzero(is_dense)
    dense = _DenseElements(
        size=positions.size,
        positions=positions,
        initial_values=np.append(-centers, 1)[positions],
        index_of_position=np.where(is_dense, is_dense.cumsum() - 1, -1),
    )

    row_lengths = X.indptr[sample.rows + 1] - X.indptr[sample.rows]
    work = int((row_lengths.clip(0, size).astype(np.int64) ** 2).sum())
    partition_count = max(1, min(config.choose_partition_count(work), work // (8 * size * size)))
    capacity = int(row_lengths.max()) + dense.size + 16
    workspace_size = partition_count * capacity
    workspace = _RowWorkspace(
        capacity, np.empty(workspace_size, np.int64), np.empty(workspace_size)
    )
    partials = np.zeros((partition_count, size, size))
    call_count = 1 + work // (partition_count * MAX_PRODUCTS_PER_CALL)
    bounds = _threads.partition_evenly(sample.rows.size, partition_count * call_count)
    matrix = inputs.get_csr_arrays(X)
    for first in range(0, bounds.size - 1, partition_count):
        arguments = matrix, column_slots, size, bounds[first:], sample, dense, workspace, partials
        config.run_kernel(work, _accumulate_outer_products, partition_count, 1, *arguments)

    half = partials.sum(axis=0)
    shift = np.where(is_dense, 0.0, np.append(centers, 0))
    sums = half[-1] + half[:, -1]
    half -= np.outer(shift, sums - sums[-1] / 2 * shift)
    return half + half.T


def _compute_dense_gram(
    X: np.ndarray, columns: np.ndarray, centers: np.ndarray, sample: _RowSample
) -> np.ndarray:
    size = columns.size + 1
    row_stride, column_stride = (stride // X.itemsize for stride in X.strides)

    def compute_batch_gram(rows: slice) -> np.ndarray:
        batch = np.empty((rows.stop - rows.start, size))
        batch_sample = _RowSample(sample.rows[rows], sample.weights[rows])
        source = X.ravel("K"), row_stride, column_stride
        _gather_weighted_rows(*source, columns, centers, batch_sample, len(batch), size, batch)
        return batch.T @ batch

    gram = np.zeros((size, size))
    n_rows = sample.rows.size
    batch_size = max(1024, BATCH_ENTRIES // size)
    work = n_rows * size * (size // 2 + 32)  # gathering an entry costs many multiply-adds
    blas.map_row_slices(get_active_config(), compute_batch_gram, n_rows, batch_size, work, gram)
    return gram


def compute_gram(
    X: Any, columns: np.ndarray, centers: np.ndarray, curvature: np.ndarray, fraction: float
) -> np.ndarray:
    """Estimate the Gram matrix from about `fraction` of the rows."""
    sample = _sample_rows(curvature, fraction)
    if not sample.rows.size:
        return np.zeros((columns.size + 1, columns.size + 1))
    if isinstance(X, np.ndarray):
        return _compute_dense_gram(X, columns, centers, sample)
    return _compute_sparse_gram(X, columns, centers, sample)


def compute_coupled_gram(
    X: Any,
    columns: np.ndarray,
    centers: np.ndarray,
    class_masks: np.ndarray,
    pairs: Iterable[ClassPair],
    fraction: float,
) -> np.ndarray:
    """Assemble a multiclass Hessian. `class_masks[k]` selects the elements of u for class k."""
    bounds = np.append(0, class_masks.sum(axis=1).cumsum())
    hessian = np.zeros((bounds[-1], bounds[-1]))
    for first, second, curvature in pairs:
        union = class_masks[first] | class_masks[second]
        gram = compute_gram(X, columns[union[:-1]], centers[union[:-1]], curvature, fraction)
        for i in first, second:
            gram_rows = gram[class_masks[i, union]]
            for j in first, second:
                block = hessian[bounds[i] : bounds[i + 1], bounds[j] : bounds[j + 1]]
                accumulate = np.add if i == j else np.subtract
                accumulate(block, gram_rows[:, class_masks[j, union]], out=block)
    return hessian
