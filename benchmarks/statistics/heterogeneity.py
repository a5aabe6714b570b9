"""The figures of docs/heterogeneity.md and docs/sensitivity.md.

    python -m benchmarks.statistics.heterogeneity coverage            # or: size, bounds, accuracy
    python -m benchmarks.statistics.heterogeneity size --draws 100

`accuracy` needs EconML. Everything runs on one thread.
"""

import argparse
import warnings
from functools import partial

import numpy as np
import polars as pl
from scipy import special
from threadpoolctl import threadpool_limits

import dmlframe
from benchmarks import peers, simulation
from benchmarks.measuring import timed

X = [f"x{j}" for j in range(1, 6)]
EDGES = np.array([-np.inf, -0.8, 0, 0.8, np.inf])
LEVEL_MEANS = -np.diff(np.exp(-(EDGES**2) / 2)) / np.sqrt(2 * np.pi) / np.diff(special.ndtr(EDGES))


def frame_of(x, **columns):
    return pl.DataFrame({**{f"x{j}": values for j, values in enumerate(x.T, 1)}, **columns})


def linear_design(seed, slope, clustered, rows=2000):
    """The effect is 1 + slope·x1. Rows: a 0/1 treatment. Clusters: a dose, with shocks shared in 100 clusters."""
    rng = np.random.default_rng([seed, clustered, slope])
    x, site = rng.standard_normal((rows, 5)), np.arange(rows) % 100
    effect = 1 + slope * x[:, 0]
    if clustered:
        shared = rng.standard_normal((3, 100))[:, site]
        d = 0.5 * x[:, 1] + 0.7 * shared[0] + 0.7 * rng.standard_normal(rows)
        noise = 0.7 * shared[1] + 0.5 * shared[2] * x[:, 0] + 0.7 * rng.standard_normal(rows)
    else:
        d, noise = 1.0 * (rng.random(rows) < special.expit(0.5 * x[:, 0] + 0.4 * x[:, 1])), rng.standard_normal(rows)
    y = effect * d + x[:, 1] + 0.5 * x[:, 2] + noise
    frame = frame_of(x, y=y, d=d, site=site, level=EDGES.searchsorted(x[:, 0]))
    options = {"cluster": "site"} if clustered else {"estimand": "ate"}
    return dmlframe.analyze(frame, "y", "d", X, learner="lasso", seed=seed, n_jobs=1, **options)


def covers(table, truth, low="conf_low", high="conf_high"):
    return (table[low].to_numpy() <= truth) & (truth <= table[high].to_numpy())


def coverage(seed):
    for design, clustered in (("rows", False), ("clusters", True)):
        analysis = linear_design(seed, 1, clustered)
        yield "group, pointwise", design, covers(analysis.group_effects("level"), 1 + LEVEL_MEANS).mean()
        yield "groups, joint", design, covers(analysis.group_effects("level", joint=True), 1 + LEVEL_MEANS).all()
        for basis in ("linear", "spline"):
            curve = analysis.cate("x1", basis=basis).curve()
            truth = 1 + curve["x1"].to_numpy()
            yield f"{basis}, pointwise", design, covers(curve, truth).mean()
            yield f"{basis}, uniform", design, covers(curve, truth, "band_low", "band_high").all()
        if not clustered:
            # At a cost of 1, treating those with x1 > 0 is best, and gains E[x1; x1 > 0] over treating none.
            for name, options in (("learned", {"on": X}), ("given", {"rule": pl.col("x1") > 0})):
                value = analysis.policy(cost=1, **options).tidy().filter(versus="none")
                yield f"{name} policy, best value", design, covers(value, 1 / np.sqrt(2 * np.pi)).all()


def size(seed):
    for design, clustered in (("rows", False), ("clusters", True)):
        analysis = linear_design(seed, 0, clustered)
        yield "equal groups", design, analysis.group_effects("level")["p_equal"][0] < 0.05
        yield "linear", design, analysis.cate(X).test()["p_value"][0] < 0.05
        yield "spline", design, analysis.cate("x1", basis="spline").test()["p_value"][0] < 0.05
        learned = analysis.cate(X, learner="auto")
        yield "calibration", design, learned.test()["p_value"][0] < 0.05
        yield "equal quantiles", design, learned.tidy()["p_equal"][0] < 0.05
        if not clustered:  # the cost equals the effect, so every rule is worth nothing
            value = analysis.policy(X, cost=1).tidy()
            yield "policy value", design, (value["p_value"].fill_null(1) < 0.05).mean()


def bounds(seed, rows=2000):
    """Skewed noise ties the estimate to σ, so that the two bounds have different standard errors."""
    rng = np.random.default_rng(seed)
    x, v = rng.standard_normal((rows, 5)), rng.choice([-0.5, 2.0], rows, p=[0.8, 0.2])
    noise = (rng.exponential(size=rows) - 1) * np.where(v > 0, 2, 0.5)  # σ² = 1, and ν² = 1/Var(v) = 1
    frame = frame_of(x, d=x[:, 0] + v, y=0.5 * (x[:, 0] + v) + x[:, 1] + noise)
    table = frame.dml.analyze("y", "d", X, learner="ols", n_jobs=1).sensitivity(0.5, 0.5).row(0, named=True)
    yield "lower limit", "skewed", table["conf_low"] <= 0.5 - 0.5**0.5
    yield "upper limit", "skewed", table["conf_high"] >= 0.5 + 0.5**0.5
    low, high = table["bound_low"] - table["conf_low"], table["conf_high"] - table["bound_high"]
    yield "lower limit, errors exchanged", "skewed", table["bound_low"] - high <= 0.5 - 0.5**0.5
    yield "upper limit, errors exchanged", "skewed", table["bound_high"] + low >= 0.5 + 0.5**0.5


def setup(name, rng, rows, columns=6):
    """Nie and Wager's four designs: the controls, the baseline, the propensity and the effect."""
    x = rng.random((rows, columns)) if name == "A" else rng.standard_normal((rows, columns))
    a, b, c, d, e = x.T[:5]
    if name == "A":  # hard nuisances, easy effect
        wave = np.sin(np.pi * a * b)
        return x, wave + 2 * (c - 0.5) ** 2 + d + 0.5 * e, wave.clip(0.1, 0.9), (a + b) / 2
    if name == "B":  # a randomised trial
        baseline = np.maximum(np.maximum(a + b, c), 0) + np.maximum(d + e, 0)
        return x, baseline, np.full(rows, 0.5), a + np.logaddexp(0, b)
    if name == "C":  # strong confounding, constant effect
        return x, 2 * np.logaddexp(0, a + b + c), special.expit(-b - c), np.ones(rows)
    first, second = np.maximum(a + b + c, 0), np.maximum(d + e, 0)  # unrelated arms
    return x, (first + second) / 2, 1 / (1 + np.exp(-a) + np.exp(-b)), first - second


def ours(x, d, y, new, seed):
    names = [f"x{j}" for j in range(1, x.shape[1] + 1)]
    analysis = frame_of(x, y=y, d=d).dml.analyze("y", "d", names, estimand="ate", seed=seed, n_jobs=1)
    return analysis.cate(names, learner="auto").predict(frame_of(new))["effect"].to_numpy()


def accuracy(seed, rows=4000):
    """Each seed is one design, in turn. The time is processor time, to fit and to predict as many new rows."""
    name, rng = "ABCD"[seed % 4], np.random.default_rng(seed)
    x, baseline, chance, effect = setup(name, rng, rows)
    d = 1 * (rng.random(rows) < chance)
    y = baseline + (d - 0.5) * effect + rng.standard_normal(rows)
    new, _, _, truth = setup(name, rng, rows)
    import econml.dml
    import econml.dr  # noqa: F401  (imports and compiled code are loaded before the clock starts)

    ours(x[:600], d[:600], y[:600], new, seed)
    methods = {"ours": ours, "dr_learner": peers.econml_dr_effects, "causal_forest": peers.econml_forest_effects}
    for label, method in methods.items():
        seconds, predicted = timed(partial(method, x, d, y, new, seed), cpu=True)
        yield f"seconds, {label}", name, seconds
        yield f"RMSE, {label}", name, np.sqrt(np.mean((predicted - truth) ** 2))


def records_of(study, seed):
    """One draw's figures, or why it was refused."""
    try:
        return [{"what": what, "design": design, "value": float(value)} for what, design, value in study(seed)]
    except dmlframe.DMLError as error:
        return [{"refused": str(error)}]


def main():
    studies = {"coverage": (coverage, 500), "size": (size, 500), "bounds": (bounds, 500), "accuracy": (accuracy, 12)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("study", choices=studies)
    parser.add_argument("--draws", type=int)
    options = parser.parse_args()
    study, draws = studies[options.study]
    seeds = range(options.draws or draws)
    warnings.simplefilter("ignore")
    with threadpool_limits(1):
        table = simulation.run(f"heterogeneity-{options.study}", seeds, partial(records_of, study))
    print(f"{len(seeds)} draws, of which {table['refused'].count() if 'refused' in table else 0} were refused")
    with pl.Config(tbl_rows=-1, fmt_str_lengths=40, float_precision=3):
        print(table.drop_nulls("what").pivot("design", index="what", values="value", aggregate_function="mean"))


if __name__ == "__main__":
    main()
