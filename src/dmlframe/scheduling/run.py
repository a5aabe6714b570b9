"""A job over every group of a frame, and the warnings that come of it."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Sequence
from contextlib import closing
from typing import TypeVar

from dmlframe.core.errors import warn
from dmlframe.core.recording import recorded_warnings
from dmlframe.core.workers import single_threaded_blas
from dmlframe.design.limits import describe_nulls
from dmlframe.design.raw import Schema
from dmlframe.scheduling.jobs import Job, Report, run_resident
from dmlframe.scheduling.progress import Progress
from dmlframe.scheduling.streams import run_stream
from dmlframe.sources.base import Groups
from dmlframe.sources.memory import MemoryGroups
from dmlframe.sources.stream import StreamGroups

T = TypeVar("T")


def run_groups(groups: Groups, job: Job[T], only: Collection[int] | None = None) -> list[Report[T]]:
    """Run a job on every group, or `only` some. A warning from another library's learner is passed on once."""
    plan, every = job.plan, range(len(groups.sizes)) if only is None else sorted(only)
    progress = Progress(sum(groups.sizes[group] for group in every), plan.progress)
    with closing(progress), single_threaded_blas(), recorded_warnings() as caught:
        if isinstance(groups, StreamGroups):
            reports = run_stream(groups, every, job, progress)
        else:
            assert isinstance(groups, MemoryGroups)
            reports = run_resident(groups, every, job, progress)
    for warning in {(each.category, each.filename, each.lineno): each for each in caught}.values():
        warn(warning.message, warning.category)
    return [reports[group] for group in every]


def warn_about(reports: Sequence[Report[T]], schemas: Sequence[Schema], groups: int) -> None:
    """Warn once of each kind of trouble, however many groups have it."""
    fields = [field for schema in schemas for field in (*schema.values.values(), *schema.labels.values())]
    for warning in dict.fromkeys(field.warning for field in fields if field.warning):
        warn(warning)
    nulls: Counter[object] = Counter()
    for report in reports:
        nulls.update(report.nulls)
    if nulls:
        own = " Each outcome keeps its own complete rows." if len(schemas[0].roles.y) > 1 else ""
        dropped = sum(report.dropped for report in reports)
        warn(f"Dropped {dropped:,} rows with missing values ({describe_nulls(nulls)}).{own}")
    if failed := [report.causes[0] for report in reports if report.causes]:
        which = f"{len(failed):,} of {groups:,} groups" if schemas[0].roles.by else "Some effects"
        warn(f"{which} could not be estimated and have nulls. The first: {failed[0]}")
