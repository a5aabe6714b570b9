"""The doubly robust effect on one cohort in one period (Sant'Anna and Zhao 2020; Chang 2020), and its influence."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from dmlframe.core.arrays import Floats
from dmlframe.core.errors import InapplicableError, listed
from dmlframe.core.workers import cached
from dmlframe.design.build import Long
from dmlframe.design.limits import FEWEST_IN_ARM
from dmlframe.design.roles import Name
from dmlframe.equations.balancing import factors, imbalance
from dmlframe.equations.base import Context, Nuisance
from dmlframe.equations.cell_learning import CellRows
from dmlframe.equations.comparisons import COMPARED, COMPARED_BEFORE, STAND_IN, TREATED, Comparison
from dmlframe.equations.leftovers import arm_correlations
from dmlframe.equations.overlap import overlap_shift
from dmlframe.inference.scores import Noise
from dmlframe.learners.auto import Auto
from dmlframe.learners.steadiness import inflation
from dmlframe.learners.task import Fitted, Known

_SIGNS = np.array([-1.0, 1.0, 1.0, -1.0, 0.0])  # of each part's mean in the difference of differences
_ROWS_FOR_EACH, _MOST_BALANCED = 5, 50  # rows of a part for each control that is balanced, and controls
_JUDGED = 200  # rows; among many smaller cells, some learner will predict badly by chance


class Cell(NamedTuple):
    """The effect on one cohort in one period. The arrays have a value for each cluster."""

    outcome: Name
    cohort: int
    period: int
    estimate: float
    pulls: Floats  # the influence function
    treated: Floats  # its share of the treated
    compared: Floats  # its share of those that they are compared with
    mass: Floats  # what it adds to the cell's weight in an average
    dropped: int
    unmeasured: tuple[Name, ...]
    remarks: tuple[str, ...]
    alerts: tuple[str, ...] = ()
    shift: float = 0.0  # a bias that the interval must allow for
    inflation: float = 1.0
    nuisances: Mapping[str, Sequence[Nuisance]] = {}
    withheld: str | None = None


def cells_of(context: Context, long: Long, comparison: Comparison) -> list[Cell]:
    """A cell for each outcome and period of a comparison. They share its propensity."""
    rows = _Means(context, long, comparison)
    if not rows.learns:
        return [rows.cell(place, None) for place in range(len(comparison.cells))]
    jobs: list[Callable[[], Any]] = [lambda: rows.contrast, rows.models]
    _, models = rows.local.together(jobs)
    cells = [rows.adjusted(place, fits) for place, fits in enumerate(models)]
    rows.local.work.forget()
    return cells


class _Means(CellRows):
    """The weighted mean of each part, and the cells that are made of them."""

    @property
    def adapts(self) -> bool:
        return self.context.score == "auto"

    @cached
    def members(self) -> Floats:
        """(parts, rows) of 0 and 1, without the stand-ins."""
        return 1.0 * (self.comparison.parts == np.arange(STAND_IN if self.long.panel.table is None else 2)[:, None])

    @cached
    def signed_weights(self) -> Floats:
        return _SIGNS.take(self.comparison.parts) * self.weights

    @cached
    def focus(self) -> Floats:
        """The weights of the rows that the effect is about. The textbook counts the treated's earlier rows too."""
        weights = self.comparison.weights * self.members[TREATED :: STAND_IN if self.adapts else 2].sum(axis=0)
        return weights / weights.sum()

    @cached
    def weights(self) -> Floats:
        """Each row's weight in the mean of its part."""
        weights, parts = self.comparison.weights, self.comparison.parts
        if self.learns:
            weights = weights * self.contrast.weights(self.batch).arms.sum(axis=0)
        weights = weights / np.bincount(parts, weights)[parts]
        is_default = self.learns and self.adapts and isinstance(self.context.learners.y, Auto)
        return self._balanced(weights) if is_default else weights

    def _balanced(self, weights: Floats) -> Floats:
        """Weights under which each part matches the treated's mean of each control, if those are few.

        The default learner shrinks its slopes, and a propensity learned from few units would not make up for that.
        """
        numbers = self.local.design.controls.block(self.batch).numbers
        for part, members in enumerate(self.members):
            if part != TREATED and len(numbers) <= min(members.sum() / _ROWS_FOR_EACH, _MOST_BALANCED):
                values, own = np.vstack([np.ones(len(members)), numbers - numbers[:, :1]]), weights * members
                own *= factors(values, *imbalance(values, own, self.focus))
                weights = np.where(members, own / own.sum(), weights)
        return weights

    def _summed(self, values: Floats) -> Floats:
        return np.bincount(self.comparison.clusters, values, self.context.design.rows).astype(float, copy=False)

    @cached
    def shares(self) -> list[Floats]:
        """Each cluster's, of the treated and of the compared."""
        sides = (self.weights * self.members[side::2].sum(axis=0) for side in (TREATED, COMPARED))
        return [self._summed(weights / weights.sum()) for weights in sides]

    def cell(self, place: int, predictions: Floats | None) -> Cell:
        """`predictions` are each part's model on all the rows."""
        own, signs = self.comparison, _SIGNS[: len(self.members)]
        residual = own.outcomes[place]
        signal: Any = 0.0
        if predictions is not None and len(predictions) == 1:
            residual = residual - predictions[0]
        elif predictions is not None:
            signal, residual = signs @ predictions, residual - np.choose(own.parts, predictions, mode="wrap")
        means, level = self.members @ (self.weights * residual), self.focus @ signal if np.ndim(signal) else 0.0
        estimate = float(level + signs @ means)
        if predictions is None or self.adapts:  # which counts that each part's weights were scaled to 1
            signal, residual = signal - level, residual - means @ self.members
        else:
            signal = signal - estimate
        pulls = self._summed(self.focus * signal + self.signed_weights * residual)
        (name, period), (treated, compared) = own.cells[place], self.shares
        unmeasured = () if self.context.method == "unadjusted" else own.unmeasured
        return Cell(
            name, own.cohort, period, estimate, pulls, treated, compared, own.mass, own.dropped, unmeasured, own.notes
        )

    def adjusted(self, place: int, fits: Sequence[Fitted]) -> Cell:
        """The cell with its controls, with what its learners report and the verdict on overlap."""
        batch, title = self.batch, self.long.panel.title(self.comparison.cohort)
        predictions = np.array([fit.held_out(batch) for fit in fits])
        own = list(dict.fromkeys(fits))
        name = f"cohort {title}, period {self.long.panel.title(self.comparison.cells[place][1])}"
        models = [each._replace(arm=f"{name}{each.arm}") for each in map(self._summary, own)]
        nuisances = {"y": models, "d": self._propensity_summaries}
        widened = inflation(own, self.contrast.propensity.fits)
        cell = self.cell(place, predictions)._replace(nuisances=nuisances, inflation=widened)
        if isinstance(fits[COMPARED], Known):
            few = f"In some periods the cohort of {title} has too few units to compare with, for a learner to adjust."
            return cell._replace(alerts=(few,))
        residual = (self.comparison.outcomes[place] - predictions[COMPARED]) * self.members[COMPARED]
        noise = float(np.sqrt(residual @ residual / self.members[COMPARED].sum()))
        trend = predictions[COMPARED] - (predictions[COMPARED_BEFORE] if len(fits) > 1 else 0)
        try:
            shift, alert = self._beyond_reach * noise, None
            if not self.contrast.propensity.known:
                error = float(cell.pulls @ cell.pulls) ** 0.5
                unreached, alert = overlap_shift(self.local.design, self.contrast, trend, residual, error)
                shift = max(shift, unreached) + (self._leftover(fits[0], residual) if len(fits) == 1 else 0.0)
        except InapplicableError as cause:
            return cell._replace(shift=noise, withheld=f"Cohort of {title}: {cause}")
        return cell._replace(shift=shift, alerts=(f"Cohort of {title}: {alert}",) if alert else ())

    def _summary(self, fit: Fitted) -> Nuisance:
        summary = Nuisance.measured(fit)
        return summary if fit.task.rows >= _JUDGED else summary._replace(learned_from=0)

    @cached
    def _propensity_summaries(self) -> list[Nuisance]:
        return [self._summary(fit) for fit in self.contrast.propensity.fits]

    @cached
    def _beyond_reach(self) -> float:
        """The share of the treated that are like no compared row, where a propensity cannot show it.

        They have a level that none of those has, or a number more than a standard deviation outside their range.
        """
        if self.members[TREATED].sum() >= FEWEST_IN_ARM and not self.contrast.propensity.known:
            return 0.0
        controls, compared = self.local.design.controls, self.is_compared
        block = controls.block(self.batch)
        known = block.numbers[:, compared]
        low, high = (known.min(axis=1) - known.std(axis=1))[:, None], (known.max(axis=1) + known.std(axis=1))[:, None]
        slack = 1e-9 * np.abs(high)
        unseen = (~np.isin(codes, codes[compared]) for codes in block.codes)
        outside = np.array([*((block.numbers < low - slack) | (block.numbers > high + slack)), *unseen])
        if (share := float(self.focus @ outside.any(axis=0))) > 0.5:
            names = dict.fromkeys(controls.layout.sources[place] for place in np.flatnonzero(outside @ self.focus))
            raise InapplicableError(
                f"No overlap: none of the units that it is compared with is like it in {listed(names)}. "
                "Leave that control out, if trends are parallel without it."
            )
        return share

    def _leftover(self, fit: Fitted, residual: Floats) -> float:
        """The bias from what both learners missed, as for any effect on the treated."""
        weights, arms = self.batch.weights, self.contrast.weights(self.batch).arms
        noise = Noise(np.diff(arms, axis=0), residual)
        (correlation,) = arm_correlations(self.local, [fit], self.contrast.propensity.fits[0], lambda batch: noise)
        size = (weights @ residual**2) * (weights @ noise.representer[0] ** 2) if correlation else 0.0
        return float(abs(correlation) * size**0.5 / (weights @ arms[1]))
