"""Splits a text file into blocks of whole rows, so that threads can parse them independently."""

import codecs
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np

from fastlogit._io.errors import Option, OptionError

MAX_ROW_BYTES = 2**20
QUOTE = b'"'


class TextBlock(NamedTuple):
    text: bytes | bytearray  # UTF-8, not yet validated; it ends with `newline`
    first_line: int
    line_count: int
    newline: bytes


def count_bytes(text: bytes | bytearray, byte: bytes) -> int:
    """Ten times as fast as `bytes.count`, and it releases the GIL."""
    return int(np.count_nonzero(np.frombuffer(text, np.uint8) == ord(byte)))


def create_encoding_error(location: str, encoding: str, error: UnicodeError) -> OptionError:
    return OptionError(
        f"{location} is not {encoding} text ({getattr(error, 'reason', error)}); pass its ",
        Option("encoding"),
        ", such as cp1252 or utf-16",
    )


def _transcode(byte_chunks: Iterable[bytearray], encoding: str, source: str) -> Iterator[bytes]:
    try:
        yield from codecs.iterencode(codecs.iterdecode(map(bytes, byte_chunks), encoding), "utf-8")
    except UnicodeError as error:
        raise create_encoding_error(source, encoding, error) from None


def _find_last_row_end(text: bytearray, newline: bytes) -> int:
    """Return the end of the last line that is not inside quotes. `text` starts outside them."""
    line_end = text.rfind(newline) + 1
    if QUOTE not in text:
        return line_end
    end = line_end
    quote_count = count_bytes(text, QUOTE) - text.count(QUOTE, end)
    while quote_count % 2 and line_end - end < MAX_ROW_BYTES:
        line_start = text.rfind(newline, 0, text.rfind(QUOTE, 0, end)) + 1
        quote_count -= text.count(QUOTE, line_start, end)
        end = line_start
    # No row is that long, so the odd quote is a literal one, as in 5" disk, or is never closed.
    return end if line_end - end < MAX_ROW_BYTES else line_end


def split_into_blocks(
    byte_chunks: Iterable[bytearray], encoding: str, source: str
) -> Iterator[TextBlock]:
    """`byte_chunks` are the file's bytes, split at any position."""
    is_utf8 = codecs.lookup(encoding).name == "utf-8"
    pending = bytearray()
    first_line = 1
    newline = b""
    for byte_chunk in byte_chunks if is_utf8 else _transcode(byte_chunks, encoding, source):
        pending += byte_chunk
        if not newline:
            newline = b"\r" if b"\n" not in pending and b"\r" in pending[:-1] else b"\n"
            pending = pending.removeprefix(codecs.BOM_UTF8)
        if end := _find_last_row_end(pending, newline):
            text = pending
            pending = text[end:]
            del text[end:]
            line_count = count_bytes(text, newline)
            yield TextBlock(text, first_line, line_count, newline)
            first_line += line_count
        if len(pending) - pending.rfind(newline) > MAX_ROW_BYTES:
            raise ValueError(
                f"{source}, line {first_line}: a row is longer than {MAX_ROW_BYTES} bytes"
            )
    if pending:
        pending = pending.removesuffix(newline) + newline
        yield TextBlock(pending, first_line, count_bytes(pending, newline), newline)
