"""The `cov_type` and `groups` arguments of `LogisticRegression`."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from fastlogit._matrices.dataset import Rows
from fastlogit._objectives import scores
from fastlogit._objectives.data_term import DataTerm
from fastlogit._solvers import inference
from fastlogit._solvers.iterate import Problem
from fastlogit._validation import checks
from fastlogit._validation.scalars import check_choice

COV_TYPES = ("auto", "nonrobust", "HC0", "HC1", "cluster")


def check_cov_type(cov_type: Any, has_inference: bool, groups: Any) -> None:
    check_choice(cov_type, COV_TYPES, "cov_type")
    if cov_type != "auto" and not has_inference:
        raise ValueError(f"cov_type={cov_type!r} needs inference=True")
    if cov_type == "cluster" and groups is None:
        raise ValueError("cov_type='cluster' needs groups in the call to fit, got groups=None")
    if cov_type != "cluster" and groups is not None:
        raise ValueError(f"groups needs cov_type='cluster', got cov_type={cov_type!r}")


def _is_missing(label: Any) -> bool:
    """None, NaN, NaT or pandas' NA, whose comparisons give NA."""
    is_equal = label == label
    return label is None or not (isinstance(is_equal, bool | np.bool_) and is_equal)


def _encode_groups(groups: Any, n_rows: int) -> np.ndarray:
    # As objects, since NumPy would turn a NaN in a list of strings into "nan".
    labels = np.array(groups, object) if isinstance(groups, list | tuple) else np.asarray(groups)
    checks.check_shape(labels, (n_rows,), "groups", "the rows of X")
    is_object = labels.dtype.kind == "O"
    is_missing = np.fromiter(map(_is_missing, labels), bool) if is_object else labels != labels
    if is_missing.any():
        index = is_missing.argmax()
        raise ValueError(f"groups must not be missing, got groups[{index}] = {labels[index]}")
    if not is_object:
        return np.unique(labels, return_inverse=True)[1]
    codes: dict[Any, int] = {}
    return np.array([codes.setdefault(label, len(codes)) for label in labels])


class CovarianceEstimator:
    """Checks its arguments before the fit. `rows` is None for a Dask collection."""

    def __init__(
        self,
        cov_type: str,
        data_term: DataTerm,
        rows: Rows | None,
        groups: Any,
        class_totals: np.ndarray,
        class_weights: np.ndarray | None,
    ) -> None:
        """`class_totals` and the weights of `rows` include `class_weights`."""
        size = data_term.size
        coef_count = size.n_columns * max(1, size.n_logits - 1)
        if coef_count > inference.MAX_COEFFICIENTS:
            raise ValueError(
                f"inference=True needs n_features * (n_classes - 1) <= "
                f"{inference.MAX_COEFFICIENTS}, got {coef_count}"
            )
        # Class weights add no observations, so the scores' covariance is no longer the Hessian.
        automatic_type = "nonrobust" if class_weights is None else "HC0"
        self.cov_type = automatic_type if cov_type == "auto" else cov_type
        self._needs_rows = self.cov_type == "cluster" or (
            self.cov_type != "nonrobust" and size.n_logits > 1
        )
        if self._needs_rows and rows is None:
            raise ValueError(
                f"cov_type={self.cov_type!r} with {len(class_totals)} classes needs X in memory, "
                "got a Dask collection"
            )
        self._rows = rows
        self._class_weights = np.ones(len(class_totals)) if class_weights is None else class_weights
        has_weight = self._class_weights > 0
        frequencies = class_totals[has_weight] / self._class_weights[has_weight]
        self.observation_count = float(frequencies.sum())
        if self.cov_type == "cluster":
            self._clusters = _encode_groups(groups, size.n_rows)
            self._cluster_count = np.unique(self._clusters[self._get_row_weights() > 0]).size
            if self._cluster_count < 2:
                raise ValueError("groups must have at least 2 clusters with weight, got 1")

    def _get_row_weights(self) -> np.ndarray:
        assert self._rows is not None
        return self._rows.weight if self._rows.weight.size else np.ones(self._rows.y.size)

    def _choose_score_function(
        self, data_term: DataTerm, parameters: np.ndarray
    ) -> Callable[[np.ndarray], np.ndarray] | None:
        if self.cov_type == "nonrobust":
            return None
        if not self._needs_rows:
            return lambda centers: data_term.compute_score_covariance(centers, self._class_weights)
        assert self._rows is not None
        row_factors = self._get_row_weights()
        if self.cov_type == "cluster":
            clusters = self._clusters
        else:
            # A row represents `frequency` independent observations with its class's weight.
            row_factors = np.sqrt(row_factors * self._class_weights[self._rows.y.astype(np.intp)])
            clusters = np.arange(row_factors.size)
        return functools.partial(
            scores.compute_score_covariance, self._rows, parameters, row_factors, clusters
        )

    def _compute_small_sample_factor(self, rank: int) -> float:
        if self.cov_type in ("nonrobust", "HC0"):
            return 1.0
        count = self.observation_count
        if count <= rank:
            raise ValueError(
                f"cov_type={self.cov_type!r} needs more observations than the {rank} parameters, "
                f"got a total sample_weight of {count:g}"
            )
        if self.cov_type == "HC1":
            return count / (count - rank)
        return self._cluster_count / (self._cluster_count - 1) * (count - 1) / (count - rank)

    def estimate_covariance(self, problem: Problem, parameters: np.ndarray) -> inference.Covariance:
        score_function = self._choose_score_function(problem.data_term, parameters)
        matrix, rank = inference.compute_covariance(
            problem.data_term, parameters, problem.fit_intercept, score_function
        )
        matrix *= self._compute_small_sample_factor(rank)
        return inference.Covariance(matrix, rank)
