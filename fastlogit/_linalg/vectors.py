"""Vector operations on fastlogit's thread pool, with which BLAS's threads would contend."""

import numpy as np

from fastlogit._backends.contract import ABSENT
from fastlogit._config import get_active_config
from fastlogit._jit.decorators import parallel_kernel
from fastlogit._jit.intrinsics import (
    Pointer,
    add_reassociable,
    allocate_stack_float64,
    is_not_null,
    load_value_or_one,
    muladd,
)

GRAIN_SIZE = 4096
BUFFER_SIZE = 256


@parallel_kernel
def _sum_products(start: int, stop: int, a: Pointer, b: Pointer) -> tuple[float]:
    total = 0.0
    for k in range(start, stop):
        total = add_reassociable(total, load_value_or_one(a, k) * load_value_or_one(b, k))
    return (total,)


@parallel_kernel
def _count_differences(start: int, stop: int, a: Pointer, b: Pointer) -> tuple[int]:
    count = 0
    for k in range(start, stop):
        count += 1 if a[k] != b[k] else 0
    return (count,)


def dot(a: np.ndarray, b: np.ndarray) -> float:
    config = get_active_config()
    return config.run_kernel(a.size // 2, _sum_products, a.size, GRAIN_SIZE, a, b).total


def has_equal_values(a: np.ndarray, b: np.ndarray) -> bool:
    config = get_active_config()
    return config.run_kernel(a.size // 2, _count_differences, a.size, GRAIN_SIZE, a, b).total == 0


@parallel_kernel
def _add_scaled(
    start: int, stop: int, a: Pointer, factor: float, b: Pointer, out: Pointer, other: Pointer
) -> tuple[float]:
    """out = a + factor · b. Return out · other, or 0 if `other` is null."""
    buffer = allocate_stack_float64(BUFFER_SIZE)
    total = 0.0
    for first in range(start, stop, BUFFER_SIZE):
        count = min(BUFFER_SIZE, stop - first)
        for k in range(count):
            buffer[k] = muladd(factor, b[first + k], a[first + k])
        for k in range(count):  # a separate loop vectorizes even if `out` aliases an input
            out[first + k] = buffer[k]
        for k in range(count if is_not_null(other) else 0):
            total = add_reassociable(total, buffer[k] * other[first + k])
    return (total,)


def add_scaled(
    a: np.ndarray, factor: float, b: np.ndarray, out: np.ndarray | None = None
) -> np.ndarray:
    """Return a + factor · b, for float64 arrays of one shape in C order."""
    out = np.empty_like(a) if out is None else out
    arguments = a.ravel(), factor, b.ravel(), out.ravel(), ABSENT
    get_active_config().run_kernel(a.size, _add_scaled, a.size, GRAIN_SIZE, *arguments)
    return out


def add_scaled_and_dot(a: np.ndarray, factor: float, b: np.ndarray, other: np.ndarray) -> float:
    """a += factor · b. Return the new a · other."""
    config = get_active_config()
    return config.run_kernel(a.size, _add_scaled, a.size, GRAIN_SIZE, a, factor, b, a, other).total
