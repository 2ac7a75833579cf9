"""The C backend: passes arrays to the kernels in csrc/, and has no logic of its own."""

from collections.abc import Callable
from typing import Any

import numpy as np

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
from fastlogit._threads import ResultT, ThreadContext

try:
    from fastlogit._fastlogit_c import ffi, lib
except ImportError as error:
    raise ImportError(
        f"the C backend is not available ({error}). Either no C compiler was found or compilation "
        "failed when fastlogit was installed, or a source directory shadows the installed package. "
        "Install it again with FASTLOGIT_REQUIRE_C=1 to see the compiler's messages."
    ) from error

NAME = "c"
USES_PACKED_LAYOUT = True
INSTRUCTION_SETS = {
    name: isa
    for name, isa in [
        ("portable", lib.FL_PORTABLE),
        ("avx2", lib.FL_AVX2),
        ("avx512", lib.FL_AVX512),
    ]
    if lib.fl_is_isa_supported(isa)
}
"""The instruction sets that this CPU supports, slowest first."""

_DTYPE_CODES = {
    np.dtype(np.float32): lib.FL_F32,
    np.dtype(np.float64): lib.FL_F64,
    np.dtype(np.int8): lib.FL_I8,
    np.dtype(np.int32): lib.FL_I32,
    np.dtype(np.int64): lib.FL_I64,
}
_PARALLEL_FOR_ADDRESS = int(ffi.cast("uintptr_t", ffi.addressof(lib, "fl_parallel_for")))
_BYTES = ffi.typeof("char[]")
_FLOAT64S = ffi.typeof("double[]")
_INT64S = ffi.typeof("int64_t[]")
_NULL = ffi.NULL
_ABSENT_ARRAY = (lib.FL_ONES, _NULL)
_ABSENT_STRUCTURE = (*_ABSENT_ARRAY, *_ABSENT_ARRAY)
_from_buffer = ffi.from_buffer
_new_tuple = tuple.__new__  # faster than a NamedTuple's constructor, which is Python code
_instruction_set = ""


def select_instruction_set(name: str) -> None:
    global _instruction_set
    lib.fl_select_isa(INSTRUCTION_SETS[name])
    _instruction_set = name


select_instruction_set(list(INSTRUCTION_SETS)[-1])


def get_instruction_set() -> str:
    return _instruction_set


def run_on_pool(
    thread_count: int, kernel: Callable[..., ResultT], args: tuple[Any, ...]
) -> ResultT:
    return kernel((_PARALLEL_FOR_ADDRESS, thread_count), *args)


def _get_pointer(array: np.ndarray, pointer_type: Any = _BYTES) -> Any:
    return _from_buffer(pointer_type, array) if array.size else _NULL


def _get_typed_pointer(array: np.ndarray) -> tuple[int, Any]:
    """The dtype code and the pointer."""
    return (_DTYPE_CODES[array.dtype], _from_buffer(_BYTES, array)) if array.size else _ABSENT_ARRAY


def apply_elementwise(
    context: ThreadContext, function: int, x: np.ndarray, out: np.ndarray
) -> None:
    _, thread_count = context
    lib.fl_apply_elementwise(
        thread_count,
        function,
        x.size,
        _DTYPE_CODES[x.dtype],
        _from_buffer(_BYTES, x),
        _from_buffer(_BYTES, out),
    )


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
    # `_get_pointer` is inlined here and in `evaluate_linear_loss`, because a call for each array
    # would double the time on small inputs.
    _, thread_count = context
    n_labels = y.size
    n_weights = weight.size
    result = lib.fl_evaluate_logistic_loss(
        thread_count,
        n_labels or n_weights,
        _DTYPE_CODES[y.dtype],
        _from_buffer(_BYTES, y) if n_labels else _NULL,
        _DTYPE_CODES[logits.dtype],
        _from_buffer(_BYTES, logits) if n_labels else _NULL,
        _DTYPE_CODES[weight.dtype],
        _from_buffer(_BYTES, weight) if n_weights else _NULL,
        scale,
        compute_sum,
        _from_buffer(_BYTES, loss) if loss.size else _NULL,
        _from_buffer(_BYTES, grad) if grad.size else _NULL,
        _from_buffer(_BYTES, hess) if hess.size else _NULL,
    )
    return _new_tuple(LossResult, (result.loss, result.weight_sum, result.status))


def evaluate_line_search(
    context: ThreadContext,
    y: np.ndarray,
    logits: np.ndarray,
    direction: np.ndarray,
    step: float,
    weight: np.ndarray,
) -> LineSearchResult:
    _, thread_count = context
    result = lib.fl_evaluate_line_search(
        thread_count,
        y.size,
        _get_pointer(y, _FLOAT64S),
        _get_pointer(logits, _FLOAT64S),
        _get_pointer(direction, _FLOAT64S),
        step,
        _get_pointer(weight, _FLOAT64S),
    )
    return LineSearchResult(result.loss, result.derivative, result.curvature, result.status)


def evaluate_linear_loss(
    context: ThreadContext,
    X: DenseStorage | CsrStorage,
    partition_bounds: np.ndarray,
    linear_pass: LinearPass,
    partial_gradients: np.ndarray,
) -> LinearResult:
    _, thread_count = context
    if isinstance(X, CsrStorage):
        layout = lib.FL_CSR
        nnz = X.indices.size
        padding = 0
        structure = (*_get_typed_pointer(X.indices), *_get_typed_pointer(X.indptr))
    else:
        layout = lib.FL_COLUMN_MAJOR if X.column_major else lib.FL_ROW_MAJOR
        nnz = X.values.size
        padding = X.padding
        structure = _ABSENT_STRUCTURE
    coef, intercept, offset, y, row_weight, logits, residuals, squared = linear_pass
    result = lib.fl_evaluate_linear_loss(
        thread_count,
        layout,
        X.n_rows,
        X.n_columns,
        nnz,
        padding,
        *_get_typed_pointer(X.values),
        *structure,
        partition_bounds.size - 1,
        _from_buffer(_INT64S, partition_bounds),
        _DTYPE_CODES[coef.dtype],
        _from_buffer(_BYTES, coef) if coef.size else _NULL,
        intercept,
        _from_buffer(_FLOAT64S, offset) if offset.size else _NULL,
        _from_buffer(_FLOAT64S, y) if y.size else _NULL,
        _from_buffer(_FLOAT64S, row_weight) if row_weight.size else _NULL,
        _from_buffer(_FLOAT64S, logits) if logits.size else _NULL,
        _from_buffer(_FLOAT64S, residuals) if residuals.size else _NULL,
        _from_buffer(_FLOAT64S, partial_gradients) if partial_gradients.size else _NULL,
        partial_gradients.ndim == 3,
        squared,
    )
    return _new_tuple(LinearResult, (result.loss, result.residual_sum, result.status))


def evaluate_sliced_loss(
    context: ThreadContext,
    X: SlicedStorage,
    partition_bounds: np.ndarray,
    linear_pass: LinearPass,
    residual_scale: float,
    row_buffer: np.ndarray,
    partial_gradients: np.ndarray,
) -> LinearResult:
    _, thread_count = context
    matrix_fields = (
        X.n_columns,
        _from_buffer(_INT64S, X.block_starts),
        _from_buffer(_INT64S, X.slice_starts),
        _from_buffer(_INT64S, X.entry_starts),
        _from_buffer(_INT64S, X.value_starts),
        _from_buffer("uint8_t[]", X.slice_lengths),
        _from_buffer("uint16_t[]", X.slice_columns),
        _from_buffer("uint64_t[]", X.row_indices),
        *_get_typed_pointer(X.values),
    )
    coef, intercept, *row_arrays, squared = linear_pass
    row_pointers = (_get_pointer(array, _FLOAT64S) for array in row_arrays)
    result = lib.fl_evaluate_sliced_loss(
        thread_count,
        ffi.new("fl_sliced_matrix *", matrix_fields),
        partition_bounds.size - 1,
        _from_buffer(_INT64S, partition_bounds),
        ffi.new("fl_linear_pass *", (_get_pointer(coef), intercept, *row_pointers, squared)),
        _DTYPE_CODES[coef.dtype],
        residual_scale,
        _get_pointer(row_buffer),
        _get_pointer(partial_gradients, _FLOAT64S),
    )
    return LinearResult(result.loss, result.residual_sum, result.status)


def _make_tiled_struct(X: TiledStorage) -> Any:
    fields = (
        X.n_blocks,
        X.n_columns,
        X.width_bits,
        *_get_typed_pointer(X.values),
        _from_buffer("uint32_t[]", X.packed_indices),
        _from_buffer(_INT64S, X.cell_starts),
        _from_buffer(_INT64S, X.value_starts),
        _from_buffer(_INT64S, X.block_starts),
    )
    return ffi.new("fl_tiled_matrix *", fields)


def tiled_matvec(
    context: ThreadContext,
    X: TiledStorage,
    partition_bounds: np.ndarray,
    coef: np.ndarray,
    out: np.ndarray,
) -> None:
    _, thread_count = context
    lib.fl_tiled_matvec(
        thread_count,
        _make_tiled_struct(X),
        partition_bounds.size - 1,
        _from_buffer(_INT64S, partition_bounds),
        *_get_typed_pointer(coef),
        *_get_typed_pointer(out),
    )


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
    _, thread_count = context
    return lib.fl_tiled_rmatvec(
        thread_count,
        _make_tiled_struct(X),
        *_get_typed_pointer(residuals),
        squared,
        len(scratch),
        _get_pointer(scratch, _FLOAT64S),
        scale,
        l2,
        *_get_typed_pointer(coef),
        _get_pointer(out),
    )


def reduce_gradients(
    context: ThreadContext,
    partial_gradients: np.ndarray,
    scale: float,
    l2: float,
    coef: np.ndarray,
    out: np.ndarray,
) -> float:
    _, thread_count = context
    stride = 2 if partial_gradients.ndim == 3 else 1
    return lib.fl_reduce_gradients(
        thread_count,
        partial_gradients.size // (stride * out.size),
        out.size,
        stride,
        _get_pointer(partial_gradients, _FLOAT64S),
        scale,
        l2,
        *_get_typed_pointer(coef),
        _get_pointer(out),
    )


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
    _, thread_count = context
    has_soft_labels = y.ndim == 2
    result = lib.fl_evaluate_softmax_loss(
        thread_count,
        *logits.shape,
        _NULL if has_soft_labels else _get_pointer(y, _INT64S),
        _get_pointer(y) if has_soft_labels else _NULL,
        *_get_typed_pointer(logits),
        _get_pointer(weight, _FLOAT64S),
        scale,
        _get_pointer(loss),
        _get_pointer(grad),
        _get_pointer(proba),
    )
    return LossResult(result.loss, result.weight_sum, result.status)


def _multiply_csr(
    context: ThreadContext,
    X: CsrStorage,
    partition_bounds: np.ndarray,
    operand: np.ndarray,
    width: int,
    out: np.ndarray,
    *,
    transposed: bool,
    squared: bool,
) -> StatusResult:
    _, thread_count = context
    result = lib.fl_csr_matmul(
        thread_count,
        X.n_rows,
        X.n_columns,
        X.indices.size,
        *_get_typed_pointer(X.values),
        *_get_typed_pointer(X.indices),
        *_get_typed_pointer(X.indptr),
        partition_bounds.size - 1,
        _from_buffer(_INT64S, partition_bounds),
        width,
        transposed,
        squared,
        _get_pointer(operand, _FLOAT64S),
        _get_pointer(out, _FLOAT64S),
    )
    return StatusResult(result.status)


def csr_matmul(
    context: ThreadContext,
    X: CsrStorage,
    partition_bounds: np.ndarray,
    W: np.ndarray,
    width: int,
    out: np.ndarray,
) -> StatusResult:
    return _multiply_csr(
        context, X, partition_bounds, W, width, out, transposed=False, squared=False
    )


def csr_rmatmul(
    context: ThreadContext,
    X: CsrStorage,
    partition_bounds: np.ndarray,
    R: np.ndarray,
    width: int,
    squared: bool,
    partial_gradients: np.ndarray,
) -> StatusResult:
    return _multiply_csr(
        context, X, partition_bounds, R, width, partial_gradients, transposed=True, squared=squared
    )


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
    _, thread_count = context
    result = lib.fl_compute_entropy(
        thread_count,
        is_divergence,
        across_distributions,
        out.size,
        n_classes,
        *_get_typed_pointer(p.values),
        _from_buffer(_INT64S, p.starts),
        p.stride,
        _get_pointer(q.values),
        _from_buffer(_INT64S, q.starts),
        q.stride,
        log_base,
        _get_pointer(out, _FLOAT64S),
    )
    return StatusResult(result.status)


def evaluate_probability_loss(
    context: ThreadContext, y: np.ndarray, proba: np.ndarray, weight: np.ndarray, loss: np.ndarray
) -> LossResult:
    _, thread_count = context
    result = lib.fl_evaluate_probability_loss(
        thread_count,
        y.size,
        *_get_typed_pointer(y),
        *_get_typed_pointer(proba),
        *_get_typed_pointer(weight),
        _get_pointer(loss),
    )
    return LossResult(result.loss, result.weight_sum, result.status)
