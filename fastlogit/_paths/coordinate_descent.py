"""Minimizes a quadratic model of the loss plus the penalty, without forming the Hessian.

Coordinate descent (Friedman, Hastie and Tibshirani, 2010) sweeps over implicitly centered columns.
Each sweep has a new random order, since a fixed one is slow where columns share a factor. It is
followed by an exact minimization over the plane of its step and the previous one, which makes
successive steps conjugate.
"""

import math
from typing import NamedTuple

import numpy as np

from fastlogit._jit.decorators import inline, serial_kernel, subroutine
from fastlogit._jit.intrinsics import Pointer, add_reassociable, offset_pointer, prefetch
from fastlogit._paths.columns import CscArrays, add_column

MIN_COMPLEMENT = 1e-10  # of 1 - probability
MAX_RATE = 0.995  # of the decrease from one sweep to the next, in the estimate of the remainder
MIN_RATE = 0.3
MAX_PREFETCHED_ENTRIES = 256
# The first sweeps converge quickly without the minimization over a plane, which costs as much
# as a sweep over a few entries for each logit.
MIN_PLAIN_SWEEPS = 3
PLANE_WORK = 8


class QuadraticModel(NamedTuple):
    """Vectors have `size` coordinates, sorted by logit, and then one intercept for each logit."""

    size: int
    nnz: int
    n_logits: int
    fit_intercept: bool
    logit_starts: np.ndarray  # the bounds of each logit's coordinates
    columns: np.ndarray
    gradient: np.ndarray  # of the loss, at the initial parameters
    means: np.ndarray
    variances: np.ndarray  # for an intercept, the sum of the curvature
    l1: np.ndarray
    l2: np.ndarray
    lower: np.ndarray
    upper: np.ndarray
    # The tolerances for the optimality conditions.
    max_violations: np.ndarray  # absolute; the smaller of the next two is added
    max_l1_error: float  # relative to `l1`
    max_flat_gap: float  # for a violation times its coefficient
    curvature: np.ndarray  # (n_logits, n_rows), the diagonal of each row's Hessian
    probabilities: np.ndarray  # (n_logits, n_rows); only read if n_logits > 1
    weight: np.ndarray  # (n_rows,); only read if n_logits > 1


class Direction(NamedTuple):
    parameters: np.ndarray
    logits: np.ndarray  # the change that it causes, (n_logits, n_rows)


class Workspace(NamedTuple):
    step: Direction  # of the last sweep
    momentum: Direction  # of the iteration before it
    row_means: np.ndarray  # (n_rows,)
    other_means: np.ndarray  # (n_rows,)
    order: np.ndarray  # of the coordinates in a sweep


@inline
def minimize_coordinate(
    value: float, gradient: float, curvature: float, l1: float, lower: float, upper: float
) -> float:
    """Soft thresholding, then clipping. `gradient` and `curvature` include the L2 penalty's."""
    if gradient + l1 < curvature * value:
        value -= (gradient + l1) / curvature
    elif gradient - l1 > curvature * value:
        value -= (gradient - l1) / curvature
    else:
        value = 0.0
    return min(max(value, lower), upper)


@subroutine
def _combine(count: int, factor: float, out: Pointer, other_factor: float, other: Pointer) -> None:
    """Set `out` to factor · out + other_factor · other."""
    for index in range(count):
        out[index] = factor * out[index] + other_factor * other[index]


@subroutine
def _dot(count: int, first: Pointer, second: Pointer) -> float:
    total = 0.0
    for index in range(count):
        total = add_reassociable(total, first[index] * second[index])
    return total


@subroutine
def _dot_column(columns: CscArrays, column: int, curvature: Pointer, change: Pointer) -> float:
    start = columns.starts[column]
    length = columns.lengths[column]
    values = offset_pointer(columns.values, start)
    total = 0.0
    if length == columns.n_rows:
        for row in range(length):
            total = add_reassociable(total, values[row] * (curvature[row] * change[row]))
    else:
        rows = offset_pointer(columns.indices, start)
        for entry in range(length):
            term = values[entry] * curvature[rows[entry]] * change[rows[entry]]
            total = add_reassociable(total, term)
    return total


@inline
def _prefetch_column(columns: CscArrays, column: int) -> None:
    """The hardware cannot predict which column comes next."""
    for entry in range(0, min(columns.lengths[column], MAX_PREFETCHED_ENTRIES), 8):
        prefetch(columns.values, columns.starts[column] + entry)


@subroutine
def _sweep_logit(
    columns: CscArrays,
    model: QuadraticModel,
    logit: int,
    order: Pointer,
    parameters: Pointer,
    change: Pointer,
) -> tuple[float, int]:
    """Update one logit's coordinates. Returns the decrease and the number of large violations."""
    n_rows = columns.n_rows
    curvature = offset_pointer(model.curvature, logit * n_rows)
    intercept = model.size + logit
    curvature_sum = model.variances[intercept]
    # The intercept stays optimal. Its change is added to the rows once, after the sweep.
    shift = 0.0
    decrease = 0.0
    if model.fit_intercept:
        shift = -(model.gradient[intercept] + _dot(n_rows, curvature, change)) / curvature_sum
        decrease = 0.5 * curvature_sum * shift * shift
    violation_count = 0
    for position in range(model.logit_starts[logit], model.logit_starts[logit + 1]):
        index = order[position]
        value = parameters[index]
        diagonal = model.variances[index] + model.l2[index]
        gradient = model.gradient[index] + model.l2[index] * value
        gradient += shift * curvature_sum * model.means[index]
        gradient += _dot_column(columns, model.columns[index], curvature, change)
        if position + 1 < model.size:
            _prefetch_column(columns, model.columns[order[position + 1]])
        l1 = model.l1[index]
        updated = minimize_coordinate(
            value, gradient, diagonal, l1, model.lower[index], model.upper[index]
        )
        if updated != value:
            step = updated - value
            parameters[index] = updated
            add_column(columns, model.columns[index], step, change)
            shift -= step * model.means[index]
            decrease -= step * (gradient + 0.5 * diagonal * step) + l1 * (abs(updated) - abs(value))
            # Along a flat direction, a coefficient may have to move all the way to 0.
            violation = abs(step) * diagonal - model.max_violations[index]
            if violation > min(model.max_l1_error * l1, model.max_flat_gap / abs(value)):
                violation_count += 1
    parameters[intercept] += shift
    for row in range(n_rows):
        change[row] += shift
    return decrease, violation_count


@subroutine
def _compute_row_means(model: QuadraticModel, n_rows: int, change: Pointer, out: Pointer) -> None:
    """The mean of each row's logit changes under its class probabilities."""
    for row in range(n_rows):
        out[row] = 0.0
    for logit in range(model.n_logits):
        start = logit * n_rows
        for row in range(n_rows):
            out[row] += model.probabilities[start + row] * change[start + row]


@subroutine
def _sweep(
    columns: CscArrays, model: QuadraticModel, point: Direction, workspace: Workspace
) -> tuple[float, int]:
    n_rows = columns.n_rows
    if model.n_logits == 1:
        return _sweep_logit(columns, model, 0, workspace.order, point.parameters, point.logits)
    # With the other classes fixed, a class has a binary model in its logit less their mean logit.
    means = workspace.row_means
    other_means = workspace.other_means
    _compute_row_means(model, n_rows, point.logits, means)
    decrease = 0.0
    violation_count = 0
    for logit in range(model.n_logits):
        change = offset_pointer(point.logits, logit * n_rows)
        probabilities = offset_pointer(model.probabilities, logit * n_rows)
        for row in range(n_rows):
            means[row] -= probabilities[row] * change[row]
            other_means[row] = means[row] / max(1 - probabilities[row], MIN_COMPLEMENT)
            change[row] -= other_means[row]
        logit_decrease, count = _sweep_logit(
            columns, model, logit, workspace.order, point.parameters, change
        )
        decrease += logit_decrease
        violation_count += count
        for row in range(n_rows):
            change[row] += other_means[row]
            means[row] += probabilities[row] * change[row]
    return decrease, violation_count


@subroutine
def _compute_derivatives(
    model: QuadraticModel, n_rows: int, point: Direction, direction: Direction, workspace: Workspace
) -> tuple[float, float, float]:
    """The slope along `direction`, its curvature, and its Hessian product with the sweep's step."""
    slope = 0.0
    curvature = 0.0
    coupling = 0.0
    is_binary = model.n_logits == 1
    if not is_binary:
        _compute_row_means(model, n_rows, direction.logits, workspace.row_means)
    for logit in range(model.n_logits):
        start = logit * n_rows
        for row in range(n_rows):
            change = direction.logits[start + row]
            if is_binary:
                product = model.curvature[row] * change
            else:
                product = model.weight[row] * model.probabilities[start + row]
                product *= change - workspace.row_means[row]
            slope = add_reassociable(slope, product * point.logits[start + row])
            curvature = add_reassociable(curvature, product * change)
            coupling = add_reassociable(coupling, product * workspace.step.logits[start + row])
    for index in range(model.size + model.n_logits):
        value = point.parameters[index]
        step = direction.parameters[index]
        penalty_slope = model.l2[index] * value + math.copysign(model.l1[index], value)
        slope += (model.gradient[index] + penalty_slope) * step
        curvature += model.l2[index] * step * step
        coupling += model.l2[index] * step * workspace.step.parameters[index]
    return slope, curvature, coupling


@subroutine
def _restrict_to_face(
    columns: CscArrays, model: QuadraticModel, point: Direction, direction: Direction, clip: bool
) -> bool:
    """Zero the direction where the point is at a kink or bound. Returns whether it changed.

    With `clip`, also shorten every element that would cross a kink or a bound.
    """
    has_changed = False
    for logit in range(model.n_logits):
        change = offset_pointer(direction.logits, logit * columns.n_rows)
        for index in range(model.logit_starts[logit], model.logit_starts[logit + 1]):
            value = point.parameters[index]
            lower = model.lower[index]
            upper = model.upper[index]
            if model.l1[index] > 0:
                lower = max(lower, 0.0) if value >= 0 else lower
                upper = min(upper, 0.0) if value <= 0 else upper
            step = direction.parameters[index]
            allowed = min(max(step, lower - value), upper - value) if clip else step
            if value == lower or value == upper:  # noqa: SIM109
                allowed = 0.0
            if allowed != step:
                direction.parameters[index] = allowed
                add_column(columns, model.columns[index], allowed - step, change)
                has_changed = True
    return has_changed


@subroutine
def _combine_directions(
    model: QuadraticModel,
    n_rows: int,
    factor: float,
    out: Direction,
    scale: float,
    other: Direction,
) -> None:
    _combine(model.size + model.n_logits, factor, out.parameters, scale, other.parameters)
    _combine(model.n_logits * n_rows, factor, out.logits, scale, other.logits)


@subroutine
def _minimize_over_plane(
    columns: CscArrays, model: QuadraticModel, point: Direction, workspace: Workspace, noise: float
) -> float:
    """Returns the decrease. Afterwards `momentum` is the whole step of this iteration.

    A direction whose curvature is below `noise` is mostly rounding error, and is not followed.
    """
    n_rows = columns.n_rows
    step = workspace.step
    momentum = workspace.momentum
    _restrict_to_face(columns, model, point, step, False)
    _restrict_to_face(columns, model, point, momentum, False)
    step_slope, step_curvature, _ = _compute_derivatives(model, n_rows, point, step, workspace)
    slope, curvature, coupling = _compute_derivatives(model, n_rows, point, momentum, workspace)
    determinant = step_curvature * curvature - coupling * coupling
    step_factor = -step_slope / step_curvature if step_curvature > noise else 0.0
    momentum_factor = 0.0
    if min(step_curvature, curvature) > noise and determinant > 1e-6 * step_curvature * curvature:
        step_factor = (coupling * slope - curvature * step_slope) / determinant
        momentum_factor = (coupling * step_slope - step_curvature * slope) / determinant
    _combine_directions(model, n_rows, momentum_factor, momentum, step_factor, step)
    decrease = -0.5 * (step_factor * step_slope + momentum_factor * slope)
    length = 1.0
    if _restrict_to_face(columns, model, point, momentum, True):
        slope, curvature, _ = _compute_derivatives(model, n_rows, point, momentum, workspace)
        length = min(1.0, -slope / curvature) if slope < 0 < curvature else 0.0
        decrease = -length * (slope + 0.5 * length * curvature)
    _combine_directions(model, n_rows, 1.0, point, length, momentum)
    for index in range(model.size):  # the sum may have rounded past a bound
        value = point.parameters[index]
        point.parameters[index] = min(max(value, model.lower[index]), model.upper[index])
    _combine_directions(model, n_rows, length, momentum, 1.0, step)
    return decrease


@subroutine
def _shuffle(model: QuadraticModel, order: Pointer, random_state: int) -> int:
    """Shuffle each logit's coordinates with a linear congruential generator; return its state."""
    for logit in range(model.n_logits):
        first = model.logit_starts[logit]
        for position in range(first + 1, model.logit_starts[logit + 1]):
            random_state = random_state * 6364136223846793005 + 1442695040888963407
            bits = (random_state >> 33) & 0x7FFFFFFF
            other = first + (bits * (position - first + 1) >> 31)
            order[position], order[other] = order[other], order[position]
    return random_state


@serial_kernel
def _descend(
    columns: CscArrays,
    model: QuadraticModel,
    point: Direction,
    workspace: Workspace,
    objective: float,
    max_gap: float,
    max_sweeps: int,
    plain_sweep_count: int,
) -> tuple[float, int, bool]:
    n_rows = columns.n_rows
    total_decrease = 0.0
    last_decrease = 0.0
    last_rate = 0.0
    random_state = model.size  # a fixed seed, so that results are reproducible
    for sweep in range(1, max_sweeps + 1):
        random_state = _shuffle(model, workspace.order, random_state)
        is_accelerated = sweep > plain_sweep_count
        if is_accelerated:
            _combine_directions(model, n_rows, 0.0, workspace.step, 1.0, point)
        decrease, violation_count = _sweep(columns, model, point, workspace)
        if is_accelerated:
            _combine_directions(model, n_rows, -1.0, workspace.step, 1.0, point)
            noise = (
                1e-12 * math.sqrt(objective * abs(total_decrease + decrease)) + 1e-20 * objective
            )
            decrease += _minimize_over_plane(columns, model, point, workspace, noise)
        total_decrease += decrease
        # The remaining decreases are estimated as a geometric series.
        rate = decrease / last_decrease if last_decrease > 0 else MAX_RATE
        slower_rate = min(max(rate, last_rate, MIN_RATE), MAX_RATE)
        gap = decrease * slower_rate / (1 - slower_rate)
        if gap <= max_gap and violation_count == 0:
            return total_decrease, sweep, True
        # Far from the optimum, the model's own error exceeds this.
        if max_gap < gap <= total_decrease * min(0.01, 0.1 * total_decrease / objective):
            return total_decrease, sweep, False
        last_rate = rate if sweep > 1 else 0.0
        last_decrease = decrease
    return total_decrease, max_sweeps, False


class ModelSolution(NamedTuple):
    parameters: np.ndarray
    logit_change: np.ndarray
    decrease: float
    sweep_count: int
    is_converged: bool


def minimize_model(
    columns: CscArrays,
    model: QuadraticModel,
    initial_parameters: np.ndarray,
    objective: float,
    max_gap: float,
    max_sweeps: int,
) -> ModelSolution:
    """Descend until the model is an estimated `max_gap` above its minimum."""
    point = Direction(initial_parameters.copy(), np.zeros(model.curvature.shape))
    parameters = np.zeros((2, initial_parameters.size))
    logits = np.zeros((2, *model.curvature.shape))
    workspace = Workspace(
        Direction(parameters[0], logits[0]),
        Direction(parameters[1], logits[1]),
        np.empty(columns.n_rows),
        np.empty(columns.n_rows),
        np.arange(model.size),
    )
    is_plane_cheap = model.nnz > PLANE_WORK * model.curvature.size
    plain_count = MIN_PLAIN_SWEEPS * (1 if is_plane_cheap else 2)
    result = _descend(columns, model, point, workspace, objective, max_gap, max_sweeps, plain_count)
    return ModelSolution(point.parameters, point.logits, *result)
