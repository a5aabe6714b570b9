"""Bounds on the bias from an unobserved confounder (Chernozhukov, Cinelli, Newey, Sharma and Syrgkanis).

|bias| ≤ |ρ|·√(cf_y·cf_d/(1 − cf_d))·σν, where σ² is the outcome's residual variance and ν² the second moment of the
Riesz representer. Two passes give σν and its covariance with the estimate. Any number of scenarios is then arithmetic.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from itertools import product
from statistics import median
from typing import Any, NamedTuple

import numpy as np
import polars as pl
from scipy import special

from dmlframe.core.arrays import Floats
from dmlframe.core.batches import Batch
from dmlframe.core.errors import DMLError, check_number, one_of, unknown, warn
from dmlframe.design.computed import inputs_of
from dmlframe.design.formulas import Formula
from dmlframe.design.roles import Name, among, as_list
from dmlframe.design.selection import Chooser, is_selector
from dmlframe.effects.questions import answer_each, applicable, check_not_wild
from dmlframe.inference.sandwich import Influence
from dmlframe.inference.scores import Root
from dmlframe.inference.summary import over_repeats
from dmlframe.planning.requests import Request
from dmlframe.results.tidy import counts, floats, frame, text
from dmlframe.results.values import Estimate, Evidence, Repeat, Results

Refit = Callable[[Results, Sequence[Name]], list[Estimate]]  # the same rows, fitted without some controls
_MOST_SHARE = 1 - 1e-9
_POOR = 0.9  # of the ν² of constant propensities
_POOR_NOTE = (
    "The propensities do worse than a constant, so the sensitivity bounds and robustness values are rough. "
    "Try another learner for the treatment, or a larger clip=."
)
_CAPPED_NOTE = "This benchmark is off the scale, so the bounds do not measure it: {} capped at 1."
_NUMBERS = (
    *("cf_y", "cf_d", "rho", "shift", "robustness_value_conf", "robustness_value"),
    *("estimate", "bound_low", "bound_high", "conf_low", "conf_high"),
)


class Scale(NamedTuple):
    """σ² and ν², and the (2, rows) scores whose means they are."""

    outcome: float
    representer: float
    scores: Callable[[Batch], Floats]
    poor: bool  # whether the debiased ν² came out lower than it can be
    plain: float  # the mean of the squared representer
    values: Callable[[Batch], Floats]  # (2, rows): the outcome's residual and the representer

    @property
    def size(self) -> float:
        return math.sqrt(self.outcome * self.representer)


class BiasBound(NamedTuple):
    """All that the bounds of one result row need, with an entry for each repeat."""

    estimates: Floats
    sizes: Floats  # σν
    covariances: Floats  # (repeats, 2, 2), of the estimate and σν
    dof: float

    def bounds(self, strengths: Floats, level: float) -> Floats:
        """(4, strengths): the low and high bound, and a one-sided confidence limit for each."""
        (own, cross), (_, other) = self.covariances.transpose(1, 2, 0)[..., None]
        bounds, limits = [], []
        for sign in (-1, 1):
            signed = sign * strengths
            errors = np.sqrt(np.maximum(own + 2 * signed * cross + signed**2 * other, 0))
            bound, error = over_repeats(self.estimates[:, None] + signed * self.sizes[:, None], errors)
            bounds.append(bound)
            limits.append(bound + sign * special.stdtrit(self.dof, level) * error)
        return np.array(bounds + limits)

    def robustness(self, rho: float, level: float) -> tuple[float, float]:
        """The least cf_y = cf_d at which the bounds, and then their confidence limits, take in zero."""
        shares = []
        for pair in (slice(0, 2), slice(2, 4)):
            low, high = 0.0, _MOST_SHARE
            for _ in range(8):  # each round narrows the range 64-fold
                grid = np.linspace(low, high, 65)
                below, above = self.bounds(strength(grid, grid, rho), level)[pair]
                first = int(np.append((below <= 0) & (above >= 0), True).argmax())
                low, high = grid[max(first - 1, 0)], grid[min(first, 64)]
            shares.append(1.0 if high == _MOST_SHARE else float(high))
        return shares[0], shares[1]


def strength(cf_y: Floats, cf_d: Floats, rho: float) -> Floats:
    return abs(rho) * np.sqrt(cf_y * cf_d / (1 - cf_d))


def sensitivity(
    results: Results,
    refit: Refit,
    cf_y: Any,
    cf_d: Any,
    rho: float,
    benchmark: Any,
    level: float,
    gain: str,
    times: Any,
) -> Any:
    """The table of `Analysis.sensitivity`."""
    one_of("gain", gain, ("predictions", "losses"))
    check_number("rho", rho, -1, 1)
    scenarios = list(product(_shares("cf_y", cf_y), _shares("cf_d", cf_d)))
    benchmarks = _benchmarks(benchmark, results)
    multiples = _multiples(times, bool(benchmarks))
    labels = [None] * len(scenarios) + [label for label in benchmarks for _ in multiples]
    factors = np.array([math.nan] * len(scenarios) + multiples * len(benchmarks))

    def work(row: Estimate, evidence: Evidence) -> tuple[Floats, list[str | None]]:
        scales = [_scale(row, evidence, each) for each in evidence.repeats]
        bias = _bias(row, evidence, scales)
        gains = [_gains(evidence, scales, short[_identity(row)], gain) for short in shorts]
        # A gain is relative to the variance that the full fit leaves, so k times it is the share of a confounder that
        # explains k times as much.
        measured = [(k * on_y, k * on_d, shift) for on_y, on_d, shift in gains for k in multiples]
        wanted = np.array([(*scenario, math.nan) for scenario in scenarios] + measured).T
        (on_y, on_d), shift = wanted[:2].clip(0, _MOST_SHARE), wanted[2]
        value, value_conf = bias.robustness(rho, level)
        bounds = bias.bounds(strength(on_y, on_d, rho), level)
        if math.isnan(row.std_error):  # what cannot support an interval cannot support these limits
            value_conf, bounds[2:] = math.nan, np.nan
        same = (np.full(len(labels), each) for each in (value_conf, value, row.estimate))
        poor = 2 * sum(scale.poor for scale in scales) >= len(scales)
        withheld = row.notes[0] if math.isnan(row.std_error) else None
        notes = [_note(withheld, poor, *each) for each in zip(*wanted[:2], factors, strict=True)]
        return np.array([on_y, on_d, np.full(len(labels), rho), shift, *same, *bounds]), notes

    rows = answerable(results, bool(benchmarks))
    shorts = [{_identity(row): row for row in refit(results, names)} for names in benchmarks.values()]
    answers = answer_each(results, rows, work)
    blank = np.full((len(_NUMBERS), len(labels)), np.nan)
    blank[:2, : len(scenarios)], blank[2] = np.transpose(scenarios), rho
    filled = [(blank, [answer] * len(labels)) if isinstance(answer, str) else answer for answer in answers]
    numbers, notes = np.hstack([values for values, _ in filled]), [note for _, each in filled for note in each]
    if any(_POOR_NOTE in note for note in filter(None, notes)):
        warn(_POOR_NOTE)
    repeated = [row for row in rows for _ in labels]
    columns = [counts("n_obs", (row.n_obs for row in repeated)), text("note", notes)]
    columns += [text("benchmark", labels * len(rows)), floats("times", np.tile(factors, len(rows)))]
    return frame(results, repeated, [*columns, *map(floats, _NUMBERS, numbers)])


def answerable(results: Results, benchmarked: bool) -> list[Estimate]:
    """The rows that have bounds."""

    def objection(request: Request) -> str | None:
        if results.plan.roles.z:
            return "sensitivity bounds the bias from a confounder of d and y, and does not cover a fit with z=."
        if benchmarked and request.method == "unadjusted":
            return "method='unadjusted' uses no controls, so it has none to benchmark against."
        return None

    check_not_wild(results, "sensitivity")
    return applicable(results, "sensitivity", objection)


def _note(withheld: str | None, poor: bool, cf_y: float, cf_d: float, times: float) -> str | None:
    capped = " and ".join(name for name, share in (("cf_y", cf_y), ("cf_d", cf_d)) if share >= _MOST_SHARE)
    notes = [withheld, _POOR_NOTE if poor else None, capped and _CAPPED_NOTE.format(capped)]
    if capped and times > 0:
        notes.append(f"No confounder can be more than {times / max(cf_y, cf_d):.3g} times as strong as it.")
    return " ".join(filter(None, notes)) or None


def _multiples(given: Any, benchmarked: bool) -> list[float]:
    if not (values := as_list(given)):
        raise DMLError("times= is empty. Pass a multiple of the benchmark, such as 2, or a list of them.")
    for value in values:
        check_number("times", value, 0)
    if not benchmarked and values != [1]:
        raise DMLError("times= multiplies a benchmark, and there is none. Name a control in benchmark=.")
    return list(dict.fromkeys(map(float, values)))


def _shares(name: str, given: Any) -> list[float]:
    values = as_list(given)
    if not values:
        raise DMLError(f"{name}= is empty. Pass a share of variance, such as 0.03, or a list of them.")
    for value in values:
        check_number(name, value, 0, 1)
        if value == 1:
            raise DMLError(f"{name}= is a share of variance, and must be below 1.")
    return values


def _benchmarks(given: Any, results: Results) -> dict[str, list[Name]]:
    """The controls that each benchmark leaves out, by its label. An item may be a list whose members stand together."""
    controls, chooser = results.plan.roles.x, Chooser(results.source, results.plan.roles.x)

    def named(item: Any) -> list[Name]:
        if is_selector(item):
            raise DMLError("benchmark= takes the names of controls, not selectors.")
        if isinstance(item, (pl.Expr, Formula)):
            return chooser.expanded(item, "x")
        return [item if item in inputs_of(controls) else among(item, controls)]

    found = {}
    for label, items in given.items() if isinstance(given, Mapping) else ((None, each) for each in as_list(given)):
        if not (names := [name for item in chooser.items(items, "benchmark") for name in named(item)]):
            raise DMLError("benchmark= holds an empty list of controls.")
        for name in names:
            if name not in (*controls, *inputs_of(controls)):
                raise unknown("control in benchmark=:", name, controls)
        # A column goes with every term that reads it, or its square would stand in for it.
        left_out = [each for each in controls if {each, *inputs_of([each])} & set(names)]
        found[" + ".join(map(str, names)) if label is None else str(label)] = left_out
    return found


def _scale(row: Estimate, evidence: Evidence, repeat: Repeat) -> Scale:
    """σ² and ν² in one repeat."""
    rows, riesz = repeat.sandwich.rows, repeat.offers[evidence.coefficient]["riesz"]
    if isinstance(riesz, DMLError):
        raise riesz

    def parts(batch: Batch) -> Floats:
        residual, representer, debiased, *rest = riesz(batch)
        return np.array([residual**2, debiased, representer**2, *rest])

    outcome, debiased, plain, _, *shares = evidence.rows.reduce(lambda batch: parts(batch) @ batch.weights) / rows
    if not outcome > 0:
        raise DMLError(f"{row.outcome!r} is fitted exactly, which leaves a confounder nothing to explain.")
    # The debiased ν² errs low by the representer's mean squared error, and would pass poor propensities off as a robust
    # result. No true ν² is below that of constant propensities; well below it, the plain mean of squares stands in.
    poor = bool(debiased < _POOR * sum(1 / share for share in shares))
    chosen, representer = (2, plain) if poor and plain > debiased else (1, debiased)

    def scores(batch: Batch) -> Floats:
        values = parts(batch)
        return np.array([values[0], values[chosen] - 2 * representer * values[3]])

    return Scale(outcome, representer, scores, poor, plain, lambda batch: riesz(batch)[:2])


def _bias(row: Estimate, evidence: Evidence, scales: Sequence[Scale]) -> BiasBound:
    """σν, and its covariance with the estimate, in each repeat."""
    j, roots = evidence.coefficient, [each.solution.root for each in evidence.repeats]
    sandwich = replace(evidence.repeats[0].sandwich, inflation=1.0)

    def meat(batch: Batch, root: Root, scale: Scale) -> Any:
        own = root.influence(batch)
        of_size = scale.size * (np.array([0.5 / scale.outcome, 0.5 / scale.representer]) @ scale.scores(batch) - 1)
        loadings = np.array([own.loadings[j], np.full(batch.size, 1 / sandwich.rows)])
        return sandwich.meat(batch, Influence(loadings, np.array([own.residual[0], of_size]), own.leverage))

    meats = evidence.rows.reduce(lambda batch: tuple(meat(batch, *pair) for pair in zip(roots, scales, strict=True)))
    covariances = [sandwich.covariance(each, root.parameters) for each, root in zip(meats, roots, strict=True)]
    for covariance, repeat in zip(covariances, evidence.repeats, strict=True):  # the estimate keeps the fit's error
        factors = np.sqrt([repeat.solution.covariance[j, j] / covariance[0, 0], 1])
        covariance *= np.outer(factors, factors)
    sizes = np.array([each.size for each in scales])
    return BiasBound(np.array(evidence.estimates), sizes, np.array(covariances), row.dof)


def _identity(row: Estimate) -> tuple[Any, ...]:
    return row.group, row.request.labels, row.outcome, *row.labels.values()


def _gains(evidence: Evidence, scales: Sequence[Scale], short: Estimate, gain: str) -> tuple[float, ...]:
    """What some controls add to each model and how they move the estimate, given the `short` fit without them."""
    if short.evidence is None or len(short.evidence.repeats) != len(scales):
        raise DMLError(f"There is no estimate without the benchmark's controls. {short.note}")
    j, found = evidence.coefficient, []
    for repeat, other, full in zip(evidence.repeats, short.evidence.repeats, scales, strict=True):
        less = _scale(short, short.evidence, other)
        gains = _from_losses(full, less) if gain == "losses" else _from_predictions(evidence, full, less)
        found.append((*gains.clip(0), other.solution.estimate[j] - repeat.solution.estimate[j]))
    return tuple(map(median, zip(*found, strict=True)))


def _from_predictions(evidence: Evidence, full: Scale, short: Scale) -> Floats:
    """The mean squared change in the outcome's predictions and in the representer, relative to σ² and ν².

    These equal the rise in σ² and in ν², since each short function is a projection of the full one. Unlike those
    differences they are never negative, and the shift is minus the mean product of the two changes.
    """
    sums = evidence.rows.reduce(lambda batch: (full.values(batch) - short.values(batch)) ** 2 @ batch.weights)
    return sums / evidence.repeats[0].sandwich.rows / [full.outcome, short.plain]


def _from_losses(full: Scale, short: Scale) -> Floats:
    """The relative rise in σ² and in ν², as DoubleML measures a benchmark."""
    rise = full.plain / short.plain if full.poor or short.poor else full.representer / short.representer
    return np.array([short.outcome / full.outcome - 1, rise - 1])
