"""Writes tests/data/quantiles.parquet, a larger draw of the simulated programme, and DoubleML's quantile effects on it.

    python -m benchmarks.oracles.freeze_quantiles

It needs the `bench` extra, and uses nothing of dmlframe. DoubleML learns each threshold on half of a training set, and
that noise moves its estimates by a part of a standard error which falls with the rows. So there are many of them.
"""

import json
import warnings

import doubleml
import numpy as np
from statsmodels.nonparametric.bandwidths import bw_silverman

from benchmarks.oracles import FOLDER
from benchmarks.oracles.freeze_peers import LINE, LOGIT, X, programme

FIVE = [0.1, 0.25, 0.5, 0.75, 0.9]
# At 0.25, DoubleML's search for the compliers' first quantile ends below every outcome, and its fit fails.
LEVELS = {"PQ": FIVE, "LPQ": [0.1, 0.5, 0.75, 0.9], "CVaR": FIVE}


def density_at_zero(values, weights):
    """A Gaussian kernel estimate with DoubleML's bandwidth. Its own takes memory in the square of the rows."""
    width = bw_silverman(values.ravel())
    return np.average(np.exp(-((values.ravel() / width) ** 2) / 2), weights=weights) / (width * np.sqrt(2 * np.pi))


def numbers(frame, score):
    d, z = ("taken", "offered") if score == "LPQ" else ("offered", None)
    data, outcome = doubleml.DoubleMLData(frame, "savings", d, X, z), LINE if score == "CVaR" else LOGIT
    model = doubleml.DoubleMLQTE(data, outcome, LOGIT, LEVELS[score], score=score, kde=density_at_zero)
    model.set_sample_splitting([(np.flatnonzero(frame.fold != k), np.flatnonzero(frame.fold == k)) for k in range(5)])
    model.fit()
    return {"quantiles": LEVELS[score], "estimates": model.coef.tolist(), "std_errors": model.se.tolist()}


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    frame = programme(20_000)
    # DoubleML's LPQ needs some who take the treatment without an offer.
    frame["taken"] |= (np.random.default_rng(1).random(len(frame)) < 0.1).astype(int)
    frame.to_parquet(FOLDER / "quantiles.parquet", index=False, compression="zstd")
    frozen = {"version": doubleml.__version__} | {score: numbers(frame, score) for score in LEVELS}
    (FOLDER / "quantiles.json").write_text(json.dumps(frozen, indent=1) + "\n")
