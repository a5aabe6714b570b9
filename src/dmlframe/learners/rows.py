"""Learners that need the rows themselves. They train on a hashed sample, which is the same on every source."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from dmlframe.core.arrays import Codes, Floats, Hashes, Ints, Mask
from dmlframe.core.batches import Batch, Block
from dmlframe.core.errors import DMLError
from dmlframe.core.folds import hash_order
from dmlframe.core.memory import reserved
from dmlframe.core.moments import check_memory
from dmlframe.kernels.hashing import scramble
from dmlframe.learners.binning import Bins
from dmlframe.learners.task import Fitted, Task

Predictor = Callable[[Block], Floats]
_SALT = 0x5A3F1E  # keeps the sample apart from the folds
_PREDICTED_AT_ONCE = 16_384  # rows


@dataclass(frozen=True, eq=False)
class Rows:
    """A task's training sample, in an order that depends only on the rows' ids."""

    block: Block
    weights: Floats
    fold_block: Codes
    inner: Codes  # ten inner folds, which keep clusters whole
    clusters: Hashes  # of the first cluster column; without one, the rows' own ids

    def training(self, task: Task, fold: int) -> Ints:
        """The rows that one fold's model learns from."""
        return np.flatnonzero(task.folds.training[fold][self.fold_block])

    def held_out(self, task: Task, versions: Floats) -> tuple[Codes, Floats]:
        """For each row, the model that did not see it, and the version of the target that this model aims at."""
        models = self.fold_block if task.folds.count > 1 else np.zeros_like(self.fold_block)
        return models, versions[models % len(versions), np.arange(len(models))]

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
    stays = task.sample.resident is not None
    # The lowest hashes are wanted. Hashes are uniform, so a cut a little too generous leaves enough of them.
    cut = np.uint64(min(int((count + 6 * count**0.5 + 10) / task.rows * 2**64), 2**64 - 1))

    def arrays_of(batch: Batch, rows: Ints) -> list[np.ndarray]:
        block, clusters = features.block(batch).take(rows), batch.clusters[0] if len(batch.clusters) else batch.ids
        values = np.concatenate([target.versions(batch).take(rows, axis=1) for target in targets])
        rest = task.weights(batch), split.block(batch), split.inner(batch, 10), clusters
        return [values, block.numbers, block.codes, *(array.take(rows) for array in rest)]

    def summarise(batch: Batch) -> list[_Part]:
        hashes = scramble(batch.ids, _SALT)
        rows = np.flatnonzero((hashes <= cut) & (task.weights(batch) > 0))
        if stays:  # the rows can then go straight to their places, with no copy in between
            return [_Part(hashes[rows], lambda some: arrays_of(batch, rows[some]))]
        return [_Part(hashes[rows], partial(_taken, arrays_of(batch, rows)))]

    def gather() -> tuple[Rows, Floats]:
        values, numbers, codes, *rest = _lowest_hashes(task.sample.reduce(summarise), count)
        return work.once(key, lambda: Rows(Block(numbers, codes), *rest)), values

    key = "rows", split, features, task.arm, count
    rows, values = work.once((key, targets), gather)
    first = targets.index(task.target)
    return rows, values[first : first + task.target.count]


class _Part(NamedTuple):
    """One batch's candidates for the sample."""

    hashes: Hashes
    arrays: Callable[[Ints], list[np.ndarray]]  # of some of them


def _taken(arrays: list[np.ndarray], rows: Ints) -> list[np.ndarray]:
    return [array.take(rows, axis=-1) for array in arrays]


def _lowest_hashes(parts: list[_Part], count: int) -> list[np.ndarray]:
    """The arrays of the `count` rows with the lowest hashes, in that order. It empties `parts` as it goes."""
    order = hash_order(np.concatenate([part.hashes for part in parts]))
    if len(parts) == 1:
        return parts[0].arrays(order[:count])
    ranks, count = np.empty_like(order), min(count, len(order))
    ranks[order] = np.arange(len(order))
    del order
    whole: list[np.ndarray] = []
    while parts:
        hashes, arrays = parts.pop()
        ranks, own = np.split(ranks, [len(ranks) - len(hashes)])
        found = arrays(kept := np.flatnonzero(own < count))
        whole, places = whole or [np.empty((*each.shape[:-1], count), each.dtype) for each in found], own[kept]
        for out, values in zip(whole, found, strict=True):
            for out_row, row in zip(np.atleast_2d(out), np.atleast_2d(values), strict=True):
                out_row[places] = row
    return whole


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
        return predict_each(self.predictors, block, models)


def predict_each(predictors: Sequence[Predictor], block: Block, models: Codes) -> Floats:
    """Each row's prediction by the predictor numbered beside it. Few rows at a time, since its terms may be many."""
    out = np.full(len(models), np.nan)
    for model, predictor in enumerate(predictors):
        rows = np.flatnonzero(models == model)
        for start in range(0, len(rows), _PREDICTED_AT_ONCE):
            some = rows[start : start + _PREDICTED_AT_ONCE]
            out[some] = predictor(block.take(some))
    return out


@dataclass(frozen=True)
class Constant:
    """The predictor for a target that does not vary, or that has no controls."""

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
