"""Gradient boosting on LightGBM, with the columns binned once for every fold and target."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np

from dmlframe.arrays import Floats, Ints
from dmlframe.batches import Block
from dmlframe.errors import check_number
from dmlframe.folds import salt
from dmlframe.learners.base import Learner
from dmlframe.learners.linear_model import expit
from dmlframe.learners.rows import Predictor, Rows, binned, fit_rows
from dmlframe.learners.task import Fitted, Task

_BINS = 255
_STRIDE = 5  # trees between two looks at the held-out loss
_FIXED = {
    "verbosity": -1,
    "num_threads": 1,
    "deterministic": True,
    "max_bin": _BINS + 1,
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
    """

    name = "boosting"

    trees: int = 1000
    learning_rate: float | None = None
    leaves: int | None = None
    min_leaf: int = 20

    def check(self) -> None:
        check_number("trees", self.trees, 1, whole=True)
        check_number("learning_rate", self.learning_rate, 1e-6, 1, optional=True)
        check_number("leaves", self.leaves, 2, 4096, whole=True, optional=True)
        check_number("min_leaf", self.min_leaf, 1, whole=True)

    def cross_fit(self, task: Task) -> Fitted:
        def train(rows: Rows, training: Ints, target: Floats, fold: int) -> Predictor:
            held = rows.inner[training] % (10 if len(training) > 5000 else 5) == rows.inner[training[0]] % 5
            run = Run(self, task, rows, training[~held | held.all()], training[held], target, fold)
            losses = [run.loss()]
            while gaining(losses, len(training)) and len(losses) <= self.trees / _STRIDE:
                losses.append(run.advance())
            return run.predictor(int(np.argmin(losses)))

        return fit_rows(task, train)


def gaining(losses: list[float], rows: int) -> bool:
    """Whether the last few looks still found a gain worth having."""
    patience = 2 if rows > 5000 else 3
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
        import lightgbm

        self.binary, self.bins = task.target.binary, binned(task, rows, _BINS)[0]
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
        whole = task.work.once(("lightgbm", rows), lambda: _dataset(task, rows))

        def part(index: Ints) -> Any:
            data = whole.subset(index).construct()
            return (
                data.set_label(labels[index])
                .set_init_score(offsets[index])
                .set_weight(weights[index] if rows.weighted else None)
            )

        count = len(training)
        parameters = {
            **_FIXED,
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
        self.booster = lightgbm.Booster(parameters, part(training))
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


def _dataset(task: Task, rows: Rows) -> Any:
    import lightgbm

    values = binned(task, rows, _BINS)[1]
    categories = list(range(len(rows.block.numbers), len(values)))
    return lightgbm.Dataset(
        values.T.astype(np.float32), np.zeros(values.shape[1]), categorical_feature=categories, params=_FIXED
    ).construct()
