"""The doubly robust effect on one cohort in one period (Sant'Anna and Zhao 2020; Chang 2020), and its influence."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from operator import attrgetter
from typing import Any, NamedTuple

import numpy as np

from dmlframe.core.arrays import Floats, Mask
from dmlframe.core.batches import Arm, Batch, Target, bare_batch
from dmlframe.core.errors import InapplicableError
from dmlframe.core.folds import Folds, Split
from dmlframe.core.samples import Resident
from dmlframe.design.build import Long, Treatment
from dmlframe.design.limits import FEWEST_IN_ARM
from dmlframe.design.roles import Name
from dmlframe.equations.balancing import factors, imbalance
from dmlframe.equations.base import Context, Nuisance
from dmlframe.equations.comparisons import COMPARED, STAND_IN, TREATED, Comparison
from dmlframe.equations.contrasts import Contrast
from dmlframe.equations.leftovers import arm_correlations
from dmlframe.equations.overlap import overlap_shift
from dmlframe.equations.propensity import Propensity
from dmlframe.inference.scores import Noise
from dmlframe.kernels.hashing import scramble
from dmlframe.learners.auto import Auto
from dmlframe.learners.steadiness import inflation
from dmlframe.learners.task import Fitted, Known, Workspace

_SIGNS = np.array([-1.0, 1.0, 1.0, -1.0, 0.0])  # of each part's mean in the difference of differences
_ROWS_FOR_EACH, _MOST_BALANCED = 5, 50  # compared rows for each control that is balanced, and controls
_FEWEST_TO_TRAIN = 4  # rows in every training set


class Cell(NamedTuple):
    """The arrays have a value for each cluster."""

    outcome: Name
    cohort: int
    period: int
    estimate: float
    pulls: Floats  # the influence function
    treated: Floats  # its share of the treated
    compared: Floats  # its share of those that they are compared with
    mass: Floats  # what it adds to the cell's weight in an average
    shift: float = 0.0  # a bias that the interval must allow for
    inflation: float = 1.0
    nuisances: Mapping[str, Sequence[Nuisance]] = {}
    remarks: tuple[str, ...] = ()
    alert: str | None = None
    withheld: str | None = None


def cells_of(context: Context, long: Long, comparison: Comparison) -> list[Cell]:
    """A cell for each outcome and period of a comparison. They share its propensity."""
    rows = _Rows(context, long, comparison)
    if not rows.learns:
        return [rows.cell(place, None) for place in range(len(comparison.cells))]
    jobs: list[Callable[[], Any]] = [
        lambda: rows.contrast,
        *(partial(rows.models, outcome) for outcome in rows.outcomes),
    ]
    _, *models = rows.local.work.sample.each(lambda job: job(), jobs)
    cells = [rows.adjusted(place, fits) for place, fits in enumerate(models)]
    rows.local.work.forget()
    return cells


@dataclass(frozen=True, eq=False)
class _Rows:
    """One comparison's rows, as a sample for the learners."""

    context: Context
    long: Long
    comparison: Comparison

    @property
    def learns(self) -> bool:
        unmeasured, sources = self.comparison.unmeasured, self.context.design.controls.layout.sources
        return self.context.method != "unadjusted" and any(source not in unmeasured for source in sources)

    @cached_property
    def batch(self) -> Batch:
        rows, parts, whole = self.comparison.rows, self.comparison.parts, self.long.batch
        clusters = self.context.design.batch.ids[self.clusters]
        ids = whole.ids[rows] if self.long.panel.table is None else self.long.panel.ids[self.long.panel.unit[rows]]
        ids[parts == STAND_IN] = scramble(ids[parts == STAND_IN], 1)  # such a unit may also be compared with
        weights, shared = whole.weights[rows], self.long.is_clustered
        batch = bare_batch(weights / weights.mean(), ids, clusters[None][: int(shared)], rows)
        return replace(batch, controls=self.comparison.controls)

    @cached_property
    def clusters(self) -> np.ndarray:
        return self.long.cluster[self.comparison.rows]

    @cached_property
    def outcomes(self) -> list[Target]:
        pairs = zip(self.comparison.cells, self.comparison.outcomes, strict=True)
        return [_target(name, values) for (name, _), values in pairs]

    @cached_property
    def cohort(self) -> Target:
        return _target(self.context.design.treatments[0].name, 1.0 * ~self.is_compared, binary=True)

    @cached_property
    def is_compared(self) -> Mask:
        return (self.comparison.parts % 2 == COMPARED) & (self.comparison.parts != STAND_IN)

    @cached_property
    def local(self) -> Context:
        context, batch, whole = self.context, self.batch, self.context.work
        assert isinstance(whole.sample, Resident)
        sample = replace(whole.sample, batches=[batch])
        controls = replace(context.design.controls, block=attrgetter("controls"))
        controls = controls.without(self.comparison.unmeasured) if self.comparison.unmeasured else controls
        work = Workspace(
            sample, batch.size, (*self.outcomes, self.cohort), bool(len(batch.clusters)), whole.max_train_rows,
            whole.memory_limit, len(np.unique(self.clusters)) if len(batch.clusters) else None,
            len(self.outcomes), controls.layout.width,
        )  # fmt: skip
        design, refold = replace(context.design, sample=sample, rows=batch.size, controls=controls), context.refold
        again = refold and (lambda split: work.once(("folds", split), lambda: self._refolded(refold(split))))
        return replace(context, design=design, work=work, folds=self._folds(context.folds), refold=again)

    def _folds(self, folds: Folds) -> Folds:
        """Every comparison has the same clusters in each fold."""
        block, rank = (each[self.clusters] for each in folds.split.place(self.context.design.batch))
        return Folds(Split.of_rows(folds.split.blocks, block, rank), folds.training)

    def _refolded(self, folds: Folds) -> Folds:
        first, folds = self.local.folds, self._folds(folds)
        masks = [self.is_compared, ~self.is_compared, *(self.comparison.parts == part for part in range(STAND_IN))]
        return folds if all(self._trains(folds, rows) >= self._trains(first, rows) for rows in masks) else first

    def _trains(self, folds: Folds, rows: Mask) -> bool:
        """Whether each fold has enough of these rows outside it."""
        counts = np.bincount(folds.split.block(self.batch)[rows], minlength=folds.split.blocks)
        return bool((folds.training @ counts).min() >= _FEWEST_TO_TRAIN)

    @property
    def contrast(self) -> Contrast:
        return self.local.work.once("contrast", self._contrast)  # a cached property would lock out other comparisons

    def _contrast(self) -> Contrast:
        """The odds of being in the cohort. They are the same for all if either side has too few rows to learn them."""
        local, sides = self.local, (self.is_compared, ~self.is_compared)
        counts = tuple(int(np.count_nonzero(side)) for side in sides)
        fit: Fitted = Known(local.task("d", self.cohort), self.cohort.centre)
        if (
            local.propensity is None
            and min(counts) >= FEWEST_IN_ARM
            and all(self._trains(local.folds, s) for s in sides)
        ):
            fit = local.fit("d", self.cohort)
        part = Treatment(self.cohort.name, (self.cohort,), (None,), ("untreated", "treated"), counts)
        return Contrast(Propensity(part, [fit], local.clip), 1, treated_only=True)

    def models(self, outcome: Target) -> list[Fitted]:
        """The outcome's model in each part. A panel's treated need none, and too few treated get the compared's."""
        local, parts, fits = self.local, self.comparison.parts, list[Fitted]()
        period = self.comparison.cells[self.outcomes.index(outcome)][1]
        cell = f"cohort {self.long.panel.title(self.comparison.cohort)}, period {self.long.panel.title(period)}"
        for part in range(1 if self.long.panel.table is not None else STAND_IN):
            rows = parts == part
            label = "compared" if part % 2 == COMPARED else "treated"
            label = f"{cell}: {label}{' before' if part > TREATED else ''}"
            arm = Arm(self._parts, part, int(np.count_nonzero(rows)), label)
            if part % 2 == TREATED and not self._trains(local.folds, rows):
                fits.append(fits[-1])
            elif self._trains(local.folds, rows):
                fit = local.fit("y", outcome, replace(arm, label=cell if self.long.panel.table is not None else label))
                fits.append(fit)
            else:
                mean = np.average(outcome.values(self.batch), weights=self.batch.weights * rows)
                fits.append(Known(local.task("y", outcome, arm), float(mean)))
        return fits

    @cached_property
    def _parts(self) -> Target:
        return _target("part", self.comparison.parts)

    @cached_property
    def weights(self) -> Floats:
        """Each row's weight in the mean of its part."""
        weights, parts = self.batch.weights, self.comparison.parts
        if self.learns:
            weights = weights * self.contrast.weights(self.batch).arms.sum(axis=0)
        return weights / np.bincount(parts, weights)[parts]

    @cached_property
    def focus(self) -> Floats:
        """The treated rows' weights, which add up to 1."""
        weights = self.batch.weights * (self.comparison.parts % 2 == TREATED)
        return weights / weights.sum()

    def _summed(self, values: Floats) -> Floats:
        return np.bincount(self.clusters, values, self.context.design.rows).astype(float, copy=False)

    @cached_property
    def shares(self) -> tuple[Floats, Floats, Floats]:
        whole = self.comparison.whole
        mass = np.bincount(self.long.cluster[whole], self.long.batch.weights[whole], self.context.design.rows)
        return self._summed(self.focus), self._compared(self.weights), mass.astype(float, copy=False)

    def _compared(self, weights: Floats) -> Floats:
        return self._summed((weights := weights * self.is_compared) / weights.sum())

    @cached_property
    def members(self) -> Floats:
        """(parts, rows) of 0 and 1, without the stand-ins."""
        return 1.0 * (self.comparison.parts == np.arange(STAND_IN if self.long.panel.table is None else 2)[:, None])

    @cached_property
    def signs(self) -> Floats:
        return _SIGNS[self.comparison.parts]

    @cached_property
    def balanced(self) -> Floats:
        """`weights`, under which the compared also match the treated's mean of each control, if those are few.

        The default learner shrinks its slopes, and a propensity learned from few units would not make up for that.
        """
        weights, parts, numbers = (
            self.weights.copy(),
            self.comparison.parts,
            self.local.design.controls.block(self.batch).numbers,
        )
        for part in range(COMPARED, len(self.members), 2):
            if len(numbers) <= min(np.count_nonzero(rows := parts == part) / _ROWS_FOR_EACH, _MOST_BALANCED):
                values, own = np.vstack([np.ones(len(parts)), numbers - numbers[:, :1]]), self.weights * rows
                own *= factors(values, *imbalance(values, own, self.focus))
                weights[rows] = own[rows] / own.sum()
        return weights

    def cell(self, place: int, predictions: Floats | None) -> Cell:
        """`predictions` are each part's model on all the rows."""
        (name, period), parts = self.comparison.cells[place], self.comparison.parts
        residual, weights, shares = self.comparison.outcomes[place], self.weights, self.shares
        adapts = self.context.score == "auto"
        signal: Any = 0.0
        if predictions is not None:
            if adapts and isinstance(self.context.learners.y, Auto):
                shares = (shares[0], self._compared(weights := self.balanced), shares[2])
            if len(predictions) == 1:
                residual = residual - predictions[0]
            else:
                signal, residual = (
                    _SIGNS[:STAND_IN] @ predictions,
                    residual - np.choose(parts, predictions, mode="wrap"),
                )
        means = self.members @ (weights * residual)
        estimate = float(np.sum(self.focus * signal) + _SIGNS[: len(means)] @ means)
        if predictions is None or adapts:  # which counts that each part's weights were scaled to 1
            signal, residual = signal + _SIGNS[: len(means)] @ means, residual - means @ self.members
        pulls = self._summed(self.focus * (signal - estimate) + self.signs * weights * residual)
        cohort, notes = self.comparison.cohort, self.comparison.notes
        return Cell(name, cohort, period, estimate, pulls, *shares, remarks=notes)

    def adjusted(self, place: int, fits: Sequence[Fitted]) -> Cell:
        """The cell with its controls, with what its learners report and the verdict on overlap."""
        batch, contrast, title = self.batch, self.contrast, self.long.panel.title(self.comparison.cohort)
        predictions = np.array([fit.held_out(batch) for fit in fits])
        cell, roles = self.cell(place, predictions), {"y": list(dict.fromkeys(fits)), "d": contrast.propensity.fits}
        nuisances = {
            role: [Nuisance.of(fit, Nuisance.sums_of(fit, batch)) for fit in own] for role, own in roles.items()
        }
        cell = cell._replace(nuisances=nuisances, inflation=inflation(*roles.values()))
        if isinstance(fits[COMPARED], Known):
            return cell._replace(
                alert=f"In some periods the cohort of {title} has too few units to compare with for a learner, and is "
                "not adjusted for the controls."
            )
        if contrast.propensity.known:
            return cell
        residual = (self.comparison.outcomes[place] - predictions[COMPARED]) * (self.comparison.parts == COMPARED)
        trend = predictions[COMPARED] - (predictions[2] if len(fits) > 1 else 0)
        try:
            shift, alert = overlap_shift(
                self.local.design, contrast, trend, residual, float(cell.pulls @ cell.pulls) ** 0.5
            )
        except InapplicableError as error:
            return cell._replace(withheld=f"Cohort of {title}: {error}")
        shift += self._leftover(fits[0], residual) if len(fits) == 1 else 0.0
        return cell._replace(shift=shift, alert=alert and f"Cohort of {title}: {alert}")

    def _leftover(self, fit: Fitted, residual: Floats) -> float:
        """The bias from what both learners missed, as for any effect on the treated."""
        weights, arms = self.batch.weights, self.contrast.weights(self.batch).arms
        noise = Noise(np.diff(arms, axis=0), residual)
        (correlation,) = arm_correlations(self.local, [fit], self.contrast.propensity.fits[0], lambda batch: noise)
        size = (weights @ residual**2) * (weights @ noise.representer[0] ** 2) if correlation else 0.0
        return float(abs(correlation) * size**0.5 / (weights @ arms[1]))


def _target(name: Name, values: np.ndarray, binary: bool = False) -> Target:
    return Target(name, lambda batch: values[None], float(values.mean()), binary)
