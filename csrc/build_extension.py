"""Describe the C extension to cffi; setup.py builds it."""

import os
import sysconfig
from pathlib import Path

from cffi import FFI

SOURCE_DIRECTORY = Path("csrc")
SOURCES = sorted(str(path) for path in SOURCE_DIRECTORY.rglob("*.c"))
HEADERS = sorted(str(path) for path in SOURCE_DIRECTORY.rglob("*.h"))
# These follow the user's CFLAGS on the command line, so they override its optimization level.
FLAGS = ["-std=c11", "-O3", "-fopenmp-simd", "-fno-trapping-math", "-fno-math-errno"]
FLAGS += ["-ffp-contract=off", "-fvisibility=hidden", "-pthread", "-g0"]

ffi = FFI()
ffi.cdef((SOURCE_DIRECTORY / "fastlogit.h").read_text())
ffi.set_source(
    "fastlogit._fastlogit_c",
    '#include "common.h"',
    sources=SOURCES,
    depends=HEADERS,
    include_dirs=[str(SOURCE_DIRECTORY)],
    libraries=["m"],
    extra_compile_args=FLAGS,
    extra_link_args=["-pthread"],
    py_limited_api=not sysconfig.get_config_var("Py_GIL_DISABLED"),
    optional=os.environ.get("FASTLOGIT_REQUIRE_C") != "1",
)
