"""Times one implementation on one case within a time budget, and records the result."""

import statistics
import time
import timeit
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

from pytest_benchmark.fixture import BenchmarkFixture

from bench.harness.config import BenchConfig

MIN_ROUND_SECONDS = 2e-4  # faster calls are looped, to amortize the overhead of the clock


def wait_for_idle_threads() -> None:
    """Wait, for at most half a second, until no thread pool of this process is spinning."""
    for _ in range(50):
        start = time.process_time()
        time.sleep(0.01)
        if time.process_time() - start < 0.002:
            return


class Target(NamedTuple):
    """The minimum speedup over the fastest peer, for each fast backend."""

    c: float
    numba: float | None


@dataclass
class Result:
    case: str
    implementation: str
    seconds: float | None = None
    target: Target | None = None
    note: str = ""
    failed: bool = False


class _Repetitions(NamedTuple):
    rounds: int
    iterations: int  # calls in each round


class Timer:
    """`expected_seconds` is an estimate of one call's duration.

    Passing it states that the call is already warm, which saves a slow fit two untimed runs.
    `math.inf` gives exactly one run.
    """

    def __init__(self, benchmark: BenchmarkFixture, config: BenchConfig, result: Result) -> None:
        self.result = result
        self._benchmark = benchmark
        self._budget_seconds = 0.3 if config.is_full_size else 0.02

    def measure(self, call: Callable[[], Any], expected_seconds: float | None = None) -> Any:
        """Record the median time of `call` in `result.seconds`, and return its return value."""
        rounds, iterations = self._calibrate(call, expected_seconds)
        value = self._benchmark.pedantic(call, rounds=rounds, iterations=iterations)
        self.result.seconds = self._benchmark.stats["median"]
        return value

    def measure_baseline(
        self, call: Callable[[], Any], expected_seconds: float | None = None
    ) -> float:
        """Return the median time of a second call, without recording it."""
        rounds, iterations = self._calibrate(call, expected_seconds)
        return statistics.median(timeit.repeat(call, repeat=rounds, number=iterations)) / iterations

    def _calibrate(self, call: Callable[[], Any], expected_seconds: float | None) -> _Repetitions:
        wait_for_idle_threads()
        if expected_seconds is None:
            call()
            expected_seconds = timeit.timeit(call, number=1)
        iterations = max(1, int(MIN_ROUND_SECONDS / expected_seconds))
        min_rounds = 3 if expected_seconds < 3 * self._budget_seconds else 1
        rounds = int(self._budget_seconds / (expected_seconds * iterations))
        return _Repetitions(max(min_rounds, rounds), iterations)
