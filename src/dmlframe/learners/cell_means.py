"""In a table of counts, the mean of a combination of controls that stands for many rows is better than any model."""

from __future__ import annotations

import numpy as np

from dmlframe.core.arrays import Codes, Floats, Hashes
from dmlframe.core.batches import Batch, Block
from dmlframe.core.samples import Keyed
from dmlframe.kernels.hashing import hash_in_order
from dmlframe.learners.task import Fitted

_HALF_TRUST_ROWS = 1000  # rows in a cell whose own mean then counts as much as the model


class CellMeans(Fitted):
    """A model, moved towards each cell's mean in the training rows by as much as the cell's count warrants."""

    def __init__(self, model: Fitted) -> None:
        super().__init__(task := model.task)
        self.model, self.kept, self.members, self.notes = model, model.kept, model.members, model.notes

        def summarise(batch: Batch) -> Keyed:
            sums = []
            for fold in range(task.folds.count):
                weights = task.training_weights(batch, fold)
                sums += [batch.stands_for * (weights > 0), weights, weights * task.target.values(batch, fold)]
            return Keyed.of(*np.unique(_cells(task.features.block(batch)), return_inverse=True), np.array(sums))

        found = task.sample.reduce(summarise)
        rows, mass, totals = found.sums.reshape(task.folds.count, 3, -1).swapaxes(0, 1)
        self.cells, self.trust, self.means = (
            found.ids,
            rows / (rows + _HALF_TRUST_ROWS),
            totals / np.maximum(mass, 1e-300),
        )

    def _moved(self, predictions: Floats, block: Block, models: Codes) -> Floats:
        cells = _cells(block)
        place = self.cells.searchsorted(cells).clip(max=len(self.cells) - 1)
        return predictions + (self.cells[place] == cells) * self.trust[models, place] * (
            self.means[models, place] - predictions
        )

    def predict(self, block: Block, models: Codes) -> Floats:
        return self._moved(self.model.predict(block, models), block, models)

    def _held_out(self, batch: Batch) -> Floats:
        return self._moved(self.model.held_out(batch), self.task.features.block(batch), self.task.folds.held_out(batch))

    def disagreement(self, batch: Batch) -> Floats:
        return self.model.disagreement(batch)


def _cells(block: Block) -> Hashes:
    return hash_in_order([*(block.numbers + 0.0).view(np.uint64), *block.codes], block.numbers.shape[1])
