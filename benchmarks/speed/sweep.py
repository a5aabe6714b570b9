"""Time and peak memory of every feature, through each kind of frame: python -m benchmarks.speed.sweep [rows ...]

Each size gets a table with the longest wait first. The last table holds the gaps to the goals, by the seconds that
closing each would save. A LazyFrame streams wherever it can, and its result is collected. The learner is `lasso` unless
a case names another.
"""

import argparse
import sys
import tempfile
import warnings
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import polars as pl

import dmlframe
from benchmarks import peers
from benchmarks.measuring import best_times, peak_memory
from benchmarks.speed.sweep_cases import DOSES, MEDIUM, QUANTILES, Fitted, X, data, fit, questions, verbs
from benchmarks.tables import compared, figure, markdown

SIZES = [500, 50_000, 2_000_000]
KINDS = {
    "Polars": lambda frame: frame,
    "pandas": pl.DataFrame.to_pandas,
    "pyarrow": pl.DataFrame.to_arrow,
    "LazyFrame": pl.DataFrame.lazy,
}
# The goals: pandas and pyarrow take at most this multiple of Polars' time, and a peer at least that multiple.
OTHER_FRAMES, PEER = 1.3, 2
NEGLIGIBLE = 0.01  # seconds


@dataclass(frozen=True)
class Timing:
    case: str
    rows: int
    seconds: dict  # for each kind of frame that the case takes, and for any peer
    peer: str | None
    megabytes: float | None

    @property
    def wait(self):
        return max(self.seconds.get(kind, 0) for kind in KINDS)


def finished(job):
    result = job()
    return result.collect() if isinstance(result, pl.LazyFrame) else result


def measure(case, rows, makers, peer=None):
    """`makers` gives the job for each kind of frame. A peer is its name and its job."""
    seconds, megabytes, (name, theirs) = {}, None, peer or (None, None)
    # Long jobs run once, since the warm-up has compiled and imported what they need.
    best = partial(best_times, seconds=0, rounds=1, spell=0.2)
    for kind, make in makers.items():
        try:
            job = partial(finished, make())
            seconds |= best({kind: job})[0]
        except dmlframe.DMLError as error:
            if kind != "LazyFrame":  # some features need rows in memory, but any other refusal is a fault
                raise
            print(f"{case} refuses a LazyFrame: {error}", file=sys.stderr)
        if kind == "Polars" and rows > MEDIUM:
            megabytes = peak_memory(job)
    if theirs:
        seconds |= best({name: theirs})[0]
    print(f"{rows:,} rows, {case}:", *(f"{who} {figure(each)} s" for who, each in seconds.items()), file=sys.stderr)
    return Timing(case, rows, seconds, name, megabytes)


def cases(rows, folder):
    """Each case's name, and for each kind of frame what makes its job."""
    frame, fitted = data(rows), {}
    for kind, convert in KINDS.items():
        fitted[kind] = Fitted(convert(frame), fitted["Polars"] if kind == "LazyFrame" else None, folder / f"{kind}.dml")
    for case, call in verbs(rows):
        yield case, {kind: partial(partial, call, each.frame) for kind, each in fitted.items()}
    for case, make in questions(rows):
        yield case, {kind: partial(make, each) for kind, each in fitted.items()}


def sweep(rows, folder, wanted, with_peers):
    theirs = peers.of_sweep(data(rows), X, QUANTILES, DOSES) if with_peers and rows <= MEDIUM else {}
    return [measure(case, rows, makers, theirs.get(case)) for case, makers in cases(rows, folder) if wanted(case)]


def warm_up(folder, wanted, with_peers):
    """Compiles and imports, in memory and on a stream."""
    theirs = peers.of_sweep(data(500), X, QUANTILES, DOSES) if with_peers else {}
    for case, makers in cases(500, folder):
        if wanted(case):
            finished(makers["Polars"]())
            with suppress(dmlframe.DMLError):  # the timing reports it
                finished(makers["LazyFrame"]())
            if case in theirs:
                theirs[case][1]()


def real_data(wanted, with_peers):
    """Doctor visits on coinsurance in the RAND Health Insurance Experiment, public-domain data from statsmodels."""
    from statsmodels.datasets import randhie

    frame = pl.from_pandas(randhie.load_pandas().data).rename({"mdvis": "y", "lncoins": "d"})
    controls, found = frame.drop("y", "d").columns, []
    frames = {kind: convert(frame.with_row_index("id")) for kind, convert in KINDS.items()}
    for learner, peer in ("lasso", "dml-rs"), ("forest", "dml-rs"), ("boosting", "DoubleML"):
        if wanted(case := f"learner {learner}, on the RAND data"):
            makers = {kind: partial(partial, fit(x=controls, learner=learner), each) for kind, each in frames.items()}
            theirs = peer, partial(peers.COEF[peer], *peers.arrays(frame, controls), learner)
            found.append(measure(case, len(frame), makers, theirs if with_peers else None))
    return found


def report(timings):
    """One size's table. A column that would be empty is left out."""
    table = []
    for each in sorted(timings, key=lambda each: -each.wait):
        row = {"Case": each.case}
        row |= {f"{kind}, s": figure(each.seconds[kind]) if kind in each.seconds else "refused" for kind in KINDS}
        if each.megabytes is not None:
            row["Peak memory on Polars, MB"] = f"{each.megabytes:,.0f}"
        if each.peer:
            ours, theirs = each.seconds["Polars"], each.seconds[each.peer]
            row |= {"Peer": each.peer, "Peer, s": figure(theirs), "On Polars, dmlframe is": compared(ours, theirs)}
        table.append(row)
    header = max(table, key=len)
    print(f"## {timings[0].rows:,} rows\n")
    markdown(header, [[row.get(name, "") for name in header] for row in table])


def gaps(timing):
    """The seconds over each goal that a case misses, with the frame, its time, and what it is held against."""
    seconds = timing.seconds
    goals = [(kind, "Polars", OTHER_FRAMES) for kind in ("pandas", "pyarrow")]
    for kind, other, multiple in goals + [("Polars", timing.peer, 1 / PEER)] * bool(timing.peer):
        if (excess := seconds[kind] - multiple * seconds[other]) > NEGLIGIBLE:
            finding = compared(seconds[kind], seconds[other])
            yield excess, [timing.case, f"{timing.rows:,}", kind, figure(seconds[kind]), other, finding, figure(excess)]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("rows", type=int, nargs="*", default=SIZES)
    parser.add_argument("--only", nargs="+", default=[""], help="the cases whose names hold any of these texts")
    parser.add_argument("--no-peers", action="store_true")
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    chosen, found = (lambda case: any(part in case for part in options.only), not options.no_peers), []
    with tempfile.TemporaryDirectory() as folder:
        warm_up(Path(folder), *chosen)
        for part in [*(partial(sweep, rows, Path(folder)) for rows in options.rows), real_data]:
            if timings := part(*chosen):
                report(timings)
                found += timings
    print(f"## Gaps\n\nThe goals: pandas and pyarrow within {OTHER_FRAMES} times Polars' time, and Polars")
    print(f"{PEER} times faster than a peer.\n")
    ranked = sorted((gap for each in found for gap in gaps(each)), reverse=True)
    markdown(["Case", "Rows", "Frame", "Seconds", "Beside", "It is", "Seconds over the goal"], [r for _, r in ranked])


if __name__ == "__main__":
    main()
