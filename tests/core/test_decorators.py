"""The calling conventions of the kernel decorators."""

import pickle
from typing import NamedTuple

import numpy as np
import pytest

from fastlogit._config import RuntimeConfig
from fastlogit._jit.decorators import gil_kernel, parallel_kernel, serial_kernel
from fastlogit._jit.intrinsics import is_not_null
from fastlogit._threads import SERIAL, KernelResult


class SumResult(NamedTuple):
    status: int
    total: float


def sum_range(start, stop, values):
    total = 0.0
    for index in range(start, stop):
        total += values[index]
    return total, stop - start


def sum_range_with_status(start, stop, values):
    total = 0.0
    for index in range(start, stop):
        total += values[index]
    return SumResult(1 if start == 0 else 4, total)


def fill_and_count(size, out, optional):
    for index in range(size):
        out[index] = index
    return size, is_not_null(optional)


@pytest.mark.parametrize("decorator", [serial_kernel, gil_kernel])
def test_serial_kernel_returns_the_types_of_the_function(decorator):
    out = np.zeros(3)
    result = decorator(fill_and_count)(3, out, np.empty(0))
    assert [(type(field), field) for field in result] == [(int, 3), (bool, False)]
    assert out.tolist() == [0, 1, 2]


def test_parallel_kernel_sums_are_independent_of_the_thread_count(fast_backend):
    kernel = parallel_kernel(sum_range)
    values = np.random.default_rng(0).normal(size=100_003)
    result = kernel(SERIAL, values.size, 100, values)
    assert type(result) is KernelResult
    assert result == (pytest.approx(values.sum()), values.size, 0, 0)
    config = RuntimeConfig(fast_backend, 2)
    assert config.run_kernel(10**6, kernel, values.size, 100, values) == result


def test_parallel_kernel_returns_the_result_class_with_statuses_combined():
    kernel = parallel_kernel(result_class=SumResult)(sum_range_with_status)
    result = kernel(SERIAL, 10, 2, np.ones(10))
    assert type(result) is SumResult
    assert pickle.loads(pickle.dumps(result)) == SumResult(status=5, total=10)


def test_result_class_with_too_many_totals_is_rejected():
    class FourTotals(NamedTuple):
        first: float
        second: float
        third: float
        fourth: float

    with pytest.raises(TypeError, match="3 fields besides status"):
        parallel_kernel(result_class=FourTotals)(sum_range)
