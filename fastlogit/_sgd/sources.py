"""Where the training loop gets its rows: the protocol, and rows in memory."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple, Protocol, Self

import numpy as np

from fastlogit._matrices.dataset import Rows, compute_class_totals

MAX_HALF_LIVES = 20  # an older row has under a millionth of the weight, and is left out


class Totals(NamedTuple):
    all_rows: int
    weighted_rows: int  # those whose weight is not 0
    weight: float
    class_weights: np.ndarray

    @classmethod
    def from_labels(cls, y: np.ndarray, weight: np.ndarray, n_classes: int) -> Self:
        class_weights = compute_class_totals(y, weight, n_classes)
        if not weight.size:
            return cls(y.size, y.size, float(y.size), class_weights)
        return cls(y.size, int(np.count_nonzero(weight)), float(weight.sum()), class_weights)

    def add(self, other: Self) -> Self:
        return type(self)(*(first + second for first, second in zip(self, other, strict=True)))  # type: ignore[operator]


class BatchSource(Protocol):
    """Rows have their final weights. A batch with more features than the model widens it."""

    totals: Totals | None
    """None for a stream, which can be read only once."""
    resident_rows: Rows | None
    """All rows, if they are one batch that stays in memory."""

    def read_epoch(self, epoch: int, start: int) -> Iterable[Rows]:
        """The batches of an epoch, from number `start` on."""

    def read_all(self) -> Iterable[Rows]:
        """Every row, in any order."""

    def read_sample(self) -> Rows:
        """One batch that represents all rows. It may overwrite the batch that was read last."""


class MemorySource:
    def __init__(self, rows: Rows, n_classes: int, half_life: float | None = None) -> None:
        self._rows = rows._replace(weight=apply_half_life(rows.weight, rows.y.size, half_life))
        self.resident_rows: Rows | None = self._rows
        self.totals: Totals | None = Totals.from_labels(rows.y, self._rows.weight, n_classes)

    def read_epoch(self, epoch: int, start: int) -> Iterator[Rows]:
        if start == 0:
            yield self._rows

    def read_all(self) -> Iterator[Rows]:
        yield self._rows

    def read_sample(self) -> Rows:
        return self._rows


def compute_recency_weights(ages: np.ndarray, half_life: float) -> np.ndarray:
    """`ages` count the rows that follow each row."""
    half_lives = ages / half_life
    return np.where(half_lives < MAX_HALF_LIVES, np.exp2(-half_lives.clip(0, MAX_HALF_LIVES)), 0)


def apply_half_life(weight: np.ndarray, row_count: int, half_life: float | None) -> np.ndarray:
    if half_life is None:
        return weight
    recency = compute_recency_weights(np.arange(row_count)[::-1], half_life)
    return weight * recency if weight.size else recency
