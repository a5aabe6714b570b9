"""Every kind of frame gives the answer of a Polars frame, as its own kind. The engines are real, and on loopback."""

import os
import pickle
import shutil
import signal
import subprocess
import sys
import threading
import time

import awkward_rules
import narwhals
import narwhals.stable.v2 as nw
import numpy as np
import polars as pl
import pyarrow as pa
import pytest
from engines import ROWS, Engine, X, agree, mixed_columns
from helpers import assert_same, names, quiet
from polars.testing import assert_frame_equal

import dmlframe
from dmlframe import DMLError
from dmlframe.learners import Forest
from dmlframe.report import estimates
from dmlframe.sources import backend, open_source


@pytest.fixture(scope="module")
def data():
    return mixed_columns()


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
        "spark.driver.maxResultSize": "8m",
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


EAGER = {
    "pandas": (pl.DataFrame.to_pandas, pl.from_pandas),
    "pyarrow": (pl.DataFrame.to_arrow, pl.from_arrow),
    "narwhals": (lambda frame: nw.from_native(frame.to_pandas()), lambda frame: frame.to_polars()),
}


@pytest.fixture(scope="module", params=[*EAGER, "polars", "lazy narwhals", "ibis", "duckdb", "dask", "spark"])
def engine(request):
    if request.param in EAGER:
        send, fetch = EAGER[request.param]
        return Engine(request.param, lambda frame, parts=2: send(frame), fetch)
    if request.param == "lazy narwhals":
        return Engine(
            request.param,
            lambda frame, parts=2: narwhals.from_native(frame.lazy()),
            lambda frame: frame.collect().to_native(),
        )
    if request.param == "ibis":
        ibis = pytest.importorskip("ibis")
        return Engine(
            "ibis",
            lambda frame, parts=2: ibis.memtable(frame.to_arrow()),
            lambda frame: pl.from_arrow(frame.to_pyarrow()),
        )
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
    folder = request.getfixturevalue("tmp_path_factory")

    def send(frame, parts=2):
        """Through a file, and back as batches, since Spark 3.5 takes and gives no Arrow table."""
        frame.write_parquet(path := folder.mktemp("spark") / "rows.parquet")
        return started.read.parquet(str(path)).repartition(parts)

    if not hasattr(started.range(1), "toArrow"):
        return Engine("spark", send, lambda frame: pl.from_arrow(pa.Table.from_batches(frame._collect_as_arrow())))
    return Engine(
        "spark",
        lambda frame, parts=2: started.createDataFrame(frame.to_arrow()).repartition(parts),
        lambda frame: pl.from_arrow(frame.toArrow()),
    )


# For slow learners, on the engines that make their own passes.
in_batches = pytest.mark.parametrize("engine", ["polars", "duckdb", "dask", "spark"], indirect=True)


def to_dask(frame, parts=2):
    return pytest.importorskip("dask.dataframe").from_pandas(frame.to_pandas(), npartitions=parts)


@pytest.mark.parametrize(("key", "rows", "parts"), [("id", 32_768, 1), ("label", 250, 3)])
def test_a_key_gives_the_answer_in_memory(engine, data, monkeypatch, key, rows, parts):
    monkeypatch.setattr(backend, "BATCH_ROWS", rows)
    gappy = data.with_columns(x2=pl.when(pl.int_range(ROWS) >= 300).then("x2"))  # a whole batch is dropped
    found = agree(engine, gappy, parts=parts, y="y", d="d", x=X, key=key, weights="w", learner="lasso")
    assert found["n_obs"].to_list() == [ROWS - 300]


@in_batches
def test_clusters_and_learners_that_need_rows(engine, data):
    options = {"learner": Forest(trees=10), "max_train_rows": 800, "estimand": "ate"}
    agree(engine, data, y="y", d="treated", x=X, key="id", cluster="firm", **options)


@in_batches
def test_the_default_learner(engine, data):
    if engine.name == "spark":
        data = data.head(600)
    agree(engine, data, y="y", d="d", x=names(3), key="id", folds=2)


@in_batches
def test_many_groups_with_any_learner_and_one_that_fails(engine, data):
    from sklearn.linear_model import Ridge

    frame = data.with_columns(shop=pl.when(pl.int_range(ROWS) < 5).then(99).otherwise("shop"))
    found = agree(engine, frame, y="y", d="d", x=X, by="shop", learner=Ridge())
    assert found["estimate"].null_count() == 1


def test_without_a_key_the_columns_are_collected_or_refused(engine, data):
    agree(engine, data, y="y", d="d", x=X, learner="lasso")
    if engine.name not in EAGER:
        with pytest.raises(DMLError, match=r"too large to collect.*Pass key="):
            dmlframe.fit(engine.send(data), "y", "d", X, memory_limit=1e5)


@pytest.mark.parametrize("engine", ["ibis", "duckdb", "dask"], indirect=True)
def test_effects_vary_with_a_column_that_the_fit_did_not_use(engine, data):
    options = {"y": "y", "d": "treated", "x": names(4), "key": "id", "cluster": "firm", "learner": "ols"}
    memory, lazy = (dmlframe.analyze(each, **options) for each in (data, engine.send(data)))
    questions = [lambda fit: fit.group_effects("region", shrink=True), lambda fit: fit.cate(["w", "region"]).curve()]
    for ask in questions[: 1 if engine.name == "dask" else 2]:  # a pass over a cluster is slow
        assert_frame_equal(engine.fetch(ask(lazy)), ask(memory), rel_tol=1e-8, abs_tol=1e-12)


def test_lazy_residuals(engine, data):
    frame = data.with_columns(y=pl.when(pl.col("id") % 50 != 0).then("y"))
    agree(engine, frame, dmlframe.with_residuals, order="id", y="y", d="d", x=X, key="label", learner="ols")


@pytest.mark.parametrize("options", [{"key": "id", "repeats": 2}, {"cluster": "firm", "stratify": "treated"}, {}])
def test_lazy_folds(engine, data, options):
    agree(engine, data, dmlframe.with_folds, order="id", **options)


def test_expressions_and_formulas_stream_and_add_only_what_estimate_needs(engine, data):
    options = {"y": pl.col("y").arcsinh(), "d": nw.col("d") * 2, "key": pl.col("id") + 1, "learner": "ols"}
    options |= {"x": dmlframe.formula("x1*x2 + C(shop) + center(x3):region"), "weights": 1 / nw.col("w")}
    found = agree(engine, data, dmlframe.with_residuals, order="id", **options)
    added = ["y_hat", "y_resid", "d_hat", "d_resid", "fold", "dml_design", "literal (computed)"]
    assert found.columns == [*data.columns, *added]


@pytest.mark.parametrize("engine", ["pyarrow", "polars", "ibis", "duckdb", "dask"], indirect=True)
def test_an_expression_that_looks_at_other_rows_sees_them_all(engine, data, monkeypatch):
    monkeypatch.setattr(backend, "BATCH_ROWS", 250)
    centred = (pl.col("d") - pl.col("d").mean().over("firm")).alias("centred")
    options = {"y": "y", "x": X, "key": "id", "learner": "ols"}
    found = agree(engine, data, parts=3, d=centred, by=nw.col("shop") > 5, **options)
    assert_same(found, data.with_columns(centred, pl.col("shop") > 5).dml.fit(d="centred", by="shop", **options))


def test_a_narrowed_source_pickles_without_the_other_columns_and_still_makes_results(engine, data):
    sent = engine.send(data.with_columns(email=pl.format("secret-{}@example.org", "id")))
    source, roles = open_source(sent).resolved({"y": pl.col("y").abs(), "by": ["region", pl.col("shop") > 5]})
    groups = source.groups(roles.by)
    packed = pickle.dumps((source.narrowed(roles.used), groups.detached()))
    assert b"secret" not in packed and b"email" not in packed
    assert len(packed) < (100_000 if engine.name in EAGER else 10_000)
    narrow, groups = pickle.loads(packed)
    result = narrow.result(pl.DataFrame({"estimate": [1.0, 2.0]}), narrow.key_columns(groups, [5, 0]))
    if engine.name not in ("duckdb", "spark"):
        assert type(result) is type(sent)
        result = engine.fetch(result)
    assert result.to_dict(as_series=False) == {"region": ["south", "east"], "shop": [True, False], "estimate": [1, 2]}
    for asked in ("x1", "y", pl.col("y") + 1, pl.selectors.numeric()):
        with pytest.raises(DMLError, match="keeps only the columns that its call used"):
            narrow.resolved({"x": asked})
    if engine.name in EAGER:
        assert narrow.series(roles.y[0]).to_list() == data["y"].abs().to_list()


def test_names_that_differ_in_case_alone_are_refused_where_the_engine_ignores_it(engine, data):
    frame = data.head(300).select("id", "y", "d", Method=pl.col("shop") % 2, Fold="shop")
    calls = [(dmlframe.with_folds, {"key": "id"}), (dmlframe.fit, {"y": "y", "d": "d", "x": [], "by": "Method"})]
    calls.append((dmlframe.with_residuals, {"y": "y", "d": "d", "x": [], "key": "id"}))
    for verb, options in calls:
        if engine.name in ("duckdb", "spark", "ibis"):
            with pytest.raises(DMLError, match="ignores case"):
                verb(engine.send(frame), **options)
        elif verb is dmlframe.with_folds:
            agree(engine, frame, verb, order="id", **options)


def test_a_result_of_any_kind_makes_a_table(engine, data):
    result = data.dml.fit("y", "d", X, by="region", learner="ols")
    assert estimates.read(engine.send(result, 1)).columns == estimates.read(result).columns


def test_computed_columns_reach_the_buckets_of_many_groups(data):
    options = {"y": pl.col("y") * 2, "d": "d", "x": dmlframe.formula("x1*x2"), "by": pl.col("shop") + 1}
    assert_same(data.lazy().dml.fit(**options, learner="ols").collect(), data.dml.fit(**options, learner="ols"))


def test_a_duckdb_result_joins_its_connections_tables(data):
    connection = pytest.importorskip("duckdb").connect()
    connection.from_arrow(data.to_arrow()).create("sales")
    results = [dmlframe.fit(connection.table("sales"), y, "d", [], by="region", learner="ols") for y in ("y", "x1")]
    for result, outcome in zip(results, ("y", "x1"), strict=True):
        joined = result.set_alias("result").join(connection.table("sales"), "region")
        assert joined.aggregate("outcome, count(*)").fetchall() == [(outcome, ROWS)]


def test_the_first_dask_fit_of_a_process_leaves_dask_working():
    pytest.importorskip("dask.dataframe")
    program = """
import dask.dataframe as dd, dmlframe
rows = dmlframe.datasets.partially_linear(200, 3, backend="pandas").rename_axis("id")
lazy = dd.from_pandas(rows, npartitions=2)
assert "distributed" not in __import__("sys").modules
found, expected = (each.dml.fit("y", "d", "x1", key="id", learner="ols")["estimate"].sum() for each in (lazy, rows))
assert abs(found.compute() - expected) < 1e-9
"""
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr


def test_a_policys_sql_picks_the_same_rows_on_spark(spark, tmp_path):
    awkward_rules.check_spark(spark, tmp_path)


def test_sparks_limit_on_results_is_named(spark):
    rows = spark.range(600_000, numPartitions=2).selectExpr("sin(id) AS y", "cos(id) AS d")
    with pytest.raises(DMLError, match=r"maxResultSize\. Raise that setting, or bring less: pass key="):
        dmlframe.fit(rows, "y", "d", [], memory_limit=1e9)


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
    # The handler that PySpark 3.5 installs for Ctrl-C fails inside Py4J, before it raises the interrupt.
    with pytest.raises(pytest.importorskip("py4j.protocol").Py4JError if spark.version < "4" else KeyboardInterrupt):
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
        if kind != "duckdb" and not hasattr(endless, "_con"):
            pytest.skip("Before 2.0, DuckDB can be stopped only between batches")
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
