"""Fixed effects, swept out without ever building their dummies densely."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from itertools import compress
from typing import Any

import numpy as np

from dmlframe.core.arrays import Floats
from dmlframe.core.batches import Batch, Block, Features, Layout, Target
from dmlframe.core.errors import DMLError, listed
from dmlframe.core.moments import check_memory
from dmlframe.core.samples import Resident
from dmlframe.design.build import Design, Treatment
from dmlframe.design.roles import Name
from dmlframe.design.survey import constant_within, dense

_FEWEST_FOR_MEANS = 10
_SWEPT_AWAY = 1e-16  # a column with less than this share of its variance left was constant within the effects


class Effects:
    """The weighted projection on the levels of one resident batch."""

    def __init__(self, design: Design, batch: Batch, columns: Mapping[Name, np.ndarray]) -> None:
        from scipy import sparse

        assert isinstance(design.sample, Resident)
        self.names, self.workers, self.weights = tuple(columns), design.sample.workers, batch.weights
        self.places = [dense(ids) for ids in columns.values()]
        self.masses = [np.bincount(place, batch.weights) for place in self.places]
        starts = np.cumsum([0, *map(len, self.masses)])
        # Each level is scaled to length one, which is the diagonal preconditioner.
        pairs = list(zip(self.places, self.masses, strict=True))
        values = np.column_stack([mass[place] ** -0.5 for place, mass in pairs]).ravel()
        levels = (np.column_stack(self.places) + starts[:-1]).ravel()
        self.levels: Any = sparse.csr_array(
            (values, levels, np.arange(0, len(values) + 1, len(pairs))), (batch.size, starts[-1])
        )
        self.normal: Any = (self.levels.T @ self.levels.multiply(batch.weights[:, None])).tocsr()
        self.leverage = (
            sum(batch.weights / mass[place] for place, mass in pairs)
            - (len(pairs) - 1) * batch.weights / batch.weights.sum()
        )
        # A control beside what sweeping leaves of it tells a learner each row's cell of group and period, and so the
        # treatment of a difference in differences. That is harmless only if no other fold has rows of the same cell.
        self.cells_held_out = len(pairs) == 1 or any(
            constant_within(place, ids) for place in self.places for ids in batch.clusters
        )
        # Levels that lie inside clusters cost no degrees of freedom.
        self.parameters = sum(
            len(mass) - 1 for place, mass in pairs if not any(constant_within(place, ids) for ids in batch.clusters)
        )

    def sweep(self, values: Floats) -> Floats:
        """What is left of one column."""
        from scipy.sparse.linalg import cg

        centred = values - self.weights @ values / self.weights.sum()
        size = np.sqrt(self.weights @ centred**2)
        effects, failed = cg(
            self.normal, self.levels.T @ (self.weights * centred), rtol=0, atol=1e-12 * size + 1e-300, maxiter=20_000
        )
        if failed:
            raise DMLError(f"The effects {listed(self.names)} are too thinly connected to sweep out. Absorb fewer.")
        left = centred - self.levels @ effects
        noise = max(_SWEPT_AWAY * size**2, self.weights.sum() * _rounding(values) ** 2)
        return left if self.weights @ left**2 > noise else np.zeros(len(left))

    def shrinkage(self, batch: Batch) -> float:
        """The share of the clusters' shocks that effects made of whole clusters take out, as regions do of their cells.

        Row counts do not show it: 30 regions cost 240 cells an eighth of their variance, however many rows they have.
        """
        shares = [0.0]
        for clusters in map(dense, batch.clusters):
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


def _rounding(values: Floats) -> float:
    """How far storage in single precision may have moved the values, if that is where they come from."""
    with np.errstate(over="ignore"):
        single = (values.astype(np.float32) == values).all() and (values != np.rint(values)).any()
    return float(np.abs(values).max()) * 2.0**-24 if single else 0.0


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
        values = effects.sweep_all(old.layout.dense(old.block(batch)))
        kept = np.array([column.any() for column in values], bool)
        left = [column for column, keep in zip(old.layout.columns, kept, strict=True) if keep]
        layout = Layout(tuple(name for name, _ in left), tuple(source for _, source in left), (), np.zeros(len(left)))
        block = Block.of(values if kept.all() else values[kept])
        return replace(old, layout=layout, block=lambda batch: block)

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
    place = {column: row for row, column in enumerate(plain.layout.columns)}
    whole = plain.layout.dense(plain.block(batch))[[place[column] for column in swept.layout.columns]]
    whole -= whole.mean(axis=1, keepdims=True)
    deviations = swept.block(batch).numbers
    kinds, values = ["within"], deviations
    if len(effects.masses[effects.finest]) >= _FEWEST_FOR_MEANS:
        kinds, values = ["within", "mean"], np.concatenate([deviations, effects.means(whole)])
    # Sweeping leaves equal values apart by rounding, which depends on the order of the rows. A tree would split them.
    grid = np.concatenate([deviations.std(axis=1), whole.std(axis=1)])[: len(values), None] / 2**20
    # A column that the effects do not touch, such as the year in a balanced panel, would only be offered twice.
    kept = np.tile((whole - deviations).std(axis=1) > 1e-6 * whole.std(axis=1), len(kinds)) & (
        values.std(axis=1) > grid[:, 0]
    )
    block = Block.of((np.rint(values / grid) * grid)[kept])
    names = tuple(compress((f"{name}[{kind}]" for kind in kinds for name in swept.layout.names), kept))
    return plain.beside(Features(Layout(names, names, (), np.zeros(len(names))), lambda batch: block))
