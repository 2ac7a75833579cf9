"""The files and streams to read: their names, their sizes and their decompressed bytes."""

import contextlib
import errno
import io
import os
import stat
import sys
from collections.abc import Iterable, Iterator
from typing import IO, Any, TypeAlias

import numpy as np

from fastlogit._config import get_active_config
from fastlogit._io.decompression import (
    COMPRESSED_SUFFIXES,
    DECOMPRESSION_ERRORS,
    open_decompressed,
)
from fastlogit._io.libsvm.intrinsics import pread
from fastlogit._jit.decorators import parallel_kernel
from fastlogit._jit.intrinsics import Pointer, offset_pointer

Source: TypeAlias = str | os.PathLike | IO[bytes] | io.IOBase
Sources: TypeAlias = Source | Iterable[Source]

_READ_BYTES = 2**18  # per call, as a decompressor allocates a copy of that size
_BYTES_PER_WORK_UNIT = 8


@parallel_kernel
def _read_ranges(
    start: int, stop: int, descriptor: int, file_offset: int, buffer: Pointer
) -> tuple[int]:
    return (pread(descriptor, offset_pointer(buffer, start), stop - start, file_offset + start),)


class Shard:
    """One source. `size` and `position` count bytes before decompression.

    Only a regular file has a size.
    """

    def __init__(self, source: Any) -> None:
        self.size: int | None = None
        self.position = 0
        self.is_compressed = False
        self._caller_stream: Any = None
        if isinstance(source, str) and source == "-":
            if sys.stdin is None:
                raise ValueError("standard input is closed")
            self.name = "standard input"
            self._caller_stream = sys.stdin.buffer
        elif isinstance(source, str | os.PathLike):
            self.name = os.fsdecode(source)
            status = os.stat(source)
            if stat.S_ISDIR(status.st_mode):
                raise IsADirectoryError(errno.EISDIR, os.strerror(errno.EISDIR), self.name)
            self.size = status.st_size if stat.S_ISREG(status.st_mode) else None
            self._suffix = os.path.splitext(self.name)[1].lower()
            self.is_compressed = self._suffix in COMPRESSED_SUFFIXES
        elif hasattr(source, "readinto"):
            self.name = str(getattr(source, "name", "") or "the stream")
            self._caller_stream = source
        else:
            raise TypeError(
                "path must be a path, '-', a file opened in binary mode, or a list of these, "
                f"got {type(source).__name__}"
            )

    @contextlib.contextmanager
    def open(self) -> Iterator[None]:
        """A stream that the caller passed stays open."""
        with contextlib.ExitStack() as stack:
            self._file: Any = self._caller_stream or stack.enter_context(open(self.name, "rb"))
            self._text_file = self._file
            if self.is_compressed:
                with self._name_source_in_errors():
                    decompressed = open_decompressed(self._file, self._suffix)
                    self._text_file = stack.enter_context(decompressed)
            yield

    @contextlib.contextmanager
    def _name_source_in_errors(self) -> Iterator[None]:
        try:
            yield
        except DECOMPRESSION_ERRORS as error:
            if not self.is_compressed or getattr(error, "errno", None):
                error.add_note(f"while reading {self.name}")
                raise
            raise ValueError(f"{self.name} cannot be decompressed: {error}") from None

    def read_into(self, buffer: np.ndarray) -> int:
        """Return the number of bytes read, which is short only at the end of the text."""
        filled = self._read_in_parallel(buffer)
        read_size = _READ_BYTES if self.is_compressed or self._caller_stream else len(buffer)
        with self._name_source_in_errors():
            while filled < len(buffer):
                byte_count = self._text_file.readinto(buffer[filled : filled + read_size].data)
                if byte_count == 0:
                    break
                filled += byte_count
        self.position = self.position + filled if self.size is None else self._file.tell()
        return filled

    def _read_in_parallel(self, buffer: np.ndarray) -> int:
        """Copying from the page cache on one thread would leave the other threads idle."""
        if self.size is None or self.is_compressed or not hasattr(os, "pread"):
            return 0
        config = get_active_config()
        byte_count = min(len(buffer), self.size - self.position)
        work = byte_count // _BYTES_PER_WORK_UNIT
        if config.choose_partition_count(work) == 1:
            return 0
        result = config.run_kernel(
            work, _read_ranges, byte_count, _READ_BYTES, self._file.fileno(), self.position, buffer
        )
        if result.total != byte_count:
            return 0  # a serial read then raises the error, or finds the file's new end
        self._file.seek(self.position + byte_count)
        return byte_count


def find_shards(path: Sources) -> list[Shard]:
    """Stat every file now, so that a missing one is reported before any is read."""
    is_list = isinstance(path, Iterable) and not (
        isinstance(path, str | bytes | os.PathLike) or hasattr(path, "read")
    )
    shards = [Shard(source) for source in (path if is_list else [path])]  # type: ignore[union-attr]
    if not shards:
        raise ValueError("path is an empty list: there are no files to read")
    return shards


def compute_total_size(shards: list[Shard]) -> int | None:
    """None if a shard is a stream."""
    sizes = [shard.size for shard in shards if shard.size is not None]
    return sum(sizes) if len(sizes) == len(shards) else None


def is_stream(path: str) -> bool:
    """Whether `path` can be read only once, as standard input and pipes can."""
    return path == "-" or not os.path.isfile(path)
