"""A peer's way of doing each case of the sweep, where one does it: dml-rs if it can, and otherwise DoubleML.

Peers get their arrays ready made. dml-rs has no L1 logistic fit, so it gets its L2 one, which is the lighter job.
"""

import dml_rs
import doubleml
import numpy as np
from sklearn.linear_model import ElasticNetCV, RidgeCV
from sklearn.neural_network import MLPRegressor
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.tree import DecisionTreeRegressor
from workloads import sklearn_learner


def peers(frame, controls):
    x, levels = frame.select(controls).to_numpy(), frame.select(*controls, "level").to_dummies("level").to_numpy()
    y, d, arm, offer, push = frame.select("y", "d", "arm", "offer", "push").to_numpy().T.copy()
    lasso, logit = dml_rs.LassoCV(alphas=100, cv=10), dml_rs.LogisticRegressionCV(cv=10)
    forest = dml_rs.RandomForestRegressor(n_estimators=500, min_samples_leaf=5, max_features=len(controls) // 3)
    unit, period = frame["unit"].to_numpy(), frame["period"].to_numpy()

    def rust(learner=lasso, x=x, rows=slice(None), cluster=None, **options):
        return dml_rs.PLR(learner, learner, **options).fit(x[rows], y[rows], d[rows], cluster=cluster)

    def python(learner, classifier=None):
        data = doubleml.DoubleMLData.from_arrays(x, y, d if classifier is None else arm)
        return doubleml.DoubleMLPLR(data, learner, learner if classifier is None else classifier).fit()

    def groups(name):
        members = frame.with_row_index().group_by(name).agg("index")["index"]
        return lambda: [rust(rows=rows.to_numpy()) for rows in members]

    network = make_pipeline(StandardScaler(), MLPRegressor(hidden_layer_sizes=(64, 32), early_stopping=True))
    average = dml_rs.IRM(lasso, logit).fit(x, y, arm)
    return {
        "learner ols": lambda: rust(dml_rs.Ols()),
        "learner lasso": rust,
        "learner ridge": lambda: python(RidgeCV(np.geomspace(1e-3, 1e5, 100))),
        "learner elastic_net": lambda: python(ElasticNetCV(cv=10)),
        "learner tree": lambda: python(DecisionTreeRegressor(min_samples_leaf=10)),
        "learner forest": lambda: rust(forest),
        "learner boosting": lambda: python(sklearn_learner("boosting")),
        "learner neural_net": lambda: python(network),
        "score iv_type": lambda: rust(ml_g=lasso, score="IV-type"),
        "binary coef": lambda: python(sklearn_learner("lasso"), sklearn_learner("lasso", binary=True)),
        "binary ate": lambda: dml_rs.IRM(lasso, logit).fit(x, y, arm),
        "binary att": lambda: dml_rs.IRM(lasso, logit, score="ATTE").fit(x, y, arm),
        "one instrument": lambda: dml_rs.PLIV(lasso, lasso, lasso).fit(x, y, d, push),
        "two instruments": lambda: dml_rs.PLIV(lasso, lasso, lasso).fit(x, y, d, np.column_stack([push, offer])),
        "clusters of 10": lambda: rust(cluster=unit),
        "two-way clusters": lambda: rust(cluster=np.column_stack([unit, period])),
        "a many-level control": lambda: rust(x=levels),
        "5 repeats": lambda: rust(n_rep=5),
        "groups of 100": groups("tiny"),
        "one huge group among small": groups("lopsided"),
        "Analysis.group_effects": lambda: average.gate(np.eye(5)[frame["fifth"]]),
        "Analysis.cate": lambda: average.cate(np.column_stack([np.ones(len(x)), x[:, :2]])),
        "Analysis.policy": lambda: average.policy_tree(x[:, :2]),
        "Analysis.sensitivity": lambda: average.sensitivity_analysis(cf_y=0.03, cf_d=0.03),
    }
