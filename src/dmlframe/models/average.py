"""Average effects by doubly robust scores: over everyone, over the treated, and over compliers."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from dmlframe.core.arrays import Floats
from dmlframe.core.batches import Batch, Target
from dmlframe.core.errors import DMLError
from dmlframe.design.build import Treatment
from dmlframe.inference.scores import Noise, Terms
from dmlframe.inference.weak import Instrument
from dmlframe.learners.auto import Auto
from dmlframe.learners.task import Fitted, Known
from dmlframe.models.arms import Arms, arms_of
from dmlframe.models.base import Context, Equation
from dmlframe.models.contrasts import Contrast
from dmlframe.models.experiments import adjusted
from dmlframe.models.overlap import Overlap

Leverage = Callable[[Batch], Floats] | None


def potential_outcome(fit: Fitted, contrast: Contrast, side: int, batch: Batch) -> Floats:
    """The doubly robust signal for a target under one arm of a contrast, in the target's own units."""
    target, weights = fit.task.target, contrast.weights(batch)
    return weights.scale * (target.offset + target.scale * fit.held_out(batch)) + weights.arms[side] * fit.residual(
        batch
    )


def _effect(fits: Sequence[Fitted], contrast: Contrast, batch: Batch) -> Floats:
    return potential_outcome(fits[1], contrast, 1, batch) - potential_outcome(fits[0], contrast, 0, batch)


def _discrete(context: Context, estimand: str) -> Treatment:
    if len(context.plain.treatments) > 1:
        raise DMLError(f"estimand={estimand!r} with z= takes one treatment.")
    (treatment,) = context.plain.treatments
    if not treatment.arms:
        raise DMLError(
            f"estimand={estimand!r} compares arms, but {treatment.name!r} has more than two values. "
            "Use estimand='coef' for a dose, or name the untreated arm with reference=."
        )
    return treatment


def _ones(batch: Batch) -> Floats:
    return np.ones((1, batch.size))


def _finished(context: Context, contrast: Contrast, fits: Sequence[Fitted]) -> tuple[Sequence[Fitted], Leverage]:
    """The outcome's fits; in an experiment, the default learner's get a last adjustment, which has a leverage."""
    defaults = context.score == "auto" and isinstance(context.learners.y, Auto) and context.within is None
    return adjusted(context, contrast, fits) if defaults and contrast.propensity.known else (fits, None)


def _equation(
    context: Context,
    treatment: Treatment,
    contrast: Contrast,
    fits: Sequence[Fitted],
    terms: Callable[[Batch], Terms],
    leverage: Leverage = None,
) -> Equation:
    """`fits` are the outcome's in the two arms, or in the reference arm alone."""

    def residual(batch: Batch) -> Floats:
        arms = contrast.weights(batch).arms
        return sum((weights > 0) * fit.residual(batch) for weights, fit in zip(arms, fits, strict=False))  # type: ignore[return-value]

    def noise(batch: Batch) -> Noise:
        return Noise(np.diff(contrast.weights(batch).arms, axis=0), residual(batch))

    def effects(batch: Batch) -> Floats:
        return fits[0].residual(batch) - (fits[1].residual(batch) if len(fits) > 1 else 0)

    propensity = contrast.propensity
    return Equation(
        fits[0].task.target,
        ((treatment.name, treatment.contrasts[contrast.arm - 1]),),
        replace(context.scored(terms, leverage=leverage), noise=noise),
        context.folds,
        {"y": fits, "d": propensity.fits},
        propensity=propensity,
        overlap=None if propensity.known else Overlap(contrast, effects, residual),
        arms=(0, contrast.arm),
    )


def ate(context: Context) -> list[Equation]:
    treatment = _discrete(context, "ate")
    arms = Arms.of(context, "d", treatment)

    def equation(contrast: Contrast, learned: Sequence[Fitted]) -> Equation:
        fits, leverage = _finished(context, contrast, learned)

        def terms(batch: Batch) -> Terms:
            ones = _ones(batch)
            return Terms(_effect(fits, contrast, batch), ones * contrast.weights(batch).scale, ones)

        untreated = partial(potential_outcome, fits[0], contrast, 0)
        return replace(_equation(context, treatment, contrast, fits, terms, leverage), untreated=untreated)

    models = [arms.fits("y", outcome) for outcome in context.plain.outcomes]
    return [equation(contrast, [fits[0], fits[contrast.arm]]) for fits in models for contrast in arms.contrasts]


def att(context: Context) -> list[Equation]:
    treatment = _discrete(context, "att")
    arms = Arms.of(context, "d", treatment, treated_only=True)

    def equation(contrast: Contrast, learned: Fitted) -> Equation:
        (fit,), leverage = _finished(context, contrast, [learned])
        outcome = fit.task.target

        def terms(batch: Batch) -> Terms:
            controls, treated = contrast.weights(batch).arms
            return Terms((treated - controls) * fit.residual(batch), treated[None], _ones(batch))

        def untreated(batch: Batch) -> Floats:
            observed = outcome.offset + outcome.scale * outcome.values(batch)
            return contrast.weights(batch).arms[1] * observed - terms(batch).outcome

        return replace(_equation(context, treatment, contrast, [fit], terms, leverage), untreated=untreated)

    models = [arms.fits("y", outcome, [0])[0] for outcome in context.plain.outcomes]
    return [equation(contrast, fit) for fit in models for contrast in arms.contrasts]


def late(context: Context) -> list[Equation]:
    design, treatment = context.plain, _discrete(context, "late")
    if len(treatment.arms) != 2 or [len(part.arms) for part in design.instruments] != [2]:
        raise DMLError(
            "estimand='late' needs a two-valued treatment and one two-valued instrument. Use estimand='coef'."
        )
    arms, offers = Arms.of(context, "z", design.instruments[0]), arms_of(design.instruments[0])
    (taken,), (contrast,) = treatment.targets, arms.contrasts
    takers = context.work.sample.reduce(
        lambda batch: tuple(int(taken.values(batch) @ arm.mask(batch)) for arm in offers)
    )
    # Where nobody, or everybody, takes the treatment there is nothing to learn.
    known = {
        place: Known(arms.context.task("d", taken, arm), count / arm.rows)
        for place, (arm, count) in enumerate(zip(offers, takers, strict=True))
        if count in (0, arm.rows)
    }
    learned = iter(arms.fits("d", taken, [place for place in range(2) if place not in known]))
    uptakes = [known.get(place) or next(learned) for place in range(2)]

    def equation(outcome: Target) -> Equation:
        fits = arms.fits("y", outcome)

        def terms(batch: Batch) -> Terms:
            return Terms(
                _effect(fits, contrast, batch), _effect(uptakes, contrast, batch)[None] / taken.scale, _ones(batch)
            )

        used = {"y": fits, "d": uptakes, "z": contrast.propensity.fits}
        return replace(_equation(context, treatment, contrast, fits, terms), fits=used, instrument=Instrument())

    return [equation(outcome) for outcome in design.outcomes]
