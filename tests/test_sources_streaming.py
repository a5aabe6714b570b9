"""What streaming adds: passes, routes and checks. They are the same on every engine, so Polars stands for all."""

import datetime
import threading

import polars as pl
import pytest
from engines import ROWS, Engine, X, agree, mixed_columns
from helpers import TEXTBOOK, assert_no_interval, assert_same, names
from polars.testing import assert_frame_equal

import dmlframe
from dmlframe import DMLError, DMLWarning, datasets
from dmlframe.design import first_pass
from dmlframe.learners import Forest
from dmlframe.learners.names import NAMED
from dmlframe.scheduling import routes
from dmlframe.sources import backend, lockstep, stream
from dmlframe.sources.polars_lazy import PolarsBackend

LAZY = Engine(
    "polars", lambda frame, parts: frame.sample(fraction=1, shuffle=True, seed=1).lazy(), pl.LazyFrame.collect
)
BASE = {"y": "y", "d": "d", "x": X, "key": "id", "learner": "lasso"}


@pytest.fixture(scope="module")
def data():
    return mixed_columns()


@pytest.fixture(autouse=True)
def small_batches(monkeypatch):
    monkeypatch.setattr(backend, "BATCH_ROWS", 700)


@pytest.fixture
def passes(monkeypatch):
    """The columns that each pass read."""
    seen, batches = [], PolarsBackend.batches
    monkeypatch.setattr(PolarsBackend, "batches", lambda self, used: seen.append(list(used)) or batches(self, used))
    return seen


@pytest.mark.parametrize("d", ["d", "treated"])
@pytest.mark.parametrize("learner", sorted(NAMED))
def test_every_learner(data, learner, d):
    agree(
        LAZY, data.head(1000), **BASE | {"d": d, "folds": 2, "learner": Forest(30) if learner == "forest" else learner}
    )


@pytest.mark.parametrize(
    "options",
    [
        {"method": "all", "learner": "plugin_lasso", "repeats": 2},
        {"d": "treated", "estimand": ["coef", "ate", "att"], "weights": "w"},
        {"d": "region", "x": names(4), "reference": "south", "estimand": "ate", "learner": "linear"},
        {"d": ["d", "treated"], "y": ["y", "w"], "score": "iv_type", "adjust": "holm"},
        {"key": None, "cluster": "firm", "learner": ["lasso", "plugin_lasso"]},
        {"key": None, "cluster": ["firm", "shop"], "folds": 2},
        {"key": None, "cluster": "firm", "y": ["y", "w"], "adjust": "romano_wolf"},
        {"key": None, "absorb": "firm"},
        {"folds": "region", "x": names(4), "method": "dml1"},
        {"by": ["region", "treated"], "x": names(4)},
        {"by": "shop", "memory_limit": 3e5},
        {"by": "shop", "key": None, "absorb": "firm", "learner": "ols"},
        {"n_jobs": 1},
    ],
    ids=str,
)
def test_every_option(data, options):
    agree(LAZY, data, **BASE | options)


@pytest.mark.parametrize("options", [{"instruments": 3}, {"instruments": 1}])
def test_instruments(options):
    frame = datasets.instrumented(1500, **options).with_row_index("id")
    agree(LAZY, frame, **BASE | {"x": names(5), "z": pl.selectors.starts_with("z")})


def test_late(data):
    frame = data.with_columns(took=pl.col("treated") & (pl.col("w") > 0.9))
    agree(LAZY, frame, **BASE | {"d": "took", "z": "treated", "estimand": "late"})


@pytest.mark.parametrize("missing", ["drop", "indicator"])
def test_gaps_and_outcomes_with_rows_of_their_own(data, missing):
    gaps = {name: pl.when(pl.col("id") % (7 + i) != 0).then(name) for i, name in enumerate(["y", "x1", "region", "id"])}
    agree(LAZY, data.with_columns(**gaps), **BASE | {"y": ["y", "w"], "missing": missing})


def test_odd_names_and_group_keys(data):
    day = pl.when(pl.col("shop") > 2).then(datetime.date(2020, 1, 1) + pl.duration(days=pl.col("shop") % 2))
    frame = data.with_columns(day=day, region=pl.col("region").cast(pl.Enum(["south", "north", "east", "unused"])))
    frame = frame.rename({"x1": "^a$", "x2": 'b "c"'})
    agree(LAZY, frame, **BASE | {"x": ["^a$", 'b "c"'], "by": ["region", "day"]})
    agree(LAZY, frame, dmlframe.with_residuals, order="id", **BASE | {"x": ["^a$", 'b "c"', "region"]})


def test_duckdb_types_survive(data):
    connection = pytest.importorskip("duckdb").connect()
    table = connection.from_arrow(data.to_arrow()).project(
        """y, d, x1 AS "a ""b"" c", to_days(shop::INT) AS wait, x2::DECIMAL(9, 3) AS price, md5(label)::UUID AS id,
        region::ENUM('south', 'north', 'east') AS region, [shop] AS nested"""
    )
    options = {"y": "y", "d": "d", "x": ['a "b" c', "wait", "price"], "by": "region", "learner": "ols"}
    frame = (
        table.project("* REPLACE (epoch_us(wait) AS wait)")
        .pl()
        .cast({"wait": pl.Duration("us"), "region": pl.Enum(["south", "north", "east"])})
    )
    for key in ("id", None):
        result = dmlframe.fit(table, key=key, **options)
        assert result.types[0] == table.types[6]
        assert_same(result.pl(), frame.dml.fit(key=key, **options))
        residuals = dmlframe.with_residuals(table, key=key, **options)
        assert residuals.types[:8] == table.types
        assert residuals.filter("y_resid IS NULL").fetchall() == []
    with pytest.raises(DMLError, match="'nested' in x= has type"):
        dmlframe.fit(table, "y", "d", ["nested"])


@pytest.mark.parametrize(
    "options", [{"by": "shop"}, {"by": "treated"}, {"key": None}, {"key": None, "cluster": "firm"}]
)
def test_residuals(data, options):
    agree(LAZY, data, dmlframe.with_residuals, order="id", **BASE | options)


def test_residuals_of_many_forests(data):
    agree(LAZY, data, dmlframe.with_residuals, order="id", **BASE | {"by": "shop", "learner": Forest(5)})


def test_the_steps_stream_and_equal_one_fit(data, tmp_path, monkeypatch):
    monkeypatch.setattr(stream.StreamSource, "collect", None)
    residuals = data.lazy().dml.with_folds(key="id").dml.with_residuals(**BASE, folds="fold")
    residuals.sink_parquet(tmp_path / "residuals.parquet")
    for frame in (residuals, pl.scan_parquet(tmp_path / "residuals.parquet")):
        result = frame.dml.estimate("y_resid", "d_resid", folds="fold", method=["dml1", "dml2"])
        assert_same(result.collect(), data.dml.fit(**BASE, method=["dml1", "dml2"]))


@pytest.mark.parametrize("options", [{"d": "treated", "estimand": "ate"}, {"by": "shop", "learner": "ols"}])
def test_an_analysis_answers_from_the_stream(data, options):
    lazy, eager = (frame.dml.analyze(**BASE | options) for frame in (data.lazy(), data))
    for table in ("tidy", "glance", "splits", "selected", "learners"):
        assert_frame_equal(getattr(lazy, table)().collect(), getattr(eager, table)(), rel_tol=1e-8, abs_tol=1e-12)


def test_folds_targets_and_groups_share_their_passes(data, passes):
    def count(frame=data, **options):
        passes.clear()
        frame.lazy().dml.fit(**BASE | {"x": names(4)} | options)
        return len(passes)

    plain, several = count(**TEXTBOOK), {"y": ["y", "w"], "folds": 10, "learner": ["lasso", "ridge", "ols"]}
    assert plain == 5
    assert set(passes[0]) == {"y", "d", "id", *names(4)}
    assert count(**several, **TEXTBOOK) == plain
    assert count(x=X, **TEXTBOOK) == count(by="treated", **TEXTBOOK) == plain + 1
    assert count(by="shop") == 2
    assert count(by="shop", memory_limit=3e5) == 3

    large = datasets.partially_linear(12_000, 4).with_columns(id=pl.int_range(12_000), w=pl.col("y").sin())
    assert count(large) == count(large, **several) == plain
    # With few rows, two more passes measure each learner's noise.
    assert count() == plain + 2
    assert count(**several) == plain + 2 * 3


def test_the_values_of_a_key_are_never_fetched(data, passes):
    data.lazy().dml.fit(**BASE | {"key": "label"})
    assert passes[0] == ["region"]


def test_refusals_come_before_any_pass(data, passes):
    with pytest.raises(DMLError, match="absorb= cannot stream"):
        data.lazy().dml.fit(**BASE, absorb="firm")
    with pytest.raises(DMLError, match="absorb= cannot stream"):
        data.lazy().dml.with_residuals(**BASE, absorb="firm")
    with pytest.raises(DMLError, match="too large to collect"):
        data.lazy().dml.fit(**BASE | {"key": None}, memory_limit=1e5)
    assert not passes


def test_what_is_too_large_is_refused(data, monkeypatch):
    with pytest.raises(DMLError, match=r"A group of 1,\d+ rows is too large.*Pass key="):
        data.lazy().dml.fit(**BASE | {"key": None}, by="treated", memory_limit=1e5)
    with pytest.raises(DMLError, match="Set max_train_rows="):
        data.lazy().dml.fit(**BASE | {"learner": "tree", "x": names(4)}, memory_limit=2e5)
    monkeypatch.setattr(stream, "MOST_LEVELS", 50)
    with pytest.raises(DMLError, match="'firm' has more than 50 levels"):
        data.lazy().dml.fit(**BASE | {"x": ["firm"]})


def test_collecting_much_is_announced(data, monkeypatch):
    monkeypatch.setattr(routes, "_WORTH_A_WARNING", 1e4)
    with pytest.warns(DMLWarning, match="Collecting 3,000 rows of 7 columns"):
        data.lazy().dml.fit(**BASE | {"key": None})
    data.lazy().dml.fit(**BASE | {"key": None}, memory_limit=1e9)


@pytest.mark.parametrize(
    "spoil",
    [
        lambda frame: frame.clear(),
        lambda frame: frame.head(9),
        lambda frame: frame.with_columns(id=pl.col("id") // 2),
        lambda frame: frame.with_columns(y=pl.lit(None, pl.Float64)),
        lambda frame: frame.with_columns(x1=pl.col("d") * 2),
        lambda frame: frame.with_columns(x1=1 / (pl.col("id") != 5)),
        lambda frame: frame.with_columns(pl.col("x1").cast(pl.String)),
    ],
)
def test_the_same_errors(data, spoil):
    messages = []
    for frame in (spoil(data), spoil(data).lazy()):
        with pytest.raises(DMLError) as error:
            frame.dml.fit(**BASE)
        messages.append(str(error.value))
    assert messages[0] == messages[1]


def test_too_few_rows_for_an_interval_give_the_same_estimate(data):
    found = agree(LAZY, data.head(19), **BASE)
    assert_no_interval(found)
    assert found["note"][0].startswith("Too few rows: 19. ")


def test_repeated_keys_and_copied_rows_are_found_in_a_sample(data, monkeypatch):
    copied = pl.concat([data, data.head(900).with_columns(pl.col("id") + ROWS)])
    assert "clustered on those 3,000 units" in agree(LAZY, copied, **BASE)["note"][0]
    assert "exact copies" in agree(LAZY, copied, **BASE, cluster=[])["note"][0]
    monkeypatch.setattr(first_pass, "CHECKED_ROWS", 500)
    with pytest.warns(DMLWarning, match="exact copies.*rows checked, of 3,900"):
        copied.lazy().dml.fit(**BASE, cluster=[])
    with pytest.raises(DMLError, match=r"must name each row once.*rows checked, of 3,100"):
        pl.concat([data, data.head(100)]).lazy().dml.fit(**BASE)


def changing(frame, change, after):
    """A lazy frame that is changed once it has been read `after` times."""
    reads = []

    def read():
        reads.append(None)
        return change(frame) if len(reads) > after else frame

    return pl.defer(read, schema=frame.schema)


def at_one_row(name, value):
    return lambda frame: frame.with_columns(pl.when(pl.col("id") == 7).then(value).otherwise(name).alias(name))


@pytest.mark.parametrize(
    ("change", "after", "options"),
    [
        (lambda frame: frame.head(-1), 2, {}),
        (lambda frame: frame.clear(), 3, {}),
        (lambda frame: frame.with_columns(pl.col("id").reverse()), 3, {}),
        (lambda frame: frame.with_columns(pl.col("x3").reverse()), 3, {}),
        (at_one_row("x2", pl.col("x2") + 1e-5), 4, {}),
        (at_one_row("region", pl.lit("west")), 1, {}),
        (at_one_row("firm", pl.lit("new")), 3, {"cluster": "firm"}),
        (at_one_row("shop", 99), 1, {"by": "shop"}),
        (lambda frame: frame.head(-1), 1, {"by": "shop"}),
    ],
)
def test_a_frame_that_changes_is_an_error(data, change, after, options):
    with pytest.raises(DMLError, match="changed between two passes"):
        changing(data, change, after).dml.fit(**BASE | options)


def test_another_order_or_rounding_is_no_change(data):
    lazy = changing(data, lambda frame: frame.reverse().with_columns(pl.col("x1") * (1 + 4e-16)), 2)
    assert_same(lazy.dml.fit(**BASE).collect(), data.dml.fit(**BASE))


def test_a_failed_pass_unwinds_every_job():
    lock, before = lockstep.Lock(), threading.active_count()

    def broken(questions):
        raise OSError("the file is gone")

    def ask(number):
        with lock:
            return lockstep.ask(number, broken)

    with pytest.raises(OSError, match="the file is gone"):
        lockstep.each(lambda _: lockstep.each(ask, range(3), broken, 2), range(3), broken, 2)
    assert threading.active_count() == before
