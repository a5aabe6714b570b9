"""The nine workloads, and each library's way of running them."""

from dataclasses import dataclass

import numpy as np
import polars as pl

EFFECT = 0.5


@dataclass(frozen=True)
class Workload:
    rows: int
    controls: int
    goal: float
    learner: str = "lasso"
    binary: bool = False
    groups: int = 1

    @property
    def x(self):
        return [f"x{j}" for j in range(self.controls)]

    def frame(self, seed=0):
        """Normal controls correlated 0.5 ** distance, of which ten matter; trees get nonlinear confounding."""
        rng = np.random.default_rng(seed)
        n = self.rows * self.groups
        x = rng.standard_normal((self.controls, n))
        for j in range(1, self.controls):
            x[j] = 0.5 * x[j - 1] + np.sqrt(0.75) * x[j]
        on_d, on_y = 0.5 / np.arange(1, 11) @ x[:10], 1 / np.arange(1, 11) ** 0.5 @ x[:10]
        if self.learner != "lasso":
            on_d, on_y = on_d + np.sin(2 * x[0]) + 0.5 * x[1] * x[2], 0.5 * on_y + np.abs(x[0]) + (x[1] > 0) * x[2]
        d = on_d + rng.standard_normal(n)
        if self.binary:
            d = (rng.random(n) < 1 / (1 + np.exp(-on_d))).astype(float)
        y = EFFECT * d + on_y + rng.standard_normal(n)
        return pl.DataFrame({"y": y, "d": d, "group": np.arange(n) % self.groups, **dict(zip(self.x, x, strict=True))})


WORKLOADS = {
    "small": Workload(10_000, 10, goal=10),
    "binary": Workload(10_000, 10, goal=10, binary=True),
    "p100": Workload(10_000, 100, goal=20),
    "p100_binary": Workload(10_000, 100, goal=10, binary=True),
    "tall": Workload(1_000_000, 50, goal=50),
    "wide": Workload(300, 1000, goal=5),
    "groups": Workload(500, 20, goal=10, groups=200),
    "forest": Workload(10_000, 10, goal=8, learner="forest"),
    "boosting": Workload(100_000, 20, goal=2, learner="boosting"),
}


def sklearn_learner(learner, binary=False, n_jobs=None):
    from sklearn.ensemble import HistGradientBoostingClassifier, HistGradientBoostingRegressor, RandomForestRegressor
    from sklearn.linear_model import LassoCV, LogisticRegressionCV

    if learner == "forest":
        return RandomForestRegressor(500, min_samples_leaf=5, max_features=1 / 3, n_jobs=2)
    if learner == "boosting":
        return HistGradientBoostingClassifier() if binary else HistGradientBoostingRegressor()
    if binary:
        return LogisticRegressionCV(Cs=10, cv=10, l1_ratios=[1.0], solver="liblinear", scoring="neg_log_loss", n_jobs=2)
    return LassoCV(alphas=100, cv=10, n_jobs=n_jobs)


def doubleml(job, y, d, x, n_jobs=None):
    import doubleml

    learners = sklearn_learner(job.learner, n_jobs=n_jobs), sklearn_learner(job.learner, job.binary, n_jobs)
    model = doubleml.DoubleMLPLR(doubleml.DoubleMLData.from_arrays(x, y, d), *learners, n_folds=5).fit()
    return model.coef[0], model.se[0]


def econml(job, y, d, x, n_jobs=None):
    from econml.dml import LinearDML

    model = LinearDML(
        model_y=sklearn_learner(job.learner, n_jobs=n_jobs),
        model_t=sklearn_learner(job.learner, job.binary, n_jobs),
        discrete_treatment=job.binary,
        cv=5,
    ).fit(y, d, W=x)
    return np.ravel(model.intercept_)[0], np.ravel(model.intercept__inference().stderr)[0]


def dml_rs(job, y, d, x):
    import dml_rs

    def learner():
        if job.learner == "forest":
            return dml_rs.RandomForestRegressor(n_estimators=500, min_samples_leaf=5, max_features=job.controls // 3)
        return dml_rs.GradientBoostingRegressor() if job.learner == "boosting" else dml_rs.LassoCV(alphas=100, cv=10)

    model = dml_rs.PLR(learner(), learner(), n_folds=5).fit(x, y, d)
    return np.ravel(model.coef_)[0], np.ravel(model.se_)[0]
