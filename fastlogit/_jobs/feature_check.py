"""Checks that the indices in a job's files refer to the features of its model.

A model saved from Python does not store whether its files start at index 0 or 1. Unless an option
says so, the files must show that index i is column i. A shift is never applied without the option.
"""

import itertools
from collections.abc import Iterable, Iterator
from typing import NoReturn

import numpy as np

from fastlogit._io.chunks import Chunk
from fastlogit._io.errors import Option, OptionError
from fastlogit._model_file.contents import ModelContents

# A frequent index in an untrained column is evidence against an index base. A rare one is not: it
# may be a new feature.
_MIN_INDEX_FREQUENCY = 8  # within one chunk
_EVIDENCE_RATIO = 4  # by which the entries that favor base 0 must exceed those that favor base 1


def find_trained_columns(model: ModelContents) -> np.ndarray:
    """Return a mask of the columns that training may have seen.

    A column that it never saw has zero coefficients. With an L1 penalty others do too, so then, as
    for a model with no nonzero coefficient, every column counts.
    """
    column_count = model.attributes["n_features_in_"]
    features = model.rows[1:][model.weights[1:].any(axis=1)] - 1
    l1_ratio = model.attributes.get("l1_ratio_", model.settings.get("l1_ratio"))
    if np.any(l1_ratio) or model.settings.get("penalty") == "l1" or not features.size:
        return np.broadcast_to(True, column_count)
    is_trained = np.zeros(column_count, bool)  # untouched pages occupy no memory
    is_trained[features] = True
    return is_trained


def _select_model_columns(chunk: Chunk, column_count: int) -> np.ndarray:
    columns = chunk.rows.X.indices
    return columns if chunk.rows.X.shape[1] <= column_count else columns[columns < column_count]


def get_max_column(chunk: Chunk) -> int:
    """Return the largest column in the text, whether dropped or not, or -1 if it has no entry."""
    return chunk.max_dropped_column or int(chunk.rows.X.indices.max(initial=-1))


def raise_disjoint_features_error(source: str | Option) -> NoReturn:
    raise OptionError(
        source,
        " shares no feature with the model: none of its indices is a column that the model was "
        "trained on. Check the file, and whether ",
        Option("one_based", True),
        " or ",
        Option("hashed", True),
        " applies",
    )


def _count_frequent_entries(columns: np.ndarray) -> int:
    frequencies = np.unique(columns, return_counts=True)[1]
    return int(frequencies[frequencies >= _MIN_INDEX_FREQUENCY].sum())


class _IndexBaseEvidence:
    """Accumulates what files that are read as zero-based show about that reading."""

    def __init__(self, is_trained: np.ndarray, is_confirmed: bool) -> None:
        self.is_confirmed = is_confirmed
        self._is_trained = is_trained
        self._max_column = -1
        self._zero_based_count = 0  # entries that are in a trained column only as they were read
        self._one_based_count = 0  # entries that would be in one only after a shift
        # As when `load_libsvm` read the one-based training file with its default options.
        self._only_column_zero_is_untrained = not is_trained[0] and is_trained[1:].all()

    def add_chunk(self, chunk: Chunk) -> None:
        if self.is_confirmed:
            return
        column_count = self._is_trained.size
        columns = _select_model_columns(chunk, column_count)
        as_read = self._is_trained[columns]
        shifted = self._is_trained[columns - 1]
        self._zero_based_count += _count_frequent_entries(columns[as_read & ~shifted])
        self._one_based_count += _count_frequent_entries(columns[shifted & ~as_read])
        self._max_column = max(self._max_column, get_max_column(chunk))
        threshold = _EVIDENCE_RATIO * self._one_based_count
        matches_model = self._only_column_zero_is_untrained or self._zero_based_count > threshold
        ends_like_one_based = self._max_column == column_count
        has_index_zero = not columns.all()
        self.is_confirmed = has_index_zero or (matches_model and not ends_like_one_based)

    def require_confirmed(self) -> None:
        if not self.is_confirmed and self._max_column >= 0:
            raise OptionError(
                "the model was saved from Python and does not store its index base. The files have "
                f"no index 0, their largest index is {self._max_column}, and the model has "
                f"{self._is_trained.size} columns. Pass ",
                Option("one_based", True),
                " if index 1 is the model's first column, or ",
                Option("zero_based", True),
                " if index 0 is",
            )


class FeatureCheck:
    def __init__(self, is_trained: np.ndarray, is_base_known: bool) -> None:
        """`is_trained` is the result of `find_trained_columns`."""
        self._is_trained = is_trained
        self._evidence = _IndexBaseEvidence(is_trained, is_base_known)
        self._shares_feature = False

    @property
    def has_passed(self) -> bool:
        """Whether no later chunk can invalidate those that `check_chunks` has yielded."""
        return self._shares_feature and self._evidence.is_confirmed

    def check_chunks(self, chunks: Iterable[Chunk]) -> Iterator[Chunk]:
        """Yield the chunks. A file with no entries passes, as its rows need only the intercept."""
        for source, source_chunks in itertools.groupby(chunks, lambda chunk: chunk.source):
            self._shares_feature = False
            has_entries = False
            for chunk in source_chunks:
                self._evidence.add_chunk(chunk)
                if not self._shares_feature:
                    columns = _select_model_columns(chunk, self._is_trained.size)
                    self._shares_feature = bool(self._is_trained[columns].any())
                    has_entries |= get_max_column(chunk) >= 0
                yield chunk
            if has_entries and not self._shares_feature:
                raise_disjoint_features_error(source)
        self._evidence.require_confirmed()
