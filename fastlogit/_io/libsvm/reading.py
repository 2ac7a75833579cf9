"""`load_libsvm` and `iter_libsvm`, and the chunk reader behind them."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, Literal, overload

import numpy as np
import scipy.sparse as sp
from numpy.typing import DTypeLike

from fastlogit._io.chunks import CHUNK_BYTES, Chunk, Chunks, ParsedRows
from fastlogit._io.libsvm.blocks import read_blocks
from fastlogit._io.libsvm.collector import RowCollector
from fastlogit._io.libsvm.options import MAX_LINE_BYTES, ReadOptions
from fastlogit._io.libsvm.partitions import MAX_DROPPED_COLUMN
from fastlogit._io.shards import Shard, Sources, compute_total_size, find_shards
from fastlogit._validation.scalars import check_integer

_MIN_READ_BYTES = 2**16
_STREAM_READ_BYTES = 2**21


def read_all_rows(path: Sources, options: ReadOptions) -> ParsedRows:
    shards = find_shards(path)
    total_bytes = compute_total_size(shards)
    # The text buffer must stay small relative to the result.
    if total_bytes is None:
        read_size = _STREAM_READ_BYTES
    else:
        read_size = min(max(total_bytes // 16, _MIN_READ_BYTES), CHUNK_BYTES)
    collector = RowCollector(options, with_lines=False)
    for block in read_blocks(shards, read_size):
        collector.add_block(block, block.bytes_read / total_bytes if total_bytes else None)
    return collector.finalize()


def read_chunks(path: Sources, options: ReadOptions, chunk_bytes: int = CHUNK_BYTES) -> Chunks:
    """The chunk boundaries depend only on the text and `chunk_bytes`. No chunk is empty."""
    chunk_bytes = check_integer(chunk_bytes, "chunk_bytes", 1, MAX_LINE_BYTES)
    # This function is no generator, so that invalid arguments raise at the call.
    return _generate_chunks(find_shards(path), options, chunk_bytes)


def _generate_chunks(shards: list[Shard], options: ReadOptions, chunk_bytes: int) -> Chunks:
    total_bytes = compute_total_size(shards)
    width = 0
    for block in read_blocks(shards, chunk_bytes):
        collector = RowCollector(options, with_lines=True, min_width=width)
        collector.add_block(block, input_fraction=1)
        rows = collector.finalize()
        row_count, width = rows.X.shape
        if row_count:
            max_dropped_column = int(block.partition_table[:, MAX_DROPPED_COLUMN].max())
            yield Chunk(rows, block.source, block.bytes_read, total_bytes, max_dropped_column)


def _to_tuple(rows: ParsedRows) -> tuple[Any, ...]:
    return rows.X, rows.y, *(array for array in (rows.weight, rows.qid) if array is not None)


@overload
def load_libsvm(
    path: Sources,
    *,
    n_features: int | None = ...,
    one_based: bool = ...,
    hashed: bool = ...,
    drop_extra_columns: bool = ...,
    sum_duplicates: bool = ...,
    has_labels: Literal[True] = ...,
    has_weights: Literal[False] = ...,
    return_qid: Literal[False] = ...,
    dtype: DTypeLike = ...,
) -> tuple[sp.csr_array, np.ndarray]: ...


@overload
def load_libsvm(path: Sources, **options: Any) -> tuple[Any, ...]: ...


def load_libsvm(  # type: ignore[misc]
    path: Sources,
    *,
    n_features: int | None = None,
    one_based: bool = False,
    hashed: bool = False,
    drop_extra_columns: bool = False,
    sum_duplicates: bool = False,
    has_labels: bool = True,
    has_weights: bool = False,
    return_qid: bool = False,
    dtype: DTypeLike = np.float64,
) -> tuple[Any, ...]:
    r"""Read LIBSVM (SVMlight) text into a CSR array and a vector of labels.

    Parameters
    ----------
    path : str, path-like, binary file object, or a list of these
        The shards to read, in order. "-" is standard input. A file whose name ends in .gz, .bz2
        or .xz is decompressed.
    n_features : int, default=None
        The number of columns. By default, the smallest that fits the largest index.
    one_based : bool, default=False
        Whether index 1 is column 0, and index 0 an error. The base is never inferred.
    hashed : bool, default=False
        Whether indices are 64-bit ids to hash into `n_features` columns. Collisions are summed.
    drop_extra_columns : bool, default=False
        Whether to ignore entries past `n_features`, which are otherwise an error.
    sum_duplicates : bool, default=False
        Whether to sum the values of an index that a row repeats, which is otherwise an error.
    has_labels : bool, default=True
        Whether rows start with a label.
    has_weights : bool, default=False
        Whether rows start with ``label:weight``. A label alone has weight 1.
    return_qid : bool, default=False
        Whether to return each row's ``qid``, which every row must then have.
    dtype : {numpy.float64, numpy.float32}, default=numpy.float64
        The dtype of X.

    Returns
    -------
    X : scipy.sparse.csr_array of shape (n_samples, n_features)
        In canonical format: each row's columns are sorted and distinct.
    y : ndarray of shape (n_samples,) or None
        The labels as written, in float64. None if `has_labels` is False.
    sample_weight : ndarray of shape (n_samples,)
        Only if `has_weights` is True.
    qid : ndarray of shape (n_samples,)
        In int64. Only if `return_qid` is True.

    Raises
    ------
    ValueError
        For malformed text. The message has the file, the line and the token.

    See Also
    --------
    iter_libsvm : The same, a chunk at a time.

    Examples
    --------
    >>> import io
    >>> import fastlogit as fl
    >>> X, y = fl.load_libsvm(io.BytesIO(b"+1 1:0.5 3:2\n-1 2:1\n"), one_based=True)
    >>> X.toarray().tolist()
    [[0.5, 0.0, 2.0], [0.0, 1.0, 0.0]]
    >>> y.tolist()
    [1.0, -1.0]
    """
    options = ReadOptions(
        n_features=n_features,
        one_based=one_based,
        hashed=hashed,
        drop_extra_columns=drop_extra_columns,
        sum_duplicates=sum_duplicates,
        has_labels=has_labels,
        has_weights=has_weights,
        return_qid=return_qid,
        dtype=np.dtype(dtype).name,
    )
    return _to_tuple(read_all_rows(path, options))


def iter_libsvm(
    path: Sources, *, chunk_bytes: int = CHUNK_BYTES, **options: Any
) -> Iterator[tuple[Any, ...]]:
    r"""Read LIBSVM text a chunk at a time, in bounded memory.

    Parameters
    ----------
    path : str, path-like, binary file object, or a list of these
        As for `load_libsvm`.
    chunk_bytes : int, default=2**23
        A chunk has the rows whose lines end within the next `chunk_bytes` of one shard's text.
        At most 2**28.
    **options
        The keyword parameters of `load_libsvm`.

    Returns
    -------
    iterator of tuple
        For each chunk, what `load_libsvm` returns. No chunk is empty. Without `n_features`, X is
        as wide as the largest index so far needs.

    Examples
    --------
    >>> import io
    >>> import fastlogit as fl
    >>> text = io.BytesIO(b"1 0:1\n0 1:1\n1 4:1\n")
    >>> [X.shape for X, y in fl.iter_libsvm(text, chunk_bytes=12)]
    [(2, 2), (1, 5)]
    """
    chunks = read_chunks(path, ReadOptions(**options), chunk_bytes)
    return (_to_tuple(chunk.rows) for chunk in chunks)
