"""A training state as an estimator holds it: readable from any thread, and editable by the user."""

import contextlib
from typing import Any, Self

import numpy as np

from fastlogit._matrices.compaction import compact_features
from fastlogit._sgd import history, prediction
from fastlogit._sgd.options import Options
from fastlogit._sgd.training_state import Coefficients, TrainingState, require_valid_width
from fastlogit._threads import ForkSafeLock

# Guards the tables that successive states share. It is held only while one is read or updated.
_tables = ForkSafeLock()


def get_lock() -> contextlib.AbstractContextManager:
    """An estimator holds it to change, or copy, its attributes together with its state."""
    return _tables.lock


class FittedModel:
    """Training continues from a snapshot, and `publish` replaces the state in one step."""

    def __init__(self, state: TrainingState) -> None:
        self.publish(state)

    def publish(self, state: TrainingState) -> None:
        with _tables.lock:
            # `_dense` and `_intercept` are derived from the state. Once exposed, they override it.
            self.state = state
            self._dense: np.ndarray | None = None
            self._intercept: np.ndarray | None = None
            self._is_dense_exposed = False

    def get_intercept(self) -> np.ndarray:
        with _tables.lock:
            if self._intercept is None:
                values = self.state.read(self.state.get_table(), np.zeros(1))
                self._intercept = values[0, : self.state.n_logits]
            return self._intercept

    def _get_dense(self) -> np.ndarray:
        if self._dense is None:
            self._dense = prediction.to_dense(self.state.get_coefficients(), self.state.n_features)
        return self._dense

    def expose_dense(self) -> np.ndarray:
        """A row for each feature. Predictions and training follow changes to it."""
        with _tables.lock:
            self._is_dense_exposed = True
            return self._get_dense()[1:]

    def detach_arrays(self) -> None:
        """Before an assignment, which must not change arrays that were read earlier."""
        with _tables.lock:
            self._intercept = self.get_intercept().copy()
            if self._is_dense_exposed:
                self._dense = self._get_dense().copy()

    def cache_dense(self) -> None:
        """Speeds up small predictions, if it takes memory in proportion to the table's."""
        with _tables.lock:
            if self.state.n_features <= prediction.LOOKUP_COST * self.state.get_table().size + 4096:
                self._get_dense()

    def compute_logits(self, X: Any, offset: np.ndarray) -> np.ndarray:
        with _tables.lock:
            state = self.state
            if self._dense is not None or prediction.prefers_dense(X, state.width):
                values = self._get_dense()
            else:
                X, features = compact_features(X)
                values = prediction.read_features(state, features)
            values[0, : state.n_logits] = self.get_intercept()
        return prediction.compute_logits(state.model, X, values, offset)

    def get_coefficients(self) -> Coefficients:
        """With the user's edits. The table's features come first, in its order."""
        with _tables.lock:
            features, values = self.state.get_coefficients()
            if self._is_dense_exposed:
                dense = self._get_dense()
                nonzero = np.flatnonzero(dense[1:]) // dense.shape[1]
                added = np.setdiff1d(nonzero, features)
                features = np.append(features, added).astype(np.int32)
                values = dense[np.append(0, features + 1)]
            values[0, : self.state.n_logits] = self.get_intercept()
            return Coefficients(features, values)

    @classmethod
    def restore(cls, state: TrainingState, coefficients: Coefficients) -> Self:
        """If `coefficients` differ from the state's, they count as the user's edits."""
        model = cls(state)
        if np.array_equal(coefficients.values, state.get_coefficients().values):
            model.cache_dense()
        else:
            model._dense = prediction.to_dense(
                Coefficients(coefficients.features, coefficients.values.copy()), state.n_features
            )
            model._intercept = coefficients.values[0, : state.n_logits].copy()
            model._is_dense_exposed = True
        return model

    def export(self) -> tuple[TrainingState, Coefficients]:
        """A copy of the state, and the visible coefficients, both with features in order."""
        with _tables.lock:
            features, values = self.get_coefficients()
            state = self.state.snapshot(copy_table=False)
            is_kept = np.count_nonzero(values[1:], axis=1) > 0
            is_kept[state.table.find_used_slots() - 1] = True
            order = np.flatnonzero(is_kept | np.isin(features, state.frequent.features))
            order = order[features[order].argsort()]
            state.table = state.table.select(features[order])
        return state, Coefficients(features[order], values[np.append(0, order + 1)])

    def get_edits(self) -> Coefficients | None:
        """All coefficients, if the user has changed any."""
        with _tables.lock:
            state = self.state
            intercept = state.read(state.get_table(), np.zeros(1))[0, : state.n_logits]
            if not self._is_dense_exposed and np.array_equal(intercept, self.get_intercept()):
                return None
            edited = self.get_coefficients()
            if np.array_equal(edited.values, state.get_coefficients().values):
                return None
        if not np.isfinite(edited.values).all():
            raise ValueError("the model's coefficients were set to NaN or infinity")
        return edited

    def resume(self, options: Options, width: int, copy_table: bool) -> TrainingState:
        """A state that continues from the visible coefficients, under `options`."""
        if width != self.state.width:
            raise ValueError(
                f"training cannot continue with n_factors changed from {self.state.width - 1} "
                f"to {width - 1}; change it back, or fit again with warm_start=False"
            )
        edits = self.get_edits()
        with _tables.lock:
            state = self.state.snapshot(copy_table or edits is not None)
        if edits is not None:
            history.apply_edits(state, edits)
        history.change_options(state, options)
        return state

    def widen(self, n_features: int) -> None:
        require_valid_width(n_features)
        with _tables.lock:
            if self._is_dense_exposed:
                padding = (0, n_features - self.state.n_features), (0, 0)
                self._dense = np.pad(self._get_dense(), padding)
            else:
                self._dense = None
            self.state.n_features = n_features
