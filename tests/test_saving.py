"""A saved model predicts what the fitted one does, holds no rows, and refuses a file that it cannot trust."""

import copy
import io
import json
import os
import pickle
import re
import warnings
import zipfile
from dataclasses import fields, replace
from datetime import date, datetime
from pathlib import Path

import joblib
import narwhals as nw
import numpy as np
import polars as pl
import pytest
from helpers import NETS_TAKE_WEIGHTS, polars_of, quiet
from polars.testing import assert_frame_equal
from pytest import approx
from sklearn.linear_model import LinearRegression

import dmlframe
from dmlframe import DMLError, DMLWarning, formula, learners
from dmlframe.saving import kinds
from dmlframe.saving.steps import Radial
from dmlframe.saving.trees import Trees

SAMPLES = Path(__file__).parent / "data" / "models_format_1"
ON = ["a", "b", "income", "tier", "sex"]


def draw(rows=1500, seed=0):
    """The effect has a smooth product, a jump within a level and a skewed column, for every member of the stack."""
    rng = np.random.default_rng(seed)
    a, b, logged = rng.standard_normal((3, rows))
    tier, d = rng.choice(["gold", "new", "silver", None], rows), rng.random(rows) < 0.5
    effect = 3 * np.sin(2 * a) * b + 4 * (tier == "gold") * (b > 0) + logged
    columns = {"y": d * effect + rng.standard_normal(rows), "d": d, "a": a, "b": b, "tier": tier.tolist()}
    columns |= {"income": np.where(rng.random(rows) < 0.1, np.nan, np.exp(logged)), "sex": rng.choice(["f", "m"], rows)}
    return pl.DataFrame(columns | {"id": 7_301_117 + 13 * rng.permutation(rows), "shop": rng.integers(0, 3, rows)})


def analyze(frame, y="y", **options):
    return dmlframe.analyze(frame, y, "d", "a", **{"estimand": "ate", "learner": "linear", "n_jobs": 1, **options})


def reloaded(cate, folder):
    cate.save(folder / "model.dml")
    return dmlframe.load(folder / "model.dml")


def steps_of(cate, kind):
    return [step for step in cate._stored.scorer.parts[0].predictor.program.steps if isinstance(step, kind)]


def members(path):
    with zipfile.ZipFile(path) as archive:
        return json.loads(archive.read("model.json")), archive.read("arrays.bin")


def written(path, description, arrays):
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr("model.json", json.dumps(description))
        archive.writestr("arrays.bin", arrays)
    return path


@pytest.fixture(scope="module")
def data():
    return draw()


@pytest.fixture(scope="module")
def analysis(data):
    return analyze(data.with_columns(email=pl.format("secret {}", "id").cast(pl.Categorical)), repeats=1)


@pytest.fixture(scope="module")
def default(analysis):
    return analysis.cate(ON, learner="auto")


@pytest.fixture(scope="module")
def line(analysis):
    return analysis.cate(ON)


NET = pytest.mark.skipif(not NETS_TAKE_WEIGHTS, reason="old scikit-learn")


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"basis": "spline"},
        *({"learner": name} for name in ("auto", "ols", "plugin_lasso", "spline_lasso", "boosting", "tree")),
        {"learner": learners.Stack(["lasso", learners.Forest(trees=30, min_leaf=20)])},
        pytest.param({"learner": learners.NeuralNet((8, 4), epochs=2)}, marks=NET),
    ],
    ids=lambda options: str(options)[:30],
)
def test_a_file_predicts_what_the_learners_own_models_do(data, analysis, default, options, tmp_path):
    cate = default if options == {"learner": "auto"} else analysis.cate(ON, **options)
    new = draw(300, 1).with_columns(
        pl.col("a") * 1.5, pl.col("tier").replace("new", "other"), sex=pl.col("sex").shift()
    )
    (model,), found = cate._models, reloaded(cate, tmp_path).predict(new)
    block = dmlframe.sources.open_memory(new).replay(model.modifiers.schema, model.modifiers.encoding)
    expected = model.at(model.basis.values(block)) if cate.has_bands else [model.predict(block)]
    for name, values in zip(("effect", "effect_std_error"), expected, strict=False):
        assert found[name].to_numpy() == approx(values, abs=1e-5)
    assert found.equals(cate.predict(new))


@pytest.mark.parametrize("learner", [None, "lasso"])
def test_repeats_are_combined_as_in_the_fit(data, learner, tmp_path):
    cate = analyze(data, repeats=3).cate(["a", "tier"], learner=learner)
    (model,), found = cate._models, reloaded(cate, tmp_path).predict(data)["effect"].to_numpy()
    block = model.modifiers.block
    assert found == approx(model.predict(block) if learner else model.at(model.basis.values(block))[0])


@pytest.mark.parametrize("name", ["projection", "default", "groups", "network", "causal_forest"])
def test_files_of_format_1_go_on_predicting_the_same(name):
    """These files and their predictions must never be made again."""
    expected = pl.read_parquet(SAMPLES / f"{name}.parquet")
    found = dmlframe.load(SAMPLES / f"{name}.dml").predict(expected.drop(pl.selectors.starts_with("effect")))
    assert_frame_equal(found, expected, rel_tol=1e-9, abs_tol=1e-10)


def test_the_manual_lists_every_kind_with_its_fields():
    page = (Path(__file__).parents[1] / "docs" / "deployment.md").read_text("utf-8")
    for name, kind in kinds.KINDS.items():
        if name != "foreign":
            (listed,) = re.findall(rf"^\| `{name}` \|(.*?)\|", page, re.MULTILINE)
            assert set(re.findall(r"`(\w+)`", listed)) - {"of"} == {each.name for each in fields(kind)} - {"of"}


def test_no_kernel_is_centred_on_a_row(default):
    kernels, scorer = steps_of(default, Radial), default._stored.scorer
    program = scorer.parts[0].predictor.program
    values = scorer.read(scorer.batches(default._source.source)[0])
    assert kernels and values.shape[1] == 1500
    for kernel in kernels:
        rows = replace(program, outputs=kernel.of)(values)
        assert np.abs(rows[:, :, None] - kernel.centres[:, None]).max(axis=0).min() > 1e-6


@pytest.mark.parametrize("learner", [None, "auto", LinearRegression()], ids=str)
def test_nothing_stored_names_a_row(data, learner, tmp_path):
    frame = data[:600].with_columns(
        email=pl.format("secret {}", "id").cast(pl.Categorical),
        region=pl.when(pl.int_range(600) > 0).then(pl.lit("north")).otherwise(pl.lit("secret hamlet")),
        tier=pl.when(pl.int_range(600) > 0).then("tier").otherwise(pl.lit("secret tier")),
    )
    with quiet():
        cate = analyze(frame, by="region", key="email").cate(["id", "a", "b", "tier"], learner=learner)
    _, (_, content, attached) = cate.__reduce__()
    description, arrays = members(io.BytesIO(content))
    stored = json.dumps(description).encode() + arrays + attached
    assert b"north" in stored and not re.search(b"secret|email|income", stored)
    for value in (*frame["id"].sort()[[0, -1]], frame["a"].min(), frame["a"].max(), *frame["y"][:20]):
        assert str(value).encode() not in stored and np.float64(value).tobytes() not in stored
    assert len(pickle.dumps(cate)) < 40_000


def test_pickle_and_joblib_carry_the_files_content(data, default, tmp_path):
    default.save(tmp_path / "model.dml")
    joblib.dump(default, tmp_path / "model.joblib")
    content = (tmp_path / "model.dml").read_bytes()
    for packed in (pickle.dumps(default), (tmp_path / "model.joblib").read_bytes()):
        assert content in packed and len(packed) < len(content) + 500
    loaded = joblib.load(tmp_path / "model.joblib")
    assert loaded.predict(data).equals(default.predict(data))
    assert (type(loaded), loaded.on, repr(loaded)) == (dmlframe.Cate, default.on, repr(default))
    loaded.save(tmp_path / "again.dml")
    assert (tmp_path / "again.dml").read_bytes() == content
    for question in ("tidy", "test", "curve", "plot"):
        with pytest.raises(DMLError, match=rf"^{question}\(\) needs the fitted rows"):
            getattr(loaded, question)()
    assert len(copy.deepcopy(default).curve(points=2)) == 2


@pytest.mark.parametrize(
    ("on", "learner", "cause"),
    [
        (ON, LinearRegression(), "LinearRegression.*Use pickle"),
        (ON, learners.Stack([LinearRegression()]), "another library's code.*Use pickle"),
        ([(pl.col("a") ** 2).alias("square")], None, "'square' by an expression.*Add the values as a column"),
        (formula("bs(a, df=4, extrapolation='extend')"), "lasso", "formula"),
    ],
)
def test_code_goes_only_in_a_pickle(data, analysis, on, learner, cause, tmp_path):
    cate = analysis.cate(on, learner=learner)
    with pytest.raises(DMLError, match=cause):
        cate.save(tmp_path / "model.dml")
    assert not any(tmp_path.iterdir())
    packed = pickle.dumps(cate)
    assert data["a"].to_numpy()[7].tobytes() not in packed
    assert_frame_equal(pickle.loads(packed).predict(data.lazy()).collect(), cate.predict(data))


def test_an_interrupted_save_leaves_the_old_file(line, default, tmp_path, monkeypatch):
    def interrupt(_):
        raise KeyboardInterrupt

    line.save(path := tmp_path / "model.dml")
    old = path.read_bytes()
    monkeypatch.setattr(os, "fsync", interrupt)
    with pytest.raises(KeyboardInterrupt):
        default.save(path)
    assert list(tmp_path.iterdir()) == [path] and path.read_bytes() == old


def test_bad_paths_and_files_are_named(data, line, tmp_path):
    path, whole = tmp_path / "model.dml", (SAMPLES / "projection.dml").read_bytes()
    for target, cause in [(tmp_path, "not a file"), (tmp_path / "no" / "m.dml", "cannot be written"), (3, "a Path")]:
        with pytest.raises(DMLError, match=cause):
            line.save(target)
    with pytest.raises(DMLError, match="cannot be read"):
        dmlframe.load(path)
    np.savez(other := io.BytesIO(), np.ones(2))
    cases = [(whole[:size], "cut short") for size in range(0, len(whole), 97)]
    cases += [(whole[:200] + b"!!" + whole[202:], "damaged"), (pickle.dumps(line), "looks like a pickle")]
    for content, cause in [*cases, (data.write_csv().encode(), "not a dmlframe"), (other.getvalue(), "not a dmlframe")]:
        path.write_bytes(content)
        with pytest.raises(DMLError, match=cause):
            dmlframe.load(path)
    description, arrays = members(SAMPLES / "projection.dml")
    for change, cause in [({"format": 2}, "format 2.*Upgrade"), ({"model": {"kind": "later"}}, "'later'.*Upgrade")]:
        with pytest.raises(DMLError, match=cause):
            dmlframe.load(written(path, description | change, arrays))


def test_trees_are_checked_before_a_kernel_follows_them(analysis):
    trees = steps_of(analysis.cate(ON, learner="tree"), Trees)[0]
    trees.check()
    by_level = np.flatnonzero(trees.column >= len(trees.edges))[0]
    inner = np.flatnonzero(trees.child)[1]
    for name, place, value in [
        ("child", 0, len(trees.child) - 1),
        ("child", 0, -2),
        ("child", inner, inner),
        ("column", 0, len(trees.of)),
        ("cut", 0, -1),
        ("cut", by_level, len(trees.sets)),
        ("sets", trees.cut[by_level], len(trees.sets)),
        ("sets", trees.cut[by_level], 0),
        ("roots", -1, len(trees.child) + 1),
    ]:
        changed = getattr(trees, name).copy()
        changed[place] = value
        with pytest.raises(kinds.DamagedError):
            replace(trees, **{name: changed}).check()


def test_a_damaged_description_is_refused_or_harmless(tmp_path):
    def places(node):
        for key in node if isinstance(node, dict) else range(min(len(node), 12)):
            yield node, key
            if isinstance(node[key], (dict, list)):
                yield from places(node[key])

    rng, refused = np.random.default_rng(0), 0
    for name in ("projection", "groups", "network"):
        (description, arrays), rows = members(SAMPLES / f"{name}.dml"), pl.read_parquet(SAMPLES / f"{name}.parquet")
        every, rows = list(places(description)), rows.drop(pl.selectors.starts_with("effect"))[:5]
        for _ in range(60):
            node, key = every[rng.integers(len(every))]
            old, node[key] = node[key], [-1, 0, 1, 10**6, 10**30, 0.5, "sum", None, [], {}, [0, 0]][rng.integers(11)]
            try:
                with warnings.catch_warnings(action="ignore"):
                    assert len(dmlframe.load(written(tmp_path / "model.dml", description, arrays)).predict(rows)) == 5
            except DMLError:
                refused += 1
            node[key] = old
    assert refused > 100


@pytest.mark.parametrize("engine", ["pandas", "pyarrow", "lazy", "narwhals", "duckdb", "dask", "ibis"])
def test_every_kind_of_frame_is_scored_as_its_own_kind(engine):
    expected = pl.read_parquet(SAMPLES / "groups.parquet")
    rows = expected.drop(pl.selectors.starts_with("effect"))
    frame = {
        "pandas": rows.to_pandas,
        "pyarrow": rows.to_arrow,
        "lazy": rows.lazy,
        "narwhals": lambda: nw.from_native(rows.lazy()),
        "duckdb": lambda: pytest.importorskip("duckdb").from_arrow(rows.to_arrow()),
        "dask": lambda: pytest.importorskip("dask.dataframe").from_pandas(rows.to_pandas(), 2),
        "ibis": lambda: pytest.importorskip("ibis").memtable(rows.to_arrow()),
    }[engine]()
    found = dmlframe.load(SAMPLES / "groups.dml").predict(frame)
    assert type(found) is type(frame)
    found = nw.from_native(found.compute(scheduler="sync") if engine == "dask" else found).lazy().collect("polars")
    assert_frame_equal(found.to_native()[:, len(rows.columns) :], expected[:, len(rows.columns) :])


def test_a_lazy_frame_is_read_only_with_the_result(data, line):
    read = []

    def noting(batch):
        read.append(len(batch))
        return batch

    scored = line.predict(data.lazy().map_batches(noting, streamable=True), joint=True)
    assert not read
    assert_frame_equal(scored.collect(), line.predict(data, joint=True))
    with pytest.raises(DMLError, match="held labels in the fit"):
        line.predict(data.lazy().with_columns(tier=1))
    assert line.predict(data.lazy().clear()).collect().schema == scored.collect_schema()


def test_batches_and_threads_change_nothing(data, line):
    found = line.predict(pl.concat([data] * 45), n_jobs=2)
    assert_frame_equal(found, pl.concat([line.predict(data)] * 45))


@pytest.mark.parametrize(
    "keys",
    [
        [-1, 2**62, None],
        [0.1, 2.0, float("inf")],
        [True, False, None],
        ["é", "<b>", None],
        [date(1900, 1, 1), date(1970, 1, 1), date(2500, 1, 1)],
        [datetime(2024, 1, 1, 0, 0, 0, each) for each in range(3)],
    ],
    ids=str,
)
def test_group_keys_of_every_type_come_back(data, kind, keys, tmp_path):
    frame = data[:300].with_columns(key=pl.Series(keys).gather(data["shop"][:300]))
    with quiet():
        found = reloaded(analyze(kind(frame), by="key").cate("b"), tmp_path).predict(kind(frame))
        expected = analyze(frame, by="shop").cate("b").predict(frame)
    assert polars_of(found)["effect"].to_list() == approx(expected["effect"].to_list())


def test_pandas_labels_that_are_not_text(data, tmp_path):
    frame = data.select("y", "d", "a", "b").to_pandas().rename(columns={"b": 0})
    cate = analyze(frame).cate([0])
    assert reloaded(cate, tmp_path).predict(frame).equals(cate.predict(frame))


@pytest.mark.parametrize(
    ("change", "finding"),
    [
        ({"b": None}, "'b' is missing in all of the 1,500 rows"),
        ({"tier": pl.lit(" ")}, "'tier' is missing in all"),
        ({"tier": pl.col("tier").str.to_uppercase()}, "'tier' has only levels.*such as 'gold'"),
        ({"income": pl.col("income") * 100}, "'income' lies far outside what was fitted, about 0 to"),
        ({"b": pl.when(pl.int_range(1500) < 30).then(-999).otherwise("b")}, "'b' lies far.*in 30 of the 1,500 rows"),
    ],
)
def test_a_column_unlike_the_fits_is_warned_of_once(data, default, change, finding):
    frame = data.with_columns(**change)
    for score in (lambda: default.predict(frame), default.predict(pl.concat([frame.lazy()] * 3)).collect):
        with pytest.warns(DMLWarning) as caught:
            score()
        assert len(caught) == 1 and str(caught[0].message).split()[1] == finding.split()[0]
    with pytest.warns(DMLWarning, match=finding):
        default.predict(frame)


def test_ordinary_rows_get_no_warning(data, default):
    default.predict(draw(20_000, 2))
    default.predict(data.with_columns(sex=None))  # which does not matter
    default.predict(data[:1].with_columns(income=None, tier=None))  # as in many fitted rows


@pytest.mark.parametrize("estimand", ["ate", "coef"])
def test_effects_on_a_share_stay_within_one(data, estimand, tmp_path):
    frame = data.with_columns(won=pl.col("d") == (pl.col("b") > 0))
    for learner in (None, "ols"):
        cate = analyze(frame, "won", estimand=estimand).cate("b", learner=learner)
        found = reloaded(cate, tmp_path).predict(frame).select(pl.col("^effect(_low|_high)?$")).to_numpy()
        assert (found.min(), found.max(), cate.curve()["estimate"].max()) == (-1, 1, 1)
    held_out = frame.dml.with_effects("won", "d", "a", on="b", estimand=estimand, learner="ols", learner_effect="ols")
    assert held_out["effect"].abs().max() == 1


@pytest.mark.parametrize("dose", [pl.col("d") / 10, pl.col("d") / 10 + pl.col("a").abs() / 1000])
def test_a_slope_in_a_small_unit_is_not_cut(data, dose):
    frame = data.with_columns(won=pl.col("d") & (pl.col("b") > 0), d=dose)
    with quiet():
        assert analyze(frame, "won", estimand="coef").cate("b").predict(frame)["effect"].mean() == approx(5, abs=0.5)


def test_a_cate_prints_its_numbers(data, line, default):
    for name, estimate, error in line.tidy().select("coefficient", "estimate", "std_error").rows():
        assert re.search(rf"{re.escape(name)} +{estimate:.4g} +{error:.4g}", repr(line))
    shown = float(re.search(r"median (\S+),", repr(default))[1])
    assert shown == approx(default.predict(data)["effect"].median(), abs=0.02)
