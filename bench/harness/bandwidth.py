"""Memory read bandwidth, which bounds the speed of a pass over a large matrix."""

import timeit
from concurrent.futures import ThreadPoolExecutor
from functools import cache

import numpy as np


@cache
def measure_bandwidth(threads: int) -> float:
    """Return bytes per second for the fastest of several passes over 1 GiB."""
    array = np.ones(2**27)
    chunks = np.array_split(array, threads)
    with ThreadPoolExecutor(threads) as pool:
        # np.max is vectorized and releases the GIL. Some BLAS builds read faster still.
        readers = (lambda: list(pool.map(np.max, chunks)), lambda: array @ array)
        return array.nbytes / min(min(timeit.repeat(read, number=1, repeat=4)) for read in readers)
