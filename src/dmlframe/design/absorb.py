"""Fixed effects, swept out without ever building their dummies densely."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from dmlframe.arrays import Floats
from dmlframe.batches import Batch, Block, Features, Layout, Target
from dmlframe.design.build import Design, Treatment
from dmlframe.errors import DMLError, listed
from dmlframe.moments import check_memory

_SWEPT_AWAY = 1e-16  # a column with less than this share of its variance left was constant within the effects


class Effects:
    """The weighted projection on the levels of one resident batch."""

    def __init__(self, design: Design, batch: Batch) -> None:
        from scipy import sparse

        self.names, self.sample, self.weights = design.schema.roles.absorb, design.sample, batch.weights
        self.places = [np.unique(ids, return_inverse=True)[1] for ids in batch.absorbed]
        self.masses = [np.bincount(place, batch.weights) for place in self.places]
        starts = np.cumsum([0, *map(len, self.masses)])
        # Each level is scaled to length one, which is the diagonal preconditioner.
        pairs = list(zip(self.places, self.masses, strict=True))
        values = np.column_stack([mass[place] ** -0.5 for place, mass in pairs]).ravel()
        columns = (np.column_stack(self.places) + starts[:-1]).ravel()
        self.levels: Any = sparse.csr_array(
            (values, columns, np.arange(0, len(values) + 1, len(pairs))), (batch.size, starts[-1])
        )
        self.normal: Any = (self.levels.T @ self.levels.multiply(batch.weights[:, None])).tocsr()
        self.leverage = (
            sum(batch.weights / mass[place] for place, mass in pairs)
            - (len(pairs) - 1) * batch.weights / batch.weights.sum()
        )
        # Levels that lie inside clusters cost no degrees of freedom.
        self.parameters = sum(
            len(mass) - 1 for place, mass in pairs if not any(_nested(place, ids) for ids in batch.clusters)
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
        return left if self.weights @ left**2 > _SWEPT_AWAY * size**2 else np.zeros(len(left))

    def sweep_all(self, values: Floats) -> Floats:
        left = np.empty(values.shape)
        self.sample.each(lambda row: np.copyto(left[row], self.sweep(values[row])), range(len(values)))
        return left


def _nested(place: np.ndarray, clusters: np.ndarray) -> bool:
    example = np.empty(place.max() + 1, clusters.dtype)
    example[place] = clusters
    return bool((example[place] == clusters).all())


@dataclass(frozen=True, eq=False)
class Within:
    """A design with the effects swept out of every target, control and instrument."""

    design: Design
    effects: Effects
    levels: Callable[[], Features]  # for flexible learners: each control, its part that the effects explain, the rest


def within(design: Design, memory_limit: float) -> Within:
    assert design.sample.resident is not None
    (batch,) = design.sample.resident
    effects = Effects(design, batch)

    def target(old: Target, role: str) -> Target:
        values = effects.sweep(old.values(batch) * old.scale)[None]
        if not values.any():
            raise DMLError(
                f"{role} {old.name!r} is constant inside {listed(effects.names)}, which is absorbed: not identified."
            )
        return Target(old.name, lambda batch: values, 0.0)

    def part(old: Treatment, role: str) -> Treatment:
        return Treatment(old.name, tuple(target(each, role) for each in old.targets), old.contrasts)

    def swept(old: Features) -> Features:
        check_memory(16.0 * old.layout.width * batch.size, memory_limit, old.layout)
        values = effects.sweep_all(old.layout.dense(old.block(batch)))
        kept = np.array([column.any() for column in values], bool)
        columns = [column for column, keep in zip(old.layout.columns, kept, strict=True) if keep]
        layout = Layout(
            tuple(name for name, _ in columns), tuple(source for _, source in columns), (), np.zeros(len(columns))
        )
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
        check_memory(80.0 * design.controls.layout.width * batch.size, memory_limit, design.controls.layout)
        return _with_means(design.controls, swept_design.controls, batch)

    return Within(swept_design, effects, levels)


def _with_means(plain: Features, swept: Features, batch: Batch) -> Features:
    place = {column: row for row, column in enumerate(plain.layout.columns)}
    whole = plain.layout.dense(plain.block(batch))[[place[column] for column in swept.layout.columns]]
    whole -= whole.mean(axis=1, keepdims=True)
    deviations = swept.block(batch).numbers
    values = np.concatenate([deviations, whole - deviations])
    # Sweeping leaves equal values apart by rounding, which depends on the order of the rows. A tree would split them.
    grid = np.concatenate([deviations.std(axis=1), whole.std(axis=1)])[:, None] / 2**20
    block = Block.of(np.rint(values / grid) * grid)
    names = tuple(f"{name}[{kind}]" for kind in ("within", "mean") for name in swept.layout.names)
    return plain.beside(Features(Layout(names, names, (), np.zeros(len(names))), lambda batch: block))
