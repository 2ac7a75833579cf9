"""The Numba backend. Each module here mirrors the header with the same stem under csrc/."""

from collections.abc import Callable
from typing import Any

import numba
import numpy as np
from llvmlite.binding import get_host_cpu_name

from fastlogit import _threads
from fastlogit._backends.contract import (
    CsrStorage,
    DenseStorage,
    Distributions,
    LinearPass,
    LinearResult,
    LineSearchResult,
    LossResult,
    SlicedStorage,
    StatusResult,
    TiledStorage,
)
from fastlogit._backends.numba import (
    elementwise,
    entropy,
    linear,
    matmul,
    probabilities,
    sliced,
    softmax,
    tiled,
)
from fastlogit._backends.numba.csr import CsrMatrix
from fastlogit._backends.numba.elementwise import BLOCK_SIZE, GRAIN_SIZE
from fastlogit._threads import SERIAL, ResultT, ThreadContext

NAME = "numba"
USES_PACKED_LAYOUT = True
_ABSENT_BY_DTYPE = {
    np.dtype(dtype): np.empty(0, dtype) for dtype in (np.float32, np.float64, np.int64)
}


def get_instruction_set() -> str:
    return numba.config.CPU_NAME or get_host_cpu_name()


def run_on_pool(
    thread_count: int, kernel: Callable[..., ResultT], args: tuple[Any, ...]
) -> ResultT:
    if _threads.is_forked_child:
        return kernel(SERIAL, *args)
    from fastlogit._jit.pool import run_on_numba_threads  # small inputs never start the threads

    return run_on_numba_threads(thread_count, kernel, args)


def _flatten(array: np.ndarray, absent_dtype: np.dtype | None = None) -> np.ndarray:
    """One dimension, and one dtype for an absent output, limit the number of specializations."""
    if absent_dtype is not None and not array.size:
        return _ABSENT_BY_DTYPE[absent_dtype]
    return array if array.ndim == 1 else array.ravel()


def _make_csr_matrix(X: CsrStorage) -> CsrMatrix:
    values = X.values if X.values.size else None
    return CsrMatrix(X.n_columns, X.indices.size, values, X.indices, X.indptr)


def apply_elementwise(
    context: ThreadContext, function: int, x: np.ndarray, out: np.ndarray
) -> None:
    elementwise.apply_function(context, x.size, GRAIN_SIZE, function, _flatten(x), _flatten(out))


def evaluate_logistic_loss(
    context: ThreadContext,
    y: np.ndarray,
    logits: np.ndarray,
    weight: np.ndarray,
    scale: float,
    compute_sum: bool,
    loss: np.ndarray,
    grad: np.ndarray,
    hess: np.ndarray,
) -> LossResult:
    if not y.size:
        return elementwise.sum_weights(context, weight.size, GRAIN_SIZE, _flatten(weight))
    return elementwise.evaluate_logistic_loss(
        context,
        y.size,
        GRAIN_SIZE,
        _flatten(y),
        _flatten(logits),
        _flatten(weight),
        scale,
        compute_sum,
        _flatten(loss, logits.dtype),
        _flatten(grad, logits.dtype),
        _flatten(hess, logits.dtype),
    )


def evaluate_line_search(
    context: ThreadContext,
    y: np.ndarray,
    logits: np.ndarray,
    direction: np.ndarray,
    step: float,
    weight: np.ndarray,
) -> LineSearchResult:
    return elementwise.evaluate_line_search(
        context, y.size, GRAIN_SIZE, y, logits, direction, step, weight
    )


def evaluate_linear_loss(
    context: ThreadContext,
    X: DenseStorage | CsrStorage,
    partition_bounds: np.ndarray,
    linear_pass: LinearPass,
    partial_gradients: np.ndarray,
) -> LinearResult:
    matrices = (None, _make_csr_matrix(X)) if isinstance(X, CsrStorage) else (X, None)
    return linear.evaluate_linear_loss(
        context,
        partition_bounds.size - 1,
        1,
        *matrices,
        partition_bounds,
        linear_pass,
        _flatten(partial_gradients),
        *((None, True) if partial_gradients.ndim == 3 else (linear_pass.coef, None)),
    )


def evaluate_sliced_loss(
    context: ThreadContext,
    X: SlicedStorage,
    partition_bounds: np.ndarray,
    linear_pass: LinearPass,
    residual_scale: float,
    row_buffer: np.ndarray,
    partial_gradients: np.ndarray,
) -> LinearResult:
    arguments = X, partition_bounds, linear_pass, residual_scale, row_buffer, partial_gradients
    return sliced.evaluate_sliced_loss(context, partition_bounds.size - 1, 1, *arguments)


def tiled_matvec(
    context: ThreadContext,
    X: TiledStorage,
    partition_bounds: np.ndarray,
    coef: np.ndarray,
    out: np.ndarray,
) -> None:
    n_partitions = partition_bounds.size - 1
    tiled.tiled_matvec(context, n_partitions, 1, X, partition_bounds, coef, out)


def tiled_rmatvec(
    context: ThreadContext,
    X: TiledStorage,
    residuals: np.ndarray,
    squared: bool,
    scratch: np.ndarray,
    scale: float,
    l2: float,
    coef: np.ndarray,
    out: np.ndarray,
) -> float:
    n_partitions = len(scratch)
    result = tiled.tiled_rmatvec(
        context,
        n_partitions,
        1,
        X,
        residuals,
        squared,
        n_partitions,
        scratch,
        scale,
        l2,
        coef,
        out,
    )
    return result.squared_norm


def reduce_gradients(
    context: ThreadContext,
    partial_gradients: np.ndarray,
    scale: float,
    l2: float,
    coef: np.ndarray,
    out: np.ndarray,
) -> float:
    interleaved = True if partial_gradients.ndim == 3 else None
    n_partitions = len(partial_gradients) if interleaved else partial_gradients.size // out.size
    partials = n_partitions, out.size, interleaved, _flatten(partial_gradients)
    result = linear.reduce_gradients(
        context, out.size, 4 * BLOCK_SIZE, *partials, scale, l2, coef, out
    )
    return result.squared_norm


def evaluate_softmax_loss(
    context: ThreadContext,
    y: np.ndarray,
    logits: np.ndarray,
    weight: np.ndarray,
    scale: float,
    loss: np.ndarray,
    grad: np.ndarray,
    proba: np.ndarray,
) -> LossResult:
    n_rows, n_classes = logits.shape
    has_soft_labels = y.ndim == 2
    tile_row_count = softmax.get_tile_row_count(n_classes)
    return softmax.evaluate_softmax_loss(
        context,
        n_rows,
        4 * tile_row_count if tile_row_count > 1 else 1,
        tile_row_count,
        n_classes,
        None if has_soft_labels else _flatten(y, np.dtype(np.int64)),
        _flatten(y) if has_soft_labels else None,
        _flatten(logits),
        _flatten(weight),
        scale,
        _flatten(loss, logits.dtype),
        _flatten(grad, logits.dtype),
        _flatten(proba, logits.dtype),
    )


def csr_matmul(
    context: ThreadContext,
    X: CsrStorage,
    partition_bounds: np.ndarray,
    W: np.ndarray,
    width: int,
    out: np.ndarray,
) -> StatusResult:
    product = matmul.Product(width, transposed=False, squared=False)
    arguments = _make_csr_matrix(X), partition_bounds, product, _flatten(out), _flatten(W)
    return matmul.multiply_partitions(context, partition_bounds.size - 1, 1, *arguments)


def csr_rmatmul(
    context: ThreadContext,
    X: CsrStorage,
    partition_bounds: np.ndarray,
    R: np.ndarray,
    width: int,
    squared: bool,
    partial_gradients: np.ndarray,
) -> StatusResult:
    product = matmul.Product(width, transposed=True, squared=squared)
    out = _flatten(partial_gradients)
    arguments = _make_csr_matrix(X), partition_bounds, product, _flatten(R), out
    return matmul.multiply_partitions(context, partition_bounds.size - 1, 1, *arguments)


def compute_entropy(
    context: ThreadContext,
    p: Distributions,
    q: Distributions,
    n_classes: int,
    across_distributions: bool,
    is_divergence: bool,
    log_base: float,
    out: np.ndarray,
) -> StatusResult:
    splits_classes = not across_distributions and n_classes > out.size * GRAIN_SIZE
    step = entropy.STRIP_SIZE if across_distributions else 1
    operands = entropy.Operands(
        p,
        Distributions(_flatten(q.values, p.values.dtype), q.starts, q.stride),
        n_classes,
        across_distributions,
        class_context=context if splits_classes else SERIAL,
    )
    return entropy.compute_entropy(
        SERIAL if splits_classes else context,
        out.size,
        step * (GRAIN_SIZE // (step * n_classes) + 1),
        operands,
        is_divergence,
        log_base,
        _flatten(out),
    )


def evaluate_probability_loss(
    context: ThreadContext, y: np.ndarray, proba: np.ndarray, weight: np.ndarray, loss: np.ndarray
) -> LossResult:
    arrays = _flatten(y), _flatten(proba), _flatten(weight), _flatten(loss, proba.dtype)
    return probabilities.evaluate_probability_loss(context, y.size, GRAIN_SIZE, *arrays)
