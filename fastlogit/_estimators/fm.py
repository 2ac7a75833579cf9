"""The second-order factorization machine."""

from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from fastlogit._estimators.stochastic import StochasticClassifier


class FMClassifier(StochasticClassifier):
    """A factorization machine for two classes, trained like `LogisticSGD`.

    Its logit is that of a linear model plus ⟨vᵢ, vⱼ⟩·xᵢ·xⱼ for each pair of features [1]_.

    Parameters
    ----------
    n_factors : int, default=8
        The length of each feature's vector v. It cannot change in a warm start.
    alpha : float or "auto", default="auto"
        The strength of the penalty on the linear coefficients, as in `LogisticSGD`.
    factor_alpha : float or "auto", default="auto"
        The strength of the L2 penalty on the factors. "auto" chooses it by the held-out loss.
    l1_ratio, fit_intercept, optimizer, learning_rate, batch_size, schedule, decay_steps
        As in `LogisticSGD`.
    momentum, average, half_life, max_iter, tol, n_iter_no_change, shuffle, class_weight
        As in `LogisticSGD`.
    warm_start, random_state, verbose
        As in `LogisticSGD`.

    Attributes
    ----------
    factors_ : ndarray of shape (n_features, n_factors)
        Each feature's v. They can be assigned, or edited in place.
    factor_alpha_ : float
        The factors' penalty in the latest training.
    coef_, intercept_, alpha_, classes_, n_features_in_, feature_names_in_
        As in `LogisticSGD`.
    n_iter_, loss_history_, validation_history_
        As in `LogisticSGD`.

    References
    ----------
    .. [1] S. Rendle, "Factorization Machines", ICDM 2010.

    Examples
    --------
    >>> import numpy as np
    >>> import fastlogit as fl
    >>> X = np.random.default_rng(0).normal(size=(1000, 2))
    >>> y = X[:, 0] * X[:, 1] > 0  # no linear model beats chance
    >>> fl.FMClassifier(random_state=0).fit(X, y).predict([[1, 1], [1, -1]])
    array([ True, False])
    """

    __module__ = "fastlogit"  # the path that pickles store
    _has_factors = True

    def __init__(
        self,
        n_factors: int = 8,
        *,
        alpha: float | str = "auto",
        factor_alpha: float | str = "auto",
        l1_ratio: float = 0.0,
        fit_intercept: bool = True,
        optimizer: str = "ftrl",
        learning_rate: float | str = "auto",
        batch_size: int | str = "auto",
        schedule: str = "auto",
        decay_steps: float = 1000,
        momentum: float | None = None,
        average: bool | str = "auto",
        half_life: float | None = None,
        max_iter: int = 200,
        tol: float | None = 1e-3,
        n_iter_no_change: int = 3,
        shuffle: bool = True,
        class_weight: dict | str | None = None,
        warm_start: bool = False,
        random_state: Any = None,
        verbose: int = 0,
    ) -> None:
        self.n_factors = n_factors
        self.alpha = alpha
        self.factor_alpha = factor_alpha
        self.l1_ratio = l1_ratio
        self.fit_intercept = fit_intercept
        self.optimizer = optimizer
        self.learning_rate = learning_rate
        self.batch_size = batch_size
        self.schedule = schedule
        self.decay_steps = decay_steps
        self.momentum = momentum
        self.average = average
        self.half_life = half_life
        self.max_iter = max_iter
        self.tol = tol
        self.n_iter_no_change = n_iter_no_change
        self.shuffle = shuffle
        self.class_weight = class_weight
        self.warm_start = warm_start
        self.random_state = random_state
        self.verbose = verbose

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.classifier_tags.multi_class = False
        return tags

    @property
    def factor_alpha_(self) -> float:
        """The factors' penalty in the latest training."""
        return self._get_fitted_model().state.get_factor_alpha()

    @property
    def factors_(self) -> np.ndarray:
        """A row for each feature. Predictions and training follow changes to it."""
        return self._get_fitted_model().expose_dense()[:, 1:]

    @factors_.setter
    def factors_(self, value: ArrayLike) -> None:
        self._assign_coefficients("factors_", value)
