"""The binary loss on laid-out data, with the second-order operations that solvers need."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from fastlogit._backends.contract import ABSENT, LinearPass
from fastlogit._config import get_active_config
from fastlogit._functions.linear_loss import LinearLoss
from fastlogit._functions.logistic import check_labels, evaluate_logistic
from fastlogit._matrices import inputs
from fastlogit._matrices.base import GradientRequest
from fastlogit._matrices.hybrid import HybridSparseMatrix
from fastlogit._matrices.layout import build_layout
from fastlogit._matrices.native import NativeMatrix
from fastlogit._objectives.penalty import L2Penalty, PenalizedReduction
from fastlogit._threads import ROW_WORK

# A confidently misclassified row has a gradient but no curvature, so its Newton step is unbounded.
# Solvers get at least this fraction of the gradient as curvature.
MIN_CURVATURE_RATIO = 1e-8
SATURATION_LOGIT = 18  # the floor has no effect on logits of smaller magnitude


class StepEvaluation(NamedTuple):
    """The summed loss at a step along a direction, and its derivatives with respect to the step."""

    loss: float
    derivative: float
    curvature: float


class BinaryLoss(LinearLoss):
    matrix: NativeMatrix | HybridSparseMatrix
    n_logits = 1

    def __init__(
        self,
        X: Any,
        y: ArrayLike,
        sample_weight: ArrayLike | None,
        offset: ArrayLike | None,
        l2: float,
        fit_intercept: bool,
        reduction: str,
    ) -> None:
        self.matrix = build_layout(get_active_config(), inputs.validate_features(X))
        super().__init__(self.matrix.shape, y, sample_weight, offset, l2, fit_intercept, reduction)
        self.y = self.y.copy()
        self.weight = self.weight.copy()
        self.offset = self.offset.copy()
        check_labels(self.y)
        penalty = L2Penalty(self.l2, self.n_columns)
        self._reduction = PenalizedReduction(reduction, self.y.size, self.total_weight, penalty)

    def compute_loss(self, w: np.ndarray) -> float:
        coef, intercept = self.split_parameters(w)
        sums = self.matrix.compute_loss(coef, intercept, self.offset, self.y, self.weight)
        return self._reduction.reduce_loss(sums.loss, w)

    def compute_loss_and_gradient(
        self, w: ArrayLike, out: np.ndarray | None = None
    ) -> tuple[float, np.ndarray]:
        loss, gradient, _ = self.evaluate_with_status(self.matrix, w, out)  # the data is valid
        return loss, gradient

    def evaluate_with_logits(self, w: np.ndarray, logits: np.ndarray) -> tuple[float, np.ndarray]:
        """Return the summed, unpenalized loss and its gradient, and fill `logits`, in one pass."""
        gradient = np.zeros(self.n_parameters)
        coef_gradient = gradient[: self.n_columns]
        linear_pass = LinearPass(
            *self.split_parameters(w), self.offset, self.y, self.weight, logits
        )
        request = GradientRequest(coef_gradient, coef_gradient)
        result = self.matrix.run_fused_pass(get_active_config(), linear_pass, request)
        gradient[self.n_columns :] = result.residual_sum
        return result.loss, gradient

    def compute_logits(self, w: np.ndarray, with_offset: bool = True) -> np.ndarray:
        coef, intercept = self.split_parameters(w)
        logits = np.empty(self.y.size)
        self.matrix.matvec(coef, logits, intercept, self.offset if with_offset else ABSENT)
        return logits

    def rmatvec(self, per_row: np.ndarray, squared: bool = False) -> np.ndarray:
        """Return Xᵀ·per_row, where the intercept is a column of ones."""
        sums = np.zeros(self.n_parameters)
        if per_row.size:
            result = self.matrix.rmatvec(per_row, sums[: self.n_columns], squared=squared)
            sums[self.n_columns :] = result.residual_sum
        return sums

    def compute_residuals(self, logits: np.ndarray) -> tuple[float, np.ndarray]:
        """Return the summed loss, and its gradient with respect to the logits."""
        residuals = np.empty(logits.size)
        loss = evaluate_logistic(self.y, logits, self.weight, 1.0, True, grad=residuals).loss
        return loss, residuals

    def compute_curvature(self, logits: np.ndarray) -> np.ndarray:
        """Return each row's weighted second derivative."""
        curvature = np.empty(logits.size)
        evaluate_logistic(self.y, logits, self.weight, hess=curvature)
        return curvature

    def compute_floored_curvature(self, logits: np.ndarray) -> np.ndarray:
        curvature = self.compute_curvature(logits)
        if max(logits.max(initial=0), -logits.min(initial=0)) > SATURATION_LOGIT:
            _, residuals = self.compute_residuals(logits)
            np.maximum(curvature, MIN_CURVATURE_RATIO * np.abs(residuals), out=curvature)
        return curvature

    def multiply_hessian(self, curvature: np.ndarray, v: np.ndarray) -> np.ndarray:
        product = np.empty_like(v)
        coef, intercept = self.split_parameters(v)
        request = self.make_gradient_request(v, product)
        sums = self.matrix.multiply_gram(coef, intercept, curvature, request)
        product[self.n_columns :] = self.scale * sums.residual_sum
        return product

    def compute_hessian_diagonal(self, curvature: np.ndarray) -> np.ndarray:
        return self._reduction.reduce_hessian_diagonal(self.rmatvec(curvature, squared=True))

    def compute_margin_decreases(self, logit_change: np.ndarray) -> np.ndarray:
        """Return how far `logit_change` moves each row's logit away from its label."""
        return np.maximum(
            np.where(self.y < 1, logit_change, 0.0), np.where(self.y > 0, -logit_change, 0.0)
        )

    def evaluate_step(
        self, logits: np.ndarray, direction: np.ndarray, step: float
    ) -> StepEvaluation:
        """Evaluate the summed loss at logits + step · direction."""
        config = get_active_config()
        arguments = self.y, logits, direction, step, self.weight
        kernel = config.kernels.evaluate_line_search
        result = config.run_kernel(ROW_WORK * logits.size, kernel, *arguments)
        return StepEvaluation(result.loss, result.derivative, result.curvature)
