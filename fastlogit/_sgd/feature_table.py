"""Optimizer states and statistics of the features in use, whatever the declared width."""

from typing import NamedTuple, Self

import numpy as np

from fastlogit._config import get_active_config
from fastlogit._jit.decorators import parallel_kernel
from fastlogit._matrices.feature_index import INTERCEPT_FEATURE, FeatureIndex
from fastlogit._sgd.optimizers import RAW, UPDATE_COUNT

# The rows of `FeatureTable.statistics`.
SCALE = 0  # about 1 / the root mean square of the non-zeros; 0 until there is one
COUNT = 1  # of non-zeros, weighted
SQUARE_SUM = 2  # of the non-zeros other than the largest
MAX_SQUARE = 3
FIRST_TIME = 4  # rows trained on before the feature first appeared
DISCOUNT_TIME = 5  # the half-lives that have been applied to the feature
STATISTIC_COUNT = 6

CACHE_LINE_BYTES = 64
MIN_COMPACTED_SIZE = 1 << 13
SLOT_COPY_WORK = 32  # in matrix entries


def _allocate_states(shape: tuple[int, ...]) -> np.ndarray:
    """Aligned zeros, so that no state spans two cache lines."""
    size = int(np.prod(shape))
    memory = np.zeros(size + CACHE_LINE_BYTES // 8)
    start = -memory.ctypes.data % CACHE_LINE_BYTES // 8
    return memory[start : start + size].reshape(shape)


class _Slots(NamedTuple):
    slots: np.ndarray
    states: np.ndarray
    statistics: np.ndarray
    capacity: int


@parallel_kernel
def _copy_slots(start: int, stop: int, source: _Slots, target: _Slots, state_stride: int) -> None:
    for k in range(start, stop):
        for field in range(state_stride):
            value = source.states[source.slots[k] * state_stride + field]
            target.states[target.slots[k] * state_stride + field] = value
    for row in range(STATISTIC_COUNT):
        for k in range(start, stop):
            value = source.statistics[row * source.capacity + source.slots[k]]
            target.statistics[row * target.capacity + target.slots[k]] = value


class FeatureTable:
    """Slot 0 is the intercept's. Arrays may have spare capacity beyond `size` slots."""

    def __init__(self, features: np.ndarray, width: int, state_size: int) -> None:
        """Zeros for the intercept and for each of `features`, which are distinct."""
        self.features = np.concatenate(([INTERCEPT_FEATURE], features), dtype=np.int32)
        self.size = self.features.size
        self.statistics = np.zeros((STATISTIC_COUNT, self.size))
        self.states = _allocate_states((self.size, width, state_size))
        self.is_direct = False  # whether slot j + 1 is that of feature j, used or not
        self.known_has_scales: bool | None = None  # whoever writes a scale must update or clear it
        self._index: FeatureIndex | None = None

    def has_scales(self) -> bool:
        """Whether any scale is other than 0 or 1."""
        if self.known_has_scales is None:
            scales = self.statistics[SCALE]
            self.known_has_scales = bool((scales != (scales != 0)).any())
        return self.known_has_scales

    def get_features(self) -> np.ndarray:
        """Those of slots 1 and up."""
        return self.features[1 : self.size]

    def copy(self) -> Self:
        copy = type(self)(self.get_features(), *self.states.shape[1:])
        copy.statistics[...] = self.statistics[:, : self.size]
        copy.states[...] = self.states[: self.size]
        copy.is_direct = self.is_direct
        return copy

    def expand(self, n_features: int, copy: bool) -> Self:
        """A direct table with the same contents."""
        if self.is_direct and self.size == self.features.size == n_features + 1:
            return self.copy() if copy else self
        direct = type(self)(np.arange(n_features, dtype=np.int32), *self.states.shape[1:])
        direct.is_direct = True
        direct.known_has_scales = self.has_scales()
        direct._copy_slots(self.features[: self.size] + 1, self, np.arange(self.size))
        return direct

    def find_used_slots(self) -> np.ndarray:
        """Those from 1 up that hold anything but a default scale."""
        is_used = self.statistics[COUNT, 1 : self.size] != 0
        states = self.states[1 : self.size]
        is_used |= ((states[..., UPDATE_COUNT] != 0) | (states[..., RAW] != 0)).any(axis=1)
        return np.flatnonzero(is_used) + 1

    def is_mostly_unused(self) -> bool:
        if not self.is_direct or self.size <= MIN_COMPACTED_SIZE:
            return False
        sample = self.states[1 : self.size : 1 + self.size // 1024, 0, UPDATE_COUNT]
        return bool(np.count_nonzero(sample) < sample.size / 2)

    def compact(self, required: np.ndarray) -> Self:
        used = self.features[self.find_used_slots()]
        return self.select(np.append(used, required[~np.isin(required, used)]))

    def _get_index(self) -> FeatureIndex:
        """Built on demand, as a single `fit` looks nothing up."""
        if self._index is None or self._index.size != self.size:
            index = FeatureIndex(self.features)
            index.insert(self.get_features().copy())
            self._index = index
        return self._index

    def find(self, features: np.ndarray) -> np.ndarray:
        """Return the slots, with 0 for a feature that is absent."""
        if self.is_direct or self.size == 1:
            return np.where(features < self.size - 1, features + 1, 0).astype(np.int32)
        return self._get_index().find(features)

    def select(self, features: np.ndarray) -> Self:
        """Copy the intercept and `features` to a new table, with zeros for those absent."""
        subset = type(self)(features, *self.states.shape[1:])
        slots = self.find(features)
        present = np.flatnonzero(slots)
        subset._copy_slots(np.append(0, present + 1), self, np.append(0, slots[present]))
        return subset

    def insert(self, features: np.ndarray) -> np.ndarray:
        """Return the slots of distinct features, adding zeros for those absent."""
        slots = self.find(features)
        absent = np.flatnonzero(slots == 0)
        if self.size + absent.size > self.features.size:
            self._grow(self.size + absent.size)
        if absent.size:
            self.is_direct = False
            index = self._get_index()
            slots[absent] = index.insert(features[absent])
            self.size = index.size
        return slots

    def _grow(self, size: int) -> None:
        capacity = size + size // 2  # geometric growth keeps a long stream linear
        features = np.resize(self.features, capacity)
        statistics = np.zeros((STATISTIC_COUNT, capacity))
        statistics[:, : self.size] = self.statistics[:, : self.size]
        states = _allocate_states((capacity, *self.states.shape[1:]))
        states[: self.size] = self.states[: self.size]
        vars(self).update(features=features, statistics=statistics, states=states, _index=None)

    def update(self, subset: Self) -> None:
        """The inverse of `select`. It is idempotent, so an interrupted call can be repeated."""
        slots = np.append(0, self.insert(subset.get_features()))
        self.known_has_scales = None
        self._copy_slots(slots, subset, np.arange(subset.size))

    def _copy_slots(
        self, slots: np.ndarray, source: "FeatureTable", source_slots: np.ndarray
    ) -> None:
        target_slots = _Slots(
            slots.astype(np.int32), self.states, self.statistics, self.features.size
        )
        origin = _Slots(
            source_slots.astype(np.int32), source.states, source.statistics, source.features.size
        )
        arguments = slots.size, 1024, origin, target_slots, self.states[0].size
        get_active_config().run_kernel(SLOT_COPY_WORK * slots.size, _copy_slots, *arguments)
