"""Finds each peer's fastest options, and the minimum effort with which they solve a problem.

Effort is a tolerance or, for SGD, a number of epochs. Trials run in a worker process, because
killing it is the only way to stop a slow native solver.
"""

import math
import multiprocessing
import time
import warnings
from collections.abc import Callable, Iterable
from functools import cache, partial
from multiprocessing.pool import Pool
from typing import NamedTuple

from bench.baselines.solvers import SOLVERS, Options, list_variants
from bench.harness.cache import get_or_compute, read_entries
from bench.harness.implementations import get_peer_version
from bench.harness.problems import Problem
from bench.harness.timing import wait_for_idle_threads

MAX_TIMEOUT_SECONDS = 20.0
MIN_TIMEOUT_SECONDS = 0.2  # a shorter timeout saves nothing, and noise would trigger it
GRACE_SECONDS = 2.0  # waiting this long past a timeout is cheaper than restarting the worker
WARM_UP_TIMEOUT_SECONDS = 300


class Trial(NamedTuple):
    effort: float | None  # None if the fit ended above the problem's `max_gap`
    seconds: float


class TuningResult(NamedTuple):
    options: Options
    trial: Trial


def find_min_effort(problem: Problem, run_fit: Callable[[float], Trial], timeout: float) -> Trial:
    """Tighten the tolerance tenfold, or double the epochs, until a fit succeeds, then bisect twice.

    The search fails once an unsuccessful fit takes more than `timeout` seconds.
    """
    run_fit = cache(run_fit)
    counts_epochs = problem.kind == "held_out"

    def run_level(level: float) -> Trial:
        return run_fit(round(2**level) if counts_epochs else float(f"{10**-level:.2g}"))

    level: float
    for level in range(15):
        if run_level(level).effort is not None:
            break
        if run_level(level).seconds > timeout:
            return Trial(None, timeout)
    else:
        return Trial(None, run_level(level).seconds)
    min_level = 0 if counts_epochs else -2  # dual solvers can succeed at a tolerance of 1
    for step in (1, 1, 0.5, 0.25):
        if level - step >= min_level and run_level(level - step).effort is not None:
            level -= step
    return run_level(level)


def run_trial(problem: Problem, solve: Callable, effort: float) -> Trial:
    X, y = problem.load_training_data()
    wait_for_idle_threads()
    start = time.perf_counter()
    model = solve(X, y, problem, effort)
    seconds = time.perf_counter() - start
    return Trial(effort if problem.compute_gap(model) <= problem.max_gap else None, seconds)


def warm_up(problem: Problem, solve: Callable) -> None:
    """Fit about 200 rows, so that imports and compilation are not timed."""
    X, y = problem.load_training_data()
    rows = slice(None, None, max(1, len(y) // 200))
    solve(X[rows], y[rows], problem, 1)


@cache
def _get_worker() -> Pool:
    return multiprocessing.get_context("spawn").Pool(1, warnings.simplefilter, ("ignore",))


def stop_worker() -> None:
    if _get_worker.cache_info().currsize:
        _get_worker().terminate()
        _get_worker.cache_clear()


def _tune_variant(problem: Problem, solve: Callable, timeout: float) -> Trial:
    problem.get_optimal_score()  # cached now, so that it does not count toward a trial's timeout

    @cache
    def warm_up_worker(worker: Pool) -> None:
        worker.apply_async(warm_up, (problem, solve)).get(WARM_UP_TIMEOUT_SECONDS)

    def run_in_worker(effort: float) -> Trial:
        worker = _get_worker()
        warm_up_worker(worker)
        pending_trial = worker.apply_async(run_trial, (problem, solve, effort))
        try:
            return pending_trial.get(timeout + GRACE_SECONDS)
        except multiprocessing.TimeoutError:
            stop_worker()
            return Trial(None, timeout + GRACE_SECONDS)

    trial = find_min_effort(problem, run_in_worker, timeout)
    if trial.effort is None or trial.seconds > GRACE_SECONDS:
        return trial
    # These times rank the variants, and a single short fit is noisy.
    return Trial(trial.effort, min(trial.seconds, run_in_worker(trial.effort).seconds))


def _get_best_seconds(trials: Iterable[Trial]) -> float:
    return min((trial.seconds for trial in trials if trial.effort is not None), default=math.inf)


def tune_peer(peer: str, problem: Problem) -> TuningResult:
    """A variant times out at 1.5 times the peer's best time, or 3 times any peer's."""
    config = problem.config
    namespace = f"tuning-{problem.cache_key}-{problem.dtype}-threads{config.threads}"
    results: list[TuningResult] = []
    for options in list_variants(peer, problem):
        cached_trials = (Trial(*entry) for entry in read_entries(config, namespace).values())
        timeout = min(
            3 * _get_best_seconds(cached_trials),
            1.5 * _get_best_seconds(result.trial for result in results),
        )
        timeout = min(MAX_TIMEOUT_SECONDS * config.scale, max(MIN_TIMEOUT_SECONDS, timeout))
        tune = partial(_tune_variant, problem, partial(SOLVERS[peer], **options), timeout)
        key = f"{peer} {get_peer_version(peer)} {options}"
        results.append(TuningResult(options, Trial(*get_or_compute(config, namespace, key, tune))))
    return min(results, key=lambda result: _get_best_seconds([result.trial]))
