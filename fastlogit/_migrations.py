"""Upgrades what earlier releases stored: model files, checkpoints and pickles.

Each function takes one format version to the next, and depends on no current class.
Importing fastlogit imports this module, which must therefore import quickly.
"""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from fastlogit._pickle_paths import PUBLIC, PathTable, register_paths

FORMAT_VERSION = 2
PICKLE_VERSION_KEY = "_format_version"

_V1_OPTIONS = (
    *("optimizer", "learning_rate", "batch_size", "decay_power", "decay_steps", "momentum"),
    *("average", "l1", "l2", "factor_l2", "fit_intercept", "shuffle"),
)


class _V1Object:
    """Replaces a version 1 class, and keeps its pickled attributes and constructor arguments."""

    def __init__(self, *arguments: Any) -> None:
        self.arguments = arguments


class _V1Tuple(tuple):
    """Replaces a version 1 named tuple."""

    def __new__(cls, *fields: Any) -> "_V1Tuple":
        return super().__new__(cls, fields)


class _V1State(NamedTuple):
    """The last axis of version 1's `states`."""

    raw: np.ndarray
    cumulative_l1: np.ndarray
    first_moment: np.ndarray  # for FTRL, the accumulated inverse learning rate
    second_moment: np.ndarray
    mean: np.ndarray
    update_count: np.ndarray
    last_time: np.ndarray
    feature_scale: np.ndarray  # 0 stands for 1


def _get_public_names(*names: str) -> dict[str, Any]:
    return dict.fromkeys(names, PUBLIC)


# Every private path that a version 1 pickle can contain. It does not follow renames.
V1_PATHS: PathTable = {
    "fastlogit._backends.contract": {"Csr": _V1Tuple, "Dense": _V1Tuple, "Tiles": _V1Tuple},
    "fastlogit._config": _get_public_names(
        "config_context", "get_config", "runtime_info", "set_config", "show_config"
    ),
    "fastlogit._dask.block": {"Block": _V1Object},
    "fastlogit._dask.held": {"HeldBlocks": _V1Object},
    "fastlogit._dask.objective": {"DaskLoss": _V1Object},
    "fastlogit._dask.reading": _get_public_names("load_libsvm_dask"),
    "fastlogit._dask.schedulers": {"InProcess": _V1Object},
    "fastlogit._elementwise": _get_public_names("log_sigmoid", "logit", "sigmoid", "softplus"),
    "fastlogit._estimators.fm": _get_public_names("FMClassifier"),
    "fastlogit._estimators.regression": _get_public_names(
        "LogisticRegression", "SeparationWarning"
    ),
    "fastlogit._estimators.sgd": _get_public_names("LogisticSGD"),
    "fastlogit._estimators.stochastic": _get_public_names("DivergenceError"),
    "fastlogit._information": _get_public_names(
        "binary_cross_entropy", "cross_entropy", "entropy", "kl_divergence"
    ),
    "fastlogit._libsvm.reading": _get_public_names("iter_libsvm", "load_libsvm"),
    "fastlogit._linear": _get_public_names("loss_and_grad"),
    "fastlogit._losses": _get_public_names(
        "logistic_grad_and_hess", "logistic_loss", "logistic_loss_and_grad"
    ),
    "fastlogit._matrices.packed": {"Packed": _V1Object},
    "fastlogit._matrices.plain": {"Direct": _V1Object},
    "fastlogit._model_file.estimators": _get_public_names("load", "save"),
    "fastlogit._objectives.binary": {"BinaryLoss": _V1Object},
    "fastlogit._objectives.multinomial": {"MultinomialLoss": _V1Object},
    "fastlogit._objectives.public": {"Objective": PUBLIC, "local_loss": _V1Object},
    "fastlogit._sgd.state": {"Options": _V1Tuple},
    "fastlogit._sgd.trainer": {"Trainer": _V1Object},
    "fastlogit._softmax": _get_public_names("softmax_loss_and_grad"),
}
register_paths(V1_PATHS)


def _compute_v1_factor_l2(trainer: Mapping[str, Any]) -> float:
    if trainer["options"]["factor_l2"] is not None:
        return trainer["options"]["factor_l2"]
    row_count = max(1, trainer["n_rows"])
    overlap = trainer["overlap"]
    non_overlap = max(0.0, trainer["row_length"] - overlap)
    return (
        0.35 * math.sqrt(overlap * row_count) + overlap / 2 + 0.75 * non_overlap**1.5
    ) / row_count


def _compute_v1_base_rate(trainer: Mapping[str, Any]) -> float:
    return 2 / math.sqrt(trainer["row_length"] + 1)


def _compute_v1_weights(
    trainer: Mapping[str, Any], rows: np.ndarray, states: np.ndarray
) -> np.ndarray:
    """The coefficients of a trainer that was pickled before they were read."""
    options = trainer["options"]
    state = _V1State(*np.moveaxis(states, 2, 0))
    raw = state.raw
    feature_scale = np.where(state.feature_scale == 0, 1, state.feature_scale)
    n_logits = states.shape[1] if trainer["model"] == "softmax" else 1
    is_linear = np.arange(states.shape[1]) < n_logits
    scale = np.where(is_linear & (rows > 0)[:, None], feature_scale, 0.0)
    l2 = np.where(is_linear, options["l2"] * scale * scale, _compute_v1_factor_l2(trainer))

    def compute_iterate(time: Any) -> np.ndarray:
        if options["optimizer"] != "ftrl":
            return raw - raw.clip(-state.cumulative_l1, state.cumulative_l1)
        rate = options["learning_rate"]
        damping = 1 / rate if rate else 0.3 / _compute_v1_base_rate(trainer)
        threshold = time * options["l1"] * scale
        return (raw - raw.clip(-threshold, threshold)) / (state.first_moment + damping + time * l2)

    iterate = compute_iterate(trainer["clock"])
    if options["average"]:
        iterate = np.where(iterate == 0, 0, state.mean + iterate - compute_iterate(state.last_time))
    weights = np.where(state.update_count == 0, 0, iterate) * feature_scale
    centered = weights[rows.searchsorted(trainer["centred"] + 1), :n_logits]
    weights[0, :n_logits] -= trainer["centres"] @ centered
    return weights


def _validate_v1_trainer(trainer: Mapping[str, Any], shape: tuple, states: np.ndarray) -> None:
    """Only what the upgrade itself relies on. Loading validates its result."""
    centered = trainer["centred"]
    arrays = {
        "states": (states, np.float64, (*shape, 8)),
        "centred": (centered, np.int64, (centered.size,)),
        "centres": (trainer["centres"], np.float64, (centered.size,)),
    }
    for name, (array, dtype, expected_shape) in arrays.items():
        if array.dtype != dtype or array.shape != expected_shape:
            raise ValueError(
                f"{name} is not an array of {dtype.__name__} and shape {expected_shape}"
            )
        if not np.isfinite(array).all():
            raise ValueError(f"{name} is not finite")
    if not (np.diff(centered, prepend=-1, append=trainer["n_columns"]) > 0).all():
        raise ValueError(f"centred does not ascend from 0 to below {trainer['n_columns']}")
    for name in ("clock", "steps", "n_rows"):
        if type(trainer[name]) is not int or not 0 <= trainer[name] < 2**62:
            raise ValueError(f"{name} is {trainer[name]!r:.80}")
    if trainer["clock"] and not trainer["row_length"] >= 1:
        raise ValueError(f"row_length is {trainer['row_length']}")
    for name in ("l1", "l2"):
        if not isinstance(value := trainer["options"][name], float) or not value >= 0:
            raise ValueError(f"options.{name} is {value!r:.80}")


def upgrade_trainer_v1(
    trainer: Mapping[str, Any],
    settings: Mapping[str, Any],
    rows: np.ndarray,
    weights: np.ndarray,
    states: np.ndarray,
) -> dict[str, Any]:
    """The version 2 training state. Loading it moves the optimizer to `weights`."""
    _validate_v1_trainer(trainer, weights.shape, states)
    options = dict(trainer["options"])
    state = _V1State(*np.moveaxis(states, 2, 0))
    update_count = state.update_count
    feature_scale = np.where(state.feature_scale == 0, 1, state.feature_scale)
    is_ftrl = options["optimizer"] == "ftrl"
    if is_ftrl and settings["average"] == "auto":  # which no longer averages FTRL
        options["average"] = False
    fields = [  # in the order of version 2's `states`
        state.raw,
        state.second_moment,
        state.first_moment if is_ftrl else state.cumulative_l1,
        update_count,
        np.zeros_like(state.raw),
        weights / feature_scale if is_ftrl else state.first_moment,
        state.last_time,
        update_count,
    ]
    time = float(trainer["clock"])
    row_count = float(trainer["n_rows"])
    alpha = options["l1"] + options["l2"]
    penalty = {
        "l1": options["l1"],
        "l2": options["l2"],
        "factor_l2": _compute_v1_factor_l2(trainer),
    }
    n_logits = states.shape[1] if trainer["model"] == "softmax" else 1

    # Version 1 counted updates and not non-zeros, and scaled centered features by 1 / std.
    scale = np.where(update_count[:, -1] > 0, feature_scale[:, -1], 0)
    counts = update_count[:, 0] * min(1.0, row_count / max(1.0, time))
    mean_squares = np.where(scale > 0, scale, 1) ** -2.0
    is_centered = np.isin(rows - 1, trainer["centred"])
    means = np.zeros(rows.size)
    means[is_centered] = trainer["centres"][np.isin(trainer["centred"], rows - 1)]
    # A mean above the std needs whitening from the first step. Training selects the other
    # frequent features from new rows, which a checkpoint past its first epoch does not have.
    is_frequent = means**2 > mean_squares
    frequent_count = int(is_frequent.sum())
    counts[is_centered] = np.maximum(counts[is_centered], row_count / 100)
    counts[is_frequent] = row_count
    mean_squares += means**2
    l1_signs = np.vstack([np.zeros(n_logits), np.sign(weights[is_frequent, :n_logits])])
    kept_options = set(_V1_OPTIONS) - {"l1", "l2", "factor_l2"}
    return {
        "rows": rows,
        "weights": weights,
        "states": np.stack(fields[: 4 if is_ftrl and not options["average"] else 8], axis=2),
        "statistics.scale": scale,
        "statistics.count": counts,
        "statistics.square_sum": counts * mean_squares,
        **{
            f"statistics.{name}": np.zeros(2)
            for name in ("max_square", "first_time", "discount_time")
        },
        **{f"options.{name}": options[name] for name in kept_options},
        "options.alpha": alpha,
        "options.l1_ratio": options["l1"] / alpha if alpha else 0.0,
        "options.factor_alpha": options["factor_l2"],
        "options.half_life": None,
        **{
            name: trainer[name]
            for name in ("model", "seed", "row_length", "overlap", "total_weight")
        },
        "n_features": trainer["n_columns"],
        "mean_row_length": trainer["row_length"],
        "auto_learning_rate": _compute_v1_base_rate(trainer),
        "pass_count": trainer["epochs"],
        "time": time,
        "discount_time": 0.0,
        "step_count": float(trainer["steps"]),
        "processed_rows": time,
        "row_count": row_count,
        "assumed_rows": 0.0,
        "weighted_rows": row_count,
        "hypergradient_variance": 0.0,
        "summed_alpha": alpha * row_count,
        "factor_alpha_multiplier": 1.0,
        **{f"total_penalty.{name}": time * value for name, value in penalty.items()},
        **{f"last_penalty.{name}": value for name, value in penalty.items()},
        "sketch.hashes": np.empty(0, np.int64),
        "sketch.labels": np.empty(0),
        **{f"sketch.{name}": 0.0 for name in ("match_fraction", "match_count", "conflict_count")},
        "frequent.features": rows[is_frequent] - 1,
        "frequent.frequency": np.ones(1 + frequent_count),
        "frequent.row_counts": np.zeros(1 + frequent_count),
        "frequent.l1_subgradient": time * options["l1"] * l1_signs,
        "frequent.mean_curvature": np.zeros(n_logits),
        "frequent.mean_square_residual": np.zeros(n_logits),
        "frequent.l2_total": 0.0,
        "frequent.next_selection_time": 0.0,
        "preconditioner.rank": frequent_count if frequent_count <= 512 else 64,
        "preconditioner.history_time": 0.0,
        "preconditioner.sampled_rows": 0,
        "preconditioner.is_provisional": True,
        "preconditioner.next_sample_time": 0.0,
    }


def get_trained_row_count(header: Mapping[str, Any]) -> int | None:
    """From the header of a model file of any version."""
    if "training_state" in header:
        return round(header["training_state"]["time"])
    return header.get("trainer", {}).get("clock")


def upgrade_settings_v1(settings: dict[str, Any]) -> None:
    """Add the parameters that version 1 lacks, with the values that keep its behavior."""
    if "optimizer" in settings:
        settings["half_life"] = None


def upgrade_checkpoint_v1(attributes: dict[str, Any]) -> None:
    """For the attributes of any model file."""
    if "progress_" not in attributes:
        return
    v1_progress = attributes["progress_"]
    history = attributes["loss_history_"]
    progress = attributes["progress_"] = {
        "is_stream": v1_progress["as_read"],
        "replaces_rows": not attributes["job_"][1]["init_model"],
        "is_started": True,
        "new_fraction": 1.0,
        "adapts_alpha": False,
        **{
            name: v1_progress[name]
            for name in ("epoch", "loss_sum", "loss_rows", "scores", "curve")
        },
        "batch": v1_progress["buffer"],
        "max_offset": abs(attributes["job_"][0]["offset"] or 0.0),
        "row_count": v1_progress["set_size"],
        "class_totals": np.atleast_1d(v1_progress["class_totals"]),
        "losses": history[len(history) - v1_progress["epoch"] :],
    }
    if (best := v1_progress["best_weights"]) is not None:
        features = np.flatnonzero(best[1:].any(axis=1)).astype(np.int32)
        progress["best.features"] = features
        progress["best.values"] = best[np.append(0, features + 1)]


def _split_version(state: Mapping[str, Any]) -> tuple[int, dict[str, Any]]:
    state = dict(state)
    version = state.pop(PICKLE_VERSION_KEY, 1)
    if version > FORMAT_VERSION:
        raise ValueError(
            f"the pickle has format version {version}, but this fastlogit reads up to "
            f"{FORMAT_VERSION}; upgrade fastlogit"
        )
    return version, state


def upgrade_estimator_pickle(state: Mapping[str, Any]) -> dict[str, Any]:
    """The attributes that the current `__getstate__` returns, without the version."""
    version, attributes = _split_version(state)
    if version == 1:
        upgrade_settings_v1(attributes)
        if "_trainer" in attributes:
            trainer = attributes.pop("_trainer")
            attributes["_training_state"] = _upgrade_pickled_trainer(trainer, attributes)
    return attributes


def _upgrade_pickled_trainer(record: _V1Object, settings: Mapping[str, Any]) -> dict[str, Any]:
    trainer = dict(vars(record))
    trainer["options"] = dict(zip(_V1_OPTIONS, trainer["options"], strict=True))
    states = trainer["states"][: trainer["n_columns"] + 1]
    weights = trainer["chosen_weights"]
    is_stored = (_V1State(*np.moveaxis(states, 2, 0)).update_count != 0).any(axis=1)
    if weights is not None:
        is_stored |= weights.any(axis=1)
    is_stored[np.append(0, trainer["centred"] + 1)] = True
    rows = np.flatnonzero(is_stored).astype(np.int32)
    states = np.asarray(states[rows])
    weights = _compute_v1_weights(trainer, rows, states) if weights is None else weights[rows]
    return upgrade_trainer_v1(trainer, settings, rows, np.asarray(weights), states)


def upgrade_objective_pickle(state: Mapping[str, Any]) -> dict[str, Any]:
    """The state that the current `Objective.__getstate__` returns, without the version."""
    version, state = _split_version(state)
    if version > 1:
        return state
    loss = state.pop("_problem")
    del state["_latest"]
    if hasattr(loss, "_blocks"):  # on Dask, where each partition held every nth block
        blocks = (block for group in loss._blocks._groups for part in group for block in part)
        ordered = sorted(blocks, key=lambda block: int(block.arguments[0].split()[1]))
        rows = [block.arguments[1:] for block in ordered]
        l2 = loss._l2
        scale = loss._scale
        loss = loss._no_rows
    else:
        optional = (array if array.size else None for array in (loss.weight, loss.offset))
        rows = [(_unpack_v1_matrix(loss.matrix), loss.y, *optional)]
        l2 = loss.l2
        scale = loss.scale
    names = "X", "y", "sample_weight", "offset"
    settings = {
        "l2": l2,
        "fit_intercept": loss.fit_intercept,
        "reduction": "sum" if scale == 1 else "mean",
        "n_classes": vars(loss).get("width"),
    }
    return {
        "blocks": [dict(zip(names, row, strict=True)) for row in rows],
        "settings": settings,
        "attributes": state,
    }


def _unpack_v1_matrix(matrix: Any) -> Any:
    """A NumPy array or a CSR array, from version 1's `Direct` or `Packed`."""
    import scipy.sparse as sp

    if hasattr(matrix, "arguments"):
        return _unpack_v1_packed(*matrix.arguments)
    if isinstance(matrix.form[3], np.ndarray):
        _, _, values, indices, indptr = matrix.form
        values = values if values.size else np.ones(indices.size)
        return sp.csr_array((values, indices, indptr), shape=matrix.shape)
    _, _, values, is_column_major, _ = matrix.form
    return values.reshape(matrix.shape, order="F" if is_column_major else "C")


def _unpack_v1_packed(frequent_columns: np.ndarray, frequent: Any, tiles: tuple) -> Any:
    import scipy.sparse as sp

    block_count, column_count, width_bits, values, packed_indices, cell_starts, block_starts = tiles
    cells = np.arange(cell_starts.size - 1).repeat(np.diff(cell_starts))
    rows = block_starts[cells % block_count] + (packed_indices & 4095)
    columns = (cells // block_count << width_bits) + (packed_indices >> 12)
    entries = sp.coo_array(_unpack_v1_matrix(frequent)[:, : frequent_columns.size])
    values = np.append(values if values.size else np.ones(cells.size), entries.data)
    indices = np.append(rows, entries.row), np.append(columns, frequent_columns[entries.col])
    shape = frequent.shape[0], column_count
    return sp.csr_array((values, indices), shape=shape, dtype=np.float64)
