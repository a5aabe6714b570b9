"""Words for where some rows lie among the controls, such as "where 'age' is at least 70"."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from dmlframe.core.arrays import Mask
from dmlframe.core.batches import Batch, Block, Layout
from dmlframe.core.errors import listed
from dmlframe.design.build import Design
from dmlframe.design.roles import Name
from dmlframe.design.survey import drawn
from dmlframe.equations.base import RowValues

_SAMPLED = 5000  # rows
_CLEAR = 0.8


class Region(NamedTuple):
    """A condition on one control, and how well it picks out some marked rows."""

    fit: float  # Jaccard's index
    condition: str
    control: Name

    @property
    def clear(self) -> bool:
        return self.fit > _CLEAR

    @property
    def words(self) -> str:
        where = f"where {self.condition}"
        return where if self.clear else f"in a corner of the controls, mostly {where}"


def region_of(design: Design, marked: RowValues, among: RowValues = lambda batch: 1) -> Region:
    """The condition that best tells the `marked` rows from the others for which `among` is above 0."""
    controls = design.controls

    def summarise(batch: Batch) -> list[tuple[Block, Mask]]:
        rows = np.flatnonzero(drawn(batch, _SAMPLED / design.rows) & (among(batch) > 0))
        return [(controls.block(batch).take(rows), marked(batch)[rows])]

    blocks, masks = zip(*design.sample.reduce(summarise), strict=True)
    regions = _best_of_each(controls.layout, Block.join(blocks), np.concatenate(masks))
    return max(regions, key=lambda each: (each.fit, each.condition), default=Region(0.0, "", None))


def _best_of_each(layout: Layout, block: Block, marked: Mask) -> Iterator[Region]:
    """The best upper and lower bound on each number, and the best set of levels of each category."""
    total = max(marked.sum(), 1)
    for name, source, values in zip(layout.names, layout.sources, block.numbers, strict=False):
        levels, place = np.unique(values, return_inverse=True)
        hits, counts = np.bincount(place, marked), np.bincount(place)
        for words, step in (("at most", 1), ("at least", -1)):
            inside, size = hits[::step].cumsum(), counts[::step].cumsum()
            best = int((fits := inside / (size + total - inside)).argmax())
            value = levels[::step][best]
            text = str(bool(value)).lower() if set(levels) == {0, 1} else f"{words} {value:.4g}"
            yield Region(float(fits[best]), f"{name!r} is {text}", source)
    for source, labels, codes in zip(layout.sources[len(layout.names) :], layout.levels, block.codes, strict=True):
        chosen = 2 * np.bincount(codes, marked, len(labels)) > np.bincount(codes, minlength=len(labels))
        fit = (chosen[codes] & marked).sum() / max((chosen[codes] | marked).sum(), 1)
        one_of = "one of " if chosen.sum() > 1 else ""
        yield Region(float(fit), f"{source!r} is {one_of}{listed(np.array(labels)[chosen].tolist())}", source)
