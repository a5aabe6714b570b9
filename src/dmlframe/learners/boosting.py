"""Gradient boosting on LightGBM, with the columns binned once for every fold and target."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy import special

from dmlframe.core.arrays import Floats, Ints
from dmlframe.core.batches import Block
from dmlframe.core.errors import check_number
from dmlframe.core.folds import salt
from dmlframe.core.libraries import library
from dmlframe.learners.base import Learner
from dmlframe.learners.linear_model import expit
from dmlframe.learners.rows import Predictor, RowModel, Rows, binned, collect, fit_rows
from dmlframe.learners.task import Fitted, Task

_STRIDE = 5  # trees between two looks at the held-out loss
_FIXED = {
    "verbosity": -1,
    "num_threads": 1,
    "deterministic": True,
    "min_data_in_bin": 1,
    "feature_pre_filter": False,
    "enable_bundle": False,
    "use_missing": False,
}


@dataclass(eq=False)
class Boosting(Learner):
    """Boosted trees, stopped when a held-out tenth of the training rows no longer gains.

    Attributes:
        trees: The most trees.
        learning_rate: The share of each tree that is added.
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
            run = Run(self, task, rows, training[~held | held.all()], training[held], target, fold)
            losses = [run.loss()]
            while gaining(losses, len(training)) and len(losses) <= self.trees / _STRIDE:
                losses.append(run.advance())
            return run.predictor(int(np.argmin(losses)))

        return fit_rows(task, train)


class Boosted(RowModel):
    gain = 0.0  # the share of the starting loss that the trees removed


def across_folds(task: Task, settings: Boosting, most: int, start: Fitted | None = None) -> Boosted | None:
    """Boost every fold in step, to the one number of trees with the least loss over the outer folds.

    It trains on at most `most` rows, and on what `start` leaves unexplained. None if trees add nothing.
    """
    rows, versions = collect(task, most)
    targets = [versions[fold % len(versions)] for fold in range(task.folds.count)]
    crossed, binary = task.folds.count > 1, task.target.binary

    def link(predictions: Floats) -> Floats:
        return special.logit(predictions.clip(1e-6, 1 - 1e-6)) if binary else predictions

    def begin(fold: int) -> Run | None:
        training, models = rows.training(task, fold), np.full(len(rows.weights), fold, np.int32)
        held = np.flatnonzero(rows.fold_block == (fold if crossed else rows.fold_block[0]))
        training = training if crossed else np.setdiff1d(training, held, assume_unique=True)
        if len(training) < 2 or np.ptp(targets[fold][training]) == 0:
            return None
        offsets = None if start is None else link(start.predict(rows.block, models))
        return Run(settings, task, rows, training, held, targets[fold], fold, offsets)

    runs = [run for run in task.each_fold(begin) if run is not None]
    if len(runs) < task.folds.count:
        return None
    losses = [sum(run.loss() for run in runs)]
    while len(losses) <= settings.trees / _STRIDE and gaining(losses, len(rows.weights)):
        losses.append(sum(task.sample.each(Run.advance, runs)))
    strides = int(np.argmin(losses))
    if losses[strides] > losses[0] * (1 - 5 / len(rows.weights)):  # no more than chance
        return None

    def predictor(fold: int) -> Predictor:
        trees = runs[fold].predictor(strides, link=False)

        def predict(block: Block) -> Floats:
            index = trees(block)
            if start is not None:
                index += link(start.predict(block, np.full(len(index), fold, np.int32)))
            return expit(index) if binary else index

        return predict

    boosted = Boosted(task, predictor)
    boosted.gain = 1 - losses[strides] / losses[0]
    return boosted


def gaining(losses: list[float], rows: int) -> bool:
    """Whether the last few looks still found a gain worth having."""
    if len(losses) == 2 and losses[1] > losses[0]:
        return False  # nothing from the start
    patience = 2 if rows > 5000 or min(losses) > 0.99 * losses[0] else 3
    return len(losses) <= patience or min(losses[-patience:]) < min(losses[:-patience]) * (1 - 1e-3)


class Run:
    """One booster in training, with the rows that it is measured on. `start` is where its predictions begin."""

    def __init__(
        self,
        settings: Boosting,
        task: Task,
        rows: Rows,
        training: Ints,
        held: Ints,
        target: Floats,
        fold: int,
        start: Floats | None = None,
    ) -> None:
        self.binary, self.bins = task.target.binary, binned(task, rows, settings.bins)[0]
        weights = rows.weights / rows.weights[training].mean()
        mean = np.average(target[training], weights=weights[training])
        if self.binary:
            self.base, self.unit = (0.0 if start is not None else float(np.log((mean + 1e-6) / (1 - mean + 1e-6)))), 1.0
            labels, offsets = target, np.full(len(target), self.base) if start is None else start
        else:
            # LightGBM holds labels in single precision, so they are given on a standard scale.
            left = target - (mean if start is None else start)
            self.base, self.unit = (float(mean) if start is None else 0.0), float(left[training].std()) or 1.0
            labels, offsets = left / self.unit, np.zeros(len(target))
        whole = task.work.once(("lightgbm", rows, settings.bins), lambda: _dataset(task, rows, settings.bins))

        def part(index: Ints) -> Any:
            data = whole.subset(index).construct()
            return (
                data.set_label(labels[index])
                .set_init_score(offsets[index])
                .set_weight(weights[index] if rows.weighted else None)
            )

        count = len(training)
        parameters = {
            **whole.params,
            "objective": "binary" if self.binary else "regression",
            "metric": "binary_logloss" if self.binary else "l2",
            "boost_from_average": False,
            "learning_rate": settings.learning_rate or (0.1 if count < 20_000 else 0.2),
            "num_leaves": settings.leaves or int(np.clip(count**0.5 / 5, 4, 31)),
            "min_data_in_leaf": min(settings.min_leaf, max(count // 10, 2)),
            "lambda_l2": 1.0,
            "min_data_per_group": 20,
            "force_row_wise": True,
            "seed": salt(task.seed, fold) % 2**31,
        }
        self.booster = library("lightgbm").Booster(parameters, part(training))
        self.mass = float(weights[held].sum())
        if len(held):
            self.booster.add_valid(part(held), "held")

    def loss(self) -> float:
        """Summed over the held-out rows."""
        return sum(self.mass * self.unit**2 * result[2] for result in self.booster.eval_valid())

    def advance(self) -> float:
        for _ in range(_STRIDE):
            self.booster.update()
        return self.loss()

    def predictor(self, strides: int, link: bool = True) -> Predictor:
        booster, bins, base, unit, logistic = (
            self.booster.free_dataset(),
            self.bins,
            self.base,
            self.unit,
            self.binary and link,
        )

        def predict(block: Block) -> Floats:
            index = np.full(block.numbers.shape[1], base)
            if strides:
                values = bins.apply(block.numbers, block.codes).T.astype(np.float32, order="C")
                index += unit * booster.predict(values, num_iteration=strides * _STRIDE, raw_score=True, num_threads=1)
            return expit(index) if logistic else index

        return predict


def _dataset(task: Task, rows: Rows, bins: int) -> Any:
    values = binned(task, rows, bins)[1]
    categories, parameters = list(range(len(rows.block.numbers), len(values))), {**_FIXED, "max_bin": bins + 1}
    table, labels = values.T.astype(np.float32), np.zeros(values.shape[1])
    return library("lightgbm").Dataset(table, labels, categorical_feature=categories, params=parameters).construct()
