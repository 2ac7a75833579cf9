"""The linear model's passes over X: `loss_and_grad` on the caller's matrix, and `Objective`."""

from functools import lru_cache, partial
from itertools import cycle

import numpy as np
import pytest
import scipy.sparse as sp

import fastlogit as fl
from bench.baselines.objectives import OBJECTIVE_BUILDERS
from bench.harness.bandwidth import measure_bandwidth
from bench.harness.cache import load_workload
from bench.harness.implementations import BACKENDS, DTYPES, FAST_BACKENDS, make_params
from bench.harness.reference import assert_matches_reference
from bench.harness.report import format_target
from bench.harness.thread_pools import apply_fastest_limits
from bench.harness.timing import Target
from bench.workloads import UNUSUAL_SHAPES

DENSE_WORKLOADS = {"dense", "table_of_3", "table_of_5000", "fortran"}
LOSS_AND_GRAD_TARGETS = {
    "ctr": Target(3, 2.5),
    "text": Target(2, 2),
    "wide": Target(2, 2),
    "dense": Target(3, 2.5),
    "small": Target(1, 1),
}
# For the C backend. The target for an unusual shape is 1.
OBJECTIVE_TARGETS = {
    "float64": {"ctr": 4, "collisions": 4, "text": 2, "imdb": 2, "wide": 2, "dense": 4},
    "float32": {"ctr": 3, "collisions": 3, "text": 2, "imdb": 2, "wide": 2, "dense": 4},
}
MAIN_WORKLOADS = list(OBJECTIVE_TARGETS["float64"])
MAX_NUMBA_SLOWDOWN = 1.3
EVALUATION_COUNT = 30  # typical of an L-BFGS fit


def list_peers(workload):
    peers = ["torch", "torch_compile", "tabmat", "sklearn", "numpy"]
    return [*peers, "jax"] if workload in DENSE_WORKLOADS else peers


@lru_cache(maxsize=1)
def make_coef_vectors(bench_config, workload, dtype):
    """Return three vectors, scaled so that the logits are of order 1."""
    X = load_workload(bench_config, workload, dtype).X
    values = X.data if sp.issparse(X) else X.ravel(order="K")
    row_norm = np.linalg.norm(values) / np.sqrt(X.shape[0])
    return list((np.random.default_rng(1).normal(size=(3, X.shape[1])) / row_norm).astype(dtype))


def cycle_arguments(function, vectors):
    """Pass a different vector in each call, so that no implementation can reuse a result."""
    get_next_vector = cycle(vectors).__next__
    return lambda: function(get_next_vector())


def build_objective(implementation, X, y, threads):
    if implementation in BACKENDS:
        return fl.Objective(X, y)
    return OBJECTIVE_BUILDERS[implementation](X, y, threads).loss_and_grad


def measure_and_check(timer, function, vectors, reference_function):
    call = cycle_arguments(function, vectors)
    with apply_fastest_limits(timer.result.implementation, call):
        timer.measure(call)
    w = vectors[0]
    assert_matches_reference(
        timer.result.case, function(w), partial(reference_function, w), w.dtype.name
    )


@pytest.mark.parametrize(
    "workload, dtype, implementation",
    [
        param
        for workload in LOSS_AND_GRAD_TARGETS
        for dtype in DTYPES
        for param in make_params(workload, dtype, peers=["numpy", "sklearn"])
    ],
)
def test_loss_and_grad(timer, bench_config, workload, dtype, implementation):
    X, y = load_workload(bench_config, workload, dtype)

    def call_fastlogit(w):
        return fl.loss_and_grad(w, X, y)

    function = call_fastlogit
    if implementation not in BACKENDS:
        function = build_objective(implementation, X, y, bench_config.threads)
    timer.result.target = LOSS_AND_GRAD_TARGETS[workload]
    vectors = make_coef_vectors(bench_config, workload, dtype)
    measure_and_check(timer, function, vectors, call_fastlogit)


@pytest.mark.parametrize(
    "workload, dtype, implementation",
    [
        param
        for workload in [*MAIN_WORKLOADS, *UNUSUAL_SHAPES]
        for dtype in DTYPES
        for param in make_params(
            workload, dtype, peers=list_peers(workload), quick=workload in MAIN_WORKLOADS
        )
    ],
)
def test_objective_call(timer, bench_config, workload, dtype, implementation):
    X, y = load_workload(bench_config, workload, dtype)
    objective = build_objective(implementation, X, y, bench_config.threads)
    speedup = OBJECTIVE_TARGETS[dtype].get(workload, 1)
    timer.result.target = Target(speedup, round(speedup / MAX_NUMBA_SLOWDOWN, 2))
    vectors = make_coef_vectors(bench_config, workload, dtype)
    measure_and_check(timer, objective, vectors, lambda w: fl.loss_and_grad(w, X, y))
    if implementation in FAST_BACKENDS and workload in MAIN_WORKLOADS:
        bandwidth = measure_bandwidth(bench_config.threads)
        utilization = objective.nbytes / timer.result.seconds / bandwidth
        timer.result.note = f"{utilization:.0%} of {bandwidth / 1e9:.0f} GB/s"


@pytest.mark.parametrize(
    "workload, dtype, implementation",
    [
        param
        for workload in MAIN_WORKLOADS
        for dtype in DTYPES
        # Without JAX and torch.compile, whose set-up would include compilation.
        for param in make_params(
            workload,
            dtype,
            peers=["torch", "tabmat", "sklearn", "numpy"],
            backends=FAST_BACKENDS,
            quick=False,
        )
    ],
)
def test_objective_total(timer, bench_config, workload, dtype, implementation):
    """The set-up followed by `EVALUATION_COUNT` calls."""
    X, y = load_workload(bench_config, workload, dtype)
    vectors = make_coef_vectors(bench_config, workload, dtype)
    build = partial(build_objective, implementation, X, y, bench_config.threads)

    def build_and_evaluate():
        objective = build()
        for index in range(EVALUATION_COUNT - 1, 0, -1):
            objective(vectors[index % len(vectors)])
        return objective(vectors[0])

    one_call = cycle_arguments(build(), vectors)
    with apply_fastest_limits(implementation, one_call):
        expected_seconds = EVALUATION_COUNT * timer.measure_baseline(one_call)
        actual = timer.measure(build_and_evaluate, expected_seconds)
    reference_call = partial(fl.loss_and_grad, vectors[0], X, y)
    assert_matches_reference(timer.result.case, actual, reference_call, dtype)


@pytest.mark.parametrize(
    "workload, dtype, implementation",
    [
        param
        for workload in [*MAIN_WORKLOADS, *UNUSUAL_SHAPES]
        if workload not in DENSE_WORKLOADS
        for dtype in DTYPES
        for param in make_params(
            workload,
            dtype,
            peers=["scipy"],
            backends=FAST_BACKENDS,
            quick=workload in MAIN_WORKLOADS and dtype == "float64",
        )
    ],
)
def test_objective_setup(timer, bench_config, workload, dtype, implementation):
    """`Objective(X, y)` against SciPy's transpose, which is the set-up of the fastest peers."""
    X, y = load_workload(bench_config, workload, dtype)
    timer.result.target = Target(2, 2)
    if implementation == "scipy":
        timer.measure(lambda: X.T.tocsr())
        return
    objective = timer.measure(lambda: fl.Objective(X, y))
    relative_size = objective.nbytes / (X.data.nbytes + X.indices.nbytes + X.indptr.nbytes)
    timer.result.note = f"{relative_size:.2f} of the CSR bytes"
    w = make_coef_vectors(bench_config, workload, dtype)[0]
    reference_call = partial(fl.loss_and_grad, w, X, y)
    assert_matches_reference(timer.result.case, objective(w), reference_call, dtype)


@pytest.mark.parametrize(
    "workload, dtype, implementation",
    [
        param
        for workload in MAIN_WORKLOADS
        for dtype in DTYPES
        for param in make_params(
            workload, dtype, peers=list_peers(workload), quick=dtype == "float64"
        )
    ],
)
def test_hessp(timer, bench_config, workload, dtype, implementation):
    X, y = load_workload(bench_config, workload, dtype)
    vectors = make_coef_vectors(bench_config, workload, dtype)
    w = vectors[-1]
    if implementation in BACKENDS:
        objective = fl.Objective(X, y)
        hessp = partial(objective.hessp, w)
    else:
        hessp = OBJECTIVE_BUILDERS[implementation](X, y, bench_config.threads).make_hessp(w)
    measure_and_check(timer, hessp, vectors, lambda v: fl.Objective(X, y).hessp(w, v))
    if implementation in FAST_BACKENDS:
        ratio = timer.result.seconds / timer.measure_baseline(cycle_arguments(objective, vectors))
        timer.result.note = f"{ratio:.2f} of objective(w) {format_target('at most 1', ratio <= 1)}"


@pytest.mark.parametrize(
    "n_classes, implementation",
    [
        param
        for n_classes in (3, 20, 100)
        for param in make_params(n_classes, peers=["scipy"], backends=FAST_BACKENDS)
    ],
)
def test_multiclass_objective(timer, bench_config, n_classes, implementation):
    """On `text`. SciPy computes only the two sparse products, without the softmax between them."""
    X = load_workload(bench_config, "text").X
    rng = np.random.default_rng(0)
    coef = rng.normal(size=(X.shape[1], n_classes))
    if implementation == "scipy":
        timer.measure(lambda: X.T @ (X @ coef))
        return
    build = partial(fl.Objective, X, rng.integers(n_classes, size=X.shape[0]), n_classes=n_classes)
    actual = timer.measure(partial(build(), coef))
    assert_matches_reference(timer.result.case, actual, lambda: build()(coef))


@pytest.mark.parametrize("implementation", FAST_BACKENDS)
def test_row_scaling(timer, bench_config, implementation):
    """Ten times the rows of `text` should take ten times as long."""
    X, y = load_workload(bench_config, "tenfold")
    vectors = make_coef_vectors(bench_config, "tenfold", "float64")
    measure_and_check(timer, fl.Objective(X, y), vectors, lambda w: fl.loss_and_grad(w, X, y))
    text_objective = fl.Objective(*load_workload(bench_config, "text"))
    ratio = timer.result.seconds / timer.measure_baseline(cycle_arguments(text_objective, vectors))
    timer.result.note = f"{ratio:.1f}x the time of text (target 10)"
