"""A tree's rule as SQL and as an expression picks the rows that `predict` does. `test_sources.py` runs Spark's."""

import json
import os
import pickle
import shutil
import subprocess
import tempfile
import time
from pathlib import Path

import narwhals.stable.v2 as nw
import polars as pl
import pytest
from awkward_rules import ARMS, TEXT, cases, check_sql, policy_for, rows
from helpers import quiet

import dmlframe
from dmlframe import DMLError

POSTGRES_TYPES = {
    **{pl.String: "text", pl.Float64: "float8", pl.Float32: "real", pl.Int64: "bigint", pl.Boolean: "boolean"},
    **{pl.Date: "date", pl.Time: "time", pl.Duration: "interval", pl.Datetime: "timestamp"},
}


def test_the_cases_have_rules_to_get_wrong():
    policies, _, expected = cases()
    assert all(set(values) >= {True, False} for name, values in expected.items() if name not in ("everyone", "arms"))
    assert None in expected["groups"]
    assert set(expected["arms"]) == set(ARMS)
    assert policies["everyone"].to_sql("duckdb") == "TRUE"
    assert not any("${" in policy.to_sql("spark") for name, policy in policies.items() if name != "times")


def test_duckdb():
    with pytest.importorskip("duckdb").connect() as connection:
        connection.register("awkward", cases()[1].to_arrow())
        connection.execute("CREATE TABLE stored AS FROM awkward")
        check_sql("duckdb", lambda each: connection.sql(f"SELECT {', '.join(each)} FROM stored ORDER BY id").fetchall())


@pytest.fixture
def psql():
    """Runs a script on a throwaway server, which listens only on a socket in its own folder."""
    found = shutil.which("initdb") or max(map(str, Path("/usr/lib/postgresql").glob("*/bin/initdb")), default=None)
    if found is None or os.name != "posix":
        pytest.skip("PostgreSQL is not installed")
    programs, user = Path(found).resolve().parent, "nobody" if os.geteuid() == 0 else None  # it will not run as root
    with tempfile.TemporaryDirectory() as folder:  # pytest's own are private, and too long for a socket's path
        if user:
            shutil.chown(folder, user)
        own = {name: value for name, value in os.environ.items() if not name.startswith("PG")}
        options = {"user": user, "cwd": folder, "env": own | {"PGCLIENTENCODING": "UTF8"}}
        setup = [programs / "initdb", "-D", "data", "-U", "tester", "-A", "trust", "-E", "UTF8", "--no-locale", "-N"]
        subprocess.run(setup, check=True, capture_output=True, **options)
        start = [programs / "postgres", "-D", "data", "-k", folder, "-h", "", "-F"]
        client = [programs / "psql", "-h", folder, "-U", "tester", "-d", "postgres", "-XAtq", "-v", "ON_ERROR_STOP=1"]

        def run(script):
            return subprocess.run(client, input=script.encode(), capture_output=True, **options)

        with subprocess.Popen(start, stderr=subprocess.DEVNULL, **options) as server:
            try:
                while run("SELECT 1").returncode:
                    assert server.poll() is None
                    time.sleep(0.05)
                yield run
            finally:
                server.terminate()


def test_postgresql(psql):
    new = cases()[1]
    types = {name: POSTGRES_TYPES[type(dtype)] for name, dtype in new.schema.items()} | {"instant": "timestamptz"}
    columns = ", ".join('"{}" {}'.format(name.replace('"', '""'), each) for name, each in types.items())
    data = new.with_columns(pl.format("{} microseconds", pl.col("wait").dt.total_microseconds()).alias("wait"))
    text = data.write_csv(include_header=False, quote_style="non_numeric")
    loaded = psql(f"CREATE TABLE awkward ({columns}); COPY awkward FROM STDIN (FORMAT csv);\n{text}\\.\n")
    assert not loaded.returncode, loaded.stderr
    for conforming in ("on", "off"):

        def run(columns, setting=conforming):
            query = f"SELECT json_build_array({', '.join(columns)}) FROM awkward ORDER BY id"
            done = psql(f"SET standard_conforming_strings = {setting};\nSET timezone = 'Asia/Tokyo';\n{query}")
            assert not done.returncode, done.stderr
            return map(json.loads, done.stdout.splitlines())

        check_sql("postgresql", run)


@pytest.mark.parametrize("library", ["polars", "categories", "pandas", "pyarrow", "duckdb"])
def test_expressions(library):
    policies, new, expected = cases()
    send = {
        "polars": pl.DataFrame.lazy,
        "categories": lambda frame: frame.cast({pl.String: pl.Categorical}),
        "pandas": pl.DataFrame.to_pandas,
        "pyarrow": pl.DataFrame.to_arrow,
        "duckdb": lambda frame: pytest.importorskip("duckdb").from_arrow(frame.to_arrow()),
    }[library]
    # pandas turns whole numbers with gaps into floats, in which the large keys are one.
    # On DuckDB, narwhals takes no time zone but the connection's, and no times in nanoseconds.
    lacking = {"pandas": ["groups"], "duckdb": ["instants", "times"]}.get(library, [])
    names = [name for name in policies if name not in lacking]
    frame = nw.from_native(send(new)).with_columns(policies[name].to_expression().alias(name) for name in names)
    found = frame.select("id", *names).lazy().sort("id").collect().to_polars()
    for name in names:
        assert found[name].to_list() == expected[name], name


def test_a_loaded_policy_writes_the_same_rule(tmp_path):
    policies, new, expected = cases()
    for name, policy in policies.items():
        policy.save(tmp_path / "rule.dml")
        for copy in (dmlframe.load(tmp_path / "rule.dml"), pickle.loads(pickle.dumps(policy))):
            assert copy.to_sql("postgresql") == policy.to_sql("postgresql")
            with quiet():
                assert copy.predict(new)["treat"].to_list() == expected[name]


def test_each_outcome_has_a_rule():
    frame = rows(0).with_columns(up=pl.col("d") * (pl.col("count") - 4.5) + pl.col("noise"))
    fit = dmlframe.analyze(frame.with_columns(down=-pl.col("up")), ["up", "down"], "d", [], estimand="ate", n_jobs=1)
    policy = fit.policy("count")
    with pytest.raises(DMLError, match="each of 'treat_up', 'treat_down'"):
        policy.to_sql("duckdb")
    written = nw.from_native(frame).with_columns(map(policy.to_expression, ["treat_up", "treat_down"])).to_native()
    assert written.equals(policy.predict(frame))


def test_what_cannot_be_written_is_named():
    frame, high = rows(0), pl.col("count") > 4
    fit = dmlframe.analyze(frame, "noise", "d", [], estimand="ate", learner="linear", n_jobs=1)
    for policy, cause in [
        (policy_for(frame, high, (pl.col("count") * 2).alias("twice")), "'twice', which an expression"),
        (fit.policy(fit.cate("count")), "a CATE's ranking"),
        (fit.policy(rule=high), "gave as rule="),
    ]:
        for write in (policy.to_expression, lambda own=policy: own.to_sql("duckdb")):
            with pytest.raises(DMLError, match=cause):
                write()
    with pytest.raises(DMLError, match="times of day in 'clock'"):
        cases()[0]["times"].to_sql("spark")
    with pytest.raises(DMLError, match="Did you mean 'postgresql'"):
        cases()[0]["times"].to_sql("postgres")
    with pytest.raises(DMLError, match="NUL character"):
        nul = frame.with_columns(pl.col(TEXT).replace("it's", "a\0b"))
        policy_for(nul, (pl.col(TEXT) == "a\0b").fill_null(False), [TEXT]).to_sql("postgresql")
