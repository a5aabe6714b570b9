"""What every verb promises: its signature, its result's columns and types, selectors, and an untouched input."""

import inspect
import pydoc

import numpy as np
import pandas as pd
import polars as pl
import polars.selectors as cs
import pytest
from clean_data import clean, fit, noise, put, refusal, warned
from helpers import TEXTBOOK, TEXTBOOK_RESIDUALS, assert_same, polars_of, row
from polars import col
from scipy import stats

import dmlframe
from dmlframe import DMLError

DATA = clean()
VERBS = ["fit", "analyze", "estimate", "with_folds", "with_residuals"]
SCHEMA = {
    **dict.fromkeys(("term", "contrast", "method", "learner", "outcome", "estimand"), pl.String),
    "n_obs": pl.Int64,
    "note": pl.String,
    "interval": pl.String,
    **dict.fromkeys(("statistic", "p_value", "estimate", "std_error", "conf_low", "conf_high"), pl.Float64),
}
IN_PANDAS = {pl.String: str(pd.Series(["text"]).dtype), pl.Int64: "int64", pl.Float64: "float64"}


def residuals(frame, **options):
    return frame.dml.with_residuals(**{"y": "y", "d": "d", "x": ["a", "b", "region"], "learner": "lasso", **options})


def assert_schema(result, like):
    assert type(result) is type(like)
    if isinstance(result, pl.DataFrame):
        assert list(result.schema.items()) == list(SCHEMA.items())
    else:
        assert [(name, str(dtype)) for name, dtype in result.dtypes.items()] == [
            (name, IN_PANDAS[dtype]) for name, dtype in SCHEMA.items()
        ]
        pd.testing.assert_index_equal(result.index, pd.RangeIndex(len(result)))


@pytest.mark.parametrize("verb", VERBS)
def test_both_routes_show_every_parameter_and_the_same_help(kind, verb):
    function, method = getattr(dmlframe, verb), getattr(kind(DATA).dml, verb)
    frame, *parameters = inspect.signature(function).parameters.values()
    assert frame.name == "frame"
    assert list(inspect.signature(method).parameters.values()) == parameters
    assert all(each.kind not in (each.VAR_KEYWORD, each.VAR_POSITIONAL) for each in parameters)
    assert all(each.annotation is not each.empty for each in parameters)
    for route in (function, method):
        shown = pydoc.render_doc(route, renderer=pydoc.plaintext)
        assert function.__doc__.splitlines()[0] in shown
        assert all(f"{each.name}:" in shown for each in parameters)


def test_fit_explains_each_option_and_the_other_verbs_share_its_defaults():
    options = inspect.signature(dmlframe.fit).parameters
    assert [name for name in options if f"    {name}: " not in dmlframe.fit.__doc__] == []
    assert inspect.signature(dmlframe.analyze).parameters == options
    for name, parameter in inspect.signature(dmlframe.with_residuals).parameters.items():
        assert parameter.default == options[name].default


def test_the_accessor_the_function_and_pipe_agree(kind):
    frame, roles = kind(DATA), ("y", "d", ["a", "b", "region"])
    expected = fit(frame)
    assert_same(frame.dml.fit(*roles, learner="lasso"), expected)
    assert_same(frame.pipe(dmlframe.fit, *roles, learner="lasso"), expected)
    assert_same(frame.dml.analyze(*roles, learner="lasso").tidy(), expected)


@pytest.mark.parametrize("thing", [DATA.to_dict(), DATA.to_numpy(), DATA["y"], None], ids=lambda it: type(it).__name__)
def test_something_that_is_no_frame_is_refused(thing):
    assert type(thing).__name__ in refusal(thing)


@pytest.mark.parametrize(
    "options",
    [{}, {"method": "all"}, {"method": "ols"}, {"d": "t", "estimand": ["coef", "ate"]}, {"x": []}],
    ids=str,
)
def test_one_schema_for_every_method(kind, options):
    frame = kind(DATA)
    assert_schema(fit(frame, **options), frame)


def test_the_same_schema_from_residuals(kind):
    frame = residuals(kind(DATA))
    assert_schema(frame.dml.estimate("y_resid", "d_resid"), frame)


def test_the_same_schema_when_every_group_fails(kind):
    frame = kind(DATA.with_columns(d=1.0))
    result, _ = warned(fit, frame, by="t")
    assert result.columns[0] == "t"
    assert_schema(result[list(result.columns[1:])], frame)
    assert polars_of(result).select(cs.float()).null_count().row(0) == (2,) * 6


def test_what_a_row_says():
    answer = row(fit(DATA, level=0.9))
    assert [answer[name] for name in list(SCHEMA)[:9]] == ["d", None, "dml2", "lasso", "y", "coef", 240, None, "t"]
    assert answer["statistic"] == pytest.approx(answer["estimate"] / answer["std_error"])
    squares = residuals(DATA)["d_resid"] ** 2
    effective_rows = squares.sum() ** 2 / (squares**2).sum()
    for found, dof in ((answer, effective_rows - 1), (row(fit(DATA, level=0.9, **TEXTBOOK)), 239)):
        assert (found["conf_high"] - found["estimate"]) / found["std_error"] == pytest.approx(stats.t.ppf(0.95, dof))


def test_adjust_adds_one_column_beside_the_p_value(kind):
    columns = list(fit(kind(DATA), adjust="holm").columns)
    assert columns.pop(columns.index("p_value") + 1) == "p_adjusted"
    assert columns == list(SCHEMA)


@pytest.mark.parametrize(
    "x",
    [
        cs.exclude("id", "t"),
        [cs.float(), "region"],
        [cs.matches("^[abyd]$"), cs.string(), "a"],
        pl.exclude("id", "t"),
        col("region", "b", "a"),
        ("b", "region", "a"),
        {"a", "b", "region"},
        pd.Index(["a", "b", "region"]),
    ],
    ids=["exclude", "type", "overlapping", "expression", "columns", "tuple", "set", "index"],
)
def test_every_way_to_name_the_controls(kind, x):
    assert_same(fit(kind(DATA), x=x), fit(DATA))


def test_a_selector_never_picks_a_column_with_another_role(kind):
    data = DATA.with_columns(
        z=col("d") + noise(), w=1 + col("id") % 2, firm=col("id") % 60, year=col("id") // 60, fold=col("id") % 3
    )
    roles = {"z": "z", "weights": "w", "cluster": "firm", "absorb": "year", "folds": "fold", "key": "id", "by": "t"}
    assert_same(fit(kind(data), x=cs.all(), **roles), fit(data, **roles))


def test_a_selector_for_outcomes_passes_over_the_treatment_and_controls(kind):
    data = DATA.with_columns(y2=col("y") + noise())
    assert polars_of(fit(kind(data), y=cs.float()))["outcome"].to_list() == ["y", "y2"]


def test_a_selector_finds_names_that_look_like_patterns(kind):
    frame = kind(DATA.drop("id", "t").rename({"a": "^a$", "b": "*", "region": "^r.*$"}))
    assert_same(fit(frame, x=cs.all()), fit(DATA))
    assert_same(fit(frame, x="*"), fit(DATA, x="b"))


def test_a_selector_reads_pandas_types_and_names():
    frame = DATA.drop("id", "t").to_pandas().astype({"a": object, "b": "Float64", "region": "category"})
    assert_same(fit(frame, x=cs.numeric()), fit(DATA, x=["a", "b"]))
    assert_same(fit(frame, x=cs.categorical()), fit(DATA, x="region"))
    assert_same(fit(frame.set_axis([0, 1, 2, "2", 4], axis=1), y=0, d=1, x=cs.all()), fit(DATA))


@pytest.mark.parametrize(
    ("x", "words"),
    [
        (cs.starts_with("x_"), "matches no column"),
        (cs.by_name("y"), "matches no column that is free"),
        (cs.by_name("aa"), "names a missing column"),
        (cs.matches("("), "invalid regex"),
    ],
    ids=str,
)
def test_a_selector_that_finds_nothing_is_an_error(kind, x, words):
    assert words in refusal(kind(DATA), x=x)


def test_residuals_are_added_after_the_frames_own_columns(kind):
    frame = kind(DATA.with_columns(z=col("d") + noise(), t=col("t") + 1))
    result = residuals(frame, d=["d", "t"], z="z")
    assert type(result) is type(frame)
    added = [f"{name}_{part}" for name in ("y", "d", "t", "z") for part in ("hat", "resid")]
    assert list(result.columns) == [*frame.columns, *added, "fold", "dml_design"]
    for name in ("y", "d", "t", "z"):
        np.testing.assert_allclose(result[f"{name}_hat"] + result[f"{name}_resid"], frame[name], atol=1e-12)


def test_residuals_are_out_of_fold(kind):
    result = polars_of(residuals(kind(DATA), x=["a", "b"], learner="ols"))
    design, held = np.column_stack([np.ones(240), DATA["a"], DATA["b"]]), (result["fold"] == 2).to_numpy()
    slopes = np.linalg.lstsq(design[~held], DATA["y"].to_numpy()[~held], rcond=None)[0]
    np.testing.assert_allclose(result["y_hat"].to_numpy()[held], design[held] @ slopes)


def test_residuals_then_estimate_is_fit(kind):
    made = residuals(kind(DATA).dml.with_folds(4), folds="fold")
    assert list(made.columns).count("fold") == 1
    result = made.dml.estimate("y_resid", "d_resid", folds="fold", method=["dml1", "dml2"])
    assert_same(result, fit(made, folds="fold", method=["dml1", "dml2"]))


def test_under_a_named_score_each_arm_gets_residuals_on_every_row(kind):
    result = polars_of(residuals(kind(DATA), d="region", x=["a", "b"], reference="west", **TEXTBOOK_RESIDUALS))
    for arm in ("east", "north", "south"):
        observed = result[f"region_{arm}_hat"] + result[f"region_{arm}_resid"]
        np.testing.assert_allclose(observed, DATA["region"] == arm, atol=1e-12)


def test_each_pair_of_arms_gets_residuals_on_its_own_rows(kind):
    result, arms = (
        polars_of(residuals(kind(DATA), d="region", x=["a", "b"], reference="west")),
        ("east", "north", "south"),
    )
    added = [f"{name}_{arm}_{part}" for arm in arms for name in ("y", "region") for part in ("hat", "resid")]
    assert result.columns == [*DATA.columns, *added, "dml_design"]
    for arm in arms:
        paired = DATA["region"].is_in([arm, "west"])
        for name, values in (("y", DATA["y"]), ("region", DATA["region"] == arm)):
            observed = result[f"{name}_{arm}_hat"] + result[f"{name}_{arm}_resid"]
            assert observed.is_not_null().to_list() == paired.to_list()
            np.testing.assert_allclose(observed.filter(paired), values.filter(paired), atol=1e-12)


def test_rows_left_out_get_nulls_and_the_rest_stay_in_place(kind):
    result, (message,) = warned(residuals, kind(DATA.with_columns(put("a", None, [0, 100]))))
    assert message.startswith("Dropped 2 rows")
    result, gone = polars_of(result), col("id").is_in([0, 100])
    assert result["fold"].dtype == pl.Int64
    assert result.filter(gone)[:, 7:].null_count().row(0) == (2,) * 6
    np.testing.assert_allclose(result.remove(gone)[:, 7:-1], residuals(DATA.remove(gone))[:, 7:-1], rtol=1e-8)


def test_a_failed_group_gets_null_residuals(kind):
    result, (message,) = warned(residuals, kind(DATA.with_columns(col("d") * col("t"))), by="t")
    assert message.startswith("1 of 2 groups")
    assert polars_of(result)["y_resid"].is_null().to_list() == (DATA["t"] == 0).to_list()


@pytest.mark.parametrize("name", ["y_hat", "d_resid", "fold"])
def test_residuals_overwrite_nothing(kind, name):
    with pytest.raises(DMLError, match=f"already has '{name}'"):
        residuals(kind(DATA.with_columns(pl.lit(1).alias(name))))


def test_residuals_take_one_learner(kind):
    with pytest.raises(DMLError, match="one learner"):
        residuals(kind(DATA), learner=["lasso", "ols"])


def test_no_verb_changes_its_input(kind):
    def make():
        data = clean().with_columns(put("a", None, range(9)), put("region", None, [9]), w=2.0 + col("id") % 2)
        return kind(data.with_columns(firm=col("id") % 40))

    frame, options = make(), {"weights": "w", "missing": "indicator"}
    for more in ({}, {"by": "t"}, {"absorb": "firm"}, {"learner": "forest"}):
        for verb in (fit, residuals):
            _, messages = warned(verb, frame, **options, **more)
            assert len(messages) == 1 or "by" in more  # half of the rows may be too few to show it
            assert all("'a' is a confounder" in message for message in messages)
    frame.dml.with_folds(stratify="t")
    frame.dml.estimate("y", "d", weights="w")
    assert frame.equals(make())


def test_writing_to_a_pandas_result_or_input_leaves_the_other_alone():
    frame = DATA.to_pandas()
    result, analysis = frame.dml.with_folds(), frame.dml.analyze("y", "d", "a", by="t", learner="ols")
    before = analysis.tidy()
    result.loc[0, ["y", "fold"]] = 9
    assert frame.equals(DATA.to_pandas())
    frame.loc[:, ["y", "t"]] = 7
    assert result["y"][1] == DATA["y"][1]
    pd.testing.assert_frame_equal(analysis.tidy(), before)


def test_a_misspelt_option_names_the_verb():
    with pytest.raises(TypeError, match=r"^with_residuals\(\) got an unexpected keyword argument 'vcov'"):
        DATA.dml.with_residuals("y", "d", ["a"], vcov="HC0")
