"""Reads and writes a model file as plain data. It imports neither scikit-learn nor Numba."""

import dataclasses
from typing import Any

import numpy as np

from fastlogit import _migrations
from fastlogit._matrices.dataset import get_logit_count
from fastlogit._model_file import archive, values
from fastlogit._model_file.archive import Archive, PathOrFile, check_condition
from fastlogit._tables.schema import MAX_FEATURES, Schema

EXACT_KINDS = ("LogisticRegression", "LogisticRegressionCV")
MODEL_KINDS = ("LogisticSGD", "FMClassifier", *EXACT_KINDS)
_HISTORY_ATTRIBUTES = ("loss_history_", "validation_history_")
_PREDICTION_ATTRIBUTES = (
    "classes_",
    "n_features_in_",
    "feature_names_in_",
    "read_options_",
    "table_columns_",
)


@dataclasses.dataclass
class ModelContents:
    """What a model file stores. docs/model-file.md describes each field."""

    kind: str  # one of MODEL_KINDS
    settings: dict[str, Any]
    attributes: dict[str, Any]
    rows: np.ndarray  # 0 for the intercept, and j + 1 for feature j
    weights: np.ndarray  # the coefficients of each of `rows`
    training_state: dict[str, Any] | None = None
    schema: Schema | None = None
    encoder_settings: dict[str, Any] = dataclasses.field(default_factory=dict)
    sparse_coef: bool = False
    coef_dtype: str = "float64"
    step_names: tuple[str, ...] = ("encoder", "model")

    @property
    def is_exact(self) -> bool:
        return self.kind in EXACT_KINDS


def is_stored_attribute(name: str) -> bool:
    """True of fitted attributes, except the coefficients, which have members of their own."""
    return name.endswith("_") and not name.startswith("_") and name not in ("coef_", "intercept_")


def _check_attributes(contents: ModelContents) -> None:
    attributes = contents.attributes
    for name in attributes:
        check_condition(is_stored_attribute(name), f"it has the unexpected attribute {name!r:.80}")
    classes = attributes["classes_"]
    is_vector = isinstance(classes, np.ndarray) and classes.ndim == 1
    check_condition(
        is_vector and len(set(classes)) == len(classes) > 1,
        "classes_ is not a vector of at least two distinct labels",
    )
    check_condition(
        len(classes) == 2 or contents.kind != "FMClassifier",
        f"classes_ has {len(classes)} elements, expected 2 for a factorization machine",
    )
    n_features = attributes["n_features_in_"]
    check_condition(
        isinstance(n_features, int | np.integer) and 0 < n_features <= MAX_FEATURES,
        f"n_features_in_ is {n_features!r:.80}, expected an integer from 1 to {MAX_FEATURES}",
    )
    if (names := attributes.get("feature_names_in_")) is not None:
        check_condition(
            len(names) == n_features,
            f"feature_names_in_ has {len(names)} elements, expected n_features_in_={n_features}",
        )
    if contents.schema is not None:
        check_condition(
            contents.schema.n_features == n_features,
            f"the encoder has n_features={contents.schema.n_features}, "
            f"expected n_features_in_={n_features}",
        )
    if not contents.is_exact:
        for name in _HISTORY_ATTRIBUTES:
            check_condition(isinstance(attributes[name], list), f"{name} is not a list")


def _check_coefficients(contents: ModelContents) -> None:
    rows = contents.rows
    weights = contents.weights
    n_features = int(contents.attributes["n_features_in_"])
    check_condition(rows.dtype == np.int32 and rows.ndim == 1, "rows is not an int32 vector")
    check_condition(rows.size and rows[0] == 0, "rows does not start with 0, the intercept's row")
    check_condition(
        (rows[1:] > rows[:-1]).all() and rows[-1] <= n_features,
        f"rows does not ascend from 0 to at most n_features_in_={n_features}",
    )
    if contents.kind == "FMClassifier":  # n_factors may have been changed since the fit
        width = max(2, weights.shape[-1])
    else:
        width = get_logit_count(len(contents.attributes["classes_"]))
    check_condition(
        weights.dtype == np.float64 and weights.shape == (rows.size, width),
        f"weights is not an array of float64 and shape {(rows.size, width)}",
    )
    check_condition(np.isfinite(weights).all(), "its coefficients are not finite")


def _reduce_to_prediction(contents: ModelContents) -> ModelContents:
    attributes = {
        name: value for name, value in contents.attributes.items() if name in _PREDICTION_ATTRIBUTES
    }
    if not contents.is_exact:
        attributes |= {name: contents.attributes[name][-1:] for name in _HISTORY_ATTRIBUTES}
    is_stored = contents.weights.any(axis=1) | (contents.rows == 0)
    return dataclasses.replace(
        contents,
        attributes=attributes,
        rows=contents.rows[is_stored],
        weights=contents.weights[is_stored],
        training_state=None,
    )


def write_model(path: PathOrFile, contents: ModelContents, predict_only: bool = False) -> None:
    try:
        _check_attributes(contents)
        _check_coefficients(contents)
    except ValueError as error:
        raise ValueError(f"this {contents.kind} cannot be saved: {error}") from None
    if predict_only:
        contents = _reduce_to_prediction(contents)
    header: dict[str, Any] = {"model": contents.kind}
    arrays = {"rows": contents.rows, "weights": contents.weights}
    if contents.is_exact:
        header["sparse_coef"] = contents.sparse_coef
        header["coef_dtype"] = contents.coef_dtype
    elif contents.training_state is None:
        header["predict_only"] = True
    else:
        header["training_state"] = values.encode_section(contents.training_state, arrays)
    header["settings"] = values.encode_section(contents.settings, arrays)
    header["attributes"] = values.encode_section(contents.attributes, arrays)
    if contents.schema is not None:
        header["schema"] = contents.schema.to_document()
        header["encoder_settings"] = values.encode_section(contents.encoder_settings, arrays)
        header["step_names"] = list(contents.step_names)
    archive.write_archive(path, header, arrays)


def _read_training_state(file: Archive, contents: ModelContents) -> dict[str, Any]:
    if file.header["format_version"] > 1:
        return values.decode_section(file, "training_state")
    trainer = {
        key: encoded if key == "options" else values.decode_value(encoded, file)
        for key, encoded in file.header["trainer"].items()
    }
    state = _migrations.upgrade_trainer_v1(
        trainer, contents.settings, contents.rows, contents.weights, file.read_array("states")
    )
    del state["rows"], state["weights"]
    return state


def read_model(path: PathOrFile, resumable: bool = True) -> ModelContents:
    """Validate all but the training state, which `_sgd.serialization` validates as it decodes.

    Unless `resumable`, the training state, which is most of the file, is not read.
    """
    with archive.open_archive(path) as file:
        header = file.header
        check_condition(
            header["model"] in MODEL_KINDS, f"it has the unknown model {header['model']!r:.80}"
        )
        contents = ModelContents(
            header["model"],
            values.decode_section(file, "settings"),
            values.decode_section(file, "attributes"),
            file.read_array("rows"),
            file.read_array("weights"),
        )
        if header["format_version"] == 1:
            _migrations.upgrade_checkpoint_v1(contents.attributes)
            _migrations.upgrade_settings_v1(contents.settings)
        if "schema" in header:
            contents.schema = Schema.from_document(header["schema"])
            contents.encoder_settings = values.decode_section(file, "encoder_settings")
            contents.step_names = tuple(header["step_names"])
        _check_attributes(contents)
        _check_coefficients(contents)
        if contents.is_exact:
            contents.sparse_coef = header["sparse_coef"]
            contents.coef_dtype = dtype = header.get("coef_dtype", "float64")
            check_condition(dtype in ("float32", "float64"), f"coef_dtype is {dtype!r:.80}")
        elif resumable and not header.get("predict_only"):
            contents.training_state = _read_training_state(file, contents)
    return contents
