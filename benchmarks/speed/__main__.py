"""The nine workloads against the fastest peer: python -m benchmarks.speed [--all-peers] [workload ...]

Each job runs in turn with its peers, several times, and the best time of each counts. By default a peer is left out
where it is several times slower than another; --all-peers runs them all.
"""

import sys
import warnings
from functools import partial

import numpy as np

import dmlframe
from benchmarks import peers
from benchmarks.measuring import best_times
from benchmarks.speed.workloads import WORKLOADS
from benchmarks.tables import compared, figure, markdown

CONTENDERS = {
    "small": ["dml-rs", "EconML"],
    "binary": ["EconML"],
    "p100": ["EconML", "dml-rs"],
    "p100_binary": ["EconML"],
    "tall": ["EconML"],
    "wide": ["EconML"],
    "groups": ["dml-rs"],
    "forest": ["dml-rs"],
    "boosting": ["DoubleML", "EconML"],
}


def compare(name, contenders):
    """A row of the table of times, and one of the table of answers."""
    job = WORKLOADS[name]
    frame = job.frame()
    parts = [peers.arrays(part, job.x) for part in frame.partition_by("group")]

    def ours(frame):
        result = frame.dml.fit("y", "d", job.x, learner=job.learner, by="group" if job.groups > 1 else None)
        return result["estimate"].mean(), result["std_error"].mean()

    def theirs(peer):
        return np.mean([peers.COEF[peer](*part, job.learner, job.binary) for part in parts], axis=0)

    ours(frame[: 600 * job.groups])
    jobs = {"Polars": partial(ours, frame), "pandas": partial(ours, frame.to_pandas())}
    times, answers = best_times(jobs | {peer: partial(theirs, peer) for peer in contenders})
    peer = min(contenders, key=times.get)
    size = f"{job.groups} groups of " * (job.groups > 1) + f"{job.rows:,} × {job.controls:,}"
    polars, pandas, other = (figure(times[who]) for who in ("Polars", "pandas", peer))
    return (
        [f"`{name}`", size, polars, pandas, peer, other, compared(times["Polars"], times[peer]), f"{job.goal} times"],
        [f"`{name}`", *(f"{value:.3f}" for who in ("Polars", peer) for value in answers[who])],
    )


def main(arguments):
    warnings.simplefilter("ignore")
    found = []
    for name in [each for each in arguments if each in WORKLOADS] or WORKLOADS:
        everyone = ["DoubleML", "EconML"] + ["dml-rs"] * (not WORKLOADS[name].binary)
        found.append(compare(name, everyone if "--all-peers" in arguments else CONTENDERS[name]))
    times, answers = zip(*found, strict=True)
    print(f"dmlframe {dmlframe.__version__}\n")
    markdown(["Workload", "Size", "Polars, s", "pandas, s", "Fastest peer", "Peer, s", "dmlframe is", "Goal"], times)
    markdown(["Workload", "Estimate", "Standard error", "Peer's estimate", "Peer's standard error"], answers)


if __name__ == "__main__":
    main(sys.argv[1:])
