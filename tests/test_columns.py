"""Columns as users write them. Each is checked against the same fit on columns that were added by hand."""

import gc
import pickle
import re
import weakref

import narwhals
import narwhals.stable.v1 as nw1
import narwhals.stable.v2 as nw
import numpy as np
import pandas as pd
import polars as pl
import polars.selectors as cs
import pyarrow as pa
import pytest
from helpers import assert_same, polars_of, quiet
from polars import col

import dmlframe
from dmlframe import DMLError, DMLWarning, formula
from dmlframe.sources import open_source

ROWS = 900


def draw():
    rng = np.random.default_rng(5)
    age, educ, occ = rng.integers(20, 65, ROWS), rng.normal(12, 2, ROWS), rng.integers(1, 5, ROWS) * 10
    d = 0.02 * age + (occ == 20) + rng.normal(size=ROWS)
    return pl.DataFrame(
        {
            "id": np.arange(ROWS),
            "sales": np.exp((0.3 + 0.002 * age) * d + 0.05 * educ - (occ == 20) + rng.normal(size=ROWS) / 3),
            "d": d,
            "age": age.astype(np.int8),
            "educ": educ,
            "occ": occ,
            "sex": rng.choice(["f", "m"], ROWS),
            "state": rng.integers(0, 15, ROWS),
            "year": rng.integers(2000, 2003, ROWS),
            "w": rng.uniform(0.5, 2, ROWS),
        }
    ).with_columns(y=col("sales").log())


DATA = draw()
BASE = {"y": "y", "d": "d", "x": ["age", "educ"], "learner": "ols", "key": "id"}


def fit(frame, **options):
    return dmlframe.fit(frame, **BASE | options)


def analyze(frame, **options):
    return dmlframe.analyze(frame, **BASE | options)


@pytest.mark.parametrize("library", [pl, nw, nw1, narwhals], ids=lambda library: library.__name__)
def test_every_role_takes_an_expression(kind, library):
    def written(c):
        return {
            "y": c("sales").log(),
            "d": c("d") > 1,
            "always": c("educ") * 2,
            "by": c("sex") == "f",
            "cluster": c("id") // 3,
            "weights": c("w") + 1,
            "folds": c("id") // 3 % 4,
            "propensity": c("age") / 100,
            "key": c("id") + 7,
        }

    options = {"x": "age", "estimand": "ate"}
    with quiet():
        found = polars_of(fit(kind(DATA), **written(library.col), **options))
        by_hand = DATA.with_columns(**{f"_{role}": each for role, each in written(col).items()})
        assert_same(found, fit(by_hand, **{role: f"_{role}" for role in written(col)}, **options), 1e-10)
    assert found.select("sex", "outcome", "term").rows() == [(False, "sales", "d"), (True, "sales", "d")]


def test_a_struct_is_the_category_of_its_cells_and_hides_no_column(kind):
    data = DATA.with_columns(pl.when(col("id") > 4).then("year"))
    by_hand = data.with_columns(cell=col("state") * 10_000 + col("year"))
    options = {"key": None, "cluster": "state"}
    with quiet():
        found = analyze(kind(data), absorb=["occ", pl.struct("state", "year")], **options)
        assert_same(found.tidy(), fit(by_hand, absorb=["occ", "cell"], **options))
        found = analyze(kind(DATA), absorb=pl.struct("year", "state"), key=None)
        assert polars_of(found.group_effects("year"))["year"].to_list() == [2000, 2001, 2002]


def test_cells_that_read_alike_stay_apart():
    frame = pl.DataFrame({"a": ["x, y", "x", "x", ""], "b": ["z", "y, z", "y, z", "z"]})
    source, roles = open_source(frame).resolved({"by": pl.struct("a", "b")})
    assert sorted(source.groups(roles.by).sizes) == [1, 1, 2]
    assert source.series(roles.by[0]).null_count() == 1


def test_an_expression_beside_its_own_column_gets_a_title_of_its_own(kind):
    found = polars_of(fit(kind(DATA), d=["d", col("d") ** 2], x=["educ", col("educ") ** 2]))
    by_hand = DATA.with_columns(d2=col("d") ** 2, educ2=col("educ") ** 2)
    assert_same(found, fit(by_hand, d=["d", "d2"], x=["educ", "educ2"]))
    assert found["term"].to_list() == ["d", "d (2)"]
    with pytest.raises(DMLError, match="both y= and x="):
        fit(kind(DATA), y=col("sales").log(), x=col("sales").log())


def test_a_selector_passes_over_what_an_outcome_is_computed_from(kind):
    frame = kind(DATA.select("id", "sales", "d", "age", "educ"))
    for x in (cs.numeric(), nw.selectors.numeric(), pl.all().cast(pl.Float64), nw.all().fill_null(0)):
        assert_same(fit(frame, y=col("sales").log(), x=x), fit(DATA))
    with pytest.warns(DMLWarning, match="passed over 'educ'"):
        found = fit(frame, y=col("sales").log() - col("educ"), x=cs.numeric())
    assert_same(found, fit(DATA, y=col("y") - col("educ"), x="age"))
    older = col("age") > 40  # the age behind a group is still a control
    assert_same(fit(frame, y=col("sales").log(), x=cs.numeric(), by=older), fit(DATA, by=older))


def test_a_missing_value_passes_no_threshold(kind):
    frame = kind(DATA.with_columns(dose=pl.when(col("id") >= 100).then("d").otherwise(np.nan)))
    with quiet():
        assert_same(fit(frame, d=col("dose") > 1), fit(DATA[100:], d=col("d") > 1))
    assert polars_of(fit(frame, d=col("dose").fill_nan(0)))["n_obs"][0] == ROWS


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"x": col("age").unique()}, "values for 900 rows"),
        ({"x": col("sex").cast(pl.Int64)}, "cannot be computed"),
        ({"x": col("age").str.len_chars()}, "cannot be computed"),
        ({"x": nw.col("agee") + 1}, "Did you mean 'age'"),
        ({"x": pl.nth(3) * pl.nth(4)}, "goes by position"),
        ({"x": formula("age + C(ocupation)")}, "Unknown column in x=: 'ocupation'"),
        ({"x": formula("age + d:age")}, "reads 'd', an outcome or a treatment"),
        ({"x": formula("nothing(age)")}, "cannot be computed"),
        ({"x": formula("log(age - 20)")}, "infinite values"),
        ({"absorb": formula("C(occ)")}, 'Write absorb="occ"'),
    ],
)
def test_what_cannot_be_computed_says_why(options, words):
    with pytest.raises(DMLError, match=re.escape(words)), quiet():
        fit(DATA, **options)


@pytest.mark.parametrize("text", ["y ~ age", "age | state", "age +", "(age", 3])
def test_a_formula_is_only_a_right_side(text):
    with pytest.raises(DMLError, match="formula"):
        formula(text)


@pytest.mark.skipif(not hasattr(pd, "col"), reason="pandas 3 has expressions")
def test_pandas_expressions(kind):
    found = fit(kind(DATA), y=np.log(pd.col("sales")), x=[pd.col("age"), pd.col("educ") * 2])
    assert_same(found, fit(DATA))
    assert polars_of(found)["outcome"][0] == "sales"
    with pytest.raises(DMLError, match="Did you mean 'sales'"):
        fit(kind(DATA), y=pd.col("sale") + 1)


@pytest.mark.parametrize(
    "text",
    [
        "(age + educ)**2 + C(occ)",
        "C(occ)*sex + I(age**2) + np.sqrt(educ)",
        "educ*C(occ) + age:sex",
        "bs(educ, df=5) + poly(age, 2):sex",
    ],
)
def test_a_formula_gives_the_regression_of_statsmodels(kind, text):
    from statsmodels.formula.api import ols

    rows = DATA.to_pandas().astype({"age": float, "sex": object})
    expected = ols("y ~ d + " + text.replace("poly(age, 2):sex", "age:sex + I(age**2):sex"), rows).fit()
    if "poly" in text:  # its columns are centred, so without the main effect they span another space
        text, expected = text + " + sex", ols(expected.model.formula + " + sex", rows).fit()
    found = polars_of(fit(kind(DATA), x=formula(text), method="ols"))
    assert found["estimate"][0] == pytest.approx(expected.params["d"], rel=1e-9)


def test_a_factor_stays_one_categorical_column(kind):
    options = {"learner": "lasso", "key": None}
    by_hand = DATA.with_columns(col("occ").cast(pl.String).cast(pl.Categorical).alias("C(occ)"))
    assert_same(fit(kind(DATA), x=formula("age + C(occ)"), **options), fit(by_hand, x=["age", "C(occ)"], **options))


def test_a_gap_is_missing_only_in_the_terms_that_read_it():
    frame = DATA.with_columns(pl.when(col("id") > 9).then("sex"), pl.when(col("id") > 4).then("educ"))
    source, roles = open_source(frame).resolved({"x": formula("scale(educ) + age:sex + log(age)")})
    gaps = {str(name): source.series(name).fill_nan(None).null_count() for name in roles.x}
    assert gaps == {"scale(educ)": 5, "log(age)": 0, "age:sex[f]": 10, "age:sex[m]": 10}


def test_formulas_and_expressions_are_replayed_on_new_rows(kind):
    analysis = analyze(kind(DATA))
    cate = analysis.cate([formula("cr(educ, df=3) + center(age):sex + C(occ)"), col("w").log()])
    whole = polars_of(cate.predict(kind(DATA)))
    assert whole.columns == [*DATA.columns, "effect", "effect_std_error", "effect_low", "effect_high"]
    few = DATA.filter(sex="m").head(3).select("educ", "age", "sex", "w", col("occ").cast(pl.Float64))
    found = pl.from_arrow(cate.predict(few.to_arrow()))
    assert pickle.loads(pickle.dumps(cate.on)) == cate.on
    np.testing.assert_allclose(found["effect"], whole.filter(sex="m")["effect"][:3], rtol=1e-9)
    with pytest.warns(dmlframe.DMLWarning, match="did not see|is missing in all"):
        assert cate.predict(few.with_columns(sex=pl.lit("x"), occ=99))["effect"].is_finite().sum() == 3
    assert len(cate.curve("w", points=5)) == 5
    with pytest.raises(DMLError, match="which the fit used: 'educ'"):
        cate.predict(few.drop("educ"))


def test_a_policy_replays_its_formula():
    data = DATA.with_columns(col("d") > 1, y=col("y") + 3 * (col("d") > 1) * (col("educ") - 12))
    policy = analyze(data, estimand="ate").policy(formula("scale(educ)"), depth=1)
    assert policy.predict(pl.DataFrame({"educ": [15.0, 16.0]}))["treat"].to_list() == [True, True]
    assert policy.predict(pl.DataFrame({"educ": [8.0]}))["treat"].to_list() == [False]


@pytest.mark.parametrize(
    "on", [col("age") - col("age").mean(), formula("I(age - age.mean())")], ids=["expr", "formula"]
)
def test_a_column_that_would_mean_something_else_on_new_rows_is_refused_there(on):
    cate = analyze(DATA).cate(on)
    np.testing.assert_allclose(cate.predict(DATA)["effect"], analyze(DATA).cate("age").predict(DATA)["effect"])
    with pytest.raises(DMLError, match="computed from other rows"):
        cate.predict(DATA.head(5))


def test_later_questions_know_a_computed_column_by_its_title():
    old = (col("age") > 40).alias("old")
    found, expected = analyze(DATA, x=[old, "educ"]), analyze(DATA.with_columns(old), x=["old", "educ"])
    assert found.group_effects("old").equals(expected.group_effects("old"))
    assert found.sensitivity(benchmark="old").equals(expected.sensitivity(benchmark="old"))
    with pytest.raises(DMLError, match="both y= and on="):
        found.cate(col("y") * col("age"))


def test_verbs_add_no_computed_column_and_the_chain_equals_fit(kind):
    frame, options = kind(DATA), BASE | {"y": col("sales").log(), "x": formula("age*educ + C(occ)")}
    added = [
        (dmlframe.with_folds(frame, cluster=col("id") // 3, stratify=col("d") > 0), ["fold"]),
        (dmlframe.with_effects(frame, **options, learner_effect="ols"), ["effect"]),
        (
            dmlframe.with_residuals(frame, **options),
            ["sales_hat", "sales_resid", "d_hat", "d_resid", "fold", "dml_design"],
        ),
    ]
    for result, names in added:
        assert polars_of(result).drop(names).equals(DATA)
    assert_same(result.dml.estimate(), fit(frame, **options))


@pytest.mark.parametrize("source", ["polars", "pandas", "lazy", "duckdb"])
def test_the_chain_carries_expressions_and_never_takes_the_column_named_like_one(source):
    options = {
        "x": "educ",
        "cluster": col("age") // 2,
        "weights": col("w") ** 2,
        "by": [(col("occ") > 20).alias("high")],
    }
    options["by"].append(pl.date(col("year") // 2002 + 2000, 1, 1).alias("from"))
    if source == "duckdb":
        frame = pytest.importorskip("duckdb").from_arrow(DATA.to_arrow())
    else:
        frame = {"polars": DATA.clone, "pandas": DATA.to_pandas, "lazy": DATA.lazy}[source]()
    found = nw.from_native(dmlframe.estimate(dmlframe.with_residuals(frame, **BASE | options))).lazy().collect("polars")
    assert found["high"].to_list() == [False, False, True, True] and found.schema["from"].is_temporal()
    assert_same(found.to_native(), fit(DATA, **options))


@pytest.mark.parametrize("options", [{"absorb": pl.struct("state", "year")}, {"x": formula("educ + C(state):C(age)")}])
def test_the_chain_carries_computed_levels_that_were_absorbed(options):
    with quiet():
        assert_same(DATA.dml.with_residuals(**BASE | options).dml.estimate(), fit(DATA, **options))


def test_a_benchmark_leaves_out_every_term_of_its_column():
    terms = {"square": col("age").cast(float) ** 2, "product": col("age") * col("educ")}
    by_hand = DATA.with_columns(**terms).dml.analyze(**BASE | {"x": ["age", "educ", *terms]})
    analysis = DATA.dml.analyze(**BASE | {"x": formula("age*educ + I(age**2)")})
    for given, names in [
        ("age", ["age", *terms]),
        (formula("I(age**2)"), ["square"]),
        (nw.col("educ"), ["educ", "product"]),
    ]:
        found, expected = analysis.sensitivity(benchmark=given), by_hand.sensitivity(benchmark=[names])
        np.testing.assert_allclose(
            found[1, ["cf_y", "cf_d", "shift"]], expected[1, ["cf_y", "cf_d", "shift"]], rtol=1e-5
        )


@pytest.mark.parametrize("on", ["educ + I(educ**2)", "bs(educ, df=4)"])
def test_a_curve_moves_every_term_of_its_column(on):
    cate = DATA.dml.analyze(**BASE).cate(formula(on))
    curve, loaded = cate.curve(points=7), pickle.loads(pickle.dumps(cate))
    np.testing.assert_allclose(curve["estimate"], loaded.predict(curve.select("educ"))["effect"])
    assert cate.curve("educ", points=7).equals(curve)


def test_a_computed_modifier_is_drawn_and_an_interaction_has_no_one_curve():
    pytest.importorskip("altair")
    analysis = DATA.dml.analyze(**BASE)
    assert analysis.cate(col("educ").log().alias("log educ")).plot().to_dict()["title"]["text"].endswith("by log educ")
    with pytest.raises(DMLError, match="no single curve"):
        analysis.cate(formula("age*educ")).curve("age")


@pytest.mark.parametrize(
    "ask",
    [
        lambda analysis: analysis.cate(["w", "sex"]),
        lambda analysis: analysis.cate([col("w").log(), "sex"], learner="lasso"),
        lambda analysis: analysis.policy(["w", "sex"], cost=0.5),
        lambda analysis: analysis.policy(rule=col("w") > 1),
    ],
)
def test_a_pickled_cate_or_policy_predicts_and_holds_no_other_column(kind, ask):
    secret = pl.format("secret {}", "id").cast(pl.Categorical)
    frame = kind(DATA.with_columns(col("d") > 1, col("sex").cast(pl.Categorical), email=secret))
    model = ask(frame.dml.analyze(**BASE, estimand="ate"))
    packed = pickle.dumps(model)
    assert b"secret" not in packed and b"email" not in packed
    loaded = pickle.loads(packed)
    assert polars_of(loaded.predict(frame[:9])).equals(polars_of(model.predict(frame[:9])))


def test_a_pickle_of_a_lazy_frames_fit_says_why_it_has_no_benchmark():
    with pytest.raises(DMLError, match="no rows of a lazy frame"):
        pickle.loads(pickle.dumps(DATA.lazy().dml.analyze(**BASE))).sensitivity(benchmark="age")


def test_another_librarys_learner_gets_a_computed_column_by_its_title():
    from sklearn.compose import make_column_transformer
    from sklearn.linear_model import LinearRegression
    from sklearn.pipeline import make_pipeline

    learner = make_pipeline(make_column_transformer(("passthrough", ["age", "educ"])), LinearRegression())
    assert_same(fit(DATA, x=["age", col("educ") * 2, "w"], learner=learner), fit(DATA, learner=LinearRegression()))


def test_index_levels_are_columns_that_selectors_pass_over():
    frame = DATA.select("id", "state", "sex", "y", "d", "age", "educ").to_pandas().set_index(["state", "id", "sex"])
    options = {"cluster": "state", "by": "sex"}
    found = fit(frame, x=cs.numeric(), **options)
    assert_same(found, fit(DATA, **options))
    assert found["sex"].tolist() == ["f", "m"]
    residuals = frame.dml.with_residuals(**BASE, **options)
    assert residuals.index.equals(frame.index)
    assert_same(residuals.dml.estimate(), found)
    assert_same(fit(frame, x=formula("age + C(state)")), fit(DATA, x=formula("age + C(state)")))
    assert analyze(frame, by="sex").cate("age").predict(frame.head())["effect"].notna().all()
    packed = pickle.dumps(open_source(frame.rename_axis(["state", "secret", "sex"])).narrowed(["state", "y"]))
    assert b"secret" not in packed
    assert pickle.loads(packed).series("state").to_list() == DATA["state"].to_list()


@pytest.mark.parametrize(
    ("shared", "apart"),
    [
        ({"x": ["age", "w"], "weights": "w"}, {"x": ["age", "w"], "weights": "w2"}),
        ({"x": ["age", "w"], "weights": "w", "missing": "indicator"}, {"x": ["age", "w"], "weights": "w2"}),
        ({"x": ["age", "sex"], "by": "sex"}, {"x": "age", "by": "sex"}),
        ({"x": ["age", "state"], "absorb": "state", "key": None}, {"x": "age", "absorb": "state", "key": None}),
        ({"x": ["age", "id"]}, {"x": ["age", "id"], "key": "id2"}),
        ({"cluster": "state", "folds": "state"}, {"cluster": "state", "folds": "state2"}),
    ],
)
def test_one_column_in_roles_that_agree(kind, shared, apart):
    data = DATA.with_columns(pl.when(col("id") > 9).then("w"), pl.when(col("id") < 800).then("sex"))
    data = data.with_columns(pl.all().name.suffix("2"))
    with quiet():
        assert_same(fit(kind(data), **shared), fit(data, **apart))


@pytest.mark.parametrize(
    ("role", "text", "code"),
    [
        ("x", "C(occ)", 'dmlframe.formula("C(occ)")'),
        ("x", "i.occ", 'dmlframe.formula("C(occ)")'),
        ("x", "age:educ", 'dmlframe.formula("age:educ")'),
        ("x", "state^year", 'dmlframe.formula("C(state):C(year)")'),
        ("x", "c.age##i.occ", 'dmlframe.formula("age*C(occ)")'),
        ("x", "c.age##c.age", 'dmlframe.formula("age + I(age * age)")'),
        ("x", "age + age^2 + ln(educ)", 'dmlframe.formula("age + I(age**2) + log(educ)")'),
        ("y", "log(sales)", 'pl.col("sales").log()'),
        ("d", "d:age", '(pl.col("d") * pl.col("age")).alias("d:age")'),
        ("absorb", "state^year", 'pl.struct("state", "year")'),
        ("absorb", "occ + i.state#i.year", '["occ", pl.struct("state", "year")]'),
        ("cluster", "C(state)", '"state"'),
    ],
)
def test_text_from_another_language_gets_a_spelling_that_works(role, text, code):
    with pytest.raises(DMLError) as caught:
        fit(DATA, **{role: text}, key=None)
    assert str(caught.value).endswith(f"Write {role}={code}")
    with quiet():
        assert fit(DATA, **{role: eval(code)}, key=None)["estimate"].is_finite().all()


def test_arrow_columns_are_read_and_returned_in_their_own_types():
    arms = pd.Categorical(np.where(DATA["d"] > 1, "high", "low"), ["low", "high"], ordered=True)
    frame = DATA.to_pandas().assign(d=arms).astype({"occ": "category", "sex": "category", "year": "int16"})
    table = pa.Table.from_pandas(frame).append_column("unused", pa.array([[1]] * ROWS))
    table = pa.concat_tables([table[:100], table[100:]])
    options = {"x": [cs.categorical(), "age"], "by": ["sex", "year"]}
    found = fit(table, **options)
    assert_same(pl.from_arrow(found), fit(frame, **options))
    assert found["contrast"][0].as_py() == "high - low"
    assert found.schema.types[:2] == table.select(["sex", "year"]).schema.types
    assert dmlframe.with_folds(table).drop_columns("fold").equals(table)


def test_a_later_write_does_not_change_a_held_fit():
    frame = DATA.to_pandas()
    analysis = analyze(frame)
    frame.loc[:, "w"] = 1.0
    frame.loc[:400, "age"] = 0
    assert_same(analysis.cate(["w", "age"]).tidy(), analyze(DATA).cate(["w", "age"]).tidy())


def test_a_pickled_category_holds_no_other_columns_labels():
    frame = pl.DataFrame({"email": ["secret@example.org", "b"], "sex": ["f", "m"]}).cast(pl.Categorical)
    source = open_source(frame)
    packed = pickle.dumps((source.narrowed(["sex"]), source.groups(("sex",)).detached()))
    assert b"secret" not in packed
    narrow, groups = pickle.loads(packed)
    assert narrow.result(pl.DataFrame({"n": [1, 2]}), narrow.key_columns(groups, [0, 1]))["sex"].equals(
        frame["sex"], check_dtypes=True
    )


def test_the_accessor_does_not_keep_a_frame_alive(kind):
    frame = kind(DATA.clone())
    gc.disable()
    try:
        frame.dml.fit(**BASE)
        alive = weakref.ref(frame)
        del frame
        assert alive() is None
    finally:
        gc.enable()
