"""A block of rows in a worker's memory."""

import contextlib
import threading
from collections.abc import Iterator
from typing import Any, NamedTuple

from dask.sizeof import sizeof

from fastlogit._exceptions import NonFiniteValueError
from fastlogit._validation.frames import add_column_name


@contextlib.contextmanager
def annotate_errors(block_name: str, columns: list[Any] | None = None) -> Iterator[None]:
    """Add the block's name to an error, and the column's name if it is about an element of X."""
    try:
        yield
    except Exception as error:
        if type(error) in (TypeError, ValueError, NonFiniteValueError):
            add_column_name(error, "X", columns)
            raise type(error)(f"in {block_name}: {error}") from error
        error.add_note(f"in {block_name}")
        raise


class CacheMiss(Exception):
    """A block lacks cached state that it can rebuild only from vectors that the client has."""


class BlockData(NamedTuple):
    """As the user passed it, except that X is a NumPy array or a CSR matrix."""

    X: Any
    y: Any
    sample_weight: Any
    offset: Any


class Block:
    """`data` is immutable. The other state is a cache, which is empty in a copy."""

    def __init__(
        self, name: str, X: Any, y: Any, sample_weight: Any, offset: Any, index: int
    ) -> None:
        self.name = name
        self.index = index
        self.data = BlockData(X, y, sample_weight, offset)
        self.lock = threading.Lock()  # Dask may run a task twice concurrently
        self.local_loss: Any = None  # a `Loss` or `DataTerm` over `data`
        self.version: int | None = None  # of the parameters that the logits or curvature are for
        self.curvature: Any = None
        self.shard: Any = None  # for stochastic training

    def __reduce__(self) -> tuple[type, tuple[Any, ...]]:
        return Block, (self.name, *self.data, self.index)

    def __sizeof__(self) -> int:
        return sizeof(self.data)
