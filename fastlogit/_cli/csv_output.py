"""Writes predictions as CSV, after the id columns of their rows."""

import csv
import io
import re
from typing import IO

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from fastlogit._jobs.scoring import ScoringJob

# A spreadsheet evaluates such a cell as a formula, unless an apostrophe precedes it.
_FORMULA_START = r"^(?:[\t\r]|\s*[=+\-@])"
_SIGNED_NUMBER = r"^[+-]\d+(?:\.\d+)?$"  # harmless, and an apostrophe would break joins


def _escape_formulas(values: pa.Array) -> pa.Array:
    escaped = pc.replace_substring_regex(values, _FORMULA_START, r"'\0")
    return pc.if_else(pc.match_substring_regex(values, _SIGNED_NUMBER), values, escaped)


def _format_header(names: list[str]) -> bytes:
    text = io.StringIO()
    escaped = (re.sub(_FORMULA_START, r"'\g<0>", name) for name in names)
    csv.writer(text, quoting=csv.QUOTE_ALL, lineterminator="\n").writerow(escaped)
    return text.getvalue().encode()


def _to_arrow(values: np.ndarray) -> pa.Array:
    """`pyarrow.array` would import pandas."""
    buffer = pa.py_buffer(np.ascontiguousarray(values))
    return pa.Array.from_buffers(pa.float64(), values.size, [None, buffer])


def write_predictions(job: ScoringJob, id_names: list[str], output: IO[bytes]) -> None:
    first_class = 1 if len(job.classes) == 2 else 0
    names = [*id_names, *(f"probability_{label}" for label in job.classes[first_class:].tolist())]
    header = _format_header(names)
    options = pyarrow.csv.WriteOptions(include_header=False)
    for batch in job.read_batches():
        probabilities = job.predict_proba(batch)[:, first_class:]
        columns = [*map(_escape_formulas, batch.rows.ids.columns), *map(_to_arrow, probabilities.T)]
        text = pa.BufferOutputStream()
        pyarrow.csv.write_csv(pa.record_batch(columns, names), text, options)
        output.write(header)  # with the first rows, so that an error before them writes nothing
        output.write(text.getvalue())
        output.flush()
        header = b""
    output.write(header)
