"""Variables that follow cheaply from others. On many rows they are made a piece at a time, and not held."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import TypeGuard

import numpy as np

from dmlframe.core.arrays import Codes, Floats, Ints, spans
from dmlframe.core.batches import Block
from dmlframe.core.interrupts import PatientLock
from dmlframe.core.workers import Workers

_WORTH_HOLDING = 10_000_000  # values
_PIECE = 100_000  # values that stay in the cache
_FEWEST_ROWS = 2000

Maker = Callable[[slice | Ints], Floats]  # the numbers of some rows


class _Deferred(Block):
    """Code that asks for all the numbers at once may do so again and again, so from then on they are held."""

    held: Floats | None

    def __init__(self, make: Maker, shape: tuple[int, int], workers: Workers, codes: Codes, fewest_rows: int) -> None:
        super().__init__(None, codes)  # type: ignore[arg-type]
        self.make, self.shape, self.workers, self.lock = make, shape, workers, PatientLock()
        self.spans = spans(shape[1], max(_PIECE // max(shape[0], 1), fewest_rows))

    @property
    def numbers(self) -> Floats:
        with self.lock:
            if self.held is None:
                self.held = self.made(self.make, self.shape[0])
        return self.held

    @numbers.setter
    def numbers(self, held: Floats | None) -> None:
        self.held = held

    def take(self, rows: Ints) -> Block:
        return self.piece(rows) if self.held is None else super().take(rows)

    def piece(self, rows: slice | Ints) -> Block:
        return Block(self.make(rows), np.ascontiguousarray(self.codes[:, rows]))

    def made(self, make: Callable[[slice], Floats], count: int) -> Floats:
        out = np.empty((count, self.shape[1]))
        self.workers.map(lambda span: np.copyto(out[:, span], make(span)), self.spans)
        return out


def deferred(make: Maker, shape: tuple[int, int], workers: Workers, codes: Codes | None = None) -> Block:
    """The block of (variables, rows) that `make` gives any rows of, beside any categories."""
    codes = np.empty((0, shape[1]), np.int32) if codes is None else codes
    block = never_held(make, shape, workers, codes, _FEWEST_ROWS)
    return block if shape[0] * shape[1] > _WORTH_HOLDING else Block(block.numbers, codes)


def never_held(make: Maker, shape: tuple[int, int], workers: Workers, codes: Codes, fewest_rows: int) -> Block:
    """`deferred`, for one of many such blocks, however small."""
    return _Deferred(make, shape, workers, codes, fewest_rows)


def is_deferred(block: Block) -> TypeGuard[_Deferred]:
    return isinstance(block, _Deferred) and block.held is None


def pieces(block: Block) -> Iterator[tuple[slice, Block]]:
    """Runs of the rows with their values. A block that is held is one piece."""
    if is_deferred(block):
        return ((span, block.piece(span)) for span in block.spans)
    return iter([(slice(None), block)])


def piecewise(block: Block, function: Callable[[slice, Block], Floats]) -> Floats:
    """A value for each row, from a `function` of each of the `pieces`."""
    if not is_deferred(block):
        return function(slice(None), block)
    return block.made(lambda span: function(span, block.piece(span)), 1)[0]
