"""Fold and residual columns for a lazy frame. They are made from each batch whenever the result is read."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import polars as pl
import psutil

from dmlframe.core.arrays import Hashes
from dmlframe.core.batches import Batch
from dmlframe.core.errors import DMLError
from dmlframe.core.samples import Replayable
from dmlframe.core.workers import usable_cores
from dmlframe.design.columns import hash_labels, is_number, is_text
from dmlframe.design.computed import Computed
from dmlframe.design.raw import Raw
from dmlframe.design.roles import Roles
from dmlframe.engine.fold_columns import fold_columns, fold_names, keyed_folds
from dmlframe.engine.groups import run_groups
from dmlframe.engine.jobs import Job, Tick
from dmlframe.engine.plan import Plan
from dmlframe.engine.prepare import Prepared
from dmlframe.engine.residuals import Added, Piece, Residuals, residual_columns, warn_of_residuals
from dmlframe.engine.routes import admit, choose_route, used_for, why_not_streamable
from dmlframe.sources.backend import named
from dmlframe.sources.collected import Collected
from dmlframe.sources.group_index import GroupIndex, places_among
from dmlframe.sources.passes import raws_of
from dmlframe.sources.stream import StreamSource, Use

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
    types = {each: dtype for each, dtype in backend.schema.items() if not isinstance(each, Computed)}
    plain = [each for each, dtype in types.items() if is_number(dtype) or is_text(dtype)]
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
        return self.residuals.piece(batch)


def _fit(group: int, prepared: Prepared, tick: Tick) -> list[_Model]:
    sample = prepared.design.sample
    if not isinstance(sample, Replayable):
        raise DMLError(
            f"{' '.join(prepared.remarks)} Such residuals cannot be made as the frame is read. Collect it first."
        )
    residuals = Residuals(prepared)
    tick(1)
    prepared.work.release()
    return [_Model(sample.recipe.replay, residuals, tuple(keyed.ids for keyed in prepared.design.clusters))]


@dataclass(frozen=True, eq=False)
class _Columns:
    index: GroupIndex
    added: Added
    models: Sequence[tuple[str, Sequence[_Model]]]  # for each group, its design and a model for each schema

    def __call__(self, batch: pl.DataFrame) -> pl.DataFrame:
        raw_of, groups = raws_of(batch), []
        for group, rows in self.index.split(batch) if len(batch) else ():
            text, models = self.models[group]
            raws = [(model, raw_of(model.residuals.schema, rows)) for model in models]
            groups.append((text, [model.piece(raw) for model, raw in raws if len(raw.positions)]))
        return _frame(self.added.columns(groups, len(batch)))


def with_lazy_residuals(source: StreamSource, plan: Plan) -> Any:
    """The models are fitted now, and applied when the result is read."""
    backend, used = source.backend, plan.roles.used
    if (reason := why_not_streamable(plan)) is not None and not plan.roles.key:
        admit(
            used_for(source, Use(plan.roles, 1, plan.bytes_allowed)),
            len(backend.names),
            reason,
            bool(plan.memory_limit),
        )
        return backend.extend_whole(
            used, lambda rows: _frame(residual_columns(Collected(backend, used, rows), plan, backend.names))
        )
    stream = choose_route(source, plan, keep=False)
    assert isinstance(stream, StreamSource)
    added, groups = Added.of(stream, plan, backend.names), stream.groups(plan.roles.by)
    reports = run_groups(groups, added.schemas, plan, Job(_fit, lambda *_: [], by_outcome=False, keeps="models"))
    warn_of_residuals(reports, added.schemas, (model.residuals for report in reports for model in report.results))
    models = [(added.text(plan, (model.residuals for model in report.results)), report.results) for report in reports]
    types = {name: column.dtype for name, column in added.columns([], 0).items()}
    return backend.extend(used, _Columns(groups.index, added, models), types)
