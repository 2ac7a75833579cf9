"""A workload that uses threads in each part of fastlogit and checks its own results."""

import tempfile
from importlib.util import find_spec
from pathlib import Path

import numpy as np
from numpy.testing import assert_allclose
from scipy import sparse

import fastlogit as fl

FAST_BACKENDS = ["c", "numba"] if find_spec("fastlogit._fastlogit_c") else ["numba"]
ROW_COUNT = 20_000  # enough for two threads


def run_on_each_backend(function, *args):
    """One process serves both backends, since its imports cost far more than the workload."""
    results = []
    for backend in FAST_BACKENDS:
        with fl.config_context(backend=backend):
            results.append(function(*args))
    return results


def make_problem(seed):
    rng = np.random.default_rng(seed)
    X = rng.normal(size=(ROW_COUNT, 6))
    w = rng.normal(size=6)
    return w, X, (X @ w + rng.logistic(size=ROW_COUNT) > 0).astype(float)


def check_losses(w, X, y):
    z = np.einsum("ij,j", X, w)  # avoids BLAS, whose pool is not under test
    residuals = (1 / (1 + np.exp(-z)) - y) / len(y)
    expected = np.hstack([np.mean(np.logaddexp(0, z) - y * z), np.einsum("ij,i", X, residuals)])
    assert_allclose(fl.softplus(z), np.logaddexp(0, z), rtol=1e-12)
    assert_allclose(fl.logistic_loss_and_grad(y, z)[1], residuals, rtol=1e-12, atol=1e-18)
    csr = sparse.csr_array(X)
    for result in (fl.loss_and_grad(w, X, y), fl.loss_and_grad(w, csr, y), fl.Objective(csr, y)(w)):
        assert_allclose(np.hstack(result), expected, rtol=1e-12, atol=1e-15)


def check_sgd(w, X, y):
    model = fl.LogisticSGD(alpha=1e-4, max_iter=2, tol=None, random_state=0)
    model.fit(sparse.csr_array(X), y)
    assert fl.loss_and_grad(model.coef_[0], X, y)[0] < fl.loss_and_grad(w, X, y)[0] + 0.01


def check_exact_solver(X, y):
    model = fl.LogisticRegression(C=np.inf, fit_intercept=False).fit(X, y)
    assert_allclose(fl.loss_and_grad(model.coef_[0], X, y)[1], 0, atol=1e-3)


def check_reader():
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory) / "rows.svm"
        path.write_text("".join(f"{row % 2} 1:{row} 3:0.5\n" for row in range(ROW_COUNT)))
        X, y = fl.load_libsvm(path)
    assert (X.sum(), y.sum()) == (ROW_COUNT**2 / 2, ROW_COUNT / 2)


def run_workload_on(w, X, y):
    """Return the name of the backend that ran it."""
    check_losses(w, X, y)
    check_sgd(w, X, y)
    check_exact_solver(X, y)
    check_reader()
    return fl.runtime_info()["backend"]


def run_workload(seed=0):
    return run_workload_on(*make_problem(seed))
