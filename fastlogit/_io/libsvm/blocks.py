"""Reads shards into one reused buffer, a block of complete lines at a time."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from fastlogit._io.libsvm import partitions
from fastlogit._io.libsvm.options import MAX_LINE_BYTES
from fastlogit._io.shards import Shard


class Block(NamedTuple):
    text: np.ndarray  # the buffer, which the next block overwrites
    partition_table: np.ndarray
    source: str
    first_line: int  # 1-based, in its shard
    bytes_read: int  # of all shards, before decompression


def _find_last_line_end(buffer: bytearray, start: int, stop: int) -> int:
    """The end of the last line that ends in buffer[start:stop], or 0."""
    after_lf = buffer.rfind(b"\n", start, stop) + 1
    # A CR counts only once the next byte has been read, since that may be its LF.
    return max(after_lf, buffer.rfind(b"\r", max(after_lf, start - 1), max(stop - 1, 0)) + 1)


def read_blocks(
    shards: list[Shard], read_size: int, max_line_bytes: int = MAX_LINE_BYTES
) -> Iterator[Block]:
    """Each block has the lines that end within the next `read_size` bytes of one shard's text."""
    buffer = bytearray()
    bytes_before = 0
    for shard in shards:
        carry_size = 0  # the bytes of an incomplete line at the start of the buffer
        line = 1
        is_at_end = False
        with shard.open():
            while not is_at_end:
                if carry_size > max_line_bytes:
                    raise ValueError(
                        f"{shard.name}, line {line}: the line is longer than the limit of "
                        f"{max_line_bytes} bytes"
                    )
                if len(buffer) < carry_size + read_size + partitions.PADDING:
                    capacity = 2 * carry_size + read_size + read_size // 16 + partitions.PADDING
                    larger = bytearray(capacity)
                    memoryview(larger)[:carry_size] = memoryview(buffer)[:carry_size]
                    buffer = larger
                    text = np.frombuffer(buffer, np.uint8)
                filled = carry_size + shard.read_into(text[carry_size : carry_size + read_size])
                is_at_end = filled < carry_size + read_size
                if is_at_end and filled and buffer[filled - 1] != partitions.LF:
                    buffer[filled] = partitions.LF
                    filled += 1
                block_size = _find_last_line_end(buffer, carry_size, filled)
                carry_size = filled - block_size
                if block_size:
                    table = partitions.partition_text(text, block_size)
                    yield Block(text, table, shard.name, line, bytes_before + shard.position)
                    line += int(table[:, partitions.LINE_COUNT].sum())
                    text[:carry_size] = text[block_size:filled]
        bytes_before += shard.position
