"""The update rules, each written once, for a vector of parameters at a time.

The rules work on θ = coefficient / scale, where the scale normalizes the feature, and on gradients
that are summed over a batch. docs/sgd-internals.md has the formulas.
"""

import math
from typing import NamedTuple, TypeAlias

import numpy as np

from fastlogit._jit.decorators import inline
from fastlogit._jit.simd import (
    RECORD_SIZE,
    Vector,
    broadcast_like,
    clip_lanes,
    select_if_zero,
    sqrt_lanes,
)
from fastlogit._sgd.options import Options

SGD, ADAGRAD, ADAM, FTRL = range(4)  # the order of options.OPTIMIZERS

# The fields of a parameter's state. FTRL with no average needs the first record alone.
RAW = 0  # θ before the L1 penalty; for FTRL, the numerator of θ
SECOND_MOMENT = 1
CUMULATIVE_L1 = PROXIMAL_CURVATURE = 2  # the second is FTRL's
UPDATE_COUNT = 3  # discounted by `half_life`
AVERAGE_LAG = 4  # the average of θ minus θ, after the last update
FIRST_MOMENT = LAST_THETA = 5  # the second is FTRL's, whose θ changes between updates
LAST_UPDATE_TIME = 6
ADAM_COUNT = 7  # never discounted, as it corrects the moments' bias

# A squared gradient estimates curvature, but a large one mostly shows how far θ has to go.
MAX_CURVATURE_INCREMENT = 20.0
ADAM_BETA2 = 0.999
AVERAGE_POWER = 6.0  # the nth update has a weight of about n ** AVERAGE_POWER in the average


State: TypeAlias = tuple[Vector, ...]  # a vector for each of the fields above


class StepSize(NamedTuple):
    learning_rate: float
    batch_size: float
    time: float  # rows trained on, this batch included


class OptimizerConfig(NamedTuple):
    kind: int
    learning_rate: float
    decay_power: float  # the rate is divided by (1 + steps / decay_steps) ** decay_power
    decay_steps: float
    momentum: float
    damping: float  # added to the root of the second moment
    max_step: float  # of plain SGD; 0 for no limit
    is_implicit: bool  # whether the total L2 penalty damps a step, or only the deferred part
    average: bool
    curvature_gain: float  # FTRL adds this times the squared gradients to its proximal terms


class ParameterPenalty(NamedTuple):
    """L1 and L2 coefficients of θ."""

    l1: Vector
    l2: Vector


def get_state_size(options: Options) -> int:
    return RECORD_SIZE if options.optimizer == "ftrl" and not options.average else 2 * RECORD_SIZE


@inline
def compute_learning_rate(config: OptimizerConfig, step_count: float) -> float:
    if config.decay_power == 0:
        return config.learning_rate
    age = 1 + step_count / config.decay_steps
    return config.learning_rate / (age if config.decay_power == 1 else math.sqrt(age))


@inline
def _apply_soft_threshold(value: Vector, threshold: Vector) -> Vector:
    return value - clip_lanes(value, 0.0 - threshold, threshold)


@inline
def _compute_moment_gain(beta: float, count: Vector) -> Vector:
    """(1 - beta) / (1 - beta ** count), which makes Adam's moments unbiased means."""
    x = clip_lanes(count * -math.log(beta), 0.0, 40.0) * (1 / 64)
    growth = x * (1.0 + x * (1 / 2 + x * (1 / 6 + x * (1 / 24 + x * (1 / 120 + x * (1 / 720))))))
    for _ in range(6):  # from exp(x) - 1 to exp(64 x) - 1
        growth = growth * (growth + 2.0)
    return (1.0 + 1.0 / growth) * (1 - beta)


@inline
def compute_ftrl_curvature(config: OptimizerConfig, state: State) -> Vector:
    return state[PROXIMAL_CURVATURE] + config.damping / config.learning_rate


@inline
def compute_theta(config: OptimizerConfig, state: State, total: ParameterPenalty) -> Vector:
    if config.kind != FTRL:
        return _apply_soft_threshold(state[RAW], state[CUMULATIVE_L1])
    curvature = compute_ftrl_curvature(config, state)
    return _apply_soft_threshold(state[RAW], total.l1) / (curvature + total.l2)


@inline
def _update_ftrl(config: OptimizerConfig, state: State, theta: Vector, gradient: Vector) -> State:
    square = gradient * gradient
    second = state[SECOND_MOMENT] + square
    increment = (sqrt_lanes(second) - sqrt_lanes(state[SECOND_MOMENT])) * (1 / config.learning_rate)
    increment = increment + clip_lanes(square, 0.0, MAX_CURVATURE_INCREMENT) * config.curvature_gain
    raw = state[RAW] - gradient + increment * theta
    return (raw, second, state[PROXIMAL_CURVATURE] + increment, *state[UPDATE_COUNT:])


@inline
def _update_lazily(
    config: OptimizerConfig,
    state: State,
    theta: Vector,
    gradient: Vector,
    per_row: ParameterPenalty,
    total_l2: Vector,
    step: StepSize,
) -> State:
    """SGD, AdaGrad and Adam, which apply the penalty of all rows since the last update."""
    raw, second, cumulative_l1, count, lag, first, last_time, adam_count = state
    rate, batch_size, time = step
    elapsed = time - last_time
    gradient = gradient + elapsed * per_row.l2 * theta
    adam_count = adam_count + 1.0
    if config.kind == ADAGRAD:
        second = second + gradient * gradient
        direction = gradient
        step_size = rate / (sqrt_lanes(second) + config.damping)
        effective_step_size = step_size
    elif config.kind == ADAM:
        mean = gradient / batch_size
        first = first + (mean - first) * _compute_moment_gain(config.momentum, adam_count)
        second = second + (mean * mean - second) * _compute_moment_gain(ADAM_BETA2, adam_count)
        direction = first * batch_size
        step_size = (rate / batch_size) / (sqrt_lanes(second) + config.damping)
        effective_step_size = step_size
    else:
        first = first * config.momentum + gradient / batch_size
        direction = first * batch_size
        step_size = broadcast_like(raw, rate / batch_size)
        effective_step_size = step_size * (1 / (1 - config.momentum))
    # This keeps a large deferred penalty from overshooting, and does not move the fixed point.
    deferred_l2 = (elapsed - batch_size) * per_row.l2
    if config.is_implicit:
        deferred_l2 = clip_lanes(deferred_l2, total_l2, math.inf)
    shrinkage = 1.0 / (1.0 + effective_step_size * deferred_l2)
    change = step_size * shrinkage * direction
    if config.kind == SGD and config.max_step:  # the clip alone would hide a NaN
        change = clip_lanes(change, -config.max_step, config.max_step) + change * 0.0
    cumulative_l1 = cumulative_l1 + effective_step_size * shrinkage * per_row.l1 * elapsed
    last_time = broadcast_like(raw, time)
    return raw - change, second, cumulative_l1, count, lag, first, last_time, adam_count


@inline
def update_state(
    config: OptimizerConfig,
    state: State,
    theta: Vector,
    gradient: Vector,
    per_row: ParameterPenalty,
    total: ParameterPenalty,
    step: StepSize,
) -> State:
    """`gradient` was taken at `theta`."""
    if config.kind == FTRL:
        new = _update_ftrl(config, state, theta, gradient)
    else:
        new = _update_lazily(config, state, theta, gradient, per_row, total.l2, step)
    count = state[UPDATE_COUNT] + 1.0
    lag = state[AVERAGE_LAG]
    first = new[FIRST_MOMENT]
    if config.average:
        new_theta = compute_theta(config, new, total)
        average = lag + (state[LAST_THETA] if config.kind == FTRL else theta)
        lag = (average - new_theta) * (state[UPDATE_COUNT] / (count + AVERAGE_POWER))
        first = new_theta if config.kind == FTRL else first
    # A zero of a dense X leaves a parameter unchanged, as an absent entry of a sparse X does.
    return (
        select_if_zero(gradient, state[0], new[0]),
        select_if_zero(gradient, state[1], new[1]),
        select_if_zero(gradient, state[2], new[2]),
        select_if_zero(gradient, state[3], count),
        select_if_zero(gradient, state[4], lag),
        select_if_zero(gradient, state[5], first),
        select_if_zero(gradient, state[6], new[6]),
        select_if_zero(gradient, state[7], new[7]),
    )


def assign_theta(
    config: OptimizerConfig,
    states: np.ndarray,
    theta: np.ndarray,
    total: ParameterPenalty,
    time: float,
) -> None:
    """The inverse of `compute_theta`, with a row of `states` for each θ. Step sizes are kept."""
    if config.kind == FTRL:
        curvature = states[:, PROXIMAL_CURVATURE] + config.damping / config.learning_rate
        states[:, RAW] = theta * (curvature + total.l2) + np.sign(theta) * total.l1
    else:
        states[:, RAW] = theta + np.sign(theta) * states[:, CUMULATIVE_L1]
        states[:, LAST_UPDATE_TIME] = time
    if config.average:
        states[:, AVERAGE_LAG] = 0
        if config.kind == FTRL:
            states[:, LAST_THETA] = theta


def set_second_moments(config: OptimizerConfig, states: np.ndarray, second: np.ndarray) -> None:
    """As if AdaGrad or FTRL had seen those squared gradients. `assign_theta` must follow."""
    if config.kind in (ADAGRAD, FTRL):
        states[..., SECOND_MOMENT] = second
    if config.kind == FTRL:
        curvature = np.sqrt(second) / config.learning_rate + config.curvature_gain * second
        states[..., PROXIMAL_CURVATURE] = curvature


def discount_history(config: OptimizerConfig, states: np.ndarray, factor: np.ndarray) -> None:
    """Multiply the weight of all earlier gradients by `factor`."""
    states[..., UPDATE_COUNT] *= factor
    if config.kind in (ADAGRAD, FTRL):
        states[..., SECOND_MOMENT] *= factor * factor
    if config.kind == FTRL:
        states[..., RAW] *= factor
        states[..., PROXIMAL_CURVATURE] *= factor
