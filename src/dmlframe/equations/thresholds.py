"""The nuisances of localised DML: in each cell, the chance of lying at or below a threshold, and the excess over it.

A named learner fits each threshold as a target of its own. The default learner would be slow at that, and would have
few events to learn from in a tail, so it learns where a row's outcome lies and how widely it spreads, once for all.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache, cached_property, partial
from typing import Any, NamedTuple

import numpy as np
from scipy import special

from dmlframe.core.arrays import Floats, Mask
from dmlframe.core.batches import Batch, Block, Features, Target
from dmlframe.core.memory import hand_back
from dmlframe.equations.base import Context
from dmlframe.equations.potential import Column, Potential, TreatmentCell
from dmlframe.equations.remembered import remembered
from dmlframe.learners.auto import Auto
from dmlframe.learners.linear_model import LinearModel, expit, index_of
from dmlframe.learners.many_targets import Piece, fold_coefficients
from dmlframe.learners.penalised import Linear
from dmlframe.learners.stack import mixture_of_two
from dmlframe.learners.task import Fitted

_FEWEST_EVENTS = 5  # from which a learner is asked to learn
_EVENTS_FOR_EACH, _WIDEST = 50, 100  # of the columns, for logistic fits to be made together; and the most columns
_PRIOR, _EXCESS_PRIOR = 1.0, 2.0  # precisions, which are about so many rows' worth of no relation
_NARROWEST, _SPREADS = 0.05, (0.4, 2.5)  # a typical spread, in normal scores; and a row's, as a multiple of that
_NODES = np.linspace(-2.5, 2.5, 11)  # of a standard normal residual


class Models(NamedTuple):
    """One variable for each threshold, and in each cell a model of it times having the treatment."""

    predictions: Callable[[Batch, int], Sequence[Floats]]  # for one threshold, each cell's
    fits: Sequence[Sequence[Fitted | None]]  # for each cell and threshold, the learner's fit that they rest on
    rival_shifts: Floats | None = None  # how far apart the means would be under two models that were averaged

    @staticmethod
    def of(
        context: Context, columns: Sequence[Sequence[Column]], fits: Sequence[Sequence[Fitted | None]], slow: bool
    ) -> Models:
        """From the predictions of each cell at each threshold."""

        def predictions(batch: Batch, place: int) -> list[Floats]:
            return [own[place](batch) for own in columns]

        return Models(remembered(predictions, context, sum(map(len, columns)), slow), fits)


@dataclass(frozen=True, eq=False)
class Localised:
    """Each threshold's variable is a target for the outcome's learner (Kallus, Mao and Uehara 2024)."""

    potential: Potential
    outcome: Target
    observed: Column

    @staticmethod
    def of(potential: Potential, outcome: Target) -> Localised:
        context = potential.context
        shared = isinstance(context.learners.y, Auto) and context.score == "auto"
        kind = _LocationScale if shared and potential.learnable and context.design.controls.layout.width else Localised
        return kind(potential, outcome, remembered(outcome.observed, context))

    def is_below(self, threshold: float, batch: Batch) -> Mask:
        return self.observed(batch) <= threshold

    def excess_over(self, threshold: float, batch: Batch) -> Floats:
        return np.maximum(self.observed(batch) - threshold, 0)

    def below(self, thresholds: Floats) -> Models:
        return self._in_cells([partial(self.is_below, each) for each in thresholds], binary=True)

    def excess(self, thresholds: Floats) -> Models:
        return self._in_cells([partial(self.excess_over, each) for each in thresholds], binary=False)

    def _in_cells(self, variables: Sequence[Column], binary: bool) -> Models:
        found = [self._learned(cell, variables, binary) for cell in self.potential.cells]
        columns, fits = zip(*found, strict=True)
        return Models.of(self.potential.context, columns, fits, slow=True)

    def _learned(
        self, cell: TreatmentCell, variables: Sequence[Column], binary: bool
    ) -> tuple[list[Column], list[Fitted | None]]:
        potential, context = self.potential, self.potential.context
        controls, rows = context.design.controls, cell.arm.mask

        def in_cell(variable: Column) -> Column:
            def values(batch: Batch) -> Floats | Mask:
                return variable(batch) * cell.members(batch)

            return cache(values) if binary else remembered(values, context, len(variables))

        def summarise(batch: Batch) -> tuple[Floats, Floats, Floats, float]:
            values = np.array([each(batch) for each in targets])
            expected = float(batch.weights @ (rows(batch) * cell.share(batch)))
            return np.count_nonzero(values, axis=1), values.sum(axis=1), values @ batch.weights, expected

        targets, width = list(map(in_cell, variables)), controls.layout.width
        events, totals, weighted_totals, expected = context.design.sample.reduce(summarise)
        if binary:
            events = np.minimum(events, cell.arm.rows - events)
        predictions: list[Column] = [partial(_constant_in, cell, mean) for mean in weighted_totals / expected]
        due = (events >= _FEWEST_EVENTS) & potential.learnable & (width > 0)
        ample = np.flatnonzero(due & (events >= _EVENTS_FOR_EACH * (width + 1)))
        if len(ample) and binary and type(context.learners.y) is Linear and width <= _WIDEST:
            spelled_out = remembered(lambda batch: controls.layout.dense(controls.block(batch)), context, width)
            found, solved = _regressed(context, spelled_out, [targets[place] for place in ample], rows, 1e-6)
            for place, column in zip(ample.tolist(), found, strict=True):
                predictions[place] = column
            due[ample[solved]] = False

        def fit(place: int) -> Fitted:
            target = _target(self.outcome, targets[place], totals[place] / cell.arm.rows, binary)
            return context.fit("y", target, cell.arm)

        fits: list[Fitted | None] = [None] * len(variables)
        places = np.flatnonzero(due).tolist()
        for place, fitted in zip(places, context.design.sample.each(fit, places), strict=True):
            predictions[place], fits[place] = partial(_held_out, fitted), fitted
        return predictions, fits


def _target(outcome: Target, values: Column, centre: float, binary: bool = False) -> Target:
    """A variable that was made from the outcome, as something to learn."""
    return Target(outcome.name, lambda batch: np.asarray(values(batch)[None], float), float(centre), binary)


def _constant_in(cell: TreatmentCell, mean: float, batch: Batch) -> Floats:
    return np.full(batch.size, mean) * cell.share(batch)


def _held_out(fit: Fitted, batch: Batch) -> Floats:
    """A linear model's predictions are made anew, since the batch would keep a column for every threshold."""
    return (
        fit.held_out_at(batch, fit.task.features.block(batch)) if isinstance(fit, LinearModel) else fit.held_out(batch)
    )


class _Shape(NamedTuple):
    """The outcome's normal score, and its mean and standard deviation given the controls."""

    values: Floats  # the distinct outcomes
    scores: Floats  # of each of them
    location: Column
    spread: Column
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
        design, members = context.design, potential.members
        values, levels, scores = self._normal_scores()

        def learned(column: Column) -> Fitted:
            total, count = design.sample.reduce(lambda batch: (column(batch).sum(), members(batch).sum()))
            return context.fit("y", _target(self.outcome, column, total / count), potential.treated)

        def miss(batch: Batch) -> Floats:
            return np.abs(scores[batch.span] - of_location.held_out(batch)) * members(batch) * np.sqrt(np.pi / 2)

        of_location = learned(lambda batch: scores[batch.span])
        sizes = remembered(miss, context)
        typical = max(float(potential.average(sizes) / potential.average(members)), _NARROWEST)
        of_spread, reach = learned(sizes), (levels[0] - 1, levels[-1] + 1)
        return _Shape(
            values,
            levels,
            lambda batch: of_location.held_out(batch).clip(*reach),
            lambda batch: of_spread.held_out(batch).clip(*(typical * np.array(_SPREADS))),
            of_location,
        )

    def _normal_scores(self) -> tuple[Floats, Floats, Floats]:
        """The distinct outcomes of the rows that have the treatment, the score of each, and every row's score or 0."""
        design, members = self.potential.context.design, self.potential.members
        observed, weights = design.joined(lambda batch: _among(members(batch), self.observed(batch), batch.weights))
        values, place = np.unique(observed, return_inverse=True)
        masses = np.bincount(place, weights)
        levels = special.ndtri(((masses.cumsum() - masses / 2) / masses.sum()).clip(1e-7, 1 - 1e-7))
        scores = np.zeros(design.rows)
        scores[design.joined(members)] = levels[place]
        return values, levels, scores

    def below(self, thresholds: Floats) -> Models:
        def times_share(cell: TreatmentCell, chance: Column) -> Column:
            return lambda batch: chance(batch) * cell.share(batch)

        cells = self.potential.cells
        found = [[times_share(cell, chance) for chance in self._chances(cell, thresholds)] for cell in cells]
        return Models.of(self.potential.context, found, [[self.shape.fit] * len(thresholds)] * len(cells), slow=False)

    def excess(self, thresholds: Floats) -> Models:
        """A stack of two regressions: on the excess that the scores imply, and on that of a model of the mean.

        Scores are safe from wild values, but only the mean carries a trend beyond the outcomes that an arm has seen.
        """
        (values, scores, location, spread, fit), potential = self.shape, self.potential
        design, cells = potential.context.design, potential.cells
        mean = potential.context.fit("y", self.outcome, potential.treated).predicted
        errors = design.joined(lambda batch: (self.observed(batch) - mean(batch))[potential.members(batch)])
        residuals = np.quantile(errors, special.ndtr(_NODES), overwrite_input=True)[:, None]
        del errors
        # The few largest outcomes are left out of the way back from scores, or each would predict itself.
        known, masses = max(len(values) - _FEWEST_EVENTS, min(len(values), 10)), special.softmax(-(_NODES**2) / 2)

        def implied_by_scores(batch: Batch) -> list[Floats]:
            possible = np.interp(location(batch) + _NODES[:, None] * spread(batch), scores[:known], values[:known])
            return [masses @ np.maximum(possible - threshold, 0) for threshold in thresholds]

        def on_scores(chance: Column, log_odds: Column, place: int, batch: Batch) -> Floats:
            above = 1 - chance(batch)
            return np.array([found[batch][place], above, above * log_odds(batch)])

        def on_mean(threshold: float, batch: Batch) -> Floats:
            return (masses @ np.maximum(mean(batch) + (residuals - threshold), 0))[None]

        # The way back is too slow to take again. What it implies is held, until each threshold's model takes its place.
        batches = design.sample.resident or ()
        found: dict[Batch, list[Any]] = dict(zip(batches, design.sample.each(implied_by_scores, batches), strict=True))
        chances, odds = [self._chances(cell, thresholds) for cell in cells], [self._log_odds(cell) for cell in cells]
        shifts = np.zeros(len(thresholds))
        for place, threshold in enumerate(thresholds):
            excess, of_mean = partial(self.excess_over, threshold), cache(partial(on_mean, threshold))
            stacked = [
                self._stacked([cache(partial(on_scores, chance[place], log_odds, place)), of_mean], excess, cell)
                for cell, chance, log_odds in zip(cells, chances, odds, strict=True)
            ]
            for batch in batches:
                found[batch][place], rivals = zip(*(each(batch) for each in stacked), strict=True)
                shifts[place] += potential.weighted(batch).correction(rivals) @ batch.weights
        fits = [[fit] * len(thresholds)] * len(cells)
        return Models(lambda batch, place: found[batch][place], fits, shifts / design.rows / potential.mass)

    def _stacked(self, members: Sequence[Column], target: Column, cell: TreatmentCell) -> Column:
        """The best average of two regressions, and their difference. One on all their columns extrapolates badly."""
        context = self.potential.context
        fits = [_regressed(context, each, [target], cell.members, _EXCESS_PRIOR)[0][0] for each in members]

        def summarise(batch: Batch) -> Floats:
            errors = np.array([fit(batch) for fit in fits]) - target(batch)
            return (errors * (batch.weights * cell.members(batch))) @ errors.T

        products = context.design.sample.reduce(summarise)
        losses = products.diagonal()
        weights = mixture_of_two(products) if losses.all() else np.eye(2)[losses.argmin()]
        trust = losses.min() / max(losses.max(), 1e-300)

        def best_and_difference(batch: Batch) -> tuple[Floats, Floats]:
            first, second = (fit(batch) * cell.share(batch) for fit in fits)
            return weights[0] * first + weights[1] * second, trust * (first - second)

        return best_and_difference

    def _chances(self, cell: TreatmentCell, thresholds: Floats) -> list[Column]:
        """Of lying at or below each threshold, for a row in the cell. The columns span (t − location) / spread."""
        shape, log_odds, context = self.shape, self._log_odds(cell), self.potential.context

        def columns(batch: Batch) -> Floats:
            location, spread = shape.location(batch), shape.spread(batch)
            return np.array([location / spread, 1 / spread, location, log_odds(batch)])

        targets = [partial(self.is_below, threshold) for threshold in thresholds]
        return _regressed(context, remembered(columns, context), targets, cell.members, _PRIOR, scaled=False)[0]

    def _log_odds(self, cell: TreatmentCell) -> Column:
        """Of being in the cell's arm, less their mean there."""
        context = self.potential.context

        def uncentred(batch: Batch) -> Floats:
            chance = cell.chance(batch).clip(1e-4, 1 - 1e-4)
            return np.log(chance / (1 - chance))

        odds = remembered(uncentred, context)
        (mean,), _, _ = _moments(context, lambda batch: odds(batch)[None], cell.members)
        return lambda batch: odds(batch) - mean


def _among(rows: Mask, *columns: Floats) -> tuple[Floats, ...]:
    return tuple(column[rows] for column in columns)


def _moments(context: Context, columns: Column, rows: Column) -> tuple[Floats, Floats, float]:
    """On some rows: each column's mean and standard deviation, and the mean weight."""

    def summarise(batch: Batch) -> list[tuple[int, float, Floats, Floats]]:
        inside = columns(batch).compress(mask := rows(batch), axis=1)
        if not (count := inside.shape[1]):
            return []
        means = inside.mean(axis=1)
        inside -= means[:, None]
        return [(count, float(batch.weights @ mask), means, np.einsum("ji,ji->j", inside, inside))]

    counts, masses, means, squares = map(np.array, zip(*context.design.sample.reduce(summarise), strict=True))
    centre = counts @ means / (count := counts.sum())
    return centre, np.sqrt((squares.sum(axis=0) + counts @ (means - centre) ** 2) / count), masses.sum() / count


def _regressed(
    context: Context, columns: Column, targets: Sequence[Column], rows: Column, ridge: float, scaled: bool = True
) -> tuple[list[Column], Mask]:
    """Held-out predictions for everybody from regressions on some rows, and which of those converged.

    The ridge is on centred columns, which if `scaled` also have variance 1. One that does not vary is then left out.
    """
    hand_back(context.design.rows)
    folds, (centre, spread, mean_weight) = context.folds, _moments(context, columns, rows)
    spread = np.where(spread > 1e-10 * np.abs(centre), spread, np.inf) if scaled else np.ones(len(centre))

    def piece(batch: Batch) -> Piece:
        kept, blocks = np.flatnonzero(rows(batch)), folds.split.block(batch)
        kept = kept[blocks[kept].astype(np.int16).argsort(kind="stable")]
        standard = np.ones((1 + len(centre), len(kept)))
        np.subtract(columns(batch).take(kept, axis=1), centre[:, None], out=standard[1:])
        standard[1:] /= spread[:, None]
        values = np.array([target(batch).take(kept) for target in targets])
        return Piece(standard, values, batch.weights[kept] / mean_weight, blocks[kept])

    sample = context.design.sample
    pieces = remembered(piece, context, (len(centre) + 3) / 2, slow=True)  # an arm has about half of the rows
    coefficients, solved = fold_coefficients(sample, pieces, folds.training, ridge)
    coefficients = np.ascontiguousarray(coefficients.swapaxes(0, 1) / np.append(1, spread))
    layout = Features.of_numbers(range(len(centre)), centre, columns).layout
    logistic = targets[0]((sample.resident or ())[0]).dtype == bool

    def predict(coefs: Floats, batch: Batch) -> Floats:
        index = index_of(layout, Block.of(columns(batch)), coefs, folds.held_out(batch))
        return expit(index) if logistic else index

    return [partial(predict, coefs) for coefs in coefficients], solved
