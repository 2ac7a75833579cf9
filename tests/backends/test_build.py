"""The build of the C extension: its flags, its inputs and its dependency bounds."""

import os
import runpy
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path

import numba
import pytest
from packaging.requirements import Requirement
from packaging.version import Version

ROOT = Path(__file__).resolve().parents[2]

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="the C code needs POSIX")


@pytest.fixture
def project(tmp_path):
    """A copy of the build's inputs."""
    shutil.copytree(ROOT / "csrc", tmp_path / "csrc")
    for name in ("setup.py", "Makefile"):
        shutil.copy(ROOT / name, tmp_path)
    return tmp_path


@pytest.mark.slow
@pytest.mark.parametrize(
    ("variable", "prefix", "flag"),
    [
        ("CFLAGS", "-O2", "-ffast-math"),
        ("CC", "clang", "-funsafe-math-optimizations"),
        ("LDFLAGS", "", "-Ofast"),
    ],
)
def test_unsafe_math_flag_fails_the_build(project, variable, prefix, flag):
    environment = {**os.environ, variable: f"{prefix} {flag}", "FASTLOGIT_REQUIRE_C": "0"}
    command = [sys.executable, "setup.py", "build_ext"]
    result = subprocess.run(command, cwd=project, env=environment, capture_output=True, text=True)
    assert result.returncode != 0
    assert f"cannot be compiled with {flag}." in result.stderr
    assert not list(project.rglob("*.o"))


@pytest.mark.slow
@pytest.mark.parametrize("flag", ["-ffast-math", "-Ofast", "-ffinite-math-only"])
@pytest.mark.parametrize("compiler", ["gcc", "clang"])
def test_sources_reject_unsafe_math_without_setup_py(compiler, flag):
    if not shutil.which(compiler):
        pytest.skip(f"{compiler} is not installed")
    command = [compiler, flag, "-fsyntax-only", "-x", "c", ROOT / "csrc" / "common.h"]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode != 0
    assert "requires IEEE 754 arithmetic" in result.stderr


@pytest.mark.slow
def test_nested_c_files_are_build_inputs(project, monkeypatch):
    source = Path("csrc/outer/inner/kernel.c")
    header = source.with_suffix(".h")
    monkeypatch.chdir(project)
    source.parent.mkdir(parents=True)
    source.touch()
    header.touch()
    build = runpy.run_path("csrc/build_extension.py")
    assert str(source) in build["SOURCES"]
    assert str(header) in build["HEADERS"]
    if shutil.which("make"):
        makefile = "include Makefile\nprint:\n\t@echo $(BUILD_INPUTS)\n"
        inputs = subprocess.check_output(["make", "-f", "-", "print"], input=makefile, text=True)
        assert {str(source), str(header)} <= set(inputs.split())


def test_numba_requirement_admits_the_installed_version_and_has_an_upper_bound():
    dependencies = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
    (requirement,) = (item for item in map(Requirement, dependencies) if item.name == "numba")
    assert Version(numba.__version__) in requirement.specifier
    assert Version("1000") not in requirement.specifier
