"""The disk cache of compiled kernels."""

import shutil
from pathlib import Path

import pytest

import fastlogit as fl

KERNEL_SOURCE = """
from fastlogit._jit.decorators import serial_kernel
from fastlogit._test_callee import get_constant

@serial_kernel
def compute_value():
    return get_constant()
"""
CALLEE_SOURCE = """
from fastlogit._jit.decorators import inline

@inline
def get_constant():
    return {}
"""
RUN_KERNEL = """
    from fastlogit._test_kernel import compute_value

    print(compute_value())
"""


@pytest.fixture
def package(tmp_path, monkeypatch):
    """A copy with a cold cache and a minimal kernel, beside the scripts so that they import it."""
    monkeypatch.delenv("NUMBA_CACHE_DIR", raising=False)
    directory = tmp_path / "fastlogit"
    shutil.copytree(Path(fl.__file__).parent, directory, ignore=shutil.ignore_patterns("*.nbc"))
    (directory / "_test_kernel.py").write_text(KERNEL_SOURCE)
    (directory / "_test_callee.py").write_text(CALLEE_SOURCE.format(1))
    return directory


def test_second_process_compiles_nothing(run_python):
    code = """
        import numpy as np
        from numba.core import event
        from scipy import sparse
        import fastlogit as fl

        fl.set_config(backend="numba", threads=2)
        z = np.zeros(100_000)
        X = np.ones((100_000, 1))
        with event.install_recorder("numba:run_pass") as passes:
            fl.softplus(z), fl.logistic_loss_and_grad(z, z, sample_weight=z + 1)
            fl.loss_and_grad([1], X, z), fl.loss_and_grad([1], sparse.csr_array(X), z)
        print(len(passes.buffer))
    """
    assert run_python(code) == "0\n" or run_python(code) == "0\n"  # the cache may be warm already


def test_concurrent_processes_write_one_entry_that_lasts_until_invalidated(
    package, start_python, run_python
):
    waiters = [start_python(RUN_KERNEL) for _ in range(4)]
    assert [wait_for_output() for wait_for_output in waiters] == ["1\n"] * 4
    assert not list(package.rglob("*.tmp"))
    (entry,) = package.rglob("*.nbc")
    modification_time = entry.stat().st_mtime_ns
    with open(package / "_functions" / "softmax.py", "a") as unrelated_module:
        unrelated_module.write("# edited\n")
    assert run_python(RUN_KERNEL) == "1\n"
    assert entry.stat().st_mtime_ns == modification_time

    entry.write_bytes(entry.read_bytes()[:1000])
    assert run_python(RUN_KERNEL) == "1\n"
    (package / "_test_callee.py").write_text(CALLEE_SOURCE.format(22))
    assert run_python(RUN_KERNEL) == "22\n"


def test_kernels_run_with_no_writable_cache_directory(package, run_python):
    """A file at each directory's path blocks root too, as permissions would not."""
    for module in package.rglob("__init__.py"):
        shutil.rmtree(module.parent / "__pycache__", ignore_errors=True)
        (module.parent / "__pycache__").touch()
    home = package / "py.typed"
    assert run_python(RUN_KERNEL, HOME=home, XDG_CACHE_HOME=home) == "1\n"
    assert not list(package.rglob("*.nbc"))


def test_kernels_run_from_a_zip_archive(package, run_python, tmp_path):
    """Spark and zipapp ship packages this way."""
    for extension in package.glob("*.so"):  # which Python cannot import from an archive
        extension.unlink()
    archive = shutil.make_archive(tmp_path / "shipped", "zip", tmp_path, package.name)
    shutil.rmtree(package)
    code = RUN_KERNEL + "    import fastlogit; print(fastlogit.__file__)"
    output = run_python(code, PYTHONPATH=archive, XDG_CACHE_HOME=tmp_path / "cache")
    assert output.startswith(f"1\n{archive}")


def test_numba_disable_jit_raises_import_error(run_python):
    code = """
        import fastlogit as fl

        try:
            fl.Objective([[1.0]], [1])
        except ImportError as error:
            print(error)
    """
    assert "NUMBA_DISABLE_JIT is set" in run_python(code, NUMBA_DISABLE_JIT=1)


IMPORT_FORMS = {  # statement: the expression that then names the constant
    "from fastlogit._outer.inner.{0} import VALUE as {0}": "{0}",
    "from fastlogit._outer.inner import {0} as {0}_alias": "{0}_alias.VALUE",
    "from fastlogit._outer.inner import (  # (comment)\n    {0},\n)": "{0}.VALUE",
    "import math, fastlogit._outer.inner.{0} as {0}": "{0}.VALUE",
    "import fastlogit._outer.inner.{0}": "fastlogit._outer.inner.{0}.VALUE",
    "from . import {0}": "{0}.VALUE",
    "from .{0} import *": "VALUE",
    "from ..inner.{0} import VALUE": "VALUE",
    "from .. import REEXPORTED": "REEXPORTED",
    "from .. import inner": "inner.{0}.VALUE",
    "try:\n    from .{0} import VALUE\nexcept ImportError:\n    raise": "VALUE",
    "def load():\n    from .{0} import VALUE\n    return VALUE\nVALUE = load()": "VALUE",
}


def test_editing_a_dependency_invalidates_the_entry_for_any_import_form(package, run_python):
    directory = package / "_outer" / "inner"
    directory.mkdir(parents=True)
    (directory / "__init__.py").touch()
    (directory.parent / "__init__.py").write_text(
        "from .inner.constants import VALUE as REEXPORTED"
    )
    for index, (statement, expression) in enumerate(IMPORT_FORMS.items()):
        source = f"{statement}\ndef get_value():\n    return {expression}\n"
        (directory / f"kernel_{index}.py").write_text(source.format("constants"))
    code = f"""
        import importlib
        import numba
        from fastlogit._jit import numba_internals

        for index in range({len(IMPORT_FORMS)}):
            function = importlib.import_module(f"fastlogit._outer.inner.kernel_{{index}}").get_value
            compiled = numba.njit(function)
            numba_internals.enable_cache(compiled, function)
            print(compiled(), "hit" if compiled.stats.cache_hits else "miss")
    """
    for value, lookup in [(1, "miss"), (1, "hit"), (22, "miss")]:
        (directory / "constants.py").write_text(f"VALUE = {value}")
        results = dict(zip(IMPORT_FORMS, run_python(code).splitlines(), strict=True))
        assert results == dict.fromkeys(IMPORT_FORMS, f"{value} {lookup}")


def test_source_edited_between_import_and_compilation_is_not_cached_as_new(package, run_python):
    code = f"""
        import pathlib
        from fastlogit._test_kernel import compute_value

        pathlib.Path("fastlogit/_test_callee.py").write_text({CALLEE_SOURCE.format(22)!r})
        print(compute_value())
    """
    assert run_python(code) == "1\n"
    assert run_python(RUN_KERNEL) == "22\n"
