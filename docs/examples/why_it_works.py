"""Why both halves of DML are needed: residualising the treatment, and cross-fitting. The true effect is 0.5."""

import numpy as np
import polars as pl

import dmlframe
from dmlframe.learners import Forest, Lasso

X = ["x1", "x2", "x3", "x4", "x5"]
FOREST = Forest(trees=40, min_leaf=2, max_features=0.6)


def one_draw(seed):
    df = dmlframe.datasets.partially_linear(rows=600, controls=5, seed=seed)
    x, y, d = df.select(X), df["y"].to_numpy(), df["d"].to_numpy()

    # Naive: learn y from d and x, and read the effect off the model. Shrinkage and smoothing leak into it.
    naive_lasso = Lasso(penalty=0.3).fit(df.select("d", *X), y).coef_[0]
    forest = FOREST.fit(df.select("d", *X), y)
    naive_forest = np.mean(forest.predict(x.with_columns(d=d + 0.5)) - forest.predict(x.with_columns(d=d - 0.5)))

    # Residual on residual, but on the training rows: the forest has absorbed part of their noise, and of the effect.
    u, v = y - FOREST.fit(x, y).predict(x), d - Lasso().fit(x, d).predict(x)

    # DML: the same two learners, each predicting rows that it has not seen.
    dml = df.dml.fit("y", "d", X, learner_y=FOREST, learner_d="lasso")["estimate"][0]
    estimates = {
        "naive lasso": naive_lasso,
        "naive forest": naive_forest,
        "no cross-fitting": u @ v / (v @ v),
        "DML": dml,
    }
    return pl.DataFrame({"estimator": list(estimates), "estimate": list(estimates.values())})


draws = pl.concat(one_draw(seed) for seed in range(30))
bias = pl.col("estimate").mean() - 0.5
print(draws.group_by("estimator", maintain_order=True).agg(bias=bias, spread=pl.col("estimate").std()))
