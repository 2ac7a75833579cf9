"""A job's side of the training loop: progress reports, and checkpoints with their contents."""

import contextlib
from collections.abc import Callable
from typing import Any

from fastlogit._jobs.checkpoints import Checkpointer
from fastlogit._jobs.inputs import DataInput
from fastlogit._jobs.models import JobModel
from fastlogit._jobs.reporting import Reporter
from fastlogit._sgd import serialization
from fastlogit._sgd.loop import Observer, Progress, TrainingLoop


class JobObserver(Observer, contextlib.ExitStack):
    def __init__(
        self,
        model: JobModel,
        loop: TrainingLoop,
        data: DataInput,
        checkpointer: Checkpointer,
        reporter: Reporter,
    ) -> None:
        """`model` is as before the loop's first epoch."""
        super().__init__()
        self._model = model
        self._loop = loop
        self._data = data
        self._checkpointer = checkpointer
        self._reporter = reporter
        self._advance_progress: Callable[[int], object] | None = None

    def start_epoch(self) -> None:
        progress = self._loop.progress
        totals = self._loop.source.totals
        if totals is not None:  # a stream has the progress bar of its reader
            remaining_rows = totals.weighted_rows - progress.loss_rows
            self._advance_progress = self.enter_context(
                self._reporter.show_progress(f"epoch {progress.epoch + 1}", remaining_rows, " rows")
            )

    def report_rows(self, row_count: int) -> None:
        if self._advance_progress is not None:
            self._advance_progress(row_count)

    def end_batch(self) -> None:
        if self._checkpointer.is_due():
            loop = self._loop
            contents = self._model._copy_with_result(loop, loop.state).to_contents()
            self._data.store_options(contents)
            progress = serialization.encode_progress(loop.progress)
            self._checkpointer.save(contents, {"is_stream": loop.source.totals is None, **progress})

    def end_epoch(self) -> bool:
        self.close()
        progress = self._loop.progress
        note = f"epoch {progress.epoch}: training loss {progress.losses[-1]:.6f}"
        if self._loop.validation is not None:
            note += f", validation loss {progress.scores[-1]:.6f}"
        self._reporter.print_note(note)
        return False


def restore_progress(model: JobModel, stored: dict[str, Any], has_validation: bool) -> Progress:
    """Also removes the checkpoint's epochs from the model's histories: the result appends them."""
    progress = serialization.decode_progress(stored)
    del model.loss_history_[len(model.loss_history_) - progress.epoch :]
    if has_validation:
        del model.validation_history_[len(model.validation_history_) - progress.epoch :]
    return progress
