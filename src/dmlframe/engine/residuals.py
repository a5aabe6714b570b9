"""Cross-fitted predictions and residuals, as columns."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import polars as pl

from dmlframe.arrays import Floats, Ints
from dmlframe.batches import Batch, Target
from dmlframe.design.raw import Schema
from dmlframe.engine.calls import whole_schema
from dmlframe.engine.groups import run_groups, warn_about
from dmlframe.engine.jobs import Job, Report, Tick
from dmlframe.engine.plan import Plan
from dmlframe.engine.prepare import Prepared
from dmlframe.errors import DMLError, listed, warn
from dmlframe.learners.task import Fitted
from dmlframe.models.base import Context
from dmlframe.sources.base import Source
from dmlframe.sources.memory import MemorySource


class Piece(NamedTuple):
    positions: Ints
    columns: dict[str, np.ndarray]
    notes: tuple[str, ...]


def check_free(names: Iterable[str], taken: Iterable[object]) -> None:
    existing = set(taken)
    if clashes := [name for name in names if name in existing]:
        raise DMLError(f"The frame already has {listed(clashes)}, which would be overwritten. Drop or rename it first.")


def column_names(schema: Schema) -> list[str]:
    """Two for each target; a category of more than two levels has two for each level but its first."""
    roles, stems = schema.roles, []
    for name in roles.y + roles.d + roles.z:
        labels = schema.values[name].labels if name in schema.codes else ()
        stems += [f"{name}_{label}" for label in labels[1:]] if len(labels) > 2 else [str(name)]
    return [f"{stem}_{kind}" for stem in stems for kind in ("hat", "resid")] + ["fold"] * (not roles.folds)


class Residuals:
    """One group's fits, from which any of its batches gets its columns."""

    def __init__(self, prepared: Prepared) -> None:
        (context,), notes = prepared.contexts(0, [prepared.plan.requests[0].learners])
        self.folds = context.folds
        targets = list(_targets(context))
        self.fits = context.together([partial(context.fit, role, target) for role, target in targets])
        self.originals = {target.name: target for target in prepared.design.targets}
        self.notes = prepared.design.notes + notes + tuple(note for fit in self.fits for note in fit.notes)
        prepared.work.memo.clear()

    def columns(self, batch: Batch) -> dict[str, np.ndarray]:
        columns: dict[str, np.ndarray] = {"fold": self.folds.held_out(batch)}
        for fit in self.fits:
            residual, name = fit.residual(batch), fit.task.target.name
            columns[f"{name}_hat"], columns[f"{name}_resid"] = self._observed(fit, batch) - residual, residual
        return columns

    def _observed(self, fit: Fitted, batch: Batch) -> Floats:
        """Before any fixed effects were swept out, so that the prediction holds them."""
        target = self.originals[fit.task.target.name]
        return target.offset + target.scale * target.values(batch)


def _targets(context: Context) -> Iterable[tuple[str, Target]]:
    design = context.design
    yield from (("y", outcome) for outcome in design.outcomes)
    for part in design.treatments:
        role = "z" if part.name in design.schema.residual_instruments else "d"
        yield from ((role, target) for target in part.targets)


def residual_schema(source: Source, plan: Plan, taken: Iterable[object]) -> tuple[Schema, list[str]]:
    """The schema to fit, and the names of the new columns, which must not be among those `taken`."""
    schema = whole_schema(source, plan)
    names = column_names(schema)
    check_free(names, taken)
    return schema.instruments_as_targets(), names


def warn_of_residuals(reports: Sequence[Report[Any]], schema: Schema, notes: Sequence[str]) -> None:
    warn_about(reports, [schema])
    if notes:
        warn(notes[0])


def residual_columns(source: MemorySource, plan: Plan, taken: Iterable[object] = ()) -> dict[str, pl.Series]:
    """`taken` names the frame's other columns, where the source holds only some."""
    schema, names = residual_schema(source, plan, [*source.names, *taken])

    def work(group: int, prepared: Prepared, tick: Tick) -> list[Piece]:
        residuals = Residuals(prepared)
        tick(1)
        return prepared.design.sample.reduce(
            lambda batch: [Piece(batch.positions, residuals.columns(batch), residuals.notes)]
        )

    reports = run_groups(source.groups(plan.roles.by), [schema], plan, Job(work, lambda *_: [], by_outcome=False))
    pieces = [piece for report in reports for piece in report.results]
    warn_of_residuals(reports, schema, [note for piece in pieces for note in piece.notes])
    return {name: assemble(name, pieces, source.height) for name in names}


def assemble(name: str, pieces: list[Piece], height: int) -> pl.Series:
    values = np.full(height, np.nan)
    for piece in pieces:
        if name in piece.columns:
            values[piece.positions] = piece.columns[name]
    series = pl.Series(name, values, nan_to_null=True)
    return series.cast(pl.Int64) if name == "fold" else series
