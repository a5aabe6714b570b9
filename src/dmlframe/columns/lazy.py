"""Fold and residual columns for a lazy frame. They are made from each batch whenever the result is read."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import polars as pl

from dmlframe.columns.folds import fold_columns, fold_names, keyed_folds
from dmlframe.columns.residuals import Added, Piece, Residuals, computed_design, residual_columns, warn_of_residuals
from dmlframe.core.errors import DMLError
from dmlframe.core.machine import usable_memory
from dmlframe.core.samples import Replayable
from dmlframe.design.columns import hash_labels, is_number, is_text
from dmlframe.design.computed import Computed
from dmlframe.design.expressions import as_text
from dmlframe.design.first_pass import FirstPass
from dmlframe.design.raw import Raw
from dmlframe.design.roles import Roles
from dmlframe.engine.prepare import prepare
from dmlframe.planning.plan import Plan
from dmlframe.scheduling.jobs import Job, Tick
from dmlframe.scheduling.routes import admit, choose_route, used_for, why_not_streamable
from dmlframe.scheduling.run import run_groups
from dmlframe.sources.backend import named
from dmlframe.sources.collected import Collected
from dmlframe.sources.group_index import GroupIndex, places_among
from dmlframe.sources.passes import raws_of
from dmlframe.sources.stream import StreamSource, Use

_Model = tuple[Residuals, Callable[[Raw], Piece]]
_FOLDS_NEED_A_KEY = "Pass key= or cluster=, and the folds will be made as the frame is read."


def with_lazy_folds(
    source: StreamSource, roles: Roles, count: int, repeats: int, seed: int, name: str, threads: int
) -> Any:
    """The frame with fold columns, which a key or a cluster lets it make as it is read."""
    titles, backend = fold_names(source, roles, count, repeats, seed, name), source.backend
    source = used_for(source, Use(roles, threads, usable_memory() / 2))
    added = dict.fromkeys(titles, pl.Int64())
    if roles.cluster:
        # A cluster's fold depends only on which groups and strata it appears in.
        distinct = tuple(dict.fromkeys(roles.by + roles.cluster + roles.stratify))
        table, _ = source.combinations(distinct, source.use.most_rows // 4)
        folds = _frame(fold_columns(table, roles, count, repeats, seed, name, threads))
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
        plain,
        lambda rows: _frame(fold_columns(Collected(backend, plain, rows), roles, count, repeats, seed, name, threads)),
    )


def _frame(columns: Mapping[str, pl.Series]) -> pl.DataFrame:
    return named(columns.values(), list(columns))


def _fit(group: int, first: FirstPass, plan: Plan, tick: Tick) -> list[_Model]:
    """Fit one group, and keep all that its rows need for their columns, but not the rows."""
    (prepared,) = prepare(first, plan)
    sample, clusters = prepared.design.sample, [keyed.ids for keyed in prepared.design.clusters]
    if not isinstance(sample, Replayable):
        raise DMLError(
            f"{' '.join(prepared.remarks)} Such residuals cannot be made as the frame is read. Collect it first."
        )
    residuals, encode = Residuals(prepared), sample.recipe.replay
    tick(1)
    prepared.work.release()

    def piece(raw: Raw) -> Piece:
        batch = encode(raw)
        for way, known in enumerate(clusters):
            places_among(known, batch.cluster_places(way)[0])  # a new cluster has no fold
        return residuals.piece(batch)

    return [(residuals, piece)]


def _columns(
    index: GroupIndex,
    added: Added,
    computed: Mapping[str, Computed],
    models: list[tuple[str, list[_Model]]],
    batch: pl.DataFrame,
) -> pl.DataFrame:
    """One batch's new columns. `models` has each group's design, and its model for each schema."""
    raw_of, groups = raws_of(batch), []
    for group, rows in index.split(batch) if len(batch) else ():
        text, own = models[group]
        raws = [(piece, raw_of(residuals.schema, rows)) for residuals, piece in own]
        groups.append((text, [piece(raw) for piece, raw in raws if len(raw.positions)]))
    values = {text: _portable(batch.get_column(str(name))) for text, name in computed.items()}
    return _frame(added.columns(groups, len(batch)) | values)


def _portable(series: pl.Series) -> pl.Series:
    """The values in a type that every engine has."""
    dtype = series.dtype
    if dtype in (pl.Boolean, pl.Date):
        return series
    if isinstance(dtype, pl.Datetime) and dtype.time_zone is None:
        return series.dt.cast_time_unit("us")
    if dtype.is_numeric() and dtype != pl.UInt64:
        return series.cast(pl.Int64 if dtype.is_integer() else pl.Float64)
    return as_text(series)


def with_lazy_residuals(source: StreamSource, plan: Plan) -> Any:
    """The frame with residual columns, whose models are fitted now, and applied when the result is read."""
    backend, used = source.backend, plan.roles.used
    if (reason := why_not_streamable(plan)) is not None and not plan.roles.key:
        stream = used_for(source, Use(plan.roles, 1, plan.bytes_allowed))
        admit(stream, len(backend.names), reason, asked=bool(plan.memory_limit))
        return backend.extend_whole(
            used, lambda rows: _frame(residual_columns(Collected(backend, used, rows), plan, backend.names))
        )
    routed = choose_route(source, plan, keep=False)
    assert isinstance(routed, StreamSource)
    added, groups = Added.of(routed, plan, backend.names), routed.groups(plan.roles.by)
    reports = run_groups(groups, Job(plan, added.schemas, _fit, keeps="models"))
    fits = [each for report in reports for each, _ in report.results]
    warn_of_residuals(reports, added.schemas, fits)
    models = [(added.text(plan, (each for each, _ in report.results)), report.results) for report in reports]
    types = {name: column.dtype for name, column in added.columns([], 0).items()}
    computed = computed_design(plan, fits, backend.names)
    types |= {text: _portable(pl.Series(dtype=name.dtype)).dtype for text, name in computed.items()}
    return backend.extend(used, partial(_columns, groups.index, added, computed, models), types)
