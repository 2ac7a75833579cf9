"""X·W and Xᵀ·R for a W or R of several columns, which multiclass models need."""

import functools
from collections.abc import Callable, Iterator

import numpy as np

from fastlogit._backends.contract import ABSENT, CsrStorage
from fastlogit._config import RuntimeConfig
from fastlogit._linalg import blas
from fastlogit._matrices.native import CONVERSION_CHUNK_SIZE, NativeMatrix
from fastlogit._threads import ROW_WORK

# For few classes, BLAS is twice as fast on batches of so few rows, because it skips packing.
BATCH_ROWS = 64
MAX_BATCHED_CLASSES = 32


def _iterate_batches(
    X: NativeMatrix, per_row: np.ndarray, rows: slice
) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Yield `rows` of a dense X in float64, and views of `per_row`, batched for `np.matmul`."""
    values = X.as_array()[rows].astype(np.float64, copy=False)
    per_row = per_row[rows]
    batch_count = len(values) // BATCH_ROWS if per_row.shape[1] <= MAX_BATCHED_CLASSES else 0
    batched_rows = batch_count * BATCH_ROWS
    if batched_rows:
        yield (
            values[:batched_rows].reshape(batch_count, BATCH_ROWS, X.shape[1]),
            per_row[:batched_rows].reshape(batch_count, BATCH_ROWS, -1),
        )
    if batched_rows < len(values):
        yield values[batched_rows:], per_row[batched_rows:]


def _map_row_slices(
    config: RuntimeConfig,
    X: NativeMatrix,
    n_logits: int,
    function: Callable[[slice], np.ndarray | None],
    total: np.ndarray | None = None,
) -> None:
    """The slices are small enough that X is never converted or squared as a whole."""
    n_rows, n_columns = X.shape
    batch_count = max(1, n_logits // 16, CONVERSION_CHUNK_SIZE // BATCH_ROWS // (n_columns + 1))
    work = n_rows * n_columns * max(n_logits, 8)  # reading an entry costs several multiply-adds
    blas.map_row_slices(config, function, n_rows, BATCH_ROWS * batch_count, work, total)


def matmul(config: RuntimeConfig, X: NativeMatrix, W: np.ndarray, out: np.ndarray) -> int:
    """out = X·W, for float64 W and out in C order. Return the kernel's status."""
    n_logits = W.shape[1]
    if isinstance(X.storage, CsrStorage):
        bounds = X.partition_rows(config, has_gradient=False)
        return config.run_kernel(
            X.work * n_logits // 2, config.kernels.csr_matmul, X.storage, bounds, W, n_logits, out
        ).status

    def multiply_slice(rows: slice) -> None:
        for values, product in _iterate_batches(X, out, rows):
            np.matmul(values, W, out=product)

    _map_row_slices(config, X, n_logits, multiply_slice)
    return 0


def rmatmul(
    config: RuntimeConfig, X: NativeMatrix, R: np.ndarray, out: np.ndarray, squared: bool = False
) -> None:
    """out = Xᵀ·R, for float64 R and out in C order. The structure of X must be valid."""
    n_logits = R.shape[1]
    if not isinstance(X.storage, CsrStorage):

        def multiply_batch(values: np.ndarray, residuals: np.ndarray) -> np.ndarray:
            product = (values * values if squared else values).mT @ residuals
            return product.sum(axis=0) if product.ndim == 3 else product

        def multiply_slice(rows: slice) -> np.ndarray:
            products = (multiply_batch(*batch) for batch in _iterate_batches(X, R, rows))
            return functools.reduce(np.add, products)

        out[...] = 0
        _map_row_slices(config, X, n_logits, multiply_slice, out)
        return
    bounds = X.partition_rows(config, has_gradient=True)
    partition_count = bounds.size - 1
    flat_out = out.ravel()
    partials = flat_out if partition_count == 1 else np.empty(partition_count * out.size)
    arguments = X.storage, bounds, R, n_logits, squared, partials
    config.run_kernel(X.work * n_logits // 2, config.kernels.csr_rmatmul, *arguments)
    if partition_count > 1 and out.size:
        config.run_kernel(
            partials.size, config.kernels.reduce_gradients, partials, 1.0, 0.0, flat_out, flat_out
        )


def apply_softmax_in_place(
    config: RuntimeConfig, y: np.ndarray, logits: np.ndarray, weight: np.ndarray
) -> float:
    """Replace `logits` with the gradient of the summed loss, and return that loss.

    If y is ABSENT, replace them with the probabilities.
    """
    gradient = logits if y.size else ABSENT
    probabilities = ABSENT if y.size else logits
    arguments = y, logits, weight, 1.0, ABSENT, gradient, probabilities
    kernel = config.kernels.evaluate_softmax_loss
    return config.run_kernel(ROW_WORK * logits.size, kernel, *arguments).loss
