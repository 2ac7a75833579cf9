"""Fits `LogisticRegression` to files, with all rows in memory."""

from typing import Any, NamedTuple

import numpy as np
import scipy.sparse as sp

from fastlogit._estimators.regression import LogisticRegression
from fastlogit._io.chunks import CHUNK_BYTES
from fastlogit._jobs.batch_encoder import add_offsets
from fastlogit._jobs.inputs import DataInput
from fastlogit._jobs.labels import LabelCounter
from fastlogit._jobs.reporting import Reporter, show_reading_progress
from fastlogit._model_file.contents import ModelContents
from fastlogit._model_file.estimators import extract_contents


class ExactResult(NamedTuple):
    contents: ModelContents
    row_count: int
    iteration_count: int


def _concatenate_optional(arrays: list[Any]) -> Any:
    return None if arrays[0] is None else np.concatenate(arrays)


def fit_exact_model(
    parameters: dict[str, Any],
    data: DataInput,
    multiclass: bool,
    offset: float | None,
    reporter: Reporter,
) -> ExactResult:
    label_counter = LabelCounter(data.label_names, multiclass=multiclass)
    with show_reading_progress(reporter, data.files, data.read_chunks(CHUNK_BYTES)) as chunks:
        parts = [chunk.rows for chunk in label_counter.count_chunks(chunks)]
    label_counter.require_rows(data.files)
    label_counter.require_two_classes()
    reporter.print_note(f"classes: {label_counter.format_counts()}")
    width = max(1, parts[-1].X.shape[1])
    for part in parts:
        part.X.resize(part.X.shape[0], width)
    X = sp.vstack([part.X for part in parts])
    y = label_counter.decode_labels(_concatenate_optional([part.y for part in parts]))
    weight = _concatenate_optional([part.weight for part in parts])
    offsets = add_offsets(_concatenate_optional([part.offset for part in parts]), offset)
    parts.clear()
    model = LogisticRegression(**parameters).fit(X, y, sample_weight=weight, offset=offsets)
    model.classes_ = label_counter.get_classes()  # the same, with numbers as integers
    contents = extract_contents(model)
    data.store_options(contents)
    return ExactResult(contents, label_counter.row_count, int(np.max(model.n_iter_)))
