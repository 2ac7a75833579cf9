"""fastlogit inside a host program. Each test runs in a separate process."""

import os
import platform
import sys
from functools import partial
from importlib.util import find_spec
from pathlib import Path

import pytest
from support.process_isolation import FAST_BACKENDS

needs_linux = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
needs_x86 = pytest.mark.skipif(platform.machine() != "x86_64", reason="sets bits of MXCSR")


@pytest.fixture
def run_with_two_threads(run_python):
    return partial(run_python, FASTLOGIT_NUM_THREADS=2)


@pytest.mark.skipif(not hasattr(os, "fork"), reason="forks")
@pytest.mark.parametrize(
    ("fast_backend", "layer"),
    [("c", "default"), ("numba", "default"), ("numba", "workqueue")],
    indirect=["fast_backend"],
)
def test_concurrent_threads_and_nested_forks(run_with_two_threads, fast_backend, layer):
    code = """
        import multiprocessing, threading
        from concurrent.futures import ThreadPoolExecutor
        import numpy as np
        import fastlogit as fl
        from support.process_isolation import run_workload

        with ThreadPoolExecutor(8) as threads:  # the first calls race too
            print(*set(threads.map(run_workload, range(8))))

        def occupy_pool(z=np.zeros(200_000)):
            while not done.is_set():
                fl.softplus(z, out=z)

        def run_in_child(generations):
            context = multiprocessing.get_context("fork")
            child = context.Process(target=run_generation, args=(generations,))
            child.start()
            child.join(600)
            child.kill()
            assert child.exitcode == 0, child.exitcode

        def run_generation(generations):
            run_workload()
            if generations > 1:
                run_in_child(generations - 1)

        done = threading.Event()
        threading.Thread(target=occupy_pool).start()
        try:
            run_in_child(generations=2)
        finally:
            done.set()
        print(run_workload())
    """
    output = run_with_two_threads(code, FASTLOGIT_BACKEND=fast_backend, NUMBA_THREADING_LAYER=layer)
    assert output.split() == [fast_backend] * 2


@needs_linux
def test_first_import_in_child_forked_after_numba_started_threads(run_with_two_threads):
    code = """
        import multiprocessing
        import numba

        def import_and_run():
            from support.process_isolation import run_workload, run_on_each_backend
            return run_on_each_backend(run_workload)

        numba.get_num_threads()
        with multiprocessing.get_context("fork").Pool(1) as pool:
            print(*pool.apply_async(import_and_run).get(600))
    """
    assert run_with_two_threads(code).split() == FAST_BACKENDS


@needs_linux
@pytest.mark.parametrize("first_caller", ["main", "worker"])
def test_host_can_fork_after_tbb_has_started(run_with_two_threads, first_caller):
    library_directory = Path(sys.prefix) / "lib"  # where both pip and conda install it
    if not (library_directory / "libtbb.so.12").exists():
        pytest.skip("tbb is not installed")
    code = f"""
        import multiprocessing, os, signal, sys
        from concurrent.futures import ThreadPoolExecutor
        import numba, numpy as np
        import fastlogit as fl

        @numba.njit(parallel=True)
        def sum_range(n):
            total = 0
            for index in numba.prange(n):
                total += index
            return total

        def call_kernel():
            assert fl.sigmoid(np.zeros(200_000)).mean() == 0.5

        os.dup2(1, 2)  # Numba reports an unsafe fork on standard error
        if "{first_caller}" == "worker":
            with ThreadPoolExecutor(1) as executor:
                executor.submit(call_kernel).result()
        call_kernel()
        assert multiprocessing.get_start_method(allow_none=True) is None
        assert numba.threading_layer() == "tbb"
        sum_range(1000)
        if not os.fork():
            signal.alarm(60)
            call_kernel()
            sys.exit(sum_range(1000) != 499_500)
        print(os.wait()[1])
    """
    search_path = f"{library_directory}:{os.environ.get('LD_LIBRARY_PATH', '')}"
    variables = {"LD_LIBRARY_PATH": search_path, "PYTHONWARNINGS": "ignore"}
    assert run_with_two_threads(code, FASTLOGIT_BACKEND="numba", **variables) == "0\n"


@needs_linux
@pytest.mark.parametrize("imported_before_fork", [True, False])
def test_progress_bar_in_a_child_forked_while_tqdm_is_locked(
    run_with_two_threads, imported_before_fork
):
    code = f"""
        import os, signal, threading
        import tqdm

        def hold_lock():
            with tqdm.std.TqdmDefaultWriteLock.th_lock:
                locked.set()
                forked.wait()

        if {imported_before_fork}:
            import fastlogit._console.progress
        locked = threading.Event()
        forked = threading.Event()
        threading.Thread(target=hold_lock).start()
        locked.wait()
        if not os.fork():
            signal.alarm(60)
            from fastlogit._console import progress

            for disable in (True, False):
                with progress.ProgressBar(total=1, disable=disable) as bar:
                    bar.update()
            if {imported_before_fork}:  # the owner might have been one of our bars
                tqdm.tqdm(total=1).close()
            os._exit(0)
        forked.set()
        print(os.wait()[1])
    """
    assert run_with_two_threads(code) == "0\n"


@needs_linux
@needs_x86
@pytest.mark.parametrize(
    ("fast_backend", "layer"),
    [("c", "default"), ("numba", "omp"), ("numba", "workqueue")],
    indirect=["fast_backend"],
)
def test_pool_threads_follow_the_floating_point_mode_of_the_caller(
    run_with_two_threads, fast_backend, layer
):
    code = """
        import numpy as np
        import fastlogit as fl
        from support.floating_point_mode import FLUSH_TO_ZERO, ROUND_UP, set_mode

        def compute_distinct_bits(threads):
            with fl.config_context(threads=threads):
                bits = fl.sigmoid(z).view(np.int64)
            return bits.min(), bits.max()

        z = np.full(200_000, -720.0)  # the result is subnormal
        compute_distinct_bits(1)
        results = set()
        for mode in (FLUSH_TO_ZERO, 0, ROUND_UP, FLUSH_TO_ZERO, 0):  # the pool starts in the first
            set_mode(mode)
            expected = compute_distinct_bits(1)
            results.add(expected)
            for _ in range(5):
                assert compute_distinct_bits(2) == expected, mode
        print(len(results))
    """
    variables = {"NUMBA_THREADING_LAYER": layer, "NUMBA_NUM_THREADS": 2}
    assert run_with_two_threads(code, FASTLOGIT_BACKEND=fast_backend, **variables) == "3\n"


@needs_linux
@needs_x86
def test_numba_threads_of_the_host_keep_their_floating_point_mode(run_with_two_threads):
    code = """
        import numba, numpy as np
        import fastlogit as fl
        from support.floating_point_mode import FLUSH_TO_ZERO, set_mode

        @numba.njit(parallel=True)
        def halve(x):
            for index in numba.prange(x.size):
                x[index] /= 2

        subnormals = np.full(1000, 1e-310)
        halve(subnormals)
        assert subnormals.all()
        set_mode(FLUSH_TO_ZERO)
        fl.sigmoid(np.zeros(200_000))
        set_mode(0)
        halve(subnormals)
        print(subnormals.all())
    """
    assert run_with_two_threads(code, FASTLOGIT_BACKEND="numba", NUMBA_NUM_THREADS=2) == "True\n"


def test_spawn_joblib_and_read_only_memory_maps(run_with_two_threads):
    code = """
        import multiprocessing
        import numpy as np
        from support.process_isolation import (
            check_losses, make_problem, run_on_each_backend, run_workload, run_workload_on
        )

        def run_on_memory_maps(*arrays):
            assert all(type(array) is np.memmap and not array.flags.writeable for array in arrays)
            return run_on_each_backend(run_workload_on, *arrays)

        if __name__ == "__main__":
            import joblib

            run_on_each_backend(check_losses, *make_problem(0))  # starts both pools
            with multiprocessing.get_context("spawn").Pool(1) as pool:
                print(*pool.apply_async(run_on_each_backend, [run_workload]).get(600))
            parallel = joblib.Parallel(n_jobs=2, max_nbytes=0, mmap_mode="r")
            print(*parallel([joblib.delayed(run_on_memory_maps)(*make_problem(1))])[0])
    """
    assert run_with_two_threads(code).split() == FAST_BACKENDS * 2


@pytest.mark.parametrize(
    "order", ["run_other_libraries, run_fastlogit", "run_fastlogit, run_other_libraries"]
)
def test_import_order_with_pytorch_xgboost_and_scikit_learn(run_with_two_threads, order):
    for name in ("torch", "xgboost"):
        if not find_spec(name):
            pytest.skip(f"{name} is not installed")
    code = f"""
        import sys
        import numpy as np

        def run_other_libraries():
            is_first_import = "torch" not in sys.modules
            import torch, xgboost
            from sklearn.ensemble import HistGradientBoostingClassifier

            if is_first_import:
                torch.set_num_threads(3)
            assert torch.get_num_threads() == 3
            assert torch.zeros(1_000_000).sigmoid().mean() == 0.5
            X = np.linspace(-1, 1, 200)[:, None]
            y = X[:, 0] > 0
            assert HistGradientBoostingClassifier(max_iter=2).fit(X, y).score(X, y) > 0.95
            assert xgboost.XGBClassifier(n_estimators=2).fit(X, y).score(X, y) > 0.95

        def run_fastlogit():
            from support.process_isolation import run_workload, run_on_each_backend
            run_on_each_backend(run_workload)

        for step in 2 * [{order}]:
            step()
            print(step.__name__)
    """
    assert run_with_two_threads(code).split() == 2 * order.split(", ")


def test_process_state_is_unchanged(run_with_two_threads):
    code = """
        import multiprocessing, os, pickle, random, signal
        import numba, scipy.linalg, sklearn.linear_model, threadpoolctl
        import numpy as np

        def get_pool_sizes():
            return {
                pool["filepath"]: pool["num_threads"] for pool in threadpoolctl.threadpool_info()
            }

        def capture_state(tiny=5e-324, small=2.0**-53):
            return {
                "subnormals": (tiny * 3).hex(),
                "rounding": (1 + small, 1 + 1.5 * small, -1 - small, -1 - 1.5 * small),
                "errors": np.geterr(),
                "random": pickle.dumps((np.random.get_state(), random.getstate())),
                "handler": signal.getsignal(signal.SIGINT),
                "blocked": signal.pthread_sigmask(signal.SIG_BLOCK, []),
                "environment": dict(os.environ),
                "start method": multiprocessing.get_start_method(allow_none=True),
            }

        threadpoolctl.threadpool_limits(3)
        before = capture_state()
        pools_before = get_pool_sizes()
        from support.process_isolation import run_workload, run_on_each_backend

        def list_changes():
            run_workload()
            assert pools_before.items() <= get_pool_sizes().items()
            return [name for name, value in capture_state().items() if value != before[name]]

        print(*sum(run_on_each_backend(list_changes), []))
        multiprocessing.set_start_method("spawn")
        assert numba.get_num_threads() == 4
        numba.set_num_threads(3)
        run_on_each_backend(run_workload)
        assert numba.get_num_threads() == 3
    """
    assert run_with_two_threads(code, NUMBA_NUM_THREADS=4).split() == []


def test_first_call_after_main_thread_exits(run_with_two_threads, fast_backend):
    code = """
        import threading
        import numpy as np
        import scipy  # whose newer versions cannot be imported that late
        import fastlogit as fl

        def call_after_main_thread():
            threading.main_thread().join()
            print(fl.sigmoid(np.zeros(100_000)).mean())

        threading.Thread(target=call_after_main_thread).start()
    """
    if (3, 12) <= sys.version_info < (3, 12, 3):
        pytest.skip("these versions of Python start no thread that late")
    assert run_with_two_threads(code, FASTLOGIT_BACKEND=fast_backend) == "0.5\n"


@needs_linux
def test_repeated_calls_leak_no_memory(run_with_two_threads):
    code = """
        import contextlib, mmap, pathlib
        import numpy as np
        from scipy import sparse
        import fastlogit as fl
        from support.process_isolation import run_on_each_backend

        w = np.ones(3)
        z = np.zeros(8)
        large = np.zeros(20_000)
        X = sparse.csr_array(np.ones((8, 3)))
        objective = fl.Objective(X, z)

        def measure_rss_after(rounds):
            for iteration in range(rounds):
                fl.softplus(large if iteration % 4 == 0 else z)
                fl.logistic_loss_and_grad(z, z)
                fl.loss_and_grad(w, X, z)
                objective(w)
                with contextlib.suppress(ValueError):
                    fl.logistic_loss(z + 2, z)
            return int(pathlib.Path("/proc/self/statm").read_text().split()[1]) * mmap.PAGESIZE

        def measure_growth():
            warm = measure_rss_after(500)
            return measure_rss_after(20_000) - warm

        print(max(run_on_each_backend(measure_growth)))
    """
    assert (
        int(run_with_two_threads(code)) < 16 * 20_000
    )  # the smallest allocation, leaked once a round


@needs_linux
def test_memory_error_leaves_the_process_usable(run_with_two_threads):
    code = """
        import mmap, pathlib, resource
        from scipy import sparse
        import fastlogit as fl
        from support.process_isolation import run_workload, run_on_each_backend

        def fit_and_read_coefficients():
            for model in fl.LogisticSGD(), fl.FMClassifier():
                print(*model.fit(X, [0, 1]).predict(X))  # needs no memory for the unused columns
                try:
                    model.coef_
                except MemoryError:
                    print("MemoryError", *model.predict(X))
            try:
                fl.LogisticRegression().fit(X, [0, 1])
            except MemoryError:
                print("MemoryError")
            return run_workload()

        run_on_each_backend(run_workload)
        mapped_bytes = int(pathlib.Path("/proc/self/statm").read_text().split()[0]) * mmap.PAGESIZE
        resource.setrlimit(resource.RLIMIT_AS, (mapped_bytes + 2**30,) * 2)
        X = sparse.csr_array(([1.0, 1.0], [0, 2**30 - 1], [0, 1, 2]))
        print(*run_on_each_backend(fit_and_read_coefficients))
    """
    expected = ["0", "1", "MemoryError", "0", "1"] * 2 + ["MemoryError"]
    assert run_with_two_threads(code).split() == expected * len(FAST_BACKENDS) + FAST_BACKENDS
