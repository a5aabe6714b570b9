"""One potential outcome, of everybody or of the compliers: the rows that show it, and doubly robust means of it."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from dmlframe.core.arrays import Floats, Mask
from dmlframe.core.batches import Arm, Batch
from dmlframe.equations.arms import Arms, arms_of
from dmlframe.equations.base import Context
from dmlframe.equations.contrasts import Contrast
from dmlframe.inference.sandwich import Influence, Meat, Sandwich
from dmlframe.learners.task import Fitted


class TreatmentCell(NamedTuple):
    """The rows that have one treatment, within one arm of what was assigned. Arrays are over all the rows."""

    side: int  # of the contrast
    sign: float
    arm: Arm  # of what was assigned
    chance: Floats  # of that arm
    weights: Floats  # under which that arm stands for everybody; their mean is one
    members: Mask
    share: Floats | float  # the chance of the treatment in that arm, given the controls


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
    scale: Floats  # how many rows each stands for; the mean is one
    weights: Floats  # the caller's, which sum to one here

    @staticmethod
    def of(arms: Arms, contrast: Contrast, side: int, uptakes: Sequence[Fitted] = ()) -> Potential:
        """Under one side of a contrast. With `uptakes`, the treatment's model in each, the arms are an instrument's."""
        context, pair = arms.context, (0, contrast.arm)
        design, place = context.design, pair[side]
        (treatment,), weights = design.treatments, design.joined(lambda batch: batch.weights) / design.rows
        treated, inverse = arms_of(treatment)[place], design.joined(lambda batch: contrast.weights(batch).arms)
        has, chances = design.joined(treated.mask), design.joined(contrast.pair)

        def cell(own: int) -> TreatmentCell:
            arm, share = arms_of(arms.part)[pair[own]], 1.0
            if uptakes:
                taking = design.joined(uptakes[own].held_out)
                share = taking if side else 1 - taking
            sign, members = 1.0 if own == side else -1.0, has & design.joined(arm.mask)
            return TreatmentCell(own, sign, arm, chances[own], inverse[own] / (weights @ inverse[own]), members, share)

        cells = [each for each in map(cell, (0, 1) if uptakes else (side,)) if each.members.any()]
        scale = design.joined(lambda batch: contrast.weights(batch).scale * contrast.weights(batch).focus)
        learnable = context.census.arms[treatment.name][place].learnable
        return Potential(context, treated, learnable, cells, scale / (weights @ scale), weights)

    @cached_property
    def counts(self) -> Floats:
        """How many rows each is, under `frequencies`."""
        return self.context.design.joined(lambda batch: batch.stands_for)

    @cached_property
    def members(self) -> Mask:
        return np.logical_or.reduce([cell.members for cell in self.cells])

    @cached_property
    def inverse_weights(self) -> Floats:
        """What each row's own outcome counts for. Some are negative for the compliers."""
        return sum(cell.sign * cell.weights * cell.members for cell in self.cells)  # type: ignore[return-value]

    def correction(self, predictions: Sequence[Floats | float]) -> Floats:
        """What the models of a variable, one for each cell, add to its inverse-weighted signal."""
        first, *rest = (
            cell.sign * (self.scale - cell.weights) * own for cell, own in zip(self.cells, predictions, strict=True)
        )
        return sum(rest, first)

    @cached_property
    def presence(self) -> Floats:
        """Each row's signal for belonging to the population."""
        return self.inverse_weights + self.correction([cell.share for cell in self.cells])

    @cached_property
    def mass(self) -> float:
        """One, or the share of compliers."""
        return float(self.weights @ self.presence)

    @cached_property
    def effective_rows(self) -> float:
        """How many rows, drawn from the population itself, would be as precise as the weighted ones."""
        return self.mass**2 / float(np.square(self.weights * self.inverse_weights) @ (1 / self.counts))

    def mean(self, values: Floats | Mask, predictions: Sequence[Floats]) -> tuple[Floats, Floats]:
        """The mean of each of some variables, as (variables, rows), and each row's influence on it."""
        signal = self.correction(predictions)
        signal += self.inverse_weights * values
        means = signal @ self.weights / self.mass
        signal -= means[:, None] * self.presence
        signal /= self.mass
        return means, signal

    def std_errors(self, influence: Floats) -> Floats:
        """Of some means, with no small-sample correction. They only size windows and guards, and are not reported."""
        design = self.context.design
        sandwich = Sandwich("HC0", design.rows, tuple(len(keyed.ids) for keyed in design.clusters))
        sandwich = sandwich.along(design.clusters[0].ids) if design.schema.roles.serial else sandwich

        def meat(batch: Batch) -> Meat:
            loadings = np.full((1, batch.size), 1 / design.rows)
            return sandwich.meat(batch, Influence(loadings, influence[:, batch.span], lambda batch: loadings[0]))

        return np.sqrt(sandwich.covariance(design.sample.reduce(meat), 1).diagonal())
