"""Fitting many small, ordinary groups together. Any group that may need a note or an error is left to `fit.py`."""

from __future__ import annotations

import math
from collections.abc import Sequence
from itertools import pairwise

import numpy as np

from dmlframe.core.arrays import Floats, Hashes, Ints, Mask
from dmlframe.core.errors import DMLError
from dmlframe.core.folds import by_key, salt
from dmlframe.core.workers import SERIAL, Workers
from dmlframe.design.first_pass import FirstPass
from dmlframe.design.raw import Schema
from dmlframe.design.wild import may_be_wild
from dmlframe.engine.prepare import prepare
from dmlframe.equations import bulk
from dmlframe.kernels.hashing import hash_rows
from dmlframe.kernels.lanes import padded
from dmlframe.learners import Lasso
from dmlframe.learners.auto import Auto
from dmlframe.learners.bulk import Bulk
from dmlframe.learners.plugin_problems import FEW_FOLDS
from dmlframe.planning.plan import Plan
from dmlframe.results.values import Estimate
from dmlframe.scheduling.jobs import Job
from dmlframe.scheduling.progress import Progress
from dmlframe.sources.base import Groups
from dmlframe.sources.memory import MemoryGroups

_FEWEST_GROUPS, _MOST_ROWS, _MOST_CONTROLS = 8, 2000, 32  # on more rows, some steps would look at only a sample
_VALUES, _MOST_TOGETHER = 300_000, 256  # values and groups at a time, which then stay in the cache
_FEW_LEVELS, _ALL_SURVEYED = 5, 1000  # levels that the survey never takes for labels; rows of which it sees all
_ROOM = 1e8  # bytes, with which no step of such a group's own fit is cut short


def fit_ordinary_groups(
    groups: MemoryGroups, among: Sequence[int], job: Job[Estimate], progress: Progress
) -> dict[int, Estimate]:
    """The estimates of those groups that can be fitted in bulk, which equal their own fits."""
    plan, schema = job.plan, job.schemas[0]
    if len(among) < _FEWEST_GROUPS or not _is_plain(plan, job.schemas):
        return {}
    (request,), roles, sizes = plan.requests, schema.roles, np.array(groups.sizes)
    assert groups.order is not None
    order, starts = groups.order, groups.bounds
    columns = [groups.read(field) for field in schema.fields]
    labels = {"term": roles.d[0], "contrast": None}

    def fit(chosen: Ints) -> list[Estimate]:
        rows = sizes[chosen]
        present = np.arange(rows.max()) < rows[:, None]
        places = order[starts[chosen, None] + np.arange(rows.max()) * present]
        values = np.array([column[places] for column in columns[: len(schema.numbers)]], float)
        no_levels = np.empty((0, places.size), np.int32)
        ids = hash_rows(values[2:].reshape(len(roles.x), -1), no_levels).reshape(places.shape)
        usable, surely = _screen(values, ids, rows)
        if roles.key:
            ids = columns[-1][places]
            usable &= _are_keys(ids, present, plan)
        for place in np.flatnonzero(usable & ~surely):
            usable[place] = _survey_finds_nothing(groups, int(chosen[place]), schema, plan)
        if not usable.any():
            return []
        chosen, rows, ids = chosen[usable], rows[usable], ids[usable]
        y, d, controls = _centred(values if usable.all() else values[:, usable], present[usable])
        ordinary = np.ones(len(rows), bool)
        together = Bulk(controls, ids, bool(roles.key), rows, request.learners.y, plan.folds, plan.seed, ordinary)
        with np.errstate(all="ignore"):  # a group that divides by zero gets NaN, and then the general path's message
            found = bulk.estimates(together, y, d, plan.steadies)
        return [
            Estimate(group, request, roles.y[0], labels, count, (), False, *numbers)
            for group, count, numbers in zip(chosen.tolist(), rows.tolist(), found.tolist(), strict=True)
            if not math.isnan(numbers[1])
        ]

    def counted(chosen: Ints) -> list[Estimate]:
        found = fit(chosen)
        progress.tick(int(sizes[[row.group for row in found]].sum()))
        return found

    chunks = _chunks(np.where(np.isin(np.arange(len(sizes)), among), sizes, 0), len(roles.x), plan.folds)
    return {row.group: row for rows in Workers(plan.threads).map(counted, chunks) for row in rows}


def _chunks(sizes: Ints, width: int, folds: int) -> list[Ints]:
    """The groups whose shape allows the bulk, largest first, so that those fitted together are of about one size."""
    taken = [rows for rows in np.unique(sizes).tolist() if 2 * folds <= rows <= _MOST_ROWS and bulk.takes(rows, width)]
    ranked, chunks = (-sizes).argsort(kind="stable"), []
    ranked = ranked[np.isin(sizes[ranked], taken)]
    while len(ranked):
        count = padded(min(_VALUES // ((width + 2) * int(sizes[ranked[0]])), _MOST_TOGETHER))
        chunks.append(ranked[:count])
        ranked = ranked[count:]
    return chunks


def _is_plain(plan: Plan, schemas: Sequence[Schema]) -> bool:
    """Whether the call is for one coefficient of numbers on numbers, with the defaults or a tuned lasso."""
    (request, *others), schema, roles = plan.requests, schemas[0], plan.roles
    learner = request.learners.y
    if others or len(schemas) > 1 or not request.estimand.in_bulk:
        return False
    if type(learner) is Lasso:
        known = learner.penalty is None and learner.tune == "fold"
    else:
        known = type(learner) is Auto and plan.max_train_rows is None and plan.bytes_allowed >= _ROOM
    known = known and learner.identity == request.learners.d.identity
    defaults = (request.method, plan.score, plan.vcov, plan.repeats, plan.propensity) == (
        "dml2",
        "auto",
        "auto",
        1,
        None,
    )
    fields = schema.fields[:-1] if roles.key else schema.fields
    numbers = all(
        each.kind == "number" and not each.note and not (each.dtype and each.dtype.is_temporal()) for each in fields
    )
    alone = len(fields) == 2 + len(roles.x) and not roles.always and 0 < len(roles.x) <= _MOST_CONTROLS
    return known and defaults and numbers and alone and 2 < plan.folds <= FEW_FOLDS


def _screen(values: Floats, ids: Hashes, rows: Ints) -> tuple[Mask, Mask]:
    """Which groups have whole, varied and distinct rows; and of which the survey would surely find nothing."""
    cuts = [0, *(np.flatnonzero(np.diff(rows)) + 1), len(rows)]
    parts = [_screen_one_size(values[:, a:b, : rows[a]], ids[a:b, : rows[a]]) for a, b in pairwise(cuts)]
    usable, surely = np.concatenate(parts, axis=1)
    return usable, surely


def _screen_one_size(values: Floats, ids: Hashes) -> tuple[Mask, Mask]:
    ordered = np.sort(values, axis=2)
    low, high = ordered[..., 0], ordered[..., -1]
    levels, size = 1 + np.count_nonzero(ordered[..., 1:] != ordered[..., :-1], axis=2), np.maximum(-low, high)
    usable = (size > 1e-30).all(axis=0) & (size < 1e30).all(axis=0) & (levels[:2] > 2).all(axis=0)
    ordered[:, ~usable] = 0  # and with it `low` and `high`
    usable &= (high - low > 1e-6 * size).all(axis=0) & np.diff(np.sort(ids, axis=1)).all(axis=1)
    tied, rows = levels < ids.shape[1] - 3, ids.shape[1]
    wild = may_be_wild(ordered, high - low) & (levels > 2)
    plain = (levels[1] == rows) & ~(tied & (levels > _FEW_LEVELS))[2:].any(axis=0) & ~wild.any(axis=0)
    return usable, plain & (rows <= _ALL_SURVEYED)


def _are_keys(ids: Hashes, present: Mask, plan: Plan) -> Mask:
    """Whether each group's keys are all there and distinct, and leave no fold with half of its rows."""
    ordered = np.sort(np.where(present, ids, np.iinfo(np.uint64).max), axis=1)
    block = by_key(ids.ravel(), plan.folds, salt(plan.seed, 0, 0))[0].reshape(ids.shape)
    largest = np.max([((block == fold) & present).sum(axis=1) for fold in range(plan.folds)], axis=0)
    distinct = ((np.diff(ordered, axis=1) > 0) | ~present[:, 1:]).all(axis=1)
    return (ordered[:, 0] > 0) & distinct & (2 * largest < present.sum(axis=1))


def _centred(values: Floats, present: Mask) -> tuple[Floats, Floats, Floats]:
    """The outcome, the treatment, and each group's constant and controls: centred, and zero in rows that are absent."""
    mask = present.astype(float)
    values -= (np.einsum("cgi,gi->cg", values, mask) / mask.sum(axis=1))[..., None]
    if not present.all():
        values *= mask
    controls = np.empty((len(mask), len(values) - 1, mask.shape[1]))
    controls[:, 0], controls[:, 1:] = mask, values[2:].swapaxes(0, 1)
    return values[0], values[1], controls


def _survey_finds_nothing(groups: Groups, group: int, schema: Schema, plan: Plan) -> bool:
    """Whether a group with repeated or far-flung values passes the general checks with nothing changed or to say."""
    try:
        (found,) = prepare(FirstPass.of(groups.sample(group, schema, SERIAL), schema), plan)
    except DMLError:
        return False
    changed = found.within or found.design.clusters or found.design.formulas
    return not (changed or found.notes or found.remarks or found.withheld or found.doses)
