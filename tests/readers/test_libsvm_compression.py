"""Every stream of a compressed file is read, and invalid bytes raise, in every reader."""

import bz2
import gzip
import io
import lzma
import os
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import pytest

import fastlogit as fl
from fastlogit._io.decompression import open_decompressed

TEXT = b"1 1:0.5\n0 2:1\n" * 50
STREAMS = {".gz": gzip.compress(TEXT), ".bz2": bz2.compress(TEXT), ".xz": lzma.compress(TEXT)}


@pytest.fixture(params=["load_libsvm", "iter_libsvm", "load_libsvm_dask"])
def count_rows(request, tmp_path):
    """Writes a file with this suffix and content, and returns the number of rows read from it."""

    def write_and_count(suffix, content):
        path = tmp_path / f"rows{suffix}"
        path.write_bytes(content)
        if request.param == "iter_libsvm":
            return sum(len(y) for _, y in fl.iter_libsvm(path, chunk_bytes=300))
        if request.param == "load_libsvm":
            return len(fl.load_libsvm(path)[1])
        pytest.importorskip("dask.array")
        with pytest.importorskip("dask").config.set(scheduler="synchronous"):
            return len(fl.load_libsvm_dask(path, block_bytes=300)[1].compute())

    return write_and_count


def flip_bit(content, index):
    return content[:index] + bytes([content[index] ^ 16]) + content[index + 1 :]


CONCATENATED = {
    ".xz": b"".join(
        [STREAMS[".xz"], bytes(4), STREAMS[".xz"], lzma.compress(b""), bytes(400)]
        + [STREAMS[".xz"], bytes(8)]
    ),
    ".bz2": b"".join([STREAMS[".bz2"], bz2.compress(b""), STREAMS[".bz2"] * 2]),
}


@pytest.mark.parametrize("suffix", CONCATENATED)
def test_concatenated_streams_are_read(count_rows, suffix):
    assert count_rows(suffix, CONCATENATED[suffix]) == 300


@pytest.mark.parametrize("suffix", CONCATENATED)
def test_stream_boundaries_may_fall_anywhere_in_a_read(suffix):
    class ShortReader(io.BufferedReader):
        def read(self, size):
            return super().read(min(size, read_size))

    for read_size in 1, 7, len(STREAMS[suffix]):  # noqa: B007
        file = ShortReader(io.BytesIO(CONCATENATED[suffix]))
        assert open_decompressed(file, suffix).read() == TEXT * 3


@pytest.mark.parametrize("suffix", STREAMS)
def test_invalid_later_stream_raises(count_rows, suffix):
    stream = STREAMS[suffix]
    for tail in (flip_bit(stream, 0), flip_bit(stream, 20), stream[:1], stream[:-1], TEXT):
        with pytest.raises(ValueError, match=f"rows{suffix} cannot be decompressed"):
            count_rows(suffix, stream + tail)


@pytest.mark.parametrize("suffix, padding_size", [(".xz", 3), (".xz", 5), (".bz2", 4)])
def test_invalid_padding_raises(count_rows, suffix, padding_size):
    for tail in (b"", STREAMS[suffix]):
        with pytest.raises(ValueError, match=f"rows{suffix} cannot be decompressed"):
            count_rows(suffix, STREAMS[suffix] + bytes(padding_size) + tail)


@pytest.mark.parametrize("suffix, module", [(".gz", gzip), (".bz2", bz2), (".xz", lzma)])
def test_empty_file_raises_but_empty_stream_has_no_rows(count_rows, suffix, module):
    with pytest.raises(ValueError, match=f"rows{suffix} cannot be decompressed: the file is empty"):
        count_rows(suffix, b"")
    assert count_rows(suffix, module.compress(b"")) == 0


def test_hash_sign_inside_token_raises(count_rows):
    with pytest.raises(ValueError, match="rows.svm, line 101: '1:1.#INF' contains '#'"):
        count_rows(".svm", TEXT + b"1 1:1.#INF 2:1\n")


@pytest.mark.skipif(not hasattr(os, "mkfifo"), reason="needs named pipes")
@pytest.mark.parametrize("suffix", STREAMS)
def test_named_pipe_is_decompressed(tmp_path, suffix):
    path = tmp_path / f"pipe{suffix}"
    os.mkfifo(path)
    with ThreadPoolExecutor(1) as writer:
        writer.submit(path.write_bytes, STREAMS[suffix] * 2)
        assert len(fl.load_libsvm(path)[1]) == 200


def test_decompression_memory_is_bounded(tmp_path):
    path = tmp_path / "rows.xz"
    path.write_bytes(lzma.compress((b"1".ljust(999) + b"\n") * 10_000, preset=0))
    next(fl.iter_libsvm(path, chunk_bytes=2**18))  # compiles the parser
    tracemalloc.start()
    try:
        row_count = sum(len(y) for _, y in fl.iter_libsvm(path, chunk_bytes=2**18))
        peak_bytes = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert row_count == 10_000
    assert peak_bytes < 4 * 2**20
