"""Pairs X with its labels, weights and offsets, in blocks of whole rows."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import dask.array as da
import numpy as np
import scipy.sparse as sp
from dask.task_spec import List, Task, TaskRef

from fastlogit._dask.block import annotate_errors
from fastlogit._dask.frames import check_declared_dtypes, convert_frames, is_dask_frame
from fastlogit._dask.graphs import unfuse_array
from fastlogit._dask.row_order import PAIRING_ADVICE, check_same_row_order
from fastlogit._dask.tables import is_encoded_table
from fastlogit._matrices import inputs
from fastlogit._validation import checks
from fastlogit._validation.dask_input import is_dask


def _validate_chunk(chunk: Any) -> Any:
    # The `sparse` package's arrays also have `tocsr`, and cannot be converted by `np.asarray`.
    if not checks.is_sparse(chunk) and hasattr(type(chunk), "tocsr"):
        chunk = chunk.tocsr()
    return inputs.validate_features(chunk)


def _concatenate_columns(chunks: list[Any], expected_shape: tuple[Any, int]) -> Any:
    """Return the column chunks of one row block as a matrix that the kernels can read."""
    chunks = list(map(_validate_chunk, chunks))
    if len(chunks) == 1:
        X = chunks[0]
    elif sparse_chunks := list(filter(checks.is_sparse, chunks)):
        for chunk in sparse_chunks:
            inputs.check_structure(chunk)
        X = sp.hstack(list(map(sp.csr_array, chunks)), format="csr")
    else:
        X = np.hstack(chunks)
    n_rows, n_columns = expected_shape
    if X.shape[1] != n_columns or not (math.isnan(n_rows) or X.shape[0] == n_rows):
        raise ValueError(f"the block has shape {X.shape}, expected {expected_shape} from X.chunks")
    return inputs.as_kernel_array(X) if isinstance(X, np.ndarray) else inputs.as_kernel_csr(X)


class _BlockSpec(NamedTuple):
    name: str  # for error messages
    shape: tuple[Any, int]
    columns: list[Any] | None  # of a DataFrame
    parameter_names: tuple[str, ...]  # of the per-row values
    encoder: Callable | None  # from a DataFrame's partition to a matrix


def _check_same_rows(X: Any, value: Any, name: str) -> None:
    """Compare one block of X with its slice of a per-row value."""
    if getattr(value, "ndim", 0) and value.shape[0] != X.shape[0]:
        raise ValueError(
            f"{name} has {value.shape[0]} rows, but X has {X.shape[0]}. {PAIRING_ADVICE}"
        )
    if hasattr(X, "iloc") and hasattr(value, "iloc") and not X.index.equals(value.index):
        raise ValueError(f"X and {name} have different indexes. {PAIRING_ADVICE}")


def _call_on_block(
    function: Callable, spec: _BlockSpec, chunks: list[Any], per_row_values: list[Any], *args: Any
) -> Any:
    with annotate_errors(spec.name, None if spec.encoder else spec.columns):
        if spec.columns is not None and (columns := list(chunks[0].columns)) != spec.columns:
            raise ValueError(
                f"the partition has columns {columns}, but X.columns is {spec.columns}"
            )
        X = _concatenate_columns(
            list(map(spec.encoder, chunks)) if spec.encoder else chunks, spec.shape
        )
        for name, value in zip(spec.parameter_names, per_row_values, strict=True):
            _check_same_rows(X if spec.columns is None else chunks[0], value, name)
        return function(spec.name, X, *per_row_values, *args)


def _check_features(X: Any) -> None:
    if not isinstance(X, da.Array) and not is_dask_frame(X):
        raise TypeError(f"X must be a Dask array or DataFrame, got a lazy {type(X).__name__}")
    if X.ndim != 2:
        actual = f"shape {X.shape}" if isinstance(X, da.Array) else f"a {type(X).__name__}"
        raise ValueError(f"X must have two dimensions, rows and columns, got {actual}")
    if isinstance(X, da.Array) and math.isnan(X.shape[1]):
        raise ValueError("X has an unknown number of columns; call X.compute_chunk_sizes()")


def _convert_to_array(value: Any, name: str) -> Any:
    if is_dask_frame(value):
        # X is an array, so it may have the partitions that the same conversion produces.
        value = value.to_dask_array()
    if isinstance(value, da.Array):
        return unfuse_array(value)
    if is_dask(value) or checks.is_sparse(value):
        raise TypeError(f"{name} must be a dense array, got {type(value).__name__}")
    return np.asanyarray(value)


def _pair_rows(values: dict[str, Any]) -> dict[str, Any]:
    """Return X and its per-row values as NumPy or Dask arrays with the same row order."""
    frames = {}
    if is_dask_frame(values["X"]):
        frames = convert_frames(
            {name: value for name, value in values.items() if is_dask_frame(value)}
        )
    if len(values) == 1:
        return values | frames
    arrays = {
        name: frames[name] if name in frames else _convert_to_array(value, name)
        for name, value in values.items()
    }
    check_same_row_order(arrays)
    if frames and any(array.ndim and not math.isnan(array.shape[0]) for array in arrays.values()):
        arrays["X"].compute_chunk_sizes()  # to split the values of known length like X
    return arrays


class RowBlocks:
    """X, a Dask array or DataFrame, paired with its per-row values in blocks of whole rows.

    `per_row` holds Dask collections, arrays in memory, and numbers or None, which all blocks get.
    `arrays` must be computed in one graph, or their rows may not stay paired.
    """

    def __init__(self, X: Any, **per_row: Any) -> None:
        _check_features(X)
        self.n_columns = int(X.shape[1])
        self._encoder = None
        if is_encoded_table(X):
            self._encoder = X.encoder
            X = X.frame
        self._columns = list(X.columns) if is_dask_frame(X) else None
        vectors = {"X": X} | {
            name: value
            for name, value in per_row.items()
            if value is not None and not np.isscalar(value)
        }
        for name, value in vectors.items():
            if name != "y" and not (name == "X" and self._encoder):  # those may hold text
                check_declared_dtypes(value, name)
        vectors = _pair_rows(vectors)
        self.X = vectors.pop("X")
        self.lengths = self.X.chunks[0]
        self.lengths_known = not math.isnan(self.X.shape[0])
        self._row_offsets = np.cumsum([0, *self.lengths]).tolist()
        vectors = {name: self._match_chunks(value, name) for name, value in vectors.items()}
        self._per_row = per_row | vectors
        self.arrays = [self.X, *filter(is_dask, vectors.values())]

    def _match_chunks(self, value: Any, name: str) -> Any:
        if self.lengths_known and not (value.ndim and math.isnan(value.shape[0])):
            if value.shape[:1] != self.X.shape[:1]:
                raise ValueError(
                    f"{name} must have {self.X.shape[0]} rows to match X, got shape {value.shape}"
                )
            if isinstance(value, da.Array) and value.chunks[0] != self.lengths:
                value = value.rechunk({0: self.lengths})
        elif getattr(value, "numblocks", ())[:1] != (len(self.lengths),):
            raise ValueError(
                f"{name} does not have the {len(self.lengths)} blocks of X, and the lengths of "
                f"blocks are unknown. {PAIRING_ADVICE}. For Dask arrays, call compute_chunk_sizes()"
            )
        if isinstance(value, da.Array) and value.npartitions > len(self.lengths):
            value = value.rechunk(dict.fromkeys(range(1, value.ndim), -1))
        return value

    def _slice_block(self, value: Any, index: int) -> Any:
        if isinstance(value, da.Array):
            return TaskRef((value.name, index, *[0] * (value.ndim - 1)))
        if isinstance(value, np.ndarray):
            return value[self._row_offsets[index] : self._row_offsets[index + 1]].copy()
        return value

    def make_task(self, key: Any, index: int, function: Callable, *args: Any) -> Task:
        """The task calls `function(block_name, X, *per_row_values, *args)` on block `index`."""
        name = f"{'block' if self._columns is None else 'partition'} {index} of X"
        if self.lengths_known and self._row_offsets[index]:
            name += f" (its row 0 is row {self._row_offsets[index]})"
        shape = self.lengths[index], self.n_columns
        spec = _BlockSpec(name, shape, self._columns, tuple(self._per_row), self._encoder)
        chunks = List(*(TaskRef((self.X.name, index, k)) for k in range(self.X.numblocks[1])))
        per_row_values = List(
            *(self._slice_block(value, index) for value in self._per_row.values())
        )
        return Task(key, _call_on_block, function, spec, chunks, per_row_values, *args)
