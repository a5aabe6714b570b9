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
from dmlframe.design.absorb import within
from dmlframe.design.roles import Name, among, as_list
from dmlframe.effects.questions import answer_each, applicable
from dmlframe.engine.calls import Results
from dmlframe.engine.plan import Request
from dmlframe.engine.rows import Evidence, Row
from dmlframe.inference.sandwich import Influence
from dmlframe.inference.scores import Root, inverse, root_of
from dmlframe.inference.summary import over_repeats
from dmlframe.models.arms import arms_of
from dmlframe.models.base import Context, Equation
from dmlframe.results.tidy import counts, floats, frame, text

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


class Exposure(NamedTuple):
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
    results: Results, cf_y: Any, cf_d: Any, rho: float, benchmark: Any, level: float, gain: str = "predictions"
) -> Any:
    one_of("gain", gain, ("predictions", "losses"))
    check_number("rho", rho, -1, 1)
    scenarios = list(product(_shares("cf_y", cf_y), _shares("cf_d", cf_d)))
    benchmarks = _benchmarks(benchmark, results.plan.roles.x)
    labels = [None] * len(scenarios) + list(benchmarks)

    def objection(request: Request) -> str | None:
        if results.plan.roles.z:
            return "sensitivity bounds the bias from a confounder of d and y, and does not cover a fit with z=."
        if benchmarks and request.method == "unadjusted":
            return "method='unadjusted' uses no controls, so it has none to benchmark against."
        return None

    def work(row: Row, evidence: Evidence) -> tuple[Floats, list[str | None]]:
        scales = [_scale(row, evidence, each.context, each.equation, each.solution.root) for each in evidence.trials]
        exposure = _exposure(row, evidence, scales)
        measured = [_gains(row, evidence, scales, names, gain) for names in benchmarks.values()]
        on_y, on_d, shift = np.array([(*scenario, math.nan) for scenario in scenarios] + measured).T
        value, value_conf = exposure.robustness(rho, level)
        bounds = exposure.bounds(strength(on_y, on_d, rho), level)
        if math.isnan(row.std_error):  # what cannot support an interval cannot support these limits
            value_conf, bounds[2:] = math.nan, np.nan
        same = (np.full(len(labels), each) for each in (value_conf, value, row.estimate))
        poor = 2 * sum(scale.poor for scale in scales) >= len(scales)
        withheld = row.notes[0] if math.isnan(row.std_error) else None
        notes = [_note(withheld, poor, *pair) for pair in zip(on_y, on_d, strict=True)]
        return np.array([on_y, on_d, np.full(len(labels), rho), shift, *same, *bounds]), notes

    rows = applicable(results, objection)
    try:
        answers = answer_each(results, rows, work)
    finally:
        for row in rows:
            if row.evidence is not None:
                row.evidence.prepared.work.memo.clear()
    blank = np.full((len(_NUMBERS), len(labels)), np.nan)
    blank[:2, : len(scenarios)], blank[2] = np.transpose(scenarios), rho
    filled = [(blank, [answer] * len(labels)) if isinstance(answer, str) else answer for answer in answers]
    numbers, notes = np.hstack([values for values, _ in filled]), [note for _, each in filled for note in each]
    if any(_POOR_NOTE in note for note in filter(None, notes)):
        warn(_POOR_NOTE)
    repeated = [row for row in rows for _ in labels]
    columns = [
        counts("n_obs", (row.n_obs for row in repeated)),
        text("note", notes),
        text("benchmark", labels * len(rows)),
    ]
    return frame(results, repeated, [*columns, *map(floats, _NUMBERS, numbers)])


def _note(withheld: str | None, poor: bool, cf_y: float, cf_d: float) -> str | None:
    capped = " and ".join(name for name, share in (("cf_y", cf_y), ("cf_d", cf_d)) if share == _MOST_SHARE)
    return " ".join(filter(None, [withheld, _POOR_NOTE * poor, capped and _CAPPED_NOTE.format(capped)])) or None


def _shares(name: str, given: Any) -> list[float]:
    values = as_list(given)
    if not values:
        raise DMLError(f"{name}= is empty. Pass a share of variance, such as 0.03, or a list of them.")
    for value in values:
        check_number(name, value, 0, 1)
        if value == 1:
            raise DMLError(f"{name}= is a share of variance, and must be below 1.")
    return values


def _benchmarks(given: Any, controls: Sequence[Name]) -> dict[str, list[Name]]:
    """Each item is a control, or a list of controls that stand together. A dict labels them."""
    if isinstance(given, Mapping):
        sets = {str(label): as_list(item) for label, item in given.items()}
    else:
        sets = {" + ".join(map(str, as_list(item))): as_list(item) for item in as_list(given)}
    sets = {label: [among(name, controls) for name in names] for label, names in sets.items()}
    for names in sets.values():
        if not names:
            raise DMLError("benchmark= holds an empty list of controls.")
        for name in names:
            if isinstance(name, pl.Expr):
                raise DMLError("benchmark= takes the names of controls, not selectors.")
            if name not in controls:
                raise unknown("control in benchmark=:", name, controls)
    return sets


def _scale(row: Row, evidence: Evidence, context: Context, equation: Equation, root: Root) -> Scale:
    rows = context.design.rows
    if row.request.estimand == "coef":
        parts = _linear_parts(root, evidence.coefficient, rows)
    else:
        parts = _arm_parts(row, context, equation, root)
    sums = context.work.sample.reduce(lambda batch: parts(batch)[2:] @ batch.weights)
    outcome, debiased, plain, _, *shares = sums / rows
    if not outcome > 0:
        raise DMLError(f"{row.outcome!r} is fitted exactly, which leaves a confounder nothing to explain.")
    # The debiased ν² errs low by the representer's mean squared error, and would pass poor propensities off as a robust
    # result. No true ν² is below that of constant propensities; well below it, the plain mean of squares stands in.
    poor = bool(debiased < _POOR * sum(1 / share for share in shares))
    chosen, representer = (2, plain) if poor and plain > debiased else (1, debiased)

    def scores(batch: Batch) -> Floats:
        values = parts(batch)[2:]
        return np.array([values[0], values[chosen] - 2 * representer * values[3]])

    return Scale(outcome, representer, scores, poor, plain, lambda batch: parts(batch)[:2])


def _linear_parts(root: Root, coefficient: int, rows: int) -> Callable[[Batch], Floats]:
    """For each row: the residual, the representer, the terms of σ² and of the debiased and plain ν², and zero."""
    direction = rows * inverse(root.sums.squares)[coefficient]

    def parts(batch: Batch) -> Floats:
        representer, residual = direction @ root.score.terms(batch).instruments, root.influence(batch).residual[0]
        debiased = 2 * direction[coefficient] - representer**2
        return np.array([residual, representer, residual**2, debiased, representer**2, np.zeros(batch.size)])

    return parts


def _arm_parts(row: Row, context: Context, equation: Equation, root: Root) -> Callable[[Batch], Floats]:
    """The same for two arms. The sixth is the row's relative influence on the share treated, which `att` divides by,
    and the last two say which arm it is in.
    """
    (treatment,), propensity = context.plain.treatments, equation.propensity
    assert propensity is not None
    arm, on_treated = 1 + treatment.contrasts.index(row.contrast), row.request.estimand == "att"
    if context.within is not None:
        return _absorbed_parts(root, context.design.rows, on_treated)
    first, second = arms_of(treatment)[0], arms_of(treatment)[arm]
    # `att` had no need of the treated arm's outcome model, but σ² does.
    fits = [equation.fits["y"][0], context.fit("y", equation.outcome, second) if on_treated else equation.fits["y"][1]]
    share = root.sums.jacobian[0, 0] / context.design.rows

    def parts(batch: Batch) -> Floats:
        chances, untreated, treated = propensity.values(batch), first.mask(batch), second.mask(batch)
        residual = untreated * fits[0].residual(batch) + treated * fits[1].residual(batch)
        focus, expected = (treated / share, chances[arm] / share) if on_treated else (np.ones(batch.size), 1.0)
        representer = expected * (treated / chances[arm] - untreated / chances[0])
        moved = focus * expected * (1 / chances[arm] + 1 / chances[0])
        squared = representer**2
        return np.array(
            [residual, representer, residual**2, 2 * moved - squared, squared, focus - 1, treated, untreated]
        )

    return parts


def _absorbed_parts(root: Root, rows: int, on_treated: bool) -> Callable[[Batch], Floats]:
    """The same under absorbed effects, whose weights balance each level exactly, so that ν² needs no debiasing."""

    def parts(batch: Batch) -> Floats:
        influence = root.influence(batch)
        assert influence.noise is not None
        representer, residual = rows * influence.noise.loadings[0], influence.noise.residual[0]
        if on_treated:  # the treated have no model of their own, so the effect stands in for one
            residual = np.where(
                representer > 0,
                influence.residual[0] * root.bread[0, 0] * rows / np.maximum(representer, 1e-300),
                residual,
            )
        return np.array([residual, representer, residual**2, representer**2, representer**2, np.zeros(batch.size)])

    return parts


def _exposure(row: Row, evidence: Evidence, scales: Sequence[Scale]) -> Exposure:
    design, sandwich, j = evidence.prepared.design, evidence.prepared.sandwich, evidence.coefficient
    roots, rows = [trial.solution.root for trial in evidence.trials], design.rows

    def meat(batch: Batch, root: Root, scale: Scale) -> Any:
        own = root.influence(batch)
        of_size = scale.size * (np.array([0.5 / scale.outcome, 0.5 / scale.representer]) @ scale.scores(batch) - 1)
        loadings = np.array([own.loadings[j], np.full(batch.size, 1 / rows)])
        return sandwich.meat(batch, Influence(loadings, np.array([own.residual[0], of_size]), own.leverage))

    meats = design.sample.reduce(lambda batch: tuple(meat(batch, *pair) for pair in zip(roots, scales, strict=True)))
    covariances = [sandwich.covariance(each, root.parameters) for each, root in zip(meats, roots, strict=True)]
    for covariance, trial in zip(covariances, evidence.trials, strict=True):  # the estimate keeps the fit's own error
        factors = np.sqrt([trial.solution.covariance[j, j] / covariance[0, 0], 1])
        covariance *= np.outer(factors, factors)
    return Exposure(
        np.array(evidence.estimates), np.array([each.size for each in scales]), np.array(covariances), row.dof
    )


def _gains(
    row: Row, evidence: Evidence, scales: Sequence[Scale], names: Sequence[Name], gain: str
) -> tuple[float, ...]:
    """Fit again on the same folds without some controls: what they add to each model, and how the estimate moves."""
    prepared, j, found = evidence.prepared, evidence.coefficient, []
    design, swept = replace(prepared.design, controls=prepared.design.controls.without(names)), None
    design = replace(design, outcomes=tuple(each for each in design.outcomes if each.name == row.outcome))
    absorbed = prepared.within.effects.columns if prepared.within else {}
    if absorbed := {name: levels for name, levels in absorbed.items() if name not in names}:
        swept = within(design, absorbed, prepared.plan.bytes_allowed)
        design = swept.design
    for trial, full in zip(evidence.trials, scales, strict=True):
        context = replace(trial.context, design=design, within=swept)
        equation = next(each for each in row.request.model(context) if (row.term, row.contrast) in each.labels)
        root = root_of(equation.score, design.sample.reduce(equation.score.sums))
        short = _scale(row, evidence, context, equation, root)
        gains = _from_losses(full, short) if gain == "losses" else _from_predictions(context, full, short)
        found.append((*gains.clip(0, _MOST_SHARE), root.estimate[j] - trial.solution.estimate[j]))
    return tuple(map(median, zip(*found, strict=True)))


def _from_predictions(context: Context, full: Scale, short: Scale) -> Floats:
    """The mean squared change in the outcome's predictions and in the representer, relative to σ² and ν².

    These equal the rise in σ² and in ν², since each short function is a projection of the full one. Unlike those
    differences they are never negative, and the shift is minus the mean product of the two changes.
    """
    sums = context.work.sample.reduce(lambda batch: (full.values(batch) - short.values(batch)) ** 2 @ batch.weights)
    return sums / context.design.rows / [full.outcome, short.plain]


def _from_losses(full: Scale, short: Scale) -> Floats:
    """The relative rise in σ² and in ν², as DoubleML measures a benchmark."""
    rise = full.plain / short.plain if full.poor or short.poor else full.representer / short.representer
    return np.array([short.outcome / full.outcome - 1, rise - 1])
