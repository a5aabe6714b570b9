"""The forest plot, and reading a tidy frame of any kind."""

import datetime as dt
import io
import json
import pickle
import re
import sys
from decimal import Decimal
from math import inf
from pathlib import Path

import duckdb
import numpy as np
import polars as pl
import pytest
from reports import AWKWARD, X, drawn_text, records, result

import dmlframe
from dmlframe import DMLError


def places(chart):
    return [(record["row"], record["colour"], record["panel"]) for record in records(chart)]


def test_a_fit_is_drawn_with_its_numbers_and_saves_in_each_format(tmp_path):
    fitted = dmlframe.datasets.partially_linear(300, 3).dml.fit("y", "d", X, learner="lasso")
    chart = fitted.dml.plot()
    (record,) = records(chart)
    assert (record["estimate"], record["low"], record["high"]) == fitted["estimate", "conf_low", "conf_high"].row(0)
    assert {"Effect of d on y", "dml2, lasso", "Coefficient"} <= set(drawn_text(chart, tmp_path))
    for ending, start in (("png", b"\x89PNG"), ("pdf", b"%PDF")):
        chart.save(tmp_path / f"chart.{ending}")
        assert (tmp_path / f"chart.{ending}").read_bytes().startswith(start)


def test_a_png_is_sharp_unless_the_caller_sets_its_size():
    def width(chart, **options):
        chart.save(file := io.BytesIO(), "png", **options)
        return int.from_bytes(file.getvalue()[16:20], "big")

    chart = pickle.loads(pickle.dumps(result([1.0]).dml.plot())).properties(title="Mine")
    plain = width(chart, ppi=72)
    assert width(chart) == pytest.approx(plain * 300 / 72, abs=5)
    assert width(chart, scale_factor=1) == plain


def test_only_the_panels_of_lifts_read_in_percent(tmp_path):
    frame = result([0.3, 30.0], estimand=["ate(scale='lift')", "ate"])
    chart = frame.dml.plot(labels={"ate(scale='lift')": AWKWARD})
    assert {"20%", "20"} <= set(drawn_text(chart | chart, tmp_path))
    assert "30.0% [10.0%, 50.0%]" in records(chart)[0]["tip"]
    assert "%" not in frame.dml.plot(facet=[]).to_json().partition('"layer"')[2]


def test_panels_with_other_rows_name_only_their_own(tmp_path):
    frame = result(
        [1.0, 2.0, 3.0, 0.5], contrast=["b - a", "b", "a", "b - a"], estimand=["ate", "mean", "mean", "log_odds"]
    )
    assert [text for text in drawn_text(frame.dml.plot(facet="estimand"), tmp_path) if text in "b - a"] == [
        *("b - a", "b", "a", "b - a")
    ]


def test_quantiles_and_event_times_are_named_exactly(tmp_path):
    quantiles = result([1.0, 2.0, 4.0], estimand="qte", quantile=[0.1, 0.25, 0.75], interval="joint")
    wanted = {"0.25", "0.75", "Quantile of y", "The band covers all the quantiles at once."}
    assert wanted <= set(drawn_text(quantiles.dml.plot(), tmp_path))
    events = result([50.0] * 15, estimand="did", event_time=range(-10, 5))
    assert {"−9", "−1", "1", "3"} <= set(drawn_text(events.dml.plot(), tmp_path))


def test_each_of_eighty_stores_is_named_and_has_a_line(tmp_path):
    names = [f"store {i}" for i in range(80)]
    chart = result(np.linspace(-1, 1, 80), {"g": names}).dml.plot()
    assert [text for text in drawn_text(chart, tmp_path) if text.startswith("store")] == names
    assert chart.height / 80 >= 12
    assert chart.to_dict(validate=False)["layer"][1]["encoding"]["y"]["axis"]["grid"]


def test_groups_go_on_the_axis_learners_in_colour_and_outcomes_on_their_own_scales(tmp_path):
    frame = result(
        [1.0, 2.0, 3e6, 4e6] * 2,
        {"g": ["b"] * 4 + ["a"] * 4},
        learner=["lasso", "forest"] * 4,
        outcome=["y", "y", "big", "big"] * 2,
    )
    chart = frame.dml.plot()
    assert places(chart) == frame["g", "learner", "outcome"].rows()
    assert {"2.0", "4,000,000"} <= set(drawn_text(chart, tmp_path))
    chosen = frame.dml.plot(axis="learner", color="g", facet=[])
    assert places(chosen)[:3] == [("lasso, y", "b", ""), ("forest, y", "b", ""), ("lasso, big", "b", "")]


def test_terms_share_an_axis_unless_their_scales_differ():
    assert places(result([1.0, 2.0], term=["a", "b"]).dml.plot()) == [("a", "(none)", ""), ("b", "(none)", "")]
    assert [place[2] for place in places(result([1.0, 900.0], term=["a", "b"]).dml.plot())] == ["a", "b"]


def test_estimands_that_belong_to_one_term_each_stay_on_the_axis():
    frame = result(
        [1.0] * 6,
        term=["e"] * 4 + ["p"] * 2,
        estimand=["coef", "coef", "ate", "ate", "late", "late"],
        learner=[*"ab"] * 3,
    )
    assert places(frame.dml.plot())[::2] == [("e, Coefficient", "a", ""), ("e, ATE", "a", ""), ("p, LATE", "a", "")]


def test_rows_are_drawn_in_the_frames_order(tmp_path):
    frame = result([3.0, 1.0, 2.0], {"g": ["a", "b", "c"]}).sort("estimate")
    assert [text for text in drawn_text(frame.dml.plot(), tmp_path) if text in "abc"] == ["b", "c", "a"]


def test_no_two_rows_share_a_place_whatever_is_dropped():
    frame = result([1.0, 2.0, 3.0, 4.0], {"g": [1, 1, 2, 2]}, learner=["a", "b"] * 2)
    for name in ("g", "learner", "term", "std_error", "conf_low", "note"):
        assert len(set(places(frame.drop(name).dml.plot()))) == 4, name
    assert [record["low"] for record in records(frame.select("estimate").dml.plot())] == [None] * 4


def test_an_added_column_is_a_label_only_if_it_tells_rows_apart():
    frame = result([1.0, 2.0], {"g": ["a", "b"]}, truth=[0.9, 2.1])
    both = pl.concat([frame.with_columns(spec=pl.lit(name)) for name in ("short", "long")])
    assert [place[0] for place in places(both.dml.plot())] == ["a, short", "b, short", "a, long", "b, long"]


def test_failed_unbounded_and_vague_rows_do_not_stretch_the_scale(kind, tmp_path):
    frame = result(
        [1.0, 1.2, None, 400.0, None, 2.0],
        {"g": ["a", "b", "failed", "weak", None, "vague"]},
        conf_low=[0.8, 1.0, None, -inf, -inf, -500.0],
        conf_high=[1.2, 1.4, None, inf, inf, 504.0],
    )
    chart = kind(frame).dml.plot()
    assert [record["row"] for record in records(chart, "failed")] == ["failed"]
    assert [record["row"] for record in records(chart, "open_high")] == ["weak", "(missing)", "vague"]
    assert max(record["high"] for record in records(chart, "high")) < 3
    assert "400.000 [−∞, ∞]" in records(chart)[3]["tip"]
    json.dumps(chart.to_dict(), allow_nan=False)
    assert "A cross marks a row with no estimate (1 of 6)." in drawn_text(chart, tmp_path)
    assert len(records(kind(frame[2]).dml.plot(), "failed")) == 1


def test_adjusted_p_values_decide_which_points_are_filled():
    chart = result([1.0, 2.0], {"g": ["a", "b"]}, p_adjusted=[0.2, 0.01]).dml.plot()
    assert [record["row"] for record in records(chart, "hollow")] == ["a"]


@pytest.mark.parametrize(
    ("keys", "shown"),
    [
        ([True, None], ["True", "(missing)"]),
        ([0.1 + 0.2, 2.0], ["0.3", "2"]),
        ([dt.date(2024, 1, 2), None], ["2024-01-02", "(missing)"]),
        ([dt.datetime(2024, 1, 2), dt.datetime(2024, 1, 3)], ["2024-01-02", "2024-01-03"]),
        ([Decimal("1.50"), Decimal("2.25")], ["1.50", "2.25"]),
        (pl.Series(["hi", "lo"], dtype=pl.Enum(["lo", "hi"])), ["hi", "lo"]),
        (["(missing)", None], ["1", "2"]),
    ],
)
def test_keys_of_any_type(kind, keys, shown):
    assert [place[0] for place in places(kind(result([1.0, 2.0], {"g": keys})).dml.plot())] == shown


def test_text_stays_text(tmp_path):
    frame = result([1.0, 2.0] * 2, {AWKWARD: [AWKWARD] * 2 + ["a\nb\0"] * 2}, learner=[AWKWARD, "constructor"] * 2)
    texts = drawn_text(frame.dml.plot(title=AWKWARD), tmp_path)
    assert texts.count(AWKWARD) == 4  # the title, the axis, its label and the legend
    assert "a b" in texts
    ending = "</script><!--"
    chart = result([1.0, 2.0], {ending: [ending, "a"]}, term=ending, learner=[ending, "b"], note=ending).dml.plot()
    assert ending not in chart.to_html()


def test_integer_column_names_and_labels(tmp_path):
    frame = result([1.0, 2.0], {"g": ["a", "b"]}).to_pandas().rename(columns={"g": 7})
    texts = drawn_text(frame.dml.plot(axis=7, labels={7: "Region", "a": "North", "y": "Sales"}), tmp_path)
    assert {"Region", "North", "b", "Effect of d on Sales"} <= set(texts)


def test_a_thousand_groups_fit_on_a_page(tmp_path):
    chart = result(np.linspace(-1, 1, 1000), {"g": [f"store {i}" for i in range(1000)]}).dml.plot()
    named = [text for text in drawn_text(chart, tmp_path) if text.startswith("store")]
    assert (len(records(chart)), chart.height, len(named), named[0], named[-1]) == (
        1000,
        600,
        30,
        "store 0",
        "store 999",
    )
    assert [record["row"] for record in records(chart, "named")] == named


def test_lazy_results_are_collected():
    import dask.dataframe as dd

    frame = result([1.0, None], {"g": ["a", None]}).drop("note")
    for lazy in (frame.lazy(), duckdb.from_arrow(frame.to_arrow()), dd.from_pandas(frame.to_pandas(), 1)):
        assert records(dmlframe.plot(lazy)) == records(frame.dml.plot())


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda frame: frame.clear().dml.plot(), "no rows"),
        (lambda frame: frame.drop("estimate").lazy().dml.table(), "no 'estimate' column"),
        (lambda frame: frame.dml.plot(color="lerner"), "Did you mean 'learner'"),
        (lambda frame: frame.with_columns(estimate=pl.lit("1 ***")).dml.plot(), "must hold numbers"),
        (lambda frame: frame.dml.table(beneath="ci"), "Unknown beneath="),
        (lambda frame: dmlframe.plot([frame]), "not list"),
    ],
)
def test_refusals(call, message):
    with pytest.raises(DMLError, match=message):
        call(result([1.0]))


@pytest.mark.parametrize(
    ("module", "verb", "extra"),
    [("altair", "plot", "plot"), ("great_tables", "table", "table"), ("maketables", "etable", "table")],
)
def test_a_missing_extra_says_what_to_install(monkeypatch, module, verb, extra):
    monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(ImportError, match=rf"pip install 'dmlframe\[{extra}\]'"):
        getattr(dmlframe, verb)(result([1.0]))


def test_no_module_imports_an_extra_as_it_loads():
    at_top_level = re.compile(r"^(?:import|from) (?:altair|great_tables|maketables|vl_convert)\b", re.MULTILINE)
    sources = Path(dmlframe.__file__).parent.rglob("*.py")
    assert [path.name for path in sources if at_top_level.search(path.read_text("utf-8"))] == []


def test_an_estimate_without_an_interval_does_not_look_exact(kind, tmp_path):
    frame = result([1.0, 3.0], {"g": ["a", "b"]}, std_error=[0.1, None], interval=["t", None], p_adjusted=[0.01, None])
    chart = kind(frame).dml.plot()
    assert [(record["row"], record["bare"]) for record in records(chart, "bare")] == [("b", 3.0)]
    assert [record["row"] for record in records(chart, "estimate")] == ["a"]
    assert not records(chart, "failed") + records(chart, "hollow")
    assert "A diamond marks an estimate whose uncertainty is unknown (1 of 2)." in drawn_text(chart, tmp_path)
    assert len(records(kind(frame[1]).dml.plot(), "bare")) == 1


def test_a_mean_is_not_titled_an_effect_and_an_estimand_with_options_keeps_its_title():
    frame, estimands = dmlframe.datasets.heterogeneous(300), ["mean", dmlframe.estimands.ATE(sample=True)]
    analysis = frame.dml.analyze("y", "d", "x1", estimand=estimands, learner="linear")
    assert analysis.tidy().filter(estimand="mean").dml.plot().to_dict()["title"]["text"] == "Mean of y by d"
    assert "ATE(sample=True)" in repr(analysis)
