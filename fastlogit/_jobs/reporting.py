"""How a job reports its progress to a front end."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Protocol

from fastlogit._io.chunks import Chunk, Chunks
from fastlogit._io.shards import compute_total_size, find_shards


class Reporter(Protocol):
    def print_note(self, text: str) -> None: ...

    def show_progress(
        self, title: str, total: int | None, unit: str
    ) -> contextlib.AbstractContextManager[Callable[[int], object]]:
        """The context's value is a function that adds to the completed count."""


@contextlib.contextmanager
def show_reading_progress(
    reporter: Reporter, files: list[str], chunks: Chunks
) -> Iterator[Iterator[Chunk]]:
    """Provide the chunks of `files` with a progress bar, and close them on exit."""

    def count_bytes(advance: Callable[[int], object]) -> Iterator[Chunk]:
        bytes_read = 0
        for chunk in chunks:
            yield chunk
            advance(chunk.bytes_read - bytes_read)
            bytes_read = chunk.bytes_read

    total_bytes = compute_total_size(find_shards(files))
    with contextlib.closing(chunks), reporter.show_progress("reading", total_bytes, "B") as advance:
        yield count_bytes(advance)
