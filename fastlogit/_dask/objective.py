"""`Objective`'s loss over blocks on workers, which sum it. The client scales and penalizes."""

import contextlib
import functools
import itertools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from fastlogit._dask.bitmap_vector import BitmapVector
from fastlogit._dask.block import Block, CacheMiss
from fastlogit._dask.dataset import DistributedDataset
from fastlogit._objectives.local import export_rows, make_local_loss
from fastlogit._objectives.penalty import L2Penalty, PenalizedReduction
from fastlogit._validation import checks
from fastlogit._validation.scalars import check_choice, check_non_negative

_version_counter = itertools.count()


@dataclass
class _CurvatureHandle:
    """Refers to the logits or the curvature at `w`, which stay with the blocks."""

    w: BitmapVector
    version: int
    was_sent: bool = False


class _DataSummary(NamedTuple):
    n_rows: int
    total_weight: float
    nbytes: int
    # Descriptions of the first label of each kind in each block, for an error message.
    negative_labels: list[str]  # equal to -1
    unit_interval_labels: list[str]  # in [0, 1)


def _query_block(block: Block, build_local_loss: Callable, query: Callable, *args: Any) -> Any:
    block.local_loss = block.local_loss or build_local_loss(*block.data)
    return query(block, *args)


def _summarize_block(block: Block) -> _DataSummary:
    loss = block.local_loss
    y = loss.y if loss.n_logits == 1 else np.zeros(0)

    def describe_first_label(mask: np.ndarray) -> list[str]:
        return [f"{checks.format_first_match(y, mask, 'y')} in {block.name}"] if mask.any() else []

    return _DataSummary(
        len(loss.y),
        loss.total_weight,
        loss.matrix.nbytes,
        describe_first_label(y == -1),
        describe_first_label((y >= 0) & (y < 1)),
    )


def _export_block(block: Block) -> list[dict[str, Any]]:
    return [export_rows(block.local_loss)]


def _compute_loss(block: Block, w: np.ndarray) -> float:
    return block.local_loss.compute_loss(w)


def _compute_loss_and_gradient(block: Block, w: np.ndarray) -> tuple[float, np.ndarray]:
    return block.local_loss.compute_loss_and_gradient(w)


def _get_curvature(block: Block, version: int, w: np.ndarray | None) -> Any:
    if block.version != version:
        if w is None:
            raise CacheMiss
        block.curvature = block.local_loss.compute_curvature(block.local_loss.compute_logits(w))
        block.version = version
    return block.curvature


def _multiply_hessian(block: Block, version: int, w: np.ndarray | None, v: np.ndarray) -> Any:
    return block.local_loss.multiply_hessian(_get_curvature(block, version, w), v)


def _compute_hessian_diagonal(block: Block, version: int, w: np.ndarray | None) -> Any:
    return block.local_loss.compute_hessian_diagonal(_get_curvature(block, version, w))


class DaskLoss:
    """A `Loss` with the parameters of `make_local_loss`."""

    def __init__(
        self,
        X: Any,
        y: Any,
        sample_weight: Any,
        offset: Any,
        l2: float,
        fit_intercept: bool,
        reduction: str,
        n_classes: int | None,
    ) -> None:
        check_choice(reduction, ("mean", "sum"), "reduction")
        l2 = check_non_negative(l2, "l2")
        self._build_local_loss = functools.partial(
            make_local_loss,
            l2=0.0,
            fit_intercept=fit_intercept,
            reduction="sum",
            n_classes=n_classes,
        )
        self._dataset = DistributedDataset(X, y, sample_weight, offset)
        no_rows = np.zeros((0, self._dataset.n_columns))
        self._empty_loss = self._build_local_loss(no_rows, np.zeros(0), None, None)
        self.n_parameters = self._empty_loss.n_parameters
        summary = self._run_query(_summarize_block)
        if summary.negative_labels and summary.unit_interval_labels:
            raise ValueError(
                f"y mixes labels in {{-1, +1}} and in [0, 1]: got {summary.negative_labels[0]} "
                f"and {summary.unit_interval_labels[0]}"
            )
        self.nbytes = summary.nbytes
        penalty = L2Penalty(l2, self._dataset.n_columns * self._empty_loss.n_logits)
        self._reduction = PenalizedReduction(
            reduction, summary.n_rows, summary.total_weight, penalty
        )

    def _run_query(self, query: Callable, *args: Any) -> Any:
        return self._dataset.map_reduce(_query_block, self._build_local_loss, query, *args)

    def _run_hessian_query(self, query: Callable, handle: _CurvatureHandle, *args: Any) -> Any:
        """`handle.w` is sent the first time, and again if a block has lost its curvature."""
        if handle.was_sent:
            with contextlib.suppress(CacheMiss):
                return self._run_query(query, handle.version, None, *args)
        handle.was_sent = True
        return self._run_query(query, handle.version, handle.w, *args)

    def export_blocks(self) -> list[dict[str, Any]]:
        """Return the data of each block, for a pickle."""
        if self._dataset.is_on_cluster:
            raise TypeError(
                "an Objective on a Dask cluster cannot be pickled, as its rows stay on the workers"
            )
        return self._run_query(_export_block)

    def validate_parameters(self, w: ArrayLike, name: str = "w") -> np.ndarray:
        return self._empty_loss.validate_parameters(w, name)

    def compute_loss(self, w: np.ndarray) -> float:
        return self._reduction.reduce_loss(self._run_query(_compute_loss, BitmapVector(w)), w)

    def compute_loss_and_gradient(
        self, w: ArrayLike, out: np.ndarray | None = None
    ) -> tuple[float, np.ndarray]:
        w = self.validate_parameters(w)
        if out is not None:
            checks.check_output(out, w, "w")
        loss_sum, gradient_sum = self._run_query(_compute_loss_and_gradient, BitmapVector(w))
        loss = self._reduction.reduce_loss(loss_sum, w)  # first, because `out` may be w
        return loss, checks.write_output(self._reduction.reduce_gradient(gradient_sum, w), out)

    def compute_logits(self, w: np.ndarray) -> _CurvatureHandle:
        return _CurvatureHandle(BitmapVector(w), next(_version_counter))

    def compute_curvature(self, handle: _CurvatureHandle) -> _CurvatureHandle:
        return handle

    def multiply_hessian(self, handle: _CurvatureHandle, v: np.ndarray) -> np.ndarray:
        product_sum = self._run_hessian_query(_multiply_hessian, handle, BitmapVector(v))
        return self._reduction.reduce_gradient(product_sum, v)

    def compute_hessian_diagonal(self, handle: _CurvatureHandle) -> np.ndarray:
        diagonal_sum = self._run_hessian_query(_compute_hessian_diagonal, handle)
        return self._reduction.reduce_hessian_diagonal(diagonal_sum)
