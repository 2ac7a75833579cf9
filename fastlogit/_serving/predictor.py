"""`load_predictor`. Numba and SciPy are imported by the first prediction, and not before."""

from __future__ import annotations

import functools
import math
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import ArrayLike

from fastlogit._functions import targets
from fastlogit._matrices import inputs
from fastlogit._matrices.dataset import get_logit_count
from fastlogit._model_file.archive import PathOrFile
from fastlogit._model_file.contents import ModelContents, read_model
from fastlogit._tables.schema import check_columns
from fastlogit._validation import checks, frames
from fastlogit._validation.scalars import check_integer

if TYPE_CHECKING:
    from fastlogit._serving.record_scorer import RecordScorer


def load_predictor(path: PathOrFile) -> Predictor:
    """Read any model file for prediction only, without importing scikit-learn.

    The predictor's memory is proportional to the stored coefficients, and threads may share it.

    Parameters
    ----------
    path : str, path-like or binary file object
        A file that `save` or the command line wrote.

    Returns
    -------
    Predictor
        It has `predict_proba`, `predict_proba_one`, `decision_function`, `explain`, `classes_`
        and `n_features_in_`.

    Raises
    ------
    ValueError
        If the file is not a model file, is damaged, or has a newer format version.

    Examples
    --------
    >>> import io
    >>> import fastlogit as fl
    >>> from sklearn.pipeline import make_pipeline
    >>> model = make_pipeline(fl.TableEncoder(), fl.LogisticRegression())
    >>> file = io.BytesIO()
    >>> fl.save(model.fit({"site": ["a", "b"]}, [0, 1]), file, predict_only=True)
    >>> predictor = fl.load_predictor(io.BytesIO(file.getvalue()))
    >>> round(predictor.predict_proba_one({"site": "b"}), 2)
    0.6
    """
    return Predictor(read_model(path, resumable=False))


class Predictor:
    """A fitted model that only predicts. `load_predictor` creates it.

    Attributes
    ----------
    classes_ : ndarray of shape (n_classes,)
        The class labels.
    n_features_in_ : int
        The number of features.
    schema : Schema or None
        The encoding of a model of tables. `schema.column_names` are the columns that it needs.
    """

    def __init__(self, contents: ModelContents) -> None:
        self.classes_: np.ndarray = contents.attributes["classes_"]
        self.n_features_in_ = int(contents.attributes["n_features_in_"])
        self.schema = contents.schema
        self._feature_names: Any = contents.attributes.get("feature_names_in_")
        self._rows = contents.rows
        self._weights = np.ascontiguousarray(contents.weights)
        self._n_logits = get_logit_count(len(self.classes_))
        self._is_fm = contents.kind == "FMClassifier"
        self._dense_weights: np.ndarray | None = None

    def __getstate__(self) -> dict[str, Any]:
        """The scorer holds addresses that are valid in this process only."""
        state = vars(self) | {"_dense_weights": None}
        state.pop("_scorer", None)
        return state

    @functools.cached_property
    def _scorer(self) -> RecordScorer:
        from fastlogit._serving.record_scorer import RecordScorer

        assert self.schema is not None
        return RecordScorer(self.schema, self._rows, self._weights, self._n_logits)

    def _gather_weights(self, features: np.ndarray) -> np.ndarray:
        rows = (features + 1).astype(np.int32)
        positions = self._rows.searchsorted(rows).clip(max=self._rows.size - 1)
        is_stored = self._rows[positions] == rows
        return np.where(is_stored[:, np.newaxis], self._weights[positions], 0.0)

    def _convert_to_matrix(self, X: Any) -> Any:
        if self.schema is not None and not checks.is_sparse(X):
            from fastlogit._tables.encoding import encode_to_csr
            from fastlogit._tables.plan import create_plan

            X = encode_to_csr(create_plan(self.schema), X)
        elif self._feature_names is not None and (names := frames.get_column_names(X)):
            expected = list(self._feature_names)
            check_columns(names, expected, "X")
            X = X[expected] if frames.is_pandas_frame(X) else X.select(expected)
        X = inputs.validate_features(X)
        if X.shape[1] != self.n_features_in_:
            raise ValueError(f"X has {X.shape[1]} features, expected {self.n_features_in_}")
        return X

    def _convert_record(self, record: Any) -> Any:
        """Return a matrix of one row, for a model that has no schema."""
        if not hasattr(record, "keys"):
            return checks.as_real_array(record, "record")[np.newaxis]
        keys = list(record.keys())
        if self._feature_names is not None:
            check_columns(keys, self._feature_names, "the record")
            return self._convert_record([record[name] for name in self._feature_names])
        import scipy.sparse as sp

        maximum = self.n_features_in_ - 1
        indices = [check_integer(key, "a key of record", 0, maximum) for key in keys]
        values = checks.as_float_array([record[key] for key in keys], "record")
        arrays = values, np.array(indices, np.int32), np.array([0, len(keys)], np.int32)
        return sp.csr_array(arrays, shape=(1, self.n_features_in_))

    def decision_function(self, X: Any, offset: ArrayLike | None = None) -> np.ndarray:
        """Compute the logits.

        Parameters
        ----------
        X : table, array-like or sparse matrix
            For a model of tables, anything that `TableEncoder.transform` takes, or its result.
            For another model, features of shape (n_samples, n_features).
        offset : float or array-like of shape (n_samples,), default=None
            Added to the logit of `classes_[1]`. It needs two classes.

        Returns
        -------
        ndarray of shape (n_samples,) or (n_samples, n_classes)
            For two classes, the logit of `classes_[1]`.
        """
        from fastlogit._matrices.compaction import compact_features
        from fastlogit._sgd import prediction
        from fastlogit._sgd.training_state import Coefficients

        X = self._convert_to_matrix(X)
        offsets = targets.validate_offset(offset, X.shape[0], len(self.classes_))
        weights = self._dense_weights
        if weights is None and prediction.prefers_dense(X, self._weights.shape[1]):
            coefficients = Coefficients(self._rows[1:] - 1, self._weights)
            weights = self._dense_weights = prediction.to_dense(coefficients, self.n_features_in_)
        if weights is None:
            X, features = compact_features(X)
            weights = self._gather_weights(np.append(-1, features))
        return prediction.compute_logits("fm" if self._is_fm else "linear", X, weights, offsets)

    def predict_proba(self, X: Any, offset: ArrayLike | None = None) -> np.ndarray:
        """Predict the probability of each class.

        Parameters
        ----------
        X : table, array-like or sparse matrix
            As for `decision_function`.
        offset : float or array-like of shape (n_samples,), default=None
            Added to the logit of `classes_[1]`. It needs two classes.

        Returns
        -------
        ndarray of shape (n_samples, n_classes)
            The probabilities, in the order of `classes_`.
        """
        from fastlogit._functions.probabilities import convert_to_probabilities

        return convert_to_probabilities(self.decision_function(X, offset))

    def predict_proba_one(
        self, record: Mapping[Any, Any] | ArrayLike, offset: float | None = None
    ) -> float | np.ndarray:
        """Predict for one record. For a model of tables, this is a single compiled call.

        Parameters
        ----------
        record : dict or array-like
            For a model of tables, a value for each column; None is a missing value. For another
            model, a vector of features, or a dict of them: by name if the model has feature
            names, and otherwise by index, with 0 for those left out.
        offset : float, default=None
            Added to the logit of `classes_[1]`. It needs two classes.

        Returns
        -------
        float or ndarray of shape (n_classes,)
            For two classes, the probability of `classes_[1]`.
        """
        if self.schema is None:
            probabilities = self.predict_proba(self._convert_record(record), offset)[0]
            return float(probabilities[1]) if self._n_logits == 1 else probabilities
        if offset is not None and not (
            type(offset) is float and math.isfinite(offset) and self._n_logits == 1
        ):
            offset = float(targets.validate_offset(offset, 1, len(self.classes_))[0])
        if self._n_logits == 1:
            return self._scorer.score(record, offset or 0.0)
        probabilities = np.empty(self._n_logits)
        self._scorer.score(record, 0.0, probabilities)
        return probabilities

    def explain(self, record: Any) -> dict[str, float | np.ndarray]:
        """Split a record's logit into the contributions of its features.

        A factorization machine's interaction is split equally between its two features.

        Parameters
        ----------
        record : dict or array-like
            As for `predict_proba_one`.

        Returns
        -------
        dict
            Maps "intercept" and each "column=value" to its contribution, largest magnitude first.
            They add up to the logit. With more than two classes, each is an array over classes.
        """
        if self.schema is None:
            import scipy.sparse as sp

            row = sp.csr_array(self._convert_to_matrix(self._convert_record(record)))
            feature_names = self._feature_names
            names = [
                f"{f'x{feature}' if feature_names is None else feature_names[feature]}={value:g}"
                for feature, value in zip(row.indices, row.data, strict=True)
            ]
        else:
            encoder = self._scorer.encoder
            row = encoder.encode_one(record).to_csr(self.n_features_in_)
            names = encoder.name_entries(record)
        weights = self._gather_weights(row.indices)
        terms = weights * row.data[:, np.newaxis]
        if self._is_fm:
            inverse = np.unique(row.indices, return_inverse=True)[1]
            # Entries whose hashes collide are one feature, which does not interact with itself.
            own_factors = weights[:, 1:] * np.bincount(inverse, row.data)[inverse, np.newaxis]
            factors = terms[:, 1:]
            terms[:, 0] += (factors * (factors.sum(axis=0) - own_factors)).sum(axis=1) / 2
        totals = {"intercept": self._weights[0, : self._n_logits].copy()}
        for name, term in zip(names, terms[:, : self._n_logits], strict=True):
            totals[name] = totals.get(name, 0.0) + term
        ranked = sorted(totals.items(), key=lambda item: -np.abs(item[1]).max())
        return {name: total.item() if total.size == 1 else total for name, total in ranked}
