"""The reader's options and limits."""

import dataclasses

import numpy as np

from fastlogit._io.errors import Option, OptionError
from fastlogit._validation.scalars import check_integer

MAX_FEATURES = 2**31 - 1
# Lower, because one corrupt index would otherwise give a dense coef_ of 16 GB.
MAX_INFERRED_FEATURES = 2**28
MAX_LINE_BYTES = 2**28


@dataclasses.dataclass(frozen=True)
class ReadOptions:
    """The validated options of `load_libsvm`. `dataclasses.asdict` gives JSON-compatible values."""

    n_features: int | None = None
    one_based: bool = False
    hashed: bool = False
    drop_extra_columns: bool = False
    sum_duplicates: bool = False
    has_labels: bool = True
    has_weights: bool = False
    return_qid: bool = False
    dtype: str = "float64"

    def __post_init__(self) -> None:
        values = vars(self)  # writable although the class is frozen
        for name in (field.name for field in dataclasses.fields(self) if field.type is bool):
            if not isinstance(values[name], bool | np.bool_):
                raise ValueError(f"{name} must be True or False, got {values[name]!r}")
            values[name] = bool(values[name])
        if self.n_features is not None:
            values["n_features"] = check_integer(self.n_features, "n_features", 1, MAX_FEATURES)
        values["dtype"] = np.dtype(self.dtype).name
        if self.dtype not in ("float32", "float64"):
            raise ValueError(f"dtype must be float32 or float64, got {self.dtype}")
        self._check_combination()

    def _check_combination(self) -> None:
        for name in ("hashed", "drop_extra_columns"):
            if getattr(self, name) and self.n_features is None:
                raise OptionError(
                    Option(name, True), " needs ", Option("n_features"), ", the number of columns"
                )
        if self.hashed and self.one_based:
            raise OptionError(
                Option("hashed", True),
                " hashes ids as they are written; omit ",
                Option("one_based"),
            )
        if self.has_weights and not self.has_labels:
            raise OptionError(
                Option("has_weights", True),
                " reads label:weight, so it conflicts with ",
                Option("has_labels", False),
            )

    @property
    def max_column_count(self) -> int:
        return self.n_features or MAX_INFERRED_FEATURES

    @property
    def first_index(self) -> int:
        return int(self.one_based)
