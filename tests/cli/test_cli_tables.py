"""The commands on CSV, TSV and Parquet files."""

import csv
import gzip
import io
import math
import os
import sys
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.pipeline import make_pipeline
from support.command_line import QUICK_FM, run_until_checkpoint
from support.datasets import sample_labels

import fastlogit as fl

TRAIN = "train a.csv --label click --model m --n-features 4096"
SOURCES = {
    "memory": "--epochs 2",
    "stream": "--epochs 1 --buffer-mb 1",  # the buffer holds about 4,000 rows
    "spill_file": "--epochs 2 --buffer-mb 1",
    "fm": f"--type {QUICK_FM}",
    "exact": "--type exact",
}


def make_log(row_count=600, seed=0):
    """Clicks depend on the count, on the site, and on whether the site and the ad match."""
    rng = np.random.default_rng(seed)
    site, ad = rng.integers(0, 4, (2, row_count))
    count = rng.lognormal(2, 1.5, row_count).astype(int)
    logits = 0.4 * np.log1p(count) + 0.3 * site + 3.0 * (site == ad) - 3
    return {
        "click": sample_labels(logits, rng).tolist(),
        "site": [f"s{index}" for index in site],
        "ad": [f"a{index}" for index in ad],
        "count": count.tolist(),
    }


def format_csv(columns, has_header=True, **dialect):
    text = io.StringIO()
    rows = zip(*columns.values(), strict=True)
    csv.writer(text, **dialect).writerows([columns, *rows] if has_header else rows)
    return text.getvalue()


def write_csv(name, columns, **options):
    Path(name).write_bytes(format_csv(columns, **options).encode())


@pytest.fixture
def log(shell):
    columns = make_log()
    write_csv("a.csv", columns)
    return columns


@pytest.mark.parametrize(
    "kind, estimator",
    [
        ("sgd", fl.LogisticSGD(random_state=0)),
        ("fm --epochs 1", fl.FMClassifier(max_iter=1, tol=None, random_state=0)),
        ("exact", fl.LogisticRegression()),
    ],
)
def test_commands_match_a_pipeline(shell, log, kind, estimator):
    summary = shell.json(f"{TRAIN} --cross site:ad --type {kind}")
    assert summary.items() >= {"classes": [0, 1], "rows": 600, "columns": 4096}.items()
    assert "categorical: ad, site\ncrosses: ad:site\n" in shell.progress
    table = pa.table(log).drop_columns("click")
    encoder = fl.TableEncoder(n_features=4096, crosses=["site:ad"])
    expected = make_pipeline(encoder, estimator).fit(table, log["click"]).predict_proba(table)
    probabilities = shell.predict("a.csv --model m")
    assert_allclose(probabilities, expected[:, 1], atol=1e-3)
    assert_allclose(fl.load("m").predict_proba(table)[:, 1], probabilities, 1e-12)
    loss = fl.binary_cross_entropy(log["click"], probabilities)
    shell("export m small")
    assert shell.json("evaluate a.csv --model small")["log_loss"] == pytest.approx(loss)
    assert "crosses: ad:site" in shell.json("info small")["encoding"]


def test_cross_lowers_the_held_out_loss(shell):
    write_csv("a.csv", make_log(3000))
    write_csv("v.csv", make_log(3000, seed=1))
    plain, crossed = (
        shell.json(f"{TRAIN} --validation v.csv {flag}")["validation_loss"]
        for flag in ("", "--cross site:ad")
    )
    assert crossed < 0.85 * plain
    assert crossed == pytest.approx(shell.json("evaluate v.csv --model m")["log_loss"])


def test_file_format_does_not_change_the_model(shell, log, monkeypatch):
    shell(f"{TRAIN} --epochs 1")
    text = format_csv(log)
    pyarrow.parquet.write_table(pa.table(log), "a.parquet", row_group_size=250)
    write_csv("a.tsv", log, delimiter="\t")
    write_csv("a.txt", log, delimiter=":")
    write_csv("headerless.csv", log, has_header=False)
    Path("a.csv.gz").write_bytes(gzip.compress(text.encode()))
    Path("utf16.csv").write_bytes(text.encode("utf-16"))
    Path("saved.csv").write_bytes(f"\ufeffClicks\r\n\r\n{text.replace(',', ';')};;;\r\n".encode())
    write_csv("first.csv", {name: values[:100] for name, values in log.items()})
    write_csv("second.csv", {name: values[100:] for name, values in reversed(log.items())})
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(text.encode())))
    for arguments in (
        "a.parquet",
        "a.tsv --separator tab",
        "a.txt --separator :",
        "headerless.csv --column-names click,site,ad,count",
        "a.csv.gz",
        "utf16.csv --encoding utf-16",
        "saved.csv",
        "first.csv second.csv",
        "-",
    ):
        shell(f"train {arguments} --label click --model n --n-features 4096 --epochs 1")
        assert Path("n").read_bytes() == Path("m").read_bytes(), arguments
    shell("train headerless.csv --no-header --label column_1 --model n")
    assert shell.json("evaluate headerless.csv --no-header --model n")["rows"] == 600


def test_decimal_commas(shell, log):
    prices = [count / 4 for count in log["count"]]
    write_csv("a.csv", log | {"count": prices})
    commas = [str(price).replace(".", ",") for price in prices]
    write_csv("b.csv", log | {"count": commas}, delimiter=";")
    shell(f"{TRAIN} --epochs 1")
    assert shell("predict b.csv --model m --decimal ,") == shell("predict a.csv --model m")
    assert "line 2: column 'count' is numeric, but has the value '1,5'" in shell.error(
        "predict b.csv --model m"
    )


def test_encoding_flags_override_the_inference(shell, log):
    shell(f"{TRAIN} --epochs 1 --categorical count --drop site,ad")
    assert "categorical: count\ndropped: site, ad\n" in shell.progress
    shell(f"{TRAIN} --epochs 1 --numeric count=log")
    assert "numeric (log): count\n" in shell.progress


@pytest.mark.parametrize("source", SOURCES)
def test_weight_and_offset_columns_and_text_labels(shell, source):
    """The true rate is 2%. One site's negatives are weighted, and the other's have an offset."""
    rng = np.random.default_rng(0)
    is_click, has_offset = rng.permutation([[1, 0], [1, 1]] * 1000 + [[0, 0], [0, 1]] * 4900).T
    write_csv(
        "a.csv",
        {
            "click": np.where(is_click, "yes", "no"),
            "site": np.where(has_offset, "a", "b"),
            "w": np.where(is_click | has_offset, 1, 10),
            "o": has_offset * math.log(10) - 1,
        },
    )
    flags = f"--weight-column w --offset-column o --offset 1 {SOURCES[source]}"
    assert shell.json(f"{TRAIN} {flags}")["classes"] == ["no", "yes"]
    assert "classes: 'no' (9,800 rows), 'yes' (2,000 rows)" in shell.progress
    assert ("temporary file" in shell.progress) == (source == "spill_file")
    Path("b.csv").write_text("site\na\nb\n")
    assert_allclose(shell.predict("b.csv --model m"), 0.02, rtol=0.15)
    result = shell.json("evaluate a.csv --model m --weight-column w --offset-column o --offset 1")
    assert result["positive_class"] == "yes"
    assert result["calibration"] == pytest.approx(1, abs=0.1)


@pytest.mark.parametrize("kind", ["sgd", "exact"])
def test_multiclass_text_labels(shell, log, kind):
    names = {"s0": "pear", "s1": "apple", "s2": "=fig", "s3": "apple"}
    write_csv("a.csv", log | {"click": [names[site] for site in log["site"]]})
    assert "pass --multiclass" in shell.error(f"{TRAIN} --type {kind}")
    summary = shell.json(f"{TRAIN} --type {kind} --multiclass --class-weight pear:2")
    assert summary["classes"] == ["=fig", "apple", "pear"]
    assert shell.json("evaluate a.csv --model m")["accuracy"] == 1
    header, *rows = csv.reader(shell("predict a.csv --model m --id site").splitlines())
    assert header == ["site", "probability_=fig", "probability_apple", "probability_pear"]
    for site, *probabilities in rows:
        assert summary["classes"][np.array(probabilities, float).argmax()] == names[site]


def test_ids_are_copied_and_never_become_formulas(shell, log):
    shell(f"{TRAIN} --epochs 1")
    verbatim = ["00123", "1e345678", 'a "b", c', "météo", "", "-5", "a=b", "two\nlines"]
    formulas = ["=1+1", "+A1", "-2+3", "@SUM(A1)"]
    rows = {name: values[:12] for name, values in log.items() if name != "click"}
    write_csv("b.csv", rows | {"=id": verbatim + formulas})
    output = shell("predict b.csv --model m --id =id,site")
    header, *records = csv.reader(io.StringIO(output))
    ids, sites, probabilities = map(list, zip(*records, strict=True))
    assert header == ["'=id", "site", "probability_1"]
    assert ids == verbatim + [f"'{formula}" for formula in formulas]
    assert sites == rows["site"]
    assert_array_equal(np.array(probabilities, float), shell.predict("b.csv --model m"))


def test_init_model_keeps_the_schema_and_the_label(shell, log):
    shell(f"{TRAIN} --cross site:ad --numeric count=log")
    schema = shell.json("info m")["encoding"]
    write_csv("b.csv", {"extra": [1] * 600, **make_log(seed=1), "site": ["new"] * 600})
    before = shell("predict b.csv --model m")
    assert shell.json("train b.csv --init-model m --model m")["epochs"] == 1
    shell("train b.csv --init-model m --model m --cross site:ad --numeric count=log")
    assert shell.json("info m")["encoding"] == schema
    assert shell("predict b.csv --model m") != before


def test_init_model_warns_of_an_omitted_weight_column(shell, log):
    shell(f"{TRAIN} --weight-column count --epochs 1")
    shell("train a.csv --init-model m --model m")
    assert "warning: the initial model was trained with --weight-column count" in shell.progress


def test_pipeline_from_python_needs_the_label_flag(shell, log):
    table = pa.table(log).drop_columns("click")
    pipeline = make_pipeline(fl.TableEncoder(n_features=4096), fl.LogisticRegression())
    fl.save(pipeline.fit(table, log["click"]), "m")
    assert_allclose(shell.predict("a.csv --model m"), pipeline.predict_proba(table)[:, 1])
    assert "pass --label" in shell.error("evaluate a.csv --model m")
    assert shell.json("train a.csv --init-model m --model n --label click")["rows"] == 600


@pytest.mark.slow
@pytest.mark.parametrize("source", ["stream", "spill_file"])
def test_resuming_gives_the_uninterrupted_model(shell, source):
    columns = make_log(10_000)
    write_csv("a.csv", columns | {"click": np.where(columns["click"], "yes", "no")})
    command = f"{TRAIN} --cross site:ad {SOURCES[source]}"
    shell(f"{command} --model uninterrupted")
    assert run_until_checkpoint(shell, command)
    assert "--cross was" in shell.error(f"{command} --resume --cross site:count")
    assert shell.json("evaluate a.csv --model m.checkpoint")["rows"] == 10_000
    shell(f"{command} --resume")
    assert "resuming in epoch 1, buffer 2" in shell.progress
    assert Path("m").read_bytes() == Path("uninterrupted").read_bytes()


@pytest.mark.slow
def test_evaluate_shows_overprediction_and_plots_it(shell, log):
    pytest.importorskip("matplotlib")
    shell(f"{TRAIN} --epochs 2")
    result = shell.json("evaluate a.csv --model m --offset 3 --plot curve.svg")
    assert result["calibration"] > 2 and result["normalized_entropy"] > 1
    assert "observed rate" in Path("curve.svg").read_text()


ERROR_CASES = [
    ("train a.csv --model n", "To read a table, pass --label COLUMN"),
    ("train a.csv --model n --cross site:ad", "--cross is for CSV, TSV and Parquet files"),
    ("train a.csv --model n --label clicks", "'clicks'"),
    ("train a.csv --model n --label click --cross site:page", "'page'"),
    ("train a.csv --model n --label click --weights", "see --weight-column"),
    ("train a.csv --model n --label click --numeric count=cubic", "expected one of auto, bins"),
    ("train a.csv --model n --label click --numeric site", "'site'"),
    ("train a.csv --model a.csv --label click", "refusing to overwrite a.csv"),
    ("train mixed.csv --model n --label click", "line 3: label 'maybe' is text, but others are"),
    ("train a.csv text.csv --model n --label click", "text.csv, line 2: label 'yes' is text"),
    ("train text.csv a.csv --model n --label click", "a.csv, line 2: label"),
    ("train a.csv --model n --init-model m --cross site:ad", "--cross conflicts with the model"),
    ("train a.csv --model n --init-model m --n-features 99", "--n-features conflicts with"),
    ("evaluate a.csv --model m --label site", "--label site is a feature of the model"),
    ("evaluate text.csv --model m", "line 2: label 'yes' is not among the model's classes"),
    ("predict narrow.csv --model m", "'count'"),
    ("predict a.csv --model m --id request", "'request'"),
    ("predict a.csv --model svm", "the model must be trained on one"),
    ("predict a.svm --model svm --id site", "--id is for CSV, TSV and Parquet files"),
]


def test_errors_name_their_cause(shell, log):
    Path("mixed.csv").write_text("click,site\n1,a\nmaybe,b\n")
    Path("text.csv").write_text("click,site,ad,count\nyes,s1,a1,1\nno,s2,a2,2\n")
    Path("narrow.csv").write_text("site,ad\ns1,a1\n")
    Path("a.svm").write_text("1 1:1\n0 2:1\n")
    shell("train a.svm --model svm --epochs 1")
    shell(f"{TRAIN} --epochs 1")
    for command, cause in ERROR_CASES:
        assert cause in shell.error(command), command
    assert not os.path.exists("n")
