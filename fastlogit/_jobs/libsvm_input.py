"""LIBSVM files, read with the requested options and with those that a model stores."""

import dataclasses
from typing import Any

from fastlogit._io.chunks import Chunks
from fastlogit._io.errors import Option, OptionError
from fastlogit._io.libsvm.options import MAX_FEATURES, ReadOptions
from fastlogit._io.libsvm.reading import read_chunks
from fastlogit._jobs.feature_check import FeatureCheck, find_trained_columns
from fastlogit._model_file.contents import ModelContents

_STORED_FLAGS = ("one_based", "hashed", "sum_duplicates")
_ONE_BASED = Option("one_based", True)
_ZERO_BASED = Option("zero_based", True)


@dataclasses.dataclass(frozen=True)
class LibsvmRequest:
    """The options of `load_libsvm` that the user set. `zero_based` states the default base."""

    n_features: int | None = None
    one_based: bool = False
    zero_based: bool = False
    hashed: bool = False
    sum_duplicates: bool = False
    drop_extra_columns: bool = False
    has_labels: bool = True
    has_weights: bool = False


def _merge_stored_options(
    request: LibsvmRequest, model: ModelContents, may_widen: bool
) -> dict[str, Any]:
    """A model saved from Python stores only its width, so the request decides the rest."""
    stored = model.attributes.get("read_options_", {})
    width = int(model.attributes["n_features_in_"])
    for name in ("one_based", "hashed"):
        if getattr(request, name) and not stored.get(name, True):
            raise OptionError(
                Option(name, True), " conflicts with the model, which was trained without it"
            )
    if request.zero_based and stored.get("one_based"):
        raise OptionError(
            _ZERO_BASED, " conflicts with the model, which was trained with ", _ONE_BASED
        )
    if stored.get("hashed") and stored.get("n_features") != width:
        raise ValueError("the model was widened after its ids were hashed, which moves every id")
    options = {name: stored.get(name, False) or getattr(request, name) for name in _STORED_FLAGS}
    may_widen = may_widen and not options["hashed"]
    requested_width = request.n_features or width
    if requested_width < width or (requested_width > width and not may_widen):
        raise OptionError(
            Option("n_features", requested_width), f" conflicts with the model's {width} columns"
        )
    return {**options, "n_features": request.n_features if may_widen else width}


class LibsvmInput:
    def __init__(
        self,
        files: list[str],
        request: LibsvmRequest,
        model: ModelContents | None,
        is_training: bool,
    ) -> None:
        """Training may widen `model`. Scoring drops the columns that it lacks."""
        if request.zero_based and request.one_based:
            raise OptionError(_ZERO_BASED, " conflicts with ", _ONE_BASED)
        options = dataclasses.asdict(request)
        del options["zero_based"]
        if model is not None:
            options |= _merge_stored_options(request, model, may_widen=is_training)
        if not is_training:
            options["drop_extra_columns"] = True
        self._options = ReadOptions(**options)
        self._request = request
        self._model = model
        self.files = files
        self.n_features = self._options.n_features
        self.label_names: list[str] = []

    def read_chunks(self, chunk_bytes: int) -> Chunks:
        return read_chunks(self.files, self._options, chunk_bytes)

    def read_validation_chunks(self, files: list[str], chunk_bytes: int) -> Chunks:
        options = dataclasses.replace(
            self._options, n_features=self.n_features or MAX_FEATURES, drop_extra_columns=True
        )
        return read_chunks(files, options, chunk_bytes)

    def create_feature_check(self) -> FeatureCheck | None:
        if self._model is None:
            return None
        request = self._request
        is_base_requested = request.zero_based or request.one_based or request.hashed
        is_base_known = is_base_requested or "read_options_" in self._model.attributes
        return FeatureCheck(find_trained_columns(self._model), is_base_known)

    def store_options(self, contents: ModelContents) -> None:
        """As `load_libsvm` takes them."""
        options = {name: getattr(self._options, name) for name in _STORED_FLAGS}
        options["n_features"] = contents.attributes["n_features_in_"]
        contents.attributes["read_options_"] = options
