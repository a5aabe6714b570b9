"""Gradient boosting, with the columns binned once for every fold and target."""

from __future__ import annotations

import math
import threading
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy import special

from dmlframe.core.arrays import Floats, Ints
from dmlframe.core.batches import Batch, Block
from dmlframe.core.errors import check_number
from dmlframe.core.interrupts import checkpoint
from dmlframe.kernels.boosting import Space, boost
from dmlframe.learners.base import Learner
from dmlframe.learners.binning import Bins
from dmlframe.learners.linear_model import expit
from dmlframe.learners.rows import Predictor, RowModel, Rows, binned, collect, fit_rows, predict_each
from dmlframe.learners.task import Fitted, Task
from dmlframe.learners.tree_ensemble import Grove

_TREES_PER_CHECK = 5  # trees between two checks of the held-out loss
_AT_ONCE = 2e8  # values that a kernel reads before it returns, so that Ctrl-C is heard
_HISTOGRAMS = 1 << 25  # bytes that one booster may keep

Spaces = dict[tuple[int, int], Space]  # by thread and number of leaves


@dataclass(eq=False)
class Boosting(Learner):
    """Boosted trees, stopped when a held-out tenth of the training rows no longer gains.

    Attributes:
        trees: The most trees.
        learning_rate: The share of each tree that is added. By default 0.1 to 0.3, growing with the rows.
        leaves: In each tree. By default 4 to 31, growing with the rows.
        min_leaf: The fewest rows in a leaf.
        bins: The most for each column.
    """

    name = "boosting"

    trees: int = 1000
    learning_rate: float | None = None
    leaves: int | None = None
    min_leaf: int = 20
    bins: int = 255

    def check(self) -> None:
        check_number("trees", self.trees, 1, whole=True)
        check_number("learning_rate", self.learning_rate, 1e-6, 1, optional=True)
        check_number("leaves", self.leaves, 2, 4096, whole=True, optional=True)
        check_number("min_leaf", self.min_leaf, 1, whole=True)
        check_number("bins", self.bins, 2, 4096, whole=True)

    def cross_fit(self, task: Task) -> Fitted:
        def train(rows: Rows, training: Ints, target: Floats, fold: int) -> Predictor:
            held = rows.inner[training] % (10 if len(training) > 5000 else 5) == rows.inner[training[0]] % 5
            booster = _Booster(self, task, rows, training[~held | held.all()], training[held], target)
            losses = [booster.loss()]
            while _still_gains(losses, len(training)) and booster.trees < self.trees:
                losses.append(booster.advance(min(_TREES_PER_CHECK, self.trees - booster.trees)))
            return booster.model(min(_TREES_PER_CHECK * int(np.argmin(losses)), booster.trees))

        return fit_rows(task, train)


class Boosted(RowModel):
    """Each fold's trees, on top of that fold's model of `start` if there is one."""

    def __init__(self, task: Task, trees: list[Trees], start: Fitted | None, gain: float) -> None:
        kept, binary = replace(task, keep_models=True), task.target.binary
        super().__init__(kept, lambda fold: Continued(trees[fold], start, fold, binary))
        self.trees, self.start = trees, start
        self.gain = gain  # the share of the starting loss that the trees removed

    def _held_out(self, batch: Batch) -> Floats:
        """The start's own held-out predictions are known already, and would cost more than the trees'."""
        task, binary = self.task, self.task.target.binary
        index = predict_each(self.trees, task.features.block(batch), task.folds.held_out(batch))
        if self.start is not None:
            index += _link(self.start.held_out(batch), binary)
        return expit(index) if binary else index


def boost_all_folds(task: Task, settings: Boosting, most: int, start: Fitted | None = None) -> Boosted | None:
    """Boost every fold in step, to the one number of trees with the least loss over the outer folds.

    It trains on at most `most` rows, and on what `start` leaves unexplained. None if trees add nothing.
    """
    rows, versions = collect(task, most)
    targets = [versions[fold % len(versions)] for fold in range(task.folds.count)]
    crossed, binary = task.folds.count > 1, task.target.binary
    spaces: Spaces = {}

    def begin(fold: int) -> _Booster | None:
        training, models = rows.training(task, fold), np.full(len(rows.weights), fold, np.int32)
        held = np.flatnonzero(rows.fold_block == (fold if crossed else rows.fold_block[0]))
        training = training if crossed else np.setdiff1d(training, held, assume_unique=True)
        if len(training) < 2 or np.ptp(targets[fold][training]) == 0:
            return None
        offsets = None if start is None else _link(start.predict(rows.block, models), binary)
        return _Booster(settings, task, rows, training, held, targets[fold], offsets, spaces)

    boosters = [booster for booster in task.each_fold(begin) if booster is not None]
    if len(boosters) < task.folds.count:
        return None
    losses = [sum(booster.loss() for booster in boosters)]
    while len(losses) <= settings.trees / _TREES_PER_CHECK and _still_gains(losses, len(rows.weights)):
        losses.append(sum(task.sample.each(_Booster.advance, boosters)))
    checks = int(np.argmin(losses))
    if losses[checks] > losses[0] * (1 - 5 / len(rows.weights)):  # no more than chance
        return None

    trees = [booster.model(_TREES_PER_CHECK * checks, link=False) for booster in boosters]
    return Boosted(task, trees, start, 1 - losses[checks] / max(losses[0], 1e-300))


def _still_gains(losses: list[float], rows: int) -> bool:
    """Whether the last few checks still found a gain worth having."""
    if len(losses) == 2 and losses[1] > losses[0]:
        return False  # nothing from the start
    patience = 2 if rows > 5000 or min(losses) > 0.99 * losses[0] else 3
    return len(losses) <= patience or min(losses[-patience:]) < min(losses[:-patience]) * (1 - 1e-3)


@dataclass(frozen=True, eq=False)
class Trees:
    """A fitted booster, as plain arrays: `base` plus the sum of its trees, which are log odds if it is `logistic`."""

    bins: Bins
    grove: Grove
    base: float
    logistic: bool

    def __call__(self, block: Block) -> Floats:
        values = self.bins.apply(block.numbers, block.codes)
        index = self.base + self.grove.total(values, np.arange(values.shape[1]))
        return expit(index) if self.logistic else index


def _link(predictions: Floats, binary: bool) -> Floats:
    return special.logit(predictions.clip(1e-6, 1 - 1e-6)) if binary else predictions


@dataclass(frozen=True, eq=False)
class Continued:
    """Trees on top of one fold's model of `start`."""

    trees: Trees
    start: Fitted | None
    fold: int
    binary: bool

    def __call__(self, block: Block) -> Floats:
        index = self.trees(block)
        if self.start is not None:
            index += _link(self.start.predict(block, np.full(len(index), self.fold, np.int32)), self.binary)
        return expit(index) if self.binary else index


class _Booster:
    """One booster in training, with the rows that it is measured on. `start` is where its predictions begin.

    Boosters on the same rows may share `spaces`, so that working memory is held for each thread and not for each fold.
    """

    def __init__(
        self,
        settings: Boosting,
        task: Task,
        rows: Rows,
        training: Ints,
        held: Ints,
        target: Floats,
        start: Floats | None = None,
        spaces: Spaces | None = None,
    ) -> None:
        self.binary, (self.bins, self.values) = task.target.binary, binned(task, rows, settings.bins)
        count, mean_weight = len(training), rows.weights[training].mean()
        self.weights = rows.weights if mean_weight == 1 else rows.weights / mean_weight
        mean = float(self.weights[training] @ target[training]) / count
        self.base = 0.0 if start is not None else math.log((mean + 1e-6) / (1 - mean + 1e-6)) if self.binary else mean
        offsets = np.full(len(target), self.base) if start is None else start
        self.target = np.array(target) if self.binary else target - offsets
        self.scores = np.exp(offsets) if self.binary else np.zeros(len(target))
        # Far below any real gain, and far above rounding.
        least_gain = 1e-11 * float(self.weights[training] @ self.target[training] ** 2)
        rate = settings.learning_rate or min(max(count**0.5 / 900, 0.1), 0.3)
        self.settings = self.binary, float(rate), int(min(settings.min_leaf, max(count // 10, 2))), least_gain
        self.leaves = max(min(settings.leaves or int(min(max(count**0.5 / 5, 4), 31)), count), 2)
        self.rows = np.concatenate([training, held]).astype(np.uint32), count, _searched(count)
        self.held = self.rows[0][count:]
        room = min(_HISTOGRAMS, task.work.memory_limit / (4 * task.folds.count))
        self.new_space = partial(Space.of, len(target), self.bins.sizes, len(self.bins.edges), self.leaves, room)
        self.spaces = {} if spaces is None else spaces
        self.last_used: Ints | None = None  # all that a booster needs its space to remember
        self.trees, self.used = 0, 0
        self.roots, self.nodes, self.means = np.zeros(1, np.int64), np.empty((0, 3), np.int32), np.empty(0)
        self.sets = np.empty(0, np.uint16)

    def loss(self) -> float:
        """Summed over the held-out rows: the squared error, or for a 0/1 target the log loss."""
        target, scores = self.target[self.held], self.scores[self.held]
        losses = np.log1p(np.where(target > 0, 1 / scores, scores)) if self.binary else (target - scores) ** 2
        return float(self.weights[self.held] @ losses)

    def _space(self) -> Space:
        """This thread's working memory, cleared of any other booster's rows."""
        if (key := (threading.get_ident(), self.leaves)) not in self.spaces:
            self.spaces[key] = self.new_space()
        space = self.spaces[key]
        space.by_row.fill(0)
        if self.last_used is None:
            self.last_used = space.last_used.copy()
        return space._replace(last_used=self.last_used)

    def advance(self, trees: int = _TREES_PER_CHECK) -> float:
        """Grow more trees, and return the loss."""
        end, batch = self.trees + trees, max(int(_AT_ONCE / (3 * self.values.size)), 1)
        nodes, self.roots = self.roots[self.trees] + 2 * self.leaves * trees, _with_room(self.roots, end + 1)
        self.nodes, self.means = _with_room(self.nodes, nodes), _with_room(self.means, nodes)
        space = self._space()
        levels = min(len(space.listed), len(self.target) + 1)
        self.sets = _with_room(self.sets, self.used + trees * self.leaves * levels)
        (rows, trained, searched), (logistic, rate, min_leaf, least_gain) = self.rows, self.settings
        for first in range(self.trees, end, batch):
            checkpoint()
            self.used = boost(
                self.values, self.bins.sizes, rows, trained, searched, self.target, self.weights, self.scores, logistic,
                rate, min_leaf, least_gain, first, min(first + batch, end), space, self.roots, self.nodes,
                self.means, self.sets, self.used,
            )  # fmt: skip
        self.trees = end
        return self.loss()

    def model(self, trees: int, link: bool = True) -> Trees:
        """Its first `trees` trees."""
        end = self.roots[trees]
        roots, nodes, means = self.roots[: trees + 1].copy(), self.nodes[:end].copy(), self.means[:end].copy()
        grove = Grove(len(self.bins.edges), len(self.values), roots, nodes, means, self.sets[: self.used].copy())
        return Trees(self.bins, grove, self.base, self.binary and link)


def _searched(rows: int) -> int:
    """How many rows a tree searches for its splits. Its leaves' values come from all of them."""
    return min(max(math.isqrt(1500 * rows), rows // 5), rows)


def _with_room(array: NDArray[Any], length: int) -> NDArray[Any]:
    if len(array) >= length:
        return array
    longer = np.empty((2 * length, *array.shape[1:]), array.dtype)
    longer[: len(array)] = array
    return longer
