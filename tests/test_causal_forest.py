"""The causal forest, and a CATE's average and importances."""

import pickle
from dataclasses import replace

import numpy as np
import polars as pl
import pytest
import statsmodels.api as sm
from helpers import assert_same, names, quiet, row
from pytest import approx

import dmlframe
from dmlframe import DMLError, DMLWarning
from dmlframe.core.batches import Block
from dmlframe.core.workers import SERIAL
from dmlframe.kernels.honest_trees import Walk, fill_leaves
from dmlframe.learners import CausalForest, Stack
from dmlframe.learners.honest_forest import Training, _lenders, grow_forest
from dmlframe.saving.kinds import DamagedError

X = names(3)
COLUMNS = ["effect", "effect_std_error", "effect_low", "effect_high"]
QUICK, PLAIN = CausalForest(trees=100, start="lasso"), CausalForest(trees=100, start=None)


def draw(seed=0, rows=2000, effect=lambda x: 1.0 + (x[0] > 0), dose=False):
    rng = np.random.default_rng(seed)
    x, (noise, shock) = rng.standard_normal((3, rows)), rng.standard_normal((2, rows))
    d = 0.5 * x[1] + shock if dose else 1.0 * (0.4 * x[1] + shock > 0)
    truth = effect(x) + np.zeros(rows)
    return pl.DataFrame({**dict(zip(X, x, strict=True)), "d": d, "y": truth * d + x[1] + noise, "truth": truth})


def analyze(frame, d="d", **options):
    return frame.dml.analyze("y", d, X, **{"learner": "lasso", "n_jobs": 1, "repeats": 1} | options)


def error(found):
    return ((found["effect"] - found["truth"]) ** 2).mean() ** 0.5


def covered(found):
    return found["truth"].is_between(found["effect_low"], found["effect_high"]).mean()


def noise_forest(rng, rows=600, clusters=None, trees=100):
    """Trees on pure noise, half of which is shared within any clusters, as the first column is."""
    x, noise, ones = rng.standard_normal((2, rows)), rng.standard_normal(rows), np.ones(rows)
    for place in clusters or ():
        x[0], noise = x[0, place], noise + rng.standard_normal(rows)[place]
    block = Block(x, rng.integers(4, size=(1, rows), dtype=np.int32))
    training = Training(block, np.array([4]), noise, ones, ones, ones, clusters or [], None)
    return training, *grow_forest(training, trees, None, 3, 1, SERIAL)


def test_leaves_hold_weighted_means_and_a_small_one_takes_its_parents():
    rng = np.random.default_rng(0)
    bins, weights, products = np.repeat([0, 1, 2], [8, 9, 2]), rng.random(19), rng.standard_normal((19, 2))
    nodes, sums = np.array([[0, 0, 1], [0, 0, 0], [0, 1, 3], [0, 0, 0], [0, 0, 0]], np.int32), np.zeros((5, 4))
    walk = Walk.of(1, np.array([0, 5]), nodes, np.empty(0, np.uint16))
    fill_leaves(bins[None].astype(np.uint16), np.arange(19, dtype=np.uint32), weights, products, 5, walk, sums)
    expected = [np.average(products[rows], 0, weights[rows]) for rows in (bins == 0, bins == 1, bins > 0)]
    np.testing.assert_allclose(sums[[1, 3, 4], :2], expected)


def test_a_forest_is_the_ratio_of_its_leaves_means_and_leaves_bags_out():
    training, forest, unseen = noise_forest(np.random.default_rng(0))
    forest = replace(forest, strengths=np.random.default_rng(1).uniform(0.5, 1.5, len(forest.strengths)))
    grove, block = forest.grove, training.block.take(np.arange(8))

    def leaf(root, bins):
        node = root
        while child := grove.nodes[node, 2]:
            column, cut = grove.nodes[node, :2]
            right = bins[column] > cut if column < 2 else bins[column] in grove.sets[cut + 1 :][: grove.sets[cut]]
            node = root + child + right
        return node

    binned = forest.bins.apply(block.numbers, block.codes)
    leaves = np.array([[leaf(root, bins) for root in grove.roots[:-1]] for bins in binned.T]).reshape(8, 10, 10)
    values, strengths = grove.values[leaves] * forest.unit, forest.strengths[leaves]
    effect = values.sum((1, 2)) / strengths.sum((1, 2))
    scores = (values - effect[:, None, None] * strengths) / strengths.mean((1, 2), keepdims=True)
    between, within = scores.mean(2).var(1, ddof=1), scores.var(2, ddof=1).mean(1) / 10
    variance = np.maximum(between - within, within * 0.2**0.5) + between / 10
    np.testing.assert_allclose(forest.at(block)[:2], [effect, variance], rtol=1e-4)
    out = np.unpackbits(unseen[:, :8], axis=0, count=10).T
    expected = (values.sum(2) * out).sum(1) / (strengths.sum(2) * out).sum(1)
    np.testing.assert_allclose(forest.at(block, unseen[:, :8]).effect, expected, rtol=1e-4)


@pytest.mark.parametrize("ways", [0, 1, 2])
def test_the_variance_is_that_of_fresh_samples(ways):
    rng, clusters = np.random.default_rng(ways), [np.arange(600) % 30, np.arange(600) // 30][:ways]
    points = Block(rng.standard_normal((2, 30)), rng.integers(4, size=(1, 30), dtype=np.int32))
    effects, variances = np.array([noise_forest(rng, 600, clusters)[1].at(points)[:2] for _ in range(25)]).swapaxes(
        0, 1
    )
    assert 0.8 < variances.mean() / np.mean(effects**2) < 2.2


def test_no_bag_that_a_row_is_out_of_has_seen_its_cluster():
    site = np.arange(600) % 30
    training, forest, unseen = noise_forest(np.random.default_rng(0), clusters=[site])
    moved = training._replace(outcome=training.outcome + 50 * (site == 7))
    other = grow_forest(moved, 100, None, 3, 1, SERIAL)[0]
    before, after = (each.at(training.block, unseen).effect for each in (forest, other))
    np.testing.assert_allclose(before[site == 7], after[site == 7], atol=1e-6)
    assert np.abs(before - after).max() > 1


@pytest.mark.parametrize(("estimand", "dose"), [("ate", False), ("coef", False), ("coef", True)])
def test_the_trees_find_a_step_that_their_start_cannot(estimand, dose):
    frame = draw(rows=4000, dose=dose)
    analysis = analyze(frame, estimand=estimand)
    found = analysis.cate(X, learner=QUICK).predict(frame)
    assert found.columns[-4:] == COLUMNS
    assert error(found) < 0.7 * error(analysis.cate(X, learner="lasso").predict(frame))
    assert covered(found) > 0.9


def test_the_default_covers_a_smooth_effect_with_useful_intervals():
    frame = draw(rows=3000, effect=lambda x: x[0] + np.logaddexp(0, x[2]))
    found = analyze(frame, estimand="ate").cate(X, learner="causal_forest").predict(frame)
    assert error(found) < 0.2
    assert covered(found) > 0.9
    assert (found["effect_high"] - found["effect_low"]).mean() < 1


@pytest.mark.parametrize("options", [{"estimand": "ate", "repeats": 2}, {"cluster": "site", "weights": "w"}])
def test_row_order_threads_and_units_change_nothing(options):
    frame = draw(rows=800).with_row_index("id").with_columns(site=pl.col("id") % 40, w=1 + pl.col("id") % 3)

    def found(fitted, **more):
        return analyze(fitted, key="id", **options, **more).cate(X, learner=QUICK).predict(frame)[COLUMNS].to_numpy()

    expected = found(frame)
    np.testing.assert_allclose(found(frame.reverse(), n_jobs=2), expected, atol=1e-6)
    np.testing.assert_allclose(found(frame.with_columns(y=pl.col("y") * 1e-30)) * 1e30, expected, atol=1e-5)


def test_a_region_without_overlap_gets_no_wild_effects():
    """Past x3 = 0.5 the dose hardly varies, so the ratio of the residuals there is mostly noise."""
    frame, (dose, noise) = (
        draw().with_columns(far=pl.col("x3") > 0.5),
        np.random.default_rng(1).standard_normal((2, 2000)),
    )
    dose *= np.where(frame["far"], 1e-3, 1)
    frame = frame.with_columns(d=dose, y=dose + noise, truth=1.0)
    with quiet():
        analysis = frame.dml.analyze("y", "d", "far", learner="ols", repeats=1, n_jobs=1)
    found = analysis.cate("far", learner=CausalForest(trees=100, start="ols")).predict(frame)
    assert error(found) < 0.1
    assert found.filter("far")["effect_std_error"].min() > 1  # nothing is known there, and the interval says so


@pytest.mark.parametrize("options", [{"estimand": "coef"}, {"estimand": "late", "z": "z"}])
@pytest.mark.parametrize("forest", [QUICK, PLAIN])
def test_a_segment_that_says_nothing_gets_wide_intervals_and_the_others_do_not(options, forest):
    """Nobody in it is treated, or the offer moves nobody."""
    frame = draw().with_columns(pl.col("x3") > 0.67, z=pl.Series(np.random.default_rng(1).integers(2, size=2000)))
    d = pl.when("x3").then("d").otherwise("z") if "z" in options else pl.col("d") * ~pl.col("x3")
    frame = frame.with_columns(d=d, y=pl.col("y") - pl.col("truth") * pl.col("d") + d)
    with quiet():
        found = analyze(frame, **options).cate(X, learner=forest).predict(frame)
    assert found.filter("x3")["effect_std_error"].min() > 1
    assert found.filter(~pl.col("x3"))["effect_std_error"].median() < 0.3
    assert (found["effect"] - 1).abs().max() < 1


def test_rare_events_invent_no_variation():
    rng = np.random.default_rng(0)
    frame = draw(rows=12_000).with_columns(d=rng.random(12_000) < 0.05, truth=0.02)
    frame = frame.with_columns(y=pl.Series(rng.random(12_000)) < 0.005 + 0.02 * pl.col("d"))
    with quiet():
        found = analyze(frame, estimand="ate").cate(X, learner=PLAIN).predict(frame.head(1000))
    assert found["effect"].std() < 0.01
    assert covered(found) > 0.9


def test_a_leaf_of_fewer_than_five_customers_takes_the_values_of_a_node_with_five():
    """Customer 0 is in both of the lowest leaves, so their parent holds four customers and not five."""
    nodes = np.array([[0, 0, 1], [0, 0, 0], [0, 1, 3], [0, 0, 0], [0, 0, 0]], np.int32)
    leaves, customers = np.repeat([1, 3, 4], [5, 2, 3]), np.array([4, 5, 6, 7, 8, 0, 1, 0, 2, 3])
    assert _lenders(nodes, np.tile(leaves, 12), [np.tile(customers, 12)]).tolist() == [0, 1, 0, 0, 0]


@pytest.mark.parametrize("options", [{"cluster": "id"}, {"frequencies": "n"}])
def test_no_leaf_holds_one_customers_score(options):
    frame = draw(rows=200).with_row_index("id").with_columns(n=12)
    with quiet():
        model = analyze(pl.concat([frame] * 12) if "cluster" in options else frame, estimand="ate", **options)
    model = model.cate(X, learner=PLAIN)._models[0]
    scores, forest = np.unique(model.repeats[0].terms.outcome - model.held_out[0]), model.forests[0]
    leaves = np.unique(forest.grove.values) * forest.unit
    assert len(leaves) > 300
    assert np.isclose(leaves[:, None], scores, rtol=2e-7, atol=0).sum() < 3  # seven digits can agree by chance


@pytest.mark.parametrize("learner", [QUICK, "lasso"])
def test_a_curve_is_the_weighted_mean_of_all_the_rows_predictions(learner):
    frame = draw(effect=lambda x: x[0] + 5 * x[2]).with_columns(w=np.random.default_rng(1).lognormal(size=2000))
    cate = analyze(frame, estimand="ate", weights="w").cate(X, learner=learner)
    curve = cate.curve("x1")[::8]
    means = [np.average(cate.predict(frame.with_columns(x1=at))["effect"], weights=frame["w"]) for at in curve["x1"]]
    assert curve["estimate"].to_list() == approx(means, abs=0.02)


def test_importances_stay_within_the_predictions_variance_under_long_tails():
    frame = draw(effect=lambda x: 1.0)
    frame = frame.with_columns(y=pl.col("y") + np.random.default_rng(0).standard_t(1.5, 2000))
    with quiet():
        cate = analyze(frame, estimand="ate").cate(X, learner=dmlframe.learners.Tree(max_depth=4))
    table = cate.importance()
    assert table["importance"].abs().max() <= cate.predict(frame)["effect"].var()
    assert (table["importance"] < 3 * table["std_error"]).all()


def test_weights_decide_whose_effect_it_is():
    frame = draw(rows=4000, effect=lambda x: 2.0 * (x[2] > 0)).with_columns(w=1 + 8 * (pl.col("x3") > 0))
    found = analyze(frame, estimand="ate", weights="w").cate("x1", learner=PLAIN).predict(frame)
    assert found["effect"].mean() == approx(1.8, abs=0.15)


def test_a_frequent_row_counts_as_its_copies():
    rounded = draw(rows=6000).select(pl.col(X).sign(), "d", y=(pl.col("y") > 1).cast(int))
    counted = rounded.group_by(pl.all(), maintain_order=True).len("n")
    fits = analyze(rounded, estimand="ate"), analyze(counted, estimand="ate", frequencies="n")
    long, short = (each.cate(X, learner=QUICK).predict(counted) for each in fits)
    assert (long["effect"] - short["effect"]).abs().max() < 0.05
    assert 0.6 < short["effect_std_error"].mean() / long["effect_std_error"].mean() < 1.6


def offered(strength=1.0, rows=6000):
    """Compliance varies along x3, and the effect along x1 alone."""
    rng, frame = np.random.default_rng(1), draw(rows=rows)
    z, taste = rng.integers(2, size=rows), rng.standard_normal(rows)
    d = 1.0 * (strength * (1.2 + 2 * (frame["x3"].to_numpy() > 0)) * z + taste > 1)
    return frame.with_columns(z=z, d=d, y=frame["truth"] * d + frame["x2"] + taste + 0.3 * rng.standard_normal(rows))


@pytest.mark.parametrize("estimand", ["coef", "late"])
def test_instruments(estimand):
    frame = offered()
    cate = analyze(frame, z="z", estimand=estimand).cate(X, learner=QUICK)
    found = cate.predict(frame)
    assert error(found) < 0.3 < error(analyze(frame).cate(X, learner=QUICK).predict(frame))
    assert covered(found) > 0.9
    assert cate.importance()["column"][0] == "x1"
    assert row(cate.test())["p_value"] < 1e-6
    assert cate.tidy(quantiles=2)["estimate"].to_list() == approx([1, 2], abs=0.3)


@pytest.mark.parametrize("z", [None, ["z", "z2"]])
def test_each_of_two_treatments_gets_its_own_effects(z):
    frame = offered(rows=4000) if z else draw().with_columns(z=0)
    second, noise = np.random.default_rng(2).standard_normal((2, len(frame)))
    frame = frame.with_columns(z2=second, e=frame["z"] + 0.5 * frame["d"] + second + noise)
    frame = frame.with_columns(y=pl.col("y") - 2 * pl.col("e"))
    cate = analyze(frame, ["d", "e"], z=z).cate(X, learner=PLAIN)
    found = cate.predict(frame)
    assert error(found.rename({"effect_d": "effect"})) < 0.35
    assert found["effect_e"].mean() == approx(-2, abs=0.1)
    assert cate.tidy(quantiles=2)["estimate"].to_list() == approx([1, 2, -2, -2], abs=0.35)


def test_a_weak_instrument_is_warned_of():
    with quiet():
        analysis = analyze(offered(0.03, 1000), z="z")
    with pytest.warns(DMLWarning, match="forest's intervals may not cover"):
        analysis.cate(X, learner=QUICK)


def test_arms_groups_and_repeats_survive_a_file(tmp_path):
    rng = np.random.default_rng(0)
    frame = draw(rows=3000).with_columns(
        arm=rng.choice(["a", "b", "c"], 3000), shop=rng.choice(["in", "out"], 3000), kind=rng.choice([*"pqrs"], 3000)
    )
    gain = (pl.col("arm") == "b") * 3.0 * (pl.col("kind") == "q") - (pl.col("arm") == "c") * 2.0 * (
        pl.col("shop") == "in"
    )
    frame = frame.with_columns(y=pl.col("x2") + gain + rng.standard_normal(3000))
    analysis = analyze(frame, "arm", estimand="ate", reference="a", by="shop", repeats=2)
    cate = analysis.cate(["x1", "kind"], learner=PLAIN)
    found = cate.predict(frame)
    assert found.filter(kind="q")["effect_b"].mean() == approx(3, abs=0.5)
    assert found.filter(shop="in")["effect_c"].mean() == approx(-2, abs=0.3)
    model = cate._models[0]
    fitted = found[model.repeats[0].batch.positions]
    np.testing.assert_allclose(fitted["effect_b", "effect_b_std_error"].to_numpy().T, model.at(model.modifiers.block))
    cate.save(tmp_path / "forest")
    assert dmlframe.load(tmp_path / "forest").predict(frame.lazy()).collect().equals(found)
    assert pickle.loads(pickle.dumps(cate)).predict(frame).equals(found)
    assert cate.importance()["column"].len() == 8
    stored = cate._stored.scorer.parts[0].predictor
    for damaged in replace(stored.forests[0], bag=7), replace(stored, folds=99), replace(stored, dof=0.0):
        with pytest.raises(DamagedError):
            damaged.check()


def test_the_test_the_quantiles_and_the_curve():
    cate = analyze(draw(), estimand="ate").cate(X, learner=QUICK)
    assert row(cate.test())["p_value"] < 1e-6
    assert cate.tidy(quantiles=2)["estimate"].to_list() == approx([1, 2], abs=0.3)
    curve = cate.curve("x1", points=2)
    assert pl.Series([1, 2]).is_between(curve["conf_low"], curve["conf_high"]).all()
    assert curve["band_low"].is_null().all()
    assert "intervals at each point" in cate.plot().to_json()


def test_noise_passes_neither_for_variation_nor_for_a_rows_own_effect():
    frame = draw(effect=lambda x: 1.0)
    deep = CausalForest(trees=100, min_leaf=5, start=None)
    cate = analyze(frame, estimand="ate").cate(X, learner=deep)
    assert row(cate.test())["p_value"] > 0.01
    luck = (2 * frame["d"] - 1) * (frame["y"] - frame["d"] - frame["x2"])
    added = frame.dml.with_effects("y", "d", X, learner="lasso", learner_effect=deep, n_jobs=1)
    assert added["effect"].std() > 0.05
    assert np.corrcoef(added["effect"], luck)[0, 1] < 0.06 < np.corrcoef(cate.predict(frame)["effect"], luck)[0, 1]


@pytest.mark.parametrize("learner", [QUICK, "forest", None])
def test_importance_is_the_variance_explained_and_ignores_noise_of_many_values(learner):
    frame = draw(rows=4000, effect=lambda x: x[0] + 0.8 * (x[2] > 0), dose=True).with_columns(x3=pl.col("x3") > 0)
    frame = frame.with_columns(code=pl.format("c{}", pl.Series(np.random.default_rng(5).integers(100, size=4000))))
    learner = dmlframe.learners.Forest(trees=30, min_leaf=20, max_features=1.0) if learner == "forest" else learner
    with quiet():
        table = analyze(frame).cate(["code", "x2", "x3", "x1"], learner=learner).importance()
    assert table["column"][:2].to_list() == ["x1", "x3"]
    assert table["importance"][:2].to_list() == approx([1, 0.16], rel=0.3)
    assert table["importance"][2:].abs().max() < 0.015
    assert 0.02 < table["std_error"][0] < 0.1


def test_a_projections_importance_is_least_squares_own_less_its_noise():
    frame = draw(dose=True)
    cate = analyze(frame).cate("x1")
    slope = cate.tidy().row(1, named=True)
    expected = (slope["estimate"] ** 2 - slope["std_error"] ** 2) * frame["x1"].var(ddof=0)
    assert row(cate.importance())["importance"] == approx(expected)
    delta = 2 * slope["estimate"] * slope["std_error"] * frame["x1"].var(ddof=0)
    assert row(cate.importance())["std_error"] == approx(delta, rel=0.01)
    y, d, x1, x2 = frame["y", "d", "x1", "x2"].to_numpy().T
    ols = sm.OLS(y, sm.add_constant(np.column_stack([d * x1, d, x1, x2, x1 * x2]))).fit()
    assert expected == approx(ols.params[1] ** 2, abs=0.03)


@pytest.mark.parametrize("learner", [QUICK, "lasso", None])
def test_the_average_has_the_fits_error(learner):
    frame = draw()
    analysis = analyze(frame, estimand="ate")
    cate = analysis.cate(X, learner=learner)
    assert_same(cate.average(level=0.9), analysis.tidy(level=0.9))
    assert row(cate.average())["predicted"] == approx(cate.predict(frame)["effect"].mean())


def test_refusals():
    frame = draw(rows=300)
    for options in ({"learner": "causal_forest"}, {"learner_y": CausalForest()}, {"learner": Stack([CausalForest()])}):
        with pytest.raises(DMLError, match=r"'causal_forest' learns effects.*cate\(on, learner=\)"):
            analyze(frame, **options)
    analysis = analyze(frame)
    for name, value in {"trees": 10, "min_leaf": 1, "max_features": 2}.items():
        with pytest.raises(DMLError, match=f"{name}= must be"):
            analysis.cate(X, learner=CausalForest(**{name: value}))
    with pytest.raises(DMLError, match="causal_forest"):
        analysis.cate(X, learner="causal_forrest")
    with pytest.raises(DMLError, match="all rows at once"):
        analysis.cate(X, learner=QUICK).predict(frame, joint=True)
    with quiet(), pytest.raises(DMLError, match="needs 50 rows"):
        analyze(draw(rows=45, dose=True)).cate(X, learner=QUICK)
    with pytest.raises(DMLError, match="no signal"):
        analyze(frame, estimand="att").cate(X, learner=QUICK)
