"""Each estimand against the fastest peer with like learners: python benchmarks/estimands.py [rows ...]"""

import sys
import warnings

import dml_rs
import doubleml
import numpy as np
import polars as pl
from econml.dr import LinearDRLearner
from measuring import best_times
from simulation import markdown
from workloads import Workload, sklearn_learner

import dmlframe

SIZES = {10_000: 10, 100_000: 50}
OURS = {
    "ate": {"d": "d", "estimand": "ate"},
    "att": {"d": "d", "estimand": "att"},
    "late": {"d": "taken", "z": "d", "estimand": "late"},
    "coef with z": {"d": "dose", "z": "push"},
}


def peers(name, frame, controls):
    """dml-rs has no L1 logistic fit, so it gets its cross-validated L2 one, which is the lighter job."""
    x, (y, d, taken, dose, push) = (
        frame.select(controls).to_numpy(),
        frame.select("y", "d", "taken", "dose", "push").to_numpy().T.copy(),
    )
    lasso, logit = dml_rs.LassoCV(alphas=100, cv=10), dml_rs.LogisticRegressionCV(cv=10)
    regressor, classifier = sklearn_learner("lasso"), sklearn_learner("lasso", binary=True)
    data, score = doubleml.DoubleMLData.from_arrays, "ATTE" if name == "att" else "ATE"
    if name == "late":
        found = {
            "dml-rs": lambda: dml_rs.IIVM(lasso, logit, logit).fit(x, y, taken, d),
            "DoubleML": lambda: doubleml.DoubleMLIIVM(data(x, y, taken, d), regressor, classifier, classifier).fit(),
        }
    elif name == "coef with z":
        found = {
            "dml-rs": lambda: dml_rs.PLIV(lasso, lasso, lasso).fit(x, y, dose, push),
            "DoubleML": lambda: doubleml.DoubleMLPLIV(data(x, y, dose, push), regressor, regressor, regressor).fit(),
        }
    else:
        found = {
            "dml-rs": lambda: dml_rs.IRM(lasso, logit, score=score).fit(x, y, d),
            "DoubleML": lambda: doubleml.DoubleMLIRM(data(x, y, d), regressor, classifier, score=score).fit(),
        }
    if len(frame) > 10_000:  # it is the slowest by far on the small size, and takes minutes on the large
        del found["DoubleML"]
    if name == "ate":
        found["EconML"] = lambda: LinearDRLearner(model_regression=regressor, model_propensity=classifier, cv=5).fit(
            y, d, W=x
        )
    return found


def main(sizes):
    warnings.simplefilter("ignore")
    table = []
    for rows in sizes or SIZES:
        job, rng = Workload(rows, SIZES[rows], goal=5, binary=True), np.random.default_rng(1)
        frame = job.frame().with_columns(push=pl.col("x0") / 2 + rng.standard_normal(rows))
        frame = frame.with_columns(
            taken=pl.when(pl.Series(rng.random(rows) < 0.7)).then("d").otherwise(pl.Series(rng.integers(0, 2, rows))),
            dose=pl.col("push") + pl.col("x1") + rng.standard_normal(rows),
        )
        for name, options in OURS.items():
            dmlframe.fit(frame[:500], "y", x=job.x, learner="lasso", **options)
            ours = {
                "ours": lambda frame=frame, job=job, options=options: dmlframe.fit(
                    frame, "y", x=job.x, learner="lasso", **options
                )
            }
            times, _ = best_times(ours | peers(name, frame, job.x), seconds=0)
            own = times.pop("ours")
            peer = min(times, key=times.get)
            table.append(
                [
                    name,
                    f"{rows:,} × {job.controls}",
                    f"{own:.3g}",
                    f"{times[peer]:.3g} {peer}",
                    f"{times[peer] / own:.1f}×",
                ]
            )
    markdown(["Estimand", "Size", "Ours, s", "Fastest peer, s", "Ratio"], table)


if __name__ == "__main__":
    main([int(size) for size in sys.argv[1:]])
