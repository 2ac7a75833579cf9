"""`compute_regularization_path`."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import ArrayLike

from fastlogit._console.progress import ProgressBar
from fastlogit._functions import targets
from fastlogit._matrices import inputs
from fastlogit._matrices.dataset import Rows, compute_class_totals, get_logit_count
from fastlogit._paths import plotting, validation
from fastlogit._paths.solver import PathSolver
from fastlogit._validation import checks, frames, scalars
from fastlogit._validation.dask_input import reject_dask_input

if TYPE_CHECKING:
    from matplotlib.axes import Axes

# The defaults of glmnet.
MIN_GRID_L1_RATIO = 1e-3  # no finite L2 penalty makes the coefficients 0
WIDE_PENALTY_RATIO = 1e-2
TALL_PENALTY_RATIO = 1e-4


@dataclass(frozen=True, eq=False)
class RegularizationPath:
    """The result of `compute_regularization_path`. Each parameter is an attribute.

    Parameters
    ----------
    Cs : ndarray of shape (n_Cs,)
        The inverse penalty strengths.
    coefs : ndarray of shape (n_Cs, n_features) or (n_Cs, n_classes, n_features)
        The coefficients for each C. With two classes, they give the logit of `classes[1]`.
    intercepts : ndarray of shape (n_Cs,) or (n_Cs, n_classes)
        The intercepts for each C.
    n_iter : ndarray of shape (n_Cs,)
        The number of iterations for each C.
    classes : ndarray of shape (n_classes,)
        The sorted class labels.
    feature_names : list or None
        The column names, if X was a data frame.

    Examples
    --------
    >>> import fastlogit as fl
    >>> path = fl.compute_regularization_path([[0], [1], [2], [3]], [0, 1, 0, 1], Cs=5)
    >>> path.coefs.shape
    (5, 1)
    """

    __module__ = "fastlogit"  # the path that pickles store

    Cs: np.ndarray
    coefs: np.ndarray
    intercepts: np.ndarray
    n_iter: np.ndarray
    classes: np.ndarray
    feature_names: list[Any] | None

    def plot(self, ax: Axes | None = None) -> Axes:
        """Plot the 200 largest coefficients against C, and label the 10 largest.

        Parameters
        ----------
        ax : matplotlib.axes.Axes, optional
            The axes to draw on. By default, a new figure is created.

        Returns
        -------
        matplotlib.axes.Axes
        """
        coefs = self.coefs if self.coefs.ndim == 3 else self.coefs[:, None]
        return plotting.plot_coefficients(self.Cs, coefs, self.classes, self.feature_names, ax)


def _create_dataset(
    X: Any, y: Any, sample_weight: Any, offset: Any, class_weight: Any
) -> tuple[Rows, np.ndarray]:
    """The validated rows, and the classes."""
    reject_dask_input(X, "compute_regularization_path")
    X = inputs.validate_features(X)
    if 0 in X.shape:
        raise ValueError(f"X must have at least one row and one column, got shape {X.shape}")
    n_rows = X.shape[0]
    y = targets.validate_labels(y)
    checks.check_shape(y, (n_rows,), "y", "the rows of X")
    classes = targets.find_classes(y)
    if len(classes) < 2:
        raise ValueError(f"y must have at least two classes, got only {classes.tolist()}")
    labels, weight = targets.apply_class_weights(
        targets.encode_labels(y, classes),
        targets.validate_sample_weight(sample_weight, n_rows),
        classes,
        class_weight,
    )
    weighted_classes = classes[compute_class_totals(labels, weight, len(classes)) > 0]
    if len(weighted_classes) < 2:
        raise ValueError(
            "sample_weight and class_weight must leave at least two classes with weight, "
            f"got {weighted_classes.tolist()}"
        )
    return Rows(X, labels, weight, targets.validate_offset(offset, n_rows, len(classes))), classes


def _create_grid(
    solver: PathSolver, rows: Rows, count: int, l1_ratio: float, penalty_ratio: float | None
) -> np.ndarray:
    grid_l1_ratio = max(l1_ratio, MIN_GRID_L1_RATIO)
    if penalty_ratio is None:
        is_wide = rows.X.shape[0] < rows.X.shape[1]
        penalty_ratio = grid_l1_ratio * (WIDE_PENALTY_RATIO if is_wide else TALL_PENALTY_RATIO)
    max_l1 = solver.compute_max_l1(rows.weight, l1_ratio) or 1.0  # at 0, any grid will do
    return grid_l1_ratio / max_l1 * np.geomspace(1, 1 / penalty_ratio, count)


def compute_regularization_path(
    X: Any,
    y: ArrayLike,
    Cs: int | ArrayLike = 50,
    l1_ratio: float = 1.0,
    *,
    penalty_ratio: float | None = None,
    sample_weight: ArrayLike | None = None,
    offset: ArrayLike | None = None,
    class_weight: dict | str | None = None,
    fit_intercept: bool = True,
    penalty_factor: ArrayLike | None = None,
    lower_bounds: ArrayLike | None = None,
    upper_bounds: ArrayLike | None = None,
    tol: float = 1e-6,
    max_iter: int = 10_000,
    verbose: int = 0,
) -> RegularizationPath:
    """Fit `LogisticRegression`'s model for a sequence of penalties.

    Parameters
    ----------
    X : array-like or sparse matrix of shape (n_samples, n_features)
        The features. They are not standardized.
    y : array-like of shape (n_samples,)
        Class labels, or soft labels in [0, 1].
    Cs : int or array-like, default=50
        Inverse penalty strengths, in any order. An integer asks for that many, evenly spaced on a
        log scale, from the largest C at which every penalized coefficient is 0. If `l1_ratio` is
        below 0.001, they start at that C for 0.001.
    l1_ratio : float, default=1.0
        The L1 fraction of the penalty: 1 for the lasso, 0 for ridge.
    penalty_ratio : float, optional
        The first C over the last, if `Cs` is an integer. The default is `l1_ratio` (at least
        0.001) times 0.01 if n_samples < n_features, and times 0.0001 otherwise.
    sample_weight : array-like of shape (n_samples,), optional
        Non-negative row weights.
    offset : float or array-like of shape (n_samples,), optional
        Added to the logit of the second of two classes.
    class_weight : dict or "balanced", optional
        A factor for the weights of each class's rows.
    fit_intercept : bool, default=True
        Whether to fit unpenalized intercepts.
    penalty_factor : array-like of shape (n_features,), optional
        Multiplies each feature's penalty; 0 leaves the feature unpenalized.
    lower_bounds, upper_bounds : float or array-like, optional
        Bounds on the coefficients, of shape (n_features,) or (n_classes, n_features).
    tol : float, default=1e-6
        How far each objective may end above its minimum, relative to it.
    max_iter : int, default=10000
        The iteration limit for each C. Reaching it gives a `ConvergenceWarning`.
    verbose : int, default=0
        If not 0, show a progress bar.

    Returns
    -------
    RegularizationPath
        With the attributes `Cs`, `coefs`, `intercepts`, `n_iter`, `classes` and `feature_names`,
        and the method `plot`.

    References
    ----------
    Friedman, Hastie and Tibshirani (2010), "Regularization paths for generalized linear models
    via coordinate descent".

    Examples
    --------
    >>> import numpy as np
    >>> import fastlogit as fl
    >>> rng = np.random.default_rng(0)
    >>> X = rng.normal(size=(200, 30))
    >>> y = rng.random(200) < fl.sigmoid(3 * X[:, 7])
    >>> path = fl.compute_regularization_path(X, y, Cs=20)
    >>> path.coefs.shape
    (20, 30)
    >>> np.flatnonzero(path.coefs[0]), np.flatnonzero(path.coefs[1])
    (array([], dtype=int64), array([7]))
    """
    requested_Cs = validation.validate_grid(Cs)
    l1_ratio = scalars.check_fraction(l1_ratio, "l1_ratio")
    if penalty_ratio is not None:
        scalars.check_positive(penalty_ratio, "penalty_ratio")
        penalty_ratio = scalars.check_fraction(penalty_ratio, "penalty_ratio")
    options = validation.validate_options(fit_intercept, tol, max_iter)
    rows, classes = _create_dataset(X, y, sample_weight, offset, class_weight)
    penalty = validation.validate_feature_penalty(
        penalty_factor, lower_bounds, upper_bounds, rows.X.shape[1], get_logit_count(len(classes))
    )
    solver = PathSolver(rows, penalty, options)
    try:
        if isinstance(requested_Cs, int):
            requested_Cs = _create_grid(solver, rows, requested_Cs, l1_ratio, penalty_ratio)
        with ProgressBar(total=requested_Cs.size, unit=" fits", disable=not verbose) as bar:
            result = solver.solve(rows.weight, requested_Cs, l1_ratio, bar.update)
    except ValueError as error:
        frames.add_column_names(error, X=X)
        raise
    validation.warn_if_not_converged(requested_Cs, result.is_converged, options)
    parameters = result.parameters.mT if len(classes) > 2 else result.parameters[..., 0]
    return RegularizationPath(
        requested_Cs,
        parameters[..., :-1],
        parameters[..., -1].copy(),
        result.n_iter,
        classes,
        frames.get_column_names(X),
    )
