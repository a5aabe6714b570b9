"""Time and peak memory of a streamed lasso, against only reading its batches; or the passes that each learner makes.

python -m benchmarks.speed.scale polars --rows 100_000_000
python -m benchmarks.speed.scale duckdb --rows 5_000_000 --parquet rows.parquet
python -m benchmarks.speed.scale passes
"""

import argparse
import warnings
from functools import partial
from pathlib import Path

import numpy as np
import polars as pl

import dmlframe
from benchmarks.measuring import process_peak, timed
from benchmarks.tables import markdown
from dmlframe.learners.names import NAMED
from dmlframe.sources import backend, open_source

CONTROLS = [f"x{j}" for j in range(1, 31)]
VALUES = ["y", "d", *CONTROLS]
BLOCK = 100_000


def draw(rows, seed):
    """A linear model with an effect of 0.5. The sum of two of its rows follows it too."""
    rng = np.random.default_rng(seed)
    x = rng.standard_normal((len(CONTROLS), rows))
    d = 0.3 * x[:10].sum(axis=0) + rng.standard_normal(rows)
    y = 0.5 * d + 0.3 * x[5:15].sum(axis=0) + rng.standard_normal(rows)
    return pl.DataFrame({"id": np.arange(rows), **dict(zip(VALUES, [y, d, *x], strict=True))})


def generated(engine, rows):
    """Each row of one block plus each of a few shifts: distinct rows, for one addition a value."""
    block, shifts = draw(BLOCK, 0), draw(rows // BLOCK, 1).with_columns(pl.col(VALUES) / 10, pl.col("id") * BLOCK)
    if engine == "polars":
        sums = ([pl.col(name) + value for name, value in shift.items()] for shift in shifts.iter_rows(named=True))
        return pl.concat([block.lazy().select(each) for each in sums])
    import duckdb

    connection = duckdb.connect()
    connection.from_arrow(block.to_arrow()).create("block")
    connection.from_arrow(shifts.to_arrow()).create("shifts")
    sums = ", ".join(f"block.{name} + shifts.{name} AS {name}" for name in block.columns)
    return connection.sql(f"SELECT {sums} FROM block, shifts")


def stored(engine, rows, path):
    if not path.exists():
        generated("polars", rows).sink_parquet(path)
    if engine == "polars":
        return pl.scan_parquet(path)
    import duckdb

    return duckdb.connect().read_parquet(str(path))


def fit_counting_passes(frame, **options):
    scan, passes = backend.LocalBackend.scan, []

    def counted(*arguments):
        seconds, summaries = timed(partial(scan, *arguments))
        passes.append(seconds)
        return summaries

    backend.LocalBackend.scan = counted
    try:
        return dmlframe.fit(frame, **{"y": "y", "d": "d", "x": CONTROLS, "key": "id", **options}), passes
    finally:
        backend.LocalBackend.scan = scan


def measure(frame):
    fit_counting_passes(draw(1000, 0).lazy(), learner="lasso")  # loads the kernels
    reading, rows = timed(lambda: sum(map(len, open_source(frame).backend.batches(["id", *VALUES]))))
    fitting, (result, passes) = timed(partial(fit_counting_passes, frame, learner="lasso"))
    estimate = (result.collect() if isinstance(result, pl.LazyFrame) else result.pl())["estimate"].item()
    print(f"{rows:,} rows: estimate {estimate:.4f}; one read {reading:.2f} s")
    print(f"fit {fitting:.2f} s in {len(passes)} passes ({', '.join(f'{each:.2f}' for each in passes)})")
    print(f"{fitting / reading / len(passes):.2f} times the reading")
    print(f"peak memory {process_peak() / 1000:.2f} GB")


def count_passes():
    frame = draw(20_000, 0).with_columns(treated=pl.col("d") + pl.Series(draw(20_000, 2)["d"]) > 0).lazy()
    cases = {"continuous d": {}, "0/1 d": {"d": "treated"}, "ate": {"d": "treated", "estimand": "ate"}}
    table = []
    warnings.simplefilter("ignore", dmlframe.DMLWarning)
    for name in NAMED:
        fits = (fit_counting_passes(frame, learner=name, max_train_rows=1000, **case) for case in cases.values())
        table.append([name, *(len(passes) for _, passes in fits)])
    markdown(["Learner", *(f"Passes, {case}" for case in cases)], table)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("what", choices=["polars", "duckdb", "passes"])
    parser.add_argument("--rows", type=int, default=5_000_000)
    parser.add_argument("--parquet", type=Path, help="read this file, after writing it if it is not there")
    options = parser.parse_args()
    if options.what == "passes":
        count_passes()
    elif options.parquet:
        measure(stored(options.what, options.rows, options.parquet))
    else:
        measure(generated(options.what, options.rows))
