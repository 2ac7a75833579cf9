"""Counts the classes as rows are read, and reports the line of an invalid label."""

from collections import Counter
from collections.abc import Iterable, Iterator

import numpy as np

from fastlogit._io.chunks import Chunk
from fastlogit._io.errors import Option, OptionError, create_no_rows_error

MAX_CLASSES = 10_000
_SOFT_LABEL = 0.5  # the key of every label strictly between 0 and 1
_MAX_LISTED_CLASSES = 12


class LabelCounter:
    def __init__(
        self, label_names: list[str], classes: np.ndarray | None = None, multiclass: bool = False
    ) -> None:
        """`label_names` is that of the input. With a model's `classes`, other labels are errors."""
        self._label_names = label_names
        self._model_classes = classes
        self._multiclass = multiclass
        self._counts: Counter[float] = Counter()
        self._first_occurrences: dict[float, str] = {}  # such as "day1.svm, line 7: label 2"

    @property
    def row_count(self) -> int:
        return self._counts.total()

    def count_chunks(self, chunks: Iterable[Chunk]) -> Iterator[Chunk]:
        """Yield the chunks."""
        for chunk in chunks:
            self._count_chunk(chunk)
            yield chunk

    def decode_labels(self, y: np.ndarray) -> np.ndarray:
        """The labels of a chunk, as in the files: numbers or text."""
        return np.array(self._label_names)[y.astype(np.intp)] if self._label_names else y

    def _format_label(self, label: float) -> str:
        return f"{self._label_names[int(label)]!r:.60}" if self._label_names else f"{label:.16g}"

    def _count_chunk(self, chunk: Chunk) -> None:
        y = np.asarray(chunk.rows.y)
        if len(self._counts) == 2:  # the usual case: no label is new
            known_counts = {label: int(np.count_nonzero(y == label)) for label in self._counts}
            if sum(known_counts.values()) == y.size:
                self._counts.update(known_counts)
                return
        is_integer = (y == np.floor(y)) & (np.abs(y) < 2**53)
        is_invalid = ~is_integer & ((y < 0) | (y > 1))
        if is_invalid.any():
            row = is_invalid.argmax()
            raise ValueError(
                f"{chunk.format_location(row)}: label {y[row]} is neither a class, which is an "
                "integer of up to 15 digits, nor a soft label from 0 to 1"
            )
        keys = np.where(is_integer, y + 0.0, _SOFT_LABEL)  # adding 0 turns -0 into 0
        labels, counts = np.unique(keys, return_counts=True)
        self._counts.update(dict(zip(labels.tolist(), counts.tolist(), strict=True)))
        if len(self._counts) > len(self._first_occurrences):
            for row in np.sort(np.unique(keys, return_index=True)[1]):
                occurrence = f"{chunk.format_location(row)}: label {self._format_label(y[row])}"
                self._first_occurrences.setdefault(keys[row], occurrence)
            self._check_classes()

    def _check_classes(self) -> None:
        occurrences = self._first_occurrences
        if self._model_classes is not None:
            self.require_subset_of(self._model_classes)
        elif _SOFT_LABEL in self._counts:
            if others := self._counts.keys() - {0, 1, _SOFT_LABEL}:
                raise ValueError(
                    f"{occurrences[_SOFT_LABEL]} is a soft label, so all labels must be from 0 "
                    f"to 1; but see {occurrences[min(others)]}"
                )
        elif len(self._counts) > 2 and not self._multiclass:
            rarest = min(reversed(occurrences), key=self._counts.__getitem__)
            raise OptionError(
                f"{occurrences[rarest]} is the rarest of more than two classes: "
                f"{self.format_counts()}. Correct the labels, or pass ",
                Option("multiclass", True),
            )
        elif len(self._counts) > MAX_CLASSES:
            raise ValueError(f"the labels have more than the limit of {MAX_CLASSES} classes")

    def require_subset_of(self, classes: np.ndarray) -> None:
        """Where labels are numbers, 0 and 1 represent two classes that are text."""
        allowed = set(classes.tolist())
        if classes.dtype.kind not in "fiub" and len(classes) == 2 and not self._label_names:
            allowed = {0, 1}
        for key, occurrence in self._first_occurrences.items():
            label = self._label_names[int(key)] if self._label_names else key
            if label not in allowed and not (label == _SOFT_LABEL and allowed == {0, 1}):
                raise ValueError(
                    f"{occurrence} is not among the model's classes, {sorted(allowed)!r:.200}"
                )

    def get_classes(self) -> np.ndarray:
        if self._model_classes is not None:
            return self._model_classes
        keys = [0, 1] if _SOFT_LABEL in self._counts else list(self._counts)
        return np.sort(self.decode_labels(np.array(keys, np.int64)))

    def require_rows(self, files: list[str]) -> None:
        if not self.row_count:
            raise create_no_rows_error(files)

    def require_two_classes(self) -> None:
        if len(self.get_classes()) < 2:
            raise ValueError(f"training needs two classes, but found only {self.format_counts()}")

    def format_counts(self) -> str:
        keys = sorted(self._counts, key=self._format_label if self._label_names else float)
        descriptions = []
        for key in keys[:_MAX_LISTED_CLASSES]:
            name = "soft labels" if key == _SOFT_LABEL else self._format_label(key)
            count = self._counts[key]
            descriptions.append(f"{name} ({count:,} {'row' if count == 1 else 'rows'})")
        omitted_count = len(keys) - _MAX_LISTED_CLASSES
        return ", ".join(descriptions) + (f" and {omitted_count} more" if omitted_count > 0 else "")
