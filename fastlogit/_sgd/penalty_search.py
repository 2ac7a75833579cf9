"""Chooses `alpha` and `factor_alpha` by the loss on held-out rows.

The best penalty beside the summed loss is a property of the coefficients, and changes little with
the row count. So a large set is searched on a sample.
"""

import math
from collections.abc import Callable

import numpy as np
from scipy.special import entr, logsumexp

from fastlogit._functions.elementwise import softplus
from fastlogit._matrices import inputs
from fastlogit._matrices.dataset import Rows, compute_class_totals
from fastlogit._sgd import defaults, prediction
from fastlogit._sgd.full_batch import FullBatchSolver, compact_rows
from fastlogit._sgd.row_sketch import hash_rows
from fastlogit._sgd.training_state import SEARCH_STREAM, TrainingState

FOLD_COUNT = 5
MIN_ROWS = 4 * FOLD_COUNT
MIN_DISTINCT_ROWS = 100
MAX_SAMPLE_ENTRIES = 1 << 22
MAX_VALIDATION_ROWS = 20_000  # folds are added until they hold this many
MAX_ROW_LOSS = 30.0  # or one outlier among the held-out rows would choose the penalty
SOLVER_TOLERANCE = 1e-3

# Losses are relative, and penalties are in octaves: powers of two.
STRIDE = 2
MAX_DECREASE = 22
MAX_INCREASE = 64
SAMPLE_BIAS = 0.5  # fewer rows leave coefficients uncertain, which favors a stronger penalty
NOISY_ROWS = 5000  # the minimum of fewer is noisy, so it is moved toward the prior's penalty
NOISE_SHRINKAGE = 0.5
WORSE_TOLERANCE = 3e-3
EQUAL_TOLERANCE = 1e-4
VANISHED = 1e-6  # of the loss of predicting the class rates

FACTOR_MULTIPLIERS = (1.0, 0.5, 0.25, 0.125, 0.0625)
NOISE_MULTIPLIER = 4.0  # labels of pure noise grow no factors at this penalty
MIN_STANDARD_ERRORS = 2.5
MAX_FACTOR_VALIDATION_ROWS = 500


def draw_sample(state: TrainingState, rows: Rows, max_entries: int) -> Rows:
    """In class order, with a mean weight of 1 and no unused feature."""
    order = np.flatnonzero(rows.weight) if rows.weight.size else np.arange(rows.y.size)
    keys = state.get_random(SEARCH_STREAM).random(order.size)
    row_work = (state.row_length + 4) * (1 + (state.n_logits - 1) / 4)
    size = int(min(max_entries / row_work, defaults.MAX_LOGITS / state.n_logits))
    if order.size > (size := max(size, MIN_ROWS)):
        if state.options.fit_intercept and state.model != "fm":
            # A rare class's rows say the most. Only the intercept changes if more are kept.
            classes = np.rint(rows.y[order]).astype(np.intp)
            keys *= np.bincount(classes)[classes]
        kept = np.sort(keys.argpartition(size)[:size])
        order = order[kept]
        keys = keys[kept]
    order = order[np.lexsort((keys, rows.y[order]))]
    if not isinstance(rows.X, np.ndarray):
        rows = rows._replace(X=inputs.as_kernel_csr(rows.X))
    sample = compact_rows(rows.select(order))[0]
    return (
        sample._replace(weight=sample.weight / sample.weight.mean()) if rows.weight.size else sample
    )


def _assign_folds(sample: Rows) -> np.ndarray:
    """Copies of a row share a fold, or each would validate a model that has memorized it."""
    _, first, groups = np.unique(hash_rows(sample.X), return_index=True, return_inverse=True)
    if first.size < MIN_DISTINCT_ROWS:  # a few distinct rows recur by chance, and all are needed
        return np.arange(groups.size) % FOLD_COUNT
    return first.argsort().argsort()[groups] % FOLD_COUNT


def _split_folds(sample: Rows, count: int) -> list[tuple[Rows, Rows]]:
    """The training and held-out rows of the first `count` folds."""
    folds = _assign_folds(sample)
    return [
        (sample.select(np.flatnonzero(folds != fold)), sample.select(np.flatnonzero(folds == fold)))
        for fold in range(count)
    ]


def _compute_row_losses(rows: Rows, logits: np.ndarray) -> np.ndarray:
    if logits.ndim == 1:
        losses = rows.y * softplus(-logits) + (1 - rows.y) * softplus(logits)
    else:
        losses = logsumexp(logits, axis=1) - logits[np.arange(rows.y.size), rows.y.astype(np.intp)]
    return losses.clip(max=MAX_ROW_LOSS) * (rows.weight if rows.weight.size else 1)


class _ValidationCurve:
    """The mean held-out loss at each log2(summed alpha) that has been evaluated."""

    def __init__(self, state: TrainingState, sample: Rows) -> None:
        row_count = sample.y.size
        affordable = MAX_SAMPLE_ENTRIES // (row_count * (state.row_length + 4))
        needed = math.ceil(MAX_VALIDATION_ROWS * FOLD_COUNT / row_count)
        fold_count = int(max(1, min(FOLD_COUNT, affordable, needed)))
        splits = _split_folds(sample, fold_count)
        self._folds = [(FullBatchSolver(state, train), held_out) for train, held_out in splits]
        self._initial = np.zeros((fold_count, sample.X.shape[1] + 1, state.n_logits))
        self._latest = self._best = self._initial
        self.losses: dict[float, float] = {}

    def get_best(self) -> float:
        return min(self.losses, key=self.losses.__getitem__)

    def evaluate(self, point: float, starts_from_best: bool) -> float:
        starts = self._best if starts_from_best else self._latest
        self._latest = np.empty_like(starts)
        losses = []
        for (solver, held_out), start, coef in zip(self._folds, starts, self._latest, strict=True):
            coef[...] = solver.solve(2.0**point, start, SOLVER_TOLERANCE)[0]
            logits = prediction.compute_logits("linear", held_out.X, coef, held_out.offset)
            losses.append(_compute_row_losses(held_out, logits))
        self.losses[point] = float(np.concatenate(losses).mean())
        if self.get_best() == point:
            self._best = self._latest
        return self.losses[point]

    def search_toward(self, start: float, stop: float, min_loss: float) -> None:
        """Evaluate toward `stop` until the loss rises. Strides double while it is flat."""
        point = start
        stride = math.copysign(STRIDE, stop - start)
        while (stop - point) * stride > 0 and self.losses[point] > min_loss:
            previous = self.losses[point]
            is_first = point == start
            point = min(point + stride, stop) if stride > 0 else max(point + stride, stop)
            loss = self.evaluate(point, starts_from_best=is_first)
            if loss > (1 + WORSE_TOLERANCE) * self.losses[self.get_best()]:
                return
            if abs(loss - previous) < WORSE_TOLERANCE / 3 * loss:
                stride *= 2

    def interpolate_minimum(self, start: float) -> float:
        """The point nearest `start` that is as good as the best, moved to a parabola's vertex."""
        while True:
            points = sorted(self.losses)
            limit = (1 + EQUAL_TOLERANCE) * min(self.losses.values())
            tied = [point for point in points if self.losses[point] <= limit]
            index = points.index(min(tied, key=lambda point: abs(point - start)))
            if index in (0, len(points) - 1):
                return points[index]
            low, best, high = points[index - 1 : index + 2]
            distant = [
                point
                for point in (high, low)
                if abs(point - best) > STRIDE and self.losses[point] > (1 + WORSE_TOLERANCE) * limit
            ]
            if not distant:
                break
            self.evaluate((best + distant[0]) / 2, starts_from_best=True)
        losses = [self.losses[point] for point in (low, best, high)]
        quadratic, linear, _ = np.polyfit([low - best, 0, high - best], losses, 2)
        if len(tied) > 2 or quadratic <= 0:
            return best
        return best + float(np.clip(-linear / (2 * quadratic), -STRIDE / 2, STRIDE / 2))


def search_summed_alpha(state: TrainingState, rows: Rows) -> float | None:
    """None if the rows are too few to validate on."""
    sample = draw_sample(state, rows, MAX_SAMPLE_ENTRIES)
    class_totals = compute_class_totals(sample.y, sample.weight, max(2, state.n_logits))
    if sample.y.size < MIN_ROWS or np.sort(class_totals)[-2] < 1e-9:
        return None
    is_nonzero = sample.X != 0
    counts = np.asarray(is_nonzero.sum(axis=0)).ravel()
    squares = sample.X.astype(np.float64)
    squares = squares * squares if isinstance(squares, np.ndarray) else squares.power(2)
    mean_squares = np.asarray(squares.sum(axis=0)).ravel() / counts.clip(1)
    initial = defaults.compute_initial_penalty(counts / sample.y.size, mean_squares)
    start = float(round(math.log2(initial)))
    min_loss = VANISHED * entr(class_totals / class_totals.sum()).sum()
    curve = _ValidationCurve(state, sample)
    curve.evaluate(start, starts_from_best=True)
    curve.search_toward(start, start + MAX_INCREASE, min_loss)
    if curve.losses[start] < (1 + WORSE_TOLERANCE) * min(curve.losses.values()):
        curve.search_toward(start, start - MAX_DECREASE, min_loss)
    best = curve.interpolate_minimum(start)
    if 2 * sample.y.size < state.row_count:
        best -= SAMPLE_BIAS
    elif sample.y.size < NOISY_ROWS:
        best += min(max(start - best, -NOISE_SHRINKAGE), NOISE_SHRINKAGE)
    # Rounding keeps the result the same for every storage format, backend and thread count.
    return 2.0 ** (round(2 * best) / 2)


def search_factor_multiplier(
    state: TrainingState, rows: Rows, train: Callable[[TrainingState, Rows], object]
) -> float:
    """The multiple of the noise level that `factor_alpha="auto"` resolves to."""
    sample = draw_sample(state, rows, MAX_SAMPLE_ENTRIES // 2)
    if sample.y.size < MIN_ROWS:
        return NOISE_MULTIPLIER
    fold_count = math.ceil(MAX_FACTOR_VALIDATION_ROWS * FOLD_COUNT / sample.y.size)
    splits = _split_folds(sample, min(fold_count, FOLD_COUNT))

    def compute_losses(multiplier: float) -> np.ndarray:
        losses = []
        for training, held_out in splits:
            alpha = state.summed_alpha / training.y.size
            options = state.options._replace(alpha=alpha, half_life=None, shuffle=True)
            trial = TrainingState.create("fm", options, state.seed, sample.X.shape[1], state.width)
            trial.factor_alpha_multiplier = multiplier
            train(trial, training)
            logits = prediction.Predictor(trial).compute_logits(held_out.X, held_out.offset)
            losses.append(_compute_row_losses(held_out, logits))
        return np.concatenate(losses)

    base_losses = compute_losses(NOISE_MULTIPLIER)
    best = NOISE_MULTIPLIER
    best_gain = 0.0
    for multiplier in FACTOR_MULTIPLIERS:
        gains = base_losses - compute_losses(multiplier)
        gain = float(gains.mean())
        if gain > max(best_gain, MIN_STANDARD_ERRORS * gains.std() / math.sqrt(gains.size)):
            best = multiplier
            best_gain = gain
        elif gain < best_gain - WORSE_TOLERANCE * base_losses.mean():
            break
    return best
