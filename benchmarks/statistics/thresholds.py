"""Coverage at and above the fewest rows, clusters and treated units: python -m benchmarks.statistics.thresholds"""

import numpy as np
import polars as pl

import dmlframe
from benchmarks.simulation import draws, records, summary
from benchmarks.statistics.designs import EFFECT, continuous, frame, normals
from benchmarks.tables import markdown


def rows(rng, count):
    x = normals(rng, count, 3)
    return continuous(rng, x, 0.5 * x[0], 0.5 * x[0] + 0.5 * x[1]), {}


def clusters(rng, count):
    firm = np.repeat(np.arange(count), rng.integers(5, 40, count))
    x, shocks = normals(rng, len(firm), 3), rng.standard_normal((2, count))[:, firm]
    return continuous(rng, x, 0.5 * x[0] + shocks[0], 0.5 * x[0] + shocks[1], firm=firm), {"cluster": "firm"}


def treated_rows(rng, count):
    x, d = normals(rng, 300, 3), np.zeros(300)
    d[np.argsort(0.5 * x[0] + rng.gumbel(size=300))[-count:]] = 1
    return frame(EFFECT * d + x[0] + rng.standard_normal(300), d, x), {"estimand": ["coef", "ate", "att"]}


def treated_clusters(rng, count):
    firm = np.repeat(np.arange(30), rng.integers(10, 20, 30))
    x, d = normals(rng, len(firm), 3), (firm < count).astype(float)
    y = EFFECT * d + x[0] + rng.standard_normal(30)[firm] + rng.standard_normal(len(firm))
    return frame(y, d, x, firm=firm), {"cluster": "firm", "estimand": ["coef", "ate", "att"]}


STUDIES = {
    rows: [20, 30, 60],
    clusters: [5, 10, 30],
    treated_rows: [10, 15, 30],
    treated_clusters: [3, 5, 10],
}


def main():
    table = []
    for design, counts in STUDIES.items():
        for count in counts:

            def one(rng, design=design, count=count):
                data, options = design(rng, count)
                return records(dmlframe.fit(data, "y", "d", pl.all(), n_jobs=1, **options), EFFECT)

            found = summary(draws(f"{design.__name__} {count}", 500, one), "estimand")
            coverage = ", ".join(f"{each:.1%}" for each in found["coverage"])
            table.append([design.__name__.replace("_", " "), count, coverage, found["refused"].max()])
    markdown(["Fewest", "Count", "Coverage of coef (ate, att)", "Refused"], table)


if __name__ == "__main__":
    main()
