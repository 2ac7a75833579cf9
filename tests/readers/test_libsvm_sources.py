"""The reader's sources, its chunks and its memory use."""

import bz2
import gzip
import io
import lzma
import os
import subprocess
import sys
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import scipy.sparse as sp
from numpy.testing import assert_array_equal

import fastlogit as fl
from fastlogit._io.libsvm.blocks import read_blocks
from fastlogit._io.libsvm.collector import compute_indptr
from fastlogit._io.libsvm.options import ReadOptions
from fastlogit._io.libsvm.reading import read_chunks
from fastlogit._io.shards import find_shards

TEXT = b"1 1:1 2:0.5\n0 3:2\n"
EXPECTED = [[0, 1, 0.5, 0], [0, 0, 0, 2]]
COMPRESS = {".gz": gzip.compress, ".GZ": gzip.compress, ".bz2": bz2.compress, ".xz": lzma.compress}


def write_file(path, content):
    path.write_bytes(content)
    return path


@pytest.fixture(scope="module")
def large_file(tmp_path_factory):
    """A file of many blocks, partitions and comment lines, with its X and y."""
    rng = np.random.default_rng(0)
    X = sp.random_array((3000, 5000), density=0.004, format="csr", random_state=rng)
    y = rng.integers(0, 2, 3000)
    lines = []
    for label, start, stop in zip(y, X.indptr, X.indptr[1:], strict=False):
        entries = [f"{X.indices[k]}:{X.data[k]}" for k in rng.permutation(range(start, stop))]
        lines.append(f"{label} qid:1 {' '.join(entries)}\r\n" + "#\n" * label)
    path = write_file(tmp_path_factory.mktemp("libsvm") / "large.svm", "".join(lines).encode() * 12)
    return path, sp.vstack([X] * 12), np.tile(y, 12)


def assert_same_rows(X, y, expected_X, expected_y):
    assert X.shape == expected_X.shape
    for part in ("indptr", "indices", "data"):
        assert_array_equal(getattr(X, part), getattr(expected_X, part))
    assert_array_equal(y, expected_y)


@pytest.mark.parametrize("suffix", COMPRESS)
def test_compressed_file_is_read(tmp_path, suffix):
    two_members = COMPRESS[suffix](TEXT[:5]) + COMPRESS[suffix](TEXT[5:])
    X, _ = fl.load_libsvm(write_file(tmp_path / f"a.svm{suffix}", two_members))
    assert X.toarray().tolist() == EXPECTED


@pytest.mark.parametrize("suffix", COMPRESS)
def test_corrupt_or_misnamed_archive_raises(tmp_path, suffix):
    compressed = COMPRESS[suffix](TEXT)
    for content in (compressed[:-6], compressed[:12] + b"\xff" * 8 + compressed[20:], TEXT):
        with pytest.raises(ValueError, match=f"a{suffix} cannot be decompressed"):
            fl.load_libsvm(write_file(tmp_path / f"a{suffix}", content))
    with pytest.raises(ValueError, match=r"line 1: .* name ends in \.gz, \.bz2 or \.xz"):
        fl.load_libsvm(write_file(tmp_path / "a.svm", compressed))


@pytest.mark.parametrize("encoding", ["utf-16", "utf-16-le", "utf-16-be"])
def test_other_encodings_are_rejected(encoding):
    with pytest.raises(ValueError, match="line 1: .* is not ASCII or UTF-8 text"):
        fl.load_libsvm(io.BytesIO(TEXT.decode().encode(encoding)))


def test_shards_share_one_base_and_count_their_own_lines(tmp_path):
    shards = [
        str(write_file(tmp_path / "a", b"1 1:1")),
        write_file(tmp_path / "empty", b""),
        write_file(tmp_path / "b.gz", gzip.compress(b"\xef\xbb\xbf0 0:2 2:3\n")),
    ]
    stream = io.BytesIO(b"1 1:4")
    X, y = fl.load_libsvm(iter([*shards, stream]))
    assert X.toarray().tolist() == [[0, 1, 0], [2, 0, 3], [0, 4, 0]] and y.tolist() == [1, 0, 1]
    assert not stream.closed
    with pytest.raises(ValueError, match="bad, line 2: 'x'"):
        fl.load_libsvm([*shards, write_file(tmp_path / "bad", b"1\nx\n")])


@pytest.mark.parametrize("read", [fl.load_libsvm, fl.iter_libsvm])
def test_invalid_sources_are_rejected_before_any_reading(tmp_path, read):
    with pytest.raises(FileNotFoundError, match="absent"):
        read([write_file(tmp_path / "bad", b"x"), tmp_path / "absent"])
    with pytest.raises(IsADirectoryError, match=tmp_path.name):
        read([tmp_path / "bad", tmp_path])
    with pytest.raises(ValueError, match="no files"):
        read(tmp_path.glob("*.svm"))
    for source in (io.StringIO("1 1:1"), TEXT, 0, None):
        with pytest.raises(TypeError, match="binary mode"):
            read(source)


def test_standard_input_and_short_reads(monkeypatch):
    class ShortReader(io.BytesIO):
        def readinto(self, buffer):
            return super().readinto(buffer[:3])

    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(ShortReader(TEXT)))
    assert fl.load_libsvm("-")[0].toarray().tolist() == EXPECTED
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(ShortReader(TEXT + b"x")))
    with pytest.raises(ValueError, match="standard input, line 3"):
        fl.load_libsvm("-")


@pytest.mark.skipif(not hasattr(os, "mkfifo"), reason="needs named pipes")
def test_named_pipe(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    with ThreadPoolExecutor(1) as writer:
        writer.submit(write_file, tmp_path / "pipe", TEXT)
        assert fl.load_libsvm(tmp_path / "pipe")[0].toarray().tolist() == EXPECTED


def test_line_past_the_limit_raises_before_it_is_read():
    def read_all_blocks(stream):
        return list(read_blocks(find_shards(stream), read_size=10, max_line_bytes=1000))

    assert len(read_all_blocks(io.BytesIO(b"1".ljust(999) + b"\n"))) == 1
    stream = io.BytesIO(b"1\n" + b" " * 100_000)
    with pytest.raises(ValueError, match="line 2: the line is longer than the limit of 1000"):
        read_all_blocks(stream)
    assert stream.tell() < 1100


def test_threads_give_the_same_result(large_file, backend):
    path, X, y = large_file
    assert_same_rows(*fl.load_libsvm(path), X, y)
    assert_same_rows(*fl.load_libsvm(io.BytesIO(path.read_bytes())), X, y)
    Xs, ys = zip(*fl.iter_libsvm(path, n_features=5000), strict=True)
    assert_same_rows(sp.vstack(Xs), np.concatenate(ys), X, y)


def test_concurrent_callers(large_file):
    path, X, y = large_file
    with ThreadPoolExecutor(3) as callers:
        for result in callers.map(fl.load_libsvm, [path] * 3):
            assert_same_rows(*result, X, y)


def test_threads_report_the_first_error(large_file, tmp_path, backend):
    lines = large_file[0].read_bytes().splitlines()
    lines[40_000::50] = [b"bad"] * len(lines[40_000::50])
    with pytest.raises(ValueError, match="line 40001: 'bad'"):
        fl.load_libsvm(write_file(tmp_path / "a", b"\n".join(lines)))


def test_file_truncated_during_reading(large_file, tmp_path, backend):
    text = large_file[0].read_bytes()
    chunks = fl.iter_libsvm(write_file(tmp_path / "a", text))
    os.truncate(tmp_path / "a", len(text) // 12)
    assert_array_equal(np.concatenate([y for _, y in chunks]), large_file[2][:3000])


def test_unrepresentative_prefix(tmp_path):
    """The size of the result is estimated from what has been read."""
    comments = b"# nothing\n" * 100_000
    lines = b"1 1:2 3:4\n" * 100_000
    for text in (lines[:10] + comments + lines[10:], lines + comments):
        for name, content in {"a": text, "a.gz": gzip.compress(text)}.items():
            X, y = fl.load_libsvm(write_file(tmp_path / name, content))
            assert X.data.tolist() == [2, 4] * 100_000 and y.sum() == 100_000


def test_indptr_has_64_bits_past_the_int32_range():
    indptr = compute_indptr(np.array([0, 2**31 - 1, 5], np.int32), nnz=2**31 + 4)
    assert indptr.tolist() == [0, 2**31 - 1, 2**31 + 4]


def test_chunks_are_bounded_and_their_width_grows():
    text = b"1 1:1\n0 5:1\n# no rows here\n1 2:1\n1 0:1 1:1 2:1 3:1 7:1\n0"
    chunks = list(fl.iter_libsvm(io.BytesIO(text), chunk_bytes=6))
    assert [X.shape for X, _ in chunks] == [(1, 2), (1, 6), (1, 6), (2, 8)]
    assert [y.tolist() for _, y in chunks] == [[1], [0], [1], [1, 0]]
    chunks = fl.iter_libsvm(io.BytesIO(text), chunk_bytes=12, n_features=9, has_weights=True)
    assert [(X.shape, len(weight)) for X, _, weight in chunks] == [
        ((2, 9), 2),
        ((1, 9), 1),
        ((2, 9), 2),
    ]
    with pytest.raises(ValueError, match="chunk_bytes must be"):
        fl.iter_libsvm(io.BytesIO(text), chunk_bytes=0)


def test_chunks_report_their_location(tmp_path):
    plain = write_file(tmp_path / "a", b"1\n\n0\n# 4\n1\n")
    compressed = write_file(tmp_path / "b.gz", gzip.compress(b"\n1\n"))
    chunks = list(read_chunks([plain, compressed], ReadOptions(), chunk_bytes=6))
    total = 11 + compressed.stat().st_size
    assert [(chunk.rows.lines.tolist(), *chunk[1:4]) for chunk in chunks] == [
        ([1, 3], str(plain), 6, total),
        ([5], str(plain), 11, total),
        ([2], str(compressed), total, total),
    ]
    chunks = read_chunks([plain, io.BytesIO(TEXT)], ReadOptions())
    assert [chunk[2:4] for chunk in chunks] == [(11, None), (11 + len(TEXT), None)]


@pytest.mark.parametrize(
    "text, expected", [(b"1 2:1", 0), (b"1 3:1", 2), (b"1 9223372036854775807:1\n0 4:1", 2**63 - 2)]
)
def test_chunk_reports_max_dropped_column(text, expected):
    options = ReadOptions(n_features=2, one_based=True, drop_extra_columns=True)
    (chunk,) = read_chunks(io.BytesIO(text), options)
    assert chunk.max_dropped_column == expected


def test_chunks_take_bounded_memory(large_file):
    next(fl.iter_libsvm(large_file[0], chunk_bytes=2**20))  # compiles
    tracemalloc.start()
    try:
        row_count = sum(len(y) for _, y in fl.iter_libsvm(large_file[0], chunk_bytes=2**20))
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert row_count == len(large_file[2]) and peak < 4 * 2**20


PEAK_MEMORY_SCRIPT = """
import os, re, sys
from pathlib import Path
import fastlogit as fl

def read_status_bytes(field):
    return 1024 * int(re.search(field + r":\\s*(\\d+)", Path("/proc/self/status").read_text())[1])

next(fl.iter_libsvm(sys.argv[1], chunk_bytes=2**20))  # loads the compiled code
for path in sys.argv[1:]:
    Path("/proc/self/clear_refs").write_text("5")
    before = read_status_bytes("VmRSS")
    X, y = fl.load_libsvm(path)
    result_bytes = sum(array.nbytes for array in (X.data, X.indices, X.indptr, y))
    print((read_status_bytes("VmHWM") - before) / result_bytes)
    del X, y
"""


@pytest.mark.slow
@pytest.mark.skipif(not os.access("/proc/self/clear_refs", os.W_OK), reason="needs Linux's /proc")
def test_peak_memory_is_near_the_size_of_the_result(tmp_path):
    """For unsorted one-hot rows, for labels alone, and for long values from a pipe."""

    def repeat_line(line):
        return line * (60_000_000 // (12 + 12 * line.count(b":")))

    one_hot_line = b"1" + b"".join(b" %d:1" % (1000 - k) for k in range(30)) + b"\n"
    paths = [
        write_file(tmp_path / "one_hot", repeat_line(one_hot_line)),
        write_file(tmp_path / "labels", repeat_line(b"1\n")),
    ]
    ratios = subprocess.check_output(
        [sys.executable, "-c", PEAK_MEMORY_SCRIPT, *paths, "-"],
        input=repeat_line(b"1 5:0.12345678901234567 6:0.12345678901234567\n"),
        cwd=Path(fl.__file__).parents[1],
        # A fixed threshold, so that glibc does not keep one case's memory for the next.
        env=os.environ | {"MALLOC_MMAP_THRESHOLD_": str(2**17)},
    ).split()
    for path in paths:
        path.unlink()
    assert len(ratios) == 3 and all(0.8 < float(ratio) <= 1.5 for ratio in ratios)
