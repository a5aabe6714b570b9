"""Whether an outcome has the events that a log odds ratio needs: two values, enough of each, and no separation."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from dmlframe.core.batches import Batch, Target
from dmlframe.core.errors import InapplicableError
from dmlframe.design.limits import FEWEST_CLUSTERS_IN_ARM, FEWEST_IN_ARM
from dmlframe.equations.base import Context, treatment_targets

_FEWEST_TO_LEARN = 5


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
        sums = np.array([batch.stands_for, batch.weights, batch.weights**2 / batch.stands_for]) @ sides.T
        return sums, [least], tuple(batch.by_cluster(way, 1.0 * sides) for way in range(len(batch.clusters)))

    (rows, mass, squares), least, clusters = context.work.sample.reduce(summarise)
    where = [f"{outcome.name!r} = {label}" for label in values_of(context, outcome)]
    for count, side in zip(rows, where, strict=True):
        if count < _FEWEST_TO_LEARN:
            raise InapplicableError(
                f"Too few rows with {side}: {count:.0f}. A log odds ratio needs at least {_FEWEST_TO_LEARN}, "
                f"and its interval {FEWEST_IN_ARM}."
            )
    _check_overlap(context, targets, where, np.min(least, axis=0))
    for place, side in enumerate(where):
        if rows[place] < FEWEST_IN_ARM:
            return f"Too few rows with {side}: {rows[place]:.0f}. An interval needs at least {FEWEST_IN_ARM}."
        if (effective := mass[place] ** 2 / squares[place]) < FEWEST_IN_ARM * (1 - 1e-9):
            return (
                f"Too few rows with {side} carry the weight: the {rows[place]:,.0f} count as {effective:.1f} equal "
                f"ones, and an interval needs {FEWEST_IN_ARM}. Trim the largest weights."
            )
        for name, keyed in zip(context.design.cluster_names, clusters, strict=True):
            if (count := np.count_nonzero(keyed.sums[place])) < FEWEST_CLUSTERS_IN_ARM:
                return (
                    f"Too few clusters of {name} with {side}: {count}. "
                    f"An interval needs at least {FEWEST_CLUSTERS_IN_ARM}."
                )
    return None


def values_of(context: Context, outcome: Target) -> tuple[str, ...]:
    """The outcome's two values as the caller wrote them, the event last."""
    if (field := context.design.schema.values[outcome.name]).levels is not None:
        return tuple(field.labels)
    return f"{outcome.offset:g}", f"{outcome.offset + outcome.scale:g}"


def _check_overlap(context: Context, targets: Sequence[Target], where: Sequence[str], least: Any) -> None:
    """`least` holds, for each value of the outcome, the least of each treatment and of its negative."""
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
