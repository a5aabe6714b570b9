"""Whatever the frame and the options, the result is a finite answer, a row with noted nulls or a DMLError."""

import math
from collections import Counter

import numpy as np
import polars as pl
from helpers import NUMBERS, quiet
from hypothesis import given, settings
from hypothesis import strategies as st
from polars import selectors as cs

import dmlframe
from dmlframe import DMLError
from dmlframe.learners import Forest

ODD_NAMES = ["^a$", "*", "", " ", "é ü", "it's", "0", "fold", "term", "y_hat", "x[missing]", "row", "literal"]
SELECTING = ["lasso", "auto", "plugin_lasso", "post_lasso", "elastic_net", "adaptive_lasso", "sqrt_lasso", "dantzig"]
LEARNERS = [*SELECTING, "auto", "linear", "ols", "ridge", "spline_lasso", "tree", "boosting", Forest(trees=10)]
METHODS = ["dml2", "dml1", "unadjusted", "ols", "partialling_out", "double_selection", "debiased_lasso", "all"]


def bins(values, count):
    return values.argsort().argsort() * count // max(len(values), 1)


def words(values, labels, dtype=pl.String):
    return pl.Series(np.array(labels)[bins(values, len(labels))].tolist(), dtype=dtype)


NUMERIC = {
    "float": pl.Series,
    "single": lambda values: pl.Series(values, dtype=pl.Float32),
    "far": lambda values: pl.Series(values + 1e9),
    "tiny": lambda values: pl.Series(values * 1e-30),
    "huge": lambda values: pl.Series(values * 1e30),
    "long tail": lambda values: pl.Series(np.exp(2 * values)),
    "mostly zero": lambda values: pl.Series((values - 0.8).clip(0)),
    "count": lambda values: pl.Series(bins(values, 4)).cast(pl.UInt8),
    "decimal": lambda values: pl.Series(values).cast(pl.Decimal(12, 3)),
    "date": lambda values: pl.Series(bins(values, 30)).cast(pl.Date),
    "duration": lambda values: pl.Series(bins(values, 30)).cast(pl.Duration("ns")),
}
FLAGS = {
    "boolean": lambda values: pl.Series(values > 0),
    "one or two": lambda values: pl.Series(1 + bins(values, 2)),
    "yes or no": lambda values: words(values, ["no", "yes"]),
    "rare": lambda values: pl.Series(values > 1.3),
}
LABELS = {
    "text": lambda values: words(values, ["p", "q", "r"]),
    "category": lambda values: words(values, ["1", "2", "10"], pl.Categorical),
    "ordered": lambda values: words(values, ["low", "mid", "high"], pl.Enum(["low", "none", "mid", "high"])),
}
UNITS = {
    "number": lambda values: pl.Series(bins(values, 25)),
    "name": lambda values: words(values, [f"unit{i}" for i in range(15)]),
    "date": NUMERIC["date"],
}
TROUBLE = {
    "constant": lambda values: pl.Series(np.ones(len(values))),
    "null": lambda values: pl.Series([None] * len(values)),
    "infinite": lambda values: pl.Series(np.where(values > 2, np.inf, values)),
    "one outlier": lambda values: pl.Series(np.where(np.arange(len(values)) == 0, 1e12, values)),
    "one apart": lambda values: pl.Series(np.arange(len(values)) == 0),
    "numbers as text": lambda values: pl.Series(values).cast(pl.String),
    "blank": lambda values: words(values, ["", "NA", "p"]),
    "id": lambda values: pl.Series([f"row{i}" for i in range(len(values))], dtype=pl.String),
    "list": lambda values: pl.Series(values[:, None].tolist(), dtype=pl.List(pl.Float64)),
}
ANY = NUMERIC | FLAGS | LABELS | UNITS | TROUBLE
FITTING = {
    "y": NUMERIC | FLAGS,
    "d": NUMERIC | FLAGS | {"ordered": LABELS["ordered"]},
    "x": NUMERIC | FLAGS | LABELS,
    "z": NUMERIC | FLAGS | LABELS,
    "always": NUMERIC | LABELS,
    "by": FLAGS | LABELS,
    "cluster": UNITS,
    "absorb": UNITS | LABELS,
    "weights": {"even": lambda values: pl.Series(np.exp(values / 4)), "count": NUMERIC["count"]},
    "key": {"float": pl.Series, "id": TROUBLE["id"]},
    "folds": {"count": NUMERIC["count"], "text": LABELS["text"]},
}
OPTIONS = {
    "method": METHODS,
    "score": ["iv_type"],
    "repeats": [2],
    "missing": ["indicator", "indicator", "raise"],
    "vcov": ["HC0", "HC1", "HC2"],
    "adjust": ["holm", "romano_wolf"],
    "max_train_rows": [30],
}


def random_call(seed):
    """A frame and options. Most choices are sensible, or nearly every call would end at the first check."""
    rng = np.random.default_rng(seed)

    def pick(choices):
        return list(choices)[rng.integers(len(choices))]

    rows = pick([0, 1, 5, 20, 25, 40, 60, *[100, 150, 200, 300] * 4])
    counts = {role: int(rng.random() < 0.18) for role in FITTING}
    counts |= {"y": pick([1, 1, 1, 2]), "d": pick([1, 1, 1, 1, 2]), "x": pick([0, 1, 2, 3, 5, 8])}
    counts["cluster"] *= pick([1, 1, 2])
    options = {
        name: pick(values) for name, values in OPTIONS.items() if rng.random() < (0.5 if name == "method" else 0.2)
    }
    options["learner"] = pick(LEARNERS)
    if not counts["absorb"] and rng.random() < 0.3:
        options["estimand"] = "late" if counts["z"] else pick(["ate", "att", ["coef", "ate"]])
    if not counts["folds"]:
        options["folds"] = pick([5, 5, 5, 5, 2, 3, 10, 1])
    if rng.random() < 0.8:
        if "method" in options and ("estimand" in options or options["learner"] not in SELECTING):
            options["method"] = "all"
        if counts["folds"]:
            options.pop("repeats", None)

    shared, columns = rng.normal(size=rows), {}
    for role, count in counts.items():
        for number in range(count):
            forms = FLAGS if role in ("d", "z") and "estimand" in options else FITTING[role]
            values = rng.normal(size=rows) + shared * pick([0, 0.5, 1, 1]) * (role in ("y", "d", "x", "z"))
            series = pick((ANY if rng.random() < 0.06 else forms).values())(shared if rng.random() < 0.04 else values)
            if rng.random() < 0.15:
                gaps = pl.Series(rng.random(rows) < pick([0.02, 0.1, 0.5]))
                series = pl.select(pl.when(~gaps).then(series)).to_series()
            name = pick(ODD_NAMES) if rng.random() < 0.15 else f"{role}{number}"
            name = f"{role}{number}" if name in columns else name
            columns[name] = series
            options.setdefault(role, []).append(name)
    options["x"] = cs.all() if counts["x"] and rng.random() < 0.2 else options.get("x", [])
    frame = pl.DataFrame(columns)
    if rng.random() < 0.5:
        frame = frame.to_pandas(use_pyarrow_extension_array=bool(rng.random() < 0.3))
    return frame, options


def check_fit(seed):
    """Returns which of the three allowed endings the call had."""
    frame, options = random_call(seed)
    try:
        with quiet():
            result = dmlframe.fit(frame, **options)
    except DMLError as error:
        assert str(error)
        return "error"
    finally:
        assert frame.equals(random_call(seed)[0])
    assert type(result) is type(frame)
    ending = "null"
    for note, *numbers in zip(*(result[name].to_list() for name in ("note", "p_value", *NUMBERS)), strict=True):
        p_value, estimate, std_error, low, high = (math.nan if value is None else value for value in numbers)
        if math.isnan(estimate):
            assert isinstance(note, str)
            continue
        assert math.isfinite(estimate)
        if math.isnan(std_error):
            assert isinstance(note, str)
            assert np.isnan([p_value, low, high]).all()
            continue
        ending = "answer"
        assert 0 <= std_error < math.inf
        assert 0 <= p_value <= 1
        assert low <= high
        assert math.isfinite(high - low) or "Weak instrument" in note
    return ending


def check_columns(seed):
    frame, options = random_call(seed)
    shared = {name: value for name, value in options.items() if name in (*FITTING, "learner", "missing")}
    folding = {name: options[name] for name in ("by", "cluster", "key") if name in options}
    for verb, chosen in ((dmlframe.with_residuals, shared), (dmlframe.with_folds, folding)):
        try:
            with quiet():
                result = verb(frame, **chosen)
        except DMLError:
            continue
        width = len(frame.columns)
        if isinstance(result, pl.DataFrame):
            assert all(result[name].equals(frame[name], check_dtypes=True) for name in frame.columns)
            added = result.get_columns()[width:]
        else:
            assert result.iloc[:, :width].equals(frame)
            added = pl.from_pandas(result.iloc[:, width:]).get_columns()
        if verb is dmlframe.with_residuals:
            assert added.pop().name == "dml_design"
        assert all(column.drop_nulls().is_finite().all() for column in added)
    assert frame.equals(random_call(seed)[0])


SEEDS = st.integers(0, 2**32 - 1)


def test_fit_gives_a_finite_answer_a_noted_null_or_an_error():
    endings = Counter()

    @settings(max_examples=150)
    @given(SEEDS)
    def check(seed):
        endings[check_fit(seed)] += 1

    check()
    assert endings["answer"] > 50, "too few calls get past the checks for this test to mean much"
    assert endings["error"] and endings["null"]


@settings(max_examples=50)
@given(SEEDS)
def test_added_columns_are_finite_or_null_and_the_rest_is_untouched(seed):
    check_columns(seed)
