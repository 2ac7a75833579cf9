"""`LogisticSGD` on a Dask cluster of `--threads` workers, against one process and dask-ml."""

import itertools
from functools import partial

import numpy as np
import pytest

pytest.importorskip("distributed", reason="dask is not installed")
from sklearn.metrics import log_loss

import fastlogit as fl
from bench.baselines.dask_incremental import fit_incremental, tune_incremental
from bench.harness.cache import load_workload
from bench.harness.dask_cluster import count_traffic, scatter_rows, start_cluster
from bench.harness.implementations import BACKENDS, FAST_BACKENDS, make_params
from bench.harness.report import format_duration, format_target
from bench.harness.timing import Target
from bench.workloads import Dataset

pytestmark = pytest.mark.child_process

MAX_OVERHEAD_RATIO = 1.5
MAX_LOSS_RATIO = 1.005  # of the held-out loss, over that of the fit in one process
HELD_OUT_FRACTION = 0.1


@pytest.fixture(scope="module")
def client(pytestconfig):
    with start_cluster(pytestconfig.option.threads) as client:
        yield client


def split_workload(config, name):
    X, y = load_workload(config, name)
    stop = int(y.size * (1 - HELD_OUT_FRACTION))
    return Dataset(X[:stop], y[:stop]), Dataset(X[stop:], y[stop:])


def compute_loss(held_out, model):
    return log_loss(held_out.y, model.predict_proba(held_out.X))


def fit_fastlogit(X, y, **options):
    return fl.LogisticSGD(random_state=0, **options).fit(X, y)


@pytest.mark.parametrize("workload, implementation", make_params("ctr", backends=FAST_BACKENDS))
def test_dask_sgd_overhead(timer, bench_config, client, workload, implementation):
    training, held_out = split_workload(bench_config, workload)
    local_seconds = timer.measure_baseline(partial(fit_fastlogit, *training))
    X, y = (scatter_rows(client, array) for array in training)
    model = timer.measure(partial(fit_fastlogit, X, y))
    ratio = timer.result.seconds / local_seconds
    target = format_target(f"at most {MAX_OVERHEAD_RATIO}", ratio <= MAX_OVERHEAD_RATIO)
    timer.result.note = f"{ratio:.2f}x the {format_duration(local_seconds)} of one process {target}"
    max_loss = MAX_LOSS_RATIO * compute_loss(held_out, fit_fastlogit(*training))
    assert compute_loss(held_out, model) <= max_loss


@pytest.mark.parametrize(
    "workload, implementation",
    make_params("ctr", peers=["dask_ml"], backends=FAST_BACKENDS, quick=False),
)
def test_dask_sgd_time_to_loss(timer, bench_config, client, workload, implementation):
    """Both get the penalty of the fit in one process, and the fewest epochs that reach its loss."""
    training, held_out = split_workload(bench_config, workload)
    local_model = fit_fastlogit(*training)
    alpha = local_model.alpha_
    max_loss = MAX_LOSS_RATIO * compute_loss(held_out, local_model)
    X, y = (scatter_rows(client, array) for array in training)
    timer.result.target = Target(5, 5)
    if implementation in BACKENDS:
        for epoch_count in range(1, 10):
            fit = partial(fit_fastlogit, X, y, alpha=alpha, max_iter=epoch_count, tol=None)
            if compute_loss(held_out, fit()) <= max_loss:
                break
        assert compute_loss(held_out, timer.measure(fit)) <= max_loss
        timer.result.note = f"max_iter={epoch_count}"
        return
    bounds = itertools.pairwise(np.cumsum([0, *X.chunks[0]]))
    blocks = [Dataset(training.X[start:stop], training.y[start:stop]) for start, stop in bounds]
    settings = tune_incremental(blocks, alpha, partial(compute_loss, held_out), max_loss)
    timer.result.note = f"{settings.epoch_count} epochs of {settings.options}"
    if settings.loss > max_loss:
        timer.result.note += f" end {settings.loss / max_loss - 1:.2%} above the target loss"
        return
    model = timer.measure(partial(fit_incremental, X, y, settings))
    assert compute_loss(held_out, model) <= max_loss


@pytest.mark.full_only
@pytest.mark.parametrize("implementation", ["fl_c"])
@pytest.mark.parametrize("workload", ["ctr", "text", "dense"])
def test_dask_sgd_traffic(timer, bench_config, client, workload, implementation):
    """Counts for one worker, without timing: a fit of three epochs minus a fit of one."""
    X, y = (scatter_rows(client, array) for array in load_workload(bench_config, workload))
    counts = [count_traffic(client)]
    for epoch_count in 1, 3:
        fit_fastlogit(X, y, alpha=1e-5, max_iter=epoch_count, tol=None)
        counts.append(count_traffic(client))
    short_fit, long_fit = np.diff(counts, axis=0)
    epoch = (long_fit - short_fit) / 2
    template = "{:.1f} tasks, {:,.0f} bytes in, {:,.0f} bytes out"
    timer.result.note = (
        f"set-up: {template.format(*short_fit - epoch)}; each epoch: {template.format(*epoch)}"
    )
    assert epoch[1:].max() < 5 * 8 * X.shape[1] + 1e6, "an epoch transferred over five vectors"
