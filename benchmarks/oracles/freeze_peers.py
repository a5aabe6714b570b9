"""Writes tests/data/peers.parquet, a simulated programme, and peers.json, DoubleML's numbers for it.

    python -m benchmarks.oracles.freeze_peers

It needs the `bench` extra, and uses nothing of dmlframe. `tests/test_peers.py` reads both files.
"""

import json
import warnings

import doubleml
import numpy as np
import pandas as pd
from scipy.special import expit
from sklearn.linear_model import LinearRegression, LogisticRegression

from benchmarks.oracles import FOLDER

X = ["age", "income", "educ", "married", "owner"]
LINE, LOGIT = LinearRegression(), LogisticRegression(C=np.inf, solver="newton-cholesky", tol=1e-12)


def programme(rows=1500):
    """Savings with a long tail. The rich are more often offered a plan, and only those offered it can take it."""
    rng = np.random.default_rng(0)
    age, educ, income = rng.integers(25, 65, rows), rng.integers(8, 19, rows), rng.lognormal(3.4, 0.7, rows).round(1)
    married, owner = (rng.random((2, rows)) < [[0.6], [0.5]]).astype(int)
    offered = (rng.random(rows) < expit(-2 + 0.03 * income + 0.4 * owner)).astype(int)
    thrift = rng.normal(size=rows)
    taken = offered * (rng.random(rows) < expit(0.7 + thrift))
    savings = taken * (4 + 3 * married) + 0.4 * income + 0.2 * age + 3 * thrift + income / 6 * rng.standard_t(5, rows)
    columns = dict(zip(X, (age, income, educ, married, owner), strict=True))
    columns |= {"offered": offered, "taken": taken, "savings": savings.round(2), "fold": rng.permutation(rows) % 5}
    # Savings are reported more often by the young, the thrifty and those who were reminded more.
    reminders = rng.normal(size=rows).round(2)
    answers = 0.8 + 0.5 * offered - 0.03 * (age - 45) + reminders + 0.5 * thrift + rng.logistic(size=rows) > 0
    return pd.DataFrame(columns | {"reminders": reminders, "reported": np.where(answers, savings.round(2), np.nan)})


MODELS = {
    "coef": lambda data: doubleml.DoubleMLPLR(data, LINE, LOGIT),
    "coef, ols": lambda data: doubleml.DoubleMLPLR(data, LINE, LINE),
    "coef, iv_type": lambda data: doubleml.DoubleMLPLR(data, LINE, LOGIT, LINE, score="IV-type"),
    "ate": lambda data: doubleml.DoubleMLIRM(data, LINE, LOGIT),
    "att": lambda data: doubleml.DoubleMLIRM(data, LINE, LOGIT, score="ATTE"),
    "instrument, ols": lambda data: doubleml.DoubleMLPLIV(data, LINE, LINE, LINE),
    "late": lambda data: doubleml.DoubleMLIIVM(
        data, LINE, LOGIT, LOGIT, subgroups={"always_takers": False, "never_takers": True}
    ),
}


def fitted(frame, name, controls):
    d, z = ("taken", "offered") if name in ("instrument, ols", "late") else ("offered", None)
    return on_folds(frame, MODELS[name](doubleml.DoubleMLData(frame, "savings", d, controls, z)))


def on_folds(frame, model):
    model.set_sample_splitting([(np.flatnonzero(frame.fold != k), np.flatnonzero(frame.fold == k)) for k in range(5)])
    return model.fit()


def numbers(frame, name):
    model = fitted(frame, name, X)
    found = {"estimate": model.coef[0], "std_error": model.se[0]}
    if name in ("coef", "ate", "att"):
        sensitivity = model.sensitivity_analysis(0.04, 0.03).sensitivity_params
        gains = doubleml.utils.gain_statistics(model, fitted(frame, name, [each for each in X if each != "income"]))
        found |= {
            "bounds": [sensitivity["theta"][side][0] for side in ("lower", "upper")],
            "limits": [sensitivity["ci"][side][0] for side in ("lower", "upper")],
            "robustness_value": sensitivity["rv"][0],
            "benchmark": [gains[gain][0] for gain in ("cf_y", "cf_d", "delta_theta")],
        }
    if name in ("coef", "ate"):
        groups = model.gate(pd.get_dummies(frame.married)).summary
        found |= {"group_estimates": groups["coef"].tolist(), "group_errors": groups["std err"].tolist()}
    return found


def means(frame):
    data = doubleml.DoubleMLData(frame, "savings", "offered", X)
    models = [on_folds(frame, doubleml.DoubleMLAPO(data, LINE, LOGIT, level)) for level in (0, 1)]
    return {"estimates": [each.coef[0] for each in models], "std_errors": [each.se[0] for each in models]}


def selection(frame, score, instrument=None):
    filled = frame.assign(seen=frame.reported.notna().astype(int), reported=frame.reported.fillna(0))
    data = doubleml.DoubleMLSSMData(filled, "reported", "offered", X, instrument, "seen")
    model = on_folds(frame, doubleml.DoubleMLSSM(data, LINE, LOGIT, LOGIT, score=score))
    return {"estimate": model.coef[0], "std_error": model.se[0]}


def over_row_orders(frame, count=40):
    """DoubleML halves each training set by the rows' order. Its mean over orders is free of that noise."""
    found = pd.DataFrame(
        selection(frame.sample(frac=1, random_state=k), "nonignorable", "reminders") for k in range(count)
    )
    return found.mean().to_dict() | {"spread": found.estimate.std()}


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    frame = programme()
    frame.to_parquet(FOLDER / "peers.parquet", index=False)
    frozen = {"version": doubleml.__version__} | {name: numbers(frame, name) for name in MODELS}
    frozen |= {"mean": means(frame), "at random": selection(frame, "missing-at-random")}
    frozen |= {"not at random": over_row_orders(frame)}
    (FOLDER / "peers.json").write_text(json.dumps(frozen, indent=1) + "\n")
