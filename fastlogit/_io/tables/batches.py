"""What the readers of each format yield."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import pyarrow as pa


class Batch(NamedTuple):
    """Consecutive rows of one file."""

    table: pa.Table
    lines: np.ndarray  # each row's 1-based number in the file
    source: str
    unit: str  # what `lines` counts: "line" or "row"

    def format_location(self, row: int) -> str:
        return f"{self.source}, {self.unit} {self.lines[row]}"


class PendingBatch(NamedTuple):
    """A batch that any thread may parse."""

    parse: Callable[[], Batch]
    position: int  # the bytes of the file, as stored, up to the batch's end
