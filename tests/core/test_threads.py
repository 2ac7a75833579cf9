import os
import threading

import numpy as np
import pytest
import threadpoolctl

import fastlogit as fl
from fastlogit import _threads


def get_default_thread_count():
    with fl.config_context(threads=None):
        return fl.runtime_info()["threads"]


def test_kernels_release_the_gil(fast_backend):
    """This thread can see a half-written result only if it runs while the kernel does."""
    z = np.zeros(4_000_000)

    def apply_sigmoid():
        with fl.config_context(backend=fast_backend, threads=1):
            fl.sigmoid(z, out=z)

    for _ in range(200):
        z[:] = 0
        worker = threading.Thread(target=apply_sigmoid)
        worker.start()
        while worker.is_alive() and not z[0]:
            pass
        is_half_written = z[0] and not z[-1]
        worker.join()
        if is_half_written:
            return
    pytest.fail("the main thread never ran during a kernel")


@pytest.mark.skipif(not hasattr(os, "sched_setaffinity"), reason="needs CPU affinity")
def test_default_follows_cpu_affinity():
    allowed_cpus = os.sched_getaffinity(0)
    with threadpoolctl.threadpool_limits(_threads.MAX_THREADS, "fastlogit"):
        assert get_default_thread_count() == len(allowed_cpus)
        os.sched_setaffinity(0, [min(allowed_cpus)])
        try:
            assert get_default_thread_count() == 1
        finally:
            os.sched_setaffinity(0, allowed_cpus)


def test_threadpoolctl_limits_the_default_but_not_an_explicit_count():
    before = get_default_thread_count()
    for user_api in (None, "fastlogit"):
        with threadpoolctl.threadpool_limits(1, user_api):
            assert get_default_thread_count() == 1
            with fl.config_context(threads=3):
                assert fl.runtime_info()["threads"] == 3
        assert get_default_thread_count() == before


@pytest.mark.parametrize(
    ("value", "expected"), [("3", 3), (" 2,1", 2), ("", None), ("0", None), ("x", None)]
)
def test_omp_num_threads_is_parsed(value, expected):
    assert _threads.parse_omp_num_threads(value) == (expected or _threads.MAX_THREADS)


@pytest.mark.parametrize(
    ("membership", "files", "expected"),
    [
        ("0::/", {"cpu.max": "150000 100000"}, 2),
        ("0::/", {"cpu.max": "max 100000"}, _threads.MAX_THREADS),
        ("0::/a/b", {"a/cpu.max": "300000 100000", "a/b/cpu.max": "500000 100000"}, 3),
        ("0::/not/mounted", {"cpu.max": "10000 100000"}, 1),
        (
            "5:cpuset:/a\n4:cpu,cpuacct:/a",
            {"cpu,cpuacct/a/cpu.cfs_quota_us": "400", "cpu,cpuacct/a/cpu.cfs_period_us": "100"},
            4,
        ),
        (
            "4:cpu:/",
            {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100"},
            _threads.MAX_THREADS,
        ),
    ],
)
def test_cgroup_quotas(tmp_path, membership, files, expected):
    for name, text in {"membership": membership, **files}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    assert _threads.read_cgroup_cpu_limit(tmp_path, tmp_path / "membership") == expected


def test_unreadable_membership_file_means_no_quota(tmp_path):
    assert _threads.read_cgroup_cpu_limit(tmp_path, tmp_path) == _threads.MAX_THREADS


@pytest.mark.skipif(not os.path.isdir("/proc/self/task"), reason="reads /proc")
def test_threads_start_only_for_large_input_within_the_limit(run_python, fast_backend):
    code = """
        import os
        import numpy as np
        import fastlogit as fl

        def count_threads_after(size):
            fl.sigmoid(np.zeros(size))
            return len(os.listdir("/proc/self/task"))

        before = count_threads_after(1)
        print(count_threads_after(1_000_000) - before)
        fl.set_config(threads=2)
        print(count_threads_after(1000) - before, count_threads_after(1_000_000) > before)
    """
    output = run_python(
        code, FASTLOGIT_BACKEND=fast_backend, OMP_NUM_THREADS=1, NUMBA_NUM_THREADS=2
    )
    assert output.split() == ["0", "0", "True"]
