"""Decompresses every stream of a gzip, bzip2 or xz file, and rejects any other bytes in it."""

import bz2
import functools
import gzip
import io
import itertools
import lzma
import zlib
from collections.abc import Callable
from typing import Any

COMPRESSED_SUFFIXES = (".gz", ".bz2", ".xz")
DECOMPRESSION_ERRORS = (EOFError, OSError, zlib.error, lzma.LZMAError)
_INPUT_BYTES = 2**16
_XZ_PADDING_MULTIPLE = 4


class _MultiStreamReader(io.RawIOBase):
    """Runs one standard-library decompressor for each of a file's concatenated streams.

    `bz2.open` and `lzma.open` treat an error at the start of a later stream as the end of the file.
    """

    def __init__(
        self, file: io.BufferedReader, create_decompressor: Callable[[], Any], allow_padding: bool
    ) -> None:
        self._input_blocks = iter(functools.partial(file.read, _INPUT_BYTES), b"")
        self._create_decompressor = create_decompressor
        self._allow_padding = allow_padding
        self._decompressor = create_decompressor()

    def readinto(self, buffer: Any) -> int:
        output = b""
        while not output and self._decompressor is not None:
            compressed = b""
            if self._decompressor.eof:
                compressed = self._find_next_stream()
                self._decompressor = self._create_decompressor() if compressed else None
            elif self._decompressor.needs_input:
                compressed = next(self._input_blocks, b"")
                if not compressed:
                    raise EOFError("the file ends before the end-of-stream marker")
            if self._decompressor is not None:
                output = self._decompressor.decompress(compressed, len(buffer))
        buffer[: len(output)] = output
        return len(output)

    def _find_next_stream(self) -> bytes:
        """Return the first bytes of the next stream, or no bytes at the end of the file."""
        padding_size = 0
        for block in itertools.chain([self._decompressor.unused_data], self._input_blocks):
            compressed = block.lstrip(b"\0") if self._allow_padding else block
            padding_size += len(block) - len(compressed)
            if compressed:
                break
        if padding_size % _XZ_PADDING_MULTIPLE:
            raise OSError(
                f"the stream padding has {padding_size} bytes, "
                f"expected a multiple of {_XZ_PADDING_MULTIPLE}"
            )
        return compressed


def open_decompressed(file: io.BufferedReader, suffix: str) -> io.IOBase:
    """Return a reader of the text in `file`, whose name has one of COMPRESSED_SUFFIXES."""
    if not file.peek(1):  # `gzip` would read this as a file with no text
        raise EOFError("the file is empty")
    if suffix == ".gz":
        return gzip.GzipFile(fileobj=file)
    if suffix == ".bz2":
        return _MultiStreamReader(file, bz2.BZ2Decompressor, allow_padding=False)
    create_decompressor = functools.partial(lzma.LZMADecompressor, lzma.FORMAT_XZ)
    return _MultiStreamReader(file, create_decompressor, allow_padding=True)
