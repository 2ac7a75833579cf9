"""Follows a path with working sets, and checks the optimality conditions on all features.

A pass over a wide dense X costs more than a solution, so only likely features are stored, and
one pass checks a block of solutions (Qian et al., 2020, "A fast and scalable framework for
large-scale and ultrahigh-dimensional sparse regression").
"""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from fastlogit._paths.columns import compute_dense_gradient
from fastlogit._paths.problem import FeaturePenalty, Solution, SolverOptions, Strength
from fastlogit._paths.working_set import (
    Point,
    PointSolution,
    WorkingSetSolver,
    find_nonzero_columns,
)

MAX_STEP_RATIO = 2.0  # between successive L1 penalties; a larger step gets intermediate points
MAX_INTERMEDIATE_POINTS = 24  # in one step
INTERMEDIATE_TOL = 1e-2
MAX_BLOCK_SIZE = 8
MAX_BLOCK_RATIO = 2.2  # between the L1 penalties before and at the end of a block
CANDIDATE_MARGIN = 0.9  # a feature is stored at this fraction of the L1 penalty
MAX_EXTRAPOLATION = 1.5  # in lengths of the previous step


class _Stage(NamedTuple):
    strength: Strength
    is_reported: bool  # False for an intermediate point


def _plan_stages(strengths: Sequence[Strength], initial_l1: float) -> list[_Stage]:
    """Intermediate points keep working sets small, which costs less than one large step."""
    stages = []
    previous_l1 = initial_l1
    for strength in strengths:
        if 0 < MAX_STEP_RATIO * strength.l1 < previous_l1:
            ratio = previous_l1 / strength.l1
            count = math.ceil(min(math.log(ratio, MAX_STEP_RATIO), MAX_INTERMEDIATE_POINTS))
            for index in range(count - 1, 0, -1):
                scale = ratio ** (index / count)
                stages.append(_Stage(Strength(scale * strength.l1, scale * strength.l2), False))
        stages.append(_Stage(strength, True))
        previous_l1 = strength.l1
    return stages


class ScreenedPath:
    """Solves for decreasing penalties. Gradients of shape (n_features, n_logits) are "full"."""

    def __init__(
        self, solver: WorkingSetSolver, penalty: FeaturePenalty, options: SolverOptions
    ) -> None:
        self._solver = solver
        self._store = solver.store
        self._penalty = penalty
        self._options = options
        self._strengths: list[Strength] = []  # of the initial point, and then of each stage
        self._points: dict[int, Point] = {}  # those that are still needed, by index in that list
        self._full_gradients: dict[int, np.ndarray] = {}  # the same, while features are missing

    def _store_features(self, is_needed: np.ndarray) -> None:
        """Append the missing columns to the store and to every point."""
        is_needed[self._store.features] = False
        features = np.flatnonzero(is_needed)
        self._solver.add_features(features)
        for index, point in self._points.items():
            gradient = self._full_gradients[index][features]
            self._points[index] = point._replace(
                coef=np.vstack((point.coef, np.zeros(gradient.shape))),
                gradient=np.vstack((point.gradient, gradient)),
            )

    def _find_candidates(self, index: int, l1: float) -> np.ndarray:
        """Marks the features that may enter between the point at `index` and the penalty `l1`."""
        gradient = self._full_gradients[index]
        thresholds = self._penalty.compute_entry_thresholds(gradient)
        last_l1 = self._strengths[index].l1
        is_candidate = thresholds > CANDIDATE_MARGIN * max(l1, last_l1 / 1.2)
        if index - 1 in self._full_gradients and self._strengths[index - 1].l1 > last_l1:
            ratio = (last_l1 - l1) / (self._strengths[index - 1].l1 - last_l1)
            predicted = gradient + min(ratio, 8) * (gradient - self._full_gradients[index - 1])
            thresholds = self._penalty.compute_entry_thresholds(predicted)
        is_candidate |= thresholds > CANDIDATE_MARGIN * l1
        return np.asarray(is_candidate.any(axis=1))

    def _choose_start(self, index: int) -> Point:
        if index in self._points:  # a solution that failed the check
            return self._points[index]
        last = self._points[index - 1]
        if index - 2 not in self._points:
            return last
        first, second, third = (
            sum(strength) for strength in self._strengths[index - 2 : index + 1]
        )
        if not first > second > third > 0:
            return last
        ratio = min(math.log(second / third) / math.log(first / second), MAX_EXTRAPOLATION)
        return self._solver.extrapolate(
            self._points[index - 2],
            last,
            ratio,
            self._strengths[index],
            self._options.fit_intercept,
        )

    def _check_solutions(self, solutions: dict[int, PointSolution]) -> list[int]:
        """Compute full gradients in one pass. Returns the indices of those with violations."""
        residuals = np.concatenate([solution.residuals for solution in solutions.values()])
        products = compute_dense_gradient(self._store.X, residuals)
        failed = []
        for index, gradient in zip(solutions, np.hsplit(products, len(solutions)), strict=True):
            self._full_gradients[index] = np.ascontiguousarray(gradient)
            thresholds = self._penalty.compute_entry_thresholds(self._full_gradients[index])
            thresholds[self._store.features] = 0
            if thresholds.max() > self._strengths[index].l1:
                failed.append(index)
        return failed

    def _choose_block(self, first: int) -> range:
        if self._store.is_complete:
            return range(first, min(first + 1, len(self._strengths)))
        min_l1 = self._strengths[first - 1].l1 / MAX_BLOCK_RATIO
        following = self._strengths[first : first + MAX_BLOCK_SIZE]
        count = sum(1 for strength in following if strength.l1 >= min_l1)
        return range(first, first + min(max(count, 1), len(following)))

    def solve(
        self,
        strengths: Sequence[Strength],
        initial: np.ndarray,
        initial_gradient: np.ndarray,
        initial_strength: Strength,
    ) -> Iterator[Solution]:
        """Start from parameters that are near the solution for `initial_strength`."""
        store = self._store
        if not store.is_complete:
            self._store_features(np.asarray(initial[:-1].any(axis=1)))
        stages = [_Stage(initial_strength, False), *_plan_stages(strengths, initial_strength.l1)]
        self._strengths = [stage.strength for stage in stages]
        self._points[0] = self._solver.create_point(
            initial[store.features], initial[-1], initial_gradient[store.features]
        )
        self._full_gradients[0] = initial_gradient
        loose_options = self._options._replace(tol=max(self._options.tol, INTERMEDIATE_TOL))
        solutions: dict[int, PointSolution] = {}
        iteration_counts = [0] * len(stages)
        failed: list[int] = []
        next_solved = 1
        next_reported = 1
        while next_reported < len(stages):
            block = self._choose_block(next_solved)
            if not store.is_complete:
                is_needed = np.zeros(len(initial_gradient), bool)
                if block:
                    is_needed = self._find_candidates(
                        next_solved - 1, stages[block[-1]].strength.l1
                    )
                for index in failed:
                    is_needed |= self._find_candidates(index, stages[index].strength.l1)
                self._store_features(is_needed)
            for index in [*failed, *block]:
                options = self._options if stages[index].is_reported else loose_options
                solution = self._solver.solve(
                    self._choose_start(index), stages[index].strength, options
                )
                solutions[index] = solution
                self._points[index] = solution.point
                iteration_counts[index] += solution.n_iter
            next_solved = block.stop
            if store.is_complete:
                failed = []
            else:
                failed = self._check_solutions({key: solutions[key] for key in [*failed, *block]})
                failed = [index for index in failed if stages[index].is_reported]
            for index in range(next_reported, min(failed, default=next_solved)):
                solution = solutions.pop(index)
                next_reported = index + 1
                if stages[index].is_reported:
                    point = solution.point
                    columns = find_nonzero_columns(point.coef)
                    yield Solution(
                        np.concatenate((point.coef[columns], point.intercepts[None])),
                        iteration_counts[index],
                        solution.is_converged,
                        store.features[columns],
                    )
            for index in [key for key in self._points if key < next_reported - 2]:
                del self._points[index]
                self._full_gradients.pop(index, None)
