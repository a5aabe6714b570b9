"""Learners that need the rows themselves. They train on a hashed sample, which is the same on every source."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from dmlframe.core.arrays import Codes, Floats, Hashes, Ints, Mask
from dmlframe.core.batches import Batch, Block
from dmlframe.core.errors import DMLError
from dmlframe.core.memory import reserved
from dmlframe.core.moments import check_memory
from dmlframe.kernels.hashing import scramble
from dmlframe.learners.binning import Bins
from dmlframe.learners.task import Fitted, Task

Predictor = Callable[[Block], Floats]
_SALT = 0x5A3F1E  # keeps the sample apart from the folds


@dataclass(frozen=True, eq=False)
class Rows:
    """A task's training sample, in an order that depends only on the rows' ids."""

    block: Block
    weights: Floats
    fold_block: Codes
    inner: Codes  # ten inner folds, which keep clusters whole
    clusters: Hashes  # of the first cluster column; without one, the rows' own ids

    def training(self, task: Task, fold: int) -> Ints:
        return np.flatnonzero(task.folds.training[fold][self.fold_block])

    def independent(self, target: Floats) -> Mask:
        """All the rows; or for a target that is set for whole clusters, one row of each."""
        _, first, place = np.unique(self.clusters, return_index=True, return_inverse=True)
        if (target[first][place] != target).any():
            return np.ones(len(target), bool)
        return np.isin(np.arange(len(target)), first)

    @cached_property
    def weighted(self) -> bool:
        return bool(self.weights.min() < self.weights.max())


def collect(task: Task, most: int | None = None) -> tuple[Rows, Floats]:
    """At most `most` and `max_train_rows` rows, with the target's versions. Targets share the `Rows`."""
    work, features, split = task.work, task.features, task.folds.split
    count = min(task.rows, most or task.rows, work.max_train_rows or task.rows)
    check_rows(task, count, 24.0 * count * len(features.layout.sources))
    targets = work.companions if task.target in work.companions else (task.target,)
    # The lowest hashes are wanted. Hashes are uniform, so a cut a little too generous leaves enough of them.
    cut = np.uint64(min(int((count + 6 * count**0.5 + 10) / task.rows * 2**64), 2**64 - 1))

    def summarise(batch: Batch) -> list[tuple[Block, Hashes, Floats, Floats, Codes, Codes, Hashes]]:
        hashes, weights = scramble(batch.ids, _SALT), task.weights(batch)
        rows = np.flatnonzero((hashes <= cut) & (weights > 0))
        values = np.concatenate([target.versions(batch) for target in targets])
        clusters = batch.clusters[0] if len(batch.clusters) else batch.ids
        arrays = hashes, values, weights, split.block(batch), split.inner(batch, 10), clusters
        return [(features.block(batch).take(rows), *(array.take(rows, axis=-1) for array in arrays))]  # type: ignore[list-item]

    def gather() -> tuple[Rows, Floats]:
        blocks, *parts = zip(*task.sample.reduce(summarise), strict=True)
        hashes, *arrays = (np.concatenate(part, axis=-1) for part in parts)
        order = hashes.argsort()[:count]
        values, *rest = (array.take(order, axis=-1) for array in arrays)
        return work.once(key, lambda: Rows(Block.join(blocks).take(order), *rest)), values

    key = "rows", split, features, task.arm, count
    rows, values = work.once((key, targets), gather)
    first = targets.index(task.target)
    return rows, values[first : first + task.target.count]


def check_rows(task: Task, count: int, needed: float, remedy: str = "Set max_train_rows=") -> None:
    """Refuse to train on `count` rows, if the bytes `needed` for that pass the memory limit."""
    if needed > (limit := task.work.memory_limit):
        raise DMLError(
            f"Training on {count:,} rows needs about {needed / 1e9:.3g} GB, past the memory limit of "
            f"{limit / 1e9:.3g} GB. {remedy}, or raise memory_limit=."
        )


def fit_tables(task: Task, train: Callable[[Rows, Ints, Floats, int], Predictor]) -> RowModel:
    """`fit_rows` for a learner that spells out each fold's table, with a column for each level."""
    layout, limit = task.features.layout, task.work.memory_limit
    needed = 16.0 * min(task.rows, task.work.max_train_rows or task.rows) * layout.width
    check_memory(needed, limit, layout)

    def in_turn(rows: Rows, training: Ints, target: Floats, fold: int) -> Predictor:
        with reserved(2 * needed, limit):
            return train(rows, training, target, fold)

    return fit_rows(task, in_turn)


def binned(task: Task, rows: Rows, most: int | None = None) -> tuple[Bins, NDArray[np.uint16]]:
    """The rows in bins, made once for every fold and target."""

    def make() -> tuple[Bins, NDArray[np.uint16]]:
        bins = Bins.of(rows.block.numbers, rows.block.codes, task.features.layout.sizes, most)
        return bins, bins.apply(rows.block.numbers, rows.block.codes)

    return task.work.once(("bins", rows, most), make)


class RowModel(Fitted):
    """A predictor for each fold. Where only held-out predictions in memory are wanted, each is used and dropped."""

    def __init__(self, task: Task, train: Callable[[int], Predictor]) -> None:
        super().__init__(task)
        batches = task.sample.resident
        self.predictors: Sequence[Predictor] = ()
        if batches is None or task.stores_models:
            self.predictors = task.each_fold(train)
            return
        # Each row is predicted by its own model and, to measure their disagreement, by the two that follow.
        steps = range(3 if task.may_be_noisy else 1)
        outs = [np.empty((len(steps), batch.size)) for batch in batches]
        models = [np.array([task.folds.following(batch, step) for step in steps]) for batch in batches]

        def train_and_predict(fold: int) -> None:
            wanted = [np.nonzero(each == fold) for each in models]
            if not any(len(rows) for _, rows in wanted):
                return
            blocks = [task.features.block(batch).take(rows) for batch, (_, rows) in zip(batches, wanted, strict=True)]
            predictions = np.split(train(fold)(Block.join(blocks)), np.cumsum([len(rows) for _, rows in wanted]))
            for out, places, values in zip(outs, wanted, predictions, strict=False):
                out[places] = values

        task.each_fold(train_and_predict)
        for batch, out in zip(batches, outs, strict=True):
            batch.memo[self.token] = out[0]
            batch.memo[self.token, "disagreement"] = out[1] - out[2] if len(out) > 1 else np.zeros(batch.size)

    def predict(self, block: Block, models: Codes) -> Floats:
        if not self.predictors:
            raise RuntimeError("These models were dropped after their held-out rows. Fit them with keep_models.")
        out = np.full(len(models), np.nan)
        for model, predictor in enumerate(self.predictors):
            if len(rows := np.flatnonzero(models == model)):
                out[rows] = predictor(block.take(rows))
        return out


@dataclass(frozen=True)
class Constant:
    value: float

    def __call__(self, block: Block) -> Floats:
        return np.full(block.numbers.shape[1], self.value)


def fit_rows(task: Task, train: Callable[[Rows, Ints, Floats, int], Predictor], most: int | None = None) -> RowModel:
    """Cross-fit with `train(rows, training, target, fold)`, which never sees a constant target or no features."""
    rows, versions = collect(task, most)

    def fit(fold: int) -> Predictor:
        training, target = rows.training(task, fold), versions[fold % len(versions)]
        if len(training) < 2:
            raise DMLError(
                f"A fold has {len(training)} rows to learn {task.target.name!r} from. Raise max_train_rows=."
            )
        if task.features.layout.width and np.ptp(target[training]) > 0:
            return train(rows, training, target, fold)
        mean = float(np.average(target[training], weights=rows.weights[training]))
        return Constant(mean)

    return RowModel(task, fit)
