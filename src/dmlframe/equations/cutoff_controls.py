"""What the controls predict near a cutoff, which is taken off an outcome to quieten it (Noack, Olma and Rothe 2024).

Both sides lose the same function of the controls. So the jump stays what it was, however poor that function is, as
long as the controls themselves do not jump.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np
from scipy import special

from dmlframe.core.arrays import Floats, Ints
from dmlframe.core.batches import Arm, Batch, Block, Features, Target
from dmlframe.core.errors import listed
from dmlframe.design.build import Design
from dmlframe.design.roles import Name
from dmlframe.equations.bandwidths import rule_of_thumb
from dmlframe.equations.base import Context, Nuisance
from dmlframe.equations.cutoff import Cutoff
from dmlframe.equations.local_polynomial import Polynomial

_WIDER = 1.5  # than the rule of thumb, which is about where the bias is estimated
_ROWS_TO_LEARN = 100  # on each side, if it has them
_FEWEST_TO_TRAIN = 10
_MOST_SLOPE = 2.0
_FALSE_ALARM = 1e-4  # the chance of taking any sound control for one that jumps
_MOST_LEVELS = 50  # of a category, that are tested for a jump
_AT_ONCE = 32  # controls, which bounds the memory of that test


@dataclass(frozen=True, eq=False)
class Adjustment:
    """Takes what the controls predict near the cutoff off an outcome or a treatment."""

    context: Context  # whose design has only the controls that may be used
    cutoff: Cutoff
    trends: list[Polynomial]  # of each side, on the rows that the learners see
    near: Arm
    alerts: tuple[str, ...]

    @staticmethod
    def of(context: Context, cutoff: Cutoff, bandwidth: float | None) -> Adjustment:
        design, sides = context.design, cutoff.sides
        reach = bandwidth or _WIDER * rule_of_thumb(sides)
        trends = [side.fit(max(reach, 1.01 * side.distance[:_ROWS_TO_LEARN][-1]), 2) for side in sides]
        controls = design.controls.without({cutoff.axis.name, *design.schema.siblings})
        if len(controls.layout.sources) == len(design.controls.layout.sources):
            controls = design.controls  # whose blocks need no copy
        alerts: tuple[str, ...] = ()
        if jumping := _jumping(design, controls, trends):
            controls = controls.without(jumping)
            alerts = (
                f"Controls that jump at the cutoff were left out: {listed(jumping)}. If they were fixed before "
                "treatment, the two sides are not alike, and the design itself is in doubt.",
            )
        inside = _target("near", cutoff.placed([np.ones(trend.rows) for trend in trends]))
        near = Arm(inside, 1.0, sum(trend.rows for trend in trends), "near the cutoff")
        return Adjustment(replace(context, design=replace(design, controls=controls)), cutoff, trends, near, alerts)

    def adjusted(self, role: str, target: Target, values: list[Floats]) -> tuple[list[Floats], list[Nuisance]]:
        """A target's values on each side less their cross-fitted prediction, and the summary of any fit."""
        context, near = self.context, [each[: trend.rows] for trend, each in zip(self.trends, values, strict=True)]
        if not any(np.ptp(each) for each in near) or not self._learnable():
            return values, []
        errors = [trend.errors(each) for trend, each in zip(self.trends, near, strict=True)]
        # A learner would spend itself on the trend and the jump, so it gets what they leave, unless it needs classes.
        if not getattr(context.learners, role).classifies:
            target = _target(target.name, self.cutoff.placed(errors))
        fit = context.fit(role, target, self.near)
        predicted = self.cutoff.divided(context.design.joined(fit.predicted))
        seen = np.concatenate([each[: trend.rows] for trend, each in zip(self.trends, predicted, strict=True)])
        slope, centre = self._slope(errors, predicted), seen.mean()
        # Far rows only help to choose the bandwidths, and a learner's extrapolation to them could be wild.
        shifts = [slope * (each.clip(seen.min(), seen.max()) - centre) for each in predicted]
        summary = Nuisance.measured(fit)
        return [own - shift for own, shift in zip(values, shifts, strict=True)], [summary]

    def _learnable(self) -> bool:
        """Whether there are controls, and rows near the cutoff for every fold to train on."""
        design, folds = self.context.design, self.context.folds
        counts = np.bincount(design.joined(folds.split.block), design.joined(self.near.mask), folds.split.blocks)
        return bool(design.controls.layout.width and (folds.training @ counts).min() >= _FEWEST_TO_TRAIN)

    def _slope(self, errors: list[Floats], predicted: list[Floats]) -> float:
        """How much of the predictions to take off, so that a learner that fits noise cannot widen the interval."""
        products = squares = 0.0
        for trend, own, values in zip(self.trends, errors, predicted, strict=True):
            left = trend.errors(values[: trend.rows])
            weighted = left * trend.side.weights[: trend.rows] * (1 - trend.powers[1])
            products, squares = products + weighted @ own, squares + weighted @ left
        return float(np.clip(products / squares, 0, _MOST_SLOPE)) if squares else 0.0


def _target(name: Name, values: Floats) -> Target:
    return Target(name, lambda batch: values[None, batch.span], 0.0)


def _jumping(design: Design, controls: Features, trends: list[Polynomial]) -> list[Name]:
    """The controls that differ across the cutoff beyond any doubt. Adjusting for one would take part of the effect."""
    layout, rows = controls.layout, np.concatenate([trend.side.rows[: trend.rows] for trend in trends])
    block = _rows_of(design, controls, rows)
    # The variance has about four degrees of freedom for each row or cluster that the jump is as precise as.
    units = min(1 / float(trend.side.variance(np.abs(trend.loadings[0]))) for trend in trends)
    critical = special.stdtrit(max(4 * units, 2), _FALSE_ALARM / 2 / max(layout.width, 1)) ** 2
    found: list[Name] = []
    for sources, values in _columns(controls, block):
        values = values - values[:, :1]
        jump, variance = np.zeros((2, len(values)))
        for sign, trend, own in zip((-1, 1), trends, np.split(values, [trends[0].rows], axis=1), strict=True):
            jump += sign * (own @ trend.loadings[0])
            variance += trend.side.variance((own - own.mean(axis=1, keepdims=True)) * trend.loadings[0])
        found += [sources[place] for place in np.flatnonzero(jump**2 > critical * variance)]
    return list(dict.fromkeys(found))


def _columns(controls: Features, block: Block) -> Iterator[tuple[tuple[Name, ...], Floats]]:
    """A few columns at a time, with the source of each: the numbers, and each category's commonest levels."""
    sources, count = controls.layout.sources, len(block.numbers)
    for start in range(0, count, _AT_ONCE):
        yield sources[start:count], block.numbers[start : start + _AT_ONCE]
    for source, codes in zip(sources[count:], block.codes, strict=True):
        levels: Ints = np.argsort(-np.bincount(codes + 1), kind="stable")[:_MOST_LEVELS] - 1
        yield (source,) * len(levels), (codes == levels[:, None]).astype(float)


def _rows_of(design: Design, controls: Features, rows: Ints) -> Block:
    """Some rows of the controls, in the order given, with no copy of the others."""
    rising = np.sort(rows)

    def take(batch: Batch) -> list[Block]:
        first, end = rising.searchsorted([batch.start, batch.start + batch.size])
        return [controls.block(batch).take(rising[first:end] - batch.start)]

    return Block.join(design.sample.reduce(take)).take(rising.searchsorted(rows))
