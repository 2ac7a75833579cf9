"""Reading LIBSVM text from the page cache: short tokens on `ctr`, 17-digit values on `text`."""

import itertools
import math
from functools import partial

import pytest
from numpy.testing import assert_allclose, assert_array_equal

import fastlogit as fl
from bench.harness.cache import load_workload, write_atomically
from bench.harness.implementations import FAST_BACKENDS, make_params
from bench.harness.timing import Target


def get_or_write_libsvm(bench_config, workload):
    path = bench_config.cache_directory / f"{workload}-scale{bench_config.scale}.svm"
    if not path.exists():
        X, y = load_workload(bench_config, workload)
        with write_atomically(path) as temporary_path, temporary_path.open("w") as file:
            for label, (start, stop) in zip(y, itertools.pairwise(X.indptr), strict=True):
                indices = X.indices[start:stop].tolist()
                values = X.data[start:stop].tolist()
                print(int(label), *map("{}:{:.17g}".format, indices, values), file=file)
    return path


def measure_read(timer, path, read, expected_seconds=None):
    path.read_bytes()  # fills the page cache
    value = timer.measure(read, expected_seconds)
    timer.result.note = f"{path.stat().st_size / timer.result.seconds / 1e6:.0f} MB/s"
    return value


@pytest.mark.parametrize(
    "workload, implementation",
    [
        param
        for workload in ("ctr", "text")
        for param in make_params(workload, peers=["xgboost", "sklearn"], backends=FAST_BACKENDS)
    ],
)
def test_load_libsvm(timer, bench_config, workload, implementation):
    path = get_or_write_libsvm(bench_config, workload)
    tolerance = 0
    timer.result.target = Target(2, 2)
    if implementation == "xgboost":
        from xgboost import DMatrix

        read = partial(DMatrix, f"{path}?format=libsvm", nthread=bench_config.threads)
        matrix = measure_read(timer, path, read)
        X = matrix.get_data()
        y = matrix.get_label()
        tolerance = 1e-6  # it reads float32
    elif implementation == "sklearn":
        from sklearn.datasets import load_svmlight_file

        read = partial(load_svmlight_file, path, zero_based=True)
        X, y = measure_read(timer, path, read, expected_seconds=math.inf)
    else:
        X, y = measure_read(timer, path, partial(fl.load_libsvm, path))
    expected = load_workload(bench_config, workload)
    assert_array_equal(y, expected.y)
    assert_array_equal(X.indptr, expected.X.indptr)
    assert_array_equal(X.indices, expected.X.indices)
    assert_allclose(X.data, expected.X.data, rtol=tolerance)


@pytest.mark.parametrize("implementation", FAST_BACKENDS)
@pytest.mark.parametrize("indices", ["plain", "hashed"])
def test_iter_libsvm(timer, bench_config, indices, implementation):
    """On `ctr`. Hashed indices must also be sorted."""
    path = get_or_write_libsvm(bench_config, "ctr")

    def count_rows():
        chunks = fl.iter_libsvm(path, n_features=2**20, hashed=indices == "hashed")
        return sum(len(y) for _, y in chunks)

    assert measure_read(timer, path, count_rows) == len(load_workload(bench_config, "ctr").y)
