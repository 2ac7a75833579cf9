"""Fits on a Dask cluster of `--threads` workers, on data that is already in their memory."""

from functools import partial

import pytest

pytest.importorskip("distributed", reason="dask is not installed")
import fastlogit as fl
from bench.baselines.dask_solvers import fit_dask_glm, tune_dask_glm
from bench.harness.dask_cluster import count_traffic, scatter_rows, start_cluster
from bench.harness.implementations import BACKENDS, FAST_BACKENDS, make_params
from bench.harness.problems import LinearModel, Problem
from bench.harness.report import format_duration, format_target
from bench.harness.timing import Target

pytestmark = pytest.mark.child_process

MAX_OVERHEAD_RATIO = 2


@pytest.fixture(scope="module")
def client(pytestconfig):
    with start_cluster(pytestconfig.option.threads) as client:
        yield client


def scatter_training_data(client, problem):
    return [scatter_rows(client, array) for array in problem.load_training_data()]


def fit_fastlogit(X, y, problem, **options):
    return fl.LogisticRegression(C=problem.C, fit_intercept=False, **options).fit(X, y)


@pytest.mark.parametrize(
    "workload, implementation", make_params("dense", peers=["dask_glm"], backends=FAST_BACKENDS)
)
def test_dask_fit(timer, bench_config, client, workload, implementation):
    problem = Problem(bench_config, workload, "l2")
    X, y = scatter_training_data(client, problem)
    timer.result.target = Target(3, 3)
    if implementation in BACKENDS:
        model = LinearModel(timer.measure(partial(fit_fastlogit, X, y, problem)).coef_)
    else:
        options, trial = tune_dask_glm(client, X, y, problem)
        if trial.effort is None:
            timer.result.note = "did not converge"
            return
        options |= {"tol": trial.effort}
        timer.result.note = " ".join(f"{name}={value}" for name, value in options.items())
        model = timer.measure(partial(fit_dask_glm, X, y, problem, **options), trial.seconds)
    assert problem.compute_gap(model) <= problem.max_gap


@pytest.mark.parametrize("workload, implementation", make_params("ctr", backends=FAST_BACKENDS))
def test_dask_overhead(timer, bench_config, client, workload, implementation):
    problem = Problem(bench_config, workload, "l2")
    local_fit = partial(fit_fastlogit, *problem.load_training_data(), problem)
    local_seconds = timer.measure_baseline(local_fit)
    model = timer.measure(partial(fit_fastlogit, *scatter_training_data(client, problem), problem))
    ratio = timer.result.seconds / local_seconds
    target = format_target(f"at most {MAX_OVERHEAD_RATIO}", ratio <= MAX_OVERHEAD_RATIO)
    timer.result.note = f"{ratio:.2f}x the {format_duration(local_seconds)} of one process {target}"
    assert problem.compute_gap(LinearModel(model.coef_)) <= problem.max_gap


def format_traffic(task_count, bytes_received, bytes_sent):
    return f"{task_count:.1f} tasks, {bytes_received:,.0f} bytes in, {bytes_sent:,.0f} bytes out"


@pytest.mark.full_only
@pytest.mark.parametrize("implementation", ["fl_c"])
@pytest.mark.parametrize("workload", ["ctr", "text", "dense"])
def test_dask_traffic(timer, bench_config, client, workload, implementation):
    """Counts for one worker, without timing: a whole fit minus a fit of no iterations."""
    problem = Problem(bench_config, workload, "l2")
    X, y = scatter_training_data(client, problem)
    initial_counts = count_traffic(client)
    fit_fastlogit(X, y, problem, max_iter=0)
    counts_before_fit = count_traffic(client)
    setup_counts = counts_before_fit - initial_counts
    n_iter = fit_fastlogit(X, y, problem).n_iter_[0]
    iteration_counts = (count_traffic(client) - counts_before_fit - setup_counts) / n_iter
    timer.result.note = (
        f"set-up: {format_traffic(*setup_counts)}; "
        f"each of {n_iter} iterations: {format_traffic(*iteration_counts)}"
    )
    max_bytes = 3 * 8 * X.shape[1] + 1e6
    assert iteration_counts[1:].max() < max_bytes, "an iteration transferred over three vectors"
