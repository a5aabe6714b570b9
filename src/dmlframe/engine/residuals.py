"""Cross-fitted predictions and residuals, as columns."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import polars as pl

from dmlframe.core.arrays import Floats, Ints
from dmlframe.core.batches import Batch, Target
from dmlframe.core.errors import DMLError, listed, warn
from dmlframe.design.build import Treatment
from dmlframe.design.raw import Schema
from dmlframe.design.roles import Name
from dmlframe.engine import carried
from dmlframe.engine.doses import unit_of
from dmlframe.engine.groups import run_groups, warn_about
from dmlframe.engine.jobs import Job, Report, Tick
from dmlframe.engine.plan import Plan
from dmlframe.engine.prepare import Prepared
from dmlframe.engine.schemas import pairs_of, whole_schema
from dmlframe.learners.steadiness import inflation
from dmlframe.learners.task import Fitted
from dmlframe.models.baseline import outcome_fit
from dmlframe.models.leftovers import error_correlations
from dmlframe.sources.base import Source
from dmlframe.sources.memory import MemorySource


class Piece(NamedTuple):
    positions: Ints
    columns: dict[str, np.ndarray]


def check_free(names: Iterable[str], taken: Iterable[object]) -> None:
    existing = set(taken)
    if clashes := [name for name in names if name in existing]:
        raise DMLError(f"The frame already has {listed(clashes)}, which would be overwritten. Drop or rename it first.")


def _outcome_stem(schema: Schema, name: Name) -> str:
    """Each pair of arms has an outcome's residual of its own."""
    return str(name) if schema.pair is None else f"{name}_{schema.values[schema.pair[0]].labels[schema.pair[1]]}"


def _stems(schema: Schema) -> Iterator[str]:
    """One for each target; a category of more than two levels has one for each level but its first."""
    yield from (_outcome_stem(schema, name) for name in schema.roles.y)
    for name in schema.roles.d:
        labels = schema.values[name].labels if name in schema.codes else ()
        arms = labels[1:] if schema.pair is None else [labels[schema.pair[1]]]
        yield from [f"{name}_{label}" for label in arms] if len(labels) > 2 else [str(name)]


class Residuals:
    """One group's fits, from which any of its batches gets its columns."""

    def __init__(self, prepared: Prepared) -> None:
        (request,) = prepared.plan.requests
        (context,), notes = prepared.contexts(0, [request])
        design, schema = context.design, context.design.schema
        parts: dict[str, list[tuple[Treatment, Target, str | None]]] = {"d": [], "z": []}
        for part in design.treatments:
            role = "z" if part.name in schema.residual_instruments else "d"
            parts[role] += [(part, *pair) for pair in zip(part.targets, part.contrasts, strict=True)]
        jobs = [partial(context.fit, role, target) for role, found in parts.items() for _, target, _ in found]
        fits = context.together(jobs)
        treatments, instruments = fits[: len(parts["d"])], fits[len(parts["d"]) :]
        outcomes = context.together([partial(outcome_fit, context, each, treatments) for each in design.outcomes])
        self.folds, self.schema = context.folds, schema
        self.fits = {_outcome_stem(schema, fit.task.target.name): fit for fit in outcomes}
        self.fits |= {str(fit.task.target.name): fit for fit in fits}
        self.originals = {target.name: target for target in prepared.design.targets}
        self.notes = prepared.design.notes + notes + tuple(note for fit in self.fits.values() for note in fit.notes)
        names, within = {fit: f"{stem}_resid" for stem, fit in self.fits.items()}, context.within
        leftovers = context.work.sample.each(lambda fit: error_correlations(context, fit, treatments), outcomes)
        self.description = {
            "y": {names[fit]: str(fit.task.target.name) for fit in outcomes},
            "d": {
                names[fit]: [str(part.name), contrast or unit_of(prepared, part.name, "coef")]
                for fit, (part, _, contrast) in zip(treatments, parts["d"], strict=True)
            },
            "z": [names[fit] for fit in instruments],
            "inflation": {names[fit]: inflation([fit], instruments or treatments) for fit in outcomes},
            "leftovers": {
                names[fit]: {names[each]: value for each, value in zip(treatments, found, strict=True)}
                for fit, found in zip(outcomes, leftovers, strict=True)
            },
            "units": [str(name) for name in design.units],
            "swept": [
                str(name) for name in (within.effects.names if within else ()) if name not in schema.roles.absorb
            ],
            "withheld": prepared.shortfall(design.treatments[0].name) if len(treatments) == 1 else None,
        } | ({} if schema.pair is None else {"arm": schema.pair[1]})
        prepared.work.memo.clear()

    def piece(self, batch: Batch) -> Piece:
        columns: dict[str, np.ndarray] = {"fold": self.folds.held_out(batch)}
        for stem, fit in self.fits.items():
            residual = fit.residual(batch)
            columns[f"{stem}_hat"], columns[f"{stem}_resid"] = self._observed(fit, batch) - residual, residual
        return Piece(batch.positions, columns)

    def _observed(self, fit: Fitted, batch: Batch) -> Floats:
        """Before any fixed effects were swept out, so that the prediction holds them."""
        target = self.originals[fit.task.target.name]
        return target.offset + target.scale * target.values(batch)


class Added(NamedTuple):
    """The schemas to fit, and the names of the new columns."""

    schemas: list[Schema]
    numbers: list[str]
    design: str

    @staticmethod
    def of(source: Source, plan: Plan, taken: Sequence[object]) -> Added:
        whole, roles = whole_schema(source, plan).instruments_as_targets(), plan.roles
        paired = plan.score == "auto" and len(whole.roles.d) == 1
        schemas = (pairs_of(whole, roles.d[0]) if paired else []) or [whole]
        names = [f"{stem}_{kind}" for schema in schemas for stem in _stems(schema) for kind in ("hat", "resid")]
        # The reference arm's rows are dealt anew for each pair, so no one column can hold their folds.
        names += [] if roles.folds or len(schemas) > 1 else ["fold"]
        check_free(names, taken)
        return Added(schemas, names, carried.column_name(taken))

    def text(self, plan: Plan, fits: Iterable[Residuals]) -> str:
        """What the design column holds for one group."""
        roles = plan.roles
        call: dict[str, Any] = {
            role: list(map(str, getattr(roles, role))) for role in ("by", "cluster", "weights", "absorb")
        }
        call["cluster"] = call["cluster"] or (None if plan.infers else [])
        call["folds"] = list(map(str, roles.folds)) or ["fold"] * ("fold" in self.numbers)
        call["learner"] = plan.requests[0].learner
        return carried.written(call, [each.description for each in fits])

    def columns(self, groups: Sequence[tuple[str, list[Piece]]], height: int) -> dict[str, pl.Series]:
        """From each group's design and pieces."""
        pieces = [piece for _, own in groups for piece in own]
        columns = {name: _assembled(name, pieces, height) for name in self.numbers}
        places = np.full(height, len(groups), np.uint32)
        for place, (_, own) in enumerate(groups):
            for piece in own:
                places[piece.positions] = place
        texts = pl.Series(self.design, [*(text for text, _ in groups), None], pl.String)
        return columns | {self.design: texts.gather(places)}


def warn_of_residuals(reports: Sequence[Report[Any]], schemas: list[Schema], fits: Iterable[Residuals]) -> None:
    warn_about(reports, schemas)
    if note := next((note for each in fits for note in each.notes), None):
        warn(note)


def residual_columns(source: MemorySource, plan: Plan, taken: Iterable[object] = ()) -> dict[str, pl.Series]:
    """`taken` names the frame's other columns, where the source holds only some."""
    added = Added.of(source, plan, [*source.names, *taken])

    def work(group: int, prepared: Prepared, tick: Tick) -> list[tuple[Residuals, list[Piece]]]:
        residuals = Residuals(prepared)
        tick(1)
        pieces = prepared.design.sample.reduce(lambda batch: [residuals.piece(batch)])
        residuals.fits.clear()  # and with them the group's rows
        return [(residuals, pieces)]

    reports = run_groups(source.groups(plan.roles.by), added.schemas, plan, Job(work, lambda *_: [], by_outcome=False))
    warn_of_residuals(reports, added.schemas, (each for report in reports for each, _ in report.results))
    groups = [
        (added.text(plan, (each for each, _ in report.results)), [piece for _, own in report.results for piece in own])
        for report in reports
    ]
    return added.columns(groups, source.height)


def _assembled(name: str, pieces: list[Piece], height: int) -> pl.Series:
    values = np.full(height, np.nan)
    for piece in pieces:
        if name in piece.columns:
            values[piece.positions] = piece.columns[name]
    series = pl.Series(name, values, nan_to_null=True)
    return series.cast(pl.Int64) if name == "fold" else series
