"""The coefficient table of an unpenalized fit, as arrays and as text."""

import numpy as np
from scipy.special import ndtr, ndtri

CELL_WIDTH = 14
SUMMARY_CONFIDENCE_LEVEL = 0.95
HEADINGS = {
    "estimate": "estimate",
    "standard_error": "std. error",
    "z": "z",
    "p_value": "P(>|z|)",
    "lower": "2.5%",
    "upper": "97.5%",
}


def compute_wald_columns(
    estimates: np.ndarray, standard_errors: np.ndarray, confidence_level: float
) -> dict[str, np.ndarray]:
    with np.errstate(invalid="ignore", divide="ignore"):
        z = estimates / standard_errors
    half_widths = -ndtri((1 - confidence_level) / 2) * standard_errors
    return {
        "estimate": estimates,
        "standard_error": standard_errors,
        "z": z,
        "p_value": 2 * ndtr(-np.abs(z)),
        "lower": estimates - half_widths,
        "upper": estimates + half_widths,
    }


def escape_name(name: str) -> str:
    return name if name.isprintable() else repr(name)


def format_table(table: dict[str, np.ndarray]) -> list[str]:
    """The lines for a result of `LogisticRegression.get_coefficient_table`."""
    labels = [escape_name(name) for name in table["feature"]]
    if "class" in table:
        pairs = zip(table["class"], labels, strict=True)
        labels = [f"{escape_name(str(class_label))}: {label}" for class_label, label in pairs]
    label_width = max(map(len, labels))
    lines = [" " * label_width + "".join(text.rjust(CELL_WIDTH) for text in HEADINGS.values())]
    for index, label in enumerate(labels):
        cells = (f"{table[column][index]:{CELL_WIDTH}.6g}" for column in HEADINGS)
        lines.append(label.ljust(label_width) + "".join(cells))
    return lines
