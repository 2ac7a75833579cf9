"""The stochastic model of a training job: new, or from a model file of any kind."""

import dataclasses
import os
from typing import Any, Self

import numpy as np

from fastlogit._estimators.stochastic_model import StochasticModel
from fastlogit._estimators.stochastic_settings import get_default_parameters
from fastlogit._io.errors import Option, OptionError
from fastlogit._jobs.checkpoints import CHECKPOINT_ATTRIBUTES
from fastlogit._model_file import archive
from fastlogit._model_file.contents import ModelContents, is_stored_attribute, read_model
from fastlogit._sgd import serialization
from fastlogit._sgd.fitted_model import FittedModel
from fastlogit._sgd.training_state import Coefficients
from fastlogit._validation.parameters import compute_penalties


class JobModel(StochasticModel):
    """Has the attributes of the estimator `kind`, and gives the same model file."""

    def __init__(self, kind: str, parameters: dict[str, Any]) -> None:
        self._kind = kind
        self._has_factors = kind == "FMClassifier"
        vars(self).update(get_default_parameters(self._has_factors) | parameters)

    @classmethod
    def from_contents(cls, contents: ModelContents, path: str | os.PathLike) -> Self:
        if contents.training_state is None:
            raise ValueError(f"{path} is a predict-only model file: it has no training state")
        model = cls(contents.kind, contents.settings)
        vars(model).update(contents.attributes)
        document = {"rows": contents.rows, "weights": contents.weights, **contents.training_state}
        with archive.report_damage(path):
            model._decode_state(document, resumable=True)
        return model

    def to_contents(self) -> ModelContents:
        document = serialization.encode_model(self._fitted_model)
        parameters = {name: vars(self)[name] for name in get_default_parameters(self._has_factors)}
        attributes = {
            name: value for name, value in vars(self).items() if is_stored_attribute(name)
        }
        if len(attributes.get("feature_names_in_", ())) != self.n_features_in_:
            attributes.pop("feature_names_in_", None)  # new columns have no names
        rows = document.pop("rows")
        weights = document.pop("weights")
        return ModelContents(self._kind, parameters, attributes, rows, weights, document)

    def get_alpha(self) -> float:
        return self._fitted_model.state.get_alpha()

    def initialize_from_exact(self, exact: ModelContents, summed_alpha: float) -> None:
        """Take the classes and coefficients of a `LogisticRegression`."""
        self.classes_ = exact.attributes["classes_"]
        self.n_features_in_ = exact.attributes["n_features_in_"]
        state = self._prepare_state(self._parse_options(), resume=False, copy_table=False)
        values = np.zeros((exact.rows.size, state.width))
        values[:, : state.n_logits] = exact.weights
        if not self.fit_intercept:
            values[0] = 0
        state.set_coefficients(Coefficients(exact.rows[1:] - 1, values))
        state.summed_alpha = summed_alpha
        self._fitted_model = FittedModel(state)


def _compute_exact_penalties(exact: ModelContents) -> tuple[float, float]:
    """The L1 and L2 strengths beside the summed loss."""
    settings = exact.settings
    if "C_" in exact.attributes:  # chosen by cross-validation
        C, l1_ratio = (np.ravel(exact.attributes[name])[0] for name in ("C_", "l1_ratio_"))
        return compute_penalties(C, l1_ratio)
    return compute_penalties(
        settings["C"], settings["l1_ratio"], settings["penalty"], settings.get("alpha")
    )


@dataclasses.dataclass(frozen=True)
class ModelSpec:
    """`parameters` override the defaults, or those of the initial model, which is of any kind."""

    kind: str
    parameters: dict[str, Any]
    epoch_count: int | None = None
    seed: int = 0
    initial_path: str | None = None

    def _get_stopping_parameters(self) -> dict[str, Any]:
        """They are the job's own, never the initial model's."""
        defaults = get_default_parameters(has_factors=False)
        tol = self.parameters.get("tol")
        max_iter = self.epoch_count
        if max_iter is None:
            max_iter = 1 if self.initial_path and tol is None else defaults["max_iter"]
            tol = defaults["tol"] if tol is None else tol
        return {"max_iter": max_iter, "tol": tol if max_iter > 1 else None}

    def create_model(self) -> JobModel:
        """With validated parameters."""
        parameters = self.parameters | self._get_stopping_parameters()
        if self.initial_path is None:
            model = JobModel(self.kind, parameters | {"random_state": self.seed})
        elif (initial := read_model(self.initial_path)).is_exact:
            l1, l2 = _compute_exact_penalties(initial)
            inherited = {name: initial.settings[name] for name in ("fit_intercept", "class_weight")}
            inherited.update(l1_ratio=l1 / (l1 + l2) if l1 else 0.0, random_state=self.seed)
            model = JobModel(self.kind, inherited | parameters)
            model.initialize_from_exact(initial, l1 + l2)
        else:
            n_factors = parameters.get("n_factors")
            if n_factors and n_factors != initial.weights.shape[1] - 1:
                raise OptionError(
                    Option("n_factors", n_factors), f" conflicts with {self.initial_path}"
                )
            for name in CHECKPOINT_ATTRIBUTES:
                initial.attributes.pop(name, None)
            model = JobModel.from_contents(initial, self.initial_path)
            vars(model).update(parameters)
        model._parse_options()
        return model
