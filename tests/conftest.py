import collections
import gc
import os
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest

# Tests share their cores with each other, and then pools that spin multiply the CPU time. Both
# libraries read these variables when they load, so this precedes the import of NumPy.
os.environ.setdefault("OMP_WAIT_POLICY", "passive")
os.environ.setdefault("OPENBLAS_THREAD_TIMEOUT", "4")

import fastlogit as fl  # noqa: E402

PROCESS_TIMEOUT_SECONDS = 900
CONFIG_VARIABLES = ("FASTLOGIT_BACKEND", "FASTLOGIT_NUM_THREADS", "OMP_NUM_THREADS")


def pytest_addoption(parser):
    parser.addoption(
        "--c-kernels", action="store_true", help="run only the C cases of the tests of backends"
    )
    parser.addoption(
        "--quick-subset",
        action="store_true",
        help="run two cases of each test that is not slow",
    )


def get_backend_parameter(item):
    """Return the `backend` or `kernels` parameter of a test, or "" if it has neither."""
    parameters = item.callspec.params if hasattr(item, "callspec") else {}
    return parameters.get("backend") or parameters.get("kernels", "")


def select_quick_subset(items):
    """Keep the first and last case of each test that is not slow, on the default backend."""
    info = fl.runtime_info()
    backends = ("", info["backend"], "{backend}-{instruction_set}".format(**info))
    cases_by_test = collections.defaultdict(list)
    for item in items:
        if get_backend_parameter(item) in backends and not item.get_closest_marker("slow"):
            cases_by_test[item.nodeid.partition("[")[0]].append(item)
    selected = {cases[index] for cases in cases_by_test.values() for index in (0, -1)}
    return [item for item in items if item in selected]


@pytest.hookimpl(tryfirst=True)  # before -m selects by marker
def pytest_collection_modifyitems(config, items):
    for item in items:
        if "start_python" in item.fixturenames:
            item.add_marker(pytest.mark.slow)
    if config.getoption("--c-kernels"):
        items[:] = [item for item in items if get_backend_parameter(item).split("-")[0] == "c"]
    if config.getoption("--quick-subset"):
        items[:] = select_quick_subset(items)


def pytest_collection_finish():
    """Numba's compiler triggers many full collections, each of which would scan every import."""
    gc.freeze()


def skip_without_extension():
    pytest.importorskip("fastlogit._fastlogit_c", reason="the C extension is not built")


@pytest.fixture(params=["c", "numba", "numpy"])
def backend(request):
    """Run a test on each backend, with two threads."""
    if request.param == "c":
        skip_without_extension()
    with fl.config_context(backend=request.param, threads=2):
        yield request.param


@pytest.fixture(params=["c", "numba"])
def fast_backend(request):
    """Return the name of each compiled backend, for a test that selects it itself."""
    if request.param == "c":
        skip_without_extension()
    return request.param


@pytest.fixture(params=["c-portable", "c-avx2", "c-avx512", "numba", "numpy"])
def kernels(request):
    """Like `backend`, with C once for each instruction set."""
    name, _, instruction_set = request.param.partition("-")
    if instruction_set:
        skip_without_extension()
        from fastlogit._backends import c

        if instruction_set not in c.INSTRUCTION_SETS:
            pytest.skip(f"this CPU lacks {instruction_set}")
        original = c.get_instruction_set()
        request.addfinalizer(lambda: c.select_instruction_set(original))
        c.select_instruction_set(instruction_set)
    with fl.config_context(backend=name, threads=2):
        yield name


@pytest.fixture
def start_python(tmp_path):
    """Start code in a new process that imports this copy of fastlogit, with default settings."""
    processes = []

    def start(code, **variables):
        script = tmp_path / f"script_{len(processes)}.py"
        script.write_text(textwrap.dedent(code))
        environment = {
            name: value for name, value in os.environ.items() if name not in CONFIG_VARIABLES
        }
        import_paths = [Path(fl.__file__).parents[1], Path(__file__).parent]
        environment["PYTHONPATH"] = os.pathsep.join(map(str, import_paths))
        environment.update({name: str(value) for name, value in variables.items()})
        process = subprocess.Popen(
            [sys.executable, script],
            env=environment,
            cwd=tmp_path,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
        )
        processes.append(process)

        def wait_for_output():
            stdout, stderr = process.communicate(timeout=PROCESS_TIMEOUT_SECONDS)
            assert process.returncode == 0, stderr
            return stdout

        return wait_for_output

    yield start
    for process in processes:
        process.kill()
        process.wait()


@pytest.fixture
def run_python(start_python):
    """Like `start_python`, but wait for success and return the standard output."""
    return lambda code, **variables: start_python(code, **variables)()


@pytest.fixture(scope="session")
def data_dir():
    directory = Path(__file__).resolve().parents[2] / "shared" / "data"
    if not directory.is_dir():
        pytest.skip("the public data sets in ../shared/data are absent")
    return directory


@pytest.fixture
def shell(tmp_path, monkeypatch, capfd):
    """Run `fastlogit` commands in an empty directory."""
    from support.command_line import Shell

    monkeypatch.chdir(tmp_path)
    return Shell(capfd)
