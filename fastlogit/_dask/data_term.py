"""The solvers' `DataTerm` over blocks on workers.

A state update returns nothing, so it is deferred and sent with the next query. The client applies
the same updates to its own copy of the parameters, from which a block can rebuild lost logits.
"""

import contextlib
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from fastlogit._dask.bitmap_vector import BitmapVector
from fastlogit._dask.block import Block, CacheMiss
from fastlogit._dask.dataset import DistributedDataset
from fastlogit._objectives.data_term import LocalDataTerm, ProblemSize
from fastlogit._objectives.gram_root import GramRoot

MIN_SAMPLED_ROWS = 16  # in each block, where a fraction of less than one row would sample none


class _Update(NamedTuple):
    method: Callable  # of `LocalDataTerm`
    argument: Any


class _Transition(NamedTuple):
    """`updates` take a block from `source_version`, or from any state if None, to `version`."""

    source_version: int | None
    version: int
    updates: list[_Update]


def _query_block(
    block: Block,
    build_local_term: Callable[[Block], LocalDataTerm],
    transition: _Transition,
    query: Callable,
    *args: Any,
) -> Any:
    if block.version != transition.version:
        if transition.source_version not in (None, block.version):
            raise CacheMiss
        block.version = None  # in case an update fails
        block.local_loss = block.local_loss or build_local_term(block)
        for method, argument in transition.updates:
            method(block.local_loss, argument)
        block.version = transition.version
    return query(block.local_loss, *args)


def _collect_in_list(term: LocalDataTerm, method: Callable) -> list[float]:
    return [method(term)]


def _compute_hessian_moments(term: LocalDataTerm) -> tuple[np.ndarray, np.ndarray]:
    sums, squares = term.compute_hessian_moments()
    return sums, squares.copy() if squares is sums else squares  # each is summed in place


def _call_on_sample(term: LocalDataTerm, method: Callable, fraction: float, *args: Any) -> Any:
    min_fraction = MIN_SAMPLED_ROWS / max(1, term.size.n_rows)
    return method(term, *args, min(1.0, max(fraction, min_fraction)))


class DaskDataTerm:
    def __init__(
        self,
        dataset: DistributedDataset,
        build_local_term: Callable[[Block], LocalDataTerm],
        size: ProblemSize,
    ) -> None:
        self.size = size
        self._dataset = dataset
        self._build_local_term = build_local_term
        self._version = 0
        self._confirmed_version: int | None = None  # of every block, if it is known
        self._pending_updates: list[_Update] = []

    def _run_query(self, query: Callable, *args: Any) -> Any:
        source_version = self._confirmed_version
        updates = self._pending_updates
        self._confirmed_version = None
        self._pending_updates = []
        if updates or source_version is None:
            self._version += 1

        def run_round(transition: _Transition) -> Any:
            result = self._dataset.map_reduce(
                _query_block, self._build_local_term, transition, query, *args
            )
            self._confirmed_version = transition.version
            return result

        if source_version is not None:
            with contextlib.suppress(CacheMiss):
                return run_round(_Transition(source_version, self._version, updates))
        return run_round(_Transition(None, self._version, self._list_rebuild_updates()))

    def _list_rebuild_updates(self) -> list[_Update]:
        updates = [_Update(LocalDataTerm.set_parameters, BitmapVector(self._parameters))]
        if self._direction is not None:
            updates.append(_Update(LocalDataTerm.set_direction, self._direction))
        return updates

    def _compute_max(self, method: Callable) -> float:
        return float(np.max(self._run_query(_collect_in_list, method)))

    def set_parameters(self, w: np.ndarray) -> None:
        self._parameters = w.copy()
        self._direction: BitmapVector | None = None
        self._confirmed_version = None
        self._pending_updates = []

    def set_direction(self, direction: np.ndarray) -> None:
        self._direction = BitmapVector(direction)
        self._pending_updates.append(_Update(LocalDataTerm.set_direction, self._direction))

    def apply_step(self, step: float) -> None:
        assert self._direction is not None
        self._direction.add_to(self._parameters, step)
        self._pending_updates.append(_Update(LocalDataTerm.apply_step, step))

    def compute_loss_and_gradient(self) -> tuple[float, np.ndarray]:
        return self._run_query(LocalDataTerm.compute_loss_and_gradient)

    def evaluate_step(self, step: float) -> tuple[float, float, float]:
        return self._run_query(LocalDataTerm.evaluate_step, step)

    def compute_max_logit_change(self) -> float:
        return self._compute_max(LocalDataTerm.compute_max_logit_change)

    def compute_max_margin_decrease(self) -> float:
        return self._compute_max(LocalDataTerm.compute_max_margin_decrease)

    def compute_hessian_moments(self) -> tuple[np.ndarray, np.ndarray]:
        return self._run_query(_compute_hessian_moments)

    def compute_hessian_blocks(
        self, columns: np.ndarray, centers: np.ndarray, fraction: float
    ) -> np.ndarray:
        method = LocalDataTerm.compute_hessian_blocks
        return self._run_query(_call_on_sample, method, fraction, columns, centers)

    def compute_hessian(
        self, columns: np.ndarray, centers: np.ndarray, class_masks: np.ndarray, fraction: float
    ) -> np.ndarray:
        method = LocalDataTerm.compute_hessian
        return self._run_query(_call_on_sample, method, fraction, columns, centers, class_masks)

    def compute_hessian_root(
        self, columns: np.ndarray, centers: np.ndarray, class_masks: np.ndarray
    ) -> GramRoot:
        return self._run_query(LocalDataTerm.compute_hessian_root, columns, centers, class_masks)

    def compute_score_covariance(
        self, centers: np.ndarray, class_weights: np.ndarray
    ) -> np.ndarray:
        return self._run_query(LocalDataTerm.compute_score_covariance, centers, class_weights)

    def compute_saturated_loss(self) -> float:
        return self._run_query(LocalDataTerm.compute_saturated_loss)
