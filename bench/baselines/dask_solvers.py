"""dask-glm's solvers, and their tuning on a running cluster."""

import gc
import signal
import time
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

from bench.baselines.solvers import Options
from bench.harness import tuning
from bench.harness.cache import get_or_compute
from bench.harness.dask_cluster import wait_until_idle
from bench.harness.implementations import get_peer_version
from bench.harness.problems import LinearModel, Problem
from bench.harness.tuning import Trial, TuningResult

# `newton` ignores the penalty and `normalize` changes it, but any fit within `max_gap` counts.
VARIANTS = [
    {"solver": solver, "normalize": normalize}
    for solver in ("newton", "lbfgs", "admm")
    for normalize in (True, False)
]


class _FitTimeout(BaseException):
    """Not an Exception, which Dask might catch."""


@contextmanager
def _limit_time(timeout: float) -> Iterator[None]:
    """A solver that does not converge would otherwise run all its iterations, for many minutes."""

    def raise_timeout(*_: Any) -> None:
        raise _FitTimeout

    previous_handler = signal.signal(signal.SIGALRM, raise_timeout)
    signal.setitimer(signal.ITIMER_REAL, timeout)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, previous_handler)


def fit_dask_glm(
    X: Any, y: Any, problem: Problem, tol: float, solver: str, normalize: bool
) -> LinearModel:
    from dask_glm import algorithms

    tolerances = {"abstol": tol, "reltol": tol} if solver == "admm" else {"tol": tol}
    options = {"regularizer": "l2", "lamduh": 1 / problem.C, "max_iter": 1000, **tolerances}
    return LinearModel(getattr(algorithms, solver)(X, y, normalize=normalize, **options))


def tune_dask_glm(client: Any, X: Any, y: Any, problem: Problem) -> TuningResult:
    """The equivalent of `tuning.tune_peer`, whose worker process cannot use the cluster."""

    def run_trial(options: Options, timeout: float, tol: float) -> Trial:
        start = time.perf_counter()
        try:
            with _limit_time(timeout + tuning.GRACE_SECONDS):
                model = fit_dask_glm(X, y, problem, tol, **options)
        except _FitTimeout:
            model = None  # its tasks are canceled when this block releases the traceback
        seconds = time.perf_counter() - start
        if model is None:
            gc.collect()
            wait_until_idle(client)
            return Trial(None, seconds)
        return Trial(tol if problem.compute_gap(model) <= problem.max_gap else None, seconds)

    def find_best_variant() -> TuningResult:
        best = TuningResult({}, Trial(None, tuning.MAX_TIMEOUT_SECONDS))
        for options in VARIANTS if problem.config.is_full_size else VARIANTS[:1]:
            timeout = best.trial.seconds
            trial = tuning.find_min_effort(problem, partial(run_trial, options, timeout), timeout)
            if trial.effort is not None and trial.seconds < best.trial.seconds:
                best = TuningResult(options, trial)
        return best

    fit_dask_glm(X, y, problem, 1e9, **VARIANTS[0])  # makes the workers import it
    namespace = f"tuning-dask-{problem.cache_key}-threads{problem.config.threads}"
    key = f"dask_glm {get_peer_version('dask_glm')}"
    options, trial = get_or_compute(problem.config, namespace, key, find_best_variant)
    return TuningResult(options, Trial(*trial))
