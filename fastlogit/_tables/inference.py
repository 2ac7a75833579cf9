"""Chooses each column's encoding from a sample of rows."""

import dataclasses
import re
import sys
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from fastlogit._io.errors import Option, OptionError
from fastlogit._tables import columns
from fastlogit._tables.schema import (
    MAX_FEATURES,
    NumericColumn,
    Scaling,
    Schema,
    check_columns,
    check_limits,
)
from fastlogit._validation.scalars import check_integer

SAMPLE_ROWS = 20_000
NUMERIC_ENCODINGS = ("auto", "bins", "linear", "log")

_BIN_COUNT = 32  # without a scaled feature
_FEATURES_PER_LEVEL = 64  # of the sample; later rows bring more levels
_MIN_FEATURE_BITS = 18
_MAX_FEATURE_BITS = 22
_MAX_STANDARD_SCORE = 1e6  # keeps an infinite value's feature finite
_MIN_ID = 1000  # repeated integers below it are usually quantities
_MIN_UNIQUE_ID = 1e10  # integers above it are ids even if none repeats
_MIN_ROW_NUMBER_ROWS = 1000
_INSPECTED_TEXTS = 32
_MAX_NON_NUMERIC_FRACTION = 0.05

_DATE = re.compile(r"(\d{4}[-/]\d\d[-/]\d\d|\d\d?[-/.]\d\d?[-/.](19|20)\d\d)([ T]\d\d?:\d\d.*)?")
# As spreadsheets display numbers: 1,5  1,234.5  1 234  $5  5%  (5)  5-
_FORMATTED_NUMBER = re.compile(
    r"[-+\N{MINUS SIGN}($€£¥]*\s?(\d+|\d{1,3}([,'\s]\d{3})+|\d{1,3}(\.\d{3})+(?=,))"
    r"([.,]\d+)?\s?[-)%$€£¥]*"
)


def _as_names(names: Any, parameter_name: str) -> list[str]:
    if names is None:
        return []
    if isinstance(names, str | bytes) or not isinstance(names, Iterable):
        raise TypeError(f"{parameter_name} must be a list of column names, got {names!r:.80}")
    return list(map(str, names))


@dataclasses.dataclass
class EncoderSettings:
    """The parameters of `TableEncoder`, as the user gave them."""

    n_features: int | None = None
    categorical: Sequence[str] | None = None
    numeric: Sequence[str] | Mapping[str, Any] | None = None
    drop: Sequence[str] | None = None
    crosses: Sequence[str | Sequence[str]] = ()

    def get_categorical(self) -> list[str]:
        return _as_names(self.categorical, "categorical")

    def get_dropped(self) -> list[str]:
        return _as_names(self.drop, "drop")

    def get_numeric(self) -> dict[str, Any]:
        if isinstance(self.numeric, Mapping):
            return {str(name): encoding for name, encoding in self.numeric.items()}
        return dict.fromkeys(_as_names(self.numeric, "numeric"), "auto")

    def get_crosses(self) -> list[tuple[str, ...]]:
        """Sorted and distinct, so that the order in which they are written changes nothing."""
        if isinstance(self.crosses, str):
            raise TypeError(f"crosses must be a list such as ['site:ad'], got {self.crosses!r}")
        crosses = (
            cross.split(":") if isinstance(cross, str) else _as_names(cross, "a cross")
            for cross in (() if self.crosses is None else self.crosses)
        )
        return sorted({tuple(sorted(cross)) for cross in crosses})

    def get_encoded_names(self) -> list[str]:
        """The columns for which the settings require an encoding."""
        crossed = [name for cross in self.get_crosses() for name in cross]
        return list(dict.fromkeys([*self.get_categorical(), *self.get_numeric(), *crossed]))


def _choose_edges(values: np.ndarray, counts: np.ndarray, bin_count: int) -> tuple[float, ...]:
    """Quantiles that are denser in the tails. A frequent value gets a bin of its own."""
    if values.size <= bin_count:
        edges = values[1:]
        if values.size and (values == np.floor(values)).all():
            edges = np.append(edges, values[-1] + 1)  # a rare count may be absent from the sample
        return tuple(np.unique(edges).tolist())
    max_count = counts.sum() / bin_count
    cumulative = np.minimum(counts, max_count).cumsum()
    quantiles = np.sin(np.arange(1, bin_count) / bin_count * np.pi / 2) ** 2
    frequent = np.flatnonzero(counts >= max_count)
    starts = cumulative.searchsorted(quantiles * cumulative[-1]) + 1
    starts = np.unique(np.concatenate([starts, frequent, frequent + 1]))
    return tuple(values[starts[(starts > 0) & (starts < values.size)]].tolist())


def _compute_signed_log(numbers: np.ndarray) -> np.ndarray:
    return np.copysign(np.log1p(np.abs(numbers)), numbers)


def _compute_absolute_skewness(numbers: np.ndarray) -> float:
    return abs(float((((numbers - numbers.mean()) / numbers.std()) ** 3).mean()))


def _fit_scaling(numbers: np.ndarray, is_log: bool) -> Scaling:
    transformed = _compute_signed_log(numbers) if is_log else numbers
    mean = float(transformed.mean()) if numbers.size else 0.0
    std = (float(transformed.std()) if numbers.size else 0.0) or 1.0
    if is_log:
        return Scaling(True, mean, std, -sys.float_info.max, sys.float_info.max)
    radius = _MAX_STANDARD_SCORE * std
    return Scaling(False, mean, std, mean - radius, mean + radius)


def _fit_numeric_column(name: str, numbers: np.ndarray, encoding: Any) -> NumericColumn:
    """`numbers` has an element for each row of the sample."""
    is_small_sample = numbers.size < SAMPLE_ROWS
    numbers = numbers[np.abs(numbers) < sys.float_info.max]
    values, counts = np.unique(numbers, return_counts=True)
    if not isinstance(encoding, str) and np.ndim(encoding) == 1:
        return NumericColumn(name, tuple(map(float, encoding)))
    if not isinstance(encoding, str) or encoding not in NUMERIC_ENCODINGS:
        raise ValueError(
            f"the numeric encoding of column {name!r} must be one of {NUMERIC_ENCODINGS} or a "
            f"list of bin edges, got {encoding!r:.80}"
        )
    if encoding in ("linear", "log"):
        return NumericColumn(name, (), _fit_scaling(numbers, encoding == "log"))
    # Many rows estimate every bin well, and rows of ones train fastest.
    are_integers = (values == np.floor(values)).all()
    if encoding == "bins" or values.size <= 2 or (are_integers and not is_small_sample):
        return NumericColumn(name, _choose_edges(values, counts, _BIN_COUNT))
    log_skewness = _compute_absolute_skewness(_compute_signed_log(numbers))
    is_linear = _compute_absolute_skewness(numbers) <= 2 * log_skewness and numbers.std() < np.inf
    scaling = _fit_scaling(numbers, not is_linear)
    scaling = scaling._replace(low=float(values[0]), high=float(values[-1]))
    bin_count = max(2, round(numbers.size ** (1 / 3) / 2))
    return NumericColumn(name, _choose_edges(values, counts, bin_count), scaling)


def _has_point_masses(values: np.ndarray, counts: np.ndarray) -> bool:
    """Whether integers repeat more than a smooth distribution explains.

    A smooth distribution gives about as many pairs of rows with equal values as pairs in which the
    second value is the first plus 1.
    """
    capped = np.minimum(counts, 10)  # so that a few frequent values do not decide
    equal_pairs = (capped * (capped - 1)).sum()
    adjacent_pairs = (capped[1:] * capped[:-1])[np.diff(values) == 1].sum()
    return bool(equal_pairs > 2 * adjacent_pairs + values.size / 4 + 20)


def _classify_integers(numbers: np.ndarray) -> str:
    """Return "numeric", "categorical", or "both" if the integers may be either."""
    values, counts = np.unique(numbers, return_counts=True)
    magnitude = np.median(np.abs(values))
    if magnitude >= _MIN_UNIQUE_ID:
        return "categorical"
    other_counts = np.sort(counts)[:-1]  # the mode may be a default value, such as 0
    repeated_fraction = other_counts[other_counts >= 3].sum() / max(1, other_counts.sum())
    if values.size > 2 and repeated_fraction > 0.2 and _has_point_masses(values, counts):
        has_round_values = counts[values % 5 == 0].sum() > 0.9 * numbers.size
        is_quantity = magnitude < _MIN_ID or (has_round_values and values.size > _BIN_COUNT)
        is_mostly_zero = values[counts.argmax()] == 0
        is_id = repeated_fraction > 0.5 and not (is_quantity or is_mostly_zero)
        return "categorical" if is_id else "both"
    # Consecutive ids of similar frequency look like a uniformly distributed quantity.
    is_uniform = np.median(counts) >= max(3, counts.mean() / 2)
    return "both" if is_uniform and values.size > _BIN_COUNT else "numeric"


def _count_distinct(hashes: np.ndarray) -> int:
    """Several times as fast as `np.unique`."""
    return 1 + int(np.count_nonzero(np.diff(np.sort(hashes))))


def _classify_text(name: str, column: pa.ChunkedArray, parsed: columns.ParsedNumbers) -> str:
    """For a column in which some cell is not a number."""
    rows = np.flatnonzero(parsed.is_invalid)
    texts = [column[row].as_py() for row in rows[:_INSPECTED_TEXTS].tolist()]
    texts = [str(text).strip() for text in texts]
    if all(map(_DATE.fullmatch, texts)):
        return "dropped"
    advice = "; or pass ", Option("categorical", [name])
    if all(map(_FORMATTED_NUMBER.fullmatch, texts)):
        raise OptionError(
            f"column {name!r} has formatted numbers, such as {texts[0]!r:.80}; remove thousands "
            "separators and symbols, and read a file that has decimal commas with ",
            Option("decimal", ","),
            *advice,
        )
    fractions = np.unique(parsed.values[parsed.values > np.floor(parsed.values)])
    if fractions.size * _MAX_NON_NUMERIC_FRACTION >= 1:
        text_count = _count_distinct(columns.hash_categories(column, name)[rows])
        if text_count <= fractions.size * _MAX_NON_NUMERIC_FRACTION:
            raise OptionError(
                f"column {name!r} has real numbers, but also {texts[0]!r:.80}; correct it", *advice
            )
    return "categorical"


def _has_noncanonical_integers(name: str, column: pa.ChunkedArray, numbers: np.ndarray) -> bool:
    """Such as 00123 or 12e3, whose category differs from that of their number."""
    array = pa.Array.from_buffers(pa.float64(), numbers.size, [None, pa.py_buffer(numbers)])
    number_hashes = columns.hash_categories(pa.chunked_array([array]), name)
    return bool((number_hashes != columns.hash_categories(column, name)).any())


def _classify_column(name: str, column: pa.ChunkedArray, parsed: columns.ParsedNumbers) -> str:
    """Return "numeric", "categorical", "both" or "dropped"."""
    if parsed.is_invalid.any():
        return _classify_text(name, column, parsed)
    numbers = parsed.values[np.abs(parsed.values) < sys.float_info.max]
    if not numbers.size:
        return "categorical"  # which accepts whatever later rows hold
    if (numbers != np.floor(numbers)).any():
        return "numeric"
    if numbers.size >= _MIN_ROW_NUMBER_ROWS and (np.diff(numbers) == 1).all():
        return "dropped"
    has_infinity = (np.abs(parsed.values) == sys.float_info.max).any()
    if not has_infinity and _has_noncanonical_integers(name, column, parsed.values):
        return "categorical"
    return _classify_integers(numbers)


def _choose_feature_count(table: pa.Table, schema: Schema) -> int:
    if schema.crosses:
        return 2**_MAX_FEATURE_BITS
    needed = schema.first_hashed_feature
    for name in schema.categorical:
        needed += _FEATURES_PER_LEVEL * _count_distinct(columns.hash_categories(table[name], name))
    return 2 ** min(max(needed.bit_length(), _MIN_FEATURE_BITS), _MAX_FEATURE_BITS)


def draw_sample(table: pa.Table) -> pa.Table:
    """Return evenly spaced rows. A column has text there if it has any in the whole table."""
    if table.num_rows <= SAMPLE_ROWS:
        return table
    rows = np.arange(SAMPLE_ROWS) * table.num_rows // SAMPLE_ROWS
    sampled = []
    for name, column in zip(table.column_names, table.columns, strict=True):
        if pa.types.is_primitive(column.type) or pa.types.is_nested(column.type):
            sampled.append(column.take(rows))
            continue
        column = columns.convert_to_text(column, name)
        sample = column.take(rows)
        if not columns.parse_numbers(sample, name).is_invalid.any():
            text_rows = np.flatnonzero(columns.parse_numbers(column, name).is_invalid)
            sample = column.take(np.append(text_rows[:_INSPECTED_TEXTS], rows)[:SAMPLE_ROWS])
        sampled.append(sample)
    return pa.table(sampled, names=table.column_names)


@np.errstate(all="ignore")  # the statistics of huge values overflow, and `Schema` checks them
def infer_schema(table: pa.Table, settings: EncoderSettings) -> Schema:
    """The first SAMPLE_ROWS rows decide. Columns in `settings.drop` may be absent."""
    if settings.n_features is not None:
        check_integer(settings.n_features, "n_features", 1, MAX_FEATURES)
    table = table.slice(0, SAMPLE_ROWS)
    encodings = settings.get_numeric()
    declared = set(settings.get_categorical())
    dropped = settings.get_dropped()
    required = settings.get_encoded_names()
    if conflicts := [name for name in required if name in dropped]:
        raise ValueError(f"column {conflicts[0]!r} is both dropped and given an encoding")
    names = sorted(set(table.column_names).difference(dropped))
    crosses = settings.get_crosses()
    check_limits(len(names), len(crosses))
    check_columns(table.column_names, [*required, *names], "the table")
    if not table.num_rows:
        raise ValueError("the table has no rows to infer the encoding from")
    numeric = []
    categorical = []
    for name in names:
        column = table[name]
        if name not in required and pa.types.is_temporal(column.type):
            dropped.append(name)
            continue
        parsed = columns.parse_numbers(column, name)
        if name in encodings:
            kind = "both" if name in declared else "numeric"
        else:
            kind = "categorical" if name in declared else _classify_column(name, column, parsed)
        if kind == "dropped" and name in required:
            kind = "categorical"
        if kind in ("numeric", "both"):
            numeric.append(_fit_numeric_column(name, parsed.values, encodings.get(name, "auto")))
        if kind in ("categorical", "both"):
            categorical.append(name)
        if kind == "dropped":
            dropped.append(name)
    schema = Schema(
        MAX_FEATURES, tuple(numeric), tuple(categorical), tuple(crosses), tuple(dropped)
    )
    n_features = settings.n_features or _choose_feature_count(table, schema)
    return dataclasses.replace(schema, n_features=int(n_features))
