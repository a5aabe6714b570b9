"""The groups of a lazy frame. Large ones stream side by side; small ones are gathered into buckets and fitted whole."""

from __future__ import annotations

import heapq
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any, TypeVar

import numpy as np
import polars as pl

from dmlframe.core.arrays import Ints
from dmlframe.core.errors import DMLError
from dmlframe.core.recording import Caught, record, recorded_warnings
from dmlframe.core.samples import Resident, TransientSample
from dmlframe.core.workers import SERIAL, Workers, single_threaded_blas
from dmlframe.design.raw import Schema
from dmlframe.scheduling.jobs import Job, Report, run_group, run_resident
from dmlframe.scheduling.progress import Progress
from dmlframe.scheduling.routes import why_not_streamable
from dmlframe.sources.backend import BYTES_A_VALUE
from dmlframe.sources.base import Groups
from dmlframe.sources.checksum import changed
from dmlframe.sources.collected import Held
from dmlframe.sources.group_index import GroupIndex, rows_of_each
from dmlframe.sources.stream import StreamGroups

T = TypeVar("T")

FEW_GROUPS = 8  # so few always stream, if they can
_SIDE_BY_SIDE = 64  # groups that share their passes, as far as memory allows
_WORKER_BYTES = 1e9  # a worker's memory is unknown and shared between tasks, so its buckets are kept small
_FEWEST_BUCKETS = 16  # on a cluster, so that small data is spread too
_GROUP = object()  # names a bucket's column of group numbers, as no column of the caller's is named


def run_stream(groups: StreamGroups, chosen: Sequence[int], job: Job[T], progress: Progress) -> dict[int, Report[T]]:
    """Run a job on some groups of a lazy frame."""
    source, sizes, plan = groups.source, groups.sizes, job.plan
    for schema in job.schemas:
        source.check_levels(schema)
    room = source.use.most_rows
    if source.backend.distributed:
        room = min(room, int(_WORKER_BYTES / BYTES_A_VALUE / len(plan.roles.used)))
    if (reason := why_not_streamable(plan)) is not None:
        if max(sizes) > source.use.most_rows:
            raise DMLError(
                f"A group of {max(sizes):,} rows is too large to collect: the memory limit of "
                f"{source.use.memory_limit / 1e9:.3g} GB holds {source.use.most_rows:,}. {reason}"
            )
        streamed = []
    else:
        every = job.keeps == "rows" or len(sizes) <= FEW_GROUPS
        streamed = [group for group in chosen if every or sizes[group] > room]
    whole = sorted(set(chosen) - set(streamed), key=lambda group: -sizes[group])
    source.on_pass = progress.next_pass
    try:
        reports = _side_by_side(groups, streamed, job, progress)
        return reports | (_in_buckets(groups, whole, room, job, progress) if whole else {})
    finally:
        source.on_pass = lambda: None


def _side_by_side(groups: StreamGroups, chosen: list[int], job: Job[T], progress: Progress) -> dict[int, Report[T]]:
    """Stream the groups, with as many sharing each pass as the memory limit allows."""

    def run(group: int) -> Report[T]:
        tick = progress.of_share(groups.sizes[group])
        return run_group(groups, group, job, SERIAL, tick)

    plan, schemas = job.plan, job.schemas
    width = max(len(each.numbers) + sum(len(each.level_names(name)) for name in each.codes) for each in schemas)
    cells = 8.0 * 50 * width**2 * (plan.threads + 4)  # a group's cross-products, for each batch under way
    count = int(np.clip(plan.bytes_allowed / cells, 1, _SIDE_BY_SIDE))
    if not plan.linear:
        rows = min(max(groups.sizes), plan.max_train_rows or np.inf)
        count = int(np.clip(groups.source.use.most_rows / rows, 1, count))
    reports: dict[int, Report[T]] = {}
    for start in range(0, len(chosen), count):
        some = chosen[start : start + count]
        reports.update(zip(some, groups.sample(some[0], schemas[0], SERIAL).each(run, some), strict=True))
    return reports


def _in_buckets(
    groups: StreamGroups, chosen: list[int], room: int, job: Job[T], progress: Progress
) -> dict[int, Report[T]]:
    """Deal the groups into buckets of at most `room` rows, and fit each bucket in memory."""
    backend, sizes = groups.source.backend, groups.sizes
    fewest = min(_FEWEST_BUCKETS, len(chosen)) if backend.distributed else 1
    bucket_of = _pack(sizes, chosen, room, fewest)
    if backend.distributed:
        job = replace(job, plan=replace(job.plan, n_jobs=job.plan.n_jobs or 1))  # the engine runs a task on each core
    bare = Groups(groups.by, None, sizes, groups.has_null, None)  # type: ignore[arg-type]
    work = partial(_fit_bucket, bare, groups.index, job)
    names, deal = job.plan.roles.used, partial(_deal, groups.index, bucket_of)
    reports: dict[int, Report[T]] = {}
    fit = work if backend.distributed else partial(work, progress=progress)
    for found, caught in backend.in_buckets(names, deal, int(bucket_of.max()) + 1, fit):
        reports |= found
        record(caught)
    if len(reports) != len(chosen):
        raise changed()
    return reports


def _pack(sizes: Sequence[int], largest_first: list[int], room: int, fewest: int) -> Ints:
    """Each group's bucket: the emptiest, or a new one if that has no room. Other groups get -1."""
    bucket_of = np.full(len(sizes), -1)
    count = max(fewest, -(-sum(min(sizes[group], room) for group in largest_first) // max(room, 1)))
    buckets = [(0, bucket) for bucket in range(count)]
    for group in largest_first:
        full = buckets[0][0] and buckets[0][0] + sizes[group] > room
        rows, bucket_of[group] = (0, len(buckets)) if full else heapq.heappop(buckets)
        heapq.heappush(buckets, (rows + sizes[group], int(bucket_of[group])))
    return bucket_of


def _deal(index: GroupIndex, bucket_of: Ints, batch: pl.DataFrame) -> dict[int, Ints]:
    return {bucket: rows for bucket, rows in rows_of_each(bucket_of[index.find(batch)]) if bucket >= 0}


def _fit_bucket(
    groups: Groups, index: GroupIndex, job: Job[T], rows: pl.DataFrame, progress: Progress | None = None
) -> tuple[dict[int, Report[T]], list[Caught]]:
    """Fit the groups of one bucket as a frame in memory would, here or on a worker."""
    numbers = index.find(rows)
    source = Held({_GROUP: pl.Series(numbers), **{name: rows.get_column(str(name)) for name in job.plan.roles.used}})
    local, present = source.groups((_GROUP,)), np.unique(numbers).tolist()
    if list(local.sizes) != [groups.sizes[group] for group in present]:
        raise changed()
    place = {group: place for place, group in enumerate(present)}

    def sample(group: int, schema: Schema, workers: Workers) -> Any:
        raws = local.sample(place[group], schema, workers)
        assert isinstance(raws, Resident)
        return TransientSample(raws) if job.keeps == "models" else raws

    bounds = local.bounds[np.searchsorted(present, np.arange(len(groups.sizes) + 1))]  # other buckets' groups are empty
    here = replace(local, by=groups.by, sizes=groups.sizes, has_null=groups.has_null, sample=sample, bounds=bounds)
    with single_threaded_blas(), recorded_warnings() as caught:
        reports = run_resident(here, present, job, progress or Progress(1, False))
    return reports, caught
