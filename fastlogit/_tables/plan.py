"""A schema as flat arrays for the kernels, and the steps that turn cells into a row.

A row has an entry for each term, then one for each cross, then one for each scaled number.
"""

import math
import zlib
from typing import NamedTuple

import numpy as np
from numpy import int64, uint32, uint64

from fastlogit._io.errors import Option, OptionError
from fastlogit._io.libsvm.intrinsics import multiply_high
from fastlogit._jit.decorators import inline
from fastlogit._jit.intrinsics import Pointer, offset_pointer
from fastlogit._tables.intrinsics import EDGE_BLOCK_SIZE, count_edges_up_to
from fastlogit._tables.schema import MAX_COLUMNS, MAX_CROSSES, Schema

MAX_ENTRIES = 3 * MAX_COLUMNS + MAX_CROSSES
INVALID_INDEX = -1  # marks text in a numeric column

# `Plan.layout` has a header, a descriptor for each term, and each cross's size and terms.
NUMERIC_COUNT, TERM_COUNT, ENTRY_COUNT, _CROSS_COUNT, _FIRST_HASHED, _HASHED_COUNT = range(6)
_HEADER_SIZE = 6
SEED, _FIRST_FEATURE, _CONSTANTS_OFFSET, _EDGE_COUNT, _SCALED_ENTRY = range(5)
_DESCRIPTOR_SIZE = 5
# `Plan.constants` has each numeric column's `Scaling`, followed by its edges and their padding.
_IS_LOG, _MEAN, _STD, _LOW, _HIGH, _FIRST_EDGE = range(6)

_CROSS_MULTIPLIER = 0x9E3779B1


class Plan(NamedTuple):
    schema: Schema
    layout: np.ndarray
    constants: np.ndarray
    entry_count: int
    has_values: bool  # otherwise every value is 1


def get_cross_terms(schema: Schema) -> list[list[int]]:
    """A cross uses a column's category if it has one, and otherwise its bin."""
    terms = {name: term for term, name in enumerate(schema.term_names)}
    return [[terms[name] for name in cross] for cross in schema.crosses]


def create_plan(schema: Schema) -> Plan:
    term_count = len(schema.term_names)
    unscaled_count = term_count + len(schema.crosses)
    entry_count = unscaled_count
    descriptors: list[int] = []
    constants: list[float] = []
    first_feature = 0
    for column in schema.numeric:
        scaled_entry = 0 if column.scaling is None else entry_count
        descriptors += [0, first_feature, len(constants), len(column.edges), scaled_entry]
        constants += [*(column.scaling or [0.0] * _FIRST_EDGE), *column.edges]
        constants += [math.nan] * (-len(column.edges) % EDGE_BLOCK_SIZE)
        first_feature += column.feature_count
        if column.scaling is not None:
            entry_count += 1
    for name in schema.categorical:
        descriptors += [zlib.crc32(f"{name}=".encode()), 0, 0, 0, 0]
    # An odd modulus mixes all bits. The low bits of a CRC alone collide in regular patterns.
    hashed_count = (schema.n_features - first_feature - 1) | 1
    layout = [len(schema.numeric), term_count, entry_count, len(schema.crosses)]
    layout += [first_feature, hashed_count, *descriptors]
    for terms in get_cross_terms(schema):
        layout += [len(terms), *terms]
    has_values = entry_count > unscaled_count
    return Plan(schema, np.array(layout), np.array(constants, np.float64), entry_count, has_values)


def create_number_error(location: str, name: str, value: object) -> OptionError:
    decimal_advice = ("read decimal commas with ", Option("decimal", ","), ", ")
    return OptionError(
        f"{location}: column {name!r} is numeric, but has the value {value!r:.80}; correct it, ",
        *(decimal_advice if "," in str(value) else ()),
        "or train with ",
        Option("categorical", [name]),
    )


@inline
def get_descriptor(layout: Pointer, term: int) -> Pointer:
    return offset_pointer(layout, _HEADER_SIZE + term * _DESCRIPTOR_SIZE)


@inline
def encode_number(
    value: float, descriptor: Pointer, all_constants: Pointer, indices: Pointer, values: Pointer
) -> int:
    """Return the feature of the bin, and write the row's scaled entry if the column has one."""
    constants = offset_pointer(all_constants, descriptor[_CONSTANTS_OFFSET])
    first_feature = descriptor[_FIRST_FEATURE]
    edge_count = descriptor[_EDGE_COUNT]
    is_missing = math.isnan(value)
    entry = descriptor[_SCALED_ENTRY]
    if entry:
        clipped = min(max(value, constants[_LOW]), constants[_HIGH])
        if constants[_IS_LOG]:
            clipped = math.copysign(math.log1p(abs(clipped)), clipped)
        indices[entry] = first_feature + edge_count + 2
        values[entry] = 0.0 if is_missing else (clipped - constants[_MEAN]) / constants[_STD]
    feature = first_feature + (0 if is_missing else 1)
    for edge in range(_FIRST_EDGE, _FIRST_EDGE + edge_count, EDGE_BLOCK_SIZE):
        feature += count_edges_up_to(offset_pointer(constants, edge), value)
    return feature


@inline
def finish_row(layout: Pointer, indices: Pointer) -> None:
    """Given each term's bin feature or hash, add the crosses and turn the hashes into features."""
    term_count = layout[TERM_COUNT]
    hashed_stop = term_count + layout[_CROSS_COUNT]
    cross = get_descriptor(layout, term_count)
    for entry in range(term_count, hashed_stop):
        combined = 1  # 0 would make a cross with feature 0 equal to its other term
        for position in range(1, cross[0] + 1):
            combined = (combined * _CROSS_MULTIPLIER + indices[cross[position]]) & 0xFFFFFFFF
        indices[entry] = combined
        cross = offset_pointer(cross, cross[0] + 1)
    first_hashed = layout[_FIRST_HASHED]
    hashed_count = uint64(layout[_HASHED_COUNT])
    # hash % hashed_count, by Lemire, Kaser and Kurz's "Faster Remainder by Direct Computation".
    reciprocal = ~uint64(0) // hashed_count + uint64(1)
    for entry in range(layout[NUMERIC_COUNT], hashed_stop):
        remainder = multiply_high(reciprocal * uint32(indices[entry]), hashed_count)
        indices[entry] = first_hashed + int64(remainder)
