"""The manual's Python samples run, its link targets exist, and it lists the whole API."""

import re
import runpy
from pathlib import Path

import pytest

import fastlogit as fl

ROOT = Path(__file__).resolve().parents[2]
PAGES = [ROOT / "README.md", ROOT / "bench" / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
OPTIONAL_PACKAGES = ("torch", "lightgbm", "xgboost", "dask", "distributed")


def extract_samples(page):
    text = page.read_text(encoding="utf-8")
    return "\n".join(re.findall(r"^```python\n(.*?)^```", text, re.DOTALL | re.MULTILINE))


@pytest.mark.slow
@pytest.mark.parametrize("page", list(filter(extract_samples, PAGES)), ids=lambda page: page.name)
def test_samples_run(page, tmp_path, monkeypatch):
    code = extract_samples(page)
    for package in OPTIONAL_PACKAGES:
        if re.search(rf"^(import|from) (fastlogit\.)?{package}\b", code, re.MULTILINE):
            pytest.importorskip(package)
    (tmp_path / "page.py").write_text(code, encoding="utf-8")
    monkeypatch.chdir(tmp_path)
    with fl.config_context():  # a sample's set_config ends with it
        runpy.run_path("page.py", run_name="__main__")


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_link_targets_exist(page):
    targets = re.findall(r"\]\((?!https?:|#)([^)#\s]+)", page.read_text(encoding="utf-8"))
    assert [target for target in targets if not (page.parent / target).exists()] == []


def test_api_page_lists_every_public_name():
    text = (ROOT / "docs" / "api.md").read_text(encoding="utf-8")
    assert [name for name in fl.__all__ if f"`{name}" not in text] == []
