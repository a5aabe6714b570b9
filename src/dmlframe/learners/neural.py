"""A small neural network, on scikit-learn's perceptron."""

from __future__ import annotations

import copy
import inspect
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from dmlframe.core.arrays import Floats, Ints
from dmlframe.core.batches import Block, Layout
from dmlframe.core.errors import DMLError, check_number
from dmlframe.core.folds import salt
from dmlframe.core.interrupts import checkpoint
from dmlframe.core.libraries import guarded, library
from dmlframe.learners.base import Learner
from dmlframe.learners.rows import Predictor, Rows, fit_tables
from dmlframe.learners.task import Fitted, Task

_PATIENCE = 8  # rounds without a better held-out loss


def _inputs(layout: Layout, centre: Floats, spread: Floats, block: Block) -> np.ndarray:
    """The network's inputs. arcsinh tames long tails; single precision is faster, and hides rounding."""
    scaled = 2 * np.arcsinh((block.numbers - centre) / spread / 2)
    return layout.dense(Block(scaled, block.codes)).T.astype(np.float32, order="C")


@dataclass(frozen=True, eq=False)
class Perceptron:
    """One fold's model: a `network` between scaled columns and a scaled target."""

    layout: Layout
    centre: Floats
    spread: Floats
    network: Any
    mean: float
    unit: float
    binary: bool

    def __call__(self, block: Block) -> Floats:
        # Predicting in double precision keeps the rounding from depending on the size of the batch.
        inputs = _inputs(self.layout, self.centre, self.spread, block).astype(float)
        values = self.mean + self.unit * self.network.predict(inputs)
        return values.clip(1e-3, 1 - 1e-3) if self.binary else values


@dataclass(eq=False)
class NeuralNet(Learner):
    """A network of rectified units, trained by Adam on scaled data until a held-out tenth stops improving.

    Attributes:
        layers: The width of each hidden layer.
        penalty: The weight decay.
        learning_rate: Adam's step.
        epochs: The most rounds of training.
    """

    name = "neural_net"

    layers: tuple[int, ...] = (64, 32)
    penalty: float = 0.3
    learning_rate: float = 0.003
    epochs: int = 200

    def check(self) -> None:
        for width in self.layers:
            check_number("layers", width, 1, whole=True)
        check_number("penalty", self.penalty, 0)
        check_number("learning_rate", self.learning_rate, 1e-9)
        check_number("epochs", self.epochs, 1, whole=True)

    def cross_fit(self, task: Task) -> Fitted:
        layout = task.features.layout

        def train(rows: Rows, training: Ints, target: Floats, fold: int) -> Predictor:
            numbers = rows.block.numbers[:, training]
            centre, spread = numbers.mean(axis=1, keepdims=True), numbers.std(axis=1, keepdims=True)
            spread[np.ptp(numbers, axis=1) == 0] = np.inf
            inputs = partial(_inputs, layout, centre, spread)
            x, weights = inputs(rows.block.take(training)), rows.weights[training] / rows.weights[training].mean()
            mean, unit = target[training].mean(), target[training].std()
            y, weights = ((target[training] - mean) / unit).astype(np.float32), weights.astype(np.float32)
            held = rows.inner[training] == rows.inner[training[0]]
            fitting = ~held if not held.all() else held
            model = library("sklearn.neural_network").MLPRegressor(
                hidden_layer_sizes=self.layers,
                alpha=self.penalty * min(1.0, 2000 / len(y)),
                learning_rate_init=self.learning_rate,
                batch_size=min(int(fitting.sum()), max(128, min(len(y) // 50, 1024))),
                random_state=np.random.RandomState(salt(task.seed, fold) % 2**31),
            )
            data = (x[fitting], y[fitting], weights[fitting])[: 3 if rows.weighted else 2]
            if rows.weighted and "sample_weight" not in inspect.signature(model.partial_fit).parameters:
                raise DMLError("neural_net needs scikit-learn 1.7 to take weights. Upgrade it, or use another learner.")
            best, least, waited = model, np.inf, 0
            for _ in range(self.epochs):
                checkpoint()  # the perceptron swallows a KeyboardInterrupt
                model.partial_fit(*data)
                loss = np.average((model.predict(x[held]) - y[held]) ** 2, weights=weights[held])
                best, least, waited = (copy.deepcopy(model), loss, 0) if loss < least else (best, least, waited + 1)
                if waited == _PATIENCE:
                    break
            return Perceptron(layout, centre, spread, best, mean, unit, task.target.binary)

        return fit_tables(task, lambda *arguments: guarded(lambda: train(*arguments)))
