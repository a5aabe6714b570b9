"""Cross-fitted predictions and residuals, as columns."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import polars as pl

from dmlframe.core.arrays import Ints
from dmlframe.core.batches import Batch, Target
from dmlframe.core.errors import check_free, warn
from dmlframe.design.build import Treatment
from dmlframe.design.computed import Computed, stored_name
from dmlframe.design.first_pass import FirstPass
from dmlframe.design.raw import Schema
from dmlframe.design.roles import Name
from dmlframe.engine.prepare import Prepared, prepare
from dmlframe.equations.baseline import outcome_fit
from dmlframe.equations.leftovers import error_correlations
from dmlframe.learners.steadiness import inflation
from dmlframe.planning import carried
from dmlframe.planning.plan import Plan
from dmlframe.planning.schemas import pairs_of, whole_schema
from dmlframe.scheduling.jobs import Job, Report, Tick
from dmlframe.scheduling.run import run_groups, warn_about
from dmlframe.sources.base import Source
from dmlframe.sources.memory import MemorySource

Piece = tuple[Ints, dict[str, np.ndarray]]  # some rows' positions, and their new columns


def _outcome_stem(schema: Schema, name: Name) -> str:
    """What an outcome's columns start with. Each pair of arms has an outcome's residual of its own."""
    return str(name) if schema.pair is None else f"{name}_{schema.values[schema.pair[0]].labels[schema.pair[1]]}"


def _stems(schema: Schema) -> Iterator[str]:
    """What each target's columns start with. A category of over two levels is a target for each but its first."""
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
        self.notes = prepared.notes + notes + tuple(note for fit in self.fits.values() for note in fit.notes)
        names, within = {fit: f"{stem}_resid" for stem, fit in self.fits.items()}, context.within
        leftovers = context.work.sample.each(lambda fit: error_correlations(context, fit, treatments), outcomes)
        swept = [name for name in (within.effects.names if within else ()) if name not in schema.roles.absorb]
        self.marks = (*design.units, *swept)
        self.description = {
            "y": {names[fit]: str(fit.task.target.name) for fit in outcomes},
            "d": {
                names[fit]: [str(part.name), contrast or context.labels(part, contrast).get("unit")]
                for fit, (part, _, contrast) in zip(treatments, parts["d"], strict=True)
            },
            "z": [names[fit] for fit in instruments],
            "inflation": {names[fit]: inflation([fit], instruments or treatments) for fit in outcomes},
            "leftovers": {
                names[fit]: {names[each]: value for each, value in zip(treatments, found, strict=True)}
                for fit, found in zip(outcomes, leftovers, strict=True)
            },
            "units": list(map(stored_name, design.units)),
            "swept": list(map(stored_name, swept)),
            "withheld": prepared.shortfall(design.treatments[0].name) if len(treatments) == 1 else None,
        } | ({} if schema.pair is None else {"arm": schema.pair[1]})
        prepared.work.memo.clear()

    def piece(self, batch: Batch) -> Piece:
        columns: dict[str, np.ndarray] = {"fold": self.folds.held_out(batch)}
        for stem, fit in self.fits.items():
            # The prediction is of the column before any fixed effects were swept out, and so holds them.
            observed, residual = self.originals[fit.task.target.name].observed(batch), fit.residual(batch)
            columns[f"{stem}_hat"], columns[f"{stem}_resid"] = observed - residual, residual
        return batch.positions, columns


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
        design = carried.column_name(taken)
        source.kind.check_distinct([*names, design], taken)
        return Added(schemas, names, design)

    def text(self, plan: Plan, fits: Iterable[Residuals]) -> str:
        """What the design column holds for one group."""
        roles = plan.roles
        call: dict[str, Any] = {
            role: list(map(stored_name, getattr(roles, role))) for role in ("by", "cluster", "weights", "absorb")
        }
        call["cluster"] = call["cluster"] or (None if plan.infers else [])
        call["folds"] = list(map(stored_name, roles.folds)) or (["fold"] if "fold" in self.numbers else [])
        call |= {"serial": list(map(stored_name, roles.serial))} if roles.serial else {}
        call["learner"] = plan.requests[0].learner
        return carried.written(call, [each.description for each in fits])

    def columns(self, groups: Sequence[tuple[str, list[Piece]]], height: int) -> dict[str, pl.Series]:
        """The new columns, from each group's design and pieces."""
        pieces = [piece for _, own in groups for piece in own]
        columns = {name: _assembled(name, pieces, height) for name in self.numbers}
        places = np.full(height, len(groups), np.uint32)
        for place, (_, own) in enumerate(groups):
            for positions, _ in own:
                places[positions] = place
        texts = pl.Series(self.design, [*(text for text, _ in groups), None], pl.String)
        return columns | {self.design: texts.gather(places)}


def computed_design(plan: Plan, fits: Iterable[Residuals], taken: Sequence[object]) -> dict[str, Computed]:
    """The expressions whose values `estimate` will need, by the names of the columns that are to hold them."""
    roles = plan.roles
    names = roles.by + roles.cluster + roles.serial + roles.weights + roles.absorb + roles.folds
    names += tuple(name for fit in fits for name in fit.marks)
    found = {stored_name(name): name for name in names if isinstance(name, Computed) and not name.recipe.relabels}
    check_free(found, taken)
    return found


def warn_of_residuals(reports: Sequence[Report[Any]], schemas: list[Schema], fits: Iterable[Residuals]) -> None:
    warn_about(reports, schemas, len(reports))
    if note := next((note for each in fits for note in each.notes), None):
        warn(note)


def residual_columns(source: MemorySource, plan: Plan, taken: Iterable[object] = ()) -> dict[str, pl.Series]:
    """The columns of `with_residuals`. `taken` names the frame's other columns, where the source holds only some."""
    taken = [*source.names, *taken]
    added = Added.of(source, plan, taken)

    def work(group: int, first: FirstPass, plan: Plan, tick: Tick) -> list[tuple[Residuals, list[Piece]]]:
        (prepared,) = prepare(first, plan)
        residuals = Residuals(prepared)
        tick(1)
        pieces = prepared.design.sample.reduce(lambda batch: [residuals.piece(batch)])
        residuals.fits.clear()  # and with them the group's rows
        return [(residuals, pieces)]

    reports = run_groups(source.groups(plan.roles.by), Job(plan, added.schemas, work))
    fits = [each for report in reports for each, _ in report.results]
    warn_of_residuals(reports, added.schemas, fits)
    groups = [
        (added.text(plan, (each for each, _ in report.results)), [piece for _, own in report.results for piece in own])
        for report in reports
    ]
    computed = {text: source.series(name).alias(text) for text, name in computed_design(plan, fits, taken).items()}
    return added.columns(groups, source.height) | computed


def _assembled(name: str, pieces: list[Piece], height: int) -> pl.Series:
    values = np.full(height, np.nan)
    for positions, columns in pieces:
        if name in columns:
            values[positions] = columns[name]
    series = pl.Series(name, values, nan_to_null=True)
    return series.cast(pl.Int64) if name == "fold" else series
