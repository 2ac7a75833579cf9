"""A checkpoint is a model file with two more attributes: the job's identity and its progress."""

import functools
import hashlib
import os
import time
from pathlib import Path
from typing import Any

from fastlogit._io.errors import Option, OptionError
from fastlogit._io.shards import is_stream
from fastlogit._jobs.reporting import Reporter
from fastlogit._model_file import atomic
from fastlogit._model_file.contents import ModelContents, read_model, write_model

CHECKPOINT_ATTRIBUTES = ("job_", "progress_")


def get_checkpoint_path(model_path: str) -> Path:
    return Path(f"{model_path}.checkpoint")


def _get_file_version(path: str) -> tuple[int, ...]:
    status = os.stat(path)
    return status.st_ino, status.st_size, status.st_mtime_ns


def _describe_change(old: Any, new: Any) -> str:
    if isinstance(old, bool) or isinstance(new, bool):
        return " has changed"
    return (
        f" was {'omitted' if old is None else old}, and is now {'omitted' if new is None else new}"
    )


class Checkpointer:
    def __init__(
        self,
        model_path: str,
        options: dict[str, Any],
        input_paths: dict[str, list[str]],
        interval_seconds: float,
        resume: bool,
    ) -> None:
        """A job is identified by the `options` that affect its model, and its inputs' contents.

        The keys of both dicts are stored. That of the training data is "files".
        """
        self.path = get_checkpoint_path(model_path)
        self._options = options
        self._input_paths = input_paths
        self._interval_seconds = interval_seconds
        self._resume = resume
        paths = {path for paths in input_paths.values() for path in paths}
        self._file_versions = {
            path: _get_file_version(path) for path in paths if not is_stream(path)
        }
        self._is_enabled = self._file_versions.keys() == paths
        self._last_save_time = time.monotonic()
        if resume and not self._is_enabled:
            raise OptionError(
                Option("resume", True),
                " needs regular files: a stream cannot be checked for changes",
            )

    @functools.cached_property
    def _digests(self) -> dict[str, list[str]]:
        """Computed on first use, so that a short job does not pay for them."""

        def compute_digest(path: str) -> str:
            with open(path, "rb") as file:
                digest = hashlib.file_digest(file, "sha256").hexdigest()
            is_unchanged = _get_file_version(path) == self._file_versions[path]
            return digest if is_unchanged else "changed during training"

        return {name: list(map(compute_digest, paths)) for name, paths in self._input_paths.items()}

    def load(self, reporter: Reporter) -> tuple[ModelContents, dict[str, Any]] | None:
        """The model and the progress to resume from, if any."""
        if not (self._resume and self.path.exists()):
            if self._resume or self.path.exists():
                reason = "there is no" if self._resume else "not resuming from"
                reporter.print_note(f"starting from the beginning: {reason} {self.path}")
            return None
        contents = read_model(self.path)
        if not contents.attributes.keys() >= set(CHECKPOINT_ATTRIBUTES):
            raise ValueError(f"{self.path} is a finished model, not a checkpoint")
        self._require_same_job(*contents.attributes.pop("job_"))
        return contents, contents.attributes.pop("progress_")

    def _require_same_job(self, options: dict[str, Any], digests: dict[str, list[str]]) -> None:
        prefix = f"cannot resume from {self.path}: "
        for name, value in self._options.items():
            if options.get(name) != value:
                raise OptionError(prefix, Option(name), _describe_change(options.get(name), value))
        for name in self._input_paths:
            if digests[name] != self._digests[name]:
                subject = "the training data" if name == "files" else Option(name)
                raise OptionError(prefix, subject, " has changed")

    def is_due(self) -> bool:
        elapsed_seconds = time.monotonic() - self._last_save_time
        return self._is_enabled and elapsed_seconds >= self._interval_seconds

    def save(self, contents: ModelContents, progress: dict[str, Any]) -> None:
        """It adds its attributes to `contents`."""
        contents.attributes.update(job_=(self._options, self._digests), progress_=progress)
        write_model(self.path, contents)
        self._last_save_time = time.monotonic()

    def remove(self) -> None:
        self.path.unlink(missing_ok=True)
        atomic.remove_temporary_files(self.path)
