"""Logistic regression with the penalty chosen by cross-validation."""

from __future__ import annotations

import inspect
import warnings
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple, Self

import numpy as np
from numpy.typing import ArrayLike
from sklearn import metrics
from sklearn.utils.validation import check_is_fitted

from fastlogit._backends.contract import ABSENT
from fastlogit._console.progress import ProgressBar
from fastlogit._estimators.base import restore_on_error
from fastlogit._estimators.regression import LogisticRegression
from fastlogit._functions import targets
from fastlogit._linalg import blas
from fastlogit._matrices import inputs
from fastlogit._matrices.dataset import Rows, get_logit_count
from fastlogit._paths import folds, plotting, validation
from fastlogit._paths.solver import PathResult, PathSolver
from fastlogit._validation import checks, scalars

if TYPE_CHECKING:
    from matplotlib.axes import Axes

SELECTION_RULES = ("best", "one_standard_error")
# "warn" is the default of several parameters in scikit-learn 1.8 and 1.9.
DEFAULT_SCORING = ("auto", "warn")
LOG_LOSS_SCORING = (*DEFAULT_SCORING, "neg_log_loss")


class _FoldModel(LogisticRegression):
    """What a scorer receives: it adds the offsets of the held-out rows to their logits."""

    test_offset = ABSENT

    def _compute_logits(self, X: Any, offset: np.ndarray) -> np.ndarray:
        if not offset.size and self.test_offset.size:
            checks.check_shape(self.test_offset, X.shape[:1], "offset", "the scorer's rows of X")
            offset = self.test_offset
        return super()._compute_logits(X, offset)


class _Grid(NamedTuple):
    """The arrays start with the axes (n_folds, n_l1_ratios, n_Cs)."""

    scores: np.ndarray
    parameters: np.ndarray  # then (n_logits, n_features + 1), with the intercepts last
    n_iter: np.ndarray


def _create_scorer(scoring: Any, classes: np.ndarray) -> Callable[..., float]:
    """A metric that takes `labels` gets all classes, since a test set may lack some."""
    if not (scoring is None or callable(scoring) or scoring in metrics.get_scorer_names()):
        raise ValueError(
            "scoring must be 'auto', None, a callable or one of "
            f"sklearn.metrics.get_scorer_names(), got {scoring!r}"
        )
    scorer = metrics.get_scorer("accuracy" if scoring is None else scoring)
    metric = getattr(scorer, "_score_func", None)
    names = inspect.signature(metric).parameters if metric else {}
    if "labels" not in names:
        return scorer
    keywords = {"labels": classes}
    if len(classes) == 2 and "pos_label" in names:
        keywords["pos_label"] = classes[1]
    return metrics.make_scorer(
        metric,
        greater_is_better=scorer._sign == 1,
        response_method=scorer._response_method,
        **keywords | scorer._kwargs,
    )


class LogisticRegressionCV(LogisticRegression):
    """Logistic regression that chooses `C` and `l1_ratio` by cross-validation.

    It has the parameters and fitted attributes of scikit-learn's class of the same name.

    Parameters
    ----------
    Cs : int or array-like, default=10
        Inverse penalty strengths. An integer asks for that many from 1e-4 to 1e4, evenly spaced
        on a log scale.
    l1_ratios : array-like, optional
        L1 fractions of the penalty, each from 0 to 1. By default the penalty is L2.
    fit_intercept : bool, default=True
        Whether to fit unpenalized intercepts.
    cv : int, splitter or iterable of (train, test) indices, optional
        An integer is a number of stratified folds. The default is 5.
    scoring : str, callable or None, default="auto"
        A scikit-learn scorer or its name; None means accuracy. "auto" chooses the penalty by log
        loss, while `score` returns the accuracy.
    selection_rule : {"best", "one_standard_error"}, default="best"
        "one_standard_error" takes the best `l1_ratio`, and its smallest C whose mean score is
        within one standard error of the best.
    refit : bool, default=True
        Whether to fit all rows with the chosen penalty. Otherwise the folds' coefficients are
        averaged, under the rule "best" at each fold's own best penalty.
    class_weight : dict or "balanced", optional
        A factor for the weights of each class's rows. It applies to training, not to scoring.
    penalty_factor : array-like of shape (n_features,), optional
        Multiplies each feature's penalty; 0 leaves the feature unpenalized.
    lower_bounds, upper_bounds : float or array-like, optional
        Bounds on the coefficients, of shape (n_features,) or that of `coef_`.
    tol : float, default=1e-6
        How far each objective may end above its minimum, relative to it.
    max_iter : int, default=10000
        The iteration limit for each fit. Reaching it gives a `ConvergenceWarning`.
    verbose : int, default=0
        If not 0, show a progress bar.
    use_legacy_attributes : bool, default=True
        Whether the attributes have their shapes of scikit-learn 1.9, or those of 1.10.
    penalty : {"l1", "l2", "elasticnet"}, optional
        "l1" and "l2" override `l1_ratios`, and "elasticnet" requires it.
    solver, dual, intercept_scaling, n_jobs, random_state
        Accepted for compatibility with scikit-learn. They have no effect.

    Attributes
    ----------
    classes_ : ndarray of shape (n_classes,)
        The sorted class labels.
    coef_ : ndarray of shape (n_logits, n_features)
        The coefficients. n_logits is 1 for two classes, and n_classes otherwise.
    intercept_ : ndarray of shape (n_logits,)
        The intercepts.
    Cs_, l1_ratios_ : ndarray
        The values that were tried. `l1_ratios_` is [None] if `l1_ratios` is None.
    C_, l1_ratio_ : float
        The chosen values. As legacy attributes, arrays that repeat them n_logits times.
    scores_ : ndarray of shape (n_folds, n_l1_ratios, n_Cs)
        The held-out scores. As a legacy attribute, a dict from each logit's class to an array of
        shape (n_folds, n_Cs, n_l1_ratios), without the last axis if `l1_ratios` is None.
    coefs_paths_ : ndarray of shape (n_folds, n_l1_ratios, n_Cs, n_logits, n_parameters)
        Each fit's coefficients, followed by the intercept if `fit_intercept`. As a legacy
        attribute, a dict like `scores_` whose arrays have one more axis, of n_parameters.
    n_iter_ : ndarray of shape (n_folds, n_l1_ratios, n_Cs)
        Each fit's iterations. As a legacy attribute, one array of `scores_`'s shape in a leading
        axis of length 1.
    n_features_in_ : int
        The number of features.
    feature_names_in_ : ndarray of shape (n_features_in_,)
        The column names, if X was a data frame with string names.

    Examples
    --------
    >>> import numpy as np
    >>> import fastlogit as fl
    >>> rng = np.random.default_rng(0)
    >>> X = rng.normal(size=(500, 30))
    >>> y = rng.random(500) < fl.sigmoid(3 * X[:, 7])
    >>> model = fl.LogisticRegressionCV(Cs=[0.001, 0.1, 10.0], l1_ratios=[1]).fit(X, y)
    >>> model.C_
    array([0.1])
    """

    __module__ = "fastlogit"  # the path that pickles store

    def __init__(
        self,
        *,
        Cs: int | ArrayLike = 10,
        l1_ratios: ArrayLike | None = None,
        fit_intercept: bool = True,
        cv: Any = None,
        scoring: str | Callable[..., float] | None = "auto",
        selection_rule: str = "best",
        refit: bool = True,
        class_weight: dict | str | None = None,
        penalty_factor: ArrayLike | None = None,
        lower_bounds: ArrayLike | None = None,
        upper_bounds: ArrayLike | None = None,
        tol: float = 1e-6,
        max_iter: int = 10_000,
        verbose: int = 0,
        use_legacy_attributes: bool = True,
        penalty: str = "deprecated",
        solver: str = "auto",
        dual: bool = False,
        intercept_scaling: float = 1.0,
        n_jobs: int | None = None,
        random_state: Any = None,
    ) -> None:
        self.Cs = Cs
        self.l1_ratios = l1_ratios
        self.fit_intercept = fit_intercept
        self.cv = cv
        self.scoring = scoring
        self.selection_rule = selection_rule
        self.refit = refit
        self.class_weight = class_weight
        self.penalty_factor = penalty_factor
        self.lower_bounds = lower_bounds
        self.upper_bounds = upper_bounds
        self.tol = tol
        self.max_iter = max_iter
        self.verbose = verbose
        self.use_legacy_attributes = use_legacy_attributes
        self.penalty = penalty
        self.solver = solver
        self.dual = dual
        self.intercept_scaling = intercept_scaling
        self.n_jobs = n_jobs
        self.random_state = random_state

    def _validate_l1_ratios(self) -> np.ndarray | None:
        """None if the parameter is unset, or `penalty` overrides it."""
        scalars.check_choice(self.penalty, ("deprecated", "l1", "l2", "elasticnet"), "penalty")
        if self.l1_ratios is None or (isinstance(self.l1_ratios, str) and self.l1_ratios == "warn"):
            if self.penalty == "elasticnet":
                raise ValueError("penalty='elasticnet' needs l1_ratios, got l1_ratios=None")
            return None
        if self.penalty in ("l1", "l2"):
            message = f"penalty={self.penalty!r} overrides l1_ratios={self.l1_ratios!r}"
            warnings.warn(message, stacklevel=3)
            return None
        ratios = checks.as_real_array(self.l1_ratios, "l1_ratios").astype(np.float64)
        if ratios.ndim != 1 or not ratios.size or not ((ratios >= 0) & (ratios <= 1)).all():
            raise ValueError(
                "l1_ratios must be a non-empty sequence of numbers from 0 to 1, "
                f"got {self.l1_ratios!r:.80}"
            )
        return ratios

    def fit(
        self,
        X: Any,
        y: ArrayLike,
        sample_weight: ArrayLike | None = None,
        *,
        offset: ArrayLike | None = None,
        groups: ArrayLike | None = None,
    ) -> Self:
        """Score every penalty on every fold, and keep the chosen model.

        Parameters
        ----------
        X : array-like or sparse matrix of shape (n_samples, n_features)
            The features.
        y : array-like of shape (n_samples,)
            Class labels, or soft labels in [0, 1].
        sample_weight : array-like of shape (n_samples,), optional
            Non-negative row weights, for training and scoring.
        offset : float or array-like of shape (n_samples,), optional
            Added to the logit of the second of two classes, in training and scoring.
        groups : array-like of shape (n_samples,), optional
            Passed to the splitter, such as `GroupKFold`.

        Returns
        -------
        self
            After an error, the model is unchanged.
        """
        Cs = validation.validate_grid(self.Cs)
        Cs = np.logspace(-4, 4, Cs) if isinstance(Cs, int) else Cs
        given_ratios = self._validate_l1_ratios()
        default_ratio = 1.0 if self.penalty == "l1" else 0.0
        l1_ratios = np.array([default_ratio]) if given_ratios is None else given_ratios
        options = validation.validate_options(self.fit_intercept, self.tol, self.max_iter)
        scalars.check_choice(self.selection_rule, SELECTION_RULES, "selection_rule")
        scalars.check_choice(
            self.use_legacy_attributes, (True, False, "warn"), "use_legacy_attributes"
        )
        scalars.check_bool(self.refit, "refit")
        with restore_on_error(self):
            rows = self._validate_training_data(X, y, sample_weight, offset)
            if not isinstance(rows.X, np.ndarray):
                rows = rows._replace(X=inputs.as_kernel_csr(rows.X))
            n_rows, n_features = rows.X.shape
            penalty = validation.validate_feature_penalty(
                self.penalty_factor,
                self.lower_bounds,
                self.upper_bounds,
                n_features,
                get_logit_count(len(self.classes_)),
            )
            labels = targets.validate_labels(y)
            test_rows = rows._replace(
                y=targets.encode_labels(labels, self.classes_),
                weight=targets.validate_sample_weight(sample_weight, n_rows),
            )
            solver = PathSolver(rows, penalty, options)
            splits = folds.create_folds(
                self.cv, rows, labels, groups, self.classes_, test_rows.weight
            )
            if self.selection_rule == "one_standard_error" and len(splits) < 2:
                raise ValueError(
                    f"selection_rule='one_standard_error' needs at least 2 folds, got {len(splits)}"
                )
            score_path = self._create_path_scorer(test_rows, labels, Cs)
            shape = (len(splits), l1_ratios.size, Cs.size)
            grid = _Grid(
                np.empty(shape),
                np.zeros((*shape, penalty.factors.shape[1], n_features + 1)),
                np.empty(shape, np.int32),
            )
            is_converged = np.ones(Cs.size, bool)
            fit_count = grid.scores.size + (1 if self.refit else 0)
            with ProgressBar(total=fit_count, unit=" fits", disable=not self.verbose) as bar:
                for ratio_index, l1_ratio in enumerate(l1_ratios):
                    weights = (fold.compute_training_weight(rows) for fold in splits)
                    results = solver.solve_folds(weights, Cs, l1_ratio, bar.update)
                    for fold_index, result in enumerate(results):
                        index = (fold_index, ratio_index)
                        grid.scores[index] = score_path(splits[fold_index].test, result)
                        self._check_scores(grid.scores[index], fold_index)
                        nonzero = np.flatnonzero(result.parameters.any(axis=(0, 2)))
                        grid.parameters[index][..., nonzero] = result.parameters[:, nonzero].mT
                        grid.n_iter[index] = result.n_iter
                        is_converged &= result.is_converged
                ratio_indices, C_indices = self._select_penalties(grid.scores, Cs)
                chosen = grid.parameters[np.arange(len(splits)), ratio_indices, C_indices]
                parameters = chosen.mean(axis=0)
                parameters[:, :-1] = penalty.clip(parameters[:, :-1].T).T  # after rounding
                C = _average(Cs[C_indices])
                l1_ratio = _average(l1_ratios[ratio_indices])
                if self.refit:
                    result = solver.refit(C, l1_ratio, parameters.T.copy())
                    parameters = result.parameters[0].T
                    is_converged[C_indices[0]] &= result.is_converged[0]
                    bar.update()
            validation.warn_if_not_converged(Cs, is_converged, options)
            self.coef_ = parameters[:, :-1]
            self.intercept_ = parameters[:, -1].copy()
            self.Cs_ = Cs
            self._store_grid(grid, given_ratios, C, l1_ratio)
        return self

    def _create_path_scorer(
        self, rows: Rows, labels: np.ndarray, Cs: np.ndarray
    ) -> Callable[[np.ndarray, PathResult], np.ndarray]:
        """A function from a test set's row indices and a path to the score for each C."""

        def score_by_log_loss(test: np.ndarray, result: PathResult) -> np.ndarray:
            with blas.limit_to_one_thread():
                return -folds.compute_log_losses(rows.select(test), result.parameters)

        if self.scoring in LOG_LOSS_SCORING:
            return score_by_log_loss
        scorer = _create_scorer(self.scoring, self.classes_)

        def call_scorer(test: np.ndarray, result: PathResult) -> np.ndarray:
            test_rows = rows.select(test)
            keywords = {"sample_weight": test_rows.weight} if test_rows.weight.size else {}
            scores = []
            for C, parameters in zip(Cs, result.parameters, strict=True):
                model = self._create_fold_model(parameters[:-1].T, parameters[-1], test_rows.offset)
                model.C = C
                scores.append(scorer(model, test_rows.X, labels[test], **keywords))
            return np.array(scores)

        return call_scorer

    def _create_fold_model(
        self, coef: np.ndarray, intercept: np.ndarray, offset: np.ndarray
    ) -> _FoldModel:
        model = _FoldModel(fit_intercept=self.fit_intercept)
        model.classes_ = self.classes_
        model.n_features_in_ = self.n_features_in_
        model.coef_ = coef
        model.intercept_ = intercept
        model.test_offset = offset
        return model

    def _check_scores(self, scores: np.ndarray, fold_index: int) -> None:
        if np.isnan(scores).any():
            raise ValueError(
                f"scoring={self.scoring!r} gave NaN on the test set of fold {fold_index} of "
                f"cv={self.cv!r:.80}, which may have only one class"
            )

    def _select_penalties(self, scores: np.ndarray, Cs: np.ndarray) -> np.ndarray:
        """Each fold's index into `l1_ratios`, and in a second row its index into `Cs`."""
        if self.selection_rule == "one_standard_error":
            choices = [folds.select_within_standard_error(scores, Cs)] * len(scores)
        elif self.refit:
            choices = [folds.select_best(scores.sum(axis=0))] * len(scores)
        else:
            choices = [folds.select_best(fold_scores) for fold_scores in scores]
        return np.array(choices).T

    def _store_grid(
        self, grid: _Grid, given_ratios: np.ndarray | None, C: float, l1_ratio: float
    ) -> None:
        paths = grid.parameters if self.fit_intercept else grid.parameters[..., :-1]
        self.l1_ratios_ = np.array([None]) if given_ratios is None else given_ratios
        self.C_: Any = C
        self.l1_ratio_: Any = l1_ratio
        self.scores_: Any = grid.scores
        self.coefs_paths_: Any = paths
        self.n_iter_ = grid.n_iter
        if not self.use_legacy_attributes:
            return

        def reorder_axes(array: np.ndarray) -> np.ndarray:
            return array[:, 0] if given_ratios is None else array.swapaxes(1, 2)

        n_logits = paths.shape[3]
        keys = self.classes_[-n_logits:]
        self.C_ = np.full(n_logits, C)
        self.l1_ratio_ = np.full(n_logits, None if given_ratios is None else l1_ratio)
        self.scores_ = {key: reorder_axes(grid.scores).copy() for key in keys}
        self.coefs_paths_ = {
            key: reorder_axes(paths[:, :, :, logit]) for logit, key in enumerate(keys)
        }
        self.n_iter_ = reorder_axes(grid.n_iter)[None]

    def _get_l1_ratios(self) -> np.ndarray:
        if self.l1_ratios_[0] is None:
            return np.array([1.0 if self.penalty == "l1" else 0.0])
        return self.l1_ratios_

    def _get_chosen_penalty(self) -> tuple[float, float]:
        """C and l1_ratio, whichever shape the attributes have."""
        l1_ratio = np.ravel(self.l1_ratio_)[0]
        l1_ratio = self._get_l1_ratios()[0] if l1_ratio is None else l1_ratio
        return float(np.ravel(self.C_)[0]), float(l1_ratio)

    def _get_storable_params(self) -> dict[str, Any]:
        """A model file holds no code, so a splitter or a scorer is stored as its description."""
        params = self.get_params(deep=False)
        if not (self.cv is None or scalars.is_integer(self.cv) or isinstance(self.cv, str)):
            params["cv"] = f"{self.cv!r:.200}"
        if callable(self.scoring):
            params["scoring"] = f"{self.scoring!r:.200}"
        if isinstance(self.Cs, range):
            params["Cs"] = list(self.Cs)
        return params

    def score(
        self,
        X: Any,
        y: ArrayLike,
        sample_weight: ArrayLike | None = None,
        *,
        offset: ArrayLike | None = None,
    ) -> float:
        """Return the score that `scoring` names, or the accuracy if it is "auto".

        Parameters
        ----------
        X : array-like or sparse matrix of shape (n_samples, n_features)
            The features.
        y : array-like of shape (n_samples,)
            The labels.
        sample_weight : array-like of shape (n_samples,), optional
            Non-negative row weights.
        offset : float or array-like of shape (n_samples,), optional
            Added to the logit of the second of two classes.

        Returns
        -------
        float
        """
        if self.scoring is None or self.scoring in DEFAULT_SCORING:
            return super().score(X, y, sample_weight, offset=offset)
        check_is_fitted(self)
        labels = targets.validate_labels(y)
        rows = self._create_dataset(self._validate_features(X), labels, sample_weight, offset)
        if not isinstance(rows.X, np.ndarray):
            inputs.check_structure(rows.X)
        coef, intercept = self._get_coef_and_intercept()
        model = self._create_fold_model(coef, intercept, rows.offset)
        if self.scoring in LOG_LOSS_SCORING:
            logits = np.atleast_2d(model.decision_function(rows.X).T)
            return -folds.compute_mean_loss(rows, logits)
        keywords = {"sample_weight": rows.weight} if rows.weight.size else {}
        return float(_create_scorer(self.scoring, self.classes_)(model, rows.X, labels, **keywords))

    def plot_validation_curve(self, ax: Axes | None = None) -> Axes:
        """Plot the mean held-out score and its standard error against C, and mark `C_`.

        Parameters
        ----------
        ax : matplotlib.axes.Axes, optional
            The axes to draw on. By default, a new figure is created.

        Returns
        -------
        matplotlib.axes.Axes
        """
        check_is_fitted(self, "scores_")
        scores = self.scores_
        if isinstance(scores, dict):
            scores = np.atleast_3d(scores[self.classes_[-1]]).swapaxes(1, 2)
        name = (
            "accuracy" if self.scoring is None else getattr(self.scoring, "__name__", self.scoring)
        )
        ax = plotting.plot_scores(
            self.Cs_,
            scores.mean(axis=0),
            folds.compute_standard_errors(scores),
            self._get_l1_ratios(),
            "neg_log_loss" if name in DEFAULT_SCORING else str(name),
            ax,
        )
        return plotting.mark_chosen_penalty(self._get_chosen_penalty()[0], ax)

    def plot_path(self, ax: Axes | None = None) -> Axes:
        """Plot the folds' mean coefficients against C at the chosen `l1_ratio`, and mark `C_`.

        Parameters
        ----------
        ax : matplotlib.axes.Axes, optional
            The axes to draw on. By default, a new figure is created.

        Returns
        -------
        matplotlib.axes.Axes
        """
        check_is_fitted(self, "coefs_paths_")
        C, l1_ratio = self._get_chosen_penalty()
        ratio_index = np.abs(self._get_l1_ratios() - l1_ratio).argmin()
        if isinstance(self.coefs_paths_, dict):
            paths = [
                path if path.ndim == 3 else path[:, :, ratio_index]
                for path in self.coefs_paths_.values()
            ]
            coefs = np.stack([path.mean(axis=0) for path in paths], axis=1)
        else:
            coefs = self.coefs_paths_[:, ratio_index].mean(axis=0)
        names = getattr(self, "feature_names_in_", None)
        coefs = coefs[..., : self.n_features_in_]
        ax = plotting.plot_coefficients(self.Cs_, coefs, self.classes_, names, ax)
        return plotting.mark_chosen_penalty(C, ax)


def _average(values: np.ndarray) -> float:
    """The mean, which is exact if all values are equal."""
    return float(values[0] if (values == values[0]).all() else values.mean())
