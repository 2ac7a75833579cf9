"""Prevents contention between a peer's own thread pools.

scikit-learn, tabmat and glum alternate between BLAS and OpenMP. Each pool spins while the other
works, which can stall every call for milliseconds, so these peers may run one of them serially.
"""

import timeit
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import cache
from typing import Any

from threadpoolctl import ThreadpoolController

from bench.harness.timing import wait_for_idle_threads


@cache
def _get_controller(peer: str) -> ThreadpoolController:
    """One for each peer, because a controller sees only the libraries loaded before it."""
    return ThreadpoolController()


def limit_to_one_thread(peer: str, pool: str | None) -> AbstractContextManager:
    """`pool` is "blas", "openmp" or None for neither. The peer must already be imported."""
    return _get_controller(peer).limit(limits=1, user_api=pool) if pool else nullcontext()


def apply_fastest_limits(implementation: str, call: Callable[[], Any]) -> AbstractContextManager:
    if implementation not in ("sklearn", "tabmat"):
        return nullcontext()

    def measure_seconds(pool: str | None) -> float:
        wait_for_idle_threads()
        with limit_to_one_thread(implementation, pool):
            call()
            return timeit.timeit(call, number=2)

    return limit_to_one_thread(implementation, min(("blas", "openmp", None), key=measure_seconds))
