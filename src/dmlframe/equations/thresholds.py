"""The nuisances of localised DML: in each cell, the chance of lying at or below a threshold, and the excess over it.

A named learner fits each threshold as a target of its own. The default learner would be slow at that, and would have
few events to learn from in a tail, so it learns where a row's outcome lies and how widely it spreads, once for all.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import NamedTuple

import numpy as np
from scipy import special

from dmlframe.core.arrays import Floats, Mask
from dmlframe.core.batches import Target
from dmlframe.equations.potential import Potential, TreatmentCell
from dmlframe.learners.auto import Auto
from dmlframe.learners.many_targets import Problem, fold_coefficients, held_out
from dmlframe.learners.penalised import Linear
from dmlframe.learners.stack import mixture_of_two
from dmlframe.learners.task import Fitted

_FEWEST_EVENTS = 5  # from which a learner is asked to learn
_EVENTS_FOR_EACH, _WIDEST = 50, 100  # of the columns, for logistic fits to be made together; and the most columns
_PRIOR, _EXCESS_PRIOR = 1.0, 2.0  # precisions, which are about so many rows' worth of no relation
_NARROWEST, _SPREADS = 0.05, (0.4, 2.5)  # a typical spread, in normal scores; and a row's, as a multiple of that
_NODES = np.linspace(-2.5, 2.5, 11)  # of a standard normal residual


class Models(NamedTuple):
    predictions: Sequence[Floats]  # for each cell, (thresholds, rows): of the variable times having the treatment
    fits: Sequence[Sequence[Fitted | None]]  # for each cell and threshold, the learner's fit that they rest on
    rivals: Sequence[Floats] | None = None  # as `predictions`: the difference between two models that were averaged


def target_of(outcome: Target, values: Floats | Mask, rows: Mask) -> Target:
    """A variable that was made from the outcome, to be learned on some rows."""
    centre = float(values @ rows.astype(float) / rows.sum())
    return Target(outcome.name, lambda batch: values[None, batch.span].astype(float), centre, values.dtype == bool)


@dataclass(frozen=True, eq=False)
class Localised:
    """Each threshold's variable is a target for the outcome's learner (Kallus, Mao and Uehara 2024)."""

    potential: Potential
    outcome: Target
    observed: Floats

    @staticmethod
    def of(potential: Potential, outcome: Target) -> Localised:
        context = potential.context
        shared = isinstance(context.learners.y, Auto) and context.score == "auto"
        kind = _LocationScale if shared and potential.learnable and context.design.controls.layout.width else Localised
        return kind(potential, outcome, context.design.joined(outcome.observed))

    def below(self, thresholds: Floats) -> Models:
        return self._in_cells(self.observed <= thresholds[:, None])

    def excess(self, thresholds: Floats) -> Models:
        return self._in_cells(np.maximum(self.observed - thresholds[:, None], 0))

    def _in_cells(self, values: Floats | Mask) -> Models:
        found = [self._learned(cell, values * cell.members) for cell in self.potential.cells]
        return Models(*zip(*found, strict=True))

    def _learned(self, cell: TreatmentCell, values: Floats | Mask) -> tuple[Floats, list[Fitted | None]]:
        context, weights = self.potential.context, self.potential.weights
        design, rows = context.design, context.design.joined(cell.arm.mask)
        width, events = design.controls.layout.width, np.count_nonzero(values, axis=1)
        if values.dtype == bool:
            events = np.minimum(events, cell.arm.rows - events)
        predictions, due = np.empty(values.shape), (events >= _FEWEST_EVENTS) & self.potential.learnable & (width > 0)
        predictions[~due] = (values[~due] @ weights / (weights @ (rows * cell.share)))[:, None] * cell.share
        ample = np.flatnonzero(due & (events >= _EVENTS_FOR_EACH * (width + 1)))
        if len(ample) and values.dtype == bool and type(context.learners.y) is Linear and width <= _WIDEST:
            controls = design.joined(lambda batch: design.controls.layout.dense(design.controls.block(batch)))
            predictions[ample], solved = self._regressed(_standardised(controls, rows), values[ample], rows, 1e-6)
            due[ample[solved]] = False
        fits: list[Fitted | None] = [None] * len(values)
        jobs = [partial(context.fit, "y", target_of(self.outcome, own, rows), cell.arm) for own in values[due]]
        for place, fit in zip(np.flatnonzero(due), context.together(jobs), strict=True):
            predictions[place], fits[place] = design.joined(fit.held_out), fit
        return predictions, fits

    def _regressed(self, columns: Floats, values: Floats | Mask, rows: Mask, ridge: float) -> tuple[Floats, Mask]:
        """Held-out predictions for everybody from regressions on some rows, and which of those converged."""
        design, folds, kept = self.potential.context.design, self.potential.context.folds, np.flatnonzero(rows)
        columns, weights = np.vstack([np.ones(design.rows), columns]), self.potential.weights[kept]
        blocks = design.joined(folds.split.block)[kept]
        problem = Problem(
            columns.take(kept, 1), values.take(kept, 1), weights / weights.mean(), blocks, folds.training, ridge
        )
        coefficients, solved = fold_coefficients(problem)
        return held_out(coefficients, columns, design.joined(folds.held_out), values.dtype == bool), solved


class _Shape(NamedTuple):
    """The outcome's normal score, and its mean and standard deviation given the controls."""

    values: Floats  # the distinct outcomes
    scores: Floats  # of each of them
    location: Floats
    spread: Floats
    fit: Fitted  # of the location


@dataclass(frozen=True, eq=False)
class _LocationScale(Localised):
    """Each threshold's model is a small regression on a row's location, its spread and its propensity.

    So no one shape is assumed for all the thresholds. With the propensity among the columns, what the other two miss is
    unrelated to it, which is the direction in which a miss would bias the estimate.
    """

    @cached_property
    def shape(self) -> _Shape:
        potential, context = self.potential, self.potential.context
        rows, scores = potential.members, np.zeros(len(self.observed))
        values, place = np.unique(self.observed[rows], return_inverse=True)
        masses = np.bincount(place, potential.weights[rows])
        levels = special.ndtri(((masses.cumsum() - masses / 2) / masses.sum()).clip(1e-7, 1 - 1e-7))
        scores[rows] = levels[place]

        def learned(values: Floats) -> tuple[Fitted, Floats]:
            fit = context.fit("y", target_of(self.outcome, values, rows), potential.treated)
            return fit, context.design.joined(fit.held_out)

        fit, location = learned(scores)
        sizes = np.abs(scores - location) * rows * np.sqrt(np.pi / 2)
        typical = max(float(np.average(sizes, weights=potential.weights * rows)), _NARROWEST)
        spread = learned(sizes)[1].clip(*(typical * np.array(_SPREADS)))
        return _Shape(values, levels, location.clip(levels[0] - 1, levels[-1] + 1), spread, fit)

    def below(self, thresholds: Floats) -> Models:
        found = [self._chances(cell, thresholds) * cell.share for cell in self.potential.cells]
        return Models(found, [[self.shape.fit] * len(thresholds)] * len(found))

    def excess(self, thresholds: Floats) -> Models:
        """A stack of two regressions: on the excess that the scores imply, and on that of a model of the mean.

        Scores are safe from wild values, but only the mean carries a trend beyond the outcomes that an arm has seen.
        """
        (values, scores, location, spread, fit), (potential, observed) = self.shape, (self.potential, self.observed)
        mean = potential.context.design.joined(potential.context.fit("y", self.outcome, potential.treated).predicted)
        residuals = np.quantile((observed - mean)[potential.members], special.ndtr(_NODES))
        # The few largest outcomes are left out of the way back from scores, or each would predict itself.
        known, masses = max(len(values) - _FEWEST_EVENTS, min(len(values), 10)), special.softmax(-(_NODES**2) / 2)
        by_scores = np.interp(location + _NODES[:, None] * spread, scores[:known], values[:known])
        possible = by_scores, mean + residuals[:, None]
        found = [1 - self._chances(cell, thresholds) for cell in potential.cells]
        odds, rivals = list(map(_log_odds, potential.cells)), list(map(np.zeros_like, found))
        for place, threshold in enumerate(thresholds):
            of_scores, of_mean = (masses @ np.maximum(each - threshold, 0) for each in possible)
            excess = np.maximum(observed - threshold, 0)
            for cell, above, apart, own in zip(potential.cells, found, rivals, odds, strict=True):
                members = np.array([of_scores, above[place], above[place] * own]), of_mean[None]
                above[place], apart[place] = self._stacked(members, excess, cell.members) * cell.share
        return Models(found, [[fit] * len(thresholds)] * len(found), rivals)

    def _stacked(self, members: Sequence[Floats], target: Floats, rows: Mask) -> Floats:
        """The best average of two regressions, and their difference. One on all their columns extrapolates badly."""
        fits = np.concatenate(
            [self._regressed(_standardised(each, rows), target[None], rows, _EXCESS_PRIOR)[0] for each in members]
        )
        errors = (fits - target)[:, rows]
        products = (errors * self.potential.weights[rows]) @ errors.T
        losses = products.diagonal()
        best = mixture_of_two(products) @ fits if losses.all() else fits[losses.argmin()]
        return np.array([best, (fits[0] - fits[1]) * losses.min() / max(losses.max(), 1e-300)])

    def _chances(self, cell: TreatmentCell, thresholds: Floats) -> Floats:
        """Of lying at or below each threshold, for a row in the cell. The columns span (t − location) / spread."""
        _, _, location, spread, _ = self.shape
        columns = np.array([location / spread, 1 / spread, location, _log_odds(cell)])
        columns -= columns[:, cell.members].mean(axis=1, keepdims=True)
        return self._regressed(columns, self.observed <= thresholds[:, None], cell.members, _PRIOR)[0]


def _log_odds(cell: TreatmentCell) -> Floats:
    """Of being in the cell's arm, less their mean there."""
    odds = special.logit(cell.chance.clip(1e-4, 1 - 1e-4))
    return odds - odds[cell.members].mean()


def _standardised(columns: Floats, rows: Mask) -> Floats:
    """With mean 0 and variance 1 on some rows. A column that does not vary there becomes zero."""
    inside = columns.compress(rows, axis=1)
    centre, spread = inside.mean(axis=1, keepdims=True), inside.std(axis=1, keepdims=True)
    return (columns - centre) / np.where(spread > 1e-10 * np.abs(centre), spread, np.inf)
