"""Fast and accurate logistic loss, gradients and training."""

import importlib
from typing import TYPE_CHECKING, Any

from fastlogit import _migrations  # noqa: F401  (old pickles name modules that it provides)
from fastlogit._config import config_context, get_config, runtime_info, set_config, show_config
from fastlogit._exceptions import DivergenceError
from fastlogit._functions.elementwise import log_sigmoid, logit, sigmoid, softplus
from fastlogit._functions.information import (
    binary_cross_entropy,
    cross_entropy,
    entropy,
    kl_divergence,
)
from fastlogit._functions.linear import loss_and_grad
from fastlogit._functions.logistic import (
    logistic_grad_and_hess,
    logistic_loss,
    logistic_loss_and_grad,
)
from fastlogit._functions.softmax import softmax_loss_and_grad

if TYPE_CHECKING:
    from fastlogit._dask.libsvm import load_libsvm_dask
    from fastlogit._estimators.cross_validation import LogisticRegressionCV
    from fastlogit._estimators.fm import FMClassifier
    from fastlogit._estimators.regression import LogisticRegression, SeparationWarning
    from fastlogit._estimators.sgd import LogisticSGD
    from fastlogit._estimators.table_encoder import TableEncoder
    from fastlogit._functions.metrics import compute_metrics
    from fastlogit._functions.products import matvec, rmatvec
    from fastlogit._io.libsvm.reading import iter_libsvm, load_libsvm
    from fastlogit._model_file.estimators import load, save
    from fastlogit._paths.path import RegularizationPath, compute_regularization_path
    from fastlogit._public_objective import Objective
    from fastlogit._serving.predictor import load_predictor

# These need Numba, SciPy or scikit-learn, which are slow to import.
_LAZY: dict[str, str] = {
    "FMClassifier": "_estimators.fm",
    "LogisticRegression": "_estimators.regression",
    "LogisticRegressionCV": "_estimators.cross_validation",
    "LogisticSGD": "_estimators.sgd",
    "Objective": "_public_objective",
    "RegularizationPath": "_paths.path",
    "SeparationWarning": "_estimators.regression",
    "TableEncoder": "_estimators.table_encoder",
    "compute_metrics": "_functions.metrics",
    "compute_regularization_path": "_paths.path",
    "iter_libsvm": "_io.libsvm.reading",
    "load": "_model_file.estimators",
    "load_libsvm": "_io.libsvm.reading",
    "load_libsvm_dask": "_dask.libsvm",
    "load_predictor": "_serving.predictor",
    "matvec": "_functions.products",
    "rmatvec": "_functions.products",
    "save": "_model_file.estimators",
}

__all__ = [
    "DivergenceError",
    "FMClassifier",
    "LogisticRegression",
    "LogisticRegressionCV",
    "LogisticSGD",
    "Objective",
    "RegularizationPath",
    "SeparationWarning",
    "TableEncoder",
    "binary_cross_entropy",
    "compute_metrics",
    "compute_regularization_path",
    "config_context",
    "cross_entropy",
    "entropy",
    "get_config",
    "iter_libsvm",
    "kl_divergence",
    "load",
    "load_libsvm",
    "load_libsvm_dask",
    "load_predictor",
    "log_sigmoid",
    "logistic_grad_and_hess",
    "logistic_loss",
    "logistic_loss_and_grad",
    "logit",
    "loss_and_grad",
    "matvec",
    "rmatvec",
    "runtime_info",
    "save",
    "set_config",
    "show_config",
    "sigmoid",
    "softmax_loss_and_grad",
    "softplus",
]


def __getattr__(name: str) -> Any:
    if name not in _LAZY:
        raise AttributeError(f"module 'fastlogit' has no attribute {name!r}")
    value = globals()[name] = getattr(importlib.import_module(f"fastlogit.{_LAZY[name]}"), name)
    return value


def __dir__() -> list[str]:
    return sorted({*globals(), *_LAZY})
