"""Resolves the private paths in old pickles through a table, whatever those modules now hold.

pickle imports a module and reads an attribute of it, and offers a library no hook for either. So a
removed module is replaced by an empty one, and each name in the table becomes a descriptor.

A name may also belong to a live class, which imports and Numba's cache must still get. An old
pickle is recognized by its outermost object: only old pickles name a public class by a private
path. The call site of that lookup is therefore an unpickler, and gets the table's classes.
"""

import copy
import importlib.abc
import sys
from collections.abc import Mapping
from importlib.machinery import ModuleSpec
from types import CodeType, ModuleType
from typing import Any

PUBLIC = object()  # in a table, for the attribute of `fastlogit` that has the same name
PathTable = Mapping[str, Mapping[str, Any]]

_unpickler_call_sites: set[tuple[CodeType, int]] = set()


class _PickledName:
    def __init__(self, name: str, replacement: Any) -> None:
        self._name = name
        self._replacement = replacement

    def __get__(self, module: ModuleType, owner: type) -> Any:
        caller = sys._getframe(1)
        is_live = self._name in vars(module)
        if is_live and caller.f_globals.get("__name__", "").partition(".")[0] == "fastlogit":
            return vars(module)[self._name]
        call_site = caller.f_code, caller.f_lasti
        if self._replacement is PUBLIC:
            value = getattr(sys.modules["fastlogit"], self._name)
            if isinstance(value, type):
                _unpickler_call_sites.add(call_site)
            return value
        if is_live and call_site not in _unpickler_call_sites:
            return vars(module)[self._name]
        return self._replacement

    def __set__(self, module: ModuleType, value: Any) -> None:
        vars(module)[self._name] = value


class _Module(ModuleType):
    def __reduce__(self) -> tuple:
        """cloudpickle, which Dask and Numba use, handles only the exact type of a module."""
        return importlib.import_module, (self.__name__,)


class _EmptyLoader(importlib.abc.Loader):
    def exec_module(self, module: ModuleType) -> None:
        pass


class _Finder(importlib.abc.MetaPathFinder):
    def __init__(self, table: PathTable) -> None:
        packages: dict[str, Any] = {name.rpartition(".")[0]: {} for name in table}
        self._table = packages | dict(table)

    def find_spec(self, name: str, path: Any, target: Any = None) -> ModuleSpec | None:
        if name not in self._table:
            return None
        finders = (finder for finder in sys.meta_path if not isinstance(finder, _Finder))
        spec = next(filter(None, (finder.find_spec(name, path) for finder in finders)), None)
        if spec is None or spec.loader is None:
            spec = ModuleSpec(name, _EmptyLoader(), is_package=True)
        if names := self._table[name]:
            descriptors = {key: _PickledName(key, value) for key, value in names.items()}
            module_type = type("module", (_Module,), descriptors)
            loader: Any = copy.copy(spec.loader)
            loader.create_module = lambda _: module_type(name)
            spec.loader = loader
        return spec


def register_paths(table: PathTable) -> None:
    """`table` maps modules, none imported yet, to their names and the replacement of each."""
    sys.meta_path.insert(0, _Finder(table))
