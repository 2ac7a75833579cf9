"""Reads the columns that are not features: labels, weights, offsets and ids."""

import sys
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from fastlogit._io.tables.batches import Batch
from fastlogit._tables.columns import convert_to_text, parse_numbers


class Labels(NamedTuple):
    """Either `numbers`, if all labels are numbers, or the distinct `names` and each row's index."""

    numbers: np.ndarray | None = None
    names: list[str] | None = None
    codes: np.ndarray | None = None


def _check_cells(batch: Batch, name: str, is_valid: np.ndarray, expected: str) -> None:
    if not is_valid.all():
        row = int(is_valid.argmin())
        value = batch.table[name][row].as_py()
        raise ValueError(
            f"{batch.format_location(row)}: column {name!r} has "
            f"{'no value' if value in (None, '') else f'{value!r:.80}'}, expected {expected}"
        )


def read_labels(batch: Batch, name: str) -> Labels:
    numbers, is_text = parse_numbers(batch.table[name], name)
    is_valid = is_text | (np.abs(numbers) < sys.float_info.max)
    expected = "a label; '-', '?', 'NA', 'None' and the like are missing values, not class names"
    _check_cells(batch, name, is_valid, expected)
    if not is_text.any():
        return Labels(numbers)
    import pyarrow.compute

    texts = pyarrow.compute.utf8_trim_whitespace(read_texts(batch, name)).dictionary_encode()
    codes = np.frombuffer(texts.indices.buffers()[1], np.int32, len(texts))
    return Labels(names=texts.dictionary.to_pylist(), codes=codes)


def read_offsets(batch: Batch, name: str) -> np.ndarray:
    numbers = parse_numbers(batch.table[name], name).values
    _check_cells(batch, name, np.abs(numbers) < sys.float_info.max, "a finite number")
    return numbers


def read_weights(batch: Batch, name: str) -> np.ndarray:
    numbers = parse_numbers(batch.table[name], name).values
    is_valid = (numbers >= 0) & (numbers < sys.float_info.max)
    _check_cells(batch, name, is_valid, "a finite weight that is not negative")
    return numbers


def read_texts(batch: Batch, name: str) -> pa.StringArray:
    """A null becomes an empty string."""
    texts = pa.concat_arrays(convert_to_text(batch.table[name], name).chunks)
    return texts.fill_null("") if texts.null_count else texts
