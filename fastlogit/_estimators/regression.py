"""Logistic regression, solved exactly, with scikit-learn's interface."""

from __future__ import annotations

import math
import numbers
import warnings
from itertools import compress
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import ArrayLike
from scipy.sparse import csr_matrix
from sklearn.exceptions import ConvergenceWarning
from sklearn.utils.validation import check_is_fitted

from fastlogit._console.progress import ProgressBar
from fastlogit._estimators import summary
from fastlogit._estimators.base import BaseClassifier, restore_on_error
from fastlogit._estimators.covariance import CovarianceEstimator, check_cov_type
from fastlogit._estimators.export import LinearExportMixin
from fastlogit._functions import targets
from fastlogit._matrices.compaction import compact_features
from fastlogit._matrices.dataset import Rows, compute_class_totals, get_logit_count
from fastlogit._matrices.logits import compute_linear_logits
from fastlogit._objectives import fill_values
from fastlogit._objectives.data_term import DataTerm, LocalDataTerm
from fastlogit._paths import single_fit
from fastlogit._solvers import exact, inference, small_newton
from fastlogit._solvers.convergence import StoppingRule
from fastlogit._solvers.iterate import Problem
from fastlogit._solvers.penalty import Bounds
from fastlogit._solvers.rounding import round_to_float32
from fastlogit._solvers.separating_features import find_separating_features
from fastlogit._validation import checks
from fastlogit._validation.dask_input import is_dask
from fastlogit._validation.parameters import (
    PenaltyStrengths,
    compute_penalties,
    validate_bounds,
    validate_penalty_factor,
)
from fastlogit._validation.scalars import (
    check_bool,
    check_choice,
    check_integer,
    check_non_negative,
)

SOLVERS = (
    "auto",
    "lbfgs",
    "liblinear",
    "newton-cd",
    "newton-cd-gram",
    "newton-cg",
    "newton-cholesky",
    "sag",
    "saga",
)
MULTI_CLASS_MODES = ("auto", "deprecated", "ovr", "multinomial")
MIN_INITIAL_CLASS_RATIO = 1e-12  # keeps the initial intercept of a class with no weight finite
# A sparse X with more columns than this for each entry, plus the constant, is compacted.
MAX_COLUMNS_PER_ENTRY = 4
MAX_UNCOMPACTED_COLUMNS = 65_536
FLOAT32_MAX = float(np.finfo(np.float32).max)

# Attributes that describe one fit, and that the next fit may not set.
_OPTIONAL_ATTRIBUTES = (
    "coef_se_",
    "intercept_se_",
    "covariance_",
    "cov_type_",
    "log_likelihood_",
    "null_log_likelihood_",
    "deviance_",
    "null_deviance_",
    "aic_",
    "bic_",
    "is_separable_",
    "separating_features_",
    "read_options_",
)
# Pickles of version 0.1.0 lack these parameters.
_ADDED_PARAMETERS = {
    "alpha": None,
    "penalty_factor": None,
    "lower_bounds": None,
    "upper_bounds": None,
    "cov_type": "auto",
}


class SeparationWarning(ConvergenceWarning):
    """The classes are separable by unpenalized features, so the loss has no minimum.

    The fit ends within `tol` of the infimum, with large but arbitrary coefficients.

    Examples
    --------
    >>> import warnings
    >>> import fastlogit as fl
    >>> with warnings.catch_warnings(record=True, action="always") as records:
    ...     model = fl.LogisticRegression(C=float("inf")).fit([[0], [1]], [0, 1])
    >>> records[0].category is fl.SeparationWarning
    True
    """

    __module__ = "fastlogit"  # the path that pickles store


class _TrainingData(NamedTuple):
    data_term: DataTerm
    class_totals: np.ndarray  # of the weights, class weights included
    rows: Rows | None  # None for a Dask collection
    features: np.ndarray | slice  # the columns of X that the data term has
    is_float32: bool


def _should_compact_features(X: Any) -> bool:
    """The solver holds dozens of vectors, so one large index must not set their length."""
    if isinstance(X, np.ndarray):
        return False
    if X.shape[1] <= MAX_COLUMNS_PER_ENTRY * X.nnz + MAX_UNCOMPACTED_COLUMNS:
        return False
    # The error for a fill value names its column, which compaction would renumber.
    return bool(np.abs(X.data).max(initial=0) < fill_values.MAX_DYNAMIC_RANGE)


class LogisticRegression(LinearExportMixin, BaseClassifier):
    """Logistic regression, solved to a stated distance from the optimum.

    A drop-in replacement for scikit-learn's class. It minimizes
    C·Σ weightᵢ·lossᵢ + Σ factorⱼ·(ρ|wⱼ| + (1 - ρ)wⱼ²/2), with ρ = `l1_ratio`. The intercept has no
    penalty, and more than two classes make the model multinomial. It chooses among L-BFGS [1]_,
    OWL-QN [2]_ and proximal Newton [3]_ from the data, whose features need no scaling.

    Parameters
    ----------
    C : float, default=1.0
        The inverse of the penalty's strength; `np.inf` for no penalty.
    l1_ratio : float, default=0.0
        The L1 fraction of the penalty, from 0 to 1. An L1 term gives exact zeros.
    fit_intercept : bool, default=True
        Whether the model has an intercept.
    alpha : float, default=None
        1/C, as in scikit-learn 1.10; 0 for no penalty. Pass either `C` or `alpha`. It equals
        `LogisticSGD`'s `alpha` times the total weight of the rows.
    penalty : {"l1", "l2", "elasticnet", None}, default="deprecated"
        scikit-learn's former way to choose the penalty. If given, it overrides `l1_ratio`.
    penalty_factor : array-like of shape (n_features,), default=None
        Multiplies each feature's penalty, with no rescaling. 0 leaves a feature unpenalized.
    lower_bounds, upper_bounds : float or array-like, default=None
        Bounds on the coefficients, of shape (n_features,) or that of `coef_`. They may be
        infinite, and equal bounds fix a coefficient. Intercepts have no bounds.
    tol : float, default=1e-6
        How far the objective may end above its minimum, relative to it.
    max_iter : int, default=10000
        The limit on iterations, each about two passes over X. Reaching it gives a
        `ConvergenceWarning`.
    class_weight : dict or "balanced", default=None
        A factor for the weights of each class's rows.
    warm_start : bool, default=False
        Whether to start from the previous fit's coefficients.
    inference : bool, default=False
        Whether to compute the covariance and likelihoods. It needs no penalty, no bounds, and
        n_features·(n_classes - 1) ≤ 4096. `sample_weight` then counts as a frequency.
    cov_type : {"auto", "nonrobust", "HC0", "HC1", "cluster"}, default="auto"
        The covariance estimator: the inverse Hessian, or a sandwich estimator [4]_. "cluster"
        needs `groups` in `fit`. "auto" is "HC0" with `class_weight`, and otherwise "nonrobust".
    verbose : int, default=0
        Whether to show a progress bar.
    solver, dual, intercept_scaling, multi_class, n_jobs, random_state
        scikit-learn's parameters, which have no effect. A warning says where scikit-learn would
        have minimized another objective.

    Attributes
    ----------
    classes_ : ndarray of shape (n_classes,)
        The labels, sorted.
    coef_ : ndarray of shape (1, n_features) or (n_classes, n_features)
        The coefficients. They are float32 if X is, unless rounding would increase the objective by
        over 1e-7 of it or cross a bound, or `inference` is set.
    intercept_ : ndarray of shape (1,) or (n_classes,)
        The intercepts, which sum to 0 in a multinomial model.
    class_weight_ : ndarray of shape (n_classes,)
        The factors that `class_weight` gave.
    n_iter_ : ndarray of shape (1,)
        The number of iterations.
    n_features_in_ : int
        The number of features.
    feature_names_in_ : ndarray of shape (n_features,)
        The column names, if X had any.
    coef_se_, intercept_se_ : ndarray
        The standard errors of `coef_` and `intercept_`; NaN for an empty or collinear feature.
        These and the following attributes need `inference`.
    covariance_ : ndarray of shape (n_parameters, n_parameters)
        The covariance of the estimates of `get_coefficient_table`, in the order of its rows.
    cov_type_ : str
        The estimator that `cov_type` chose.
    log_likelihood_, null_log_likelihood_ : float
        Of the fit and of the null model, weighted by `sample_weight` and `class_weight`.
    deviance_, null_deviance_ : float
        Twice their distance from the log-likelihood of the saturated model.
    aic_, bic_ : float
        The information criteria, which count the rank of the Hessian as parameters.
    is_separable_ : bool
        Whether the classes are separated, completely or quasi-completely.
    separating_features_ : ndarray of int
        The indices of the features that separate them.

    References
    ----------
    .. [1] D. C. Liu and J. Nocedal, "On the limited memory BFGS method for large scale
       optimization", 1989.
    .. [2] G. Andrew and J. Gao, "Scalable training of L1-regularized log-linear models", 2007.
    .. [3] J. D. Lee, Y. Sun and M. A. Saunders, "Proximal Newton-type methods for minimizing
       composite functions", 2014.
    .. [4] H. White, "Maximum likelihood estimation of misspecified models", 1982.

    Examples
    --------
    >>> import numpy as np
    >>> import fastlogit as fl
    >>> X = [[0]] * 4 + [[1]] * 4
    >>> y = [0, 0, 0, 1, 0, 1, 1, 1]
    >>> model = fl.LogisticRegression(C=np.inf, inference=True).fit(X, y)
    >>> model.predict_proba([[1]]).round(2)
    array([[0.25, 0.75]])
    >>> model.coef_.round(3), model.coef_se_.round(3)
    (array([[2.197]]), array([[1.633]]))
    """

    coef_: np.ndarray
    intercept_: np.ndarray

    __module__ = "fastlogit"  # the path that pickles store

    def __init__(
        self,
        C: float = 1.0,
        l1_ratio: float | None = 0.0,
        fit_intercept: bool = True,
        *,
        alpha: float | None = None,
        penalty: str | None = "deprecated",
        penalty_factor: ArrayLike | None = None,
        lower_bounds: ArrayLike | None = None,
        upper_bounds: ArrayLike | None = None,
        tol: float = 1e-6,
        max_iter: int = 10_000,
        class_weight: dict | str | None = None,
        warm_start: bool = False,
        inference: bool = False,
        cov_type: str = "auto",
        verbose: int = 0,
        solver: str = "auto",
        dual: bool = False,
        intercept_scaling: float = 1,
        multi_class: str = "auto",
        n_jobs: int | None = None,
        random_state: Any = None,
    ) -> None:
        self.C = C
        self.l1_ratio = l1_ratio
        self.fit_intercept = fit_intercept
        self.alpha = alpha
        self.penalty = penalty
        self.penalty_factor = penalty_factor
        self.lower_bounds = lower_bounds
        self.upper_bounds = upper_bounds
        self.tol = tol
        self.max_iter = max_iter
        self.class_weight = class_weight
        self.warm_start = warm_start
        self.inference = inference
        self.cov_type = cov_type
        self.verbose = verbose
        self.solver = solver
        self.dual = dual
        self.intercept_scaling = intercept_scaling
        self.multi_class = multi_class
        self.n_jobs = n_jobs
        self.random_state = random_state

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(_ADDED_PARAMETERS | state)

    def _compute_penalties(self) -> PenaltyStrengths:
        return compute_penalties(self.C, self.l1_ratio, self.penalty, self.alpha)

    def fit(
        self,
        X: Any,
        y: ArrayLike,
        sample_weight: ArrayLike | None = None,
        *,
        offset: ArrayLike | None = None,
        groups: ArrayLike | None = None,
    ) -> Self:
        """Minimize the objective. An error or Ctrl-C leaves the model unchanged.

        Parameters
        ----------
        X : {array-like, sparse matrix, Dask collection} of shape (n_samples, n_features)
            The features. They need no scaling.
        y : array-like of shape (n_samples,)
            Class labels, or soft labels in [0, 1].
        sample_weight : float or array-like of shape (n_samples,), default=None
            An integer weight is equivalent to repeating the row.
        offset : float or array-like of shape (n_samples,), default=None
            Added to the logit of `classes_[1]`. It needs two classes.
        groups : array-like of shape (n_samples,), default=None
            Each row's cluster, for `cov_type="cluster"`.

        Returns
        -------
        self
            The fitted estimator.
        """
        strengths = self._compute_penalties()
        check_bool(self.fit_intercept, "fit_intercept")
        tol = check_non_negative(self.tol, "tol")
        max_iter = check_integer(self.max_iter, "max_iter", 0)
        self._check_inference_parameters(strengths, groups)
        with restore_on_error(self):
            previous_classes = vars(self).get("classes_")
            data = self._prepare_training_data(X, y, sample_weight, offset)
            self._warn_if_sklearn_objective_differs()
            problem = self._create_problem(data, strengths)
            estimator = self._create_covariance_estimator(data, groups) if self.inference else None
            start = self._create_initial_parameters(data, previous_classes)
            solution = self._run_solver(problem, data, start, tol, max_iter)
            self._store_solution(problem, data, solution)
            self._warn_about_convergence(solution)
            if estimator is not None:
                self._store_inference(problem, data, solution, estimator)
        return self

    def _check_inference_parameters(self, strengths: PenaltyStrengths, groups: Any) -> None:
        has_inference = check_bool(self.inference, "inference")
        check_cov_type(self.cov_type, has_inference, groups)
        if has_inference and any(strengths):
            raise ValueError(
                "inference needs a fit with no penalty: pass C=np.inf, got "
                + (f"C={self.C}" if self.alpha is None else f"alpha={self.alpha}")
            )
        for name in "lower_bounds", "upper_bounds":
            if has_inference and (bounds := getattr(self, name)) is not None:
                raise ValueError(f"inference needs {name}=None, got {bounds!r:.80}")

    def _warn_if_sklearn_objective_differs(self) -> None:
        check_choice(self.solver, SOLVERS, "solver")
        check_choice(self.multi_class, MULTI_CLASS_MODES, "multi_class")
        is_multiclass = len(self.classes_) > 2
        differences = []
        if self.solver == "liblinear" and self.fit_intercept:
            differences.append("solver='liblinear' would penalize the intercept")
        if is_multiclass and (self.multi_class == "ovr" or self.solver == "liblinear"):
            differences.append("it would fit one-vs-rest models, not one multinomial model")
        if not is_multiclass and self.multi_class == "multinomial":
            differences.append("multi_class='multinomial' would halve the penalty on two classes")
        if differences:
            warnings.warn(
                f"scikit-learn's objective would differ: {'; '.join(differences)}", stacklevel=3
            )

    def _prepare_training_data(
        self, X: Any, y: Any, sample_weight: Any, offset: Any
    ) -> _TrainingData:
        features: np.ndarray | slice = slice(None)
        if is_dask(X):
            from fastlogit._estimators.dask_training import build_dask_data_term

            data_term, class_totals = build_dask_data_term(self, X, y, sample_weight, offset)
            dtypes = X.dtypes if hasattr(X, "columns") else [X.dtype]
            is_float32 = all(dtype == np.float32 for dtype in dtypes)
            return _TrainingData(data_term, class_totals, None, features, is_float32)
        rows = self._validate_training_data(X, y, sample_weight, offset)
        is_float32 = rows.X.dtype == np.float32
        if not self.inference and _should_compact_features(rows.X):
            compact_X, features = compact_features(rows.X)
            rows = rows._replace(X=compact_X)
        n_classes = len(self.classes_)
        class_totals = compute_class_totals(rows.y, rows.weight, n_classes)
        local_term = LocalDataTerm(rows, n_classes)
        return _TrainingData(local_term, class_totals, rows, features, is_float32)

    def _apply_class_weights(self, rows: Rows) -> Rows:
        """Also records the class weights, which the standard errors need."""
        self.class_weight_ = targets.compute_class_weights(
            rows.y, rows.weight, self.classes_, self.class_weight
        )
        return super()._apply_class_weights(rows)

    def _get_coef_shape(self) -> tuple[int, int]:
        return get_logit_count(len(self.classes_)), self.n_features_in_

    def _validate_bounds(self) -> tuple[np.ndarray, np.ndarray] | None:
        return validate_bounds(self.lower_bounds, self.upper_bounds, self._get_coef_shape())

    def _create_problem(self, data: _TrainingData, strengths: PenaltyStrengths) -> Problem:
        problem = Problem(data.data_term, strengths.l1, strengths.l2, bool(self.fit_intercept))
        factors = validate_penalty_factor(self.penalty_factor, self.n_features_in_)
        if factors is not None:
            problem = problem._replace(penalty_factors=factors[data.features])
        if bounds := self._validate_bounds():
            lower, upper = (bound.T[data.features].ravel() for bound in bounds)
            problem = problem._replace(bounds=Bounds(lower, upper))
        return problem

    def _create_covariance_estimator(self, data: _TrainingData, groups: Any) -> CovarianceEstimator:
        class_weights = None if self.class_weight is None else self.class_weight_
        return CovarianceEstimator(
            self.cov_type, data.data_term, data.rows, groups, data.class_totals, class_weights
        )

    def _create_initial_parameters(
        self, data: _TrainingData, previous_classes: np.ndarray | None
    ) -> np.ndarray:
        size = data.data_term.size
        totals = data.class_totals
        log_totals = np.log(np.maximum(totals, MIN_INITIAL_CLASS_RATIO * totals.max()))
        parameters = np.zeros((size.n_columns + 1, size.n_logits))
        parameters[-1] = log_totals[1] - log_totals[0] if size.n_logits == 1 else log_totals
        is_warm_start = check_bool(self.warm_start, "warm_start") and "coef_" in vars(self)
        if is_warm_start and (
            previous_classes is None or np.array_equal(previous_classes, self.classes_)
        ):
            coef = self._get_dense_coef()
            if coef.shape != self._get_coef_shape():
                raise ValueError(
                    f"X has {self.n_features_in_} features and y has {len(totals)} classes, but "
                    f"warm_start found a coef_ of shape {coef.shape}"
                )
            parameters[:-1] = coef.T[data.features]
            parameters[-1] = vars(self).get("intercept_", 0)
            if not np.isfinite(parameters).all():
                raise ValueError("warm_start found NaN or infinity in coef_ or intercept_")
        if not self.fit_intercept:
            parameters[-1] = 0
        return parameters.ravel()

    def _run_solver(
        self, problem: Problem, data: _TrainingData, start: np.ndarray, tol: float, max_iter: int
    ) -> exact.Solution:
        if problem.fit_intercept and np.count_nonzero(data.class_totals) == 1:
            return exact.fit_single_class(problem, data.class_totals)
        # The minimum is centered, and so is every step toward it.
        exact.center_classes(start, problem.create_penalty(), problem.data_term.size.n_logits)
        with ProgressBar(unit=" iterations", disable=not self.verbose) as bar:
            rows = data.rows
            if rows is not None and single_fit.is_wide_l1_problem(problem):
                solution = single_fit.minimize_with_working_sets(
                    rows, problem, start, tol, max_iter
                )
                bar.update(solution.iteration_count)
                return solution
            if rows is not None and (
                small_solution := small_newton.try_minimize(
                    problem, rows, start, max_iter, bar.update
                )
            ):
                return small_solution
            return exact.minimize(problem, start, tol, max_iter, bar.update)

    def _store_solution(
        self, problem: Problem, data: _TrainingData, solution: exact.Solution
    ) -> None:
        n_logits = problem.data_term.size.n_logits
        parameters = solution.parameters.copy()
        if n_logits > 1:
            parameters[-n_logits:] -= parameters[-n_logits:].mean()
        if data.is_float32 and not self.inference:
            parameters = round_to_float32(problem, parameters)
        self.coef_ = parameters[:-n_logits].reshape(-1, n_logits).T
        if isinstance(data.features, np.ndarray):
            self.coef_ = self._expand_coef(self.coef_, data.features)
        self.intercept_ = parameters[-n_logits:].astype(self.coef_.dtype)
        self.n_iter_ = np.array([solution.iteration_count], np.int32)
        for name in _OPTIONAL_ATTRIBUTES:
            self.__dict__.pop(name, None)

    def _expand_coef(self, compact_coef: np.ndarray, features: np.ndarray) -> np.ndarray:
        """An empty column gets the feasible coefficient that is closest to 0."""
        coef = np.zeros((self.n_features_in_, len(compact_coef)), compact_coef.dtype).T
        coef[:, features] = compact_coef
        if bounds := self._validate_bounds():
            clipped = coef.clip(*bounds)
            if not np.array_equal(clipped, coef):
                return clipped
        return coef

    def _warn_about_convergence(self, solution: exact.Solution) -> None:
        if solution.is_separable:
            remedy = "a finite C" if self.penalty_factor is None else "a positive penalty_factor"
            warnings.warn(
                "the classes are separable, completely or quasi-completely, so some unpenalized "
                f"coefficients have no finite optimum and are arbitrarily large; use {remedy}",
                SeparationWarning,
                stacklevel=3,
            )
        if solution.stopping_rule is StoppingRule.MAX_ITER:
            message = (
                f"the fit did not converge in max_iter={self.max_iter} iterations; raise max_iter"
            )
            warnings.warn(message, ConvergenceWarning, stacklevel=3)
        elif not solution.stopping_rule.is_converged:
            message = (
                f"rounding errors kept the fit from converging to tol={self.tol}; remove "
                "nearly collinear columns, center the columns, or lower C"
            )
            warnings.warn(message, ConvergenceWarning, stacklevel=3)

    def _store_inference(
        self,
        problem: Problem,
        data: _TrainingData,
        solution: exact.Solution,
        estimator: CovarianceEstimator,
    ) -> None:
        self.covariance_, rank = estimator.estimate_covariance(problem, solution.parameters)
        self.cov_type_ = estimator.cov_type
        errors = inference.compute_standard_errors(self.covariance_, len(self.coef_))
        self.coef_se_ = errors[:, : self.n_features_in_]
        self.intercept_se_ = errors[:, -1] if self.fit_intercept else np.zeros(len(errors))

        likelihoods = inference.compute_likelihoods(
            problem.data_term, solution.parameters, problem.fit_intercept, data.class_totals
        )
        self.log_likelihood_ = likelihoods.log_likelihood
        self.null_log_likelihood_ = likelihoods.null_log_likelihood
        self.deviance_ = likelihoods.deviance
        self.null_deviance_ = likelihoods.null_deviance
        self.aic_ = 2 * rank - 2 * self.log_likelihood_
        self.bic_ = math.log(estimator.observation_count) * rank - 2 * self.log_likelihood_

        self.is_separable_ = bool(solution.is_separable)
        self.separating_features_ = np.arange(0)
        if self.is_separable_:
            self.separating_features_ = find_separating_features(problem, solution)
        is_unidentified = np.isnan(errors).any(axis=0)
        is_unidentified[self.separating_features_] = False  # the SeparationWarning covers those
        if names := list(compress(self._get_parameter_names(), is_unidentified)):
            warnings.warn(
                "these features are empty or collinear, so their standard errors are NaN: "
                + ", ".join(map(repr, names)),
                stacklevel=3,
            )

    def _get_parameter_names(self) -> list[str]:
        numbered = (f"x{index}" for index in range(self.n_features_in_))
        return [*vars(self).get("feature_names_in_", numbered), "intercept"]

    def get_coefficient_table(self, confidence_level: float = 0.95) -> dict[str, np.ndarray]:
        """Get the estimates with their Wald tests and confidence intervals.

        It needs a fit with `inference=True`. There is a row for each feature, then one for the
        intercept. A multinomial model has these rows for each class but `classes_[0]`, and its
        estimates are the differences from that reference class.

        Parameters
        ----------
        confidence_level : float, default=0.95
            The coverage of the intervals, between 0 and 1.

        Returns
        -------
        dict of str to ndarray
            The columns "class" (multinomial only), "feature", "estimate", "standard_error", "z",
            "p_value", "lower" and "upper", as `pandas.DataFrame` takes them.

        Examples
        --------
        >>> import numpy as np
        >>> import fastlogit as fl
        >>> model = fl.LogisticRegression(C=np.inf, inference=True)
        >>> table = model.fit([[0], [1]], [0.25, 0.75], sample_weight=20).get_coefficient_table()
        >>> table["feature"].tolist(), table["p_value"].round(3).tolist()
        (['x0', 'intercept'], [0.003, 0.033])
        """
        message = "the coefficient table needs a fit with inference=True and C=np.inf"
        check_is_fitted(self, "coef_se_", msg=message)
        if not (isinstance(confidence_level, numbers.Real) and 0 < confidence_level < 1):
            raise ValueError(
                f"confidence_level must be a number between 0 and 1, got {confidence_level!r}"
            )
        estimates = np.column_stack((self._get_dense_coef(), self.intercept_))
        if len(estimates) == 1:  # models stored by version 0.1.0 have no covariance_
            has_intercept = self.intercept_.any() or self.intercept_se_.any()
            errors = np.append(self.coef_se_, self.intercept_se_ if has_intercept else [])
        else:
            estimates = estimates[1:] - estimates[0]
            errors = np.sqrt(self.covariance_.diagonal())
        row_count = errors.size // len(estimates)  # for each class
        table = {}
        if len(self.classes_) > 2:
            table["class"] = np.repeat(self.classes_[1:], row_count)
        table["feature"] = np.array(
            self._get_parameter_names()[:row_count] * len(estimates), object
        )
        estimates = estimates[:, :row_count].ravel()
        return table | summary.compute_wald_columns(estimates, errors, float(confidence_level))

    def summary(self) -> str:
        """Format `get_coefficient_table`, the goodness of fit and any separation.

        Returns
        -------
        str
            The text to print. Its intervals have 95% coverage.
        """
        lines = summary.format_table(self.get_coefficient_table(summary.SUMMARY_CONFIDENCE_LEVEL))
        if len(self.classes_) > 2:
            lines.append(f"reference class {summary.escape_name(str(self.classes_[0]))}")
        log_likelihood = self.log_likelihood_
        null_log_likelihood = self.null_log_likelihood_
        lines.append(f"log-likelihood {log_likelihood:.6f}, null {null_log_likelihood:.6f}")
        # Models stored by version 0.1.0 lack the remaining attributes.
        deviance = vars(self).get("deviance_", -2 * log_likelihood)
        null_deviance = vars(self).get("null_deviance_", -2 * null_log_likelihood)
        lines.append(f"deviance {deviance:.6f}, null {null_deviance:.6f}")
        if "aic_" in vars(self):
            lines.append(f"AIC {self.aic_:.6f}, BIC {self.bic_:.6f}, covariance {self.cov_type_}")
        if vars(self).get("is_separable_"):
            all_names = self._get_parameter_names()
            names = ", ".join(summary.escape_name(all_names[i]) for i in self.separating_features_)
            lines.append(
                f"the classes are separated{f' by {names}' if names else ''}: "
                "the likelihood has no maximum, so the Wald tests are unreliable"
            )
        return "\n".join(lines)

    def _get_dense_coef(self) -> np.ndarray:
        coef: Any = self.coef_
        if type(coef) is np.ndarray and coef.ndim == 2:
            return coef
        return np.atleast_2d(coef.toarray() if checks.is_sparse(coef) else np.asarray(coef))

    def _get_coef_and_intercept(self) -> tuple[np.ndarray, np.ndarray]:
        """As arrays, checked against `classes_`: a user may have set all three."""
        coef = self._get_dense_coef()
        intercept = np.asarray(self.intercept_)
        n_logits = get_logit_count(len(self.classes_))
        checks.check_shape(coef, (n_logits, coef.shape[-1]), "coef_", "classes_")
        if intercept.size != 1:
            checks.check_shape(intercept, (n_logits,), "intercept_", "classes_")
        return coef, intercept

    def _find_nonzero_features(self) -> np.ndarray:
        """With no temporary array as large as `coef_`, whose zeros may occupy no memory."""
        return np.unique(np.nonzero(self._get_dense_coef())[1])

    def _compute_logits(self, X: Any, offset: np.ndarray) -> np.ndarray:
        coef, intercept = self._get_coef_and_intercept()
        logits = compute_linear_logits(X, coef, intercept, offset)
        if X.dtype == coef.dtype == np.float32:
            return logits.clip(-FLOAT32_MAX, FLOAT32_MAX, out=logits).astype(np.float32)
        return logits

    def sparsify(self) -> Self:
        """Convert `coef_` to a sparse matrix.

        Returns
        -------
        self
            The fitted estimator.
        """
        check_is_fitted(self)
        self.coef_ = csr_matrix(self.coef_)
        return self

    def densify(self) -> Self:
        """Convert `coef_` to an array.

        Returns
        -------
        self
            The fitted estimator.
        """
        check_is_fitted(self)
        self.coef_ = self._get_dense_coef()
        return self
