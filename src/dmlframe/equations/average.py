"""What the estimands that compare arms share: doubly robust signals, and the equation made of them."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from dmlframe.core import samples
from dmlframe.core.arrays import Floats
from dmlframe.core.batches import Batch
from dmlframe.core.errors import DMLError
from dmlframe.design.build import Treatment
from dmlframe.equations.base import Check, Context, Equation, RowValues
from dmlframe.equations.contrasts import Contrast
from dmlframe.equations.leftovers import arm_correlations
from dmlframe.equations.overlap import overlap_checks
from dmlframe.inference.scores import Noise, Root, Terms
from dmlframe.learners.task import Fitted


def treatment_with_arms(context: Context, estimand: str) -> Treatment:
    """The design's one treatment, which must have arms."""
    if len(context.plain.treatments) > 1:
        raise DMLError(f"estimand={estimand!r} with z= takes one treatment.")
    (treatment,) = context.plain.treatments
    if not treatment.arms:
        raise DMLError(
            f"estimand={estimand!r} compares arms, but {treatment.name!r} has more than two values. "
            "Use estimand='coef' for a continuous treatment, or name the untreated arm with reference=."
        )
    return treatment


def potential_outcome(fit: Fitted, contrast: Contrast, side: int, batch: Batch) -> Floats:
    """The doubly robust signal for a target under one arm of a contrast, in the target's own units."""
    weights = contrast.weights(batch)
    return weights.scale * fit.predicted(batch) + weights.arms[side] * fit.residual(batch)


def effect(fits: Sequence[Fitted], contrast: Contrast, batch: Batch) -> Floats:
    """The doubly robust signal for the difference between a contrast's two arms."""
    return potential_outcome(fits[1], contrast, 1, batch) - potential_outcome(fits[0], contrast, 0, batch)


def ones(batch: Batch) -> Floats:
    return samples.ones(batch.size)[None]


def equation(
    context: Context,
    contrast: Contrast,
    fits: Sequence[Fitted],
    terms: Callable[[Batch], Terms],
    leverage: RowValues | None = None,
    offers: Callable[[Root], dict[str, Any]] = lambda root: {},
    sides: tuple[int, ...] = (0, 1),
    untreated: RowValues | None = None,
) -> Equation:
    """The equation of one contrast. `fits` are the outcome's in the `sides` that it weights, or in the first alone."""
    (treatment,), propensity, pair = context.plain.treatments, contrast.propensity, (0, contrast.arm)
    arms, signs = tuple(pair[side] for side in sides), np.array([[-1.0, 1.0] if len(sides) == 2 else [1.0]])

    def in_own_arm(values: Callable[[Fitted, Batch], Floats], batch: Batch) -> Any:
        weights = contrast.weights(batch).arms
        return sum((weights[side] > 0) * values(fit, batch) for side, fit in zip(sides, fits, strict=False))

    def residual(batch: Batch) -> Floats:
        return in_own_arm(Fitted.residual, batch)

    def noise(batch: Batch) -> Noise:
        return Noise(signs @ contrast.weights(batch).arms[list(sides)], residual(batch))

    def effects(batch: Batch) -> Floats:
        if len(sides) == 1:
            return fits[0].predicted(batch)
        return fits[0].residual(batch) - (fits[1].residual(batch) if len(fits) > 1 else 0)

    def every_offer(root: Root, coefficient: int) -> dict[str, Any]:
        optional = {name: each for name, each in (("kept", contrast.kept), ("untreated", untreated)) if each}
        return (
            offers(root)
            | optional
            | {
                "weights": lambda batch: np.array([contrast.weights(batch).focus, *contrast.weights(batch).arms]),
                "arms": propensity.part.titles(pair),
                "members": contrast.members,
                "chances": contrast.chances,
                "bounds": tuple(float(bound[contrast.arm, 0]) for bound in propensity.bounds)
                if propensity.clip
                else (),
                "clipped": propensity.clipped,
                "modelled": sides[: len(fits)],
                "errors": lambda batch: np.array([in_own_arm(Fitted.predicted, batch), residual(batch)]),
            }
        )

    checks = overlap_checks(context.plain, contrast.unbalanced, effects, residual, sides)
    checks += _model_checks(contrast, fits, sides)
    return Equation(
        fits[0].task.target,
        (context.labels(treatment, treatment.contrasts[contrast.arm - 1], per_unit=False),),
        replace(context.scored(terms, leverage=leverage), noise=noise),
        context.folds,
        {"y": fits, "d": propensity.fits},
        arms=arms,
        checks=() if context.census.shortfall(treatment.name, arms) else checks,
        leftovers=partial(
            arm_correlations, context, fits, propensity.fits[min(arms[-1], len(propensity.fits) - 1)], noise
        ),
        offers=every_offer,
        own=contrast.own,
        untreated=untreated,
    )


def _model_checks(contrast: Contrast, fits: Sequence[Fitted], sides: Sequence[int]) -> list[Check]:
    """How far the estimate would move under a rival outcome model, which the interval then allows for.

    Two models that agree on an arm's own rows may part in a tail that only the other arm reaches.
    """
    rivals = [(side, fit.rivals) for side, fit in zip(sides, fits, strict=False) if fit.rivals is not None]

    def summarise(root: Root, batch: Batch) -> Floats:
        focus, scale, arms, _ = contrast.weights(batch)
        return np.array([(batch.weights * (focus * scale - arms[side])) @ apart(batch) for side, apart in rivals])

    def judge(sums: Floats, root: Root, std_error: float) -> tuple[float, None]:
        return float(np.linalg.norm(root.bread[0, 0] * sums)), None

    return [Check(summarise, judge)] if rivals and not contrast.propensity.known else []


def conditional(equation: Equation) -> Equation:
    """The equation for the effect on these very rows: who was drawn adds nothing to its variance."""

    def offers(root: Root, coefficient: int) -> dict[str, Any]:
        return {name: each for name, each in equation.offers(root, coefficient).items() if name != "untreated"}

    return replace(equation, score=replace(equation.score, conditional=True), offers=offers)


def riesz(contrast: Contrast, fits: Sequence[Fitted], root: Root, rows: int) -> RowValues:
    """The `riesz` offer for a difference between two arms, given the outcome's model in each."""
    share = root.sums.jacobian[0, 0] / rows

    def weighted(batch: Batch) -> Floats:
        (first, second), (untreated, treated) = contrast.pair(batch), contrast.members(batch)
        residual = untreated * fits[0].residual(batch) + treated * fits[1].residual(batch)
        kept = (np.ones(batch.size) if contrast.kept is None else contrast.kept(batch)) / share
        focus, expected = (treated * kept, second * kept) if contrast.treated_only else (kept, kept)
        representer = expected * (treated / second - untreated / first)
        moved = focus * expected * (1 / second + 1 / first)
        return np.array([residual, representer, 2 * moved - representer**2, focus - 1, treated, untreated])

    def balanced(batch: Batch) -> Floats:
        """Under absorbed effects the weights balance each level exactly, so ν² needs no debiasing."""
        influence = root.influence(batch)
        assert influence.noise is not None
        representer, residual = rows * influence.noise.loadings[0], influence.noise.residual[0]
        if len(fits) == 1:  # the treated have no model of their own, so the effect stands in for one
            own = influence.residual[0] * root.bread[0, 0] * rows / np.maximum(representer, 1e-300)
            residual = np.where(representer > 0, own, residual)
        return np.array([residual, representer, representer**2, np.zeros(batch.size)])

    return weighted if contrast.strata is None else balanced
