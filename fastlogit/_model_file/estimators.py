"""`save` and `load`: conversions between estimators and the contents of a model file."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np
from sklearn.pipeline import Pipeline
from sklearn.utils.validation import check_is_fitted

import fastlogit
from fastlogit._model_file.archive import PathOrFile, report_damage
from fastlogit._model_file.contents import (
    EXACT_KINDS,
    MODEL_KINDS,
    ModelContents,
    is_stored_attribute,
    read_model,
    write_model,
)
from fastlogit._validation import checks

if TYPE_CHECKING:
    from fastlogit import FMClassifier, LogisticRegression, LogisticSGD


def save(model: Any, path: PathOrFile, *, predict_only: bool = False) -> None:
    """Write a fitted model to a model file, which holds no pickle.

    Parameters
    ----------
    model : estimator
        A fitted `LogisticSGD`, `FMClassifier`, `LogisticRegression` or `LogisticRegressionCV`,
        or a scikit-learn `Pipeline` of a `TableEncoder` and one of these.
    path : str, path-like or binary file object
        A path is replaced atomically: after an error or a power failure it holds either the old
        file or the new one. A file object is written at its position and stays open.
    predict_only : bool, default=False
        Store only the non-zero coefficients and what prediction needs. By default the file also
        holds the training state, so that further training is bitwise identical to `model`'s.

    Raises
    ------
    TypeError
        If `model`, or one of its parameters, has a type that a model file cannot store.

    See Also
    --------
    load : Read the estimator.
    load_predictor : Read the model for prediction only, without scikit-learn.

    Examples
    --------
    >>> import io
    >>> import fastlogit as fl
    >>> model = fl.LogisticRegression().fit([[0.0], [1.0], [2.0], [3.0]], [0, 0, 1, 1])
    >>> file = io.BytesIO()
    >>> fl.save(model, file, predict_only=True)
    >>> fl.load(io.BytesIO(file.getvalue())).predict([[2.5]])
    array([1])
    """
    write_model(path, extract_contents(model), predict_only)


def load(path: PathOrFile) -> LogisticSGD | FMClassifier | LogisticRegression | Pipeline:
    """Read a model that `save` or the command line wrote. No code in the file is run.

    Parameters
    ----------
    path : str, path-like or binary file object
        The model file. A file object is read from its position to its end.

    Returns
    -------
    estimator
        The fitted estimator. For a model of tables, a scikit-learn `Pipeline` of a
        `TableEncoder` and the estimator.

    Raises
    ------
    ValueError
        If the file is not a model file, is damaged, or has a newer format version.

    See Also
    --------
    save : Write a model file.
    load_predictor : Read the model for prediction only, without scikit-learn.

    Examples
    --------
    >>> import io
    >>> import fastlogit as fl
    >>> model = fl.LogisticRegression(C=10.0).fit([[0.0], [1.0]], ["no", "yes"])
    >>> file = io.BytesIO()
    >>> fl.save(model, file)
    >>> fl.load(io.BytesIO(file.getvalue()))
    LogisticRegression(C=10.0)
    """
    contents = read_model(path)
    with report_damage(path):
        model = create_estimator(contents)
        if contents.schema is None:
            return model
        encoder = fastlogit.TableEncoder(**contents.encoder_settings)
        encoder.schema_ = contents.schema
        return Pipeline(list(zip(contents.step_names, [encoder, model], strict=True)))


def _extract_pipeline_contents(pipeline: Pipeline) -> ModelContents:
    steps = [step for _, step in pipeline.steps]
    if (
        len(steps) != 2
        or type(steps[0]) is not fastlogit.TableEncoder
        or type(steps[1]) is Pipeline
    ):
        raise TypeError(
            "a Pipeline must have two steps, a TableEncoder and an estimator, "
            f"got {[type(step).__name__ for step in steps]}"
        )
    encoder, model = steps
    check_is_fitted(encoder, "schema_")
    contents = extract_contents(model)
    contents.schema = encoder.schema_
    contents.encoder_settings = encoder.get_params()
    contents.step_names = tuple(name for name, _ in pipeline.steps)
    return contents


def extract_contents(model: Any) -> ModelContents:
    if type(model) is Pipeline:
        return _extract_pipeline_contents(model)
    kind = type(model).__name__
    if kind not in MODEL_KINDS or type(model) is not getattr(fastlogit, kind):
        raise TypeError(
            f"model must be one of fastlogit's {', '.join(MODEL_KINDS)}, "
            f"got {type(model).__module__}.{kind}"
        )
    check_is_fitted(model, "classes_")
    if kind in EXACT_KINDS:
        return _extract_exact_contents(model)
    snapshot = model.__getstate__()  # consistent even if another thread is training the model
    state = snapshot.pop("_training_state")
    return ModelContents(
        kind,
        settings={name: snapshot[name] for name in model.get_params(deep=False)},
        attributes={name: value for name, value in snapshot.items() if is_stored_attribute(name)},
        rows=state.pop("rows"),
        weights=state.pop("weights"),
        training_state=state,
    )


def _extract_exact_contents(model: Any) -> ModelContents:
    coef, intercept = model._get_coef_and_intercept()
    attributes = {name: value for name, value in vars(model).items() if is_stored_attribute(name)}
    # A user may have assigned coef_, intercept_ and classes_ instead of calling `fit`.
    attributes["classes_"] = np.asarray(model.classes_)
    n_features = attributes.setdefault("n_features_in_", coef.shape[1])
    checks.check_shape(coef, (len(coef), n_features), "coef_", "n_features_in_")
    features = model._find_nonzero_features()
    weights = np.empty((1 + features.size, len(coef)))
    weights[0] = intercept
    weights[1:] = coef.T[features]
    kind = type(model).__name__
    is_cross_validated = kind == "LogisticRegressionCV"
    return ModelContents(
        kind,
        settings=model._get_storable_params() if is_cross_validated else model.get_params(False),
        attributes=attributes,
        rows=np.append(0, features + 1).astype(np.int32),
        weights=weights,
        sparse_coef=checks.is_sparse(model.coef_),
        coef_dtype="float32" if coef.dtype == np.float32 else "float64",
    )


def create_estimator(contents: ModelContents) -> Any:
    """Return the estimator alone, whether or not `contents` has a schema."""
    model = getattr(fastlogit, contents.kind)(**contents.settings)
    for name, value in contents.attributes.items():
        setattr(model, name, value)
    if contents.is_exact:
        shape = int(model.n_features_in_) + 1, contents.weights.shape[1]
        dense = np.zeros(shape, contents.coef_dtype)
        dense[contents.rows] = contents.weights
        model.coef_ = dense[1:].T
        model.intercept_ = dense[0]
        return model.sparsify() if contents.sparse_coef else model
    document = {"rows": contents.rows, "weights": contents.weights}
    resumable = contents.training_state is not None
    model._decode_state(document | (contents.training_state or {}), resumable)
    return model
