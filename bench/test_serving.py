"""Encoding a raw click log, and serving a model of it."""

import json
from functools import partial

import pytest
from numpy.testing import assert_allclose
from sklearn.feature_extraction import FeatureHasher
from sklearn.pipeline import make_pipeline

import fastlogit as fl
from bench.harness.implementations import FAST_BACKENDS
from bench.harness.processes import run_python
from bench.harness.report import format_target
from bench.harness.timing import Target
from bench.workloads import make_click_log

TRAINING_SCALE = 0.2  # of the log's million rows
RECORD_COUNT = 10_000
MAX_LOAD_SECONDS = 0.5
# VmHWM rather than ru_maxrss, which a child inherits from this much larger process.
LOAD_SCRIPT = """
import json, re, sys
import fastlogit as fl
predictor = fl.load_predictor(sys.argv[1])
for record in sys.argv[2:]:
    predictor.predict_proba_one(json.loads(record))
assert "sklearn" not in sys.modules
print(re.search(r"VmHWM:\\s*(\\d+) kB", open("/proc/self/status").read())[1])
"""


@pytest.fixture
def click_log(bench_config):
    return make_click_log(scale=TRAINING_SCALE * bench_config.scale)


def select_records(click_log):
    """Decoded from JSON, as a server receives them."""
    return json.loads(json.dumps(click_log.drop_columns("click")[:RECORD_COUNT].to_pylist()))


def format_tokens(record):
    return [f"{name}={value}" for name, value in record.items()]


def train_and_save(click_log, path):
    model = make_pipeline(fl.TableEncoder(), fl.LogisticSGD(max_iter=1, tol=None, random_state=0))
    model.fit(click_log.drop_columns("click"), click_log["click"].to_numpy())
    fl.save(model, path, predict_only=True)
    return model


@pytest.mark.parametrize("implementation", [*FAST_BACKENDS, "sklearn"])
def test_encode_table(timer, click_log, implementation):
    """`FeatureHasher` is given Python strings, whose creation is not timed."""
    table = click_log.drop_columns("click")
    if implementation == "sklearn":
        tokens = list(map(format_tokens, table.to_pylist()))
        encode = partial(FeatureHasher(2**22, input_type="string").transform, tokens)
    else:
        encode = partial(fl.TableEncoder(2**22).fit(table).transform, table)
    assert timer.measure(encode).nnz > 0.99 * table.num_rows * table.num_columns


@pytest.mark.parametrize("implementation", [*FAST_BACKENDS, "vowpalwabbit"])
def test_predict_proba_one(timer, click_log, tmp_path, implementation):
    """Vowpal Wabbit is given lines of text, whose formatting is not timed."""
    records = select_records(click_log)
    timer.result.target = Target(3, 3)
    if implementation == "vowpalwabbit":
        from vowpalwabbit import Workspace

        workspace = Workspace(quiet=True, b=22, loss_function="logistic", link="logistic")
        lines = [" ".join(["|", *format_tokens(record)]) for record in records]
        for label, line in zip(click_log["click"].to_pylist(), lines, strict=False):
            workspace.learn(f"{2 * label - 1} {line}")
        probabilities = timer.measure(lambda: list(map(workspace.predict, lines)))
        assert 0 < min(probabilities) < max(probabilities) < 1
    else:
        model = train_and_save(click_log, tmp_path / "model.fl")
        predictor = fl.load_predictor(tmp_path / "model.fl")
        probabilities = timer.measure(lambda: list(map(predictor.predict_proba_one, records)))
        assert_allclose(probabilities, model.predict_proba(records)[:, 1], rtol=1e-10)
    timer.result.note = f"{timer.result.seconds / len(records) * 1e6:.1f} µs a record"


@pytest.mark.child_process
@pytest.mark.parametrize("implementation", FAST_BACKENDS)
@pytest.mark.parametrize("stage", ["load", "first_prediction"])
def test_load_predictor(timer, click_log, tmp_path, stage, implementation):
    """A whole process, with its peak memory."""
    path = tmp_path / "model.fl"
    train_and_save(click_log, path)
    records = [] if stage == "load" else [json.dumps(select_records(click_log)[0])]
    kilobytes = int(timer.measure(partial(run_python, "-c", LOAD_SCRIPT, path, *records)))
    timer.result.note = (
        f"{kilobytes / 1024:.0f} MB for a file of {path.stat().st_size / 1e6:.1f} MB"
    )
    if stage == "load":
        is_met = timer.result.seconds < MAX_LOAD_SECONDS
        timer.result.note += f" {format_target(f'under {MAX_LOAD_SECONDS} s', is_met)}"
