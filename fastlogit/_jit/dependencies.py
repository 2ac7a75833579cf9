"""The import graph of the package, read from its source files without importing them."""

import ast
import functools
import importlib.resources
import importlib.util
import sys
from collections.abc import Iterator
from importlib.resources.abc import Traversable

_ROOT_PACKAGE = "fastlogit"


def _walk_sources(directory: Traversable, package: str) -> Iterator[tuple[str, Traversable]]:
    for entry in directory.iterdir():
        if entry.name == "__init__.py":
            yield package, entry
        elif entry.name.endswith(".py") and entry.name[:-3].isidentifier():
            yield f"{package}.{entry.name[:-3]}", entry
        elif entry.name != "__pycache__" and entry.is_dir():
            yield from _walk_sources(entry, f"{package}.{entry.name}")


@functools.cache
def _index_sources() -> dict[str, Traversable]:
    """Map each module name to its file, in a directory or a zip archive."""
    return dict(_walk_sources(importlib.resources.files(_ROOT_PACKAGE), _ROOT_PACKAGE))


@functools.cache
def read_source(module: str) -> bytes:
    if module not in _index_sources():
        raise FileNotFoundError(f"{_ROOT_PACKAGE} has no source file for module {module!r}")
    return _index_sources()[module].read_bytes()


def snapshot_imported_sources() -> None:
    """Read the imported modules now, so that a later edit is not attributed to the loaded code."""
    for module in _index_sources():
        if module in sys.modules:
            read_source(module)


def _list_modules_under(name: str) -> list[str]:
    """Return the module itself and, for a package, every module that its attributes can reach."""
    prefix = f"{name}."
    return [module for module in _index_sources() if module == name or module.startswith(prefix)]


def _walk_statements(node: ast.AST) -> Iterator[ast.AST]:
    """Like `ast.walk`, but skips expressions, which are most nodes and contain no import."""
    for child in ast.iter_child_nodes(node):
        if not isinstance(child, ast.expr):
            yield child
            yield from _walk_statements(child)


@functools.cache
def _find_direct_imports(module: str) -> frozenset[str]:
    tree = ast.parse(read_source(module))
    is_package = _index_sources()[module].name == "__init__.py"
    package = module if is_package else module.rpartition(".")[0]
    imported: set[str] = set()
    for node in _walk_statements(tree):
        if isinstance(node, ast.Import):
            for alias in node.names:
                # `import a.b` binds a, and `import a.b as c` binds a.b.
                bound_module = alias.name if alias.asname else alias.name.partition(".")[0]
                imported.update(_list_modules_under(bound_module))
        elif isinstance(node, ast.ImportFrom):
            origin = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
            for alias in node.names:
                name = origin if alias.name == "*" else f"{origin}.{alias.name}"
                imported.update(_list_modules_under(name) or [origin])
    return frozenset(imported & _index_sources().keys())


def find_dependencies(module: str) -> list[str]:
    """Return the sorted names of `module` and of the package's modules that it imports.

    The result is transitive, and covers every form of the import statement in any scope.
    """
    found = {module}
    pending = [module]
    while pending:
        new_modules = _find_direct_imports(pending.pop()) - found
        found |= new_modules
        pending.extend(new_modules)
    return sorted(found)
