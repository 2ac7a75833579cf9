"""Chooses how far to follow the merged steps of an epoch.

The sum of the workers' steps overshoots where they all correct the same error, and their mean is
too short elsewhere. So the step minimizes a quadratic model of the objective over a few directions.
The model's gradient is exact, and its curvature comes from the client's sample.
"""

from typing import NamedTuple

import numpy as np
from scipy.special import expit, softmax

from fastlogit._matrices.dataset import Rows
from fastlogit._sgd.distributed import derivatives
from fastlogit._sgd.distributed.shard import Shard

MAX_HALVINGS = 30
SINGULAR_TOLERANCE = 1e-10  # of an eigenvalue of the directions' correlation matrix


class ElementPenalty(NamedTuple):
    """Beside the summed loss. Both arrays have the shape of the coefficients."""

    l1: np.ndarray | None
    l2: np.ndarray

    def compute_value(self, values: np.ndarray) -> float:
        value = np.einsum("jk,jk,jk", self.l2, values, values) / 2
        return float(value if self.l1 is None else value + np.vdot(self.l1, np.abs(values)))

    def add_gradient(self, gradient: np.ndarray, values: np.ndarray) -> np.ndarray:
        """At 0, the L1 term gives the subgradient that is nearest to 0."""
        gradient = gradient + self.l2 * values
        if self.l1 is None:
            return gradient
        at_zero = -gradient.clip(-self.l1, self.l1)
        return gradient + np.where(values == 0, at_zero, self.l1 * np.sign(values))


class ObjectiveModel:
    """The summed objective near `values`, where the summed loss has `loss_gradient`."""

    def __init__(
        self,
        model: str,
        sample: Shard,
        slots: np.ndarray,
        penalty: ElementPenalty,
        values: np.ndarray,
        loss_gradient: np.ndarray,
    ) -> None:
        self._model = model
        self._rows: Rows = sample.rows
        self._slots = slots
        self._penalty = penalty
        self._values = values
        self._loss_gradient = loss_gradient
        self.gradient = penalty.add_gradient(loss_gradient, values)
        self._logits = self._compute_logits(values)
        is_binary = self._logits.shape[1] == 1
        self._probabilities = expit(self._logits) if is_binary else softmax(self._logits, axis=1)

    def _compute_logits(self, values: np.ndarray) -> np.ndarray:
        own_values = values.take(self._slots, axis=0)
        return derivatives.compute_logit_columns(self._model, self._rows, own_values)

    def compute_unit_curvature(self) -> np.ndarray:
        """The mean second derivative for a non-zero of 1, for each of a feature's parameters."""
        weight = self._rows.weight / self._rows.weight.sum()
        curvature = self._probabilities * (1 - self._probabilities)
        if self._model == "fm":
            own_values = self._values.take(self._slots, axis=0)
            factor_sums = derivatives.compute_factor_sums(self._rows, own_values)
            curvature = np.hstack((curvature, curvature * factor_sums**2))
        return np.einsum("i,ik->k", weight, curvature).clip(1e-12)

    def _compute_logit_change(self, direction: np.ndarray) -> np.ndarray:
        if self._model != "fm":
            rows = self._rows._replace(offset=self._rows.offset[:0])
            own_direction = direction.take(self._slots, axis=0)
            return derivatives.compute_logit_columns(self._model, rows, own_direction)
        # A central difference is exact, as the logits are quadratic.
        forward = self._compute_logits(self._values + direction)
        return (forward - self._compute_logits(self._values - direction)) / 2

    def _minimize_quadratic(self, directions: np.ndarray) -> np.ndarray:
        changes = np.array([self._compute_logit_change(direction) for direction in directions])
        probabilities = self._probabilities
        if self._model == "softmax":
            changes -= np.einsum("aik,ik->ai", changes, probabilities)[..., None]
            curvature = probabilities
        else:
            curvature = probabilities * (1 - probabilities)
        changes *= np.sqrt(curvature * self._rows.weight[:, None])
        changes = changes.reshape(len(directions), -1)
        flat = directions.reshape(len(directions), -1)
        hessian = changes @ changes.T + (flat * self._penalty.l2.ravel()) @ flat.T
        norms = np.sqrt(hessian.diagonal())
        norms[norms == 0] = np.inf
        slopes = flat @ self.gradient.ravel() / norms
        correlations = hessian / norms / norms[:, None]
        lengths = np.linalg.lstsq(correlations, -slopes, SINGULAR_TOLERANCE)[0] / norms
        return (lengths @ flat).reshape(self._values.shape)

    def apply_step(self, step: np.ndarray) -> np.ndarray:
        """Under an L1 penalty, a coefficient stops at 0 and does not change its sign."""
        values = self._values + step
        if self._penalty.l1 is not None:
            values[(values * self._values < 0) & (self._penalty.l1 > 0)] = 0
        return values

    def search_step(self, directions: np.ndarray) -> np.ndarray:
        """Return a combination of `directions` that is expected to lower the objective."""
        if self._penalty.l1 is not None:
            is_at_zero = (self._values == 0) & (self._penalty.l1 > 0)
            directions = np.where(is_at_zero & (directions * self.gradient >= 0), 0, directions)
        step = self._minimize_quadratic(directions)
        start = derivatives.evaluate_logits(self._rows, self._logits)
        start_penalty = self._penalty.compute_value(self._values)
        best_step = np.zeros_like(step)
        best_increase = 0.0
        for _ in range(MAX_HALVINGS):
            values = self.apply_step(step)
            logits = self._compute_logits(values)
            # The sample gives only what the loss adds to its first-order change, which is exact.
            increase = derivatives.evaluate_logits(self._rows, logits).loss - start.loss
            increase -= np.vdot(start.residuals, logits - self._logits)
            increase += np.vdot(self._loss_gradient, values - self._values)
            increase += self._penalty.compute_value(values) - start_penalty
            if increase < best_increase:
                best_step = step
                best_increase = increase
            # A third of the slope's decrease leaves no more to gain from halving the step.
            if best_increase < np.vdot(self.gradient, step) / 3:
                break
            step = step / 2
        return best_step
