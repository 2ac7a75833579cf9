"""Training problems, and their optima as computed without fastlogit."""

from dataclasses import dataclass
from functools import lru_cache
from typing import Literal, NamedTuple

import numpy as np
import scipy.sparse as sp
from scipy.sparse.linalg import LinearOperator, cg
from scipy.special import expit, log_softmax

from bench.harness.cache import get_or_compute, load_workload
from bench.harness.config import BenchConfig
from bench.workloads import CLICK_WORKLOADS, MULTICLASS_WORKLOADS, Dataset, Matrix

MAX_HESSIAN_FEATURES = 1_000  # above this, solvers that factorize the Hessian are not used


class LinearModel(NamedTuple):
    coef: np.ndarray
    intercept: np.ndarray | float = 0.0


def compute_mean_loss(y: np.ndarray, logits: np.ndarray) -> float:
    if logits.ndim == 2:
        return float(-log_softmax(logits, axis=1)[np.arange(len(y)), y.astype(int)].mean())
    return float(np.logaddexp(0, (1 - 2 * y) * logits).mean())


@dataclass(frozen=True)
class Problem:
    """`kind` selects the score that a fit must bring within `max_gap` of the optimum's.

    - "l2", "l1": the penalized objective, without an intercept
    - "intercept": the L2 objective with an intercept, for multiclass workloads
    - "held_out": the loss on 10% of the rows, after an L2 fit with an intercept on the others

    `dtype` is that of the training data. Scores are always computed on the float64 data.
    """

    config: BenchConfig
    workload: str
    kind: Literal["l2", "l1", "intercept", "held_out"]
    dtype: str = "float64"

    @property
    def cache_key(self) -> str:
        return f"{self.workload}-scale{self.config.scale}-{self.kind}-C{self.C}"

    @property
    def C(self) -> float:
        return 0.1 if self.workload in CLICK_WORKLOADS else 1.0

    @property
    def fit_intercept(self) -> bool:
        return self.kind in ("held_out", "intercept")

    @property
    def max_gap(self) -> float:
        return 5e-3 if self.kind == "held_out" else 1e-6

    def load_training_data(self) -> Dataset:
        return _load_splits(self).converted_training

    def compute_score(self, model: LinearModel) -> float:
        coef = np.ravel(model.coef).astype(np.float64)
        X, y = _load_splits(self).scoring
        penalty = {"l1": np.abs(coef).sum(), "held_out": 0.0}.get(self.kind, coef @ coef / 2)
        if self.workload in MULTICLASS_WORKLOADS:
            coef = coef.reshape(-1, X.shape[1]).T
        return compute_mean_loss(y, X @ coef + model.intercept) + float(penalty) / (self.C * len(y))

    def get_optimal_score(self) -> float:
        return get_or_compute(
            self.config, "optima", self.cache_key, lambda: self.compute_score(self._find_optimum())
        )

    def compute_gap(self, model: LinearModel) -> float:
        """Return the relative excess of the model's score over the optimum's."""
        return self.compute_score(model) / self.get_optimal_score() - 1

    def _find_optimum(self) -> LinearModel:
        from sklearn.linear_model import LogisticRegression

        X, y = _load_splits(self).training
        model = LogisticRegression(C=self.C, fit_intercept=self.fit_intercept, random_state=0)
        if self.workload in MULTICLASS_WORKLOADS:
            solver = "newton-cholesky" if X.shape[1] <= MAX_HESSIAN_FEATURES else "newton-cg"
            model.set_params(solver=solver, tol=1e-8, max_iter=1000).fit(X, y)
            return LinearModel(model.coef_, model.intercept_)
        if self.kind == "l1":
            model.set_params(l1_ratio=1, solver="liblinear", tol=1e-6, max_iter=300).fit(X, y)
            return LinearModel(model.coef_)
        l2 = np.full(X.shape[1], 1 / (self.C * len(y)))
        if self.kind == "l2":
            return LinearModel(_solve_newton_cg(X, y, l2, tol=1e-9))
        with_ones = sp.hstack([sp.csr_array(X), sp.csr_array(np.ones((len(y), 1)))], format="csr")
        parameters = _solve_newton_cg(with_ones, y, np.r_[l2, 0.0], tol=1e-6)
        return LinearModel(parameters[:-1], parameters[-1])


class _Splits(NamedTuple):
    training: Dataset
    converted_training: Dataset  # in the problem's dtype
    scoring: Dataset


@lru_cache(maxsize=1)
def _load_splits(problem: Problem) -> _Splits:
    training = scoring = load_workload(problem.config, problem.workload)
    if problem.kind == "held_out":
        X, y = training
        order = np.random.default_rng(0).permutation(len(y))  # a data set may be sorted by label
        row_sets = np.split(order, [len(y) * 9 // 10])
        training, scoring = (Dataset(X[rows], y[rows]) for rows in row_sets)
    return _Splits(training, training.astype(problem.dtype), scoring)


def _solve_newton_cg(X: Matrix, y: np.ndarray, l2: np.ndarray, tol: float) -> np.ndarray:
    """Iterate until the predicted decrease is less than `tol` times the objective."""
    n_samples, n_features = X.shape
    X_squared = X * X

    def compute_objective(w: np.ndarray) -> float:
        return compute_mean_loss(y, X @ w) + l2 @ w**2 / 2

    def compute_step(gradient: np.ndarray, row_hessians: np.ndarray) -> np.ndarray:
        hessian = LinearOperator(
            (n_features, n_features), lambda v: X.T @ (row_hessians * (X @ v)) + l2 * v, dtype="d"
        )
        # The full diagonal overcorrects rare columns, so it is damped toward the penalty.
        preconditioner = sp.diags_array(1 / (0.01 * (X_squared.T @ row_hessians) + l2.max()))
        return cg(hessian, -gradient, rtol=0.03, M=preconditioner)[0]

    w = np.zeros(n_features)
    while True:
        objective = compute_objective(w)
        probabilities = expit(X @ w)
        gradient = X.T @ (probabilities - y) / n_samples + l2 * w
        step = compute_step(gradient, probabilities * (1 - probabilities) / n_samples)
        predicted_decrease = -gradient @ step / 2
        if predicted_decrease < tol * objective:
            return w + step
        while compute_objective(w + step) > objective:
            step /= 2
        w += step
