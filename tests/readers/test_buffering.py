"""The row buffer, the temporary file and prefetching return every row unchanged."""

import io
import threading

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import fastlogit as fl
from fastlogit._backends.contract import ABSENT
from fastlogit._io.buffer import BYTES_PER_ENTRY, ROW_COST, RowBuffer, RowSlice
from fastlogit._io.libsvm.options import ReadOptions
from fastlogit._io.libsvm.reading import read_chunks
from fastlogit._io.prefetch import prefetch_chunks
from fastlogit._io.spill import SpillFile, shuffle_rows


@pytest.mark.parametrize("seed", range(6))
def test_spill_file_returns_every_row_once_an_epoch(tmp_path, seed):
    """With empty rows, rows longer than the buffer, and runs of ones among other values."""
    rng = np.random.default_rng(seed)
    lines = []
    for row in range(300):
        columns = rng.permutation(200)[: rng.choice([0, 2, 9, 150], p=[0.3, 0.4, 0.28, 0.02])]
        value = 1 if row // 40 % 3 else row / 7
        lines.append(f"{row}:{row % 5} " + " ".join(f"{column}:{value}" for column in columns))
    path = tmp_path / "a.svm"
    path.write_text("\n".join(lines))
    X, _, weight = fl.load_libsvm(path, n_features=200, has_weights=True)
    chunks = (
        chunk._replace(rows=chunk.rows._replace(offset=-chunk.rows.y))
        for chunk in read_chunks(path, ReadOptions(has_weights=True), 100 * 4**seed)
    )
    buffer = RowBuffer(BYTES_PER_ENTRY * 120)
    seen = []
    with SpillFile(tmp_path, max_slices=3 if seed % 2 else 256) as spill_file:
        for rows, _ in buffer.fill_from_chunks(chunks):
            assert rows.X.nnz + ROW_COST * rows.y.size <= 120 or rows.y.size == 1
            spill_file.append(shuffle_rows(rows, rng))
        for slices in [*spill_file.plan_batches(rng), *spill_file.plan_batches(None)]:
            rows = buffer.gather_slices(slices)
            indices = rows.y.astype(int).tolist()
            seen += indices
            rows.X.resize(len(indices), 200)
            assert_array_equal(rows.X.toarray(), X[indices].toarray())
            assert_array_equal(rows.weight, weight[indices])
            assert_array_equal(rows.offset, -rows.y)
    assert sorted(seen[:300]) == sorted(seen[300:]) == list(range(300))


def test_buffer_of_empty_rows():
    empty_rows = RowSlice(np.zeros(3, np.int32), np.empty(0, np.int32), ABSENT, np.ones(2))
    assert RowBuffer(0).gather_slices([empty_rows]).X.toarray().tolist() == [[0], [0]]


def test_prefetching_keeps_the_rows_and_raises_errors_in_order():
    text = b"1 1:1\n" * 300 + b"0 2:3\n" * 700
    chunks = prefetch_chunks(read_chunks(io.BytesIO(text), ReadOptions(), 600), 10**4)
    ((rows, _),) = RowBuffer(2**20).fill_from_chunks(chunks)
    assert rows.X.toarray().tolist() == [[0, 1, 0]] * 300 + [[0, 0, 3]] * 700
    chunks = prefetch_chunks(read_chunks(io.BytesIO(text + b"x"), ReadOptions(), 600), 10**6)
    assert sum(next(chunks).rows.y.size for _ in range(10)) == 1000
    with pytest.raises(ValueError, match="line 1001"):
        next(chunks)


def test_prefetching_is_bounded_and_uses_the_callers_config():
    """Each chunk has 100 rows and takes 2,404 bytes, as its values are all 1."""
    thread_counts = []
    is_queue_full = threading.Event()

    def record_chunks():
        for chunk in read_chunks(io.BytesIO(b"1 1:1\n" * 1000), ReadOptions(), 600):
            thread_counts.append(fl.get_config()["threads"])
            if len(thread_counts) == 4:
                is_queue_full.set()
            yield chunk

    with fl.config_context(threads=3):
        chunks = prefetch_chunks(record_chunks(), 3 * 2404)
        next(chunks)
        assert is_queue_full.wait(600)
        chunks.close()
    assert thread_counts == [3] * 4
