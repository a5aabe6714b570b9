"""One group of a difference in differences, prepared. Its equations have a row for each cluster, by default a unit."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from dmlframe.core.arrays import Hashes, Ints, one_each
from dmlframe.core.batches import Batch, bare_batch
from dmlframe.core.errors import DMLError
from dmlframe.core.samples import Resident
from dmlframe.core.workers import SERIAL
from dmlframe.design import limits
from dmlframe.design.build import Design, Long, Treatment, build
from dmlframe.design.census import Census, Count
from dmlframe.design.first_pass import FirstPass
from dmlframe.design.panel import NEVER, Panel, numbered, panel_of, varies, without_stray_periods
from dmlframe.design.raw import Raw
from dmlframe.design.row_ids import identify_rows
from dmlframe.design.survey import Survey
from dmlframe.design.wild import check_wild
from dmlframe.engine.prepare import Prepared
from dmlframe.inference.sandwich import Sandwich
from dmlframe.kernels.hashing import hash_in_order, scramble
from dmlframe.learners.task import Workspace
from dmlframe.planning.plan import Plan

_WORTH_THREADS = 100_000  # values of the controls in one period


def prepare_panel(first: FirstPass, plan: Plan) -> list[Prepared]:
    schema, roles = first.schema, first.schema.roles
    limits.check_rows(schema, first.profile)
    assert isinstance(first.raws, Resident)
    workers, (raw, notes) = first.raws.workers, without_stray_periods(first.raws.batches[0], schema, first.profile)
    first = FirstPass.of(Resident([raw], workers), schema) if notes else first
    profile = first.profile
    panel = panel_of(raw, schema, profile, plan.bytes_allowed)
    limits.check_values(schema, profile)
    rows = _encoded(first, raw, panel)
    check_wild(Survey.of(rows), profile)
    named, ids, cluster = _clusters(rows, raw, panel, plan)
    batch = _of_clusters(rows, named, ids, cluster)
    strata = (panel.first_on % NEVER).astype(np.int32)
    if cluster is not panel.unit:
        of_rows, strata = strata[panel.unit], np.zeros(len(ids), np.int32)
        np.maximum.at(strata, cluster, of_rows)
    design = replace(
        rows,
        sample=Resident([batch], SERIAL if _is_light(rows, panel, plan) else workers),
        rows=len(ids),
        treatments=tuple(Treatment(part.name, (), part.contrasts) for part in rows.treatments),
        clusters=(),
        strata=strata,
        long=Long(panel, raw, rows.batch, cluster),
    )
    count, names = Count(rows.rows, rows.rows, (len(ids),) * len(named)), tuple(map(repr, named))
    census = Census(count, {}, {}, (), roles.weights, names, implied=not roles.cluster and panel.table is None)
    work = Workspace(design.sample, design.rows, (), False, plan.max_train_rows, plan.bytes_allowed)
    notes += tuple(note for name in roles.y if (note := schema.values[name].note))
    sandwich = Sandwich.named(plan.vcov, design.rows, plan.seed)
    return [Prepared(plan, design, None, work, sandwich, census, {}, notes=notes)]


def _is_light(rows: Design, panel: Panel, plan: Plan) -> bool:
    """Whether each comparison is so little arithmetic that threads would only wait on each other for the GIL."""
    values = rows.rows / len(panel.periods) * (1 + rows.controls.layout.width)
    return values < _WORTH_THREADS and all(each.linear for request in plan.requests for each in request.learners)


def _encoded(first: FirstPass, raw: Raw, panel: Panel) -> Design:
    """The long rows as any fit has them, with missing values filled. `raw` still says which those are."""
    schema, profile = first.schema, first.profile
    for name in schema.roles.y:
        if profile.incomplete[row := schema.numbers[name]]:
            if np.isnan(profile.low[row]):
                raise DMLError(f"Outcome {name!r} is missing in every row.")
            raw = replace(raw, numbers=raw.numbers.copy())
            np.nan_to_num(raw.numbers[row], copy=False, nan=profile.mean[row])
    design = build(replace(first.raws, batches=[raw]), schema, profile)  # type: ignore[type-var]
    if panel.table is not None:
        return design
    if not schema.roles.key:
        ids = hash_in_order([design.batch.ids, panel.period], design.rows)
        design = replace(design, sample=design.sample.map(lambda batch: replace(batch, ids=ids)))
    return identify_rows(design)


def _clusters(rows: Design, raw: Raw, panel: Panel, plan: Plan) -> tuple[tuple[object, ...], Hashes, Ints]:
    """The column that errors cluster on, the clusters' ids, and each row's place among them."""
    roles, hashes = rows.schema.roles, rows.schema.hashes
    if panel.table is None and not plan.infers:
        return (), *numbered(rows.batch.ids)
    above = tuple(name for name in roles.cluster if name not in roles.unit)
    if len(above) > 1:
        raise DMLError("DiD takes one cluster= column beside its unit.")
    if not above:
        return roles.unit, panel.ids, panel.unit
    (name,) = above
    ids, cluster = numbered(raw.hashes[hashes[name]])
    if (panel.table is not None or len(roles.cluster) > 1) and varies(cluster, panel.unit):
        raise DMLError(
            f"Cluster column {name!r} changes within a value of {roles.unit[0]!r}. DiD follows each unit over time, "
            "so a cluster must hold whole units. Leave out cluster=, to cluster on the unit."
        )
    return above, ids, cluster


def _of_clusters(rows: Design, named: tuple[object, ...], ids: Hashes, cluster: Ints) -> Batch:
    given = np.empty((len(rows.batch.given_folds), len(ids)), np.int32)
    for out, name, folds in zip(given, rows.schema.roles.folds, rows.batch.given_folds, strict=True):
        if varies(folds, cluster):
            raise DMLError(
                f"Fold column {name!r} changes within a value of {named[0]!r}. "
                f"Leave out folds=, or make them with with_folds(cluster={named[0]!r})."
            )
        out[:] = one_each(folds, cluster)
    # Joint intervals match the rows of different estimates by their positions, and clusters by these hashes.
    positions = scramble(ids, 0).view(np.int64) if named else one_each(rows.batch.positions, cluster)
    return replace(bare_batch(np.ones(len(ids)), ids, ids[None][:0], positions), given_folds=given)
