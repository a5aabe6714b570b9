"""A list of steps that turns a frame's columns into some numbers for each row."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import accumulate
from typing import Any

import numpy as np

from dmlframe.core.arrays import Floats
from dmlframe.core.interrupts import checkpoint
from dmlframe.saving.kinds import Stored, require
from dmlframe.saving.steps import Product, Step, Total

_ROWS, _VALUES = 16_384, 4_000_000  # that are worked on at once, at most


@dataclass(frozen=True, eq=False)
class Program(Stored):
    """Steps that run in order. Values are numbered: first the `width` inputs, and then what each step gives."""

    kind = "program"

    width: int
    steps: tuple[Step, ...]
    outputs: tuple[int, ...]

    def check(self) -> None:
        for place, step in enumerate(self.steps, self.width):
            require(all(0 <= each < place for each in step.of), "a step reads a later one")
            require(len(step.of) == 1 or not step.single, "a step reads the wrong number of values")
        require(all(0 <= each < self.width + len(self.steps) for each in self.outputs), "an output does not exist")

    @property
    def reads(self) -> set[int]:
        """The inputs that it depends on."""
        return {each for of in (self.outputs, *(step.of for step in self.steps)) for each in of if each < self.width}

    @cached_property
    def _schedule(self) -> tuple[list[list[int]], int]:
        """The values that can be let go after each step, and how many rows then fit at once."""
        last = {each: place for place, step in enumerate(self.steps) for each in step.of}
        done: list[list[int]] = [[] for _ in self.steps]
        for each in last.keys() - set(self.outputs):
            done[last[each]].append(each)
        held = max(accumulate((1 - len(each) for each in done), initial=self.width + 1))
        return done, min(max(_VALUES // held, 256), _ROWS)

    def __call__(self, inputs: Floats) -> Floats:
        """(outputs, rows) from (inputs, rows)."""
        out, (done, size) = np.empty((len(self.outputs), inputs.shape[1])), self._schedule
        for start in range(0, inputs.shape[1], size):
            checkpoint()
            part = inputs[:, start : start + size]
            values: list[Any] = list(part)
            for step, unneeded in zip(self.steps, done, strict=True):
                values.append(step([values[each] for each in step.of], part.shape[1]))
                for each in unneeded:
                    values[each] = None
            for row, each in zip(out, self.outputs, strict=True):
                row[start : start + size] = values[each]
        return out


class Builder:
    """Writes a program. An equal step is written once, sums of sums are merged, and what nothing reads is left out."""

    def __init__(self, width: int) -> None:
        self.width = width
        self._places: dict[Step, int] = {}
        self._steps: dict[int, Step] = {}

    def add(self, step: Step) -> int:
        """The place of the step's value."""
        place = self._places.setdefault(step, self.width + len(self._places))
        self._steps[place] = step
        return place

    def total(self, terms: Iterable[tuple[float, int]], constant: float = 0.0) -> int:
        weights: dict[int, float] = defaultdict(float)
        for weight, place in terms:
            inner = self._steps.get(place)
            inner = inner if isinstance(inner, Total) else Total((place,), (1.0,), 0.0)
            constant += weight * inner.constant
            for each, factor in zip(inner.of, inner.weights, strict=True):
                weights[each] += float(weight * factor)
        kept = {place: weight for place, weight in weights.items() if weight}
        return self.add(Total(tuple(kept), tuple(kept.values()), float(constant)))

    def product(self, factors: Sequence[int]) -> int:
        if not factors:
            return self.total((), 1.0)
        return factors[0] if len(factors) == 1 else self.add(Product(tuple(factors)))

    def program(self, outputs: Sequence[int]) -> Program:
        needed = set(outputs)
        for place in sorted(self._steps, reverse=True):
            if place in needed:
                needed.update(self._steps[place].of)
        new = {old: place for place, old in enumerate(sorted(needed | set(range(self.width))))}
        steps = (self._steps[old] for old in new if old >= self.width)
        renumbered = tuple(replace(step, of=tuple(new[each] for each in step.of)) for step in steps)
        return Program(self.width, renumbered, tuple(new[each] for each in outputs))
