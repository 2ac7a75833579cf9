"""Reads LIBSVM files into Dask arrays."""

from __future__ import annotations

import io
import itertools
import math
import os
from collections.abc import Iterable
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import scipy.sparse as sp

from fastlogit._dask.task_config import TaskConfig
from fastlogit._io.chunks import ParsedRows
from fastlogit._io.libsvm.options import ReadOptions
from fastlogit._io.libsvm.reading import read_all_rows, read_chunks
from fastlogit._io.shards import find_shards
from fastlogit._validation.scalars import check_integer

if TYPE_CHECKING:
    import dask.array as da

BLOCK_BYTES = 2**28


class _ByteRange(NamedTuple):
    """Both ends move forward to a line boundary when the range is read."""

    path: str
    file_size: int
    start: int
    length: int


def _split_into_ranges(path: Any, block_bytes: int) -> list[_ByteRange]:
    byte_ranges = []
    for shard in find_shards(path):
        if shard.size is None:
            raise ValueError(f"{shard.name} is not the path of a file, so workers cannot read it")
        range_count = 1 if shard.is_compressed else max(1, -(-shard.size // block_bytes))
        bounds = [shard.size * index // range_count for index in range(range_count + 1)]
        absolute_path = os.path.abspath(shard.name)
        for start, stop in itertools.pairwise(bounds):
            byte_ranges.append(_ByteRange(absolute_path, shard.size, start, stop - start))
    return byte_ranges


def _read_range(
    byte_range: _ByteRange, options: ReadOptions, config: TaskConfig, block_count: int
) -> ParsedRows:
    from fsspec.utils import read_block

    path, expected_size, start, length = byte_range
    # A lost block is read again, and must have the same rows.
    if (file_size := os.path.getsize(path)) != expected_size:
        raise ValueError(f"{path} has changed from {expected_size} to {file_size} bytes")
    with config.activate(block_count):
        if length == file_size:
            return read_all_rows(path, options)
        with open(path, "rb") as file:
            text = read_block(file, start, length, delimiter=b"\n")
        try:
            return read_all_rows(io.BytesIO(text), options)
        except ValueError as error:
            range_error = error
        for _ in read_chunks(path, options):  # raises the error with its line number in the file
            pass
        raise range_error


def _get_shape(rows: ParsedRows) -> tuple[int, int]:
    return rows.X.shape


def _pad_columns(rows: ParsedRows, n_columns: int) -> sp.csr_array:
    X = rows.X
    padded = sp.csr_array((X.data, X.indices, X.indptr), shape=(X.shape[0], n_columns))
    padded.has_canonical_format = True
    return padded


def load_libsvm_dask(
    path: str | os.PathLike | Iterable[str | os.PathLike],
    *,
    block_bytes: int = BLOCK_BYTES,
    persist: bool = True,
    **options: Any,
) -> tuple[da.Array | None, ...]:
    r"""Read LIBSVM files into Dask arrays, in parallel.

    Parameters
    ----------
    path : path-like or iterable of path-like
        The files, in row order. The client and the workers must see them under the same paths.
    block_bytes : int, default=2**28
        An uncompressed file that is larger is split at line feeds into blocks of about this many
        bytes at most. A compressed file is always one block.
    persist : bool, default=True
        If True, the workers read the files now and keep the rows in memory. If False, they read
        them whenever a result needs them; `n_features` is then required, and the number of rows
        is unknown.
    **options
        The keyword arguments of `load_libsvm`.

    Returns
    -------
    X : dask.array.Array of shape (n_samples, n_features)
        Its blocks are SciPy CSR arrays.
    y : dask.array.Array of shape (n_samples,) or None
        The float64 labels, or None with `has_labels=False`.
    sample_weight : dask.array.Array of shape (n_samples,)
        Returned only with `has_weights=True`.
    qid : dask.array.Array of shape (n_samples,)
        Returned only with `return_qid=True`.

    Raises
    ------
    ValueError
        If a line is malformed, or a file's size changes before one of its blocks is read.

    See Also
    --------
    load_libsvm : Reads the same files into the memory of this process.

    Examples
    --------
    >>> import pathlib, tempfile
    >>> import fastlogit as fl
    >>> with tempfile.TemporaryDirectory() as directory:
    ...     paths = [pathlib.Path(directory, name) for name in ("day1.svm", "day2.svm")]
    ...     _ = paths[0].write_text("+1 1:0.5 3:2\n-1 2:1\n")
    ...     _ = paths[1].write_text("-1 5:1\n")
    ...     X, y = fl.load_libsvm_dask(paths)
    >>> X.chunks
    ((2, 1), (6,))
    >>> y.compute()
    array([ 1., -1., -1.])
    """
    import dask
    import dask.array as da

    read_options = ReadOptions(**options)
    if not persist and read_options.n_features is None:
        raise ValueError("persist=False needs n_features, the number of columns")
    byte_ranges = _split_into_ranges(path, check_integer(block_bytes, "block_bytes", 1))
    # Bound with partial, since Dask would traverse the arguments in search of collections.
    read_range = partial(
        _read_range,
        options=read_options,
        config=TaskConfig.from_active_config(),
        block_count=len(byte_ranges),
    )
    blocks = [dask.delayed(partial(read_range, item), pure=False)() for item in byte_ranges]
    row_counts = (math.nan,) * len(blocks)
    n_columns = read_options.n_features
    if persist:
        blocks = dask.persist(*blocks)
        shapes = dask.compute(*map(dask.delayed(_get_shape), blocks))
        row_counts, column_counts = zip(*shapes, strict=True)
        n_columns = max(column_counts)

    def concatenate_blocks(values: Iterable[Any], meta: Any, *row_shape: Any) -> da.Array:
        return da.concatenate(
            [
                da.from_delayed(value, (row_count, *row_shape), meta=meta)
                for value, row_count in zip(values, row_counts, strict=True)
            ]
        )

    def concatenate_field(name: str, dtype: type) -> da.Array:
        return concatenate_blocks((getattr(block, name) for block in blocks), np.zeros(0, dtype))

    matrices = (dask.delayed(_pad_columns)(block, n_columns) for block in blocks)
    arrays = [
        concatenate_blocks(matrices, sp.csr_array((0, 0), dtype=read_options.dtype), n_columns),
        concatenate_field("y", np.float64) if read_options.has_labels else None,
    ]
    if read_options.has_weights:
        arrays.append(concatenate_field("weight", np.float64))
    if read_options.return_qid:
        arrays.append(concatenate_field("qid", np.int64))
    return tuple(arrays)
