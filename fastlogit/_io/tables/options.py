"""How tables are read. It does not import PyArrow."""

import codecs
import dataclasses
import os
from collections.abc import Sequence
from typing import NamedTuple

from fastlogit._io.decompression import COMPRESSED_SUFFIXES
from fastlogit._io.errors import Option, OptionError

TABLE_SUFFIXES = (".csv", ".tsv", ".tab", ".parquet", ".pq")


def is_table_path(path: str | os.PathLike) -> bool:
    stem, suffix = os.path.splitext(os.fsdecode(path).lower())
    if suffix in COMPRESSED_SUFFIXES:
        suffix = os.path.splitext(stem)[1]
    return suffix in TABLE_SUFFIXES


@dataclasses.dataclass(frozen=True)
class TableOptions:
    """For text files. Parquet ignores them."""

    separator: str | None = None  # None detects it
    header: bool | None = None  # without one, the columns are column_1, column_2 and so on
    column_names: Sequence[str] | None = None  # for a file that has no header
    decimal: str = "."
    encoding: str = "utf-8"

    def __post_init__(self) -> None:
        separator = self.separator
        if separator is not None and (len(separator.encode()) != 1 or separator in '"\r\n\0'):
            raise OptionError(
                Option("separator"),
                f" must be one ASCII character, not a quote or a line break, got {separator!r}",
            )
        if self.decimal not in (".", ","):
            raise OptionError(Option("decimal"), f" must be '.' or ',', got {self.decimal!r}")
        try:
            "".encode(codecs.lookup(self.encoding).name)
        except LookupError:
            raise OptionError(Option("encoding", self.encoding), " is no text encoding") from None


class ColumnRoles(NamedTuple):
    """The columns that are not features."""

    label: str | None = None
    weight: str | None = None
    offset: str | None = None
    ids: tuple[str, ...] = ()

    def get_names(self) -> list[str]:
        names = self.label, self.weight, self.offset, *self.ids
        return [name for name in names if name is not None]
