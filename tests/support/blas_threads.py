"""Inspects and simulates BLAS thread limits, also in child processes."""

import threading

import numpy as np
import threadpoolctl

import fastlogit as fl
from fastlogit._config import get_active_config
from fastlogit._linalg import blas


def get_blas_thread_counts():
    pools = threadpoolctl.threadpool_info()
    return {pool["num_threads"] for pool in pools if pool["user_api"] == "blas"}


def run_slices(function, total=None):
    with fl.config_context(threads=4):
        blas.map_row_slices(get_active_config(), function, 95, 10, 10**10, total)


def register_thread_local_blas():
    """Register a simulated BLAS whose thread count is per thread, as MKL's is."""
    state = threading.local()

    class ThreadLocalBlas(threadpoolctl.LibController):
        user_api = "blas"
        internal_api = "thread_local"
        filename_prefixes = ("_pocketfft_umath",)  # any loaded library that has no controller

        def get_num_threads(self):
            return getattr(state, "thread_count", 4)

        def set_num_threads(self, num_threads):
            state.thread_count = num_threads

        def get_version(self):
            return None

    np.fft.fft([0])
    threadpoolctl.register(ThreadLocalBlas)
    assert 4 in get_blas_thread_counts()
