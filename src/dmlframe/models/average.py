"""Average effects by doubly robust scores: over everyone, over the treated, and over compliers."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial

import numpy as np

from dmlframe.arrays import Floats
from dmlframe.batches import Arm, Batch, Target
from dmlframe.design.build import Treatment
from dmlframe.errors import DMLError
from dmlframe.inference.scores import Terms
from dmlframe.inference.weak import Instrument
from dmlframe.learners.task import Fitted, Known
from dmlframe.models.base import Context, Equation
from dmlframe.models.propensity import Propensity, propensity_of


def arms_of(part: Treatment) -> list[Arm]:
    tests = [
        (part.targets[0], 0) if part.untreated is None else (part.untreated, 1),
        *((target, 1) for target in part.targets),
    ]
    return [Arm(*test, count, label) for test, count, label in zip(tests, part.counts, part.arms, strict=True)]


def potential_outcome(fit: Fitted, propensity: Propensity, arm: int, batch: Batch) -> Floats:
    """The doubly robust signal for a target under one arm, in the target's own units."""
    target, predicted = fit.task.target, fit.held_out(batch)
    assert fit.task.arm is not None
    signal = predicted + fit.task.arm.mask(batch) * (target.values(batch) - predicted) / propensity.values(batch)[arm]
    return target.offset + target.scale * signal


def _discrete(context: Context, estimand: str) -> Treatment:
    if len(context.design.treatments) > 1:
        raise DMLError(f"estimand={estimand!r} with z= takes one treatment.")
    (treatment,) = context.design.treatments
    if not treatment.arms:
        raise DMLError(
            f"estimand={estimand!r} compares arms, but {treatment.name!r} has more than two values. "
            "Use estimand='coef' for a dose, or name the untreated arm with reference=."
        )
    return treatment


def _by_arm(context: Context, role: str, target: Target, arms: Sequence[Arm]) -> list[Fitted]:
    return context.together([partial(context.fit, role, target, arm) for arm in arms])


def _ones(batch: Batch) -> Floats:
    return np.ones((1, batch.size))


def ate(context: Context) -> list[Equation]:
    treatment = _discrete(context, "ate")
    propensity = propensity_of(context, "d", treatment)

    def equation(outcome: Target, fits: Sequence[Fitted], arm: int) -> Equation:
        untreated = partial(potential_outcome, fits[0], propensity, 0)

        def terms(batch: Batch) -> Terms:
            ones = _ones(batch)
            return Terms(potential_outcome(fits[arm], propensity, arm, batch) - untreated(batch), ones, ones)

        labels = ((treatment.name, treatment.contrasts[arm - 1]),)
        used = {"y": [fits[0], fits[arm]], "d": propensity.fits}
        return Equation(outcome, labels, context.scored(terms), context.folds, used, None, propensity, untreated)

    models = {outcome: _by_arm(context, "y", outcome, arms_of(treatment)) for outcome in context.design.outcomes}
    return [equation(outcome, fits, arm) for outcome, fits in models.items() for arm in range(1, len(fits))]


def att(context: Context) -> list[Equation]:
    treatment = _discrete(context, "att")
    propensity, arms = propensity_of(context, "d", treatment, treated_only=True), arms_of(treatment)

    def equation(outcome: Target, arm: int) -> Equation:
        fit = context.fit("y", outcome, arms[0])

        def terms(batch: Batch) -> Terms:
            chances, treated = propensity.values(batch), arms[arm].mask(batch).astype(float)
            balance = treated - arms[0].mask(batch) * chances[arm] / chances[0]
            return Terms(balance * fit.residual(batch), treated[None], _ones(batch))

        def untreated(batch: Batch) -> Floats:
            observed = outcome.offset + outcome.scale * outcome.values(batch)
            return arms[arm].mask(batch) * observed - terms(batch).outcome

        labels = ((treatment.name, treatment.contrasts[arm - 1]),)
        used = {"y": [fit], "d": propensity.fits}
        return Equation(outcome, labels, context.scored(terms), context.folds, used, None, propensity, untreated)

    return [equation(outcome, arm) for outcome in context.design.outcomes for arm in range(1, len(arms))]


def late(context: Context) -> list[Equation]:
    design, treatment = context.design, _discrete(context, "late")
    if len(treatment.arms) != 2 or [len(part.arms) for part in design.instruments] != [2]:
        raise DMLError(
            "estimand='late' needs a two-valued treatment and one two-valued instrument. Use estimand='coef'."
        )
    propensity, arms = propensity_of(context, "z", design.instruments[0]), arms_of(design.instruments[0])
    (taken,) = treatment.targets
    takers = context.work.sample.reduce(lambda batch: tuple(int(taken.values(batch) @ arm.mask(batch)) for arm in arms))

    def uptake(arm: Arm, count: int) -> Fitted:
        """Where nobody, or everybody, takes the treatment there is nothing to learn."""
        return (
            Known(context.task("d", taken, arm), count / arm.rows)
            if count in (0, arm.rows)
            else context.fit("d", taken, arm)
        )

    uptakes = context.together([partial(uptake, arm, count) for arm, count in zip(arms, takers, strict=True)])

    def effect(fits: Sequence[Fitted], batch: Batch) -> Floats:
        return potential_outcome(fits[1], propensity, 1, batch) - potential_outcome(fits[0], propensity, 0, batch)

    def equation(outcome: Target) -> Equation:
        fits = _by_arm(context, "y", outcome, arms)

        def terms(batch: Batch) -> Terms:
            return Terms(effect(fits, batch), effect(uptakes, batch)[None] / taken.scale, _ones(batch))

        labels = ((treatment.name, treatment.contrasts[0]),)
        used = {"y": fits, "d": uptakes, "z": propensity.fits}
        return Equation(outcome, labels, context.scored(terms), context.folds, used, Instrument(), propensity)

    return [equation(outcome) for outcome in design.outcomes]
