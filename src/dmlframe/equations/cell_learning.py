"""One comparison of a difference in differences as a sample of its own, and the functions learned on it."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from operator import attrgetter

import numpy as np

from dmlframe.core.arrays import Codes, Mask
from dmlframe.core.batches import Arm, Batch, Target, bare_batch
from dmlframe.core.folds import Folds, Split
from dmlframe.core.samples import Resident
from dmlframe.core.workers import cached
from dmlframe.design.build import Long, Treatment
from dmlframe.design.limits import FEWEST_IN_ARM
from dmlframe.design.roles import Name
from dmlframe.equations.base import Context
from dmlframe.equations.cell_lines import fit_together
from dmlframe.equations.comparisons import COMPARED, COMPARED_BEFORE, STAND_IN, TREATED, Comparison
from dmlframe.equations.contrasts import Contrast
from dmlframe.equations.propensity import Propensity
from dmlframe.kernels.hashing import scramble
from dmlframe.learners.task import Fitted, Known, Workspace

_FEWEST_TO_TRAIN = 4  # rows in every training set
# The sets of rows that something is learned from, by the parts in them: each part, and then the propensity's two sides.
_SETS = np.vstack([np.eye(STAND_IN, STAND_IN + 1, dtype=int), [1, 0, 1, 0, 0], [0, 1, 0, 1, 1]])
_SIDES = slice(STAND_IN, None)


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
        own = self.comparison
        ids, stand_ins = own.ids.copy(), own.parts == STAND_IN
        ids[stand_ins] = scramble(ids[stand_ins], 1)  # such a unit may also be compared with
        shared = self.context.work.once("is_clustered", lambda: self.long.is_clustered)
        clusters = self.context.design.batch.ids[own.clusters[None][: int(shared)]]
        return replace(bare_batch(own.weights / own.weights.mean(), ids, clusters, own.rows), controls=own.controls)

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
        return (self.comparison.parts == COMPARED) | (self.comparison.parts == COMPARED_BEFORE)

    @cached
    def local(self) -> Context:
        context, batch, whole = self.context, self.batch, self.context.work
        assert isinstance(whole.sample, Resident)
        sample = replace(whole.sample, batches=[batch])
        controls = replace(context.design.controls, block=attrgetter("controls"))
        controls = controls.without(self.comparison.unmeasured) if self.comparison.unmeasured else controls
        work = Workspace(
            sample, batch.size, (*self.outcomes, self.cohort), bool(len(batch.clusters)), whole.max_train_rows,
            whole.memory_limit, len(np.unique(self.comparison.clusters)) if len(batch.clusters) else None,
            len(self.outcomes), controls.layout.width,
        )  # fmt: skip
        design = replace(context.design, sample=sample, rows=batch.size, controls=controls)
        again = context.refold and (lambda split: work.once(("folds", split), lambda: self._refolded(split)))
        return replace(context, design=design, work=work, folds=self._folds(context.folds), refold=again)

    def _folds(self, folds: Folds) -> Folds:
        """Every comparison has the same clusters in each fold."""
        block, rank = (each.take(self.comparison.clusters) for each in folds.split.place(self.context.design.batch))
        return Folds(Split.of_rows(folds.split.blocks, block, rank), folds.training)

    def _trains(self, blocks: Codes) -> Mask:
        """(splits, `_SETS`), from the rows' blocks in each split: whether every fold has enough such rows outside."""
        training, parts = self.context.folds.training, _SETS.shape[1]
        cells = (np.arange(len(blocks))[:, None] * training.shape[1] + blocks) * parts + self.comparison.parts
        counts = np.bincount(cells.ravel(), minlength=len(blocks) * training.shape[1] * parts)
        return (training @ counts.reshape(len(blocks), -1, parts) @ _SETS.T).min(axis=1) >= _FEWEST_TO_TRAIN

    @cached
    def _trained(self) -> Mask:
        return self._trains(self.local.folds.split.block(self.batch)[None])[0]

    def _is_usable(self, blocks: Codes) -> Mask:
        """Whether each further split has the rows to learn all that the first does. If not, the first stands in."""
        return (self._trains(blocks) >= self._trained).min(axis=1)

    def _refolded(self, split: int) -> Folds:
        assert self.context.refold is not None
        folds = self._folds(self.context.refold(split))
        return folds if self._is_usable(folds.split.block(self.batch)[None])[0] else self.local.folds

    def _further_blocks(self, count: int) -> Codes:
        """The blocks that `_refolded` gives, for the splits from 1 up to `count`."""
        context, refold = self.context, self.context.refold
        assert refold is not None

        def of_clusters() -> Codes:
            return np.array([refold(split).split.block(context.design.batch) for split in range(1, count)])

        blocks = context.work.once(("blocks", context.folds, count), of_clusters).take(self.comparison.clusters, axis=1)
        return np.where(self._is_usable(blocks)[:, None], blocks, self.local.folds.split.block(self.batch))

    def _fit(self, role: str, targets: Sequence[Target], arm: Arm | None = None) -> list[Fitted]:
        local = self.local
        found = fit_together(local, role, targets, arm, self._further_blocks)
        return found or local.together([partial(local.fit, role, target, arm) for target in targets])

    @cached
    def contrast(self) -> Contrast:
        """The odds of being in the cohort. They are the same for all if either side has too few rows to learn them."""
        local, compared = self.local, int(np.count_nonzero(self.is_compared))
        counts = compared, self.batch.size - compared
        fit: Fitted = Known(local.task("d", self.cohort), self.cohort.centre)
        if local.propensity is None and min(counts) >= FEWEST_IN_ARM and self._trained[_SIDES].all():
            (fit,) = self._fit("d", [self.cohort])
        part = Treatment(self.cohort.name, (self.cohort,), (None,), ("untreated", "treated"), counts)
        return Contrast(Propensity(part, [fit], local.clip), 1, treated_only=True)

    def models(self) -> list[tuple[Fitted, ...]]:
        """Each outcome's model in each part. A panel's treated need none, and too few treated get the compared's."""
        own, is_panel, fits = self.comparison, self.long.panel.table is not None, list[list[Fitted]]()
        for part in range(1 if is_panel else STAND_IN):
            rows = own.parts == part
            side = f": {'compared' if part % 2 == COMPARED else 'treated'}{' before' if part > TREATED else ''}"
            # Cells share their cross-products only under one arm, so its label gets the cell's name later.
            arm = Arm(self._parts, part, int(np.count_nonzero(rows)), "" if is_panel else side)
            if self._trained[part]:
                fits.append(self._fit("y", self.outcomes, arm))
            elif part % 2 == TREATED:
                fits.append(fits[-1])
            else:
                means = np.average(own.outcomes, axis=1, weights=self.batch.weights * rows).tolist()
                fits.append(list(map(Known, (self.local.task("y", each, arm) for each in self.outcomes), means)))
        return list(zip(*fits, strict=True))

    @cached
    def _parts(self) -> Target:
        return _target("part", self.comparison.parts)


def _target(name: Name, values: np.ndarray, binary: bool = False) -> Target:
    return Target(name, lambda batch: values[None], float(values.mean()), binary)
