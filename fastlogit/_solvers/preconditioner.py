"""The preconditioner of L-BFGS: a block-diagonal Hessian, with one block for each logit.

With two classes, few features and few rows, it is the exact Hessian.
"""

import numpy as np

from fastlogit._linalg.vectors import dot
from fastlogit._objectives.data_term import DataTerm
from fastlogit._solvers.cost_model import choose_block, plan_largest_block
from fastlogit._solvers.damping import TINY
from fastlogit._solvers.diagonal_model import DiagonalModel
from fastlogit._solvers.logit_preconditioner import LogitPreconditioner
from fastlogit._solvers.penalty import Penalty, select_strength

GAP_SAMPLE_ROWS = 400
MAX_GAP_SAMPLE_FRACTION = 0.5
MAX_FREQUENCY_EXPONENT = 0.2


class Preconditioner:
    def __init__(self, data_term: DataTerm, penalty: Penalty, fit_intercept: bool) -> None:
        self._data_term = data_term
        self._size = data_term.size
        self._l2 = penalty.l2
        self._fit_intercept = fit_intercept
        first_moments, second_moments = data_term.compute_hessian_moments()
        self.plan, self._block_columns = choose_block(data_term, first_moments, second_moments)
        self.nonempty_parameter_count = int(np.count_nonzero(second_moments))
        # With more columns than rows, diagonal scaling gives steps a component in the null space of
        # X, which the small L2 curvature removes slowly. So the scaling by frequency is weakened.
        self._frequency_exponent = 0.0
        if penalty.has_l2 and not self._block_columns.size:
            aspect_ratio = self.nonempty_parameter_count / self._size.n_logits / self._size.n_rows
            self._frequency_exponent = MAX_FREQUENCY_EXPONENT * min(1, aspect_ratio)
        self._build_logit_preconditioners(first_moments, second_moments)

    @property
    def _has_all_columns(self) -> bool:
        return self._block_columns.size == self._size.n_columns

    @property
    def is_exact(self) -> bool:
        return self._has_all_columns and self.plan.row_fraction == 1 and self._size.n_logits == 1

    def has_full_rank_block(self) -> bool:
        return self._has_all_columns and not any(
            logit.block_factor.is_nearly_singular() for logit in self._logits
        )

    def _split_by_logit(self, vector: np.ndarray) -> np.ndarray:
        return np.ascontiguousarray(vector.reshape(-1, self._size.n_logits).T)

    def rebuild(self) -> None:
        """Approximate the Hessian at the data term's current parameters."""
        self._build_logit_preconditioners(*self._data_term.compute_hessian_moments())

    def enlarge_block(self, budget: float) -> None:
        """Rebuild with a block that costs `budget` iterations, on the most curved columns."""
        first_moments, second_moments = self._data_term.compute_hessian_moments()
        plan = plan_largest_block(self._size, budget)
        if plan.size >= max(1, self._block_columns.size):
            moments = map(self._split_by_logit, (first_moments, second_moments))
            variances = sum(
                second[:-1] - first[:-1] ** 2 / max(first[-1], TINY)
                for first, second in zip(*moments, strict=True)
            )
            self.plan = plan
            self._block_columns = np.sort(np.argsort(variances)[-plan.size :])
            self._frequency_exponent = 0.0
        self._build_logit_preconditioners(first_moments, second_moments)

    def _build_logit_preconditioners(
        self, first_moments: np.ndarray, second_moments: np.ndarray
    ) -> None:
        columns = self._block_columns
        exponent = self._frequency_exponent
        feature_l2 = select_strength(self._l2, slice(None, None, self._size.n_logits))
        moments = map(self._split_by_logit, (first_moments, second_moments))
        self._logits = [
            LogitPreconditioner(first, second, feature_l2, exponent, self._fit_intercept)
            for first, second in zip(*moments, strict=True)
        ]
        if columns.size:
            centers = np.stack([logit.centers[columns] for logit in self._logits], axis=1)
            blocks = self._data_term.compute_hessian_blocks(
                columns, centers, self.plan.row_fraction
            )
        else:
            curvatures = np.array([logit.total_curvature for logit in self._logits])
            blocks = (curvatures / (1 + curvatures) ** exponent)[:, None, None]
        for logit, block in zip(self._logits, blocks, strict=True):
            logit.set_block(columns, block, is_sampled=self.plan.row_fraction < 1)

    def solve(self, gradient: np.ndarray) -> np.ndarray:
        if len(self._logits) == 1:
            return self._logits[0].solve(gradient)
        pairs = zip(self._logits, self._split_by_logit(gradient), strict=True)
        solution = np.array([logit.solve(logit_gradient) for logit, logit_gradient in pairs])
        solution -= solution.mean(axis=0)  # a shift of all classes would only increase the penalty
        return solution.T.ravel()

    def compute_gap_bound(self, gradient: np.ndarray, loss: float) -> float:
        """An upper bound on the optimality gap. Every L2 strength must be positive."""
        pairs = zip(self._logits, self._split_by_logit(gradient), strict=True)
        return sum(logit.compute_gap_bound(logit_gradient, loss) for logit, logit_gradient in pairs)

    def estimate_gap(self, gradient: np.ndarray) -> float:
        """The decrease that a diagonal Hessian from a sample of rows predicts.

        The curvature from an outlier vanishes as soon as its column's coefficient changes. A small
        sample is likely to omit it.
        """
        centers = np.stack([logit.centers for logit in self._logits], axis=1)
        row_fraction = min(MAX_GAP_SAMPLE_FRACTION, GAP_SAMPLE_ROWS / self._size.n_rows)
        blocks = self._data_term.compute_hessian_blocks(self._block_columns, centers, row_fraction)
        curvatures = np.maximum(blocks[:, -1, -1], TINY)
        variances = (blocks.diagonal(0, 1, 2) - blocks[:, -1] ** 2 / curvatures[:, None])[:, :-1]
        centers += (blocks[:, -1, :-1] / curvatures[:, None]).T
        diagonal = variances.T.ravel().clip(0) + self._l2
        model = DiagonalModel(
            np.arange(centers.size), centers.ravel(), diagonal, curvatures, self._fit_intercept
        )
        return abs(dot(gradient, model.solve(gradient))) / 2
