"""Coverage of DiD: python -m benchmarks.statistics.did [--draws N] [design ...]"""

import argparse
import warnings
from dataclasses import dataclass, field, replace

import numpy as np
import polars as pl

from benchmarks.simulation import draws
from benchmarks.tables import markdown
from dmlframe.estimands import DiD

NEVER = 99


@dataclass(frozen=True)
class Rollout:
    """Controls move a unit's start and its trend. Effects grow with time, and are larger for early starters."""

    units: int = 400
    periods: int = 5
    starts: tuple = (2, 3, 4, NEVER)
    counts: tuple | None = None  # of each cohort; by default units choose, and the cohorts' shares are random
    controls: int = 3
    confounded: bool = True
    curved: bool = False
    kept: float = 1.0  # the share of the rows that are seen
    people: int = 1  # rows for each unit and period
    together: int = 1  # units in a cluster, which start together and share shocks
    weighted: bool = False
    tails: float = np.inf  # degrees of freedom of the noise
    options: dict = field(default_factory=dict)

    def frame(self, rng):
        clusters, x = self.units // self.together, rng.standard_normal((self.controls, self.units))
        cluster = np.arange(self.units) // self.together
        x = (x + rng.standard_normal((self.controls, clusters))[:, cluster]) / 2**0.5

        def shape(x):
            return np.abs(x[0]) + (x[1] > 0) - 1.3 if self.curved else 0.7 * x[0] + 0.3 * x[1]

        pull = np.bincount(cluster, shape(x)) / self.together * self.confounded
        if self.counts:
            chosen = np.repeat(self.starts, self.counts)[np.argsort(np.argsort(-pull - rng.gumbel(size=clusters)))]
        else:
            slopes = np.linspace(1, 0, len(self.starts))
            chosen = np.take(self.starts, (np.outer(pull, slopes) + rng.gumbel(size=(clusters, len(slopes)))).argmax(1))
        unit, time = np.divmod(np.arange(self.units * self.periods).repeat(self.people), self.periods)
        start, x = chosen[cluster][unit], x[:, unit]
        if self.people > 1:
            x = x + rng.standard_normal(x.shape)
        effect = (time >= start) * (1 + 0.5 * (time - start) + (0 if self.counts else 0.7 * (self.periods - start)))
        noise = rng.standard_t(self.tails, len(unit)) if self.tails < np.inf else rng.standard_normal(len(unit))
        shocks = 0.3 * rng.standard_normal((clusters, self.periods)).cumsum(axis=1)[cluster[unit], time]
        level = rng.standard_normal(self.units)[unit] + (start < NEVER)
        y = effect + level + time * (1 + 0.5 * shape(x) * self.confounded) + shocks + noise
        weight = rng.lognormal(0, 0.6 * self.weighted, self.units)[unit]
        columns = {"unit": unit, "time": time, "cluster": cluster[unit], "start": start, "weight": weight}
        columns |= {"y": y, "d": time >= start, "effect": effect} | {f"x{j}": each for j, each in enumerate(x)}
        return pl.DataFrame(columns).filter(rng.random(len(unit)) < self.kept)

    def truth(self):
        """The mean effect at each event time, and under None over all of them, from a large draw."""
        large = self if self.counts else replace(self, units=1_000_000 // self.periods, people=1)
        dated = (pl.col("time") - pl.col("start")).is_between(-1, 0).sum().over("unit") == 2
        rows = large.frame(np.random.default_rng(0)).filter("d", dated, pl.col("time") < max(self.starts))
        by_event = rows.group_by(pl.col("time") - pl.col("start")).agg(pl.col("effect").mean())
        return dict(by_event.rows()) | {None: rows["effect"].mean()}


CASTLE = Rollout(50, 11, (5, 6, 7, 8, 9, NEVER), (1, 13, 4, 2, 1, 29))
TWO = Rollout(1000, 2, (1, NEVER))
LINEAR = {"learner": "linear"}
DESIGNS = {
    "two periods, curved trend": replace(TWO, curved=True),
    "two periods, curved trend, linear": replace(TWO, curved=True, options=LINEAR),
    "two periods, cross-sections": replace(TWO, units=60, people=15, options=LINEAR),
    "staggered": Rollout(periods=4, starts=(2, 3, NEVER)),
    "staggered, curved trend": Rollout(1000, 3, (1, 2, NEVER), curved=True),
    "unbalanced, long tails": Rollout(kept=0.8, tails=3, options=LINEAR),
    "none never treated": Rollout(starts=(2, 3, 4), options=LINEAR),
    "weights, 40 clusters": Rollout(
        together=10, weighted=True, options=LINEAR | {"cluster": "cluster", "weights": "weight"}
    ),
    "cross-sections of 40 states": Rollout(40, 4, (2, 3, NEVER), people=20, options=LINEAR),
    "small cohorts, no controls": replace(CASTLE, confounded=False, options={"x": []}),
    "small cohorts, weights": replace(CASTLE, confounded=False, weighted=True, options={"x": [], "weights": "weight"}),
    "small cohorts, controls": replace(CASTLE, periods=6, starts=(1, 2, 3, 4, 5, NEVER)),
}


def one(design, truth, rng):
    options = {"x": pl.selectors.starts_with("x"), "n_jobs": 1} | design.options
    analysis = design.frame(rng).dml.analyze("y", "d", estimand=DiD("unit", "time", "event_time"), **options)

    def covers(result):
        rows = result.filter(pl.col("event_time") != -1) if "event_time" in result else result
        events = rows["event_time"].to_list() if "event_time" in rows else [None]
        values = pl.Series([truth.get(event, 0.0) for event in events])
        return events, ((rows["conf_low"] <= values) & (values <= rows["conf_high"])).to_list()

    overall, pre_trend = analysis.tidy(per=None), analysis.glance()["p_pre_trend"][0]
    record = {f"event {event}": each for event, each in zip(*covers(analysis.tidy()), strict=True)}
    record |= {
        "overall": covers(overall)[1][0],
        "error": overall["estimate"][0] - truth[None],
        "std_error": overall["std_error"][0],
    }
    joint = False not in covers(analysis.tidy(joint=True))[1]
    return [record | {"joint": joint, "rejects": None if pre_trend is None else pre_trend < 0.05}]


def coverage(chosen, count):
    table = []
    for name, design in DESIGNS.items():
        if chosen and name not in chosen:
            continue
        truth = design.truth()
        found = draws(f"did {name}", count, lambda rng, design=design, truth=truth: one(design, truth, rng))
        events = found.select(pl.selectors.starts_with("event").mean()).row(0)
        shares = [found["overall"].mean(), min(events), max(events), found["joint"].mean(), found["rejects"].mean()]
        errors = [f"{found['error'].mean():+.3f}", f"{found['error'].std():.3f}", f"{found['std_error'].median():.3f}"]
        table.append(
            [name, *("" if each is None else f"{each:.1%}" for each in shares), *errors, found["overall"].null_count()]
        )
    header = "Design", "Mean effect", "Lowest event time", "Highest", "Joint band", "Pre-trend test rejects"
    markdown([*header, "Bias", "Spread", "Standard error", "No interval"], table)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("designs", nargs="*")
    parser.add_argument("--draws", type=int, default=500)
    arguments = parser.parse_args()
    warnings.simplefilter("ignore")
    coverage(arguments.designs, arguments.draws)
