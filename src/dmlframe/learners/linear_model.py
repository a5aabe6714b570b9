"""Fitted coefficients, a set for each fold."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from dmlframe.core.arrays import Codes, Floats
from dmlframe.core.batches import Batch, Block, Layout
from dmlframe.core.pieces import piecewise
from dmlframe.kernels.products import linear_index
from dmlframe.learners.task import Fitted, Task


class Solution(NamedTuple):
    """One fold's coefficients."""

    coefs: Floats  # the intercept at the layout's centre, then a slope for each column
    converged: bool = True
    penalty: float = 0.0


def index_of(layout: Layout, block: Block, coefs: Floats, models: Codes | None = None) -> Floats:
    """Each row times `coefs[models]`, or times the one vector `coefs`."""
    every, chosen = (coefs[None], np.zeros(block.codes.shape[1], np.int32)) if models is None else (coefs, models)

    def index(span: slice, piece: Block) -> Floats:
        numbers = np.ascontiguousarray(piece.numbers)
        return linear_index(numbers, piece.codes, layout.first, layout.centre, every, chosen[span])

    return piecewise(block, index)


def expit(index: Floats) -> Floats:
    return 1 / (1 + np.exp(-index.clip(-30, 30)))


class LinearModel(Fitted):
    """A linear or logistic model for each fold."""

    def __init__(self, task: Task, solutions: Sequence[Solution], logistic: bool, selects: bool) -> None:
        super().__init__(task)
        self.coefs = np.array([solution.coefs for solution in solutions])
        self.penalties = [solution.penalty for solution in solutions]
        self.logistic = logistic
        self.kept = self.coefs[:, 1:] != 0 if selects else None
        if not all(solution.converged for solution in solutions):
            self.notes = (f"The solver for {task.target.name!r} did not converge.",)

    def predict(self, block: Block, models: Codes) -> Floats:
        index = index_of(self.task.features.layout, block, self.coefs, models)
        return expit(index) if self.logistic else index

    def disagreement(self, batch: Batch) -> Floats:
        return self._disagreement(batch)  # too cheap to be worth remembering
