"""Qini curves and policies under a budget: python -m benchmarks.statistics.uplift size|coverage|policies [draws]"""

import sys

import numpy as np
import polars as pl

import dmlframe
from benchmarks.simulation import draws
from benchmarks.tables import markdown

X, ROWS, BUDGET, COST = ["x1", "x2", "x3"], 2000, 0.2, 0.5
EFFECTS = {
    "constant": lambda x: np.full(len(x), 1.0),
    "line": lambda x: 1 + x[:, 0],
    "corner": lambda x: 2.0 * ((x[:, 0] > 0) & (x[:, 1] > -0.5)) * (1 + 0.5 * (x[:, 2] > 0)),
}
DESIGNS = {
    "Rows": {"estimand": "ate"},
    "Rare conversions": {"estimand": "ate", "propensity": 0.2},
    "100 clusters, weights": {"estimand": "ate", "cluster": "site", "weights": "w"},
    "Continuous treatment": {"estimand": "coef"},
}


def simulate(rng, effect, design="Rows", rows=ROWS):
    """The treatment is confounded, except in the experiment with rare conversions."""
    x, site, noise = rng.standard_normal((rows, 3)), np.arange(rows) % 100, rng.standard_normal(rows)
    if "clusters" in design:
        x[:, 0] = (x[:, 0] + rng.standard_normal(100)[site]) / 2**0.5
    tau, d = EFFECTS[effect](x), rng.random(rows) < 1 / (1 + np.exp(-0.6 * x[:, 0]))
    if "clusters" in design:
        noise += 0.5 * rng.standard_normal(100)[site] * (1 + d)
    if design == "Continuous treatment":
        d = 0.5 * x[:, 0] + rng.standard_normal(rows) * np.exp(0.3 * x[:, 0].clip(-2, 2))
    y = tau * d + x[:, 0] + 0.5 * x[:, 1] + noise
    if design == "Rare conversions":
        d, tau = rng.random(rows) < 0.2, 0.05 * tau.clip(0, 3)
        y = rng.random(rows) < 0.03 + 0.04 * (x[:, 1] > 0) + tau * d
    columns = {"y": y, "d": d, "tau": tau, "site": site, "w": rng.uniform(0.3, 2, rows)}
    return pl.DataFrame(x, X).with_columns(**columns)


def analyze(frame, design="Rows", **options):
    return dmlframe.analyze(frame, "y", "d", X, learner="linear", n_jobs=1, **DESIGNS[design], **options)


def size(count):
    """How often the area's test rejects at 5% where the effect is constant."""

    def one(rng, design):
        fit = analyze(simulate(rng, "constant", design), design)
        projection, new = fit.cate(X), simulate(rng, "constant", design)
        tables = [projection.qini(points=2), fit.cate(X, learner="lasso").qini(points=2), projection.qini(new, 2)]
        return [{str(place): table["p_area"][0] < 0.05 for place, table in enumerate(tables)}]

    lines = []
    for design in DESIGNS:
        found = draws(f"qini size {design}", count, lambda rng, own=design: one(rng, own))
        lines.append([design, *(f"{found[name].mean():.1%}" for name in "012")])
    markdown(["Design", "Projection, out of fold", "Lasso, out of fold", "Projection, new rows"], lines)


def true_curve(cate, population, shares):
    """The gain at each share, and then the area."""
    tau = cate.predict(population).sort("effect", descending=True)["tau"].to_numpy()
    gains = tau.cumsum() / len(tau)
    return [*gains[[round(share * len(tau)) - 1 for share in shares]], gains.mean() - gains[-1] / 2]


def coverage(count):
    """How often the intervals hold the true curve of the final model, where the effect varies."""

    def one(rng, design, population):
        cate = analyze(simulate(rng, "line", design), design).cate(X)
        *gains, area = true_curve(cate, population, (0.2, 0.4, 0.6, 0.8, 1))
        record = {}
        for name, frame in ("fold", None), ("new", simulate(rng, "line", design)):
            table = cate.qini(frame, points=5)
            record[name] = ((table["conf_low"] <= pl.Series(gains)) & (table["conf_high"] >= pl.Series(gains))).mean()
            record[f"{name} area"] = float(table["area_low"][0] <= area <= table["area_high"][0])
        return [record]

    lines = []
    for design in DESIGNS:
        parts = [simulate(np.random.default_rng(seed), "line", design, 200) for seed in range(500)]
        population = pl.concat(parts)
        found = draws(f"qini coverage {design}", count, lambda rng, own=(design, population): one(rng, *own))
        lines.append([design, *(f"{found[name].mean():.1%}" for name in ("fold", "fold area", "new", "new area"))])
    markdown(["Design", "Gains, out of fold", "Area, out of fold", "Gains, new rows", "Area, new rows"], lines)


def policies(count):
    """How often a policy's interval holds the true value of its rule, and how near that is to the best possible."""

    def one(rng, effect, population):
        frame, records = simulate(rng, effect), []
        fit = analyze(frame)
        for name, on in ("Tree", X), ("Ranking", fit.cate(X)):
            policy = fit.policy(on, budget=BUDGET, cost=COST)
            value = policy.predict(population).select((pl.col("treat") * (pl.col("tau") - COST)).mean()).item()
            row = policy.tidy().row(0, named=True)
            record = {"covers": row["conf_low"] <= value <= row["conf_high"], "estimate": row["estimate"]}
            records.append(record | {"rule": name, "value": value, "share": policy.predict(frame)["treat"].mean()})
        return records

    lines = []
    for effect in EFFECTS:
        population = simulate(np.random.default_rng(0), effect, rows=50_000)
        best = np.sort(population["tau"].to_numpy() - COST)[-int(BUDGET * 50_000) :].sum() / 50_000
        found = draws(f"budget {effect}", count, lambda rng, own=(effect, population): one(rng, *own))
        for (rule,), own in found.group_by("rule", maintain_order=True):
            means = (f"{each:.3f}" for each in (best, own["value"].mean(), own["estimate"].mean()))
            lines.append([effect, rule, *means, f"{own['covers'].mean():.1%}", f"{own['share'].max():.1%}"])
    markdown(["Effect", "Rule", "Best possible", "True value", "Estimate", "Coverage", "Largest share"], lines)


if __name__ == "__main__":
    studies = {"size": size, "coverage": coverage, "policies": policies}
    studies[sys.argv[1]](int(sys.argv[2]) if len(sys.argv) > 2 else 500)
