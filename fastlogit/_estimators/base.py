"""What all estimators share: validating their input, and turning logits into predictions."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any, TypeVar, cast

import numpy as np
from numpy.typing import ArrayLike
from scipy.special import log_softmax
from sklearn.base import BaseEstimator, ClassifierMixin
from sklearn.utils import Tags
from sklearn.utils.validation import check_array, check_is_fitted, validate_data

from fastlogit import _migrations
from fastlogit._functions import targets
from fastlogit._functions.elementwise import log_sigmoid
from fastlogit._functions.probabilities import convert_to_probabilities
from fastlogit._matrices import inputs
from fastlogit._matrices.dataset import Rows
from fastlogit._validation import checks, dtypes, frames
from fastlogit._validation.dask_input import is_dask, reject_dask_input

MethodT = TypeVar("MethodT", bound=Callable)


def _dispatch_to_dask(method: MethodT) -> MethodT:
    """For `score`, or a method with a result for each row: run it on each block of a Dask X."""

    @functools.wraps(method)
    def dispatch(model: Any, X: Any, *args: Any, **kwargs: Any) -> Any:
        if not is_dask(X):
            return method(model, X, *args, **kwargs)
        from fastlogit._estimators import dask_prediction

        if method.__name__ == "score":
            return dask_prediction.compute_accuracy(model, X, *args, **kwargs)
        return dask_prediction.predict_lazily(model, method.__name__, X, *args, **kwargs)

    return cast(MethodT, dispatch)


def _prepare_for_check_array(X: Any) -> Any:
    """`check_array` would drop a mask, and turn times, categories and text columns into numbers."""
    frames.check_real_columns(X, "X")
    if checks.is_sparse(X) or frames.get_column_names(X) is not None:
        return X
    X = checks.as_array(X, "X")
    if dtypes.has_time_values(X):
        return checks.as_real_array(X, "X")  # raises
    return X


class BaseClassifier(ClassifierMixin, BaseEstimator):
    """Subclasses implement `fit` and `_compute_logits`."""

    classes_: np.ndarray
    n_features_in_: int
    class_weight: Any

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = True
        return tags

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {_migrations.PICKLE_VERSION_KEY: _migrations.FORMAT_VERSION}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(_migrations.upgrade_estimator_pickle(state))

    def _is_frame_like_training_data(self, X: Any) -> bool:
        """Such a DataFrame can skip scikit-learn's checks, which cost far more than a few rows."""
        names = vars(self).get("feature_names_in_")
        return (
            names is not None
            and hasattr(X, "iat")
            and X.ndim == 2
            and len(X) > 0
            and X.columns.tolist() == list(names)
            and all(isinstance(dtype, np.dtype) and dtype.kind in "fiub" for dtype in set(X.dtypes))
        )

    def _validate_features(self, X: Any, reset: bool = False) -> Any:
        """Values and sparse indices are checked later, by the pass that reads them."""
        if not reset and self._is_frame_like_training_data(X):
            return inputs.validate_features(X)
        is_array = type(X) is np.ndarray or checks.is_sparse(X)
        is_real_matrix = is_array and X.ndim == 2 and dtypes.is_real_dtype(X.dtype)
        matrix = X
        if not is_real_matrix or 0 in X.shape:
            reject_dask_input(X, type(self).__name__)
            matrix = check_array(
                _prepare_for_check_array(X),
                accept_sparse=True,
                dtype=[np.float64, np.float32],
                ensure_all_finite=False,
                estimator=self,
                input_name="X",
            )
        if (
            reset
            or not is_real_matrix
            or matrix.shape[1] != vars(self).get("n_features_in_")  # absent if the user set coef_
            or "feature_names_in_" in vars(self)
        ):
            validate_data(self, X, reset=reset, skip_check_array=True)
        return inputs.validate_features(matrix)

    def _create_dataset(self, X: Any, y: np.ndarray, sample_weight: Any, offset: Any) -> Rows:
        """X and y have been validated."""
        n_rows = X.shape[0]
        checks.check_shape(y, (n_rows,), "y", "the rows of X")
        weight = targets.validate_sample_weight(sample_weight, n_rows)
        encoded = targets.encode_labels(y, self.classes_)
        return Rows(X, encoded, weight, targets.validate_offset(offset, n_rows, len(self.classes_)))

    def _apply_class_weights(self, rows: Rows) -> Rows:
        y, weight = targets.apply_class_weights(
            rows.y, rows.weight, self.classes_, self.class_weight
        )
        return rows._replace(y=y, weight=weight)

    def _validate_training_data(
        self, X: Any, y: Any, sample_weight: Any, offset: Any, reset: bool = True
    ) -> Rows:
        """With `reset`, also set `classes_`, `n_features_in_` and `feature_names_in_`."""
        X = self._validate_features(X, reset)
        y = targets.validate_labels(y)
        if reset:
            self.classes_ = targets.find_classes(y)
        if len(self.classes_) == 1:
            raise ValueError(f"y has only one class, {self.classes_.tolist()[0]!r}; fit needs two")
        rows = self._apply_class_weights(self._create_dataset(X, y, sample_weight, offset))
        targets.check_nonzero_weight(rows.y, rows.weight, self.classes_)
        return rows

    def _compute_logits(self, X: Any, offset: np.ndarray) -> np.ndarray:
        raise NotImplementedError

    @_dispatch_to_dask
    def decision_function(self, X: Any, *, offset: ArrayLike | None = None) -> np.ndarray:
        """Compute the logits.

        Parameters
        ----------
        X : {array-like, sparse matrix} of shape (n_samples, n_features)
            The features. A Dask collection gives a lazy Dask array.
        offset : float or array-like of shape (n_samples,), default=None
            Added to the logit of `classes_[1]`. It needs two classes.

        Returns
        -------
        ndarray of shape (n_samples,) or (n_samples, n_classes)
            The log-odds of `classes_[1]` for two classes, or else a logit for each class.
        """
        if "classes_" not in vars(self):
            check_is_fitted(self, "classes_")
        matrix = self._validate_features(X)
        offsets = targets.validate_offset(offset, matrix.shape[0], len(self.classes_))
        try:
            return self._compute_logits(matrix, offsets)
        except ValueError as error:
            frames.add_column_names(error, X=X)
            raise

    @_dispatch_to_dask
    def predict_proba(self, X: Any, *, offset: ArrayLike | None = None) -> np.ndarray:
        """Predict the probability of each class.

        Parameters
        ----------
        X : {array-like, sparse matrix} of shape (n_samples, n_features)
            The features. A Dask collection gives a lazy Dask array.
        offset : float or array-like of shape (n_samples,), default=None
            Added to the logit of `classes_[1]`. It needs two classes.

        Returns
        -------
        ndarray of shape (n_samples, n_classes)
            The probabilities, in the order of `classes_`.
        """
        return convert_to_probabilities(self.decision_function(X, offset=offset))

    @_dispatch_to_dask
    def predict_log_proba(self, X: Any, *, offset: ArrayLike | None = None) -> np.ndarray:
        """Predict the log-probability of each class.

        Parameters
        ----------
        X : {array-like, sparse matrix} of shape (n_samples, n_features)
            The features. A Dask collection gives a lazy Dask array.
        offset : float or array-like of shape (n_samples,), default=None
            Added to the logit of `classes_[1]`. It needs two classes.

        Returns
        -------
        ndarray of shape (n_samples, n_classes)
            The logarithm of `predict_proba`, finite even where that underflows to 0.
        """
        logits = self.decision_function(X, offset=offset)
        if logits.ndim == 2:
            return log_softmax(logits, axis=1)
        return log_sigmoid(np.column_stack((-logits, logits)))

    @_dispatch_to_dask
    def predict(self, X: Any, *, offset: ArrayLike | None = None) -> np.ndarray:
        """Predict the most probable class.

        Parameters
        ----------
        X : {array-like, sparse matrix} of shape (n_samples, n_features)
            The features. A Dask collection gives a lazy Dask array.
        offset : float or array-like of shape (n_samples,), default=None
            Added to the logit of `classes_[1]`. It needs two classes.

        Returns
        -------
        ndarray of shape (n_samples,)
            Elements of `classes_`.
        """
        logits = self.decision_function(X, offset=offset)
        class_indices = logits.argmax(axis=1) if logits.ndim == 2 else (logits > 0).astype(np.intp)
        return np.asarray(self.classes_).take(class_indices)

    @_dispatch_to_dask
    def score(
        self,
        X: Any,
        y: ArrayLike,
        sample_weight: ArrayLike | None = None,
        *,
        offset: ArrayLike | None = None,
    ) -> float:
        """Compute the accuracy.

        Parameters
        ----------
        X : {array-like, sparse matrix, Dask collection} of shape (n_samples, n_features)
            The features.
        y : array-like of shape (n_samples,)
            Class labels, or soft labels in [0, 1]. A soft label counts as correct with the
            probability that it gives to the predicted class.
        sample_weight : float or array-like of shape (n_samples,), default=None
            The weights of the rows.
        offset : float or array-like of shape (n_samples,), default=None
            Added to the logit of `classes_[1]`. It needs two classes.

        Returns
        -------
        float
            The weighted fraction of correct predictions.
        """
        from sklearn.metrics import accuracy_score

        predicted = self.predict(X, offset=offset)
        y = targets.validate_labels(y)
        checks.check_shape(y, predicted.shape, "y", "the rows of X")
        weight = None
        if sample_weight is not None:
            weight = targets.validate_sample_weight(sample_weight, y.size)
        if len(self.classes_) == 2 and targets.has_soft_labels(y):
            accuracies = targets.compute_soft_accuracy(predicted == self.classes_[1], y)
            return float(np.average(accuracies, weights=weight))
        return float(accuracy_score(y, predicted, sample_weight=weight))


@contextlib.contextmanager
def restore_on_error(model: BaseClassifier) -> Iterator[None]:
    """Restore the model's attributes after an error, whose message gets its column's name."""
    attributes = dict(vars(model))
    try:
        yield
    except BaseException as error:
        if isinstance(error, ValueError):
            frames.add_column_name(error, "X", vars(model).get("feature_names_in_"))
        model.__dict__.clear()
        model.__dict__.update(attributes)
        raise
