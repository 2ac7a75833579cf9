"""Compiled passes that read and update the optimizer states in a list of slots."""

from typing import NamedTuple, TypeAlias

import numpy as np

from fastlogit._config import get_active_config
from fastlogit._jit.decorators import inline, parallel_kernel, subroutine
from fastlogit._jit.gather import gather_vector, scatter_vector
from fastlogit._jit.intrinsics import (
    LANE_COUNT,
    Pointer,
    allocate_stack_float64,
    allocate_stack_int32,
    broadcast_scalar,
    is_not_null,
    offset_pointer,
    prefetch,
    store_vector,
    sum_lanes,
)
from fastlogit._jit.simd import (
    RECORD_SIZE,
    Vector,
    clip_lanes,
    gather_records,
    iota_lanes,
    scatter_records,
    select_if_zero,
)
from fastlogit._sgd.optimizers import (
    AVERAGE_LAG,
    FTRL,
    RAW,
    SECOND_MOMENT,
    OptimizerConfig,
    ParameterPenalty,
    State,
    StepSize,
    compute_ftrl_curvature,
    compute_theta,
    update_state,
)

PREFETCH_DISTANCE = 32
SLOT_GRAIN = 512 * LANE_COUNT
READ_WORK = 4  # the cost of one parameter, in matrix entries


Offsets: TypeAlias = tuple[int, ...]  # one for each lane


class Penalty(NamedTuple):
    l1: float
    l2: float
    factor_l2: float  # on the θ of the parameters that are not linear


class Parameters(NamedTuple):
    """A table's states. Each slot has `width` parameters, the first `n_logits` of them linear."""

    states: np.ndarray
    scales: np.ndarray  # for each slot; 0 or ABSENT means 1
    frequent_numbers: np.ndarray  # for each slot, non-zero if its linear parameters are skipped
    width: int
    state_size: int
    n_logits: int
    factor_scale: float  # it multiplies the scales of the other parameters
    exceeds_cache: bool  # whether to prefetch
    config: OptimizerConfig


class StepSums(NamedTuple):
    loss: float  # NaN after an overflow; an update alone adds 0
    descent: float  # minus the hypergradient
    variance: float  # of `descent`


class Step(NamedTuple):
    learning_rate: float
    batch_size: float
    time: float  # rows trained on, this batch included
    per_row: Penalty
    total_before: Penalty
    total_after: Penalty
    has_hypergradient: bool


@inline
def _get_offsets(slots: Pointer, index: int, last: int, stride: int) -> Offsets:
    """Lanes past the last slot repeat it."""
    if index + LANE_COUNT <= last:
        own = offset_pointer(slots, index)
        low = own[0] * stride, own[1] * stride, own[2] * stride, own[3] * stride
        return (*low, own[4] * stride, own[5] * stride, own[6] * stride, own[7] * stride)
    return (
        slots[index] * stride,
        slots[min(index + 1, last)] * stride,
        slots[min(index + 2, last)] * stride,
        slots[min(index + 3, last)] * stride,
        slots[min(index + 4, last)] * stride,
        slots[min(index + 5, last)] * stride,
        slots[min(index + 6, last)] * stride,
        slots[min(index + 7, last)] * stride,
    )


@inline
def _load_states(parameters: Parameters, offsets: Offsets, output: int) -> State:
    base = offset_pointer(parameters.states, output * parameters.state_size)
    first = gather_records(base, offsets)
    if parameters.state_size == RECORD_SIZE:
        return (
            *first,
            broadcast_scalar(0.0),
            broadcast_scalar(0.0),
            broadcast_scalar(0.0),
            broadcast_scalar(0.0),
        )
    return (*first, *gather_records(offset_pointer(base, RECORD_SIZE), offsets))


@inline
def _store_states(parameters: Parameters, offsets: Offsets, output: int, state: State) -> None:
    base = offset_pointer(parameters.states, output * parameters.state_size)
    scatter_records(base, offsets, state[:RECORD_SIZE])
    if parameters.state_size > RECORD_SIZE:
        scatter_records(offset_pointer(base, RECORD_SIZE), offsets, state[RECORD_SIZE:])


@inline
def _load_scales(parameters: Parameters, slots: Pointer, index: int, last: int) -> Vector:
    if not is_not_null(parameters.scales):
        return broadcast_scalar(1.0)
    scale = gather_vector(parameters.scales, _get_offsets(slots, index, last, 1))
    return select_if_zero(scale, 1.0, scale)


@inline
def _scale_penalty(
    parameters: Parameters, penalty: Penalty, scale: Vector, is_linear: bool
) -> ParameterPenalty:
    if is_linear:
        return ParameterPenalty(penalty.l1 * scale, penalty.l2 * scale * scale)
    return ParameterPenalty(
        broadcast_scalar(0.0), broadcast_scalar(penalty.factor_l2 * parameters.factor_scale**2)
    )


@inline
def _mask_intercept(scale: Vector, slots: Pointer, index: int) -> Vector:
    """The intercept has slot 0 and no penalty. A list that holds it holds it first."""
    return select_if_zero(iota_lanes(index), 0.0, scale) if slots[0] == 0 else scale


@inline
def prefetch_slot(parameters: Parameters, slot: int) -> None:
    stride = parameters.width * parameters.state_size
    for field in range(0, stride, 8):
        prefetch(parameters.states, slot * stride + field)
    if is_not_null(parameters.scales):
        prefetch(parameters.scales, slot)


@inline
def _keep_frequent(
    parameters: Parameters, slots: Pointer, index: int, last: int, old: Vector, new: Vector
) -> Vector:
    """For the first parameter of a model with factors, which alone lists frequent features."""
    numbers = gather_vector(parameters.frequent_numbers, _get_offsets(slots, index, last, 1))
    return select_if_zero(numbers, new, old)


@inline
def _read_lanes(
    parameters: Parameters,
    slots: Pointer,
    index: int,
    last: int,
    output: int,
    total: Penalty,
    is_averaged: bool,
) -> Vector:
    scale = _load_scales(parameters, slots, index, last)
    is_linear = output < parameters.n_logits
    offsets = _get_offsets(slots, index, last, parameters.width * parameters.state_size)
    state = _load_states(parameters, offsets, output)
    penalty = _scale_penalty(parameters, total, _mask_intercept(scale, slots, index), is_linear)
    theta = compute_theta(parameters.config, state, penalty)
    if is_averaged:
        theta = select_if_zero(theta, 0.0, theta + state[AVERAGE_LAG])
    return theta * (scale * (1.0 if is_linear else parameters.factor_scale))


@subroutine
def refresh_slots(
    parameters: Parameters, slots: Pointer, count: int, total: Penalty, coef: Pointer
) -> None:
    """Store the coefficients to take a gradient at in `coef`, which has a row for every slot."""
    for index in range(0, count, LANE_COUNT):
        offsets = _get_offsets(slots, index, count - 1, parameters.width)
        for output in range(parameters.width):
            values = _read_lanes(parameters, slots, index, count - 1, output, total, False)
            scatter_vector(offset_pointer(coef, output), offsets, values)


@parallel_kernel
def _read_parameters(
    start: int,
    stop: int,
    parameters: Parameters,
    slots: Pointer,
    total: Penalty,
    is_averaged: bool,
    out: Pointer,
) -> None:
    """Store a row of coefficients for each of `slots` or, if that is absent, for every slot."""
    own = allocate_stack_int32(LANE_COUNT)
    buffer = allocate_stack_float64(LANE_COUNT)
    for index in range(start, stop, LANE_COUNT):
        count = min(LANE_COUNT, stop - index)
        for lane in range(count):
            own[lane] = slots[index + lane] if is_not_null(slots) else index + lane
        upcoming = index + PREFETCH_DISTANCE
        for k in range(upcoming, min(upcoming + LANE_COUNT, stop if is_not_null(slots) else 0)):
            prefetch_slot(parameters, slots[k])
        for output in range(parameters.width):
            store_vector(
                buffer, 0, _read_lanes(parameters, own, 0, count - 1, output, total, is_averaged)
            )
            for lane in range(count):
                out[(index + lane) * parameters.width + output] = buffer[lane]


def _read_into(
    parameters: Parameters, slots: np.ndarray, total: Penalty, is_averaged: bool, out: np.ndarray
) -> np.ndarray:
    arguments = len(out), SLOT_GRAIN, parameters, slots, total, is_averaged, out
    get_active_config().run_kernel(READ_WORK * out.size, _read_parameters, *arguments)
    return out


def read_slots(parameters: Parameters, slots: np.ndarray, total: Penalty) -> np.ndarray:
    out = np.empty((slots.size, parameters.width))
    return _read_into(parameters, slots.astype(np.int32, copy=False), total, True, out)


def read_all(
    parameters: Parameters, count: int, total: Penalty, is_averaged: bool, dtype: type = np.float64
) -> np.ndarray:
    out: np.ndarray = np.empty((count, parameters.width), dtype)
    return _read_into(parameters, np.empty(0, np.int32), total, is_averaged, out)


@inline
def _compute_shrinkage_derivative(
    config: OptimizerConfig, state: State, theta: Vector, total: ParameterPenalty
) -> Vector:
    """Minus the derivative of FTRL's θ with respect to the logarithm of the penalty."""
    l1_part = select_if_zero(theta, 0.0, clip_lanes(state[RAW], 0.0 - total.l1, total.l1))
    curvature = compute_ftrl_curvature(config, state)
    return (l1_part + total.l2 * theta) / (curvature + total.l2)


@inline
def _update_slots(
    parameters: Parameters, slots: Pointer, count: int, step: Step, gradient: Pointer, coef: Pointer
) -> StepSums:
    config = parameters.config
    width = parameters.width
    step_size = StepSize(step.learning_rate, step.batch_size, step.time)
    zeros = overflow = descent = variance = broadcast_scalar(0.0)
    last = count - 1
    for index in range(0, count, LANE_COUNT):
        upcoming = index + PREFETCH_DISTANCE
        if upcoming + LANE_COUNT <= count and parameters.exceeds_cache:
            for k in range(upcoming, upcoming + LANE_COUNT):
                prefetch_slot(parameters, slots[k])
                prefetch(coef, slots[k] * width)
                prefetch(gradient, slots[k] * width)
        offsets = _get_offsets(slots, index, last, width)
        state_offsets = _get_offsets(slots, index, last, width * parameters.state_size)
        scale = _load_scales(parameters, slots, index, last)
        penalty_scale = _mask_intercept(scale, slots, index)
        is_in_range = clip_lanes(count - iota_lanes(index), 0.0, 1.0)
        for output in range(width):
            is_linear = output < parameters.n_logits
            own_scale = scale * (1.0 if is_linear else parameters.factor_scale)
            own_gradient = offset_pointer(gradient, output)
            sums = gather_vector(own_gradient, offsets)
            remainder = zeros
            if output == 0 and width > parameters.n_logits:
                remainder = _keep_frequent(parameters, slots, index, last, sums, zeros)
                sums = _keep_frequent(parameters, slots, index, last, zeros, sums)
            scatter_vector(own_gradient, offsets, remainder)
            slope = select_if_zero(is_in_range, 0.0, sums * own_scale)
            state = _load_states(parameters, state_offsets, output)
            before = _scale_penalty(parameters, step.total_before, penalty_scale, is_linear)
            theta = compute_theta(config, state, before)
            if step.has_hypergradient and is_linear:
                term = slope * _compute_shrinkage_derivative(config, state, theta, before)
                descent = descent + term
                variance = variance + term * term
            per_row = _scale_penalty(parameters, step.per_row, penalty_scale, is_linear)
            total = _scale_penalty(parameters, step.total_after, penalty_scale, is_linear)
            state = update_state(config, state, theta, slope, per_row, total, step_size)
            _store_states(parameters, state_offsets, output, state)
            own_coef = offset_pointer(coef, output)
            values = compute_theta(config, state, total) * own_scale
            values = select_if_zero(slope, gather_vector(own_coef, offsets), values)
            scatter_vector(own_coef, offsets, values)
            overflow = overflow + (state[RAW] + state[SECOND_MOMENT]) * 0.0
    return StepSums(sum_lanes(overflow), sum_lanes(descent), sum_lanes(variance))


@subroutine
def update_slots(
    parameters: Parameters, slots: Pointer, count: int, step: Step, gradient: Pointer, coef: Pointer
) -> StepSums:
    """Consume `gradient` and store `coef`, which both have a row for every slot."""
    return _update_slots(parameters, slots, count, step, gradient, coef)


@subroutine
def update_binary_slots(
    parameters: Parameters, slots: Pointer, count: int, step: Step, gradient: Pointer, coef: Pointer
) -> StepSums:
    """Like `update_slots`, but faster for FTRL with one parameter a slot."""
    if parameters.width > 1 or parameters.state_size > RECORD_SIZE:
        return update_slots(parameters, slots, count, step, gradient, coef)
    # Constants for the default model let LLVM remove the other rules, which frees registers.
    old = parameters.config
    config = OptimizerConfig(
        FTRL, old.learning_rate, 0.0, 1.0, 0.0, old.damping, 0.0, False, False, old.curvature_gain
    )
    constant = Parameters(
        parameters.states,
        parameters.scales,
        parameters.frequent_numbers,
        1,
        RECORD_SIZE,
        1,
        1.0,
        parameters.exceeds_cache,
        config,
    )
    return _update_slots(constant, slots, count, step, gradient, coef)
