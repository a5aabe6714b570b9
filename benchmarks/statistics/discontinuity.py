"""Coverage of regression discontinuities: python -m benchmarks.statistics.discontinuity [design ...]"""

import sys
from functools import partial

import numpy as np
import polars as pl
import polars.selectors as cs

import dmlframe
from benchmarks.simulation import draws, records, summary
from benchmarks.tables import markdown
from dmlframe.estimands import RD

DRAWS = 500
EFFECT = 0.5
# Quintics fitted on each side to the data of Lee (2008) and of Ludwig and Miller (2007), less their jumps.
LEE = [0, 1.27, 7.18, 20.21, 21.54, 7.33], [0, 0.84, -3.00, 7.99, -9.01, 3.56]
HEAD_START = [0, 2.30, 3.28, 1.45, 0.23, 0.03], [0, 18.49, -54.81, 74.30, -45.02, 9.83]


def draw(
    rng, rows=1000, trend=LEE, uptake=(0, 1), controls=0, curved=False, tails=False, step=None, clusters=None,
    shared=False, named=True, events=None, weighted=False, skewed=False,
):  # fmt: skip
    """`uptake` is the share treated on each side. With `shared`, a cluster's rows have one running value."""
    cluster = rng.integers(clusters, size=rows) if clusters else np.arange(rows)
    running = rng.lognormal(0, 1, rows) / 2 - 0.5 if skewed else 2 * rng.beta(2, 4, rows) - 1
    running = running[cluster] if shared else running
    running = np.floor(running / step) * step if step else running
    above, reluctance = running >= 0, rng.random(rows)
    d = reluctance < np.where(above, uptake[1], uptake[0])
    bounded = np.tanh(running) if skewed else running
    mean = np.where(above, *(np.polynomial.polynomial.polyval(bounded, side) for side in trend[::-1]))
    x = rng.standard_normal((controls, rows)) + running
    noise = rng.standard_t(3, rows) * (0.3 + np.abs(running)) * 2 if tails else rng.standard_normal(rows)
    noise += 2 * (reluctance - 0.5) * (uptake != (0, 1))
    if clusters:
        noise += 0.7 * rng.standard_normal(rows)[cluster] + 0.5 * above * rng.standard_normal(rows)[cluster]
    if controls:
        noise += 2 * np.sin(2 * x[0]) + x[1] ** 2 if curved else x[:3].sum(axis=0)
    y = EFFECT * d + mean + 0.13 * noise
    if events:  # scaled so that the jump is still `EFFECT`
        y = (rng.random(rows) < events * (1 + d + running / 2)) * EFFECT / events
    columns = {"y": y, "d": d, "running": running} | {f"x{j}": each for j, each in enumerate(x)}
    columns |= {"cluster": cluster} if clusters and named else {}
    return pl.DataFrame(columns | ({"weights": rng.lognormal(0, 1, rows)} if weighted else {}))


FUZZY = (0.1, 0.8)
DESIGNS = {
    "sharp": {},
    "sharp_200_rows": {"rows": 200},
    "sharp_50000_rows": {"rows": 50_000},
    "steep_curve": {"trend": HEAD_START},
    "heavy_tails": {"tails": True},
    "skewed_running": {"skewed": True, "rows": 5000},
    "rare_events": {"events": 0.05, "rows": 3000},
    "weights": {"weighted": True},
    "700_values": {"step": 0.0025, "rows": 5000},
    "170_values": {"step": 0.01, "rows": 5000},
    "40_values": {"step": 0.05, "rows": 5000},
    "17_values": {"step": 0.1, "rows": 5000},
    "30_clusters": {"clusters": 30},
    "running_set_for_200_clusters": {"clusters": 200, "shared": True, "rows": 3000},
    "the_same_with_no_cluster_column": {"clusters": 200, "shared": True, "named": False, "rows": 3000},
    "controls": {"controls": 10, "learner": "lasso"},
    "controls_200_rows": {"controls": 10, "rows": 200, "learner": "lasso"},
    "curved_controls": {"controls": 5, "curved": True, "rows": 2000, "learner": "auto"},
    "controls_and_clusters": {"controls": 10, "clusters": 30, "learner": "lasso"},
    "fuzzy": {"uptake": FUZZY, "rows": 2000},
    "fuzzy_300_rows": {"uptake": FUZZY, "rows": 300},
    "fuzzy_20000_rows": {"uptake": FUZZY, "rows": 20_000},
    "fuzzy_weak": {"uptake": (0.4, 0.5), "rows": 2000},
    "fuzzy_controls": {"uptake": FUZZY, "rows": 2000, "controls": 10, "learner": "lasso"},
    "fuzzy_heavy_tails_40_values": {"uptake": FUZZY, "rows": 5000, "tails": True, "step": 0.05},
    "fuzzy_30_clusters": {"uptake": FUZZY, "rows": 2000, "clusters": 30},
}


def study(rng, learner=None, **shape):
    frame = draw(rng, **shape)
    options = {name: name for name in ("cluster", "weights") if name in frame}
    options |= {"x": cs.starts_with("x"), "learner": learner, "method": ["unadjusted", "dml2"]} if learner else {}
    result = dmlframe.fit(frame, "y", "d", estimand=RD("running"), n_jobs=1, **options)
    lengths = result["conf_high"] - result["conf_low"]
    return [each | {"length": length} for each, length in zip(records(result, EFFECT), lengths, strict=True)]


def coverage(chosen):
    table = []
    for name in chosen or DESIGNS:
        found, learner = draws(f"rd_{name}", DRAWS, partial(study, **DESIGNS[name])), DESIGNS[name].get("learner")
        for row in summary(found, "method").iter_rows(named=True):
            length = found.filter(method=row["method"])["length"].median()
            used = learner if learner and row["method"] == "dml2" else "none"
            table.append([name.replace("_", " "), used, f"{row['coverage']:.1%}", f"{length:.3f}", row["refused"]])
    markdown(["Design", "Learner", "Coverage", "Median length", "Refused"], table)


if __name__ == "__main__":
    coverage(sys.argv[1:])
