"""dmlframe against the fastest peer, side by side: python benchmarks/speed.py [--all-peers] [workload ...]

Each job runs in turn with its peers, several times, and the best time of each counts. By default a peer is left out
where it is several times slower than another; --all-peers runs them all.
"""

import sys
import warnings

import numpy as np
import workloads
from measuring import best_times
from simulation import markdown
from workloads import WORKLOADS

import dmlframe

CONTENDERS = {
    "small": ["dml_rs", "econml"],
    "binary": ["econml"],
    "p100": ["econml", "dml_rs"],
    "p100_binary": ["econml"],
    "tall": ["econml"],
    "wide": ["econml"],
    "groups": ["dml_rs"],
    "forest": ["dml_rs"],
    "boosting": ["doubleml", "econml"],
}


def compare(name, peers):
    job = WORKLOADS[name]
    frame = job.frame()
    parts = [
        (part["y"].to_numpy(), part["d"].to_numpy(), part.select(job.x).to_numpy())
        for part in frame.partition_by("group")
    ]

    def ours(frame):
        result = frame.dml.fit("y", "d", job.x, learner=job.learner, by="group" if job.groups > 1 else None)
        return result["estimate"].mean(), result["std_error"].mean()

    def theirs(peer):
        return np.mean([getattr(workloads, peer)(job, *part) for part in parts], axis=0)

    as_pandas = frame.to_pandas()
    ours(frame[: 600 * job.groups])
    jobs = {"polars": lambda: ours(frame), "pandas": lambda: ours(as_pandas)}
    times, answers = best_times(jobs | {peer: lambda peer=peer: theirs(peer) for peer in peers})
    peer = min(peers, key=times.get)
    size = f"{job.groups} groups of " * (job.groups > 1) + f"{job.rows:,} × {job.controls:,}"
    estimates = [f"{answers[who][0]:.3f} ({answers[who][1]:.3f})" for who in ("polars", peer)]
    seconds = f"{times['polars']:.3g}", f"{times['pandas']:.3g}", f"{times[peer]:.3g} {peer}"
    return [f"`{name}`", size, *seconds, f"{times[peer] / times['polars']:.1f}×", f"{job.goal}×", *estimates]


def main(arguments):
    warnings.simplefilter("ignore")
    table = []
    for name in [each for each in arguments if each in WORKLOADS] or WORKLOADS:
        everyone = ["doubleml", "econml"] + ["dml_rs"] * (not WORKLOADS[name].binary)
        table.append(compare(name, everyone if "--all-peers" in arguments else CONTENDERS[name]))
    header = [
        "Workload",
        "Size",
        "Polars, s",
        "pandas, s",
        "Fastest peer, s",
        "Ratio",
        "Goal",
        "Estimate",
        "Peer's estimate",
    ]
    print(f"dmlframe {dmlframe.__version__}\n")
    markdown(header, table)


if __name__ == "__main__":
    main(sys.argv[1:])
