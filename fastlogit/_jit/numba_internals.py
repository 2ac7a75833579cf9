"""Every use of a private interface of Numba. Review this module before raising Numba's bound."""

import contextlib
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numba
from llvmlite import binding, ir
from numba import types
from numba.core import caching, cgutils, serialize
from numba.core.ccallback import CFunc
from numba.core.compiler import Compiler
from numba.core.runtime import rtsys
from numba.extending import box, models, register_model
from numba.np.ufunc import parallel

from fastlogit._jit.cache import CacheFiles

# No fast-math, which would delete NaN checks. NumPy's error model drops checks for division by 0.
# Nothing allocates, so the reference-counting runtime is off.
_JIT_OPTIONS = {"error_model": "numpy", "fastmath": False, "no_cfunc_wrapper": True, "_nrt": False}


# Caching


class _FunctionCache(caching.FunctionCache):
    def __init__(self, function: Callable) -> None:
        super().__init__(function)
        name = f"{function.__module__}.{function.__name__}.{sys.implementation.cache_tag}"
        path_prefix = str(Path(self.cache_path, name))
        self._cache_file = CacheFiles(path_prefix, function.__module__, serialize.dumps)

    def load_overload(self, signature: Any, context: Any) -> Any:
        """The base method imports all that compiling needs, but loading needs only the runtime."""
        rtsys.initialize(context)
        with self._guard_against_spurious_io_errors():
            return self._load_overload(signature, context)

    def _index_key(self, signature: Any, codegen: Any) -> str:
        return repr((signature, codegen.magic_tuple()))


def enable_cache(dispatcher: Any, function: Callable) -> None:
    """Cache `dispatcher` on disk, under the name and the source file of `function`."""
    # With no writable directory, or no source as in a frozen program, each process compiles.
    with contextlib.suppress(RuntimeError, OSError):
        dispatcher._cache = _FunctionCache(function)


# Compiling and linking


class _CalleeCompiler(Compiler):
    """Leaves optimization to the function that links the callee in, so that it happens once."""

    def compile_extra(self, function: Callable) -> Any:
        library = self.state.targetctx.codegen().create_library(function.__qualname__)
        self.state.library = library

        def prepare_for_linking() -> None:
            library._shared_module = library._final_module.clone()
            for final, shared in zip(
                library._final_module.functions, library._shared_module.functions, strict=True
            ):
                if not final.is_declaration and final.linkage.name in ("external", "linkonce_odr"):
                    final.linkage = "available_externally"
                    shared.linkage = "linkonce_odr"

        library._optimize_final_module = prepare_for_linking
        return super().compile_extra(function)


def jit_callee(function: Callable, force_inline: bool) -> Any:
    """Return a dispatcher that only compiled code may call."""
    dispatcher = numba.njit(
        forceinline=force_inline,
        no_cpython_wrapper=True,
        pipeline_class=_CalleeCompiler,
        **_JIT_OPTIONS,
    )(function)
    # Numba would compile once more for each constant argument; LLVM folds those anyway.
    get_call_template = dispatcher.get_call_template
    dispatcher.get_call_template = lambda args, kwargs: get_call_template(
        [types.unliteral(arg) for arg in args], kwargs
    )
    return dispatcher


def jit_entry_point(wrapper: Callable, function: Callable, release_gil: bool) -> Any:
    """Return a cached dispatcher for `wrapper`, through which Python calls `function`."""
    wrapper.__qualname__ = f"{function.__module__}.{function.__name__}.run"  # the symbol name
    dispatcher = numba.njit(nogil=release_gil, **_JIT_OPTIONS)(wrapper)
    enable_cache(dispatcher, function)
    return dispatcher


def compile_callback(function: Callable, argument_types: Sequence[Any]) -> Any:
    """Like `numba.cfunc` with no return value, but cached by `enable_cache`."""
    callback = CFunc(function, (tuple(argument_types), types.void), locals={}, options={})
    enable_cache(callback, function)
    callback.compile()
    return callback


class CompiledCallee:
    """One specialization of a `jit_callee` dispatcher, for an intrinsic to call."""

    def __init__(self, dispatcher: Any, argument_types: Sequence[Any]) -> None:
        dispatcher.compile(tuple(argument_types))
        self._overload = dispatcher.overloads[tuple(argument_types)]
        self.return_type = self._overload.signature.return_type

    def emit_call(self, context: Any, builder: Any, arguments: Sequence[Any]) -> Any:
        context.add_linking_libs([self._overload.library])
        _internalize_callees(context.active_code_library)
        _, result = context.call_internal_no_propagate(
            builder, self._overload.fndesc, self._overload.signature, arguments
        )
        return result


def _internalize_callees(library: Any) -> None:
    """Numba lets libraries share whichever copy of a callee was loaded first.

    The copies are optimized separately and may sum in different orders, so results would depend on
    what else the process had compiled or loaded from the cache.
    """

    def optimize() -> None:
        for function in library._final_module.functions:
            if not function.is_declaration and function.linkage.name == "linkonce_odr":
                function.linkage = "internal"
        type(library)._optimize_final_module(library)

    library._optimize_final_module = optimize


# Returning a named tuple


class _ResultType(types.NamedTuple):
    """A named tuple with a cheaper conversion to Python than Numba's, which unpickles the class."""

    @property
    def class_symbol(self) -> str:
        """Cached code refers to the class by this symbol, as its address varies by process."""
        return f"{self.instance_class.__module__}.{self.instance_class.__qualname__}"


register_model(_ResultType)(models.TupleModel)


def register_result_type(result_class: type, field_types: Sequence[Any]) -> Any:
    """Return the Numba type of a module-level NamedTuple class, which must stay alive."""
    result_type = _ResultType(field_types, result_class)
    binding.add_symbol(result_type.class_symbol, id(result_class))
    return result_type


@box(_ResultType)
def _box_result(result_type: Any, value: Any, boxing: Any) -> Any:
    builder = boxing.builder
    api = boxing.pyapi
    allocate_type = ir.FunctionType(api.pyobj, [api.pyobj, api.py_ssize_t])
    allocate = cgutils.get_or_insert_function(builder.module, allocate_type, "PyType_GenericAlloc")
    result_class = api.get_c_object(result_type.class_symbol)
    result = builder.call(allocate, [result_class, api.py_ssize_t(len(result_type))])
    with cgutils.if_likely(builder, cgutils.is_not_null(builder, result)):
        for index, field_type in enumerate(result_type):
            field = boxing.box(field_type, builder.extract_value(value, index))
            api.tuple_setitem(result, index, field)
    return result


# The threading layer


def is_threading_layer_started() -> bool:
    return parallel._is_initialized


def is_tbb_available() -> bool:
    try:
        parallel._check_tbb_version_compatible()
    except ImportError:
        return False
    return True
