"""Turns a splitter into row weights, and held-out scores into a choice of penalty."""

from typing import Any, NamedTuple

import numpy as np
from sklearn.model_selection import check_cv

from fastlogit._matrices.dataset import Rows, compute_class_totals
from fastlogit._paths.problem import RowLoss
from fastlogit._validation import checks


class Fold(NamedTuple):
    train: np.ndarray  # row indices, which may repeat
    test: np.ndarray

    def compute_training_weight(self, rows: Rows) -> np.ndarray:
        counts = np.bincount(self.train, minlength=rows.y.size).astype(np.float64)
        return counts * rows.weight if rows.weight.size else counts


def _validate_indices(indices: Any, n_rows: int, description: str) -> np.ndarray:
    if not np.size(indices):
        raise ValueError(f"{description} is empty")
    try:
        return np.arange(n_rows)[np.asarray(indices)].ravel()
    except IndexError as error:
        raise ValueError(f"{description} must index the {n_rows} rows of X: {error}") from None


def create_folds(
    cv: Any, rows: Rows, y: np.ndarray, groups: Any, classes: np.ndarray, test_weight: np.ndarray
) -> list[Fold]:
    """`y` holds the caller's labels, and `test_weight` the weights without the class weights."""
    n_rows = y.size
    splits = check_cv(cv, y, classifier=True).split(rows.X, y, groups)
    cv_text = f"cv={cv!r:.80}"
    folds = []
    for index, (train, test) in enumerate(splits):
        training_set = f"the training set of fold {index} of {cv_text}"
        test_set = f"the test set of fold {index} of {cv_text}"
        fold = Fold(
            _validate_indices(train, n_rows, training_set),
            _validate_indices(test, n_rows, test_set),
        )
        totals = compute_class_totals(rows.y, fold.compute_training_weight(rows), len(classes))
        if np.count_nonzero(totals) < 2:
            raise ValueError(
                f"{training_set} must have at least two classes with weight, got "
                f"{classes[totals > 0].tolist()}; use a stratified or shuffled splitter"
            )
        if test_weight.size and not test_weight[fold.test].any():
            raise ValueError(f"sample_weight is all zero in {test_set}")
        folds.append(fold)
    if not folds:
        raise ValueError(f"{cv_text} produced no folds; a generator can be used only once")
    return folds


def compute_mean_loss(rows: Rows, logits: np.ndarray) -> float:
    """`logits` has shape (n_logits, n_rows), and includes the offset."""
    loss = RowLoss(rows.y, rows.weight, len(logits)).evaluate(logits).loss
    return loss * checks.compute_mean_scale(rows.y.size, rows.compute_total_weight())


def compute_log_losses(test_rows: Rows, parameters: np.ndarray) -> np.ndarray:
    """The mean loss of each of `parameters`, which has shape (n_Cs, n_features + 1, n_logits)."""
    count, _, n_logits = parameters.shape
    coefs = parameters[:, :-1].transpose(1, 0, 2).reshape(-1, count * n_logits)
    logits = np.ascontiguousarray((test_rows.X @ coefs).T).reshape(count, n_logits, -1)
    logits += parameters[:, -1, :, None]
    if test_rows.offset.size:
        logits += test_rows.offset
    return np.array([compute_mean_loss(test_rows, table) for table in logits])


def compute_standard_errors(scores: np.ndarray) -> np.ndarray:
    """Of the mean over the first axis, which follows the folds; 0 for a single fold."""
    return scores.std(axis=0, ddof=min(1, len(scores) - 1)) / np.sqrt(len(scores))


def select_best(scores: np.ndarray) -> tuple[int, int]:
    """The indices of the highest of (n_l1_ratios, n_Cs) scores. A tie goes to the earlier C."""
    C_index, ratio_index = divmod(int(scores.T.argmax()), len(scores))
    return ratio_index, C_index


def select_within_standard_error(scores: np.ndarray, Cs: np.ndarray) -> tuple[int, int]:
    """The best `l1_ratio`, and its smallest C that scores within a standard error of the best."""
    means = scores.mean(axis=0)
    ratio_index, _ = best = select_best(means)
    min_score = means[best] - compute_standard_errors(scores)[best]
    eligible = np.flatnonzero(means[ratio_index] >= min_score)
    return ratio_index, int(eligible[Cs[eligible].argmin()])
