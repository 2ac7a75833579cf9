"""The scikit-learn transformer from tables to sparse features."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, Self

import numpy as np
import scipy.sparse as sp
from sklearn.base import BaseEstimator, TransformerMixin
from sklearn.utils.validation import check_is_fitted

from fastlogit import _migrations
from fastlogit._tables import conversion, inference
from fastlogit._tables.encoding import encode_to_csr
from fastlogit._tables.plan import create_plan
from fastlogit._tables.schema import Schema, check_columns, check_limits
from fastlogit._validation.dask_input import is_dask


class TableEncoder(TransformerMixin, BaseEstimator):
    """Encode a table of categories and numbers as a sparse matrix.

    Categories and crosses are hashed, numbers are binned or scaled, and a missing value is a
    level of its own. `fit` fixes each column's encoding, after which a record has the same
    features in any kind of table and any column order. docs/tables.md has the rules and limits.

    Parameters
    ----------
    n_features : int, default=None
        The width of the result. None chooses a power of two from 2**18 to 2**22, by the number
        of categories.
    categorical : list of str, default=None
        Columns to hash as categories, whatever their type.
    numeric : list of str or dict, default=None
        Columns to read as numbers. A dict gives each one's encoding: "auto", "bins" (quantiles),
        "linear" (standardized), "log" (standardized sign(x)·log(1 + |x|)), or a list of bin
        edges. A column that is also in `categorical` gets both encodings.
    drop : list of str, default=None
        Columns to ignore.
    crosses : list, default=()
        Combinations of columns that get a feature for each combination of their categories or
        bins. Each is a tuple of names, or a string such as "site:ad".

    Attributes
    ----------
    schema_ : Schema
        The encoding. `schema_.describe()` lists what was decided, `schema_.n_features` is the
        width of the result, and `schema_.column_names` are the columns that `transform` needs.
    feature_names_in_ : ndarray of shape (n_features_in_,)
        The columns that `transform` needs, in alphabetical order. It ignores any others.
    n_features_in_ : int
        Their number.

    References
    ----------
    Weinberger et al., "Feature Hashing for Large Scale Multitask Learning", ICML 2009.

    Examples
    --------
    >>> import fastlogit as fl
    >>> table = {"site": ["a", "b", None], "ad": [7, 7, 9], "price": [0.5, 3.0, None]}
    >>> encoder = fl.TableEncoder(categorical=["ad"], crosses=["site:ad"]).fit(table)
    >>> encoder.schema_.describe()
    ['numeric (bins): price', 'categorical: ad, site', 'crosses: ad:site']
    >>> encoder.transform([{"site": "a", "ad": "7", "price": 1}]).nnz
    4
    """

    __module__ = "fastlogit"  # the path that pickles store

    def __init__(
        self,
        n_features: int | None = None,
        *,
        categorical: Sequence[str] | None = None,
        numeric: Sequence[str] | Mapping[str, Any] | None = None,
        drop: Sequence[str] | None = None,
        crosses: Sequence[str | Sequence[str]] = (),
    ) -> None:
        self.n_features = n_features
        self.categorical = categorical
        self.numeric = numeric
        self.drop = drop
        self.crosses = crosses

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.two_d_array = False
        tags.input_tags.dict = True
        tags.input_tags.string = True
        tags.input_tags.categorical = True
        tags.input_tags.allow_nan = True
        return tags

    def __getstate__(self) -> dict[str, Any]:
        state = vars(self) | {_migrations.PICKLE_VERSION_KEY: _migrations.FORMAT_VERSION}
        if "schema_" in state:
            state["schema_"] = self.schema_.to_document()
        return state

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(_migrations.upgrade_estimator_pickle(state))
        if "schema_" in state:
            self.schema_ = Schema.from_document(state["schema_"])

    @property
    def feature_names_in_(self) -> np.ndarray:
        return np.array(sorted(self.schema_.column_names), object)

    @property
    def n_features_in_(self) -> int:
        return len(self.schema_.column_names)

    def fit(self, X: Any, y: Any = None) -> Self:
        """Choose each column's encoding, from up to 20,000 evenly spaced rows.

        Parameters
        ----------
        X : table
            A pandas, Polars or Dask DataFrame, an Arrow table, a dict of columns or a list of
            dicts.
        y : None
            Ignored.

        Returns
        -------
        self
            The fitted encoder.
        """
        if is_dask(X):
            from fastlogit._dask.tables import draw_table_sample

            X = draw_table_sample(X, inference.SAMPLE_ROWS)
        settings = inference.EncoderSettings(**self.get_params())
        available = conversion.get_column_names(X)
        dropped = settings.get_dropped()
        check_columns(available, [*settings.get_encoded_names(), *dropped], "X")
        names = [name for name in available if name not in dropped]
        check_limits(len(names), len(settings.get_crosses()))
        sample = inference.draw_sample(conversion.convert_to_arrow(X, names))
        self.schema_ = inference.infer_schema(sample, settings)
        return self

    def transform(self, X: Any) -> sp.csr_array:
        """Encode the rows.

        Parameters
        ----------
        X : table
            As for `fit`. It needs each column in `feature_names_in_`.

        Returns
        -------
        scipy.sparse.csr_array of shape (n_samples, schema_.n_features)
            In float64 and canonical format. Entries whose hashes collide are added. For a Dask
            DataFrame, a lazy Dask array with such a block for each partition.
        """
        check_is_fitted(self, "schema_")
        if is_dask(X):
            from fastlogit._dask.tables import encode_lazily

            return encode_lazily(X, self.schema_)
        return encode_to_csr(create_plan(self.schema_), X)
