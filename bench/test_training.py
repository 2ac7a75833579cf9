"""Whole calls of the estimators, against peers that are tuned to just solve the same problem."""

import math
from functools import cache, partial

import numpy as np
import pytest

import fastlogit as fl
from bench.baselines.solvers import SOLVERS
from bench.harness import tuning
from bench.harness.cache import load_workload
from bench.harness.implementations import BACKENDS, DTYPES, FAST_BACKENDS, make_params
from bench.harness.problems import LinearModel, Problem
from bench.harness.reference import assert_close
from bench.harness.report import format_duration, format_target
from bench.harness.timing import Target
from bench.workloads import CLICK_WORKLOADS, make_ctr

SGD_TARGETS = {"ctr": 5, "collisions": 5, "text": 2, "dense": 2, "imdb": 2}
SMALL_TABLES = ["iris", "wine"]


def is_quick(workload, dtype):
    return workload in ("text", "dense") and dtype == "float64"


def list_l2_peers(workload):
    """The likely fastest peer is first, because its time sets the timeout of the others."""
    if workload in ("ctr", "text"):
        return ["snapml", "liblinear", "sklearn", "cyanure", "glum"]
    return ["sklearn", "liblinear", "glum", "snapml", "cyanure"]


def fit_exact(X, y, problem):
    l1_ratio = 1.0 if problem.kind == "l1" else 0.0
    model = fl.LogisticRegression(
        C=problem.C, l1_ratio=l1_ratio, fit_intercept=problem.fit_intercept
    )
    model.fit(X, y)
    return LinearModel(model.coef_, model.intercept_)


def fit_sgd(X, y, problem, epochs, **options):
    options = {"alpha": 1 / (problem.C * len(y)), **options}
    model = fl.LogisticSGD(max_iter=epochs, tol=None, random_state=0, **options).fit(X, y)
    return LinearModel(model.coef_, model.intercept_)


@cache
def find_min_sgd_epochs(problem):
    """Not cached on disk, since it changes with the code. All backends take the same steps."""
    with fl.config_context(backend="auto", threads=problem.config.threads):
        fit_sgd(*problem.load_training_data(), problem, 1)  # compiles, outside the timeout
        timeout = 5.0 if problem.config.is_full_size else 0.3
        return tuning.find_min_effort(problem, partial(tuning.run_trial, problem, fit_sgd), timeout)


def measure_peer_fit(timer, problem, peer):
    options, trial = tuning.tune_peer(peer, problem)
    if trial.effort is None:
        timer.result.note = f"did not converge in {format_duration(trial.seconds)}"
        return None
    effort = {"epochs" if problem.kind == "held_out" else "tol": trial.effort}
    timer.result.note = " ".join(f"{name}={value}" for name, value in (options | effort).items())
    solve = partial(SOLVERS[peer], **options)
    tuning.warm_up(problem, solve)
    fit = partial(solve, *problem.load_training_data(), problem, trial.effort)
    return timer.measure(fit, trial.seconds)


def measure_fastlogit_fit(timer, problem, backend):
    fit = partial(fit_exact, *problem.load_training_data(), problem)
    if problem.kind == "held_out":
        epochs, seconds = find_min_sgd_epochs(problem)
        assert epochs is not None, f"did not converge in {format_duration(seconds)}"
        timer.result.note = f"epochs={epochs}"
        fit = partial(fit_sgd, *problem.load_training_data(), problem, epochs)
    if backend != "fl_reference":
        return timer.measure(fit)
    if problem.kind == "held_out":
        tuning.warm_up(problem, fit_sgd)
    else:
        tuning.warm_up(problem, lambda X, y, problem, _: fit_exact(X, y, problem))
    return timer.measure(fit, expected_seconds=math.inf)


def measure_fit(timer, problem, implementation):
    if implementation in BACKENDS:
        model = measure_fastlogit_fit(timer, problem, implementation)
        max_gap = problem.max_gap
    else:
        model = measure_peer_fit(timer, problem, implementation)
        # A peer's threads race, so the tolerance that sufficed in tuning may now fall just short.
        max_gap = 5 * problem.max_gap
    if model is not None:
        gap = problem.compute_gap(model)
        assert gap <= max_gap, f"the score is {gap:.1e} above the optimum"
        assert problem.kind == "held_out" or gap > -1e-7, f"the optimum is {-gap:.1e} too high"


@pytest.mark.parametrize(
    "workload, dtype, implementation",
    [
        param
        for workload in ("ctr", "text", "dense", "imdb", "a9a")
        for dtype in DTYPES
        for param in make_params(
            workload, dtype, peers=list_l2_peers(workload), quick=is_quick(workload, dtype)
        )
    ]
    + make_params("small", "float64", peers=["sklearn"]),
)
def test_fit_l2(timer, bench_config, workload, dtype, implementation):
    timer.result.target = Target(1, 1) if workload == "small" else Target(2, 2)
    measure_fit(timer, Problem(bench_config, workload, "l2", dtype), implementation)


@pytest.mark.parametrize(
    "workload, kind, implementation",
    [
        param
        for case in [
            *((workload, "intercept") for workload in SMALL_TABLES),
            ("digits", "intercept"),
            ("digits", "l2"),
            ("topics", "l2"),
        ]
        for param in make_params(*case, peers=["sklearn"], quick=False)
    ],
)
def test_fit_multinomial(timer, bench_config, workload, kind, implementation):
    timer.result.target = Target(1, 1) if workload in SMALL_TABLES else Target(3, 3)
    measure_fit(timer, Problem(bench_config, workload, kind), implementation)


@pytest.mark.full_only
@pytest.mark.parametrize("implementation", [*BACKENDS, "liblinear", "sklearn", "skglm"])
@pytest.mark.parametrize("workload", ["text", "imdb"])
def test_fit_l1(timer, bench_config, workload, implementation):
    timer.result.target = Target(2, 2)
    measure_fit(timer, Problem(bench_config, workload, "l1"), implementation)


@pytest.mark.parametrize(
    "workload, dtype, implementation",
    [
        param
        for workload in SGD_TARGETS
        for dtype in DTYPES
        for param in make_params(
            workload, dtype, peers=["sklearn_sgd"], quick=is_quick(workload, dtype)
        )
    ],
)
def test_sgd_to_target_loss(timer, bench_config, workload, dtype, implementation):
    timer.result.target = Target(SGD_TARGETS[workload], SGD_TARGETS[workload])
    measure_fit(timer, Problem(bench_config, workload, "held_out", dtype), implementation)


SGD_PASS_OPTIONS = {
    "fixed_alpha": {},
    "auto_alpha": {"alpha": "auto"},  # also searches for alpha, which SGDClassifier does not
    "batch8192": {"batch_size": 8192},
    "batch1": {"batch_size": 1},
}


def get_sgd_pass_target(workload, variant):
    if variant == "auto_alpha":
        return None
    if variant == "batch1":
        return Target(1, 1)
    return Target(5, 5) if workload in CLICK_WORKLOADS else Target(3, 3)


@pytest.mark.parametrize(
    "workload, dtype, variant, implementation",
    [
        param
        for workload in SGD_TARGETS
        for dtype in DTYPES
        for variant in SGD_PASS_OPTIONS
        for param in make_params(
            workload,
            dtype,
            variant,
            peers=["sklearn_sgd"],
            backends=FAST_BACKENDS,
            quick=is_quick(workload, dtype),
        )
    ],
)
def test_sgd_pass(timer, bench_config, workload, dtype, variant, implementation):
    """A whole `fit` of one epoch, with its input checks and set-up."""
    problem = Problem(bench_config, workload, "held_out", dtype)
    if implementation in BACKENDS:
        solve = partial(fit_sgd, **SGD_PASS_OPTIONS[variant])
    else:  # its cheapest epoch: no averaging and no schedule
        solve = partial(SOLVERS[implementation], learning_rate="constant", eta0=1e-4)
    model = timer.measure(partial(solve, *problem.load_training_data(), problem, 1))
    timer.result.target = get_sgd_pass_target(workload, variant)
    assert math.isfinite(problem.compute_score(model))


@pytest.mark.full_only
@pytest.mark.parametrize("implementation", FAST_BACKENDS)
def test_intercept_access(timer, implementation):
    """`partial_fit` on 1,000 rows of 2**24 features, with and without reading `intercept_`."""
    rng = np.random.default_rng(0)
    X = make_ctr(rng, scale=0.001, n_features=2**24)
    y = rng.integers(2, size=X.shape[0])
    model = fl.LogisticSGD(1e-4, random_state=0)
    update_seconds = timer.measure_baseline(lambda: model.partial_fit(X, y))
    intercept = timer.measure(lambda: model.partial_fit(X, y).intercept_)
    ratio = timer.result.seconds / update_seconds
    target = format_target("at most 1.2", ratio <= 1.2)
    timer.result.note = f"{ratio:.2f}x the time of the update alone {target}"
    assert np.isfinite(intercept).all()


@pytest.mark.parametrize("implementation", [*BACKENDS, "sklearn"])
@pytest.mark.parametrize("rows", ["all_rows", "one_row"])
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("workload", ["ctr", "text", "dense"])
def test_predict_proba(timer, bench_config, workload, dtype, rows, implementation):
    X, y = load_workload(bench_config, workload, dtype)
    model = fastlogit_model = fl.LogisticRegression(C=0.01).fit(X[:500], y[:500])
    if implementation == "sklearn":
        from sklearn.linear_model import LogisticRegression

        model = LogisticRegression(max_iter=1).fit(X[:500], y[:500])
        model.coef_ = fastlogit_model.coef_.astype(dtype)  # or it would upcast X
        model.intercept_ = fastlogit_model.intercept_.astype(dtype)
    X = X[:1] if rows == "one_row" else X
    timer.result.target = Target(3, 3) if rows == "one_row" else Target(2, 2)
    actual = timer.measure(partial(model.predict_proba, X))
    with fl.config_context(backend="numpy"):
        assert_close(actual, fastlogit_model.predict_proba(X), dtype)
