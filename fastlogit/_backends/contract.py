"""The interface that each backend implements. csrc/fastlogit.h declares it in C.

Arrays are contiguous, aligned and in native byte order, with sizes that the caller has checked.
Kernels validate labels, weights and indices as they read them, and return status flags.
An omitted optional array is empty (`ABSENT`), so it needs no specialization of its own.
"""

from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

import numpy as np

from fastlogit._threads import ResultT, ThreadContext

ABSENT = np.empty(0)

# The functions of `apply_elementwise`.
SOFTPLUS, SIGMOID, LOG_SIGMOID, LOGIT = range(4)

# Status flags.
LABEL_MINUS_ONE = 1
LABEL_BELOW_ONE = 2  # in [0, 1)
INVALID_LABEL = 4
INVALID_WEIGHT = 8
INVALID_STRUCTURE = 16
INVALID_PROBABILITY = 32
MIXED_LABELS = LABEL_MINUS_ONE | LABEL_BELOW_ONE

ROW_SUM_TOLERANCE = 1e-3  # the maximum of |sum - 1| for a row of probabilities

BLOCK_BITS = 12
BLOCK_ROWS = 1 << BLOCK_BITS  # the maximum row count of a block of a packed format
SLICE_WIDTH = 8
MAX_RUN_LENGTH = 64


class LossResult(NamedTuple):
    loss: float  # Σ weight · loss, not scaled
    weight_sum: float
    status: int


class LineSearchResult(NamedTuple):
    """The weighted loss, and its first two derivatives with respect to the step."""

    loss: float
    derivative: float
    curvature: float
    status: int


class LinearResult(NamedTuple):
    loss: float  # Σ weight · loss
    residual_sum: float
    status: int


class StatusResult(NamedTuple):
    status: int


class DenseStorage(NamedTuple):
    """A float32 or float64 matrix, flattened in C or Fortran order."""

    n_rows: int
    n_columns: int
    values: np.ndarray
    column_major: bool
    padding: int = 0  # elements after each row, or column, that belong to a larger array

    def as_array(self) -> np.ndarray:
        shape = self.n_rows, self.n_columns
        if not self.padding:
            return self.values.reshape(shape, order="F" if self.column_major else "C")
        itemsize = self.values.itemsize
        if self.column_major:
            strides = itemsize, (self.n_rows + self.padding) * itemsize
        else:
            strides = (self.n_columns + self.padding) * itemsize, itemsize
        return np.lib.stride_tricks.as_strided(self.values, shape, strides, writeable=False)


class CsrStorage(NamedTuple):
    """A CSR matrix, whose rows may be unsorted and contain duplicates.

    Values are float32, float64, or ABSENT if all are 1. Indices are int32 or int64, and kernels
    validate them.
    """

    n_rows: int
    n_columns: int
    values: np.ndarray
    indices: np.ndarray
    indptr: np.ndarray


class TiledStorage(NamedTuple):
    """A sparse matrix in cells of one block of rows by 2**width_bits columns.

    A tile is all the cells of one range of columns, so its slice of w or of the gradient stays in
    cache while its entries are read. Cells are stored tile by tile, and start at `cell_starts`.
    `block_starts` bounds the blocks, of at most BLOCK_ROWS rows. An entry's uint32 packed index is
    its column in the tile << BLOCK_BITS | its row in the block.

    A cell's entries of value 1 come first, and have no stored value. The values of its other
    entries, float32 or float64, start at `value_starts`.
    """

    n_blocks: int
    n_columns: int
    width_bits: int
    values: np.ndarray
    packed_indices: np.ndarray
    cell_starts: np.ndarray
    value_starts: np.ndarray
    block_starts: np.ndarray


class SlicedStorage(NamedTuple):
    """A sparse matrix of at most 2**16 columns, as column runs in sliced ELLPACK format.

    `block_starts` bounds blocks of at most BLOCK_ROWS rows. Block b has two segments: 2b holds its
    entries of value 1, and 2b + 1 its other entries. A run is up to MAX_RUN_LENGTH entries of one
    column in one segment. Runs are sorted by decreasing length and grouped into slices of
    SLICE_WIDTH, whose entries are interleaved: the first of each run, then the second, and so on.
    A run shorter than its slice is padded with zeros in rows from BLOCK_ROWS on.
    """

    n_columns: int
    block_starts: np.ndarray
    slice_starts: np.ndarray  # of each segment
    entry_starts: np.ndarray  # of each segment
    value_starts: np.ndarray  # of each block
    slice_lengths: np.ndarray  # uint8
    slice_columns: np.ndarray  # uint16, the column of each run
    row_indices: np.ndarray  # int64, each with four 16-bit rows in the block, from the low bits
    values: np.ndarray  # float32 or float64, for the odd segments


class LinearPass(NamedTuple):
    """The float64 inputs and outputs of one fused pass over a matrix X.

    With `coef`, the pass computes z = X·coef + intercept + offset, and stores it in `logits`. It
    then computes the residuals r, and stores them in `residuals`. If the caller requests a
    gradient, it computes Xᵀ·r, with X's entries squared if `squared`. The arrays that are present
    select the definition of r; each constructor below names one mode.
    """

    coef: np.ndarray = ABSENT
    intercept: float = 0.0
    offset: np.ndarray = ABSENT
    y: np.ndarray = ABSENT
    row_weight: np.ndarray = ABSENT
    logits: np.ndarray = ABSENT
    residuals: np.ndarray = ABSENT
    squared: bool = False

    @classmethod
    def for_loss(
        cls,
        coef: np.ndarray,
        intercept: float,
        offset: np.ndarray,
        y: np.ndarray,
        row_weight: np.ndarray,
    ) -> "LinearPass":
        """The weighted logistic loss, with r = row_weight · dloss/dz."""
        return cls(coef, intercept, offset, y, row_weight)

    @classmethod
    def for_matvec(
        cls, coef: np.ndarray, intercept: float, offset: np.ndarray, out: np.ndarray
    ) -> "LinearPass":
        """out = z."""
        return cls(coef, intercept, offset, logits=out)

    @classmethod
    def for_rmatvec(cls, vector: np.ndarray, squared: bool = False) -> "LinearPass":
        """r = vector."""
        return cls(row_weight=vector, squared=squared)

    @classmethod
    def for_hessian_product(
        cls, vector: np.ndarray, intercept: float, curvature: np.ndarray
    ) -> "LinearPass":
        """r = curvature · (X·vector + intercept)."""
        return cls(vector, intercept, row_weight=curvature)


class Distributions(NamedTuple):
    """Counts: class c of distribution i is values[starts[i] + c · stride]. Starts are int64."""

    values: np.ndarray
    starts: np.ndarray
    stride: int


class Kernels(Protocol):
    NAME: str
    USES_PACKED_LAYOUT: bool  # False for the reference, which prefers plain CSR

    def get_instruction_set(self) -> str: ...

    def run_on_pool(
        self, thread_count: int, kernel: Callable[..., ResultT], args: tuple[Any, ...]
    ) -> ResultT:
        """Return `kernel(context, *args)` for a context of at most `thread_count` threads."""

    def apply_elementwise(
        self, context: ThreadContext, function: int, x: np.ndarray, out: np.ndarray
    ) -> None:
        """out = function(x), in x's float dtype."""

    def evaluate_logistic_loss(
        self,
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
        """Fill the outputs with scale · weight · the loss and its derivatives.

        They have the dtype of `logits`, and may alias an input. The result has the loss only if
        `compute_sum`. Without y, this only validates and sums the weights. y is float32, float64,
        int8, int32 or int64.
        """

    def evaluate_line_search(
        self,
        context: ThreadContext,
        y: np.ndarray,
        logits: np.ndarray,
        direction: np.ndarray,
        step: float,
        weight: np.ndarray,
    ) -> LineSearchResult:
        """Evaluate the loss at logits + step · direction. All arrays are float64."""

    def evaluate_linear_loss(
        self,
        context: ThreadContext,
        X: DenseStorage | CsrStorage,
        partition_bounds: np.ndarray,
        linear_pass: LinearPass,
        partial_gradients: np.ndarray,
    ) -> LinearResult:
        """Run `linear_pass` on each partition of the rows.

        `partial_gradients`, unless ABSENT, receives n_columns values of Xᵀ·r for each partition.
        For a CSR matrix and a pass with coefficients, it may be interleaved: of shape
        (n_partitions, n_columns, 2), where each gradient element is followed by scratch for a copy
        of its coefficient, so that one cache miss serves both products. The coefficients may then
        be float32.
        """

    def evaluate_sliced_loss(
        self,
        context: ThreadContext,
        X: SlicedStorage,
        partition_bounds: np.ndarray,
        linear_pass: LinearPass,
        residual_scale: float,
        row_buffer: np.ndarray,
        partial_gradients: np.ndarray,
    ) -> LinearResult:
        """As `evaluate_linear_loss`, with bounds that are block indices.

        The coefficients may be float32 if X's values are. The products, and the sum of each run,
        are then float32. Xᵀ·r uses r · `residual_scale`. `row_buffer` is empty, or has the dtype of
        the coefficients and holds a term to add to X·coef; it receives the scaled residuals.
        """

    def tiled_matvec(
        self,
        context: ThreadContext,
        X: TiledStorage,
        partition_bounds: np.ndarray,
        coef: np.ndarray,
        out: np.ndarray,
    ) -> None:
        """out = X·coef, in the dtype of `out`. The bounds are block indices.

        `out` is float64, or float32 if `coef` and X's values are.
        """

    def tiled_rmatvec(
        self,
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
        """`reduce_gradients` of Xᵀ·residuals. `scratch` has one tile-wide row for each task.

        The residuals are float64, or float32 if X's values are and `squared` is false.
        """

    def reduce_gradients(
        self,
        context: ThreadContext,
        partial_gradients: np.ndarray,
        scale: float,
        l2: float,
        coef: np.ndarray,
        out: np.ndarray,
    ) -> float:
        """out = scale · Σ partial_gradients + l2 · coef, in the dtype of `coef`.

        `partial_gradients` may be interleaved. Returns ‖coef‖², or 0 if l2 is 0.
        """

    def evaluate_softmax_loss(
        self,
        context: ThreadContext,
        y: np.ndarray,
        logits: np.ndarray,
        weight: np.ndarray,
        scale: float,
        loss: np.ndarray,
        grad: np.ndarray,
        proba: np.ndarray,
    ) -> LossResult:
        """The cross entropy of the softmax of each row of `logits`, of shape (n_rows, n_classes).

        y is int64 class indices, or soft labels with the shape and dtype of `logits`. The weights
        are float64. `loss` and `grad` receive scale · weight · each row's loss and its gradient,
        and `proba` the softmax, all in the dtype of `logits`. At least one of `grad` and `proba` is
        present, and either may alias `logits`. Without y, `proba` is the only output.
        """

    def csr_matmul(
        self,
        context: ThreadContext,
        X: CsrStorage,
        partition_bounds: np.ndarray,
        W: np.ndarray,
        width: int,
        out: np.ndarray,
    ) -> StatusResult:
        """out = X·W, for float64 W and out in C order, with `width` columns."""

    def csr_rmatmul(
        self,
        context: ThreadContext,
        X: CsrStorage,
        partition_bounds: np.ndarray,
        R: np.ndarray,
        width: int,
        squared: bool,
        partial_gradients: np.ndarray,
    ) -> StatusResult:
        """Each partition's Xᵀ·R, as in `csr_matmul`, with X's entries squared if `squared`.

        `partial_gradients` receives n_columns · width values for each partition.
        """

    def compute_entropy(
        self,
        context: ThreadContext,
        p: Distributions,
        q: Distributions,
        n_classes: int,
        across_distributions: bool,
        is_divergence: bool,
        log_base: float,
        out: np.ndarray,
    ) -> StatusResult:
        """out = the cross entropy or KL divergence of each pair, divided by `log_base`.

        p and q have the same float dtype, and `out` is float64. If q's values are ABSENT, q is p.
        With `across_distributions`, SIMD lanes span distributions instead of classes. The status
        reports a negative or infinite count, or a sum of 0.
        """

    def evaluate_probability_loss(
        self,
        context: ThreadContext,
        y: np.ndarray,
        proba: np.ndarray,
        weight: np.ndarray,
        loss: np.ndarray,
    ) -> LossResult:
        """As `evaluate_logistic_loss` with `compute_sum`, for probabilities, which it validates."""
