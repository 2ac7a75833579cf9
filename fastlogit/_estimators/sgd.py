"""The linear model, trained by stochastic gradient descent."""

from typing import Any

from fastlogit._estimators.export import LinearExportMixin
from fastlogit._estimators.stochastic import StochasticClassifier


class LogisticSGD(LinearExportMixin, StochasticClassifier):
    """Logistic regression by large-batch SGD, with defaults that need no tuning or scaling.

    It minimizes the weighted mean loss plus alpha·(ρ‖w‖₁ + (1 - ρ)‖w‖²/2), with ρ = `l1_ratio`.
    More than two classes make it multinomial.

    Parameters
    ----------
    alpha : float or "auto", default="auto"
        The strength of the penalty; 0 for none. "auto" chooses it by the held-out loss.
    l1_ratio : float, default=0.0
        0 is L2, 1 is L1, and between is an elastic net. L1 gives exact zeros.
    fit_intercept : bool, default=True
        Whether to learn an intercept, which has no penalty.
    optimizer : {"ftrl", "adagrad", "adam", "sgd"}, default="ftrl"
        The update rule. "ftrl" is FTRL-Proximal [1]_. The others apply L1 cumulatively [2]_.
    learning_rate : float or "auto", default="auto"
        "auto" derives the rate from the data, and preconditions the steps so that X needs no
        scaling. A number gives the standard rule, on unscaled X.
    batch_size : int or "auto", default="auto"
        The maximum number of rows in a step. Batches are as near to equal as possible.
    schedule : {"auto", "constant", "inverse_sqrt", "inverse"}, default="auto"
        The rate is divided by 1 + steps / `decay_steps`, or by its root. FTRL takes no schedule.
        With a numeric `learning_rate`, "auto" is constant.
    decay_steps : float, default=1000
        The time scale of the schedule.
    momentum : float, default=None
        For "sgd", where None is 0, and for "adam", where it is β₁.
    average : bool or "auto", default="auto"
        Whether to predict with a polynomial-decay average of the iterates [3]_. "auto" does so
        if `learning_rate` is "auto" and the optimizer is not FTRL.
    half_life : float, default=None
        For data that drifts: the number of later rows after which a row has half its weight.
    max_iter : int, default=200
        The maximum number of epochs in one `fit`.
    tol : float or None, default=1e-3
        The minimum relative decrease of the objective that counts as progress. None trains for
        `max_iter` epochs.
    n_iter_no_change : int, default=3
        The number of consecutive epochs without progress that ends training.
    shuffle : bool, default=True
        Whether each epoch visits the rows in a new random order.
    class_weight : dict or "balanced", default=None
        Multiplies `sample_weight`. `partial_fit` does not take "balanced".
    warm_start : bool, default=False
        Whether `fit` resumes from the current coefficients and optimizer state.
    random_state : int, RandomState or Generator, default=None
        Seeds the training. NumPy's global state is never used.
    verbose : int, default=0
        1 shows a progress bar.

    Attributes
    ----------
    coef_ : ndarray of shape (1, n_features) or (n_classes, n_features)
        The coefficients. They can be assigned, or edited in place.
    intercept_ : ndarray of shape (1,) or (n_classes,)
        The intercepts, likewise.
    alpha_ : float
        The strength of the penalty in the latest training.
    classes_ : ndarray of shape (n_classes,)
        The sorted class labels.
    n_features_in_ : int
        The number of features.
    feature_names_in_ : ndarray of shape (n_features_in_,)
        The column names, if X was a data frame whose names are all strings.
    n_iter_ : int
        The number of epochs in the latest call.
    loss_history_ : list of float
        For each epoch or `partial_fit`, the mean loss of the rows just before their step.
    validation_history_ : list of float
        For each epoch, the loss on `validation_data`.

    See Also
    --------
    LogisticRegression : The exact optimum, with standard errors.
    FMClassifier : Adds pairwise interactions.

    References
    ----------
    .. [1] H. B. McMahan et al., "Ad Click Prediction: a View from the Trenches", KDD 2013.
    .. [2] Y. Tsuruoka, J. Tsujii and S. Ananiadou, "Stochastic Gradient Descent Training for
       L1-regularized Log-linear Models with Cumulative Penalty", ACL-IJCNLP 2009.
    .. [3] O. Shamir and T. Zhang, "Stochastic Gradient Descent for Non-smooth Optimization:
       Convergence Results and Optimal Averaging Schemes", ICML 2013.

    Examples
    --------
    >>> import numpy as np
    >>> import fastlogit as fl
    >>> rng = np.random.default_rng(0)
    >>> X = rng.normal(size=(5000, 2))
    >>> y = rng.random(5000) < fl.sigmoid(X @ [2, -1])
    >>> fl.LogisticSGD(random_state=0).fit(X, y).coef_.round()
    array([[ 2., -1.]])
    """

    __module__ = "fastlogit"  # the path that pickles store

    def __init__(
        self,
        alpha: float | str = "auto",
        *,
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
        self.alpha = alpha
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
