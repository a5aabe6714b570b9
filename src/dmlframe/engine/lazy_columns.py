"""Fold and residual columns for a lazy frame. They are made from each batch whenever the result is read."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import polars as pl
import psutil

from dmlframe.arrays import Hashes
from dmlframe.batches import Batch
from dmlframe.design.columns import hash_labels, is_number, is_text
from dmlframe.design.raw import Raw, Schema
from dmlframe.design.roles import Roles
from dmlframe.engine.fold_columns import fold_columns, fold_names, keyed_folds
from dmlframe.engine.groups import run_groups
from dmlframe.engine.jobs import Job, Tick
from dmlframe.engine.plan import Plan
from dmlframe.engine.prepare import Prepared
from dmlframe.engine.residuals import Piece, Residuals, assemble, residual_columns, residual_schema, warn_of_residuals
from dmlframe.engine.routes import admit, obstacle, settle, used_for
from dmlframe.samples import Replayable
from dmlframe.sources.backend import named
from dmlframe.sources.collected import Collected
from dmlframe.sources.group_index import GroupIndex, places_among
from dmlframe.sources.passes import raws_of
from dmlframe.sources.stream import StreamSource, Use
from dmlframe.workers import usable_cores

_FOLDS_NEED_A_KEY = "Pass key= or cluster=, and the folds will be made as the frame is read."


def with_lazy_folds(source: StreamSource, roles: Roles, count: int, repeats: int, seed: int, name: str) -> Any:
    titles, backend = fold_names(source, roles, count, repeats, seed, name), source.backend
    source = used_for(source, Use(roles, usable_cores(), psutil.virtual_memory().total / 2))
    added = dict.fromkeys(titles, pl.Int64())
    if roles.cluster:
        # A cluster's fold depends only on which groups and strata it appears in.
        distinct = tuple(dict.fromkeys(roles.by + roles.cluster + roles.stratify))
        table, _ = source.combinations(distinct, source.use.most_rows // 4)
        folds = _frame(fold_columns(table, roles, count, repeats, seed, name))
        index = GroupIndex.of(roles.by + roles.cluster, [table.series(each) for each in roles.by + roles.cluster])
        return backend.extend(index.by, lambda batch: folds[index.find(batch)], added)
    if roles.key:

        def by_key(batch: pl.DataFrame) -> pl.DataFrame:
            ids = hash_labels(batch.to_series())
            return named((keyed_folds(ids, count, seed, repeat) for repeat in range(repeats)), titles)

        return backend.extend(roles.key, by_key, added)
    admit(source, len(backend.names), _FOLDS_NEED_A_KEY, asked=False)
    plain = [each for each, dtype in backend.schema.items() if is_number(dtype) or is_text(dtype)]
    return backend.extend_whole(
        plain, lambda rows: _frame(fold_columns(Collected(backend, plain, rows), roles, count, repeats, seed, name))
    )


def _frame(columns: Mapping[str, pl.Series]) -> pl.DataFrame:
    return named(columns.values(), list(columns))


@dataclass(frozen=True, eq=False)
class _Model:
    """All that a group's rows need for their columns, without the rows that it was fitted on."""

    encode: Callable[[Raw], Batch]
    residuals: Residuals
    clusters: tuple[Hashes, ...]

    def piece(self, raw: Raw) -> Piece:
        batch = self.encode(raw)
        for way, known in enumerate(self.clusters):
            places_among(known, batch.cluster_places(way)[0])  # a new cluster has no fold
        return Piece(batch.positions, self.residuals.columns(batch), ())


def _fit(group: int, prepared: Prepared, tick: Tick) -> list[_Model]:
    sample, residuals = prepared.design.sample, Residuals(prepared)
    assert isinstance(sample, Replayable)
    tick(1)
    prepared.work.release()
    return [_Model(sample.recipe.replay, residuals, tuple(keyed.ids for keyed in prepared.design.clusters))]


@dataclass(frozen=True, eq=False)
class _Columns:
    index: GroupIndex
    schema: Schema
    models: Mapping[int, _Model]
    names: list[str]

    def __call__(self, batch: pl.DataFrame) -> pl.DataFrame:
        raw_of, pieces = raws_of(batch), []
        for group, rows in self.index.split(batch) if len(batch) else ():
            if group in self.models and len((raw := raw_of(self.schema, rows)).positions):
                pieces.append(self.models[group].piece(raw))
        return pl.DataFrame([assemble(name, pieces, len(batch)) for name in self.names])


def with_lazy_residuals(source: StreamSource, plan: Plan) -> Any:
    """The models are fitted now, and applied when the result is read."""
    backend, used = source.backend, plan.roles.used
    if (reason := obstacle(plan)) is not None and not plan.roles.key:
        admit(
            used_for(source, Use(plan.roles, 1, plan.bytes_allowed)),
            len(backend.names),
            reason,
            bool(plan.memory_limit),
        )
        return backend.extend_whole(
            used, lambda rows: _frame(residual_columns(Collected(backend, used, rows), plan, backend.names))
        )
    stream = settle(source, plan, keep=False)
    assert isinstance(stream, StreamSource)
    schema, names = residual_schema(stream, plan, backend.names)
    groups = stream.groups(plan.roles.by)
    reports = run_groups(groups, [schema], plan, Job(_fit, lambda *_: [], by_outcome=False, keeps="models"))
    models = {group: model for group, report in enumerate(reports) for model in report.results}
    warn_of_residuals(reports, schema, [note for model in models.values() for note in model.residuals.notes])
    added = {name: pl.Int64() if name == "fold" else pl.Float64() for name in names}
    return backend.extend(used, _Columns(groups.index, schema, models, names), added)
