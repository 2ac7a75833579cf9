"""Errors whose messages name options, which Python and the command line spell differently."""

from collections.abc import Callable
from typing import Any, NamedTuple


class Option(NamedTuple):
    """A reference to a keyword parameter in an error message, with its value unless None."""

    name: str
    value: Any = None

    def format_as_keyword(self) -> str:
        return self.name if self.value is None else f"{self.name}={self.value!r}"


class OptionError(ValueError):
    """Its arguments are the parts of its message: strings and `Option` references."""

    def format_message(self, format_option: Callable[[Option], str]) -> str:
        return "".join(
            format_option(part) if isinstance(part, Option) else part for part in self.args
        )

    def __str__(self) -> str:
        return self.format_message(Option.format_as_keyword)


class LibsvmSyntaxError(OptionError):
    """A line is not valid LIBSVM text under the given options."""


class SpillFileError(OSError):
    """The temporary file cannot be created or written. `filename` is its directory."""


def create_no_rows_error(sources: list[str]) -> ValueError:
    return ValueError(f"there are no rows in {', '.join(sources):.200}")
