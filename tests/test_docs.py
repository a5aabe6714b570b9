"""Every example runs, and so does every Python block of the manual, in order within its page."""

import os
import re
import runpy
from pathlib import Path

import numpy as np
import polars as pl
import pytest
from helpers import QUIET

ROOT = Path(__file__).parents[1]
BLOCK = re.compile(r"^```python\n(?P<code>.*?)^```(?:\n\n```text\n(?P<shown>.*?)^```)?", re.MULTILINE | re.DOTALL)
NUMBER = re.compile(r"-?\d+(?:,\d{3})*\.?\d*(?:e-?\d+)?")
PRINTING = {"tbl_formatting": "NOTHING", "tbl_hide_column_data_types": True, "tbl_hide_dataframe_shape": True}
PRINTING |= {"float_precision": 3, "tbl_width_chars": 120, "tbl_cols": -1, "tbl_rows": 30, "fmt_str_lengths": 60}
PAGES = [
    page for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))] if BLOCK.search(page.read_text("utf-8"))
]

pytestmark = QUIET


@pytest.fixture(autouse=True)
def _in_a_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_page(page, capsys):
    """A text block right after an example holds what it prints. To rewrite those blocks, set REWRITE_DOCS=1."""
    names = {}

    def run(match):
        with pl.Config(**PRINTING):
            exec(compile(match["code"], str(page), "exec"), names)
        printed = "".join(line.rstrip() + "\n" for line in capsys.readouterr().out.splitlines())
        if match["shown"] is None:
            return match[0]
        if not os.environ.get("REWRITE_DOCS"):
            assert words(printed) == words(match["shown"])
            assert numbers(printed) == pytest.approx(numbers(match["shown"]), rel=0.02, abs=0.002)
        return f"```python\n{match['code']}```\n\n```text\n{printed}```"

    text = BLOCK.sub(run, page.read_text("utf-8"))
    if os.environ.get("REWRITE_DOCS"):
        page.write_text(text, "utf-8")


def words(text):
    return re.findall(r"[^\W\d]+", NUMBER.sub(" ", text))


def numbers(text):
    return [float(each.replace(",", "")) for each in NUMBER.findall(text)]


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
