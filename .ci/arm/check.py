"""Build the kernels for 64-bit Arm in the given directory, and check their accuracy under qemu."""

import runpy
import subprocess
import sys
from pathlib import Path

import numpy as np
from support import exact

from fastlogit._backends import contract

DRIVER = Path(sys.argv[1]) / "arm_driver"
REPETITIONS = 4  # makes several tasks, so that the thread pool runs


def run_driver(function, x, y=0):
    """Return the function's values, the losses, the gradients and the Hessians."""
    inputs = np.tile(np.array(np.broadcast_arrays(x, y), x.dtype), REPETITIONS)
    command = ["qemu-aarch64", DRIVER, *map(str, (x.itemsize, inputs.shape[1], function))]
    output = subprocess.check_output(command, input=inputs.tobytes())
    first, *others = np.frombuffer(output, x.dtype).reshape(4, REPETITIONS, -1).swapaxes(0, 1)
    np.testing.assert_array_equal(others, [first] * (REPETITIONS - 1))
    return first


class EmulatedLibrary:
    """The elementwise functions of fastlogit, computed by the driver."""

    def __getattr__(self, name):
        return lambda x: run_driver(getattr(contract, name.upper()), x)[0]

    def logistic_loss(self, y, z, reduction):
        return run_driver(contract.SOFTPLUS, z, y)[1]

    def logistic_grad_and_hess(self, y, z):
        return run_driver(contract.SOFTPLUS, z, y)[2:]


build = runpy.run_path("csrc/build_extension.py")
flags = [*build["FLAGS"], "-Wall", "-Wextra", "-Werror"]
sources = [Path(__file__).with_name("driver.c"), *build["SOURCES"]]
subprocess.check_call(
    ["aarch64-linux-gnu-gcc", *flags, "-static", "-Icsrc", *sources, "-lm", "-o", DRIVER]
)
for dtype in (np.float32, np.float64):
    inputs, expected = exact.make_mpmath_cases(dtype)
    errors = exact.compute_max_errors(exact.compute_results(inputs, EmulatedLibrary()), expected)
    assert all(error <= exact.MAX_ULP_ERROR for error in errors.values()), errors
    print(f"aarch64, {dtype.__name__}: at most {max(errors.values()):.2f} ULP")
