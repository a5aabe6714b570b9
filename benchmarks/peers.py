"""Each peer's way of doing the jobs that the benchmarks compare.

Peers get their arrays ready made: the outcome `y`, the treatment `d` and the controls `x`. Each function imports its
own library, so that a script needs only the peers that it runs.
"""

import shutil
import subprocess
import tempfile
from functools import partial
from pathlib import Path

import numpy as np
import polars as pl

from benchmarks.measuring import timed


def arrays(frame, controls, y="y", d="d"):
    return *(frame[name].cast(pl.Float64).to_numpy() for name in (y, d)), frame.select(controls).to_numpy()


def _estimate(model, place=0):
    return np.ravel(model.coef_)[place], np.ravel(model.se_)[place]


# Learners with the settings of ours.


def sklearn_learner(learner, binary=False):
    from sklearn.ensemble import HistGradientBoostingClassifier, HistGradientBoostingRegressor, RandomForestRegressor
    from sklearn.linear_model import LassoCV, LogisticRegressionCV

    if learner == "forest":
        return RandomForestRegressor(500, min_samples_leaf=5, max_features=1 / 3, n_jobs=2)
    if learner == "boosting":
        return HistGradientBoostingClassifier() if binary else HistGradientBoostingRegressor()
    if binary:
        return LogisticRegressionCV(Cs=10, cv=10, l1_ratios=[1.0], solver="liblinear", scoring="neg_log_loss", n_jobs=2)
    return LassoCV(alphas=100, cv=10)


def dml_rs_learner(learner, controls=None, binary=False):
    """dml-rs has no L1 logistic fit, so it gets its cross-validated L2 one, which is the lighter job."""
    import dml_rs

    if learner == "forest":
        return dml_rs.RandomForestRegressor(n_estimators=500, min_samples_leaf=5, max_features=controls // 3)
    if learner == "boosting":
        return dml_rs.GradientBoostingRegressor()
    return dml_rs.LogisticRegressionCV(cv=10) if binary else dml_rs.LassoCV(alphas=100, cv=10)


# The partially linear model. Each gives the estimate and its standard error.


def doubleml_coef(y, d, x, learner="lasso", binary=False):
    import doubleml

    learners = sklearn_learner(learner), sklearn_learner(learner, binary)
    model = doubleml.DoubleMLPLR(doubleml.DoubleMLData.from_arrays(x, y, d), *learners, n_folds=5).fit()
    return model.coef[0], model.se[0]


def econml_coef(y, d, x, learner="lasso", binary=False):
    from econml.dml import LinearDML

    learners = {"model_y": sklearn_learner(learner), "model_t": sklearn_learner(learner, binary)}
    model = LinearDML(**learners, discrete_treatment=binary, cv=5).fit(y, d, W=x)
    return np.ravel(model.intercept_)[0], np.ravel(model.intercept__inference().stderr)[0]


def dml_rs_coef(y, d, x, learner="lasso", binary=False):
    import dml_rs

    learners = dml_rs_learner(learner, x.shape[1]), dml_rs_learner(learner, x.shape[1], binary)
    return _estimate(dml_rs.PLR(*learners, n_folds=5).fit(x, y, d))


COEF = {"DoubleML": doubleml_coef, "EconML": econml_coef, "dml-rs": dml_rs_coef}


def econml_default(y, d, x, binary=False):
    """The estimate and its interval, with the learners that EconML chooses."""
    from econml.dml import LinearDML

    model = LinearDML(discrete_treatment=binary, random_state=0).fit(y, d, W=x)
    return np.ravel(model.intercept_)[0], *np.ravel(model.intercept__interval())


# The other estimands.


def with_lassos(estimand, y, d, x, z=None):
    """The job of each peer that has `ate`, `att`, `late`, or `coef` with the instruments `z`."""
    import dml_rs
    import doubleml
    from econml.dr import LinearDRLearner

    lasso, logit = dml_rs_learner("lasso"), dml_rs_learner("lasso", binary=True)
    regressor, classifier = sklearn_learner("lasso"), sklearn_learner("lasso", binary=True)
    data, score = partial(doubleml.DoubleMLData.from_arrays, x, y, d, z), "ATTE" if estimand == "att" else "ATE"
    if estimand == "late":
        return {
            "dml-rs": lambda: dml_rs.IIVM(lasso, logit, logit).fit(x, y, d, z),
            "DoubleML": lambda: doubleml.DoubleMLIIVM(data(), regressor, classifier, classifier).fit(),
        }
    if estimand == "coef":
        return {
            "dml-rs": lambda: dml_rs.PLIV(lasso, lasso, lasso).fit(x, y, d, z),
            "DoubleML": lambda: doubleml.DoubleMLPLIV(data(), regressor, regressor, regressor).fit(),
        }
    jobs = {
        "dml-rs": lambda: dml_rs.IRM(lasso, logit, score=score).fit(x, y, d),
        "DoubleML": lambda: doubleml.DoubleMLIRM(data(), regressor, classifier, score=score).fit(),
    }
    if estimand == "ate":
        learners = {"model_regression": regressor, "model_propensity": classifier}
        jobs["EconML"] = lambda: LinearDRLearner(**learners, cv=5).fit(y, d, W=x)
    return jobs


def means_with_lassos(y, d, x):
    """Each arm's mean outcome."""
    import dml_rs
    import doubleml

    learners, data = (
        (sklearn_learner("lasso"), sklearn_learner("lasso", binary=True)),
        doubleml.DoubleMLData.from_arrays,
    )
    return {
        "dml-rs": lambda: dml_rs.APOS(dml_rs_learner("lasso"), dml_rs_learner("lasso", binary=True), [0, 1]).fit(
            x, y, d
        ),
        "DoubleML": lambda: doubleml.DoubleMLAPOS(data(x, y, d), *learners, [0, 1]).fit(),
    }


def selection_with_lassos(y, d, x):
    """The ATE where some outcomes are NaN, and missing at random."""
    import dml_rs
    import doubleml

    filled, seen = np.nan_to_num(y), 1.0 * ~np.isnan(y)
    ours, theirs = (
        [make("lasso", binary=each) for each in (False, True, True)] for make in (dml_rs_learner, sklearn_learner)
    )
    return {
        "dml-rs": lambda: dml_rs.SSM(*ours).fit(x, filled, d, seen),
        "DoubleML": lambda: doubleml.DoubleMLSSM(
            doubleml.DoubleMLSSMData.from_arrays(x, filled, d, s=seen), *theirs
        ).fit(),
    }


def dml_rs_quantiles(y, d, x, levels):
    import dml_rs

    return np.ravel(dml_rs.QTE(dml_rs.LogisticRegression(), quantiles=list(levels)).fit(x, y, d).coef_)


def dml_rs_discontinuity(y, d, x, running):
    import dml_rs

    return _estimate(dml_rs.RDFlex(dml_rs.LassoCV()).fit(x, y, d, running), 2)  # the robust one of its three


def dml_rs_log_odds(y, d, x):
    import dml_rs

    return _estimate(dml_rs.LPLR(dml_rs.LogisticRegression(C=1e8), dml_rs.Ols(), dml_rs.Ols()).fit(x, y, d))


def doubleml_log_odds(frame, y, d, x, score, classifier, regressor, folds=None):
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


def diff_diff_event_study(table, y, unit, time, start, x):
    """It takes a pandas frame and the names of its columns. `start` is 0 for the units never treated."""
    import diff_diff

    model = diff_diff.CallawaySantAnna(control_group="not_yet_treated", base_period="universal")
    return model.fit(table, y, unit, time, start, x, aggregate="event_study")


def econml_cubic(y, d, x, doses=None):
    """No peer has a dose response or a slope. This is DML with a cubic in the dose: at `doses`, or else its slope."""
    from econml.dml import LinearDML
    from sklearn.linear_model import LassoCV, MultiTaskLassoCV
    from sklearn.preprocessing import PolynomialFeatures

    cubic = PolynomialFeatures(3, include_bias=False)
    model = LinearDML(model_y=LassoCV(), model_t=MultiTaskLassoCV(), treatment_featurizer=cubic, cv=5)
    model.fit(y, d[:, None], X=x)
    if doses is None:
        return model.marginal_ate_interval(d[:, None], x)
    return [model.ate_interval(x, T0=np.zeros((len(y), 1)), T1=np.full((len(y), 1), at)) for at in doses]


def dml_rs_binned(y, d, x, doses):
    """The mean outcome at each dose, where every row counts as having had the nearest."""
    import dml_rs

    bins = np.abs(d[:, None] - doses).argmin(axis=1).astype(float)
    learners = dml_rs.LassoCV(alphas=100, cv=5), dml_rs.LogisticRegression()
    return dml_rs.APOS(*learners, treatment_levels=range(len(doses)), n_folds=5).fit(x, y, bins)


# Effects for each row.


def econml_dr_effects(x, d, y, new, seed):
    from econml.dr import DRLearner

    return DRLearner(random_state=seed).fit(y, d, X=x).effect(new)


def econml_forest_effects(x, d, y, new, seed):
    from econml.dml import CausalForestDML

    return CausalForestDML(discrete_treatment=True, n_jobs=1, random_state=seed).fit(y, d, X=x).effect(new)


def grf_forest(frame, new, trees, threads):
    """The seconds from the raw rows to each new row's effect and interval, and those. R's start does not count."""
    script = f"""
        fitted <- as.matrix(read.csv("fitted.csv")); new <- as.matrix(read.csv("new.csv"))
        suppressMessages(library(grf)); began <- Sys.time()
        forest <- causal_forest(fitted[, -(1:2)], fitted[, 1], fitted[, 2], num.trees = {trees},
                                num.threads = {threads}, seed = 1)
        found <- predict(forest, new, estimate.variance = TRUE, num.threads = {threads})
        found$seconds <- as.numeric(Sys.time() - began, units = "secs")
        write.csv(found, "found.csv", row.names = FALSE)
    """
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        _indicators(frame.select("y", "d", *new.columns)).write_csv(folder / "fitted.csv")
        _indicators(new).write_csv(folder / "new.csv")
        (folder / "forest.R").write_text(script)
        subprocess.run(["Rscript", "forest.R"], cwd=folder, check=True)
        found = pl.read_csv(folder / "found.csv", infer_schema_length=None)
    effect, margin = found["predictions"].to_numpy(), 1.96 * found["variance.estimates"].sqrt().to_numpy()
    return found["seconds"][0], np.array([effect, effect - margin, effect + margin])


def econml_forest(frame, new, trees, threads):
    """As `grf_forest`."""
    from econml.dml import CausalForestDML

    x, points = _indicators(frame.select(new.columns)).to_numpy(), _indicators(new).to_numpy()

    def bounds():
        forest = CausalForestDML(discrete_treatment=True, n_estimators=trees, n_jobs=threads, random_state=1)
        found = forest.fit(frame["y"].to_numpy(), frame["d"].to_numpy(), X=x).effect_inference(points)
        return np.array([found.point_estimate, *found.conf_int()])

    return timed(bounds)


FORESTS = {"grf": grf_forest, "EconML": econml_forest}


def forests(names):
    """Those of the named forests that can run here."""
    found = {name: FORESTS[name] for name in names}
    if "grf" in found and not _has_grf():
        print("grf is left out: no Rscript on the PATH has it. Install it with micromamba, as conda-forge's r-grf.\n")
        del found["grf"]
    return found


def _has_grf():
    asked = ["Rscript", "-e", "library(grf)"]
    return shutil.which("Rscript") and not subprocess.run(asked, capture_output=True, check=False).returncode


def _indicators(frame):
    labels = [name for name, kind in frame.schema.items() if not kind.is_numeric()]
    return frame.to_dummies(labels) if labels else frame


# The sweep.


def of_sweep(frame, controls, quantiles, doses):
    """For each case of the sweep that a peer does: the peer's name and its job. It is dml-rs wherever that can."""
    import dml_rs
    import doubleml
    from sklearn.linear_model import ElasticNetCV, RidgeCV
    from sklearn.neural_network import MLPRegressor
    from sklearn.pipeline import make_pipeline
    from sklearn.preprocessing import StandardScaler
    from sklearn.tree import DecisionTreeRegressor

    def column(name):
        return frame[name].cast(pl.Float64).to_numpy()

    (y, d, x), levels = arrays(frame, controls), frame.select(*controls, "level").to_dummies("level").to_numpy()
    arm, offer, push, reported = map(column, ("arm", "offer", "push", "reported"))
    unit, period, table = frame["unit"].to_numpy(), frame["period"].to_numpy(), frame.to_pandas()
    lasso, logit = dml_rs_learner("lasso"), dml_rs_learner("lasso", binary=True)

    def rust(learner=lasso, x=x, rows=slice(None), cluster=None, **options):
        return dml_rs.PLR(learner, learner, **options).fit(x[rows], y[rows], d[rows], cluster=cluster)

    def python(learner):
        return doubleml.DoubleMLPLR(doubleml.DoubleMLData.from_arrays(x, y, d), learner, learner).fit()

    def groups(name):
        members = frame.with_row_index().group_by(name).agg("index")["index"]
        return lambda: [rust(rows=rows.to_numpy()) for rows in members]

    network = make_pipeline(StandardScaler(), MLPRegressor(hidden_layer_sizes=(64, 32), early_stopping=True))
    average, seen = dml_rs.IRM(lasso, logit).fit(x, y, arm), 1.0 * ~np.isnan(reported)
    jobs = {
        "dml-rs": {
            "learner ols": lambda: rust(dml_rs.Ols()),
            "learner lasso": rust,
            "learner forest": partial(dml_rs_coef, y, d, x, "forest"),
            "score iv_type": lambda: rust(ml_g=lasso, score="IV-type"),
            "binary ate": with_lassos("ate", y, arm, x)["dml-rs"],
            "binary att": with_lassos("att", y, arm, x)["dml-rs"],
            "one instrument": with_lassos("coef", y, d, x, push)["dml-rs"],
            "two instruments": with_lassos("coef", y, d, x, np.column_stack([push, offer]))["dml-rs"],
            "clusters of 10": lambda: rust(cluster=unit),
            "two-way clusters": lambda: rust(cluster=np.column_stack([unit, period])),
            "a many-level control": lambda: rust(x=levels),
            "5 repeats": lambda: rust(n_rep=5),
            "groups of 100": groups("tiny"),
            "one huge group among small": groups("lopsided"),
            "quantile effects, linear": partial(dml_rs_quantiles, y, arm, x, quantiles),
            "log odds, linear": partial(dml_rs_log_odds, column("bought"), d, x),
            "missing outcomes": lambda: dml_rs.SSM(lasso, logit, logit).fit(x, np.nan_to_num(reported), arm, seen),
            "RD, sharp": partial(dml_rs_discontinuity, y, column("above"), x, column("running")),
            "RD, fuzzy": partial(dml_rs_discontinuity, y, column("enrolled"), x, column("running")),
            "group_effects": lambda: average.gate(np.eye(5)[frame["fifth"]]),
            "cate": lambda: average.cate(np.column_stack([np.ones(len(x)), x[:, :2]])),
            "policy": lambda: average.policy_tree(x[:, :2]),
            "sensitivity": lambda: average.sensitivity_analysis(cf_y=0.03, cf_d=0.03),
        },
        "DoubleML": {
            "learner ridge": lambda: python(RidgeCV(np.geomspace(1e-3, 1e5, 100))),
            "learner elastic_net": lambda: python(ElasticNetCV(cv=10)),
            "learner tree": lambda: python(DecisionTreeRegressor(min_samples_leaf=10)),
            "learner boosting": partial(doubleml_coef, y, d, x, "boosting"),
            "learner neural_net": lambda: python(network),
            "binary coef": partial(doubleml_coef, y, arm, x, binary=True),
        },
        "EconML": {"dose response": partial(econml_cubic, y, d, x, doses), "slope": partial(econml_cubic, y, d, x)},
        "diff-diff": {
            "DiD event study, linear": partial(diff_diff_event_study, table, "y", "unit", "period", "start", controls)
        },
    }
    return {case: (peer, job) for peer, cases in jobs.items() for case, job in cases.items()}
