"""The average derivative of the outcome in a numeric treatment."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from dmlframe.core.arrays import Floats, Mask
from dmlframe.core.batches import Batch, Target
from dmlframe.equations.base import Context, Equation, Own, refused
from dmlframe.equations.dose_axis import Axis
from dmlframe.equations.dose_indices import each_treatment
from dmlframe.equations.dose_series import Margin, Regression, Series
from dmlframe.estimands.base import Estimand
from dmlframe.estimands.coef import check_variation
from dmlframe.inference.scores import Noise, Terms

# An average over all doses forgives a coarser spline than one dose does, except at their ends.
_MARGIN = Margin(1.0, 0.35, steep_ends=True)


@dataclass(frozen=True)
class Slope(Estimand):
    """The change in the mean outcome, per unit, if every row's dose rose a little from where it is.

    For a treatment with a few values, a row's slope is that between the values next to its own. Rows in a mass at
    either end of a continuous treatment, such as zero, have no slope and are left out of the average.
    """

    name, title, treatment = "slope", "Slope", "regressors"
    answers = ("subsets", "projection")
    takes_means = True

    def equations(self, context: Context) -> list[Equation]:
        return [
            equation
            for plain, axis in each_treatment(context, self.label)
            for equation in context.work.sample.each(partial(_equation, context, plain, axis), context.plain.outcomes)
        ]


def _counted(axis: Axis, batch: Batch) -> Mask:
    return axis.inner(axis.target.observed(batch))


def _slopes(series: Series, batch: Batch) -> Floats:
    """(terms, rows): each term's slope at each row's own dose."""
    axis, modifiers = series.axis, series.modifiers.values(batch)
    doses, points = axis.target.observed(batch), axis.points
    if not axis.discrete:
        return series.at(doses, modifiers, derivative=True) * _counted(axis, batch)
    nearest = ((points[1:] + points[:-1]) / 2).searchsorted(doses)
    below, above = (points.take(nearest + step, mode="clip") for step in (-1, 1))
    return (series.at(above, modifiers) - series.at(below, modifiers)) / (above - below)


def _directions(fit: Regression, batch: Batch) -> Floats:
    """(2, 5, rows): a constant, the row's usual dose and fit, and how far its own lie from those; and their slopes.

    Each row is left out of its own fit, since weights that balance the fit would otherwise follow its noise.
    """
    series, axis, modifiers = fit.series, fit.series.axis, fit.series.modifiers.values(batch)
    doses, counted = axis.target.observed(batch), _counted(axis, batch)
    known = axis.points if axis.discrete else axis.rest
    usual = axis.scale.doses(fit.assignment.location(batch).clip(*axis.scale(known[[0, -1]])))

    def fitted(at: Floats) -> Floats:
        return fit.coefs @ series.at(at, modifiers)

    if axis.discrete:
        place = known.searchsorted(usual).clip(1, len(known) - 1)
        below, above = known[place - 1], known[place]
        height = (fitted(below) * (above - usual) + fitted(above) * (usual - below)) / (above - below)
    else:
        height = fitted(usual)
    moves = (
        np.array([usual - axis.plain.mean, height, doses - usual, fitted(doses) - _own_part(fit, batch) - height])
        * counted
    )
    return np.array([[counted, *moves], [*np.zeros((3, batch.size)), counted, fit.coefs @ _slopes(series, batch)]])


def _own_part(fit: Regression, batch: Batch) -> Floats:
    """How much of each row's fit is owed to its own outcome."""
    # The other directions may nearly span a short series, and leave this part to fit the noise.
    if fit.series.axis.discrete or not fit.series.pairs.size:
        return np.zeros(batch.size)
    residual, leverage = fit.parts(batch, np.empty((len(fit.coefs), 0)))[1], fit.leverage(batch)
    return residual * leverage / (1 - leverage)


def _equation(context: Context, plain: Context, axis: Axis, outcome: Target) -> Equation:
    fit, rows, token = Regression.of(context, plain, axis, outcome, _MARGIN), plain.design.rows, object()
    totals, inner = context.work.sample.reduce(
        lambda batch: (_slopes(fit.series, batch) @ batch.weights, float(_counted(axis, batch) @ batch.stands_for))
    )
    goal = totals[:, None] / rows

    def noise(batch: Batch) -> Noise:
        return batch.once(token, lambda batch: Noise(*fit.parts(batch, goal)))

    def terms(batch: Batch) -> Terms:
        representer, residual = noise(batch)
        signal = fit.coefs @ _slopes(fit.series, batch) + representer[0] * residual
        return Terms(signal, _counted(axis, batch)[None].astype(float), np.ones((1, batch.size)))

    made, name = fit.equation({}, lambda batch: batch.once((token, Terms), terms), noise), axis.target.name
    if not fit.balances(goal)[0]:
        return refused(made, f"{name!r} varies too little among rows that are alike: no slope is identified.")
    own, count, rows = Own(), round(float(inner)), plain.design.counted or rows
    offers: dict[str, Any] = {"directions": partial(_directions, fit), "own_part": partial(_own_part, fit)}
    if count < rows:
        ends = " or ".join(f"{point:g}" for point in axis.points[axis.ends])
        remark = f"A mass at an end has no slope, so this leaves out the {rows - count:,} rows with {name!r} = {ends}."
        own = Own(rows=count, remarks=(remark,))
        left_out = f"A mass at an end has no slope, so this leaves out any rows with {name!r} = {ends}."
        offers |= {"kept": partial(_counted, axis), "left_out": left_out}
    return replace(made, screen=partial(check_variation, plain, made), own=own, offers=lambda root, coefficient: offers)
