"""Fit the kernels' polynomials and write them out for C and for Numba.

Run from the repository's root: python tools/fit_polynomials.py
"""

from collections.abc import Callable
from pathlib import Path

import mpmath as mp
import numpy as np

mp.mp.dps = 60
ROOT = Path(__file__).resolve().parent.parent
NOTICE = "Written by tools/fit_polynomials.py; lowest power first."


def evaluate_exp_tail(r: mp.mpf) -> mp.mpf:
    """P with exp(r) = 1 + r + r**2 * P(r)."""
    return mp.hyp1f1(1, 3, r) / 2


def evaluate_atanh_tail(q: mp.mpf) -> mp.mpf:
    """P with 2 * atanh(s) = 2 * s + s**3 * P(s**2)."""
    return 2 * mp.hyp2f1(1, 1.5, 2.5, q) / 3


HALF_LN2 = mp.log(2) / 2 * 1.001  # the range reduction rounds, so r can slightly exceed ln 2 / 2
FITS = {
    "EXP_FLOAT64": (evaluate_exp_tail, (-HALF_LN2, HALF_LN2), 10, np.float64),
    "EXP_FLOAT32": (evaluate_exp_tail, (-HALF_LN2, HALF_LN2), 5, np.float32),
    "ATANH_FLOAT64": (evaluate_atanh_tail, (0, mp.mpf(1) / 9), 10, np.float64),
    "ATANH_FLOAT32": (evaluate_atanh_tail, (0, mp.mpf(1) / 9), 4, np.float32),
}


def fit_polynomial(
    function: Callable, interval: tuple[float, float], n_terms: int, dtype: type
) -> list[float]:
    """Interpolate at the Chebyshev nodes, which is within a fraction of a bit of minimax."""
    low, high = interval
    nodes = [
        (low + high + (high - low) * mp.cospi((k + 0.5) / n_terms)) / 2 for k in range(n_terms)
    ]
    vandermonde = mp.matrix([[x**j for j in range(n_terms)] for x in nodes])
    return [float(dtype(c)) for c in mp.lu_solve(vandermonde, [function(x) for x in nodes])]


def generate_sources() -> dict[Path, str]:
    c_lines = [f"/* {NOTICE} */"]
    python_lines = [f'"""{NOTICE}"""', ""]
    for name, settings in FITS.items():
        lines = [f"    {coefficient!r}," for coefficient in fit_polynomial(*settings)]
        c_type = "double" if name.endswith("64") else "float"
        c_lines += [f"static const {c_type} {name}[] = {{", *lines, "};"]
        python_lines += [f"{name} = (", *lines, ")"]
    return {
        ROOT / "csrc/polynomials.h": "\n".join(c_lines) + "\n",
        ROOT / "fastlogit/_jit/polynomials.py": "\n".join(python_lines) + "\n",
    }


if __name__ == "__main__":
    for path, text in generate_sources().items():
        path.write_text(text)
