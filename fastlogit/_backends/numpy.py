"""The reference backend: plain NumPy and SciPy, simple enough to verify by reading."""

import itertools
from collections.abc import Callable
from typing import Any

import numpy as np

from fastlogit._backends import contract, numpy_entropy
from fastlogit._backends.contract import (
    ABSENT,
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
from fastlogit._threads import SERIAL, ResultT, ThreadContext

NAME = "numpy"
USES_PACKED_LAYOUT = False
_ENTROPY_CHUNK_SIZE = 2**16  # counts gathered at once, since broadcasting can repeat them
_ignore_float_errors = np.errstate(all="ignore")  # infinities and NaN are valid results


def get_instruction_set() -> str:
    return "numpy"


def run_on_pool(
    thread_count: int, kernel: Callable[..., ResultT], args: tuple[Any, ...]
) -> ResultT:
    return kernel(SERIAL, *args)


def _softplus(z: np.ndarray) -> np.ndarray:
    return np.maximum(z, 0) + np.log1p(np.exp(-np.abs(z)))


def _sigmoid(z: np.ndarray) -> np.ndarray:
    e = np.exp(-np.abs(z))
    return np.where(z > 0, 1, e) / (1 + e)


def _logit(p: np.ndarray) -> np.ndarray:
    # Near 1/2 the odds round to 1, while 2p - 1 is exact.
    return np.where(abs(p - 0.5) < 0.25, 2 * np.arctanh(2 * p - 1), np.log(p / (1 - p)))


_FUNCTIONS = {
    contract.SOFTPLUS: _softplus,
    contract.SIGMOID: _sigmoid,
    contract.LOG_SIGMOID: lambda z: -_softplus(-z),
    contract.LOGIT: _logit,
}


@_ignore_float_errors
def apply_elementwise(
    context: ThreadContext, function: int, x: np.ndarray, out: np.ndarray
) -> None:
    out[...] = _FUNCTIONS[function](x.astype(np.float64, copy=False))


def _multiply_or_zero(factor: Any, value: np.ndarray) -> np.ndarray:
    """factor · value, or 0 where factor is 0, even for an infinite or NaN value."""
    return np.where(factor == 0, 0.0, factor * value)


def _get_label_status(y: np.ndarray) -> int:
    is_minus_one = y == -1
    is_below_one = (y >= 0) & (y < 1)
    status = contract.LABEL_MINUS_ONE if is_minus_one.any() else 0
    if is_below_one.any():
        status |= contract.LABEL_BELOW_ONE
    if not (is_minus_one | is_below_one | (y == 1)).all():
        status |= contract.INVALID_LABEL
    return status


def _sum_weights(weight: np.ndarray) -> tuple[float, int]:
    """The sum and the status."""
    is_valid = np.all((weight >= 0) & (weight < np.inf))
    return float(weight.sum(dtype=np.float64)), 0 if is_valid else contract.INVALID_WEIGHT


@_ignore_float_errors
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
    weight_sum, status = _sum_weights(weight)
    if not y.size:
        return LossResult(0.0, weight_sum, status)
    status |= _get_label_status(y)
    t = np.maximum(y, 0).astype(np.float64)
    z = logits.astype(np.float64)
    weights = weight.astype(np.float64) if weight.size else 1.0
    e = np.exp(-np.abs(z))
    error_probability = np.where(z > 0, 1 - t, t)
    loss_sum = 0.0
    if compute_sum or loss.size:
        losses = np.log1p(e) + _multiply_or_zero(error_probability, np.abs(z))
        losses = _multiply_or_zero(weights, losses)
        loss_sum = float(losses.sum())
    if loss.size:
        loss[...] = scale * losses
    if grad.size:
        gradients = np.where(z > 0, 1, -1) * (error_probability - e / (1 + e))
        grad[...] = _multiply_or_zero(scale * weights, gradients)
    if hess.size:
        hess[...] = _multiply_or_zero(scale * weights, e / (1 + e * (2 + e)))
    return LossResult(loss_sum, weight_sum, status)


@_ignore_float_errors
def evaluate_line_search(
    context: ThreadContext,
    y: np.ndarray,
    logits: np.ndarray,
    direction: np.ndarray,
    step: float,
    weight: np.ndarray,
) -> LineSearchResult:
    grad = np.empty_like(logits)
    hess = np.empty_like(logits)
    z = logits + step * direction
    result = evaluate_logistic_loss(context, y, z, weight, 1, True, ABSENT, grad, hess)
    return LineSearchResult(
        result.loss, float(grad @ direction), float(hess @ direction**2), result.status
    )


def _has_valid_structure(X: CsrStorage) -> bool:
    indptr = X.indptr
    if indptr[0] < 0 or indptr[-1] > X.indices.size or np.any(indptr[1:] < indptr[:-1]):
        return False
    indices = X.indices[: indptr[-1]]
    return bool(not indices.size or (indices.min() >= 0 and indices.max() < X.n_columns))


def _slice_rows(X: DenseStorage | CsrStorage, start: int, stop: int) -> Any:
    """A float64 NumPy array or a SciPy CSR array."""
    if isinstance(X, DenseStorage):
        return X.as_array()[start:stop].astype(np.float64, copy=False)
    from scipy.sparse import csr_array

    entries = slice(X.indptr[start], X.indptr[stop])
    # SciPy's constructor would copy a slice of a much larger array.
    rows = csr_array((stop - start, X.n_columns))
    rows.indices = X.indices[entries]
    rows.indptr = X.indptr[start : stop + 1] - entries.start
    rows.data = X.values[entries] if X.values.size else np.ones(len(rows.indices))
    return rows


def _view_gradients(partial_gradients: np.ndarray, n_columns: int) -> np.ndarray:
    """Return a row for each partition."""
    if partial_gradients.ndim == 3:
        return partial_gradients[..., 0]
    return partial_gradients.reshape(-1, n_columns)


def _square_entries(block: Any) -> Any:
    if isinstance(block, np.ndarray):
        return block**2
    block.data = block.data.astype(np.float64) ** 2
    return block


@_ignore_float_errors
def evaluate_linear_loss(
    context: ThreadContext,
    X: DenseStorage | CsrStorage,
    partition_bounds: np.ndarray,
    linear_pass: LinearPass,
    partial_gradients: np.ndarray,
) -> LinearResult:
    if isinstance(X, CsrStorage) and not _has_valid_structure(X):
        return LinearResult(0.0, 0.0, contract.INVALID_STRUCTURE)
    coef, intercept, offset, y, row_weight, logits, residuals, squared = linear_pass
    loss = 0.0
    residual_sum = 0.0
    status = 0
    for partition, (start, stop) in enumerate(itertools.pairwise(partition_bounds)):
        rows = slice(start, stop)
        block = _slice_rows(X, start, stop)
        r = weight = row_weight[rows]
        if coef.size:
            z = block @ coef[: X.n_columns].astype(np.float64, copy=False) + intercept
            z += offset[rows] if offset.size else 0
            r = weight * z if weight.size else z.copy()
        if y.size:
            result = evaluate_logistic_loss(context, y[rows], z, weight, 1, True, ABSENT, r, ABSENT)
            loss += result.loss
            status |= result.status
        if logits.size:
            logits[rows] = z
        if residuals.size:
            residuals[rows] = r
        if partial_gradients.size:
            entries = _square_entries(block) if squared else block
            _view_gradients(partial_gradients, X.n_columns)[partition] = entries.T @ r
        residual_sum += float(r.sum())
    return LinearResult(loss, residual_sum, status)


# The packed formats reach this backend only in an Objective that was built under another one. Their
# decoders import SciPy, which the elementwise functions do not need.


@_ignore_float_errors
def evaluate_sliced_loss(
    context: ThreadContext,
    X: SlicedStorage,
    partition_bounds: np.ndarray,
    linear_pass: LinearPass,
    residual_scale: float,
    row_buffer: np.ndarray,
    partial_gradients: np.ndarray,
) -> LinearResult:
    from fastlogit._backends.numpy_formats import decode_slices

    entries = decode_slices(X).tocsr()
    n_rows = entries.shape[0]
    storage = CsrStorage(n_rows, X.n_columns, entries.data, entries.indices, entries.indptr)
    offset = linear_pass.offset
    if row_buffer.size and linear_pass.coef.size:
        offset = row_buffer + (offset if offset.size else np.zeros(1))
    residuals = linear_pass.residuals if linear_pass.residuals.size else np.empty(n_rows)
    linear_pass = linear_pass._replace(offset=offset, residuals=residuals)
    row_bounds = X.block_starts[partition_bounds]
    result = evaluate_linear_loss(context, storage, row_bounds, linear_pass, partial_gradients)
    partial_gradients *= residual_scale
    if row_buffer.size:
        row_buffer[...] = residual_scale * residuals
    return result


@_ignore_float_errors
def tiled_matvec(
    context: ThreadContext,
    X: TiledStorage,
    partition_bounds: np.ndarray,
    coef: np.ndarray,
    out: np.ndarray,
) -> None:
    from fastlogit._backends.numpy_formats import decode_tiles

    out[...] = decode_tiles(X).tocsr() @ coef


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
    from fastlogit._backends.numpy_formats import decode_tiles

    entries = decode_tiles(X).tocsr()
    if squared:
        entries = _square_entries(entries)
    return reduce_gradients(context, entries.T @ residuals, scale, l2, coef, out)


@_ignore_float_errors
def reduce_gradients(
    context: ThreadContext,
    partial_gradients: np.ndarray,
    scale: float,
    l2: float,
    coef: np.ndarray,
    out: np.ndarray,
) -> float:
    penalized = coef.astype(np.float64) if l2 else np.zeros(1)
    out[...] = scale * _view_gradients(partial_gradients, out.size).sum(axis=0) + l2 * penalized
    return float(penalized @ penalized)


@_ignore_float_errors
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
    weight_sum, status = _sum_weights(weight)
    n_rows, n_classes = logits.shape
    z = logits.astype(np.float64)
    argmax = np.arange(n_rows), logits.argmax(axis=1)
    deficits = z[argmax][:, None] - z
    deficits[argmax] = np.where(z[argmax] > -np.inf, 0, np.nan)
    e = np.exp(-deficits)
    e[argmax] -= 1
    remainder = e.sum(axis=1)  # the sum of e is 1 + remainder
    e[argmax] += 1
    p = e / (1 + remainder[:, None])
    if proba.size:
        proba.reshape(logits.shape)[...] = p
    if not y.size:
        return LossResult(0.0, weight_sum, status)
    t = (y if y.ndim == 2 else y[:, None] == np.arange(n_classes)).astype(np.float64)
    label_sum = t.sum(axis=1)
    if not (np.all(t >= 0) and np.all(abs(label_sum - 1) <= contract.ROW_SUM_TOLERANCE)):
        status |= contract.INVALID_LABEL
    weights = weight.ravel() if weight.size else np.ones(n_rows)
    losses = label_sum * np.log1p(remainder) + _multiply_or_zero(t, deficits).sum(axis=1)
    losses = _multiply_or_zero(weights, losses)
    if loss.size:
        loss.ravel()[...] = scale * losses
    if grad.size:
        gradients = label_sum[:, None] * p - t
        # The same expression at the argmax, rearranged to avoid cancellation.
        argmax_label = t[argmax]
        t[argmax] = 0
        gradients[argmax] = (t.sum(axis=1) - argmax_label * remainder) / (1 + remainder)
        grad.reshape(logits.shape)[...] = _multiply_or_zero(scale * weights[:, None], gradients)
    return LossResult(float(losses.sum()), weight_sum, status)


@_ignore_float_errors
def csr_matmul(
    context: ThreadContext,
    X: CsrStorage,
    partition_bounds: np.ndarray,
    W: np.ndarray,
    width: int,
    out: np.ndarray,
) -> StatusResult:
    if not _has_valid_structure(X):
        return StatusResult(contract.INVALID_STRUCTURE)
    for start, stop in itertools.pairwise(partition_bounds):
        product = _slice_rows(X, start, stop) @ W.reshape(X.n_columns, width)
        out.reshape(X.n_rows, width)[start:stop] = product
    return StatusResult(0)


@_ignore_float_errors
def csr_rmatmul(
    context: ThreadContext,
    X: CsrStorage,
    partition_bounds: np.ndarray,
    R: np.ndarray,
    width: int,
    squared: bool,
    partial_gradients: np.ndarray,
) -> StatusResult:
    if not _has_valid_structure(X):
        return StatusResult(contract.INVALID_STRUCTURE)
    products = partial_gradients.reshape(partition_bounds.size - 1, X.n_columns, width)
    for partition, (start, stop) in enumerate(itertools.pairwise(partition_bounds)):
        block = _slice_rows(X, start, stop)
        entries = _square_entries(block) if squared else block
        products[partition] = entries.T @ R.reshape(X.n_rows, width)[start:stop]
    return StatusResult(0)


@_ignore_float_errors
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
    compute = (
        numpy_entropy.compute_divergence if is_divergence else numpy_entropy.compute_cross_entropy
    )
    status = 0
    step = max(1, _ENTROPY_CHUNK_SIZE // n_classes)
    for start in range(0, out.size, step):
        rows = slice(start, start + step)
        operands = [
            values[starts[rows, None] + stride * np.arange(n_classes)].astype(np.float64)
            for values, starts, stride in (p, q if q.values.size else p)
        ]
        for counts in operands:
            if ((counts < 0) | (counts == np.inf)).any() or not counts.any(axis=1).all():
                status = contract.INVALID_PROBABILITY
        out.ravel()[rows] = compute(*operands) / log_base
    return StatusResult(status)


@_ignore_float_errors
def evaluate_probability_loss(
    context: ThreadContext, y: np.ndarray, proba: np.ndarray, weight: np.ndarray, loss: np.ndarray
) -> LossResult:
    weight_sum, status = _sum_weights(weight)
    status |= _get_label_status(y)
    if ((proba < 0) | (proba > 1)).any():
        status |= contract.INVALID_PROBABILITY
    t = np.maximum(y, 0).astype(np.float64)
    p = proba.astype(np.float64)
    losses = 0 - _multiply_or_zero(t, np.log(p)) - _multiply_or_zero(1 - t, np.log1p(-p))
    losses = _multiply_or_zero(weight if weight.size else 1.0, losses)
    if loss.size:
        loss[...] = losses
    return LossResult(float(losses.sum()), weight_sum, status)
