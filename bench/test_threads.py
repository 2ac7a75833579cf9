"""The speedup from one thread to `--threads`, and the serial fraction that it implies."""

from functools import partial

import numpy as np
import pytest

import fastlogit as fl
from bench.harness.cache import load_workload
from bench.harness.implementations import FAST_BACKENDS, make_params
from bench.harness.problems import Problem
from bench.harness.report import format_target

MAX_SERIAL_FRACTION = 0.05
MIN_SGD_SPEEDUP = 1.7  # on 2 threads


def prepare_objective_call(X, y, C):
    w = np.random.default_rng(0).normal(size=X.shape[1]) / 100
    return partial(fl.Objective(X, y), w)


def prepare_sgd_pass(X, y, C):
    model = fl.LogisticSGD(1 / (C * len(y)), max_iter=1, tol=None, random_state=0)
    return partial(model.fit, X, y)


def prepare_exact_fit(X, y, C):
    return partial(fl.LogisticRegression(C=C).fit, X, y)


OPERATIONS = {
    "objective_call": (prepare_objective_call, ["ctr", "text", "imdb", "wide", "dense"]),
    "sgd_pass": (prepare_sgd_pass, ["ctr", "text", "dense"]),
    "exact_fit": (prepare_exact_fit, ["ctr", "text", "dense"]),
}


def estimate_serial_fraction(speedup, threads):
    """The Karp-Flatt metric: Amdahl's law solved for the serial fraction.

    It also counts load imbalance and contention for memory as serial time.
    """
    return (threads / speedup - 1) / (threads - 1)


@pytest.mark.parametrize(
    "operation, workload, implementation",
    [
        param
        for operation, (_, workloads) in OPERATIONS.items()
        for workload in workloads
        for param in make_params(
            operation, workload, backends=FAST_BACKENDS, quick=workload == "text"
        )
    ],
)
def test_thread_scaling(timer, bench_config, operation, workload, implementation):
    if bench_config.threads == 1:
        pytest.skip("thread scaling needs --threads above 1")
    prepare_call, _ = OPERATIONS[operation]
    X, y = load_workload(bench_config, workload)
    C = Problem(bench_config, workload, "l2").C
    timer.measure(prepare_call(X, y, C))
    with fl.config_context(threads=1):
        speedup = timer.measure_baseline(prepare_call(X, y, C)) / timer.result.seconds
    fraction = estimate_serial_fraction(speedup, bench_config.threads)
    note = f"{speedup:.2f}x the speed of 1 thread"
    if operation == "sgd_pass" and bench_config.threads == 2:
        note += f" {format_target(f'{MIN_SGD_SPEEDUP}', speedup >= MIN_SGD_SPEEDUP)}"
    target = format_target(f"under {MAX_SERIAL_FRACTION:.0%}", fraction < MAX_SERIAL_FRACTION)
    timer.result.note = f"{note}, serial fraction {fraction:.0%} {target}"
