"""Running a job over every group, so that one group's failure loses nothing else."""

from __future__ import annotations

import warnings
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass, field, replace
from typing import Generic, TypeVar

from dmlframe.design.limits import describe_nulls, null_counts
from dmlframe.design.profile import profile
from dmlframe.design.raw import Schema
from dmlframe.engine.plan import Plan
from dmlframe.engine.prepare import Prepared, prepare
from dmlframe.engine.progress import Progress
from dmlframe.errors import DMLError, warn
from dmlframe.sources.base import Groups
from dmlframe.workers import SERIAL, Workers, single_threaded_blas

T = TypeVar("T")
Tick = Callable[[float], None]


@dataclass(frozen=True)
class Job(Generic[T]):
    work: Callable[[int, Prepared, Tick], list[T]]
    failure: Callable[[int, Schema, int, str], list[T]]  # given the group, its schema, its rows and the cause
    by_outcome: bool  # whether each outcome keeps its own rows


@dataclass
class Report(Generic[T]):
    """What came of one group."""

    results: list[T] = field(default_factory=list)
    nulls: Counter[object] = field(default_factory=Counter)
    dropped: int = 0
    causes: list[str] = field(default_factory=list)


def run_group(
    groups: Groups, group: int, schemas: Sequence[Schema], plan: Plan, job: Job[T], workers: Workers, tick: Tick
) -> Report[T]:
    report: Report[T] = Report()

    def attempt(schema: Schema, share: float, top: bool) -> None:
        raws, outcomes = groups.sample(group, schema, workers), schema.roles.y
        seen = profile(raws, schema)
        if top:
            report.nulls |= Counter(null_counts(schema, seen))
            report.dropped = max(report.dropped, seen.dropped)
        if groups.has_null[group] and seen.rows == 0 and not seen.ragged.any() and schema.missing != "raise":
            return  # empty rows, which are no group
        ragged = [name for name, count in zip(outcomes, seen.ragged, strict=True) if count]
        parts = [(name,) for name in outcomes]
        if ragged and job.by_outcome and schema.missing != "raise":
            parts = [tuple(name for name in outcomes if name not in ragged), *((name,) for name in ragged)]
        else:
            try:
                report.results += job.work(
                    group, prepare(raws, schema, seen, plan), lambda amount: tick(amount * share)
                )
                return
            except DMLError as error:
                if not groups.by or (seen.dropped and schema.missing == "raise"):
                    raise
                if len(outcomes) == 1 or not job.by_outcome:
                    report.results += job.failure(group, schema, seen.rows, str(error))
                    report.causes.append(str(error))
                    return tick(share)
        for part in filter(None, parts):
            attempt(schema.for_outcomes(part), share * len(part) / len(outcomes), False)

    for schema in schemas:
        attempt(schema, 1 / len(schemas), True)
    return report


def run_groups(groups: Groups, schemas: Sequence[Schema], plan: Plan, job: Job[T]) -> list[Report[T]]:
    """A large group has every thread to itself; the small ones then take one each."""
    workers, total = Workers(plan.threads), sum(groups.sizes)
    large = [group for group, size in enumerate(groups.sizes) if size * 4 * workers.count > total]
    small = sorted(set(range(len(groups.sizes))) - set(large), key=lambda group: -groups.sizes[group])
    with closing(Progress(total, plan.progress)) as progress, single_threaded_blas(), _warnings_once(plan):

        def run(group: int, threads: Workers) -> Report[T]:
            return run_group(
                groups, group, schemas, plan, job, threads, lambda amount: progress.tick(amount * groups.sizes[group])
            )

        reports = {group: run(group, workers) for group in large}
        reports.update(zip(small, workers.map(lambda group: run(group, SERIAL), small), strict=True))
    return [reports[group] for group in range(len(groups.sizes))]


def warn_about(reports: Sequence[Report[T]], schemas: Sequence[Schema]) -> None:
    """One warning for each kind of trouble, however many groups have it."""
    fields = [field for schema in schemas for field in (*schema.values.values(), *schema.labels.values())]
    for doubt in dict.fromkeys(field.doubt for field in fields if field.doubt):
        warn(doubt)
    nulls: Counter[object] = Counter()
    for report in reports:
        nulls.update(report.nulls)
    if nulls:
        own = " Each outcome keeps its own complete rows." if len(schemas[0].roles.y) > 1 else ""
        dropped = sum(report.dropped for report in reports)
        warn(f"Dropped {dropped:,} rows with missing values ({describe_nulls(nulls)}).{own}")
    if failed := [report.causes[0] for report in reports if report.causes]:
        warn(
            f"{len(failed):,} of {len(reports):,} groups could not be estimated and have nulls. The first: {failed[0]}"
        )


@contextmanager
def _warnings_once(plan: Plan) -> Iterator[None]:
    """Pass on each warning from inside another library's learner once, and not once for each fold."""
    if all(learner.linear for request in plan.requests for learner in request.learners):
        yield
        return
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        yield
    for warning in {(each.category, each.filename, each.lineno): each for each in caught}.values():
        warn(str(warning.message), warning.category)


def schemas_of(whole: Schema, plan: Plan) -> list[Schema]:
    """Each treatment in turn, with the others among the controls. With instruments, all are estimated together."""
    roles = whole.roles
    if len(roles.d) == 1 or roles.z or plan.given:
        return [whole]
    others = [tuple(other for other in roles.d if other != name) for name in roles.d]
    return [
        replace(whole, roles=replace(roles, d=(name,), x=roles.x + rest))
        for name, rest in zip(roles.d, others, strict=True)
    ]
