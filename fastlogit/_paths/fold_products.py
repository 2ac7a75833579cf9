"""Sparse products for up to eight folds at once, with one fold in each float32 SIMD lane.

A sparse product's cost is in its indices and cache misses, which the folds then share.
"""

from typing import Any, NamedTuple

import numpy as np
from llvmlite import ir
from numba import types
from numba.extending import intrinsic, models, register_model

from fastlogit import _threads
from fastlogit._config import get_active_config
from fastlogit._jit.decorators import parallel_kernel
from fastlogit._jit.intrinsics import Pointer, call_llvm_function, is_not_null, offset_pointer

MAX_FOLDS = 8
# A feature's record fills a cache line: its inputs, and then its sums. A row's sums thus go to
# lines that its inputs have just loaded.
RECORD_SIZE = 2 * MAX_FOLDS
MIN_ENTRIES_PER_RECORD = 8  # in a partition, which has records of its own
_ABSENT = np.empty(0, np.float32)
_VECTOR = ir.VectorType(ir.FloatType(), MAX_FOLDS)


class _VectorType(types.Type):
    pass


_vector_type = _VectorType("fastlogit.fold_vector")
register_model(_VectorType)(lambda manager, kind: models.PrimitiveModel(manager, kind, _VECTOR))


def _get_address(builder: Any, pointer: Any, index: Any) -> Any:
    return builder.bitcast(builder.gep(pointer, [index]), _VECTOR.as_pointer())


@intrinsic
def _load(typing_context: Any, pointer: Any, index: Any) -> Any:
    def emit(context: Any, builder: Any, _: Any, args: Any) -> Any:
        return builder.load(_get_address(builder, *args), align=4)

    return _vector_type(types.CPointer(types.float32), types.int64), emit


@intrinsic
def _store(typing_context: Any, pointer: Any, index: Any, vector: Any) -> Any:
    def emit(context: Any, builder: Any, _: Any, args: Any) -> None:
        builder.store(args[2], _get_address(builder, args[0], args[1]), align=4)

    return types.void(types.CPointer(types.float32), types.int64, _vector_type), emit


@intrinsic
def _broadcast(typing_context: Any, value: Any) -> Any:
    def emit(context: Any, builder: Any, _: Any, args: Any) -> Any:
        first = builder.insert_element(_VECTOR(None), args[0], ir.IntType(32)(0))
        return builder.shuffle_vector(first, first, ir.VectorType(ir.IntType(32), MAX_FOLDS)(None))

    return _vector_type(types.float32), emit


@intrinsic
def _multiply_add(typing_context: Any, first: Any, second: Any, term: Any) -> Any:
    def emit(context: Any, builder: Any, _: Any, args: Any) -> Any:
        return call_llvm_function(builder, f"llvm.fmuladd.v{MAX_FOLDS}f32", _VECTOR, list(args))

    return _vector_type(_vector_type, _vector_type, _vector_type), emit


class _Layout(NamedTuple):
    n_folds: int
    n_records: int  # the features, and then the intercept
    indptr: np.ndarray
    indices: np.ndarray
    values: np.ndarray
    row_bounds: np.ndarray  # of the partitions
    records: np.ndarray  # (partitions, n_records, RECORD_SIZE)


@parallel_kernel
def _multiply(
    first: int,
    stop: int,
    layout: _Layout,
    vectors: Pointer,
    row_factors: Pointer,
    with_squares: bool,
    logits: Pointer,
) -> None:
    """Store X·vectors in `logits`, or sum Xᵀ·(row_factors · X·vectors) into the records.

    With no `vectors`, the sum is Xᵀ·row_factors. `with_squares` then puts that sum for the squared
    entries of X in place of the inputs.
    """
    indices = layout.indices
    values = layout.values
    zeros = _broadcast(0.0)
    ones = _broadcast(1.0)
    intercept = (layout.n_records - 1) * RECORD_SIZE
    for partition in range(first, stop):
        records = offset_pointer(layout.records, partition * layout.n_records * RECORD_SIZE)
        sums = offset_pointer(records, MAX_FOLDS)
        for record in range(layout.n_records):
            _store(records, record * RECORD_SIZE, zeros)
            _store(sums, record * RECORD_SIZE, zeros)
            for fold in range(layout.n_folds if is_not_null(vectors) else 0):
                records[record * RECORD_SIZE + fold] = vectors[fold * layout.n_records + record]
        for row in range(layout.row_bounds[partition], layout.row_bounds[partition + 1]):
            start = layout.indptr[row]
            end = layout.indptr[row + 1]
            total = ones
            if is_not_null(vectors):
                total = _load(records, intercept)
                odd_total = zeros  # a second chain hides the latency of the first
                for entry in range(start, end - 1, 2):
                    inputs = _load(records, indices[entry] * RECORD_SIZE)
                    total = _multiply_add(_broadcast(values[entry]), inputs, total)
                    inputs = _load(records, indices[entry + 1] * RECORD_SIZE)
                    odd_total = _multiply_add(_broadcast(values[entry + 1]), inputs, odd_total)
                if (end - start) % 2:
                    inputs = _load(records, indices[end - 1] * RECORD_SIZE)
                    total = _multiply_add(_broadcast(values[end - 1]), inputs, total)
                total = _multiply_add(ones, odd_total, total)
            if is_not_null(logits):
                _store(logits, row * MAX_FOLDS, total)
                continue
            total = _multiply_add(total, _load(row_factors, row * MAX_FOLDS), zeros)
            _store(sums, intercept, _multiply_add(ones, total, _load(sums, intercept)))
            for entry in range(start, end):
                index = indices[entry] * RECORD_SIZE
                value = _broadcast(values[entry])
                _store(sums, index, _multiply_add(value, total, _load(sums, index)))
                if with_squares:
                    square = _broadcast(values[entry] * values[entry])
                    _store(records, index, _multiply_add(square, total, _load(records, index)))


@parallel_kernel
def _reduce_records(
    first: int, stop: int, layout: _Layout, count: int, field: int, out: Pointer
) -> None:
    for record in range(first, stop):
        sums = offset_pointer(layout.records, record * RECORD_SIZE + field)
        for fold in range(layout.n_folds):
            total = sums[fold]
            for partition in range(1, count):
                total += sums[partition * layout.n_records * RECORD_SIZE + fold]
            out[fold * layout.n_records + record] = total


class FoldMatrix:
    """A canonical CSR matrix and a column of ones. Vectors have a row for each fold."""

    def __init__(self, X: Any, n_folds: int) -> None:
        self._n_rows = X.shape[0]
        self._nnz = X.nnz
        n_records = X.shape[1] + 1
        count = get_active_config().choose_partition_count(X.nnz)
        self._partition_count = max(1, min(count, X.nnz // (MIN_ENTRIES_PER_RECORD * n_records)))
        size = self._partition_count * n_records * RECORD_SIZE
        buffer = np.zeros(size + RECORD_SIZE, np.float32)
        aligned_start = -buffer.ctypes.data // buffer.itemsize % RECORD_SIZE
        self._layout = _Layout(
            n_folds,
            n_records,
            X.indptr.astype(np.int64),
            X.indices,
            X.data.astype(np.float32, copy=False),
            _threads.partition_by_nnz(X.indptr, self._partition_count),
            buffer[aligned_start : aligned_start + size],
        )

    def interleave(self, by_fold: np.ndarray) -> np.ndarray:
        """Convert (n_folds, n_rows) values to the form of `row_factors`."""
        row_factors = np.zeros((self._n_rows, MAX_FOLDS), np.float32)
        row_factors[:, : len(by_fold)] = by_fold.T
        return row_factors

    def _run(self, *args: Any) -> None:
        config = get_active_config()
        config.run_kernel(self._nnz, _multiply, self._partition_count, 1, self._layout, *args)

    def _reduce(self, field: int = MAX_FOLDS) -> np.ndarray:
        layout = self._layout
        out = np.empty((layout.n_folds, layout.n_records), np.float32)
        get_active_config().run_kernel(
            out.size,
            _reduce_records,
            layout.n_records,
            1024,
            layout,
            self._partition_count,
            field,
            out,
        )
        return out

    def matmul(self, vectors: np.ndarray) -> np.ndarray:
        """Float64 logits of shape (n_folds, n_rows), for float32 `vectors`."""
        logits = np.empty((self._n_rows, MAX_FOLDS), np.float32)
        self._run(vectors.ravel(), _ABSENT, False, logits.ravel())
        return logits.T[: len(vectors)].astype(np.float64, order="C")

    def rmatmul(self, row_factors: np.ndarray) -> np.ndarray:
        self._run(_ABSENT, row_factors.ravel(), False, _ABSENT)
        return self._reduce()

    def compute_moments(self, row_factors: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """`rmatmul` for X and for its squared entries, in one pass."""
        self._run(_ABSENT, row_factors.ravel(), True, _ABSENT)
        sums = self._reduce()
        squares = self._reduce(0)
        squares[:, -1] = sums[:, -1]
        return sums, squares

    def multiply_gram(self, row_factors: np.ndarray, vectors: np.ndarray) -> np.ndarray:
        """Xᵀ · diag(row_factors) · X · vectors, in one pass."""
        self._run(vectors.ravel(), row_factors.ravel(), False, _ABSENT)
        return self._reduce()
