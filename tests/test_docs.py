"""Every example runs, and so does every Python block of the manual, in order within its page."""

import re
import runpy
from pathlib import Path

import numpy as np
import polars as pl
import pytest

ROOT = Path(__file__).parents[1]
BLOCK = re.compile(r"^```python\n(.*?)^```", re.MULTILINE | re.DOTALL)
PAGES = [
    page for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))] if BLOCK.search(page.read_text("utf-8"))
]

pytestmark = pytest.mark.filterwarnings("ignore::dmlframe.DMLWarning")


@pytest.fixture(autouse=True)
def _in_a_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_page(page):
    names = {}
    for block in BLOCK.findall(page.read_text("utf-8")):
        exec(compile(block, str(page), "exec"), names)


def unbiased_only_with_dml(names):
    table = names["draws"].group_by("estimator").agg(bias=(pl.col("estimate").mean() - 0.5).abs())
    is_dml = pl.col("estimator").str.starts_with("DML")
    return table.filter(is_dml)["bias"].max() < 0.04 < table.filter(~is_dml)["bias"].min()


def as_good_as_knowing_the_confounding(names):
    y, d, a, b, c = names["df"].select("y", "d", "x1", "x2", "x3").to_numpy().T
    bend = abs(a) + b * c / 2 - 1
    left, noise = d - (0.4 * a - 0.2 * b + 0.15 * c + bend), y - (0.5 * a + 0.25 * b - 0.25 * c + bend + np.sin(2 * b))
    found = names["result"].row(-1, named=True)
    return abs(found["estimate"] - left @ noise / (left @ d)) < found["std_error"] / 2


CLAIMS = {
    "quickstart": as_good_as_knowing_the_confounding,
    "why_it_works": unbiased_only_with_dml,
    "elasticities": lambda names: 0.91 < names["covered"] < 0.99,
    "panel": lambda names: names["within"]["conf_high"].max() < 0.6 < names["pooled"]["conf_low"].min(),
    "experiment": lambda names: (names["analysis"].tidy()["p_adjusted"] < 0.05).sum() == 3,
}


@pytest.mark.parametrize("example", sorted(ROOT.glob("docs/examples/*.py")), ids=lambda path: path.stem)
def test_example(example, capsys, tmp_path):
    names = runpy.run_path(str(example), run_name="__main__")
    assert capsys.readouterr().out or any(tmp_path.iterdir())
    if example.stem in CLAIMS:
        assert CLAIMS[example.stem](names)
