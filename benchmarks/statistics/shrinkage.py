"""What `group_effects(shrink=True)` does to the error, and how often its intervals cover.

python -m benchmarks.statistics.shrinkage [draws]
"""

import sys
from functools import partial

import numpy as np
import polars as pl

import dmlframe
from benchmarks.simulation import draws
from benchmarks.tables import markdown


def stores(rng, elasticities, count=80, weeks=40, shocks=False):
    """Weekly sales in stores whose prices vary by unequal amounts, and follow a demand that the controls show."""
    store, week = np.indices((count, weeks)).reshape(2, -1)
    variation = 0.15 * np.exp(0.4 * rng.standard_normal(count))
    truth = -2 + elasticities(rng, variation)
    season, promotion, change, noise = rng.standard_normal((4, len(store)))
    if shocks:  # the stores change their prices together, and share each week's luck
        change, noise = ((each + rng.standard_normal(weeks)[week]) / 2**0.5 for each in (change, noise))
    price = 0.05 * season + variation[store] * change
    sales = truth[store] * price + 0.3 * season + 0.2 * promotion + rng.standard_normal(count)[store] + 0.4 * noise
    frame = pl.DataFrame({"level": store, "week": week, "y": sales, "d": price, "x1": season, "x2": promotion})
    return frame, truth, {"absorb": "level", "cluster": "week" if shocks else None}


def segments(rng, count=30):
    """An experiment on a 5% conversion rate, in segments of 200 to 1,500 rows."""
    level = np.repeat(np.arange(count), np.geomspace(200, 1500, count).astype(int))
    truth, d, x = rng.uniform(0, 0.03, count), rng.random(len(level)) < 0.5, rng.uniform(-1, 1, (2, len(level)))
    y = rng.random(len(level)) < 0.05 + 0.02 * x[0] + d * truth[level]
    frame = pl.DataFrame({"level": level, "y": y, "d": d, "x1": x[0], "x2": x[1]})
    return frame, truth, {"estimand": "ate", "propensity": 0.5}


def normal(rng, variation):
    return 0.3 * rng.standard_normal(len(variation))


def outlying(rng, variation):
    return 0.1 * rng.standard_normal(len(variation)) - 2.0 * (np.arange(len(variation)) < 4)


DESIGNS = {
    "80 stores, normal elasticities": partial(stores, elasticities=normal),
    "80 stores, equal elasticities": partial(stores, elasticities=lambda rng, variation: 0 * variation),
    "80 stores, 4 of them outlying": partial(stores, elasticities=outlying),
    "80 stores, noisier ones more elastic": partial(stores, elasticities=lambda rng, variation: -0.08 / variation),
    "80 stores that share weekly shocks": partial(stores, elasticities=normal, shocks=True),
    "5 stores": partial(stores, elasticities=normal, count=5),
    "3 stores": partial(stores, elasticities=normal, count=3),
    "30 segments, rare conversions": segments,
}


def one(design, rng):
    frame, truth, options = design(rng)
    found = dmlframe.analyze(frame, "y", "d", ["x1", "x2"], n_jobs=1, **options).group_effects("level", shrink=True)
    truth, figures = pl.Series(truth), {}
    for name, stem in (("estimate", "conf"), ("shrunk", "shrunk")):
        low, high = pl.col(f"{stem}_low"), pl.col(f"{stem}_high")
        figures[f"{name}_error"] = ((pl.col(name) - truth) ** 2).mean()
        figures[f"{name}_covers"] = ((low <= truth) & (truth <= high)).mean()
        figures[f"{name}_length"] = (high - low).mean()
    return found.select(**figures).to_dicts()


def main(count):
    rows = []
    for name, design in DESIGNS.items():
        found = draws(f"shrinkage {name}", count * (3 if name[1] == " " else 1), partial(one, design))
        means = found.select(pl.selectors.numeric().mean()).row(0, named=True)
        errors = (f"{means[f'{each}_error'] ** 0.5:.3g}" for each in ("estimate", "shrunk"))
        coverage = (f"{means[f'{each}_covers']:.1%}" for each in ("estimate", "shrunk"))
        length = f"{means['shrunk_length'] / means['estimate_length']:.2f}"
        rows.append([name, found["shrunk_error"].count(), *errors, *coverage, length])
    figures = ["RMSE, raw", "RMSE, shrunk", "Coverage, raw", "Coverage, shrunk", "Length, shrunk over raw"]
    markdown(["Design", "Draws", *figures], rows)


if __name__ == "__main__":
    main(int(sys.argv[1]) if len(sys.argv) > 1 else 100)
