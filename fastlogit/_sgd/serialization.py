"""A training state as a flat dict of numbers, strings and arrays, for model files and pickles.

The keys are those of the file format, whatever the attributes are called. Decoding validates
everything, as compiled code trusts it.
"""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from fastlogit._sgd import optimizers
from fastlogit._sgd.feature_table import STATISTIC_COUNT, FeatureTable
from fastlogit._sgd.fitted_model import FittedModel
from fastlogit._sgd.frequent_features import FrequentFeatures
from fastlogit._sgd.loop import Progress
from fastlogit._sgd.options import OPTIMIZERS, Options
from fastlogit._sgd.passes import Penalty
from fastlogit._sgd.preconditioner import Preconditioner
from fastlogit._sgd.row_sketch import RowSketch
from fastlogit._sgd.training_state import Coefficients, TrainingState
from fastlogit._sgd.whitening import Moments, Whitening

# Each entry is key: (attribute, specification). A specification is a type, or an array's shape in
# terms of the number of frequent features "d", their "rank" and "logits".
_OPTION_FIELDS: dict[str, tuple[str, Any]] = {
    "optimizer": ("optimizer", str),
    "learning_rate": ("learning_rate", float | None),
    "batch_size": ("batch_size", int | None),
    "decay_power": ("decay_power", float),
    "decay_steps": ("decay_steps", float),
    "momentum": ("momentum", float),
    "average": ("average", bool),
    "alpha": ("alpha", float | None),
    "l1_ratio": ("l1_ratio", float),
    "factor_alpha": ("factor_alpha", float | None),
    "half_life": ("half_life", float | None),
    "fit_intercept": ("fit_intercept", bool),
    "shuffle": ("shuffle", bool),
}
_STATE_FIELDS: dict[str, tuple[str, Any]] = {
    "model": ("model", str),
    "seed": ("seed", int),
    "n_features": ("n_features", int),
    "mean_row_length": ("mean_row_length", float),
    "row_length": ("row_length", float),
    "overlap": ("overlap", float),
    "auto_learning_rate": ("auto_learning_rate", float),
    "pass_count": ("pass_count", int),
    "time": ("time", float),
    "discount_time": ("discount_time", float),
    "step_count": ("step_count", float),
    "processed_rows": ("processed_rows", float),
    "row_count": ("row_count", float),
    "assumed_rows": ("assumed_rows", float),
    "weighted_rows": ("weighted_rows", float),
    "total_weight": ("total_weight", float),
    "hypergradient_variance": ("hypergradient_variance", float),
    "summed_alpha": ("summed_alpha", float),
    "factor_alpha_multiplier": ("factor_alpha_multiplier", float),
}
_PENALTY_FIELDS: dict[str, tuple[str, Any]] = {
    "l1": ("l1", float),
    "l2": ("l2", float),
    "factor_l2": ("factor_l2", float),
}
_FREQUENT_FIELDS: dict[str, tuple[str, Any]] = {
    "frequency": ("frequency", ("d+1",)),
    "row_counts": ("row_counts", ("d+1",)),
    "l1_subgradient": ("l1_subgradient", ("d+1", "logits")),
    "mean_curvature": ("mean_curvature", ("logits",)),
    "mean_square_residual": ("mean_square_residual", ("logits",)),
    "l2_total": ("l2_total", float),
    "next_selection_time": ("next_selection_time", float),
}
_PRECONDITIONER_FIELDS: dict[str, tuple[str, Any]] = {
    "rank": ("rank", int),
    "history_time": ("history_time", float),
    "sampled_rows": ("sampled_rows", int),
    "is_provisional": ("is_provisional", bool),
    "next_sample_time": ("next_sample_time", float),
}
_SKETCH_FIELDS: dict[str, tuple[str, Any]] = {
    "labels": ("labels", ("sketch",)),
    "match_fraction": ("match_fraction", float),
    "match_count": ("match_count", float),
    "conflict_count": ("conflict_count", float),
}
_MOMENT_FIELDS: dict[str, tuple[str, Any]] = {
    "mean": ("mean", ("d",)),
    "variances": ("variances", ("d",)),
    "covariances": ("covariances", ("d", "rank")),
    "sample_size": ("sample_size", float),
}
_WHITENING_FIELDS: dict[str, tuple[str, Any]] = {
    "mean": ("mean", ("d",)),
    "factor": ("factor", ("d", "rank")),
    "inverse": ("inverse", ("d", "rank")),
    "residual_std": ("residual_std", ("d-rank",)),
    "penalty_diagonal": ("penalty_diagonal", ("d+1",)),
    "ridge": ("ridge", float),
}
# Those of the preconditioner's parts that may be None: key: (attribute, type, fields).
_OPTIONAL_PARTS: dict[str, tuple[str, Any, Any]] = {
    "moments": ("moments", Moments, _MOMENT_FIELDS),
    "sample": ("sample", Moments, _MOMENT_FIELDS),
    "outliers": ("outliers", Moments, _MOMENT_FIELDS),
    "whitening": ("whitening", Whitening, _WHITENING_FIELDS),
}
_PROGRESS_FIELDS: dict[str, tuple[str, Any]] = {
    "replaces_rows": ("replaces_rows", bool),
    "is_started": ("is_started", bool),
    "new_fraction": ("new_fraction", float),
    "adapts_alpha": ("adapts_alpha", bool),
    "epoch": ("epoch", int),
    "batch": ("batch", int),
    "loss_sum": ("loss_sum", float),
    "loss_rows": ("loss_rows", int),
    "max_offset": ("max_offset", float),
    "row_count": ("row_count", int),
    "class_totals": ("class_totals", np.ndarray),
    "losses": ("losses", list),
    "scores": ("scores", list),
    "curve": ("curve", list),
}
# In the order of the rows of `FeatureTable.statistics`.
STATISTICS = ("scale", "count", "square_sum", "max_square", "first_time", "discount_time")
assert len(STATISTICS) == STATISTIC_COUNT


def _encode_fields(source: Any, fields: dict[str, tuple[str, Any]], prefix: str) -> dict[str, Any]:
    values = {
        f"{prefix}{key}": getattr(source, attribute) for key, (attribute, _) in fields.items()
    }
    return {
        key: value.item() if isinstance(value, np.generic) else value
        for key, value in values.items()
    }


def _require(condition: Any, message: str) -> None:
    if not condition:
        raise ValueError(message)


def _read_array(
    document: Mapping[str, Any], key: str, dtype: type, shape: tuple[int, ...]
) -> np.ndarray:
    array = document[key]
    is_valid = isinstance(array, np.ndarray) and array.dtype == dtype and array.shape == shape
    _require(is_valid, f"{key} is not an array of {dtype.__name__} and shape {shape}")
    _require(np.isfinite(array).all(), f"{key} is not finite")
    return np.asarray(array, order="C")


def _decode_fields(
    document: Mapping[str, Any],
    fields: dict[str, tuple[str, Any]],
    prefix: str,
    sizes: Mapping[str, int] = {},
) -> dict[str, Any]:
    values = {}
    for name, (attribute, specification) in fields.items():
        key = prefix + name
        value = document[key]
        if isinstance(specification, tuple):
            shape = tuple(sizes[size] for size in specification)
            value = _read_array(document, key, np.float64, shape)
        else:
            limit = {int: 2**62, float: math.inf}.get(type(value))
            is_valid = isinstance(value, specification) and (limit is None or 0 <= value < limit)
            _require(is_valid, f"{key} is {value!r:.80}")
        values[attribute] = value
    return values


def encode_model(fitted_model: FittedModel) -> dict[str, Any]:
    """The keys "rows" and "weights" hold the coefficients, as in every model file."""
    state, coefficients = fitted_model.export()
    table = state.table
    frequent = state.frequent
    document = {
        "rows": table.features + 1,
        "weights": coefficients.values,
        "states": table.states,
        **_encode_fields(state, _STATE_FIELDS, ""),
        **_encode_fields(state.options, _OPTION_FIELDS, "options."),
        **_encode_fields(state.total_penalty, _PENALTY_FIELDS, "total_penalty."),
        **_encode_fields(state.last_penalty, _PENALTY_FIELDS, "last_penalty."),
        "sketch.hashes": state.sketch.hashes,
        **_encode_fields(state.sketch, _SKETCH_FIELDS, "sketch."),
        "frequent.features": frequent.features,
        **_encode_fields(frequent, _FREQUENT_FIELDS, "frequent."),
        **_encode_fields(frequent.preconditioner, _PRECONDITIONER_FIELDS, "preconditioner."),
    }
    for name, values in zip(STATISTICS, table.statistics, strict=True):
        is_constant = (values[1:] == values[-1]).all()
        document[f"statistics.{name}"] = values[[0, -1]] if is_constant else values
    if frequent.preconditioner.history_mean is not None:
        document["preconditioner.history_mean"] = frequent.preconditioner.history_mean
    for name, (attribute, _, fields) in _OPTIONAL_PARTS.items():
        if (part := getattr(frequent.preconditioner, attribute)) is not None:
            document |= _encode_fields(part, fields, f"{name}.")
    return document


def _decode_options(document: Mapping[str, Any]) -> Options:
    options = Options(**_decode_fields(document, _OPTION_FIELDS, "options."))
    _require(options.optimizer in OPTIMIZERS, f"options.optimizer is {options.optimizer!r:.80}")
    divisors = options.learning_rate, options.batch_size, options.decay_steps, options.half_life
    is_valid = 0 not in divisors and options.momentum < 1 and options.l1_ratio <= 1
    _require(is_valid, f"it has the impossible {options}")
    return options


def _decode_table(
    document: Mapping[str, Any], coefficients: Coefficients, options: Options
) -> FeatureTable:
    width = coefficients.values.shape[1]
    table = FeatureTable(coefficients.features, width, optimizers.get_state_size(options))
    table.states[...] = _read_array(document, "states", np.float64, table.states.shape)
    for name, target in zip(STATISTICS, table.statistics, strict=True):
        key = f"statistics.{name}"
        size = 2 if np.size(document[key]) == 2 else table.size
        values = _read_array(document, key, np.float64, (size,))
        _require((values >= 0).all(), f"{key} is negative")
        target[0] = values[0]
        target[1:] = values[1:]
    return table


def _decode_frequent(
    document: Mapping[str, Any], table: FeatureTable, n_logits: int
) -> FrequentFeatures:
    count = np.size(document["frequent.features"])
    features = _read_array(document, "frequent.features", np.int32, (count,))
    is_valid = np.intersect1d(features, table.get_features()).size == count
    _require(is_valid, "frequent.features are not distinct features of the model")
    preconditioner = Preconditioner(
        **_decode_fields(document, _PRECONDITIONER_FIELDS, "preconditioner.")
    )
    rank = preconditioner.rank
    _require(rank <= count, f"preconditioner.rank is {rank}, for {count} frequent features")
    sizes = {"d": count, "d+1": count + 1, "rank": rank, "d-rank": count - rank, "logits": n_logits}
    if (key := "preconditioner.history_mean") in document:
        preconditioner.history_mean = _read_array(document, key, np.float64, (count,))
    for name, (attribute, part_type, fields) in _OPTIONAL_PARTS.items():
        if f"{name}.mean" in document:
            part = part_type(**_decode_fields(document, fields, f"{name}.", sizes))
            setattr(preconditioner, attribute, part)
    values = _decode_fields(document, _FREQUENT_FIELDS, "frequent.", sizes)
    return FrequentFeatures(features, preconditioner=preconditioner, **values)


def decode_model(
    document: Mapping[str, Any], coefficients: Coefficients, model: str, n_features: int
) -> FittedModel:
    """`coefficients` are the document's. `model` and `n_features` are what the estimator has."""
    options = _decode_options(document)
    values = _decode_fields(document, _STATE_FIELDS, "")
    _require(values["model"] == model, f"its training state is not that of a {model} model")
    _require(values["n_features"] == n_features, "its feature counts disagree")
    _require(values["auto_learning_rate"] > 0, "auto_learning_rate is 0")
    table = _decode_table(document, coefficients, options)
    n_logits = coefficients.values.shape[1] if model == "softmax" else 1
    hashes = _read_array(document, "sketch.hashes", np.int64, (np.size(document["sketch.hashes"]),))
    state = TrainingState(
        options=options,
        table=table,
        frequent=_decode_frequent(document, table, n_logits),
        sketch=RowSketch(
            hashes, **_decode_fields(document, _SKETCH_FIELDS, "sketch.", {"sketch": hashes.size})
        ),
        total_penalty=Penalty(**_decode_fields(document, _PENALTY_FIELDS, "total_penalty.")),
        last_penalty=Penalty(**_decode_fields(document, _PENALTY_FIELDS, "last_penalty.")),
        **values,
    )
    return FittedModel.restore(state, coefficients)


def create_prediction_model(coefficients: Coefficients, model: str, n_features: int) -> FittedModel:
    """A model that only predicts, under options that store each coefficient as it is."""
    options = Options("ftrl", 1.0, None, 0.0, 1.0, 0.0, False, 0.0, 0.0, 0.0, None, True, True)
    state = TrainingState.create(model, options, 0, n_features, coefficients.values.shape[1])
    state.set_coefficients(coefficients)
    return FittedModel.restore(state, coefficients)


def encode_progress(progress: Progress) -> dict[str, Any]:
    document = _encode_fields(progress, _PROGRESS_FIELDS, "")
    if progress.best is not None:
        document["best.features"], document["best.values"] = progress.best
    return document


def decode_progress(document: Mapping[str, Any]) -> Progress:
    progress = Progress(**_decode_fields(document, _PROGRESS_FIELDS, ""))
    if "best.features" in document:
        progress.best = Coefficients(document["best.features"], document["best.values"])
    return progress
