from datetime import date

import numpy as np
import polars as pl
import polars.selectors as cs
import pytest
import statsmodels.api as sm
from helpers import TEXTBOOK, names, polars_of, quiet, row
from linear_analyses import X, analyze
from pytest import approx
from scipy import stats
from sklearn.linear_model import LinearRegression
from sklearn.neighbors import KNeighborsRegressor

import dmlframe
from dmlframe import DMLError, DMLWarning, datasets
from dmlframe.inference.joint_tests import all_zero


@pytest.fixture(scope="module")
def data():
    rng, index = np.random.default_rng(0), np.arange(1200)
    return datasets.heterogeneous(1200).with_columns(
        tier=pl.Series(rng.choice(["a", "b", "c"], 1200)), site=index % 40, fold=index % 4, w=rng.uniform(0.5, 2, 1200)
    )


def columns(frame, *wanted):
    return [frame[name].to_numpy() for name in wanted]


def slow_terms(data, estimand, score="partialling_out"):
    """The outcome and the regressor of the score, by statsmodels: the AIPW signal on 1, or u on v."""
    y, d, w, fold = columns(data, "y", "d", "w", "fold")
    x, u, v = sm.add_constant(data[X].to_numpy()), np.empty(len(y)), np.ones(len(y))
    pilot = sm.WLS(y, np.c_[d, x], w).fit().params[0] if (estimand, score) == ("coef", "auto") else 0
    y = y - pilot * d
    for k in range(4):
        test, train = fold == k, fold != k
        m = sm.GLM(d[train], x[train], sm.families.Binomial(), var_weights=w[train]).fit(tol=1e-12).predict(x[test])
        both, g0, g1 = (
            sm.WLS(y[r], x[r], w[r]).fit().predict(x[test]) for r in (train, train & (d == 0), train & (d == 1))
        )
        if estimand == "coef":
            u[test], v[test] = y[test] - both + pilot * (d[test] - m), d[test] - m
        else:
            u[test] = g1 - g0 + d[test] * (y[test] - g1) / m - (1 - d[test]) * (y[test] - g0) / (1 - m)
    return u, v


@pytest.mark.parametrize("estimand", ["coef", "ate"])
@pytest.mark.parametrize("clustered", [False, True])
def test_linear_projection_against_statsmodels(data, kind, estimand, clustered):
    (u, v), (x1, tier, w, site) = slow_terms(data, estimand), columns(data, "x1", "tier", "w", "site")
    basis = np.column_stack([np.ones(1200), x1, tier == "b", tier == "c"])
    robust = {"cov_type": "cluster", "cov_kwds": {"groups": site}} if clustered else {"cov_type": "HC3"}
    expected = sm.WLS(u, basis * v[:, None], w).fit(**robust, use_t=True)
    options = TEXTBOOK | ({"cluster": "site", "vcov": "HC1"} if clustered else {})
    cate = analyze(kind(data), folds="fold", weights="w", estimand=estimand, **options).cate(["x1", "tier"])
    table, found = polars_of(cate.tidy()), cate.predict(kind(data))
    assert table["coefficient"].to_list() == ["(average)", "x1", "tier[b]", "tier[c]"]
    assert [*table["estimate"][1:], *table["std_error"][1:]] == approx(
        [*expected.params[1:], *expected.bse[1:]], rel=1e-6
    )
    assert found["effect"].to_numpy() == approx(basis @ expected.params, abs=1e-6)
    assert found["effect_low"].to_numpy() == approx(expected.t_test(basis).conf_int()[:, 0], abs=1e-6)
    dof = 39 if clustered else 1196
    assert row(cate.test())["statistic"] == approx(expected.f_test(np.eye(4)[1:]).fvalue * (dof - 2) / dof, rel=1e-6)


def test_spline_against_truncated_powers(data):
    (u, _), (x1, w) = slow_terms(data, "ate"), columns(data, "x1", "w")
    knots = np.quantile(x1, np.linspace(0.05, 0.95, 5), method="lower")
    cubes = [((x1 - k).clip(0) ** 3 - (x1 - knots[-1]).clip(0) ** 3) / (knots[-1] - k) for k in knots[:-1]]
    basis = np.column_stack([np.ones(1200), x1, *(cube - cubes[-1] for cube in cubes[:-1])])
    expected = sm.WLS(u, basis, w).fit(cov_type="HC3").t_test(basis)
    found = (
        analyze(data, folds="fold", weights="w", estimand="ate", **TEXTBOOK).cate("x1", basis="spline").predict(data)
    )
    assert found["effect"].to_numpy() == approx(expected.effect, abs=1e-6)
    assert found["effect_std_error"].to_numpy() == approx(expected.sd, rel=1e-6)


def test_a_projection_inside_absorbed_units():
    """With three rows for each unit, a product that was not swept again would give half the slope."""
    frame = datasets.panel(2000, 3).with_columns(y=pl.col("y") + pl.col("d") * pl.col("period"))
    found = analyze(frame, x=names(3), absorb=["unit", "period"]).cate("period").tidy().row(1, named=True)
    assert abs(found["estimate"] - 1) < 3 * found["std_error"] < 0.4


def test_a_line_has_the_working_hotelling_band(data):
    cate = analyze(data, **TEXTBOOK).cate("x1")
    with pytest.warns(DMLWarning, match="far outside"):
        far = cate.predict(pl.DataFrame({"x1": np.tan(np.linspace(-1.56, 1.56, 200))}), joint=True)
    widths = (far["effect_high"] - far["effect"]) / far["effect_std_error"]
    assert widths.to_numpy() == approx(np.sqrt(stats.chi2.ppf(0.95, 2)), rel=0.015)
    curve = cate.curve(points=9)
    assert curve["estimate"].to_numpy() == approx(cate.predict(curve.select("x1"))["effect"].to_numpy())
    assert ((curve["band_low"] < curve["conf_low"]) & (curve["conf_high"] < curve["band_high"])).all()
    many = cate.predict(data, joint=True)
    assert (many["effect_high"] - many["effect"])[0] / many["effect_std_error"][0] == approx(widths[0], rel=0.015)


@pytest.mark.parametrize("options", [{"estimand": "att"}, {"estimand": "late", "d": "taken", "z": "offered"}])
def test_a_category_alone_gives_the_group_effects(data, options):
    frame = data.with_columns(offered=pl.col("site") // 4 % 2, taken=pl.col("site") // 4 % 2 * pl.col("d"))
    fit = analyze(frame, **options)
    assert fit.cate("tier").curve()["estimate"].to_list() == approx(fit.group_effects("tier")["estimate"].to_list())
    # Under vcov="auto" a level takes only its share of the dependence between folds, and a projection all of it.
    fit = analyze(frame, **options, vcov="HC3")
    curve, groups = fit.cate("tier").curve(), fit.group_effects("tier")
    assert curve["tier"].to_list() == groups["tier"].to_list()
    assert curve[["estimate", "std_error"]].to_numpy() == approx(groups[["estimate", "std_error"]].to_numpy())


@pytest.mark.parametrize("learner", [None, "ols"])
def test_unseen_levels_and_gaps_count_as_average(data, kind, learner):
    cate = analyze(data, estimand="ate").cate(["x1", "tier"], learner=learner)
    new = pl.DataFrame({"tier": ["a", "b", "c", "new", None, "a"], "x1": [*[data["x1"].mean()] * 5, None]})
    a, b, c, unseen, null, gap = cate.predict(kind(new))["effect"]
    assert (unseen, gap) == approx((null, a))
    assert min(a, b, c) < unseen < max(a, b, c)
    assert len(cate.predict(kind(new.head(0)))) == 0
    with pytest.raises(DMLError, match="'tier'"):
        cate.predict(kind(new.drop("tier")))
    with pytest.raises(DMLError, match="overwritten"):
        cate.predict(kind(new.with_columns(effect=1)))


def test_gaps_copies_dates_and_rare_levels_in_the_fit(data, kind):
    index = pl.int_range(1200)
    frame = data.with_columns(
        age=pl.when(index % 10 > 0).then("x2"),
        twice=2 * pl.col("x1") + 1e6,
        day=pl.lit(date(2024, 1, 1)) + pl.duration(days=index % 90),
        tier=pl.when(index < 3).then(pl.lit("rare")).otherwise("tier"),
    )
    with pytest.warns(DMLWarning, match=r"tier\[rare\]"):
        cate = analyze(kind(frame)).cate(["x1", "twice", "age", "day", "tier"])
    assert list(cate.tidy()["coefficient"]) == [
        "(average)",
        "age",
        "age[missing]",
        "day",
        "twice",
        "tier[b]",
        "tier[c]",
    ]
    assert cate.curve("day")["day"].dtype == kind(frame)["day"].dtype
    assert polars_of(cate.predict(kind(frame)))["effect"].null_count() == 0


@pytest.mark.parametrize("estimand", ["coef", "ate"])
@pytest.mark.parametrize("learner", ["ols", LinearRegression()])
def test_learners_against_slow_versions(data, kind, estimand, learner):
    (u, v), (x1, w, fold) = slow_terms(data, estimand, "auto"), columns(data, "x1", "w", "fold")
    basis = sm.add_constant(x1)

    def fitted(rows):
        return basis @ sm.WLS(u[rows], basis[rows] * v[rows, None], w[rows]).fit().params

    models = np.array([fitted(fold != k) for k in range(4)])
    options = {"folds": "fold", "weights": "w", "estimand": estimand, "learner": "linear", "n_jobs": 1}
    found = kind(data).dml.with_effects("y", "d", X, on="x1", learner_effect=learner, **options)
    levels = np.average(models, axis=1, weights=w * v**2)
    assert found["effect"].to_numpy() == approx(models[fold, np.arange(1200)] - levels[fold] + levels.mean(), abs=1e-5)
    cate = analyze(data, **options).cate("x1", learner=learner)
    assert cate.predict(data)["effect"].to_numpy() == approx(models.mean(axis=0), abs=1e-5)

    # Each fold is judged by a model of the folds before it.
    centred, instrument, top = np.zeros(1200), np.zeros(1200), np.zeros(1200, bool)
    for k in range(1, 4):
        own, predicted = fold == k, fitted(fold < k)[fold == k]
        centred[own] = predicted - np.average(predicted, weights=(w * v**2)[own])
        instrument[own] = centred[own] * np.sqrt(k / np.average(centred[own] ** 2, weights=(w * v**2)[own]))
        below = np.array([w[own] @ (predicted < each) for each in predicted]) + w[own] / 2
        top[own] = below > w[own].sum() / 2
    instruments = np.array([v, v * instrument]) * w * (fold > 0)
    slope = np.linalg.solve(instruments @ np.array([v, v * centred]).T, instruments @ u)[1]
    assert row(cate.test())["estimate"] == approx(slope, rel=1e-5)
    assert cate.tidy(quantiles=2)["estimate"][1] == approx((w * u * v)[top].sum() / (w * v**2)[top].sum(), rel=1e-5)


def test_the_default_finds_a_bend_and_knows_a_constant(data):
    frame = datasets.heterogeneous(3000).with_columns(y=pl.col("y") + pl.col("d") * (pl.col("x1").abs() - pl.col("x1")))
    with quiet():
        found = frame.dml.with_effects("y", "d", X, n_jobs=1)
        cate = analyze(frame, estimand="ate", learner="auto").cate(X, learner="auto")
    assert ((found["effect"] - 1 - found["x1"].abs()) ** 2).mean() ** 0.5 < 0.25  # a line would miss by 0.6
    assert row(cate.test())["p_value"] < 1e-6
    low, middle, high = cate.curve("x1", points=3)["estimate"]
    assert min(low, high) > middle + 1
    flat = analyze(data).cate("x4", learner=dmlframe.learners.Lasso(penalty=10)).test()
    assert (row(flat)["p_value"], row(flat)["estimate"]) == (1, None)


@pytest.mark.parametrize("cluster", ["unit", ["unit", "period"]])
def test_a_learner_cannot_memorise_clusters(cluster):
    """Each unit has an effect of its own that `mark` only names, so nothing can be learned about a new unit."""
    rng, (unit, period) = np.random.default_rng(0), np.divmod(np.arange(3000), 20)
    d, own = rng.standard_normal(3000), rng.standard_normal(150)[unit]
    frame = pl.DataFrame({"unit": unit, "period": period, "d": d, "y": own * d, "mark": rng.random(150)[unit]})
    options = {"on": "mark", "learner": "ols", "learner_effect": "tree", "n_jobs": 1}
    leaky, honest = (
        frame.dml.with_effects("y", "d", [], cluster=each, **options)["effect"] for each in (None, cluster)
    )
    assert np.corrcoef(leaky, own)[0, 1] > 0.7 > 0.25 > np.corrcoef(honest, own)[0, 1]
    assert row(analyze(frame, x=[], cluster=cluster).cate("mark", learner="tree").test())["p_value"] > 0.001


def test_row_order_threads_and_dropped_rows(data, kind):
    frame = data.with_columns(y=pl.when(pl.int_range(1200) > 4).then("y"))
    options = {"learner": "lasso", "repeats": 2, "on": [cs.starts_with("x"), "tier"]}
    with quiet():
        first = frame.dml.with_effects("y", "d", X, n_jobs=1, **options)
        second = polars_of(dmlframe.with_effects(kind(frame.reverse()), "y", "d", X, n_jobs=2, **options))
    assert first["effect"].null_count() == 5
    assert first["effect"].to_numpy() == approx(second["effect"].reverse().to_numpy(), rel=1e-8, nan_ok=True)


@pytest.mark.parametrize("learner", [None, "lasso"])
def test_groups_are_matched_by_key(data, kind, learner):
    frame = data.with_columns(
        tier=pl.when(pl.int_range(1200) < 5).then(pl.lit("tiny")).otherwise(pl.col("tier").replace("c", None))
    )
    with quiet():
        cate = analyze(kind(frame), by="tier").cate("x1", learner=learner)
    new = pl.DataFrame({"tier": [None, "unseen", "b", "tiny"], "x1": 0.5})
    found = polars_of(cate.predict(kind(new)))["effect"]
    alone = [analyze(frame.filter(pl.col("tier").eq_missing(key))).cate("x1", learner=learner) for key in (None, "b")]
    assert [found[0], found[2]] == approx([each.predict(new)["effect"][0] for each in alone])
    assert found.is_null().to_list() == [False, True, False, True]
    assert polars_of(cate.test())["p_value"].is_null().to_list() == [False, False, True, False]
    assert polars_of(cate.tidy()).filter(tier="tiny")["estimate"].to_list() == [None]
    assert set(polars_of(cate.curve())["tier"]) == {"a", "b", None}


def test_arms_and_outcomes_get_a_column_each():
    frame, options = datasets.experiment(3000), {"reference": "control", "learner": "linear", "n_jobs": 1}
    found = frame.dml.with_effects(["spend", "visits"], "arm", names(3), learner_effect="lasso", **options)
    means = found.select(cs.starts_with("effect")).mean().row(0, named=True)
    expected = {"spend_coupon": 3, "spend_email": 1, "visits_coupon": 0, "visits_email": 0.5}
    assert means == approx({f"effect_{name}": value for name, value in expected.items()}, abs=0.5)
    fit = analyze(frame, "spend", "arm", names(3), **options)
    assert fit.cate("x1").tidy().filter(coefficient="(average)")["estimate"].to_list() == approx(
        fit.tidy()["estimate"], abs=0.02
    )


def test_what_is_refused(data):
    fit = analyze(data.with_columns(same=1, wild=pl.col("x1") / 0))
    for on, options, cause in [
        ("d", {}, "both d= and on="),
        ("same", {}, "constant"),
        ("wild", {}, "infinite"),
        ([], {}, "no column"),
        ("x1", {"basis": "splines"}, "Did you mean 'spline'"),
        ("x1", {"basis": "spline", "learner": "auto"}, "one or the other"),
        (X, {"knots": 40}, "too few"),
        ("x1", {"learner": KNeighborsRegressor()}, "R-learner always weights"),
    ]:
        with pytest.raises(DMLError, match=cause):
            fit.cate(on, **options)
    for options, cause in [
        ({"folds": 1}, "two folds"),
        ({"method": "ols"}, "cross-fitted"),
        ({"estimand": "att"}, "'ate'"),
    ]:
        with pytest.raises(DMLError, match=cause):
            analyze(data, **options).cate("x1", learner="lasso")
    with pytest.raises(DMLError, match="overwritten"):
        data.with_columns(effect=0).dml.with_effects("y", "d", X)
    with pytest.warns(DMLWarning, match="Weak instrument"):
        with quiet():
            weak = analyze(datasets.instrumented(300, strength=0.05), z="z1")
        weak.cate("x1")


@pytest.mark.parametrize("change", [pl.col("fold").cast(pl.String), pl.col("day").cast(pl.Int32)])
def test_a_column_of_another_kind_is_refused_in_new_rows(data, kind, change):
    frame = data.with_columns(day=pl.col("site").cast(pl.Date))
    fit = analyze(frame, by="fold", estimand="ate")
    for model in (fit.cate("day"), fit.policy("day")):
        with pytest.raises(DMLError, match="in the fit, but has type"):
            model.predict(kind(frame.with_columns(change)))
    same = frame.with_columns(pl.col("fold").cast(float), pl.col("day").cast(pl.Datetime))
    assert list(fit.cate("day").predict(kind(same))["effect"]) == approx(list(fit.cate("day").predict(frame)["effect"]))


def test_one_arm_cannot_overwrite_the_limit_of_another():
    frame = datasets.experiment(1000).with_columns(pl.col("arm").cast(pl.String).replace("coupon", "email_high"))
    with pytest.raises(DMLError, match="share a name"):
        analyze(frame, "spend", "arm", names(3), reference="control").cate("x1").predict(frame)


def test_a_selector_sees_every_column_of_a_collected_lazy_frame(data):
    lazy, eager = (analyze(each, x="x1").cate(cs.starts_with("x")) for each in (data.lazy(), data))
    assert lazy.on == eager.on
    assert len(lazy.on) > 1


def steep(rows=2000):
    """The effect is 1 + 3a + 2b, so the means of a and b are most of the average's error."""
    rng, site = np.random.default_rng(0), np.arange(rows) // 20
    a, b, d = rng.normal(size=rows // 20)[site] + rng.normal(size=rows), rng.normal(size=rows), rng.random(rows) < 0.5
    y = d * (1 + 3 * a + 2 * b) + rng.normal(size=rows)
    return pl.DataFrame({"a": a, "b": b, "d": d, "y": y, "site": site, "w": rng.uniform(0.2, 3, rows)})


@pytest.mark.parametrize("options", [{}, {"weights": "w"}, {"cluster": "site"}, {"cluster": "site", "repeats": 3}])
def test_the_average_of_a_projection_has_the_error_of_the_ate(options):
    fit = analyze(steep(), x=["a", "b"], estimand="ate", vcov="HC0", **options)
    for cate in (fit.cate(["a", "b"]), fit.cate("a", basis="spline")):
        numbers = ["estimate", "std_error"]
        assert cate.tidy(joint=True)[numbers].row(0) == approx(fit.tidy()[numbers].row(0), rel=1e-8)


def test_a_curve_counts_the_error_of_the_means_that_it_averages_over():
    cate = analyze(frame := steep(), x=["a", "b"], estimand="ate", vcov="HC0").cate(["a", "b"])
    curve = cate.curve("b", points=3)
    fixed = cate.predict(curve.select("b", a=frame["a"].mean()))
    assert curve["estimate"].to_numpy() == approx(fixed["effect"].to_numpy())
    added = curve["std_error"] ** 2 - fixed["effect_std_error"] ** 2
    slope = cate.tidy().filter(coefficient="a")["estimate"][0]
    assert np.interp(frame["b"].mean(), curve["b"], added) == approx(slope**2 * frame["a"].var(ddof=0) / 2000)


@pytest.mark.parametrize("options", [{}, {"estimand": "coef", "repeats": 3}, {"cluster": "site", "weights": "w"}])
def test_folds_carry_no_ranking_of_a_constant_effect(data, options):
    flat = dmlframe.learners.Lasso(penalty=10)
    found = data.dml.with_effects("y", "d", X, learner="linear", learner_effect=flat, n_jobs=1, **options)
    assert found["effect"].n_unique() == 1
    assert found["effect"][0] == approx(1, abs=0.3)


def test_the_r_learner_holds_the_other_arms_fixed():
    """The residuals of two arms have a correlation of -1/2, so each would take half the other's effect."""
    rng = np.random.default_rng(0)
    x, arm = rng.normal(size=6000), rng.integers(3, size=6000)
    y = (arm == 1) * (1 + x) + (arm == 2) * 4 + x + rng.normal(size=6000)
    frame = pl.DataFrame({"x": x, "d": np.array(["control", "a", "b"])[arm], "y": y})
    cate = analyze(frame, x="x", reference="control").cate("x", learner="ols")
    found = cate.predict(pl.DataFrame({"x": [-1.0, 1.0]}))
    assert [*found["effect_a"], *found["effect_b"]] == approx([0, 2, 4, 4], abs=0.15)


@pytest.mark.filterwarnings("error::RuntimeWarning")
def test_a_learner_is_tested_only_on_folds_with_enough_rows_before_them(data):
    """With two-way clusters, the first block of folds may hold a single row."""
    answered = 0
    for seed in range(8):
        first, second = np.random.default_rng(seed).integers(0, 9, (2, 60))
        with quiet():
            cate = analyze(data[:60].with_columns(a=first, b=second), x="x1", cluster=["a", "b"]).cate(
                "x2", learner="auto"
            )
            assert 0 <= row(cate.test())["p_value"] <= 1
            answered += cate.tidy()["n_obs"].sum() > 0
    assert answered == 8


@pytest.mark.filterwarnings("error::RuntimeWarning")
@pytest.mark.parametrize("estimand", ["coef", "ate"])
def test_a_learner_is_tested_where_the_outcome_has_no_noise(data, estimand):
    def p_value(effect):
        with quiet():
            frame = data[:300].with_columns(y=effect * pl.col("d") + (pl.col("tier") == "b"))
            return row(analyze(frame, x="tier", estimand=estimand).cate("tier", learner="auto").test())["p_value"]

    assert p_value(2) > 0.05
    assert p_value(pl.col("tier") == "a") < 1e-6


def test_messages_leave_the_names_of_columns_alone(data):
    fit = analyze(data.with_columns(pl.concat_list("x1").alias("sex=male")))
    with pytest.raises(DMLError, match="'sex=male' in on= has type"):
        fit.cate("sex=male")
    with pytest.raises(DMLError, match=r"in column=: 'sex=mael'\. Did you mean 'sex=male'"):
        fit.group_effects("sex=mael")


def test_a_skewed_modifier_does_not_cost_the_test_its_answer():
    """Its few largest rows leave one coefficient few degrees of freedom, which must not stand for all of them."""
    for seed in range(5):
        rng = np.random.default_rng(seed)
        x, d = rng.standard_normal((4, 2000)), rng.random(2000) < 0.3
        x[0] = np.exp(1.5 * x[0])
        frame = pl.DataFrame({"y": d * x[1] + rng.standard_normal(2000), "d": d, **dict(zip(names(4), x, strict=True))})
        analysis = frame.dml.analyze("y", "d", names(4), estimand="ate", learner="lasso")
        assert analysis.cate(names(4)).test()["p_value"].item() < 1e-3


def test_the_joint_test_is_hotellings_or_else_bonferronis():
    estimates, covariance = np.array([3.0, -1, 0.5]), np.eye(3) + 0.3
    hotelling = estimates @ np.linalg.solve(covariance, estimates) * (20 - 2) / (3 * 20)
    assert all_zero(estimates, covariance, np.full(3, 20.0)) == approx((hotelling, stats.f.sf(hotelling, 3, 18)))
    statistic, p_value = all_zero(estimates, covariance, np.array([50.0, 1, 1]))
    assert np.isnan(statistic) and p_value == approx(3 * 2 * stats.t.sf(3 / 1.3**0.5, 50))
    assert np.isnan(all_zero(estimates, np.ones((3, 3)), np.full(3, 20.0))).all()
