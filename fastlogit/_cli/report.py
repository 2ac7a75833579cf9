"""Progress on standard error, and results on standard output."""

import contextlib
import json
import math
import sys
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

_LOG_PROGRESS_SECONDS = 30


class ConsoleReporter:
    def __init__(self, is_quiet: bool) -> None:
        self._is_quiet = is_quiet

    def print_note(self, text: str) -> None:
        if self._is_quiet:
            return
        from fastlogit._console.progress import ProgressBar

        write = ProgressBar.write if sys.stderr.isatty() else print  # the first redraws every bar
        write(text, file=sys.stderr)

    @contextlib.contextmanager
    def show_progress(
        self, title: str, total: int | None, unit: str
    ) -> Iterator[Callable[[int], object]]:
        """A log file gets a bar only from a long task, and at long intervals."""
        if self._is_quiet:
            yield lambda count: None
            return
        from fastlogit._console.progress import ProgressBar

        delay = 0 if sys.stderr.isatty() else _LOG_PROGRESS_SECONDS
        with ProgressBar(
            desc=title,
            total=total,
            unit=unit,
            unit_scale=True,
            leave=False,
            delay=delay,
            mininterval=delay or 0.1,
            miniters=1,
        ) as bar:
            yield bar.update


def _to_json_value(value: Any) -> Any:
    """Strict JSON has no infinity or NaN, so they become strings."""
    if isinstance(value, np.ndarray | np.generic):
        value = value.tolist()
    if isinstance(value, dict):
        return {str(_to_json_value(key)): _to_json_value(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_to_json_value(item) for item in value]
    is_number = isinstance(value, int) or (isinstance(value, float) and math.isfinite(value))
    return value if is_number or value is None else str(value)


def _format_value(value: Any) -> str:
    if isinstance(value, dict):
        return ", ".join(f"{key}={item}" for key, item in value.items())
    if isinstance(value, list):
        return ", ".join(map(_format_value, value))
    if isinstance(value, str):
        return value if value.isprintable() else repr(value)
    return f"{value:.6g}" if isinstance(value, float) else str(value)


def print_result(result: dict[str, Any], as_json: bool) -> None:
    """None is an undefined value: null in JSON, and otherwise omitted."""
    result = _to_json_value(result)
    if as_json:
        print(json.dumps(result))
        return
    for name, value in result.items():
        if value is not None:
            print(f"{name.replace('_', ' ')}: {_format_value(value)}")
