"""Reads chunks on a background thread, so that parsing overlaps training."""

import collections
import contextlib
import contextvars
from concurrent.futures import Future, ThreadPoolExecutor

import numpy as np

from fastlogit._io.buffer import omit_if_all_ones
from fastlogit._io.chunks import Chunk, Chunks

_MAX_QUEUE_LENGTH = 1024


def _read_compact_chunk(chunks: Chunks) -> Chunk | None:
    """If all values of the next chunk are 1, they are stored as one broadcast value."""
    chunk = next(chunks, None)
    if chunk is not None and not omit_if_all_ones(chunk.rows.X.data).size:
        chunk.rows.X.data = np.broadcast_to(1.0, chunk.rows.X.data.shape)
    return chunk


def _count_bytes(chunk: Chunk) -> int:
    X, *row_arrays = chunk.rows
    arrays = [X.data, X.indices, X.indptr, *row_arrays]
    return sum(array.nbytes for array in arrays if array is not None and array.strides[0])


def prefetch_chunks(chunks: Chunks, max_bytes: int) -> Chunks:
    """Yield the same chunks, reading ahead as many of the largest so far as fit in `max_bytes`."""
    context = contextvars.copy_context()  # it has the backend and the thread count
    executor = ThreadPoolExecutor(1, "fastlogit-reader")
    queue: collections.deque[Future[Chunk | None]] = collections.deque()
    max_chunk_bytes = 1
    with contextlib.closing(chunks):
        try:
            # Loading the kernels imports modules, which is safest on the calling thread.
            chunk = _read_compact_chunk(chunks)
            while chunk is not None:
                max_chunk_bytes = max(max_chunk_bytes, _count_bytes(chunk))
                queue_length = min(max(max_bytes // max_chunk_bytes, 1), _MAX_QUEUE_LENGTH)
                while len(queue) < queue_length:
                    queue.append(executor.submit(context.run, _read_compact_chunk, chunks))
                yield chunk
                chunk = queue.popleft().result()
        finally:
            executor.shutdown(cancel_futures=True)
