"""Coverage of the log odds ratio: python -m benchmarks.statistics.log_odds [design ...]"""

import sys
from functools import partial

import numpy as np
import polars as pl
import polars.selectors as cs
from scipy import special

import dmlframe
from benchmarks.simulation import draws, records, summary
from benchmarks.tables import markdown

DRAWS = 500


def draw(
    rng, rows=1000, controls=10, effect=0.5, base=0.0, dose="normal", curved=False, cases=None, clusters=None,
    weighted=False,
):  # fmt: skip
    """`base` shifts the log odds. With `cases`, so many events and as many other rows are sampled from the rows."""
    x = rng.standard_normal((controls, rows))
    shared = np.sin(2 * x[0]) + (x[1] ** 2 - 1) / 2 + (x[2] > 0.5) - 0.3 if curved else x[0] + x[1] / 2
    push, cluster = 0.6 * shared + 0.4 * x[3], rng.integers(clusters or 1, size=rows)
    noise, luck = rng.standard_normal((2, rows))
    if clusters:  # a cluster's rows share their luck, and each row's chance is still the model's
        noise, luck = 0.8 * np.array([noise, luck]) + 0.6 * rng.standard_normal((2, clusters))[:, cluster]
    d = {
        "normal": push + noise,
        "skewed": np.exp(0.6 * (push + noise)) - 1,
        "binary": 1.0 * (special.ndtr(noise) < special.expit(1.5 * push - 0.5)),
    }[dose]
    y = special.ndtr(luck) < special.expit(base + effect * d + 0.8 * shared - 0.5 * x[4])
    columns = {"y": y, "d": d} | {f"x{j}": each for j, each in enumerate(x)}
    columns |= {"cluster": cluster} if clusters else {}
    frame = pl.DataFrame(columns | ({"weights": rng.lognormal(0, 0.7, rows)} if weighted else {}))
    return frame.group_by("y", maintain_order=True).head(cases) if cases else frame


DESIGNS = {
    "linear": {},
    "binary_treatment": {"dose": "binary"},
    "curved_confounding": {"curved": True, "rows": 2000, "controls": 5},
    "curved_and_binary": {"curved": True, "rows": 2000, "controls": 5, "dose": "binary"},
    "rare_events": {"base": -5.3, "rows": 4000},
    "rare_and_binary": {"base": -5.3, "rows": 4000, "dose": "binary"},
    "large_effect": {"effect": 2.5},
    "skewed_treatment": {"dose": "skewed", "effect": 1.0, "base": -1.5},
    "case_control": {"base": -5.0, "rows": 30_000, "cases": 300},
    "200_rows": {"rows": 200},
    "clusters_and_weights": {"clusters": 50, "weighted": True},
}


def study(rng, learner="auto", **shape):
    frame = draw(rng, **shape)
    options = {name: name for name in ("cluster", "weights") if name in frame}
    result = dmlframe.fit(
        frame, "y", "d", cs.starts_with("x"), estimand="log_odds", learner=learner, n_jobs=1, **options
    )
    return records(result, shape.get("effect", 0.5), events=frame["y"].sum())


def coverage(chosen):
    table = []
    for name in chosen or DESIGNS:
        found = draws(f"log_odds_{name}", DRAWS, partial(study, **DESIGNS[name]))
        row = summary(found, "method").row(0, named=True)
        figures = f"{row['bias']:+.3f}", f"{row['rmse']:.3f}", f"{row['coverage']:.1%}", row["refused"]
        table.append([name.replace("_", " "), f"{found['events'].mean():.0f}", *figures])
    markdown(["Design", "Events", "Bias", "RMSE", "Coverage", "Refused"], table)


if __name__ == "__main__":
    coverage(sys.argv[1:])
