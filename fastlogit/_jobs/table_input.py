"""CSV, TSV and Parquet files, encoded with a model's schema or with one inferred from them."""

import contextlib
import dataclasses
import math
from typing import Any

import numpy as np
import pyarrow as pa

from fastlogit._io.chunks import Chunk, Chunks, ParsedRows
from fastlogit._io.errors import Option, OptionError
from fastlogit._io.tables.options import ColumnRoles, TableOptions
from fastlogit._io.tables.reader import CHUNK_BYTES, TableChunk, TableReader
from fastlogit._jobs.reporting import Reporter
from fastlogit._model_file.contents import ModelContents
from fastlogit._tables.inference import EncoderSettings, infer_schema

_MIN_CHUNK_BYTES = 2**18  # a row must fit in a chunk


def _is_number(text: str) -> bool:
    with contextlib.suppress(ValueError):
        return text.lower() in ("true", "false") or math.isfinite(float(text))
    return False


def _require_same_encoding(requested: dict[str, Any], model: ModelContents) -> None:
    assert model.schema is not None
    stored = model.encoder_settings | {"n_features": model.schema.n_features}
    for name, value in requested.items():
        if value != stored.get(name):
            raise OptionError(
                Option(name), " conflicts with the model, whose encoding was fixed in training"
            )


class TableInput:
    def __init__(
        self,
        files: list[str],
        options: TableOptions,
        roles: ColumnRoles,
        encoder_settings: dict[str, Any],
        model: ModelContents | None,
        reporter: Reporter,
    ) -> None:
        """`encoder_settings` has the parameters of `TableEncoder` that the user set."""
        self.files = files
        self.label_names: list[str] = []
        self._label_codes: dict[str, int] = {}
        self._has_numeric_labels = False
        self._options = options
        self._roles = roles
        self._reader = TableReader(files, options, roles)
        if model is None:
            settings = EncoderSettings(**encoder_settings)
            self._schema = infer_schema(self._reader.read_sample(settings), settings)
            self._encoder_settings = dataclasses.asdict(settings)
            for line in self._schema.describe():
                reporter.print_note(line)
        else:
            assert model.schema is not None
            _require_same_encoding(encoder_settings, model)
            self._schema = model.schema
            self._encoder_settings = model.encoder_settings
        if roles.label in self._schema.column_names:
            raise OptionError(Option("label", roles.label), " is a feature of the model")
        self.n_features: int | None = self._schema.n_features

    def read_chunks(self, chunk_bytes: int) -> Chunks:
        return self._convert_chunks(self._reader, chunk_bytes)

    def read_validation_chunks(self, files: list[str], chunk_bytes: int) -> Chunks:
        return self._convert_chunks(TableReader(files, self._options, self._roles), chunk_bytes)

    def create_feature_check(self) -> None:
        """The reader reports a missing column."""

    def store_options(self, contents: ModelContents) -> None:
        contents.schema = self._schema
        contents.encoder_settings = self._encoder_settings
        roles = self._roles
        columns = {"label": roles.label, "weight": roles.weight, "offset": roles.offset}
        contents.attributes["table_columns_"] = columns

    def _convert_chunks(self, reader: TableReader, chunk_bytes: int) -> Chunks:
        chunk_bytes = min(max(chunk_bytes, _MIN_CHUNK_BYTES), CHUNK_BYTES)
        with contextlib.closing(reader.read_chunks(self._schema, chunk_bytes)) as chunks:
            for chunk in chunks:
                ids = pa.record_batch(chunk.ids, list(self._roles.ids)) if chunk.ids else None
                y = None if chunk.labels is None else self._encode_labels(chunk)
                rows = ParsedRows(
                    chunk.X, y, chunk.weight, lines=chunk.lines, offset=chunk.offset, ids=ids
                )
                yield Chunk(
                    rows,
                    chunk.source,
                    chunk.bytes_read,
                    chunk.total_bytes,
                    location_unit=chunk.unit,
                )

    def _encode_labels(self, chunk: TableChunk) -> np.ndarray:
        """Numbers as they are, and text as indices into `label_names`. A mix is an error."""
        labels = chunk.labels
        assert labels is not None
        if labels.numbers is not None:
            if self.label_names:
                raise ValueError(
                    f"{chunk.source}, {chunk.unit} {chunk.lines[0]}: label {labels.numbers[0]:g} "
                    f"is a number, but others are text, such as {self.label_names[0]!r:.60}"
                )
            self._has_numeric_labels = True
            return labels.numbers
        assert labels.names is not None and labels.codes is not None
        is_number = np.array(list(map(_is_number, labels.names)))
        if self._has_numeric_labels or is_number.any():
            row = is_number[labels.codes].argmin()
            raise ValueError(
                f"{chunk.source}, {chunk.unit} {chunk.lines[row]}: label "
                f"{labels.names[labels.codes[row]]!r:.60} is text, but others are numbers"
            )
        for name in labels.names:
            if name not in self._label_codes:
                self._label_codes[name] = len(self.label_names)
                self.label_names.append(name)
        return np.array([self._label_codes[name] for name in labels.names], np.float64)[
            labels.codes
        ]
