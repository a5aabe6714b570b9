"""Combinations of features in which a plausible shortcut gives a tight interval around a wrong number."""

import numpy as np
import polars as pl
import pytest
from helpers import TEXTBOOK, assert_no_interval, assert_same, quiet, row
from pytest import approx
from scipy import stats

import dmlframe
from dmlframe import DMLError, DMLWarning, datasets
from dmlframe.learners import Forest


def near(result, truth):
    found = row(result)
    return abs(found["estimate"] - truth) < 3.5 * found["std_error"]


def panel_with_jobs(units=300, periods=6):
    rng = np.random.default_rng(0)
    job = rng.integers(0, 4, (units, periods))
    for period in range(1, periods):
        job[:, period] = np.where(rng.random(units) < 0.85, job[:, period - 1], job[:, period])
    unit, pay = np.repeat(np.arange(units), periods), np.array([0, 2, -2, 3])[job.ravel()]
    x, own = rng.integers(0, 5, len(unit)), rng.standard_normal(units)[unit]
    d = pay + 0.3 * x + own + rng.standard_normal(len(unit))
    y = 0.5 * d + pay + 0.3 * x + own + rng.standard_normal(len(unit))
    return pl.DataFrame({"y": y, "d": d, "x": x, "job": [f"job {each}" for each in job.ravel()], "unit": unit})


def test_a_category_that_changes_within_units_is_controlled_for():
    assert near(panel_with_jobs().dml.fit("y", "d", ["x", "job"], absorb="unit"), 0.5)


@pytest.mark.parametrize("learner", ["auto", "tree"])
def test_row_order_changes_nothing_under_fixed_effects(learner):
    frame = panel_with_jobs(100)
    fits = [
        each.dml.fit("y", "d", ["x", "job"], absorb="unit", learner=learner)
        for each in (frame, frame.sample(fraction=1, shuffle=True, seed=1))
    ]
    assert_same(*fits)


def two_instruments(strength, rows=2000):
    rng = np.random.default_rng(0)
    x, z, (hidden, noise) = (rng.standard_normal((count, rows)) for count in (5, 2, 2))
    d = x.sum(axis=0) + hidden + strength * z.sum(axis=0)
    columns = {"y": 0.5 * d + x.sum(axis=0) + hidden + noise, "d": d, "z1": z[0], "z2": z[1]}
    return pl.DataFrame(columns | {f"x{j}": values for j, values in enumerate(x)}), [f"x{j}" for j in range(5)]


@pytest.mark.parametrize("learner", ["auto", "lasso", "tree", Forest(trees=50)], ids=str)
def test_what_a_learner_misses_of_the_controls_is_no_instrument(learner):
    frame, x = two_instruments(0.4)
    assert near(frame.dml.fit("y", "d", x, z=["z1", "z2"], learner=learner), 0.5)
    with pytest.warns(DMLWarning, match="Weak instrument"):
        found = row(two_instruments(0)[0].dml.fit("y", "d", x, z=["z1", "z2"], learner=learner))
    assert found["conf_low"] < 0.5 < found["conf_high"]


def test_several_instruments_under_fixed_effects_with_the_default_learner():
    frame, x = two_instruments(0.4)
    unit = pl.int_range(pl.len()) // 5
    frame = frame.with_columns(pl.col("y", "d", "z1") + unit % 7, unit=unit)
    assert near(frame.dml.fit("y", "d", x, z=["z1", "z2"], absorb="unit"), 0.5)


def states(dosed):
    rng = np.random.default_rng(0)
    state, year = np.divmod(np.arange(1200), 30)
    y = rng.standard_normal((40, 30)).cumsum(axis=1).ravel()
    return pl.DataFrame({"y": y, "d": (state < dosed) * year / 30, "state": state, "year": year})


def test_a_treatment_that_varies_in_one_cluster_has_no_interval():
    with pytest.warns(DMLWarning, match="One cluster holds 9"):
        found = states(1).dml.fit("y", "d", [], absorb=["state", "year"], method="ols")
    assert_no_interval(found)
    assert "One cluster holds 9" in row(found)["note"]


@pytest.mark.parametrize(("dosed", "dof"), [(2, 1), (4, 4), (20, 39)])
def test_few_clusters_that_vary_give_few_degrees_of_freedom(dosed, dof):
    # A state's leverage is the square of its distance from the share that is dosed.
    leverage = ((np.arange(40) < dosed) - dosed / 40) ** 2
    effective = leverage.sum() ** 2 / (leverage**2).sum()
    for options, expected in ((TEXTBOOK, dof), ({}, effective - 1)):
        found = row(states(dosed).dml.fit("y", "d", [], absorb=["state", "year"], method="ols", **options))
        assert found["conf_high"] - found["estimate"] == approx(stats.t.ppf(0.975, expected) * found["std_error"])


@pytest.fixture
def offers():
    rng = np.random.default_rng(0)
    x = rng.standard_normal(2000)
    chance = np.where(x > 0, 0.8, 0.4)
    z = rng.random(2000) < chance
    d = z & (rng.random(2000) < 0.4)
    return pl.DataFrame({"y": d + x + rng.standard_normal(2000), "d": d, "z": z, "x": x, "chance": chance})


def labelled(frame, yes, no, dtype=pl.String):
    return frame.with_columns(z=pl.when("z").then(pl.lit(yes)).otherwise(pl.lit(no)).cast(dtype))


@pytest.mark.parametrize("labels", [("treated", "untreated"), ("offer", "wait", pl.Enum(["wait", "offer"]))])
def test_a_propensity_goes_to_the_offered_arm_of_a_labelled_instrument(offers, labels):
    options = {"z": "z", "estimand": ["late", "coef"], "propensity": "chance", "learner": "lasso"}
    assert_same(*(each.dml.fit("y", "d", "x", **options) for each in (offers, labelled(offers, *labels))))


def test_a_propensity_for_labels_without_an_order_is_refused(offers):
    with pytest.raises(DMLError, match="not clear which"):
        labelled(offers, "offer", "wait").dml.fit("y", "d", "x", z="z", estimand="late", propensity="chance")


def test_an_instrument_s_propensity_is_not_the_treatment_s(offers):
    options = {"z": "z", "estimand": ["late", "ate"], "learner": "lasso"}
    assert_same(*(offers.dml.fit("y", "d", "x", propensity=given, **options)[1] for given in ("chance", None)))


def test_a_propensity_that_the_rows_contradict(offers):
    with pytest.warns(DMLWarning, match="says that 90.0% of the rows have 'd' = 1, but 2"):
        offers.dml.fit("y", "d", "x", propensity=0.9, learner="lasso")
    with pytest.raises(DMLError, match="describes one treatment"):
        offers.dml.fit("y", ["d", "z"], "x", propensity="chance")


def test_the_dummies_of_one_treatment_have_no_separate_ate():
    frame = datasets.experiment().with_columns(email=pl.col("arm") == "email", coupon=pl.col("arm") == "coupon")
    with pytest.raises(DMLError, match="'coupon' never varies where 'email' is given"):
        frame.dml.fit("spend", ["email", "coupon"], "x1", estimand="ate", learner="lasso")
    crossed = frame.with_columns(coupon=pl.int_range(pl.len()) % 2)
    assert crossed.dml.fit("spend", ["email", "coupon"], "x1", estimand="ate", learner="lasso")["note"].is_null().all()


def test_one_refusal_in_a_list_leaves_the_other_rows():
    rng = np.random.default_rng(0)
    x = np.arange(2000) % 2
    d = x * (rng.random(2000) < 0.5)
    frame = pl.DataFrame({"y": d + x + rng.standard_normal(2000), "d": d, "x": x})
    with quiet():
        both = frame.dml.fit("y", "d", "x", estimand=["ate", "att"], learner="linear")
        assert_same(both[1], frame.dml.fit("y", "d", "x", estimand="att", learner="linear"))
    assert both["estimate"][0] is None and "No overlap" in both["note"][0]


def test_tables_beside_other_models_show_a_weak_instrument():
    with quiet():
        result = datasets.instrumented(300, strength=0).dml.fit("y", "d", "x1", z="z1", learner="ols")
    assert "d: [-inf, inf]" in dmlframe.etable(result).df.to_string()


def test_instruments_that_only_follow_the_controls_are_weak_under_fixed_effects():
    rng = np.random.default_rng(0)
    x, hidden = rng.standard_normal((2, 2000))
    curve = np.cos(2 * x) + np.abs(x)
    d = curve + hidden + rng.standard_normal(2000)
    noise = {name: 2 * curve + rng.standard_normal(2000) for name in ("p", "q", "r")}
    frame = pl.DataFrame({"y": d + 2 * curve + hidden, "d": d, "x": x, "unit": np.arange(2000) // 5, **noise})
    with pytest.warns(DMLWarning, match="Weak instrument"):
        found = row(frame.dml.fit("y", "d", "x", z=list(noise), absorb="unit"))
    assert found["conf_low"] < 1 < found["conf_high"]


def test_a_known_propensity_is_not_read_for_the_other_arm():
    rng = np.random.default_rng(0)
    x = rng.standard_normal(2000)
    chance = np.where(x > 0, 0.8, 0.2)
    d = rng.random(2000) < chance
    frame = pl.DataFrame({"y": d + 2 * (x > 0) + rng.standard_normal(2000), "d": d * 1, "x": x, "chance": chance})
    options = {"x": "x", "propensity": "chance", "learner": "lasso", "estimand": "ate"}
    with pytest.raises(DMLError, match="not clear which"):
        frame.dml.fit("y", "d", reference=1, **options)
    assert near(frame.dml.fit("y", "d", reference=0, **options), 1)
    assert near(frame.with_columns(d=np.where(d, "new", "old")).dml.fit("y", "d", reference="old", **options), 1)


def test_a_thin_arm_costs_the_other_arms_no_degrees_of_freedom():
    rng = np.random.default_rng(0)
    firm = np.concatenate([np.zeros(60, int), np.repeat(np.arange(1, 6), 8), np.repeat(np.arange(6, 200), 20)])
    arm = np.where(firm < 6, "C", rng.choice(["A", "B"], len(firm)))
    frame = pl.DataFrame({"y": rng.standard_normal(len(firm)), "arm": arm, "firm": firm})
    wide, thin = frame.dml.fit("y", "arm", [], reference="A", cluster="firm", method="ols", **TEXTBOOK).to_dicts()
    assert wide["conf_high"] - wide["estimate"] == approx(stats.t.ppf(0.975, 199) * wide["std_error"])
    assert wide["note"] is None
    # Arm C's clusters hold shares of 0.6 and five times 0.08, so they count as 1 / (0.36 + 0.032), or about 3.
    assert thin["conf_high"] - thin["estimate"] == approx(stats.t.ppf(0.975, 2) * thin["std_error"])
    assert thin["note"].startswith("About 3 clusters")
    wide, thin = frame.dml.fit("y", "arm", [], reference="A", cluster="firm", method="ols").to_dicts()
    factors = [(each["conf_high"] - each["conf_low"]) / (2 * each["std_error"]) for each in (wide, thin)]
    assert stats.t.ppf(0.975, 199) <= factors[0] < stats.t.ppf(0.975, 150)
    assert factors[1] > stats.t.ppf(0.975, 2)
    assert wide["note"] is None
    assert "clusters hold most of the variation" in thin["note"]


def test_judges_inside_courts_are_named_as_the_cause():
    rng = np.random.default_rng(0)
    judge = rng.integers(0, 60, 3000)
    d = rng.standard_normal(60)[judge] + rng.standard_normal(3000)
    frame = pl.DataFrame({"y": d + rng.standard_normal(3000), "d": d, "judge": judge.astype(str), "court": judge // 5})
    frame = frame.with_columns(judge=pl.format("judge {}", "judge"))
    options = {"z": "judge", "absorb": "court", "learner": "lasso"}
    with pytest.raises(DMLError, match="Instrument 'judge' cannot be learned across clusters"):
        frame.dml.fit("y", "d", [], **options)
    assert near(frame.dml.fit("y", "d", [], cluster=[], **options), 1)


def test_a_projection_names_the_cluster_that_it_rests_on():
    rng = np.random.default_rng(0)
    city, (d, noise) = np.arange(2000) // 40, rng.standard_normal((2, 2000))
    size = np.append(50, rng.uniform(1, 2, 49))[city]
    frame = pl.DataFrame({"y": d + noise, "d": d, "city": city, "size": size})
    with pytest.raises(DMLError, match="'size' has the wild value 50"):
        frame.dml.analyze("y", "d", "size", cluster="city", learner="lasso")
    analysis = frame.dml.analyze("y", "d", [], cluster="city", learner="lasso")
    with pytest.raises(DMLError, match="One cluster holds"):
        analysis.cate("size")


def test_predictions_that_vary_in_one_cluster_are_no_sign_of_variation():
    rng = np.random.default_rng(0)
    city, (d, noise) = np.arange(2000) // 20, rng.standard_normal((2, 2000))
    size = np.where(city == 4, 1000, 1) * rng.standard_normal(2000)
    frame = pl.DataFrame({"y": d + noise, "d": d, "city": city, "size": size, "fold": city % 5 == 4})
    analysis = frame.dml.analyze("y", "d", [], cluster="city", folds="fold", learner="ols")
    found = row(analysis.cate("size", learner="ols").test())
    assert found["p_value"] == 1
    assert "one cluster" in found["note"]
