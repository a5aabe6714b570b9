"""What an effect is projected on: a constant, then centred lines, natural cubic splines and indicators."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from dmlframe.core.arrays import Floats, Ints
from dmlframe.core.batches import Block
from dmlframe.core.errors import listed
from dmlframe.core.order_statistics import Bracket, order_statistics
from dmlframe.core.samples import Sample
from dmlframe.effects.fitted_rows import Rows
from dmlframe.effects.modifiers import Modifiers
from dmlframe.effects.support import sound_levels
from dmlframe.results.values import Estimate
from dmlframe.saving.export import Columns
from dmlframe.saving.steps import Piecewise, Scaled


@dataclass(frozen=True, eq=False)
class Line:
    place: int

    def __call__(self, block: Block) -> Floats:
        return block.numbers[self.place : self.place + 1]

    def steps(self, columns: Columns) -> list[int]:
        return [columns.numbers[self.place]]


@dataclass(frozen=True, eq=False)
class Indicators:
    place: int
    table: Floats  # (indicators, levels and an unseen one)

    def __call__(self, block: Block) -> Floats:
        return self.table[:, block.codes[self.place]]

    def steps(self, columns: Columns) -> list[int]:
        return [columns.by_level(self.place, row) for row in self.table]


@dataclass(frozen=True, eq=False)
class Spline:
    """Natural cubic curves, each 1 at its own knot and 0 at the others, and straight past the outer ones."""

    place: int
    knots: Floats

    def _curves(self) -> Any:
        from scipy.interpolate import CubicSpline

        return CubicSpline(self.knots, np.eye(len(self.knots))[:, 1:], bc_type="natural")

    def __call__(self, block: Block) -> Floats:
        values, curves = block.numbers[self.place], self._curves()
        inside = values.clip(self.knots[0], self.knots[-1])
        return (curves(inside) + curves(inside, 1) * (values - inside)[:, None]).T

    def steps(self, columns: Columns) -> list[int]:
        curves, ends = self._curves(), self.knots[[0, -1]]
        lines = np.array([0 * curves(ends), 0 * curves(ends), curves(ends, 1), curves(ends)])
        pieces = np.moveaxis(np.concatenate([lines[:, :1], curves.c, lines[:, 1:]], axis=1), 2, 0)
        return [columns.builder.add(Piecewise((columns.numbers[self.place],), self.knots, each)) for each in pieces]


Piece = Line | Indicators | Spline


@dataclass(frozen=True, eq=False)
class Basis:
    """The terms of one projection, centred and scaled on the fitted rows."""

    names: tuple[str, ...]
    sources: tuple[Hashable, ...]  # the frame's column behind each name, and None for the constant
    pieces: tuple[Piece, ...]
    centre: Floats
    scale: Floats
    kept: Ints
    note: str | None

    @property
    def columns(self) -> list[Hashable]:
        """The frame's columns that have a term."""
        return list(dict.fromkeys(self.sources[1:]))

    def values(self, block: Block) -> Floats:
        """The basis at some rows, as (names, rows), on a standard scale."""
        centred = (_stacked(self.pieces, block)[self.kept] - self.centre[:, None]) / self.scale[1:, None]
        return np.concatenate([np.ones((1, centred.shape[1])), centred])

    def steps(self, columns: Columns) -> list[int]:
        """Write `values` into a program."""
        raw = [place for piece in self.pieces for place in piece.steps(columns)]
        scales = zip(self.kept, self.centre, self.scale[1:], strict=True)
        return [columns.builder.total((), 1), *(columns.add(Scaled, raw[place], *rest) for place, *rest in scales)]


def basis_of(row: Estimate, modifiers: Modifiers, sample: Sample[tuple[Rows, Block]], knots: int | None) -> Basis:
    """A spline in each number, or without `knots` a line, and indicators. Too small a level counts as average."""
    layout, count = modifiers.layout, len(modifiers.layout.names)

    def of_number(place: int) -> tuple[Piece | None, list[str], list[str]]:
        """Its piece, the piece's names, and what was too small."""
        name, (low, high, two_valued) = layout.names[place], modifiers.ends(place)
        if two_valued:
            large, _ = sound_levels(row, sample, 2, lambda block: 1 * (block.numbers[place] > low))
            if not large.all():
                return None, [], [name]
        elif knots:
            every = Bracket(low, high, modifiers.spreads[layout.sources[place]].rows)
            ranks = np.floor((every.size - 1) * np.linspace(0.05, 0.95, knots)).astype(np.int64)
            if len(at := np.unique(order_statistics(sample, lambda pair: pair[1].numbers[place], ranks, every))) > 2:
                return Spline(place, at), [f"{name}[{knot:.6g}]" for knot in at[1:]], []
        return Line(place), [name], []

    def of_category(place: int) -> tuple[Piece | None, list[str], list[str]]:
        labels = layout.levels[place]
        titles = np.array([f"{layout.sources[count + place]}[{label}]" for label in labels], object)
        large, mass = sound_levels(row, sample, len(labels), lambda block: block.codes[place])
        if large.sum() < 2:
            return None, [], list(titles[~large])
        # A last column answers code -1. It and the small levels hold the others' shares.
        table = np.tile((mass[large] / mass[large].sum())[:, None], len(labels) + 1)
        table[:, np.flatnonzero(large)] = np.eye(large.sum())
        return Indicators(place, table[1:]), list(titles[large][1:]), list(titles[~large])

    jobs = [partial(of_number, place) for place in range(count)]
    found = sample.sharing_passes(*jobs, *(partial(of_category, place) for place in range(len(layout.levels))))
    pieces = [piece for piece, _, _ in found if piece]
    columns = [(name, source) for (_, own, _), source in zip(found, layout.sources, strict=True) for name in own]
    small = [name for _, _, own in found for name in own]
    # Sums about a typical row lose no digits to a column's offset.
    typical = _stacked(pieces, Block(layout.centre[:, None], np.zeros((len(layout.levels), 1), np.int32)))

    def moments(pair: tuple[Rows, Block]) -> tuple[float, Floats, Floats]:
        raw, weights = _stacked(pieces, pair[1]), pair[0].batch.weights
        raw -= typical
        return float(weights.sum()), raw @ weights, (raw * weights) @ raw.T

    mass, first, second = sample.reduce(moments)
    centre, products = typical[:, 0] + first / mass, second / mass - np.outer(first, first) / mass**2
    kept = _independent(products)
    note = f"Too few rows, clusters or members of an arm in {listed(small)}: they count as average." if small else None
    scale = np.append(1, np.sqrt(products.diagonal()[kept]))
    names, sources = zip(("(average)", None), *(columns[place] for place in kept), strict=True)
    return Basis(names, sources, tuple(pieces), centre[kept], scale, kept, note)


def _stacked(pieces: Sequence[Piece], block: Block) -> Floats:
    return np.concatenate([np.empty((0, block.numbers.shape[1])), *(piece(block) for piece in pieces)])


def _independent(products: Floats) -> Ints:
    """The columns that the ones before them do not span."""
    left, kept = products.copy(), []
    for column in range(len(left)):
        if left[column, column] > 1e-9 * products[column, column]:
            kept.append(column)
            left -= np.outer(left[column], left[column] / left[column, column])
    return np.array(kept, np.int64)
