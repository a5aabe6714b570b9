"""Cross-products of features and targets for each cell of outer block and inner fold: all a linear learner needs."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from dmlframe.arrays import Codes, Floats, Ints, Mask
from dmlframe.batches import Batch, Block, Features, Layout
from dmlframe.errors import DMLError
from dmlframe.kernels import products
from dmlframe.kernels.gram import Gram, Source, summarise
from dmlframe.kernels.lanes import padded
from dmlframe.samples import Sample
from dmlframe.sparse import Entries, level_products

MANY_LEVELS = 150  # past this, most products are between levels that never meet
_SMALL = 150e6  # bytes of cells that are always worth summing in advance
_NO_ROWS: tuple[Any, ...] = (
    np.empty((0, 0)),
    np.empty((0, 0), np.int32),
    np.empty((0, 0)),
    np.empty(0),
    *np.empty((2, 0), np.int32),
)
_NO_SPARSE = np.empty(0, np.int64), np.empty(0, np.int64), np.empty((0, 0))
_NO_COLUMNS = np.empty(0, np.int64), np.empty((0, 0))

# glibc returns freed memory to the system until it has seen a block this large freed. Without this, every fit of a few
# megabytes spends a third of its time faulting the same pages back in. The block is never touched.
np.empty(30_000_000, np.uint8)

# For a batch: the targets' values, the weights, and each row's block and inner fold.
Rows = Callable[[Batch], tuple[Floats, Floats, Codes, Codes]]


@dataclass(frozen=True, eq=False)
class Moments:
    """Columns are the constant, the features and the targets, each less its centre, and then padding."""

    source: Source
    features: int
    memory_limit: float
    entries: Entries | None = None  # in place of the source, where few products are not zero

    @property
    def summed(self) -> bool:
        return self.source.cells.shape[2] > 0

    def blank(self) -> Gram:
        """Room for one training set at a time, for one thread."""
        blocks, inner, size = self.source.squares.shape
        slots = int(min(size, max(16, self.memory_limit / 8 / (8 * (inner + 1) * size))))
        parts, slot = np.empty((slots + 3, inner + 1, size)), np.empty(size + 1, np.int64)
        return Gram(self.source, np.empty(blocks, bool), parts[3:], slot, parts[0], parts[1], parts[2, 0])

    def gram(self, training: Mask) -> Gram:
        view = self.blank()
        if self.entries is not None:
            view = view._replace(source=Source(*self.source[:8], *self.entries.of(training)))
        summarise(view, training, *_NO_COLUMNS)
        return view


def totals(gram: Gram, columns: Ints) -> Floats:
    """The products of some columns with every column, over all the training rows."""
    out = np.empty((len(columns), len(gram.spread)))
    summarise(gram, gram.training[:0], columns, out)
    return out


class _Cells:
    """Sums that merge in place, since each is made for the purpose and may be large."""

    def __init__(self, values: Floats) -> None:
        self.values = values

    def __add__(self, other: _Cells) -> _Cells:
        self.values = np.require(self.values, requirements="W")
        self.values += other.values
        return self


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
    layout = features.layout
    used = 1 + layout.width + len(centres)
    columns, centre = padded(used), np.zeros(padded(used))
    dense = np.array([*range(1 + len(layout.centre)), *range(1 + layout.width, used)])
    centre[1 : 1 + len(layout.centre)], centre[1 + layout.width : used] = layout.centre, centres
    cell_bytes, row_bytes = 8.0 * shape[0] * shape[1] * columns**2, 8.0 * size * len(layout.sources)
    sparse = layout.sizes.sum() > MANY_LEVELS and len(dense) < size / 4 if layout.levels else False
    too_wide = used > max(size, 100) or cell_bytes > min(max(_SMALL, row_bytes / 4), memory_limit / 4)
    if sample.resident is not None and too_wide and not sparse:
        return Moments(_kept_rows(sample.resident, features, centre, rows, shape), layout.width, memory_limit)
    count, inside, at, middle = shape[0] * shape[1], columns, dense, centre
    if sparse:  # the dense columns are summed among themselves, and the levels apart
        inside, at, middle = padded(len(dense)), np.arange(len(dense)), centre[dense]
        pairs = len(layout.levels) * size * len(layout.levels) if len(layout.levels) > 1 else 0
        cell_bytes = 32.0 * (
            min(size * len(layout.levels), count * layout.width) * len(dense) + min(pairs, count * used**2)
        )
    check_memory(3 * cell_bytes, memory_limit, layout)

    def add_up(batch: Batch) -> tuple[_Cells, Any]:
        targets, weights, block, inner = rows(batch)
        values = features.block(batch)
        cells = np.empty((count, inside, inside))
        cells.fill(0)  # pages from np.zeros would each fault twice, once read and once written
        cell = inner if shape[0] == 1 else block * np.int32(shape[1]) + inner
        numbers, codes = np.ascontiguousarray(values.numbers), values.codes[:0] if sparse else values.codes
        products.cell_products(numbers, codes, layout.first, targets, at, middle, weights, cell, cells)
        if not sparse:
            return _Cells(cells), None
        centred = np.concatenate([np.ones((1, batch.size)), numbers, targets]) - middle[:, None]
        return _Cells(cells), level_products(
            centred, dense, values.codes, layout.first, weights, cell, (count, columns)
        )

    summed, levels = sample.reduce(add_up)
    cells = np.require(summed.values, requirements="W")
    products.mirror(cells)
    if sparse:
        entries = Entries.join(cells[:, : len(dense), : len(dense)], dense, levels, shape)
        source = Source(np.empty((*shape, 0, 0)), *_NO_ROWS, entries.squares, *_NO_SPARSE)
        return Moments(source, layout.width, memory_limit, entries)
    cells = cells.reshape(*shape, columns, columns)
    return Moments(Source(cells, *_NO_ROWS, cells.diagonal(0, 2, 3).copy(), *_NO_SPARSE), layout.width, memory_limit)


def _kept_rows(
    batches: Sequence[Batch], features: Features, centre: Floats, rows: Rows, shape: tuple[int, int]
) -> Source:
    layout, leading = features.layout, 1 + len(features.layout.names)
    values = Block.join([features.block(batch) for batch in batches])
    targets, weights, block, inner = (np.concatenate(part, axis=-1) for part in zip(*map(rows, batches), strict=True))
    dense = np.zeros((len(weights), padded(leading)))
    dense[:, 0] = 1
    np.subtract(values.numbers.T, layout.centre, out=dense[:, 1:leading])
    last = 1 + layout.width + np.arange(len(targets))[:, None]
    levels = np.where(values.codes >= 0, values.codes + layout.first[:, None], -1)
    others = np.concatenate([levels, np.broadcast_to(last, targets.shape)]).T.astype(np.int32, order="C")
    amounts = np.concatenate([levels >= 0, targets - centre[last]]).T.copy()

    cell, count = block.astype(np.int64) * shape[1] + inner, shape[0] * shape[1]
    places = (cell[:, None] * len(centre) + others.clip(0)).ravel()
    squares = np.bincount(places, (amounts**2 * weights[:, None]).ravel(), count * len(centre)).reshape(count, -1)
    for index, out in enumerate(squares):
        members = cell == index
        out[: dense.shape[1]] += weights[members] @ dense[members] ** 2
    return Source(
        np.empty((*shape, 0, 0)),
        dense,
        others,
        amounts,
        weights,
        block,
        inner,
        squares.reshape(*shape, -1),
        *_NO_SPARSE,
    )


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
