"""Policies on columns that SQL could misread, and new rows on which their queries must agree with `predict`."""

from datetime import date, datetime, time, timedelta
from functools import cache

import numpy as np
import polars as pl
from helpers import quiet

import dmlframe

LABELS = ["it's", 'a "b"', "back\\", "\\n", "${env:HOME}", "é漢😀", "100%_", "x'); --", "missing", " pad", "{a}\nb"]
TEXT, NUMBER = "la\"b`e'l \\ ${env:HOME}", "select.é"
ARMS = ["control", "o'clock\\", "${env:HOME}"]
ROWS = 1200


def rows(seed, strange=False):
    rng = np.random.default_rng(seed)

    def draw(values, dtype=None):
        return pl.Series(values, dtype=dtype).gather(rng.integers(0, len(values), ROWS))

    nulls, unseen = [None] * strange, ["new", "", " \t", "\u3000\xa0", "\x1c", "IT'S", "it's ", None] * strange
    moments = [datetime(2024, 3, 31) + timedelta(minutes=37 * i, microseconds=i) for i in range(8)]
    moments += [moments[3] + timedelta(microseconds=i) for i in (-1, 1)] * strange
    frame = pl.DataFrame(
        {
            TEXT: draw([*LABELS, None, " ", *unseen]),
            "plan": draw(["basic", "basic", "plus", *unseen]),
            NUMBER: draw([-2.5, -1e-7, 0.1, 0.3, 7.0, 1e9, np.nan, None]),
            "single": draw([0.1, 0.2, 0.3, 0.7, 0.9, 1.1, *[np.nan, None] * strange], pl.Float32),
            "count": draw([*range(10), *nulls]),
            "member": draw([True, False, False, None]),
            "day": draw([date(1969, 12, 28) + timedelta(i) for i in range(8)] + nulls),
            "seen": draw(moments + nulls),
            "wait": draw([timedelta(hours=7 * i - 20, microseconds=i) for i in range(8)] + nulls),
            "clock": draw([time(3 * i, 1, 2) for i in range(8)] + nulls),
            "store": draw([2**60, 2**60 + 1, None, *[5] * strange]),
            "market": draw(["it's\\", None, *unseen]),
            "d": rng.integers(0, 2, ROWS),
            "arm": draw(ARMS),
            "noise": rng.normal(0, 0.1, ROWS),
        }
    )
    instant = pl.col("seen").dt.replace_time_zone("UTC").dt.convert_time_zone("Europe/Paris")
    return frame.with_columns(instant=instant).with_row_index("id").cast({"id": pl.Int64})


def policy_for(frame, wanted, on, **options):
    frame = frame.with_columns(y=pl.col("d") * (2 * wanted.cast(int) - 1) + pl.col("noise"))
    with quiet():
        fit = dmlframe.analyze(frame, "y", "d", [], estimand="ate", learner="linear", folds=2, n_jobs=1, **options)
        return fit.policy(on)


@cache
def cases():
    """Each policy by name, the new rows, and what `predict` gives them."""
    frame, new, col = rows(0), rows(1, strange=True), pl.col
    gap = col(TEXT).str.strip_chars().fill_null("") == ""
    number, moment = col(NUMBER).fill_nan(None), datetime(2024, 3, 31, 1, 51, 0, 3)
    wanted = {
        "few labels": (col(TEXT).is_in(LABELS[:5]) & ~gap, [TEXT]),
        "other labels and blanks": (col(TEXT).is_in(LABELS[7:]) | gap, [TEXT]),
        "two labels and a Boolean": ((col("plan") == "plus") & col("member").fill_null(False), ["plan", "member"]),
        "false": (~col("member").fill_null(True), ["member"]),
        "missing numbers": (number.is_null() | (number <= -1e-7), [NUMBER]),
        "missing Booleans": (col("member").is_null(), ["member"]),
        "float32": (col("single").is_between(0.25, 0.8), ["single"]),
        "integers and dates": ((col("count") > 6) & (col("day") <= date(1969, 12, 30)), ["count", "day"]),
        "timestamps": ((col("seen") <= moment) ^ (col("wait") > timedelta(hours=-10)), ["seen", "wait"]),
        "instants": (col("seen") <= moment, ["instant"]),
        "times": (col("clock") > time(7), ["clock"]),
        "everyone": (pl.lit(True), ["count"]),
    }
    policies = {name: policy_for(frame, rule.fill_null(False), on) for name, (rule, on) in wanted.items()}
    by_store = (col("count") > 3) ^ (col("store") == 2**60).fill_null(False) ^ col("market").is_null()
    policies["groups"] = policy_for(frame, by_store, ["count"], by=["store", "market"])
    best = pl.when(col("count") < 3).then(pl.lit(ARMS[1])).when(col("count") < 7).then(pl.lit(ARMS[2]))
    arms = frame.with_columns(y=(col("arm") == best.otherwise(pl.lit(ARMS[0]))) + col("noise"))
    options = {"estimand": "ate", "learner": "linear", "reference": "control", "folds": 2, "n_jobs": 1}
    with quiet():
        policies["arms"] = dmlframe.analyze(arms, "y", "arm", [], by="member", **options).policy("count")
        expected = {name: policy.predict(new)["treat"].to_list() for name, policy in policies.items()}
    return policies, new, expected


def check_sql(dialect, run, without=()):
    """`run` gives the rows of a select list on the new rows, in the order of their ids."""
    policies, _, expected = cases()
    names = [name for name in policies if name not in without]
    found = zip(*run([policies[name].to_sql(dialect) for name in names]), strict=True)
    for name, values in zip(names, found, strict=True):
        assert list(values) == expected[name], name


def check_spark(session, folder):
    cases()[1].drop("clock", "wait").with_columns(ticks=cases()[1]["wait"].dt.total_microseconds()).write_parquet(
        path := folder / "rows.parquet"
    )
    table = session.read.parquet(str(path)).selectExpr("*", "ticks * INTERVAL '0.000001' SECOND AS wait")
    table.createOrReplaceTempView("awkward")

    def run(columns):
        return [row[1:] for row in sorted(session.sql(f"SELECT id, {', '.join(columns)} FROM awkward").collect())]

    check_sql("spark", run, without=["times"])
