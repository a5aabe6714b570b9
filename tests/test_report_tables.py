"""Great Tables, maketables, and the views of an analysis."""

from math import inf

import maketables
import numpy as np
import polars as pl
import pytest
from reports import AWKWARD, AWKWARD_LATEX, X, cells, result

import dmlframe
from dmlframe import DMLWarning


def rows(frame, **options):
    return cells(dmlframe.table(frame, **options).as_raw_html())


@pytest.fixture(scope="module")
def data():
    return dmlframe.datasets.heterogeneous(600, 3).with_columns(g=pl.col("x1") > 0)


def test_learners_go_across_with_errors_beneath_and_the_sample_size(kind):
    frame = result([1.23456, -0.5], learner=["lasso", "forest"], p_value=[0.001, 0.5])
    assert rows(kind(frame)) == [
        ["Term", "lasso", "forest"],
        ["d", "1.235***", "−0.500"],
        ["", "(0.100)", "(0.100)"],
        ["Observations", "1,200", "1,200"],
        ["Method: dml2. Outcome: y. Estimand: Coefficient."],
        ["Standard errors in parentheses. * p < 0.1, ** p < 0.05, *** p < 0.01."],
    ]
    assert r"d & 1.235\textsuperscript{***} & $-$0.500 \\" in frame.dml.table().as_latex()


def test_options():
    frame = result([1.0, 2.0], learner=["lasso", "forest"])
    found = rows(frame, columns=[], beneath="interval", digits=1, stars=False, labels={"lasso": "L1"}, title="Title")
    assert found[:4] == [["Title"], ["Learner", "Coefficient"], ["L1", "1.0"], ["", "[0.8, 1.2]"]]


def test_each_outcome_has_its_own_decimals_and_spans_its_learners():
    frame = result(
        [0.00012, 45678.9, 0.00013, 45000.0],
        outcome=["small", "big"] * 2,
        learner=[*"aabb"],
        std_error=[1e-4, 900.0] * 2,
        p_value=0.5,
    )
    assert rows(frame)[:3] == [["Term", "small", "big"], [*"abab"], ["d", "0.000120", "0.000130", "45,679", "45,000"]]
    assert rows(result([3e-12], std_error=1e-12))[1] == ["d", "3.00e-12**"]


def test_failed_and_unbounded_rows_carry_their_notes(kind):
    frame = result(
        [1.0, None, 9.0],
        {"g": ["b", None, "a"]},
        n_obs=[100, 3, 50],
        std_error=[0.1, None, 5.0],
        note=[None, "Too few rows.", "Weak instrument."],
        interval=["t", None, "anderson_rubin"],
        p_adjusted=[0.07, None, 1.0],
        conf_low=[0.8, None, -inf],
        conf_high=[1.2, None, inf],
    )
    found = rows(kind(frame))
    assert found[1:7] == [
        ["b", "1.00*", "100"],
        ["", "(0.10)", ""],
        ["(missing)", "—a", "3"],
        ["a", "9.00b", "50"],
        ["", "(5.00)", ""],
        ["", "[−∞, ∞]", ""],
    ]
    assert "adjusted for multiple testing" in found[-3][0]
    assert found[-2:] == [["a: Too few rows."], ["b: Weak instrument."]]
    assert frame.dml.table().as_latex().isascii()


def test_sizes_that_differ_in_every_cell_stand_beneath_it():
    frame = result([1.0] * 4, {"g": [1, 1, 2, 2]}, outcome=["y", "z"] * 2, n_obs=[10, 20, 30, 40])
    assert rows(frame)[3] == ["", "N = 10", "N = 20"]


def test_groups_of_one_size_do_not_read_as_a_total():
    assert rows(result([1.0, 2.0], {"g": [1, 2]}))[:2] == [["g", "Coefficient", "N"], ["1", "1.000**", "1,200"]]


def test_every_estimate_is_shown_whatever_is_dropped():
    frame = result([1.0, 2.0, 3.0, 4.0], {"g": [1, 1, 2, 2]}, learner=["a", "b"] * 2)
    for kept in (frame.drop("g"), frame.drop("learner"), frame.drop("std_error", "n_obs"), frame.select("estimate")):
        assert all(f"{value}.00" in str(rows(kept)) for value in range(1, 5))


def test_many_groups_keep_their_order_and_have_few_notes():
    frame = result(np.arange(100.0), {"g": range(100)}, note=[f"Note {i}." for i in range(100)]).reverse()
    found = rows(frame)
    assert [row[0] for row in found[1:201:2]] == [str(i) for i in range(99, -1, -1)]
    assert found[-1] == ["+: One of 88 further notes. See the note column of the result."]


def test_text_stays_text():
    frame = result(
        [1.0] * 4,
        {AWKWARD: [AWKWARD, AWKWARD, "*a", "[b]"]},
        outcome=[AWKWARD, "y"] * 2,
        learner=[AWKWARD, "l"] * 2,
        note=AWKWARD,
    )
    table = frame.dml.table(title=AWKWARD)
    # The title, a spanner, two headings, a row's label and the note.
    assert sum(AWKWARD in cell for row in cells(table.as_raw_html()) for cell in row) == 6
    latex = table.as_latex()
    assert latex.count(AWKWARD_LATEX) == 6
    assert rf"\caption{{{AWKWARD_LATEX}}}\label{{tab:b-a-b-b-5-x-y-1-m-2-k-j-q}}" in latex
    assert "\n{}*a & " in latex
    assert "\n{}[b] & " in latex


def test_group_effects_show_the_test_of_equality(data):
    effects = data.dml.analyze("y", "d", X, learner="lasso").group_effects("g")
    found = rows(effects)
    assert [row[0] for row in found[:6]] == ["g", "False", "", "True", "", "Equal effects (p)"]
    assert float(found[3][1].rstrip("*")) == pytest.approx(effects["estimate"][1], abs=1e-3)


@pytest.mark.filterwarnings("ignore:The inplace keyword")  # from pyfixest
def test_results_stand_beside_other_models(data):
    import pyfixest
    import statsmodels.formula.api as smf

    frame = data.to_pandas()
    fitted = frame.dml.fit("y", "d", X, method=["ols", "dml2"], learner="lasso")
    others = [pyfixest.feols("y ~ d + x1 + x2 + x3", frame, vcov="HC3"), smf.ols("y ~ d", frame).fit()]
    for table in (maketables.ETable([*others, *fitted.dml.to_models()]), dmlframe.etable([*others, fitted])):
        found = table.df.droplevel(0)
        assert found.loc["d"].iloc[0] == found.loc["d"].iloc[2]
        assert found.loc["d"].iloc[3].startswith(f"{fitted['estimate'][1]:.3f}***")
        assert list(found.loc["Observations"]) == ["600"] * 4
        assert list(found.loc["Learner"]) == ["-", "-", "-", "lasso"]


def test_etable_keeps_text_and_takes_labels(tmp_path):
    frame = result([1.0, None, 2.0], {"g_1": AWKWARD}, term=[AWKWARD, "a:b", "c[1]"], outcome=AWKWARD)
    table = dmlframe.etable(frame, caption="5% & co")
    found = cells(table.make("html"))
    assert sum(row.count(AWKWARD) for row in found) == 3
    assert {"a:b", "c[1]"} <= {row[0] for row in found}
    table.save("tex", str(tmp_path / "table.tex"), show=False)
    for latex in (table.make("tex"), (tmp_path / "table.tex").read_text()):
        assert latex.count(AWKWARD_LATEX) == 3
        assert r"\caption{5\% \& co}" in latex
        assert r"By g\_1" in latex
    assert list(dmlframe.etable(frame, labels={"a:b": "Both"}).df.loc["coef"].index) == [AWKWARD, "Both", "c[1]"]


def test_the_views_of_an_analysis(kind, data):
    analysis = kind(data.rename({"g": AWKWARD})).dml.analyze("y", "d", X, by=AWKWARD, learner="lasso", adjust="holm")
    text, found = repr(analysis), cells(analysis._repr_html_())
    assert text.startswith(f"Analysis: the effect of d on y\nControls: x1, x2, x3\nBy: {AWKWARD}\nSettings: 5 folds")
    assert (found[0][0], found[0][-1], found[2][0]) == (AWKWARD, "p_adjusted", "True")
    estimate = found[2][found[0].index("estimate")]
    assert float(estimate) == pytest.approx(analysis.tidy()["estimate"][1], abs=1e-3)
    assert estimate in text.splitlines()[-1]
    assert "<b>" not in analysis._repr_html_()


def test_the_view_of_many_groups_is_short(data):
    groups = data.with_columns(k=(pl.int_range(pl.len()) - 2) // 23)
    with pytest.warns(DMLWarning):
        text = repr(groups.dml.analyze("y", "d", ["x1"], by="k", method="ols"))
    assert "7 more in tidy()" in text
    assert "\n[1] Too few rows: 2." in text
    assert len(text.splitlines()) < 35


@pytest.mark.parametrize(("values", "shown"), [([0.2, 0.03], ["0.200", "0.030"]), ([1e-5, 1e-9], ["<0.001"] * 2)])
def test_several_fits_in_one_column_each_show_their_test(values, shown):
    effects = result([1.0, 2, 3, 4], {"shop": list("aabb"), "g": list("xyxy")}, p_equal=sorted(values * 2)[::-1])
    found = [cell for line in rows(effects) for cell in line if cell.startswith("Equal")]
    assert found == [f"Equal effects (p): {text}" for text in shown for _ in range(2)]


def test_labels_cannot_merge_two_rows():
    found = rows(result([1.0, 2.0], {"g": [1, 2]}), labels={1: "same", 2: "same"})
    assert {"1.000**", "2.000**"} <= {cell for line in found for cell in line}
    with pytest.raises(dmlframe.DMLError, match="takes a dict"):
        dmlframe.table(result([1.0]), labels=["a"])


def test_sensitivity_limits_are_not_shown_as_intervals(data):
    bounds = data.dml.analyze("y", "d", X, learner="ols").sensitivity()
    for show in (dmlframe.to_models, dmlframe.plot):
        with pytest.raises(dmlframe.DMLError, match="plot_sensitivity"):
            show(bounds)


def test_the_table_of_a_sensitivity_analysis(kind, data):
    analysis = data.dml.analyze("y", "d", X, learner="ols", estimand=["coef", "ate"])
    bounds = analysis.sensitivity(0.03, 0.05, benchmark={AWKWARD: "x2"})
    found, last = rows(kind(bounds), digits=3), bounds.row(-1, named=True)
    assert [row[0] for row in found[2:10]] == ["Coefficient", "", "", "", "ATE", "", "", ""]
    assert found[6] == ["ATE", "None", "", "", f"{last['estimate']:.3f}", ""]
    assert found[7][1:4] == ["Assumed", "3.0%", "5.0%"]
    spans = "[{bound_low:.3f}, {bound_high:.3f}]|[{conf_low:.3f}, {conf_high:.3f}]"
    assert found[8][1:] == [
        f"Like {AWKWARD}",
        *("{cf_y:.1%}|{cf_d:.1%}|" + spans).format(**last).replace("-", "−").split("|"),
    ]
    assert found[9][4:] == [f"{last['robustness_value']:.1%}", f"{last['robustness_value_conf']:.1%}"]
    assert r"\caption{Sensitivity to confounding: effect of d on y}" in bounds.dml.table().as_latex()
    with pytest.raises(dmlframe.DMLError, match="fixed columns"):
        bounds.dml.table(columns="estimand")


def test_latex_has_a_numbered_caption_and_a_label():
    frame = result([1.0])
    assert r"\caption{Effect of d on y}\label{tab:effect-of-d-on-y}" in frame.dml.table().as_latex()
    latex = frame.dml.table(label="tab:main_1").tab_header("A & B", "C").tab_source_note("Mine.").as_latex()
    assert r"\caption{A \& B: C}\label{tab:main_1}" in latex
    assert "\\midrule\nObservations" in latex
    assert "caption" not in frame.dml.table(title="").as_latex()
    for label in ("a}b", "", {"d": "Price"}):
        with pytest.raises(dmlframe.DMLError, match="label= is the table's key"):
            frame.dml.table(label=label)


def test_a_table_longer_than_a_page_breaks_between_estimates():
    table = result([1.0] * 40, {"g": range(40)}).dml.table()
    latex = table.as_latex()
    assert (latex.count("g & Coefficient"), latex.count("\\\\*\n & (0.100)")) == (2, 40)
    assert latex.index(r"\begin{longtable}") < latex.index(r"\caption{") < latex.index(r"\endfirsthead")
    assert "longtable" not in table.as_latex(use_longtable=False)


def test_lifts_are_percentages():
    frame = result([-0.1234, 1.5], estimand=["ate(scale='lift')", "ate(scale='ratio')"], std_error=0.02, p_value=0.5)
    assert [row[1] for row in rows(frame)[1:5]] == ["−12.34%", "(2.00%)", "1.5000", "(0.0200)"]
    assert r"[$-$16\%, $-$8\%]" in frame.dml.table(beneath="interval", digits=0).as_latex()


def test_a_reference_period_is_not_called_uncertain():
    found = rows(result([0.0, 1.0], estimand="did", event_time=[-1, 0], std_error=[None, 0.1], p_value=[None, 0.5]))
    assert found[2][1] == "(reference)"
    assert "unknown" not in str(found)


def test_the_value_of_a_policy_is_not_headed_as_the_average_effect(data):
    value = data.dml.analyze("y", "d", X, learner="linear", estimand="ate").policy(rule=pl.col("x1") > 0).tidy()
    assert rows(value)[0][:2] == ["versus", "Gain of the policy"]


def test_only_the_interval_column_says_that_an_instrument_is_weak(kind):
    frame = result([1.0, 1.0], {"g": ["a", "b"]}, note="A note.", conf_low=[0.9, 0.8], conf_high=[1.9, 1.2])
    for plain in (frame, frame.with_columns(interval=pl.lit("score"))):
        assert "Weak" not in str(rows(kind(plain))) + dmlframe.etable(kind(plain)).df.to_string()
    marked = kind(frame.with_columns(interval=pl.Series(["score", "anderson_rubin"])))
    assert [cell for line in rows(marked) for cell in line if cell.startswith("[")] == ["[0.800, 1.200]"]
    assert [model.facts.get("Weak instruments") for model in dmlframe.to_models(marked)] == [None, "d: [0.8, 1.2]"]


def test_an_estimate_without_an_error_keeps_its_figures(kind):
    frame = kind(result([0.000314], std_error=pl.Series([None], dtype=pl.Float64), p_value=None))
    found = rows(frame)
    assert found[1:3] == [["d", "0.000314"], ["", "(—)"]]
    assert "uncertainty is unknown" in found[-1][0]
    assert "nan" not in dmlframe.etable(frame).df.to_string().lower()


def test_a_slope_per_unit_lines_up_with_other_models():
    (model,) = dmlframe.to_models(result([1.0], contrast=pl.Series(["per unit"])))
    assert list(model.coefficients.index) == ["d"]
