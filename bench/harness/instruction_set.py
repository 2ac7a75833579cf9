"""Restricts fastlogit to AVX2 on a CPU that has AVX-512."""

import contextlib
import os
import sys

import pytest
from llvmlite import binding

_NEWER_FEATURE_PREFIXES = ("avx512", "avx10", "evex", "amx")


def restrict_to_avx2() -> None:
    features = binding.get_host_cpu_features()
    if not features.get("avx2"):
        raise pytest.UsageError("--avx2 needs a CPU that supports AVX2")
    if "numba" in sys.modules:
        raise pytest.UsageError("--avx2 cannot take effect, because Numba is already imported")
    for name in features:
        if name.startswith(_NEWER_FEATURE_PREFIXES):
            features[name] = False
    os.environ["NUMBA_CPU_FEATURES"] = features.flatten()
    with contextlib.suppress(ImportError):  # the C extension is optional
        from fastlogit._backends import c

        c.select_instruction_set("avx2")
