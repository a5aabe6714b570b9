"""Coverage of the defaults on random designs.

    python -m benchmarks.statistics.random_coverage [fits] [--first N] [--processes N]

With --further, each design is asked for a lift, a quantile effect or another of the further estimands.
The records go to benchmarks/.draws/random_designs.parquet. `random_designs.design(seed)` rebuilds a design, and
`fit(design)` here fits it.
"""

import argparse
import re
import warnings
from functools import partial

import polars as pl

import dmlframe
from benchmarks.measuring import timed
from benchmarks.simulation import STORE, run
from benchmarks.statistics.random_designs import design
from benchmarks.statistics.random_questions import question
from benchmarks.tables import markdown

RECORDS = STORE.parent / "random_designs.parquet"
FIGURES = ["estimate", "std_error", "conf_low", "conf_high", "p_value"]
TYPES = dict.fromkeys([*FIGURES, "ols_length"], pl.Float64) | dict.fromkeys(["note", "refused", "crash"], pl.String)


def fit(drawn, **options):
    return dmlframe.fit(drawn.frame, "y", "d", drawn.x, n_jobs=1, **drawn.options | options)


def attempt(drawn, **options):
    """For each arm of a design: its figures, any warnings, and the reason if it has no interval."""
    rows, failure = [], {}
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        try:
            rows = fit(drawn, **options).to_dicts()
        except dmlframe.DMLError as error:
            failure = {"refused": str(error)}
        except Exception as error:  # a fault in one design must not end the study
            failure = dict.fromkeys(["refused", "crash"], f"{type(error).__name__}: {error}")
    said, found = list(dict.fromkeys(str(warning.message) for warning in caught)), {}
    for arm in drawn.truths:
        row = next((row for row in rows if arm is None or row["contrast"] == f"{arm} - control"), {})
        found[arm] = dict.fromkeys(TYPES) | {name: row.get(name) for name in [*FIGURES, "note"]} | {"warnings": said}
        if row.get("conf_low") is None or row.get("conf_high") is None:
            found[arm] |= failure or {"refused": row.get("note") or "No interval, and no reason given."}
    return found


def one(seed, make=design):
    """A record for each row of the result."""
    drawn = make(seed)
    (seconds, found), facts = timed(partial(attempt, drawn), cpu=True), drawn.facts
    if facts["ols_is_right"] and facts["rows"] >= max(1000, 50 * facts["columns"]):
        for arm, row in attempt(drawn, method="ols", vcov="HC3", estimand="coef").items():
            found[arm]["ols_length"] = None if row["refused"] else row["conf_high"] - row["conf_low"]
    labels = {"seed": seed, **drawn.factors, **facts, "seconds": seconds}
    return [labels | {"arm": arm, "truth": drawn.truths[arm]} | row for arm, row in found.items()]


def study(seeds, processes, make=design):
    found = run(f"random_{make.__name__}s", seeds, partial(one, make=make), processes).cast(
        TYPES | {"warnings": pl.List(pl.String)}
    )
    truth, answered = pl.col("truth"), pl.col("refused").is_null()
    return found.with_columns(
        covers=pl.when(answered).then(truth.is_between("conf_low", "conf_high")),
        z=pl.when(answered).then((pl.col("estimate") - truth) / pl.col("std_error")),
        warned=pl.col("warnings").list.len() > 0,
        length_ratio=(pl.col("conf_high") - pl.col("conf_low")) / pl.col("ols_length"),
    )


def shown(value, style):
    return "" if value is None else format(value, style)


def figures(found):
    """Coverage and error are over the intervals given. Refusals and warnings are shares of the fits."""
    fits = found.group_by("seed").agg(pl.col("refused").is_not_null().any(), pl.col("warned").any())
    return [
        f"{len(fits):,}",
        shown(found["covers"].mean(), ".1%"),
        shown(found["z"].mean(), "+.2f"),
        shown(fits["refused"].mean(), ".1%"),
        shown(fits["warned"].mean(), ".1%"),
    ]


def commonest(found, column, title):
    """Messages that differ only in their numbers and quoted names count as one."""
    seeds = {}
    for seed, said in found.select("seed", column).drop_nulls().iter_rows():
        for message in [said] if isinstance(said, str) else said:
            kind = re.sub(r"\d+([,.]\d+)*", "#", re.sub(r"(?<!\w)'[^']*'", "'…'", message))
            seeds.setdefault(" ".join(kind.replace("|", "/").split())[:200], set()).add(seed)
    ranked = sorted(seeds.items(), key=lambda item: -len(item[1]))[:10]
    if ranked:
        markdown([title, "Fits", "First seed"], [[kind, len(some), min(some)] for kind, some in ranked])


def report(found, factors):
    fits, coverage, _, refused, warned = figures(found)
    seconds = found.unique("seed")["seconds"].mean()
    print(f"Of {fits} fits, {refused} were refused and {warned} warned about. A fit took {seconds:.2f} s on average.")
    print(f"The {found['covers'].count():,} intervals at 95% covered {coverage}.\n")
    classes = [
        [factor, value, *figures(part)]
        for factor in factors
        for (value,), part in found.sort("rows" if factor == "size" else factor).group_by(factor, maintain_order=True)
    ]
    markdown(["Factor", "Class", "Fits", "Coverage", "Mean error in standard errors", "Refused", "Warned"], classes)

    alarms = found.filter(effect="none", truth=0)["p_value"].drop_nulls() < 0.001
    print(f"With no effect, p < 0.001 in {alarms.sum()} of {len(alarms):,} tests: {shown(alarms.mean(), '.2%')}.\n")
    commonest(found, "refused", "Refusal")
    commonest(found, "warnings", "Warning")

    compared = found.drop_nulls("length_ratio")
    parts = {"all": compared} | {name: compared.filter(estimand=name) for name in ("coef", "ate", "att")}
    print("Where OLS is the right model and rows are plenty, the default's interval over that of OLS with HC3:\n")
    markdown(
        ["Estimand", "Intervals", "Median", "90th percentile"],
        [
            [name, len(part), *(shown(part["length_ratio"].quantile(q, "linear"), ".3f") for q in (0.5, 0.9))]
            for name, part in parts.items()
        ],
    )
    crashes = found.drop_nulls("crash").unique("seed", maintain_order=True)
    print(f"{len(crashes)} fits raised an exception other than DMLError.\n")
    if len(crashes):
        markdown(["Seed", "Exception"], [[row["seed"], " ".join(row["crash"].split())] for row in crashes.to_dicts()])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("fits", type=int, nargs="?", default=5000)
    parser.add_argument("--first", type=int, default=0, help="the first seed")
    parser.add_argument("--processes", type=int, default=-1, help="by default one for each core")
    parser.add_argument("--further", action="store_true")
    options = parser.parse_args()
    found = study(
        range(options.first, options.first + options.fits), options.processes, question if options.further else design
    )
    found.write_parquet(RECORDS)
    report(found, design(options.first).factors)


if __name__ == "__main__":
    main()
