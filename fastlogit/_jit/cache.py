"""The files of the compile cache, which replace those of Numba's own.

Numba's cache misses edits to callees in other files, and keeps an index that concurrent processes
can corrupt.
"""

import contextlib
import functools
import hashlib
import os
import pickle
import uuid
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numba

from fastlogit._jit.dependencies import find_dependencies, read_source, snapshot_imported_sources


@functools.cache
def _hash_sources(*modules: str) -> str:
    sources = b"".join(map(read_source, modules))
    return hashlib.sha256(sources + numba.__version__.encode()).hexdigest()


class CacheFiles:
    """One function's cache: a file for each key, replaced atomically, so no index is needed.

    The first line of a file is a hash of the sources followed by their module names, so loading
    parses no source. The rest is the pickle that `serialize` made.
    """

    def __init__(self, path_prefix: str, module: str, serialize: Callable[[Any], bytes]) -> None:
        snapshot_imported_sources()
        self._path_prefix = path_prefix
        self._module = module
        self._serialize = serialize

    def _get_path(self, key: str) -> Path:
        return Path(f"{self._path_prefix}.{hashlib.sha256(key.encode()).hexdigest()[:32]}.nbc")

    def load(self, key: str) -> Any:
        """Return None if the entry is missing, stale or corrupt."""
        try:
            header, _, payload = self._get_path(key).read_bytes().partition(b"\n")
            source_hash, *modules = header.decode().split(" ")
            return pickle.loads(payload) if source_hash == _hash_sources(*modules) else None
        except (OSError, EOFError, UnicodeDecodeError, pickle.UnpicklingError):
            return None

    def save(self, key: str, entry: Any) -> None:
        temporary_path = Path(f"{self._path_prefix}.{uuid.uuid4().hex}.tmp")
        with contextlib.suppress(OSError):  # a full disk only costs a later compilation
            modules = find_dependencies(self._module)
            header = " ".join([_hash_sources(*modules), *modules]) + "\n"
            try:
                temporary_path.write_bytes(header.encode() + self._serialize(entry))
                os.replace(temporary_path, self._get_path(key))
            finally:
                temporary_path.unlink(missing_ok=True)
