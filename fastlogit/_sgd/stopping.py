"""When stochastic training has converged."""

import math
from typing import NamedTuple

import numpy as np
from scipy.special import entr


class StoppingRule(NamedTuple):
    max_epochs: int = 1
    tol: float | None = None
    n_iter_no_change: int = 1

    def has_converged(self, scores: list[float], class_totals: np.ndarray) -> bool:
        """Whether each of the last `n_iter_no_change` epochs gained less than `tol`, relative."""
        if self.tol is None or len(scores) <= self.n_iter_no_change:
            return False
        # On separable rows the loss falls by a steady fraction, long after that has any use.
        min_scale = entr(class_totals / class_totals.sum()).sum() / 4 or 1.0
        best = min(scores[: -self.n_iter_no_change], default=math.inf)
        for score in scores[-self.n_iter_no_change :]:
            if best - score > self.tol * max(score, min_scale):
                return False
            best = min(best, score)
        return True
