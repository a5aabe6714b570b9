"""Fitting many small, ordinary groups together. Any group that may need a note or an error is left to `fit.py`."""

from __future__ import annotations

import math
from collections.abc import Sequence
from contextlib import closing

import numpy as np

from dmlframe.core.arrays import Floats, Hashes, Ints, Mask
from dmlframe.core.errors import DMLError
from dmlframe.core.workers import SERIAL, Workers, single_threaded_blas
from dmlframe.design.first_pass import FirstPass
from dmlframe.design.raw import Schema
from dmlframe.design.wild import may_be_wild
from dmlframe.engine.prepare import prepare
from dmlframe.equations import bulk_lasso
from dmlframe.kernels.hashing import hash_rows
from dmlframe.learners import Lasso
from dmlframe.planning.plan import Plan
from dmlframe.results.values import Estimate
from dmlframe.scheduling.jobs import Job
from dmlframe.scheduling.progress import Progress
from dmlframe.sources.base import Groups, Source
from dmlframe.sources.memory import MemorySource

_FEWEST_GROUPS, _MOST_ROWS, _MOST_CONTROLS = 8, 1000, 32
_CELL_BYTES = 4e6  # of cross-products at a time, which then stay in the cache


def fit_ordinary_groups(source: Source, groups: Groups, job: Job[Estimate]) -> dict[int, Estimate]:
    """The estimates of those groups that can be fitted in bulk, which equal their own fits."""
    plan, schema = job.plan, job.schemas[0]
    if len(groups.sizes) < _FEWEST_GROUPS or not isinstance(source, MemorySource) or not _is_plain(plan, job.schemas):
        return {}
    (request,), roles, sizes = plan.requests, schema.roles, np.array(groups.sizes)
    lasso, (order, starts, _) = request.learners.y, source.partition(groups.by)
    assert isinstance(lasso, Lasso)
    columns = [source.read(field) for field in schema.fields]
    labels, progress = {"term": roles.d[0], "contrast": None}, Progress(len(source), plan.progress)

    def fit(chosen: Ints) -> list[Estimate]:
        progress.tick(len(chosen) * (rows := int(sizes[chosen[0]])))
        places = order[starts[chosen, None] + np.arange(rows)]
        values = np.array([column[places] for column in columns], float)
        ids = hash_rows(values[2:].reshape(len(roles.x), -1), np.empty((0, places.size), np.int32)).reshape(-1, rows)
        usable, surely = _screen(values, ids)
        for place in np.flatnonzero(usable & ~surely):
            usable[place] = _survey_finds_nothing(groups, int(chosen[place]), schema, plan)
        if not usable.any():
            return []
        with np.errstate(all="ignore"):  # a group that divides by zero gets NaN, and then the general path's message
            found = bulk_lasso.estimates(values[:, usable], ids[usable], lasso, plan.folds, plan.seed, plan.steadies)
        return [
            Estimate(group, request, roles.y[0], labels, rows, (), False, *numbers)
            for group, numbers in zip(chosen[usable].tolist(), found.tolist(), strict=True)
            if not math.isnan(numbers[1])
        ]

    step = max(int(_CELL_BYTES / (8 * plan.folds * lasso.cv * (len(columns) + 4) ** 2)), 1)
    by_size = np.split(ranked := sizes.argsort(kind="stable"), np.flatnonzero(np.diff(sizes[ranked])) + 1)
    chunks = [
        same[start : start + step]
        for same in by_size
        if 2 * plan.folds <= sizes[same[0]] <= _MOST_ROWS and bulk_lasso.takes(sizes[same[0]], len(roles.x))
        for start in range(0, len(same), step)
    ]
    with closing(progress), single_threaded_blas():
        return {row.group: row for rows in Workers(plan.threads).map(fit, chunks) for row in rows}


def _is_plain(plan: Plan, schemas: Sequence[Schema]) -> bool:
    """Whether the call is for one coefficient of numbers on numbers, by a tuned lasso and otherwise the defaults."""
    (request, *others), schema, roles = plan.requests, schemas[0], plan.roles
    lasso = request.learners.y
    if others or len(schemas) > 1 or not request.estimand.in_bulk or type(lasso) is not Lasso:
        return False
    tuned = lasso.penalty is None and lasso.tune == "fold" and lasso.identity == request.learners.d.identity
    defaults = (request.method, plan.score, plan.vcov, plan.repeats, plan.propensity) == (
        "dml2",
        "auto",
        "auto",
        1,
        None,
    )
    numbers = all(
        each.kind == "number" and not each.note and not (each.dtype and each.dtype.is_temporal())
        for each in schema.fields
    )
    alone = len(schema.fields) == 2 + len(roles.x) and not roles.always and 0 < len(roles.x) <= _MOST_CONTROLS
    return tuned and defaults and numbers and alone and plan.folds > 2


def _screen(values: Floats, ids: Hashes) -> tuple[Mask, Mask]:
    """Which groups have whole, varied and distinct rows; and of which the survey would surely find nothing."""
    ordered = np.sort(values, axis=2)
    low, high = ordered[..., 0], ordered[..., -1]
    levels, size = 1 + np.count_nonzero(ordered[..., 1:] != ordered[..., :-1], axis=2), np.maximum(-low, high)
    usable = (size > 1e-30).all(axis=0) & (size < 1e30).all(axis=0) & (levels[:2] > 2).all(axis=0)
    values, low, high = (np.where(usable[:, None], each.reshape(*low.shape, -1), 0) for each in (ordered, low, high))
    usable &= (high - low > 1e-6 * size[..., None]).all(axis=(0, 2)) & np.diff(np.sort(ids, axis=1)).all(axis=1)
    tied, rows = levels < ids.shape[1] - 3, ids.shape[1]
    wild = may_be_wild(values, (high - low)[..., 0]) & (levels > 2)
    return usable, (levels[1] == rows) & ~(tied & (levels > 2))[2:].any(axis=0) & ~wild.any(axis=0)


def _survey_finds_nothing(groups: Groups, group: int, schema: Schema, plan: Plan) -> bool:
    """Whether a group with repeated or far-flung values passes the general checks with nothing changed or to say."""
    try:
        (found,) = prepare(FirstPass.of(groups.sample(group, schema, SERIAL), schema), plan)
    except DMLError:
        return False
    changed = found.within or found.design.clusters or found.design.formulas
    return not (changed or found.notes or found.remarks or found.withheld or found.doses)
