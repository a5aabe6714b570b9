"""A causal forest without its rows."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from dmlframe.core.arrays import Floats
from dmlframe.effects.causal_forest import ForestLearner, combined
from dmlframe.effects.scorers import ModelToStore
from dmlframe.effects.stored import Effect, StoredCate
from dmlframe.kernels.trees import CHILD
from dmlframe.learners.honest_forest import HonestForest, Local
from dmlframe.saving import export
from dmlframe.saving.export import Columns
from dmlframe.saving.kinds import Stored, require
from dmlframe.saving.steps import block_of
from dmlframe.saving.trees import Trees

_VALUES = 1_000_000  # that a program gives at once


@dataclass(frozen=True, eq=False)
class Bags(Stored):
    """An `HonestForest`. Its trees read the outputs of a program, and `strengths` has an entry for each leaf."""

    kind = "bags"

    trees: Trees
    strengths: Floats
    bag: int
    unit: float
    signal: float

    def check(self) -> None:
        require(self.strengths.shape == self.trees.leaves.shape, "a forest's leaves do not match")
        require(self.bag > 1 and (len(self.trees.roots) - 1) % self.bag == 0, "a forest's bags are not whole")
        require(self.signal >= 0, "a forest's signal is negative")

    @cached_property
    def _forest(self) -> HonestForest:
        strengths = np.zeros(len(self.trees.child))
        strengths[self.trees.child == 0] = self.strengths
        return HonestForest(*self.trees.compiled, strengths, self.bag, self.unit, self.signal)

    def at(self, outputs: Floats) -> Local:
        read = [outputs[place] for place in self.trees.of]
        return self._forest.at(block_of(read, self.trees.levels, outputs.shape[1]))


@dataclass(frozen=True, eq=False)
class Corrected(Effect):
    """A stored causal forest. Its program gives each repeat's start in each fold, and then what the trees read."""

    kind = "corrected"

    forests: tuple[Bags, ...]  # for each repeat
    folds: int
    jackknife: float  # 0 for a constant start, whose corrections count in full
    dof: float

    def check(self) -> None:
        super().check()
        width, read = len(self.program.outputs), [place for each in self.forests for place in each.trees.of]
        require(0 < self.folds * len(self.forests) <= width, "a forest has no start")
        require(all(0 <= place < width for place in read), "a forest reads no column")
        require(self.jackknife >= 0 and self.dof > 0, "a forest has no variance")

    @property
    def degrees(self) -> float:
        return self.dof

    def predict(self, values: Floats) -> tuple[Floats, Floats]:
        out, size = np.empty((2, values.shape[1])), max(_VALUES // len(self.program.outputs), 1024)
        for start in range(0, values.shape[1], size):
            outputs = self.program(values[:, start : start + size])
            starts = np.split(outputs[: self.folds * len(self.forests)], len(self.forests))
            out[:, start : start + size] = combined(starts, [each.at(outputs) for each in self.forests], self.jackknife)
        return out[0], out[1]


@dataclass(frozen=True, eq=False)
class StoredForestCate(StoredCate):
    """A stored CATE with intervals for each row, but no bands."""

    kind = "forest_cate"

    def check(self) -> None:
        fit = all(isinstance(part.predictor, Corrected) for part in self.scorer.parts) and not self.has_bands
        require(fit and 0 < self.level < 1, "its models are not those of a causal forest")

    @property
    def has_intervals(self) -> bool:
        return True

    @staticmethod
    def to_store(model: ForestLearner, stem: str, limit: float) -> ModelToStore:
        return ModelToStore(
            model.row.group, stem, model.modifiers, lambda own: _corrected(model, own, limit), model.predict
        )


def _corrected(model: ForestLearner, columns: Columns, limit: float) -> Corrected:
    outputs = [place for fit in model.fits for place in export.each_fold(columns, fit, model.learner.label)]
    folds, forests = len(outputs) // len(model.fits), []
    for forest in model.forests:
        trees = Trees.of_grove(columns.numbers + columns.codes, forest.bins, forest.grove)
        outputs += [place for place in trees.of if place not in outputs]
        trees = replace(trees, of=tuple(map(outputs.index, trees.of)))
        strengths = forest.strengths[forest.grove.nodes[:, CHILD] == 0]
        forests.append(Bags(trees, strengths, forest.bag, forest.unit, forest.signal))
    return Corrected(columns.builder.program(outputs), limit, tuple(forests), folds, model.jackknife, model.dof)
