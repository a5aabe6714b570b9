"""What an effect is projected on: a constant, then centred lines, natural cubic splines and indicators."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from dmlframe.core.arrays import Floats, Ints
from dmlframe.core.batches import Block, Layout
from dmlframe.core.errors import listed
from dmlframe.effects.support import Support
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


def basis_of(layout: Layout, block: Block, support: Support, knots: int | None) -> Basis:
    """A spline in each number, or without `knots` a line, and indicators. Too small a level counts as average."""
    weights = support.batch.weights / support.batch.weights.sum()
    columns: list[tuple[str, Hashable]] = []
    pieces: list[Piece] = []
    small = []
    for place, (name, values) in enumerate(zip(layout.names, block.numbers, strict=True)):
        lowest = values == values.min()
        if (lowest | (values == values.max())).all():
            if support.shortfall(np.flatnonzero(lowest)) or support.shortfall(np.flatnonzero(~lowest)):
                small.append(name)
                continue
        elif knots and len(at := np.unique(np.quantile(values, np.linspace(0.05, 0.95, knots), method="lower"))) > 2:
            columns += [(f"{name}[{knot:.6g}]", layout.sources[place]) for knot in at[1:]]
            pieces.append(Spline(place, at))
            continue
        columns.append((name, layout.sources[place]))
        pieces.append(Line(place))
    for place, (labels, codes) in enumerate(zip(layout.levels, block.codes, strict=True)):
        source = layout.sources[len(layout.names) + place]
        titles = np.array([f"{source}[{label}]" for label in labels], object)
        large = np.array([not support.shortfall(np.flatnonzero(codes == code)) for code in range(len(labels))])
        small += list(titles[~large])
        if large.sum() > 1:
            mass = np.bincount(codes, weights, len(labels))[large]
            # A last column answers code -1. It and the small levels hold the others' shares.
            table = np.tile((mass / mass.sum())[:, None], len(labels) + 1)
            table[:, np.flatnonzero(large)] = np.eye(large.sum())
            columns += [(title, source) for title in titles[large][1:]]
            pieces.append(Indicators(place, table[1:]))
    raw = _stacked(pieces, block)
    centre = raw @ weights
    raw -= centre[:, None]
    products = (raw * weights) @ raw.T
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
