"""Variables that follow cheaply from others. On many rows they are made a piece at a time, and not held."""

from __future__ import annotations

from collections.abc import Callable, Iterator

import numpy as np

from dmlframe.core.arrays import Floats, Ints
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

    def __init__(self, make: Maker, shape: tuple[int, int], workers: Workers) -> None:
        super().__init__(None, np.empty((0, shape[1]), np.int32))  # type: ignore[arg-type]
        self.make, self.shape, self.workers, self.lock = make, shape, workers, PatientLock()

    @property
    def numbers(self) -> Floats:
        with self.lock:
            if self.held is None:
                self.held = _made(self.make, self.shape, self.workers)
        return self.held

    @numbers.setter
    def numbers(self, held: Floats | None) -> None:
        self.held = held

    def take(self, rows: Ints) -> Block:
        return Block.of(self.make(rows)) if self.held is None else super().take(rows)


def deferred(make: Maker, shape: tuple[int, int], workers: Workers) -> Block:
    """The block of (variables, rows) that `make` gives any rows of."""
    if shape[0] * shape[1] > _WORTH_HOLDING:
        return _Deferred(make, shape, workers)
    return Block.of(_made(make, shape, workers))


def pieces(block: Block) -> Iterator[tuple[slice, Block]]:
    """Runs of the rows with their values. A block that is held is one piece."""
    if isinstance(block, _Deferred) and block.held is None:
        return ((span, Block.of(block.make(span))) for span in _spans(block.shape))
    return iter([(slice(None), block)])


def piecewise(block: Block, function: Callable[[slice, Block], Floats]) -> Floats:
    """A value for each row, from a `function` of each of the `pieces`."""
    if not isinstance(block, _Deferred) or block.held is not None:
        return function(slice(None), block)
    return _made(lambda span: function(span, Block.of(block.make(span))), block.shape, block.workers, 1)[0]


def _made(
    make: Callable[[slice], Floats], shape: tuple[int, int], workers: Workers, count: int | None = None
) -> Floats:
    out = np.empty((count or shape[0], shape[1]))
    workers.map(lambda span: np.copyto(out[:, span], make(span)), _spans(shape))
    return out


def _spans(shape: tuple[int, int]) -> list[slice]:
    step = max(_PIECE // shape[0], _FEWEST_ROWS) if shape[0] else shape[1]
    return [slice(start, start + step) for start in range(0, shape[1], step)]
