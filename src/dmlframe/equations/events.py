"""Whether an outcome has the events that a log odds ratio needs: two values, enough of each, and no separation."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from dmlframe.core.batches import Batch, Target
from dmlframe.core.errors import InapplicableError
from dmlframe.design.census import counts_of, size_sums
from dmlframe.design.columns import labels_of_pair
from dmlframe.design.limits import FEWEST_CLUSTERS_IN_ARM, FEWEST_IN_ARM, FEWEST_TO_LEARN
from dmlframe.equations.base import Context, treatment_targets


def shortfall_of_events(context: Context, outcome: Target) -> str | None:
    """Why there can be no interval. It raises `InapplicableError` if there can be no estimate either."""
    if not outcome.binary:
        raise InapplicableError(
            f"estimand='log_odds' needs an outcome with two values, and {outcome.name!r} has more. "
            "Make it a Boolean, such as whether it passes a threshold, or use estimand='coef'."
        )
    targets = treatment_targets(context.design)

    def summarise(batch: Batch) -> tuple[Any, ...]:
        sides = outcome.values(batch) == np.arange(2)[:, None]
        doses = np.array([target.values(batch) for target in targets])
        least = [np.where(side, [doses, -doses], np.inf).min(axis=2, initial=np.inf) for side in sides]
        return size_sums(batch, sides.astype(float)), [least]

    sums, least = context.work.sample.reduce(summarise)
    counts = counts_of(*sums)
    where = [f"{outcome.name!r} = {label}" for label in values_of(context, outcome)]
    for count, side in zip(counts, where, strict=True):
        if count.rows < FEWEST_TO_LEARN:
            raise InapplicableError(
                f"Too few rows with {side}: {count.rows}. A log odds ratio needs at least {FEWEST_TO_LEARN}, "
                f"and its interval {FEWEST_IN_ARM}."
            )
    _check_separation(context, targets, where, np.min(least, axis=0))
    for count, side in zip(counts, where, strict=True):
        if reason := context.census.too_few(count, f" with {side}", FEWEST_IN_ARM, FEWEST_CLUSTERS_IN_ARM):
            return reason
    return None


def values_of(context: Context, outcome: Target) -> tuple[str, ...]:
    """The outcome's two values as the caller wrote them, the event last."""
    if (field := context.design.schema.values[outcome.name]).levels is not None:
        return tuple(field.labels)
    return labels_of_pair(outcome.offset, outcome.offset + outcome.scale)


def _check_separation(context: Context, targets: Sequence[Target], where: Sequence[str], least: Any) -> None:
    """Refuse a treatment whose values among the events all lie on one side of those among the other rows.

    `least` holds, for each value of the outcome, the least of each treatment and of its negative.
    """
    low, high = least[:, 0], -least[:, 1]
    for place in np.flatnonzero(high.min(axis=0) <= low.max(axis=0)).tolist():
        target = targets[place]
        cause = f"{target.name!r} separates the rows with {where[0]} from those with {where[1]}"
        if target.binary:
            part = next(each for each in context.design.treatments if target in each.targets)
            side = int(low[1, place] == high[1, place])
            arm, arms = part.titles([1 + part.targets.index(target)])[0], ("No", "Every")
            cause = f"{arms[int(low[side, place])]} row with {where[side]} has {arm}"
        raise InapplicableError(
            f"{cause}, so the log odds ratio is infinite. Estimate a difference in chances, with estimand='coef'."
        )
