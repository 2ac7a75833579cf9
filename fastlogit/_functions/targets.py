"""Validates and encodes an estimator's labels, weights and offsets.

scikit-learn is imported only for labels that need its checks, so the command line does without.
"""

import numbers
from typing import Any

import numpy as np

from fastlogit._backends.contract import ABSENT
from fastlogit._functions.logistic import compute_total_weight
from fastlogit._matrices.dataset import compute_class_totals
from fastlogit._validation import checks, dtypes
from fastlogit._validation.scalars import check_non_negative


def _convert_extension_numbers(labels: Any, name: str) -> Any:
    """Labels in bfloat16 or a similar dtype, which scikit-learn cannot read, as float32."""
    dtype = getattr(labels, "dtype", None)
    if isinstance(dtype, np.dtype):
        is_extension = dtypes.is_extension_number(dtype)
    else:
        is_extension = str(dtype) == "torch.bfloat16"
    return checks.as_real_array(labels, name) if is_extension else labels


def _convert_numeric_objects(labels: np.ndarray, name: str) -> np.ndarray:
    """An object array of bools, integers or floats in their own dtype; any other unchanged."""
    number_types = (numbers.Real, np.bool_)
    is_numeric = {issubclass(label_type, number_types) for label_type in set(map(type, labels))}
    if True not in is_numeric:
        return labels
    if False in is_numeric:
        index = next(i for i, label in enumerate(labels) if not isinstance(label, number_types))
        raise ValueError(
            f"{name} mixes numbers with a missing or non-numeric label: "
            f"{name}[{index}] = {labels[index]!r}"
        )
    return np.array(labels.tolist())


def _reject_mixed_strings(y: np.ndarray) -> None:
    if len({issubclass(label_type, str) for label_type in set(map(type, y))}) > 1:
        index = next(i for i, label in enumerate(y) if not isinstance(label, str))
        raise ValueError(
            f"y mixes strings with a missing or non-string label: y[{index}] = {y[index]!r}"
        )


def _convert_to_vector(y: Any) -> np.ndarray:
    from sklearn.utils.validation import column_or_1d

    vector = column_or_1d(y, warn=True)
    if isinstance(y, np.ma.MaskedArray) and y.mask.any():
        checks.as_real_array(y, "y")  # raises
    if vector.dtype.kind == "U" and isinstance(y, list | tuple):  # NumPy turns NaN into "nan"
        _reject_mixed_strings(np.array(y, object).ravel())
    return vector


def _check_discrete_labels(labels: np.ndarray) -> None:
    from sklearn.utils.multiclass import check_classification_targets

    check_classification_targets(labels)


def validate_labels(y: Any) -> np.ndarray:
    if y is None:
        raise ValueError("this estimator requires y to be passed, but the target y is None")
    y = _convert_extension_numbers(y, "y")
    if type(y) is not np.ndarray or y.ndim != 1 or y.dtype.kind == "c":
        y = _convert_to_vector(y)
    if y.dtype.kind == "O":
        _reject_mixed_strings(y)
        y = _convert_numeric_objects(y, "y")
    if y.dtype.kind == "f" and not np.isfinite(y).all():
        element = checks.format_first_match(y, ~np.isfinite(y), "y")
        raise ValueError(f"y contains NaN or infinity: {element}")
    return y


def is_in_unit_interval(y: np.ndarray) -> bool:
    return bool(y.dtype.kind == "f" and y.size and y.min() >= 0 and y.max() <= 1)


def has_soft_labels(y: np.ndarray) -> bool:
    return is_in_unit_interval(y) and bool(((y > 0) & (y < 1)).any())


def find_classes(y: np.ndarray) -> np.ndarray:
    """Soft labels are probabilities of class 1, never classes themselves."""
    if has_soft_labels(y):
        return np.array([0.0, 1.0])
    if y.dtype.kind in "fiub" and y.size:
        extremes = np.unique([y.min(), y.max()])
        if np.all(extremes % 1 == 0) and np.all((y == extremes[0]) | (y == extremes[-1])):
            return extremes  # avoids a sort
    # scikit-learn's check is slow, and only warns of integers if most of them are distinct.
    if y.dtype.kind in "iu" and 2 * len(classes := np.unique(y)) <= y.size:
        return classes
    _check_discrete_labels(y)
    return np.unique(y)


def validate_initial_classes(classes: Any, y: np.ndarray) -> np.ndarray:
    """For the first batch of a stream, which may lack some classes."""
    if classes is None:
        if y.dtype.kind == "b":
            return np.array([False, True])
        found = find_classes(y)
        for pair in ([0, 1], [-1, 1]):
            if found.dtype.kind in "fiu" and found[0] == pair[0] and set(found) <= set(pair):
                return np.array(pair, found.dtype)
        raise ValueError(
            f"classes must be passed on the first call to partial_fit; y has {found.tolist()!r:.80}"
        )
    classes = _convert_extension_numbers(classes, "classes")
    if np.asarray(classes).dtype.kind == "O":
        classes = _convert_numeric_objects(np.ravel(classes), "classes")
    # Repeated, as scikit-learn warns of labels that are nearly all distinct.
    _check_discrete_labels(np.repeat(classes, 2))
    if len(np.unique(classes)) < 2:
        raise ValueError(f"classes must hold more than one class, got {classes!r}")
    return np.unique(classes)


def encode_labels(y: np.ndarray, classes: np.ndarray) -> np.ndarray:
    """In float64: the probability of classes[1] for two classes, or else the class index."""
    if len(classes) == 2:
        has_numeric_classes = classes.dtype.kind in "fiub"
        if has_soft_labels(y) if has_numeric_classes else is_in_unit_interval(y):
            return y.astype(np.float64)
        is_positive = y == classes[1]
        _check_known_labels(y, is_positive | (y == classes[0]), classes)
        return is_positive.astype(np.float64)
    _check_known_labels(y, np.isin(y, classes), classes)
    return np.searchsorted(classes, y).astype(np.float64)


def _check_known_labels(y: np.ndarray, is_known: np.ndarray, classes: np.ndarray) -> None:
    if not is_known.all():
        index = int(is_known.argmin())
        raise ValueError(
            f"y[{index}] = {y.item(index)!r} is not among the classes {classes.tolist()!r:.200}"
        )


def validate_sample_weight(sample_weight: Any, n_rows: int) -> np.ndarray:
    if isinstance(sample_weight, numbers.Real):
        sample_weight = np.full(n_rows, sample_weight)
    weight = checks.as_per_row_array(sample_weight, "sample_weight", n_rows)
    if compute_total_weight(weight, n_rows) == np.inf:
        raise ValueError("sample_weight sums to infinity; rescale the weights")
    return weight


def validate_offset(offset: Any, n_rows: int, n_classes: int) -> np.ndarray:
    """A number represents the same offset in every row."""
    if offset is None:
        return ABSENT
    if n_classes > 2:
        raise ValueError(f"offset needs two classes, but there are {n_classes}")
    if isinstance(offset, numbers.Real):
        offset = np.full(n_rows, offset)
    offset = checks.as_per_row_array(offset, "offset", n_rows)
    if not np.isfinite(offset).all():
        element = checks.format_first_match(offset, ~np.isfinite(offset), "offset")
        raise ValueError(f"offset must be finite, got {element}")
    return offset


def compute_balanced_weights(class_totals: np.ndarray) -> np.ndarray:
    """The factors that give all classes the same total weight."""
    return class_totals.sum() / len(class_totals) / np.where(class_totals > 0, class_totals, 1)


def compute_class_weights(
    y: np.ndarray, weight: np.ndarray, classes: np.ndarray, class_weight: Any
) -> np.ndarray:
    """The factor that the `class_weight` parameter gives each class. y is encoded."""
    if class_weight is None:
        return np.ones(len(classes))
    if isinstance(class_weight, str) and class_weight == "balanced":
        return compute_balanced_weights(compute_class_totals(y, weight, len(classes)))
    if not isinstance(class_weight, dict):
        raise ValueError(f"class_weight must be None, 'balanced' or a dict, got {class_weight!r}")
    labels = classes.tolist()
    # As in scikit-learn, a class that one fold lacks is no error.
    if set(class_weight) - set(labels) and set(labels) - set(class_weight):
        raise ValueError(
            f"class_weight has keys {list(class_weight)}, but the classes are {labels}"
        )
    return np.array(
        [
            check_non_negative(class_weight.get(label, 1), f"class_weight[{label!r}]")
            for label in labels
        ]
    )


def apply_class_weights(
    y: np.ndarray, weight: np.ndarray, classes: np.ndarray, class_weight: Any
) -> tuple[np.ndarray, np.ndarray]:
    """The encoded labels and row weights that give the class-weighted loss.

    A soft label represents two rows, one of each class, so it changes too.
    """
    if class_weight is None:
        return y, weight
    factors = compute_class_weights(y, weight, classes, class_weight)
    if len(classes) > 2:
        row_factors = factors[y.astype(np.intp)]
    else:
        row_factors = factors[0] * (1 - y) + factors[1] * y
        y = np.divide(factors[1] * y, row_factors, out=y.copy(), where=row_factors > 0)
    return y, row_factors * weight if weight.size else row_factors


def check_nonzero_weight(y: np.ndarray, weight: np.ndarray, classes: np.ndarray) -> None:
    """One class with weight is enough: a bootstrap sample, given as weights, may leave no more."""
    if not compute_class_totals(y, weight, len(classes)).any():
        raise ValueError("sample_weight or class_weight is all zero, so there is nothing to fit")


def compute_soft_accuracy(is_predicted_positive: np.ndarray, soft_labels: np.ndarray) -> np.ndarray:
    """For each row, the probability that its label gives to the predicted class."""
    return np.where(is_predicted_positive, soft_labels, 1 - soft_labels)
