"""Running seeded draws and summarising them. A study resumes from `.draws`: delete that to start anew."""

import json
import warnings
import zlib
from pathlib import Path

import numpy as np
import polars as pl

from dmlframe import DMLError

STORE = Path(__file__).parent / ".draws"


def draws(name, count, one):
    """`one(rng)` gives a list of records for each of `count` draws. A refusal is a record too."""
    STORE.mkdir(exist_ok=True)
    path = STORE / f"{name}.jsonl"
    done = [json.loads(line) for line in path.read_text().splitlines()] if path.exists() else []
    with path.open("a") as file, warnings.catch_warnings():
        warnings.simplefilter("ignore")
        for draw in range(len(done), count):
            try:
                records = one(np.random.default_rng([zlib.crc32(name.partition("@")[0].encode()), draw]))
            except DMLError as error:
                records = [{"refused": str(error)}]
            done.append(records)
            print(json.dumps(records), file=file, flush=True)
    return pl.DataFrame([record for records in done[:count] for record in records], infer_schema_length=None)


def records(result, truth, **more):
    """The rows of a tidy result, with their errors and whether they cover `truth`."""
    truth = pl.Series(np.broadcast_to(truth, len(result)))
    covers = (pl.col("conf_low") <= truth) & (truth <= pl.col("conf_high"))
    kept = "method", "learner", "estimand", "contrast", "std_error"
    return [row | more for row in result.select(*kept, error=pl.col("estimate") - truth, covers=covers).to_dicts()]


def summary(frame, *by):
    figures = {
        "bias": pl.col("error").mean(),
        "rmse": (pl.col("error") ** 2).mean().sqrt(),
        "coverage": pl.col("covers").mean(),
    }
    answered = frame.filter(pl.col("covers").is_not_null())
    return answered.group_by(*by, maintain_order=True).agg(**figures, draws=pl.len())


def markdown(header, rows):
    print(
        "\n".join("| " + " | ".join(map(str, row)) + " |" for row in [header, ["---"] * len(header), *rows]), end="\n\n"
    )
