"""The objective of a regularization path, and its minimum by SciPy's L-BFGS-B."""

import numpy as np
from scipy import optimize, sparse
from scipy.special import log_softmax


class ReferenceProblem:
    """Takes the keywords of `compute_regularization_path`, and class indices or soft labels."""

    def __init__(
        self,
        X,
        y,
        l1_ratio=1.0,
        sample_weight=None,
        offset=0.0,
        fit_intercept=True,
        penalty_factor=1.0,
        lower_bounds=-np.inf,
        upper_bounds=np.inf,
    ):
        self.X = (X.toarray() if sparse.issparse(X) else X).astype(np.float64)
        self.targets = np.eye(y.max() + 1)[y] if y.max() > 1 else np.column_stack((1 - y, y))
        self.shape = (self.targets.shape[1] if y.max() > 1 else 1, X.shape[1])
        self.l1_ratio = l1_ratio
        self.weight = np.ones(len(y)) if sample_weight is None else 1.0 * sample_weight
        self.offset = np.reshape(offset, (-1, 1))
        self.fit_intercept = fit_intercept
        self.factors = np.broadcast_to(penalty_factor, self.shape)
        self.lower = np.broadcast_to(lower_bounds, self.shape)
        self.upper = np.broadcast_to(upper_bounds, self.shape)

    def evaluate_loss(self, coef, intercepts):
        """Return the summed loss and its gradient with respect to the logits."""
        logits = self.X @ coef.T + intercepts + self.offset
        if self.shape[0] == 1:
            logits = np.column_stack((np.zeros(len(logits)), logits))
        log_probabilities = log_softmax(logits, axis=1)
        residuals = self.weight[:, None] * (np.exp(log_probabilities) - self.targets)
        loss = -self.weight @ (self.targets * log_probabilities).sum(axis=1)
        return loss, residuals[:, -self.shape[0] :]

    def compute_objective(self, C, coef, intercepts):
        coef = coef.reshape(self.shape)
        terms = self.l1_ratio * np.abs(coef) + (1 - self.l1_ratio) / 2 * coef**2
        return self.evaluate_loss(coef, intercepts)[0] + (self.factors * terms).sum() / C

    def compute_minimum(self, C, coef, intercepts):
        """Start from the given point. Splitting coefficients by sign makes the problem smooth."""
        size = self.factors.size
        l1 = self.l1_ratio / C * self.factors
        l2 = (1 - self.l1_ratio) / C * self.factors

        def evaluate(variables):
            positive, negative = variables[: 2 * size].reshape(2, *self.shape)
            coef = positive - negative
            loss, residuals = self.evaluate_loss(coef, variables[2 * size :])
            gradient = residuals.T @ self.X + l2 * coef
            penalty = (l1 * (positive + negative) + l2 / 2 * coef**2).sum()
            parts = (l1 + gradient, l1 - gradient, residuals.sum(axis=0))
            return loss + penalty, np.concatenate(parts, axis=None)

        def join(positive, negative, intercepts):
            return np.concatenate((positive.clip(0), negative.clip(0), intercepts), axis=None)

        limits = np.full(self.shape[0], np.inf if self.fit_intercept else 0.0)
        bounds = optimize.Bounds(
            join(self.lower, -self.upper, -limits), join(self.upper, -self.lower, limits)
        )
        options = {"ftol": 1e-13, "gtol": 0, "maxiter": 300}
        start = join(coef, -coef, intercepts)
        return optimize.minimize(evaluate, start, jac=True, bounds=bounds, options=options).fun

    def assert_optimal(self, Cs, coefs, intercepts, tol=1e-6):
        for C, coef, intercept in zip(Cs, coefs, intercepts, strict=True):
            assert (self.lower <= coef).all()
            assert (coef <= self.upper).all()
            assert self.fit_intercept or not np.any(intercept)
            minimum = self.compute_minimum(C, coef, intercept)
            assert self.compute_objective(C, coef, intercept) <= minimum * (1 + tol), f"C={C}"
