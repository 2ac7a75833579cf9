"""The protocol of a job's input files, whatever their format."""

from typing import Protocol

from fastlogit._io.chunks import Chunks
from fastlogit._jobs.feature_check import FeatureCheck
from fastlogit._model_file.contents import ModelContents


class DataInput(Protocol):
    files: list[str]
    n_features: int | None
    """None if the model is to grow as columns appear."""
    label_names: list[str]
    """If labels are text, those read so far. A chunk's labels are then indices into this list."""

    def read_chunks(self, chunk_bytes: int) -> Chunks:
        """Regular files can be read again."""

    def read_validation_chunks(self, files: list[str], chunk_bytes: int) -> Chunks:
        """Other files, read in the same way. They may have features that the model lacks."""

    def create_feature_check(self) -> FeatureCheck | None:
        """None if there is no model, or if the format cannot disagree with it unnoticed."""

    def store_options(self, contents: ModelContents) -> None:
        """Add what later jobs need to read their files in the same way."""
