"""A dynamic array that is never resident twice while it grows."""

import numpy as np
from numpy.typing import DTypeLike

_COPY_BYTES = 2**21
_MAX_GROWTH_FACTOR = 16


class GrowingArray:
    """Spare capacity takes no memory until it is written. No view may outlive a reallocation."""

    def __init__(self, dtype: DTypeLike, initial: tuple[int, ...] = ()) -> None:
        self._array = np.array(initial, dtype)
        self.size = len(initial)

    def reserve(self, count: int, input_fraction: float | None) -> np.ndarray:
        """A view of the next `count` elements, which complete `input_fraction` of the input."""
        required = self.size + count
        if required > len(self._array):
            self._reallocate(self._estimate_capacity(required, input_fraction))
        return self._array[self.size : required]

    def _estimate_capacity(self, required: int, input_fraction: float | None) -> int:
        if not input_fraction:
            return 2 * required
        estimate = 1.1 * required / input_fraction if input_fraction < 1 else required
        while estimate > _MAX_GROWTH_FACTOR * required:  # a small prefix may be unrepresentative
            estimate /= _MAX_GROWTH_FACTOR
        # Geometric growth bounds the number of reallocations if the estimate is too low.
        return max(int(estimate), required, len(self._array) * 5 // 4)

    def _reallocate(self, capacity: int) -> None:
        """Copy from the end, and shrink the old array after each step."""
        larger = np.empty(capacity, self._array.dtype)
        step = _COPY_BYTES // larger.itemsize
        for stop in range(self.size, 0, -step):
            start = max(stop - step, 0)
            larger[start:stop] = self._array[start:stop]
            self._array.resize(start, refcheck=False)
        self._array = larger

    def commit(self, starts: np.ndarray, counts: np.ndarray) -> None:
        """Append these ascending ranges of the reserved elements, without the gaps between them."""
        reserved = self._array[self.size :]
        targets = counts.cumsum() - counts
        for index in (starts != targets).nonzero()[0]:
            source = reserved[starts[index] : starts[index] + counts[index]]
            reserved[targets[index] : targets[index] + counts[index]] = source
        self.size += int(targets[-1] + counts[-1])

    def finalize(self) -> np.ndarray:
        self._array.resize(self.size, refcheck=False)
        return self._array
