"""The training loop, which every entry point runs over its own source of batches."""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from functools import partial

import numpy as np

from fastlogit._exceptions import DivergenceError
from fastlogit._matrices.dataset import Rows
from fastlogit._sgd import history
from fastlogit._sgd.batch_trainer import BatchTrainer
from fastlogit._sgd.defaults import MAX_LOGITS
from fastlogit._sgd.feature_table import COUNT, MAX_SQUARE, SQUARE_SUM
from fastlogit._sgd.prediction import Predictor
from fastlogit._sgd.row_sketch import RowSketch, has_copied_rows, hash_rows
from fastlogit._sgd.sources import BatchSource, MemorySource, Totals
from fastlogit._sgd.stopping import StoppingRule
from fastlogit._sgd.training_state import Coefficients, TrainingState, require_valid_width

# Guessing costs 0.69 a row. A numeric learning rate may overshoot for a while, but not end there.
MAX_TRANSIENT_LOSS = 1e10
MAX_FINAL_LOSS = 30.0
MIN_NEW_FRACTION = 0.95  # of a batch whose loss is to count as held-out
OUTLIER_LOSS = 1e5  # what a few surprising rows may add to the sum over new rows

# An epoch of few rows has few steps, so these sets are finished with full-batch steps.
MAX_SMALL_SET_ENTRIES = 1 << 23
MAX_EPOCHS_BEFORE_REFINEMENT = 30
MAX_PROJECTED_GAIN = 5e-3  # of the objective; a larger set that converges slower is finished too
FACTOR_SEARCH_STOPPING = StoppingRule(MAX_EPOCHS_BEFORE_REFINEMENT, 2e-3, 2)

Validation = BatchSource | Callable[[Predictor], float]  # the rows, or their mean loss


@dataclass
class Progress:
    """How far a loop has come. With the training state, it is all that a checkpoint needs."""

    replaces_rows: bool  # whether the objective is over these rows alone, or adds them to a stream
    is_started: bool = False
    new_fraction: float = 1.0  # of the rows, those that the model has not been trained on
    adapts_alpha: bool = False
    epoch: int = 0
    batch: int = 0  # of this epoch, the next one
    loss_sum: float = 0.0  # of this epoch
    loss_rows: int = 0
    max_offset: float = 0.0
    row_count: int = 0  # with any weight, each counted once
    class_totals: np.ndarray = field(default_factory=lambda: np.zeros(1))
    losses: list[float] = field(default_factory=list)  # the training loss of each epoch
    scores: list[float] = field(default_factory=list)  # what stopping goes by, for each epoch
    best: Coefficients | None = None  # on the validation rows
    refined_score: float = math.inf
    curve: list[tuple[int, float]] = field(default_factory=list)  # each batch's rows and loss


class Observer:
    """A front end overrides what it needs."""

    def start_epoch(self) -> None:
        pass

    def report_rows(self, row_count: int) -> None:
        pass

    def end_batch(self) -> None:
        pass

    def end_epoch(self) -> bool:
        """Return True to end training."""
        return False


@dataclass
class TrainingLoop:
    """It changes `state`. A single batch in a single epoch leaves `state.table` as it is."""

    state: TrainingState
    source: BatchSource
    stopping: StoppingRule
    progress: Progress
    validation: Validation | None = None
    may_refine: bool = True
    _trainer: BatchTrainer | None = None
    _has_copied_rows: bool = False  # in the current batch

    def run(self, observer: Observer) -> bool:
        """Returns False if `max_epochs` ended training before it met a tolerance."""
        progress = self.progress
        is_interrupted = False
        while not (is_interrupted or self._has_converged() or self._has_run_all_epochs()):
            observer.start_epoch()
            self._train_epoch(observer)
            self._end_epoch()
            is_interrupted = observer.end_epoch()
        self._trainer = None
        allowance = 0 if progress.replaces_rows else OUTLIER_LOSS / progress.row_count
        self._require_plausible(progress.losses[-1], MAX_FINAL_LOSS + allowance)
        if progress.best is not None:
            self.state.set_coefficients(progress.best)
        if not is_interrupted and self._has_converged() and self._needs_refinement():
            self._refine()
        self.state.release_unused_slots()
        return is_interrupted or self._has_converged() or self.stopping.tol is None

    def _has_run_all_epochs(self) -> bool:
        return self.progress.epoch >= self.stopping.max_epochs

    def _has_converged(self) -> bool:
        progress = self.progress
        is_slow = progress.epoch >= MAX_EPOCHS_BEFORE_REFINEMENT and self.validation is None
        if is_slow and self.state.model != "fm" and self._needs_refinement():
            return True
        return self.stopping.has_converged(progress.scores, progress.class_totals)

    def _start(self) -> None:
        state = self.state
        progress = self.progress
        progress.is_started = True
        if state.time and progress.replaces_rows:
            progress.new_fraction = 0.0
            state.row_count = state.assumed_rows = state.weighted_rows = state.total_weight = 0.0
            state.get_table().statistics[[COUNT, SQUARE_SUM, MAX_SQUARE]] = 0
        elif state.time:
            history.continue_stream(state, progress.new_fraction)
        if self.source.totals is not None:
            self._count_rows(self.source.totals)

    def _count_rows(self, totals: Totals) -> None:
        state = self.state
        progress = self.progress
        history.discount_state(state, totals.all_rows * progress.new_fraction)
        counted = 1.0 if progress.replaces_rows and not progress.batch else progress.new_fraction
        state.row_count += totals.weighted_rows * counted
        state.weighted_rows += totals.weighted_rows
        state.total_weight += totals.weight
        progress.row_count += totals.weighted_rows
        progress.class_totals = progress.class_totals + totals.class_weights

    def _train_epoch(self, observer: Observer) -> None:
        progress = self.progress
        for rows in self.source.read_epoch(progress.epoch, progress.batch):
            self._train_batch(rows, observer)
            progress.batch += 1
            observer.end_batch()

    def _train_batch(self, rows: Rows, observer: Observer) -> None:
        state = self.state
        progress = self.progress
        if progress.epoch == 0:
            self._detect_repeated_rows(rows)
        if not progress.is_started:
            self._start()
        if self.source.totals is None:
            self._count_rows(Totals.from_labels(rows.y, rows.weight, max(2, state.n_logits)))
        if not (rows.weight.any() if rows.weight.size else rows.y.size):
            return
        require_valid_width(rows.X.shape[1])
        state.n_features = max(state.n_features, rows.X.shape[1])
        progress.max_offset = max(progress.max_offset, float(np.abs(rows.offset).max(initial=0)))
        trainer = self._get_trainer(rows)
        is_new_data = progress.new_fraction > MIN_NEW_FRACTION and progress.epoch == 0
        adapts_alpha = is_new_data and progress.adapts_alpha and not self._has_copied_rows
        loss = trainer.train_pass(is_new_data, adapts_alpha, observer.report_rows)
        self._require_plausible(loss, MAX_TRANSIENT_LOSS)
        progress.curve.append((trainer.row_count, loss))
        progress.loss_sum += loss * trainer.row_count
        progress.loss_rows += trainer.row_count

    def _detect_repeated_rows(self, rows: Rows) -> None:
        """They are no evidence for a weaker penalty, wherever their first copy was."""
        state = self.state
        progress = self.progress
        is_restart = progress.replaces_rows and not progress.is_started
        if is_restart:
            state.sketch = RowSketch.create()
        if state.options.alpha is not None:
            return
        hashes = hash_rows(rows.X)
        self._has_copied_rows = has_copied_rows(hashes, rows.y)
        state.sketch = state.sketch.add(hashes, rows.y)
        if state.time and not is_restart:
            conflict_rate = 2 * float(state.frequent.mean_square_residual.sum()) or 0.2
            progress.new_fraction = 1 - state.sketch.estimate_repeated_fraction(conflict_rate)

    def _get_trainer(self, rows: Rows) -> BatchTrainer:
        """Resident rows are laid out once."""
        if self._trainer is not None:
            self._trainer.reload()
            return self._trainer
        progress = self.progress
        is_resident = self.source.resident_rows is not None
        is_first_visit = progress.epoch == 0 and (
            progress.new_fraction > 0 or progress.replaces_rows
        )
        trainer = BatchTrainer(self.state, rows, is_first_visit, progress.replaces_rows)
        if not progress.curve:
            self._select_penalties(trainer)
        self._trainer = trainer if is_resident else None
        return trainer

    def _select_penalties(self, trainer: BatchTrainer) -> None:
        """One pass over new rows needs no search: it validates on each block before training."""
        state = self.state
        progress = self.progress
        options = state.options
        repeats_rows = self.stopping.max_epochs > 1 or not progress.new_fraction
        progress.adapts_alpha = options.alpha is None
        is_first_set = self.source.resident_rows is not None and not state.time
        if not (
            (progress.replaces_rows and repeats_rows) or (is_first_set and self._has_copied_rows)
        ):
            return
        self._search_penalties()
        if state.processed_rows and not np.allclose(
            state.get_penalty(), state.last_penalty, atol=0
        ):
            trainer.commit()
            history.limit_history(state, state.get_penalty())
            trainer.reload()

    def _search_penalties(self) -> None:
        state = self.state
        options = state.options
        if options.alpha is None:
            from fastlogit._sgd.penalty_search import search_summed_alpha

            state.summed_alpha = (
                search_summed_alpha(state, self.source.read_sample()) or state.summed_alpha
            )
            self.progress.adapts_alpha = False
        if options.factor_alpha is None:
            from fastlogit._sgd.penalty_search import search_factor_multiplier

            state.summed_alpha = state.get_alpha() * state.row_count
            state.factor_alpha_multiplier = search_factor_multiplier(
                state, self.source.read_sample(), partial(_train_trial, self.stopping.max_epochs)
            )

    def _end_epoch(self) -> None:
        progress = self.progress
        if not progress.loss_rows:
            raise ValueError("every row has weight 0")
        # Steps divide weights by their mean over all calls, which may not be that of these rows.
        overall_weight = self.state.total_weight / self.state.weighted_rows
        own_weight = float(progress.class_totals.sum()) / progress.row_count
        progress.losses.append(progress.loss_sum / progress.loss_rows * overall_weight / own_weight)
        progress.epoch += 1
        progress.batch = progress.loss_rows = 0
        progress.loss_sum = 0.0
        predictor = Predictor(self.state)
        if self.validation is not None:
            score = self._compute_validation_loss(predictor)
            if score < min(progress.scores, default=math.inf):
                progress.best = predictor.coefficients
            progress.scores.append(score)
        elif self.stopping.tol is not None:
            # The loss of the steps themselves is too noisy, and lags the averaged coefficients.
            loss = self._compute_training_loss(predictor)
            progress.scores.append(loss + self.state.compute_penalty(predictor.coefficients))
            self._require_plausible(progress.scores[-1], math.inf)

    def _compute_training_loss(self, predictor: Predictor) -> float:
        return _compute_mean_loss(predictor, self.source.read_all())

    def _compute_validation_loss(self, predictor: Predictor) -> float:
        assert self.validation is not None
        if callable(self.validation):
            return self.validation(predictor)
        return _compute_mean_loss(predictor, self.validation.read_all())

    def _require_plausible(self, loss: float, limit: float) -> None:
        learning_rate = self.state.options.learning_rate
        if learning_rate is None:  # steps are bounded, so only the data can cause a high loss
            limit = math.inf
        if not loss < limit + self.progress.max_offset:
            raise DivergenceError(
                f"training diverged: the mean loss reached {loss:.3g} with learning_rate="
                f"{learning_rate or 'auto'!r}. Lower it, scale the features, or use "
                "learning_rate='auto'"
            )

    def _can_refine(self) -> bool:
        """The solver needs all rows at once, and keeps their logits."""
        rows = self.source.resident_rows
        max_logits = max(MAX_LOGITS, self.progress.row_count * self.state.row_length)
        return rows is not None and rows.y.size * self.state.n_logits <= max_logits

    def _needs_refinement(self) -> bool:
        state = self.state
        progress = self.progress
        if self.stopping.tol is None or not (self.may_refine and self._can_refine()):
            return False
        if not (progress.replaces_rows and state.options.is_preconditioned):
            return False
        entry_count = progress.row_count * state.row_length
        # If the gap falls as 1 / epochs, what remains is what the last half of them gained.
        projected_gain = progress.scores[(len(progress.scores) - 1) // 2] - progress.scores[-1]
        is_slow = (
            self.validation is None and projected_gain > MAX_PROJECTED_GAIN * progress.scores[-1]
        )
        return entry_count <= MAX_SMALL_SET_ENTRIES or is_slow

    def _solve_exactly(self, tol: float) -> Coefficients | None:
        from fastlogit._sgd.full_batch import refine

        assert self.source.resident_rows is not None
        return refine(self.state, self.source.resident_rows, tol)

    def _refine(self) -> None:
        assert self.stopping.tol is not None
        refined = self._solve_exactly(max(self.stopping.tol / 10, 1e-9))
        if refined is None:
            return
        self.state.set_coefficients(refined)
        if self.validation is not None and self.progress.best is not None:
            score = self._compute_validation_loss(Predictor(self.state))
            self.progress.refined_score = score
            if not score < min(self.progress.scores):
                self.state.set_coefficients(self.progress.best)


def _compute_mean_loss(predictor: Predictor, batches: Iterable[Rows]) -> float:
    loss = weight = 0.0
    for rows in batches:
        loss += predictor.compute_summed_loss(rows)
        weight += rows.compute_total_weight()
    return loss / weight


def _train_trial(max_epochs: int, state: TrainingState, rows: Rows) -> None:
    """Train a factorization machine with the multiplier that it has."""
    progress = Progress(replaces_rows=False)  # so it neither searches nor refines
    # A short fit is best served by the penalty that is best after as few epochs.
    max_epochs = min(max_epochs, FACTOR_SEARCH_STOPPING.max_epochs)
    stopping = FACTOR_SEARCH_STOPPING._replace(max_epochs=max_epochs)
    TrainingLoop(state, MemorySource(rows, 2), stopping, progress).run(Observer())
