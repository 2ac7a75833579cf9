"""Applies a model to files, a batch of rows at a time."""

from collections.abc import Iterator

import numpy as np

from fastlogit._exceptions import NonFiniteValueError
from fastlogit._functions import targets
from fastlogit._functions.metrics import MetricsAccumulator
from fastlogit._functions.probabilities import convert_to_probabilities
from fastlogit._io.chunks import CHUNK_BYTES, Chunk
from fastlogit._jobs.batch_encoder import add_offsets
from fastlogit._jobs.inputs import DataInput
from fastlogit._jobs.labels import LabelCounter
from fastlogit._jobs.reporting import Reporter, show_reading_progress
from fastlogit._model_file.contents import ModelContents
from fastlogit._serving.predictor import Predictor

MAX_BATCH_OUTPUTS = 2**19  # rows times classes


class ScoringJob:
    def __init__(
        self, model: ModelContents, data: DataInput, offset: float | None, reporter: Reporter
    ) -> None:
        self._predictor = Predictor(model)
        self._data = data
        self._offset = offset
        self._reporter = reporter
        self._feature_check = data.create_feature_check()
        self.classes: np.ndarray = self._predictor.classes_

    @property
    def has_valid_features(self) -> bool:
        """Whether no later row can show that the batches so far do not match the model."""
        return self._feature_check is None or self._feature_check.has_passed

    def read_batches(self) -> Iterator[Chunk]:
        max_row_count = max(MAX_BATCH_OUTPUTS // len(self.classes), 1)
        all_chunks = self._data.read_chunks(CHUNK_BYTES)
        with show_reading_progress(self._reporter, self._data.files, all_chunks) as chunks:
            if self._feature_check is not None:
                chunks = self._feature_check.check_chunks(chunks)
            for chunk in chunks:
                yield from chunk.split(max_row_count)

    def _compute_logits(self, batch: Chunk) -> np.ndarray:
        """An overflow is an error that names its line. Parsed values are always finite."""
        X = batch.rows.X
        offset = add_offsets(batch.rows.offset, self._offset)
        try:
            logits = self._predictor.decision_function(X, offset=offset)
        except NonFiniteValueError:
            row = X.indptr.searchsorted(np.abs(X.data).argmax(), "right") - 1
        else:
            if (is_finite := np.isfinite(logits)).all():
                return logits
            row = (~is_finite).nonzero()[0][0]
        location = batch.format_location(row)
        raise ValueError(f"{location}: the values are so large that the logit overflows")

    def predict_proba(self, batch: Chunk) -> np.ndarray:
        return convert_to_probabilities(self._compute_logits(batch))

    def accumulate_metrics(self) -> MetricsAccumulator:
        accumulator = MetricsAccumulator(len(self.classes))
        label_counter = LabelCounter(self._data.label_names, self.classes)
        for batch in label_counter.count_chunks(self.read_batches()):
            labels = label_counter.decode_labels(np.asarray(batch.rows.y))
            logits = self._compute_logits(batch)
            accumulator.add_batch(
                targets.encode_labels(labels, self.classes), logits, batch.rows.weight
            )
        label_counter.require_rows(self._data.files)
        return accumulator
