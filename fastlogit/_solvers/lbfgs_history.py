"""The correction pairs of L-BFGS, and the two-loop recursion.

Liu and Nocedal, "On the limited memory BFGS method for large scale optimization", 1989.
"""

from collections import deque
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from fastlogit._backends.contract import ABSENT
from fastlogit._linalg.vectors import add_scaled_and_dot, dot

DEFAULT_HISTORY_SIZE = 4  # with an exact line search, more pairs save few iterations


class CorrectionPair(NamedTuple):
    """The step was step_size · direction. `curvature` is direction · gradient_change."""

    direction: np.ndarray
    gradient_change: np.ndarray
    step_size: float
    curvature: float


class LBFGSHistory:
    def __init__(self, size: int = DEFAULT_HISTORY_SIZE) -> None:
        self.pairs: deque[CorrectionPair] = deque(maxlen=size)

    def add_pair(
        self, direction: np.ndarray, step_size: float, gradient_change: np.ndarray
    ) -> None:
        curvature = dot(direction, gradient_change)
        if curvature > 0:
            self.pairs.append(CorrectionPair(direction, gradient_change, step_size, curvature))

    def compute_direction(
        self, gradient: np.ndarray, precondition: Callable[[np.ndarray], np.ndarray]
    ) -> np.ndarray:
        """The two-loop recursion, with each update fused into the next dot product."""
        pairs = list(self.pairs)
        vector = np.negative(gradient)
        alphas = []
        product = dot(vector, pairs[-1].direction) if pairs else 0.0
        for index in reversed(range(len(pairs))):
            pair = pairs[index]
            alphas.append(product / pair.curvature)
            next_operand = pairs[index - 1].direction if index else ABSENT
            product = add_scaled_and_dot(vector, -alphas[-1], pair.gradient_change, next_operand)
        vector = precondition(vector)
        product = dot(vector, pairs[0].gradient_change) if pairs else 0.0
        for index, pair in enumerate(pairs):
            factor = pair.step_size * alphas.pop() - product / pair.curvature
            next_operand = pairs[index + 1].gradient_change if index + 1 < len(pairs) else ABSENT
            product = add_scaled_and_dot(vector, factor, pair.direction, next_operand)
        return vector
