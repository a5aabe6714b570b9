"""One pruned tree, and the random forest."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from dmlframe.core.arrays import Floats, Ints
from dmlframe.core.batches import Block
from dmlframe.core.errors import check_number
from dmlframe.core.folds import salt
from dmlframe.learners.base import Learner
from dmlframe.learners.binning import MOST_BINS, Bins
from dmlframe.learners.rows import Predictor, Rows, binned, check_rows, fit_rows
from dmlframe.learners.task import Fitted, Task
from dmlframe.learners.tree_ensemble import Grove, grow

_TREES_AT_ONCE = 25
_VALUES_AT_ONCE = 1e7  # rows times columns times trees: under a second, after which Ctrl-C is seen


@dataclass(frozen=True, eq=False)
class Groves:
    """The mean of all their trees."""

    bins: Bins
    groves: list[Grove]

    def __call__(self, block: Block) -> Floats:
        test, every = self.bins.apply(block.numbers, block.codes), np.arange(block.numbers.shape[1])
        return sum(part.total(test, every) for part in self.groves) / sum(map(len, self.groves))  # type: ignore[return-value]


def _cross_fit(task: Task, learner: Tree | Forest, trees: int, share: float, prune: float) -> Fitted:
    def train(rows: Rows, training: Ints, target: Floats, fold: int) -> Predictor:
        bins, values = binned(task, rows, learner.bins)
        weights, seed = rows.weights if rows.weighted else None, salt(task.seed, fold)
        at_once = int(np.clip(_VALUES_AT_ONCE / (len(training) * len(values)), 1, _TREES_AT_ONCE))
        chunks = [range(start, min(start + at_once, trees)) for start in range(0, trees, at_once)]
        nodes = min(len(training) / learner.min_leaf, 2.0 ** min(1 + (learner.max_depth or 64), 64))
        check_rows(task, len(target), 20 * nodes * (trees * task.folds.count if task.stores_models else at_once))

        def grove(chunk: range) -> Grove:
            return grow(
                values, bins, training, target, weights, trees=chunk, seed=seed, min_leaf=learner.min_leaf,
                max_depth=learner.max_depth, features=max(int(len(values) * share + 1e-9), 1),
                bootstrap=isinstance(learner, Forest), prune=prune,
            )  # fmt: skip

        if task.stores_models:
            return Groves(bins, task.sample.each(grove, chunks))

        # Where the predictor is used once, each few trees are grown, asked and dropped, so memory stays small.
        def predict(block: Block) -> Floats:
            test, every = bins.apply(block.numbers, block.codes), np.arange(block.numbers.shape[1])
            return sum(task.sample.each(lambda chunk: grove(chunk).total(test, every), chunks)) / trees  # type: ignore[return-value]

        return predict

    return fit_rows(task, train)


@dataclass(eq=False)
class Tree(Learner):
    """One CART tree. For a 0/1 target it gives leaf shares.

    Attributes:
        min_leaf: The fewest rows in a leaf, as scikit-learn's `min_samples_leaf`.
        prune: The share of the root's error that a split must remove, as rpart's `cp`.
        max_depth: By default no limit.
        bins: The most for each column. By default a sixteenth of the rows, from 512 to 16,384.
    """

    name = "tree"

    min_leaf: int = 10
    prune: float = 0.001
    max_depth: int | None = None
    bins: int | None = None

    def check(self) -> None:
        check_number("min_leaf", self.min_leaf, 1, whole=True)
        check_number("prune", self.prune, 0, 1)
        check_number("max_depth", self.max_depth, 1, whole=True, optional=True)
        check_number("bins", self.bins, 2, MOST_BINS, whole=True, optional=True)

    def cross_fit(self, task: Task) -> Fitted:
        return _cross_fit(task, self, 1, 1.0, self.prune)


@dataclass(eq=False)
class Forest(Learner):
    """A random forest on bootstrap samples. For a 0/1 target it gives the mean of leaf shares.

    Attributes:
        trees: How many.
        min_leaf: The fewest distinct rows in a leaf, as scikit-learn's `min_samples_leaf`.
        max_features: The share of the columns tried at each split.
        max_depth: By default no limit.
        bins: The most for each column. By default a sixteenth of the rows, from 512 to 16,384.
    """

    name = "forest"

    trees: int = 500
    min_leaf: int = 5
    max_features: float = 1 / 3
    max_depth: int | None = None
    bins: int | None = None

    def check(self) -> None:
        check_number("trees", self.trees, 1, whole=True)
        check_number("min_leaf", self.min_leaf, 1, whole=True)
        check_number("max_features", self.max_features, 1e-9, 1)
        check_number("max_depth", self.max_depth, 1, whole=True, optional=True)
        check_number("bins", self.bins, 2, MOST_BINS, whole=True, optional=True)

    def cross_fit(self, task: Task) -> Fitted:
        return _cross_fit(task, self, self.trees, self.max_features, 0.0)
