"""The optimizer's steps on one block of rows: one large batch on all threads, or small ones."""

from typing import NamedTuple

import numpy as np

from fastlogit import _threads
from fastlogit._config import get_active_config
from fastlogit._matrices import matrix_products, native
from fastlogit._sgd import row_loops
from fastlogit._sgd.bitmaps import CHUNK_WORDS, LIST_PADDING
from fastlogit._sgd.block_loss import Evaluation
from fastlogit._sgd.defaults import LARGE_BATCH_WORK
from fastlogit._sgd.optimizers import compute_learning_rate
from fastlogit._sgd.passes import Parameters, Penalty, Step, StepSums
from fastlogit._sgd.row_loops import LOOPS, SCRATCH_PADDING, BatchRange, Workspace
from fastlogit._sgd.row_models import ShuffledRows

MAX_PARTS = 256


class Clock(NamedTuple):
    """The progress of training before a block."""

    time: float
    total: Penalty
    per_row: Penalty
    has_hypergradient: bool


class BlockResult(NamedTuple):
    evaluation: Evaluation  # of each row just before its step; the loss is NaN after an overflow
    frequent_gradient: np.ndarray
    descent: float  # minus the hypergradient
    variance: float


def add_growth(total: Penalty, growth: Penalty, row_count: float) -> Penalty:
    return Penalty(*(old + row_count * rate for old, rate in zip(total, growth, strict=True)))


class BlockShape(NamedTuple):
    slot_count: int
    width: int
    n_logits: int
    batch_size: int
    block_rows: int  # the most in a block
    has_large_batches: bool  # if so, a block is one batch
    allows_float32: bool


class BlockStepper:
    """Holds the coefficients at which gradients are taken, and each thread's buffers."""

    def __init__(
        self, model: str, rows: ShuffledRows, shape: BlockShape, frequent_slots: np.ndarray
    ) -> None:
        self._model = model
        self._config = get_active_config()
        slot_count = shape.slot_count
        X = rows.X
        is_dense = not X.indptr.size
        entry_count = rows.y.size * X.n_columns if is_dense else int(X.indptr[-1])
        # The optimizer updates a dense X's columns and the intercept in every step.
        is_permanent = np.ones(slot_count if is_dense else 1, bool)
        skipped_slots = frequent_slots[:1] if model == "fm" else frequent_slots
        is_permanent[skipped_slots[skipped_slots < is_permanent.size]] = False
        permanent = np.flatnonzero(is_permanent)
        self._has_table_steps = bool(permanent.size) or not is_dense
        entry_work = entry_count / rows.y.size * (0.5 if is_dense else 1.5)
        step_rows = shape.batch_size if self._has_table_steps else shape.block_rows
        self._work = int((entry_work + _threads.ROW_WORK) * shape.width * step_rows)
        self._is_parallel = shape.has_large_batches or (
            not self._has_table_steps and self._work >= LARGE_BATCH_WORK
        )
        self._uses_blas = self._is_parallel and model == "softmax" and is_dense
        part_count = 1
        if self._is_parallel and not self._uses_blas:
            # Each part has a gradient as wide as X, which must cost little beside a pass.
            max_parts = min(MAX_PARTS, max(1, entry_count // slot_count))
            part_count = min(self._config.choose_partition_count(self._work), max_parts)
        is_float32 = shape.allows_float32 and shape.has_large_batches
        self.dtype = np.float32 if is_float32 else np.float64
        word_count = -(-slot_count // (64 * CHUNK_WORDS)) * CHUNK_WORDS
        marks = np.zeros((part_count, word_count), np.int64)
        slot_lists = np.empty((part_count, slot_count + LIST_PADDING), np.int32)
        if not self._is_parallel:
            slot_lists[0, : permanent.size] = permanent
            unlisted = np.concatenate((permanent, skipped_slots))
            np.bitwise_or.at(marks[0], unlisted >> 6, np.int64(1) << (unlisted & 63))
        self._space = Workspace(
            part_count=part_count,
            slot_count=slot_count,
            word_count=word_count,
            list_capacity=slot_lists.shape[1],
            permanent_count=permanent.size,
            frequent_count=frequent_slots.size,
            scans_gradient=shape.width == 1 and slot_count * part_count < self._work,
            permanent_slots=permanent.astype(np.int32),
            frequent_slots=frequent_slots.astype(np.int32),
            coef=np.empty((0, shape.width), self.dtype),
            logits=np.empty((shape.block_rows, shape.n_logits)),
            residuals=np.empty((shape.block_rows, shape.n_logits)),
            gradients=np.zeros((part_count, slot_count, shape.width), self.dtype),
            marks=marks,
            slot_lists=slot_lists,
            scratch=np.empty((part_count, shape.width + SCRATCH_PADDING)),
            frequent_gradients=np.empty((part_count, frequent_slots.size, shape.n_logits)),
        )

    def start_pass(self, parameters: Parameters, rows: ShuffledRows, coef: np.ndarray) -> None:
        self._parameters = parameters
        self._rows = rows
        self._space = self._space._replace(coef=coef)

    def train(self, batches: BatchRange, clock: Clock, frequent_coef: np.ndarray) -> BlockResult:
        """The evaluation's arrays are valid until the next call."""
        space = self._space
        space.coef[space.frequent_slots, : frequent_coef.shape[1]] = frequent_coef
        if self._is_parallel:
            loss, descent, variance = self._train_large_batch(batches, clock)
            gradient = space.frequent_gradients.sum(axis=0)
        else:
            if not self._has_table_steps:
                batches = batches._replace(n_batches=1)
            step = _create_step(clock, batches.growth, 0, 0)
            arguments = self._parameters, self._rows, batches, step, space
            train_batches = LOOPS[self._model].train_batches
            loss, descent, variance = train_batches(*arguments)
            gradient = space.frequent_gradients[0]
        row_count = batches.stop - batches.start
        evaluation = Evaluation(loss, space.logits[:row_count], space.residuals[:row_count])
        return BlockResult(evaluation, gradient, descent, variance)

    def _train_large_batch(self, batch: BatchRange, clock: Clock) -> StepSums:
        parameters = self._parameters
        space = self._space
        run = self._config.run_kernel
        tasks = space.part_count, 1, parameters
        row_count = batch.stop - batch.start
        if batch.refreshes_coef:
            run(self._work, row_loops.refresh_batch, *tasks, self._rows, batch, clock.total, space)
        loss = 0.0
        if self._uses_blas:
            loss = self._compute_dense_softmax_gradient(batch)
            batch = batch._replace(stop=batch.start)  # the kernel then only collects the gradient
        compute_gradients = LOOPS[self._model].compute_partial_gradients
        loss += run(self._work, compute_gradients, *tasks, self._rows, batch, space).total
        if not self._has_table_steps:
            return StepSums(loss, 0.0, 0.0)
        rate = compute_learning_rate.py_func(parameters.config, batch.step_count)  # type: ignore[attr-defined]
        step = _create_step(clock, batch.growth, rate, row_count)
        sums = run(self._work, row_loops.update_owned_slots, *tasks, step, space)
        return sums._replace(loss=loss + sums.loss)

    def _compute_dense_softmax_gradient(self, batch: BatchRange) -> float:
        """Matrix products are several times faster than loops over rows."""
        settings = self._config
        space = self._space
        rows = self._rows
        selected = rows.order[batch.start : batch.stop]
        values = rows.X.values.reshape(-1, rows.X.n_columns).take(selected, axis=0)
        matrix = native.NativeMatrix(native.make_dense_view(values))
        logits = space.logits[: selected.size]
        residuals = space.residuals[: selected.size]
        matrix_products.matmul(settings, matrix, space.coef[1:], logits)
        logits += space.coef[0]
        residuals[...] = logits
        weight = rows.weight[selected] if rows.weight.size else rows.weight
        labels = rows.y[selected].astype(np.int64)
        loss = matrix_products.apply_softmax_in_place(settings, labels, residuals, weight)
        matrix_products.rmatmul(settings, matrix, residuals, space.gradients[0, 1:])
        space.gradients[0, 0] = np.einsum("ik->k", residuals)
        return loss


def _create_step(clock: Clock, growth: Penalty, learning_rate: float, batch_size: int) -> Step:
    return Step(
        float(learning_rate),
        float(batch_size),
        clock.time + batch_size,
        clock.per_row,
        clock.total,
        add_growth(clock.total, growth, batch_size),
        clock.has_hypergradient,
    )
