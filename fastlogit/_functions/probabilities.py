"""Class probabilities from a model's logits."""

import numpy as np

from fastlogit._backends.contract import ABSENT
from fastlogit._config import get_active_config
from fastlogit._functions.elementwise import sigmoid
from fastlogit._matrices import matrix_products


def convert_to_probabilities(logits: np.ndarray) -> np.ndarray:
    """Return a column for each class. Multiclass `logits` are overwritten."""
    if logits.ndim == 2:
        matrix_products.apply_softmax_in_place(get_active_config(), ABSENT, logits, ABSENT)
        return logits
    log_odds = np.column_stack([-logits, logits])
    return sigmoid(log_odds, out=log_odds)
