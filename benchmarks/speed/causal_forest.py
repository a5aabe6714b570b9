"""The causal forest beside grf's and EconML's, on every core: python -m benchmarks.speed.causal_forest

Each runs once, from the raw rows to the effects and intervals of as many new rows.
"""

import argparse
import warnings

from benchmarks import peers
from benchmarks.statistics.causal_forest import figures, nie_and_wager, ours
from benchmarks.tables import side_by_side
from dmlframe.core.workers import usable_cores


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=20_000)
    parser.add_argument("--trees", type=int, default=2000)
    parser.add_argument("--peers", nargs="*", choices=list(peers.FORESTS), default=list(peers.FORESTS))
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    frame, new, truth, _ = nie_and_wager("B", 0, options.rows, 10)
    ours(frame.head(3000), new, 100, None)  # compiles and imports
    times, errors = {}, {}
    for name, forest in ({"dmlframe": ours} | peers.forests(options.peers)).items():
        times[name], bounds = forest(frame, new, options.trees, usable_cores())
        errors[name] = f"{figures(bounds, truth)['rmse']:.3f}"
    title = f"{options.rows:,} rows × 10 controls, with {options.trees:,} trees"
    side_by_side(title, times, {"RMSE": errors}, goal="10 times faster than grf")


if __name__ == "__main__":
    main()
