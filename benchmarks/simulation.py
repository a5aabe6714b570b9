"""Running seeded draws and summarising them. A study resumes from the draws that the same code left in `.draws`."""

import hashlib
import json
import warnings
import zlib
from functools import partial
from pathlib import Path

import numpy as np
import polars as pl
from joblib import Parallel, delayed

import dmlframe

HERE = Path(__file__).parent


def version(*folders):
    """A hash of the names and contents of the Python files in `folders`."""
    digest = hashlib.sha256()
    for folder in folders:
        for path in sorted(folder.rglob("*.py")):
            digest.update(b"\0".join([path.relative_to(folder).as_posix().encode(), path.read_bytes(), b""]))
    return digest.hexdigest()[:12]


STORE = HERE / ".draws" / version(Path(dmlframe.__file__).parent, HERE)


def draws(name, count, one, processes=1):
    """`one(rng)` gives a list of records for each of `count` draws. A refusal is a record too."""
    stream = zlib.crc32(name.partition("@")[0].encode())
    return run(name, range(count), partial(_draw, one, stream), processes)


def _draw(one, stream, seed):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        try:
            return one(np.random.default_rng([stream, seed]))
        except dmlframe.DMLError as error:
            return [{"refused": str(error)}]


def run(name, seeds, one, processes=1):
    """The records of `one(seed)` for each seed, in order. Stored ones are reused. -1 processes is one for each core."""
    STORE.mkdir(parents=True, exist_ok=True)
    path = STORE / f"{name}.jsonl"
    stored = path.read_bytes() if path.exists() else b""
    whole = stored[: stored.rfind(b"\n") + 1]  # an interrupted study may have left half a line
    done = dict(map(json.loads, whole.splitlines()))
    wanted = [seed for seed in seeds if seed not in done]
    with path.open("a") as file:
        file.truncate(len(whole))
        found = Parallel(processes, return_as="generator")(delayed(one)(seed) for seed in wanted)
        for seed, made in zip(wanted, found, strict=True):
            done[seed] = made
            print(json.dumps([seed, made]), file=file, flush=True)
    return pl.DataFrame([record for seed in seeds for record in done[seed]], infer_schema_length=None)


def records(result, truth, **more):
    """The rows of a tidy result, with their errors and whether they cover `truth`. A null interval is a refusal."""
    truth = pl.Series(np.broadcast_to(truth, len(result)))
    covers = (pl.col("conf_low") <= truth) & (truth <= pl.col("conf_high"))
    refused = pl.when(covers.is_null()).then(pl.col("note").cast(pl.String).fill_null("No interval."))
    kept = "method", "learner", "estimand", "contrast", "std_error"
    rows = result.select(*kept, error=pl.col("estimate") - truth, covers=covers, refused=refused)
    return [row | more for row in rows.to_dicts()]


def summary(frame, *by):
    """For each group: the bias, RMSE and coverage of its `draws` answers, and the count of those `refused`.

    A draw that raised an error has no labels, and counts as refused in every group.
    """
    absent = dict.fromkeys(("error", *by), pl.Float64) | {"covers": pl.Boolean, "refused": pl.String}
    frame = frame.with_columns(pl.lit(None, kind).alias(name) for name, kind in absent.items() if name not in frame)
    answered, refused = pl.col("covers").is_not_null(), pl.col("refused").is_not_null()
    raised = refused & pl.all_horizontal(pl.col(by).is_null())
    everywhere = len(frame.filter(raised))
    labelled = frame.filter(answered | refused, ~raised)
    error = pl.col("error").filter(answered)
    figures = {"bias": error.mean(), "rmse": (error**2).mean().sqrt(), "coverage": pl.col("covers").mean()}
    groups = (labelled if len(labelled) else frame.filter(raised)).group_by(*by, maintain_order=True)
    return groups.agg(
        **{name: figure.cast(pl.Float64).fill_null(np.nan) for name, figure in figures.items()},
        draws=answered.sum(),
        refused=(refused & ~raised).sum() + everywhere,
    )
