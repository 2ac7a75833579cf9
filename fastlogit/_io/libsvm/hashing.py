"""The hash from ids to columns. Saved models depend on it, so it must never change."""

from numpy import uint64

from fastlogit._io.libsvm.intrinsics import multiply_high
from fastlogit._jit.decorators import inline


@inline
def hash_to_column(identifier: uint64, n_features: uint64) -> uint64:
    """SplitMix64's first output for this seed, scaled from [0, 2**64) to [0, n_features)."""
    mixed = identifier + uint64(0x9E3779B97F4A7C15)
    mixed = (mixed ^ (mixed >> 30)) * uint64(0xBF58476D1CE4E5B9)
    mixed = (mixed ^ (mixed >> 27)) * uint64(0x94D049BB133111EB)
    return multiply_high(mixed ^ (mixed >> 31), n_features)
