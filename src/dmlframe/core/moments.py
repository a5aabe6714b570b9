"""Cross-products of features and targets for each cell of outer block and inner fold: all a linear learner needs."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import numpy as np

from dmlframe.core.arrays import Codes, Floats, Ints, Mask
from dmlframe.core.batches import Batch, Block, Features, Layout
from dmlframe.core.errors import DMLError
from dmlframe.core.interrupts import checkpoint
from dmlframe.core.pieces import is_deferred, pieces
from dmlframe.core.samples import Sample
from dmlframe.core.sparse import Entries, level_products
from dmlframe.kernels import products
from dmlframe.kernels.gram import Gram, Source, summarise
from dmlframe.kernels.lanes import WIDTH, padded

MANY_LEVELS = 150  # past this, most products are between levels that never meet
_SMALL = 150e6  # bytes of cells that are always worth summing in advance
_COPIED, _AT_ONCE = 4e6, 4096  # bytes of cells that every batch may have a copy of; past that, rows at a time
_NO_COLUMNS = np.empty(0, np.int64), np.empty((0, 0))
_NOTHING = Source(
    cells=np.empty((0, 0, 0, 0)),
    rows=np.empty((0, 0, 0)),
    others=np.empty((0, 0), np.int32),
    values=np.empty((0, 0)),
    weights=np.empty(0),
    block=np.empty(0, np.int32),
    inner=np.empty(0, np.int32),
    squares=np.empty((0, 0, 0)),
    starts=np.empty(0, np.int64),
    partners=np.empty(0, np.int64),
    nonzero=np.empty((0, 0)),
)

# For a batch: the targets' values, the weights, and each row's block and inner fold.
Rows = Callable[[Batch], tuple[Floats, Floats, Codes, Codes]]


@dataclass(frozen=True, eq=False)
class Moments:
    """Columns are the constant, the features and the targets, each less its centre, and then padding."""

    source: Source
    features: int
    memory_limit: float
    entries: Entries | None = None  # in place of the source, where few products are not zero

    @staticmethod
    def of_cells(cells: Floats, features: int, memory_limit: float) -> Moments:
        return Moments(_NOTHING._replace(cells=cells, squares=cells.diagonal(0, 2, 3).copy()), features, memory_limit)

    @staticmethod
    def of_entries(entries: Entries, features: int, memory_limit: float) -> Moments:
        return Moments(_NOTHING._replace(squares=entries.squares), features, memory_limit, entries)

    @property
    def combines(self) -> bool:
        """Whether the products of a sum of the targets follow without the rows."""
        return self.summed or self.entries is not None

    @property
    def summed(self) -> bool:
        return self.source.cells.shape[2] > 0

    def combined(self, factors: Mapping[int, float]) -> Moments:
        """The products with one target alone: the sum of these targets, each times its factor."""
        old, first = self.source.cells, 1 + self.features
        targets, weights = first + np.array(list(factors)), np.array(list(factors.values()))
        if self.entries is not None:
            every = np.bincount(list(factors), weights, self.entries.columns[-1] + 1 - first).astype(float)
            return Moments.of_entries(self.entries.combined(first, every), self.features, self.memory_limit)
        column = old[..., targets] @ weights
        cells = np.zeros((*old.shape[:2], padded(first + 1), padded(first + 1)))
        cells[..., :first, :first] = old[..., :first, :first]
        cells[..., first, :first] = cells[..., :first, first] = column[..., :first]
        cells[..., first, first] = column[..., targets] @ weights
        return Moments.of_cells(cells, self.features, self.memory_limit)

    def blank(self) -> Gram:
        """Room for one training set at a time, for one thread."""
        blocks, inner, size = self.source.squares.shape
        slots = int(min(size, max(16, self.memory_limit / 8 / (8 * (inner + 1) * size))))
        slots = slots if self.entries is None else min(slots, 16)  # descent needs no column of those
        parts, slot = np.empty((slots + 3, inner + 1, size)), np.empty(size + 1, np.int64)
        rows = len(self.source.weights)
        ahead = np.zeros(size if rows else 0), np.empty((rows, WIDTH))
        return Gram(self.source, np.empty(blocks, bool), parts[3:], slot, parts[0], parts[1], parts[2, 0], *ahead)

    def gram(self, training: Mask) -> Gram:
        view = self.blank()
        if self.entries is not None:
            starts, partners, nonzero = self.entries.of(training)
            view = view._replace(source=self.source._replace(starts=starts, partners=partners, nonzero=nonzero))
        summarise(view, training, *_NO_COLUMNS)
        return view


def totals(gram: Gram, columns: Ints) -> Floats:
    """The products of some columns with every column, over all the training rows."""
    out = np.empty((len(columns), len(gram.spread)))
    summarise(gram, gram.training[:0], columns, out)
    return out


def slopes_from(products: Floats, crossed: Floats) -> Floats:
    """Least squares from the controls' products, and theirs with each target. A slight ridge allows collinear ones.

    Any leading axes are separate problems.
    """
    unit = np.eye(products.shape[-1])
    return np.asarray(np.linalg.solve(products * (1 + 1e-9 * unit) + 1e-300 * unit, crossed), float)


class _Cells:
    """Sums that merge in place, since each is made for the purpose and may be large."""

    def __init__(self, values: Floats) -> None:
        self.values = values

    def __add__(self, other: _Cells) -> _Cells:
        self.values = np.require(self.values, requirements="W")
        self.values += other.values
        return self

    def symmetric(self) -> Floats:
        values = np.require(self.values, requirements="W")
        products.mirror(values)
        return values


def measure(
    sample: Sample[Batch],
    features: Features,
    centres: Sequence[float],
    rows: Rows,
    shape: tuple[int, int],
    size: int,
    memory_limit: float,
) -> Moments:
    """One pass over `size` rows, for `shape` = (blocks, inner folds) and targets near `centres`."""
    layout, count = features.layout, shape[0] * shape[1]
    used = 1 + layout.width + len(centres)
    dense = np.array([*range(1 + len(layout.centre)), *range(1 + layout.width, used)])
    job = _Pass(sample, features, rows, shape, padded(used), dense, np.concatenate([[0.0], layout.centre, centres]))
    if layout.levels and layout.sizes.sum() > MANY_LEVELS and len(dense) < size / 4:
        ones = size * len(layout.levels)
        stored = min(ones, count * layout.width) * len(dense) + min(ones * (len(layout.levels) - 1), count * used**2)
        check_memory(100.0 * stored, memory_limit, layout)
        return Moments.of_entries(job.nonzero(), layout.width, memory_limit)
    cell_bytes, row_bytes = 8.0 * count * job.size**2, 8.0 * size * len(layout.sources)
    too_wide = used > max(size, 100) or cell_bytes > min(max(_SMALL, row_bytes / 4), memory_limit / 4)
    if sample.resident is not None and too_wide and 2 * row_bytes <= max(memory_limit, 3 * cell_bytes):
        check_memory(2 * row_bytes, memory_limit, layout)
        return Moments(job.kept(sample.resident), layout.width, memory_limit)
    check_memory(3 * cell_bytes, memory_limit, layout)
    return Moments.of_cells(job.summed(), layout.width, memory_limit)


@dataclass(frozen=True)
class _Pass:
    """The three ways to hold the same products: summed, as the rows themselves, or only where they are not zero."""

    sample: Sample[Batch]
    features: Features
    rows: Rows
    shape: tuple[int, int]
    size: int  # columns, padded
    dense: Ints  # the columns of the constant, the numbers and the targets
    centre: Floats  # of those

    def summed(self) -> Floats:
        batches, cell_bytes = self.sample.resident or (), 8 * self.shape[0] * self.shape[1] * self.size**2
        if self.shape[0] > 1 and batches and cell_bytes > _COPIED and is_deferred(self.features.block(batches[0])):
            return self._summed_by_block(batches)
        cells = self.sample.reduce(lambda batch: self._add_up(batch, with_levels=True)[0]).symmetric()
        return cells.reshape(*self.shape, self.size, self.size)

    def _summed_by_block(self, batches: Sequence[Batch]) -> Floats:
        """Each job fills one block's cells, so that there is one copy of them and not one for each batch under way."""
        cells, first = np.empty((*self.shape, self.size, self.size)), self.features.layout.first

        def fill(block: int) -> None:
            cells[block].fill(0)
            for batch in batches:
                (targets, weights, blocks, inner), every = self.rows(batch), self.features.block(batch)
                members = np.flatnonzero((blocks == block) & (weights != 0))
                for rows in np.array_split(members, len(members) // _AT_ONCE + 1):
                    checkpoint()
                    piece, own = every.take(rows), (targets.take(rows, axis=1), self.dense, self.centre)
                    products.cell_products(
                        piece.numbers, piece.codes, first, *own, weights[rows], inner[rows], cells[block]
                    )
            products.mirror(cells[block])

        self.sample.each(fill, range(self.shape[0]))
        return cells

    def nonzero(self) -> Entries:
        count = len(self.dense)
        cells, levels = self.sample.reduce(lambda batch: self._add_up(batch, with_levels=False))
        return Entries.join(cells.symmetric()[:, :count, :count], self.dense, levels, self.shape)

    def _add_up(self, batch: Batch, with_levels: bool) -> tuple[_Cells, Any]:
        """Cells of every column, or cells of the dense columns and apart from them the levels' products."""
        (targets, weights, block, inner), values = self.rows(batch), self.features.block(batch)
        first, count = self.features.layout.first, self.shape[0] * self.shape[1]
        cell = inner if self.shape[0] == 1 else block * np.int32(self.shape[1]) + inner
        size = self.size if with_levels else padded(len(self.dense))
        cells = np.empty((count, size, size))
        cells.fill(0)  # pages from np.zeros would each fault twice, once read and once written
        for span, piece in pieces(values):
            numbers, own = np.ascontiguousarray(piece.numbers), np.ascontiguousarray(targets[:, span])
            codes = piece.codes if with_levels else piece.codes[:0]
            products.cell_products(
                numbers, codes, first, own, self.dense, self.centre, weights[span], cell[span], cells
            )
        if with_levels:
            return _Cells(cells), None
        centred = np.concatenate([np.ones((1, batch.size)), values.numbers, targets]) - self.centre[:, None]
        return _Cells(cells), level_products(
            centred, self.dense, values.codes, first, weights, cell, (count, self.size)
        )

    def kept(self, batches: Sequence[Batch]) -> Source:
        layout, leading = self.features.layout, 1 + len(self.features.layout.names)
        values = Block.join([self.features.block(batch) for batch in batches])
        parts = zip(*map(self.rows, batches), strict=True)
        targets, weights, block, inner = (np.concatenate(part, axis=-1) for part in parts)
        order = np.lexsort((block, inner))
        targets, weights, block, inner = (each.take(order, axis=-1) for each in (targets, weights, block, inner))
        rows = np.zeros((padded(leading) // WIDTH, len(weights), WIDTH))
        rows[0, :, 0] = 1
        for lane in range(WIDTH):
            own = slice((lane - 1) % WIDTH, None, WIDTH)
            centred = values.numbers[own].take(order, axis=1) - layout.centre[own, None]
            rows[int(lane == 0) :][: len(centred), :, lane] = centred
        codes = values.codes.take(order, axis=1)
        levels = np.where(codes >= 0, codes + layout.first[:, None], -1)
        others = np.concatenate([levels, np.broadcast_to(self.dense[leading:, None], targets.shape)]).T.astype(
            np.int32, order="C"
        )
        amounts = np.concatenate([levels >= 0, targets - self.centre[leading:, None]]).T.astype(float, order="C")

        cell, count = block.astype(np.int64) * self.shape[1] + inner, self.shape[0] * self.shape[1]
        places, terms = (cell[:, None] * self.size + others.clip(0)).ravel(), (amounts**2 * weights[:, None]).ravel()
        squares = np.bincount(places, terms, count * self.size).astype(float).reshape(count, -1)
        for first, stop in pairwise([0, *np.flatnonzero(np.diff(cell)) + 1, len(cell)]):
            squares[cell[first], : padded(leading)] += (weights[first:stop] @ rows[:, first:stop] ** 2).ravel()
        cells = {"weights": weights, "block": block, "inner": inner, "squares": squares.reshape(*self.shape, -1)}
        return _NOTHING._replace(rows=rows, others=others, values=amounts, **cells)


def check_memory(needed: float, limit: float, layout: Layout) -> None:
    """Refuse before allocating, and name the column that makes the design wide."""
    if needed <= limit:
        return
    cause = f"{layout.width:,} columns"
    if layout.levels:
        widest = int(layout.sizes.argmax())
        cause += f" ({layout.sources[len(layout.names) + widest]!r} has {layout.sizes[widest]:,} levels)"
    raise DMLError(
        f"A design of {cause} needs about {needed / 1e9:.3g} GB, past the memory limit of {limit / 1e9:.3g} GB. "
        "Move a many-level category to absorb=, use fewer controls, or raise memory_limit=."
    )
