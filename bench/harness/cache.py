"""Stores workloads and other expensive results in pytest's cache directory."""

import contextlib
import json
import pickle
from collections.abc import Callable, Iterator
from functools import cache, lru_cache
from pathlib import Path
from typing import Any

import pytest

from bench import workloads
from bench.harness.config import BenchConfig
from bench.workloads import Dataset


@contextlib.contextmanager
def write_atomically(path: Path) -> Iterator[Path]:
    """Yield a temporary path to write, so that an interrupted run leaves no truncated `path`."""
    temporary_path = path.with_name(f"{path.name}.tmp")
    yield temporary_path
    temporary_path.replace(path)


@cache
def _load_float64_workload(config: BenchConfig, name: str) -> Dataset:
    is_public = name in workloads.PUBLIC_DATASETS
    if is_public and not workloads.get_dataset_path(name).exists():
        pytest.skip(f"{workloads.get_dataset_path(name)} does not exist: set FASTLOGIT_DATA")
    scale = 1.0 if name == "small" else config.scale
    path = config.cache_directory / f"{name}-scale{scale}.pickle"
    if not path.exists():
        build = workloads.read_dataset if is_public else workloads.make_workload
        with write_atomically(path) as temporary_path:
            temporary_path.write_bytes(pickle.dumps(tuple(build(name, scale=scale)), protocol=4))
    with path.open("rb") as file:
        return Dataset(*pickle.load(file))


@lru_cache(maxsize=1)
def load_workload(config: BenchConfig, name: str, dtype: str = "float64") -> Dataset:
    return _load_float64_workload(config, name).astype(dtype)


def read_entries(config: BenchConfig, namespace: str) -> dict[str, Any]:
    path = config.cache_directory / f"{namespace}.json"
    return json.loads(path.read_text()) if path.exists() else {}


def get_or_compute(
    config: BenchConfig, namespace: str, key: str, compute: Callable[[], Any]
) -> Any:
    """Return the value of `key` in the JSON file of `namespace`, computing it if it is missing."""
    if key not in read_entries(config, namespace):
        value = compute()
        entries = read_entries(config, namespace) | {key: value}
        with write_atomically(config.cache_directory / f"{namespace}.json") as temporary_path:
            temporary_path.write_text(json.dumps(entries, indent=1))
    return read_entries(config, namespace)[key]
