"""A random permutation that threads compute in parallel: a Feistel network with cycle walking."""

import numpy as np

from fastlogit._config import get_active_config
from fastlogit._jit.bits import count_leading_zeros
from fastlogit._jit.decorators import inline, parallel_kernel
from fastlogit._jit.intrinsics import Pointer

ROUND_COUNT = 4
MIN_PARALLEL_SIZE = 1 << 14  # below it NumPy is as fast, and mixes a few elements better


@inline
def _encrypt(index: int, keys: Pointer, low_bits: int, high_size: int) -> int:
    """A bijection on range(high_size << low_bits)."""
    mask = (1 << low_bits) - 1
    high = index >> low_bits
    low = index & mask
    for round_index in range(0, ROUND_COUNT, 2):
        mixed = (high + keys[round_index]) * 0x61C8864680B583EB
        low = (low + (((mixed ^ (mixed >> 32)) * 0x2545F4914F6CDD1D) >> 32)) & mask
        mixed = (low + keys[round_index + 1]) * 0x61C8864680B583EB
        high += (
            ((((mixed ^ (mixed >> 32)) * 0x2545F4914F6CDD1D) >> 32) & 0xFFFFFFFF) * high_size
        ) >> 32
        high -= high_size if high >= high_size else 0
    return high << low_bits | low


@parallel_kernel
def _fill_permutation(
    start: int, stop: int, size: int, run_length: int, keys: Pointer, shift: int, out: Pointer
) -> None:
    """The range is of runs. The last one, which is shorter or empty, keeps its position."""
    run_count = size // run_length
    low_bits = (64 - count_leading_zeros(run_count)) // 2
    high_size = ((run_count - 1) >> low_bits) + 1
    for index in range(start, stop):
        run = index
        if index < run_count:
            run = _encrypt(index, keys, low_bits, high_size)
            while run >= run_count:
                run = _encrypt(run, keys, low_bits, high_size)
        for k in range(min(run_length, size - index * run_length)):
            value = run * run_length + k + shift
            out[index * run_length + k] = value - size if value >= size else value


def draw_permutation(random: np.random.Generator, size: int, run_length: int) -> np.ndarray:
    """Runs of `run_length` consecutive numbers stay together. They start at a random offset."""
    if size < MIN_PARALLEL_SIZE:
        return random.permutation(size)
    out = np.empty(size, np.int64)
    keys = random.integers(2**62, size=ROUND_COUNT)
    arguments = size, run_length, keys, int(random.integers(size)), out
    run_count = size // run_length + 1
    get_active_config().run_kernel(
        size + 4 * run_count, _fill_permutation, run_count, 4096, *arguments
    )
    return out
