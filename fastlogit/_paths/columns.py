"""The columns of X that coordinate descent reads, each one contiguous."""

import copy
from typing import Any, NamedTuple, Self

import numpy as np

from fastlogit._config import get_active_config
from fastlogit._jit.decorators import parallel_kernel, serial_kernel, subroutine
from fastlogit._jit.intrinsics import (
    LANE_COUNT,
    Pointer,
    add_reassociable,
    broadcast_scalar,
    load_vector,
    muladd,
    offset_pointer,
    prefetch,
    store_vector,
)
from fastlogit._matrices import inputs, matrix_products
from fastlogit._matrices.native import NativeMatrix, make_dense_view

COLUMN_GRAIN_SIZE = 16
COLUMNS_PER_TASK = 2048
TILE_ROWS = 6
TILE_COLUMNS = 128
ROW_GRAIN_SIZE = 8  # one cache line of a float64 column


class CscArrays(NamedTuple):
    """Compressed columns. A column with `n_rows` entries is dense, and its indices are not read."""

    n_rows: int
    starts: np.ndarray
    lengths: np.ndarray
    indices: np.ndarray
    values: np.ndarray


@subroutine
def add_column(columns: CscArrays, column: int, factor: float, out: Pointer) -> None:
    """Add `factor` times a column to `out`."""
    start = columns.starts[column]
    length = columns.lengths[column]
    values = offset_pointer(columns.values, start)
    if length == columns.n_rows:
        for row in range(length):
            out[row] = muladd(factor, values[row], out[row])
    else:
        rows = offset_pointer(columns.indices, start)
        for entry in range(length):
            out[rows[entry]] = muladd(factor, values[entry], out[rows[entry]])


@serial_kernel
def _add_columns(
    columns: CscArrays, n_logits: int, count: int, coordinates: Pointer, coef: Pointer, out: Pointer
) -> None:
    for index in range(count):
        logits = offset_pointer(out, coordinates[index] % n_logits * columns.n_rows)
        add_column(columns, coordinates[index] // n_logits, coef[index], logits)


@parallel_kernel
def _multiply_transposed(
    first: int,
    stop: int,
    columns: CscArrays,
    bounds: Pointer,
    min_bound: float,
    n_logits: int,
    residuals: Pointer,
    out: Pointer,
) -> None:
    for column in range(first, stop):
        if bounds[column] < min_bound:
            continue
        start = columns.starts[column]
        length = columns.lengths[column]
        values = offset_pointer(columns.values, start)
        rows = offset_pointer(columns.indices, start)
        for logit in range(n_logits):
            vector = offset_pointer(residuals, logit * columns.n_rows)
            total = 0.0
            if length == columns.n_rows:
                for row in range(length):
                    total = add_reassociable(total, values[row] * vector[row])
            else:
                odd_total = 0.0  # a second chain hides the latency of the first
                for entry in range(0, length - 1, 2):
                    total += vector[rows[entry]] * values[entry]
                    odd_total += vector[rows[entry + 1]] * values[entry + 1]
                if length % 2:
                    total += vector[rows[length - 1]] * values[length - 1]
                total += odd_total
            out[column * n_logits + logit] = total


class _WideShape(NamedTuple):
    n_rows: int
    n_features: int
    vector_count: int
    padded_row_count: int


class ColumnMoments(NamedTuple):
    """One element for each coordinate. Means and variances are weighted by the rows' curvature."""

    gradient: np.ndarray
    means: np.ndarray
    variances: np.ndarray  # sums of squares about the means


@parallel_kernel
def _compute_moments(
    first: int,
    stop: int,
    columns: CscArrays,
    n_logits: int,
    coordinates: Pointer,
    residuals: Pointer,
    curvature: Pointer,
    curvature_sums: Pointer,
    origin_rows: Pointer,
    is_centered: bool,
    out: ColumnMoments,
) -> None:
    for index in range(first, stop):
        column = coordinates[index] // n_logits
        logit = coordinates[index] % n_logits
        start = columns.starts[column]
        length = columns.lengths[column]
        values = offset_pointer(columns.values, start)
        logit_residuals = offset_pointer(residuals, logit * columns.n_rows)
        logit_curvature = offset_pointer(curvature, logit * columns.n_rows)
        gradient = 0.0
        total = 0.0
        squares = 0.0
        origin = 0.0
        if length == columns.n_rows:
            if is_centered:
                # A large mean would otherwise cancel the digits of the variance.
                origin += values[origin_rows[logit]]
            for row in range(length):
                deviation = values[row] - origin
                weighted = deviation * logit_curvature[row]
                gradient = add_reassociable(gradient, values[row] * logit_residuals[row])
                total = add_reassociable(total, weighted)
                squares = add_reassociable(squares, weighted * deviation)
        else:
            rows = offset_pointer(columns.indices, start)
            for entry in range(length):
                weighted = values[entry] * logit_curvature[rows[entry]]
                gradient += values[entry] * logit_residuals[rows[entry]]
                total += weighted
                squares += weighted * values[entry]
        mean_deviation = total / curvature_sums[logit] if is_centered else 0.0
        out.gradient[index] = gradient
        out.means[index] = origin + mean_deviation
        out.variances[index] = max(squares - mean_deviation * total, 1e-12 * squares)


@parallel_kernel
def _copy_columns(
    first_row: int,
    stop_row: int,
    X: Pointer,
    row_stride: int,
    column_stride: int,
    n_rows: int,
    count: int,
    features: Pointer,
    out: Pointer,
) -> None:
    for index in range(count):
        column = offset_pointer(X, features[index] * column_stride)
        for row in range(first_row, stop_row):
            out[index * n_rows + row] = column[row * row_stride]


@parallel_kernel
def _multiply_wide_transposed(
    first: int, stop: int, shape: _WideShape, X: Pointer, residuals: Pointer, out: Pointer
) -> None:
    """Add residuals · X to `out`, for a range of the columns of a row-major X.

    `residuals` has its rows padded with at least TILE_ROWS zeros.
    """
    n_rows, n_features, vector_count, padded_row_count = shape
    for first_row in range(0, n_rows, TILE_ROWS):
        for start in range(first, stop, TILE_COLUMNS):
            length = min(TILE_COLUMNS, stop - start)
            tile = offset_pointer(X, first_row * n_features + start)
            last_row = min(TILE_ROWS, n_rows - first_row) - 1
            for vector in range(vector_count):
                factors = offset_pointer(residuals, vector * padded_row_count + first_row)
                sums = offset_pointer(out, vector * n_features + start)
                for row in range(vector, TILE_ROWS, vector_count):
                    for column in range(0, TILE_COLUMNS, 8):
                        prefetch(tile, row * n_features + TILE_COLUMNS + column)
                vector_length = length - length % LANE_COUNT
                for column in range(0, vector_length, LANE_COUNT):
                    total = load_vector(sums, column)
                    for row in range(TILE_ROWS):
                        values = load_vector(tile, min(row, last_row) * n_features + column)
                        total = muladd(values, broadcast_scalar(factors[row]), total)
                    store_vector(sums, column, total)
                for column in range(vector_length, length):
                    for row in range(last_row + 1):
                        sums[column] += factors[row] * tile[row * n_features + column]


def compute_dense_gradient(X: np.ndarray, residuals: np.ndarray) -> np.ndarray:
    """Xᵀ · residualsᵀ for all features of a dense X, and any number of rows of `residuals`."""
    config = get_active_config()
    n_rows, n_features = X.shape
    count = len(residuals)
    if n_rows > n_features or not X.flags.c_contiguous:
        gradient = np.empty((n_features, count))
        matrix = NativeMatrix(make_dense_view(X))
        matrix_products.rmatmul(config, matrix, residuals.T.copy(), gradient)
        return gradient
    # On wide data, BLAS spends most of such a product on copying X into its own layout.
    padded = np.zeros((count, n_rows + TILE_ROWS))
    padded[:, :n_rows] = residuals
    gradient = np.zeros((count, n_features))
    shape = _WideShape(n_rows, n_features, *padded.shape)
    arguments = (shape, X.ravel(), padded, gradient)
    config.run_kernel(X.size, _multiply_wide_transposed, n_features, COLUMNS_PER_TASK, *arguments)
    return gradient.T


class ColumnStore:
    """The columns of a sparse X, or copies of the columns added from a dense X.

    Columns are numbered in the order of `features`. A coordinate is column · n_logits + logit,
    and an array over the rows has shape (n_logits, n_rows).
    """

    def __init__(self, X: Any, required_features: np.ndarray) -> None:
        """A dense X is as `as_kernel_array` returns it. `required_features` are never left out."""
        self.X = X
        n_rows, n_features = X.shape
        if isinstance(X, np.ndarray):
            self.features = np.arange(0)
            values = np.empty(X.size, X.dtype)  # only the pages that are written take memory
            starts = np.arange(n_features) * n_rows
            lengths = np.full(n_features, n_rows)
            self.arrays = CscArrays(n_rows, starts, lengths, np.empty(0, np.int32), values)
            self._bounds = np.full(n_features, np.inf)
            self.add_features(required_features)
            return
        if X.format == "csc":
            X = inputs.as_canonical_csr(X.T)
        else:
            X = inputs.as_canonical_csr(X).tocsc()
        lengths = np.diff(X.indptr).astype(np.int64)
        non_empty = np.flatnonzero(lengths)
        self._bounds = np.zeros(
            n_features
        )  # the L1 norms, or in a view bounds on the entry thresholds
        self._bounds[non_empty] = np.add.reduceat(np.abs(X.data[: X.nnz]), X.indptr[non_empty])
        self._bounds[required_features] = np.inf
        self.features = np.arange(n_features)
        indices = X.indices.astype(np.int32 if n_rows < 2**31 else np.int64, copy=False)
        self.arrays = CscArrays(n_rows, X.indptr[:-1].astype(np.int64), lengths, indices, X.data)

    def drop_small_columns(self, scales: np.ndarray, min_l1: float) -> Self:
        """A view of a sparse store, without the columns that cannot enter at `min_l1`.

        A column's L1 norm times its scale must bound its entry threshold.
        """
        bounds = self._bounds * scales
        view = copy.copy(self)
        view.features = np.flatnonzero(~(bounds <= min_l1))  # 0 times infinity keeps a column
        view._bounds = bounds[view.features]
        view.arrays = self.arrays._replace(
            starts=self.arrays.starts[view.features], lengths=self.arrays.lengths[view.features]
        )
        return view

    @property
    def is_complete(self) -> bool:
        """Whether every feature that can have a non-zero coefficient is stored."""
        return not isinstance(self.X, np.ndarray) or self.features.size == self.X.shape[1]

    def add_features(self, features: np.ndarray) -> None:
        """Append columns of a dense X that are not stored yet."""
        X = self.X
        n_rows = len(X)
        row_stride, column_stride = (stride // X.itemsize for stride in X.strides)
        get_active_config().run_kernel(
            8 * n_rows * features.size,
            _copy_columns,
            n_rows,
            ROW_GRAIN_SIZE * (2 if X.flags.c_contiguous else 64),
            X.ravel("K"),
            row_stride,
            column_stride,
            n_rows,
            features.size,
            features,
            self.arrays.values[self.features.size * n_rows :],
        )
        self.features = np.append(self.features, features)

    def count_entries(self, columns: np.ndarray | slice) -> int:
        return int(self.arrays.lengths[columns].sum())

    def add_product(self, coordinates: np.ndarray, coef: np.ndarray, logits: np.ndarray) -> None:
        """logits += X · coef, for one element of `coef` for each of `coordinates`."""
        _add_columns(self.arrays, len(logits), coordinates.size, coordinates, coef, logits)

    def compute_gradient(self, residuals: np.ndarray, min_l1: float = 0.0) -> np.ndarray:
        """Xᵀ · residuals, of shape (stored columns, n_logits).

        It is 0 for a column that cannot enter at an L1 penalty of `min_l1`.
        """
        n_logits = len(residuals)
        count = self.features.size
        gradient = np.zeros((count, n_logits))
        get_active_config().run_kernel(
            self.count_entries(slice(count)) * n_logits // 2,
            _multiply_transposed,
            count,
            COLUMN_GRAIN_SIZE,
            self.arrays,
            self._bounds,
            min_l1,
            n_logits,
            residuals,
            gradient,
        )
        return gradient

    def compute_moments(
        self,
        coordinates: np.ndarray,
        nnz: int,
        residuals: np.ndarray,
        curvature: np.ndarray,
        curvature_sums: np.ndarray,
        is_centered: bool,
    ) -> ColumnMoments:
        """`nnz` counts the entries of the coordinates. The means are 0 unless `is_centered`."""
        moments = ColumnMoments(*np.empty((3, coordinates.size)))
        get_active_config().run_kernel(
            nnz // 2,
            _compute_moments,
            coordinates.size,
            4,
            self.arrays,
            len(residuals),
            coordinates,
            residuals,
            curvature,
            curvature_sums,
            curvature.argmax(axis=1),
            is_centered,
            moments,
        )
        return moments
