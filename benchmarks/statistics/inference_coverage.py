"""Coverage under clusters, weights, panels, average effects and instruments.

python -m benchmarks.statistics.inference_coverage [design ...]
"""

import sys

import numpy as np
import polars as pl
import polars.selectors as cs
from sklearn.dummy import DummyClassifier, DummyRegressor

import dmlframe
from benchmarks.simulation import draws, records, summary
from benchmarks.statistics.designs import EFFECT, continuous, expit, frame, normals
from benchmarks.tables import markdown
from dmlframe import datasets

DRAWS = 500


def fit(data, truth=EFFECT, **options):
    return records(dmlframe.fit(data, "y", "d", cs.starts_with("x"), n_jobs=1, **options), truth)


def seed(rng):
    return int(rng.integers(2**31))


def thirty_clusters(rng):
    firm = np.repeat(np.arange(30), rng.integers(10, 40, 30))
    x, shocks = normals(rng, len(firm), 5), rng.standard_normal((2, 30))[:, firm]
    return fit(continuous(rng, x, 0.5 * x[0] + shocks[0], x[0] + shocks[1], firm=firm), cluster="firm")


def two_way_clusters(rng):
    firm, year = np.divmod(np.arange(625), 25)
    x, shocks = (
        normals(rng, 625, 4),
        0.7 * (rng.standard_normal((2, 25))[:, firm] + rng.standard_normal((2, 25))[:, year]),
    )
    return fit(
        continuous(rng, x, 0.5 * x[0] + shocks[0], x[0] + shocks[1], firm=firm, year=year), cluster=["firm", "year"]
    )


def unequal_weights(rng):
    """The effect is 0 or 1 in two equal strata, and the second is sampled a fifth as often."""
    x, rare = normals(rng, 600, 5), rng.random(600) < 1 / 6
    d = 0.5 * x[0] + rng.standard_normal(600)
    y = rare * (d - 0.5 * x[0]) + x[0] + rng.standard_normal(600)
    return fit(frame(y, d, x, w=np.where(rare, 5, 1) * rng.lognormal(0, 0.5, 600)), weights="w")


def panel(rng):
    return fit(datasets.panel(100, 6, seed=seed(rng)), absorb=["unit", "period"])


def curved_panel(rng):
    bend = 0.5 * pl.col("x1") ** 2
    data = datasets.panel(150, 4, seed=seed(rng)).with_columns(
        d=pl.col("d") + bend, y=pl.col("y") + (1 + EFFECT) * bend
    )
    return fit(data, absorb=["unit", "period"])


def sixty_rows(rng):
    data = datasets.partially_linear(60, 5, seed=seed(rng))
    more = {"auto, 5 repeats": "auto"}
    return fit(data, learner=["auto", "ols"]) + fit(data, learner=more, repeats=5)


def sparse(rng):
    """Belloni, Chernozhukov and Hansen (2014), on 200 rows and 300 controls."""
    x = normals(rng, 200, 300)
    signal = np.arange(1, 301) ** -2.0 @ x
    methods = ["partialling_out", "double_selection", "debiased_lasso", "dml2"]
    return fit(continuous(rng, x, signal, 0.7 * signal), method=methods, learner=["plugin_lasso", "lasso"])


def varying_effects(rng):
    nodes, weights = np.polynomial.hermite_e.hermegauss(40)
    spread = np.sqrt(0.5**2 + 0.4**2 + 0.5 * 0.4)  # of the propensity's index, whose covariance with x1 is 0.7
    treated = 1 + 0.7 / spread * (weights * expit(spread * nodes)) @ nodes / (weights @ expit(spread * nodes))
    return fit(datasets.heterogeneous(1000, seed=seed(rng)), [1, treated], estimand=["ate", "att"])


def three_arms(rng):
    x = normals(rng, 900, 5)
    arm = (np.outer(x[0], [0, 0.5, -0.4]) + rng.gumbel(size=(900, 3))).argmax(axis=1)
    y = np.choose(arm, [0 * x[1], 1 + x[1], 2 - x[0]]) + x[0] + 0.5 * x[2] ** 2 + rng.standard_normal(900)
    return fit(frame(y, arm, x), [1, 2], estimand="ate")


def late(rng):
    """Compliers gain 1 + x1, and those who always take the treatment gain 3."""
    x, kind = normals(rng, 1000, 5), rng.choice(3, 1000, p=[0.6, 0.15, 0.25])
    z = rng.random(1000) < expit(0.5 * x[0])
    d = np.choose(kind, [z, 1, 0])
    y = d * np.where(kind == 0, 1 + x[1], 3) + x[0] + (kind == 1) + rng.standard_normal(1000)
    return fit(frame(y, d, x, z=z), 1, z="z", estimand="late")


def many_instruments(rng):
    return fit(datasets.instrumented(500, instruments=50, seed=seed(rng)), z=cs.starts_with("z"))


def irrelevant_instrument(rng):
    return fit(datasets.instrumented(500, strength=0, seed=seed(rng)), z="z1")


def weak_instrument(rng):
    return fit(datasets.instrumented(500, strength=0.17, seed=seed(rng)), z="z1")


def irrelevant_instruments(rng):
    return fit(datasets.instrumented(300, instruments=20, strength=0, seed=seed(rng)), z=cs.starts_with("z"))


def one_model_wrong(rng):
    """One model is a constant. The other is right: without a penalty, or shrunk by a lasso."""
    data = datasets.heterogeneous(2000, seed=seed(rng))
    wrong = [{"learner_y": DummyRegressor()}, {"learner_d": DummyClassifier()}]
    found = [record for each in wrong for record in fit(data, 1, estimand="ate", learner=["linear", "lasso"], **each)]
    return found + fit(data, 1, estimand="ate", **wrong[0], **wrong[1])


STUDIES = [thirty_clusters, two_way_clusters, unequal_weights, panel, curved_panel, sixty_rows, sparse, varying_effects]
STUDIES += [
    three_arms,
    late,
    many_instruments,
    irrelevant_instrument,
    weak_instrument,
    irrelevant_instruments,
    one_model_wrong,
]


def main(chosen):
    table, labels = [], ("method", "learner", "estimand", "contrast")
    for study in STUDIES:
        if not chosen or study.__name__ in chosen:
            found = draws(study.__name__, DRAWS, study)
            for row in summary(found, *labels).iter_rows(named=True):
                what = " ".join(row[label] for label in labels if row[label])
                bias = f"{row['bias']:+.3f}" if row["bias"] is not None else ""
                table.append([study.__name__.replace("_", " "), what, f"{row['coverage']:.1%}", bias, row["refused"]])
    markdown(["Design", "Estimate", "Coverage", "Bias", "Refused"], table)


if __name__ == "__main__":
    main(sys.argv[1:])
