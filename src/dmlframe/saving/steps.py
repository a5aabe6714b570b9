"""The kinds of arithmetic that a stored model is made of. Each step turns earlier values into one number a row."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import reduce
from typing import ClassVar

import numpy as np

from dmlframe.core.arrays import Floats, Ints
from dmlframe.core.batches import Block
from dmlframe.saving.kinds import Attached, Stored, require

_CACHED = 1 << 15  # values


@dataclass(frozen=True, eq=False)
class Step(Stored):
    """One operation of a program.

    Steps without arrays compare by value, so that the folds' models share those that they have in common.
    """

    single: ClassVar[bool] = True  # whether it reads just one value

    of: tuple[int, ...]  # the places of the values that it reads

    def __call__(self, values: list[Floats], rows: int) -> Floats:
        """It must leave `values` as they are."""
        raise NotImplementedError


@dataclass(frozen=True)
class Filled(Step):
    kind = "filled"

    value: float

    def __call__(self, values: list[Floats], rows: int) -> Floats:
        gaps = np.isnan(values[0])
        return np.where(gaps, self.value, values[0]) if gaps.any() else values[0]


@dataclass(frozen=True)
class Missing(Step):
    kind = "missing"

    def __call__(self, values: list[Floats], rows: int) -> Floats:
        return np.isnan(values[0]).astype(float)


@dataclass(frozen=True)
class Scaled(Step):
    kind = "scaled"

    centre: float
    unit: float = 1.0

    def __call__(self, values: list[Floats], rows: int) -> Floats:
        if self.unit == -1:
            return self.centre - values[0]
        return values[0] - self.centre if self.unit == 1 else (values[0] - self.centre) / self.unit


@dataclass(frozen=True)
class Clipped(Step):
    kind = "clipped"

    low: float
    high: float = np.inf

    def __call__(self, values: list[Floats], rows: int) -> Floats:
        return values[0].clip(self.low, self.high)


@dataclass(frozen=True)
class Between(Step):
    """1 above `low` and up to `high`, and otherwise 0."""

    kind = "between"

    low: float
    high: float

    def __call__(self, values: list[Floats], rows: int) -> Floats:
        return ((values[0] > self.low) & (values[0] <= self.high)).astype(float)


@dataclass(frozen=True)
class Arcsinh(Step):
    kind = "arcsinh"

    def __call__(self, values: list[Floats], rows: int) -> Floats:
        return np.arcsinh(values[0])


@dataclass(frozen=True, eq=False)
class Lookup(Step):
    """The entry of `table` for a level's code. The last entry answers every higher code."""

    kind = "lookup"

    table: Floats

    def check(self) -> None:
        require(self.table.ndim == 1 and len(self.table), "a lookup has no table")

    def __call__(self, values: list[Floats], rows: int) -> Floats:
        return self.table.take(values[0].astype(np.intp), mode="clip")


@dataclass(frozen=True, eq=False)
class Piecewise(Step):
    """A polynomial below the first knot and one from each knot on, in the distance from that knot."""

    kind = "piecewise"

    knots: Floats
    coefs: Floats  # (powers from the highest down, knots + 1)

    def check(self) -> None:
        require(self.knots.ndim == 1 and self.knots.size and self.coefs.size, "a curve has no knots")
        require(self.coefs.shape[1:] == (len(self.knots) + 1,), "a curve's pieces do not match its knots")

    def __call__(self, values: list[Floats], rows: int) -> Floats:
        piece = self.knots.searchsorted(values[0], "right")
        distance = values[0] - self.knots.take(piece - 1, mode="clip")
        return reduce(lambda total, each: total * distance + each, (row.take(piece) for row in self.coefs))


@dataclass(frozen=True)
class Total(Step):
    kind, single = "sum", False

    weights: tuple[float, ...]
    constant: float

    def check(self) -> None:
        require(len(self.weights) == len(self.of), "a sum's weights do not match its terms")

    def __call__(self, values: list[Floats], rows: int) -> Floats:
        total, term = np.full(rows, self.constant), np.empty(rows)
        for weight, each in zip(self.weights, values, strict=True):
            total += np.multiply(each, weight, out=term)
        return total


@dataclass(frozen=True)
class Product(Step):
    kind, single = "product", False

    def check(self) -> None:
        require(self.of, "a product has no factors")

    def __call__(self, values: list[Floats], rows: int) -> Floats:
        return reduce(np.multiply, values)


@dataclass(frozen=True)
class Median(Step):
    kind, single = "median", False

    def check(self) -> None:
        require(self.of, "a median has no values")

    def __call__(self, values: list[Floats], rows: int) -> Floats:
        return np.median(values, axis=0)


@dataclass(frozen=True, eq=False)
class Radial(Step):
    """A weighted sum of (1 + r)·exp(−r), where r is the distance from each centre, divided by `length`."""

    kind, single = "radial", False

    centres: Floats  # (values, centres)
    weights: Floats
    length: float

    def check(self) -> None:
        fits = self.weights.ndim == 1 and self.centres.shape == (len(self.of), len(self.weights))
        require(fits and self.centres.size and self.length > 0, "a kernel's centres do not match its weights")

    def __call__(self, values: list[Floats], rows: int) -> Floats:
        # |x − c|² = x·x − 2c·x + c·c, which is one matrix product.
        points, centres = np.array(values) / self.length, self.centres / self.length
        points = np.vstack([points, (points * points).sum(axis=0), np.ones(rows)]).T
        centres = np.vstack([-2 * centres, np.ones(len(self.weights)), (centres * centres).sum(axis=0)])
        total, size = np.empty(rows), max(_CACHED // len(self.weights), 1)
        for start in range(0, rows, size):
            distances = points[start : start + size] @ centres
            np.sqrt(np.abs(distances, out=distances), out=distances)
            decay = np.exp(-distances)
            distances *= decay
            total[start : start + size] = decay @ self.weights + distances @ self.weights
        return total


@dataclass(frozen=True, eq=False)
class Network(Step):
    """Layers of linear units. All but the last, which has one unit, are rectified."""

    kind, single = "network", False

    weights: tuple[Floats, ...]  # (units, units of the layer before)
    biases: tuple[Floats, ...]

    def check(self) -> None:
        widths = [len(self.of), *(each.size for each in self.biases)]
        shapes = [(each.shape, bias.ndim) for each, bias in zip(self.weights, self.biases, strict=True)]
        fits = shapes == [((units, before), 1) for units, before in zip(widths[1:], widths, strict=False)]
        require(fits and self.of and self.biases and widths[-1] == 1, "a network's layers do not match")

    def __call__(self, values: list[Floats], rows: int) -> Floats:
        units = np.array(values)
        for layer, (weights, biases) in enumerate(zip(self.weights, self.biases, strict=True)):
            units = weights @ (np.maximum(units, 0) if layer else units) + biases[:, None]
        return units[0]


def block_of(values: list[Floats], sizes: Ints, rows: int) -> Block:
    """Encoded columns as learners take them. The last are categories of these `sizes`."""
    count = len(values) - len(sizes)
    codes = np.array(values[count:], np.int32).reshape(len(sizes), rows)
    codes[codes >= sizes[:, None]] = -1
    return Block(np.array(values[:count], float).reshape(count, rows), codes)


@dataclass(frozen=True)
class Borrowed:
    """A fitted estimator of another library."""

    label: str
    predict: Callable[[Block], Floats]


@dataclass(frozen=True, eq=False)
class Foreign(Step):
    """Another library's prediction. Only a pickle can hold it."""

    kind, single = "foreign", False

    sizes: Ints
    model: Attached

    def check(self) -> None:
        require(isinstance(self.model, Borrowed), "it refers to code that it does not hold")

    def __call__(self, values: list[Floats], rows: int) -> Floats:
        return self.model.predict(block_of(values, self.sizes, rows))
