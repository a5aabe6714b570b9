"""Coverage of the log odds ratio: python benchmarks/log_odds.py [designs].

With --speed it times the peers, and with --freeze it writes DoubleML's answers to tests/data/log_odds.json.
"""

import json
import sys
from functools import partial
from pathlib import Path

import numpy as np
import polars as pl
import polars.selectors as cs
from measuring import best_times
from scipy import special
from simulation import draws, markdown, records, summary

import dmlframe

DRAWS = 500
DATA = Path(__file__).parents[1] / "tests" / "data"


def draw(
    rng, rows=1000, controls=10, effect=0.5, base=0.0, dose="normal", curved=False, cases=None, clusters=None,
    weighted=False,
):  # fmt: skip
    """`base` shifts the log odds. With `cases`, so many events and as many other rows are sampled from the rows."""
    x = rng.standard_normal((controls, rows))
    shared = np.sin(2 * x[0]) + (x[1] ** 2 - 1) / 2 + (x[2] > 0.5) - 0.3 if curved else x[0] + x[1] / 2
    push, cluster = 0.6 * shared + 0.4 * x[3], rng.integers(clusters or 1, size=rows)
    noise, luck = rng.standard_normal((2, rows))
    if clusters:  # a cluster's rows share their luck, and each row's chance is still the model's
        noise, luck = 0.8 * np.array([noise, luck]) + 0.6 * rng.standard_normal((2, clusters))[:, cluster]
    d = {
        "normal": push + noise,
        "skewed": np.exp(0.6 * (push + noise)) - 1,
        "binary": 1.0 * (special.ndtr(noise) < special.expit(1.5 * push - 0.5)),
    }[dose]
    y = special.ndtr(luck) < special.expit(base + effect * d + 0.8 * shared - 0.5 * x[4])
    columns = {"y": y, "d": d} | {f"x{j}": each for j, each in enumerate(x)}
    columns |= {"cluster": cluster} if clusters else {}
    frame = pl.DataFrame(columns | ({"weights": rng.lognormal(0, 0.7, rows)} if weighted else {}))
    return frame.group_by("y", maintain_order=True).head(cases) if cases else frame


DESIGNS = {
    "linear": {},
    "binary_treatment": {"dose": "binary"},
    "curved_confounding": {"curved": True, "rows": 2000, "controls": 5},
    "curved_and_binary": {"curved": True, "rows": 2000, "controls": 5, "dose": "binary"},
    "rare_events": {"base": -5.3, "rows": 4000},
    "rare_and_binary": {"base": -5.3, "rows": 4000, "dose": "binary"},
    "large_effect": {"effect": 2.5},
    "skewed_treatment": {"dose": "skewed", "effect": 1.0, "base": -1.5},
    "case_control": {"base": -5.0, "rows": 30_000, "cases": 300},
    "200_rows": {"rows": 200},
    "clusters_and_weights": {"clusters": 50, "weighted": True},
}


def study(rng, learner="auto", **shape):
    frame = draw(rng, **shape)
    options = {name: name for name in ("cluster", "weights") if name in frame}
    result = dmlframe.fit(
        frame, "y", "d", cs.starts_with("x"), estimand="log_odds", learner=learner, n_jobs=1, **options
    )
    return records(result, shape.get("effect", 0.5), events=frame["y"].sum())


def coverage(chosen):
    table = []
    for name in chosen or DESIGNS:
        found = draws(f"log_odds_{name}", DRAWS, partial(study, **DESIGNS[name]))
        row = summary(found, "method").row(0, named=True)
        figures = f"{row['bias']:+.3f}", f"{row['rmse']:.3f}", f"{row['coverage']:.1%}", row["refused"]
        table.append([name.replace("_", " "), f"{found['events'].mean():.0f}", *figures])
    markdown(["Design", "Events", "Bias", "RMSE", "Coverage", "Refused"], table)


def doubleml_fit(frame, y, d, x, score, classifier, regressor, folds=None):
    import doubleml

    data = doubleml.DoubleMLData(frame.select(pl.col(y, d, *x).cast(pl.Float64)).to_pandas(), y, d, x)
    treatment = classifier if frame[d].n_unique() == 2 else regressor
    np.random.seed(0)  # DoubleML draws its folds from the global state
    model = doubleml.DoubleMLLPLR(data, classifier, regressor, treatment, score=score)
    if folds is not None:  # it has no public way to take folds for this model
        from sklearn.model_selection import KFold

        splits = [(np.flatnonzero(folds != k), np.flatnonzero(folds == k)) for k in np.unique(folds)]
        inner = KFold(5, shuffle=True, random_state=0)
        model._smpls = [splits]
        model._smpls_inner = [[[(train[a], train[b]) for a, b in inner.split(train)] for train, _ in splits]]
    model.fit()
    return float(model.coef[0]), float(model.se[0])


def freeze():
    import doubleml
    from sklearn.linear_model import LinearRegression, LogisticRegression

    frame = pl.read_parquet(DATA / "peers.parquet")
    learners = LogisticRegression(C=np.inf, solver="newton-cholesky", tol=1e-10), LinearRegression()
    cases, centred = [], [pl.col(name) - pl.col(name).mean() for name in ("educ", "age")]
    for above in (20, 45):
        # DoubleML's answer moves with the origin of the treatment, so it gets centred ones.
        rows = frame.with_columns(*centred, saver=pl.col("savings") > above)
        for d in ("offered", "educ", "age"):
            x = [name for name in ("age", "income", "educ", "married", "owner") if name != d]
            found = {
                score: doubleml_fit(rows, "saver", d, x, score, *learners, frame["fold"].to_numpy())
                for score in ("instrument", "nuisance_space")
            }
            cases.append({"above": above, "d": d, "x": x, **found})
    text = json.dumps({"doubleml": doubleml.__version__, "cases": cases}, indent=1)
    (DATA / "log_odds.json").write_text(text + "\n")


def speed():
    import dml_rs
    from sklearn.linear_model import LinearRegression, LogisticRegression

    frame = draw(np.random.default_rng(0), rows=50_000, controls=20)
    x = frame.select(cs.starts_with("x")).columns

    def ours(learner):
        result = dmlframe.fit(frame, "y", "d", x, estimand="log_odds", learner=learner)
        return result["estimate"][0], result["std_error"][0]

    def rust():
        y, d = (frame[name].cast(pl.Float64).to_numpy() for name in "yd")
        model = dml_rs.LPLR(dml_rs.LogisticRegression(C=1e8), dml_rs.Ols(), dml_rs.Ols())
        model.fit(frame.select(x).to_numpy(), y, d)
        return np.ravel(model.coef_)[0], np.ravel(model.se_)[0]

    learners = LogisticRegression(C=np.inf), LinearRegression()
    times, answers = best_times(
        {
            "dmlframe": partial(ours, "linear"),
            "dml-rs": rust,
            "DoubleML": partial(doubleml_fit, frame, "y", "d", x, "nuisance_space", *learners),
        }
    )
    rows = [
        [name, f"{seconds:.3f}", f"{seconds / times['dmlframe']:.1f}×", *(f"{each:.4f}" for each in answers[name])]
        for name, seconds in times.items()
    ]
    markdown(["50,000 × 20, linear", "Seconds", "Against dmlframe", "Estimate", "Error"], rows)


if __name__ == "__main__":
    if task := {"--speed": speed, "--freeze": freeze}.get(" ".join(sys.argv[1:])):
        task()
    else:
        coverage(sys.argv[1:])
