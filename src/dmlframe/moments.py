"""Cross-products of features and targets for each cell of outer block and inner fold: all a linear learner needs."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from dmlframe.arrays import Codes, Floats, Mask
from dmlframe.batches import Batch, Block, Features, Layout
from dmlframe.errors import DMLError
from dmlframe.kernels import gram, products
from dmlframe.kernels.gram import Gram, Source
from dmlframe.samples import Sample

_SMALL = 150e6  # bytes of cells that are always worth summing in advance
_NO_ROWS = (
    np.empty((0, 0)),
    np.empty(0, np.int64),
    np.empty((0, 0), np.int32),
    np.empty(0),
    np.empty(0, np.int32),
    np.empty(0, np.int32),
)

# For a batch: the targets' values, the weights, and each row's block and inner fold.
Rows = Callable[[Batch], tuple[Floats, Floats, Codes, Codes]]


@dataclass(frozen=True, eq=False)
class Moments:
    """Columns are the constant, the features and the targets, less `centre`."""

    source: Source
    centre: Floats
    features: int
    rows: int  # at most this many have weight
    memory_limit: float

    @property
    def summed(self) -> bool:
        return self.source.cells.shape[2] > 0

    def gram(self, training: Mask) -> Gram:
        """A fresh view of one training set, for one thread."""
        size, folds = len(self.centre), self.source.cells.shape[1] + 1
        slots = int(min(size, max(16, self.memory_limit / 8 / (8 * folds * size))))
        slot = np.full(size + 1, -1)
        slot[-1] = 0
        parts, summaries = np.empty((slots, folds, size)), np.zeros((2, folds, size))
        view = Gram(self.source, training, parts, slot, summaries[0], summaries[1], np.empty(size))
        gram.summarise(view)
        return view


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
    centre = np.zeros(1 + layout.width + len(centres))
    centre[1 : 1 + len(layout.centre)] = layout.centre
    centre[1 + layout.width :] = centres
    columns = len(centre)
    cell_bytes = 8.0 * shape[0] * shape[1] * columns**2
    row_bytes = 8.0 * size * len(layout.sources)
    too_wide = (columns > max(size, 100)) or cell_bytes > min(max(_SMALL, row_bytes / 4), memory_limit / 4)
    if sample.resident is not None and too_wide:
        source = _kept_rows(sample.resident, features, centre, rows, shape)
        return Moments(source, centre, layout.width, size, memory_limit)
    check_memory(3 * cell_bytes, memory_limit, layout)

    def summarise(batch: Batch) -> Floats:
        targets, weights, block, inner = rows(batch)
        values = features.block(batch)
        cells = np.zeros((shape[0] * shape[1], columns, columns))
        cell = inner if shape[0] == 1 else block * np.int32(shape[1]) + inner
        products.cell_products(values.numbers, values.codes, layout.first, targets, centre, weights, cell, cells)
        return cells

    cells = sample.reduce(summarise)
    products.mirror(cells)
    return Moments(Source(cells.reshape(*shape, columns, columns), *_NO_ROWS), centre, layout.width, size, memory_limit)


def _kept_rows(
    batches: Sequence[Batch], features: Features, centre: Floats, rows: Rows, shape: tuple[int, int]
) -> Source:
    layout = features.layout
    values = Block.join([features.block(batch) for batch in batches])
    targets, weights, block, inner = (np.concatenate(part, axis=-1) for part in zip(*map(rows, batches), strict=True))
    column = np.concatenate([np.arange(1 + len(layout.names)), np.arange(1 + layout.width, len(centre))])
    dense = np.ones((len(weights), len(column)))
    dense[:, 1 : 1 + len(layout.names)] = values.numbers.T
    dense[:, 1 + len(layout.names) :] = targets.T
    dense -= centre[column]
    ones = np.where(values.codes >= 0, values.codes + layout.first[:, None], -1).T.astype(np.int32, order="C")
    return Source(np.empty((*shape, 0, 0)), dense, column, ones, weights, block, inner)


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
