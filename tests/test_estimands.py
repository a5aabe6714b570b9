"""Average effects and instruments, against slow obvious versions."""

import numpy as np
import polars as pl
import polars.selectors as cs
import pytest
from helpers import TEXTBOOK, assert_same, names, quiet, row
from pytest import approx
from scipy import special, stats
from sklearn.dummy import DummyClassifier, DummyRegressor
from statsmodels.api import OLS

from dmlframe import DMLError, DMLWarning, datasets
from dmlframe.estimands import ATE, ATT

X, Z = names(5), cs.starts_with("z")


def held_out(frame, name, rows=True):
    """Weighted least squares on the other folds, among `rows`."""
    x, out = np.c_[np.ones(len(frame)), frame.select(X)], np.empty(len(frame))
    root, fold, target = (
        frame["w"].sqrt().to_numpy(),
        frame["fold"].to_numpy(),
        np.asarray(frame.select(name), float).ravel(),
    )
    for k in range(5):
        train = (fold != k) & rows
        out[fold == k] = x[fold == k] @ np.linalg.lstsq(x[train] * root[train, None], (target * root)[train])[0]
    return out


def ratio(top, bottom, w):
    estimate = w @ top / (w @ bottom)
    return estimate, np.linalg.norm(w * (top - estimate * bottom)) / abs(w @ bottom)


@pytest.fixture(scope="module")
def trial():
    rng = np.random.default_rng(1)
    frame = datasets.heterogeneous(1500).dml.with_folds()
    arm = (0.3 * frame["x1"].to_numpy()[:, None] * [0, 1, -1] + rng.gumbel(size=(1500, 3))).argmax(axis=1)
    return frame.with_columns(
        y=pl.col("y") + 10 + arm, arm=pl.Series(np.array(["none", "low", "high"])[arm]), w=rng.uniform(0.5, 2, 1500),
        taken=pl.col("d") * (rng.random(1500) < 0.7), p=special.expit(0.5 * frame["x1"] + 0.4 * frame["x2"]),
    )  # fmt: skip


OPTIONS = {"x": X, "folds": "fold", "weights": "w", "learner": "ols", "vcov": "HC0"}


def signal(frame, name, arm, chance):
    fitted = held_out(frame, name, arm)
    return fitted + arm * (frame[name].to_numpy() - fitted) / chance


def test_the_mean_under_each_arm(trial):
    arms = {a: (trial["arm"] == a).to_numpy() for a in ("none", "high", "low")}
    chances, w = {a: held_out(trial, pl.col("arm") == a).clip(1e-12) for a in arms}, trial["w"].to_numpy()
    signals = [signal(trial, "y", arms[a], (chances[a] / sum(chances.values())).clip(0.01, 0.99)) for a in arms]
    with quiet():
        found = trial.dml.fit("y", "arm", estimand="mean", reference="none", repeats=1, **OPTIONS)
    assert found["contrast"].to_list() == list(arms)
    expected = [ratio(each, np.ones(len(w)), w) for each in signals]
    assert found.select("estimate", "std_error").to_numpy() == approx(np.array(expected))


def test_three_arms(trial, kind):
    w, y, arms = (
        trial["w"].to_numpy(),
        trial["y"].to_numpy(),
        {a: (trial["arm"] == a).to_numpy() for a in ("none", "high", "low")},
    )
    chances = {a: held_out(trial, pl.col("arm") == a).clip(1e-12) for a in arms}
    chances = {a: (each / sum(chances.values())).clip(0.01, 0.99) for a, each in chances.items()}
    signals = {a: signal(trial, "y", arms[a], chances[a]) for a in arms}
    left = y - held_out(trial, "y", arms["none"])
    expected = [ratio(signals[a] - signals["none"], np.ones(len(w)), w) for a in ("high", "low")]
    expected += [
        ratio((arms[a] - arms["none"] * chances[a] / chances["none"]) * left, arms[a], w) for a in ("high", "low")
    ]
    with quiet():
        found = kind(trial).dml.fit("y", "arm", reference="none", estimand=["ate", "att"], **OPTIONS)
    assert list(found["contrast"]) == ["high - none", "low - none"] * 2
    np.testing.assert_allclose(np.c_[found["estimate"], found["std_error"]], expected, rtol=1e-8)


def test_a_known_propensity_and_the_lift(trial):
    w, d, p = (trial[name].to_numpy() for name in ("w", "d", "p"))
    untreated, treated = signal(trial, "y", d == 0, 1 - p), signal(trial, "y", d == 1, p)
    analysis = trial.dml.analyze("y", "d", estimand="ate", propensity="p", **OPTIONS)
    found, facts = row(analysis.tidy()), row(analysis.glance())
    assert (found["estimate"], found["std_error"]) == approx(ratio(treated - untreated, np.ones(len(w)), w))
    lift, error = ratio(treated - untreated, untreated, w)
    assert (facts["untreated_mean"], facts["lift"]) == approx((np.average(untreated, weights=w), lift))
    assert facts["lift_high"] == approx(lift + stats.t.ppf(0.975, 1499) * error)
    losses = analysis.learners().filter(target="y")
    errors = [np.average((trial["y"] - held_out(trial, "y", d == arm)) ** 2, weights=w * (d == arm)) for arm in (0, 1)]
    assert (losses["arm"].to_list(), losses["loss"].to_list()) == (["0", "1"], approx(errors))
    constant = trial.dml.fit("y", "d", estimand=["coef", "ate", "att"], propensity="constant", **OPTIONS)
    assert_same(
        constant,
        trial.dml.fit("y", "d", estimand=["coef", "ate", "att"], propensity=np.average(d, weights=w), **OPTIONS),
    )


def test_late_with_one_sided_compliance(trial):
    w, z, p = (trial[name].to_numpy() for name in ("w", "d", "p"))
    expected = ratio(
        signal(trial, "y", z == 1, p) - signal(trial, "y", z == 0, 1 - p), signal(trial, "taken", z == 1, p), w
    )
    found = row(trial.dml.fit("y", "taken", z="d", estimand="late", propensity="p", **OPTIONS))
    assert (found["estimate"], found["std_error"]) == approx(expected)


def test_late_with_full_compliance_is_the_ate(trial):
    options = {**OPTIONS, "learner": "lasso", "method": ["dml1", "dml2"]}
    late = trial.with_columns(z=pl.col("d")).dml.fit("y", "d", z="z", estimand="late", **options)
    assert_same(late, trial.dml.fit("y", "d", estimand="ate", **options))


@pytest.mark.parametrize("wrong", [{"learner_y": DummyRegressor()}, {"learner_d": DummyClassifier()}])
def test_the_ate_survives_one_wrong_model(wrong):
    frame = datasets.heterogeneous(20_000)
    assert row(frame.dml.fit("y", "d", [], estimand="ate"))["conf_low"] > 1.5
    found = row(frame.dml.fit("y", "d", X, estimand="ate", learner="linear", **wrong))
    assert found["estimate"] == approx(1, abs=0.07)


def test_clipping_is_counted(trial):
    chances = held_out(trial, "d")
    analysis = trial.dml.analyze("y", "d", estimand="ate", clip=0.2, **OPTIONS)
    assert row(analysis.glance())["n_clipped"] == ((chances < 0.2) | (chances > 0.8)).sum() > 0
    assert row(analysis.tidy())["note"] is None


@pytest.mark.parametrize("learner", ["lasso", "auto", "tree"])
@pytest.mark.parametrize("estimand", ["ate", "att"])
def test_no_overlap_is_refused(trial, learner, estimand):
    with pytest.raises(DMLError, match="No overlap"):
        trial.with_columns(d=pl.col("x1") > 0).dml.fit("y", "d", X, estimand=estimand, learner=learner)


def test_a_rare_treatment_still_overlaps():
    frame = datasets.partially_linear(8000, 5).with_columns(d=pl.int_range(8000) % 200 == 0)
    with quiet():
        found = frame.dml.fit("y", "d", X, estimand=["ate", "att"], learner="lasso")
    assert (found["estimate"].abs() < 3 * found["std_error"]).all()


def two_stage(frame, treatments, instruments):
    exogenous = np.c_[np.ones(len(frame)), frame.select(X)]
    regressors, tools = np.c_[frame.select(treatments), exogenous], np.c_[frame.select(instruments), exogenous]
    fitted = tools @ np.linalg.lstsq(tools, regressors)[0]
    loadings = np.linalg.solve(fitted.T @ fitted, fitted.T)
    estimate = loadings @ frame["y"].to_numpy()
    errors = np.linalg.norm(loadings * (frame["y"].to_numpy() - regressors @ estimate), axis=1)
    return np.c_[estimate, errors][: len(treatments)]


@pytest.mark.parametrize(("treatments", "count"), [(["d"], 1), (["d"], 4), (["d", "e"], 2), (["d", "e"], 4)])
def test_ols_with_instruments_is_two_stage_least_squares(treatments, count):
    frame = datasets.instrumented(instruments=4).with_columns(e=pl.col("z2") - pl.col("z1") + pl.col("y").sin())
    found = frame.dml.fit("y", treatments, X, z=names(count, "z"), method="ols", vcov="HC0")
    np.testing.assert_allclose(
        found.select("estimate", "std_error"), two_stage(frame, treatments, names(count, "z")), rtol=1e-7
    )
    chain = frame.dml.with_residuals("y", treatments, X, z=names(count, "z"), learner="ols", folds=1).dml.estimate(
        "y_resid", [f"{name}_resid" for name in treatments], z=cs.matches("^z.*_resid$"), vcov="HC0"
    )
    np.testing.assert_allclose(chain.select("estimate", "std_error"), found.select("estimate", "std_error"), rtol=1e-7)


def test_the_chain_equals_fit_with_an_instrument(kind):
    frame = kind(datasets.instrumented(600)).dml.with_folds()
    chain = frame.dml.with_residuals("y", "d", X, z="z1", folds="fold").dml.estimate("y_resid", "d_resid", z="z1_resid")
    assert_same(chain, frame.dml.fit("y", "d", X, z="z1", folds="fold"))


@pytest.mark.parametrize("method", ["dml2", "partialling_out"])
def test_more_instruments_than_rows(method):
    frame = datasets.instrumented(300, instruments=400, strength=1.5)
    with quiet():  # without folds, the idle instruments that the lasso keeps bias the estimate
        found = row(frame.dml.fit("y", "d", X, z=Z, method=method, learner="plugin_lasso"))
    assert found["estimate"] == approx(0.5, abs=3 * found["std_error"])
    assert found["std_error"] < 0.06


def test_a_weak_instrument_gets_the_anderson_rubin_interval():
    frame = datasets.instrumented(strength=0.07).dml.with_residuals("y", "d", X, z="z1", learner="ols")
    with pytest.warns(DMLWarning, match="Weak instrument"):
        analysis = frame.dml.analyze("y", "d", X, z="z1", learner="ols", folds="fold", **TEXTBOOK)
    u, v, z = (frame[f"{name}_resid"].to_numpy() for name in ("y", "d", "z1"))

    def test(values):
        return OLS(values, z).fit(cov_type="HC3", use_t=True)

    found = row(analysis.tidy())
    assert [test(u - found[end] * v).pvalues[0] for end in ("conf_low", "conf_high")] == approx([0.05, 0.05])
    assert row(analysis.glance())["first_stage_f"] == approx(test(v).tvalues[0] ** 2)
    for level in (0.2, 0.5, 0.9, 0.99, 0.9999):
        found = row(analysis.tidy(level=level))
        assert (found["p_value"] < 1 - level) == (not found["conf_low"] <= 0 <= found["conf_high"])


@pytest.mark.parametrize(("count", "learner"), [(1, "lasso"), (20, "plugin_lasso")])
def test_noise_as_an_instrument_rules_nothing_out(count, learner):
    with pytest.warns(DMLWarning, match="Weak instrument"):
        found = row(datasets.instrumented(strength=0, instruments=count).dml.fit("y", "d", X, z=Z, learner=learner))
    assert (found["conf_low"], found["conf_high"]) == (-np.inf, np.inf)
    assert found["p_value"] > 0.05


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"d": "true_effect", "x": "x2", "estimand": "ate"}, "more than two values"),
        ({"estimand": "late"}, "needs an instrument"),
        ({"estimand": "ate", "z": "taken"}, "uses no instrument"),
        ({"estimand": "late", "z": "w"}, "two-valued instrument"),
        ({"estimand": "ate", "method": "ols"}, "estimates 'coef' only"),
        ({"d": ["d", "taken"], "z": "w"}, "need as many instruments"),
        ({"propensity": "w"}, r"inside \(0, 1\)"),
        ({"propensity": 1.5}, "propensity= must be"),
    ],
)
def test_a_question_that_the_columns_cannot_answer(trial, options, message):
    with pytest.raises(DMLError, match=message):
        trial.dml.fit(**{"y": "y", "d": "d", "x": X, "learner": "lasso", **options})


@pytest.mark.parametrize(("estimand", "treated_noise"), [(ATE, 1), (ATT, 1), (ATT, 0.2)])
def test_the_effect_on_the_sample_is_covered_by_a_shorter_interval(estimand, treated_noise):
    covered, ratios = [], []
    for seed in range(200):
        rng = np.random.default_rng(seed)
        x, untreated, treated = rng.standard_normal((3, 400))
        d = rng.random(400) < special.expit(x / 2)
        outcomes = x + untreated, 1 + 5 * x + treated_noise * treated
        frame = pl.DataFrame({"y": np.where(d, outcomes[1], outcomes[0]), "d": d, "x": x})
        with quiet():
            found = frame.dml.fit("y", "d", "x", estimand=[estimand(sample=True), estimand()], learner="ols", n_jobs=1)
        own, population = found.to_dicts()
        truth = np.mean(outcomes[1] - outcomes[0], where=d | (estimand is ATE))
        assert own["estimate"] == population["estimate"]
        covered.append(own["conf_low"] < truth < own["conf_high"])
        ratios.append(own["std_error"] / population["std_error"])
    assert np.mean(covered) >= 0.92
    assert np.mean(ratios) < 0.55
