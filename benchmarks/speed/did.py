"""Event studies beside diff-diff's: python -m benchmarks.speed.did [panel ...]"""

import argparse
import warnings
from dataclasses import replace
from functools import partial

import numpy as np
import polars as pl

import dmlframe
from benchmarks import peers
from benchmarks.measuring import best_times
from benchmarks.statistics.did import CASTLE, NEVER, Rollout
from benchmarks.tables import side_by_side
from dmlframe.estimands import DiD

LARGE = Rollout(100_000, 10, (3, 4, 5, 6, 7, NEVER), controls=10)
PANELS = {
    "large": LARGE,
    "large-unbalanced": replace(LARGE, kept=0.9),
    "medium": replace(LARGE, units=5000),
    "medium-unbalanced": replace(LARGE, units=5000, kept=0.9),
    "counties": Rollout(3000, 20, (*range(5, 17), NEVER), controls=5),
    "small": replace(LARGE, units=500, controls=3),
    "states": CASTLE,
    "states-long": Rollout(50, 30, (*range(5, 29, 2), NEVER), (3,) * 12 + (14,)),
}


def compare(name):
    design = PANELS[name]
    x = [f"x{j}" for j in range(design.controls)]
    frame = design.frame(np.random.default_rng(0)).with_columns(pl.col("start") % NEVER)
    table = frame.to_pandas()
    ours = partial(dmlframe.fit, y="y", d="d", x=x, estimand=DiD("unit", "time", "event_time"), learner="linear")
    jobs = {
        "dmlframe": partial(ours, frame),
        "dmlframe, pandas": partial(ours, table),
        "diff-diff": partial(peers.diff_diff_event_study, table, "y", "unit", "time", "start", x),
    }
    title = (
        f"{design.units:,} units × {design.periods} periods × {design.controls} controls, in {len(design.starts) - 1} "
        f"cohorts, with `linear`{f' and {design.kept:.0%} of the rows' if design.kept < 1 else ''}"
    )
    side_by_side(title, best_times(jobs)[0], goal=f"{5 if name == 'large' else 2} times faster than diff-diff")


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("panels", nargs="*", default=["large"], help=f"any of {', '.join(PANELS)}")
    for panel in parser.parse_args().panels:
        compare(panel)
