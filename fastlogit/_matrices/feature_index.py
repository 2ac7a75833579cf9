"""A hash table from feature indices to consecutive slots, which start at 1."""

import numpy as np

from fastlogit._config import get_active_config
from fastlogit._jit.decorators import inline, parallel_kernel
from fastlogit._jit.intrinsics import Pointer, prefetch
from fastlogit._threads import SERIAL

INTERCEPT_FEATURE = -1  # occupies slot 0, so a bucket of 0 is empty
PREFETCH_DISTANCE = 16
LOOKUP_WORK = 16  # in matrix entries


@inline
def _hash_feature(feature: int, mask: int) -> int:
    return (feature * 0x61C8864680B583EB >> 31) & mask


@parallel_kernel
def _probe_buckets(
    start: int,
    stop: int,
    buckets: Pointer,
    mask: int,
    features: Pointer,
    size: int,
    is_inserting: bool,
    queries: Pointer,
    slots: Pointer,
) -> tuple[int]:
    """Return the number of features inserted. Inserting must run as a single range."""
    inserted = 0
    for k in range(start, stop):
        prefetch(buckets, _hash_feature(queries[min(k + PREFETCH_DISTANCE, stop - 1)], mask))
        feature = queries[k]
        bucket = _hash_feature(feature, mask)
        while buckets[bucket] and features[buckets[bucket]] != feature:
            bucket = (bucket + 1) & mask
        if is_inserting and not buckets[bucket]:
            buckets[bucket] = size + inserted
            features[size + inserted] = feature
            inserted += 1
        slots[k] = buckets[bucket]
    return (inserted,)


class FeatureIndex:
    """`features` maps slots to features. Its length is the capacity."""

    def __init__(self, features: np.ndarray) -> None:
        self._features = features
        self._buckets = np.zeros(2 << features.size.bit_length(), np.int32)
        self.size = 1

    def _probe(self, queries: np.ndarray, is_inserting: bool) -> np.ndarray:
        queries = np.ascontiguousarray(queries, np.int32)
        slots = np.empty(queries.size, np.int32)
        table = self._buckets, self._buckets.size - 1, self._features, self.size
        arguments = *table, is_inserting, queries, slots
        if is_inserting:
            self.size += int(_probe_buckets(SERIAL, slots.size, slots.size + 1, *arguments).total)
        else:
            get_active_config().run_kernel(
                LOOKUP_WORK * slots.size, _probe_buckets, slots.size, 4096, *arguments
            )
        return slots

    def insert(self, queries: np.ndarray) -> np.ndarray:
        """Return the slots, with new features numbered in order of first appearance."""
        return self._probe(queries, True)

    def find(self, queries: np.ndarray) -> np.ndarray:
        """Return the slots, with 0 for a feature that is absent."""
        return self._probe(queries, False)
