"""Each row's chance of each arm: known, or learned and clipped."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import NamedTuple

import numpy as np

from dmlframe.arrays import Floats
from dmlframe.batches import Batch, Target
from dmlframe.design import limits
from dmlframe.design.build import Treatment
from dmlframe.errors import DMLError, InapplicableError, listed
from dmlframe.learners.task import Fitted, Known
from dmlframe.models.base import Context

NO_OVERLAP = 0.3  # the share of rows with no counterpart in another arm, past which we refuse
_RARE = 0.05  # an arm with a smaller share of the rows has bounds smaller in proportion


class Overlap(NamedTuple):
    clipped: int
    stranded: float  # weight of the rows of interest that some other arm almost never resembles
    of_interest: float


@dataclass(frozen=True, eq=False)
class Propensity:
    part: Treatment
    fits: Sequence[Fitted]  # of the treated arm, or with several, of every arm in order
    clip: float
    treated_only: bool  # whether only the treated need counterparts
    token: object = field(default_factory=object)

    def unclipped(self, batch: Batch) -> Floats:
        """(arms, rows), the untreated arm first."""
        chances = np.array([fit.held_out(batch) for fit in self.fits])
        if len(chances) == 1:
            return np.concatenate([1 - chances, chances])
        chances = chances.clip(1e-12, 1)
        return chances / chances.sum(axis=0)

    @cached_property
    def rarity(self) -> Floats:
        """For each arm, 1 or less. An arm that is rare everywhere has small propensities, yet overlaps."""
        return np.minimum(np.array(self.part.counts) / sum(self.part.counts) / _RARE, 1)[:, None]

    @cached_property
    def bounds(self) -> tuple[Floats, Floats]:
        """Clipping a rare arm at `clip` would shrink all of its weights, and its standard error with them."""
        low = np.maximum(self.clip * self.rarity, 1e-12)
        return low, 1 - (low[::-1] if len(low) == 2 else np.full_like(low, low.min()))

    def values(self, batch: Batch) -> Floats:
        return batch.once(self.token, lambda batch: self.unclipped(batch).clip(*self.bounds))

    def overlap(self, batch: Batch) -> Overlap:
        chances = self.unclipped(batch)
        clipped = int((chances != self.values(batch)).any(axis=0).sum()) if self.clip else 0
        if isinstance(self.fits[0], Known):
            return Overlap(clipped, 0.0, 1.0)
        lacking = chances < 0.01 * self.rarity
        weights = batch.weights * (self.part.arm(batch) > 0) if self.treated_only else batch.weights
        return Overlap(
            clipped, float(weights @ (lacking[0] if self.treated_only else lacking.any(axis=0))), float(weights.sum())
        )

    def check(self, overlap: Overlap) -> None:
        if (share := overlap.stranded / overlap.of_interest) > NO_OVERLAP:
            who = "treated rows" if self.treated_only else "rows"
            raise InapplicableError(
                f"No overlap in {self.part.name!r}: the controls all but decide it for {share:.0%} of the {who}, "
                "so they have no counterparts. Keep the rows that could go either way, or use estimand='coef'."
            )


def _known(context: Context, role: str) -> float | str | None:
    """With an instrument, that is what was assigned, and the treatment's own propensity is unknown."""
    return None if role == "d" and context.design.schema.roles.z else context.propensity


def assignment(context: Context, role: str, part: Treatment, targets: Sequence[Target]) -> list[Fitted]:
    """Predictions of `targets`, which belong to `part`: learned, unless the caller knows the propensity."""
    known = _known(context, role)
    if known is None:
        return context.together([partial(context.fit, role, target) for target in targets])
    if context.within is not None:
        raise DMLError("propensity= cannot be combined with absorb=.")
    if not part.arms:
        raise DMLError(f"propensity= is the chance of an arm, but {part.name!r} is continuous.")
    if known != "constant" and len(part.arms) > 2:
        raise DMLError(f"{part.name!r} has {len(part.arms)} arms, so propensity= can only be 'constant'.")

    if known not in ("constant", 0.5) and not context.design.schema.values[part.name].ordered:
        raise DMLError(
            f"propensity= is the chance of one arm of {part.name!r}, but it is not clear which of "
            f"{listed(part.arms)}. Make it a Boolean that is true for that arm, and leave out reference=."
        )

    def fit(target: Target) -> Fitted:
        task = context.task(role, target)

        def summarise(batch: Batch) -> Floats:
            stated = 0.0 if known == "constant" else _given(batch) if isinstance(known, str) else known
            return np.array([batch.weights.sum(), batch.weights @ target.values(batch), (batch.weights * stated).sum()])

        total, *sums = task.sample.reduce(summarise)
        share, expected = (value / total for value in sums)
        if known == "constant":
            return Known(task, share)
        fitted, units = Known(task, _given if isinstance(known, str) else known), context.design.cluster_count
        if abs(share - expected) > max(0.05, 5 * np.sqrt(expected * (1 - expected) / (units or task.rows))):
            arm = f"{part.name!r} = {part.arms[1]}"
            fitted.notes = (f"propensity= says that {expected:.0%} of the rows have {arm}, but {share:.0%} do.",)
        return fitted

    return [context.work.once(("known", context.folds, target), partial(fit, target)) for target in targets]


def _given(batch: Batch) -> Floats:
    assert batch.propensity is not None
    return batch.propensity


def propensity_of(context: Context, role: str, part: Treatment, treated_only: bool = False) -> Propensity:
    limits.check_arms(part, part.counts, "rows", limits.FEWEST_IN_ARM_FOR_AVERAGES)
    if not treated_only and context.design.schema.siblings:
        _check_not_exclusive(context, part)
    targets = part.targets if part.untreated is None else (part.untreated, *part.targets)
    clip = context.clip if _known(context, role) is None else 0.0
    return Propensity(part, assignment(context, role, part, targets), clip, treated_only)


def _check_not_exclusive(context: Context, part: Treatment) -> None:
    """The dummies of one treatment's arms, listed as treatments, each leave the other's rows without counterparts."""
    controls = context.design.controls
    layout, siblings = controls.layout, context.design.schema.siblings
    rows = [row for row in range(len(layout.names)) if layout.sources[row] in siblings]

    def summarise(batch: Batch) -> Floats:
        values = controls.block(batch).numbers[rows][:, part.arm(batch) > 0] - layout.centre[rows, None]
        return np.array([(values**power).sum(axis=1) for power in range(3)])

    count, total, squares = context.work.sample.reduce(summarise)
    for row in np.flatnonzero(count * squares - total**2 <= 1e-10 * count * squares):
        raise InapplicableError(
            f"No overlap: {layout.sources[rows[row]]!r} never varies where {part.name!r} is given. "
            "If they are arms of one treatment, make them the levels of one column."
        )
