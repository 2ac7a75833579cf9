"""Every public name documents its parameters and has an example that runs."""

import doctest
import importlib
import inspect
import re
from importlib.util import find_spec

import pytest

import fastlogit as fl

MODULE_NAMES = ["fastlogit", "fastlogit.numba"]
if find_spec("torch"):
    MODULE_NAMES.append("fastlogit.torch")

PUBLIC_OBJECTS = {
    f"{module.__name__}.{name}": getattr(module, name)
    for module in map(importlib.import_module, MODULE_NAMES)
    for name in module.__all__
}
PUBLIC_METHODS = {
    f"{class_name}.{name}": method
    for class_name, public_object in PUBLIC_OBJECTS.items()
    if inspect.isclass(public_object)
    for name, method in inspect.getmembers(public_object, inspect.isfunction)
    if (name == "__call__" or not name.startswith("_"))
    and method.__module__.startswith("fastlogit")
}
DOCUMENTED_OBJECTS = PUBLIC_OBJECTS | PUBLIC_METHODS
CALLABLES = {
    name: value
    for name, value in DOCUMENTED_OBJECTS.items()
    if not (inspect.isclass(value) and issubclass(value, Exception))
}


def parse_sections(public_object):
    """Return the text under each heading of a numpydoc docstring."""
    _, *parts = re.split(r"^(\w[\w ]*)\n-{3,}\n", inspect.getdoc(public_object), flags=re.MULTILINE)
    return dict(zip(parts[::2], parts[1::2], strict=True))


@pytest.mark.parametrize("name", CALLABLES)
def test_docstring_lists_exactly_the_parameters(name):
    section = parse_sections(CALLABLES[name]).get("Parameters", "")
    entries = re.findall(r"^([\w*][\w*, ]*?)(?: :.*)?$", section, re.MULTILINE)
    documented = set(re.findall(r"\w+", " ".join(entries)))
    assert documented == set(inspect.signature(CALLABLES[name]).parameters) - {"self"}


@pytest.mark.parametrize("name", CALLABLES)
def test_signature_is_readable_and_has_a_precise_return_type(name):
    signature = inspect.signature(CALLABLES[name])
    assert not re.search(r"object at 0x|numpy\._typing", str(signature))
    if not inspect.isclass(CALLABLES[name]):
        assert not re.fullmatch(
            r"(typing\.)?Any|tuple|<class '(tuple|inspect._empty)'>",
            str(signature.return_annotation),
        )


@pytest.mark.parametrize("name", PUBLIC_OBJECTS)
def test_docstring_has_an_example(name):
    assert ">>>" in parse_sections(PUBLIC_OBJECTS[name]).get("Examples", "")


@pytest.mark.slow
@pytest.mark.parametrize(
    "name", [name for name, value in DOCUMENTED_OBJECTS.items() if ">>>" in (value.__doc__ or "")]
)
def test_example_prints_what_it_shows(name, tmp_path, monkeypatch):
    docstring = inspect.getdoc(DOCUMENTED_OBJECTS[name])
    if re.search(r">>> .*dask", docstring):
        pytest.importorskip("dask")
    monkeypatch.chdir(tmp_path)
    example = doctest.DocTestParser().get_doctest(docstring, {}, name, None, None)
    report = []
    with fl.config_context():  # an example's set_config ends with the block
        result = doctest.DocTestRunner(verbose=False).run(example, out=report.append)
    assert not result.failed, "".join(report)
