"""Inputs that just work: each gives the clean data's answer."""

import datetime as dt
from decimal import Decimal
from fractions import Fraction

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from clean_data import assert_near, clean, fit, noise, put, refusal, warned
from helpers import assert_same, names, polars_of, row
from polars import col

import dmlframe

DATA = clean()
WHOLE = DATA.with_columns((col("y", "d", "a", "b") * 10).round())


# On so few rows a forest is biased by several standard errors, and the fit rightly says so.
FOREST = pytest.param("forest", marks=pytest.mark.filterwarnings("ignore:The learners missed"))


def test_the_clean_data_is_confounded_and_its_controls_remove_that():
    assert row(fit(clean(), method="unadjusted"))["conf_low"] > 1
    assert_near(fit(clean()), 0.5)
    assert_near(fit(clean(), d="t", x=["a", "b", "d", "region"]), 1)


@pytest.mark.parametrize("learner", ["lasso", "ols", "plugin_lasso", FOREST])
@pytest.mark.parametrize(
    "change",
    [[col("a") * 50_000], [col("a") * 1e-8, col("b") * 1e8], [col("a") + 1e9]],
    ids=["dollars", "tiny beside huge", "far origin"],
)
def test_the_scale_and_origin_of_a_control_change_nothing(kind, learner, change):
    data = DATA.with_columns((col("a") * 1024).round() / 1024)  # so that adding 1e9 loses no digit
    options = {"x": ["a", "b", "t", "region"], "key": "id", "learner": learner}
    assert_same(fit(kind(data.with_columns(change)), **options), fit(data, **options), rtol=1e-6)


def test_the_units_of_the_outcome_and_treatment_only_rescale_the_answer(kind):
    scaled = row(fit(kind(DATA.with_columns(col("y") * 1e30, col("d") * 1e-30))))
    assert scaled["estimate"] == pytest.approx(row(fit(DATA))["estimate"] * 1e60, rel=1e-6)


@pytest.mark.parametrize("dtype", [pl.Categorical, pl.Enum(["west", "unused", "south", "north", "east"])], ids=str)
def test_a_category_equals_its_text(kind, dtype):
    unrelated = pl.Series(["zebra", "west", "apple"], dtype=pl.Categorical)  # moves the physical codes
    assert_same(fit(kind(DATA.with_columns(col("region").cast(dtype)))), fit(DATA))
    del unrelated


def test_a_category_equals_its_indicators(kind):
    dummies = DATA.to_dummies("region", drop_first=True)
    x = ["a", "b", *(name for name in dummies.columns if name.startswith("region"))]
    assert_same(fit(kind(DATA), method="ols"), fit(dummies, x=x, method="ols"))


@pytest.mark.parametrize("form", ["polars", "pandas", "arrow"])
def test_a_category_of_integers_is_no_number(form):
    codes = DATA.with_columns(col("region").replace_strict({"east": 1, "north": 2, "south": 3, "west": 4}))
    frame = codes.to_pandas()
    if form == "polars":
        frame = codes.with_columns(col("region").cast(pl.String).cast(pl.Categorical))
    elif form == "pandas":
        frame["region"] = pd.Categorical(frame["region"], [4, 2, 9, 1, 3])
    else:
        frame["region"] = pd.arrays.ArrowExtensionArray(pa.array(frame["region"]).dictionary_encode())
    assert_same(fit(frame), fit(DATA))


@pytest.mark.parametrize("dtype", [pl.Int16, pl.Int64, pl.Float32, pl.Decimal(12, 2), pl.Decimal(9, 0)], ids=str)
def test_whole_numbers_of_any_type_equal_floats(kind, dtype):
    assert_same(fit(kind(WHOLE.with_columns(col("y", "d", "a", "b").cast(dtype)))), fit(WHOLE))


@pytest.mark.parametrize("dtype", [pl.Boolean, pl.UInt8, pl.UInt64], ids=str)
def test_a_flag_of_any_type_equals_floats(kind, dtype):
    typed, floats = (DATA.with_columns(col("t").cast(each)) for each in (dtype, pl.Float64))
    for roles in ({"x": ["a", "t"]}, {"d": "t"}, {"y": "t"}):
        assert_same(fit(kind(typed), **roles), fit(floats, **roles))


def objects(values):
    return pd.Series(list(values), dtype=object)


def arrow(values, dtype):
    return pd.Series(pd.arrays.ArrowExtensionArray(pa.array(values).cast(dtype)))


PANDAS_NUMBERS = {
    "Int32": lambda values: values.astype("Int32"),
    "Float64": lambda values: values.astype("Float64"),
    "float16": lambda values: values.astype("float16"),
    "longdouble": lambda values: values.astype(np.longdouble),
    "sparse": lambda values: values.astype(pd.SparseDtype(float, 0.0)),
    "arrow integers": lambda values: values.astype("int64[pyarrow]"),
    "arrow long decimals": lambda values: arrow(values, pa.decimal256(50, 2)),
    "object floats": objects,
    "object integers": lambda values: objects(map(int, values)),
    "object integers and floats": lambda values: objects(int(v) if v > 0 else v for v in values),
    "object decimals": lambda values: objects(map(Decimal, values)),
    "object long decimals": lambda values: objects(Decimal(f"{v:.50f}") for v in values),
    "object decimals and integers": lambda values: objects(int(v) if v > 0 else Decimal(v) for v in values),
    "object fractions": lambda values: objects(map(Fraction, values)),
}


@pytest.mark.parametrize("form", PANDAS_NUMBERS)
def test_every_pandas_form_of_numbers_equals_floats(form):
    frame = WHOLE.to_pandas()
    frame = frame.assign(**{name: PANDAS_NUMBERS[form](frame[name]) for name in ("y", "d", "a")})
    assert_same(fit(frame), fit(WHOLE))


@pytest.mark.parametrize("gap", [None, np.nan, pd.NA, pd.NaT, Decimal("NaN")], ids=repr)
@pytest.mark.parametrize("convert", [float, int, Decimal])
def test_every_pandas_form_of_a_gap_is_missing(gap, convert):
    frame = WHOLE.to_pandas().assign(a=objects([gap, *map(convert, WHOLE["a"][1:])]))
    result, messages = warned(fit, frame)
    assert messages == ["Dropped 1 rows with missing values ('a': 1)."]
    assert_same(result, fit(WHOLE[1:]))


TIMES = {
    "datetime": (col("b") * 1e6).cast(pl.Int64).cast(pl.Datetime("ms")),
    "zoned": (col("b") * 1e9 + 1.7e15).cast(pl.Int64).cast(pl.Datetime("us", "Asia/Tokyo")),
    "duration": (col("b") * 1e6).cast(pl.Int64).cast(pl.Duration("us")),
    "nanoseconds": col("b").cast(pl.Int64).cast(pl.Duration("ns")),
    "time of day": ((col("b") + 100) * 1e9).cast(pl.Int64).cast(pl.Time),
}


@pytest.mark.parametrize("form", TIMES)
def test_a_duration_or_a_time_within_one_day_is_a_control_as_elapsed_time(kind, form):
    assert_same(fit(kind(WHOLE.with_columns(TIMES[form])), key="id"), fit(WHOLE, key="id"), rtol=1e-6)


def test_pandas_periods_and_date_objects_equal_timestamps():
    frame = WHOLE.to_pandas()
    moments = pd.Timestamp("2020-01-01") + pd.to_timedelta(frame["b"] * 12, unit="h")
    mixed = objects(moment.to_pydatetime() if moment.hour else moment.date() for moment in moments)
    offset = moments.dt.tz_localize(dt.timezone(dt.timedelta(hours=5, minutes=30)))
    for column in (moments.dt.to_period("h"), mixed, offset):
        assert_same(fit(frame.assign(b=column), key="id"), fit(frame.assign(b=moments), key="id"), rtol=1e-6)


def test_a_date_equals_its_midnight(kind):
    dates = WHOLE.with_columns(col("b").cast(pl.Int32).cast(pl.Date))
    assert_same(fit(kind(dates.with_columns(col("b").cast(pl.Datetime("ns"))))), fit(dates))


def test_a_duration_as_the_outcome_counts_in_days(kind):
    hours = WHOLE.with_columns(pl.duration(hours=col("y").cast(pl.Int64)).alias("y"))
    assert_same(fit(kind(hours)), fit(WHOLE.with_columns(col("y") / 24)), rtol=1e-6)


def test_timestamps_a_nanosecond_apart_are_different_keys(kind):
    stamped = DATA.with_columns((col("id") + 17 * 10**17).cast(pl.Datetime("ns")))
    assert_near(fit(kind(stamped), key="id"), 0.5)


def test_a_day_is_one_cluster_in_every_unit(kind):
    days = DATA.with_columns((col("id") % 40).cast(pl.Date))
    nanoseconds = days.with_columns(col("id").cast(pl.Datetime("ns")))
    assert_same(fit(kind(nanoseconds), cluster="id"), fit(days, cluster="id"))


@pytest.mark.parametrize("learner", ["lasso", "ols", "auto"])
def test_constant_controls_change_nothing(kind, learner):
    padded = DATA.with_columns(one=1, label=pl.lit("same"))
    x = ["a", "one", "b", "label", "region"]
    assert_same(fit(kind(padded), x=x, learner=learner), fit(DATA, learner=learner))


def test_duplicated_and_collinear_controls_change_nothing_in_least_squares(kind):
    padded = DATA.with_columns(twin=col("a"), total=col("a") + 2 * col("b"), area=col("region").str.to_uppercase())
    x = ["a", "b", "region", "twin", "total", "area"]
    options = {"method": ["ols", "dml2"], "learner": "ols", "key": "id"}
    assert_same(fit(kind(padded), x=x, **options), fit(DATA, **options), rtol=1e-6)
    assert_near(fit(kind(padded), x=x), 0.5)


@pytest.mark.parametrize("learner", ["lasso", "ols", FOREST])
def test_a_level_found_in_one_row_is_harmless(kind, learner):
    options = {"learner": learner, "key": "id"}
    with_island, without = (
        row(fit(kind(DATA.with_columns(put("region", "island", [7]))), **options)),
        row(fit(DATA, **options)),
    )
    assert with_island["estimate"] == pytest.approx(without["estimate"], abs=without["std_error"] / 2)


def test_a_level_found_in_one_group_leaves_the_other_alone(kind):
    data = DATA.with_columns(put("region", "island", range(0, 40, 2)), half=col("id") % 2)
    both = polars_of(fit(kind(data), by="half"))
    for half in (0, 1):
        assert_same(both[half], fit(data.filter(half=half)))


def test_more_controls_than_rows_stop_only_ols(kind):
    spare = pl.DataFrame(np.random.default_rng(2).normal(size=(100, 150)), names(150))
    wide, x = kind(clean(100).hstack(spare)), ["a", "b", "region", *names(150)]
    assert_near(fit(wide, x=x), 0.5)
    assert "100 rows" in refusal(wide, x=x, method="ols")
    result, messages = warned(fit, wide, x=x, method=["ols", "double_selection"], learner="plugin_lasso")
    assert polars_of(result)["estimate"].is_null().to_list() == [True, False]
    assert len(messages) == 1


def labelled(untreated, treated, dtype=pl.String):
    return DATA.with_columns(col("t").replace_strict({0: untreated, 1: treated}).cast(dtype))


@pytest.mark.parametrize(
    ("data", "contrast"),
    [
        (DATA.with_columns(col("t") == 1), None),
        (DATA.with_columns(col("t") + 1), None),
        (labelled("no", "yes"), "yes - no"),
        (labelled("FALSE", "TRUE"), "TRUE - FALSE"),
        (labelled("Control", "Treated", pl.Categorical), "Treated - Control"),
        (labelled("old", "new", pl.Enum(["old", "unused", "new"])), "new - old"),
        (labelled("9", "10", pl.Categorical), "10 - 9"),
    ],
    ids=["boolean", "1/2", "yes/no", "true/false", "treated/control", "declared order", "category of numbers"],
)
def test_a_two_valued_treatment_equals_zero_and_one(kind, data, contrast):
    result = fit(kind(data), d="t", estimand=["coef", "ate"])
    assert_same(result, fit(DATA, d="t", estimand=["coef", "ate"]))
    assert polars_of(result)["contrast"].to_list() == [contrast] * 2


@pytest.mark.parametrize("dtype", [pl.String, pl.Categorical], ids=str)
def test_other_labels_need_a_reference(kind, dtype):
    frame = kind(labelled("old", "new", dtype))
    assert "'new', 'old'. Say which is untreated with reference=" in refusal(frame, d="t")
    assert "Did you mean 'old'?" in refusal(frame, d="t", reference="Old")
    assert_same(fit(frame, d="t", reference="old"), fit(DATA, d="t"))


@pytest.mark.parametrize(
    ("data", "reference"), [(DATA, 1), (DATA.with_columns(col("t") == 1), True), (labelled("no", "yes"), "yes")]
)
def test_a_reference_overrides_the_natural_order(kind, data, reference):
    flipped = DATA.with_columns(t=1 - col("t"))
    assert_same(fit(kind(data), d="t", reference=reference), fit(flipped, d="t"))


def test_each_arm_gets_a_row_against_the_reference(kind):
    result = polars_of(fit(kind(DATA), d="region", x=["a", "b"], reference="north", method="ols"))
    assert result["contrast"].to_list() == ["east - north", "south - north", "west - north"]
    assert result["term"].to_list() == ["region"] * 3
    arms = [DATA["region"] == arm for arm in ("east", "south", "west")]
    design = np.column_stack([*arms, DATA["a"], DATA["b"], np.ones(len(DATA))])
    np.testing.assert_allclose(result["estimate"], np.linalg.lstsq(design, DATA["y"], rcond=None)[0][:3])


def test_a_reference_goes_to_the_treatments_that_have_that_level(kind):
    frame, options = kind(labelled("no", "yes")), {"d": ["t", "region"], "x": ["a", "b"]}
    result = fit(frame, reference="west", **options)
    assert polars_of(result)["contrast"].to_list() == ["yes - no", "east - west", "north - west", "south - west"]
    assert_same(result, fit(frame, reference={"region": "west"}, **options))
    assert "Did you mean 'region'?" in refusal(frame, reference={"regio": "west"}, **options)
    assert "takes one level" in refusal(frame, reference=["no", "west"], **options)


def test_a_yes_or_no_outcome_equals_zero_and_one(kind):
    assert_same(fit(kind(labelled("no", "yes")), y="t"), fit(DATA, y="t"))


INDEXES = {
    "gaps": pd.Index(np.arange(240)[::-1] * 3, name="row"),
    "duplicates": pd.Index(np.arange(240) % 7),
    "levels": pd.MultiIndex.from_arrays([np.arange(240) % 3, ["p", "q"] * 120], names=["y", "fold"]),
}


@pytest.mark.parametrize("index", INDEXES)
def test_a_pandas_index_and_attrs_are_kept_and_never_used(index):
    frame = DATA.to_pandas().set_axis(INDEXES[index]).rename_axis(columns="variable")
    frame.attrs = {"source": ["survey"]}
    assert_same(fit(frame, by="t"), fit(DATA, by="t"))
    for verb in (dmlframe.with_folds, lambda data: data.dml.with_residuals("y", "d", ["a", "b"], learner="lasso")):
        result, expected = verb(frame), verb(DATA)
        pd.testing.assert_frame_equal(result[frame.columns], frame)
        assert result.attrs == frame.attrs
        assert result.attrs["source"] is not frame.attrs["source"]
        assert list(result.columns) == expected.columns
        for name in expected.columns[7:]:
            wanted = expected[name].to_list()
            assert result[name].tolist() == (wanted if name == "dml_design" else pytest.approx(wanted, rel=1e-8))


@pytest.mark.parametrize("name", ["net income", "âge", 'it\'s "x"', "^a$", "^.*$", "*", "", "0"])
@pytest.mark.parametrize("renamed", ["y", "t", "b", "region", "id", "half"])
def test_any_name_serves_in_any_role(kind, name, renamed):
    data = labelled("no", "yes").with_columns((col("id") % 40).cast(pl.Date), half=pl.Series(["p"] * 120 + ["q"] * 120))

    def answer(frame, titles):
        y, t, b, region, unit, half = (titles.get(old, old) for old in ("y", "t", "b", "region", "id", "half"))
        return fit(frame, y=y, d=t, x=["a", b, region], cluster=unit, by=half, method="ols")

    result = answer(kind(data.rename({renamed: name})), {renamed: name})
    assert result.columns[0] == (name if renamed == "half" else "half")
    np.testing.assert_allclose(result["estimate"], answer(data, {})["estimate"])


def test_pandas_names_may_be_integers():
    frame = DATA.to_pandas().set_axis(range(7), axis=1)
    result = fit(frame, y=1, d=2, x=np.array([4, 5, 6]), by=3, key=0)
    assert_same(result, fit(DATA, by="t", key="id"))
    assert (result.columns[0], result["term"][0], result["outcome"][0]) == (3, "2", "1")
    assert frame.dml.with_residuals(1, 2, [4], learner="ols").columns.tolist()[6:9] == [6, "1_hat", "1_resid"]


def test_pandas_names_may_have_several_levels():
    frame = DATA.to_pandas()
    frame.columns = pd.MultiIndex.from_product([frame.columns, ["mean"]])
    x = [(name, "mean") for name in ("a", "b", "region")]
    assert_same(fit(frame, y=("y", "mean"), d=("d", "mean"), x=x), fit(DATA))
    assert frame.dml.with_folds()["fold"].tolist() == DATA.dml.with_folds()["fold"].to_list()


def test_a_duplicated_name_matters_only_if_it_is_used():
    frame = pd.concat([DATA.to_pandas(), DATA.select("id").to_pandas()], axis=1)
    assert_same(fit(frame), fit(DATA))
    assert frame.dml.with_folds().shape == (240, 9)
    assert "2 columns named 'id'" in refusal(frame, key="id")


def test_unused_columns_of_any_type_are_never_read(kind):
    cluttered = DATA.with_columns(lists=pl.concat_list("a", "b"), price=pl.lit("1,5"), gap=None, huge=np.inf)
    assert_same(fit(kind(cluttered)), fit(DATA))


def test_clusters_are_the_same_as_text_or_as_a_category(kind):
    data = DATA.with_columns(firm=pl.format("firm {}", col("id") % 40), number=col("id") % 40)
    assert_same(
        fit(kind(data.with_columns(col("firm").cast(pl.Categorical))), cluster="firm"), fit(data, cluster="firm")
    )
    assert_same(fit(kind(data), cluster="firm", method="ols"), fit(data, cluster="number", method="ols"))


@pytest.mark.parametrize(
    "labels",
    [
        ["18-24", "25-34", "35-44", "45+"],
        ["1 bedroom", "2 bedroom", "3 bedroom", "studio"],
        ["1st", "2nd", "3rd", "4th"],
        ["A1", "A2", "B1", "B2"],
        ["March", "May", "June", "July"],
    ],
    ids=lambda labels: labels[0],
)
def test_labels_with_digits_are_still_labels(kind, labels):
    data = DATA.with_columns(col("region").replace_strict(["east", "north", "south", "west"], labels))
    assert_same(fit(kind(data), method="ols"), fit(DATA, method="ols"))


def test_a_weight_of_zero_leaves_the_row_out(kind):
    data = DATA.with_columns(w=noise().exp().clip(0.5, 2)).with_columns(put("w", 0.0, range(30)))
    result = fit(kind(data), weights="w")
    assert_same(result, fit(data[30:].with_columns(col("w") * 1000), weights="w"))
    assert row(result)["n_obs"] == 210
