"""The validation rows, which are parsed before training so that an error shows early."""

from collections import defaultdict
from collections.abc import Iterable

import numpy as np

from fastlogit._io.buffer import RowSlice
from fastlogit._io.errors import Option, OptionError
from fastlogit._io.spill import SpillFile
from fastlogit._jobs.feature_check import get_max_column
from fastlogit._jobs.inputs import DataInput
from fastlogit._jobs.labels import LabelCounter
from fastlogit._jobs.reporting import Reporter, show_reading_progress


class ValidationRows:
    def __init__(
        self,
        files: list[str],
        data: DataInput,
        chunk_bytes: int,
        spill_file: SpillFile,
        reporter: Reporter,
    ) -> None:
        self.spill_file = spill_file
        self.label_counter = LabelCounter(data.label_names, multiclass=True)
        self._segments_by_file: dict[str, list[int]] = defaultdict(list)  # those with entries
        all_chunks = data.read_validation_chunks(files, chunk_bytes)
        with show_reading_progress(reporter, files, all_chunks) as chunks:
            for chunk in self.label_counter.count_chunks(chunks):
                if get_max_column(chunk) >= 0:
                    self._segments_by_file[chunk.source].append(len(spill_file))
                spill_file.append(RowSlice.from_chunk(chunk))
        self.label_counter.require_rows(files)
        if not any(weight.any() or not weight.size for _, weight in spill_file.read_labels()):
            raise OptionError("every row of ", Option("validation"), " has weight 0")

    def find_disjoint_file(
        self, training_indices: Iterable[np.ndarray], width: int, is_pretrained: np.ndarray
    ) -> str | None:
        """A file with no entry in a column of the training rows or of the mask `is_pretrained`."""
        is_trained = np.zeros(width, bool)  # untouched pages occupy no memory
        for indices in training_indices:
            is_trained[indices] = True

        def shares_feature(segment_index: int) -> bool:
            indices = self.spill_file.read_slice(segment_index).indices
            masks = is_trained, is_pretrained
            return any(mask[indices[indices < mask.size]].any() for mask in masks)

        for name, segment_indices in self._segments_by_file.items():
            if not any(map(shares_feature, segment_indices)):
                return name
        return None
