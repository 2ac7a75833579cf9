"""The validated labels and options of a binary linear model, shared by all its entry points."""

from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from fastlogit._backends.contract import INVALID_STRUCTURE
from fastlogit._functions.logistic import compute_total_weight
from fastlogit._matrices import inputs
from fastlogit._matrices.base import EMPTY_COEF, GradientRequest, Matrix
from fastlogit._validation import checks
from fastlogit._validation.scalars import check_choice, check_non_negative


def compute_reduction_scale(reduction: str, n_rows: int, total_weight: float) -> float:
    """Return the factor that converts a weighted sum over rows to `reduction`."""
    check_choice(reduction, ("mean", "sum"), "reduction")
    return checks.compute_mean_scale(n_rows, total_weight) if reduction == "mean" else 1.0


class LinearLoss:
    """The penalized binary loss for X of `shape`. The fused pass applies `scale` and `l2`."""

    def __init__(
        self,
        shape: tuple[int, int],
        y: ArrayLike,
        sample_weight: ArrayLike | None,
        offset: ArrayLike | None,
        l2: float,
        fit_intercept: bool,
        reduction: str,
    ) -> None:
        n_rows, self.n_columns = shape
        self.fit_intercept = bool(fit_intercept)
        self.n_parameters = self.n_columns + 1 if fit_intercept else self.n_columns
        self.l2 = check_non_negative(l2, "l2")
        self.y = checks.as_per_row_array(checks.as_label_array(y), "y", n_rows)
        self.weight = checks.as_per_row_array(sample_weight, "sample_weight", n_rows)
        self.offset = checks.as_per_row_array(offset, "offset", n_rows)
        self.total_weight = compute_total_weight(self.weight, n_rows)
        self.scale = compute_reduction_scale(reduction, n_rows, self.total_weight)

    def validate_parameters(self, w: ArrayLike, name: str = "w") -> np.ndarray:
        w = checks.as_float_array(w, name)
        if w.shape != (self.n_parameters,):
            intercept = " and the intercept" if self.fit_intercept else ""
            checks.check_shape(w, (self.n_parameters,), name, f"the columns of X{intercept}")
        return w

    def split_parameters(self, w: np.ndarray) -> tuple[np.ndarray, float]:
        """Return the coefficients and the intercept, as a `Matrix` takes them."""
        if not self.fit_intercept:
            return w if self.n_columns else EMPTY_COEF, 0.0
        return w[:-1] if self.n_columns else EMPTY_COEF, float(w[-1])

    def make_gradient_request(self, w: np.ndarray, out: np.ndarray) -> GradientRequest:
        """Request all elements of `out` but the intercept's."""
        if self.fit_intercept:
            return GradientRequest(out[:-1], w[:-1], self.scale, self.l2)
        return GradientRequest(out, w, self.scale, self.l2)

    def compute_objective(self, summed_loss: float, squared_norm: float) -> float:
        return self.scale * summed_loss + 0.5 * self.l2 * squared_norm

    def evaluate_with_status(
        self, matrix: Matrix, w: ArrayLike, out: np.ndarray | None = None
    ) -> tuple[float, np.ndarray, int]:
        """Return the loss, the gradient and the kernel's status. An error leaves `out` intact."""
        w = self.validate_parameters(w)
        gradient = (
            np.empty(w.size, w.dtype) if out is None else checks.get_output_buffer(out, w, "w")
        )
        coef, intercept = self.split_parameters(w)
        request = self.make_gradient_request(w, gradient)
        sums = matrix.compute_loss(coef, intercept, self.offset, self.y, self.weight, request)
        if not checks.is_error_status(sums.status):
            if self.fit_intercept:
                gradient[-1] = self.scale * sums.residual_sum
            if out is not None:
                gradient = checks.write_output(gradient, out)
        return self.compute_objective(sums.loss, sums.squared_norm), gradient, sums.status

    def check_status(self, status: int, X: Any) -> None:
        if checks.is_error_status(status):
            if status & INVALID_STRUCTURE:
                inputs.raise_structure_error(X)
            checks.raise_for_status(status, self.y, self.weight)
