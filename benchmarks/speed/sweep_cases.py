"""The sweep's data, and a call of every feature on it.

The data is unlike the workloads': controls correlated 0.95, half of them skewed, and a signal in all of them.
"""

from functools import cached_property, partial

import numpy as np
import polars as pl

import dmlframe
from benchmarks.statistics.designs import expit, normals
from dmlframe.estimands import ATE, QTE, RD, DiD, DoseResponse
from dmlframe.learners import NAMED
from dmlframe.planning.requests import METHODS

X = [f"x{j}" for j in range(12)]
QUANTILES, DOSES = (0.1, 0.25, 0.5, 0.75, 0.9), tuple(np.linspace(-2, 2, 25))
MEDIUM = 50_000  # past this, the learners that need rows are meant to be given max_train_rows


def data(rows):
    rng, index = np.random.default_rng(rows), np.arange(rows)
    x = normals(rng, rows, 12, 0.95)
    x[::2] = np.exp(x[::2] / 2)
    level, unit, period = rng.integers(0, max(rows // 50, 10) if rows < 10**5 else 2000, rows), *np.divmod(index, 10)
    signal = (x.sum(axis=0) - 7) / 8 + 0.3 * np.sin(level)
    offer = rng.random(rows) < expit(signal / 2)
    arm, push = offer & (rng.random(rows) < 0.8), rng.standard_normal(rows)
    d = signal + push + rng.standard_normal(rows)
    y = 0.5 * d + arm + signal + rng.standard_normal(rows)
    columns = {
        "y": y, "y2": signal + rng.standard_normal(rows), "d": d, "arm": arm, "offer": offer, "push": push,
        "unit": unit, "period": period, "w": rng.lognormal(0, 0.4, rows), "id": index, "fifth": index % 5,
        "tiny": index // 100, "lopsided": np.where(index < rows / 5, index // 100, -1),
        "level": pl.Series(level).cast(pl.String).cast(pl.Categorical),
        "gaps": np.where(rng.random(rows) < 0.1, np.nan, x[0] + push / 9),
    }  # fmt: skip
    start, running = np.array([0, 3, 0, 5, 7])[unit % 5], signal / 4 + rng.standard_normal(rows)
    columns |= {
        "revenue": np.exp(np.tanh(y / 4) + 0.5 * rng.standard_normal(rows)), "sessions": 1 + rng.poisson(2, rows),
        "bought": rng.random(rows) < expit(0.3 * d + signal / 2 - 1), "count": rng.integers(1, 6, rows),
        "reported": np.where(rng.random(rows) < expit(1.5 + signal / 3), y, np.nan),
        "start": start, "started": (start > 0) & (period >= start), "day": index * min(rows, 2000) // rows,
        "running": running, "above": running >= 0, "enrolled": rng.random(rows) < np.where(running >= 0, 0.8, 0.1),
        "region": index % 12, "segment": index % min(rows // 100, 200),
        "varied": y + arm * (x[1] + np.sin(2 * x[3])),
    }  # fmt: skip
    return pl.DataFrame({**columns, **dict(zip(X, x, strict=True))})


def keyed(frame):
    """A LazyFrame streams when it has a key."""
    return {"key": "id"} if isinstance(frame, pl.LazyFrame) else {}


def fit(**options):
    def job(frame):
        key = {} if "absorb" in options else keyed(frame)  # absorbing cannot stream
        return dmlframe.fit(frame, **{"y": "y", "d": "d", "x": X, "learner": "lasso", **key, **options})

    return job


def verbs(rows):
    """Each case's name, and its call on a frame."""
    bound = {"max_train_rows": MEDIUM} if rows > MEDIUM else {}
    for name, kind in NAMED.items():
        if kind.linear or name in ("auto", "spline_lasso"):
            yield f"learner {name}", fit(learner=name)
        elif rows <= MEDIUM or name in ("tree", "boosting"):
            yield f"learner {name}", fit(learner=name, **bound)
    for name in [*METHODS][:-1]:
        yield f"method {name}", fit(method=name)
    yield "method all", fit(method="all")
    yield "score iv_type", fit(score="iv_type")
    for name in ("coef", "ate", "att", "mean"):
        yield f"binary {name}", fit(d="arm", estimand=name)
    yield "late", fit(d="arm", z="offer", estimand="late")
    yield "one instrument", fit(z="push")
    yield "two instruments", fit(z=["push", "offer"])
    yield "lift", fit(y="revenue", d="arm", estimand=ATE("lift"))
    yield "ratio metric", fit(y="revenue", d="arm", estimand=ATE(denominator="sessions"))
    yield "trimming", fit(d="arm", estimand=ATE(trim="optimal"))
    yield "quantile effects, linear", fit(d="arm", estimand=QTE(QUANTILES), learner="linear")
    yield "tail means, linear", fit(d="arm", estimand=QTE(QUANTILES, tail=True), learner="linear")
    yield "dose response", fit(estimand=DoseResponse(DOSES))
    yield "slope", fit(estimand="slope")
    yield "log odds, linear", fit(y="bought", estimand="log_odds", learner="linear")
    yield "missing outcomes", fit(y="reported", d="arm", estimand="ate", missing="weight")
    yield "DiD event study, linear", fit(d="started", estimand=DiD("unit", "period", "event_time"), learner="linear")
    yield "RD, sharp", fit(d="above", estimand=RD("running"))
    yield "RD, fuzzy", fit(d="enrolled", estimand=RD("running"))
    yield "weights", fit(weights="w")
    yield "frequencies", fit(frequencies="count")
    yield "clusters of 10", fit(cluster="unit")
    yield "two-way clusters", fit(cluster=["unit", "period"])
    yield "wild bootstrap of 12 clusters", fit(cluster="region", vcov="wild")
    yield "serial", fit(serial="day")
    yield "two absorbed effects", fit(absorb=["unit", "period"])
    yield "a many-level control", fit(x=[*X, "level"])
    yield "nulls dropped", fit(x=[*X, "gaps"])
    yield "nulls flagged", fit(x=[*X, "gaps"], missing="indicator")
    yield "key", fit(key="id")
    yield "5 repeats", fit(repeats=5)
    yield "2 outcomes, Romano-Wolf", fit(y=["y", "y2"], adjust="romano_wolf")
    yield "groups of 100", fit(by="tiny")
    yield "one huge group among small", fit(by="lopsided")
    yield "with_folds", lambda frame: dmlframe.with_folds(frame, **keyed(frame))
    yield "with_residuals", lambda frame: dmlframe.with_residuals(frame, "y", "d", X, learner="lasso", **keyed(frame))
    yield "estimate", lambda frame: dmlframe.estimate(frame, "y", "d")
    yield "with_effects", lambda frame: dmlframe.with_effects(frame, "y", "arm", X, on=X[:2], learner="lasso")


class Fitted:
    """What the questions start from, on one kind of frame. Each part is made once, before its first timing."""

    def __init__(self, frame, eager, path):
        self.frame, self.eager, self.path = frame, eager, path

    @cached_property
    def analysis(self):
        return dmlframe.analyze(self.frame, "varied", "arm", X, estimand="ate", learner="lasso", **keyed(self.frame))

    @cached_property
    def line(self):
        return self.analysis.cate(X[:4])

    @cached_property
    def learned(self):
        """Learning needs rows in memory, though the model then predicts for any frame."""
        return self.eager.learned if self.eager else self.analysis.cate(X[:4], learner="auto")

    @cached_property
    def saved(self):
        self.learned.save(self.path)
        return self.path


def questions(rows):
    """Each case's name, and what makes its job from a `Fitted`."""

    def ask(method, *arguments, **options):
        return lambda fitted: partial(getattr(fitted.analysis, method), *arguments, **options)

    for name in ("tidy", "glance", "splits", "selected", "learners", "balance", "predictions", "sensitivity"):
        yield name, ask(name)
    for name in ("overlap", "residuals", "sensitivity", "balance"):
        yield f"plot_{name}", ask(f"plot_{name}")
    yield "group_effects", ask("group_effects", "fifth")
    yield "group_effects, shrunk", ask("group_effects", "segment", shrink=True)
    yield "cate", ask("cate", X[:2])
    yield "cate, learner auto", ask("cate", X[:4], learner="auto")
    if rows <= MEDIUM:
        yield "causal forest", ask("cate", X, learner="causal_forest")
    yield "qini", lambda fitted: fitted.line.qini
    yield "policy", ask("policy", X[:2])
    yield "policy, a tree under a budget", ask("policy", X[:2], budget=0.2)
    yield "policy, a ranking under a budget", lambda fitted: partial(fitted.analysis.policy, fitted.line, budget=0.2)
    yield "save", lambda fitted: partial(fitted.learned.save, fitted.path)
    yield "load", lambda fitted: partial(dmlframe.load, fitted.saved)
    yield "predict", lambda fitted: partial(fitted.learned.predict, fitted.frame)
    yield "predict, from a saved model", lambda fitted: partial(dmlframe.load(fitted.saved).predict, fitted.frame)
