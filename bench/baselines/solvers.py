"""The peers' solvers. Each gets the same X, and any conversion that it needs is part of its fit.

A solver is `solve(X, y, problem, effort, **options)`, where `effort` is a tolerance or, for SGD, a
number of epochs. Iteration limits are so high that only `effort` ends a fit.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
import scipy.sparse as sp

from bench.harness.problems import MAX_HESSIAN_FEATURES, LinearModel, Problem
from bench.harness.thread_pools import limit_to_one_thread
from bench.workloads import MULTICLASS_WORKLOADS, Matrix

Options = dict[str, Any]


def _to_spmatrix(X: Matrix) -> Any:
    """Several peers predate SciPy's sparse arrays. The conversion copies nothing."""
    return sp.csr_matrix(X) if sp.issparse(X) else X


def _fit_sklearn(
    X: Matrix,
    y: np.ndarray,
    problem: Problem,
    tol: float,
    serial_pool: str | None = None,
    **options: Any,
) -> LinearModel:
    from sklearn.linear_model import LogisticRegression

    model = LogisticRegression(
        C=problem.C,
        l1_ratio=1.0 if problem.kind == "l1" else 0.0,
        fit_intercept=problem.fit_intercept,
        random_state=0,
    )
    with limit_to_one_thread("sklearn", serial_pool):
        model.set_params(tol=tol, max_iter=100_000, **options).fit(X, y)
    return LinearModel(model.coef_, model.intercept_)


def _fit_snapml(X: Matrix, y: np.ndarray, problem: Problem, tol: float, dual: bool) -> LinearModel:
    from snapml import LogisticRegression

    model = LogisticRegression(
        regularizer=1 / problem.C,
        dual=dual,
        tol=tol,
        max_iter=100_000,
        n_jobs=problem.config.threads,
    )
    model.fit(_to_spmatrix(X), y)
    return LinearModel(model.coef_)


def _fit_liblinear(
    X: Matrix, y: np.ndarray, problem: Problem, tol: float, solver: int
) -> LinearModel:
    from liblinear.liblinearutil import train

    n_samples, n_features = X.shape
    if not sp.issparse(X):  # its own conversion of an array is a Python loop over the elements
        indices = np.tile(np.arange(n_features, dtype=np.int32), n_samples)
        indptr = np.arange(n_samples + 1, dtype=np.int32) * n_features
        X = sp.csr_array((X.ravel(), indices, indptr), shape=X.shape)
    X = X.astype(np.float64, copy=False)  # the only dtype that it reads
    threads = "" if solver == 7 else f"-m {problem.config.threads}"  # the dual solver is serial
    model = train(y, _to_spmatrix(X), f"-q -s {solver} -c {problem.C} -e {tol} {threads}")
    sign = 1.0 if model.get_labels()[0] == 1 else -1.0
    return LinearModel(sign * np.ctypeslib.as_array(model.w, (n_features,)))


def _fit_glum(
    X: Matrix, y: np.ndarray, problem: Problem, tol: float, solver: str, serial_pool: str | None
) -> LinearModel:
    from glum import GeneralizedLinearRegressor

    model = GeneralizedLinearRegressor(
        family="binomial", alpha=1 / (problem.C * len(y)), l1_ratio=0, fit_intercept=False
    )
    model.set_params(solver=solver, gradient_tol=tol, max_iter=100_000)
    with limit_to_one_thread("glum", serial_pool):
        return LinearModel(model.fit(_to_spmatrix(X), y).coef_)


def _fit_cyanure(
    X: Matrix, y: np.ndarray, problem: Problem, tol: float, solver: str
) -> LinearModel:
    from cyanure.estimators import Classifier

    model = Classifier(
        loss="logistic",
        lambda_1=1 / (problem.C * len(y)),
        fit_intercept=False,
        solver=solver,
        tol=tol,
        max_iter=5_000,
        n_threads=problem.config.threads,
        verbose=False,
    )
    model.fit(_to_spmatrix(X), 2 * y - 1)
    return LinearModel(model.coef_)


def _fit_skglm(X: Matrix, y: np.ndarray, problem: Problem, tol: float) -> LinearModel:
    from skglm import SparseLogisticRegression

    alpha = 1 / (problem.C * len(y))
    # Its tolerance applies to the gradient of the mean loss, whose natural unit is alpha.
    model = SparseLogisticRegression(alpha, tol=tol * alpha, max_iter=1_000, fit_intercept=False)
    return LinearModel(model.fit(_to_spmatrix(X), y).coef_)


def _fit_sgd_classifier(
    X: Matrix,
    y: np.ndarray,
    problem: Problem,
    epochs: int,
    standardize: bool = False,
    average_after_first_epoch: bool = False,
    **options: Any,
) -> LinearModel:
    from sklearn.linear_model import SGDClassifier

    if standardize:
        mean = X.mean(axis=0)
        X = X - mean
        std = np.sqrt(np.einsum("ij,ij->j", X, X) / len(y))
        X /= std
    if average_after_first_epoch and epochs > 1:
        options["average"] = len(y)
    model = SGDClassifier(
        "log_loss", alpha=1 / (problem.C * len(y)), max_iter=epochs, tol=None, random_state=0
    )
    model.set_params(**options).fit(X, y)
    if not standardize:
        return LinearModel(model.coef_, model.intercept_)
    coef = model.coef_[0] / std
    return LinearModel(coef, model.intercept_ - coef @ mean)


def _list_sgd_variants(X: Matrix) -> list[Options]:
    """Step sizes around 1 / ‖row‖², with and without averaging, and the decaying schedules."""
    standardize = not sp.issparse(X)  # SGD is not practical on an unscaled table
    squared_row_norm = X.shape[1] if standardize else X.data @ X.data / X.shape[0]

    def vary_step_size(relative_sizes: list[float], **options: Any) -> list[Options]:
        step_sizes = (float(f"{size / squared_row_norm:.2g}") for size in relative_sizes)
        return [{"learning_rate": "constant", "eta0": eta0, **options} for eta0 in step_sizes]

    variants: list[Options] = [
        *vary_step_size([0.3, 1, 0.1, 3, 0.03], average=True),
        *vary_step_size([0.3, 1, 0.1], average_after_first_epoch=True),
        *vary_step_size([0.1, 0.3, 0.03, 1, 0.01]),
        *vary_step_size([3, 10], learning_rate="invscaling", power_t=0.25),
        {"learning_rate": "optimal"},
        {"learning_rate": "optimal", "average_after_first_epoch": True},
    ]
    return [options | {"standardize": True} for options in variants] if standardize else variants


SOLVERS: dict[str, Callable[..., LinearModel]] = {
    "snapml": _fit_snapml,
    "glum": _fit_glum,
    "liblinear": _fit_liblinear,
    "sklearn": _fit_sklearn,
    "cyanure": _fit_cyanure,
    "skglm": _fit_skglm,
    "sklearn_sgd": _fit_sgd_classifier,
}
_L1_OPTIONS = {"liblinear": {"solver": 6}, "sklearn": {"solver": "liblinear"}, "skglm": {}}


def list_variants(peer: str, problem: Problem) -> list[Options]:
    """The likely fastest variant is first, because its time sets the timeout of the others."""
    X = problem.load_training_data().X
    if problem.kind == "held_out":
        return _list_sgd_variants(X)
    if problem.kind == "l1":
        return [_L1_OPTIONS[peer]]
    # With a sparse X, BLAS operates only on vectors and is fastest on one thread.
    serial_pools = ["blas"] if sp.issparse(X) else ["openmp", "blas", None]

    def vary_serial_pool(*solvers: str) -> list[Options]:
        return [{"solver": name, "serial_pool": pool} for name in solvers for pool in serial_pools]

    def vary_hessian_solver(solver: str) -> list[Options]:
        return vary_serial_pool(solver) if X.shape[1] <= MAX_HESSIAN_FEATURES else []

    l2_variants: dict[str, list[Options]] = {
        "snapml": [{"dual": True}, {"dual": False}],
        "glum": vary_hessian_solver("irls-ls") + vary_serial_pool("lbfgs"),
        "liblinear": [{"solver": 0}, {"solver": 7}],
        "sklearn": [
            *vary_hessian_solver("newton-cholesky"),
            {"solver": "liblinear", "dual": True},
            *vary_serial_pool("newton-cg", "lbfgs"),
            *({"solver": solver} for solver in ("liblinear", "sag", "saga")),
        ],
        "cyanure": [{"solver": "qning-miso"}, {"solver": "catalyst-miso"}],
    }
    if problem.workload in MULTICLASS_WORKLOADS:  # LIBLINEAR has no softmax loss
        return [options for options in l2_variants[peer] if options["solver"] != "liblinear"]
    return l2_variants[peer]
