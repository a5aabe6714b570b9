"""Whole designs drawn at random, each with its true effect: `design(seed)`.

A design is a finite population of controls and weights, a law for the treatment given the controls, and a conditional
mean for the outcome. The truth is a weighted sum over that population, and the data are a sample from it.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import polars as pl
from scipy import optimize, special

from benchmarks.statistics.random_controls import (
    as_number,
    random_function,
    real_sets,
    simulated,
    standard,
    within_budget,
)

# Each class of size: its rows, and its share of the designs.
SIZES = {
    "60 to 199": (60, 199, 0.27),
    "200 to 999": (200, 999, 0.42),
    "1,000 to 10,000": (1000, 10_000, 0.26),
    "over 10,000": (10_001, 50_000, 0.05),
}
# In standard deviations of the outcome's noise. On a log or logit scale, effects are 0.4 times as large.
EFFECTS = {"none": (0, 0), "small": (0.03, 0.2), "medium": (0.2, 0.8), "large": (0.8, 3)}
ARMS = ["control", "a", "b", "c"]
FEWEST_IN_ARM = 15  # expected effective rows or, where whole clusters are treated, clusters
FEWEST_EVENTS = 20
FEWEST_CLUSTERS = 30
NODES, MASSES = special.roots_hermitenorm(32)
MASSES /= MASSES.sum()


class World(NamedTuple):
    """The population's laws and the sample's draws, from which `random_questions.py` works out further truths."""

    law: object
    mean: Callable
    m: np.ndarray
    g: np.ndarray
    weights: np.ndarray
    sample: np.ndarray
    d: np.ndarray
    normal: np.ndarray  # behind the outcome's noise


@dataclass(frozen=True)
class Design:
    """One sample and what is true of its population.

    Attributes:
        frame: The columns `y`, `d` and `x`, and any that `options` names.
        options: The facts that an analyst would pass: `estimand`, and maybe `cluster` and `weights`.
        truths: The target for each arm but the reference, or one under the key None.
        factors: The design's class on each factor.
        facts: Further numbers and labels to slice by.
        treatment_mean: E[d | x] or, with a row for each arm, the chance of that arm.
        outcome_mean: E[y | x] or, with a row for each arm, E[y | x, arm].
    """

    frame: pl.DataFrame
    x: list[str]
    options: dict[str, str]
    truths: dict[str | None, float]
    factors: dict[str, str]
    facts: dict[str, object]
    treatment_mean: np.ndarray
    outcome_mean: np.ndarray
    world: World


@dataclass(frozen=True)
class Population:
    controls: pl.DataFrame
    shared: list[str]  # the controls that are constant within a cluster
    cluster: np.ndarray  # without clusters, each row is its own
    weights: np.ndarray
    sample: np.ndarray  # the rows that are observed
    source: str


def design(seed):
    """The design of this seed, with its sample."""
    rng = np.random.default_rng(seed)
    size = pick(rng, {name: share for name, (_, _, share) in SIZES.items()})
    rows = round(log_uniform(rng, *SIZES[size][:2]))
    clusters = pick(rng, {"none": 0.7, "varies within": 0.17 * (rows >= 120), "set per cluster": 0.13 * (rows >= 200)})
    per_cluster, weighted, real = clusters == "set per cluster", rng.random() < 0.25, rng.random() < 0.35
    fewest = 2 * FEWEST_CLUSTERS if per_cluster else FEWEST_CLUSTERS
    groups = rows if clusters == "none" else round(log_uniform(rng, max(fewest, rows / 200), rows / 3))
    people = population(rng, rows, groups, real, weighted)

    kish = people.weights.mean() ** 2 / (people.weights**2).mean()
    units = groups if per_cluster else rows * kish
    treatment = pick(
        rng,
        {
            "continuous": 0.3,
            "0/1": 0.3 * (units >= 2 * FEWEST_IN_ARM),
            "rare": 0.3 * (units >= FEWEST_IN_ARM / 0.08),
            "multi-arm": 0.17 * (units >= 6 * FEWEST_IN_ARM),
        },
    )
    rare = 0.3 * (rows * kish >= FEWEST_EVENTS / 0.06)
    outcome = pick(rng, {"continuous": 0.45, "skewed": 0.2, "count": 0.2, "rare": rare})
    estimand = "coef" if treatment == "continuous" else pick(rng, {"coef": 0.3, "ate": 0.4, "att": 0.3})
    confounding, shape = str(rng.choice(["unrelated", "alike", "opposed"])), str(rng.choice(["linear", "nonlinear"]))
    effect = pick(rng, {"none": 0.28, "small": 0.24, "medium": 0.24, "large": 0.24})

    curves = 0 if shape == "linear" else int(rng.integers(1, min(2 + units // 150, 6)))
    causes = people.controls.select(people.shared) if per_cluster else people.controls
    m = random_function(rng, causes, curves)
    g = related(rng, m, random_function(rng, people.controls, curves), confounding)
    law = Dose.of(rng, m) if treatment == "continuous" else Arms.of(rng, m, treatment, units)

    slope = rng.choice([-1, 1]) * log_uniform(rng, *EFFECTS[effect]) if effect != "none" else 0.0
    varied = effect != "none" and rng.random() < 0.4
    modifier = np.tanh(g + as_number(rng, people.controls[:, 0])) * rng.uniform(0.3, 1) * varied
    rate = log_uniform(rng, min(max(0.004, FEWEST_EVENTS / (rows * kish)), 0.06), 0.06)
    mean = conditional_mean(rng, outcome, g, slope * (1 + modifier), law, rate)
    truths, treatment_mean, outcome_mean = law.truths(mean, people.weights, estimand)

    # The treatment and the noise are drawn for the sample alone, from normals that a cluster's rows share in part.
    sample = people.sample
    cluster = np.unique(people.cluster[sample], return_inverse=True)[1]
    d = law.draw(sample, correlated(rng, cluster, 1.0 if per_cluster else rng.uniform(0.05, 0.5)))
    world = World(law, mean, m, g, people.weights, sample, d, correlated(rng, cluster, rng.uniform(0.05, 0.4)))
    y = draw_outcome(rng, outcome, mean(d, sample), world.normal, m[sample])
    if treatment == "multi-arm":
        d = pl.Series(ARMS).gather(d).cast(pl.Enum(ARMS[: len(law.chances)]))
    extra = {"cluster": cluster} if clusters != "none" else {}
    extra |= {"weights": people.weights[sample]} if weighted else {}

    count = people.controls.width
    factors = {
        "size": size,
        "treatment": treatment,
        "outcome": outcome,
        "confounding": confounding,
        "shape": shape,
        "controls": "real" if real else "simulated",
        "width": "1 to 4" if count < 5 else "5 to 14" if count < 15 else "15 to 40",
        "estimand": estimand,
        "clusters": clusters,
        "weights": "unequal" if weighted else "none",
        "effect": effect,
    }
    facts = {
        "rows": len(sample),
        "columns": count,
        "groups": groups,
        "source": people.source,
        "varied": bool(varied),
        "ols_is_right": outcome == "continuous" and shape == "linear" and not varied,
    }
    return Design(
        pl.DataFrame({"y": y, "d": d, **extra}).hstack(people.controls[sample]),
        people.controls.columns,
        {"estimand": estimand} | {name: name for name in extra},
        dict(zip(ARMS[1:] if treatment == "multi-arm" else [None], map(float, truths), strict=False)),
        factors,
        facts,
        treatment_mean[..., sample],
        outcome_mean[..., sample],
        world,
    )


def pick(rng, odds):
    return str(rng.choice(list(odds), p=np.array(list(odds.values())) / sum(odds.values())))


def log_uniform(rng, low, high):
    return low * (high / low) ** rng.random()


def bounded(index, most):
    """Close to `index` near zero, and never past ±`most`."""
    return most * np.tanh(index / most)


def correlated(rng, cluster, share):
    """Standard normals, with `share` of their variance common to a cluster."""
    common = rng.standard_normal(cluster.max() + 1)[cluster]
    return share**0.5 * common + (1 - share) ** 0.5 * rng.standard_normal(len(cluster))


def population(rng, rows, groups, real, weighted):
    """A population, and a sample without replacement of `groups` clusters with about `rows` rows in all.

    The sample is at most a quarter of it, so the finite-population correction, which touches only the variance that
    comes from unequal effects, is slight.
    """
    budget = min(rows // 8, 60)
    if real:
        source = str(rng.choice([name for name, data in real_sets().items() if len(data) >= 4 * rows]))
        data = real_sets()[source]
        data = data[rng.choice(len(data), min(len(data), max(10 * rows, 5000)), replace=False)]
        controls = data.select(rng.permutation(data.columns).tolist())
        count = rng.integers(2, data.width + 1)
    else:
        source, count = "simulated", round(log_uniform(rng, 1, min(budget, 40)))
        controls = simulated(rng, max(10 * rows, 5000), count)
    controls = controls.select(within_budget(controls, budget)[:count])

    cluster, shared = np.arange(len(controls)), []
    if groups < rows:
        # Every cluster has a row, and the other rows are shared out unevenly.
        total = round(len(controls) * groups / rows)
        pull = rng.lognormal(0, rng.uniform(0, 0.5), total)
        cluster[total:] = rng.choice(total, len(controls) - total, p=pull / pull.sum())
        shared = within_budget(controls, groups // 10)[: (controls.width + 1) // 2]
        controls = controls.with_columns(pl.col(shared).gather(cluster))
        if not shared:
            shared, controls = ["site"], controls.with_columns(site=rng.standard_normal(total)[cluster])
    sample = np.flatnonzero(np.isin(cluster, rng.choice(cluster.max() + 1, groups, replace=False)))

    weights = np.ones(len(controls))
    if weighted:
        tilt = np.tanh(as_number(rng, controls[:, 0]))
        weights = 100 * np.exp(rng.uniform(0.2, 0.6) * (tilt + rng.standard_normal(len(controls))))
    return Population(controls, shared, cluster, weights, sample, source)


def related(rng, m, other, confounding):
    """A standardised function that is uncorrelated with `m`, or has a correlation of ±0.6 to ±1 with it."""
    apart = standard(other - m * (other @ m) / len(m))
    correlation = {"unrelated": 0, "alike": 1, "opposed": -1}[confounding] * rng.uniform(0.6, 1)
    return standard(correlation * m + (1 - correlation**2) ** 0.5 * apart)


@dataclass(frozen=True)
class Dose:
    """A continuous treatment: its mean plus noise of variance 1, which is lognormal if `skew` is positive."""

    centre: np.ndarray
    skew: float

    @staticmethod
    def of(rng, m):
        return Dose(log_uniform(rng, 0.2, 2) * m, rng.choice([0, 0, 0.5]))

    def noise(self, normal):
        if not self.skew:
            return normal
        return np.expm1(self.skew * normal - self.skew**2 / 2) / np.expm1(self.skew**2) ** 0.5

    def draw(self, rows, normal):
        return self.centre[rows] + self.noise(normal)

    def intensity(self, d):
        return d

    def truths(self, mean, weights, estimand):
        """The partially linear coefficient E[w·v·y] / E[w·v²], by quadrature over the noise v."""
        level, covariance = np.zeros((2, len(weights)))
        central = mean(self.centre)  # taking this off leaves exactly 0 where there is no effect
        for noise, mass in zip(self.noise(NODES), MASSES, strict=True):
            values = mean(self.centre + noise)
            level += mass * values
            covariance += mass * noise * (values - central)
        return [np.average(covariance, weights=weights)], self.centre, level


@dataclass(frozen=True)
class Arms:
    """A treatment with arms 0, 1, ..., from a multinomial logit whose index is bounded so that the arms overlap."""

    chances: np.ndarray  # (arms, rows)
    strengths: np.ndarray  # each arm's multiple of the effect

    @staticmethod
    def of(rng, m, treatment, units):
        least = FEWEST_IN_ARM / units
        if treatment == "multi-arm":
            count = rng.integers(3, 5)
            shares = 1 / 6 + (1 - count / 6) * rng.dirichlet(np.ones(count))
        else:
            low = max(least, 0.01 if treatment == "rare" else 0.15)
            share = log_uniform(rng, low, 0.08) if treatment == "rare" else rng.uniform(low, 1 - low)
            shares = np.array([1 - share, share])
        pulls = np.array([0, 1, *rng.uniform(-0.5, 1, len(shares) - 2)])
        odds = np.exp(np.outer(pulls, bounded(rng.uniform(0.2, 1.2) * m, 2)))
        for _ in range(20):  # scales the odds until each arm has its share
            odds *= (shares / (odds / odds.sum(axis=0)).mean(axis=1))[:, None]
        return Arms(odds / odds.sum(axis=0), np.array([0, 1, *rng.uniform(-1, 1, len(shares) - 2)]))

    def draw(self, rows, normal):
        return (special.ndtr(normal) > self.chances[:-1, rows].cumsum(axis=0)).sum(axis=0)

    def intensity(self, d):
        return self.strengths[d]

    def truths(self, mean, weights, estimand):
        """Each arm against arm 0. `coef` weighs a row by the treatment's variance among those two arms' rows."""
        means = np.array([mean(arm) for arm in range(len(self.chances))])
        reference, treated = self.chances[0], self.chances[1:]
        emphasis = {"ate": np.ones_like(treated), "att": treated, "coef": treated * reference / (treated + reference)}
        return np.average(means[1:] - means[0], axis=1, weights=weights * emphasis[estimand]), self.chances, means


def conditional_mean(rng, outcome, g, slopes, law, rate):
    """`mean(d, rows)` is E[y | x, d]: linear in d, or through a log or logit link on a bounded index."""
    linear = outcome == "continuous"
    base = (log_uniform(rng, 0.3, 3) if linear else rng.uniform(0.2, 0.9)) * g

    def index(d, rows):
        shift = slopes[rows] * law.intensity(d)
        return base[rows] + shift if linear else bounded(base[rows] + 0.4 * shift, 3)

    if outcome == "rare":
        some = np.arange(min(len(g), 5000))
        typical = index(law.draw(some, rng.standard_normal(len(some))), some)
        origin = optimize.brentq(lambda origin: special.expit(origin + typical).mean() - rate, -20, 5)
    else:
        origin = rng.uniform(*{"continuous": (-5, 20), "skewed": (0, 6), "count": (-1, 2)}[outcome])
    link = {"continuous": np.asarray, "rare": special.expit}.get(outcome, np.exp)

    def mean(d, rows=slice(None)):
        return link(origin + index(d, rows))

    return mean


def draw_outcome(rng, outcome, mean, normal, m):
    """Outcomes with exactly this mean, whose noise is a function of the standard `normal`."""
    if outcome == "rare":
        return (special.ndtr(normal) < mean).astype(np.int64)
    if outcome == "continuous":
        spread = np.exp(rng.choice([0, 0.4]) * np.tanh(m))
        tails = np.sqrt(4 / rng.chisquare(6, len(mean))) if rng.random() < 0.3 else 1  # Student's t, of variance 1
        return mean + spread * tails * normal
    sigma = rng.uniform(0.5, 1.3) if outcome == "skewed" else rng.uniform(0, 0.8)
    level = mean * np.exp(sigma * normal - sigma**2 / 2)
    if outcome == "count":
        return rng.poisson(level)
    buys = rng.choice([1, rng.uniform(0.3, 0.8)])
    return level * (rng.random(len(mean)) < buys) / buys
