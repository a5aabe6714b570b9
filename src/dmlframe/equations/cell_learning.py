"""One comparison of a difference in differences as a sample of its own, and the functions learned on it."""

from __future__ import annotations

from dataclasses import dataclass, replace
from operator import attrgetter

import numpy as np

from dmlframe.core.arrays import Mask
from dmlframe.core.batches import Arm, Batch, Target, bare_batch
from dmlframe.core.folds import Folds, Split
from dmlframe.core.samples import Resident
from dmlframe.core.workers import cached
from dmlframe.design.build import Long, Treatment
from dmlframe.design.limits import FEWEST_IN_ARM
from dmlframe.design.roles import Name
from dmlframe.equations.base import Context
from dmlframe.equations.comparisons import COMPARED, STAND_IN, TREATED, Comparison
from dmlframe.equations.contrasts import Contrast
from dmlframe.equations.propensity import Propensity
from dmlframe.kernels.hashing import scramble
from dmlframe.learners.task import Fitted, Known, Workspace

_FEWEST_TO_TRAIN = 4  # rows in every training set


@dataclass(frozen=True, eq=False)
class CellRows:
    """The rows of one comparison, with the folds, propensity and outcome models that are learned on them."""

    context: Context
    long: Long
    comparison: Comparison

    @property
    def learns(self) -> bool:
        unmeasured, sources = self.comparison.unmeasured, self.context.design.controls.layout.sources
        return self.context.method != "unadjusted" and any(source not in unmeasured for source in sources)

    @cached
    def batch(self) -> Batch:
        rows, parts, whole = self.comparison.rows, self.comparison.parts, self.long.batch
        clusters = self.context.design.batch.ids[self.clusters]
        ids = whole.ids[rows] if self.long.panel.table is None else self.long.panel.ids[self.long.panel.unit[rows]]
        ids[parts == STAND_IN] = scramble(ids[parts == STAND_IN], 1)  # such a unit may also be compared with
        weights, shared = self.comparison.weights, self.long.is_clustered
        batch = bare_batch(weights / weights.mean(), ids, clusters[None][: int(shared)], rows)
        return replace(batch, controls=self.comparison.controls)

    @cached
    def clusters(self) -> np.ndarray:
        return self.long.cluster[self.comparison.rows]

    @cached
    def outcomes(self) -> list[Target]:
        pairs = zip(self.comparison.cells, self.comparison.outcomes, strict=True)
        if self.long.panel.table is not None:
            return [_target(f"change in {name}", values) for (name, _), values in pairs]
        return [_target(name, values, binary=bool(np.isin(values, (0, 1)).all())) for (name, _), values in pairs]

    @cached
    def cohort(self) -> Target:
        return _target(self.context.design.treatments[0].name, 1.0 * ~self.is_compared, binary=True)

    @cached
    def is_compared(self) -> Mask:
        return (self.comparison.parts % 2 == COMPARED) & (self.comparison.parts != STAND_IN)

    @cached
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
        return self.local.work.once("contrast", self._contrast)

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

    @cached
    def _parts(self) -> Target:
        return _target("part", self.comparison.parts)


def _target(name: Name, values: np.ndarray, binary: bool = False) -> Target:
    return Target(name, lambda batch: values[None], float(values.mean()), binary)
