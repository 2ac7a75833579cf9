"""The parameters and fitted attributes of a stochastic model, without scikit-learn.

The estimators inherit from it, and the command line uses it directly.
"""

from typing import Any, Self

import numpy as np

from fastlogit._estimators.stochastic_settings import draw_seed, parse_options, parse_penalty
from fastlogit._matrices.dataset import get_logit_count
from fastlogit._sgd import serialization
from fastlogit._sgd.fitted_model import FittedModel
from fastlogit._sgd.loop import TrainingLoop
from fastlogit._sgd.options import Options
from fastlogit._sgd.training_state import Coefficients, TrainingState
from fastlogit._validation.scalars import check_integer


class StochasticModel:
    """Its parameters are attributes, named as in `stochastic_settings.get_default_parameters`."""

    _has_factors = False
    _fitted_model: FittedModel
    classes_: np.ndarray
    n_features_in_: int
    n_iter_: int
    loss_history_: list[float]
    validation_history_: list[float]

    # The parameters that are read outside `parse_options`, before they are validated.
    class_weight: Any
    factor_alpha: Any
    fit_intercept: Any
    half_life: Any
    max_iter: Any
    n_factors: Any
    random_state: Any
    shuffle: Any

    def _get_model_name(self) -> str:
        if self._has_factors:
            return "fm"
        return "linear" if len(self.classes_) == 2 else "softmax"

    def _get_width(self) -> int:
        """The number of coefficients for each feature."""
        if not self._has_factors:
            return get_logit_count(len(self.classes_))
        if len(self.classes_) > 2:
            raise ValueError(
                f"Only binary classification is supported. y has {len(self.classes_)} classes."
            )
        return 1 + check_integer(self.n_factors, "n_factors", 1)

    def _parse_options(self) -> Options:
        if self._has_factors:
            return parse_options(self, parse_penalty(self.factor_alpha, "factor_alpha"))
        return parse_options(self, 0.0)

    def _has_state(self) -> bool:
        return "_fitted_model" in vars(self)

    def _decode_state(self, document: dict[str, Any], resumable: bool) -> None:
        coefficients = Coefficients(document["rows"][1:] - 1, document["weights"])
        name = self._get_model_name()
        n_features = int(self.n_features_in_)
        if resumable:
            fitted_model = serialization.decode_model(document, coefficients, name, n_features)
        else:
            fitted_model = serialization.create_prediction_model(coefficients, name, n_features)
        self._fitted_model = fitted_model

    def _copy(self) -> Self:
        """A shallow copy. `copy.copy` would serialize the training state."""
        result = object.__new__(type(self))
        result.__dict__.update(vars(self))
        return result

    def _prepare_state(self, options: Options, resume: bool, copy_table: bool) -> TrainingState:
        width = self._get_width()
        if resume:
            return self._fitted_model.resume(options, width, copy_table)
        self.loss_history_ = []
        self.validation_history_ = []
        self.__dict__.pop("read_options_", None)
        seed = draw_seed(self.random_state)
        return TrainingState.create(
            self._get_model_name(), options, seed, self.n_features_in_, width
        )

    def _copy_with_result(self, loop: TrainingLoop, state: TrainingState) -> Self:
        """A copy that holds `state`, with the loop's epochs appended to its histories."""
        progress = loop.progress
        result = self._copy()
        result._fitted_model = FittedModel(state)
        result.n_features_in_ = state.n_features
        result.n_iter_ = progress.epoch
        result.loss_history_ = self.loss_history_ + progress.losses
        validation_losses = progress.scores if loop.validation else []
        result.validation_history_ = self.validation_history_ + validation_losses
        return result
