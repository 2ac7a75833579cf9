"""The fixed mapping from a table's columns to features. It imports neither Numba nor PyArrow."""

import collections
import dataclasses
import functools
import itertools
import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple, Self

MAX_COLUMNS = 2048
MAX_CROSSES = 1024
MAX_CROSS_SIZE = 8
MAX_EDGES = 1024
MAX_FEATURES = 2**31 - 1


class Scaling(NamedTuple):
    """The feature (f(x) - mean) / std, with x clipped to [low, high].

    f(x) is sign(x)·log(1 + |x|) if `is_log`, and otherwise x.
    """

    is_log: bool
    mean: float
    std: float
    low: float
    high: float


class NumericColumn(NamedTuple):
    """Bin k holds the values from `edges[k - 1]` up to, but not including, `edges[k]`."""

    name: str
    edges: tuple[float, ...]
    scaling: Scaling | None = None

    @property
    def feature_count(self) -> int:
        """One for a missing value, one for each bin, and one for the scaled value."""
        return len(self.edges) + (2 if self.scaling is None else 3)


@dataclasses.dataclass(frozen=True)
class Schema:
    """The numeric columns own the first features. Categories and crosses are hashed into the rest.

    A column may be both numeric and categorical. Construction validates what the kernels trust.
    """

    n_features: int
    numeric: tuple[NumericColumn, ...] = ()
    categorical: tuple[str, ...] = ()
    crosses: tuple[tuple[str, ...], ...] = ()
    dropped: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        check_limits(len(self.column_names), len(self.crosses))
        for names in self.categorical, [column.name for column in self.numeric]:
            if len(set(names)) < len(names) or not all(isinstance(name, str) for name in names):
                raise ValueError(f"column names must be distinct strings, got {names!r:.200}")
        if not self.column_names:
            raise ValueError("the table has no column to encode")
        for column in self.numeric:
            _check_numeric_column(column)
        for cross in self.crosses:
            self._check_cross(cross)
        minimum = self.first_hashed_feature + 1
        if type(self.n_features) is not int or not minimum <= self.n_features <= MAX_FEATURES:
            raise ValueError(
                f"n_features must be an integer from {minimum} to {MAX_FEATURES} for these "
                f"columns, got {self.n_features!r}"
            )

    def _check_cross(self, cross: tuple[str, ...]) -> None:
        if not 2 <= len(set(cross)) == len(cross) <= MAX_CROSS_SIZE:
            raise ValueError(
                f"a cross must have 2 to {MAX_CROSS_SIZE} distinct columns, got {cross!r:.200}"
            )
        for name in cross:
            if name not in self.column_names:
                raise ValueError(f"the cross {cross!r} uses column {name!r}, which is dropped")

    @functools.cached_property
    def term_names(self) -> tuple[str, ...]:
        """A term is one use of a column: the numeric terms come first, then the categorical."""
        return (*(column.name for column in self.numeric), *self.categorical)

    @functools.cached_property
    def column_names(self) -> tuple[str, ...]:
        """The columns that a table or a record must have."""
        return tuple(dict.fromkeys(self.term_names))

    @property
    def first_hashed_feature(self) -> int:
        return sum(column.feature_count for column in self.numeric)

    def describe(self) -> list[str]:
        """Return a line for each encoding in use, with its columns."""
        groups: dict[str, list[str]] = {}
        for name, edges, scaling in self.numeric:
            encodings = ["bins"] if edges or scaling is None else []
            if scaling is not None:
                encodings.append("log" if scaling.is_log else "linear")
            groups.setdefault(f"numeric ({' + '.join(encodings)})", []).append(name)
        groups["categorical"] = list(self.categorical)
        groups["crosses"] = [":".join(cross) for cross in self.crosses]
        groups["dropped"] = list(self.dropped)
        return [f"{title}: {', '.join(names)}" for title, names in groups.items() if names]

    def to_document(self) -> dict[str, Any]:
        """Return plain JSON data, for model files and pickles."""
        numeric = [
            {"name": name, "edges": list(edges), "scaling": scaling and scaling._asdict()}
            for name, edges, scaling in self.numeric
        ]
        return {
            "n_features": self.n_features,
            "numeric": numeric,
            "categorical": list(self.categorical),
            "crosses": [list(cross) for cross in self.crosses],
            "dropped": list(self.dropped),
        }

    @classmethod
    def from_document(cls, document: Mapping[str, Any]) -> Self:
        numeric = (
            NumericColumn(
                column["name"],
                tuple(column["edges"]),
                None if column["scaling"] is None else Scaling(**column["scaling"]),
            )
            for column in document["numeric"]
        )
        return cls(
            document["n_features"],
            tuple(numeric),
            tuple(document["categorical"]),
            tuple(map(tuple, document["crosses"])),
            tuple(document["dropped"]),
        )


def check_limits(column_count: int, cross_count: int) -> None:
    if column_count > MAX_COLUMNS:
        raise ValueError(f"at most {MAX_COLUMNS} columns can be encoded, got {column_count}")
    if cross_count > MAX_CROSSES:
        raise ValueError(f"at most {MAX_CROSSES} crosses can be encoded, got {cross_count}")


def check_columns(available: Sequence[Any], required: Iterable[str], source: str) -> None:
    """Raise unless each of `required` occurs exactly once among the columns of `source`."""
    counts = collections.Counter(available)
    required = list(dict.fromkeys(required))
    if missing := [name for name in required if name not in counts]:
        raise ValueError(
            f"{source} has no column {', '.join(map(repr, missing)):.300}; "
            f"its columns are {', '.join(map(repr, available)):.300}"
        )
    for name in required:
        if counts[name] > 1:
            raise ValueError(f"{source} has {counts[name]} columns named {name!r}")


def _check_numeric_column(column: NumericColumn) -> None:
    bounds = (-math.inf, *column.edges, math.inf)
    if len(column.edges) > MAX_EDGES or not all(a < b for a, b in itertools.pairwise(bounds)):
        raise ValueError(
            f"column {column.name!r} needs at most {MAX_EDGES} finite, increasing bin edges, "
            f"got {list(column.edges)!r:.200}"
        )
    scaling = column.scaling
    if scaling is not None and not (
        all(map(math.isfinite, scaling)) and scaling.std > 0 and scaling.low <= scaling.high
    ):
        raise ValueError(f"column {column.name!r} has the invalid {scaling}")
