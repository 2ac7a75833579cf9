"""The minimum of LogisticRegression's objective, found with NumPy and SciPy alone."""

from types import SimpleNamespace
from typing import NamedTuple

import numpy as np
from scipy import linalg, sparse
from scipy.special import softmax

from fastlogit._backends.contract import ABSENT
from fastlogit._linalg.blas import limit_to_one_thread
from fastlogit._matrices.dataset import Rows
from fastlogit._objectives.data_term import LocalDataTerm
from fastlogit._solvers import exact
from fastlogit._solvers.cost_model import SizeLimits
from fastlogit._solvers.iterate import Problem

NO_NEWTON = SizeLimits(hessian=0)  # as for data too wide for the reference solver


def make_one_hot(rng, n_rows, level_counts):
    """Categorical fields whose levels have very unequal frequencies."""
    field_count = len(level_counts)
    levels = (np.add(level_counts, 1.0) ** rng.random((n_rows, field_count))).astype(np.int32) - 1
    indices = (levels + np.cumsum([0, *level_counts[:-1]])).ravel()
    indptr = np.arange(n_rows + 1) * field_count
    return sparse.csr_array((np.ones(indices.size), indices, indptr), (n_rows, sum(level_counts)))


def make_problem(X, y, l1=0.0, l2=0.0, weight=None, offset=None, data_term_class=LocalDataTerm):
    """The solver's input for class indices or soft labels y."""
    weight, offset = (ABSENT if values is None else values for values in (weight, offset))
    rows = Rows(X, y.astype(np.float64), weight, offset)
    return Problem(data_term_class(rows, max(2, int(y.max()) + 1)), l1, l2, fit_intercept=True)


def solve_problem(problem, tol=1e-6, max_iter=10_000, start=None, **options):
    """Run the solver, and return its solution with the estimator's attribute names."""
    size = problem.data_term.size
    if start is None:
        start = np.zeros((size.n_columns + 1) * size.n_logits)
    solution = exact.minimize(problem, start, tol, max_iter, **options)
    by_logit = solution.parameters.reshape(-1, size.n_logits).T
    return SimpleNamespace(
        coef_=by_logit[:, :-1], intercept_=by_logit[:, -1], tol=tol, **solution._asdict()
    )


class LossEvaluation(NamedTuple):
    loss: float
    residuals: np.ndarray  # the weighted gradient with respect to the logits
    probabilities: np.ndarray


class SmoothedEvaluation(NamedTuple):
    objective: float
    gradient: np.ndarray
    penalty_curvatures: np.ndarray
    probabilities: np.ndarray


class ReferenceProblem:
    """The summed loss + (ρ‖w‖₁ + (1 - ρ)‖w‖²/2) / C. W has a column for each logit."""

    def __init__(self, X, y, C=1.0, l1_ratio=0.0, fit_intercept=True, weight=None, offset=None):
        self.X = X.astype(np.float64)
        self.fit_intercept = fit_intercept
        self.l1 = l1_ratio / C
        self.l2 = (1 - l1_ratio) / C
        y = np.asarray(y, float)
        self.n_logits = int(y.max()) + 1 if y.max() > 1 else 1
        is_binary = self.n_logits == 1
        self.targets = np.c_[1 - y, y] if is_binary else np.eye(self.n_logits)[y.astype(int)]
        self.weight = np.ones(len(y)) if weight is None else np.asarray(weight, float)
        self.offset = 0 if offset is None else np.asarray(offset)[:, None]

    def evaluate_loss(self, logits):
        """With no cancellation."""
        if self.n_logits == 1:
            logits = np.c_[np.zeros(len(logits)), logits + self.offset]
        margins = logits.max(axis=1, keepdims=True) - logits
        largest = np.arange(len(logits)), logits.argmax(axis=1)
        other_exponentials = np.exp(-margins)
        other_exponentials[largest] = 0
        probabilities = softmax(logits, axis=1)
        residuals = probabilities - self.targets
        residuals[largest] = 0
        residuals[largest] = -residuals.sum(axis=1)
        losses = np.log1p(other_exponentials.sum(axis=1)) + (self.targets * margins).sum(axis=1)
        residuals = (self.weight[:, None] * residuals)[:, -self.n_logits :]
        return LossEvaluation(self.weight @ losses, residuals, probabilities)

    def compute_penalty(self, W):
        return self.l1 * np.abs(W).sum() + self.l2 / 2 * (W * W).sum()

    def compute_objective(self, model):
        W = model.coef_.T.astype(np.float64)
        return self.evaluate_loss(self.X @ W + model.intercept_).loss + self.compute_penalty(W)

    def compute_minimum(self):
        with limit_to_one_thread():  # on such small matrices, BLAS threads only wait
            design, penalized_count = self._make_conditioned_design()
            start = np.zeros((design.shape[1], self.n_logits))
            return self._run_newton(design, penalized_count, start, initial_gap=1.0)[0]

    def compute_gap(self, model):
        """The model's relative optimality gap, where `compute_minimum` would be slow.

        With L2 alone, the duality gap may be enough. Otherwise Newton's method continues from the
        model, on the features that it uses and on any others that violate their KKT condition.
        """
        objective = self.compute_objective(model)
        W = model.coef_.T
        if not self.l1:
            duality_gap = objective / self._compute_dual(self.X @ W + model.intercept_) - 1
            if -1e-12 < duality_gap <= min(model.tol, 1e-6):
                return duality_gap
        is_active = W.any(axis=1)
        while True:
            X = self.X[:, is_active].toarray() if sparse.issparse(self.X) else self.X[:, is_active]
            means = X.mean(axis=0) if self.fit_intercept else np.zeros(X.shape[1])
            design = self._append_intercept(X - means)
            start = np.r_[W[is_active], [model.intercept_ + means @ W[is_active]]]
            with limit_to_one_thread():
                minimum, best = self._run_newton(design, X.shape[1], start[: design.shape[1]], 1e-8)
            gradient = self.X.T @ self.evaluate_loss(design @ best).residuals
            is_violator = ~is_active & (np.abs(gradient).max(axis=1) > self.l1 * (1 + 1e-6))
            if not is_violator.any():
                return objective / minimum - 1
            is_active |= is_violator

    def _compute_hessian(self, design, probabilities):
        def compute_pair_term(first, second):
            curvatures = self.weight * probabilities[:, first] * probabilities[:, second]
            return design.T @ (design * curvatures[:, None])

        if self.n_logits == 1:
            return compute_pair_term(0, 1)
        hessian = np.zeros((design.shape[1], self.n_logits) * 2)
        for k, m in zip(*np.triu_indices(self.n_logits, 1), strict=True):
            term = compute_pair_term(k, m)
            for row, column, sign in (k, k, 1), (m, m, 1), (k, m, -1), (m, k, -1):
                hessian[:, row, :, column] += sign * term
        return hessian.reshape(design.shape[1] * self.n_logits, -1)

    def _append_intercept(self, X):
        return np.c_[X, np.ones(len(X))] if self.fit_intercept else X

    def _make_conditioned_design(self):
        """Well-conditioned columns that give the same minimum, and how many are penalized."""
        X = self.X.toarray() if sparse.issparse(self.X) else self.X
        if self.fit_intercept:
            X = X[:, np.ptp(X, axis=0) > 0]
            X = X - X.mean(axis=0)
        if not self.l1 and X.size:
            scale = np.abs(X).max(axis=0) + 1e-300
            if self.l2:  # which a rotation of the coefficients does not change
                X = X[:, np.argsort(-scale)]
                X = X @ linalg.qr(X.T, mode="economic", pivoting=True)[0]
            else:  # outliers must stay in their own columns
                R, order = linalg.qr(X / scale, mode="r", pivoting=True)
                X = X[:, order[: (np.abs(R.diagonal()) > 1e-14 * np.abs(R[0, 0])).sum()]]
        return self._append_intercept(X), X.shape[1]

    def _find_class_shifts(self, coef, barrier):
        """For each feature, the shift of all classes that minimizes the smoothed penalty.

        It changes no loss, and beside an outlier's curvature Newton's method cannot resolve it.
        """
        lower = coef.min(axis=1, keepdims=True)
        upper = coef.max(axis=1, keepdims=True)
        for _ in range(60):
            middle = (lower + upper) / 2
            shifted = coef - middle
            factors = self.l2 + self.l1**2 / (barrier + np.hypot(barrier, self.l1 * shifted))
            is_too_low = (factors * shifted).sum(axis=1, keepdims=True) > 0
            lower = np.where(is_too_low, middle, lower)
            upper = np.where(is_too_low, upper, middle)
        return middle

    def _evaluate_smoothed(self, design, penalized_count, W, barrier):
        """With the L1 term replaced by its log-barrier approximation."""
        loss, residuals, probabilities = self.evaluate_loss(design @ W)
        coef = W[:penalized_count]
        objective = loss + self.l2 / 2 * (coef * coef).sum()
        gradient = design.T @ residuals
        gradient[:penalized_count] += self.l2 * coef
        curvatures = np.zeros_like(W)
        curvatures[:penalized_count] = self.l2
        if self.l1:
            root = np.hypot(barrier, self.l1 * coef)
            objective += (root - barrier - barrier * np.log((barrier + root) / (2 * barrier))).sum()
            gradient[:penalized_count] += self.l1**2 * coef / (barrier + root)
            curvatures[:penalized_count] += self.l1**2 * barrier / (root * (barrier + root))
        return SmoothedEvaluation(objective, gradient, curvatures, probabilities)

    def _run_newton(self, design, penalized_count, W, initial_gap):
        """An interior-point method. Returns the minimum and its parameters."""
        column_scales = np.median(np.abs(design), axis=0)[:, None]
        barrier = initial_gap * self.evaluate_loss(design @ W).loss / W.size if self.l1 else 0.0
        for _ in range(1000):
            current = self._evaluate_smoothed(design, penalized_count, W, barrier)
            hessian = self._compute_hessian(design, current.probabilities)
            hessian += np.diag(current.penalty_curvatures.ravel())
            # The second term damps steps where no row has curvature.
            damping = 1e-8 * np.abs(current.gradient * column_scales).ravel() + 1e-200
            hessian += np.diag(1e-15 * hessian.diagonal() + damping)
            scale = hessian.diagonal() ** -0.5
            scaled_hessian = hessian * scale * scale[:, None]
            step = scale * np.linalg.solve(scaled_hessian, scale * current.gradient.ravel())
            step = step.reshape(W.shape)
            decrement = (current.gradient * step).sum()
            step_size = 1.0
            while step_size > 1e-20:
                trial_W = W - step_size * step
                trial = self._evaluate_smoothed(design, penalized_count, trial_W, barrier)
                if trial.objective <= current.objective - step_size * decrement / 9:
                    break
                step_size /= 2
            W = W - step_size * step
            coef = W[:penalized_count]
            if self.n_logits > 1 and self.l1:
                coef -= self._find_class_shifts(coef, barrier)
            if step_size * decrement <= max(barrier, 1e-14 * current.objective):
                objective = self.evaluate_loss(design @ W).loss + self.compute_penalty(coef)
                if barrier * W.size <= 1e-10 * objective:
                    return objective, W
                barrier /= 30
        raise AssertionError("the reference solver did not converge")

    def _compute_dual(self, logits):
        """A lower bound on the minimum, from the probabilities of nearly optimal logits."""
        ones = np.ones((len(logits), 1))
        for _ in range(5 if self.fit_intercept else 0):  # the bound needs optimal intercepts
            _, residuals, probabilities = self.evaluate_loss(logits)
            hessian = self._compute_hessian(ones, probabilities)
            logits = logits - np.linalg.lstsq(hessian, residuals.sum(axis=0), rcond=1e-12)[0]
        loss, residuals, _ = self.evaluate_loss(logits)
        gradient = self.X.T @ residuals
        return loss - (residuals * logits).sum() - (gradient * gradient).sum() / (2 * self.l2)
