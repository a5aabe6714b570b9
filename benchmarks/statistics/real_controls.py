"""The default on two classic sets of real controls: python -m benchmarks.statistics.real_controls

IHDP is Hill's (2011) study: 747 infants' controls, as the EconML package carries them, with simulated outcomes. NSW is
LaLonde's (1986) test, on Dehejia and Wahba's sample from the causaldata package: the experiment's treated men against
a survey's untreated ones, where the experiment itself says what the answer should be.
"""

import warnings
from functools import partial

import causaldata
import polars as pl
from econml.data.dgps import ihdp_surface_A, ihdp_surface_B

import dmlframe
from benchmarks.simulation import draws, records, summary
from benchmarks.tables import markdown
from dmlframe.estimands import ATT

LEARNERS = ["auto", "linear", "boosting"]


def ihdp(surface, rng):
    y, d, x, effects = surface(int(rng.integers(2**32)))
    frame = pl.DataFrame(x[:, 1:]).with_columns(y=y, d=d)
    result = dmlframe.fit(frame, "y", "d", pl.all(), estimand=ATT(sample=True), learner=LEARNERS, n_jobs=1)
    return records(result, effects[d == 1].mean())


def nsw():
    trial, survey = (
        pl.from_pandas(each.load_pandas().data) for each in (causaldata.nsw_mixtape, causaldata.cps_mixtape)
    )
    x = ["age", "educ", "black", "hisp", "marr", "nodegree", "re74", "re75"]
    mixed = pl.concat([trial.filter(treat=1), survey], how="vertical_relaxed")
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        found = {
            "The experiment, unadjusted": trial.dml.fit("re78", "treat", x, method="unadjusted"),
            "Against the survey, unadjusted": mixed.dml.fit("re78", "treat", x, method="unadjusted"),
        } | {
            f"Against the survey, {each}": mixed.dml.fit("re78", "treat", x, estimand="att", learner=each)
            for each in LEARNERS
        }
    figures = ["estimate", "conf_low", "conf_high"]
    markdown(
        ["Effect on 1978 earnings, $", "Estimate", "From", "To"],
        [[name, *(f"{value:,.0f}" for value in result.select(figures).row(0))] for name, result in found.items()],
    )


def main():
    table = []
    for name, surface in {"A, linear": ihdp_surface_A, "B, exponential": ihdp_surface_B}.items():
        for row in summary(draws(f"ihdp {name[0]}", 200, partial(ihdp, surface)), "learner").to_dicts():
            figures = f"{row['bias']:+.3f}", f"{row['rmse']:.3f}", f"{row['coverage']:.1%}", row["refused"]
            table.append([name, row["learner"], *figures])
    markdown(["IHDP surface", "Learner", "Bias", "RMSE", "Coverage of the sample ATT", "Refused"], table)
    nsw()


if __name__ == "__main__":
    main()
