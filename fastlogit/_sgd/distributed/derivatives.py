"""The summed loss of some rows and its gradient, for each kind of model."""

from typing import NamedTuple

import numpy as np

from fastlogit._config import get_active_config
from fastlogit._functions import logistic
from fastlogit._matrices import matrix_products, native
from fastlogit._matrices.dataset import Rows
from fastlogit._sgd.block_loss import Evaluation
from fastlogit._sgd.distributed.shard import Shard
from fastlogit._sgd.prediction import compute_logits
from fastlogit._sgd.training_state import Coefficients


def compute_logit_columns(model: str, rows: Rows, values: np.ndarray) -> np.ndarray:
    """A column for each logit, also of a binary model."""
    return compute_logits(model, rows.X, values, rows.offset).reshape(rows.y.size, -1)


def evaluate_logits(rows: Rows, logits: np.ndarray) -> Evaluation:
    residuals = logits.copy()
    if logits.shape[1] > 1:
        labels = rows.y.astype(np.int64)
        config = get_active_config()
        loss = matrix_products.apply_softmax_in_place(config, labels, residuals, rows.weight)
    else:
        arguments = rows.y, logits.ravel(), rows.weight
        loss = logistic.evaluate_logistic(*arguments, compute_sum=True, grad=residuals.ravel()).loss
    return Evaluation(loss, logits, residuals)


def compute_factor_sums(rows: Rows, values: np.ndarray) -> np.ndarray:
    """Σ x·v of each row, for each factor of a factorization machine."""
    sums = np.empty((rows.y.size, values.shape[1] - 1))
    matrix = native.NativeMatrix(native.make_kernel_view(rows.X))
    matrix_products.matmul(get_active_config(), matrix, values[1:, 1:].copy(), sums)
    return sums


def _multiply_transposed(rows: Rows, per_row: np.ndarray, squared: bool = False) -> np.ndarray:
    matrix = native.NativeMatrix(native.make_kernel_view(rows.X))
    product = np.zeros((rows.X.shape[1], per_row.shape[1]))
    if per_row.shape[1] == 1 and not squared:
        matrix.rmatvec(per_row.ravel(), product.ravel())
    else:
        matrix_products.rmatmul(get_active_config(), matrix, per_row, product, squared)
    return product


def compute_gradient(rows: Rows, values: np.ndarray, residuals: np.ndarray) -> np.ndarray:
    """It has the shape of `values`: a row for the intercept, then one for each column."""
    n_logits = residuals.shape[1]
    gradient = np.zeros_like(values)
    gradient[0, :n_logits] = residuals.sum(axis=0)
    gradient[1:, :n_logits] = _multiply_transposed(rows, residuals)
    if values.shape[1] > n_logits:
        gradient[1:, 1:] = _multiply_transposed(rows, residuals * compute_factor_sums(rows, values))
        gradient[1:, 1:] -= values[1:, 1:] * _multiply_transposed(rows, residuals, squared=True)
    return gradient


class LossAndGradient(NamedTuple):
    loss: float
    gradient: np.ndarray


class LossAccumulator:
    """A feature that the model lacks has coefficients of 0."""

    def __init__(self, model: str, coefficients: Coefficients) -> None:
        self._model = model
        self._coefficients = coefficients
        self._loss = 0.0

    def add(self, shard: Shard) -> None:
        slots = shard.find_slots(self._coefficients.features)
        values = self._coefficients.values.take(slots, axis=0)
        values[slots < 0] = 0
        logits = compute_logit_columns(self._model, shard.rows, values)
        self._loss += evaluate_logits(shard.rows, logits).loss

    def get_result(self) -> float:
        return self._loss


class GradientAccumulator:
    def __init__(self, model: str, coefficients: Coefficients) -> None:
        self._model = model
        self._coefficients = coefficients
        self._loss = 0.0
        self._gradient = np.zeros(coefficients.values.shape)

    def add(self, shard: Shard) -> None:
        rows = shard.rows
        slots = shard.find_training_slots(self._coefficients.features)
        values = self._coefficients.values.take(slots, axis=0)
        evaluation = evaluate_logits(rows, compute_logit_columns(self._model, rows, values))
        self._loss += evaluation.loss
        self._gradient[slots] += compute_gradient(rows, values, evaluation.residuals)

    def get_result(self) -> LossAndGradient:
        return LossAndGradient(self._loss, self._gradient)
