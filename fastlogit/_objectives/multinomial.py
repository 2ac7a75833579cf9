"""The softmax loss of a linear model on laid-out data; the counterpart of `BinaryLoss`.

The flat parameter vector holds `n_logits` coefficients for each column, then the intercepts.
"""

from collections.abc import Iterator
from itertools import combinations
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from fastlogit._backends.contract import ABSENT
from fastlogit._config import get_active_config
from fastlogit._functions.logistic import compute_total_weight
from fastlogit._functions.softmax import softmax_loss_and_grad
from fastlogit._linalg.vectors import add_scaled, dot
from fastlogit._matrices import inputs, matrix_products, native
from fastlogit._objectives import softmax_curvature
from fastlogit._objectives.binary import MIN_CURVATURE_RATIO, SATURATION_LOGIT, StepEvaluation
from fastlogit._objectives.gram import ClassPair
from fastlogit._objectives.penalty import L2Penalty, PenalizedReduction
from fastlogit._threads import ROW_WORK
from fastlogit._validation.checks import (
    FLOAT64,
    as_contiguous,
    as_float_array,
    as_per_row_array,
    as_real_array,
    check_output,
    check_shape,
    write_output,
)
from fastlogit._validation.scalars import check_non_negative


class MultinomialLoss:
    def __init__(
        self,
        X: Any,
        y: ArrayLike,
        sample_weight: ArrayLike | None,
        offset: ArrayLike | None,
        l2: float,
        fit_intercept: bool,
        reduction: str,
        n_classes: int,
    ) -> None:
        X = inputs.validate_features(X)
        if not isinstance(X, np.ndarray):
            X = inputs.make_canonical_copy(inputs.as_kernel_csr(X))
        self.matrix = native.NativeMatrix(native.make_kernel_view(X))
        n_rows, self.n_columns = X.shape
        self.n_logits = n_classes
        self.fit_intercept = bool(fit_intercept)
        self._parameter_shape = (self.n_columns + (1 if fit_intercept else 0), n_classes)
        self._logit_shape = (n_rows, n_classes)
        self.n_parameters = self._parameter_shape[0] * n_classes
        penalty = L2Penalty(check_non_negative(l2, "l2"), self.n_columns * n_classes)
        self.weight = as_per_row_array(sample_weight, "sample_weight", n_rows).copy()
        self.offset = ABSENT
        if offset is not None:
            self.offset = as_real_array(offset, "offset").astype(np.float64)
            check_shape(self.offset, self._logit_shape, "offset", "the rows of X and n_classes")
        self.y = self._validate_labels(y)
        self.total_weight = compute_total_weight(self.weight, n_rows)
        self._reduction = PenalizedReduction(reduction, n_rows, self.total_weight, penalty)

    def _validate_labels(self, y: ArrayLike) -> np.ndarray:
        y = as_real_array(y, "y")
        n_rows = self._logit_shape[0]
        if y.shape not in ((n_rows,), self._logit_shape):
            raise ValueError(
                f"y must have shape ({n_rows},) for class indices or {self._logit_shape} for "
                f"probabilities to match the rows of X and n_classes, got {y.shape}"
            )
        softmax_loss_and_grad(y, np.zeros(self._logit_shape), reduction="sum")  # checks the values
        return y.astype(np.int64 if y.ndim == 1 else np.float64, order="C")

    def validate_parameters(self, w: ArrayLike, name: str = "w") -> np.ndarray:
        w = as_float_array(w, name)
        if w.shape not in (self._parameter_shape, (self.n_parameters,)):
            intercept = ", the intercept" if self.fit_intercept else ""
            raise ValueError(
                f"{name} must have shape {self._parameter_shape} or ({self.n_parameters},) to "
                f"match the columns of X{intercept} and n_classes, got {w.shape}"
            )
        return w

    def compute_logits(self, w: np.ndarray, with_offset: bool = True) -> np.ndarray:
        W = as_contiguous(w, FLOAT64).reshape(-1, self.n_logits)
        logits = np.empty(self._logit_shape)
        matrix_products.matmul(get_active_config(), self.matrix, W[: self.n_columns], logits)
        if self.fit_intercept:
            logits += W[-1]
        if with_offset and self.offset.size:
            logits += self.offset
        return logits

    def rmatvec(self, per_row: np.ndarray, squared: bool = False) -> np.ndarray:
        """Return the flat Xᵀ·per_row, where the intercept is a column of ones."""
        sums = np.empty(self._parameter_shape)
        matrix_products.rmatmul(
            get_active_config(), self.matrix, per_row, sums[: self.n_columns], squared
        )
        if self.fit_intercept:
            sums[-1] = np.einsum("ik->k", per_row)
        return sums.ravel()

    def _replace_with_residuals(self, logits: np.ndarray) -> float:
        """Return the summed loss."""
        config = get_active_config()
        return matrix_products.apply_softmax_in_place(config, self.y, logits, self.weight)

    def compute_loss(self, w: np.ndarray) -> float:
        return self._reduction.reduce_loss(self._replace_with_residuals(self.compute_logits(w)), w)

    def compute_loss_and_gradient(
        self, w: ArrayLike, out: np.ndarray | None = None
    ) -> tuple[float, np.ndarray]:
        w = self.validate_parameters(w)
        if out is not None:
            check_output(out, w, "w")
        residuals = self.compute_logits(w)
        loss = self._reduction.reduce_loss(self._replace_with_residuals(residuals), w)
        gradient = self._reduction.reduce_gradient(self.rmatvec(residuals), w)
        return loss, write_output(gradient, out)

    def compute_residuals(self, logits: np.ndarray) -> tuple[float, np.ndarray]:
        """Return the summed loss, and its gradient with respect to the logits."""
        residuals = logits.copy()
        return self._replace_with_residuals(residuals), residuals

    def compute_curvature(self, logits: np.ndarray) -> np.ndarray:
        """Return the probabilities p: a row's Hessian is its weight times diag(p) - p·pᵀ."""
        probabilities = logits.copy()
        matrix_products.apply_softmax_in_place(get_active_config(), ABSENT, probabilities, ABSENT)
        return probabilities

    def compute_floored_curvature(self, logits: np.ndarray) -> np.ndarray:
        """Return the diagonal of each row's Hessian."""
        curvature = softmax_curvature.compute_diagonals(self.compute_curvature(logits), self.weight)
        if logits.max(initial=0) - logits.min(initial=0) > SATURATION_LOGIT:
            _, residuals = self.compute_residuals(logits)
            np.maximum(curvature, MIN_CURVATURE_RATIO * np.abs(residuals), out=curvature)
        return curvature

    def iterate_class_pairs(self, logits: np.ndarray) -> Iterator[ClassPair]:
        """The pairs' terms sum to a row's Hessian with no cancellation. y must hold indices."""
        factors = self.compute_curvature(logits).T.copy()
        true_classes = self.y, np.arange(len(logits))
        factors[true_classes] = np.maximum(factors[true_classes], MIN_CURVATURE_RATIO)
        if self.weight.size:
            factors *= np.sqrt(self.weight)
        for first, second in combinations(range(self.n_logits), 2):
            yield ClassPair(first, second, factors[first] * factors[second])

    def compute_margin_decreases(self, logit_change: np.ndarray) -> np.ndarray:
        """Return how much `logit_change` favors another class over each row's class index."""
        return logit_change.max(axis=1) - logit_change[np.arange(len(logit_change)), self.y]

    def multiply_hessian(self, probabilities: np.ndarray, v: np.ndarray) -> np.ndarray:
        logit_change = self.compute_logits(v, with_offset=False)
        products = softmax_curvature.multiply_hessians(probabilities, logit_change, self.weight)
        return self._reduction.reduce_gradient(self.rmatvec(products), v)

    def compute_hessian_diagonal(self, probabilities: np.ndarray) -> np.ndarray:
        diagonals = softmax_curvature.compute_diagonals(probabilities, self.weight)
        return self._reduction.reduce_hessian_diagonal(self.rmatvec(diagonals, squared=True))

    def evaluate_step(
        self, logits: np.ndarray, direction: np.ndarray, step: float
    ) -> StepEvaluation:
        """Evaluate the summed loss at logits + step · direction."""
        config = get_active_config()
        probabilities = add_scaled(logits, step, direction)  # the kernel converts them in place
        residuals = np.empty(self._logit_shape)
        arguments = self.y, probabilities, self.weight, 1.0, ABSENT, residuals, probabilities
        kernel = config.kernels.evaluate_softmax_loss
        loss = config.run_kernel(ROW_WORK * logits.size, kernel, *arguments).loss
        curvature = softmax_curvature.compute_quadratic_form(probabilities, direction, self.weight)
        return StepEvaluation(loss, dot(residuals.ravel(), direction.ravel()), curvature)
