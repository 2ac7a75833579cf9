"""Formats results: the table at the end of a run, and the parts that the scripts share."""

import json
import math
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import fields
from pathlib import Path

from bench.harness.implementations import BACKENDS, FAST_BACKENDS
from bench.harness.timing import Result, Target

HEADER = ["case", "c", "numba", "reference", "best peer", "vs ref", "vs peer", "target", "others"]
LEGEND = "Medians. Ratios are speedups, as c / numba.  * misses its target  ! failed its check"

CaseResults = dict[str, Result]  # by implementation


def format_duration(seconds: float) -> str:
    for unit, size in (("s", 1), ("ms", 1e-3), ("µs", 1e-6)):
        if seconds >= 0.9995 * size:
            return f"{seconds / size:.3g} {unit}"
    return f"{seconds * 1e9:.3g} ns"


def format_speedup(speedup: float) -> str:
    return f"{speedup:.{2 if speedup < 10 else 0}f}"


def format_target(target: str, is_met: bool) -> str:
    """For a note about a target that is not a speedup over a peer."""
    return f"(target {target}){'' if is_met else '*'}"


def load_results(paths: Iterable[Path]) -> list[Result]:
    """Read files that `--benchmark-json` wrote."""
    return [
        Result(**{field.name: benchmark["extra_info"][field.name] for field in fields(Result)})
        for path in paths
        for benchmark in json.loads(path.read_text())["benchmarks"]
    ]


def group_by_case(results: Iterable[Result]) -> dict[str, CaseResults]:
    """A later result replaces an earlier one for the same case and implementation."""
    cases: dict[str, CaseResults] = defaultdict(dict)
    for result in results:
        if result.seconds or result.note or result.failed:
            cases[result.case][result.implementation] = result
    return cases


def find_fastest_peer(results: CaseResults) -> Result | None:
    """Among the peers that finished and passed their check."""
    peers = [
        result
        for name, result in results.items()
        if name not in BACKENDS and result.seconds and not result.failed
    ]
    return min(peers, key=lambda peer: peer.seconds, default=None)


def compute_speedup(result: Result | None, baseline: Result | None) -> float | None:
    if result and result.seconds and baseline and baseline.seconds:
        return baseline.seconds / result.seconds
    return None


def _format_time(result: Result | None) -> str:
    if result is None:
        return "-"
    duration = format_duration(result.seconds) if result.seconds else "-"
    return f"{duration}!" if result.failed else duration


def _format_speedups(results: CaseResults, baseline: Result | None, target: Target | None) -> str:
    cells = []
    for backend, minimum in zip(FAST_BACKENDS, target or (None, None), strict=True):
        speedup = compute_speedup(results.get(backend), baseline)
        if speedup is None:
            cells.append("-")
        else:
            cells.append(format_speedup(speedup) + ("*" if speedup < (minimum or 0) else ""))
    return " / ".join(cells)


def _format_row(case: str, results: CaseResults) -> list[str]:
    fastest_peer = find_fastest_peer(results)
    other_peers = [
        result
        for name, result in results.items()
        if name not in BACKENDS and result is not fastest_peer and (result.seconds or result.failed)
    ]
    other_peers.sort(key=lambda peer: peer.seconds or math.inf)
    target = next((result.target for result in results.values() if result.target), None)
    return [
        case,
        *(_format_time(results.get(backend)) for backend in BACKENDS),
        f"{fastest_peer.implementation} {_format_time(fastest_peer)}" if fastest_peer else "-",
        _format_speedups(results, results.get("fl_reference"), None),
        _format_speedups(results, fastest_peer, target),
        " / ".join(f"{minimum:g}" if minimum else "-" for minimum in target or ()),
        ", ".join(f"{peer.implementation} {_format_time(peer)}" for peer in other_peers),
    ]


def format_table(results: Iterable[Result]) -> list[str]:
    cases = group_by_case(results)
    rows = [_format_row(case, case_results) for case, case_results in cases.items()]
    widths = [max(map(len, column)) for column in zip(HEADER, *rows, strict=True)]

    def align_cells(cells: list[str]) -> str:
        return "  ".join(map(str.ljust, cells, widths)).rstrip()

    lines = [align_cells(HEADER)]
    for row, case_results in zip(rows, cases.values(), strict=True):
        lines.append(align_cells(row))
        notes = [f"{name}: {result.note}" for name, result in case_results.items() if result.note]
        if notes:
            lines.append(f"    {'; '.join(notes)}")
    return [*lines, LEGEND]
