"""Bias, RMSE, coverage and time of `auto` and of single learners.

    python -m benchmarks.statistics.learner_coverage [design ...]

With --auto, only the default learner runs, which takes a fraction of the time. With --rows, it runs on one design at
growing sizes.
"""

import sys
from functools import partial

import numpy as np
import polars as pl

import dmlframe
from benchmarks import peers
from benchmarks.measuring import timed
from benchmarks.simulation import draws, records, summary
from benchmarks.statistics.designs import EFFECT, TUNING, UNSEEN, jumps
from benchmarks.tables import markdown

# The last three are auto's own members, and cost little more.
SHARED = ["auto", "lasso", "plugin_lasso", "spline_lasso"]
ORDER = [*SHARED, "boosting", "forest", "EconML"]
DRAWS = {"shared": 500, "trees": 40, "econml": 5, "time": 2}


def fit(frame, learner):
    return dmlframe.fit(frame, "y", "d", pl.all(), learner=learner, n_jobs=1)


def econml_default(frame):
    import econml.dml  # noqa: F401  (it is loaded before the clock starts)

    x = frame.drop("y", "d").to_dummies(pl.selectors.string()).to_numpy()
    job = partial(peers.econml_default, frame["y"].to_numpy(), frame["d"].to_numpy(), x, frame["d"].n_unique() == 2)
    seconds, (estimate, low, high) = timed(job, cpu=True)
    error = float(estimate - EFFECT)
    return [{"learner": "EconML", "error": error, "covers": bool(low <= EFFECT <= high), "seconds": seconds}]


def seconds(frame):
    learners = [*SHARED, "boosting", "forest"]
    return [{"learner": each, "seconds": timed(partial(fit, frame, each), cpu=True)[0]} for each in learners]


def study(design, parts=DRAWS):
    jobs = {
        "shared": lambda frame: records(fit(frame, SHARED), EFFECT),
        "trees": lambda frame: records(fit(frame, ["boosting", "forest"]), EFFECT),
        "econml": econml_default,
        "time": seconds,
    }
    found = [
        draws(f"{design.__name__}@{part}", count, lambda rng, part=part: jobs[part](design(rng)))
        for part, count in parts.items()
    ]
    found = pl.concat(found, how="diagonal_relaxed")
    if found.filter(learner="auto")["covers"].mean() >= 0.92:
        return found
    # Where auto falls short, boosting gets every draw too, to see whether it would have done better.
    more = draws(
        f"{design.__name__}@boosting", parts["shared"], lambda rng: records(fit(design(rng), "boosting"), EFFECT)
    )
    kept = found.filter((pl.col("learner") != "boosting") | pl.col("covers").is_null())
    return pl.concat([kept, more], how="diagonal_relaxed").sort(
        pl.col("learner").cast(pl.Enum(ORDER)), maintain_order=True
    )


def cell(row):
    return f"{row['coverage']:.0%}, {row['bias']:+.3f}, {row['rmse']:.3f}, {row['seconds']:.2g} s"


def main(chosen):
    for designs in (TUNING, UNSEEN):
        headline, others = [], []
        for design in designs:
            if chosen and design.__name__ not in chosen:
                continue
            found = study(design)
            table = summary(found, "learner").join(
                found.group_by("learner").agg(pl.col("seconds").min()), "learner", maintain_order="left"
            )
            auto, *singles = table.to_dicts()
            # Trees ran on fewer draws, so each learner is compared with auto on its own.
            errors = found.filter(learner="auto")["error"]
            covering = [row for row in singles if row["coverage"] >= 0.92 and row["learner"] != "EconML"]
            ratio = max(((errors[: row["draws"]] ** 2).mean() ** 0.5 / row["rmse"] for row in covering), default=None)
            shape = design(np.random.default_rng(0)).shape
            figures = (
                f"{auto['coverage']:.1%}",
                f"{auto['bias']:+.3f}",
                f"{auto['rmse']:.3f}",
                f"{ratio:.2f}" if ratio else "none covers",
            )
            headline.append([design.__name__, f"{shape[0]:,} × {shape[1] - 2}", *figures, f"{auto['seconds']:.2g}"])
            others.append([design.__name__, *map(cell, singles)])
        if headline:
            markdown(["Design", "Size", "Coverage", "Bias", "RMSE", "RMSE over best", "Seconds"], headline)
            markdown(["Design", *(row["learner"] for row in singles)], others)


def auto_alone():
    table = []
    for design in (*TUNING, *UNSEEN):
        found = draws(
            f"{design.__name__}@auto", 200, lambda rng, design=design: records(fit(design(rng), "auto"), EFFECT)
        )
        (row,), shape = summary(found, "learner").to_dicts(), design(np.random.default_rng(0)).shape
        figures = f"{row['coverage']:.1%}", f"{row['bias']:+.3f}", f"{row['rmse']:.3f}", row["refused"]
        table.append([design.__name__.replace("_", " "), f"{shape[0]:,} × {shape[1] - 2}", *figures])
    markdown(["Design", "Size", "Coverage", "Bias", "RMSE", "Refused"], table)


def by_rows():
    found = [(rows, fit(jumps(np.random.default_rng(0), rows), "auto")) for rows in (50_000, 1_000_000)]
    markdown(
        ["Rows", "Error", "Standard error"],
        [[f"{rows:,}", f"{row['estimate'][0] - EFFECT:+.4f}", f"{row['std_error'][0]:.4f}"] for rows, row in found],
    )


if __name__ == "__main__":
    if "--rows" in sys.argv:
        by_rows()
    elif "--auto" in sys.argv:
        auto_alone()
    else:
        main(sys.argv[1:])
