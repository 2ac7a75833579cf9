"""The compiled steps on a range of shuffled rows, specialized once for each model.

Small batches run in one serial loop. A large batch has two parallel passes: threads own rows to
compute gradients, then own slots to add those up, in a fixed order, and update the optimizer.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from fastlogit._jit.decorators import inline, parallel_kernel, serial_kernel
from fastlogit._jit.intrinsics import (
    LANE_COUNT,
    Pointer,
    allocate_stack_int32,
    is_not_null,
    null_unless,
    offset_pointer,
    prefetch,
)
from fastlogit._sgd.batch import RowMatrix
from fastlogit._sgd.bitmaps import (
    append_if_unmarked,
    mark_nonzeros,
    mark_slot,
    take_owned_slots,
    unmark_slot,
)
from fastlogit._sgd.optimizers import compute_learning_rate
from fastlogit._sgd.passes import (
    Parameters,
    Penalty,
    Step,
    StepSums,
    prefetch_slot,
    refresh_slots,
    update_binary_slots,
    update_slots,
)
from fastlogit._sgd.row_models import (
    Accumulator,
    ShuffledRows,
    accumulate_fm,
    accumulate_linear,
    accumulate_softmax,
    compute_fm_logit,
    get_entries,
    read_row,
)

SCRATCH_PADDING = 2 * LANE_COUNT  # keeps the threads' scratch space in separate cache lines
PREFETCH_DISTANCE = 24
MAX_PREFETCHED_SLOTS = 256  # of a small batch, before its logits are computed
REFRESH_CHUNK_SIZE = 64


class Workspace(NamedTuple):
    """The arrays from `gradients` on have a row for each part."""

    part_count: int
    slot_count: int
    word_count: int
    list_capacity: int
    permanent_count: int
    frequent_count: int
    scans_gradient: bool  # whether that finds the touched slots sooner than marking each entry
    permanent_slots: np.ndarray  # every batch updates them
    frequent_slots: np.ndarray  # the optimizer leaves their linear parameters alone
    coef: np.ndarray
    logits: np.ndarray
    residuals: np.ndarray
    gradients: np.ndarray
    marks: np.ndarray
    slot_lists: np.ndarray
    scratch: np.ndarray
    frequent_gradients: np.ndarray


class BatchRange(NamedTuple):
    """Positions in the order, cut into batches of about equal size."""

    start: int
    stop: int
    n_batches: int
    step_count: float
    growth: Penalty  # of the total penalty, for each row
    refreshes_coef: bool  # whether coefficients change between their updates


@inline
def _get_accumulator(
    space: Workspace, width: int, part: int, first: int, sets_marks: bool
) -> Accumulator:
    gradient = offset_pointer(space.gradients, part * space.slot_count * width)
    marks = null_unless(sets_marks, offset_pointer(space.marks, part * space.word_count))
    scratch = offset_pointer(space.scratch, part * (width + SCRATCH_PADDING))
    return Accumulator(
        width, space.coef, gradient, marks, first, space.logits, space.residuals, scratch
    )


@inline
def _collect_frequent(
    parameters: Parameters, space: Workspace, gradient: Pointer, part: int
) -> None:
    n_logits = parameters.n_logits
    out = offset_pointer(space.frequent_gradients, part * space.frequent_count * n_logits)
    for k in range(space.frequent_count):
        source = offset_pointer(gradient, space.frequent_slots[k] * parameters.width)
        for output in range(n_logits):
            out[k * n_logits + output] = source[output]
            source[output] = 0.0


@inline
def _advance_step(
    parameters: Parameters, batches: BatchRange, step: Step, batch: int, size: int
) -> Step:
    before = step.total_after
    after = Penalty(
        before.l1 + size * batches.growth.l1,
        before.l2 + size * batches.growth.l2,
        before.factor_l2 + size * batches.growth.factor_l2,
    )
    rate = compute_learning_rate(parameters.config, batches.step_count + batch)
    time = step.time + size
    return Step(rate, float(size), time, step.per_row, before, after, step.has_hypergradient)


@inline
def _get_part_bounds(batch: BatchRange, part: int, part_count: int) -> tuple[int, int]:
    size = batch.stop - batch.start
    return batch.start + part * size // part_count, batch.start + (part + 1) * size // part_count


@parallel_kernel
def refresh_batch(
    part: int,
    _: int,
    parameters: Parameters,
    rows: ShuffledRows,
    batch: BatchRange,
    total: Penalty,
    space: Workspace,
) -> None:
    """Threads may store the same value in the same coefficient."""
    refresh_slots(parameters, space.permanent_slots, space.permanent_count, total, space.coef)
    slots = allocate_stack_int32(REFRESH_CHUNK_SIZE)
    start, stop = _get_part_bounds(batch, part, space.part_count)
    for position in range(start, stop if is_not_null(rows.X.indptr) else start):
        count, _, indices = get_entries(rows.X, rows.order[position])
        for first in range(0, count, REFRESH_CHUNK_SIZE):
            size = min(REFRESH_CHUNK_SIZE, count - first)
            for k in range(size):
                slots[k] = indices[first + k] + 1
            refresh_slots(parameters, slots, size, total, space.coef)


@inline
def _move_gradients(
    slots: Pointer, count: int, width: int, source: Pointer, target: Pointer
) -> None:
    for k in range(count):
        upcoming = slots[min(k + PREFETCH_DISTANCE, count - 1)] * width
        prefetch(source, upcoming)
        prefetch(target, upcoming)
        first = slots[k] * width
        if width == 1:
            target[first] += source[first]
            source[first] = 0
        else:
            for index in range(first, first + width):
                target[index] += source[index]
                source[index] = 0


@parallel_kernel(result_class=StepSums)
def update_owned_slots(
    owner: int, _: int, parameters: Parameters, step: Step, space: Workspace
) -> StepSums:
    """Adds all parts' gradients to the first part's."""
    slots = offset_pointer(space.slot_lists, owner * space.list_capacity)
    ownership = space.word_count, owner, space.part_count
    for part in range(1, space.part_count):
        source = _get_accumulator(space, parameters.width, part, 0, True)
        count = take_owned_slots(source.marks, *ownership, space.marks, slots)
        _move_gradients(slots, count, parameters.width, source.gradient, space.gradients)
    count = take_owned_slots(space.marks, *ownership, null_unless(False, space.marks), slots)
    return update_binary_slots(parameters, slots, count, step, space.gradients, space.coef)


@inline
def _list_slots(
    parameters: Parameters, rows: ShuffledRows, start: int, stop: int, space: Workspace
) -> int:
    """Append the rows' slots to the permanent ones. Those and the frequent ones stay marked."""
    slots = space.slot_lists
    count = space.permanent_count
    for position in range(start, stop if is_not_null(rows.X.indptr) else start):
        entry_count, _, indices = read_row(rows, position)[0]
        for k in range(entry_count):
            count = append_if_unmarked(space.marks, indices[k] + 1, slots, count)
    for k in range(space.permanent_count, count):
        unmark_slot(space.marks, slots[k])
        if parameters.exceeds_cache:
            prefetch(space.coef, slots[k] * parameters.width)
            prefetch(space.gradients, slots[k] * parameters.width)
            if k < MAX_PREFETCHED_SLOTS:
                prefetch_slot(parameters, slots[k])
    return count


@inline
def _complete_marks(parameters: Parameters, space: Workspace, part: int) -> None:
    out = _get_accumulator(space, parameters.width, part, 0, True)
    if space.scans_gradient:
        mark_nonzeros(out.gradient, space.slot_count, out.marks)
    for k in range(space.frequent_count if parameters.width == parameters.n_logits else 0):
        unmark_slot(out.marks, space.frequent_slots[k])
    for k in range(space.permanent_count):
        mark_slot(out.marks, space.permanent_slots[k])


class RowLoops(NamedTuple):
    train_batches: Callable
    compute_partial_gradients: Callable


def _specialize_loops(accumulate: Callable, update: Callable) -> RowLoops:
    def train_batches(
        parameters: Parameters,
        rows: ShuffledRows,
        batches: BatchRange,
        step: Step,
        space: Workspace,
    ) -> tuple[float, float, float]:
        """`step` is the one before. Returns the fields of `StepSums`."""
        out = _get_accumulator(space, parameters.width, 0, batches.start, False)
        slots = space.slot_lists
        row_count = batches.stop - batches.start
        loss = descent = variance = 0.0
        start = batches.start
        for batch in range(batches.n_batches):
            stop = batches.start + (batch + 1) * row_count // batches.n_batches
            step = _advance_step(parameters, batches, step, batch, stop - start)
            count = _list_slots(parameters, rows, start, stop, space)
            if batches.refreshes_coef:
                refresh_slots(parameters, slots, count, step.total_before, out.coef)
            loss += accumulate(rows, start, stop, out)
            sums = update(parameters, slots, count, step, out.gradient, out.coef)
            loss += sums.loss
            descent += sums.descent
            variance += sums.variance
            start = stop
        _collect_frequent(parameters, space, out.gradient, 0)
        return loss, descent, variance

    def compute_partial_gradients(
        part: int,
        _: int,
        parameters: Parameters,
        rows: ShuffledRows,
        batch: BatchRange,
        space: Workspace,
    ) -> tuple[float]:
        out = _get_accumulator(space, parameters.width, part, batch.start, not space.scans_gradient)
        start, stop = _get_part_bounds(batch, part, space.part_count)
        loss = accumulate(rows, start, stop, out)
        _collect_frequent(parameters, space, out.gradient, part)
        _complete_marks(parameters, space, part)
        return (loss,)

    for loop in (train_batches, compute_partial_gradients):  # the name keys the compile cache
        loop.__name__ = loop.__qualname__ = f"{loop.__name__}_{accumulate.__name__}"
    return RowLoops(serial_kernel(train_batches), parallel_kernel(compute_partial_gradients))


LOOPS = {
    "linear": _specialize_loops(accumulate_linear, update_binary_slots),
    "softmax": _specialize_loops(accumulate_softmax, update_slots),
    "fm": _specialize_loops(accumulate_fm, update_slots),
}


@parallel_kernel
def compute_fm_logits(
    part: int,
    next_part: int,
    X: RowMatrix,
    bounds: Pointer,
    width: int,
    coef: Pointer,
    scratch: Pointer,
    logits: Pointer,
) -> None:
    sums = offset_pointer(scratch, part * (width + SCRATCH_PADDING))
    for row in range(bounds[part], bounds[next_part]):
        logits[row] = compute_fm_logit(get_entries(X, row), width, coef, sums)
