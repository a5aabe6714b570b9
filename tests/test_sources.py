"""Every source gives the answer that the same frame gives in memory. The engines are real, and on loopback."""

import os
import shutil
import signal
import sys
import threading
import time
import warnings
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import polars as pl
import pytest
from helpers import assert_same, names, quiet
from polars.testing import assert_frame_equal

import dmlframe
from dmlframe import DMLError, DMLWarning, datasets
from dmlframe.learners import Forest
from dmlframe.sources import backend

X = [*names(4), "region"]
ROWS = 3000


class Engine(NamedTuple):
    name: str
    send: Callable  # a Polars frame, in a number of partitions
    fetch: Callable


@pytest.fixture(scope="module")
def data():
    rng = np.random.default_rng(3)
    return datasets.partially_linear(ROWS, 4, seed=3).with_columns(
        id=rng.permutation(ROWS) - 1000,
        label=pl.Series([f"row é{i}" for i in range(ROWS)]),
        region=rng.choice(["north", "south", "east"], ROWS),
        firm=pl.Series([f"firm {i}" for i in rng.integers(0, 80, ROWS)]),
        shop=rng.integers(0, 12, ROWS),
        w=rng.uniform(0.5, 2, ROWS),
        treated=pl.col("x1") * 0.4 + rng.standard_normal(ROWS) > 0,
    )


@pytest.fixture(scope="module")
def cluster():
    distributed = pytest.importorskip("distributed")
    settings = {"n_workers": 2, "threads_per_worker": 1, "host": "127.0.0.1", "dashboard_address": None}
    settings["scheduler_kwargs"] = {"dashboard": False, "dashboard_address": "127.0.0.1:0"}
    with distributed.LocalCluster(**settings) as local, distributed.Client(local) as client:
        yield client


@pytest.fixture(scope="module")
def spark(tmp_path_factory):
    sql = pytest.importorskip("pyspark.sql")
    if not (shutil.which("java") or os.environ.get("JAVA_HOME")):
        pytest.skip("Spark needs Java, which is not installed")
    settings = {
        "spark.driver.host": "127.0.0.1",
        "spark.driver.bindAddress": "127.0.0.1",
        "spark.ui.enabled": "false",
        "spark.ui.showConsoleProgress": "false",
        "spark.driver.extraJavaOptions": "-XX:TieredStopAtLevel=1",
        "spark.sql.shuffle.partitions": "2",
        "spark.sql.warehouse.dir": str(tmp_path_factory.mktemp("warehouse")),
    }
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("SPARK_LOCAL_IP", "127.0.0.1")
        patch.setenv("PYSPARK_PYTHON", sys.executable)
        with sql.SparkSession.builder.master("local[2]").config(map=settings).getOrCreate() as started:
            yield started


@pytest.fixture(scope="module", params=["polars", "duckdb", "dask", "spark"])
def engine(request):
    if request.param == "polars":
        return Engine("polars", lambda frame, parts=2: frame.lazy(), lambda frame: frame.collect())
    if request.param == "duckdb":
        connection = pytest.importorskip("duckdb").connect()
        request.addfinalizer(connection.close)
        return Engine(
            "duckdb", lambda frame, parts=2: connection.from_arrow(frame.to_arrow()), lambda frame: frame.pl()
        )
    if request.param == "dask":
        request.getfixturevalue("cluster")
        return Engine("dask", to_dask, lambda frame: pl.from_pandas(frame.compute()))
    started = request.getfixturevalue("spark")
    return Engine(
        "spark",
        lambda frame, parts=2: started.createDataFrame(frame.to_arrow()).repartition(parts),
        lambda frame: pl.from_arrow(frame.toArrow()),
    )


def to_dask(frame, parts=2):
    return pytest.importorskip("dask.dataframe").from_pandas(frame.to_pandas(), npartitions=parts)


def agree(engine, frame, verb=dmlframe.fit, parts=2, order=None, **options):
    """The same values, types and warnings as in memory, in the caller's kind of frame."""
    sent, results, messages = engine.send(frame, parts), [], []
    for each in (frame, sent):
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always", DMLWarning)
            results.append(verb(each, **options))
        messages.append([str(warning.message) for warning in caught])
    assert type(results[1]) is type(sent)
    assert messages[0] == messages[1]
    expected, found = results[0], engine.fetch(results[1])
    if order:
        expected, found = expected.sort(order), found.sort(order)
    assert_frame_equal(found, expected, rel_tol=1e-8, abs_tol=1e-12)
    return found


@pytest.mark.parametrize(("key", "rows", "parts"), [("id", 32_768, 1), ("label", 250, 3)])
def test_a_key_gives_the_answer_in_memory(engine, data, monkeypatch, key, rows, parts):
    monkeypatch.setattr(backend, "BATCH_ROWS", rows)
    gappy = data.with_columns(x2=pl.when(pl.int_range(ROWS) >= 300).then("x2"))  # a whole batch is dropped
    found = agree(engine, gappy, parts=parts, y="y", d="d", x=X, key=key, weights="w", learner="lasso")
    assert found["n_obs"].to_list() == [ROWS - 300]


def test_clusters_and_learners_that_need_rows(engine, data):
    options = {"learner": Forest(trees=10), "max_train_rows": 800, "estimand": "ate"}
    agree(engine, data, y="y", d="treated", x=X, key="id", cluster="firm", **options)


def test_the_default_learner(engine, data):
    if engine.name == "spark":
        data = data.head(600)
    agree(engine, data, y="y", d="d", x=names(3), key="id", folds=2)


def test_many_groups_with_any_learner_and_one_that_fails(engine, data):
    from sklearn.linear_model import Ridge

    frame = data.with_columns(shop=pl.when(pl.int_range(ROWS) < 5).then(99).otherwise("shop"))
    found = agree(engine, frame, y="y", d="d", x=X, by="shop", learner=Ridge())
    assert found["estimate"].null_count() == 1


def test_without_a_key_the_columns_are_collected_or_refused(engine, data):
    agree(engine, data, y="y", d="d", x=X, learner="lasso")
    with pytest.raises(DMLError, match=r"too large to collect.*Pass key="):
        dmlframe.fit(engine.send(data), "y", "d", X, memory_limit=1e5)


def test_lazy_residuals(engine, data):
    frame = data.with_columns(y=pl.when(pl.col("id") % 50 != 0).then("y"))
    agree(engine, frame, dmlframe.with_residuals, order="id", y="y", d="d", x=X, key="label", learner="ols")


@pytest.mark.parametrize("options", [{"key": "id", "repeats": 2}, {"cluster": "firm", "stratify": "treated"}, {}])
def test_lazy_folds(engine, data, options):
    agree(engine, data, dmlframe.with_folds, order="id", **options)


def test_an_error_on_a_worker_is_the_same_error(engine, data):
    frame = data.with_columns(y=pl.when(pl.col("id") > 0).then("y"))
    with pytest.raises(DMLError, match="rows have missing values"):
        dmlframe.fit(engine.send(frame), "y", "d", names(4), by="shop", learner="ols", missing="raise")


def test_dask_partitions_may_differ_from_the_metadata(cluster, data):
    import dask.dataframe as dd

    frame = data.with_columns(shop=pl.when(pl.int_range(ROWS) < ROWS - 100).then(pl.col("shop") % 2)).sort("region")
    pieces = [part.to_pandas().astype({"region": "category"}) for part in frame.iter_slices(170)]
    lazy = dd.from_map(lambda place: pieces[place], range(len(pieces)), meta=pieces[0].iloc[:0], enforce_metadata=False)
    lazy["region"] = lazy["region"].cat.as_unknown()
    options = {"y": "y", "d": "d", "x": X, "key": "id", "by": "shop", "learner": "ols"}
    assert_same(lazy.dml.fit(**options).compute(), frame.dml.fit(**options))


def test_a_dask_worker_killed_during_a_fit_changes_nothing(cluster, data, tmp_path):
    def die_in_the_third_pass(partition, partition_info=None):
        if partition_info["number"] == 1:
            count = len(list(tmp_path.iterdir()))
            (tmp_path / f"{count}-{os.getpid()}").touch()
            if count == 2:
                os.kill(os.getpid(), signal.SIGKILL)
        return partition

    lazy = to_dask(data, 6)
    lazy = lazy.map_partitions(die_in_the_third_pass, meta=lazy._meta)
    options = {"y": "y", "d": "d", "x": X, "key": "id", "learner": "lasso"}
    assert_same(lazy.dml.fit(**options).compute(), data.dml.fit(**options))
    (killed,) = tmp_path.glob("2-*")
    assert int(killed.name[2:]) not in cluster.run(os.getpid).values()


def test_ctrl_c_cancels_the_spark_job(spark):
    endless = spark.range(10**11, numPartitions=2).selectExpr("id", "sin(id) AS y", "cos(id) AS d")
    active = spark.sparkContext.statusTracker().getActiveJobsIds

    def interrupt_once_running():
        wait_until(active)
        os.kill(os.getpid(), signal.SIGINT)

    thread = threading.Thread(target=interrupt_once_running)
    thread.start()
    with pytest.raises(KeyboardInterrupt):
        dmlframe.fit(endless, "y", "d", [], key="id")
    thread.join()
    assert wait_until(lambda: not active())


def wait_until(condition):
    deadline = time.monotonic() + 30
    while not (met := condition()) and time.monotonic() < deadline:
        time.sleep(0.1)
    return met


def test_only_summaries_reach_the_dask_driver(cluster, data, monkeypatch):
    from dmlframe.design import raw
    from dmlframe.sources import memory, passes

    for module in (raw, memory, passes):
        monkeypatch.setattr(module, "gather", None)  # the workers have their own
    for by in (None, "shop"):
        assert to_dask(data).dml.fit("y", "d", X, key="id", by=by, learner="ols").compute()["estimate"].notna().all()


@pytest.mark.parametrize("kind", ["polars", "duckdb", "duckdb, before any row"])
def test_ctrl_c_stops_a_fit_and_leaves_nothing_running(kind, data):
    options = {"y": "y", "d": "d", "x": names(4), "key": "id", "learner": "lasso"}
    data.lazy().dml.fit(**options)  # so that nothing is compiling when the signal comes
    columns = {name: f"sin(i * {place}.37)" for place, name in enumerate(["y", "d", *names(4)], 1)}
    select = ", ".join(f"{value} AS {name}" for name, value in columns.items())
    if kind != "polars":
        connection = pytest.importorskip("duckdb").connect()
        endless = connection.sql(f"SELECT i AS id, {select} FROM range(4000000000) t(i)")
        endless = endless if kind == "duckdb" else endless.filter("hash(id) = 1")
    else:
        high, low = (pl.LazyFrame({name: np.arange(60_000)}) for name in ("high", "low"))
        numbers = high.join(low, how="cross").select(i=pl.col("high") * 60_000 + pl.col("low"))
        endless = numbers.sql(f"SELECT i AS id, {select} FROM self")
    timer = threading.Timer(0.5, signal.pthread_kill, [threading.get_ident(), signal.SIGINT])
    timer.start()
    start = time.monotonic()
    with pytest.raises(KeyboardInterrupt), quiet():
        dmlframe.fit(endless, **options)
    assert time.monotonic() - start < 5
    timer.join()
    assert not [thread for thread in threading.enumerate() if thread.name.startswith("dmlframe-")]
    time.sleep(0.2)
    before = time.process_time()
    time.sleep(0.3)
    assert time.process_time() - before < 0.1
    if kind != "polars":
        assert connection.sql("SELECT 1").fetchall() == [(1,)]
