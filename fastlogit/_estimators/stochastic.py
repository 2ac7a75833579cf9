"""What the stochastic estimators share: scikit-learn's interface to the training loop."""

from __future__ import annotations

import contextlib
import warnings
from collections.abc import Callable, Iterator
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike
from sklearn.exceptions import ConvergenceWarning
from sklearn.utils.validation import check_is_fitted

from fastlogit._console.progress import ProgressBar
from fastlogit._estimators.base import BaseClassifier, restore_on_error
from fastlogit._estimators.stochastic_model import StochasticModel
from fastlogit._estimators.stochastic_settings import parse_stopping_rule
from fastlogit._functions import targets
from fastlogit._matrices import inputs
from fastlogit._matrices.dataset import Rows
from fastlogit._sgd import serialization
from fastlogit._sgd.fitted_model import FittedModel, get_lock
from fastlogit._sgd.loop import Observer, Progress, TrainingLoop
from fastlogit._sgd.sources import MemorySource
from fastlogit._sgd.stopping import StoppingRule
from fastlogit._validation import checks
from fastlogit._validation.dask_input import is_dask
from fastlogit._validation.scalars import check_bool, check_integer


@contextlib.contextmanager
def _attribute_errors_to_validation_data() -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        raise ValueError(f"validation_data: {error}") from None


class _FitObserver(Observer):
    """Drives the progress bar, and passes the model to the callback after each epoch."""

    def __init__(
        self,
        loop: TrainingLoop,
        bar: Any,
        run_callback: Callable[[], tuple[bool, FittedModel]] | None,
    ) -> None:
        self._loop = loop
        self._bar = bar
        self._run_callback = run_callback

    def report_rows(self, row_count: int) -> None:
        self._bar.update(row_count)

    def end_epoch(self) -> bool:
        progress = self._loop.progress
        self._bar.set_postfix(
            epoch=progress.epoch, loss=f"{progress.losses[-1]:.5f}", refresh=False
        )
        if self._run_callback is None:
            return False
        should_stop, published_model = self._run_callback()
        if edits := published_model.get_edits():
            self._loop.state.set_coefficients(edits)
            self._loop.may_refine = False
        return should_stop


class StochasticClassifier(StochasticModel, BaseClassifier):
    """Training changes a copy of the estimator, so other threads see the old model or the new."""

    def __getstate__(self) -> dict[str, Any]:
        with get_lock():
            attributes = super().__getstate__()
            if (fitted_model := attributes.pop("_fitted_model", None)) is not None:
                attributes["_training_state"] = serialization.encode_model(fitted_model)
                attributes["loss_history_"] = attributes["loss_history_"].copy()
        return attributes

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        if "_training_state" in vars(self):
            self._decode_state(self.__dict__.pop("_training_state"), resumable=True)

    def _publish(self, trained: Self) -> None:
        """Parameters stay, as a callback may have set them."""
        self.__dict__ = vars(trained) | self.get_params(deep=False)

    def fit(
        self,
        X: Any,
        y: ArrayLike,
        sample_weight: ArrayLike | None = None,
        *,
        offset: ArrayLike | None = None,
        validation_data: tuple[Any, ...] | None = None,
        callback: Callable[[Self], Any] | None = None,
    ) -> Self:
        """Train until the objective converges, or for `max_iter` epochs.

        An error leaves the model unchanged.

        Parameters
        ----------
        X : {array-like, sparse matrix, Dask collection} of shape (n_samples, n_features)
            The features. They need no scaling. A Dask collection is trained on by its workers.
        y : array-like of shape (n_samples,)
            Class labels, or soft labels in [0, 1].
        sample_weight : float or array-like of shape (n_samples,), default=None
            Relative weights. A row of weight 0 is ignored.
        offset : float or array-like of shape (n_samples,), default=None
            Added to the logit of `classes_[1]`. It needs two classes.
        validation_data : tuple, default=None
            (X, y), optionally followed by sample_weight and offset. Training stops when this
            loss converges, and keeps the coefficients at which it was lowest.
        callback : callable, default=None
            Called with the estimator after each epoch. It ends training by returning True.

        Returns
        -------
        self
            The fitted estimator.

        Raises
        ------
        DivergenceError
            If a numeric `learning_rate` is too high.

        Warns
        -----
        ConvergenceWarning
            If `max_iter` ends training before `tol` is met.

        Examples
        --------
        >>> import fastlogit as fl
        >>> X = [[1, 0], [0, 1]] * 50
        >>> model = fl.LogisticSGD(random_state=0).fit(X, ["yes", "no"] * 50)
        >>> model.predict([[1, 0]]).tolist()
        ['yes']
        """
        options = self._parse_options()
        stopping = parse_stopping_rule(self)
        resume = check_bool(self.warm_start, "warm_start") and self._has_state()
        if callback is not None and not callable(callback):
            raise TypeError(f"callback must be callable, got {callback!r}")
        trained = self._copy()
        with restore_on_error(self), restore_on_error(trained), contextlib.ExitStack() as stack:
            if is_dask(X):
                from fastlogit._estimators.dask_sgd import open_distributed_loop

                arguments = (
                    (X, y, sample_weight, offset),
                    validation_data,
                    options,
                    stopping,
                    resume,
                )
                loop: TrainingLoop = stack.enter_context(open_distributed_loop(trained, *arguments))
                state = loop.state
            else:
                rows = trained._validate_training_data(
                    X, y, sample_weight, offset, reset=not resume
                )
                validation = (
                    None if validation_data is None else trained._read_validation(validation_data)
                )
                state = trained._prepare_state(options, resume, copy_table=True)
                source = MemorySource(rows, len(trained.classes_), options.half_life)
                # One more epoch has no objective of its own to search a penalty for.
                continues_stream = resume and stopping.max_epochs == 1 and options.alpha is None
                progress = Progress(replaces_rows=not continues_stream)
                loop = TrainingLoop(state, source, stopping, progress, validation)

            def run_callback() -> tuple[bool, FittedModel]:
                assert callback is not None
                self._publish(trained._copy_with_result(loop, state.snapshot(copy_table=True)))
                return bool(callback(self)), self._fitted_model

            assert loop.source.totals is not None
            total = stopping.max_epochs * loop.source.totals.weighted_rows
            with ProgressBar(
                total=total, unit=" rows", unit_scale=True, disable=not self.verbose
            ) as bar:
                has_converged = loop.run(
                    _FitObserver(loop, bar, run_callback if callback else None)
                )
                bar.total = bar.n
            result = trained._copy_with_result(loop, state)
            result._fitted_model.cache_dense()
            self._publish(result)
        if not has_converged:
            warnings.warn(
                f"the loss did not converge in max_iter={stopping.max_epochs} epochs; raise "
                "max_iter, or pass tol=None to train for a fixed number of epochs",
                ConvergenceWarning,
                stacklevel=2,
            )
        return self

    def partial_fit(
        self,
        X: Any,
        y: ArrayLike,
        classes: ArrayLike | None = None,
        sample_weight: ArrayLike | None = None,
        *,
        offset: ArrayLike | None = None,
    ) -> Self:
        """Train once on new rows, continuing from the last call.

        An error leaves the model unchanged. Other threads may predict meanwhile.

        Parameters
        ----------
        X : {array-like, sparse matrix} of shape (n_samples, n_features)
            The features. They need no scaling.
        y : array-like of shape (n_samples,)
            Class labels, or soft labels in [0, 1].
        classes : array-like of shape (n_classes,), default=None
            All classes of the stream. The first call needs it, unless y shows bools, {0, 1},
            {-1, +1} or soft labels.
        sample_weight : float or array-like of shape (n_samples,), default=None
            Weights, relative to those of all calls.
        offset : float or array-like of shape (n_samples,), default=None
            Added to the logit of `classes_[1]`. It needs two classes.

        Returns
        -------
        self
            The fitted estimator.

        Examples
        --------
        >>> import fastlogit as fl
        >>> model = fl.LogisticSGD(random_state=0)
        >>> for _ in range(3):
        ...     model = model.partial_fit([[1, 0], [0, 1]] * 50, [1, 0] * 50)
        >>> len(model.loss_history_)
        3
        """
        options = self._parse_options()
        resume = self._has_state()
        if isinstance(self.class_weight, str):
            raise ValueError(
                f"partial_fit needs a dict or None for class_weight, got {self.class_weight!r}"
            )
        trained = self._copy() if not resume else self
        with restore_on_error(trained):
            y = targets.validate_labels(y)
            X = trained._validate_features(X, reset=not resume)
            if not resume:
                trained.classes_ = targets.validate_initial_classes(classes, y)
                trained.n_iter_ = 0
            elif classes is not None and not np.array_equal(np.unique(classes), self.classes_):
                raise ValueError(
                    f"classes={classes!r} is not the same as on the first call, {self.classes_!r}"
                )
            rows = trained._apply_class_weights(
                trained._create_dataset(X, y, sample_weight, offset)
            )
            source = MemorySource(rows, len(trained.classes_), options.half_life)
            has_weight = source.totals is not None and source.totals.weighted_rows > 0
            if resume and not has_weight:
                return self
            state = trained._prepare_state(options, resume, copy_table=False)
            progress = Progress(replaces_rows=False)
            if has_weight:
                TrainingLoop(state, source, StoppingRule(), progress).run(Observer())
        with get_lock():
            trained.loss_history_ += progress.losses
            trained.n_iter_ = progress.epoch
            if resume:
                self._fitted_model.publish(state)
            else:
                trained._fitted_model = FittedModel(state)
                self._publish(trained)
        return self

    def widen(self, n_features: int) -> Self:
        """Append features, with coefficients of 0.

        Parameters
        ----------
        n_features : int
            The new number of features. `feature_names_in_` is dropped if it grows.

        Returns
        -------
        self
            The fitted estimator.

        Examples
        --------
        >>> import fastlogit as fl
        >>> model = fl.LogisticSGD(random_state=0).partial_fit([[1, 0], [0, 1]], [1, 0])
        >>> model.widen(3).coef_[:, 2].tolist()
        [0.0]
        """
        fitted_model = self._get_fitted_model()
        n_features = check_integer(n_features, "n_features", self.n_features_in_)
        if n_features > self.n_features_in_:
            fitted_model.widen(n_features)
            self.n_features_in_ = n_features
            self.__dict__.pop("feature_names_in_", None)
        return self

    def _read_validation(self, data: Any) -> MemorySource:
        if not isinstance(data, tuple | list) or not 2 <= len(data) <= 4:
            raise TypeError(
                "validation_data must be (X, y), with sample_weight and offset optional"
            )
        X, y, weight, offset = (*data, None, None)[:4]
        with _attribute_errors_to_validation_data():
            X = self._validate_features(X)
            if not isinstance(X, np.ndarray):
                inputs.check_structure(X)
            if not np.isfinite(X if isinstance(X, np.ndarray) else X.data).all():
                inputs.raise_non_finite_error(X)
            rows: Rows = self._create_dataset(X, targets.validate_labels(y), weight, offset)
            rows = self._apply_class_weights(rows)
            if not rows.compute_total_weight():
                raise ValueError("sample_weight or class_weight gives every row weight 0")
        return MemorySource(rows, len(self.classes_))

    def _get_fitted_model(self) -> FittedModel:
        if not self._has_state():
            check_is_fitted(self, "_fitted_model")
        return self._fitted_model

    def _compute_logits(self, X: Any, offset: np.ndarray) -> np.ndarray:
        return self._get_fitted_model().compute_logits(X, offset)

    @property
    def penalty(self) -> str:
        """The name of the penalty that `l1_ratio` gives. `SelectFromModel` reads it."""
        return {0: "l2", 1: "l1"}.get(self.l1_ratio, "elasticnet")

    @property
    def alpha_(self) -> float:
        """The strength of the penalty in the latest training."""
        return self._get_fitted_model().state.get_alpha()

    @property
    def coef_(self) -> np.ndarray:
        """The coefficients, of shape (n_logits, n_features). They can be edited or assigned."""
        fitted_model = self._get_fitted_model()
        return fitted_model.expose_dense()[:, : fitted_model.state.n_logits].T

    @coef_.setter
    def coef_(self, value: ArrayLike) -> None:
        self._assign_coefficients("coef_", value)

    @property
    def intercept_(self) -> np.ndarray:
        """The intercepts, of shape (n_logits,). They can be edited or assigned."""
        return self._get_fitted_model().get_intercept()

    @intercept_.setter
    def intercept_(self, value: ArrayLike) -> None:
        self._assign_coefficients("intercept_", value)

    def _assign_coefficients(self, name: str, value: ArrayLike) -> None:
        shape = getattr(self, name).shape
        array = checks.as_real_array(value, name)
        if shape[0] == 1 and array.shape == shape[1:]:
            array = array[np.newaxis]
        checks.check_shape(array, shape, name, "the model")
        if not np.isfinite(array).all():
            first_match = checks.format_first_match(array, ~np.isfinite(array), name)
            raise ValueError(f"{name} must be finite, got {first_match}")
        self._fitted_model.detach_arrays()
        getattr(self, name)[...] = array
