"""Each row's chance of each arm: known, or learned and clipped."""

from __future__ import annotations

import numbers
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import Any

import numpy as np

from dmlframe.core.arrays import Floats, Mask
from dmlframe.core.batches import Batch, Target
from dmlframe.core.errors import DMLError, InapplicableError, listed, unknown
from dmlframe.core.samples import Keyed
from dmlframe.design.build import Treatment
from dmlframe.design.columns import label_of
from dmlframe.equations.base import Chances, Context, RowValues
from dmlframe.learners.task import Fitted, Known

_RARE = 0.05  # an arm with a smaller share of the rows has bounds smaller in proportion
_MISMATCH = 3.5  # a z statistic
_ROUNDING = 0.021  # by which known chances may miss 1, as three of 0.33 do


@dataclass(frozen=True, eq=False)
class Propensity:
    """The chances of one treatment's or instrument's arms, and the bounds at which they are clipped."""

    part: Treatment
    fits: Sequence[Fitted]  # of the treated arm, or with several, of every arm in order
    clip: float
    token: object = field(default_factory=object)

    @property
    def known(self) -> bool:
        return isinstance(self.fits[0], Known)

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

    @cached_property
    def slight(self) -> Floats:
        """For each arm, the propensity below which it may well have no rows at all."""
        return np.clip(10 / sum(self.part.counts), 0.025, 0.1) * self.rarity

    def clipped(self, batch: Batch) -> Mask:
        return (self.unclipped(batch) != self.values(batch)).any(axis=0) & bool(self.clip)


def _known(context: Context, role: str) -> float | str | Chances | None:
    """With an instrument, that is what was assigned, and the treatment's own propensity is unknown."""
    return None if role == "d" and context.design.schema.roles.z else context.propensity


def assignment(context: Context, role: str, part: Treatment, targets: Sequence[Target]) -> list[Fitted]:
    """Predictions of `targets`, which belong to `part`: learned, unless the caller knows the propensity."""
    known = _known(context, role)
    if known is None:
        return context.together([partial(context.fit, role, target) for target in targets])
    if context.within is not None:
        raise InapplicableError("For estimand='coef', propensity= cannot be combined with absorb=. Leave one out.")
    if not part.arms:
        raise DMLError(f"propensity= is the chance of an arm, but {part.name!r} is continuous.")
    of_each = _of_each_arm(context, part, known) if isinstance(known, Chances) else None
    if of_each is None and known != "constant" and len(part.arms) > 2:
        raise DMLError(
            f"{part.name!r} has {len(part.arms)} arms, so propensity= must be 'constant', or a dict with a share or "
            "a column for each arm."
        )
    if of_each is None and known not in ("constant", 0.5) and not context.design.schema.values[part.name].ordered:
        raise DMLError(
            f"propensity= is the chance of one arm of {part.name!r}, but it is not clear which of "
            f"{listed(part.arms)}. Pass a dict of arm to chance."
        )

    def fit(target: Target) -> Fitted:
        task = context.task(role, target)
        if known == "constant":
            mass, treated = task.sample.reduce(
                lambda batch: (batch.weights.sum(), batch.weights @ target.values(batch))
            )
            return Known(task, treated / mass)
        arm = 0 if target is part.untreated else 1 + part.targets.index(target)
        if of_each is not None:
            fitted = Known(task, lambda batch: of_each(batch)[arm])
        else:
            fitted = Known(task, _given if isinstance(known, str) else known)  # type: ignore[arg-type]
        fitted.notes = _mismatch(fitted, f"{part.name!r} = {part.arms[arm]}")
        return fitted

    return [context.work.once(("known", context.folds, target), partial(fit, target)) for target in targets]


def _of_each_arm(context: Context, part: Treatment, known: Chances) -> RowValues:
    """(arms, rows): the known chances among the arms that these rows have. One arm may be left to take the rest."""
    schema = context.design.schema
    labels = schema.values[part.name].labels if part.name in schema.codes else part.arms

    def place(arm: Any) -> int:
        spellings = [label_of(arm)]
        if isinstance(arm, numbers.Real):
            spellings += [f"{float(arm):g}", *([str(bool(arm))] if arm in (0, 1) else [])]
        if not (found := [labels.index(each) for each in spellings if each in labels]):
            raise unknown(f"arm of {part.name!r} in propensity=:", arm, labels)
        return found[0]

    shares = {place(arm): share for arm, share in known.shares}
    columns = {place(arm): column for arm, column in known.columns}
    if len(rest := [arm for arm in range(len(labels)) if arm not in shares and arm not in columns]) > 1:
        raise DMLError(f"propensity= gives no chance for {listed(labels[arm] for arm in rest)}, arms of {part.name!r}.")

    def every(batch: Batch) -> Floats:
        chances = np.zeros((len(labels), batch.size))
        for arm, share in shares.items():
            chances[arm] = share
        for arm, column in columns.items():
            chances[arm] = _given(batch, column)
        return chances

    def wrong_totals(batch: Batch) -> list[float]:
        total = every(batch).sum(axis=0)
        return total[total > 1 - 1e-9 if rest else np.abs(total - 1) > _ROUNDING][:1].tolist()

    if wrong := context.work.sample.reduce(wrong_totals):
        goal = f"which leaves nothing for {labels[rest[0]]!r}" if rest else "and not to 1"
        raise DMLError(f"The chances in propensity= add up to {wrong[0]:.4g}, {goal}.")

    def present(batch: Batch) -> Floats:
        chances = every(batch)
        chances[rest] = 1 - chances.sum(axis=0)
        chances = chances[[labels.index(arm) for arm in part.arms]]
        return chances / chances.sum(axis=0)

    return present


def _mismatch(known: Fitted, arm: str) -> tuple[str, ...]:
    """A test of the arms' counts against a known propensity: the sample ratio mismatch of an experiment.

    Weights may undo a sampling of the arms or have nothing to do with it, so it must fail both with and without them.
    """
    task = known.task

    def summarise(batch: Batch) -> tuple[Floats, Floats, Keyed | None]:
        chances = known.held_out(batch)
        rows = batch.stands_for
        weights = np.array([rows, batch.weights])
        misses = weights * (task.target.values(batch) - chances)
        sums = np.array([misses.sum(axis=1), weights**2 @ (chances * (1 - chances) / rows)])
        return (
            sums,
            np.array([rows @ chances, rows.sum()]),
            batch.by_cluster(0, misses) if len(batch.clusters) else None,
        )

    (misses, variances), (expected, rows), by_cluster = task.sample.reduce(summarise)
    if by_cluster is not None:
        variances = np.maximum(variances, by_cluster.sums.var(axis=1) * len(by_cluster.ids))
    if (np.abs(misses) < _MISMATCH * np.sqrt(variances)).any():
        return ()
    return (
        f"propensity= says that {expected / rows:.1%} of the rows have {arm}, but "
        f"{(expected + misses[0]) / rows:.1%} do, which is no accident. Check the assignment, and any rows lost.",
    )


def _given(batch: Batch, column: int = 0) -> Floats:
    assert batch.propensity is not None
    return batch.propensity[column]


def propensity_of(context: Context, role: str, part: Treatment, treated_only: bool = False) -> Propensity:
    if not treated_only and context.design.schema.siblings:
        _check_not_exclusive(context, part)
    targets = part.targets if part.untreated is None else (part.untreated, *part.targets)
    clip = context.clip if _known(context, role) is None else 0.0
    return Propensity(part, assignment(context, role, part, targets), clip)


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
