"""A sparse matrix split by column frequency, so that random accesses hit the L1 or L2 cache."""

import math

import numpy as np

from fastlogit import _threads
from fastlogit._backends.contract import ABSENT, LinearPass, SlicedStorage, TiledStorage
from fastlogit._config import RuntimeConfig
from fastlogit._matrices.base import (
    GradientRequest,
    Matrix,
    PassResult,
    choose_reproducible_partition_count,
    finish_pass,
)
from fastlogit._validation.checks import FLOAT32, FLOAT64, is_error_status

MIN_WORK_PER_GRADIENT_ELEMENT = 16  # a partition must zero and reduce its private gradient


def choose_partition_count(config: RuntimeConfig, work: int, frequent_count: int) -> int:
    """Return the number of row partitions in a pass over `frequent_count` columns."""
    max_count = max(4, work // (MIN_WORK_PER_GRADIENT_ELEMENT * frequent_count + 1) & ~1)
    return choose_reproducible_partition_count(
        config, min(max_count, work // _threads.WORK_PER_THREAD)
    )


def _partition_blocks(cumulative_work: np.ndarray, count: int) -> np.ndarray:
    """Return the block boundaries nearest to an even division of the work."""
    targets = _threads.partition_evenly(cumulative_work[-1], count)
    return np.interp(targets, cumulative_work, np.arange(cumulative_work.size)).round().astype(int)


class HybridSparseMatrix(Matrix):
    """`frequent` holds the entries of `columns`, renumbered from 0; `rare` holds all others.

    `dtype` is that of the caller's matrix: if it and the coefficients are
    float32, so are the products.
    """

    def __init__(
        self, columns: np.ndarray, frequent: SlicedStorage, rare: TiledStorage, dtype: np.dtype
    ) -> None:
        self.columns = columns
        self.frequent = frequent
        self.rare = rare
        self.dtype = dtype
        self.shape = (int(rare.block_starts[-1]), rare.n_columns)
        self._has_tiles = columns.size < rare.n_columns
        cell_sizes = np.diff(rare.cell_starts).reshape(-1, rare.n_blocks)
        self._n_tiles = len(cell_sizes)
        # Cumulative over the blocks.
        self._rare_work = np.r_[0, cell_sizes.sum(axis=0).cumsum()] + rare.block_starts
        self._frequent_work = frequent.entry_starts[::2] + _threads.ROW_WORK * rare.block_starts
        self._buffer_pool: list[np.ndarray] = []  # a new buffer's page faults cost 10% of a pass

    @property
    def nbytes(self) -> int:
        fields = self.columns, *self.frequent, *self.rare
        total = sum(field.nbytes for field in fields if isinstance(field, np.ndarray))
        return total - self.rare.block_starts.nbytes  # which both parts share

    @property
    def is_binary(self) -> bool:
        return not self.frequent.values.size and not self.rare.values.size

    def run_fused_pass(
        self,
        config: RuntimeConfig,
        linear_pass: LinearPass,
        gradient: GradientRequest | None = None,
    ) -> PassResult:
        is_float32 = self.dtype == FLOAT32 and linear_pass.coef.dtype == FLOAT32
        dtype = FLOAT32 if is_float32 else FLOAT64
        n_rows = self.shape[0]
        try:
            buffer = self._buffer_pool.pop()
        except IndexError:
            buffer = np.empty(n_rows if self._has_tiles else 0)
        result = self._run_with_buffer(config, linear_pass, gradient, buffer.view(dtype)[:n_rows])
        self._buffer_pool.append(buffer)
        return result

    def _run_with_buffer(
        self,
        config: RuntimeConfig,
        linear_pass: LinearPass,
        gradient: GradientRequest | None,
        row_buffer: np.ndarray,
    ) -> PassResult:
        """The dtype of `row_buffer` is the precision of the products."""
        coef = linear_pass.coef
        if coef.size:
            if self._has_tiles:
                self._multiply_rare(config, coef, row_buffer)
            # A kernel would read an empty array as absent.
            coef = coef.take(self.columns) if self.columns.size else coef[:1]
        linear_pass = linear_pass._replace(coef=coef.astype(row_buffer.dtype, copy=False))

        # A power of two near the gradient's scale keeps the residuals in the range of float32
        # for sample weights of any magnitude, and changes no rounding.
        residual_scale = 1.0
        if gradient and row_buffer.dtype == FLOAT32:
            residual_scale = math.ldexp(0.5, math.frexp(gradient.scale)[1])
            gradient = gradient._replace(scale=gradient.scale / residual_scale)

        work = int(self._frequent_work[-1])
        partition_count = choose_partition_count(config, work, self.columns.size)
        partials = np.empty(partition_count * self.columns.size) if gradient else ABSENT
        sums = config.run_kernel(
            work,
            config.kernels.evaluate_sliced_loss,
            self.frequent,
            _partition_blocks(self._frequent_work, partition_count),
            linear_pass,
            residual_scale,
            row_buffer,
            partials,
        )
        totals = sums.loss, sums.residual_sum, sums.status
        if gradient is None or is_error_status(sums.status):
            return PassResult(*totals)
        frequent_sums = np.empty(self.columns.size)
        if not self._has_tiles:
            finish_pass(config, *totals, partials, GradientRequest(frequent_sums, frequent_sums))
            column_sums = np.empty(self.columns.size)
            column_sums[self.columns] = frequent_sums
            return finish_pass(config, *totals, column_sums, gradient)
        request = GradientRequest(frequent_sums, frequent_sums, gradient.scale)
        finish_pass(config, *totals, partials, request)
        squared_norm = self._multiply_rare_transposed(
            config, row_buffer, linear_pass.squared, gradient
        )
        gradient.out[self.columns] += frequent_sums
        return PassResult(*totals, squared_norm)

    def _multiply_rare(self, config: RuntimeConfig, coef: np.ndarray, out: np.ndarray) -> None:
        work = int(self._rare_work[-1])
        # Each partition reads all coefficients, so there is one a thread. Results do not change.
        partition_count = min(config.choose_partition_count(work), self.rare.n_blocks)
        bounds = _partition_blocks(self._rare_work, partition_count)
        config.run_kernel(work, config.kernels.tiled_matvec, self.rare, bounds, coef, out)

    def _multiply_rare_transposed(
        self, config: RuntimeConfig, residuals: np.ndarray, squared: bool, gradient: GradientRequest
    ) -> float:
        out, coef, scale, l2 = gradient
        # The partitions affect only the rounding of ‖coef‖². One thread is faster with one buffer.
        partition_count = 1
        if l2 or config.thread_count > 1:
            partition_count = choose_reproducible_partition_count(config, self._n_tiles)
        scratch = np.empty((partition_count, 1 << self.rare.width_bits))
        product = self.rare, residuals, squared, scratch
        work = self.rare.packed_indices.size + out.size
        return config.run_kernel(work, config.kernels.tiled_rmatvec, *product, scale, l2, coef, out)
