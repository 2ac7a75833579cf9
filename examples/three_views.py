"""Train a linear model under three views of its loss, and get the same coefficients from each.

docs/math.md derives the views. Run: python examples/three_views.py
"""

from collections.abc import Callable

import numpy as np
from scipy.optimize import minimize

import fastlogit as fl

rng = np.random.default_rng(0)
X = rng.normal(size=(500, 3))
t = (rng.random(500) < fl.sigmoid(X @ [2.0, -1.0, 0.5])).astype(float)  # in {0, 1}
y = 2 * t - 1  # in {-1, +1}


def compute_logistic_loss(w: np.ndarray) -> float:
    return fl.softplus(-y * (X @ w)).mean()


def compute_negative_log_likelihood(w: np.ndarray) -> float:
    z = X @ w
    return -(t * fl.log_sigmoid(z) + (1 - t) * fl.log_sigmoid(-z)).mean()


def compute_cross_entropy(w: np.ndarray) -> float:
    z = X @ w
    return fl.cross_entropy([t, 1 - t], [fl.sigmoid(z), fl.sigmoid(-z)], axis=0).mean()


def fit_coefficients(loss: Callable, jac: bool | str) -> np.ndarray:
    return minimize(loss, np.zeros(3), jac=jac, tol=1e-8).x


def main() -> None:
    # Each view is differentiated numerically, so the three share no formula for the gradient.
    views = (compute_logistic_loss, compute_negative_log_likelihood, compute_cross_entropy)
    coefficients = {
        view.__name__.removeprefix("compute_"): fit_coefficients(view, jac="3-point")
        for view in views
    }
    coefficients["fl.loss_and_grad"] = fit_coefficients(
        lambda w: fl.loss_and_grad(w, X, y), jac=True
    )
    for name, w in coefficients.items():
        print(f"{name + ':':25}", *(f"{value:10.6f}" for value in w))


if __name__ == "__main__":
    main()
