"""A stream for diagnostics, whose failure must not abort the work that they describe."""

import contextlib
from typing import Any, TextIO


class BestEffortStream:
    """Forwards text to `stream`, and discards it if that is None, closed, full or a broken pipe."""

    def __init__(self, stream: TextIO | None) -> None:
        self._stream = stream

    def _forward_call(self, method_name: str, *arguments: Any) -> Any:
        if self._stream is not None:
            with contextlib.suppress(OSError, ValueError):  # a closed file raises ValueError
                return getattr(self._stream, method_name)(*arguments)
        return None

    def write(self, text: str) -> int:
        self._forward_call("write", text)
        return len(text)

    def flush(self) -> None:
        self._forward_call("flush")

    def isatty(self) -> bool:
        return bool(self._forward_call("isatty"))

    def __getattr__(self, name: str) -> Any:
        """Such as `encoding` and `fileno`, from which tqdm chooses its characters and width."""
        return getattr(self._stream, name)
