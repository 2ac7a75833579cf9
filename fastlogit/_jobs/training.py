"""Feeds files to the training loop in bounded memory, from one of three batch sources.

Rows that fit in the buffer stay there. A single pass over more trains on each buffer as it is read,
and restarts if a buffer differs from the earlier ones. All else goes through a temporary file.
"""

import contextlib
import dataclasses
import functools
import itertools
from collections.abc import Generator, Iterable, Iterator
from typing import NamedTuple

import numpy as np

from fastlogit._config import get_active_config
from fastlogit._estimators.stochastic_settings import parse_stopping_rule
from fastlogit._io.buffer import BufferedRows, RowBuffer, choose_chunk_bytes
from fastlogit._io.errors import Option
from fastlogit._io.prefetch import prefetch_chunks
from fastlogit._io.shards import is_stream
from fastlogit._io.sources import OrderedRowsError, SpillSource, StreamSource
from fastlogit._io.spill import SpillFile, shuffle_rows
from fastlogit._jobs.batch_encoder import BatchEncoder
from fastlogit._jobs.checkpoints import Checkpointer
from fastlogit._jobs.feature_check import find_trained_columns, raise_disjoint_features_error
from fastlogit._jobs.inputs import DataInput
from fastlogit._jobs.labels import LabelCounter
from fastlogit._jobs.models import JobModel, ModelSpec
from fastlogit._jobs.observer import JobObserver, restore_progress
from fastlogit._jobs.reporting import Reporter, show_reading_progress
from fastlogit._jobs.validation import ValidationRows
from fastlogit._model_file.contents import ModelContents, read_model
from fastlogit._sgd.loop import Progress, TrainingLoop
from fastlogit._sgd.sources import BatchSource, MemorySource, Totals, apply_half_life

SEGMENT_STREAM, EPOCH_STREAM = range(2)  # of random numbers
# Of the buffer's memory, for chunks that are read ahead. It holds a full buffer of one-hot rows.
PREFETCH_FRACTION = 1 / 6


@dataclasses.dataclass(frozen=True)
class TrainingConfig:
    buffer_bytes: int
    temporary_directory: str
    multiclass: bool = False
    offset: float | None = None
    validation_files: list[str] = dataclasses.field(default_factory=list)
    validation_offset: float | None = None  # None for `offset`


class TrainingResult(NamedTuple):
    contents: ModelContents
    progress: Progress
    row_count: int
    alpha: float
    has_converged: bool


@dataclasses.dataclass
class TrainingJob:
    """Trains one model. `run` can be called once."""

    spec: ModelSpec
    data: DataInput
    config: TrainingConfig
    checkpointer: Checkpointer
    reporter: Reporter

    def __post_init__(self) -> None:
        self._temporary_files = contextlib.ExitStack()
        self._buffer = RowBuffer(self.config.buffer_bytes, self.data.n_features)
        self._chunk_bytes = choose_chunk_bytes(self.config.buffer_bytes)
        self._has_stream = any(map(is_stream, self.data.files))
        self._validation: ValidationRows | None = None

    def run(self) -> TrainingResult:
        model = self.spec.create_model()
        progress = Progress(replaces_rows=self.spec.initial_path is None)
        # Multiclass labels, balanced weights and the factors' penalty need the totals beforehand.
        may_stream = (
            model.max_iter == 1
            and not (self.config.multiclass or model._has_factors)
            and model.class_weight != "balanced"
            and not self._has_stream
        )
        self._initial_classes = vars(model).get("classes_")
        if checkpoint := self.checkpointer.load(self.reporter):
            model = JobModel.from_contents(checkpoint[0], self.checkpointer.path)
            may_stream = checkpoint[1]["is_stream"]
            progress = restore_progress(model, checkpoint[1], bool(self.config.validation_files))
            position = f"epoch {progress.epoch + 1}, buffer {progress.batch + 1}"
            self.reporter.print_note(f"resuming in {position}")
        del checkpoint
        with self._temporary_files:
            if files := self.config.validation_files:
                self._validation = ValidationRows(
                    files, self.data, self._chunk_bytes, self._create_spill_file(), self.reporter
                )
            with contextlib.suppress(OrderedRowsError):
                return self._train_model(model, progress, may_stream)
            del model  # so that two feature tables are never in memory
            progress = Progress(progress.replaces_rows)
            return self._train_model(self.spec.create_model(), progress, may_stream=False)

    def _create_spill_file(self, half_life: float | None = None) -> SpillFile:
        spill_file = SpillFile(self.config.temporary_directory, half_life)
        return self._temporary_files.enter_context(spill_file)

    def _train_model(self, model: JobModel, progress: Progress, may_stream: bool) -> TrainingResult:
        self._label_counter = LabelCounter(
            self.data.label_names, self._initial_classes, self.config.multiclass
        )
        self._width = vars(model).get("n_features_in_", 1)
        with contextlib.closing(self._fill_buffers()) as buffers:
            source, encoder = self._open_source(model, buffers, may_stream, progress.is_started)
            resume = model._has_state()
            if not resume:
                model.classes_ = encoder.classes
                model.n_features_in_ = self._width
            state = model._prepare_state(model._parse_options(), resume, copy_table=False)
            stopping = parse_stopping_rule(model)
            loop = TrainingLoop(state, source, stopping, progress, self._open_validation(encoder))
            with JobObserver(model, loop, self.data, self.checkpointer, self.reporter) as observer:
                has_converged = loop.run(observer)
        state.n_features = self._width  # rows of weight 0 count too
        model = model._copy_with_result(loop, state)
        contents = model.to_contents()
        self.data.store_options(contents)
        row_count = self._label_counter.row_count
        return TrainingResult(contents, progress, row_count, model.get_alpha(), has_converged)

    def _fill_buffers(self) -> Generator[tuple[BufferedRows, bool], None, None]:
        """Yield each buffer, and whether it is the last."""
        all_chunks = self.data.read_chunks(self._chunk_bytes)
        # A thread that is blocked on a pipe could not be stopped after an error.
        if get_active_config().thread_count > 1 and not self._has_stream:
            prefetch_bytes = int(PREFETCH_FRACTION * self.config.buffer_bytes)
            all_chunks = prefetch_chunks(all_chunks, prefetch_bytes)
        with show_reading_progress(self.reporter, self.data.files, all_chunks) as chunks:
            if feature_check := self.data.create_feature_check():
                chunks = feature_check.check_chunks(chunks)
            for rows, is_last in self._buffer.fill_from_chunks(
                self._label_counter.count_chunks(chunks)
            ):
                self._width = max(self._width, rows.X.shape[1])
                yield rows, is_last
        self._label_counter.require_rows(self.data.files)
        self._label_counter.require_two_classes()
        self.reporter.print_note(f"classes: {self._label_counter.format_counts()}")

    def _create_random(
        self, model: JobModel, stream: int, index: int
    ) -> np.random.Generator | None:
        seed = [self.spec.seed, stream, index, 1]  # the last distinguishes it from the loop's seeds
        return np.random.default_rng(seed) if model.shuffle else None

    def _create_encoder(
        self, model: JobModel, labels: Iterable[tuple[np.ndarray, np.ndarray]]
    ) -> BatchEncoder:
        """`labels` has the labels and weights of all rows. Only balanced class weights read it."""
        encoder = BatchEncoder(
            self._label_counter.get_classes(),
            model.class_weight,
            self.config.offset,
            self._label_counter.decode_labels,
            lambda: self._width,
        )
        if model.class_weight == "balanced":
            encoder.resolve_balanced_weights(labels)
        return encoder

    def _open_source(
        self,
        model: JobModel,
        buffers: Iterator[tuple[BufferedRows, bool]],
        may_stream: bool,
        is_resumed: bool,
    ) -> tuple[BatchSource, BatchEncoder]:
        first, is_last = next(buffers)
        # Such a file is an error unless later rows have its features, so those are read first.
        has_disjoint_file = not is_resumed and bool(self._find_disjoint_file([first.X.indices]))
        if is_last:
            next(buffers, None)  # runs the checks that follow the last row
            if has_disjoint_file:
                self._require_shared_features([first.X.indices])
            encoder = self._create_encoder(model, [(first.y, first.weight)])
            rows = encoder.encode_batch(first)
            return MemorySource(rows, len(encoder.classes), model.half_life), encoder
        all_buffers = itertools.chain([first], (rows for rows, _ in buffers))
        if may_stream and not has_disjoint_file and len(self._label_counter.get_classes()) > 1:
            encoder = self._create_encoder(model, [])
            batches = map(encoder.encode_batch, all_buffers)
            allow_drift = not model.shuffle or model.half_life is not None
            source = StreamSource(batches, len(encoder.classes), model.half_life, allow_drift)
            return source, encoder
        spill_file = self._spill_rows(model, all_buffers)
        if has_disjoint_file:
            segments = map(spill_file.read_slice, range(len(spill_file)))
            self._require_shared_features(segment.indices for segment in segments)
        return self._open_spill_source(model, spill_file)

    def _spill_rows(self, model: JobModel, buffers: Iterable[BufferedRows]) -> SpillFile:
        directory = self.config.temporary_directory
        self.reporter.print_note(f"keeping the rows in a temporary file in {directory}")
        spill_file = self._create_spill_file(model.half_life)
        for index, rows in enumerate(buffers):
            rows = rows._replace(weight=apply_half_life(rows.weight, rows.y.size, model.half_life))
            spill_file.append(shuffle_rows(rows, self._create_random(model, SEGMENT_STREAM, index)))
        return spill_file

    def _open_spill_source(
        self, model: JobModel, spill_file: SpillFile
    ) -> tuple[BatchSource, BatchEncoder]:
        encoder = self._create_encoder(model, spill_file.read_labels())
        segment_totals = (
            Totals.from_labels(*encoder.encode_targets(y, weight), len(encoder.classes))
            for y, weight in spill_file.read_labels()
        )
        totals = functools.reduce(Totals.add, segment_totals)
        create_random = functools.partial(self._create_random, model, EPOCH_STREAM)
        source = SpillSource(spill_file, self._buffer, encoder.encode_batch, create_random, totals)
        return source, encoder

    @functools.cached_property
    def _is_pretrained(self) -> np.ndarray:
        """A mask of the columns that the initial model was trained on."""
        if self.spec.initial_path is None:
            return np.zeros(0, bool)
        return find_trained_columns(read_model(self.spec.initial_path, resumable=False))

    def _find_disjoint_file(self, indices: Iterable[np.ndarray]) -> str | None:
        if self._validation is None:
            return None
        return self._validation.find_disjoint_file(indices, self._width, self._is_pretrained)

    def _require_shared_features(self, indices: Iterable[np.ndarray]) -> None:
        if name := self._find_disjoint_file(indices):
            raise_disjoint_features_error(Option("validation", name))

    def _open_validation(self, encoder: BatchEncoder) -> BatchSource | None:
        if self._validation is None:
            return None
        self._validation.label_counter.require_subset_of(encoder.classes)
        if self.config.validation_offset is not None:
            encoder = dataclasses.replace(encoder, offset=self.config.validation_offset)
        return SpillSource(self._validation.spill_file, RowBuffer(0), encoder.encode_batch)
