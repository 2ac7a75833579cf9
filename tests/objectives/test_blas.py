"""Dense products, which run BLAS on fastlogit's threads."""

import signal
import threading

import numpy as np
import pytest
import threadpoolctl
from numpy.testing import assert_allclose, assert_array_equal
from scipy.special import softmax
from support.blas_threads import get_blas_thread_counts, run_slices

import fastlogit as fl
from fastlogit._linalg import blas


@pytest.mark.parametrize("dtype", [np.float64, np.float32])
def test_sliced_product_is_bitwise_identical_across_thread_counts(dtype):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(12_000, 200)).astype(dtype)
    W = rng.normal(size=(200, 24)) / 10
    y = rng.integers(24, size=len(X))
    objective = fl.Objective(X, y, n_classes=24)
    gradients = []
    for threads in 1, 3:
        with fl.config_context(threads=threads):
            gradients.append(objective(W)[1])
    assert_array_equal(*gradients)
    assert_allclose(
        gradients[0], X.T @ (softmax(X @ W, axis=1) - np.eye(24)[y]) / len(X), atol=1e-15
    )


def test_slices_run_concurrently_and_reduce_in_order():
    barrier = threading.Barrier(2, timeout=60)
    total = np.array([""], object)

    def format_stop(rows):
        if rows.start < 20:
            barrier.wait()
        return f"{rows.stop} "

    run_slices(format_stop, total)
    assert total[0] == "10 20 30 40 50 60 70 80 90 95 "


@pytest.mark.parametrize("error", [MemoryError, KeyboardInterrupt])
def test_error_in_slice_propagates_and_restores_limit(error):
    def raise_in_fourth_slice(rows):
        if rows.start == 30:
            raise error
        return 1

    before = get_blas_thread_counts()
    with pytest.raises(error):
        run_slices(raise_in_fourth_slice, np.zeros(1))
    assert get_blas_thread_counts() == before


@pytest.mark.slow
def test_concurrent_callers_and_fork_restore_limit(run_python):
    code = """
        import os, threading
        from concurrent.futures import ThreadPoolExecutor
        from fastlogit._linalg import blas
        from support.blas_threads import get_blas_thread_counts

        entered = threading.Event()
        may_leave = threading.Event()

        def hold_limit():
            with blas.limit_to_one_thread():
                print(*get_blas_thread_counts(), flush=True)
                entered.set()
                may_leave.wait()

        with ThreadPoolExecutor(1) as pool:
            before = get_blas_thread_counts()
            future = pool.submit(hold_limit)
            entered.wait()
            if hasattr(os, "fork"):
                if not os.fork():
                    os._exit(0 if get_blas_thread_counts() == before else 1)
                assert os.wait()[1] == 0
            with blas.limit_to_one_thread():  # the last to enter is the last to leave
                may_leave.set()
                future.result()
            assert get_blas_thread_counts() == before
    """
    assert run_python(code) == "1\n"


@pytest.mark.slow
def test_thread_local_limit_applies_to_workers_and_concurrent_callers(run_python):
    code = """
        import threading
        from concurrent.futures import ThreadPoolExecutor
        from fastlogit._linalg import blas
        from support.blas_threads import get_blas_thread_counts, register_thread_local_blas
        from support.blas_threads import run_slices

        def record_in_slice(rows):
            if rows.start < 40:
                barrier.wait()  # so that each of the 4 threads takes a slice
            counts.update(get_blas_thread_counts())

        def read_under_limit():
            with blas.limit_to_one_thread():
                return get_blas_thread_counts()

        register_thread_local_blas()
        original = get_blas_thread_counts()
        barrier = threading.Barrier(4, timeout=60)
        counts = set()
        run_slices(record_in_slice)
        with blas.limit_to_one_thread(), ThreadPoolExecutor(1) as executor:
            print(counts, executor.submit(read_under_limit).result())
        assert get_blas_thread_counts() == original
    """
    assert run_python(code) == "{1} {1}\n"


def test_mkl_follows_its_global_count_after_a_limit():
    import scipy.linalg  # noqa: F401

    libraries = threadpoolctl.ThreadpoolController().select(internal_api="mkl").lib_controllers
    if not libraries:
        pytest.skip("requires MKL")
    mkl = libraries[0]
    original = mkl.num_threads
    with blas.limit_to_one_thread():
        pass
    try:
        mkl.dynlib.MKL_Set_Num_Threads(1)
        assert mkl.num_threads == 1
    finally:
        mkl.dynlib.MKL_Set_Num_Threads(original)


@pytest.mark.skipif(not hasattr(signal, "setitimer"), reason="requires interval timers")
@pytest.mark.slow
def test_keyboard_interrupt_at_any_point_restores_the_limit(run_python):
    code = """
        import random, signal
        import numpy as np, threadpoolctl
        from fastlogit._linalg import blas
        from support.blas_threads import register_thread_local_blas

        def read_counts():
            return [library.num_threads for library in libraries]

        register_thread_local_blas()
        with blas.limit_to_one_thread():
            libraries = threadpoolctl.ThreadpoolController().select(user_api="blas").lib_controllers
        original = read_counts()
        matrix = np.ones((30, 30))
        signal.signal(signal.SIGALRM, signal.default_int_handler)
        for _ in range(1500):
            try:
                signal.setitimer(signal.ITIMER_REAL, random.uniform(1e-5, 3e-4))
                for _ in range(1000):  # ends even if a finalizer swallows the interrupt
                    with blas.limit_to_one_thread():
                        matrix @ matrix  # a signal that arrives here is handled in __exit__
                signal.setitimer(signal.ITIMER_REAL, 0)
            except KeyboardInterrupt:  # the traceback is alive here, as in an interactive shell
                assert read_counts() == original
        with blas.limit_to_one_thread():
            print(set(read_counts()))
    """
    assert run_python(code) == "{1}\n"


@pytest.mark.slow
def test_limit_applies_in_a_thread_after_the_host_has_set_a_count(run_python):
    code = """
        import threading
        import scipy.linalg, threadpoolctl
        from fastlogit._linalg import blas
        from support.blas_threads import get_blas_thread_counts

        def print_counts_under_limit():
            with blas.limit_to_one_thread():
                print(get_blas_thread_counts())

        threadpoolctl.threadpool_limits(2)
        original = get_blas_thread_counts()
        thread = threading.Thread(target=print_counts_under_limit)
        thread.start()
        thread.join()
        assert get_blas_thread_counts() == original
    """
    assert run_python(code) == "{1}\n"
