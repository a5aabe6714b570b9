from datetime import date

import narwhals as nw
import numpy as np
import polars as pl
import pytest
import statsmodels.api as sm
from helpers import assert_same, names, polars_of, quiet
from pytest import approx

import dmlframe
from dmlframe import DMLError, datasets
from dmlframe.core.batches import Block, Layout
from dmlframe.effects.policy_tree import grow

X = names(5)


@pytest.fixture(scope="module")
def data():
    rng, index = np.random.default_rng(0), np.arange(3000)
    return datasets.heterogeneous(3000).with_columns(site=index % 60, fold=index % 4, w=rng.uniform(0.5, 2, 3000))


def analyze(frame, y="y", d="d", x=X, **options):
    return dmlframe.analyze(frame, y, d, x, **{"learner": "linear", "estimand": "ate", "n_jobs": 1, **options})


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
