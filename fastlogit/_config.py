"""The backend and the thread count, for the process or for a block of code."""

from __future__ import annotations

import contextlib
import functools
import importlib
import os
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import Any, TypedDict, cast

from fastlogit import _threads
from fastlogit._backends.contract import Kernels
from fastlogit._threads import ResultT
from fastlogit._validation.scalars import check_choice, check_integer

BACKENDS = ("auto", "c", "numba", "numpy")


class _Unchanged:
    def __repr__(self) -> str:
        return "<unchanged>"


_UNCHANGED: Any = _Unchanged()


class ConfigDict(TypedDict):
    backend: str
    threads: int | None


class RuntimeInfo(TypedDict):
    backend: str
    instruction_set: str
    threads: int


@functools.cache
def _load_backend(backend: str) -> Kernels:
    if backend != "auto":
        return cast(Kernels, importlib.import_module(f"fastlogit._backends.{backend}"))
    try:
        return _load_backend("c")
    except ImportError:
        return _load_backend("numba")


class RuntimeConfig:
    """A validated backend name and thread count, under which kernels run."""

    def __init__(self, backend: str, threads: int | None) -> None:
        check_choice(backend, BACKENDS, "backend")
        if threads is not None:
            threads = check_integer(threads, "threads", 1, _threads.MAX_THREADS)
        self.backend = backend
        self.requested_thread_count = threads

    @functools.cached_property
    def kernels(self) -> Kernels:
        return _load_backend(self.backend)

    @property
    def thread_count(self) -> int:
        return self.requested_thread_count or _threads.get_default_thread_count()

    def choose_partition_count(self, work: int) -> int:
        """Return the number of threads that `work` can keep busy."""
        useful_count = work // _threads.WORK_PER_THREAD
        return 1 if useful_count < 2 else min(useful_count, self.thread_count)

    def run_kernel(self, work: int, kernel: Callable[..., ResultT], *args: Any) -> ResultT:
        """Call `kernel(thread_context, *args)` on the backend's pool, so no other pool competes."""
        if work < 2 * _threads.WORK_PER_THREAD:
            return kernel(_threads.SERIAL, *args)
        pool = self.kernels.run_on_pool
        return _threads.run_on_pool(pool, self.thread_count, work, kernel, *args)


def _read_environment() -> RuntimeConfig:
    backend = os.environ.get("FASTLOGIT_BACKEND", "").strip().lower() or "auto"
    text = os.environ.get("FASTLOGIT_NUM_THREADS", "").strip()
    threads: Any = int(text) if text.isdecimal() else text or None
    try:
        return RuntimeConfig(backend, threads)
    except ValueError as error:
        raise ValueError(f"FASTLOGIT_BACKEND or FASTLOGIT_NUM_THREADS: {error}") from None


_process_config = _read_environment()
_context_config: ContextVar[RuntimeConfig | None] = ContextVar("fastlogit_config", default=None)


def get_active_config() -> RuntimeConfig:
    return _context_config.get() or _process_config


def _derive_config(backend: str, threads: int | None) -> RuntimeConfig:
    """Return the active configuration with the given settings replaced."""
    current = get_active_config()
    config = RuntimeConfig(
        current.backend if backend is _UNCHANGED else backend,
        current.requested_thread_count if threads is _UNCHANGED else threads,
    )
    if config.backend == "c":
        _load_backend("c")  # raises now, not at the first call, if the extension is missing
    return config


def set_config(backend: str = _UNCHANGED, threads: int | None = _UNCHANGED) -> None:
    """Set the backend and the thread count for all threads of the process.

    An omitted setting keeps its value. With no argument, both return to "auto" and None. Inside
    `config_context`, the change ends with the block.

    Parameters
    ----------
    backend : {"auto", "c", "numba", "numpy"}, optional
        The implementation of the kernels. "auto" is "c" if the extension was built, else "numba".
    threads : int or None, optional
        The maximum number of threads, from 1 to 1024. None means every CPU that the process may
        use.

    Raises
    ------
    ImportError
        If `backend` is "c" and the extension was not built.

    Examples
    --------
    >>> import fastlogit as fl
    >>> fl.set_config(backend="numpy", threads=2)
    >>> fl.get_config()
    {'backend': 'numpy', 'threads': 2}
    >>> fl.set_config()
    >>> fl.get_config()
    {'backend': 'auto', 'threads': None}
    """
    global _process_config
    if backend is _UNCHANGED and threads is _UNCHANGED:
        backend = "auto"
        threads = None
    if _context_config.get():
        _context_config.set(_derive_config(backend, threads))
    else:
        _process_config = _derive_config(backend, threads)


@contextlib.contextmanager
def config_context(backend: str = _UNCHANGED, threads: int | None = _UNCHANGED) -> Iterator[None]:
    """Set the backend and the thread count for a `with` block, in the calling thread only.

    Parameters
    ----------
    backend : {"auto", "c", "numba", "numpy"}, optional
        As in `set_config`. If omitted, it keeps its value.
    threads : int or None, optional
        As in `set_config`. If omitted, it keeps its value.

    Yields
    ------
    None

    Examples
    --------
    >>> import fastlogit as fl
    >>> with fl.config_context(threads=1):
    ...     fl.runtime_info()["threads"]
    1
    """
    token = _context_config.set(_derive_config(backend, threads))
    try:
        yield
    finally:
        _context_config.reset(token)


def get_config() -> ConfigDict:
    """Return the current settings, as `set_config` takes them.

    Returns
    -------
    dict
        With the keys "backend" and "threads". "auto" and None are not resolved.

    Examples
    --------
    >>> import fastlogit as fl
    >>> with fl.config_context(backend="auto", threads=None):
    ...     fl.get_config()
    {'backend': 'auto', 'threads': None}
    """
    config = get_active_config()
    return {"backend": config.backend, "threads": config.requested_thread_count}


def runtime_info() -> RuntimeInfo:
    """Return the backend, instruction set and thread count that the current settings resolve to.

    Returns
    -------
    dict
        With the keys "backend", "instruction_set" and "threads".

    Examples
    --------
    >>> import fastlogit as fl
    >>> with fl.config_context(backend="numpy", threads=2):
    ...     fl.runtime_info()
    {'backend': 'numpy', 'instruction_set': 'numpy', 'threads': 2}
    """
    config = get_active_config()
    return {
        "backend": config.kernels.NAME,
        "instruction_set": config.kernels.get_instruction_set(),
        "threads": config.thread_count,
    }


def show_config() -> None:
    """Print `runtime_info`, the state of the C extension and the versions in use.

    Examples
    --------
    >>> import fastlogit as fl
    >>> fl.show_config()  # doctest: +ELLIPSIS
    backend: ...
    numba: ...
    """
    from importlib.metadata import version

    try:
        extension = f"available ({_load_backend('c').get_instruction_set()})"
    except ImportError as error:
        extension = str(error)
    versions = {name: version(name) for name in ("fastlogit", "numpy", "scipy", "numba")}
    for name, value in {**runtime_info(), "C extension": extension, **versions}.items():
        print(f"{name.replace('_', ' ')}: {value}")
