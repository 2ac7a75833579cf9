"""The interface of every matrix layout: named operations over one fused pass."""

import abc
from typing import NamedTuple

import numpy as np

from fastlogit._backends.contract import ABSENT, LinearPass
from fastlogit._config import RuntimeConfig, get_active_config
from fastlogit._validation.checks import is_error_status

MAX_REPRODUCIBLE_THREADS = 16
EMPTY_COEF = np.zeros(1)  # for a matrix with no columns: a kernel reads an empty array as absent


class GradientRequest(NamedTuple):
    """Requests out = scale · Xᵀ·r + l2 · coef. `coef` has out's dtype and may be `out`."""

    out: np.ndarray
    coef: np.ndarray
    scale: float = 1.0
    l2: float = 0.0


class PassResult(NamedTuple):
    """The sums of a pass. After an error status, the gradient has not been written."""

    loss: float
    residual_sum: float
    status: int
    squared_norm: float = 0.0  # of `GradientRequest.coef`, or 0 if l2 is 0


class Matrix(abc.ABC):
    """A feature matrix X. Coefficients are float32 or float64, and per-row arrays are float64."""

    shape: tuple[int, int]

    @abc.abstractmethod
    def run_fused_pass(
        self,
        config: RuntimeConfig,
        linear_pass: LinearPass,
        gradient: GradientRequest | None = None,
    ) -> PassResult:
        """Compute the logits, the residuals r and, if `gradient` is given, Xᵀ·r."""

    def matvec(
        self, coef: np.ndarray, out: np.ndarray, intercept: float = 0.0, offset: np.ndarray = ABSENT
    ) -> PassResult:
        """out = X·coef + intercept + offset. The result's `residual_sum` is the sum of `out`."""
        linear_pass = LinearPass.for_matvec(coef, intercept, offset, out)
        return self.run_fused_pass(get_active_config(), linear_pass)

    def rmatvec(
        self, vector: np.ndarray, out: np.ndarray, scale: float = 1.0, squared: bool = False
    ) -> PassResult:
        """out = scale · Xᵀ·vector, with X's entries squared if `squared`. X must have rows."""
        linear_pass = LinearPass.for_rmatvec(vector, squared)
        return self.run_fused_pass(
            get_active_config(), linear_pass, GradientRequest(out, out, scale)
        )

    def compute_loss(
        self,
        coef: np.ndarray,
        intercept: float,
        offset: np.ndarray,
        y: np.ndarray,
        row_weight: np.ndarray,
        gradient: GradientRequest | None = None,
    ) -> PassResult:
        """Sum the weighted logistic loss, and write its gradient if requested."""
        linear_pass = LinearPass.for_loss(coef, intercept, offset, y, row_weight)
        return self.run_fused_pass(get_active_config(), linear_pass, gradient)

    def multiply_gram(
        self, vector: np.ndarray, intercept: float, row_weight: np.ndarray, product: GradientRequest
    ) -> PassResult:
        """Write Xᵀ·r to `product`, for r = row_weight · (X·vector + intercept)."""
        linear_pass = LinearPass.for_hessian_product(vector, intercept, row_weight)
        return self.run_fused_pass(get_active_config(), linear_pass, product)


def choose_reproducible_partition_count(config: RuntimeConfig, max_count: int) -> int:
    """The count is constant up to MAX_REPRODUCIBLE_THREADS, so sums are bitwise identical."""
    multiple = -(-config.thread_count // MAX_REPRODUCIBLE_THREADS)
    return max(1, min(max_count, MAX_REPRODUCIBLE_THREADS * multiple))


def finish_pass(
    config: RuntimeConfig,
    loss: float,
    residual_sum: float,
    status: int,
    partials: np.ndarray,
    gradient: GradientRequest | None,
) -> PassResult:
    """Reduce `partials`, the float64 Xᵀ·r of each partition, into the requested gradient."""
    squared_norm = 0.0
    if gradient is not None and partials.size and not is_error_status(status):
        out, coef, scale, l2 = gradient
        squared_norm = config.run_kernel(
            partials.size, config.kernels.reduce_gradients, partials, scale, l2, coef, out
        )
    return PassResult(loss, residual_sum, status, squared_norm)
