import pickle
from datetime import date
from pathlib import Path

import narwhals as nw
import numpy as np
import polars as pl
import pytest
import statsmodels.api as sm
from helpers import assert_same, names, polars_of, quiet
from linear_analyses import X
from linear_analyses import analyze_ate as analyze
from pytest import approx
from sklearn.dummy import DummyRegressor

import dmlframe
from dmlframe import DMLError, DMLWarning, datasets
from dmlframe.core.batches import Block, Layout
from dmlframe.effects.policy_budget import grow_within
from dmlframe.effects.policy_tree import grow


@pytest.fixture(scope="module")
def data():
    rng, index = np.random.default_rng(0), np.arange(3000)
    return datasets.heterogeneous(3000).with_columns(site=index % 60, fold=index % 4, w=rng.uniform(0.5, 2, 3000))


def trial(effect, rows=2000, **columns):
    """A randomised trial with little noise."""
    rng = np.random.default_rng(1)
    frame = pl.DataFrame({"d": rng.integers(0, 2, rows), "noise": rng.normal(0, 0.1, rows), **columns})
    return frame.with_columns(y=pl.col("d") * effect + pl.col("noise"))


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("depth", [1, 2])
def test_the_search_finds_the_best_tree(seed, depth):
    rng = np.random.default_rng(seed)
    x, rewards, weights = rng.integers(0, 6, (3, 80)).astype(float), rng.standard_normal((3, 80)), rng.uniform(1, 2, 80)

    def best(rows, depth):
        if weights[rows].sum() < 0.1 * weights.sum():
            return -np.inf
        cuts = [values <= edge for values in x for edge in range(5)] if depth else []
        deeper = (best(rows & left, depth - 1) + best(rows & ~left, depth - 1) for left in cuts)
        return max([(rewards[:, rows] @ weights[rows]).max(), *deeper])

    layout = Layout(("a", "b", "c"), ("a", "b", "c"), (), np.zeros(3))
    arms = grow(layout, Block.of(x), rewards, weights, depth, 0.1, prune=False).arms(Block.of(x))
    assert rewards[arms, np.arange(80)] @ weights == approx(best(np.ones(80, bool), depth))


def test_values_against_statsmodels(data, kind):
    """Without controls and with a known propensity, the signal needs only the other folds' means."""
    y, d, w, fold, site, x1 = (data[name].to_numpy() for name in ("y", "d", "w", "fold", "site", "x1"))
    g0, g1 = (np.array([np.average(y, weights=w * (fold != k) * (d == arm)) for k in range(4)])[fold] for arm in (0, 1))
    reward = g1 - g0 + d * (y - g1) / 0.5 - (1 - d) * (y - g0) / 0.5 - 1.3 * w
    frame = kind(data.with_columns(price=1.3 * pl.col("w"), high=pl.col("x1") > 0))
    fit = analyze(frame, x=[], propensity=0.5, folds="fold", weights="w", cluster="site", vcov="HC1")
    for policy, rows in [
        (fit.policy(rule=pl.col("x1") > 0, cost="price"), fold >= 0),
        (fit.policy(rule="high", cost="price"), fold >= 0),
        (fit.policy("high", cost="price"), fold > 0),  # a learned rule is valued on every fold but the first
    ]:
        found = polars_of(policy.tidy())
        assert found["versus"].to_list() == ["none", "all"]
        for baseline in (0, 1):
            model = sm.WLS((reward * ((x1 > 0) - baseline))[rows], np.ones(rows.sum()), w[rows])
            expected = model.fit(cov_type="cluster", cov_kwds={"groups": site[rows]})
            assert found.select("estimate", "std_error").row(baseline) == approx((*expected.params, *expected.bse))
        assert list(policy.predict(frame)["treat"]) == list(x1 > 0)


def test_the_rule_is_near_the_best_and_no_larger(data):
    policy = analyze(data, repeats=2).policy(X, cost=1)
    rules, value = policy.rules(), policy.tidy()
    assert rules["action"].to_list() == ["do not treat", "treat"]
    assert rules["rule"][1].startswith("x1 > ")
    assert (policy.predict(data)["treat"] == (data["x1"] > float(rules["rule"][1][5:]))).all()
    assert ((value["estimate"] - 0.3989).abs() < 3 * value["std_error"]).all()
    flipped = analyze(data.with_columns(-pl.col("y")), repeats=2).policy(X, cost=1, minimize=True)
    assert_same(flipped.tidy(), value)


def test_a_constant_effect_gives_one_action():
    policy = analyze(datasets.partially_linear(2000, 5, binary=True, effect=1, seed=1), clip=0).policy(X)
    assert repr(policy) == "treat: everyone (100%)"
    assert policy.tidy().select("estimate", "note").row(1) == (0, "The rule does just the same.")


def test_rules_read_well_and_replay(kind):
    index = np.arange(2000)
    columns = {
        "region": np.array(["n", "e", "s", "w"])[index % 4],
        "member": index // 4 % 2 == 0,
        "plan": np.array(["basic", "plus"])[index // 8 % 2],
        "joined": pl.date_range(date(2024, 1, 1), date(2024, 1, 20), eager=True).gather(index // 100),
        "age": pl.Series(np.where(index % 7 == 0, np.nan, index // 100), nan_to_null=True),
    }
    for wanted, words in [
        (pl.col("region").is_in(["n", "s"]) & pl.col("member"), {"region in (n, s)", "member is true"}),
        ((pl.col("plan") == "plus") & (pl.col("joined") > date(2024, 1, 9)), {"plan is plus", "joined > 2024-01-09"}),
        (pl.col("age").is_null(), {"age is missing"}),
        (pl.col("age").is_between(2, 5).fill_null(False), {"1 < age <= 5"}),
    ]:
        frame = trial(2 * wanted.cast(int) - 1, **columns)
        policy = analyze(kind(frame), x=[]).policy(list(columns))
        (rule,) = polars_of(policy.rules()).filter(action="treat")["rule"]
        assert set(rule.replace(" 00:00:00", "").split(" and ")) == words
        assert list(policy.predict(kind(frame))["treat"]) == frame.select(wanted).to_series().to_list()
        strange = frame.head(2).with_columns(region=pl.Series(["new", None]), plan=None)
        with quiet():
            assert polars_of(policy.predict(kind(strange)))["treat"].null_count() == 0


def test_arms_with_costs(kind):
    frame = datasets.experiment().with_columns(pl.col("spend") + 8 * (pl.col("arm") == "email") * (pl.col("x3") > 0))
    fit = analyze(kind(frame), "spend", "arm", names(3), reference="control")
    policy = fit.policy(names(3), cost={"email": 2, "coupon": 1})
    assert list(policy.tidy()["versus"]) == ["none", "all coupon", "all email"]
    assert list(policy.rules()["action"]) == ["coupon", "email"]
    assert policy.tidy()["estimate"][0] == approx((2 + 7) / 2, abs=0.5)
    everyone = fit.policy(rule=pl.lit("coupon"))
    assert_same(polars_of(everyone.tidy())[0], polars_of(fit.tidy())[0])
    assert set(everyone.predict(frame)["treat"]) == {"coupon"}
    with pytest.raises(DMLError, match="no entry for 'coupon'"):
        fit.policy("x1", cost={"email": 1})


def test_groups_and_row_order(data, kind):
    frame = data.with_columns(part=(pl.int_range(3000) + 1490) // 1500)
    with quiet():
        policy = analyze(kind(frame.reverse()), by="part").policy(X, cost=1)
    alone = analyze(frame.filter(part=1)).policy(X, cost=1)
    assert_same(polars_of(policy.tidy()).filter(part=1), alone.tidy())
    assert polars_of(policy.rules()).filter(part=1)["rule"].to_list() == alone.rules()["rule"].to_list()
    assert polars_of(policy.predict(kind(frame)))["treat"].null_count() == 10


def test_what_is_refused(data):
    fit = analyze(data.with_columns(gappy=pl.when(pl.col("x1") > 0).then(True)))
    for options, cause in [
        ({}, "Pass on="),
        ({"on": X, "depth": 9}, "depth="),
        ({"on": X, "cost": "prize"}, "cost="),
        ({"on": X, "cost": float("nan")}, "cost="),
        ({"on": X, "cost": "gappy"}, "missing or infinite"),
        ({"rule": "gappy"}, "null for"),
        ({"rule": "x1"}, "Boolean"),
        ({"rule": pl.col("y") > 0}, "both y= and rule="),
        ({"rule": data["x1"] > 0}, "not a Series"),
    ]:
        with pytest.raises(DMLError, match=cause):
            fit.policy(**options)
    with pytest.raises(DMLError, match="estimand='ate'"):
        analyze(data, estimand="coef").policy(X)


def test_a_gap_is_null_in_a_rule_on_every_kind_of_frame(data, kind):
    frame = data.with_columns(score=pl.when(pl.col("site") > 9).then("x1").otherwise(np.nan))
    fit, rule = analyze(kind(frame)), pl.col("score") > 0
    with pytest.raises(DMLError, match="null for 500"):
        fit.policy(rule=rule)
    share = polars_of(fit.policy(rule=rule.fill_null(False)).tidy())["share_treated"][0]
    assert share == approx(((data["x1"] > 0) & (data["site"] > 9)).mean())


@pytest.mark.parametrize("part", [pl.col("^x1$"), pl.sum_horizontal(pl.selectors.ends_with("x1")), nw.col("x1")])
def test_a_rule_is_any_expression_and_so_is_a_cost(data, part):
    fit = analyze(data.with_columns(high=pl.col("x1") > 0, cost=pl.col("x2").abs()))
    policy = fit.policy(rule=part > 0, cost=nw.col("x2").abs())
    assert policy.on == ("x1",)
    assert policy.tidy().equals(fit.policy(rule="high", cost="cost").tidy())
    assert policy.predict(pl.DataFrame({"x1": [-1.0, 1.0]}))["treat"].to_list() == [False, True]


def test_a_rule_may_differ_between_groups(data):
    frame = data.with_columns(odd=pl.col("site") % 2 == 1)
    value = analyze(frame, by="odd").policy(rule=pl.col("odd") & (pl.col("x1") > 0)).tidy().filter(versus="none")
    assert value["share_treated"].to_list() == approx([0, (frame.filter("odd")["x1"] > 0).mean()])


@pytest.mark.parametrize("labels", [("basic", "vip"), ("vip", "basic"), (False, True), (True, False), (0, 1)])
def test_of_two_values_a_gap_goes_with_the_commoner(labels):
    common, rare = labels
    frame = trial(4 * (pl.col("tier") == rare) - 2, tier=[rare if i % 10 == 0 else common for i in range(2000)])
    new = [common, rare, None, *["new"] * isinstance(rare, str)]
    found = analyze(frame, x=[]).policy("tier").predict(pl.DataFrame({"tier": new}))["treat"]
    assert found.to_list() == [value == rare for value in new]


@pytest.mark.parametrize(
    ("name", "wanted", "words"),
    [
        ("age", pl.col("age").fill_null(99) > 5, {"(age > 5 or missing)", "age <= 5"}),
        ("member", pl.col("member").fill_null(True), {"member in (true, missing)", "member is false"}),
        ("flag", pl.col("flag") == 1, {"flag is 1", "flag is 0"}),
        ("seen", pl.col("age_full") > 5, {"seen > 1970-01-06 00:00:00 UTC", "seen <= 1970-01-06 00:00:00 UTC"}),
    ],
)
def test_the_words_are_the_rule(name, wanted, words):
    index = pl.int_range(2000, eager=True)
    gaps, days = index % 7 == 0, index // 100
    seen = (days * 86_400_000).cast(pl.Datetime("ms", "UTC")).dt.convert_time_zone("Asia/Tokyo")
    columns = {"age": days.set(gaps, None), "member": (index % 2).set(gaps, None) == 0, "flag": index % 2}
    frame = trial(2 * wanted.cast(int) - 1, **columns, age_full=days, seen=seen)
    assert set(analyze(frame, x=[]).policy(name).rules()["rule"]) == words


def test_a_group_that_lacks_an_arm_names_the_one_it_has():
    frame = datasets.experiment().filter((pl.col("x1") > 0) | (pl.col("arm") != "email"))
    fit = analyze(frame.with_columns(high=pl.col("x1") > 0), "spend", "arm", names(3), reference="control", by="high")
    assert fit.policy("x2").tidy().filter(high=False)["versus"].to_list() == ["none", "all coupon"]


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("arms", [2, 3])
def test_the_search_finds_the_best_tree_within_a_budget(seed, arms):
    rng, budget = np.random.default_rng(seed), (0.2, 0.35)[seed % 2]
    x, weights = rng.integers(0, 4, (2, 80)).astype(float), rng.uniform(1, 2, 80)
    rewards = rng.standard_normal((arms, 80)) + 0.5 * (np.arange(arms) > 0)[:, None]

    def every(rows, depth):
        """The weight treated and the reward of every tree."""
        if weights[rows].sum() < 0.05 * weights.sum():
            return np.empty((0, 2))
        found = [[[weights[rows].sum() * (arm > 0), rewards[arm, rows] @ weights[rows]] for arm in range(arms)]]
        for left in [values <= edge for values in x for edge in range(3)] if depth else []:
            found.append((every(rows & left, depth - 1)[:, None] + every(rows & ~left, depth - 1)).reshape(-1, 2))
        return np.concatenate(found)

    layout, block, values = Layout(("a", "b"), ("a", "b"), (), np.zeros(2)), Block.of(x), []
    for depth in (1, 2, 3):
        chosen = grow_within(layout, block, rewards, weights, depth, 0.05, budget, prune=False).arms(block)
        assert weights[chosen > 0].sum() <= budget * weights.sum()
        values.append(rewards[chosen, np.arange(80)] @ weights)
    for depth in (1, 2):
        spent, reward = every(np.ones(80, bool), depth).T
        assert values[depth - 1] == approx(reward[spent <= budget * weights.sum()].max())
    assert values[2] >= values[1] - 1e-9


def test_a_budget_finds_rows_that_the_free_tree_does_not_tell_apart():
    rng = np.random.default_rng(2)
    columns = {name: rng.random(2000) for name in "abc"}
    corner = (pl.col("a") > 0.4) & (pl.col("b") > 0.4) & (pl.col("c") < 0.4)
    frame = trial(1 + 2 * corner, **columns)
    fit = analyze(frame, x=[], folds=2)
    assert repr(fit.policy(list(columns))) == "treat: everyone (100%)"
    treated = fit.policy(list(columns), budget=0.15, depth=3).predict(frame).filter("treat")
    assert 0.14 < len(treated) / 2000 <= 0.15
    assert treated.select(corner.mean()).item() > 0.9


@pytest.mark.parametrize("seed", range(6))
def test_no_budget_is_passed(data, seed):
    rng = np.random.default_rng(seed)
    budget = float([0.01, 0.1, 0.25, 0.4, 0.004, 0.6][seed])
    gaps = pl.Series(rng.choice(["a", "b", "c", "", None], 3000).tolist())
    frame = data.with_columns(pl.col("x1").round(seed % 3 + 1), kind=gaps, odd=pl.col("site") % 2)
    fit, on = analyze(frame, weights="w", by="odd", folds=2), ["x1", "x2", "kind"]
    for policy in (fit.policy(on, budget=budget, depth=seed % 3 + 1), fit.policy(fit.cate(on), budget=budget)):
        share = (pl.col("treat") * pl.col("w")).sum() / pl.col("w").sum()
        shares = policy.predict(frame).group_by("odd").agg(share).sort("odd")["treat"]
        assert shares.is_between(0.7 * budget, budget).all()
        assert policy.tidy().filter(versus="none")["share_treated"].to_list() == approx(shares.to_list())


def test_a_budget_is_valued_fairly_on_a_column_that_the_folds_keep_apart():
    frame = trial(1, site=np.arange(2000) % 100)
    value = analyze(frame, x=[], cluster="site").policy("site", budget=0.3).tidy().row(0, named=True)
    assert value["conf_low"] < 0.3 < value["conf_high"]


def test_budgets_that_do_not_bind_or_buy_nothing(data):
    fit = analyze(data.with_columns(high=pl.col("x1") > 0))
    assert repr(fit.policy(X, cost=1, budget=0.9)) == repr(fit.policy(X, cost=1))
    for on in (X, fit.cate("x1")):
        assert repr(fit.policy(on, budget=0)) == "do not treat: everyone (100%)"
    for on in ("high", fit.cate("high")):
        with pytest.warns(DMLWarning, match="treated alike"):
            assert not fit.policy(on, budget=0.2).predict(data.with_columns(high=True))["treat"].any()


def test_a_ranking_treats_the_highest_gains(data, kind):
    frame = data.with_columns(price=2 * pl.col("w"))
    fit = analyze(kind(frame), repeats=2)
    cate = fit.cate(["x1", "x2"], learner="linear")
    gain = polars_of(cate.predict(kind(frame)))["effect"] - frame["price"]
    assert list(fit.policy(cate, cost="price").predict(kind(frame))["treat"]) == list(gain > 0)
    policy = fit.policy(cate, cost="price", budget=0.05)
    assert policy.on == ("x1", "x2", "price")
    assert list(policy.predict(kind(frame))["treat"]) == list(gain.rank(descending=True) <= 150)
    truth = ((1 + frame["x1"] - frame["price"]) * (gain.rank(descending=True) <= 150)).mean()
    value = polars_of(policy.tidy()).row(0, named=True)
    assert abs(value["estimate"] - truth) < 3 * value["std_error"]
    assert policy.predict(frame.head(2).with_columns(price=pl.Series([None, -9.0])))["treat"].to_list() == [None, True]
    flipped = analyze(kind(frame.with_columns(-pl.col("y"))), repeats=2)
    lower = flipped.policy(flipped.cate(["x1", "x2"], learner="linear"), cost="price", budget=0.05, minimize=True)
    assert_same(lower.tidy(), policy.tidy())


def test_a_ranking_draws_lots_among_equal_predictions(data):
    fit = analyze(data)
    policy = fit.policy(fit.cate(["x2", "x3"], learner=DummyRegressor()), budget=0.3)
    treated = policy.predict(data)["treat"]
    assert treated.sum() == 900
    assert "by lot" in repr(policy)
    assert pickle.loads(pickle.dumps(policy)).predict(data.reverse())["treat"].reverse().equals(treated)


def test_a_level_that_only_just_fits_keeps_its_value():
    frame = trial(1 + 2 * (pl.col("tier") == "top"), tier=np.where(np.arange(2000) < 398, "top", "other"))
    fit = analyze(frame, x=[])
    value = fit.policy(fit.cate("tier"), budget=0.2).tidy().row(0, named=True)
    assert value["conf_low"] < 3 * 0.199 < value["conf_high"]


def test_arms_share_a_budget():
    frame = datasets.experiment().with_columns(pl.col("spend") + 4 * (pl.col("arm") == "email") * pl.col("x3"))
    fit, cost = analyze(frame, "spend", "arm", names(3), reference="control"), {"email": 2, "coupon": 1}
    cate = fit.cate(names(3))
    effects = cate.predict(frame).select(coupon=pl.col("effect_coupon") - 1, email=pl.col("effect_email") - 2)
    best = np.where(effects.max_horizontal().rank(descending=True) > 0.6 * len(frame), -1, effects.to_numpy().argmax(1))
    found = fit.policy(cate, cost=cost, budget=0.6).predict(frame)["treat"]
    assert found.to_list() == np.array(["coupon", "email", "control"])[best].tolist()
    tree = fit.policy(names(3), cost=cost, budget=0.6).predict(frame)
    assert 0.55 < (tree["treat"] != "control").mean() <= 0.6
    assert (tree.filter(pl.col("x3") > 1.5)["treat"] == "email").all()


def test_what_a_budget_or_a_ranking_refuses(data):
    fit = analyze(data)
    for options, cause in [
        ({"on": X, "budget": 500}, "budget= must be a number from 0 to 1"),
        ({"rule": pl.col("x1") > 0, "budget": 0.2}, "Leave one of them out"),
        ({"on": analyze(data).cate("x1")}, "this same analysis"),
        ({"on": pickle.loads(pickle.dumps(fit.cate("x1")))}, "this same analysis"),
    ]:
        with pytest.raises(DMLError, match=cause):
            fit.policy(**options)


def test_a_saved_policy_predicts_on_any_frame_and_holds_no_rows(data, tmp_path):
    frame = data.with_columns(
        high=pl.col("x1") > 0, arm=pl.when(pl.col("x2") > 0).then(pl.lit("1")).otherwise(pl.lit("0"))
    )
    fit, path = analyze(frame), tmp_path / "policy.dml"
    ranking = fit.policy(fit.cate(X), cost="w", budget=0.2)
    for policy in (fit.policy(X, cost=1), ranking, fit.policy(rule="high"), fit.policy(rule="arm")):
        policy.save(path)
        loaded, expected = dmlframe.load(path), policy.predict(frame)["treat"]
        assert max(path.stat().st_size, len(pickle.dumps(policy))) < 3000
        assert (repr(loaded), loaded.on) == (repr(policy), policy.on)
        assert loaded.predict(frame.lazy()).collect()["treat"].equals(expected)
        assert loaded.predict(frame.to_arrow())["treat"].to_pylist() == expected.to_list()
    assert expected.equals(frame["x2"] > 0)
    with pytest.raises(DMLError, match="needs the fitted rows"):
        loaded.tidy()
    with pytest.raises(DMLError, match="holds no code"):
        fit.policy(rule=pl.col("x1") > 0).save(path)


def test_predict_is_lazy_and_warns_as_a_cate_does(data):
    fit = analyze(data)
    for policy in (fit.policy(X, cost=1), fit.policy(fit.cate(X), cost=1)):
        lazy = policy.predict(data.lazy().with_columns(pl.col("x1") * 1000))
        with pytest.warns(DMLWarning, match="'x1' lies far outside"):
            lazy.collect()
        with pytest.warns(DMLWarning, match="'x1' is missing in all"):
            policy.predict(data.with_columns(x1=None))
    with pytest.importorskip("duckdb").connect() as connection:
        found = policy.predict(connection.from_arrow(data.to_arrow())).pl()
    assert found["treat"].equals(policy.predict(data)["treat"])


def test_policies_of_format_1_still_open():
    """Both were fitted where the effect is 1 + x1 on the web and -1 elsewhere, at a cost of 1."""
    new = pl.DataFrame({"x1": [2.0, -2.0, 2.0, 2.0, 0.3], "channel": ["web", "web", "app", "web", "web"]})
    new, folder = (
        new.with_columns(market=pl.Series(["a", "a", "b", "c", "b"]), price=1.0),
        Path(__file__).parent / "data",
    )
    tree, ranking = (dmlframe.load(folder / f"{name}_policy_format_1.dml") for name in ("tree", "ranking"))
    assert tree.predict(new)["treat"].to_list() == [True, False, False, None, True]
    assert ranking.predict(new)["treat"].to_list() == [True, False, False, None, False]  # its budget is a twentieth
    assert "IN ('web')" in tree.to_sql("duckdb")
