"""What an average effect needs learned: each arm's propensity, and a target's model in each arm."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
from scipy import special

from dmlframe.core.arrays import Floats
from dmlframe.core.batches import Arm, Batch, Features, Target
from dmlframe.design.absorb import Effects, Within
from dmlframe.design.build import Treatment
from dmlframe.equations.base import Context
from dmlframe.equations.contrasts import Contrast
from dmlframe.equations.propensity import propensity_of
from dmlframe.equations.trimming import trimmed
from dmlframe.learners.auto import Auto
from dmlframe.learners.borrowing import Borrowing, Pooled, pools
from dmlframe.learners.steadiness import MOST_ROWS, as_steady_as
from dmlframe.learners.task import Fitted, Known, Sum

_STEADY = 80  # effective rows in an arm, below which one split leaves too much to the seed


def arms_of(part: Treatment) -> list[Arm]:
    """A treatment's arms, with the reference first."""
    tests = [
        (part.targets[0], 0) if part.untreated is None else (part.untreated, 1),
        *((target, 1) for target in part.targets),
    ]
    return [Arm(*test, count, label) for test, count, label in zip(tests, part.counts, part.arms, strict=True)]


@dataclass(frozen=True, eq=False)
class Arms:
    """The arms of a treatment or instrument on one split."""

    context: Context  # on rows that no effects were swept out of
    part: Treatment
    contrasts: Sequence[Contrast]  # of each arm with the first
    strata: Effects | None
    whole: Context  # as it was given, with any effects swept out

    @staticmethod
    def of(
        context: Context, role: str, part: Treatment, treated_only: bool = False, trim: float | str | None = None
    ) -> Arms:
        """Learn the propensities. With few effective rows in an arm, they are averaged over further splits."""
        whole, within, strata = context, context.within, None
        if within is not None:
            controls = context.work.once(("shares", within, part), partial(_with_shares, within, part))
            context = replace(context, design=replace(within.plain, controls=controls), within=None)
            strata = within.effects

        def contrasts() -> list[Contrast]:
            propensity = propensity_of(context, role, part, treated_only)
            untrimmed = [Contrast(propensity, arm, treated_only) for arm in range(1, len(part.arms))]
            kept = [each if trim is None else trimmed(context.design, each, trim) for each in untrimmed]
            return [replace(each, strata=strata, token=object()) for each in kept]

        found = contrasts()
        if context.refold is not None and context.design.rows <= MOST_ROWS:
            totals, squares = context.work.sample.reduce(partial(_weight_sums, found))
            splits = math.ceil(_STEADY * (squares / np.maximum(totals, 1e-300) ** 2).max())
            context = replace(context, fewest_splits=splits)
            found = contrasts() if splits > 1 else found
        return Arms(context, part, found, strata, whole)

    def fits(self, role: str, target: Target, places: Sequence[int] | None = None) -> list[Fitted]:
        """The target's model in each arm, or in some of them."""
        context, arms, offset = self.context, arms_of(self.part), None
        learned, places = target, range(len(arms)) if places is None else places
        if target in context.learned:
            return [context.learned[target][place] for place in places]
        if self.strata is not None and not getattr(context.learners, role).classifies:
            offset = _level_effects(self.strata, self.part, target, context)
            left = target.versions(context.design.batch) - offset
            learned = Target(target.name, lambda batch: left, float(left.mean()))
        fits = context.together([partial(self._fit, role, learned, arm) for arm in places])
        if offset is None:
            return fits
        tasks = [context.task(role, target, arms[place]) for place in places]
        return [
            as_steady_as(fit, Sum(task, [(1.0, fit), (1.0, Known(task, lambda batch: offset))]))
            for task, fit in zip(tasks, fits, strict=True)
        ]

    def _fit(self, role: str, target: Target, place: int) -> Fitted:
        context, arms = self.context, arms_of(self.part)
        arm = arms[place]
        # An arm too small to learn from gets no interval, but it has an estimate.
        if not context.census.arms[self.part.name][place].learnable:
            task = context.task(role, target, arm)
            total, mass = task.sample.reduce(
                lambda batch: (task.weights(batch) @ target.values(batch), task.weights(batch).sum())
            )
            return Known(task, total / mass)
        return context.fit(role, target, arm, Borrowing(tuple(arms)) if self._borrows(role) else None)

    def _borrows(self, role: str) -> bool:
        return isinstance(getattr(self.context.learners, role), Auto) and self.context.score == "auto"

    def rough_fit(self, role: str, target: Target, place: int) -> Fitted:
        """A model that is only to show an arm's noise: the pooled one, if the first arm has already paid for it."""
        arms = tuple(arms_of(self.part))
        own = self.strata is None and target not in self.context.learned
        if own and self._borrows(role) and pools(self.context.task(role, target, arms[0])):
            return self.context.task(role, target, arms[place]).fit(Pooled(arms))
        return self.fits(role, target, [place])[0]


def uptakes_of(arms: Arms, taken: Target) -> list[Fitted]:
    """The chance of taking the treatment in each arm of the instrument. Where none or all do, nothing is learned."""
    offers, context = arms_of(arms.part), arms.context
    takers = context.work.sample.reduce(
        lambda batch: tuple(int(taken.values(batch) @ arm.mask(batch)) for arm in offers)
    )
    known = {
        place: Known(context.task("d", taken, arm), count / arm.rows)
        for place, (arm, count) in enumerate(zip(offers, takers, strict=True))
        if count in (0, arm.rows)
    }
    learned = iter(arms.fits("d", taken, [place for place in range(2) if place not in known]))
    return [known.get(place) or next(learned) for place in range(2)]


def _weight_sums(contrasts: Sequence[Contrast], batch: Batch) -> Floats:
    weights = np.concatenate([contrast.weights(batch).arms for contrast in contrasts]) * batch.weights
    return np.array([weights.sum(axis=1), np.square(weights).sum(axis=1)])


def _with_shares(within: Within, part: Treatment) -> Features:
    """The controls, their unit means, and the share of each arm in the row's level (Arkhangelsky and Imbens 2024)."""
    batch, effects = within.plain.batch, within.effects
    shares = effects.means(np.array([target.values(batch) for target in part.targets]))
    sizes = np.bincount(place := effects.places[effects.finest])[place]
    values = np.concatenate([shares, special.logit((shares * sizes + 0.5) / (sizes + 1))]).round(9)
    names = tuple(f"{target.name}[{kind}]" for kind in ("share", "log odds") for target in part.targets)
    return within.levels().beside(Features.of_numbers(names, values.mean(axis=1), lambda batch: values))


def _level_effects(strata: Effects, part: Treatment, target: Target, context: Context) -> Floats:
    """What the absorbed levels add to a target, beside a constant effect of each arm."""
    batch = context.design.batch
    values = np.array([each.values(batch) for each in (target, *part.targets)])
    swept = strata.sweep_all(values)
    weighted = swept[1:] * batch.weights
    slopes = np.append(1, -np.linalg.lstsq(weighted @ swept[1:].T, weighted @ swept[0], rcond=None)[0])
    return slopes @ (values - swept)
