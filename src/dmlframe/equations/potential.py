"""One potential outcome, of everybody or of the compliers: the rows that show it, and doubly robust means of it."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache, cached_property
from typing import Any, NamedTuple

import numpy as np

from dmlframe.core.arrays import Floats, Mask
from dmlframe.core.batches import Arm, Batch
from dmlframe.equations.arms import Arms, arms_of
from dmlframe.equations.base import Context
from dmlframe.equations.contrasts import Contrast
from dmlframe.equations.remembered import remembered
from dmlframe.inference.sandwich import Influence, Meat, Sandwich
from dmlframe.learners.task import Fitted

Column = Callable[[Batch], Any]  # a value for each of a batch's rows


class TreatmentCell(NamedTuple):
    """The rows that have one treatment, within one arm of what was assigned."""

    side: int  # of the contrast
    sign: float
    arm: Arm  # of what was assigned
    chance: Column  # of that arm
    members: Column
    share: Column  # the chance of the treatment in that arm, given the controls


class Weighted(NamedTuple):
    """What one batch's rows count for in a doubly robust mean."""

    members: Mask  # of any cell
    inverse_weights: Floats  # what each row's own outcome counts for; some are negative for the compliers
    model_weights: Sequence[Floats]  # what each cell's model of it counts for
    presence: Floats  # the signal for belonging to the population

    def correction(self, predictions: Sequence[Floats | float]) -> Floats:
        """What the models of a variable, one for each cell, add to its inverse-weighted signal."""
        first, *rest = (weights * own for weights, own in zip(self.model_weights, predictions, strict=True))
        return sum(rest, first)


@dataclass(frozen=True, eq=False)
class Potential:
    """The outcome under one treatment.

    Without an instrument it has one cell, the treatment's own arm. The compliers' is the difference of two cells: those
    who have the treatment when the instrument leads to it, less those who have it anyway (Abadie 2002).
    """

    context: Context
    treated: Arm
    learnable: bool  # whether enough rows have the treatment for every fold to train on
    cells: Sequence[TreatmentCell]
    weighted: Callable[[Batch], Weighted]

    @staticmethod
    def of(arms: Arms, contrast: Contrast, side: int, uptakes: Sequence[Fitted] = ()) -> Potential:
        """Under one side of a contrast. With `uptakes`, the treatment's model in each, the arms are an instrument's."""
        context, pair = arms.context, (0, contrast.arm)
        design, place = context.design, pair[side]
        (treatment,) = design.treatments
        treated = arms_of(treatment)[place]

        def cell(own: int) -> TreatmentCell:
            arm = arms_of(arms.part)[pair[own]]

            def share(batch: Batch) -> Floats | float:
                if not uptakes:
                    return 1.0
                return uptakes[own].held_out(batch) if side else 1 - uptakes[own].held_out(batch)

            members = cache(lambda batch: treated.mask(batch) & arm.mask(batch))
            sign = 1.0 if own == side else -1.0
            return TreatmentCell(own, sign, arm, lambda batch: contrast.pair(batch)[own], members, share)

        def totals(batch: Batch) -> Floats:
            focus, scale, inverse, _ = contrast.weights(batch)
            return np.append(inverse @ batch.weights, (scale * focus) @ batch.weights)

        cells = [each for each in map(cell, (0, 1) if uptakes else (side,)) if design.joined(each.members).any()]
        *arm_means, scale_mean = design.sample.reduce(totals) / design.rows

        def weighted(batch: Batch) -> Weighted:
            focus, scale, inverse, _ = contrast.weights(batch)
            members, own, scale = np.zeros(batch.size, bool), np.zeros(batch.size), scale * focus / scale_mean
            of_models, presence = [], np.zeros(batch.size)
            for each in cells:
                weights = inverse[each.side] / (each.sign * arm_means[each.side])
                members |= each.members(batch)
                own += weights * each.members(batch)
                of_models.append(each.sign * scale - weights)
                presence += of_models[-1] * each.share(batch)
            return Weighted(members, own, of_models, own + presence)

        learnable = context.census.arms[treatment.name][place].learnable
        return Potential(context, treated, learnable, cells, remembered(weighted, context))

    def members(self, batch: Batch) -> Mask:
        return np.logical_or.reduce([cell.members(batch) for cell in self.cells])

    def average(self, values: Column) -> Any:
        """The mean over all the rows, under the caller's weights. The rows lie on the values' last axis."""
        design = self.context.design
        return design.sample.reduce(lambda batch: values(batch) @ batch.weights) / design.rows

    @cached_property
    def mass(self) -> float:
        """One, or the share of compliers."""
        return float(self.average(lambda batch: self.weighted(batch).presence))

    @cached_property
    def effective_rows(self) -> float:
        """How many rows, drawn from the population itself, would be as precise as the weighted ones."""
        squares = self.average(
            lambda batch: batch.weights * self.weighted(batch).inverse_weights ** 2 / batch.stands_for
        )
        return self.context.design.rows * self.mass**2 / float(squares)

    def std_errors(self, influence: Column) -> Floats:
        """Of some means, with no small-sample correction. They only size windows and guards, and are not reported."""
        design = self.context.design
        sandwich = Sandwich("HC0", design.rows, tuple(len(keyed.ids) for keyed in design.clusters))
        sandwich = sandwich.along(design.clusters[0].ids) if design.schema.roles.serial else sandwich

        def meat(batch: Batch) -> Meat:
            loadings = np.full((1, batch.size), 1 / design.rows)
            return sandwich.meat(batch, Influence(loadings, influence(batch), lambda batch: loadings[0]))

        return np.sqrt(sandwich.covariance(design.sample.reduce(meat), 1).diagonal())
