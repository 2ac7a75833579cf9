"""Only the C extension needs code; everything else is in pyproject.toml."""

import sysconfig

from setuptools import setup
from setuptools.command.build_ext import build_ext
from setuptools.errors import OptionError

# Each of these changes the kernels' results, or links code that enables flush-to-zero in every
# process that loads the extension. clang defines no macro for most, and none exists at link time.
UNSAFE_MATH_FLAGS = (
    "-Ofast",
    "-fapprox-func",
    "-fassociative-math",
    "-fdenormal-fp-math=positive-zero",
    "-fdenormal-fp-math=preserve-sign",
    "-ffast-math",
    "-ffinite-math-only",
    "-ffp-model=aggressive",
    "-ffp-model=fast",
    "-fno-honor-infinities",
    "-fno-honor-nans",
    "-fno-signed-zeros",
    "-freciprocal-math",
    "-fsingle-precision-constant",
    "-funsafe-math-optimizations",
    "-mdaz-ftz",
)


class StrictMathBuildExt(build_ext):
    """Fails the build, even of an optional extension, under flags that break IEEE 754."""

    def build_extensions(self) -> None:
        if self.compiler.compiler_type != "msvc":  # which reads none of these flags
            for argument in self.compiler.compiler_so + self.compiler.linker_so:
                if argument.startswith(UNSAFE_MATH_FLAGS):
                    raise OptionError(
                        f"fastlogit requires IEEE 754 arithmetic and cannot be compiled with "
                        f"{argument}. Remove that flag from CC, CFLAGS, CPPFLAGS and LDFLAGS."
                    )
        super().build_extensions()


# Free-threaded Python cannot load an abi3 extension.
is_free_threaded = sysconfig.get_config_var("Py_GIL_DISABLED")

setup(
    cffi_modules=["csrc/build_extension.py:ffi"],
    cmdclass={"build_ext": StrictMathBuildExt},
    options={} if is_free_threaded else {"bdist_wheel": {"py_limited_api": "cp311"}},
)
