"""Print the table of maximum errors in docs/math.md.

Run from the repository's root: python -m tools.measure_errors [MILLIONS_OF_POINTS]
"""

import sys
from collections import defaultdict
from collections.abc import Iterator

import numpy as np

import fastlogit as fl
from fastlogit._backends import c
from tests.support import exact


def iterate_backends() -> Iterator[str]:
    """Activate each backend and instruction set in turn, and yield its name."""
    for instruction_set in c.INSTRUCTION_SETS:
        c.select_instruction_set(instruction_set)
        with fl.config_context(backend="c"):
            yield f"C {instruction_set}"
    for backend in ("numba", "numpy"):
        with fl.config_context(backend=backend):
            yield backend


def main(million_count: int) -> None:
    if np.finfo(np.longdouble).nmant < 63:
        sys.exit("the reference needs a long double that is wider than float64")
    # For each function and backend, the errors in float32 and float64.
    table: dict[str, dict[str, np.ndarray]] = defaultdict(lambda: defaultdict(lambda: np.zeros(2)))
    for dtype_index, dtype in enumerate((np.float32, np.float64)):
        for seed in range(million_count):
            inputs = exact.make_inputs(dtype, 1_000_000, seed)
            expected = exact.compute_expected(inputs, exact.LONG_DOUBLE)
            for backend in iterate_backends():
                errors = exact.compute_max_errors(exact.compute_results(inputs), expected)
                for name, error in errors.items():
                    cell = table[name][backend]
                    cell[dtype_index] = np.maximum(cell[dtype_index], error)
    backends = list(table["loss"])
    print("| float32 / float64 |", " | ".join(backends), "|\n|---" + "|---" * len(backends) + "|")
    for name, row in table.items():
        print(f"| {name} |", " | ".join(f"{a:.2f} / {b:.2f}" for a, b in row.values()), "|")


if __name__ == "__main__":
    main(int(sys.argv[1]) if len(sys.argv) > 1 else 10)
