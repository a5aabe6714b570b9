"""The random designs, each with one of the further estimands that suits it: `question(seed)`."""

from dataclasses import replace
from functools import partial

import numpy as np
import polars as pl
from scipy import special

from benchmarks.statistics.random_designs import MASSES, NODES, Arms, bounded, design, draw_outcome
from dmlframe.estimands import ATE, ATT, QTE, DoseResponse

_DRAWS = 200_000  # outcomes in each arm, from which a true quantile is read


def question(seed):
    """`design(seed)` with other options and truths, and with any columns that those need."""
    drawn, rng = design(seed), np.random.default_rng([seed, 1])
    world, outcome = drawn.world, drawn.factors["outcome"]
    kinds = [missing, *([log_odds] * 2 if outcome == "rare" else [])]
    if isinstance(world.law, Arms):
        kinds += [trimmed, ratio_metric, *([] if outcome == "continuous" else [lift, lift])]
        kinds += [] if outcome == "rare" else [quantile, quantile]
    else:
        kinds += [slope, slope, dose_response, dose_response]
    kind = kinds[rng.integers(len(kinds))]
    columns, options, truths = kind(drawn, world, rng)
    return replace(
        drawn,
        frame=drawn.frame.with_columns(**columns),
        options=drawn.options | options,
        truths=dict(zip(drawn.truths, map(float, truths), strict=True)),
        factors=drawn.factors | {"estimand": kind.__name__},
        facts=drawn.facts | {"ols_is_right": False},
    )


def missing(drawn, world, rng):
    index = rng.uniform(0.7, 2) + rng.uniform(-1, 1, 3) @ np.tanh(
        [world.m[world.sample], world.g[world.sample], world.d]
    )
    seen = pl.Series(rng.logistic(size=len(index)) < index)
    return {"y": pl.when(seen).then("y")}, {"missing": "weight"}, drawn.truths.values()


def means(world):
    return np.array([world.mean(arm) for arm in range(len(world.law.chances))])


def lift(drawn, world, rng):
    every, kind = means(world), [ATE, ATT][rng.integers(2)]
    weights = world.weights * (world.law.chances[1:] if kind is ATT else np.ones_like(every[1:]))
    return {}, {"estimand": kind("lift")}, (weights * every[1:]).sum(axis=1) / (weights @ every[0]) - 1


def ratio_metric(drawn, world, rng):
    rates = np.exp(0.5 * np.tanh(world.g) + 0.2 * world.law.strengths[:, None])
    metric = (means(world) @ world.weights) / ((1 + rates) @ world.weights)
    sessions = 1 + rng.poisson(rates[world.d, world.sample])
    return {"sessions": sessions}, {"estimand": ATE(denominator="sessions")}, metric[1:] - metric[0]


def trimmed(drawn, world, rng):
    """The truth is for the rows whose true propensities pass the bound."""
    every, least = means(world), np.minimum(world.law.chances[1:], world.law.chances[0])
    bound = float(f"{np.quantile(least, rng.uniform(0.03, 0.2), axis=1).min():.2g}")
    truths = np.average(every[1:] - every[0], axis=1, weights=world.weights * (least >= bound))
    return {}, {"estimand": ATE(trim=min(bound, 0.49))}, truths


def quantile(drawn, world, rng):
    share, noise, rows = rng.choice([0.25, 0.5, 0.75, 0.9]), rng.integers(2**31), np.arange(_DRAWS) % len(world.m)

    def outcomes(mean, normal, m):  # one seed, so that every call has the same law of noise
        return draw_outcome(np.random.default_rng(noise), drawn.factors["outcome"], mean, normal, m)

    def of_arm(normal, mean):
        values = outcomes(mean[rows], normal, world.m[rows])
        order = values.argsort()
        return values[order][world.weights[rows][order].cumsum().searchsorted(share * world.weights[rows].sum())]

    true = np.array(list(map(partial(of_arm, rng.standard_normal(_DRAWS)), means(world))))
    y = outcomes(world.mean(world.d, world.sample), world.normal, world.m[world.sample])
    return {"y": y}, {"estimand": QTE([float(share)])}, true[1:] - true[0]


def slope(drawn, world, rng):
    doses = world.law.centre + world.law.noise(NODES)[:, None]
    rises = np.array([world.mean(each + 1e-4) - world.mean(each - 1e-4) for each in doses]) / 2e-4
    return {}, {"estimand": "slope"}, [np.average(MASSES @ rises, weights=world.weights)]


def dose_response(drawn, world, rng):
    dose = float(world.law.centre.mean() + rng.uniform(-0.5, 0.5))
    return {}, {"estimand": DoseResponse([dose])}, [np.average(world.mean(dose), weights=world.weights)]


def log_odds(drawn, world, rng):
    """A new outcome, since the design's own bounds the effect together with the rest of its index."""
    effect = 0 if drawn.factors["effect"] == "none" else rng.uniform(-0.6, 0.6)
    index = (
        special.logit(rng.uniform(0.06, 0.4))
        + bounded(world.g[world.sample], 3)
        + effect * world.law.intensity(world.d)
    )
    truths = effect * world.law.strengths[1:] if isinstance(world.law, Arms) else [effect]
    return {"y": special.ndtr(world.normal) < special.expit(index)}, {"estimand": "log_odds"}, truths
