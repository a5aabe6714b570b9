"""Fixed effects, swept out without ever building their dummies densely."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import combinations, pairwise
from typing import Any, NamedTuple

import numpy as np

from dmlframe.core.arrays import Floats, Ints, constant_within, dense
from dmlframe.core.batches import Batch, Block, Features, Layout, Target
from dmlframe.core.errors import DMLError, listed
from dmlframe.core.libraries import library
from dmlframe.core.moments import check_memory
from dmlframe.core.pieces import deferred
from dmlframe.core.samples import Resident
from dmlframe.design.build import Design, Treatment
from dmlframe.design.roles import Name

_FEWEST_FOR_MEANS = 10
_GRID = 2**20  # steps in a standard deviation, to which added controls are rounded
_SWEPT_AWAY = 1e-16  # a column with less than this share of its variance left was constant within the effects
_PLAINLY_LEFT = 1e-6  # a share that is not lost in subtracting the explained sum of squares from the whole


class _Part(NamedTuple):
    """What sweeping takes out of one column."""

    mean: float
    effects: Floats  # of every level, one effect after another


class Effects:
    """The weighted projection on the levels of one resident batch."""

    def __init__(self, design: Design, batch: Batch, columns: Mapping[Name, np.ndarray]) -> None:
        assert isinstance(design.sample, Resident)
        self.names, self.workers, self.weights = tuple(columns), design.sample.workers, batch.weights
        self.places = [_places(batch, ids) for ids in columns.values()]
        self.masses = [np.bincount(place, batch.weights) for place in self.places]
        self._spans = [slice(*ends) for ends in pairwise(np.cumsum([0, *map(len, self.masses)]).tolist())]
        # Each level is scaled to length one, which is the diagonal preconditioner.
        self._scale = np.concatenate(self.masses) ** -0.5
        finest_first = sorted(range(len(self.places)), key=lambda way: -len(self.masses[way]))
        self._crossings = {ways: self._crossing(*ways) for ways in combinations(finest_first, 2)}
        nested = [any(constant_within(place, ids) for ids in batch.clusters) for place in self.places]
        # A control beside what sweeping leaves of it tells a learner each row's cell of group and period, and so the
        # treatment of a difference in differences. That is harmless only if no other fold has rows of the same cell.
        self.cells_held_out = len(nested) == 1 or any(nested)
        # Levels that lie inside clusters cost no degrees of freedom.
        self.parameters = sum(len(mass) - 1 for mass, inside in zip(self.masses, nested, strict=True) if not inside)

    def _crossing(self, first: int, second: int) -> tuple[Any, Any]:
        """The products of one effect's scaled levels with another's, and their transpose; sparse if that is smaller."""
        rows, columns = self.places[first], self.places[second]
        shape = len(self.masses[first]), len(self.masses[second])
        values = self.weights * self._scale[self._spans[first]][rows] * self._scale[self._spans[second]][columns]
        if shape[0] * shape[1] <= 1.5 * len(rows):
            table = np.bincount(rows * shape[1] + columns, values, shape[0] * shape[1]).reshape(shape)
        else:
            table = library("scipy.sparse").csr_array(
                (values, (rows.astype(np.int32), columns.astype(np.int32))), shape
            )
        return table, table.T

    @cached_property
    def leverage(self) -> Floats:
        own = sum(self.weights / mass[place] for place, mass in zip(self.places, self.masses, strict=True))
        return own - (len(self.places) - 1) * self.weights / self.weights.sum()

    def sweep(self, values: Floats) -> Floats:
        """What is left of one column."""
        part = self._part(values)
        return np.zeros(len(values)) if part is None else self._less(values, part)

    def _less(self, values: Floats, part: _Part) -> Floats:
        left = values - part.mean
        for place, span in zip(self.places, self._spans, strict=True):
            left -= part.effects[span].take(place)
        return left

    def _part(self, values: Floats) -> _Part | None:
        """None if nothing but rounding would be left."""
        mass = self.weights.sum()
        weighted = values - (mean := self.weights @ values / mass)
        squares = np.einsum("i,i,i", self.weights, weighted, weighted)
        weighted *= self.weights
        sums = np.concatenate([np.bincount(place, weighted) for place in self.places]) * self._scale
        effects = self._solved(sums, 1e-12 * np.sqrt(squares) + 1e-300)
        part = _Part(mean, effects * self._scale)
        coarsest = max(values.max(), -values.min()) * 2.0**-24
        if squares - sums @ effects > max(_PLAINLY_LEFT * squares, 2 * mass * coarsest**2):
            return part
        noise = max(_SWEPT_AWAY * squares, mass * coarsest**2 if _was_single(values) else 0.0)
        return part if self.weights @ self._less(values, part) ** 2 > noise else None

    def _solved(self, sums: Floats, tolerance: float) -> Floats:
        """The normal equations, by conjugate gradients. Their blocks on the diagonal are the identity."""
        if not self._crossings:
            return sums

        def times(effects: Floats) -> Floats:
            out = effects.copy()
            for (first, second), (table, transposed) in self._crossings.items():
                out[self._spans[first]] += table @ effects[self._spans[second]]
                out[self._spans[second]] += transposed @ effects[self._spans[first]]
            return out

        solvers = library("scipy.sparse.linalg")
        normal = solvers.LinearOperator((len(sums), len(sums)), times, dtype=float)
        effects, failed = solvers.cg(normal, sums, rtol=0, atol=tolerance, maxiter=20_000)
        if failed:
            raise DMLError(f"The effects {listed(self.names)} are too thinly connected to sweep out. Absorb fewer.")
        return effects

    def swept(self, features: Features, batch: Batch) -> Features:
        """The features of which something is left. On many rows, only what to subtract from them is held."""
        layout, block = features.layout, features.block(batch)
        found = self.workers.map(lambda row: self._part(_column(layout, block, row)), range(layout.width))
        parts = {row: part for row, part in enumerate(found) if part is not None}
        kept = list(parts) if len(parts) < layout.width else slice(None)
        means, effects = np.empty((len(parts), 1)), np.empty((len(self._scale), len(parts)))
        for row, part in enumerate(parts.values()):
            means[row], effects[:, row] = part

        def make(rows: slice | Ints) -> Floats:
            left = layout.dense(Block(block.numbers[:, rows], block.codes[:, rows]))[kept] - means
            first, *rest = (
                effects[span].take(place[rows], 0) for place, span in zip(self.places, self._spans, strict=True)
            )
            left -= sum(rest, first).T
            return np.ascontiguousarray(left)

        left = deferred(make, (len(parts), batch.size), self.workers)
        names, sources = (tuple(layout.columns[row][side] for row in parts) for side in (0, 1))
        return replace(features, layout=Layout(names, sources, (), np.zeros(len(parts))), block=lambda batch: left)  # type: ignore[arg-type]

    def shrinkage(self, batch: Batch) -> float:
        """The share of the clusters' shocks that effects made of whole clusters take out, as regions do of their cells.

        Row counts do not show it: 30 regions cost 240 cells an eighth of their variance, however many rows they have.
        """
        shares = [0.0]
        for way in range(len(batch.clusters)):
            clusters = batch.cluster_places(way)[1]
            coarse = [
                int(place.max())
                for place in self.places
                if constant_within(clusters, place) and not constant_within(place, clusters)
            ]
            shares.append(min(sum(coarse) / (int(clusters.max()) + 1), 0.9))
        return max(shares)

    @property
    def columns(self) -> dict[Name, np.ndarray]:
        return dict(zip(self.names, self.places, strict=True))

    @property
    def finest(self) -> int:
        """The effect with the most levels."""
        return max(range(len(self.names)), key=lambda way: (len(self.masses[way]), str(self.names[way])))

    def means(self, values: Floats) -> Floats:
        """Each row of `values`, averaged within the levels of the finest effect."""
        place, mass = self.places[self.finest], self.masses[self.finest]
        return np.array([(np.bincount(place, self.weights * row) / mass)[place] for row in values]).reshape(
            values.shape
        )

    def sweep_all(self, values: Floats) -> Floats:
        left = np.empty(values.shape)
        self.workers.map(lambda row: np.copyto(left[row], self.sweep(values[row])), range(len(values)))
        return left


def _places(batch: Batch, ids: np.ndarray) -> Ints:
    """Each row's level. An effect is often the clusters too, whose places are known."""
    ways = (way for way, clusters in enumerate(batch.clusters) if np.array_equal(clusters, ids))
    return dense(ids) if (way := next(ways, None)) is None else batch.cluster_places(way)[1]


def _column(layout: Layout, block: Block, row: int) -> Floats:
    """One row of `layout.dense(block)`."""
    if row < len(layout.names):
        return block.numbers[row]
    category = layout.first.searchsorted(row + 1, "right") - 1
    return (block.codes[category] == row + 1 - layout.first[category]).astype(float)


def _was_single(values: Floats) -> bool:
    """Whether the values were stored in single precision, and may have been moved by that."""
    with np.errstate(over="ignore"):
        return bool((values.astype(np.float32) == values).all() and (values != np.rint(values)).any())


@dataclass(frozen=True, eq=False)
class Within:
    """A design with the effects swept out of every target, control and instrument."""

    design: Design
    plain: Design  # before sweeping
    effects: Effects
    levels: Callable[[], Features]  # for flexible learners: each control, what sweeping leaves, and unit means


def within(design: Design, columns: Mapping[Name, np.ndarray], memory_limit: float) -> Within:
    """Sweep out the levels of `columns`, which have a value for each row of the design's one batch."""
    batch = design.batch
    effects = Effects(design, batch, columns)

    def target(old: Target, role: str) -> Target:
        values = effects.sweep(old.values(batch) * old.scale)[None]
        if not values.any():
            raise DMLError(
                f"{role} {old.name!r} is constant inside {listed(effects.names)}, which is absorbed: not identified. "
                "If those are the units that it belongs to, move the column from absorb= to cluster=."
            )
        return Target(old.name, lambda batch: values, 0.0)

    def part(old: Treatment, role: str) -> Treatment:
        return Treatment(old.name, tuple(target(each, role) for each in old.targets), old.contrasts)

    def swept(old: Features) -> Features:
        check_memory(16.0 * old.layout.width * batch.size, memory_limit, old.layout)
        return effects.swept(old, batch)

    swept_design = replace(
        design,
        outcomes=tuple(target(outcome, "Outcome") for outcome in design.outcomes),
        treatments=tuple(part(treatment, "Treatment") for treatment in design.treatments),
        instruments=tuple(part(instrument, "Instrument") for instrument in design.instruments),
        controls=swept(design.controls),
        excluded=swept(design.excluded),
    )

    def levels() -> Features:
        if not effects.cells_held_out:
            return design.controls
        check_memory(80.0 * design.controls.layout.width * batch.size, memory_limit, design.controls.layout)
        return _with_means(design.controls, swept_design.controls, batch, effects)

    return Within(swept_design, design, effects, levels)


def already_within(design: Design, columns: Mapping[Name, np.ndarray]) -> Within:
    """For residuals that the effects were swept out of earlier. Only their leverage and count are still needed."""
    return Within(design, design, Effects(design, design.batch, columns), lambda: design.controls)


def _with_means(plain: Features, swept: Features, batch: Batch, effects: Effects) -> Features:
    """The controls, what sweeping leaves of them, and their means in the finest effect if it has many levels."""
    place, given = {column: row for row, column in enumerate(plain.layout.columns)}, plain.block(batch)
    kinds = ["within", "mean"] if len(effects.masses[effects.finest]) >= _FEWEST_FOR_MEANS else ["within"]
    finest, mass = effects.places[effects.finest], effects.masses[effects.finest]
    # As whole steps of a grid, since sweeping leaves equal values apart by rounding, which depends on the order of the
    # rows. A tree would split them. Whole numbers also take half the memory.
    steps: np.ndarray = np.empty((swept.layout.width, batch.size), np.int32)
    grids: list[float] = []
    means, names = [], {kind: list[str]() for kind in kinds}
    for name, column in zip(swept.layout.names, swept.layout.columns, strict=True):
        whole = _column(plain.layout, given, place[column])
        left, whole = effects.sweep(whole), whole - whole.mean()
        # A column that the effects do not touch, such as the year in a balanced panel, would only be offered twice.
        if (whole - left).std() > 1e-6 * (spread := whole.std()):
            left = np.rint(left / (grid := left.std() / _GRID), out=left)
            steps = steps.astype(float, copy=False) if np.abs(left).max() >= 2**31 else steps
            steps[len(grids)] = left
            grids.append(grid)
            names["within"].append(f"{name}[within]")
            by_level, grid = np.bincount(finest, effects.weights * whole) / mass, spread / _GRID
            if "mean" in kinds and by_level[finest].std() > grid:
                means.append(np.rint(by_level / grid) * grid)
                names["mean"].append(f"{name}[mean]")
    added, own, sizes = sum(map(tuple, names.values()), ()), len(given.numbers), np.array(grids)[:, None]
    table = np.array(means).reshape(len(means), len(mass)).T.copy()

    def make(rows: slice | Ints) -> Floats:
        levels = finest[rows]
        out = np.empty((own + len(added), len(levels)))
        out[:own], out[own + len(sizes) :] = given.numbers[:, rows], table.take(levels, axis=0).T
        np.multiply(steps[: len(sizes), rows], sizes, out=out[own : own + len(sizes)])
        return out

    block = deferred(make, (own + len(added), batch.size), effects.workers, given.codes)
    layout = plain.layout.beside(Layout(added, added, (), np.zeros(len(added))))
    return replace(plain, layout=layout, block=lambda batch: block)
