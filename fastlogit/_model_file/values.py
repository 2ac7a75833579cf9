"""Encodes parameters and attributes as JSON. Any other type becomes an object {tag: payload}."""

import math
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from fastlogit._model_file.archive import Archive, check_condition

_BIT_GENERATORS = ("MT19937", "PCG64", "PCG64DXSM", "Philox", "SFC64")
_MT19937_STATE_SIZE = 624
_PHILOX_BUFFER_SIZE = 4


def encode_section(section: Mapping[str, Any], arrays: dict[str, np.ndarray]) -> dict[str, Any]:
    return {name: encode_value(section[name], name, arrays) for name in sorted(section)}


def encode_value(value: Any, name: str, arrays: dict[str, np.ndarray]) -> Any:
    """Add the arrays in `value` to `arrays`, under names that start with `name`."""

    def encode_items(items: Iterable) -> list:
        return [encode_value(item, name, arrays) for item in items]

    if hasattr(value, "to_numpy"):  # such as a pandas Series
        value = value.to_numpy()
    if isinstance(value, np.ndarray) and value.dtype.kind in "OT":
        return {"objects": [list(value.shape), encode_items(value.ravel().tolist())]}
    if isinstance(value, np.ndarray | np.generic):
        member_name = f"{name}.{len(arrays)}" if name in arrays else name
        arrays[member_name] = np.asarray(value)
        return {"array" if isinstance(value, np.ndarray) else "scalar": member_name}
    if isinstance(value, float) and not math.isfinite(value):
        return {"float": repr(value)}
    if value is None or isinstance(value, int | float | str):
        return value
    if isinstance(value, list):
        return encode_items(value)
    if isinstance(value, tuple):
        return {"tuple": encode_items(value)}
    if isinstance(value, dict):
        return {"dict": [encode_items(pair) for pair in value.items()]}
    if isinstance(value, np.random.RandomState | np.random.Generator):
        if isinstance(value, np.random.RandomState):
            tag = "random_state"
            state: Any = value.get_state(legacy=False)
        else:
            tag = "generator"
            state = value.bit_generator.state
        if state["bit_generator"] in _BIT_GENERATORS:
            return {tag: encode_value(state, name, arrays)}
    raise TypeError(f"{name} holds a {type(value).__name__}, which a model file cannot store")


def decode_section(archive: Archive, key: str) -> dict[str, Any]:
    return {name: decode_value(encoded, archive) for name, encoded in archive.header[key].items()}


def decode_value(encoded: Any, archive: Archive) -> Any:
    if isinstance(encoded, list):
        return [decode_value(item, archive) for item in encoded]
    if not isinstance(encoded, dict):
        return encoded
    ((tag, payload),) = encoded.items()
    payload = decode_value(payload, archive)
    match tag:
        case "array":
            return archive.read_array(payload)
        case "scalar":
            return archive.read_array(payload)[()]
        case "objects":
            shape, items = payload
            return np.fromiter(items, object).reshape(shape)
        case "float":
            return float(payload)
        case "tuple":
            return tuple(payload)
        case "dict":
            return dict(payload)
        case "generator":
            generator = np.random.Generator(_create_bit_generator(payload))
            generator.bit_generator.state = payload
            return generator
        case "random_state":
            random_state = np.random.RandomState(_create_bit_generator(payload))
            random_state.set_state(payload)
            return random_state
    raise ValueError(f"a value has the unknown tag {tag!r}")


def _create_bit_generator(state: dict[str, Any]) -> Any:
    name = state["bit_generator"]
    check_condition(
        name in _BIT_GENERATORS, f"bit_generator is {name!r:.80}, not in {_BIT_GENERATORS}"
    )
    # NumPy indexes its buffers with these two positions, and checks neither.
    check_condition(
        0 <= state["state"].get("pos", 0) <= _MT19937_STATE_SIZE
        and 0 <= state.get("buffer_pos", 0) <= _PHILOX_BUFFER_SIZE,
        f"the position of the {name} generator is out of range",
    )
    return getattr(np.random, name)(0)
