"""Turns parsed labels, weights and offsets into those of the training loop."""

import dataclasses
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from fastlogit._functions import targets
from fastlogit._io.buffer import BufferedRows
from fastlogit._matrices.dataset import Rows, compute_class_totals


def add_offsets(
    row_offsets: np.ndarray | None, constant: float | None
) -> np.ndarray | float | None:
    """The sum of an offset column, which may be None or empty, and an optional constant."""
    if row_offsets is None or not row_offsets.size:
        return constant
    return row_offsets + (constant or 0.0)


@dataclasses.dataclass
class BatchEncoder:
    classes: np.ndarray
    class_weight: Any
    offset: float | None
    decode_labels: Callable[[np.ndarray], np.ndarray]
    get_width: Callable[[], int]

    def _encode_labels(self, y: np.ndarray) -> np.ndarray:
        return targets.encode_labels(self.decode_labels(y), self.classes)

    def encode_targets(self, y: np.ndarray, weight: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The labels and the weights, with the class weights applied."""
        encoded = self._encode_labels(y)
        return targets.apply_class_weights(encoded, weight, self.classes, self.class_weight)

    def resolve_balanced_weights(self, labels: Iterable[tuple[np.ndarray, np.ndarray]]) -> None:
        """Replace class_weight="balanced" by a dict, from the labels and weights of all rows."""
        totals: Any = sum(
            compute_class_totals(self._encode_labels(y), weight, len(self.classes))
            for y, weight in labels
        )
        factors = targets.compute_balanced_weights(totals)
        self.class_weight = dict(zip(self.classes.tolist(), factors.tolist(), strict=True))

    def encode_batch(self, rows: BufferedRows) -> Rows:
        rows.X.resize(rows.y.size, self.get_width())
        offset = add_offsets(rows.offset, self.offset)
        offset = targets.validate_offset(offset, rows.y.size, len(self.classes))
        return Rows(rows.X, *self.encode_targets(rows.y, rows.weight), offset)
