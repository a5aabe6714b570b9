"""Rows whose outcome is missing (Bia, Huber and Lafférs 2024).

Each outcome is completed: a row gets its prediction g, and one that was observed also gets its residual over its chance
π of being so. Given the treatment and the controls, that has the true outcome's mean if either g or π is right, so any
estimand that needs only this mean can go on as if nothing were missing.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
from scipy import special

from dmlframe.core.arrays import Floats, Mask
from dmlframe.core.batches import Arm, Batch, Features, Target
from dmlframe.core.errors import InapplicableError, listed
from dmlframe.design.limits import FEWEST_IN_ARM, FEWEST_TO_LEARN
from dmlframe.equations.arms import arms_of
from dmlframe.equations.base import Check, Context, Equation, RowValues, treatment_targets
from dmlframe.equations.overlap import NOTED, REFUSED
from dmlframe.equations.regions import region_of
from dmlframe.inference.scores import Noise, Root
from dmlframe.learners.steadiness import as_steady_as
from dmlframe.learners.task import Fitted, Known, Sum

_SLIGHT = 0.05  # a chance of being observed; less where few rows are
_STRONG = 10.0  # the F statistic that a response instrument needs
_CONTROL_FUNCTION = ("chance of response", "inverse Mills ratio")
_STEP = 0.03  # in the chance, over which the outcome's slope in it is taken


@dataclass(frozen=True, eq=False, kw_only=True)
class _Completion(Target):
    original: RowValues

    def recorded(self, batch: Batch) -> Floats:
        return self.original(batch)


@dataclass(frozen=True, eq=False)
class Completed:
    """One outcome, completed."""

    outcome: Target
    controls: Features  # with a response instrument, they hold the chance of being observed too
    models: Sequence[Fitted]  # of the observed rows: one for each arm, or one that sees the treatment
    response: Fitted
    chances: RowValues  # clipped
    rate: float  # the share that is observed


def with_responses(context: Context, equations: Callable[[Context], list[Equation]]) -> list[Equation]:
    """An estimand's equations, for outcomes that may be missing."""
    design = context.plain
    if not design.responses:
        return equations(context)
    if context.within is not None:
        raise InapplicableError(
            f"Missing outcomes cannot be adjusted for within the levels of {listed(context.within.effects.names)}, "
            "which are absorbed. Use missing='drop', for the effect on the rows that have an outcome."
        )
    learners = context.learners.y.identity, context.learners.d.identity

    def completed(target: Target) -> Completed:
        return context.work.once(("completed", target, context.folds, learners), partial(_completed, context, target))

    found = []
    for outcome in design.outcomes:
        targets = {each: completed(each) for each in (outcome, design.denominator) if each and each in design.responses}
        own = _for_outcome(context, outcome, targets)
        for equation in equations(own):
            for place, done in enumerate(targets.values()):
                equation = _checked(own, done, equation) if place else _weighted(own, done, equation)
            found.append(equation)
    return found


def _for_outcome(context: Context, outcome: Target, completed: Mapping[Target, Completed]) -> Context:
    """The context of one outcome, in which it and any denominator are replaced by their completed forms."""
    design = replace(context.design, outcomes=(outcome,))
    if (done := completed.get(outcome)) is not None:
        design = replace(design, outcomes=(done.outcome,))
        if done.controls is not design.controls:
            design = replace(design, controls=done.controls, control_function=_CONTROL_FUNCTION)
            context = replace(context, propensity=None)  # given the chance of being observed, arms are not random
    if design.denominator is not None and design.denominator in completed:
        design = replace(design, denominator=completed[design.denominator].outcome)
    context = replace(context, design=design)
    learned = {each.outcome: _in_arms(context, each) for each in completed.values() if len(each.models) > 1}
    return replace(context, learned=learned)


def _completed(context: Context, outcome: Target) -> Completed:
    """Learn the chance of being observed and the observed rows' outcome, and complete the outcome from the two."""
    design, observed = context.design, context.design.responses[outcome]
    arms, mass = _observed_arms(context, outcome)
    rate, causes = mass / design.rows, context.work.once(("causes", design), partial(_with_causes, context))
    learns = design.rows - sum(arm.rows for arm in arms) >= FEWEST_TO_LEARN
    instrumented = learns and bool(design.schema.roles.response_instrument)

    def chance_from(features: Features) -> Fitted:
        given = replace(context, design=replace(design, controls=features))
        return given.fit("d", observed) if learns else Known(given.task("d", observed), rate)

    def chances(batch: Batch) -> Floats:
        return response.held_out(batch).clip(max(context.clip * min(rate / _SLIGHT, 1), 1e-6), 1)

    response, controls = chance_from(causes), design.controls
    if instrumented:
        without, response = response, chance_from(causes.beside(design.excluded))
        _check_strength(context, without, response)
        controls = _with_chance(context, chances)
    given = replace(design, controls=controls if len(arms) > 1 else causes)
    local = replace(context, design=given, keep_models=instrumented)
    models = context.together([partial(local.fit, "y", outcome, arm) for arm in arms])

    def in_own_arm(values: Callable[[Fitted], Floats], batch: Batch) -> Floats:
        own = design.treatments[0].arm(batch) if len(models) > 1 else 0
        return np.array([values(model) for model in models])[own, np.arange(batch.size)]

    def complete(batch: Batch) -> Floats:
        predicted, seen = in_own_arm(lambda model: model.held_out(batch), batch), observed.values(batch)
        values = predicted + seen / chances(batch) * (outcome.values(batch) - predicted)
        if instrumented:
            # The chance is a regressor that was itself estimated. This term cancels what its error does.
            ends = [(chances(batch) + step).clip(1e-3, 1) for step in (-_STEP, _STEP)]
            low, high = (_with_chance(context, lambda _, end=end: end).block(batch) for end in ends)  # type: ignore[misc]
            rise = in_own_arm(lambda model: model.held_out_at(batch, high) - model.held_out_at(batch, low), batch)
            values -= rise / (ends[1] - ends[0]) * (seen - chances(batch))
        return values[None]

    token = object()
    completed = _Completion(
        **vars(replace(outcome, versions=lambda batch: batch.once(token, complete), binary=False)),
        original=lambda batch: np.where(observed.values(batch), outcome.observed(batch), np.nan),
    )
    return Completed(completed, controls, models, response, chances, rate)


def _observed_arms(context: Context, outcome: Target) -> tuple[list[Arm], float]:
    """The observed rows of each arm of a lone treatment, or else all of them; and their weight."""
    design, observed = context.design, context.design.responses[outcome]
    part, *others = design.treatments
    arms = arms_of(part) if part.arms else []

    def summarise(batch: Batch) -> tuple[Floats, float]:
        members = np.array([np.ones(batch.size), *(arm.mask(batch) for arm in arms)])
        return members @ observed.values(batch), float(batch.weights @ observed.values(batch))

    counts, mass = context.work.sample.reduce(summarise)
    for count, where in zip(counts, ["", *(f" with {part.name!r} = {arm.label}" for arm in arms)], strict=True):
        if count < FEWEST_IN_ARM:
            raise InapplicableError(
                f"Too few rows{where} have a value of {outcome.name!r}: {count:.0f}. At least {FEWEST_IN_ARM} must."
            )
    if not arms or others or design.schema.roles.z:
        return [Arm(observed, 1.0, round(counts[0]), "observed")], mass

    def within(arm: Arm, count: float) -> Arm:
        both = Target(observed.name, lambda batch: observed.versions(batch) * arm.mask(batch), 0.0)
        return Arm(both, 1.0, round(count), arm.label)

    return [within(*pair) for pair in zip(arms, counts[1:], strict=True)], mass


def _with_causes(context: Context) -> Features:
    """The controls, with the treatments and their instruments: all that a missing outcome may depend on."""
    design, targets = context.design, treatment_targets(context.design)
    names, centres = [each.name for each in targets], [each.centre for each in targets]
    causes = design.controls.beside(
        Features.of_numbers(names, centres, lambda batch: [each.values(batch) for each in targets], penalised=False)
    )
    return causes.beside(design.excluded) if design.schema.roles.z else causes


def _with_chance(context: Context, chances: RowValues) -> Features:
    """The controls and the control function. Heckman's ratio is its exact form where errors are normal."""
    names = _CONTROL_FUNCTION[: 2 if context.score == "auto" else 1]

    def values(batch: Batch) -> list[Floats]:
        chance = chances(batch).clip(1e-6, 1 - 1e-6)
        return [chance, np.exp(-(special.ndtri(chance) ** 2) / 2) / math.sqrt(2 * math.pi) / chance][: len(names)]

    return context.design.controls.beside(Features.of_numbers(names, [0.5] * len(names), values, penalised=False))


def _check_strength(context: Context, without: Fitted, response: Fitted) -> None:
    """Refuse an instrument that does not help to predict who is observed: only a model's form would then identify."""

    def summarise(batch: Batch) -> Floats:
        added = (response.held_out(batch) - without.held_out(batch)) * batch.weights
        pulls = added * without.residual(batch)
        return np.array([pulls.sum(), pulls @ (pulls / batch.stands_for)])

    total, squares = context.work.sample.reduce(summarise)
    if (strength := max(total, 0) ** 2 / max(squares, 1e-300)) < _STRONG:
        raise InapplicableError(
            f"response_instrument={context.design.schema.roles.response_instrument[0]!r} hardly predicts whether "
            f"{response.task.target.name} (F = {strength:.1f}, and it needs {_STRONG:g}). Use a stronger one, or "
            "missing='weight' if outcomes are missing at random."
        )


def _in_arms(context: Context, done: Completed) -> list[Fitted]:
    """The arms' models, as fits of the completed outcome, which has the same mean."""
    tasks = [context.task("y", done.outcome, arm) for arm in arms_of(context.design.treatments[0])]
    return [as_steady_as(model, Sum(task, [(1.0, model)])) for task, model in zip(tasks, done.models, strict=True)]


def _weighted(context: Context, done: Completed, equation: Equation) -> Equation:
    """The equation with the response's model, and with its weights among the noise."""
    observed, plain = done.response.task.target, equation.score.noise

    def noise(batch: Batch) -> Noise:
        assert plain is not None
        weights = np.where(observed.values(batch), 1 / done.chances(batch), 1)
        representer, residual = plain(batch)
        return Noise(representer * weights, residual / weights)

    def offers(root: Root, coefficient: int) -> dict[str, Any]:
        found = equation.offers(root, coefficient)
        return found | ({"y_predicted": equation.fits["y"][0].predicted} if "residuals" in found else {})

    checked, fits = _checked(context, done, equation), {**equation.fits, "response": [done.response]}
    return replace(checked, score=replace(equation.score, noise=plain and noise), fits=fits, offers=offers)


def _checked(context: Context, done: Completed, equation: Equation) -> Equation:
    """The equation with a check for rows like none that was observed, and a remark on how many were not."""
    observed, plain = done.response.task.target, equation.score.noise

    def lacking(batch: Batch) -> Mask:
        return done.response.held_out(batch) < min(_SLIGHT, done.rate / 10)

    def summarise(root: Root, batch: Batch) -> Floats:
        seen = batch.weights * observed.values(batch)
        missed = lacking(batch) * (batch.weights - seen / done.chances(batch))
        loadings = root.loadings(batch) if plain is None else root.bread @ plain(batch).representer
        squares = sum(model.task.weights(batch) @ model.residual(batch) ** 2 for model in done.models)
        return np.array(
            [missed @ np.abs(loadings[0]), missed.sum(), batch.weights @ lacking(batch), squares, seen.sum()]
        )

    def judge(sums: Floats, root: Root, std_error: float) -> tuple[float, str | None]:
        """As in `overlap.py`, the outcome of rows that nobody stands for may be off by half its noise."""
        pull, missed, mass, squares, seen = sums
        shift, rows = max(pull, 0) * math.sqrt(squares / seen) / 2, context.design.rows
        if shift <= NOTED * std_error:
            return shift, None
        where = region_of(replace(context.design, controls=done.response.task.features), lacking).words
        cause = (
            f"Next to no rows have a value of {done.outcome.name!r} {where}, which is {mass / rows:.0%} of the rows."
        )
        if shift > REFUSED * std_error and missed > 0.02 * rows:
            raise InapplicableError(f"{cause} The data cannot say what the effect is there. Leave those rows out.")
        return shift, f"{cause} The interval is wider for that."

    remark = f"Adjusted for the {1 - done.rate:.1%} of the rows that have no value of {done.outcome.name!r}."
    own = equation.own._replace(remarks=(*equation.own.remarks, remark))
    return replace(equation, checks=[*equation.checks, Check(summarise, judge)], own=own)
