"""Every number is parsed bitwise identically to Python's float()."""

import io
import math
import random
from decimal import Decimal, localcontext

import numpy as np
import pytest

import fastlogit as fl


def assert_parsed_exactly(numbers):
    numbers = [number for number in numbers if math.isfinite(float(number))]
    text = "".join(f"{number} 0:{number}\n" for number in numbers)
    X, y = fl.load_libsvm(io.BytesIO(text.encode()))
    expected = np.array([float(number) for number in numbers]).view(np.int64)
    is_mismatch = (X.data.view(np.int64) != expected) | (y.view(np.int64) != expected)
    assert numbers and not [numbers[k] for k in is_mismatch.nonzero()[0][:5]]


def draw_floats(count):
    """From every binade, subnormals included."""
    bits = np.random.default_rng(0).integers(0, 0x7FEF_FFFF_FFFF_FFFF, count)
    return bits.view(np.float64).tolist()


def test_edge_cases():
    numbers = """0 -0 -0.0 0e999999999999999999999 0.000000000000000000000000 1e22 1e23 1e-22 1e-23
        9007199254740992 9007199254740993 9007199254740995 9007199254740993.0 4503599627370497.5
        9007199254740993.00000000000000000001 9999999999999999999 18446744073709551615
        18446744073709551616 1.7976931348623157e308 1.7976931348623158e308 2.2250738585072011e-308
        2.2250738585072014e-308 5e-324 2.4703282292062327e-324 2.4703282292062328e-324 1e-342
        9999999999999999999e-343 1e-400 1e-18446744073709551616 1e0000000000000000000002
        0.99999999999999994 0.99999999999999995 00000000000000000000000001.5
        100000000000000000000000e-5 .00000000000000000000123456789012345678901"""
    zeros = "0" * 5000
    assert_parsed_exactly(
        [*numbers.split(), f"0.{zeros}1e5001", f"1{zeros}e-5000", "0." + "3" * 5000]
    )


@pytest.mark.parametrize("template", ["{!r}", "{:.17g}", "{:.18e}", "-{:.6E}", "{:.30g}"])
def test_printed_floats(template):
    moderate_values = np.random.default_rng(1).lognormal(0, 8, 8000).tolist()
    assert_parsed_exactly([template.format(value) for value in draw_floats(8000) + moderate_values])


def test_random_digits():
    rng = random.Random(0)
    numbers = []
    for _ in range(25_000):
        digits = "0" * rng.choice([0, 0, 1, 9]) + str(rng.randrange(10 ** rng.randint(1, 26)))
        point = rng.randint(0, len(digits))
        exponent = rng.choice(["", f"e{rng.randint(-30, 30)}", f"E{rng.randint(-360, 310):+}"])
        numbers.append(f"{rng.choice(['', '+', '-'])}{digits[:point]}.{digits[point:]}{exponent}")
    assert_parsed_exactly(numbers)


def test_at_and_around_midpoints(backend):
    """The hardest to round. Some need Python, which each backend's threads must then call."""
    short_midpoints = np.random.default_rng(2).uniform(2**49, 2**62, 500).tolist()
    numbers = []
    with localcontext(prec=800):
        for value in draw_floats(1500) + short_midpoints + [k * 5e-324 for k in range(50)]:
            midpoint = Decimal(value) + Decimal(math.ulp(value)) / 2
            numbers += [f"{midpoint:.{digits}e}" for digits in (16, 17, 18, 19, 25)]
            numbers += map(str, (midpoint, midpoint.next_minus(), midpoint.next_plus()))
    assert_parsed_exactly(numbers)
