"""Command-line options, the `timer` fixture that every benchmark uses, and the final report."""

from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import asdict
from typing import Any

import pytest
from pytest_benchmark.fixture import BenchmarkFixture

import fastlogit as fl
from bench.harness import report, tuning
from bench.harness.config import QUICK_SCALE, BenchConfig
from bench.harness.implementations import BACKENDS, PEERS, get_peer_version
from bench.harness.instruction_set import restrict_to_avx2
from bench.harness.timing import Result, Timer

BENCH_CONFIG = pytest.StashKey[BenchConfig]()
RESULTS = pytest.StashKey[dict[str, Result]]()  # by node id
RUNTIMES = pytest.StashKey[dict[str, dict[str, Any]]]()  # by implementation


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.addoption("--quick", action="store_true", help="fewer cases, on 2%% of the rows")
    parser.addoption("--scale", type=float, help="the fraction of each workload's rows to use")
    parser.addoption("--threads", type=int, default=2, help="for fastlogit and every peer")
    parser.addoption("--avx2", action="store_true", help="restrict fastlogit to AVX2")


def pytest_configure(config: pytest.Config) -> None:
    scale = config.option.scale or (QUICK_SCALE if config.option.quick else 1.0)
    bench_config = BenchConfig(scale, config.option.threads, config.cache.mkdir("bench"))
    bench_config.limit_peer_threads()
    if config.option.avx2:
        restrict_to_avx2()
    config.stash[BENCH_CONFIG] = bench_config
    config.stash[RESULTS] = {}
    config.stash[RUNTIMES] = {}
    config.add_cleanup(tuning.stop_worker)


def pytest_collection_modifyitems(config: pytest.Config, items: list[pytest.Item]) -> None:
    for is_excluded, marker in [
        (config.option.quick, "full_only"),
        (config.option.avx2, "child_process"),
    ]:
        if is_excluded:
            items[:] = [item for item in items if not item.get_closest_marker(marker)]


@pytest.fixture
def bench_config(pytestconfig: pytest.Config) -> BenchConfig:
    return pytestconfig.stash[BENCH_CONFIG]


def _list_missing_packages() -> list[str]:
    return sorted({peer.package for name, peer in PEERS.items() if not get_peer_version(name)})


@pytest.fixture
def timer(
    request: pytest.FixtureRequest,
    benchmark: BenchmarkFixture,
    bench_config: BenchConfig,
    implementation: str,
) -> Iterator[Timer]:
    """Selects the backend that `implementation` names, or skips a peer that is not installed."""
    case = request.node.name.removeprefix("test_").removesuffix(f"{implementation}]")
    case = case.replace("[", " ").replace("-", " ").strip()
    benchmark.group = case
    result = Result(case, implementation)
    request.config.stash[RESULTS][request.node.nodeid] = result
    with ExitStack() as stack:
        if implementation in BACKENDS:
            if implementation == "fl_c":
                pytest.importorskip("fastlogit._fastlogit_c", reason="the C extension is not built")
            stack.enter_context(fl.config_context(BACKENDS[implementation], bench_config.threads))
            runtime = fl.runtime_info()
            request.config.stash[RUNTIMES][implementation] = runtime
        elif implementation == "skglm" and request.config.option.avx2:
            pytest.skip("--avx2 would also restrict skglm, which Numba compiles")
        elif version := get_peer_version(implementation):
            runtime = {"version": version, "threads": bench_config.threads}
        else:
            pytest.skip(f"{PEERS[implementation].package} is not installed")
        yield Timer(benchmark, bench_config, result)
    benchmark.extra_info.update(runtime, **asdict(result))


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item: pytest.Item) -> Any:
    outcome = yield
    if outcome.failed and (result := item.config.stash[RESULTS].get(item.nodeid)):
        result.failed = True
    return outcome


def pytest_benchmark_update_machine_info(config: pytest.Config, machine_info: dict) -> None:
    machine_info.update(
        fastlogit=config.stash[RUNTIMES],
        threads=config.option.threads,
        scale=config.stash[BENCH_CONFIG].scale,
        avx2=config.option.avx2,
        missing_packages=_list_missing_packages(),
    )


def pytest_terminal_summary(terminalreporter: Any, config: pytest.Config) -> None:
    if not config.stash[RESULTS]:
        return
    bench_config = config.stash[BENCH_CONFIG]
    title = f"{bench_config.threads} threads, scale {bench_config.scale:g}"
    if not bench_config.is_full_size:
        title += ": targets apply at scale 1 only"
    terminalreporter.section(title)
    runtimes = config.stash[RUNTIMES]
    instruction_sets = [f"{name} {info['instruction_set']}" for name, info in runtimes.items()]
    restriction = " (restricted to AVX2)" if config.option.avx2 else ""
    skip_reasons = {skip.longrepr[2] for skip in terminalreporter.stats.get("skipped", [])}
    for line in [
        *report.format_table(config.stash[RESULTS].values()),
        f"Instruction sets: {', '.join(instruction_sets) or '-'}{restriction}",
        f"Peers not installed: {', '.join(_list_missing_packages()) or 'none'}",
        *sorted(skip_reasons),
    ]:
        terminalreporter.line(line)
