"""A stochastic model's parameters: their defaults, and their validation into `Options`."""

from typing import Any

import numpy as np

from fastlogit._sgd import defaults
from fastlogit._sgd.options import OPTIMIZERS, Options
from fastlogit._sgd.stopping import StoppingRule
from fastlogit._validation.scalars import (
    check_bool,
    check_choice,
    check_fraction,
    check_integer,
    check_non_negative,
    check_positive,
)

DECAY_POWERS = {"constant": 0.0, "inverse_sqrt": 0.5, "inverse": 1.0}  # by `schedule`


def get_default_parameters(has_factors: bool) -> dict[str, Any]:
    """Those of `FMClassifier` or `LogisticSGD`, for callers that must not import scikit-learn."""
    parameters = {
        "alpha": "auto",
        "l1_ratio": 0.0,
        "fit_intercept": True,
        "optimizer": "ftrl",
        "learning_rate": "auto",
        "batch_size": "auto",
        "schedule": "auto",
        "decay_steps": 1000,
        "momentum": None,
        "average": "auto",
        "half_life": None,
        "max_iter": 200,
        "tol": 1e-3,
        "n_iter_no_change": 3,
        "shuffle": True,
        "class_weight": None,
        "warm_start": False,
        "random_state": None,
        "verbose": 0,
    }
    return parameters | {"n_factors": 8, "factor_alpha": "auto"} if has_factors else parameters


def is_auto(value: Any) -> bool:
    return isinstance(value, str) and value == "auto"


def parse_penalty(value: Any, name: str) -> float | None:
    if isinstance(value, str):
        check_choice(value, ("auto",), f"{name}, unless it is a number,")
        return None
    return check_non_negative(value, name)


def parse_stopping_rule(model: Any) -> StoppingRule:
    return StoppingRule(
        check_integer(model.max_iter, "max_iter", 1),
        None if model.tol is None else check_non_negative(model.tol, "tol"),
        check_integer(model.n_iter_no_change, "n_iter_no_change", 1),
    )


def draw_seed(random_state: Any) -> int:
    # Drawing from NumPy's global generator would change it for the host program.
    random = np.random.default_rng() if random_state is None else random_state
    if not isinstance(random, np.random.Generator | np.random.RandomState):
        random = np.random.RandomState(check_integer(random, "random_state", 0))
    return int.from_bytes(random.bytes(7))


def parse_options(model: Any, factor_alpha: float | None) -> Options:
    check_choice(model.optimizer, OPTIMIZERS, "optimizer")
    check_choice(model.schedule, ("auto", *DECAY_POWERS), "schedule")
    has_auto_rate = is_auto(model.learning_rate)
    is_adaptive = model.optimizer in defaults.ADAPTIVE_OPTIMIZERS
    if model.optimizer == "ftrl" and model.schedule not in ("auto", "constant"):
        raise ValueError(
            f"optimizer 'ftrl' sets its own rates, so schedule cannot be {model.schedule!r}"
        )
    momentum = defaults.get_momentum(model.optimizer, has_auto_rate)
    if model.momentum is not None:
        momentum = check_fraction(model.momentum, "momentum")
    if momentum == 1 or (momentum and is_adaptive):
        raise ValueError(
            f"momentum must be below 1, and needs optimizer 'sgd' or 'adam'; "
            f"got {momentum} with {model.optimizer!r}"
        )
    learning_rate = None if has_auto_rate else check_positive(model.learning_rate, "learning_rate")
    batch_size = None
    if not is_auto(model.batch_size):
        batch_size = check_integer(model.batch_size, "batch_size", 1)
    if is_auto(model.average):
        average = has_auto_rate and model.optimizer != "ftrl"
    else:
        average = check_bool(model.average, "average")
    auto_decay_power = 0.5 if has_auto_rate and not is_adaptive else 0.0
    return Options(
        optimizer=model.optimizer,
        learning_rate=learning_rate,
        batch_size=batch_size,
        decay_power=DECAY_POWERS.get(model.schedule, auto_decay_power),
        decay_steps=check_positive(model.decay_steps, "decay_steps"),
        momentum=momentum,
        average=average,
        alpha=parse_penalty(model.alpha, "alpha"),
        l1_ratio=check_fraction(model.l1_ratio, "l1_ratio"),
        factor_alpha=factor_alpha,
        half_life=None if model.half_life is None else check_positive(model.half_life, "half_life"),
        fit_intercept=check_bool(model.fit_intercept, "fit_intercept"),
        shuffle=check_bool(model.shuffle, "shuffle"),
    )
