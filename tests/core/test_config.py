import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

import fastlogit as fl


@pytest.fixture(autouse=True)
def restore_config():
    before = fl.get_config()
    yield
    fl.set_config(**before)


def call_in_new_thread(function):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(function).result()


def test_set_config_changes_only_given_settings_for_all_threads():
    fl.set_config(backend="numpy", threads=3)
    fl.set_config(threads=5)
    assert call_in_new_thread(fl.get_config) == {"backend": "numpy", "threads": 5}
    assert fl.runtime_info() == {"backend": "numpy", "instruction_set": "numpy", "threads": 5}
    fl.set_config()
    assert fl.get_config() == {"backend": "auto", "threads": None}


def test_contexts_nest_and_restore_on_exit():
    before = fl.get_config()
    with pytest.raises(KeyError), fl.config_context(backend="numpy", threads=3):
        with fl.config_context(threads=1):
            assert fl.get_config() == {"backend": "numpy", "threads": 1}
            fl.set_config(backend="numba")
            assert fl.get_config() == {"backend": "numba", "threads": 1}
        assert fl.get_config() == {"backend": "numpy", "threads": 3}
        raise KeyError
    assert fl.get_config() == before


def test_context_is_thread_local():
    fl.set_config(threads=9)
    barrier = threading.Barrier(4, timeout=600)

    def read_thread_counts(threads):
        with fl.config_context(threads=threads):
            barrier.wait()
            inside = fl.get_config()["threads"]
            barrier.wait()
        return inside, fl.get_config()["threads"]

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(read_thread_counts, [1, 2, 3, 4])) == [(1, 9), (2, 9), (3, 9), (4, 9)]


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("backend", "gpu"),
        ("backend", None),
        *(("threads", count) for count in (0, -1, 1.5, True, "2", 9999)),
    ],
)
def test_invalid_setting_raises_and_changes_nothing(name, value):
    before = fl.get_config()
    with pytest.raises(ValueError, match=f"{name} must be .* got {value!r}"):
        fl.set_config(**{name: value})
    assert fl.get_config() == before


def test_show_config(backend, capsys):
    fl.show_config()
    lines = dict(line.split(": ", 1) for line in capsys.readouterr().out.splitlines())
    assert (lines["backend"], lines["threads"]) == (backend, "2")
    assert lines["instruction set"] == fl.runtime_info()["instruction_set"]


def test_environment_variables(run_python):
    code = "import fastlogit; print(*fastlogit.get_config().values())"
    assert run_python(code, FASTLOGIT_BACKEND=" NumPy", FASTLOGIT_NUM_THREADS=3) == "numpy 3\n"
    assert run_python(code, FASTLOGIT_BACKEND="", FASTLOGIT_NUM_THREADS="") == "auto None\n"
    with pytest.raises(AssertionError, match="FASTLOGIT_NUM_THREADS: .* got 'many'"):
        run_python(code, FASTLOGIT_NUM_THREADS="many")


def test_missing_extension_falls_back_to_numba_and_c_raises(run_python):
    output = run_python(
        """
        import sys
        sys.modules["fastlogit._fastlogit_c"] = None
        import fastlogit as fl

        print(fl.runtime_info()["backend"], fl.sigmoid(0.0))
        try:
            fl.set_config(backend="c")
        except ImportError as error:
            print(error)
        print(fl.get_config()["backend"])
        """
    ).splitlines()
    assert (output[0], output[2]) == ("numba 0.5", "auto")
    assert "no C compiler was found" in output[1]


@pytest.mark.parametrize("fast_backend", ["c"], indirect=True)
def test_c_is_the_default_and_imports_no_large_package(fast_backend, run_python):
    output = run_python(
        """
        import sys
        import numpy as np
        import fastlogit as fl

        z = np.zeros(100_000)
        fl.softplus(z), fl.logistic_loss_and_grad(z, z), fl.loss_and_grad([1], z[:, None], z)
        slow_imports = {"dask", "numba", "pandas", "pyarrow", "scipy", "sklearn", "torch", "tqdm"}
        print(fl.runtime_info()["backend"], *slow_imports & set(sys.modules))
        """
    )
    assert output == "c\n"


def test_every_public_name_loads():
    assert all(callable(getattr(fl, name)) for name in fl.__all__)
    assert set(fl.__all__) <= set(dir(fl))
    with pytest.raises(AttributeError, match="no attribute 'softminus'"):
        fl.softminus  # noqa: B018
