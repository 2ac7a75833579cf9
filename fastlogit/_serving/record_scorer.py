"""Encodes and scores one record in a single compiled call."""

import math
from typing import Any

import numpy as np

from fastlogit._backends.contract import ABSENT
from fastlogit._jit.decorators import gil_kernel, inline
from fastlogit._jit.intrinsics import (
    Pointer,
    allocate_stack_float64,
    allocate_stack_int32,
    offset_pointer,
    prefetch,
)
from fastlogit._tables.plan import ENTRY_COUNT, MAX_ENTRIES, create_plan
from fastlogit._tables.records import (
    SUCCESS,
    TYPE_ADDRESSES,
    RecordEncoder,
    encode_fields,
    normalize_value,
)
from fastlogit._tables.schema import Schema

# `parameters` is one array, as each argument of a kernel costs time: these, then TYPE_ADDRESSES.
_BUCKET_SHIFT, _WIDTH, _LOGIT_COUNT, _FIRST_TYPE_ADDRESS = range(4)


@inline
def _find_positions(
    indices: Pointer, values: Pointer, count: int, shift: int, bucket_starts: Pointer, rows: Pointer
) -> int:
    """Replace features by their positions in `rows`. Drop the absent ones, and count the rest."""
    for entry in range(count):  # a separate loop, so that the cache misses overlap
        prefetch(rows, bucket_starts[(indices[entry] + 1) >> shift])
    found_count = 0
    for entry in range(count):
        row = indices[entry] + 1
        low = np.int64(bucket_starts[row >> shift])
        high = np.int64(bucket_starts[(row >> shift) + 1])
        while low < high:
            middle = (low + high) >> 1
            if rows[middle] == row:
                indices[found_count] = middle
                values[found_count] = values[entry]
                found_count += 1
                break
            if rows[middle] < row:
                low = middle + 1
            else:
                high = middle
    return found_count


@inline
def _compute_interactions(
    positions: Pointer, values: Pointer, count: int, weights: Pointer, width: int
) -> float:
    for entry in range(count):  # entries whose hashes collide are one feature
        for earlier in range(entry):
            if positions[earlier] == positions[entry]:
                values[earlier] += values[entry]
                values[entry] = 0.0
    total = 0.0
    for factor in range(1, width):
        partial_sum = 0.0
        for entry in range(count):
            term = weights[positions[entry] * width + factor] * values[entry]
            total += term * partial_sum
            partial_sum += term
    return total


@inline
def _apply_softmax(logits: Pointer, count: int) -> None:
    largest = -math.inf
    for index in range(count):
        largest = max(largest, logits[index])
    total = 0.0
    for index in range(count):
        logits[index] = math.exp(logits[index] - largest)
        total += logits[index]
    for index in range(count):
        logits[index] /= total


@gil_kernel
def _score_fields(
    fields: int,
    offset: float,
    probabilities: Pointer,
    parameters: Pointer,
    layout: Pointer,
    constants: Pointer,
    bucket_starts: Pointer,
    rows: Pointer,
    weights: Pointer,
) -> float:
    """Return the probability of the second class, or NaN if a field cannot be encoded."""
    indices = allocate_stack_int32(MAX_ENTRIES)
    values = allocate_stack_float64(MAX_ENTRIES)
    count = layout[ENTRY_COUNT]
    for entry in range(count):
        values[entry] = 1.0
    types = offset_pointer(parameters, _FIRST_TYPE_ADDRESS)
    if encode_fields(fields, types, layout, constants, indices, values) != SUCCESS:
        return math.nan
    count = _find_positions(indices, values, count, parameters[_BUCKET_SHIFT], bucket_starts, rows)
    width = parameters[_WIDTH]
    if parameters[_LOGIT_COUNT] > 1:
        for index in range(width):
            probabilities[index] = weights[index]
        for entry in range(count):
            for index in range(width):
                probabilities[index] += weights[indices[entry] * width + index] * values[entry]
        _apply_softmax(probabilities, width)
        return probabilities[1]
    logit = weights[0] + offset
    for entry in range(count):
        logit += weights[indices[entry] * width] * values[entry]
    if width > 1:
        logit += _compute_interactions(indices, values, count, weights, width)
    decay = math.exp(-abs(logit))
    return (1.0 if logit > 0 else decay) / (1.0 + decay)


class RecordScorer:
    """It is immutable, so threads may share it."""

    def __init__(
        self, schema: Schema, rows: np.ndarray, weights: np.ndarray, n_logits: int
    ) -> None:
        plan = create_plan(schema)
        self.encoder = RecordEncoder(plan)
        # Hashed features are uniform, so a bucket of their high bits holds one or two of them.
        shift = min((schema.n_features // rows.size).bit_length(), 30)
        bucket_sizes = np.bincount(rows >> shift, minlength=(schema.n_features >> shift) + 1)
        bucket_starts = np.append(0, bucket_sizes.cumsum()).astype(np.int32)
        parameters = np.array([shift, weights.shape[1], n_logits, *TYPE_ADDRESSES])
        self._arrays = parameters, plan.layout, plan.constants, bucket_starts, rows, weights

    def score(self, record: Any, offset: float, probabilities: np.ndarray = ABSENT) -> float:
        """Return the second class's probability. A multiclass model fills `probabilities`."""
        try:
            fields = self.encoder.get_fields(record)
        except (LookupError, TypeError):
            self.encoder.raise_for_record(record, "the record")
        probability = _score_fields(id(fields), offset, probabilities, *self._arrays)
        if math.isnan(probability):
            fields = tuple(map(normalize_value, fields, self.encoder.plan.schema.term_names))
            probability = _score_fields(id(fields), offset, probabilities, *self._arrays)
            if math.isnan(probability):
                self.encoder.encode_one(record)  # raises for an invalid value
                raise ValueError("the logit of the record overflows")
        return probability
