"""dask-ml's `Incremental` around `SGDClassifier`, and the choice of its settings."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from sklearn.linear_model import SGDClassifier

from bench.workloads import Dataset

MAX_EPOCHS = 12
CLASSES = np.array([0.0, 1.0])
VARIANTS: list[dict[str, Any]] = [
    *({"learning_rate": "constant", "eta0": rate, "average": True} for rate in (0.03, 0.01, 0.003)),
    *({"learning_rate": "invscaling", "eta0": rate, "power_t": 0.25} for rate in (0.3, 0.1)),
    {"learning_rate": "constant", "eta0": 0.003},
    {"learning_rate": "optimal"},
]


class Settings(NamedTuple):
    options: dict[str, Any]
    epoch_count: int
    loss: float


def create_classifier(options: dict[str, Any]) -> SGDClassifier:
    return SGDClassifier(loss="log_loss", random_state=0, **options)


def tune_incremental(
    blocks: list[Dataset], alpha: float, compute_loss: Callable[[Any], float], max_loss: float
) -> Settings:
    """Return the settings that reach `max_loss` in the fewest epochs, or else the lowest loss.

    `Incremental` passes the blocks to `partial_fit` in turn, so this needs no cluster.
    """
    trials = []
    max_epochs = MAX_EPOCHS
    for variant in VARIANTS:
        options = variant | {"alpha": alpha}
        model = create_classifier(options)
        for epoch_count in range(1, max_epochs + 1):
            for block in blocks:
                model.partial_fit(*block, classes=CLASSES)
            trials.append(Settings(options, epoch_count, compute_loss(model)))
            if trials[-1].loss <= max_loss:
                max_epochs = epoch_count
                break
    return min(trials, key=lambda trial: (max(trial.loss, max_loss), trial.epoch_count))


def fit_incremental(X: Any, y: Any, settings: Settings) -> SGDClassifier:
    from dask_ml.wrappers import Incremental

    model = Incremental(create_classifier(settings.options), shuffle_blocks=False)
    for _ in range(settings.epoch_count):
        model.partial_fit(X, y, classes=CLASSES)
    return model.estimator_
