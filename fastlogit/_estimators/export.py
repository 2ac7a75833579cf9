"""Conversion of a fitted linear estimator to scikit-learn's class."""

import copy
from typing import TYPE_CHECKING, Any

import numpy as np
from sklearn.utils.validation import check_is_fitted

from fastlogit._validation import checks

if TYPE_CHECKING:
    from sklearn import linear_model


class LinearExportMixin:
    """For an estimator whose logits are X·coef_ᵀ + intercept_."""

    def to_sklearn(self: Any) -> "linear_model.LogisticRegression":
        """Convert to scikit-learn's estimator, for exporters such as skl2onnx.

        Returns
        -------
        sklearn.linear_model.LogisticRegression
            A fitted model with copies of the coefficients, classes and feature names. It predicts
            as this model does with no offset. Its training parameters are the defaults, apart
            from `fit_intercept`.

        Examples
        --------
        >>> import fastlogit as fl
        >>> model = fl.LogisticRegression().fit([[0.0], [1.0], [2.0], [3.0]], [0, 0, 1, 1])
        >>> model.to_sklearn().predict([[0.5], [2.5]])
        array([0, 1])
        """
        from sklearn import linear_model

        check_is_fitted(self, "classes_")
        exported = linear_model.LogisticRegression(fit_intercept=bool(self.fit_intercept))
        coef = self.coef_.toarray() if checks.is_sparse(self.coef_) else self.coef_
        dtype = checks.get_result_dtype(np.asarray(coef).dtype)
        exported.coef_ = np.array(coef, dtype, order="C", ndmin=2)
        exported.intercept_ = np.full(len(exported.coef_), self.intercept_, dtype)
        exported.classes_ = np.array(self.classes_)
        exported.n_features_in_ = exported.coef_.shape[1]
        if hasattr(self, "feature_names_in_"):
            exported.feature_names_in_ = copy.copy(self.feature_names_in_)
        if hasattr(self, "n_iter_"):
            exported.n_iter_ = np.array([np.max(self.n_iter_)], np.int32)
        return exported
