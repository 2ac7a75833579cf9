"""The data term of a training objective, which is all that a solver sees of the rows."""

import copy
from typing import NamedTuple, Protocol, Self

import numpy as np
from scipy.special import entr, expit

from fastlogit._backends.contract import ABSENT, DenseStorage
from fastlogit._linalg.vectors import add_scaled
from fastlogit._matrices import inputs
from fastlogit._matrices.dataset import Rows
from fastlogit._matrices.native import NativeMatrix
from fastlogit._objectives import fill_values, gram, gram_root
from fastlogit._objectives.binary import BinaryLoss
from fastlogit._objectives.gram_root import GramRoot
from fastlogit._objectives.multinomial import MultinomialLoss


class ProblemSize(NamedTuple):
    n_rows: int
    n_columns: int
    n_logits: int  # of each row
    nnz: int
    is_dense: bool


class DataTerm(Protocol):
    """A summed loss with no penalty, which holds the logits of the current parameters.

    Results are sums over rows, except those of `compute_max_*`, so they combine across blocks.

    A parameter vector has `n_logits` coefficients for each column, then `n_logits` intercepts. A
    model with no intercept keeps those at 0.
    """

    size: ProblemSize

    def set_parameters(self, w: np.ndarray) -> None: ...

    def compute_loss_and_gradient(self) -> tuple[float, np.ndarray]: ...

    def set_direction(self, direction: np.ndarray) -> None: ...

    def evaluate_step(self, step: float) -> tuple[float, float, float]:
        """Return the loss at w + step · direction, and its two derivatives with respect to step."""

    def compute_max_logit_change(self) -> float:
        """Of a logit, or of the difference of two, for step 1. Rows of weight 0 are ignored."""

    def compute_max_margin_decrease(self) -> float:
        """For step 1, and at least 0. Rows of weight 0 are ignored."""

    def apply_step(self, step: float) -> None: ...

    def compute_hessian_moments(self) -> tuple[np.ndarray, np.ndarray]:
        """Return Σ h·x and Σ h·x² for each parameter, where h is the curvature of its logit."""

    def compute_hessian_blocks(
        self, columns: np.ndarray, centers: np.ndarray, fraction: float
    ) -> np.ndarray:
        """Estimate Σ h·u·uᵀ for u = (X[row, columns] - centers, 1) from `fraction` of the rows.

        Block k belongs to logit k, and there is one for each column of `centers`.
        """

    def compute_hessian(
        self, columns: np.ndarray, centers: np.ndarray, class_masks: np.ndarray, fraction: float
    ) -> np.ndarray:
        """As `compute_hessian_blocks`, but one matrix that couples the logits; `centers` is 1-D.

        `class_masks[k]` selects the elements of u for logit k, and always includes the last.
        """

    def compute_hessian_root(
        self, columns: np.ndarray, centers: np.ndarray, class_masks: np.ndarray
    ) -> GramRoot:
        """Return R such that Rᵀ·R is the result of `compute_hessian` over all rows."""

    def compute_score_covariance(
        self, centers: np.ndarray, class_weights: np.ndarray
    ) -> np.ndarray:
        """Return Σ frequency·s·sᵀ of a binary model, for all columns and the intercept.

        s is one observation's gradient. The rows' weights are frequencies times `class_weights`.
        """

    def compute_saturated_loss(self) -> float:
        """Return the binary loss when each probability equals its label."""


class LocalDataTerm:
    """The `DataTerm` of rows in this process."""

    def __init__(self, rows: Rows, n_classes: int) -> None:
        if isinstance(rows.X, np.ndarray):
            X = inputs.as_kernel_array(rows.X)
        else:
            X = inputs.as_kernel_csr(rows.X)
        weight = rows.weight if rows.weight.size else None
        offset = rows.offset if rows.offset.size else None
        arguments = X, rows.y, weight, offset, 0.0, True, "sum"
        self._loss = (
            BinaryLoss(*arguments) if n_classes == 2 else MultinomialLoss(*arguments, n_classes)
        )
        matrix = self._loss.matrix
        if isinstance(matrix, NativeMatrix) and isinstance(matrix.storage, DenseStorage):
            X = matrix.as_array()
        self._X = X
        is_dense = isinstance(X, np.ndarray)
        self.size = ProblemSize(X.shape[0], X.shape[1], self._loss.n_logits, X.size, is_dense)
        self._has_checked_fill_values = False
        self._logits = ABSENT

    def with_weights(self, weight: np.ndarray) -> Self:
        """Return a data term that shares the layout and labels, with validated float64 `weight`.

        Call `set_parameters` on it first.
        """
        data_term = copy.copy(self)
        data_term._loss = copy.copy(self._loss)
        data_term._loss.weight = weight
        return data_term

    def set_parameters(self, w: np.ndarray) -> None:
        n_rows = self.size.n_rows
        n_logits = self.size.n_logits
        if w[:-n_logits].any() or self._loss.offset.size:
            self._logits = self._loss.compute_logits(w)
        else:
            self._logits = np.full((n_rows, n_logits) if n_logits > 1 else n_rows, w[-n_logits:])
        self._curvature: np.ndarray | None = None

    def compute_loss_and_gradient(self) -> tuple[float, np.ndarray]:
        loss, residuals = self._loss.compute_residuals(self._logits)
        return loss, self._loss.rmatvec(residuals)

    def move_and_evaluate(self, w: np.ndarray) -> tuple[float, np.ndarray]:
        """`set_parameters` and `compute_loss_and_gradient`, in one pass for two classes.

        The change from the previous parameters becomes the direction.
        """
        previous_logits = self._logits
        if isinstance(self._loss, BinaryLoss):
            self._logits = np.empty(previous_logits.size)
            self._curvature = None
            result = self._loss.evaluate_with_logits(w, self._logits)
        else:
            self.set_parameters(w)
            result = self.compute_loss_and_gradient()
        self._logit_change = np.subtract(self._logits, previous_logits, out=previous_logits)
        return result

    def set_direction(self, direction: np.ndarray) -> None:
        self._logit_change = self._loss.compute_logits(direction, with_offset=False)

    def evaluate_step(self, step: float) -> tuple[float, float, float]:
        return self._loss.evaluate_step(self._logits, self._logit_change, step)

    def _compute_max_over_rows(self, per_row: np.ndarray) -> float:
        weight = self._loss.weight
        return float(per_row.max(initial=0, where=weight > 0 if weight.size else True))

    def compute_max_logit_change(self) -> float:
        if self.size.n_logits > 1:
            return self._compute_max_over_rows(np.ptp(self._logit_change, axis=1))
        return self._compute_max_over_rows(np.abs(self._logit_change))

    def compute_max_margin_decrease(self) -> float:
        return self._compute_max_over_rows(self._loss.compute_margin_decreases(self._logit_change))

    def apply_step(self, step: float) -> None:
        add_scaled(self._logits, step, self._logit_change, out=self._logits)
        self._curvature = None

    def _get_curvature(self) -> np.ndarray:
        if self._curvature is None:
            self._curvature = self._loss.compute_floored_curvature(self._logits)
        return self._curvature

    def compute_hessian_moments(self) -> tuple[np.ndarray, np.ndarray]:
        curvature = self._get_curvature()
        first_moments = self._loss.rmatvec(curvature)
        if self._loss.matrix.is_binary:
            second_moments = first_moments
        else:
            second_moments = self._loss.rmatvec(curvature, squared=True)
        if not np.isfinite(second_moments.sum()):
            inputs.raise_non_finite_error(self._X)
        # At the solver's first call, the curvature of the rows is about uniform.
        if not self._has_checked_fill_values:
            n_logits = self.size.n_logits
            mean_curvature = max(first_moments[-1], 1e-300) / max(len(curvature), 1)
            sums_of_squares = second_moments[n_logits - 1 : -n_logits : n_logits] / mean_curvature
            fill_values.check_fill_values(self._X, self._loss.weight, sums_of_squares)
            self._has_checked_fill_values = True
        return first_moments, second_moments

    def compute_hessian_blocks(
        self, columns: np.ndarray, centers: np.ndarray, fraction: float
    ) -> np.ndarray:
        block_centers = np.ascontiguousarray(centers.T)
        curvatures = self._get_curvature().reshape(-1, self.size.n_logits).T[: len(block_centers)]
        return np.array(
            [
                gram.compute_gram(self._X, columns, block_centers[k], curvature, fraction)
                for k, curvature in enumerate(np.ascontiguousarray(curvatures))
            ]
        )

    def compute_hessian(
        self, columns: np.ndarray, centers: np.ndarray, class_masks: np.ndarray, fraction: float
    ) -> np.ndarray:
        if isinstance(self._loss, BinaryLoss):
            return gram.compute_gram(self._X, columns, centers, self._get_curvature(), fraction)
        pairs = self._loss.iterate_class_pairs(self._logits)
        return gram.compute_coupled_gram(self._X, columns, centers, class_masks, pairs, fraction)

    def compute_hessian_root(
        self, columns: np.ndarray, centers: np.ndarray, class_masks: np.ndarray
    ) -> GramRoot:
        if isinstance(self._loss, BinaryLoss):
            return gram_root.compute_root(self._X, columns, centers, self._get_curvature())
        pairs = self._loss.iterate_class_pairs(self._logits)
        return gram_root.compute_coupled_root(self._X, columns, centers, class_masks, pairs)

    def _apply_weights(self, per_row: np.ndarray) -> np.ndarray:
        weight = self._loss.weight
        return np.where(weight > 0, weight * per_row, 0.0) if weight.size else per_row

    def compute_score_covariance(
        self, centers: np.ndarray, class_weights: np.ndarray
    ) -> np.ndarray:
        # A soft label represents observations of both classes, whose residuals differ.
        negative = class_weights[0] * (1 - self._loss.y) * expit(self._logits) ** 2
        positive = class_weights[1] * self._loss.y * expit(-self._logits) ** 2
        squared_scores = self._apply_weights(negative + positive)
        columns = np.arange(self.size.n_columns)
        return gram.compute_gram(self._X, columns, centers, squared_scores, 1.0)

    def compute_saturated_loss(self) -> float:
        return float(self._apply_weights(entr(self._loss.y) + entr(1 - self._loss.y)).sum())
